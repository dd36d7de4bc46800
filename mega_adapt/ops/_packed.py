"""Collectives on many small things at once. Each caller says why all of its ranks arrive."""

import math
import zlib
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from ._collectives import all_gather

_PACKET = 1024  # bytes from each rank, the header included
_HEADER = 4
_ALIGNMENT = 16  # bytes; any dtype can be viewed at a multiple of it


def gather_texts(text: str, group: dist.ProcessGroup) -> list[str]:
    """The distinct texts of a group's ranks, in rank order. It waits for the device.

    One collective, where all_gather_object makes two. A second follows only if a text does not
    fit a packet even when compressed.
    """
    body = zlib.compress(text.encode())
    message = len(body).to_bytes(_HEADER, "little") + body
    packets = _gather_bytes(message, _PACKET, group)
    longest = _HEADER + max(int.from_bytes(packet[:_HEADER], "little") for packet in packets)
    if longest > _PACKET:  # every rank read the same packets, so all take this turn
        packets = _gather_bytes(message, longest, group)
    return [zlib.decompress(packet[_HEADER:]).decode() for packet in packets]


def _gather_bytes(message: bytes, size: int, group: dist.ProcessGroup) -> list[bytes]:
    padded = bytearray(message[:size].ljust(size, b"\0"))
    mine = torch.frombuffer(padded, dtype=torch.uint8).to(_device_for(group))
    everyones = mine.new_empty(size * dist.get_world_size(group))
    all_gather(everyones, mine, group)
    received = bytearray(len(everyones))
    torch.frombuffer(received, dtype=torch.uint8).copy_(everyones)
    joined = bytes(received)
    return list(dict.fromkeys(joined[at : at + size] for at in range(0, len(joined), size)))


@torch.no_grad()
def sum_in_place(
    tensors: Sequence[Tensor], factors: Sequence[float], group: dist.ProcessGroup
) -> None:
    """Replaces each tensor by its sum over the group times its factor, in one all-reduce."""
    device = _device_for(group)
    flat = torch.cat([tensor.reshape(-1).to(device) for tensor in tensors]).double()
    dist.all_reduce(flat, group=group)
    parts = flat.split([tensor.numel() for tensor in tensors])
    for tensor, part, factor in zip(tensors, parts, factors, strict=True):
        tensor.copy_((part if factor == 1 else part * factor).view_as(tensor))


@torch.no_grad()
def gather_rows(
    tensors: Sequence[Tensor],
    rows_by_rank: Sequence[Sequence[int]],
    group: dist.ProcessGroup,
    destination: torch.device | None,
) -> list[Tensor]:
    """Each tensor's rows from all ranks, in one all-gather whatever the dtypes.

    Without a destination, they stay on the collective's device.
    """
    if not tensors:  # the caller has agreed on their number
        return []
    shapes_by_rank = [
        [(count, *tensor.shape[1:]) for count, tensor in zip(rows, tensors, strict=True)]
        for rows in rows_by_rank
    ]
    dtypes = [tensor.dtype for tensor in tensors]
    size = max(sum(map(_room, shapes, dtypes)) for shapes in shapes_by_rank) or _ALIGNMENT
    mine = torch.empty(size, dtype=torch.uint8, device=_device_for(group))
    for slot, tensor in zip(
        _slots(mine, shapes_by_rank[dist.get_rank(group)], dtypes), tensors, strict=True
    ):
        slot.copy_(tensor)
    everyones = mine.new_empty(size * dist.get_world_size(group))
    all_gather(everyones, mine, group)
    packets = everyones.to(destination).split(size)
    slots = [_slots(*pair, dtypes) for pair in zip(packets, shapes_by_rank, strict=True)]
    return [torch.cat(parts) for parts in zip(*slots, strict=True)]


def _room(shape: Sequence[int], dtype: torch.dtype) -> int:
    return -(-math.prod(shape) * dtype.itemsize // _ALIGNMENT) * _ALIGNMENT


def _slots(
    packet: Tensor, shapes: Sequence[Sequence[int]], dtypes: Sequence[torch.dtype]
) -> list[Tensor]:
    slots, start = [], 0
    for shape, dtype in zip(shapes, dtypes, strict=True):
        slots.append(packet.view(dtype)[start // dtype.itemsize :][: math.prod(shape)].view(shape))
        start += _room(shape, dtype)
    return slots


def _device_for(group: dist.ProcessGroup) -> torch.device:
    backend = dist.get_backend(group)  # such as "gloo", "cpu:gloo,cuda:nccl" or "undefined"
    serves_cpu = backend in ("gloo", "mpi") or ("cpu:" in backend and "nccl" not in backend)
    if serves_cpu or not torch.cuda.is_available():
        return torch.device("cpu")
    return torch.device("cuda", torch.cuda.current_device())
