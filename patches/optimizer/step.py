"""`step()`: one pass for the norm, a read by the host, and one pass for everything else.

Megatron's own `step` runs, with our passes in the place of its walks over the parameters. So a rank
makes the collectives that it makes in stock, and may leave a step to stock whatever the others do.
"""

import contextlib
import inspect
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..._engine import Record
from ..._engine.stock import STOCK
from .._megatron import verify
from .._megatron.overrides import overriding
from . import adams, offloaded, resuming, stock_cases, verifying
from .member import Member
from .plan import counting_every_expert

# Whether the weights were updated, the gradient's norm, and how many of its elements are zero.
Result = tuple[bool, float | Tensor | None, int | None]


def fused(original: Callable[..., Result], record: Record) -> Callable[..., Result]:
    namespace = inspect.unwrap(original).__globals__

    def step(self: Any, *args: Any, **kwargs: Any) -> Result:
        optimizers = getattr(self, "chained_optimizers", [self])
        resuming.check(*optimizers)
        if not record.feature.on:
            return original(self, *args, **kwargs)
        inner = [vars(each).get("optimizer") for each in optimizers]
        for hybrid in filter(offloaded.is_hybrid, inner):
            offloaded.begin(hybrid)
        reason = "the call has arguments" if args or kwargs else None
        reason = reason or stock_cases.of(original, self, optimizers)
        members = [] if reason else [Member(optimizer) for optimizer in optimizers]
        for group in set().union(*(member.plan.norms_apart for member in members)):
            reason = f"the {group} parameters are clipped by a norm of their own"
        with contextlib.nullcontext() if STOCK.blocks else _repaired(optimizers):
            if record.takes(reason):
                with _Step(self, members, record).standing_in(namespace):
                    updated, norm, zeros = original(self)
                measured = hasattr(self, "chained_optimizers") or self.config.clip_grad > 0
                result = updated, _as_stock_returns(norm) if measured else norm, zeros
            else:
                result = original(self, *args, **kwargs)
        if result[0]:
            for adam in inner:
                adams.count_in_empty_groups(adam)
        return result

    return step


@contextlib.contextmanager
def _repaired(optimizers: list[Any]) -> Iterator[None]:
    """Also on a rank that leaves its step to stock, whose norm and scale the others share."""
    scalers = [scaler for each in optimizers if (scaler := getattr(each, "grad_scaler", None))]
    overflows: list[bool] = []
    with contextlib.ExitStack() as stack:
        for optimizer in optimizers:
            stack.enter_context(counting_every_expert(optimizer))
        # In stock each scaler sees only its own gradients, so the experts' drifts from the loss's.
        for scaler in scalers:
            stack.enter_context(overriding(scaler, update=overflows.append))
        yield
    for scaler in scalers if overflows else ():
        scaler.update(any(overflows))


class _Step:
    def __init__(self, top: Any, members: list[Member], record: Record) -> None:
        self._top, self._members, self._record = top, members, record
        self._clipped_by = 0.0  # until Megatron clips, which it may not

    @contextlib.contextmanager
    def standing_in(self, namespace: dict[str, Any]) -> Iterator[None]:
        with torch.no_grad(), contextlib.ExitStack() as stack:
            for member in self._members:
                member.start_sum_of_squares()
            for member in self._members:  # while the GPU is busy
                member.prepare(self._record)
                stack.enter_context(member.standing_in())
            self._stock_update = self._top.step_with_ready_grads
            self._stock_clip = namespace["clip_grad_by_total_norm_fp32"]
            ours = {"get_grad_norm_fp32": _norm, "clip_grad_by_total_norm_fp32": self._clip}
            stack.enter_context(overriding(namespace, **ours))
            stack.enter_context(overriding(self._top, step_with_ready_grads=self._update))
            yield

    def _clip(self, _: Any, max_norm: float, total_norm: float, *__: Any, **___: Any) -> None:
        self._clipped_by = total_norm

    def _update(self) -> bool:
        norm = self._clipped_by
        with contextlib.ExitStack() as stack:
            if verify.is_due(self._record, self._top):
                compared = verifying.compared(self._members, norm, self._stock_clip, self._record)
                stack.enter_context(compared)
            for member in self._members:
                limit = member.optimizer.config.clip_grad
                clipping = min(1.0, limit / (norm + 1e-6)) if limit > 0 else 1.0
                stack.enter_context(member.updating(clipping / member.loss_scale))
            # Megatron's own method calls our pass, and gathers the parameters when it should.
            return self._stock_update()


def _norm(members: list[Member], grad_stats_parallel_group: Any) -> float:
    """Each member stands for its gradients."""
    parts = [member.squares / member.loss_scale**2 for member in members]
    squares = (
        sum(parts[1:], parts[0]) if parts else torch.zeros(1, dtype=torch.float32, device="cuda")
    )
    dist.all_reduce(squares, group=grad_stats_parallel_group)
    return math.sqrt(squares.item())


def _as_stock_returns(norm: Any) -> float | Tensor | None:
    """From 0.17 a measured norm is a tensor, where Transformer Engine can clip by one."""
    from megatron.core.optimizer import clip_grads

    if norm is None or getattr(clip_grads, "multi_tensor_scale_tensor_impl", None) is None:
        return norm
    return torch.full((1,), norm, dtype=torch.float32, device="cuda")
