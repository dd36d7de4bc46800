"""A transformer layer's two halves, each a block between its norm and its residual connection."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from ..._engine import NotNeeded, Record
from .._megatron import bypass
from .._megatron.linear_call import Projected
from .._megatron.modes import megatron
from .._megatron.norms import are_absent
from .._megatron.options import why_other_base, why_unserved
from .._megatron.tape import Part, tape_of
from .attention_block import attention_block, read_inputs, why_no_attention_block
from .mlp_block import mlp_block, why_no_mlp_block

_LAYERS = "TransformerLayer", "MoETransformerLayer"
_FOR_MOE = "padding_mask", "input_ids"  # which attention and a dense MLP ignore
_SERVED = frozenset(
    """
    bias_dropout_add_exec_handler cross_attention cross_attn_bda hidden_dropout input_layernorm mlp
    mlp_bda off_interface pg_collection pre_cross_attn_layernorm pre_mlp_layernorm self_attention
    self_attn_bda training

    bias_dropout_fusion cuda_graph_impl cuda_graph_modules cuda_graph_scope fp4 fp8 params_dtype
    mhc_checkpoint_input_layernorm mhc_checkpoint_pre_mlp_layernorm mlp_chunks_for_prefill
    transformer_impl

    _input_layernorm_checkpoint_active _padding_mask_shape_seen _te_cuda_graph_mlp_capture_output
    attn_norm_manager input_layernorm_checkpoint mlp_norm_manager pre_mlp_norm_checkpoint
    """.split()  # noqa: SIM905
)
_SERVED_WITH_EXPERTS = _SERVED | {"is_moe_layer"}
_OFFLOADING = "__init__", "__enter__", "__exit__", "group_offload"


def attention_half(original: Callable[..., Any], record: Record) -> Callable[..., Any]:
    def _forward_attention(self: Any, hidden_states: Tensor, *surplus: Any, **call: Any) -> Any:
        inputs: Any = (
            "the call gives its arguments by position" if surplus else read_inputs(call, _FOR_MOE)
        )
        attention, tape = self.self_attention, tape_of(self)
        if not record.takes(
            why_no_attention_block(attention, hidden_states, inputs)
            or _why_cross_attention(self)
            or _why_own_code(self, original)
        ):
            tape.calls_other_code(Part.QKV, Part.ATTENTION, Part.PROJECTION)
            return original(self, hidden_states, *surplus, **call)
        bypass.wait_for_weights([attention])
        block = attention_block(
            record, attention, hidden_states, inputs, self.input_layernorm, tape
        )
        if tape.wanted and _why_other_addition(self.self_attn_bda):
            tape.calls_other_code(on=[block.output])
        return _add_residual(self, self.self_attn_bda, block), None

    return _forward_attention


def mlp_half(original: Callable[..., Any], record: Record) -> Callable[..., Any]:
    def why_stock(layer: Any, x: Tensor, more: tuple[Any, ...], call: dict[str, Any]) -> str | None:
        if why_other_base(layer.mlp, ("MLP",)):
            return NotNeeded("the layer has no dense MLP")
        inputs = read_inputs(call | dict(zip(["inference_context"], more, strict=False)), _FOR_MOE)
        if isinstance(inputs, str):
            return inputs
        return why_no_mlp_block(layer.mlp, x) or _why_own_code(layer, original)

    def _forward_mlp(self: Any, hidden_states: Tensor, *more: Any, **call: Any) -> Any:
        tape, stock = tape_of(self), functools.partial(original, self, hidden_states, *more, **call)
        if not record.takes(why_stock(self, hidden_states, more, call)):
            if tape.wanted and self.is_moe_layer:
                return tape.ending(stock, lambda: _why_experts_are_read(self, original))
            tape.calls_other_code(Part.PREACT, Part.OUTPUT)
            return stock()
        bypass.wait_for_weights([self.mlp])

        def ours() -> Any:
            block = mlp_block(record, self.mlp, hidden_states, self.pre_mlp_layernorm, tape)
            return _add_residual(self, self.mlp_bda, block)

        output = tape.ending(ours, lambda: _why_other_addition(self.mlp_bda))
        viewless = megatron("transformer.transformer_layer").make_viewless_tensor
        return viewless(inp=output, requires_grad=output.requires_grad, keep_graph=True)

    return _forward_mlp


def _add_residual(layer: Any, bias_dropout_add: Any, block: Projected) -> Any:
    with layer.bias_dropout_add_exec_handler():
        add = bias_dropout_add(layer.training, layer.config.bias_dropout_fusion)
        return add((block.output, block.bias), block.residual, layer.hidden_dropout)


def _why_other_addition(bias_dropout_add: Any) -> str | None:
    return bypass.why_not_function(bias_dropout_add, "the residual connection")


def _why_experts_are_read(layer: Any, original: Any) -> str | None:
    """Whether Megatron's code does more with their result than add the residual to it."""
    return (
        why_other_base(layer, _LAYERS)
        or why_unserved(layer, _SERVED_WITH_EXPERTS, original)
        or _why_other_addition(layer.mlp_bda)
        or bypass.why_hooked([layer.mlp])
        or bypass.why_not(layer.mlp, "__call__", "forward", deep=False)
    )


def _why_cross_attention(layer: Any) -> str | None:
    parts = layer.pre_cross_attn_layernorm, layer.cross_attention, layer.cross_attn_bda
    return None if are_absent(*parts) else "the layer has cross-attention, or a hook in its place"


def _why_own_code(layer: Any, original: Any) -> str | None:
    if layer.config.cuda_graph_impl == "transformer_engine":
        return NotNeeded("the layer's own code prepares Transformer Engine's CUDA graphs")
    offloading = vars(layer).get("off_interface")
    return (
        why_other_base(layer, _LAYERS)
        or why_unserved(layer, _SERVED, original, but=("make_viewless_tensor",))
        or (offloading and bypass.why_not(offloading, *_OFFLOADING))
    )
