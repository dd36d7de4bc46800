"""A whole training step of Megatron, with Transformer Engine and without, stock and with us.

Each rival has its own process. In its turn it builds the model, trains two short steps whose
losses and gradient norms must agree with the first row's, and is timed. Then it frees the GPU.
"""

import argparse
import functools
import importlib.util
import math
import sys
from collections.abc import Callable, Collection, Iterator
from concurrent import futures
from typing import Any

import torch

from benchmarks.harness import measure, rows, turns
from benchmarks.harness.models import WITH_ROUTINGS, Model
from benchmarks.harness.processes import Processes
from benchmarks.harness.recipes import RECIPES, with_recipe
from benchmarks.harness.rows import Row
from benchmarks.harness.turns import Turn
from benchmarks.training import step_report
from benchmarks.training.step_report import Figures

ROWS = ("te", "te+us", "pip+us", "pip")
# Dense bf16, from NVIDIA's datasheets.
PEAK_TFLOPS = {"NVIDIA H100 80GB HBM3": 989.4, "NVIDIA H200": 989.4}
LOSS_TOLERANCE, NORM_TOLERANCE = 1e-4, 2e-2
FP8_LOSS_TOLERANCE = 1e-3  # two stacks round to fp8 differently, from the first last bit on


def is_installed(row: Row) -> bool:
    if missing := row.stack == "te" and importlib.util.find_spec("transformer_engine") is None:
        print(f"{row.name} is left out: Transformer Engine is not installed")
    return not missing


def can_run(model: Model, row: Row) -> bool:
    if refused := row.graphs and not (row.stack == "te" if model.experts else row.has_te_flags):
        print(f"  {row.name} is left out: graphs need TE's layer spec, and with experts TE itself")
    elif refused := model.recipe != "plain" and not row.has_te_flags:
        print(f"  {row.name} is left out: the recipes need TE's layer spec")
    elif refused := row.op_fuser and RECIPES[model.recipe].lora is None:
        print(f"  {row.name} is left out: the recipe has no adapters")
    elif refused := "one-thread" in row.name and not RECIPES[model.recipe].is_offloaded:
        print(f"  {row.name} is left out: the optimizer is not offloaded")
    elif refused := RECIPES[model.recipe].packed and row.graphs:
        print(f"  {row.name} is left out: a graph cannot hold packed rows")
    return not refused


def require_same_training(name: str, turn: Turn, reference: Turn, is_fp8: bool = False) -> None:
    limits = FP8_LOSS_TOLERANCE if is_fp8 else LOSS_TOLERANCE, NORM_TOLERANCE
    for found, wanted in zip(turn.first_steps, reference.first_steps, strict=True):
        tolerances = zip(found, wanted, limits, strict=True)
        if not all(math.isclose(a, b, rel_tol=tolerance) for a, b, tolerance in tolerances):
            sys.exit(f"{name} has the loss and gradient norm {found}, and the first row {wanted}.")


def require_ran(model: Model, row: Row, turn: Turn) -> None:
    ran = {"losses" if name == "head" else name for name in turn.ran}  # the head has the loss too
    expected = {"losses", "grad_buckets", "layers", "optimizer"}
    if row.stack == "pip":
        expected.add("attention")
    if model.experts:
        expected.add("moe")
    if RECIPES[model.recipe].packed and not row.recomputation:
        expected.add("recompute")
    if RECIPES[model.recipe].lora:
        expected.add("lora")
    if RECIPES[model.recipe].is_fp8 and not row.bf16 and (model.experts or row.stack == "pip"):
        expected.add("fp8")
    expected.difference_update(RECIPES[model.recipe].stock_serves)
    if idle := expected.intersection(row.features) - ran:
        sys.exit(
            f"In {row.name}, our {' and '.join(sorted(idle))} did not run: nothing to compare."
        )


def schedule(field: list[Row], rounds: int, other_rounds: int) -> list[tuple[int, Row]]:
    """Each turn's round and row. The first three rows are in every round, and the rest in some.

    Every other round runs backwards, so that a drift in the machine's speed favours no row.
    """
    order = []
    for index in range(rounds):
        everyone = index * other_rounds % rounds < other_rounds
        playing = field if everyone else field[:3]
        order += [(index, row) for row in playing[:: -1 if index % 2 else 1]]
    return order


