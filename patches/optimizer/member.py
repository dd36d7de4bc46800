"""One optimizer of a chain through one step. Its methods stand in the order in which they run.

Where the kernels cannot take this rank's tensors, stock's update runs on gradients that we have
clipped. The collectives are the same either way, so ranks need not agree on it.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..._engine import Record
from ...kernels.internals import multiply_each
from ...ops.optimizer.passes import Column
from .._megatron.overrides import overriding
from .offloaded import OffloadedUpdate, is_hybrid
from .plan import picker_of, plan_for
from .update import Update


class Member:
    def __init__(self, optimizer: Any) -> None:
        self.optimizer, self.adam, self.plan = optimizer, optimizer.optimizer, plan_for(optimizer)
        self.scaler: Any = getattr(optimizer, "grad_scaler", None)
        self.loss_scale = 1.0  # until the scaler's is read
        self.reason: str | None = None  # why the update is stock's
        self._copy_grads = getattr(optimizer, "_copy_model_grads_to_main_grads", None)
        self._gradients: list[Any] = [
            getattr(shard.model_parameter, "main_grad", None) for shard in self.plan.shards
        ]

    def start_sum_of_squares(self) -> None:
        """Of this rank's gradients. Under a loss scaler, it is finite only if all of them are."""
        plan = self.plan
        read = Column([self._gradients[i] for i in plan.read], plan.read_starts)
        if any(gradient is None for gradient in self._gradients):
            self.reason = "a parameter has no main_grad"
        else:
            self.reason = plan.norm_pass.unsupported(read)
        total = self._sum_in_torch() if self.reason else plan.norm_pass.run(read)
        self.squares = (
            torch.zeros(1, dtype=torch.float32, device="cuda") if total is None else total
        )

    def _sum_in_torch(self) -> Tensor | None:
        self.set_grads()
        read = [self.plan.shards[i] for i in self.plan.read]
        sums = [
            shard.counted * grad.norm(dtype=torch.float32).square()
            for shard in read
            if (grad := self.grad_of(shard.parameter)) is not None
        ]
        return torch.stack(sums).sum(0, keepdim=True).float() if sums else None

    def prepare(self, record: Record) -> None:
        """Makes the moments at the first step, and sees whether the kernel can take everything."""
        if self.adam is None:  # a stub
            return
        kind = OffloadedUpdate if is_hybrid(self.adam) else Update
        self.update: Any = kind(self.plan, self.adam, Column(self._gradients, self.plan.starts))
        self.reason = self.reason or self.plan.unsupported or self.update.prepare()
        if self.reason:
            record.note(f"stock's update used: {self.reason}")

    def standing_in(self) -> contextlib.AbstractContextManager[None]:
        """Inside the block, Megatron neither copies nor unscales gradients, nor lists them."""
        if self.optimizer.config.log_num_zeros_in_grad:
            self.set_grads()
        return overriding(
            self.optimizer,
            _copy_model_grads_to_main_grads=lambda: None,
            _unscale_main_grads_and_check_for_nan=self._overflowed,
            # Another rank may have a group of parameters with a norm of its own.
            **{picker_of(self.optimizer): lambda group=None: [] if group else [self]},
        )

    def _overflowed(self) -> bool:
        found = self.squares.mul(0).nan_to_num_(1.0)  # 1 unless it is finite
        dist.all_reduce(found, dist.ReduceOp.MAX, self.optimizer.get_grad_stats_parallel_group())
        overflowed, self.loss_scale = torch.cat([found, self.scaler.scale]).tolist()
        return overflowed > 0

    @contextlib.contextmanager
    def updating(self, gradient_scale: float) -> Iterator[None]:
        """Inside the block, Megatron's `step_with_ready_grads` takes gradients times this."""
        if self.adam is None or self.reason:
            self.set_grads()
            grads = [grad for grad in map(self.grad_of, self.plan.parameters) if grad is not None]
            if grads and gradient_scale != 1:
                multiply_each(grads, gradient_scale)
            yield
            return
        with (
            overriding(self.adam, step=lambda: self.update.run(gradient_scale)),
            overriding(self.optimizer, _copy_main_params_to_model_params=lambda: None),
        ):
            yield
        # For scripts that look at them afterwards.
        for parameter, grad in self.plan.grads(self._gradients):
            setattr(parameter, self.plan.grad_name, grad)

    def grad_of(self, parameter: Tensor) -> Any:
        return getattr(parameter, self.plan.grad_name, None)

    def set_grads(self) -> None:
        """Gives each of Adam's parameters its gradient, as stock does, without unscaling it."""
        optimizer = self.optimizer
        whole = {"grad_scaler": None, "_copy_model_grads_to_main_grads": self._copy_grads}
        with overriding(optimizer, **whole), overriding(optimizer.config, timers=None):
            optimizer.prepare_grads()
