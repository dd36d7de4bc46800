"""Sends a framework's call to our function or to its own, and has `verify` compare the two.

Our collectives are not the framework's, so the ranks of a group tell each other what they choose.
"""

from typing import Any

import torch
from torch import Tensor

from ...ops._collectives import shard_of
from ...ops._device import FLOAT_TYPES
from ...ops._packed import gather_texts
from ...ops.head.linear import gemm_dtype
from .._megatron import bypass, verify
from .._megatron.loss import needs_stock_arithmetic
from .._megatron.taking_part import is_expected
from . import verifying

_PLAIN_TENSORS = Tensor, torch.nn.Parameter


class Choice(verifying.Rivals):
    def on_logits(self, logits: Tensor, *per_token: Tensor) -> Any:
        """`per_token` are the labels and then the temperatures, as far as there are any."""
        reason = self.reason or _unusual(logits, *per_token) or _misshapen(logits, *per_token)
        return self._choose(reason, (logits,), per_token)

    def on_hidden(self, hidden: Tensor, weight: Tensor, labels: Tensor) -> Any:
        reason = self.reason or _unusual(hidden, labels, weight) or _unfit(hidden, weight, labels)
        return self._choose(reason, (hidden, weight), (labels,))

    def _choose(
        self, reason: str | None, inputs: tuple[Tensor, ...], per_token: tuple[Tensor, ...]
    ) -> Any:
        if not self.record.takes(self._agreed(reason or bypass.why_not_helpers(self.record))):
            return self.stock(*inputs, *per_token)
        # Each rank of the group makes this call, and so counts it.
        if verify.is_due(self.record, self.group):
            return verifying.compared(self, inputs, per_token)
        return self.ours(*inputs, *per_token)

    def _agreed(self, mine: str | None) -> str | None:
        group = self.group
        if group is None or shard_of(group)[1] == 1:
            return mine
        if not is_expected(self.record) or torch.compiler.is_compiling():
            return mine
        # Every rank arrives, as the function that this stands for is a collective of the group.
        anyones = next(filter(None, gather_texts(mine or "", group)), None)
        return mine or (anyones and f"on some tensor-parallel rank, {anyones}")


def entropy_type(logits: Tensor) -> torch.dtype:
    """That of a sum over the logits in plain torch."""
    return torch.float32 if logits.is_cuda and torch.is_autocast_enabled("cuda") else logits.dtype


def _unusual(values: Any, *others: Any) -> str | None:
    tensors = values, *others
    if any(type(each) not in _PLAIN_TENSORS or each.is_nested for each in tensors):
        return "an argument is not a plain tensor"
    if values.device.type not in ("cuda", "cpu") or len({each.device for each in tensors}) > 1:
        return "the tensors are not on one GPU or the CPU"
    if values.dtype not in FLOAT_TYPES:
        return f"the values are {values.dtype}"
    if others and others[0].dtype not in (torch.int64, torch.int32):
        return f"the labels are {others[0].dtype}"
    if values.dim() < 2 or not values.numel():
        return "there are no rows of values"
    return needs_stock_arithmetic(values)


def _misshapen(logits: Tensor, *per_token: Tensor) -> str | None:
    if any(each.shape != logits.shape[:-1] or each.requires_grad for each in per_token):
        return "the labels or temperatures are not one constant for each token"
    return None


def _unfit(hidden: Tensor, weight: Tensor, labels: Tensor) -> str | None:
    if weight.shape[1:] != hidden.shape[-1:] or labels.numel() != hidden.shape[:-1].numel():
        return "the shapes of the hidden states, the weight and the labels do not match"
    if weight.dtype not in FLOAT_TYPES or gemm_dtype(hidden) != gemm_dtype(weight):
        return f"the hidden states are {hidden.dtype} and the weight is {weight.dtype}"
    return None
