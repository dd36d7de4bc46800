"""What the routing kernels and their torch twins are told, and what they give back."""

from typing import Literal, NamedTuple

from torch import Tensor

MOST_EXPERTS = 1024  # a token's logits stay in registers


class Routing(NamedTuple):
    topk: int
    score: Literal["softmax", "sigmoid", "sqrtsoftplus"] = "softmax"
    pre_softmax: bool = False  # the softmax is over all experts, and not over the chosen ones
    groups: int = 1
    group_topk: int = 1  # how many groups a token's experts may come from
    scale: float = 1.0


class Statistics(NamedTuple):
    """Which sums to take over the tokens that are not padding."""

    balance: bool = False
    z: bool = False
    load: bool = False
    rows: int = 1  # token t belongs to row t % rows


class Decision(NamedTuple):
    """A sum comes in parts, one for each block of tokens, and is None unless it was asked for."""

    weights: Tensor  # [tokens, topk], float32
    chosen: Tensor  # [tokens, topk], int32
    shares: Tensor | None  # [blocks, rows, experts]: scores, scaled to add up to 1 for a token
    favourites: Tensor | None  # the same shape: how often a share is among a token's topk largest
    z: Tensor | None  # [blocks, rows]: the squared logsumexp of the logits
    load: Tensor | None  # [blocks, rows, experts]: how often an expert is chosen
