"""The example's loss with stock's cross-entropy and with ours. It takes the example's flags.

Training amplifies rounding, so a third run shows how far stock drifts from itself when its
learning rate is changed by one part in a million.
"""

import argparse
import sys
from pathlib import Path

import mega_adapt
import torch
from megatron.core import tensor_parallel

from benchmarks import chart, measure
from examples import train_gpt


def losses(args: argparse.Namespace, lr_factor: float = 1.0) -> list[float]:
    torch.manual_seed(args.seed)
    tensor_parallel.model_parallel_cuda_manual_seed(args.seed)
    return train_gpt.train(argparse.Namespace(**vars(args) | {"lr": args.lr * lr_factor}))["losses"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--out", type=Path, default=Path("results"), help="a folder")
    options, sys.argv[1:] = parser.parse_known_args()
    measure.require_gpu()
    args = train_gpt.parse_args()
    train_gpt.initialize(tp=1, pp=1, seed=args.seed)
    with mega_adapt.stock():
        curves = {"stock": losses(args), "stock, nudged": losses(args, 1 + 1e-6)}
    curves["mega_adapt"] = losses(args)
    measure.require_ran("cross_entropy")
    for name in "stock, nudged", "mega_adapt":
        gaps = (torch.tensor(curves[name]) - torch.tensor(curves["stock"])).abs()
        print(f"{name} is within {gaps.max():.5f} of stock, and {gaps.mean():.5f} on average")
    measure.save(options.out / "curves.json", lr=args.lr, curves=curves)
    chart.draw_curves(options.out / "curves.json")
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
