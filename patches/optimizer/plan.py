"""What stays the same from step to step: where each gradient lies, and where each weight goes."""

import contextlib
import itertools
import operator
import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...ops.optimizer.passes import PLAIN, Adam, SumOfSquares
from .._megatron.overrides import overriding

_DECOUPLED = "decoupled_grad"


class Shard(NamedTuple):
    parameter: Tensor  # Adam's. With the distributed optimizer, a slice of the model's.
    group: int
    counted: bool  # in the norm. A copy of what another rank counts is not.
    model_parameter: Any
    start: int = 0  # in the model's parameter, and in its gradient
    bucket: Any = None  # the distributed optimizer writes to the bucket's weights
    start_in_bucket: int = 0

    def weight(self) -> Tensor | None:
        """The tensor that gets a copy of the parameter, unless they are the same memory."""
        weight = self.model_parameter if self.bucket is None else self.bucket.param_data
        if weight.dtype is not torch.float32:
            return weight
        same = weight.data_ptr() + 4 * self.start_in_bucket == self.parameter.data_ptr()
        return None if same else weight


class Plan:
    def __init__(self, optimizer: Any) -> None:
        self.optimizer, self.layout = optimizer, _layout(optimizer)
        self.shards = shards = _shards(optimizer)
        self.parameters = [shard.parameter for shard in shards]
        self.starts = [shard.start for shard in shards]
        self.groups = [shard.group for shard in shards]
        self.grad_name = _grad_name(optimizer)
        lengths = [parameter.numel() for parameter in self.parameters]
        self.adam_pass = Adam(lengths, self.groups)
        self.shares: Any = None  # of an offloaded update
        # Under a loss scaler copies are read too, as an overflow in any gradient skips the step.
        scaled = getattr(optimizer, "grad_scaler", None)
        self.read = [index for index, shard in enumerate(shards) if shard.counted or scaled]
        self.read_starts = [self.starts[index] for index in self.read]
        self.norm_pass = SumOfSquares(
            [lengths[index] for index in self.read], [shards[index].counted for index in self.read]
        )
        self.norms_apart = _norms_apart(self.parameters)
        self.marks = _marks(self.parameters)
        self.unsupported = _quantized(optimizer, shards)
        self._viewed: list[int] = []
        self._views: list[tuple[Tensor, Tensor]] = []

    def is_for(self, optimizer: Any) -> bool:
        if self.optimizer is not optimizer or self.layout != _layout(optimizer):
            return False
        marks = _marks(self.parameters)
        return len(marks) == len(self.marks) and all(map(operator.is_, marks, self.marks))

    def grads(self, gradients: list[Tensor]) -> list[tuple[Tensor, Tensor]]:
        """Each parameter with its slice of these, if that is fp32. Slicing is slow."""
        if (addresses := list(map(Tensor.data_ptr, gradients))) != self._viewed:
            self._viewed = addresses
            self._views = [
                (parameter, gradient.view(-1)[start:][: parameter.numel()].view_as(parameter))
                for parameter, gradient, start in zip(
                    self.parameters, gradients, self.starts, strict=True
                )
                if gradient.dtype is torch.float32
            ]
        return self._views


def plan_for(optimizer: Any) -> Plan:
    plan = vars(optimizer).get("_mega_adapt_plan")
    if plan is None or not plan.is_for(optimizer):
        plan = optimizer._mega_adapt_plan = Plan(optimizer)
    return plan


def _layout(optimizer: Any) -> list[list[int]]:
    return [list(map(id, group["params"])) for group in optimizer.param_groups]


def _marks(parameters: list[Tensor]) -> list[Any]:
    """All their attributes, since those such as `shared` decide what the norm counts."""
    entries = itertools.chain.from_iterable(map(dict.items, map(vars, parameters)))
    return [value for name, value in entries if name != _DECOUPLED]


def _grad_name(optimizer: Any) -> str:
    """A 16-bit parameter cannot have an fp32 `.grad`."""
    holds_masters = getattr(
        optimizer.config, "use_precision_aware_optimizer_no_fp8_or_ds_fp8", False
    )
    return _DECOUPLED if holds_masters else "grad"


