"""Trains the example's GPT in stock Megatron and with us, and checks that the training is the same.

Every run reads the same batches, once each, so a seed changes only the initial weights. Losses are
compared as running means. At each step, the gap is the distance from stock on the same seed, and
the spread is the highest of three stock seeds minus the lowest. The command fails unless

- the mean gap is within the mean spread, and the largest gap within the largest spread;
- two runs of ours in deterministic mode have the same bits in every loss and final weight.

With `--experts`, every layer is a mixture of that many experts, and each token goes to two.
"""

import argparse
import hashlib
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import mega_adapt
import numpy as np
import torch

from benchmarks import chart
from benchmarks.harness import measure

WINDOW = 25  # steps in a running mean
WARM_UP = 20
SIZES = {
    "steps": 500,
    "layers": 4,
    "hidden": 512,
    "heads": 8,
    "vocab-size": 32768,
    "seq-length": 1024,
    "micro-batch-size": 8,
}


class Run(NamedTuple):
    settings: dict[str, Any]
    features: frozenset[str]  # must run; where there are none, nothing of ours may
    seed_offset: int = 0
    deterministic: bool = False


_ALWAYS = frozenset({"grad_buckets", "attention", "layers", "optimizer"})
_WATCHED = _ALWAYS | {"losses", "head", "moe"}
STOCK_SEEDS = {
    name: Run({"disable": "all"}, frozenset(), offset)
    for offset, name in enumerate(["stock", "stock, second seed", "stock, third seed"])
}
REPEATED = "mega_adapt, deterministic", "mega_adapt, deterministic again"


def runs_of(args: argparse.Namespace) -> dict[str, Run]:
    ours = Run({}, _ALWAYS | ({"losses", "moe"} if args.experts else {"losses"}))
    head = {"mega_adapt, head forced on": Run({"head_memory_mib": 256}, _ALWAYS | {"head"})}
    repeated = dict.fromkeys(REPEATED, ours._replace(deterministic=True))
    return {**STOCK_SEEDS, "mega_adapt": ours, **({} if args.experts else head), **repeated}


def moe_options(args: argparse.Namespace) -> dict[str, Any]:
    return {
        "num_moe_experts": args.experts,
        "moe_ffn_hidden_size": args.hidden,
        "moe_router_topk": 2,
        "moe_router_dtype": "fp32",
        "moe_aux_loss_coeff": 0.01,
        "moe_z_loss_coeff": 0.001,
        "moe_token_dispatcher_type": "alltoall",
    }


def train(run: Run, args: argparse.Namespace) -> dict[str, Any]:
    mega_adapt.configure(**run.settings)
    # Only now, so that nothing of ours is installed in a stock run.
    from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer

    from benchmarks.training import corpus
    from examples import train_gpt

    count = args.steps * args.micro_batch_size
    try:
        rows = corpus.rows(count, args.seq_length, args.vocab_size, args.text)
    except (OSError, ValueError) as error:
        sys.exit(f"Cannot train on this text: {error}")
    if run.deterministic:  # as Megatron's --deterministic-mode does
        os.environ.update(CUBLAS_WORKSPACE_CONFIG=":4096:8", NCCL_ALGO="Ring")
        torch.use_deterministic_algorithms(True)
    torch.set_num_threads(1)
    train_gpt.initialize(tp=1, pp=1, seed=args.seed + run.seed_offset)
    config = train_gpt.gpt_config(
        num_layers=args.layers,
        hidden_size=args.hidden,
        num_attention_heads=args.heads,
        deterministic_mode=run.deterministic,
        **(moe_options(args) if args.experts else {}),
    )
    model = train_gpt.build_model(config, args.vocab_size, args.seq_length)
    precision = {"bf16": config.bf16, "params_dtype": config.params_dtype}
    optimizer = get_megatron_optimizer(
        OptimizerConfig(lr=args.lr, adam_beta2=0.95, **precision), [model]
    )
    losses = []
    for step, batch in enumerate(rows.cuda().split(args.micro_batch_size), 1):
        for group in optimizer.param_groups:
            group["lr"] = args.lr * min(step / WARM_UP, 1)
        model.zero_grad_buffer()
        optimizer.zero_grad()
        loss = model(batch[:, :-1], None, None, labels=batch[:, 1:]).mean()
        loss.backward()
        config.finalize_model_grads_func([model])
        optimizer.step()
        losses.append(loss.detach())
    digest = hashlib.sha256()
    for weight in *model.parameters(), *optimizer.get_parameters():  # bf16, then the fp32 copies
        digest.update(weight.detach().cpu().flatten().view(torch.uint8).numpy())
    result = {
        "losses": torch.stack(losses).tolist(),
        "weights": digest.hexdigest(),
        "ran": sorted({row.feature for row in mega_adapt.status() if row.ran} & _WATCHED),
        "peak_mib": round(train_gpt.peak_memory_mib()),
    }
    torch.distributed.destroy_process_group()
    return result


