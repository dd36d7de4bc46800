"""This rank's experts, read from Megatron's modules at each call, since any part may be swapped."""

import functools
import inspect
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._engine import Record
from ...kernels.activation.options import Activation
from ...kernels.internals import in_torch_func, is_under_torch_fsdp, own_parameters
from ...ops._device import FLOAT_TYPES, lacks_kernels
from ...ops.moe.adapters import ExpertAdapters
from ...ops.moe.experts import run_experts, why_no_tma
from .._megatron import bypass, fp8
from .._megatron.adapters import Adapted, read_adapted, record_of
from .._megatron.linears import is_stand_in, stand_in_for
from .._megatron.modes import is_in_fp8_autocast, megatron
from .._megatron.tape import NO_TAPE, Tape
from . import verifying

_EXPERTS = ("SequentialMLP", "TEGroupedMLP")
NOT_SERVED = ("_fused_forward",)  # its flag sends the layer to stock
_PADDINGS = ("quantization_padding", "quantization_unpadding")
_PARTS = {
    *("MLP", "ColumnParallelLinear", "RowParallelLinear"),
    *("TEColumnParallelLinear", "TERowParallelLinear"),
    *("TEColumnParallelGroupedLinear", "TERowParallelGroupedLinear"),
}


class LocalExperts:
    """Ask `why_stock` first, which also finds the weights."""

    def __init__(
        self, module: Any, record: Record, tape: Tape = NO_TAPE, is_called: bool = False
    ) -> None:
        """If the module `is_called`, its own hooks have run."""
        self.module, self.record, self.tape, self.is_called = module, record, tape, is_called

    def why_stock(self, hidden_states: Tensor) -> str | None:
        return (
            bypass.why_other_class(self.module, _EXPERTS)
            or self._read_modules()
            or self._read_weights(hidden_states)
            or self._read_adapters()
            or self._read_activation()
            or self._read_recipe()
        )

    def __call__(
        self, tokens: Tensor, weights: Tensor, chosen: Tensor, rows: int | None = None
    ) -> Tensor:
        bypass.wait_for_weights([*self.modules, *self.adapters_modules])
        if self.module.config.fp8:  # in a layer that stays in 16 bits too
            stand_in_for(self.linears)
        if self.recipe:
            fp8.record().note()
        elif reason := why_no_tma(tokens):
            self.record.note(reason)
        for record in self.adapters_records:
            record.takes()
        config = self.module.config
        arguments = tokens, weights, chosen, *self.matrices, self.activation
        others = self.biases, rows, self.adapters
        verifying.check(self.record, config.activation_func, *arguments, *others, self.recipe)
        fusion = config.gradient_accumulation_fusion
        return run_experts(*arguments, fusion, *others, self.tape.keeps_preact, self.recipe)

    def _read_modules(self) -> str | None:
        """Those that stock would call, in its order."""
        experts = self.module
        self.is_grouped = type(experts).__name__ == "TEGroupedMLP"
        self.mlps = [experts] if self.is_grouped else list(experts.local_experts)
        if reason := None if self.is_grouped else _other_part(self.mlps):
            return reason
        self.linears = [each for mlp in self.mlps for each in (mlp.linear_fc1, mlp.linear_fc2)]
        if reason := self._unwrap() or _other_part(self.linears):
            return reason
        if is_under_torch_fsdp(experts):
            return "the model is wrapped in FSDP"
        own = [] if self.is_called else [experts]
        self.modules = [*own, *(() if self.is_grouped else self.mlps), *self.linears]
        if experts.config.fp8:  # our casts pad themselves
            paddings = (getattr(experts, name, None) for name in _PADDINGS)
            self.modules += [each for each in paddings if isinstance(each, torch.nn.Module)]
        return bypass.why_not_modules(self.modules, but=NOT_SERVED)

    def _unwrap(self) -> str | None:
        """Takes the linear layers out of their adapters' wrappers."""
        self.adapted: dict[int, Adapted] = {}
        self.adapters_modules: list[Any] = []
        self.adapters_records: set[Record] = set()
        for index, module in enumerate(self.linears):
            if (record := record_of(module)) is not None:
                if isinstance(adapted := read_adapted(module, record), str):
                    return adapted
                self.linears[index], self.adapted[index] = adapted.base, adapted
                self.adapters_modules += module, *adapted.modules
                self.adapters_records.add(record)
        return None

    def _read_adapters(self) -> str | None:
        self.adapters: list[ExpertAdapters | None] = [None, None]
        for half, matrices in enumerate(self.matrices if self.adapted else ()):
            found = [each for i, each in self.adapted.items() if i % 2 == half and each.down]
            if not found:
                continue
            if (self.module.config.expert_tensor_parallel_size or 1) > 1:
                return "the experts have adapters, and tensor parallelism"
            downs, ups = [w for it in found for w in it.down], [w for it in found for w in it.up]
            is_each = len(found) == len(self.mlps) and len({it[3:5] for it in found}) == 1
            if not (is_each and _fit(downs, ups, matrices)):
                return "the experts' adapters differ from each other, or from their layers"
            self.adapters[half] = ExpertAdapters(downs, ups, found[0].scale, found[0].dropout)
        return None

    def _read_weights(self, hidden_states: Tensor) -> str | None:
        self.matrices = self._parameters("weight")
        self.biases = self._parameters("bias") if self.module.config.add_bias_linear else None
        weights = [each for half in (*self.matrices, *(self.biases or ())) for each in half]
        if set(map(type, weights)) != {torch.nn.Parameter}:
            return "the experts' weights are not plain parameters"
        if hasattr(weights[0], "__fsdp_param__"):
            return "the model is wrapped in FSDP"
        if {each.dtype for each in weights} != {hidden_states.dtype}:
            return "the tokens and the experts' weights differ in type"
        return None

    def _parameters(self, kind: str) -> tuple[list[Any], list[Any]]:
        """Each expert's, in the first linear layer and in the second."""
        held = [own_parameters(linear) for linear in self.linears]
        names = _numbered(kind, self.module.num_local_experts) if self.is_grouped else (kind,)
        first, second = ([each.get(name) for each in held[i::2] for name in names] for i in (0, 1))
        return first, second

    def _read_recipe(self) -> str | None:
        config, self.recipe = self.module.config, None
        if is_in_fp8_autocast():
            found: Any = fp8.recipe_of_te(config, *(half[0] for half in self.matrices))
        elif config.fp8:
            recipes = {fp8.recipe_for(each) if is_stand_in(each) else None for each in self.linears}
            found = recipes.pop() if len(recipes) == 1 else "only some of the layers are in fp8"
        else:
            return None
        if found and not all(map(fp8.can_run_in, self.linears)):
            return "Megatron's own linear layers have no fp8"
        self.recipe = None if isinstance(found, str) else found
        return found if isinstance(found, str) else None

    def _read_activation(self) -> str | None:
        config = self.module.config
        function, gated = config.activation_func, config.gated_linear_unit
        name = _activation_names().get(function) if inspect.isroutine(function) else None
        if name is None or any(mlp.activation_func is not function for mlp in self.mlps):
            return "we do not know the experts' activation"
        if reason := bypass.why_not_function(function, "the experts' activation"):
            return reason
        clamp, offset = config.activation_func_clamp_value, config.glu_linear_offset
        if config.bias_activation_fusion:
            if not gated or name not in ("silu", "quick_gelu"):
                return "Megatron refuses bias_activation_fusion for this activation in experts"
            if name == "silu":  # Megatron's fused one ignores the offset, and once the clamp too
                clamp, offset = clamp if _fused_swiglu_clamps() else None, 0.0
        self.activation = Activation(name, gated, *((clamp, offset) if gated else ()))
        return None


