"""Megatron's `DotProductAttention`, with all that it otherwise leaves to Transformer Engine."""

import contextlib
import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._engine import Record, settings, verification
from ...kernels.internals import has_forward_hooks
from ...ops.attention import flash, unfused
from ...ops.attention.context_parallel import Sharding, sharding_of
from ...ops.attention.fused import attention
from ...ops.attention.masks import CAUSAL, Mask
from . import arguments, reuse, verifying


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
        packing, bias = packed_seq_params, attention_bias
        group = arguments.context_parallel_group(self, packing)
        by_type = getattr(self, "follows_mask_type", False)
        mask_type = (attn_mask_type or self.attn_mask_type).name
        hidden = attention_mask
        if by_type:
            hidden = arguments.mask_of_type(hidden, mask_type, arguments.is_packed(packing))

        why_unfused = _why_unfused(self, query, key, value, hidden, bias)
        why_stock = None
        if unknown:
            why_stock = f"the call sets {next(iter(unknown))}, which we do not implement"
        elif not by_type and group is None and packing is None and bias is None:
            why_stock = why_unfused or _why_stock(self, query, key, hidden)
        if not record.takes(why_stock):
            if group is not None:  # stock would attend within each rank's tokens, without a word
                raise RuntimeError(
                    "Megatron's local attention has no context parallelism without mega_adapt's "
                    f"`attention` feature, and {why_stock or 'that is off for this call'}."
                )
            given = attention_mask, attn_mask_type, bias, packing
            return original(self, query, key, value, *given, **unknown)
        if why_unfused:
            record.note(f"the scores are stored: {why_unfused}")

        packed = arguments.is_packed(packing)
        if one_row := query.dim() == 3:
            query, key, value = query[:, None], key[:, None], value[:, None]
        once = reuse.in_layer(self.layer_number)
        heads, sinks = query.size(2), self.softmax_offset
        if hidden is not None:
            keys = len(key) * (1 if group is None else group.size())
            hidden = once(arguments.checked_mask, hidden, query.size(1), heads, len(query), keys)

        sharding = None
        if group is not None:
            _check_shardable(query, key, bias)
            offsets = arguments.storage_offsets(packing) if packed else None
            zigzag = getattr(self.config, "attention_cp_layout", "zigzag") == "zigzag"
            tokens = len(query) * group.size()
            sharding = once(sharding_of, group, tokens, offsets, zigzag, query.device)
            query, key, value = sharding.to_heads(query, key, value)
            hidden = None if hidden is None else once(Sharding.whole_mask, sharding, hidden)
            sinks = None if sinks is None else sharding.my_heads(sinks, 0)

        queries, keys = len(query), len(key)
        if by_type or packed:
            window = arguments.window_of_type(self, mask_type, queries, keys)
        else:
            window = arguments.stock_window(self, hidden, queries)
        documents = arguments.documents(self, packing, queries, keys, once) if packed else None
        mask = once(Mask, queries, keys, window, hidden, documents, query.dtype, query.device)

        # Layer scaling divides the scores by a number, and multiplies them again in the softmax.
        again = self.scale_mask_softmax.scale or 1
        scale = self.softmax_scale * again
        dropout = self.attention_dropout.p if self.attention_dropout.training else 0.0
        with _random_stream(self) if dropout else contextlib.nullcontext():
            if why_unfused:
                cap = getattr(self, "softcap", None)
                output = unfused.attention(
                    query, key, value, mask, scale, dropout, bias, sinks, cap and cap * again
                )
            else:
                output = attention(query, key, value, mask, scale, dropout, bias, sinks)
        comparable = settings.current.verify and not why_unfused and bias is None
        if comparable and verification.is_due(record, self):
            verifying.compare(record, original, self, (query, key, value), mask, scale, sinks)

        if sharding is not None:
            output = sharding.to_tokens(output, heads)
        return output.flatten(1 if one_row else 2).contiguous()

    return forward


def _why_unfused(
    module: Any, query: Tensor, key: Tensor, value: Tensor, hidden: Any, bias: Tensor | None
) -> str | None:
    config = module.config
    if getattr(module, "softcap", None) is not None:
        return "no fused kernel of torch's has attn_logit_softcapping"
    if module.softmax_offset is not None and not (
        hidden is None
        and bias is None
        and len(query) == len(key)
        and flash.takes(query, key, value)
    ):
        return f"softmax_type={config.softmax_type} is fused only in 16 bits, with no mask or bias"
    if config.batch_invariant_mode:
        return "batch_invariant_mode is set"
    if config.deterministic_mode and query.is_cuda and not _torch_insists_on_determinism():
        return "deterministic_mode is set, and torch.use_deterministic_algorithms(True) is not"
    return None


def _torch_insists_on_determinism() -> bool:
    only_warns = torch.is_deterministic_algorithms_warn_only_enabled()
    return torch.are_deterministic_algorithms_enabled() and not only_warns


def _why_stock(module: Any, query: Tensor, key: Tensor, hidden: Any) -> str | None:
    softmax, dropout = module.scale_mask_softmax, module.attention_dropout
    if type(softmax).__name__ != "FusedScaleMaskSoftmax" or type(dropout) is not torch.nn.Dropout:
        return "its scale_mask_softmax or attention_dropout was replaced"
    if has_forward_hooks(softmax) or has_forward_hooks(dropout):
        return "a hook wants the attention probabilities"
    unequal = len(query) != len(key) and softmax.window_size is None
    if unequal and arguments.stock_window(module, hidden, len(query)) == CAUSAL:
        return "causal attention has unequal numbers of queries and keys"
    return None


def _check_shardable(query: Tensor, key: Tensor, bias: Tensor | None) -> None:
    if bias is not None:
        raise NotImplementedError(
            "Without Transformer Engine, attention_bias is not served with context parallelism."
        )
    if len(query) != len(key):
        raise NotImplementedError(
            "Without Transformer Engine, context parallelism needs as many queries as keys on "
            f"each rank, and this call has {len(query)} and {len(key)}."
        )


def _random_stream(module: Any) -> contextlib.AbstractContextManager[None]:
    """Tensor-parallel ranks hold different heads, so each must drop differently."""
    from megatron.core.tensor_parallel import get_cuda_rng_tracker

    if module.config.sequence_parallel:
        return contextlib.nullcontext()
    return get_cuda_rng_tracker().fork()
