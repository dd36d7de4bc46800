"""Whole training steps."""

import statistics
from collections.abc import Iterator
from typing import Any

from benchmarks.harness.models import MODELS
from benchmarks.harness.recipes import RECIPES
from benchmarks.tables.results import (
    Results,
    Table,
    by_memory,
    card_of,
    rival_of,
    speed_of,
    why_no_figure,
)

ROWS = {"te": "TE", "te+us": "**TE with us**", "pip+us": "**pip with us**"}
_GRAPHS = {"te": "TE", "te+graphs": "TE with graphs", "te+us": ROWS["te+us"]}
_GRAPHS["te+us+graphs"] = "**TE with us and graphs**"
_KINDS = "GEMMs", "attention", "activations", "norms", "rotary positions", "loss", "optimizer"


def _rows(reports: list[Any], titles: dict[str, str]) -> Iterator[tuple[list[str], Any]]:
    for report in reports:
        for place, (name, title) in enumerate(titles.items()):
            yield ["" if place else report["model"], title], report["rows"][name]


def _plain(results: Results) -> list[Any]:
    return [report for report in results.steps() if report["recipe"] == "plain"]


def _speed(row: Any) -> str:
    return "" if row["speed"] == 1 else f"{row['speed']:.3f}"


def _beside(of_the_gpu: float | None, digits: int) -> str:
    return f" ({of_the_gpu:.{digits}f})" if of_the_gpu else ""


def recipes(results: Results) -> Table:
    yield [
        *("recipe", "model", "GPU", "TE, ms (its GPU's)", "without the fuser"),
        *("TE with us", "pip with us", "peak MiB, in the same order"),
    ]
    for report in results.steps():
        if report["recipe"] == "plain":
            continue
        rows, cells = report["rows"], []
        for name in ROWS:
            if (row := rows.get(name)) is None:
                cells += [why_no_figure(report, name), *[""] * (name == "te")]
            elif name == "te":
                forms = rival_of(rows), row if "te+op-fuser" in rows else None
                cells += [f"{f['ms']:.0f}{_beside(f['gpu_ms'], 0)}" if f else "" for f in forms]
            else:
                by_gpu = _beside(speed_of(rows, name, True), 3)
                cells.append(f"**{speed_of(rows, name):.3f} ×**{by_gpu}")
        peaks = ", ".join(str(rows.get(name, {}).get("peak_mib", "-")) for name in ROWS)
        yield [RECIPES[report["recipe"]].title, report["model"], card_of(report), *cells, peaks]


def memory(results: Results) -> Table:
    yield ["row", "ms", "× TE with full recomputation", "peak MiB"]
    for title, row in by_memory(results).items():
        yield [title, f"{row['ms']:.0f}", _speed(row), f"{row['peak_mib']:,}"]


def swift(results: Results) -> Table:
    yield ["row", "ms", "× TE", "peak MiB", "last loss", "largest gap from TE's loss"]
    for name, title in ROWS.items():
        row = results["swift_sft"]["rows"][name]
        speeds = f"{statistics.median(row['ms']):.0f}", _speed(row), f"{row['peak_mib']:,}"
        yield [
            title,
            *speeds,
            f"{row['losses'][-1]:.4f}",
            f"{row['gap']:.4f}" if row["gap"] else "",
        ]


def plain(results: Results) -> Table:
    yield [
        *("model", "row", "ms", "× TE", "GPU ms", "GPU idle", "tokens/s", "of peak", "peak MiB"),
        *("activation MiB", "of TE's"),
    ]
    for titles, row in _rows(_plain(results), ROWS):
        yield [
            *(*titles, f"{row['ms']:.0f}", _speed(row), f"{row['gpu_ms']:.0f}"),
            *(f"{row['idle_share']:.0%}", f"{row['tokens_per_second']:,}"),
            *(f"{row['share_of_peak']:.1%}", f"{row['peak_mib']:,}", f"{row['activation_mib']:,}"),
            f"{row['activation_share']:.2f}",
        ]


def kinds(results: Results) -> Table:
    yield ["model", "row", *_KINDS, "the rest"]
    for titles, row in _rows([each for each in _plain(results) if each["model"] in MODELS], ROWS):
        by_kind = row["profile"]["kinds"]
        times = [by_kind.get(kind, 0) for kind in _KINDS]
        yield [*titles, *(f"{ms:.0f}" for ms in (*times, sum(by_kind.values()) - sum(times)))]


def graphs(results: Results) -> Table:
    yield ["model", "row", "ms", "× TE", "GPU ms", "GPU idle", "peak MiB"]
    for titles, row in _rows([results[f"h200/step-MoE-{n}"] for n in (16, 128)], _GRAPHS):
        busy = f"{row['gpu_ms']:.0f}", f"{row['idle_share']:.0%}"
        yield [*titles, f"{row['ms']:.0f}", _speed(row), *busy, f"{row['peak_mib']:,}"]


def head_budgets(results: Results) -> Table:
    yield ["`head_memory_mib`", "ms", "× TE", "peak MiB"]
    for name, row in results["head_budgets"]["rows"].items():
        budget = name.partition("=")[2] or "stock TE"
        yield [budget, f"{row['ms']:.0f}", _speed(row), f"{row['peak_mib']:,}"]


