"""Transformer Engine's linear layers, on Megatron's own GEMMs and collectives.

They have the class names that Megatron gives Transformer Engine's, since weight converters tell
from those how a weight is split.
"""

from typing import Any

from megatron.core.tensor_parallel import layers, mappings
from megatron.core.transformer.utils import (
    ensure_metadata_has_dp_cp_group,
    make_sharded_tensors_for_checkpoint,
)
from torch import Tensor

from .._megatron.refusal import refuse
from .linear_base import LinearBase
from .normalize import normalize
from .norms import check_normalization


class _Single(LinearBase):
    weight: Any
    bias: Any

    def _get_weight_and_bias_tensors(self) -> tuple[Tensor, Tensor | None]:
        (weight,) = self._get_weight_tensors()
        return weight, self.bias

    def _project(self, x: Tensor, mode: str | None) -> tuple[Tensor, Tensor | None]:
        """The output, and the bias if the caller is to add it."""
        weight, bias = self._get_weight_and_bias_tensors()
        added, returned = (bias, None) if self.apply_bias else (None, bias)
        # Shared experts that overlap set `parallel_mode` to None, and do so on all ranks.
        if self.tp_size == 1 or mode != "row":
            return self._gemm(x, weight, added, self.tp_size > 1 and mode == "column"), returned
        partial = self._gemm(x, weight, None)
        if self.sequence_parallel:
            total = mappings.reduce_scatter_to_sequence_parallel_region(partial, self.tp_group)
        else:
            total = mappings.reduce_from_tensor_model_parallel_region(partial, self.tp_group)
        return total if added is None else total + added, returned

    def sharded_state_dict(
        self, prefix: str = "", sharded_offsets: tuple[Any, ...] = (), metadata: Any = None
    ) -> Any:
        return make_sharded_tensors_for_checkpoint(
            self.state_dict(keep_vars=True),
            prefix,
            self._split_axes,
            sharded_offsets,
            tp_group=self._tp_group,
            dp_cp_group=ensure_metadata_has_dp_cp_group(metadata)["dp_cp_group"],
        )


class TELinear(_Single):
    def __init__(self, input_size: int, output_size: int, **options: Any) -> None:
        super().__init__(input_size, output_size, **options)
        if self.parallel_mode == "row":  # the order of our sums is NCCL's
            refuse(
                batch_invariant_mode=self.config.batch_invariant_mode and self.tp_size > 2,
                batch_invariant_tp_shards=getattr(self.config, "batch_invariant_tp_shards", None),
            )
        self._add_weights("")

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        return self._project(x, self.parallel_mode)


class _Column(LinearBase, layers.ColumnParallelLinear):
    """It has no `input_size` and `output_size`, which peft would take for this rank's."""

    gather_output = False

    @property
    def output_size_per_partition(self) -> int:
        return self.out_features


class TEColumnParallelLinear(TELinear, _Column):
    def __init__(
        self,
        input_size: int,
        output_size: int,
        *,
        gather_output: bool = False,
        pg_collection: Any = None,
        **options: Any,
    ) -> None:
        refuse(gather_output=gather_output)
        options["gtp_remat_group"] = _weight_shards(pg_collection, options)
        super().__init__(input_size, output_size, parallel_mode="column", **options)


class TERowParallelLinear(TELinear, layers.RowParallelLinear):
    input_is_parallel = True

    def __init__(
        self,
        input_size: int,
        output_size: int,
        *,
        input_is_parallel: bool,
        pg_collection: Any = None,
        **options: Any,
    ) -> None:
        refuse(**{"input_is_parallel=False": not input_is_parallel})
        options["gtp_remat_group"] = _weight_shards(pg_collection, options)
        super().__init__(input_size, output_size, parallel_mode="row", **options)
        # ms-swift expects these of every RowParallelLinear.
        self.input_size, self.output_size = input_size, output_size
        self.input_size_per_partition = self.in_features


class TELayerNormColumnParallelLinear(_Single, _Column):
    layer_norm_weight: Tensor
    layer_norm_bias: Tensor | None
    # An adapter sets these, since it needs the GEMM's input.
    return_layernorm_output = False
    return_layernorm_output_gathered = False

    def __init__(
        self,
        input_size: int,
        output_size: int,
        *,
        gather_output: bool = False,
        pg_collection: Any = None,
        **options: Any,
    ) -> None:
        refuse(gather_output=gather_output, is_expert=options.get("is_expert"))
        options["gtp_remat_group"] = _weight_shards(pg_collection, options)
        super().__init__(input_size, output_size, parallel_mode="column", **options)
        config = self.config
        self.__dict__.update(normalization=check_normalization(config))
        self.eps = config.layernorm_epsilon
        self.zero_centered_gamma = config.layernorm_zero_centered_gamma
        # The norm comes first: the distributed optimizer saves its state in this order.
        self._add("layer_norm_weight", (input_size,), sequence_parallel=self.sequence_parallel)
        if config.normalization == "LayerNorm":
            self._add("layer_norm_bias", (input_size,), sequence_parallel=self.sequence_parallel)
        else:
            self.register_parameter("layer_norm_bias", None)
            vars(self.layer_norm_weight)["is_rmsnorm_weight"] = True
        self._add_weights("")

    def _initialize(self, name: str, values: Tensor) -> None:
        if name == "layer_norm_weight":
            values.fill_(0 if self.zero_centered_gamma else 1)
        else:
            super()._initialize(name, values)

    def forward(self, x: Tensor) -> Any:
        gamma, beta, mode = self.layer_norm_weight, self.layer_norm_bias, self.parallel_mode
        x = x.to(gamma.dtype)  # the residual may be in fp32
        normed = normalize(x, gamma, beta, self.eps, self.zero_centered_gamma)
        if not self.return_layernorm_output:
            return self._project(normed, mode)
        if self.return_layernorm_output_gathered and self.sequence_parallel and mode == "column":
            # One all-gather serves the GEMM and the caller, and backward sums both gradients.
            normed = mappings.gather_from_sequence_parallel_region(normed, group=self.tp_group)
            mode = None
        output, bias = self._project(normed, mode)
        # Megatron's wrapper nests Transformer Engine's results where there is no bias to return.
        return (output, bias, normed) if self.te_return_bias else ((output, normed), None)


def _weight_shards(pg_collection: Any, options: dict[str, Any]) -> Any:
    """Of all its groups, a linear layer reads only the one that shards its weight further."""
    return getattr(
        pg_collection, "expt_gtp_remat" if options.get("is_expert") else "gtp_remat", None
    )
