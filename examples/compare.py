"""Trains `train_gpt.py` on stock Megatron, then with mega_adapt, and prints both side by side.

Flags other than --json go to `train_gpt.py`. Without a GPU, both runs use the `cpu` feature.
"""

import argparse
import json
import logging
import multiprocessing
import os
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch


def train(flags: list[str], settings: dict[str, str]) -> dict[str, Any]:
    os.environ.update(settings)
    sys.argv = ["train_gpt.py", *flags]
    # Megatron's notices about its optional packages would bury the result.
    warnings.simplefilter("ignore")
    logging.getLogger("megatron").setLevel(logging.ERROR)

    import mega_adapt
    import train_gpt

    return {**train_gpt.main(), "status": str(mega_adapt.status())}


def in_fresh_process(title: str, flags: list[str], **settings: str) -> dict[str, Any]:
    print(f"\n== {title}", flush=True)
    if not torch.cuda.is_available():
        settings["MEGA_ADAPT_CPU"] = "1"
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(train, flags, settings).result()


def print_table(stock: dict[str, Any], ours: dict[str, Any]) -> None:
    print(f"\n{ours['status']}")
    print(f"\n{'on ' + ours['device']:28}{'stock':>12}{'mega_adapt':>12}")
    steps = len(ours["losses"])
    for step in sorted({1, *(max(steps * quarter // 4, 1) for quarter in range(1, 5))}):
        pair = (run["losses"][step - 1] for run in (stock, ours))
        print(f"{f'loss at step {step}':28}" + "".join(f"{loss:12.4f}" for loss in pair))
    figures = {"tokens per second": "tokens_per_second", "peak memory, MiB": "peak_memory_mib"}
    for label, key in figures.items():
        print(f"{label:28}{stock[key]:12,.0f}{ours[key]:12,.0f}  {ours[key] / stock[key]:.2f}x")
    if ours["device"] == "CPU":
        print("\nOn a CPU this shows only that the losses agree. Its timings mean nothing.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--json", type=Path, help="write both runs' figures here")
    options, flags = parser.parse_known_args()
    if options.json:
        options.json.parent.mkdir(parents=True, exist_ok=True)
    stock = in_fresh_process("stock Megatron", flags, MEGA_ADAPT_DISABLE="all")
    ours = in_fresh_process("with mega_adapt", flags)
    print_table(stock, ours)
    if options.json:
        options.json.write_text(json.dumps({"stock": stock, "mega_adapt": ours}))


if __name__ == "__main__":
    main()
