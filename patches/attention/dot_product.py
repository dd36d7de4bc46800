"""Megatron's `DotProductAttention`, with all that it otherwise leaves to Transformer Engine."""

import contextlib
import copy
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..._engine import Record
from ...ops.attention import flash, unfused
from ...ops.attention.context_parallel import Sharding, sharding_of
from ...ops.attention.fused import attention
from ...ops.attention.masks import CAUSAL, Mask
from .._megatron import bypass, verify
from . import own_modules, reuse, verifying
from .call import Call, read_call
from .reuse import Once


def building(original: Callable[..., None], record: Record) -> Callable[..., None]:
    """Lets it be built for context parallelism, and with latent attention's two head sizes."""

    def __init__(self: Any, config: Any, *args: Any, **kwargs: Any) -> None:
        sizes = [name for name in ("k_channels", "v_channels") if name in kwargs]
        if not ((sizes or config.context_parallel_size > 1) and record.takes()):
            return original(self, config, *args, **kwargs)
        key_size, value_size = kwargs.pop("k_channels", None), kwargs.pop("v_channels", None)
        alone = copy.copy(config)
        alone.context_parallel_size = 1
        alone.kv_channels = key_size or config.kv_channels  # the default scale follows it
        original(self, alone, *args, **kwargs)
        self.config = config
        if value_size:
            self.hidden_size_per_partition = self.num_attention_heads_per_partition * value_size

    return __init__


def fused(original: Callable[..., Tensor], record: Record) -> Callable[..., Tensor]:
    def forward(
        self: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Any,
        attn_mask_type: Any = None,
        attention_bias: Tensor | None = None,
        packed_seq_params: Any = None,
        **unknown: Any,
    ) -> Tensor:
        given = query, key, value, attention_mask, attn_mask_type, attention_bias, packed_seq_params
        call = read_call(self, *given)
        why_called = own_modules.why_called(self)
        why_unfused = why_called or _why_unfused(self, call)
        why_stock = None
        if unknown:
            why_stock = f"the call sets {next(iter(unknown))}, which we do not implement"
        elif call.suits_stock():
            why_stock = why_unfused or _why_stock(original, self, call)
        if not record.takes(why_stock):
            if call.group is not None:  # stock would silently attend within each rank's tokens
                raise RuntimeError(
                    "Megatron's local attention has no context parallelism without mega_adapt's "
                    f"`attention` feature, and {why_stock or 'that is off for this call'}."
                )
            return original(self, *given, **unknown)
        if why_unfused:
            record.note(f"the scores are stored: {why_unfused}")

        if not torch.compiler.is_compiling():
            record.beyond_stock = record.beyond_stock or _why_beyond_stock(self, call)

        interleaved = bool(self.config.virtual_pipeline_model_parallel_size)
        once = reuse.in_layer(self.layer_number, interleaved)
        call.check(once)
        heads = call.query.size(2)
        sharding = None if call.group is None else _trade_tokens_for_heads(self, call, once)
        mask = call.mask(self, once)
        if why_called:
            output = own_modules.attention(self, call, mask, sharding, heads, _random_stream(self))
        else:
            output = without_the_modules(self, call, mask, stored=bool(why_unfused))
        if not mask.is_implicit():
            reuse.until_the_pass_ends(output, self.layer_number == self.config.num_layers)
        if sharding is not None:
            output = sharding.to_tokens(output, heads)
        return output.flatten(query.dim() - 2).contiguous()

    def without_the_modules(module: Any, call: Call, mask: Mask, stored: bool) -> Tensor:
        # Layer scaling divides the scores by a number, and multiplies them again in the softmax.
        again, dropout = module.scale_mask_softmax.scale or 1, _dropout_of(module)
        inputs, scale = (call.query, call.key, call.value), module.softmax_scale * again
        with _random_stream(module) if dropout else contextlib.nullcontext():
            if stored:
                softcap = (getattr(module, "softcap", None) or 0) * again
                return unfused.attention(
                    *inputs, mask, scale, dropout, call.bias, call.sinks, softcap
                )
            output = attention(*inputs, mask, scale, dropout, call.bias, call.sinks)
        if call.bias is None and verify.is_due(record, module):
            verifying.compare(record, original, module, inputs, mask, scale, call.sinks)
        return output

    return forward


def _trade_tokens_for_heads(module: Any, call: Call, once: Once) -> Sharding:
    assert call.group is not None
    offsets = None
    if call.packing is not None:
        padded = call.packing.cu_seqlens_q_padded
        offsets = call.packing.cu_seqlens_q if padded is None else padded
    zigzag = getattr(module.config, "attention_cp_layout", "zigzag") == "zigzag"
    tokens = len(call.query) * dist.get_world_size(call.group)
    sharding = once(sharding_of, call.group, tokens, offsets, zigzag, call.query.device)
    call.query, call.key, call.value = sharding.to_heads(call.query, call.key, call.value)
    if call.hidden is not None:
        gathering = Sharding.whole_mask, sharding, call.hidden
        if sharding.lacks_rows(call.hidden):
            sharding.agree_to_gather(not reuse.is_made(once, *gathering))
        call.hidden = once(*gathering)
    if call.sinks is not None:
        call.sinks = sharding.my_heads(call.sinks, 0)
    return sharding


def _dropout_of(module: Any) -> float:
    return module.attention_dropout.p if module.attention_dropout.training else 0.0


def _why_unfused(module: Any, call: Call) -> str | None:
    config = module.config
    if getattr(module, "softcap", None) is not None:
        return "no fused kernel of torch's has attn_logit_softcapping"
    if call.sinks is not None:
        simple = call.hidden is None and call.bias is None and len(call.query) == len(call.key)
        if not (simple and flash.takes(call.query, call.key, call.value, _dropout_of(module))):
            return f"softmax_type={config.softmax_type} is fused only in 16 bits and with no mask"
    if config.batch_invariant_mode:
        return "batch_invariant_mode is set"
    if config.deterministic_mode and call.query.is_cuda and not _torch_insists_on_determinism():
        return "deterministic_mode is set, and torch.use_deterministic_algorithms(True) is not"
    return None


def _torch_insists_on_determinism() -> bool:
    only_warns = torch.is_deterministic_algorithms_warn_only_enabled()
    return torch.are_deterministic_algorithms_enabled() and not only_warns


def _why_beyond_stock(module: Any, call: Call) -> str:
    if call.packing is not None or call.group is not None:
        return "its attention needs Transformer Engine"
    config = module.config
    drops_masks = config.masked_softmax_fusion or config.window_size
    return "stock's attention may drop its mask" if drops_masks and call.hidden is not None else ""


def _why_stock(original: Any, module: Any, call: Call) -> str | None:
    unequal = len(call.query) != len(call.key) and module.scale_mask_softmax.window_size is None
    if unequal and call.window(module) == CAUSAL:
        return "causal attention has unequal numbers of queries and keys"
    if torch.compiler.is_compiling():
        return None
    return bypass.why_not_body(
        original, module, but=("get_cuda_rng_tracker", "get_global_memory_buffer")
    )


def _random_stream(module: Any) -> contextlib.AbstractContextManager[None]:
    """Tensor-parallel ranks hold different heads, so each must drop differently."""
    from megatron.core.tensor_parallel import get_cuda_rng_tracker

    if module.config.sequence_parallel:
        return contextlib.nullcontext()
    return get_cuda_rng_tracker().fork()
