"""Megatron asks Transformer Engine's extension which tokens of a packed row are a rank's."""

from types import ModuleType, SimpleNamespace

from torch import Tensor

from ..._engine import Record
from ...ops.attention.context_parallel import zigzag_places


def without_te(module: ModuleType, record: Record) -> SimpleNamespace:
    def thd_get_partitioned_indices(
        cu_seqlens: Tensor, total_tokens: int, world_size: int, rank: int
    ) -> Tensor:
        record.note()
        return zigzag_places(cu_seqlens, total_tokens, world_size)[rank]

    return SimpleNamespace(thd_get_partitioned_indices=thd_get_partitioned_indices)
