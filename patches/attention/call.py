"""What the arguments of a call to core attention mean.

Megatron's local attention and Transformer Engine's read them differently. A subclass with
`follows_mask_type = True` stands in for the second.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ...ops.attention.masks import CAUSAL, FULL, Documents, Mask, Window, documents_of
from .reuse import Once, refuse_an_unseen_change


@dataclass(slots=True)
class Call:
    query: Tensor  # [tokens, batch, heads, size], as are the next two
    key: Tensor
    value: Tensor
    hidden: Any  # the mask tensor, if it is to be obeyed
    mask_type: str | None  # None where stock's rule holds, which ignores the call's type
    bias: Tensor | None
    sinks: Tensor | None
    packing: Any
    group: dist.ProcessGroup | None  # None where this rank holds whole sequences

    def suits_stock(self) -> bool:
        return self.mask_type is None and self.group is None and self.bias is None

    def check(self, once: Once) -> None:
        """Refuses what is not served, and gives the mask four dimensions."""
        (queries, batch, heads, _), keys = self.query.shape, len(self.key)
        if self.packing is not None and (
            self.packing.qkv_format != "thd" or self.packing.cu_seqlens_q is None
        ):
            raise ValueError(
                "Without Transformer Engine, packed_seq_params needs cu_seqlens_q and "
                f"qkv_format='thd'. Its qkv_format is {self.packing.qkv_format!r}."
            )
        if self.group is not None and (self.bias is not None or queries != keys):
            raise NotImplementedError(
                "Without Transformer Engine, context parallelism takes no attention_bias, and "
                f"needs as many queries as keys. This rank has {queries} and {keys}."
            )
        if self.hidden is not None:
            ranks = 1 if self.group is None else dist.get_world_size(self.group)
            self.hidden = once(_in_four_dimensions, self.hidden, batch, heads, queries, keys, ranks)
            refuse_an_unseen_change(once, self.hidden, "attention_mask")

    def mask(self, module: Any, once: Once) -> Mask:
        documents = None if self.packing is None else self._documents(module, once)
        query, keys, window = self.query, len(self.key), self.window(module)
        return once(
            Mask, len(query), keys, window, self.hidden, documents, query.dtype, query.device
        )

    def window(self, module: Any) -> Window:
        softmax = megatrons_softmax(module)
        size = None if softmax is None else softmax.window_size
        left, right = (None if side < 0 else side for side in size or (-1, -1))
        if self.mask_type is None and size is None:
            # In stock a mask takes the place of causality, and so does a window.
            causal = (softmax or module).attn_mask_type.name == "causal" and self.hidden is None
            return CAUSAL if causal and len(self.query) > 1 else FULL
        if self.mask_type is None or "causal" not in self.mask_type:
            return left, right
        # The other causal types put the first query, not the last, on the diagonal.
        shift = 0 if self.mask_type.endswith("bottom_right") else len(self.key) - len(self.query)
        return None if left is None else left + shift, -shift

    def _documents(self, module: Any, once: Once) -> Documents:
        tokens = len(self.query)
        if module.attention_type == "cross" or tokens != len(self.key):
            raise NotImplementedError(
                "Without Transformer Engine, packed_seq_params serves self-attention only. For "
                "cross attention, pass unpacked rows and an attention_mask."
            )
        return documents_in(self.packing, tokens, once)


def documents_in(packing: Any, tokens: int, once: Once) -> Documents:
    longest = packing.max_seqlen_q
    # Reading it from a GPU would wait. Too large a bound only launches blocks that do nothing.
    if longest is None or (isinstance(longest, Tensor) and longest.is_cuda):
        longest = tokens
    offsets = packing.cu_seqlens_q, packing.cu_seqlens_q_padded
    for each in offsets:
        if each is not None:
            refuse_an_unseen_change(once, each, "cu_seqlens")
    return once(documents_of, *offsets, max(min(int(longest), tokens), 1), tokens)


def megatrons_softmax(module: Any) -> Any:
    """The layer's FusedScaleMaskSoftmax, also inside a wrapper, or None if it has another."""
    softmax = module.scale_mask_softmax
    if hasattr(softmax, "mask_func"):
        return softmax
    inside = softmax.modules() if isinstance(softmax, torch.nn.Module) else ()
    return next((each for each in inside if hasattr(each, "mask_func")), None)


def read_call(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    hidden: Any,
    mask_type: Any,
    bias: Tensor | None,
    packing: Any,
) -> Call:
    group = _context_parallel_group(module, packing)
    if packing and packing.qkv_format in (None, "sbhd") and packing.cu_seqlens_q is None:
        packing = None  # it only brought a group
    if query.dim() == 3:
        query, key, value = query[:, None], key[:, None], value[:, None]
    name = (mask_type or module.attn_mask_type).name
    if getattr(module, "follows_mask_type", False):
        if packing or not (name == "arbitrary" or name.startswith("padding")):
            hidden = None
        elif isinstance(hidden, tuple | list):  # cross attention's padding: the queries', the keys'
            hidden = hidden[1]
    elif not packing:
        name = None
    return Call(query, key, value, hidden, name, bias, module.softmax_offset, packing, group)


def _context_parallel_group(module: Any, packing: Any) -> dist.ProcessGroup | None:
    if packing and packing.cp_group is not None:  # a microbatch may bring its own
        return packing.cp_group if dist.get_world_size(packing.cp_group) > 1 else None
    if module.config.context_parallel_size == 1 or (packing and packing.local_cp_size == 1):
        return None
    if (group := getattr(module.pg_collection, "cp", None)) is None:
        from megatron.core import parallel_state

        group = parallel_state.get_context_parallel_group()
    return group


def _in_four_dimensions(
    hidden: Any, batch: int, heads: int, queries: int, keys: int, ranks: int
) -> Tensor:
    if not isinstance(hidden, Tensor) or hidden.dtype != torch.bool:
        raise TypeError(
            "attention_mask must be a bool tensor that is True where a key is hidden, not "
            f"{getattr(hidden, 'dtype', type(hidden).__name__)}."
        )
    shape = (1,) * (4 - hidden.dim()) + tuple(hidden.shape)
    # With context parallelism it has all keys, and this rank's queries or all of them.
    whole = batch, heads, queries * (ranks if shape[2] > queries else 1), keys * ranks
    if len(shape) > 4 or any(size not in (1, n) for size, n in zip(shape, whole, strict=True)):
        raise ValueError(
            f"attention_mask has the shape {tuple(hidden.shape)}, which does not broadcast to "
            f"[batch, heads, queries, keys] = {whole}."
        )
    return hidden.detach().view(shape)  # a view of the caller's tensor would keep that alive
