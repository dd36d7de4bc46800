"""Gathers an RL batch that is shaped like verl's DataProto, without importing verl."""

import pickle
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from .._packed import gather_rows

_Path = tuple[str, ...]  # the attribute, then its keys: ("batch", "input_ids")


class _Share(NamedTuple):
    """What a rank tells the others before any tensor moves."""

    kinds: dict[_Path, str]  # these must be the same on every rank
    rows: dict[_Path, int]
    arrays: bytes  # unpickled after the last collective, so that a failure strands no rank


def all_gather_data_proto(data: Any, process_group: dist.ProcessGroup | None) -> None:
    """Replaces `data.batch` and `data.non_tensor_batch` by the rows of all ranks, in rank order.

    Ranks may hold different numbers of rows. Any other difference raises on every rank, and leaves
    `data` as it was. As in torch, a group of None means all ranks.
    """
    if dist.get_rank(process_group) < 0:
        raise ValueError("This rank is not in process_group. Call it on the group's ranks only.")
    group: Any = dist.group.WORLD if process_group is None else process_group
    mine: _Share | str
    try:
        # A lazy stack of TensorDicts becomes a plain one.
        batch = data.batch.contiguous() if hasattr(data.batch, "contiguous") else data.batch
        nodes = {} if batch is None else dict(_walk(batch, ("batch",)))
        mine = _describe(nodes, data.non_tensor_batch or {})
    except Exception as error:  # raised here, it would leave the other ranks waiting
        mine = f"{type(error).__name__}: {error}"
    shares = _agree(mine, group)

    paths = sorted(path for path, node in nodes.items() if isinstance(node, Tensor))
    tensors = gather_rows(
        [nodes[path] for path in paths],
        [[share.rows[path] for path in paths] for share in shares],
        group,
        getattr(batch, "device", None),
    )
    arrays = [pickle.loads(share.arrays) for share in shares]
    joined = {
        key: np.concatenate([theirs[key] for theirs in arrays])
        for key in data.non_tensor_batch or {}
    }
    if batch is not None:
        data.batch = _rebuild(batch, ("batch",), dict(zip(paths, tensors, strict=True)), shares)
    data.non_tensor_batch = joined


def _walk(container: Any, path: _Path) -> Iterator[tuple[_Path, Any]]:
    yield path, container
    for key, value in container.items():
        where = (*path, key)
        if type(value) is type(container):
            yield from _walk(value, where)
        elif not isinstance(value, Tensor):
            raise TypeError(f"{_name(where)} is not a tensor. Move it to non_tensor_batch.")
        elif value.is_nested or value.layout != torch.strided:
            raise TypeError(f"{_name(where)} is jagged or sparse. Pad it to a dense tensor.")
        else:
            yield where, value


def _describe(nodes: Mapping[_Path, Any], arrays: Mapping[str, Any]) -> _Share:
    entries = {path: node for path, node in nodes.items() if not isinstance(node, dict)}
    for key, array in arrays.items():
        where = ("non_tensor_batch", key)
        if not isinstance(array, np.ndarray):
            raise TypeError(f"{_name(where)} is not an array. Use numpy.array(..., dtype=object).")
        entries[where] = array
    for path, entry in entries.items():
        if not entry.shape:
            raise ValueError(f"{_name(path)} has no rows. Give it a first dimension.")
    return _Share(
        {path: _kind(entry) for path, entry in entries.items()},
        {path: entry.shape[0] for path, entry in entries.items()},
        pickle.dumps(dict(arrays)),
    )


def _kind(entry: Any) -> str:
    if isinstance(entry, np.ndarray) and entry.dtype.kind in "SU":
        dtype = entry.dtype.type.__name__  # numpy sizes these by the longest string at hand
    elif isinstance(entry, Tensor | np.ndarray):
        dtype = str(entry.dtype)
    else:
        dtype = type(entry).__name__
    return f"{dtype} [{', '.join(['rows', *map(str, entry.shape[1:])])}]"


def _agree(mine: _Share | str, group: dist.ProcessGroup) -> list[_Share]:
    shares: list[Any] = [None] * dist.get_world_size(group)
    # Every rank arrives, even one whose batch is at fault. All then raise, or all go on to gather.
    dist.all_gather_object(shares, mine, group=group)
    ranks = dist.get_process_group_ranks(group)
    for rank, share in zip(ranks, shares, strict=True):
        if isinstance(share, str):
            raise ValueError(f"The batch of rank {rank} cannot be gathered. {share}")
    first = shares[0].kinds
    for rank, share in zip(ranks, shares, strict=True):
        differences = sorted(
            f"{_name(path)} is {first.get(path, 'missing')} on rank {ranks[0]}"
            f" and {share.kinds.get(path, 'missing')} on rank {rank}"
            for path in first.keys() | share.kinds.keys()
            if first.get(path) != share.kinds.get(path)
        )
        if differences:
            raise ValueError(
                f"{'; '.join(differences)}. Give every rank the same keys and dtypes, and pad to "
                "the same shapes: only the number of rows may differ."
            )
    return shares


def _rebuild(node: Any, path: _Path, tensors: Mapping[_Path, Tensor], shares: list[_Share]) -> Any:
    if isinstance(node, Tensor):
        return tensors[path]
    items = {key: _rebuild(value, (*path, key), tensors, shares) for key, value in node.items()}
    if isinstance(node, dict):
        return items
    rows = sum(share.rows[path] for share in shares)
    return type(node)(items, batch_size=[rows, *node.shape[1:]], device=node.device)


def _name(path: _Path) -> str:
    return path[0] + "".join(f"[{key!r}]" for key in path[1:])