def train_apart(run: Run, args: argparse.Namespace) -> dict[str, Any]:
    """In a process of its own, since cuBLAS and NCCL read their variables once."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(train, run, args).result()


def summary(distances: np.ndarray) -> dict[str, float]:
    return {"mean": distances.mean(), "largest": distances.max(), "last": distances[-1]}


def judge(
    runs: dict[str, Run], results: dict[str, dict[str, Any]]
) -> tuple[dict[str, Any], list[str]]:
    """The figures, and the claims that they do not bear out."""
    means = {name: chart.running_mean(run["losses"], WINDOW) for name, run in results.items()}
    spread = summary(np.ptp([means[name] for name in STOCK_SEEDS], axis=0))
    compared = [name for name in runs if name not in (*STOCK_SEEDS, *REPEATED)]
    gaps = {name: summary(abs(means[name] - means["stock"])) for name in compared}
    first, second = (results[name] for name in REPEATED)
    identical = {part: first[part] == second[part] for part in ("losses", "weights")}
    failures = [
        f"{name}: the {figure} gap is beyond the {figure} spread"
        for name, gap in gaps.items()
        for figure in ("mean", "largest")
        if not gap[figure] <= spread[figure]
    ]
    failures += [f"deterministic runs differ in their {p}" for p in identical if not identical[p]]
    for name, run in runs.items():
        ran = set(results[name]["ran"])
        if not (ran >= run.features if run.features else not ran):
            failures.append(f"{name}: ran {sorted(ran)}, and is meant for {sorted(run.features)}")
    return {"spread": spread, "gaps": gaps, "identical": identical}, failures


def show(results: dict[str, dict[str, Any]], figures: dict[str, Any]) -> None:
    print(f"{'':34}{'first loss':>11}{f'last {WINDOW}':>9}{'peak MiB':>10}  weights")
    for name, run in results.items():
        first, last = run["losses"][0], np.mean(run["losses"][-WINDOW:])
        print(f"{name:34}{first:11.4f}{last:9.4f}{run['peak_mib']:10}  {run['weights'][:12]}")
    print(f"\n{f'running means of {WINDOW} steps':34}{'mean':>9}{'largest':>9}{'last':>9}")
    rows = {f"gap of {name}": gap for name, gap in figures["gaps"].items()}
    for name, row in {"spread of three stock seeds": figures["spread"], **rows}.items():
        print(f"{name:34}" + "".join(f"{value:9.5f}" for value in row.values()))
    for part, same in figures["identical"].items():
        print(f"deterministic mode, {part}: {'identical bits' if same else 'different'}")


def parse_args() -> argparse.Namespace:
    parser = measure.options_parser(__doc__)
    parser.add_argument("--text", type=Path, help="default: torch's Python sources")
    for flag, default in SIZES.items():
        parser.add_argument(f"--{flag}", type=int, default=default, help="default: %(default)s")
    parser.add_argument("--experts", type=int, help="makes every layer an MoE")
    parser.add_argument("--lr", type=float, default=3e-4, help="default: %(default)s")
    parser.add_argument("--seed", type=int, default=1234)
    parser.add_argument("--jobs", type=int, default=7, help="runs at once, in about 5 GiB each")
    args = parser.parse_args()
    if small := [flag for flag in (*SIZES, "jobs") if getattr(args, flag.replace("-", "_")) < 1]:
        parser.error(f"--{small[0]} must be at least 1")
    if args.steps < WINDOW or args.vocab_size < 256:
        parser.error(f"--steps must be at least {WINDOW}, and --vocab-size at least 256")
    if args.experts is not None and args.experts < 2:
        parser.error("--experts must be at least 2")
    measure.require_gpu()
    return args


def main() -> None:
    args = parse_args()
    runs = runs_of(args)
    with ThreadPoolExecutor(args.jobs) as pool:
        pending = {name: pool.submit(train_apart, run, args) for name, run in runs.items()}
        results = {name: future.result() for name, future in pending.items()}
    figures, failures = judge(runs, results)
    show(results, figures)
    flags = {name: value for name, value in vars(args).items() if isinstance(value, int | float)}
    path = args.out / ("curves_moe.json" if args.experts else "curves.json")
    measure.save(path, flags=flags, window=WINDOW, **figures, runs=results)
    chart.draw_curves(path)
    if failures:
        sys.exit("\n".join(failures))


if __name__ == "__main__":
    main()
