"""A whole training step of one GPTModel: stock, stock with each peer's loss, and us, in turns."""

import gc
import sys
from pathlib import Path
from typing import Any

import mega_adapt
import torch

from benchmarks import cold_start, measure, rivals
from benchmarks.rivals import OURS, STOCK
from benchmarks.trainer import MODELS, Setup, Sizes, Trainer
from examples.train_gpt import initialize

NATIVE = "stock, native fusion"
LOSSES, BUCKETS = "mega_adapt, losses alone", "mega_adapt, grad_buckets alone"
FUSION, HEAD = "mega_adapt, accumulation fusion", "mega_adapt, head forced on"
SETUPS = {
    STOCK: Setup(disable="all"),
    "stock, check off": Setup(disable="all", nan_check=False),
    LOSSES: Setup(disable="grad_buckets, head"),
    BUCKETS: Setup(disable="losses, head"),
    OURS: Setup(),
    "mega_adapt, check off": Setup(nan_check=False),
    # Any verdict before the optimizer makes the host wait for backward. This shows what that costs.
    "mega_adapt, check off, one wait": Setup(nan_check=False, waits=True),
    FUSION: Setup(accumulation_fusion=True),
    HEAD: Setup(head_memory_mib=1024),
}
# feature: (the row without it, the row with it)
SHARES = {
    "losses": (STOCK, LOSSES),
    "grad_buckets": (STOCK, BUCKETS),
    "both": (STOCK, OURS),
    "accumulation fusion": (OURS, FUSION),
    "head": (OURS, HEAD),
}


def other_losses(peer_folder: Path | None) -> dict[str, Setup]:
    """Stock with its own fused loss, and with each peer's."""
    losses = rivals.available(peer_folder)
    if peer_folder:
        _forget(peer_folder)
    return {
        name if name == NATIVE else f"stock, {name}'s loss": Setup(disable="all", loss=loss)
        for name, loss in losses.items()
        if name != STOCK and not name.startswith(OURS)
    }


def _forget(folder: Path) -> None:
    """Building a model, Megatron looks for Transformer Engine, and would take a part for it."""
    sys.path.remove(str(folder))
    for package in "transformer_engine", "flash_attn":
        if (folder / package).is_dir():
            for name in [name for name in sys.modules if name.partition(".")[0] == package]:
                del sys.modules[name]


def check(trainer: Trainer, setups: dict[str, Setup]) -> dict[str, float]:
    """Each rival's relative difference in the gradient. In bf16, stock's own is about 1%."""
    trainer.switch(setups[STOCK])
    stock_loss, stock_gradient = trainer.backward(), trainer.gradient()
    differences = {}
    for rival, setup in setups.items():
        trainer.switch(setup)
        torch.testing.assert_close(
            trainer.backward(), stock_loss, rtol=1e-5, atol=0, msg=f"{rival}: {{}}".format
        )
        difference = ((trainer.gradient() - stock_gradient).norm() / stock_gradient.norm()).item()
        if not difference < 2e-2:
            raise AssertionError(f"{rival}: the gradients differ from stock's by {difference:.1%}.")
        differences[rival] = round(difference, 5)
    measure.require_ran("cross_entropy", "start_grad_sync", "ColumnParallelLinear.__init__")
    if not any(row.ran for row in mega_adapt.status() if row.feature == "head"):
        sys.exit(f"Our head did not run: nothing to compare.\n{mega_adapt.status()}")
    return differences


def profile(sizes: Sizes) -> dict[str, float]:
    """Milliseconds of GPU time in one of our steps, by operator, largest first."""
    release_memory()
    trainer = Trainer(sizes, SETUPS[OURS])
    for _ in range(2):
        trainer.step()
    with torch.profiler.profile() as profiler:
        trainer.step()
        torch.cuda.synchronize()
    events = profiler.key_averages()
    on_host = [event for event in events if event.device_type == torch.autograd.DeviceType.CPU]
    ours = [event for event in events if event.key == "_scale_and_square_kernel"]
    times = {event.key: round(event.self_device_time_total / 1000, 2) for event in on_host + ours}
    return dict(sorted((item for item in times.items() if item[1] >= 0.3), key=lambda i: -i[1]))


