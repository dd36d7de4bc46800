"""Transformer Engine's linear layers for all of a rank's experts, here one product an expert."""

from functools import partial
from typing import Any

import torch
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer.utils import (
    ensure_metadata_has_dp_cp_group,
    make_sharded_tensors_for_checkpoint,
)
from megatron.core.utils import get_pg_rank, get_pg_size
from torch import Tensor

from .linears import TEColumnParallelLinear, TERowParallelLinear, product
from .module import StandIn


class TEGroupedLinear(StandIn):
    """Holds `weight0`, `bias0`, `weight1` and so on."""

    _build_expert: Any
    save_original_input = True  # Megatron asks for this before it offloads an input

    def __init__(
        self,
        num_gemms: int,
        input_size: int,
        output_size: int,
        *,
        config: Any,
        bias: bool,
        skip_bias_add: bool,
        pg_collection: Any = None,
        num_virtual_experts: int = 0,
        name: str | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        if num_virtual_experts:
            raise ValueError("Virtual experts need Transformer Engine, which is not installed.")
        self.config, self.num_gemms = config, num_gemms
        self.use_bias, self.skip_bias_add = bias, skip_bias_add
        self._pg_collection = pg_collection or ProcessGroupCollection.use_mpu_process_groups()
        self._split_axes: dict[str, int] = {}
        for index in range(num_gemms):
            # A layer of its own initialises each weight, and marks how it is split.
            expert = self._build_expert(
                input_size,
                output_size,
                config=config,
                bias=bias,
                skip_bias_add=skip_bias_add,
                tp_group=self._pg_collection.expt_tp,
                **options,
            )
            for kind, parameter in expert.named_parameters():
                self.register_parameter(f"{kind}{index}", parameter)
                if getattr(parameter, "tensor_model_parallel", False):
                    self._split_axes[kind] = parameter.partition_dim

    def forward(self, x: Tensor, m_splits: list[int]) -> tuple[Tensor, list[Tensor] | None]:
        """`m_splits` is the number of rows that each expert takes."""
        accumulates, tp_group = (
            self.config.gradient_accumulation_fusion,
            self._pg_collection.expt_tp,
        )
        outputs, returned = [], list[Tensor]()
        for index, rows in enumerate(x.reshape(-1, x.size(-1)).split(m_splits)):
            bias = getattr(self, f"bias{index}") if self.use_bias else None
            if bias is not None and self.skip_bias_add:
                returned.append(bias)
                bias = None
            weight = getattr(self, f"weight{index}")
            outputs.append(product(rows, weight, bias, accumulates, tp_group))
        return torch.cat(outputs).unflatten(0, x.shape[:-1]), returned or None

    def backward_dw(self) -> None:
        """Weight gradients are never delayed."""

    def sharded_state_dict(
        self, prefix: str = "", sharded_offsets: tuple[Any, ...] = (), metadata: Any = None
    ) -> dict[str, Any]:
        """In a checkpoint, the experts of all ranks are one tensor, or each has a key."""
        metadata, groups = ensure_metadata_has_dp_cp_group(metadata), self._pg_collection
        first, count = (
            get_pg_rank(groups.ep) * self.num_gemms,
            get_pg_size(groups.ep) * self.num_gemms,
        )
        kinds = ("weight", "bias") if self.use_bias else ("weight",)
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
                self._split_axes,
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
    _build_expert = staticmethod(partial(TEColumnParallelLinear, gather_output=False))


class TERowParallelGroupedLinear(TEGroupedLinear):
    _build_expert = staticmethod(partial(TERowParallelLinear, input_is_parallel=True))
