"""Reads a linear layer into a `Linear`: Megatron's own, Transformer Engine's, or our stand-in."""

import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ...kernels.hardware import is_hopper
from ...kernels.internals import own_parameters
from ...kernels.norm.options import Norm
from ...ops._collectives import shard_of
from ...ops._fp8 import Recipe
from ...ops.linear.description import Adapter, Fp8, InputNorm, Linear
from . import bypass, fp8
from .adapters import Adapted, read_adapted, record_of
from .modes import is_batch_invariant, is_in_fp8_autocast
from .norms import are_whole
from .options import why_unserved
from .taking_part import buckets_start_in_order

_LOCAL = {"ColumnParallelLinear": "column", "RowParallelLinear": "row"}
_WITH_NORM = "TELayerNormColumnParallelLinear"
_CLASSES = {*_LOCAL, _WITH_NORM, "TEColumnParallelLinear", "TERowParallelLinear"}
# The attributes that we read, or that change no result. Any other that is set needs the module.
_SERVED = frozenset(
    """
    allreduce_dgrad bias gradient_accumulation_fusion gtp_remat_size input_is_parallel input_size
    output_size_per_partition sequence_parallel skip_bias_add tp_group training weight

    _tp_group apply_bias bias_names eps fuse_wgrad_accumulation is_first_microbatch layer_norm_bias
    layer_norm_weight normalization parallel_mode return_bias te_return_bias tp_size use_bias
    weight_names zero_centered_gamma

    _bi_tp_forward _bi_tp_local_shards _is_fsdp2 activation_dtype bwd_ln_sm_margin fp8_meta
    fwd_ln_sm_margin gemm_bias_unfused_add inf_ln_sm_margin name quantizers save_original_input
    tp_group_initialized wgrad_store

    _fp8_workspaces fp8 fp8_initialized fp8_meta_tensors_initialized
    """.split()  # noqa: SIM905
)
_SERVED_UNDER_ADAPTER = _SERVED | {"return_layernorm_output", "return_layernorm_output_gathered"}
_NEED_TE = (
    *("fp4", "tp_comm_overlap", "delay_wgrad_compute"),
    *("cpu_offloading", "fine_grained_activation_offloading"),
)


class Reading(NamedTuple):
    layer: Linear
    bias: Tensor | None  # that the layer leaves to its caller
    modules: Sequence[Any]  # all that would be called; the first holds the weight


def read_linear(module: Any, is_called: bool = False) -> Reading | str:
    """Or the reason why the module must be called. Call `stand_in_for` before you run it.

    `is_called` is for an adapter's wrapper whose own hooks have run.
    """
    if (record := record_of(module)) is None:
        found = _read(module, _SERVED)
        return found if isinstance(found, str) else Reading(*found, [module])
    adapted = read_adapted(module, record, is_called)
    found = adapted if isinstance(adapted, str) else _read(adapted.base, _SERVED_UNDER_ADAPTER)
    if isinstance(adapted, str) or isinstance(found, str):
        return str(found)
    adapter = _adapter_for(found[0], adapted) if adapted.down else None
    if isinstance(adapter, str):
        return adapter
    modules = [adapted.base, *adapted.modules, *([] if is_called else [module])]
    return Reading(found[0]._replace(adapter=adapter), found[1], modules)


def _adapter_for(layer: Linear, adapted: Adapted) -> Adapter | str:
    down, up = factors = adapted.down[0], adapted.up[0]
    shapes, sharing = [list(each.shape) for each in factors], None
    if layer.parallel_mode:
        index, ranks = int(layer.parallel_mode == "row"), shard_of(layer.group)[1]
        if len(factors[index]) != (up.size(-1), len(layer.weight))[index]:
            shapes[index][0] *= ranks
            sharing = "sharded"
        elif not (layer.sequence_parallel and getattr(factors[index], "sequence_parallel", False)):
            sharing = "replicated"  # or Megatron adds up the gradients, after the last microbatch
    elif any(_is_parallel(each) for each in adapted.modules):
        return "the adapter makes collectives, and its layer none"
    rank, (outputs, inputs) = up.size(-1), layer.weight.shape
    if shapes != [[rank, inputs], [outputs, rank]] or {down.dtype, up.dtype} != {
        layer.weight.dtype
    }:
        return "the adapter has another shape or type than its layer"
    return Adapter(down, up, adapted.scale, adapted.dropout, sharing)  # type: ignore[arg-type]