def _norms_apart(parameters: list[Tensor]) -> set[str]:
    megatron = sys.modules["megatron.core.optimizer.optimizer"]
    if groups := getattr(megatron, "SEPARATE_GRAD_NORM_GROUPS", ()):
        return set(map(megatron._get_param_grad_norm_group, parameters)).intersection(groups)
    return set()


def _quantized(optimizer: Any, shards: list[Shard]) -> str | None:
    # Quantizing is a collective, so a rank that holds no part of such a weight must join in too.
    weights = [weight for buffer in getattr(optimizer, "buffers", ()) for weight in buffer.params]
    for weight in weights or [shard.model_parameter for shard in shards]:
        for tensor in weight, weight.data:
            if type(tensor) not in PLAIN:
                return f"a weight is a {type(tensor).__name__}"
    return None


def _shards(optimizer: Any) -> list[Shard]:
    if optimizer.is_stub_optimizer:
        return []
    in_model, counted, shards = _model_parameters(optimizer), _counted(optimizer), []
    for index, group in enumerate(optimizer.param_groups):
        for parameter in group["params"]:
            model_parameter = in_model.get(parameter, parameter)
            shard = Shard(parameter, index, parameter in counted, model_parameter)
            if model_parameter in getattr(optimizer, "model_param_gbuf_map", ()):
                ranges = optimizer._get_model_param_range_map(model_parameter)
                buffer, _, bucket = optimizer.model_param_gbuf_map[model_parameter]
                shard = shard._replace(
                    start=ranges["param"].start,
                    bucket=optimizer.buffers[buffer].buckets[bucket],
                    start_in_bucket=ranges["gbuf_world_in_bucket"].start,
                )
            shards.append(shard)
    return shards


def _model_parameters(optimizer: Any) -> dict[Tensor, Tensor]:
    pairs = (
        ("fp32_from_float16_groups", "float16_groups"),
        ("shard_fp32_from_float16_groups", "model_float16_groups"),
        ("shard_float16_groups", "model_float16_groups"),
        ("shard_fp32_groups", "model_fp32_groups"),
    )
    found: dict[Tensor, Tensor] = {}
    for adams, models in pairs:
        for groups in zip(
            getattr(optimizer, adams, ()), getattr(optimizer, models, ()), strict=True
        ):
            found.update(zip(*groups, strict=True))
    return found


def _counted(optimizer: Any) -> set[Tensor]:
    """Megatron picks gradients, so each parameter stands in as its own for a moment."""
    parameters, name = optimizer.get_parameters(), _grad_name(optimizer)
    grads = [getattr(parameter, name, None) for parameter in parameters]
    for parameter in parameters:
        setattr(parameter, name, parameter.detach())
    picked = set(grads_for_norm(optimizer))
    counted = {parameter for parameter in parameters if getattr(parameter, name) in picked}
    for parameter, grad in zip(parameters, grads, strict=True):
        setattr(parameter, name, grad)
    return counted


def picker_of(optimizer: Any) -> str:
    """The name of its method that lists the gradients which the norm counts."""
    name = "get_grads_for_grad_norm"
    return name if hasattr(optimizer, name) else "get_main_grads_for_grad_norm"


def grads_for_norm(optimizer: Any) -> list[Tensor]:
    with counting_every_expert(optimizer):
        return getattr(type(optimizer), picker_of(optimizer))(optimizer)


def counting_every_expert(optimizer: Any) -> contextlib.AbstractContextManager[None]:
    """Before 0.19, stock takes experts on the other dense tensor-parallel ranks for copies."""
    from megatron.core import parallel_state

    dense = parallel_state.get_tensor_model_parallel_group(check_initialized=False)
    experts = parallel_state.get_expert_tensor_parallel_group(check_initialized=False)
    if (
        not hasattr(optimizer, "expert_tp_group")
        and getattr(optimizer, "tp_group", dense) is dense
        and all(group.get("is_expert_parallel") for group in optimizer.param_groups)
    ):
        return overriding(optimizer, tp_group=experts)
    return contextlib.nullcontext()
