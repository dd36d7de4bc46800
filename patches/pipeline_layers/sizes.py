"""Reads a model's shape from a TransformerConfig or Megatron's arguments, with their defaults."""

import copy
import importlib
from typing import Any

from ..._engine.lookup import find_spec
from ...planner.costs import Shape
from ...planner.reading import read_noop_layers

MOST_LAYERS = 1024
_TOKENIZER_HOMES = ("megatron.core.tokenizers.utils.build_tokenizer", "megatron.training.tokenizer")


def shape_of_args(args: Any, **sizes: int) -> Shape:
    config = copy.copy(args)
    config.gated_linear_unit = args.swiglu or getattr(args, "quick_geglu", False)
    config.num_moe_experts = args.num_experts
    if args.ffn_hidden_size is None and args.swiglu and args.hidden_size:
        config.ffn_hidden_size = args.hidden_size * 8 // 3 // 64 * 64
    if not args.group_query_attention:
        config.num_query_groups = None
    if "vocab_size" not in sizes:
        sizes["vocab_size"] = args.padded_vocab_size or args.vocab_size or _tokenizers_size(args)
    return shape_of_config(config, **{"seq_length": args.seq_length, **sizes})


def _tokenizers_size(args: Any) -> int:
    """Megatron builds its tokenizer only after it has fixed the layout."""
    home = next(filter(find_spec, _TOKENIZER_HOMES), _TOKENIZER_HOMES[0])
    try:
        return importlib.import_module(home).build_tokenizer(copy.copy(args)).vocab_size
    except Exception as error:
        raise ValueError(
            f"auto needs the vocabulary's size, and the tokenizer did not give it ({error}). "
            "Write it as in 'auto, vocab_size=32000'"
        ) from error


def shape_of_config(config: Any, vocab_size: int = 0, seq_length: int = 0) -> Shape:
    if not (vocab_size and seq_length):
        raise ValueError(
            "auto needs the vocabulary's size and the sequence length. "
            "Write them as in 'auto, vocab_size=32000, seq_length=4096'"
        )
    hidden, layers = config.hidden_size, config.num_layers
    if not (hidden and config.num_attention_heads):
        raise ValueError("auto needs the hidden size and the number of attention heads")
    if layers > MOST_LAYERS:
        raise ValueError(f"auto plans at most {MOST_LAYERS} layers")
    ffn = config.ffn_hidden_size or 4 * hidden
    weights, width = _attention(config)
    return Shape(
        hidden=hidden,
        attention_weights=weights,
        attention_width=width,
        ffn=ffn,
        gated=config.gated_linear_unit,
        vocab=vocab_size,
        seq_length=seq_length,
        is_moe=_moe_pattern(config),
        noop_layers=read_noop_layers(getattr(config, "noop_layers", None), layers),
        experts=config.num_moe_experts or 0,
        top_k=config.moe_router_topk,
        expert_ffn=config.moe_ffn_hidden_size or ffn,
        shared_ffn=config.moe_shared_expert_intermediate_size or 0,
        mtp_layers=config.mtp_num_layers or 0,
        recomputed=(config.recompute_granularity, config.recompute_method) == ("full", "uniform"),
    )


def _attention(config: Any) -> tuple[int, int]:
    hidden, heads = config.hidden_size, config.num_attention_heads
    if not config.multi_latent_attention:
        channels = config.kv_channels or hidden // heads
        groups = config.num_query_groups or heads
        return 2 * hidden * channels * (heads + groups), heads * channels
    key, value = config.qk_head_dim + config.qk_pos_emb_head_dim, config.v_head_dim
    query = (
        config.q_lora_rank * (hidden + heads * key) if config.q_lora_rank else hidden * heads * key
    )
    down = hidden * (config.kv_lora_rank + config.qk_pos_emb_head_dim)
    up = config.kv_lora_rank * heads * (config.qk_head_dim + value)
    return query + down + up + heads * value * hidden, heads * (key + value) // 2


def _moe_pattern(config: Any) -> list[bool]:
    layers, frequency = config.num_layers, config.moe_layer_freq
    if not config.num_moe_experts:
        return [False] * layers
    if isinstance(frequency, int) and frequency > 0:
        return [index % frequency == 0 for index in range(layers)]
    if not isinstance(frequency, list) or len(frequency) != layers or set(frequency) - {0, 1}:
        raise ValueError(f"moe_layer_freq must be 1 or more, or a 0 or 1 for all {layers} layers")
    return list(map(bool, frequency))
