"""The output projection and its loss in one call, with their arguments checked."""

import operator

import torch
import torch.distributed as dist
from torch import Tensor

from ...kernels.loss.options import Options
from .._collectives import Group, shard_of
from ..loss.checks import check_float, check_labels, checked_options, with_entropy
from .chunks import rows_per_chunk
from .per_token import PerToken
from .projection import Head
from .weighted_sum import WeightedSum

_REDUCTIONS = ("none", "sum", "mean")


def gemm_dtype(tensor: Tensor) -> torch.dtype:
    kind = tensor.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else tensor.dtype


def check_head(
    hidden: Tensor, weight: Tensor, target: Tensor, group: Group, sequence_parallel: bool
) -> None:
    check_float("hidden", hidden)
    check_float("weight", weight)
    check_labels(target)
    if not hidden.device == weight.device == target.device:
        raise ValueError(
            f"hidden is on {hidden.device}, weight on {weight.device} and target on "
            f"{target.device}; move them to one device."
        )
    if gemm_dtype(hidden) != gemm_dtype(weight):
        raise TypeError(
            f"hidden is {hidden.dtype} and weight is {weight.dtype}; cast one, or use autocast."
        )
    if weight.dim() != 2 or not weight.numel() or hidden.shape[-1:] != weight.shape[1:]:
        raise ValueError(
            "hidden must have shape [..., hidden size] and weight [vocabulary, hidden size]; "
            f"got {list(hidden.shape)} and {list(weight.shape)}."
        )
    tokens = list(hidden.shape[:-1])
    if sequence_parallel and not tokens:
        raise ValueError("With sequence_parallel, hidden needs a first dimension to split.")
    if sequence_parallel:
        tokens[0] *= shard_of(group)[1]
    if list(target.shape) != tokens:
        raise ValueError(
            f"target must have shape {tokens}, a label for each token, not {list(target.shape)}. "
            "If each rank holds a part of hidden's first dimension, pass sequence_parallel=True "
            "and the whole target."
        )


def head_for(
    hidden: Tensor, weight: Tensor, target: Tensor, options: Options, group: Group, split: bool
) -> Head:
    dtype, training = gemm_dtype(weight), torch.is_grad_enabled()
    # An unrounded logit takes 4 bytes, and its gradient 2 more.
    chunk = rows_per_chunk(target.numel(), weight, torch.float64 if options.unrounded else dtype)
    gradients = training and hidden.requires_grad, training and weight.requires_grad
    return Head(options, group, bool(split) and group is not None, dtype, chunk, *gradients)


def _width(weight: Tensor) -> int:
    """Never symbolic: torch.compile loses track of multiples of it between forward and backward."""
    return operator.index(len(weight))


def _shares(counted: Tensor, token_weights: Tensor | None, mean: bool) -> Tensor:
    shares = counted.float() if token_weights is None else token_weights.float().where(counted, 0)
    if mean:
        total = shares.sum()
        shares = shares / total.where(total != 0, torch.inf)
    return shares


def _checked_reduction(reduction: str, token_weights: Tensor | None, target: Tensor) -> str:
    word = str(reduction).strip().lower()
    if word not in _REDUCTIONS:
        raise ValueError(f"reduction must be 'none', 'sum' or 'mean', not {reduction!r}.")
    if token_weights is None:
        return word
    if word == "none":
        raise ValueError("token_weights needs reduction='sum' or 'mean'.")
    if not isinstance(token_weights, Tensor):
        raise TypeError(f"token_weights must be a tensor, not {type(token_weights)}.")
    if (token_weights.shape, token_weights.device) != (target.shape, target.device):
        raise ValueError(
            f"token_weights must have target's shape and device, {list(target.shape)} on "
            f"{target.device}, not {list(token_weights.shape)} on {token_weights.device}."
        )
    return word


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    *,
    group: dist.ProcessGroup | None = None,
    sequence_parallel: bool = False,
    token_weights: Tensor | None = None,
    reduction: str = "none",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    vocab_size: int | None = None,
    inplace_backward: bool = False,
) -> Tensor:
    """`cross_entropy(hidden @ weight.T, target)`, with `head_memory_mib` of logits at a time.

    Args:
        hidden: `[..., hidden size]`. Its gradient is summed over the group.
        weight: this rank's `[vocabulary / group size, hidden size]`. If it has a `main_grad`,
            backward adds its gradient there.
        sequence_parallel: each rank holds an equal part of hidden's first dimension, and still
            the whole target.
        token_weights: a factor on each token's loss, shaped as target and the same on every rank.
        reduction: "none", "sum", or "mean", which divides by the weights of the tokens that are
            not ignored. The last two need no second projection in backward.
        inplace_backward: has no effect, since the caller never sees the logits.

    The other arguments are `cross_entropy`'s.
    """
    check_head(hidden, weight, target, group, sequence_parallel)
    reduction = _checked_reduction(reduction, token_weights, target)
    keywords = ignore_index, label_smoothing, logit_scale, softcap, z_loss, vocab_size
    options, group = checked_options(_width(weight), group, *keywords)
    head = head_for(hidden, weight, target, options, group, sequence_parallel)
    if reduction == "none":
        return PerToken.apply(hidden, weight, target, None, head)
    shares = _shares(target != ignore_index, token_weights, reduction == "mean")
    if not shares.requires_grad:
        target = target.where(shares != 0, ignore_index)
    # The two paths make different collectives, so in a group, what one rank froze has no say.
    training = torch.is_grad_enabled() and (group is not None or head.of_hidden or head.of_weight)
    # In fp16, small probabilities need the loss scale, which only backward knows.
    ahead = training and not shares.requires_grad and head.dtype != torch.float16
    if ahead and head.chunk < target.numel():
        return WeightedSum.apply(hidden, weight, target.reshape(-1), shares.reshape(-1), head)
    return (PerToken.apply(hidden, weight, target, None, head) * shares).sum()


def linear_log_probs_and_entropy(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    *,
    group: dist.ProcessGroup | None = None,
    sequence_parallel: bool = False,
    temperature: float | Tensor = 1.0,
    ignore_index: int = -100,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    vocab_size: int | None = None,
    inplace_backward: bool = False,
) -> tuple[Tensor, Tensor]:
    """`log_probs_and_entropy(hidden @ weight.T, target)`, in `linear_cross_entropy`'s memory."""
    check_head(hidden, weight, target, group, sequence_parallel)
    keywords = ignore_index, 0.0, logit_scale, softcap, 0.0, vocab_size
    options, group = checked_options(_width(weight), group, *keywords)
    temperatures, options = with_entropy(options, temperature, target)
    head = head_for(hidden, weight, target, options, group, sequence_parallel)
    loss, entropy = PerToken.apply(hidden, weight, target, temperatures, head)
    return -loss, entropy
