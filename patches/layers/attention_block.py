"""Self-attention: norm, GEMM, split with QK norms and RoPE, core attention, GEMM."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from ..._engine import NotNeeded, Record
from ...ops._device import why_unsupported
from .._megatron import bypass
from .._megatron.linear_call import Projected
from .._megatron.options import why_other_base, why_unserved
from .._megatron.tape import NO_TAPE, Part, Slot, Tape
from .projection import project
from .qkv import split, why_no_split, without_gate
from .rope import angles_of_a_packed_row, has_simple_angles

# The methods among these are called as stock calls them, or serve only inference.
_SERVED = frozenset(
    """
    _yarn_concentration_factor attention_type attn_mask_type checkpoint_core_attention
    core_attention hidden_size_per_attention_head k_layernorm layer_number linear_proj linear_qkv
    num_attention_heads_per_partition num_query_groups_per_partition pg_collection q_layernorm
    tp_group training world_size

    attention_output_gate attn_logit_softcapping cuda_graph_impl cuda_graph_scope
    layernorm_epsilon layernorm_zero_centered_gamma no_rope_freq normalization num_query_groups
    qk_l2_norm qk_layernorm rotary_interleaved softmax_scale

    _adjust_key_value_for_inference _checkpointed_attention_forward _dynamic_core_attention_forward
    _apply_output_gate _get_inference_softmax_offset flash_decode_and_prefill
    """.split()  # noqa: SIM905
)
_CALLED = (
    *("_checkpointed_attention_forward", "_apply_output_gate"),
    "_yarn_get_concentration_factor_from_config",
)


class Inputs(NamedTuple):
    """What Megatron gives attention in training, besides the hidden states."""

    attention_mask: Any = None
    rotary_pos_emb: Any = None
    attention_bias: Tensor | None = None
    packed_seq_params: Any = None


def attention_block(
    record: Record,
    attention: Any,
    x: Tensor,
    inputs: Inputs,
    norm: Any = None,
    tape: Tape = NO_TAPE,
) -> Projected:
    """For backward it keeps x, the queries, keys and values, and core attention's output.

    With QK norms, it keeps `joined` too.
    """
    angles, packing = inputs.rotary_pos_emb, inputs.packed_seq_params
    skips_rope = attention.config.no_rope_freq
    if skips_rope and skips_rope[attention.layer_number - 1]:
        angles = None
    elif angles is not None and packing is not None:
        angles = angles_of_a_packed_row(attention, x, angles, packing)

    joined, _, residual = project(record, attention.linear_qkv, x, norm, Slot(tape, Part.QKV))
    joined, gate = without_gate(attention, joined)
    heads = split(record, attention, joined, angles)
    del joined
    heads = heads if packing is None else [each.squeeze(1) for each in heads]
    context = _attend(attention, heads, inputs, tape)
    if packing is not None:
        context = context.reshape(len(context), 1, -1)
    if gate is not None:
        context = attention._apply_output_gate(context, gate)
    output, bias, _ = project(
        record, attention.linear_proj, context, None, Slot(tape, Part.PROJECTION)
    )
    return Projected(output, bias, residual)


def _attend(attention: Any, heads: Any, inputs: Inputs, tape: Tape) -> Any:
    core, packing = attention.core_attention, inputs.packed_seq_params
    if attention.checkpoint_core_attention and attention.training:
        core = attention._checkpointed_attention_forward
    if tape.wanted and _why_not_kept(attention, packing):
        tape.calls_other_code(Part.ATTENTION, on=heads)

    def attend(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None) -> Any:
        options = {"attn_mask_type": attention.attn_mask_type, "packed_seq_params": packing}
        return core(query, key, value, inputs.attention_mask, attention_bias=bias, **options)

    return tape.run(Part.ATTENTION, attend, *heads, inputs.attention_bias)


def _why_not_kept(attention: Any, packing: Any) -> Any:
    """Core attention would run once, where stock runs it twice."""
    core = attention.core_attention
    mask_function = getattr(getattr(core, "scale_mask_softmax", None), "mask_func", None)
    return (
        getattr(packing, "cp_group", None) is not None
        or attention.checkpoint_core_attention
        or bypass.why_other_class(core, ("DotProductAttention", "TEDotProductAttention"))
        or bypass.why_not_modules(list(core.modules()))
        or (mask_function and bypass.why_not_function(mask_function, "mask_func"))
    )


def read_inputs(call: dict[str, Any], ignored: tuple[str, ...] = ()) -> Inputs | str:
    for name, value in call.items():
        if value is not None and name not in Inputs._fields and name not in ignored:
            if name in ("inference_context", "inference_params"):
                return NotNeeded("the call is for inference")
            return f"the call sets {name}, which we do not implement"
    return Inputs(*map(call.get, Inputs._fields))


def why_no_attention_block(
    attention: Any, x: Tensor, inputs: Inputs | str, original: Any = None
) -> str | None:
    if isinstance(inputs, str):
        return inputs
    if why_other_base(attention, ("SelfAttention",)) or attention.config.multi_latent_attention:
        return NotNeeded("it is not Megatron's plain self-attention")
    _, angles, _, packing = inputs
    if not isinstance(angles, Tensor | None) or not has_simple_angles(
        attention, x, angles, packing
    ):
        return NotNeeded("these rotary positions are applied after the split")
    reason = why_no_split(attention) or why_unsupported(x)
    return reason or why_unserved(attention, _SERVED, original, _CALLED)


def without_its_layer(original: Callable[..., Any], record: Record) -> Callable[..., Any]:
    """Where the layer's own code must call its attention."""

    def forward(self: Any, *args: Any, **call: Any) -> Any:
        inputs: Any = read_inputs(call | dict(zip(Inputs._fields, args[1:2], strict=False)))
        reason = None if len(args) in (1, 2) else "the call gives its arguments in another form"
        if not record.takes(reason or why_no_attention_block(self, args[0], inputs, original)):
            return original(self, *args, **call)
        return attention_block(record, self, args[0], inputs)[:2]

    return forward
