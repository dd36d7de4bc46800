"""`step()`: one pass for the norm, one read by the host, and one pass for everything else."""

import contextlib
import logging
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..._engine import Record, verification
from . import adams, resuming, stock_cases, verifying
from .member import Member

# Whether the weights were updated, the gradient's norm, and how many of its elements are zero.
Result = tuple[bool, float | Tensor | None, int | None]


def fused(original: Callable[..., Result], record: Record) -> Callable[..., Result]:
    def step(self: Any, *args: Any, **kwargs: Any) -> Result:
        if not record.enabled:
            return original(self, *args, **kwargs)
        optimizers = getattr(self, "chained_optimizers", [self])
        for optimizer in optimizers:
            resuming.check(optimizer, record)
        reason = "the call has arguments" if args or kwargs else stock_cases.of(self, optimizers)
        if record.takes(reason):
            result = _step(self, [Member(optimizer) for optimizer in optimizers], record)
        else:
            result = original(self, *args, **kwargs)
        if result[0]:
            for optimizer in optimizers:
                adams.count_in_empty_groups(vars(optimizer).get("optimizer"))
        return result

    return step


@torch.no_grad()
def _step(self: Any, members: list[Member], record: Record) -> Result:
    config, chained = self.config, hasattr(self, "chained_optimizers")
    scalers = [member.scaler for member in members if member.scaler]
    with _timed(config, "optimizer-clip-main-grad"):
        sums = _reduce(self, members, [member.sum_of_squares() for member in members])
        for member in members:  # while the GPU is busy
            member.prepare(record)
        *squares, scale = torch.cat([*sums, self.get_loss_scale().view(1)]).tolist()
    norm = math.sqrt(sum(squares)) / scale
    self.grad_norms_by_group, self._last_dsa_split_grad_norms = {}, None

    # In stock each scaler sees only its own gradients, so the experts' drifts from the loss's.
    for scaler in scalers:
        scaler.update(not math.isfinite(norm))
    if scalers and not math.isfinite(norm):
        return False, None, None

    # A lone mixed-precision optimizer answers 0 for what it did not measure, and the others None.
    no_norm, no_zeros = (0.0, 0) if hasattr(self, "grad_scaler") else (None, None)
    zeros = _count_zeros(self, members) if config.log_num_zeros_in_grad else no_zeros
    if chained and norm > getattr(config, "grad_norm_skip_threshold", math.inf):
        logging.getLogger("mega_adapt").info("Skipped a step whose gradient norm is %s.", norm)
        return False, _as_stock_returns(norm), zeros

    with contextlib.ExitStack() as stack:
        if verification.is_due(record, self):
            stack.enter_context(verifying.compared(self, members, norm, scale, record))
        for member in members:
            limit = member.optimizer.config.clip_grad
            clipping = min(1.0, limit / (norm + 1e-6)) if limit > 0 else 1.0
            stack.enter_context(member.updating(clipping / scale))
        # Megatron's own method calls our pass, and gathers the parameters when it should.
        updated = self.step_with_ready_grads()
    measured = chained or config.clip_grad > 0
    return updated, _as_stock_returns(norm) if measured else no_norm, zeros


def _reduce(self: Any, members: list[Member], sums: list[Tensor]) -> list[Tensor]:
    """Stock's all-reduces: one, or one for each member if their groups differ."""
    if len(members) > 1 and self.grads_states_parallel_group_is_shared():
        members, sums = members[:1], [sum(sums[1:], sums[0])]
    for member, total in zip(members, sums, strict=True):
        dist.all_reduce(total, group=member.optimizer.get_grad_stats_parallel_group())
    return sums


def _count_zeros(self: Any, members: list[Member]) -> int:
    for member in members:
        member.set_grads()
    return self.count_zeros()


def _as_stock_returns(norm: float) -> float | Tensor:
    """From 0.17 it is a tensor, where Transformer Engine can clip by one."""
    from megatron.core.optimizer import clip_grads

    if getattr(clip_grads, "multi_tensor_scale_tensor_impl", None) is None:
        return norm
    return torch.full((1,), norm, dtype=torch.float32, device="cuda")


@contextlib.contextmanager
def _timed(config: Any, name: str) -> Iterator[None]:
    if config.timers is not None:
        config.timers(name, log_level=1).start(barrier=config.barrier_with_L1_time)
    yield
    if config.timers is not None:
        config.timers(name).stop()