def _is_parallel(module: Any) -> bool:
    is_split = shard_of(getattr(module, "tp_group", None))[1] > 1
    return is_split and getattr(module, "parallel_mode", "column") in ("column", "row")


def _read(module: Any, served: frozenset[str]) -> tuple[Linear, Tensor | None] | str:
    if reason := bypass.why_other_class(module, _CLASSES) or why_unserved(module, served):
        return reason
    held = own_parameters(module)
    if "weight" not in held or not are_whole(module, *(w for w in held.values() if w is not None)):
        return "its weights are sharded further, quantised or computed"
    config = module.config
    in_shards = getattr(config, "batch_invariant_tp_shards", None)
    if is_batch_invariant() or config.batch_invariant_mode or in_shards:
        return "batch-invariant mode fixes the order of the sums"
    name = type(module).__name__
    return _read_local(module, _LOCAL[name]) if name in _LOCAL else _read_te(module)


def stand_in_for(modules: Sequence[Any]) -> None:
    """What calling them would have done, besides their arithmetic."""
    bypass.wait_for_weights(modules)
    for module in modules:
        if vars(module).get("is_first_microbatch"):  # or its next call would overwrite main_grad
            module.is_first_microbatch = False
            vars(module).get("_fp8_workspaces", {}).clear()  # or then use the last step's casts


def _read_local(module: Any, mode: Any) -> tuple[Linear, Tensor | None] | str:
    group, bias = module.tp_group, own_parameters(module).get("bias")
    is_split, by_tokens = shard_of(group)[1] > 1, bool(module.sequence_parallel)
    if getattr(module, "gtp_remat_size", 1) > 1:
        return "its weights are sharded further"
    whole_input = mode == "row" and not module.input_is_parallel
    if is_split and (whole_input or (mode == "column" and by_tokens == module.allreduce_dgrad)):
        return "its collectives are not the usual ones"
    added, left = (None, bias) if module.skip_bias_add else (bias, None)
    mode, fusion = mode if is_split else None, module.gradient_accumulation_fusion
    return Linear(module.weight, added, None, mode, group, by_tokens, fusion), left


def _read_te(module: Any) -> tuple[Linear, Tensor | None] | str:
    is_tes, recipe = not is_stand_in(module), None
    if is_tes and (reason := _why_te(module)):
        return reason
    if is_tes and (module.config.fp8 or is_in_fp8_autocast()):
        if isinstance(found := _recipe_on_te(module), str):
            return found
        recipe = found and Fp8(found)
    held, before = own_parameters(module), None
    if type(module).__name__ == _WITH_NORM:
        is_rms = module.normalization == "RMSNorm"
        options = Norm(float(module.eps), is_rms, bool(module.zero_centered_gamma))
        before = InputNorm(
            module.layer_norm_weight, None if is_rms else module.layer_norm_bias, options
        )
    bias = module.bias if module.use_bias else None
    added, left = (bias, None) if module.apply_bias else (None, bias)
    mode, by_tokens = module.parallel_mode if module.tp_size > 1 else None, module.sequence_parallel
    fusion = module.fuse_wgrad_accumulation
    layer = Linear(held["weight"], added, before, mode, module.tp_group, by_tokens, fusion)
    return layer._replace(fp8=recipe) if recipe else layer, left


def _recipe_on_te(module: Any) -> Recipe | str | None:
    """None for a layer that stays in 16 bits."""
    if module.tp_size > 1:  # a rank that had to call it would make other collectives than ours
        return "under fp8, Transformer Engine's tensor parallelism has collectives of its own"
    if not is_in_fp8_autocast():
        return None
    if not is_hopper(module.weight.get_device()):
        return "our fp8 is known to be faster than Transformer Engine's only on Hopper"
    return fp8.recipe_of_te(module.config, module.weight)


def is_stand_in(module: Any) -> bool:
    return type(module).__module__.startswith("mega_adapt.")


def _why_te(module: Any) -> str | None:
    config = module.config
    for name in _NEED_TE:
        if getattr(config, name):
            return f"{name} needs Transformer Engine's code"
    if config.cuda_graph_impl == "transformer_engine":  # it finds its modules by calling them
        return "its CUDA graphs need Transformer Engine's code"
    debugging = sys.modules.get("transformer_engine.debug.pytorch.debug_state")
    if debugging and debugging.TEDebugState.debug_enabled:
        return "Transformer Engine's debugger is on"
    if not buckets_start_in_order():  # its gradients arrive in another order than ours
        return "on Transformer Engine's layers, we need the feature grad_buckets"
    return None
