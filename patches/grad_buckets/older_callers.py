"""Fills in the arguments that buckets and bucket groups have gained since 0.16."""

import inspect
import itertools
from collections.abc import Callable
from typing import Any

from ..._engine import Record


def _end_to_end(params: list[Any], offset: int, bucket_id: int, **_: Any) -> dict[Any, Any]:
    edges = itertools.accumulate((param.numel() for param in params), initial=offset)
    spans = zip(params, itertools.pairwise(edges), strict=True)
    return {param: (start, end, bucket_id) for param, (start, end) in spans}


def _shards(ddp_config: Any, collective_group_size: int, **_: Any) -> int | None:
    return collective_group_size if ddp_config.use_distributed_optimizer else None


_FILLERS: dict[str, Callable[..., Any]] = {
    "param_index_map": _end_to_end,
    "params_with_extra_main_grads": lambda **_: [],
    "num_optimizer_shards": _shards,
}


def filling_in(original: Callable[..., None], record: Record) -> Callable[..., None]:
    signature = inspect.signature(original)
    required = [p.name for p in signature.parameters.values() if p.default is p.empty]

    def __init__(*args: Any, **kwargs: Any) -> None:
        given = signature.bind_partial(*args, **kwargs).arguments
        lacking = [name for name in required if name not in given]
        if lacking and _FILLERS.keys() >= set(lacking) and record.takes():
            kwargs |= {name: _FILLERS[name](**given) for name in lacking}
        original(*args, **kwargs)

    return __init__
