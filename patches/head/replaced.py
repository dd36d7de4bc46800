"""A rank whose `_postprocess` was replaced may be the only one, while the others wait for it."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch

from ..._engine import Record, feature_named
from ...ops._collectives import shard_of
from .._megatron.overrides import overriding
from .model import IS_SETTLED, is_wanted
from .stock_cases import is_capturing, reasons_of_all_ranks

_HEAD = feature_named("head").record("GPTModel._postprocess")
_REPLACED = "_postprocess was replaced"


def answering_for_it(original: Callable[..., Any], record: Record) -> Callable[..., Any]:
    namespace = inspect.unwrap(original).__globals__

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or not _is_replaced(self, namespace["GPTModel"]):
            return original(self, *args, **kwargs)
        record.note()
        answering = functools.partial(_after_answering, self, self._postprocess)
        with overriding(self, _postprocess=answering):
            return original(self, *args, **kwargs)

    return forward


def _is_replaced(model: Any, gpt: Any) -> bool:
    """A subclass's own method is every rank's."""
    method = getattr(type(model), "_postprocess", None)
    if _HEAD.installed is None or method is not getattr(gpt, "_postprocess", None):
        return False
    replaced = method is not _HEAD.installed or "_postprocess" in vars(model)
    return replaced and _HEAD.enabled and shard_of(model.pg_collection.tp)[1] > 1


def _after_answering(model: Any, theirs: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not is_wanted(_HEAD, model, kwargs.get("labels")) or is_capturing():
        return theirs(*args, **kwargs)
    if reasons_of_all_ranks(model, _REPLACED) == [_REPLACED]:
        return theirs(*args, **kwargs)  # on every rank, so it may go on to call ours
    _HEAD.takes(_REPLACED)
    with overriding(model, **{IS_SETTLED: True}):
        return theirs(*args, **kwargs)
