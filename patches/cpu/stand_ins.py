"""CPU stand-ins for CUDA's streams, events and random generator, and for NCCL."""

import inspect
import time
from collections.abc import Callable
from typing import Any

from ..._engine import Record


def _nothing(*args: Any, **kwargs: Any) -> None:
    return None


def event_class(_: type, record: Record) -> type:
    import torch

    class Event(torch.Event):
        def __new__(cls, *args: Any, **kwargs: Any) -> Any:
            return super().__new__(cls, "cpu")

        __init__ = wait = synchronize = _nothing

        def record(self, stream: Any = None) -> None:
            self.recorded_at = time.perf_counter()

        def query(self) -> bool:
            return True

        def elapsed_time(self, end: Any) -> float:
            return (end.recorded_at - self.recorded_at) * 1000

    return Event


def stream_class(_: type, record: Record) -> type:
    import torch

    class Stream(torch.Stream):
        """Work on the CPU is done when its call returns, so there is nothing to wait for."""

        def __new__(cls, *args: Any, **kwargs: Any) -> Any:
            return super().__new__(cls, "cpu")  # type: ignore[call-arg]

        __init__ = wait_stream = wait_event = synchronize = _nothing

        def record_event(self, event: Any = None) -> Any:
            event = event or torch.cuda.Event()
            event.record()
            return event

        @staticmethod
        def priority_range() -> tuple[int, int]:
            return 0, 0

    return Stream


def stream(device: Any = None) -> Any:
    import torch

    return torch.cuda.Stream()


def _generator() -> Any:
    import torch

    return torch.default_generator


def manual_seed(seed: int) -> None:
    _generator().manual_seed(int(seed))


def initial_seed() -> int:
    return _generator().initial_seed()


def get_rng_state(device: Any = None) -> Any:
    return _generator().get_state()


def set_rng_state(new_state: Any, device: Any = None, graph_safe: bool = False) -> None:
    _generator().set_state(new_state)


def over_gloo(original: Callable[..., Any], record: Record) -> Callable[..., Any]:
    signature = inspect.signature(original)

    def make_group(*args: Any, **kwargs: Any) -> Any:
        arguments = signature.bind(*args, **kwargs).arguments
        if "nccl" in str(arguments.get("backend") or "nccl").lower():
            arguments.update(backend="gloo", pg_options=None, device_id=None)
        return original(**arguments)

    return make_group


def of_unequal_parts(original: Callable[..., Any], record: Record) -> Callable[..., Any]:
    """NCCL gathers them, as sharded experts need, and gloo does not."""

    def all_gather(tensor_list: Any, tensor: Any, group: Any = None, async_op: bool = False) -> Any:
        import torch.distributed as dist

        # Every rank lists the same sizes, so all of them go the same way.
        if async_op or len({part.shape for part in tensor_list}) < 2:
            return original(tensor_list, tensor, group=group, async_op=async_op)
        tensor_list[dist.get_rank(group)].detach().copy_(tensor.detach())
        for rank, part in enumerate(tensor_list):
            dist.broadcast(part.detach(), group=group, group_src=rank)
        return None

    return all_gather
