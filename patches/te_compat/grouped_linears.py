"""Transformer Engine's linear layers for all of a rank's experts."""

import itertools
from typing import Any

import torch
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer.utils import (
    ensure_metadata_has_dp_cp_group,
    make_sharded_tensors_for_checkpoint,
)
from megatron.core.utils import get_pg_rank, get_pg_size
from torch import Tensor

from ..._engine import feature_named
from ..._engine.stock import STOCK
from ...ops._device import why_unsupported
from ...ops.moe.grouped_linear import grouped_linear
from .._megatron import bypass
from .._megatron.fp8 import recipe_for
from .._megatron.modes import is_batch_invariant
from .._megatron.refusal import refuse
from .linear_base import LinearBase


class TEGroupedLinear(LinearBase):
    """Holds `weight0`, `bias0`, `weight1` and so on. The token dispatcher communicates for it."""

    num_virtual_experts = 0

    def __init__(
        self,
        num_gemms: int,
        input_size: int,
        output_size: int,
        *,
        pg_collection: Any = None,
        num_virtual_experts: int = 0,
        **options: Any,
    ) -> None:
        refuse(num_virtual_experts=num_virtual_experts)
        refuse(**{"grouped linears and is_expert=False": not options.get("is_expert")})
        groups = pg_collection or ProcessGroupCollection.use_mpu_process_groups()
        super().__init__(input_size, output_size, tp_group=groups.expt_tp, **options)
        self.num_gemms, self._pg_collection = num_gemms, groups
        is_split = get_pg_size(groups.expt_tp) > 1 or self.config.expert_model_parallel_size > 1
        vars(self).update(explicit_expert_comm=is_split)
        self._add_weights(*map(str, range(num_gemms)))

    def _get_bias_tensors(self) -> list[Tensor]:
        return [getattr(self, name) for name in self.bias_names] if self.use_bias else []

    def forward(
        self, x: Tensor, m_splits: list[int] | Tensor
    ) -> tuple[Tensor, list[Tensor] | None]:
        """`m_splits` is the number of rows that each expert takes."""
        counts = m_splits.tolist() if isinstance(m_splits, Tensor) else m_splits
        if len(counts) != self.num_gemms:
            raise ValueError(f"m_splits has {len(counts)} entries for {self.num_gemms} experts.")
        rows, weights = x.reshape(-1, x.size(-1)), self._get_weight_tensors()
        biases = self._get_bias_tensors()
        added = biases if self.apply_bias else []
        if sum(counts) == len(rows) and self._is_one_gemm(rows, [*weights, *added]):
            sizes = torch.tensor(counts, device="cpu")
            fusion, recipe = self.fuse_wgrad_accumulation, recipe_for(self)
            output = grouped_linear(rows, sizes, weights, added, fusion, recipe)
        else:
            each_experts = itertools.zip_longest(rows.split(counts), weights, added)
            output = torch.cat([self._gemm(*each) for each in each_experts])
        return output.unflatten(0, x.shape[:-1]), biases if self.te_return_bias else None

    def _is_one_gemm(self, rows: Tensor, weights: list[Tensor]) -> bool:
        """Or else Megatron's own function multiplies for each expert in turn."""
        moe = feature_named("moe")
        if not moe.on or STOCK.blocks or not len(rows):
            return False
        reason = why_unsupported(rows, *weights) or bypass.why_not(self, "_gemm")
        if {each.dtype for each in weights} != {rows.dtype}:
            reason = reason or "the rows have another type than the weights"
        if is_batch_invariant():
            reason = "batch-invariant mode fixes the order of the sums"
        moe.record("MoELayer.forward").note(reason, kind="each expert has a GEMM of its own")
        return not reason

    def sharded_state_dict(
        self, prefix: str = "", sharded_offsets: tuple[Any, ...] = (), metadata: Any = None
    ) -> dict[str, Any]:
        axes = {
            f"{index}.{kind}": axis
            for index in range(self.num_gemms)
            for kind, axis in self._split_axes.items()
        }
        return self._sharded_state_dict_grouped(axes, prefix, sharded_offsets, metadata)

    def _sharded_state_dict_grouped(
        self,
        tp_axis_map: dict[str, int] | None,  # by "0.weight", "0.bias", "1.weight" and so on
        prefix: str = "",
        sharded_offsets: tuple[Any, ...] = (),
        metadata: Any = None,
    ) -> dict[str, Any]:
        """In a checkpoint, the experts of all ranks are one tensor, or each has a key."""
        metadata, groups = ensure_metadata_has_dp_cp_group(metadata), self._pg_collection
        first, count = (
            get_pg_rank(groups.ep) * self.num_gemms,
            get_pg_size(groups.ep) * self.num_gemms,
        )
        kinds, axes = ("weight", "bias") if self.use_bias else ("weight",), tp_axis_map or {}
        sharded: dict[str, Any] = {}
        for index in range(self.num_gemms):
            if metadata.get("singleton_local_shards"):
                key, offsets = f"{first + index}.{prefix}", sharded_offsets
            else:
                key, offsets = (
                    prefix,
                    (*sharded_offsets, (len(sharded_offsets), first + index, count)),
                )
            state = {kind: getattr(self, f"{kind}{index}") for kind in kinds}
            shards = make_sharded_tensors_for_checkpoint(
                {**state, "_extra_state": self.get_extra_state()},
                key,
                {kind: axes[f"{index}.{kind}"] for kind in kinds if f"{index}.{kind}" in axes},
                offsets,
                tp_group=groups.expt_tp,
                dp_cp_group=metadata["dp_cp_group"],
            )
            for shard in shards.values():
                shard.replica_id = (*shard.replica_id[:2], get_pg_rank(groups.expt_dp))
            sharded |= {f"{prefix}{kind}{index}": shards[key + kind] for kind in kinds}
            sharded[f"{prefix}_extra_state{index or ''}"] = shards[f"{key}_extra_state"]
        return sharded

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any, **kwargs: Any) -> Any:
        for index in range(1, self.num_gemms):
            state_dict.pop(f"{prefix}_extra_state{index}", None)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


class TEColumnParallelGroupedLinear(TEGroupedLinear):
    # Its own, as in Megatron: ms-swift replaces the base's with one for weights that are whole.
    sharded_state_dict = TEGroupedLinear.sharded_state_dict

    def __init__(self, num_gemms: int, input_size: int, output_size: int, **options: Any) -> None:
        super().__init__(num_gemms, input_size, output_size, parallel_mode="column", **options)


class TERowParallelGroupedLinear(TEGroupedLinear):
    sharded_state_dict = TEGroupedLinear.sharded_state_dict

    def __init__(self, num_gemms: int, input_size: int, output_size: int, **options: Any) -> None:
        super().__init__(num_gemms, input_size, output_size, parallel_mode="row", **options)