def models(_: Results) -> Table:
    yield ["model", "layers", "hidden", "FFN", "heads, KV heads", "vocabulary", "sequence", "other"]
    for name, m in MODELS.items():
        ffn, other = str(m.ffn), "tied embeddings" if m.tied else ""
        if m.experts:
            ffn, other = f"{ffn} an expert", f"{m.experts} experts, top {m.top_k}, QK norm"
        sizes = m.layers, m.hidden, ffn, f"{m.heads}, {m.kv_heads}", m.vocabulary, m.sequence
        yield [name, *map(str, sizes), other]


def verl(results: Results) -> Table:
    yield ["engine", "scoring, ms", "update, ms", "both, ms", "speed", "peak MiB"]
    rows = list(results["rl"]["rows"].values())
    titles = "verl", "**verl with us**", "verl with `use_fused_kernels`", "**the same with us**"
    for place, (title, row) in enumerate(zip(titles, rows, strict=True)):
        times = (f"{each['ms']:.0f}" for each in (row["score"], row["update"], row))
        speed = f"**{rows[place - 1]['ms'] / row['ms']:.2f} ×**" if place % 2 else ""
        yield [title, *times, speed, f"{row['peak_mib']:,}"]


def optimizer(results: Results) -> Table:
    yield [
        *("model, stack", "gradients", "stock, ms", "ours, ms", "speed", "of a copy's bandwidth"),
        "extra MiB: stock, ours",
    ]
    for name, found in results["optimizer"]["steps"].items():
        for gradients in "not clipped", "clipped":
            row = found[gradients]
            sides = row["stock"], row["ours"]
            yield [
                *(name.replace(", te", ", TE"), gradients, *(f"{s['ms']:.1f}" for s in sides)),
                *(f"**{row['speedup']:.2f} ×**", f"{row['of_copy_bandwidth']:.0%}"),
                ", ".join(f"{side['mib']:.0f}" for side in sides),
            ]


def optimizer_forms(results: Results) -> Table:
    yield ["recipe", "model", "threads", "TE, ms (its whole step)", "TE with us", "pip with us"]
    for report in (each for each in results.steps() if RECIPES[each["recipe"]].optimizer):
        recipe, rows = RECIPES[report["recipe"]], report["rows"]
        for threads, suffix in ("16" * recipe.is_offloaded, ""), ("1", "+one-thread"):
            if (rival := rows.get(f"te{suffix}")) is None:
                continue
            cells = [f"{rival['optimizer_ms']:.1f} ({rival['ms']:.0f})"]
            for row in (rows[f"{name}{suffix}"] for name in ("te+us", "pip+us")):
                alone, whole = (rival[key] / row[key] for key in ("optimizer_ms", "ms"))
                cells.append(f"**{alone:.2f} ×** ({whole:.2f})")
            yield [recipe.title, report["model"], threads, *cells]


def offload_limits(results: Results) -> Table:
    yield ["our update", "billions of parameters a second"]
    for name, rate in results["offload"]["rates"].items():
        yield [name, f"{rate:.2f}"]


def nan_check(results: Results) -> Table:
    yield ["model", "without the check, ms", "with it, ms", "added"]
    for name, row in results["nan_check"]["steps"].items():
        times = (f"{row[side]['ms']:.1f}" for side in ("unchecked", "checked"))
        yield [name, *times, f"{row['added']:.1%}"]


def planner_costs(results: Results) -> Table:
    yield ["shape", "layer, ms", "head and loss, ms", "head / layer", "predicted"]
    for name, row in results["layers"]["models"].items():
        ratios = (f"{row[key]['head'] / row[key]['layer']:.2f}" for key in ("ms", "predicted_ms"))
        yield [name, *(f"{ms:.1f}" for ms in row["ms"].values()), *ratios]


def planner_gains(results: Results) -> Table:
    yield ["shape", "PP4", "PP8", "PP4, two chunks"]
    for name, row in results["layers"]["models"].items():
        yield [name, *(f"{each['gain']:.2f} ×" for each in row["simulated"].values())]


def _distances(report: Any) -> Table:
    yield ["distance", "mean", "largest"]
    gaps = {f"from stock on the same seed: {name}": gap for name, gap in report["gaps"].items()}
    spread = {"the highest of three stock seeds from the lowest": report["spread"]}
    for name, gap in (spread | gaps).items():
        yield [name, f"{gap['mean']:.4f}", f"{gap['largest']:.4f}"]


def dense_curves(results: Results) -> Table:
    return _distances(results["curves"])


def moe_curves(results: Results) -> Table:
    return _distances(results["curves_moe"])


def fp8_curves(results: Results) -> Table:
    yield ["model", "distance", "mean", "largest"]
    titles = {
        "spread": "the highest of three seeds in TE's fp8 from the lowest",
        "pip with us": "from TE's fp8 on the same seed: our fp8, with pip alone",
        "TE in bf16": "from TE's fp8 on the same seed: TE in bf16",
    }
    for model, gaps in results["fp8_curves"]["distances"].items():
        for name, title in titles.items():
            yield [model, title, f"{gaps[name]['mean']:.4f}", f"{gaps[name]['largest']:.4f}"]
