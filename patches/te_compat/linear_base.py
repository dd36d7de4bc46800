"""The weights of a linear stand-in: how they are split, marked, initialised and multiplied."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from megatron.core.tensor_parallel import layers
from megatron.core.tensor_parallel import random as megatron_random
from megatron.core.utils import (
    divide,
    get_pg_rank,
    get_pg_size,
    get_tensor_model_parallel_group_if_none,
)
from torch import Tensor

from ...ops._device import why_unsupported
from ...ops.linear.description import Fp8, Linear
from ...ops.linear.op import linear
from .._megatron.fp8 import recipe_for
from .._megatron.refusal import refuse
from . import flags
from .module import WithWeights, device_for

_SPLIT_AXES = {"column": {"weight": 0, "bias": 0}, "row": {"weight": 1}}


class LinearBase(WithWeights):
    weight_names: list[str]
    bias_names: list[str]
    apply_bias: bool
    te_return_bias: bool
    use_bias: bool
    # Megatron reads these. They steer fp8's caches and what is kept for backward.
    is_first_microbatch = None
    disable_parameter_transpose_cache = False
    save_original_input = True

    def __init__(
        self,
        input_size: int,
        output_size: int,
        *,
        parallel_mode: str | None,
        config: Any,
        init_method: Callable[[Tensor], Any],
        bias: bool,
        skip_bias_add: bool,
        is_expert: bool = False,
        tp_group: Any = None,
        stride: int = 1,
        name: str | None = None,
        tp_comm_buffer_name: str | None = None,
        symmetric_ar_type: str | None = None,
        skip_weight_param_allocation: bool = False,
        gtp_remat_group: Any = None,
        gtp_replica_group: Any = None,  # it matters only with the one before
    ) -> None:
        torch.nn.Module.__init__(self)  # Megatron's layers are bases only for `isinstance`
        if parallel_mode not in (*_SPLIT_AXES, "duplicated", None):
            raise ValueError(f"parallel_mode is column, row or duplicated, not {parallel_mode!r}.")
        flags.admit(config)
        shards = "expert_gtp_weight_remat_size" if is_expert else "gtp_weight_remat_size"
        refuse(
            skip_weight_param_allocation=skip_weight_param_allocation,
            gtp_remat_group=get_pg_size(gtp_remat_group) > 1,
            **{shards: getattr(config, shards, 1) > 1},
        )
        self.config, self.init_method, self.is_expert = config, init_method, is_expert
        self.name, self.ub_name, self.stride = name, tp_comm_buffer_name, stride
        self.symmetric_ar_type = symmetric_ar_type
        self.fuse_wgrad_accumulation = config.gradient_accumulation_fusion

        self._tp_group = get_tensor_model_parallel_group_if_none(tp_group, is_expert=is_expert)
        self._split_axes = _SPLIT_AXES.get(parallel_mode or "", {})
        ranks = get_pg_size(self._tp_group) if self._split_axes else 1
        self._whole_shape = output_size, input_size
        self.out_features = divide(output_size, ranks if parallel_mode == "column" else 1)
        self.in_features = divide(input_size, ranks if parallel_mode == "row" else 1)

        # The token dispatcher then communicates for the experts.
        dispatched = is_expert and (ranks > 1 or config.expert_model_parallel_size > 1)
        alone = dispatched or not self._split_axes
        self.parallel_mode = None if alone else parallel_mode
        self.tp_group = None if alone else self._tp_group
        self.tp_size = 1 if alone else ranks
        self.sequence_parallel = config.sequence_parallel and self.tp_size > 1
        vars(self).update(
            use_bias=bias,
            apply_bias=bias and not skip_bias_add,
            return_bias=bias and skip_bias_add,
            te_return_bias=bias and skip_bias_add,
            skip_bias_add=skip_bias_add,
        )
        self.rng_tracker_name = None
        if is_expert:
            self.rng_tracker_name = megatron_random.get_expert_parallel_rng_tracker_name()
        elif not self._split_axes:  # so that every rank draws the same
            self.rng_tracker_name = megatron_random.get_data_parallel_rng_tracker_name()

    def _add_weights(self, *suffixes: str) -> None:
        self.weight_names = [f"weight{suffix}" for suffix in suffixes]
        self.bias_names = [f"bias{suffix}" for suffix in suffixes]
        allreduce = not self.is_expert or _experts_join_dense_reduction(self.config, self._tp_group)
        shapes = {"weight": (self.out_features, self.in_features), "bias": (self.out_features,)}
        for suffix in suffixes:
            for kind, shape in shapes.items():
                if kind == "weight" or self.use_bias:
                    self._add(kind + suffix, shape, allreduce=allreduce, **self._marks(kind))
                else:
                    self.register_parameter(kind + suffix, None)

    def _add(self, name: str, shape: tuple[int, ...], **marks: Any) -> None:
        values = torch.empty(shape, dtype=self.config.params_dtype, device=device_for(self.config))
        parameter = torch.nn.Parameter(values)
        vars(parameter).update(marks)
        self.register_parameter(name, parameter)
        if not parameter.is_meta:
            self._fill(name, parameter)

    def _marks(self, kind: str) -> dict[str, Any]:
        """From these, Megatron learns which gradients to sum, and which to count in the norm."""
        if (axis := self._split_axes.get(kind)) is not None:
            split = {"partition_dim": axis, "partition_stride": self.stride}
            return {"tensor_model_parallel": True, **split}
        if self._split_axes:  # a row-parallel layer's bias
            return {"sequence_parallel": self.sequence_parallel}
        # Other tensor-parallel ranks may hold other experts, so there is nothing to sum.
        summed = self.config.sequence_parallel and not self.is_expert
        return {"tensor_model_parallel": False, "sequence_parallel": summed}

    def _initialize(self, name: str, values: Tensor) -> None:
        config, tracker = self.config, megatron_random.get_cuda_rng_tracker()
        if not name.startswith("weight"):
            values.zero_()
        elif not config.perform_initialization:
            return
        elif config.use_cpu_initialization and self._split_axes:
            # Every rank draws the whole weight, so that it is the same however it is split.
            axis = self._split_axes["weight"]
            layers._initialize_affine_weight_cpu(
                values,
                *self._whole_shape,
                values.size(axis),
                axis,
                self.init_method,
                stride=self.stride,
                rank=get_pg_rank(self._tp_group),
                world_size=get_pg_size(self._tp_group),
                skip_set_tensor_parallel_attributes=True,
            )
        elif config.use_cpu_initialization or not tracker.is_initialized():
            self.init_method(values)
        else:
            with tracker.fork(self.rng_tracker_name) if self.rng_tracker_name else tracker.fork():
                self.init_method(values)

    def _get_weight_tensors(self) -> list[Tensor]:
        """Quantisation-aware trainers replace this."""
        return [getattr(self, name) for name in self.weight_names]

    def _gemm(self, x: Tensor, weight: Tensor, bias: Tensor | None, splits: bool = False) -> Tensor:
        """`x @ weight.T + bias`. If it `splits` the columns, it makes their collectives too."""
        gathers = splits and self.sequence_parallel
        group = self.tp_group if splits else self._tp_group
        if recipe := recipe_for(self):
            mode: Any = "column" if splits else None
            layer = Linear(weight, bias, None, mode, group, gathers, self.fuse_wgrad_accumulation)
            return _in_fp8(x, layer._replace(fp8=Fp8(recipe)))  # type: ignore[no-any-return]
        if not weight.requires_grad:  # Megatron's function would give the bias no gradient
            output: Tensor = layers.linear_with_frozen_weight(
                x, weight, None, False, splits and not gathers, gathers, tp_group=group
            )
            return output if bias is None else output + bias
        # A weight that was computed from the parameter passes its gradient on through autograd.
        accumulates = self.fuse_wgrad_accumulation and (
            weight.is_leaf or hasattr(weight, "main_grad")
        )
        return layers.linear_with_grad_accumulation_and_async_allreduce(  # type: ignore[no-any-return]
            x, weight, bias, accumulates, splits and not gathers, gathers, tp_group=group
        )

    def set_tensor_parallel_group(self, tp_group: Any) -> None:
        self.tp_group = tp_group

    def backward_dw(self) -> None:
        """Weight gradients are never delayed."""

    __repr__ = torch.nn.Module.__repr__  # 0.16's layers have their own, which reads other sizes

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.use_bias}, TP={self.tp_size}"


@torch.compiler.disable
def _in_fp8(x: Tensor, layer: Linear) -> Tensor:
    reason = why_unsupported(x, layer.weight, layer.bias)
    if x.dtype != layer.weight.dtype or x.size(-1) != layer.weight.size(1) or x.dim() < 2:
        reason = "the input has another shape or type than the weight"
    refuse(**{f"fp8 where {reason}": reason})
    return linear(x, layer)[0]


def _experts_join_dense_reduction(config: Any, tp_group: Any) -> bool:
    """Releases differ in this, so a tiny layer of Megatron's own is asked."""
    tiny = copy.copy(config)
    tiny.use_cpu_initialization, tiny.perform_initialization = True, False
    tiny.sequence_parallel = tiny.gradient_accumulation_fusion = False
    layer = layers.ColumnParallelLinear(
        1, get_pg_size(tp_group), config=tiny, init_method=None, is_expert=True, tp_group=tp_group
    )
    return bool(layer.weight.allreduce)
