"""The whole of `optimizer.step()`, ours beside stock's on each stack, and beside a device copy.

On a stack, the two take turns on one model, with gradients that are clipped and that are not.
"""

import functools
import gc
from typing import Any

import torch

from benchmarks.harness import measure
from benchmarks.harness.models import MODELS, Model
from benchmarks.harness.processes import Processes
from benchmarks.harness.rows import STACKS, Row, read_row

# The gradient's norm, and the bytes that a parameter then moves: 4 for the norm, and 30 for Adam.
CASES = {"not clipped": (0.5, 34), "clipped": (2.0, 38)}
COPIED = 2**28  # fp32 elements


def start(model: Model, row: Row) -> None:
    import benchmarks.harness.trainer  # noqa: F401


def compare(model: Model, row: Row, rounds: int) -> dict[str, Any]:
    import mega_adapt

    from benchmarks.harness.trainer import Trainer

    trainer = Trainer(model, row, model.microbatch)
    optimizer, weights = trainer.optimizer, list(trainer.ddp.parameters())
    count = sum(weight.numel() for weight in weights)
    source = torch.randn(COPIED, device="cuda")
    target, stock = torch.empty_like(source), mega_adapt.stock()(optimizer.step)
    rivals = {"ours": optimizer.step, "stock": stock, "copy": lambda: target.copy_(source)}

    def backward(norm: float) -> None:
        optimizer.zero_grad()
        for buffer in *trainer.ddp.buffers, *trainer.ddp.expert_parallel_buffers:
            buffer.grad_data.normal_(std=norm / count**0.5)

    results: dict[str, Any] = {}
    for case, (norm, moved) in CASES.items():
        backward(norm)
        wanted = float(torch.nn.utils.get_total_norm([weight.main_grad for weight in weights]))
        torch.testing.assert_close(float(optimizer.step()[1]), wanted, rtol=1e-5, atol=0)
        times = measure.interleaved(rivals, rounds, reset=functools.partial(backward, norm))
        floor = moved * count / (8 * COPIED) * times["copy"]["ms"]
        results[case] = times | {
            "speedup": round(times["stock"]["ms"] / times["ours"]["ms"], 3),
            "of_copy_bandwidth": round(floor / times["ours"]["ms"], 3),
        }
    measure.require_ran("ChainedOptimizer.step")
    trainer.close()
    return {"parameters": count, "tensors": len(weights), **results}


def show(name: str, results: dict[str, Any]) -> None:
    for case in CASES:
        found = results[case]
        print(
            f"{name:14}{case:13}stock {found['stock']['ms']:7.2f} ms, ours "
            f"{found['ours']['ms']:6.2f} ms: {found['speedup']:.2f} x, and "
            f"{found['of_copy_bandwidth']:.0%} of a copy's bandwidth",
            flush=True,
        )


def free(model: Model, row: Row) -> None:
    gc.collect()
    torch.cuda.empty_cache()


def main() -> None:
    parser = measure.options_parser(__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=["1.2B", "MoE-128"])
    parser.add_argument("--stacks", nargs="+", choices=STACKS, default=STACKS)
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    measure.require_gpu()
    rows, results = [read_row(f"{stack}+us") for stack in options.stacks], {}
    with Processes() as processes:
        for started in [processes.call(start, None, row) for row in rows]:
            started.result()
        for name in options.models:
            for row in rows:
                found = processes.call(compare, MODELS[name], row, options.rounds).result()
                processes.call(free, None, row).result()
                results[f"{name}, {row.stack}"] = found
                show(f"{name}, {row.stack}", found)
    measure.save(options.out / "optimizer.json", steps=results)


if __name__ == "__main__":
    main()
