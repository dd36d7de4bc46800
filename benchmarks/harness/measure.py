"""Times rivals in turns, so that a change in the GPU's clocks or heat touches them all."""

import argparse
import importlib.metadata
import json
import random
import statistics
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

_VERSIONED = ("mega-adapt", "megatron-core", "torch", "triton", "transformer-engine", "verl")


def options_parser(description: str | None, peers: bool = False) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--out", type=Path, default=Path("results"), help="a folder")
    if peers:
        parser.add_argument("--peers", type=Path, help="a folder of peers that are not installed")
    return parser


def require_gpu() -> None:
    if not torch.cuda.is_available():
        sys.exit("The benchmarks need a CUDA GPU. `make demo` runs without one.")


def require_ran(*targets: str) -> None:
    import mega_adapt  # not at the top, or a stock rival's process would get it too

    for target in targets:
        if not any(row.ran for row in mega_adapt.status() if row.target.endswith(target)):
            sys.exit(f"Our {target} did not run: nothing to compare.\n{mega_adapt.status()}")


def _once(run: Callable[[], object]) -> tuple[float, float]:
    """Milliseconds and extra peak MiB, from an idle GPU."""
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    torch.cuda.reset_peak_memory_stats()
    resting = torch.cuda.memory_allocated()
    torch.cuda.synchronize()
    start.record()
    run()
    end.record()
    end.synchronize()
    return start.elapsed_time(end), (torch.cuda.max_memory_allocated() - resting) / 2**20


def calls_lasting(run: Callable[[], object], ms: float) -> int:
    """How many calls of a function that is already warm take about that long."""
    return max(round(ms / _once(run)[0]), 1)


def interleaved(
    rivals: Mapping[str, Callable[[], object]],
    rounds: int,
    reset: Callable[[], object] = lambda: None,
    calls: int | Mapping[str, int] = 1,
    prepare: Callable[[str], object] = lambda name: None,
    warm_up: int = 3,
) -> dict[str, dict[str, Any]]:
    """Each rival's median time, quartiles and memory.

    `reset` and `prepare` run untimed before every turn, and the second gets the rival's name.
    Times are divided by the `calls` that a turn makes.
    """
    samples: dict[str, list[tuple[float, float]]] = {name: [] for name in rivals}
    order = random.Random(0)
    for _ in range(warm_up + rounds):
        for name in order.sample(list(rivals), len(rivals)):
            reset()
            prepare(name)
            samples[name].append(_once(rivals[name]))
    results = {}
    for name, taken in samples.items():
        times, memories = zip(*taken[warm_up:], strict=True)
        count = calls if isinstance(calls, int) else calls[name]
        low, median, high = (round(ms / count, 4) for ms in statistics.quantiles(times))
        results[name] = {"ms": median, "quartiles": [low, high], "mib": round(max(memories), 2)}
    return results


def save(path: Path, **results: Any) -> None:
    packages = (each for each in importlib.metadata.distributions() if each.name)
    found = {each.name.lower().replace("_", "-"): each.version for each in packages}
    versions = {name: found[name] for name in _VERSIONED if name in found}
    path.parent.mkdir(parents=True, exist_ok=True)
    report = {"device": torch.cuda.get_device_name(), "versions": versions, **results}
    path.write_text(json.dumps(report, indent=1) + "\n")