def release_memory() -> None:
    gc.collect()  # Megatron's gradient hooks tie a model into cycles
    torch.cuda.empty_cache()


def compare(name: str, others: dict[str, Setup], rounds: int) -> dict[str, Any]:
    release_memory()
    # Or the second shape would get Megatron's fused loss in kernels that suit any shape.
    torch.compiler.reset()
    setups = {STOCK: SETUPS[STOCK]} | others | SETUPS
    trainer = Trainer(MODELS[name], SETUPS[OURS])
    differences = check(trainer, setups)
    steps = dict.fromkeys(setups, trainer.step)
    results = measure.interleaved(steps, rounds, prepare=lambda name: trainer.switch(setups[name]))
    ms = {rival: result["ms"] for rival, result in results.items()}
    best = min((rival for rival in others if rival != NATIVE), key=ms.__getitem__, default=None)
    saved = {feature: round(ms[off] - ms[on], 2) for feature, (off, on) in SHARES.items()}

    print(f"{name} model, {len(trainer.model.bucket_groups)} buckets")
    print(f"  {'':36}{'ms':>7}{'speed':>9}{'extra MiB':>11}")
    for rival, result in results.items():
        print(f"  {rival:36}{ms[rival]:7.1f}{ms[STOCK] / ms[rival]:8.3f}x{result['mib']:11.0f}")
    print("  ms saved: " + ", ".join(f"{feature} {gain:.1f}" for feature, gain in saved.items()))
    for side in STOCK, OURS:
        print(f"  the check adds {ms[side] / ms[f'{side}, check off'] - 1:.2%} to {side}")
    leads = {rival: round(ms[best] / ms[rival], 4) for rival in (OURS, FUSION) if best}
    for rival, lead in leads.items():
        print(f"  {rival} is {lead:.3f}x as fast as the best peer ({best})")
    return {
        "gradient_differences": differences,
        "rivals": results,
        "ms_saved": saved,
        "best_peer": best,
        "speed_over_best_peer": leads,
    }


def report_cold_start(name: str, sides: dict[str, cold_start.Figures]) -> dict[str, Any]:
    print(f"{name} model in a new process, with empty compiler caches")
    line = "first step {first_s:.2f} s, then {warm_s:.2f} s; {kernels} kernels compiled"
    for side, figures in sides.items():
        print(f"  {side:12}{line.format(**figures)}")
    added = sides[OURS]["extra_s"] - sides[STOCK]["extra_s"]
    print(f"  mega_adapt adds {added:.1f} s, once")
    return {"model": name, "sides": sides, "added_s": round(added, 2)}


def main() -> None:
    parser = measure.options_parser(__doc__, peers=True)
    parser.add_argument("--profile", action="store_true", help="also list our step's GPU time")
    parser.add_argument("--models", nargs="+", choices=list(MODELS), default=list(MODELS))
    parser.add_argument("--rounds", type=int, default=7, help="timed turns (default: %(default)s)")
    parser.add_argument("--no-cold-start", action="store_true", help="do not time a first step")
    options = parser.parse_args()
    if options.rounds < 2:
        parser.error("--rounds must be at least 2")
    measure.require_gpu()
    initialize(tp=1, pp=1, seed=0)
    others = other_losses(options.peers)
    models = {name: compare(name, others, options.rounds) for name in options.models}
    report = {"rounds": options.rounds, "models": models}
    measure.save(options.out / "step.json", **report)
    cold = {} if options.no_cold_start else {side: SETUPS[side] for side in (STOCK, OURS)}
    with cold_start.prepared(cold) as time_first_steps:
        if options.profile:  # after the timings, since the profiler slows later launches
            profiles = {name: profile(MODELS[name]) for name in models}
            measure.save(options.out / "profile.json", models=profiles)
        if cold:
            release_memory()
            name = options.models[0]
            report["cold_start"] = report_cold_start(name, time_first_steps(MODELS[name]))
            measure.save(options.out / "step.json", **report)
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
