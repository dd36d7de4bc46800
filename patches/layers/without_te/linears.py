"""Transformer Engine's linear layers, built on Megatron's own.

They have the class names that Megatron gives Transformer Engine's, since weight converters tell
from those how a weight is split.
"""

from collections.abc import Callable
from typing import Any

import torch
from megatron.core.tensor_parallel import layers
from megatron.core.tensor_parallel import random as megatron_random
from megatron.core.transformer.utils import (
    ensure_metadata_has_dp_cp_group,
    make_sharded_tensors_for_checkpoint,
)
from megatron.core.utils import get_tensor_model_parallel_group_if_none
from torch import Tensor

from ..norm import normalize
from .module import StandIn
from .norms import te_norm

OutputAndBias = tuple[Tensor, Tensor | None]


def product(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    accumulates: bool,
    tp_group: Any,
    allreduce_dgrad: bool = False,
    sequence_parallel: bool = False,
) -> Tensor:
    """`x @ weight.T + bias`. If it `accumulates`, the weight's gradient goes to `main_grad`."""
    trained = layers.linear_with_grad_accumulation_and_async_allreduce
    linear = trained if weight.requires_grad else layers.linear_with_frozen_weight
    return linear(  # type: ignore[no-any-return]
        x, weight, bias, accumulates, allreduce_dgrad, sequence_parallel, tp_group=tp_group
    )


class _Linear(StandIn):
    weight: Any
    bias: Any

    def _finish(self) -> None:
        self.out_features, self.in_features = self.weight.shape
        self.use_bias = self.bias is not None
        if self.use_bias:
            torch.nn.init.zeros_(self.bias)  # even without `perform_initialization`

    def backward_dw(self) -> None:
        """Weight gradients are never delayed."""


class TEColumnParallelLinear(_Linear, layers.ColumnParallelLinear):
    gradient_accumulation_fusion: bool
    allreduce_dgrad: bool
    sequence_parallel: bool

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        if self.gather_output:
            raise ValueError("Transformer Engine's linear layers do not take gather_output=True.")
        self._finish()

    def forward(self, x: Tensor) -> OutputAndBias:
        # Megatron's forward would take `defer_embedding_wgrad_compute` to be about this layer.
        added, returned = (None, self.bias) if self.skip_bias_add else (self.bias, None)
        communicates = not self.explicit_expert_comm  # else the token dispatcher does
        output = product(
            x,
            self.weight,
            added,
            self.gradient_accumulation_fusion,
            self.tp_group,
            self.allreduce_dgrad and communicates,
            self.sequence_parallel and communicates,
        )
        return output, returned


class TELayerNormColumnParallelLinear(TEColumnParallelLinear):
    layer_norm_weight: Tensor
    layer_norm_bias: Tensor | None

    def __init__(self, input_size: int, output_size: int, *, config: Any, **options: Any) -> None:
        super().__init__(input_size, output_size, config=config, **options)
        norm = te_norm(config, input_size, config.layernorm_epsilon)
        self.normalization, self.eps = config.normalization, norm.eps
        self.zero_centered_gamma = norm.zero_centered_gamma
        self.register_parameter("layer_norm_weight", norm.weight)
        self.register_parameter("layer_norm_bias", getattr(norm, "bias", None))
        for parameter in norm.parameters():
            parameter.sequence_parallel = self.sequence_parallel  # type: ignore[attr-defined]
        # The norm comes first: the distributed optimizer saves its state in this order.
        for name in "weight", "bias":
            self._parameters[name] = self._parameters.pop(name)

    def forward(self, x: Tensor) -> OutputAndBias:
        gamma, beta = self.layer_norm_weight, self.layer_norm_bias
        x = x.to(gamma.dtype)  # the residual may be in fp32
        return super().forward(normalize(x, gamma, beta, self.eps, self.zero_centered_gamma))


class TERowParallelLinear(_Linear, layers.RowParallelLinear):
    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self._finish()
        if self.is_expert and self.skip_bias_add:
            # Else a group of one rank returns a view, to which the expert cannot add its bias.
            self.explicit_expert_comm = True
        if self.use_bias and self.is_expert:
            # Other tensor-parallel ranks may hold other experts, so there is nothing to sum.
            self.bias.sequence_parallel = False


class TELinear(_Linear):
    """A layer that every tensor-parallel rank holds whole."""

    parallel_mode = None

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
        skip_weight_param_allocation: bool = False,
        is_expert: bool = False,
        **_: Any,  # they name and steer Transformer Engine's collectives
    ) -> None:
        super().__init__()
        if parallel_mode != "duplicated" or is_expert or skip_weight_param_allocation:
            raise ValueError(
                "Without Transformer Engine, TELinear needs parallel_mode='duplicated' and a weight"
                " of its own, outside the experts. Use TEColumnParallelLinear or"
                " TERowParallelLinear."
            )
        self.config, self.skip_bias_add = config, skip_bias_add
        self._tp_group = get_tensor_model_parallel_group_if_none(None)
        device = "cpu" if config.use_cpu_initialization else torch.cuda.current_device()
        weight = torch.empty(output_size, input_size, dtype=config.params_dtype, device=device)
        self.weight = torch.nn.Parameter(weight)
        self.register_parameter(
            "bias", torch.nn.Parameter(weight.new_empty(output_size)) if bias else None
        )
        tracker = megatron_random.get_cuda_rng_tracker()
        if config.perform_initialization and config.use_cpu_initialization:
            init_method(self.weight)
        elif config.perform_initialization:
            with tracker.fork(megatron_random.get_data_parallel_rng_tracker_name()):
                init_method(self.weight)
        for parameter in self.parameters():
            vars(parameter).update(
                allreduce=True,
                sequence_parallel=config.sequence_parallel,
                tensor_model_parallel=False,
            )
        self._finish()

    def forward(self, x: Tensor) -> OutputAndBias:
        added, returned = (None, self.bias) if self.skip_bias_add else (self.bias, None)
        accumulates = self.config.gradient_accumulation_fusion
        return product(x, self.weight, added, accumulates, self._tp_group), returned

    def sharded_state_dict(
        self, prefix: str = "", sharded_offsets: tuple[Any, ...] = (), metadata: Any = None
    ) -> Any:
        return make_sharded_tensors_for_checkpoint(
            self.state_dict(keep_vars=True),
            prefix,
            None,
            sharded_offsets,
            tp_group=self._tp_group,
            dp_cp_group=ensure_metadata_has_dp_cp_group(metadata)["dp_cp_group"],
        )
