"""Rotary positions on packed rows.

With mrope the angles have a row for each token. Releases from 0.20 guess from `max_seqlen` whether
they do, and Transformer Engine's kernel always starts again at each document. Releases to 0.20
also split the angles among context-parallel ranks as if the row were one document.

Releases to 0.19 drop YaRN's scale on the way to that kernel, and 0.16 drops `rotary_interleaved`.
"""

import copy
import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch import Tensor

from ..._engine import Record
from .._megatron.overrides import overriding

_EMBEDDINGS = "megatron.core.models.common.embeddings.rotary_pos_embedding"


def with_the_right_angles(original: Callable[..., Any], record: Record) -> Callable[..., Any]:
    later_parameters = list(inspect.signature(original).parameters)[4:]
    # These are all the keywords of its call of the kernel.
    drops_interleaving = ("cp_size", "cp_rank") in inspect.unwrap(original).__code__.co_consts

    def apply_rotary_pos_emb(
        t: Tensor, freqs: Tensor, config: Any, cu_seqlens: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        if cu_seqlens is not None and getattr(config, "mrope_section", None) is not None:
            by_position = dict(zip(later_parameters, args, strict=False))
            return by_token(t, freqs, config, cu_seqlens, **by_position, **kwargs)
        if cu_seqlens is not None and config.apply_rope_fusion:
            scale = args[0] if args else kwargs.get("mscale", 1.0)
            is_dropped = scale != 1 or (drops_interleaving and config.rotary_interleaved)
            if is_dropped and record.takes():
                config = _unfused(config)
        return original(t, freqs, config, cu_seqlens, *args, **kwargs)

    def by_token(t: Tensor, freqs: Tensor, config: Any, cu_seqlens: Tensor, **options: Any) -> Any:
        ranks = dist.get_world_size(options.get("cp_group") or _context_parallel_group())
        if len(freqs) == len(t) * ranks and record.takes():
            config = _unfused(config)
            if "max_seqlen" in later_parameters:
                options["max_seqlen"] = 0  # a table longer than this is read by token
        elif len(freqs) == len(t) and record.takes():  # they are this rank's tokens alone
            return original(t.unsqueeze(1), freqs, config, None, **options).squeeze(1)
        return original(t, freqs, config, cu_seqlens, **options)

    return apply_rotary_pos_emb


def _context_parallel_group() -> Any:
    return sys.modules["megatron.core.parallel_state"].get_context_parallel_group()


def _unfused(config: Any) -> Any:
    if config.apply_rope_fusion:
        config = copy.copy(config)
        config.apply_rope_fusion = False
    return config


def keeping_every_angle(original: Callable[..., Any], record: Record) -> Callable[..., Any]:
    embeddings = sys.modules[_EMBEDDINGS]
    if "packed_seq" in inspect.signature(embeddings.MultimodalRotaryEmbedding.forward).parameters:
        return original
    signature = inspect.signature(original)

    def _preprocess(self: Any, *args: Any, **kwargs: Any) -> Any:
        if self.position_embedding_type == "mrope":
            packing = signature.bind(self, *args, **kwargs).arguments.get("packed_seq_params")
            if packing is not None and packing.qkv_format == "thd" and record.takes():
                with overriding(embeddings, get_pos_emb_on_this_cp_rank=lambda angles, *_: angles):
                    return original(self, *args, **kwargs)
        return original(self, *args, **kwargs)

    return _preprocess
