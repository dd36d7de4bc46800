"""Context parallelism by all-to-all: a rank trades its tokens of all heads for all tokens of some.

Between the two all-to-alls the sequence is whole and in order, so any kernel and any mask serve.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad

from ...kernels.internals import assert_on_device
from .._collectives import all_gather


def zigzag_places(cu_seqlens: Tensor, tokens: int, ranks: int) -> Tensor:
    """[ranks, tokens // ranks]: where in the whole row each rank's tokens belong.

    Megatron cuts each document into 2 * ranks chunks, and gives a rank one from either end.
    Tokens after the last document are dealt like one more.
    """
    assert_on_device(
        (cu_seqlens % (2 * ranks) == 0).all(),
        f"At context-parallel size {ranks}, pad each document to a multiple of {2 * ranks} "
        "tokens, and give the padded offsets as cu_seqlens_q_padded and cu_seqlens_kv_padded.",
    )
    mine = torch.arange(tokens // ranks, device=cu_seqlens.device)
    bounds = pad(cu_seqlens.long().clamp(max=tokens) // ranks, (0, 1), value=len(mine))
    document = torch.bucketize(mine, bounds, right=True)
    start, end = bounds[document - 1], bounds[document]
    middle = (start + end + 1) // 2
    rank = torch.arange(ranks, device=mine.device)[:, None]
    early = start * ranks + rank * (middle - start) + mine - start
    late = end * ranks - (rank + 1) * (end - middle) + mine - middle
    return early.where(mine < middle, late)


@dataclass(eq=False)
class Sharding:
    """How a sequence is dealt to the ranks of a group."""

    group: dist.ProcessGroup
    places: Tensor  # of each token in the sequence, with the tokens in rank order
    sources: Tensor  # the inverse

    def to_heads(self, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
        ranks, heads, groups = dist.get_world_size(self.group), query.size(2), key.size(2)
        shared_by = heads // groups
        # Keys that several ranks' heads share are repeated, as few times as will do.
        fitting = (n for n in range(1, shared_by) if shared_by % n == groups * n % ranks == 0)
        if (copies := next(fitting, shared_by)) > 1:
            key, value = key.repeat_interleave(copies, 2), value.repeat_interleave(copies, 2)
        tensors = [query, key, value]
        if spare := -heads % ranks:
            tensors = [pad(tensor, (0, 0, 0, spare)) for tensor in tensors]
        parts = [t.unflatten(2, (ranks, -1)).flatten(3).permute(2, 0, 1, 3) for t in tensors]
        whole = _AllToAll.apply(torch.cat(parts, 3).flatten(0, 1), self, True)
        received = whole.split([part.size(3) for part in parts], 2)
        return [r.unflatten(2, (-1, t.size(3))) for r, t in zip(received, tensors, strict=True)]

    def to_tokens(self, output: Tensor, heads: int) -> Tensor:
        by_rank = _AllToAll.apply(output, self, False).unflatten(
            0, (dist.get_world_size(self.group), -1)
        )
        return by_rank.permute(1, 2, 0, 3, 4).flatten(2, 3)[:, :, :heads]

    def my_heads(self, tensor: Tensor, dim: int) -> Tensor:
        """The part of something given for each head that goes with `to_heads`."""
        ranks, last = dist.get_world_size(self.group), tensor.movedim(dim, -1)
        parts = pad(last, (0, -last.size(-1) % ranks)).chunk(ranks, -1)
        return parts[dist.get_rank(self.group)].movedim(-1, dim)

    def among_all_heads(self, scores: Tensor, heads: int) -> Tensor:
        """[batch, this rank's heads, queries, keys], with zeros for the other ranks' heads."""
        ranks, rank, mine = (
            dist.get_world_size(self.group),
            dist.get_rank(self.group),
            scores.size(1),
        )
        return pad(scores, (0, 0, 0, 0, rank * mine, (ranks - 1 - rank) * mine))[:, :heads]

    def lacks_rows(self, hidden: Tensor) -> bool:
        """Megatron gives each rank the rows of its own queries, and a script may pass them all."""
        return hidden.size(2) not in (1, len(self.places))

    def agree_to_gather(self, gathers: bool) -> None:
        """Ranks that disagree on calling `whole_mask` would hang. The host does not wait."""
        count = self.places.new_full((1,), gathers)
        dist.all_reduce(
            count, group=self.group
        )  # as the all-to-alls: in every layer, on every rank
        assert_on_device(
            count % dist.get_world_size(self.group) == 0,
            "Only some context-parallel ranks gave this layer another attention_mask than the "
            "last. Replace or edit it on all of them, or give each rank the whole mask.",
        )

    def whole_mask(self, hidden: Tensor) -> Tensor:
        if self.lacks_rows(hidden):
            mine = hidden.movedim(2, 0).contiguous()
            rows = mine.new_empty(len(self.places), *mine.shape[1:])
            # The ranks of a group run one script on equal shapes, so all or none pass a mask.
            all_gather(rows, mine, self.group)
            hidden = rows[self.sources].movedim(0, 2)
        return (hidden if hidden.size(1) == 1 else self.my_heads(hidden, 1)).contiguous()


def sharding_of(
    group: dist.ProcessGroup,
    tokens: int,
    cu_seqlens: Tensor | None,
    zigzag: bool,
    device: torch.device,
) -> Sharding:
    if not zigzag:
        places = torch.arange(tokens, device=device)
        return Sharding(group, places, places)
    if cu_seqlens is None:
        cu_seqlens = torch.zeros(1, dtype=torch.long, device=device)
    places = zigzag_places(cu_seqlens, tokens, dist.get_world_size(group)).flatten()
    return Sharding(group, places, places.argsort())


class _AllToAll(torch.autograd.Function):
    """Each direction is the other's gradient."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, sharding: Sharding, to_heads: bool) -> Tensor:
        ctx.sharding, ctx.to_heads = sharding, to_heads
        sent = (tensor if to_heads else tensor.index_select(0, sharding.places)).contiguous()
        received = torch.empty_like(sent)
        # Every rank arrives: the group and the shapes alone led here, whatever the tokens are.
        dist.all_to_all_single(received, sent, group=sharding.group)
        return received.index_select(0, sharding.sources) if to_heads else received

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        return _AllToAll.apply(upstream, ctx.sharding, not ctx.to_heads), None, None
