"""Our Adam pass in the place of one inner optimizer's `step`."""

from typing import Any, NamedTuple

from torch import Tensor

from ...ops.optimizer.passes import Column
from . import adams
from .plan import Plan

UNEVEN = "the parameters of a group have taken different numbers of steps"


class Held(NamedTuple):
    """Where a shard's state is."""

    adam: Any
    state: adams.State
    master: Tensor
    weight: Tensor | None  # that gets a rounded copy of it
    start: int = 0  # in the weight


def columns_of(gradients: Column, rows: list[Held]) -> list[Column]:
    whole = [0] * len(rows)
    return [
        gradients,
        Column([row.master for row in rows], whole),
        *(Column([row.state[name] for row in rows], whole) for name in adams.MOMENTS),
        Column([row.weight for row in rows], [row.start for row in rows]),
    ]


class Update:
    def __init__(self, plan: Plan, adam: Any, gradients: Column) -> None:
        self._plan, self._adam, self._gradients = plan, adam, gradients
        self.rows: list[Held] = []  # in the order of the plan's shards

    def prepare(self) -> str | None:
        """Makes the state at the first step, and says why the kernel cannot take it."""
        plan, adam = self._plan, self._adam
        if reason := adams.unsupported(adam):
            return reason
        self._states = adams.states(adam)
        self._steps = adams.steps_taken(adam, self._states)
        pairs = zip(plan.shards, (state for group in self._states for state in group), strict=True)
        if getattr(adam, "master_weights", False):
            self.rows = [
                Held(adam, state, *adams.master_and_weight(shard.parameter, state))
                for shard, state in pairs
            ]
        else:
            self.rows = [
                Held(adam, state, shard.parameter, shard.weight(), shard.start_in_bucket)
                for shard, state in pairs
            ]
        self._columns = columns_of(self._gradients, self.rows)
        is_uneven = any(len(steps) > 1 for steps in self._steps)
        return UNEVEN if is_uneven else plan.adam_pass.unsupported(*self._columns)

    def run(self, gradient_scale: float) -> None:
        groups = [
            adams.coefficients_of(self._adam, group, max(steps, default=0) + 1, gradient_scale)
            for group, steps in zip(self._adam.param_groups, self._steps, strict=True)
        ]
        self._plan.adam_pass.run(self._columns, groups)
        adams.count_step(self._adam, self._states)
