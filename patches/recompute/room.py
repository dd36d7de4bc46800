"""How many bytes one forward pass of a block may keep."""

import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ..._engine import settings
from ...ops._collectives import shard_of
from .._megatron.head_loan import Loan
from .sizes import Sizes

_MIB = 2**20
_MARGIN = 0.1  # of the GPU, for fragmentation and for what others allocate
_COPIES_OF_LOGITS = 6  # the most that a loss outside the model is taken to hold
_WIDEST_VOCABULARY = 2**18  # until the head has told us its own
_UNKNOWN_LAYER = 3  # times the memory of one that we know


class Room(NamedTuple):
    in_layers: float  # besides the last layer's parts, which its backward holds anyway
    in_all: float
    on_loan: float = 0  # what the head can add to that


class Block(NamedTuple):
    module: Any
    sizes: Sequence[Sizes]  # of each layer
    recomputed: int  # its first so many layers
    tokens: int  # of the logits
    is_plain: bool  # whether `sizes` describe it


def in_flight(block: Block) -> int:
    """The most forward passes whose backward this rank has yet to run."""
    config, (rank, ranks) = block.module.config, _pipeline(block)
    if ranks == 1 or not (chunks := config.virtual_pipeline_model_parallel_size):
        return ranks - rank
    group = config.microbatch_group_size_per_vp_stage or ranks
    return int(2 * (ranks - rank - 1) + (chunks - 1) * group + 1)


def _pipeline(block: Block) -> tuple[int, int]:
    return shard_of(getattr(getattr(block.module, "pg_collection", None), "pp", None))


def below_stocks_peak(block: Block, loan: Loan) -> Room:
    """The peak is in the head or in the last layer's backward, and neither may pass stock's."""
    if not block.is_plain:
        return Room(0, 0)
    sizes, passes = max(block.sizes, key=lambda each: each.most), in_flight(block)
    rank, ranks = _pipeline(block)
    if rank < ranks - 1:
        return Room(sizes.spared / passes, sizes.spared / passes)
    if not loan.bytes_a_token:  # another chunk has the head, or we have yet to meet it
        return Room(0, 0)
    logits = loan.bytes_a_token * block.tokens
    if not loan.has_labels:
        return Room(sizes.spared, max(sizes.least_in_stock - _COPIES_OF_LOGITS * logits, 0))
    held = min(logits, settings.current.head_memory_mib * _MIB) if loan.was_fused else logits
    lent = held * (7 / 8 if loan.is_frozen else 1 / 2)
    in_all = max(logits, sizes.least_in_stock) - held
    return Room(max(logits - sizes.most, sizes.spared), in_all, lent)


def from_setting(block: Block, loan: Loan, kept: int, longest: int) -> Room:
    """`kept` is what earlier passes hold now, and `longest` the most tokens seen so far."""
    setting = settings.current.activation_memory_mib
    total = _free(block, loan, longest) + kept if setting == "auto" else setting * _MIB
    share = max(min(total / in_flight(block), total - kept), 0)
    return Room(share, share)


def _free(block: Block, loan: Loan, longest: int) -> float:
    """What is left once every pass in flight has the longest row, and one runs its backward."""
    config, passes = block.module.config, in_flight(block)
    tokens = block.tokens if passes == 1 else max(longest, _declared_tokens(config))
    most = max(each.most for each in block.sizes) * (1 if block.is_plain else _UNKNOWN_LAYER)
    held = sum(each.hidden for each in block.sizes) + (len(block.sizes) - block.recomputed) * most
    rank, ranks = _pipeline(block)
    a_token = loan.bytes_a_token or 2 * _WIDEST_VOCABULARY // config.tensor_model_parallel_size
    copies = (1 + (config.mtp_num_layers or 0)) * (2 if loan.has_labels else _COPIES_OF_LOGITS)
    head = copies * a_token * block.tokens * (rank == ranks - 1)
    needed = (passes * held + max(most, head)) * tokens / block.tokens
    free, size = torch.cuda.mem_get_info()
    cached = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
    return float(free + cached - _MARGIN * size - needed)


def _declared_tokens(config: Any) -> int:
    args = getattr(sys.modules.get("megatron.training.global_vars"), "_GLOBAL_ARGS", None)
    row = (getattr(args, "seq_length", None) or 0) // config.context_parallel_size
    in_args = row * (getattr(args, "micro_batch_size", None) or 1)
    return int(max(in_args, getattr(config, "max_seqlen_per_dp_cp_rank", None) or 0))
