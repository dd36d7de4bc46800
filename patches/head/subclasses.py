"""Serves a subclass whose own method calls the output layer and the loss.

We cannot know what it does in between. So the layer returns logits that are computed if they are
read, and the loss is fused only if no rank has read them by then.
"""

import functools
import inspect
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from ..._engine import Record, feature_named
from ..._engine.stock import STOCK
from ...kernels.internals import saved_tensors_are_hooked
from ...ops._collectives import shard_of
from ...ops._packed import gather_texts
from ...ops.head.linear import gemm_dtype
from .._megatron.head_loan import LOANS, Loan
from .._megatron.overrides import overriding
from .lazy_logits import Gemm, LazyLogits
from .model import IS_SETTLED, fused_loss, is_wanted
from .stock_cases import is_capturing, stock_reason

_RECORD = feature_named("head").record("LanguageModule.setup_embeddings_and_output_layer")
_LOSS = "compute_language_model_loss"
_PATCHED = "GPTModel", "HybridModel"  # as Megatron wrote them, these have patches of their own
_BASES = *_PATCHED, "MambaModel"


def finding_their_heads(original: Callable[..., Any], _: Record) -> Callable[..., Any]:
    """Every model with an output layer calls the original while it is built."""

    def setup(self: Any, *args: Any, **kwargs: Any) -> Any:
        if _is_served(self):
            for each in type(self).__mro__:
                if not _is_one_of(_PATCHED, each):
                    _wrap_methods_of(each)
        return original(self, *args, **kwargs)

    return setup


def _is_one_of(names: tuple[str, ...], cls: type) -> bool:
    return cls.__name__ in names and cls.__module__.startswith("megatron.core.")


def _is_served(model: Any) -> bool:
    return any(_is_one_of(_BASES, each) for each in type(model).__mro__)


def _wrap_methods_of(cls: type) -> None:
    for name, method in list(vars(cls).items()):
        if type(method) is FunctionType and name != _LOSS and not hasattr(method, "fuses_the_head"):
            code = getattr(inspect.unwrap(method), "__code__", None)
            if code and _LOSS in code.co_names:
                setattr(cls, name, _wrapped(method, code.co_varnames[: code.co_argcount]))


def _wrapped(method: Callable[..., Any], names: tuple[str, ...]) -> Callable[..., Any]:
    @functools.wraps(method)
    def with_fused_head(model: Any, *args: Any, **kwargs: Any) -> Any:
        call = dict(zip(names[1 : len(args) + 1], args, strict=False), **kwargs)
        return _run(method, model, call, args, kwargs)

    with_fused_head.fuses_the_head = True  # type: ignore[attr-defined]
    return with_fused_head


def _run(method: Any, model: Any, call: dict[str, Any], args: Any, kwargs: Any) -> Any:
    # The method may be a mixin's, which other models share.
    if not (_is_served(model) and is_wanted(_RECORD, model, call.get("labels"))):
        return method(model, *args, **kwargs)
    if (reason := _stock_reason(model, call)) or STOCK.blocks:
        _RECORD.takes(reason)
        return method(model, *args, **kwargs)
    steps = _Steps(model)
    with (
        overriding(model.output_layer, _forward_impl=steps.project),
        overriding(model, **{_LOSS: steps.loss, IS_SETTLED: True}),
    ):
        result = method(model, *args, **kwargs)
    for gemm in steps.gemms:
        if gemm.compute_what_is_held() and gemm.is_fused:
            _RECORD.note("the logits were made whole after their loss, as the model uses them")
            LOANS.get(model.decoder, Loan()).was_fused = False
    steps.gemms.clear()
    return result


def _stock_reason(model: Any, call: dict[str, Any]) -> str | None:
    if torch.compiler.is_compiling():
        return stock_reason(model, call, {})
    if is_capturing() and shard_of(model.pg_collection.tp)[1] > 1:
        return "inside a CUDA graph, the ranks cannot ask each other who has read the logits"
    return stock_reason(model, call, {}, _may_be_recomputed())


def _may_be_recomputed() -> str | None:
    """A checkpoint would run the method's code again in backward, without us."""
    return "saved tensors are hooked, as in a checkpoint" if saved_tensors_are_hooked() else None


class _Steps:
    def __init__(self, model: Any) -> None:
        self._layer, self._stock_loss = model.output_layer, getattr(model, _LOSS)
        self._model, self._stock_projection = model, self._layer._forward_impl
        self.gemms: list[Gemm] = []

    def project(self, input: Tensor, weight: Tensor, **options: Any) -> Tensor:
        from megatron.core import tensor_parallel

        dtype, group = gemm_dtype(weight), self._layer.tp_group
        # The model's code decides this, and is the same on every rank.
        if (
            torch.compiler.is_compiling()
            or _may_be_recomputed()
            or (input.dim(), gemm_dtype(input)) != (3, dtype)
            or options.get("output_dtype") not in (None, dtype)
        ):
            return self._stock_projection(input=input, weight=weight, **options)
        # The collectives stand here, where every rank passes whether or not it reads the logits.
        if options["sequence_parallel"] and shard_of(group)[1] > 1:
            hidden = tensor_parallel.gather_from_sequence_parallel_region(input, group=group)
        else:
            hidden = input.clone()  # the model may change its own before it reads the logits
            if options["allreduce_dgrad"]:
                hidden = tensor_parallel.copy_to_tensor_model_parallel_region(hidden, group=group)
        gemm = Gemm(hidden, weight, dtype, options["gradient_accumulation_fusion"])
        self.gemms.append(gemm)
        return gemm.logits()

    def loss(self, labels: Tensor, logits: Any, *more: Any, **options: Any) -> Any:
        if not torch.compiler.is_compiling():
            plain = not more and not options
            if _RECORD.takes(self._agreed(plain and _can_be_fused(labels, logits), logits)):
                gemm = logits.gemm
                gemm.is_fused = True
                inputs = labels, gemm.hidden, gemm.weight, logits.scale
                return fused_loss(_RECORD, self._model, *inputs, sums_shards=False)[0]
        if isinstance(logits, LazyLogits):
            logits = logits.view_as(logits)  # an ordinary tensor, with the same history
        return self._stock_loss(labels, logits, *more, **options)

    def _agreed(self, fusable: bool, logits: Any) -> str | None:
        """Why the loss is not fused, which is so on all tensor-parallel ranks or on none."""
        if not fusable:
            mine, reason = "", "the model reads or changes its logits before the loss"
        else:
            mine, reason = f"scaled by {logits.scale}", None
        # Every rank arrives, as the loss that this stands for is a collective of the same group.
        group = self._layer.tp_group
        if shard_of(group)[1] > 1 and len(gather_texts(mine, group)) > 1:
            return reason or "on some tensor-parallel rank, the model reads or changes its logits"
        return reason


def _can_be_fused(labels: Tensor, logits: Any) -> bool:
    return (
        isinstance(logits, LazyLogits)
        and logits.is_untouched()
        and labels.shape[::-1] == logits.shape[:-1]
        and gemm_dtype(logits.gemm.weight) == logits.gemm.dtype  # autocast may have ended
    )