class Comparison:
    """The rows' turns on one model, then their profiles."""

    def __init__(
        self, model: Model, field: list[Row], processes: Processes, options: argparse.Namespace
    ) -> None:
        self.model, self.field, self.processes, self.options = model, field, processes, options
        self.taken: dict[Row, dict[int, Turn]] = {row: {} for row in field}
        self.left_out: dict[str, str] = {}  # by row, why it has no figures
        self.sizes = {
            row: model.microbatch if row.has_te_flags else model.pip_microbatch for row in field
        }

    def time(self) -> None:
        options, first, recipe = self.options, self.field[0], RECIPES[self.model.recipe]
        rivals = {row.rival: row for row in self.field if recipe.is_offloaded}.values()
        futures.wait(
            [self.processes.call(turns.build, self.model, r, self.sizes[r]) for r in rivals],
            options.timeout,
        )
        # Stock's experts multiply in hundreds of shapes, and cuBLAS plans each when it first meets
        # it. So an untimed turn goes first, through the very steps that the timed ones repeat.
        for row in self.field:
            if self.model.experts and ("moe" not in row.features or recipe.stock_serves):
                self._call(turns.take, row, 1.5 * options.seconds)
        for index, row in schedule(self.field, options.rounds, options.other_rounds):
            if turn := self._call(turns.take, row, options.seconds):
                self.taken[row][index], (loss, norm) = turn, turn.first_steps[-1]
                times = ", ".join(f"{ms:.0f}" for ms in turn.ms)
                print(f"  {row.name}: {times} ms; loss {loss:.5f}, norm {norm:.5g}", flush=True)
                require_same_training(row.name, turn, self.taken[first][0], recipe.is_fp8)
                require_ran(self.model, row, turn)

    def figures(self) -> dict[str, Figures]:
        # An offloaded step's time is the host's and the link's, of which a GPU's says nothing.
        skips = self.options.no_profile or RECIPES[self.model.recipe].is_offloaded
        profiles = {row: None if skips else self._call(turns.profile, row) for row in self.field}
        if self.field[0] not in self.taken:
            return {}
        # A model's FLOPs are those of a step that is neither packed nor recomputed, in 16 bits.
        recipe = RECIPES[self.model.recipe]
        peak = None if recipe.packed or recipe.is_fp8 else self.options.peak_tflops
        return step_report.figures(self.model, self.taken, self.sizes, profiles, peak)

    def _call(self, function: Callable[..., Any], row: Row, *more: Any) -> Any:
        """None once this row, or the one that all are compared with, is left out."""
        if row not in self.taken or self.field[0] not in self.taken:
            return None
        try:
            call = self.processes.call(function, self.model, row, self.sizes[row], *more)
            result = call.result(self.options.timeout)
        except TimeoutError:
            self.processes.kill(row)
            return self._leave_out(row, f"no result: a turn took over {self.options.timeout:g} s")
        except torch.OutOfMemoryError:
            if self.taken[row] or self.sizes[row] == self.model.sequence:
                raise
            self.sizes[row] //= 2
            print(f"  {row.name} ran out of memory; trying {self.sizes[row]} tokens", flush=True)
            self.processes.replace(row)
            return self._call(function, row, *more)
        if row.graphs and not self.model.experts:  # Megatron's own graphs keep a model for good
            self.processes.replace(row)
        return result

    def _leave_out(self, row: Row, why: str) -> None:
        print(f"  {row.name}, {why}", flush=True)
        self.left_out[row.name] = why
        del self.taken[row]


def compare(options: argparse.Namespace) -> Iterator[tuple[str, Comparison]]:
    """Each has been timed, and can be profiled until the next one is asked for."""
    models = [
        (name, with_recipe(WITH_ROUTINGS[name], recipe))
        for recipe in options.recipes
        for name in options.models or RECIPES[recipe].models
    ]
    with Processes() as processes:
        comparisons = []
        for name, model in models:
            print(f"{name} model, {model.recipe}", flush=True)
            if field := [row for row in options.rows if can_run(model, row)]:
                if not comparisons:
                    _rehearse(model, field, processes)
                comparisons.append((name, Comparison(model, field, processes, options)))
                comparisons[-1][1].time()
        # The profiler slows later launches, so it waits until every model has been timed.
        yield from reversed(comparisons)


def _rehearse(model: Model, field: list[Row], processes: Processes) -> None:
    rivals = {row.rival: row for row in field if model.experts or not row.graphs}
    for rehearsal in [processes.call(turns.rehearse, model, row) for row in rivals.values()]:
        rehearsal.result()


def parse_options() -> argparse.Namespace:
    parser = measure.options_parser(__doc__)
    add, usual = parser.add_argument, "(default: %(default)s)"
    routings = "an MoE model's name may end in -even or -skewed, for that routing"
    model, recipe = (functools.partial(_one_of, names) for names in (WITH_ROUTINGS, RECIPES))
    add("--recipes", nargs="+", type=recipe, default=list(RECIPES), help=usual)
    add("--models", nargs="+", type=model, help=f"{routings} (default: each recipe's own)")
    add("--rows", nargs="+", default=ROWS, help=f"each is {rows.HELP} {usual}")
    add("--kernels", type=int, default=0, help="prints so many of each row's longest, up to 20")
    add("--no-profile", action="store_true", help="leaves out the GPU's own time, to be quick")
    add("--rounds", type=int, default=5, help=f"turns of the first three rows {usual}")
    add("--other-rounds", type=int, default=2, help=f"turns of each other row {usual}")
    add("--seconds", type=float, default=2.5, help=f"timed in a turn, at the least {usual}")
    add("--timeout", type=float, default=300, help=f"seconds, after which a turn is ended {usual}")
    add("--peak-tflops", type=float, help="the card's dense bf16 rate, if it is no H100 or H200")
    options = parser.parse_args()
    if not min(options.rounds, options.other_rounds, options.seconds, options.timeout) > 0:
        parser.error("--rounds, --other-rounds, --seconds and --timeout must be above 0")
    try:
        options.rows = list(dict.fromkeys(map(rows.read_row, options.rows)))
    except ValueError as error:
        parser.error(str(error))
    return options


def _one_of(names: Collection[str], text: str) -> str:
    for name in names:
        if name.lower() == text.lower().strip(" ,").replace(" ", "-"):
            return name
    raise argparse.ArgumentTypeError(f"the choices are {', '.join(names)}, not {text!r}")


def main() -> None:
    options = parse_options()
    measure.require_gpu()
    options.peak_tflops = options.peak_tflops or PEAK_TFLOPS.get(torch.cuda.get_device_name())
    method = {name: vars(options)[name] for name in ("rounds", "other_rounds", "seconds")}
    options.rows = list(filter(is_installed, options.rows))
    for name, comparison in compare(options):
        recipe, figures = comparison.model.recipe, comparison.figures()
        if figures:
            print(f"{name}, {recipe}\n{step_report.table(figures, options.kernels)}", flush=True)
        path = options.out / f"step-{name}{'' if recipe == 'plain' else '-' + recipe}.json"
        results = {"rows": figures, "left_out": comparison.left_out}
        measure.save(path, model=name, recipe=recipe, **method, **results)


if __name__ == "__main__":
    main()
