"""Which keys each query sees. Nothing here reads a tensor on the host."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...kernels.internals import assert_on_device

# How many keys a query sees before and after its own, with None for all of them. The last query
# and the last key are each other's own.
Window = tuple[int | None, int | None]
CAUSAL: Window = (None, 0)
FULL: Window = (None, None)

T = TypeVar("T")

# Finite, because a tile of scores that are all -inf is NaN in some kernels.
_HIDING = -30000.0


@dataclass(eq=False)
class Documents:
    """A packed row, cut into pieces that attend to themselves alone."""

    bounds: Tensor  # int32, from 0 to the row's length; a piece may be empty
    longest: int


def documents_of(
    cu_seqlens: Tensor, cu_seqlens_padded: Tensor | None, max_seqlen: int, tokens: int
) -> Documents:
    """Padding becomes pieces of its own, since the kernels leave other rows unwritten."""
    lengths = cu_seqlens.diff()
    starts = (cu_seqlens if cu_seqlens_padded is None else cu_seqlens_padded)[:-1]
    ends = starts + lengths
    assert_on_device(
        ((lengths >= 0) & (lengths <= max_seqlen) & (ends <= tokens)).all(),
        "cu_seqlens_q must rise, end within the row, and hold no document over max_seqlen_q.",
    )
    # Padding may be longer than any document, so it is cut at every multiple of max_seqlen.
    cuts = torch.arange(0, tokens + max_seqlen, max_seqlen, device=starts.device)
    end_of_the_last_begun = pad(ends, (1, 0))[torch.bucketize(cuts, starts.long())]
    cuts = cuts.masked_fill(cuts < end_of_the_last_begun, tokens)
    bounds = torch.cat([starts, ends[-1:] if cu_seqlens_padded is None else ends, cuts])
    return Documents(bounds.clamp(max=tokens).sort().values.int(), max_seqlen)


@dataclass(eq=False)
class Mask:
    """A query sees a key if the window, `hidden` and `documents` all allow it."""

    queries: int
    keys: int
    window: Window
    hidden: Tensor | None  # bool, four dimensions that broadcast to [batch, heads, queries, keys]
    documents: Documents | None
    dtype: torch.dtype
    device: torch.device

    def __post_init__(self) -> None:
        self._derived: dict[Callable[..., Any], Any] = {}
        left, right = self.window
        self.window = (
            None if left is None or left >= self.keys - 1 else left,
            None if right is None or right >= self.queries - 1 else right,
        )

    def is_implicit(self) -> bool:
        """Whether `is_causal` says all there is to say."""
        return (
            self.hidden is None
            and self.documents is None
            and (self.window == FULL or (self.window == CAUSAL and self.queries == self.keys))
        )

    def as_tensor(self) -> Tensor:
        """All of it, in the form of `hidden`."""
        hidden = torch.zeros(1, 1, 1, self.keys, dtype=torch.bool, device=self.device)
        keys = torch.arange(self.keys, device=self.device)
        own = torch.arange(self.keys - self.queries, self.keys, device=self.device)[:, None]
        left, right = self.window
        if left is not None:
            hidden = hidden | (keys < own - left)
        if right is not None:
            hidden = hidden | (keys > own + right)
        if self.documents is not None:
            document = torch.bucketize(keys, self.documents.bounds, right=True)
            hidden = hidden | (document[:, None] != document)
        return hidden if self.hidden is None else hidden | self.hidden

    def without_blind_queries(self) -> tuple[Tensor, Tensor]:
        """A mask under which every query sees a key, and what to multiply the queries by.

        In Megatron a query that sees no key takes the mean of all values. So does a zero query
        from which nothing is hidden.
        """
        hidden = self.as_tensor()
        sees = ~hidden.all(-1, keepdim=True)
        return hidden & sees, sees.permute(2, 0, 1, 3).to(self.dtype).contiguous()

    def as_bias(self) -> tuple[Tensor, Tensor]:
        """`without_blind_queries`, with the mask as something to add to the scores."""
        hidden, sees = self.without_blind_queries()
        return torch.zeros_like(hidden, dtype=self.dtype).masked_fill_(hidden, _HIDING), sees

    def derived(self, make: Callable[["Mask"], T]) -> T:
        """`make(self)`, made once for all the layers that share this mask."""
        if make not in self._derived:
            self._derived[make] = make(self)
        return self._derived[make]
