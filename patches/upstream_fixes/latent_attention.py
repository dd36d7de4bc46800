"""Latent attention's gradients under tensor parallelism. Every release needs this.

All heads share one rotary key, so each rank has a part of its gradient. Megatron sums the parts
only under sequence parallelism, and only if every rank holds the whole down projection.

The query's norm has the opposite fault. Without sequence parallelism each rank has its whole
gradient, and `finalize_model_grads` sums it for its name, like that of a norm of each head.
"""

import inspect
from collections.abc import Callable
from types import CodeType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..._engine import Record
from .._megatron.overrides import overriding


class _SumLastColumnsInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, columns: int, group: Any) -> Tensor:
        ctx.sizes, ctx.group = [x.size(-1) - columns, columns], group
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        whole, part = gradient.split(ctx.sizes, -1)
        part = part.clone(memory_format=torch.contiguous_format)
        # Every rank arrives, as they do for the up projection's sum of the other columns.
        dist.all_reduce(part, group=ctx.group)
        return torch.cat([whole, part], -1), None, None


def summing_the_rotary_key(original: Callable[..., Any], record: Record) -> Callable[..., Any]:
    if _sums_it_already(inspect.unwrap(original).__code__):
        return original

    def get_query_key_value_tensors(self: Any, *args: Any, **kwargs: Any) -> Any:
        if self.config.tensor_model_parallel_size == 1 or not record.takes():
            return original(self, *args, **kwargs)
        with overriding(self, **_down_projection(self)):
            return original(self, *args, **kwargs)

    return get_query_key_value_tensors


def _sums_it_already(code: CodeType) -> bool:
    inner = (each for each in code.co_consts if isinstance(each, CodeType))
    is_here = "copy_to_tensor_model_parallel_region" in code.co_names
    return is_here or any(map(_sums_it_already, inner))


def _down_projection(layer: Any) -> dict[str, Callable[..., Any]]:
    """What gives the layer its latent and rotary key, by the name under which it calls that."""
    has_method = hasattr(layer, "_qkv_down_projection")  # the fused projection has no other way
    name, index = ("_qkv_down_projection", 1) if has_method else ("linear_kv_down_proj", 0)
    original = getattr(layer, name)

    def project(*args: Any, **kwargs: Any) -> tuple[Any, ...]:
        results = list(original(*args, **kwargs))
        results[index] = _as_from_a_whole_projection(layer, results[index])
        return tuple(results)

    return {name: project}


def _as_from_a_whole_projection(layer: Any, joined: Tensor) -> Any:
    from megatron.core import tensor_parallel

    config, group = layer.config, layer.tp_group
    if joined.size(-1) != config.kv_lora_rank + config.qk_pos_emb_head_dim:
        joined = tensor_parallel.gather_from_tensor_model_parallel_region(joined, group=group)
        if config.sequence_parallel:
            joined = tensor_parallel.scatter_to_sequence_parallel_region(joined, group=group)
    if config.sequence_parallel or not config.qk_pos_emb_head_dim:
        return joined
    return _SumLastColumnsInBackward.apply(joined, config.qk_pos_emb_head_dim, group)


def averaging_the_query_norm(original: Callable[..., None], record: Record) -> Callable[..., None]:
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        config, norm = self.config, getattr(self, "q_layernorm", None)
        is_whole = config.tensor_model_parallel_size > 1 and not config.sequence_parallel
        if is_whole and norm is not None and record.takes():
            for parameter in norm.parameters():
                parameter.average_gradients_across_tp_domain = True  # which overrules the name

    return __init__
