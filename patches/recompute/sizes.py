"""The bytes that one microbatch takes in a layer, on this rank."""

from typing import Any, NamedTuple

from .._megatron.tape import Part

_BYTES_A_SLOT = 32  # of the tables that sort tokens by expert


class Sizes(NamedTuple):
    hidden: int  # the layer's input
    parts: dict[Part, int]
    # At the peak of its backward pass, besides its input:
    least_in_stock: int
    most: int
    spared: int  # what stock holds there, and we do not


def sizes_of(config: Any, is_moe: bool, hidden: int, itemsize: int) -> Sizes:
    tp = config.tensor_model_parallel_size
    column = hidden // config.hidden_size  # one number for each token that this rank holds
    shard = column if config.sequence_parallel else column // tp
    heads, width = config.num_attention_heads, config.kv_channels
    context = shard * heads * width
    qkv = context * (1 + config.attention_output_gate) + 2 * shard * config.num_query_groups * width
    attention = context + shard * heads * 4 // itemsize  # with its log-sum-exp
    if config.context_parallel_size > 1:  # it also keeps what it exchanged
        attention += qkv + context

    inner, rows, received, tables = shard * config.ffn_hidden_size, 0, 0, 0
    if is_moe:
        topk, shards = config.moe_router_topk, config.expert_tensor_parallel_size or 1
        inner, rows = column * topk * config.moe_ffn_hidden_size, hidden * topk * shards
        received = rows * (config.expert_model_parallel_size * shards > 1)
        tables = column // itemsize * topk * shards * _BYTES_A_SLOT
    preact = inner * (1 + config.gated_linear_unit)
    # The norms' outputs. With experts, one of them, and the sorted tokens if they never travel.
    spared = hidden + (rows - received if is_moe else hidden)
    held = qkv + context + hidden + preact + received
    return Sizes(
        hidden,
        {
            Part.OUTPUT: tables,
            Part.ATTENTION: attention,
            Part.PROJECTION: hidden,
            Part.QKV: qkv,
            Part.PREACT: preact + received,
        },
        least_in_stock=held + preact + inner + spared,
        most=held + preact + inner + qkv + 5 * hidden + 2 * rows,
        spared=spared,
    )
