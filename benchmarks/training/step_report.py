"""Turns the rivals' timed steps into figures, and those into a table."""

import statistics
from collections.abc import Mapping
from typing import Any

from benchmarks.harness.models import Model
from benchmarks.harness.rows import Row
from benchmarks.harness.turns import Turn

Figures = dict[str, Any]
Turns = Mapping[int, Turn]  # by round

_COLUMNS = {
    "ms": ("ms", "{:.0f}"),
    "speed": ("speed", "{:.3f}x"),
    "speed_over_stock": ("over stock", "{:.3f}x"),
    "optimizer_ms": ("optimizer", "{:.1f}"),
    "tokens_per_second": ("tokens/s", "{:,}"),
    "share_of_peak": ("of peak", "{:.1%}"),
    "gpu_ms": ("GPU ms", "{:.0f}"),
    "gpu_share": ("of first", "{:.3f}"),
    "idle_share": ("GPU idle", "{:.1%}"),
    "peak_mib": ("peak MiB", "{:,}"),
    "activation_mib": ("activations", "{:,}"),
    "activation_share": ("of first", "{:.3f}"),
    "microbatch": ("microbatch", "{}"),
}


def speeds(turns: Turns, reference: Turns) -> list[float]:
    """Within each round that both took part in, since a host's speed drifts."""
    rounds = sorted(turns.keys() & reference.keys())
    median = statistics.median
    return [round(median(reference[each].ms) / median(turns[each].ms), 4) for each in rounds]


def figures(
    model: Model,
    taken: Mapping[Row, Turns],
    microbatches: Mapping[Row, int],
    profiles: Mapping[Row, Any],
    peak_tflops: float | None,
) -> dict[str, Figures]:
    """`speed` is against the first row, and `speed_over_stock` against the same row without us."""
    first = next(iter(taken.values()))
    busy = {row: profiles[row] and profiles[row]["busy_ms"] for row in taken}
    stocks = {row.set_up: turns for row, turns in taken.items() if not row.features}
    results = {}
    for row, turns in taken.items():
        ms = statistics.median(step for turn in turns.values() for step in turn.ms)
        stock = stocks.get(row.set_up) if row.features else None
        alone = [step for turn in turns.values() for step in turn.optimizer_ms]
        results[row.name] = {
            "ms": round(ms, 1),
            "speed": statistics.median(speeds(turns, first)),
            "speed_by_round": speeds(turns, first),
            "speed_over_stock": stock and statistics.median(speeds(turns, stock)),
            "optimizer_ms": round(statistics.median(alone), 2) if alone else None,
            "tokens_per_second": round(model.tokens / ms * 1000),
            "share_of_peak": peak_tflops and round(model.flops / ms / peak_tflops / 1e9, 4),
            "gpu_ms": busy[row],
            "gpu_share": busy[row] and round(busy[row] / next(iter(busy.values())), 4),
            "idle_share": busy[row] and round(max(1 - busy[row] / ms, 0), 4),
            "peak_mib": round(turns[0].peak_mib),
            "resting_mib": round(turns[0].resting_mib),
            "activation_mib": round(turns[0].activation_mib),
            "activation_share": round(turns[0].activation_mib / first[0].activation_mib, 3),
            "microbatch": microbatches[row],
            "features_that_ran": turns[0].ran,
            "first_steps": turns[0].first_steps,
            "ms_by_round": [[round(step, 1) for step in turn.ms] for turn in turns.values()],
            "profile": profiles[row],
        }
    return results


def table(rows: Mapping[str, Figures], kernels: int = 0) -> str:
    lines = [f"{'':22}" + "".join(f"{title:>12}" for title, _ in _COLUMNS.values())]
    for name, row in rows.items():
        cells = ("" if row[k] is None else form.format(row[k]) for k, (_, form) in _COLUMNS.items())
        lines.append(f"{name:22}" + "".join(f"{cell:>12}" for cell in cells))
    if next(iter(rows.values()))["profile"] is None:
        return "\n".join(lines)
    for name, row in rows.items():
        kinds = ", ".join(f"{kind} {ms:.0f}" for kind, ms in row["profile"]["kinds"].items())
        lines.append(f"{name}, GPU ms: {kinds}")
        lines += [f"{ms:10.2f}  {kernel}" for kernel, ms in row["profile"]["kernels"][:kernels]]
    if loads := next(iter(rows.values()))["profile"].get("busiest_experts"):
        lines.append(f"The busiest expert's tokens over the mean, by layer: {loads}")
    return "\n".join(lines)