def _fit(downs: list[Tensor], ups: list[Tensor], matrices: list[Tensor]) -> bool:
    rank, (outputs, inputs), dtype = ups[0].size(-1), matrices[0].shape, matrices[0].dtype
    for factors, shape in (downs, (rank, inputs)), (ups, (outputs, rank)):
        count = len(factors) * factors[0].shape[:-2].numel()
        kinds = {(each.shape[-2:], each.dtype) for each in factors}
        if kinds != {(shape, dtype)} or count not in (1, len(matrices)):
            return False
    return True


def _other_part(modules: list[Any]) -> str | None:
    one_of_each_class = {type(each): each for each in modules}.values()
    reasons = (bypass.why_other_class(each, _PARTS) for each in one_of_each_class)
    return next(filter(None, reasons), None)


def why_not_these(hidden_states: Tensor) -> str | None:
    if hidden_states.dtype not in FLOAT_TYPES or type(hidden_states) is not Tensor:
        return "the tokens are not a plain tensor of float32, float16 or bfloat16"
    if torch.is_autocast_enabled(hidden_states.device.type) or in_torch_func():
        return "the call is inside torch.autocast or torch.func"
    return lacks_kernels(hidden_states)


@functools.cache
def _numbered(kind: str, count: int) -> tuple[str, ...]:
    return tuple(f"{kind}{index}" for index in range(count))


def _activation_names() -> dict[Any, Any]:
    experts = megatron("transformer.moe.experts")
    names = {F.silu: "silu", F.gelu: "gelu", F.relu: "relu"}
    return names | {getattr(experts, name): name for name in ("quick_gelu", "squared_relu")}


@functools.cache
def _fused_swiglu_clamps() -> bool:
    fused = megatron("fusions.fused_bias_swiglu").weighted_bias_swiglu_impl
    return "clamp_value" in inspect.signature(fused).parameters
