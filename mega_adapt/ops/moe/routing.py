"""Which experts each token goes to, and with what weights."""

import torch
from torch import Tensor

from ...kernels.internals import assert_on_device


def from_dense(probs: Tensor, routing_map: Tensor, topk: int) -> tuple[Tensor, Tensor]:
    """Weights and ids from [tokens, experts] matrices. The map decides, as a weight may be zero."""
    # One slot more shows whether a token has too many, without the host waiting to count them.
    taken, chosen = routing_map.to(torch.uint8).topk(min(topk + 1, routing_map.size(1)))
    assert_on_device(
        ~taken[:, topk:].any().bool(),
        "The router gave a token more than moe_router_topk experts. Set MEGA_ADAPT_DISABLE=moe.",
    )
    taken, chosen = taken[:, :topk].bool(), chosen[:, :topk]
    return probs.gather(1, chosen).float().where(taken, 0.0), chosen.int().where(taken, -1)
