"""Trains a dense and an MoE model on real text in fp8, with Transformer Engine and with pip and us.

Every run reads the same batches, so a seed changes only the initial weights. Losses are compared as
running means. A gap is the distance from Transformer Engine's fp8 on the same seed, and the spread
is the highest of its three seeds minus the lowest. The command fails if our gap is beyond it.
"""

import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from typing import Any

import numpy as np
import torch

from benchmarks import chart
from benchmarks.harness import measure, turns
from benchmarks.harness.models import MODELS, Model
from benchmarks.harness.rows import read_row

WINDOW, WARM_UP, RATE = 25, 20, 3e-4
_SIZES: Any = {"layers": 4, "hidden": 512, "heads": 8, "kv_heads": 8, "head_size": 64}
_SIZES |= {"vocabulary": 8192, "sequence": 512, "microbatch": 4096, "microbatches": 1}
SMALL = {
    "dense": MODELS["1.2B"]._replace(**_SIZES, ffn=2048, recipe="fp8-tensorwise"),
    "MoE": MODELS["MoE-16"]._replace(**_SIZES, ffn=512, experts=8, top_k=2, recipe="fp8-blockwise"),
}
SEEDS = {"TE": ("te", 0), "TE, second seed": ("te", 1), "TE, third seed": ("te", 2)}
RUNS = SEEDS | {"pip with us": ("pip+us", 0), "TE in bf16": ("te+bf16", 0)}


def train(model: Model, name: str, seed: int, tokens: np.ndarray) -> dict[str, Any]:
    turns.start(row := read_row(name))
    from benchmarks.harness.trainer import Trainer

    torch.set_num_threads(1)
    trainer, losses = Trainer(model, row, model.microbatch, seed), []
    for step, batch in enumerate(
        torch.tensor(tokens).cuda().split(model.microbatch // model.sequence), 1
    ):
        for group in trainer.optimizer.param_groups:
            group["lr"] = RATE * min(step / WARM_UP, 1)
        trainer.batches = (batch,)
        losses.append(round(trainer.step()[0], 4))
    return {"losses": losses, "ran": turns.features_that_ran()}


def train_apart(model: Model, name: str, seed: int, tokens: np.ndarray) -> dict[str, Any]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        result = process.submit(train, model, name, seed, tokens).result()
        print(f"{model.recipe}, {name}, seed {seed}: ends at {result['losses'][-1]}", flush=True)
    return result


def judged(runs: dict[str, Any]) -> dict[str, Any]:
    means = {name: chart.running_mean(run["losses"], WINDOW) for name, run in runs.items()}
    distances = {"spread": np.ptp([means[name] for name in SEEDS], axis=0)}
    distances |= {name: abs(means[name] - means["TE"]) for name in RUNS if name not in SEEDS}
    return {
        name: {"mean": float(each.mean()), "largest": float(each.max())}
        for name, each in distances.items()
    }


def main() -> None:
    from benchmarks.training import corpus

    parser = measure.options_parser(__doc__)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--jobs", type=int, default=5, help="runs at once")
    options = parser.parse_args()
    measure.require_gpu()
    count = options.steps * _SIZES["microbatch"] // _SIZES["sequence"]
    tokens = corpus.rows(count, _SIZES["sequence"], _SIZES["vocabulary"]).numpy()
    with ThreadPoolExecutor(options.jobs) as pool:
        pending = {
            kind: {
                name: pool.submit(train_apart, model, *run, tokens) for name, run in RUNS.items()
            }
            for kind, model in SMALL.items()
        }
        runs = {
            kind: {n: run.result() for n, run in each.items()} for kind, each in pending.items()
        }
    print(distances := {kind: judged(each) for kind, each in runs.items()})
    path = options.out / "fp8_curves.json"
    measure.save(path, window=WINDOW, distances=distances, runs=runs)
    chart.draw_curves(path)
    for kind, found in distances.items():
        if "fp8" not in runs[kind]["pip with us"]["ran"]:
            sys.exit(f"On the {kind} model, our fp8 did not run: nothing to compare.")
        if not all(gap <= found["spread"][figure] for figure, gap in found["pip with us"].items()):
            sys.exit(f"On the {kind} model, our gap is beyond the spread of the seeds.")


if __name__ == "__main__":
    main()
