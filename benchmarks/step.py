"""A whole training step of Megatron, with Transformer Engine and without, stock and with us.

Each rival has its own process. In its turn it builds the model, trains two short steps whose
losses and gradient norms must agree with the first row's, and is timed. Then it frees the GPU.
"""

import argparse
import importlib.util
import math
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

from benchmarks import measure, rows, step_report, turns
from benchmarks.models import MODELS, WITH_ROUTINGS, Model
from benchmarks.processes import Processes
from benchmarks.rows import Row
from benchmarks.step_report import Figures
from benchmarks.turns import Turn

ROWS = ("te", "te+us", "pip+us", "pip")
# Dense bf16, from NVIDIA's datasheets.
PEAK_TFLOPS = {"NVIDIA H100 80GB HBM3": 989.4, "NVIDIA H200": 989.4}
LOSS_TOLERANCE, NORM_TOLERANCE = 1e-4, 2e-2


def is_installed(row: Row) -> bool:
    if missing := row.stack == "te" and importlib.util.find_spec("transformer_engine") is None:
        print(f"{row.name} is left out: Transformer Engine is not installed")
    return not missing


def can_run(model: Model, row: Row) -> bool:
    if refused := row.graphs and not (row.stack == "te" if model.experts else row.has_te_flags):
        print(f"  {row.name} is left out: graphs need TE's layer spec, and with experts TE itself")
    elif refused := model.recipe == "lora" and (row.graphs or not row.has_te_flags):
        print(f"  {row.name} is left out: the LoRA recipe needs TE's layer spec, and no graphs")
    return not refused


def require_same_training(name: str, turn: Turn, reference: Turn) -> None:
    for found, wanted in zip(turn.first_steps, reference.first_steps, strict=True):
        tolerances = zip(found, wanted, (LOSS_TOLERANCE, NORM_TOLERANCE), strict=True)
        if not all(math.isclose(a, b, rel_tol=tolerance) for a, b, tolerance in tolerances):
            sys.exit(f"{name} has the loss and gradient norm {found}, and the first row {wanted}.")


def require_ran(model: Model, row: Row, turn: Turn) -> None:
    ran = {"losses" if name == "head" else name for name in turn.ran}  # the head has the loss too
    expected = {"losses", "grad_buckets", "layers", "optimizer"}
    if row.stack == "pip":
        expected.add("attention")
    if model.experts:
        expected.add("moe")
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

    def __init__(self, model: Model, field: list[Row], processes: Processes) -> None:
        self.model, self.field, self.processes = model, field, processes
        self.taken: dict[Row, dict[int, Turn]] = {row: {} for row in field}
        self.sizes = {
            row: model.microbatch if row.has_te_flags else model.pip_microbatch for row in field
        }

    def time(self, options: argparse.Namespace) -> None:
        # Stock's experts multiply in hundreds of shapes, and cuBLAS plans each when it first meets
        # it. So an untimed turn goes first, through the very steps that the timed ones repeat.
        for row in self.field:
            if self.model.experts and "moe" not in row.features:
                self._call(turns.take, row, 1.5 * options.seconds)
        for index, row in schedule(self.field, options.rounds, options.other_rounds):
            turn = self.taken[row][index] = self._call(turns.take, row, options.seconds)
            times, (loss, norm) = ", ".join(f"{ms:.0f}" for ms in turn.ms), turn.first_steps[-1]
            print(f"  {row.name}: {times} ms; loss {loss:.5f}, norm {norm:.5g}", flush=True)
            require_same_training(row.name, turn, self.taken[self.field[0]][0])
            require_ran(self.model, row, turn)

    def figures(self, peak_tflops: float | None) -> dict[str, Figures]:
        profiles = {row: self._call(turns.profile, row) for row in self.field}
        return step_report.figures(self.model, self.taken, self.sizes, profiles, peak_tflops)

    def _call(self, function: Callable[..., Any], row: Row, *more: Any) -> Any:
        try:
            result = self.processes.call(function, self.model, row, self.sizes[row], *more).result()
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


def compare(options: argparse.Namespace) -> Iterator[tuple[str, dict[str, Figures]]]:
    with Processes() as processes:
        models = {n: WITH_ROUTINGS[n]._replace(recipe=options.recipe) for n in options.models}
        first = models[options.models[0]]
        lasting = (r for r in options.rows if not r.graphs or (first.experts and r.stack == "te"))
        rivals = {row.rival: row for row in lasting if first.recipe == "plain" or row.has_te_flags}
        for rehearsal in [processes.call(turns.rehearse, first, row) for row in rivals.values()]:
            rehearsal.result()
        comparisons = {}
        for name, model in models.items():
            print(f"{name} model", flush=True)
            if field := [row for row in options.rows if can_run(model, row)]:
                comparisons[name] = Comparison(model, field, processes)
                comparisons[name].time(options)
        # The profiler slows later launches, so it waits until every model has been timed.
        for name, comparison in reversed(comparisons.items()):
            yield name, comparison.figures(options.peak_tflops)


def parse_options() -> argparse.Namespace:
    parser = measure.options_parser(__doc__)
    add, usual = parser.add_argument, "(default: %(default)s)"
    routings = "an MoE model's name may end in -even or -skewed, for that routing"
    add("--models", nargs="+", type=_model_name, default=list(MODELS), help=f"{routings} {usual}")
    add("--rows", nargs="+", default=ROWS, help=f"each is {rows.HELP} {usual}")
    recipes = "lora has packed rows, full recomputation, frozen weights and adapters"
    add("--recipe", choices=("plain", "lora"), default="plain", help=f"{recipes} {usual}")
    add("--kernels", type=int, default=0, help="prints so many of each row's longest, up to 20")
    add("--rounds", type=int, default=5, help=f"turns of the first three rows {usual}")
    add("--other-rounds", type=int, default=2, help=f"turns of each other row {usual}")
    add("--seconds", type=float, default=2.5, help=f"timed in a turn, at the least {usual}")
    add("--peak-tflops", type=float, help="the card's dense bf16 rate, if it is no H100 or H200")
    options = parser.parse_args()
    if not min(options.rounds, options.other_rounds, options.seconds) > 0:
        parser.error("--rounds, --other-rounds and --seconds must be above 0")
    if options.recipe == "lora" and any(WITH_ROUTINGS[name].experts for name in options.models):
        parser.error("--recipe lora needs --models without experts")
    try:
        options.rows = list(dict.fromkeys(map(rows.read_row, options.rows)))
    except ValueError as error:
        parser.error(str(error))
    return options


def _model_name(text: str) -> str:
    for name in WITH_ROUTINGS:
        if name.lower() == text.lower().strip(" ,").replace(" ", "-"):
            return name
    raise argparse.ArgumentTypeError(f"the models are {', '.join(WITH_ROUTINGS)}, not {text!r}")


def main() -> None:
    options = parse_options()
    measure.require_gpu()
    options.peak_tflops = options.peak_tflops or PEAK_TFLOPS.get(torch.cuda.get_device_name())
    suffix = "" if options.recipe == "plain" else f"-{options.recipe}"
    if suffix:  # a model's FLOPs are those of its plain step
        options.peak_tflops = None
    method = {name: vars(options)[name] for name in ("recipe", "rounds", "other_rounds", "seconds")}
    options.rows = list(filter(is_installed, options.rows))
    for name, figures in compare(options):
        print(f"{name} model\n{step_report.table(figures, options.kernels)}", flush=True)
        measure.save(options.out / f"step-{name}{suffix}.json", model=name, **method, rows=figures)


if __name__ == "__main__":
    main()
