"""Megatron's HybridDeviceOptimizer, which keeps a fraction of the state in the host's memory.

Its state stays where it is. The host's cores update a part of that, while our kernel reads and
writes the rest over the link, and updates what is on the GPU.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...kernels.internals import step_hooks
from ...ops.optimizer import host
from ...ops.optimizer.on_host import HostAdam, Row, Settings
from ...ops.optimizer.passes import Adam, Column
from .._megatron import bypass
from . import adams
from .plan import Plan
from .update import UNEVEN, Held, columns_of

# Billions of parameters a second; docs/benchmarks.md says where they come from. They are fixed: the
# cores and the GPU round differently, and a resumed run must share the work out as before.
_A_CORE, _A_HOST, _STREAMED = 0.3, 3.0, 2.2
_LINK_OF_THE_CORES = 1 / 3  # they need 4 bytes each way for a parameter, and streaming needs 12
_STILL_CALLED = "_sync_hdo_param_groups_to_sub_optimizers", "_sync_sub_optimizers_state_to_hdo"


def is_hybrid(adam: Any) -> bool:
    return type(adam).__name__ == "HybridDeviceOptimizer" and hasattr(adam, "sub_optimizers")


def streamed_share(cores: int, ranks: int) -> float:
    """With it, the cores and the link finish together."""
    on_cores = min(cores * _A_CORE, _A_HOST / ranks)
    streamed = max(0.0, _STREAMED - on_cores * _LINK_OF_THE_CORES)
    return streamed / (streamed + on_cores)


def require_memory(what: str, needed: float) -> None:
    if needed > (free := host.free_bytes()):
        raise MemoryError(
            f"The offloaded optimizer needs {needed / 2**30:.1f} GiB more of the host's memory for "
            f"this rank's {what}, and its {host.ranks()} ranks have {free / 2**30:.1f} GiB left. "
            "Lower --optimizer-offload-fraction, or spread the job over more hosts."
        )


@torch.no_grad()
def begin(hybrid: Any) -> None:
    """Makes the state, if there is none. Stock would make it unchecked, or by a step on noise."""
    subs = hybrid.sub_optimizers
    has_state = any(any(each.state.values()) for each in (hybrid, *subs))
    if has_state or any(map(adams.unsupported, subs)):
        return
    masters = [each for sub in hybrid.cpu_optimizers for each in _parameters(sub)]
    needed, moments = 2 * sum(master.nbytes for master in masters), {}
    for master in masters:  # the other ranks take memory meanwhile
        require_memory("moments", needed)
        moments[master] = {name: torch.zeros_like(master) for name in adams.MOMENTS}
        needed -= 2 * master.nbytes
    for parameter, master in hybrid.param_to_inner_param.items():
        if master is not parameter:
            master.copy_(parameter)  # the weights may have been loaded since it was made
    for sub in subs:
        sub.state.update({each: moments[each] for each in _parameters(sub) if each in moments})
        adams.states(sub)
    hybrid._sync_sub_optimizers_state_to_hdo()


def _parameters(adam: Any) -> list[Tensor]:
    return [each for group in adam.param_groups for each in group["params"]]


class _Shares:
    """Which shards the kernel takes, and which the cores."""

    def __init__(self, plan: Plan, offloaded: list[int], can_pin: bool) -> None:
        self.question, self.cores = (offloaded, can_pin), host.cores()
        lengths = [parameter.numel() for parameter in plan.parameters]
        left = sum(lengths[i] for i in offloaded) * streamed_share(self.cores, host.ranks())
        self.streamed, self.on_cores = list[int](), list[int]()
        for index in sorted(offloaded, key=lambda index: -lengths[index]):
            is_streamed = can_pin and 0 < lengths[index] <= left
            (self.streamed if is_streamed else self.on_cores).append(index)
            left -= lengths[index] * is_streamed
        # Apart, so that every slice of the first takes as long as the others.
        self.in_kernels = self.streamed, sorted(set(range(len(lengths))) - set(offloaded))
        self.kernels = [
            Adam([lengths[i] for i in indices], [plan.groups[i] for i in indices])
            for indices in self.in_kernels
        ]
        self.host_adam = HostAdam()


class OffloadedUpdate:
    def __init__(self, plan: Plan, hybrid: Any, gradients: Column) -> None:
        self._plan, self._hybrid, self._gradients = plan, hybrid, gradients
        self.rows: list[Held] = []

    def prepare(self) -> str | None:
        plan, hybrid = self._plan, self._hybrid
        hybrid._sync_hdo_param_groups_to_sub_optimizers()
        if reason := self._why_not_its_code():
            return reason
        self._states = [(sub, adams.states(sub)) for sub in hybrid.sub_optimizers]
        found: dict[Tensor, Any] = {}
        for sub, states in self._states:
            steps = adams.steps_taken(sub, states)
            for group, its_states, counts in zip(sub.param_groups, states, steps, strict=True):
                found |= {
                    p: (sub, s, counts) for p, s in zip(group["params"], its_states, strict=True)
                }
        self._steps: list[set[float]] = [
            set() if group["params"] else {group.get("step", 0)} for group in hybrid.param_groups
        ]
        for shard in plan.shards:
            master = hybrid.param_to_inner_param[shard.parameter]
            sub, state, counts = found[master]
            self._steps[shard.group] |= counts
            weight = None if master is shard.parameter else shard.parameter
            self.rows.append(Held(sub, state, master, weight))
        if any(len(steps) > 1 for steps in self._steps):
            return UNEVEN
        return self._share_out()

    def _why_not_its_code(self) -> str | None:
        hybrid = self._hybrid
        if step_hooks(hybrid) or bypass.why_not(hybrid, "step", but=_STILL_CALLED):
            return "the offloaded optimizer's step is wrapped or has hooks"
        if reason := next(filter(None, map(adams.unsupported, hybrid.sub_optimizers)), None):
            return reason
        is_adamw = all(type(sub) is torch.optim.AdamW for sub in hybrid.cpu_optimizers)
        return None if is_adamw and hybrid.param_update_in_fp32 else "it is not AdamW in fp32"

    def _share_out(self) -> str | None:
        plan, rows, hybrid = self._plan, self.rows, self._hybrid
        offloaded = [i for i, row in enumerate(rows) if row.adam is not hybrid.gpu_optimizer]
        if plan.shares is None or plan.shares.question != (offloaded, hybrid.pin_cpu_params):
            plan.shares = _Shares(plan, offloaded, hybrid.pin_cpu_params)
        shares = plan.shares
        for index in offloaded:
            for tensor in (state := _state_of(rows[index])):
                if not (tensor.is_cpu and tensor.is_contiguous() and tensor.dtype is torch.float32):
                    return "the offloaded state is not in the host's memory, in fp32"
            for tensor in state if index in shares.streamed else state[: hybrid.pin_cpu_params]:
                host.pin(tensor)
        columns = (columns_of(*self._picked(indices)) for indices in shares.in_kernels)
        self._passes = list(zip(shares.kernels, columns, strict=True))
        return next(filter(None, (kernel.unsupported(*its) for kernel, its in self._passes)), None)

    def _picked(self, indices: Sequence[int]) -> tuple[Column, list[Any]]:
        tensors, starts = self._gradients
        gradients = Column([tensors[i] for i in indices], [starts[i] for i in indices])
        return gradients, [self.rows[i] for i in indices]

    def run(self, gradient_scale: float) -> None:
        hybrid, shares = self._hybrid, self._plan.shares
        groups = [
            Settings(max(steps) + 1, float(g["lr"]), g["betas"], g["eps"], g["weight_decay"])
            for g, steps in zip(hybrid.param_groups, self._steps, strict=True)
        ]
        coefficients = [each.coefficients(gradient_scale) for each in groups]
        beside = (partial(kernel.launches, its, coefficients) for kernel, its in self._passes)
        on_cores: list[list[Row]] = [[] for _ in groups]
        gradients, rows = self._picked(shares.on_cores)
        sliced = gradients.slices([row.master.numel() for row in rows])
        for index, gradient, row in zip(shares.on_cores, sliced, rows, strict=True):
            flat = (each.detach().view(-1) for each in (*_state_of(row), row.weight))
            on_cores[self._plan.groups[index]].append(Row(gradient, *flat))
        work = list(zip(groups, on_cores, strict=True))
        shares.host_adam.run(work, gradient_scale, shares.cores, *beside)
        for sub, states in self._states:
            adams.count_step(sub, states)
        for group, settings in zip(hybrid.param_groups, groups, strict=True):
            group["step"] = int(settings.step)  # which it hands to its Adams before each step
        hybrid._sync_sub_optimizers_state_to_hdo()
        # A script may read the host's tensors as soon as the step returns, as it can in stock.
        torch.cuda.current_stream().synchronize()


def _state_of(row: Held) -> tuple[Any, ...]:
    return row.master, row.state["exp_avg"], row.state["exp_avg_sq"]
