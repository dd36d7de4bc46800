"""One step's aux losses, recorded and reported on one rank, beside stock's."""

from collections.abc import Callable
from typing import Any

import mega_adapt  # noqa: F401
import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.transformer.moe import moe_utils

from benchmarks.harness import measure

try:
    from megatron.core.transformer.moe import moe_logging
except ImportError:
    print("Skipped: the aux-loss benchmark needs megatron-core 0.18 or later.")
    raise SystemExit from None

LAYERS = 58
NAMES = ("load_balancing_loss", "seq_load_balancing_loss", "z_loss")
ROUNDS = 60


class StockTracker(moe_logging.MoEMetricsTracker):
    """Inside `mega_adapt.stock()`, stock would pay for our dispatch at every call."""

    record = moe_logging.MoEMetricsTracker.record.__wrapped__
    report = moe_logging.MoEMetricsTracker.report.__wrapped__
    _sync_metrics = moe_logging.MoEMetricsTracker._sync_metrics.__wrapped__


def steps(tracker: Any, losses: list[Any]) -> dict[str, Callable[[], Any]]:
    """Through moe_utils' functions, and through the class as Megatron's routers and loop go."""
    save, track = moe_utils.save_to_aux_losses_tracker, moe_utils.track_moe_metrics
    if isinstance(tracker, StockTracker):
        save, track = save.__wrapped__, track.__wrapped__
    group = parallel_state.get_tensor_and_context_parallel_group()

    def recording(record: Callable[..., None]) -> None:
        moe_logging.set_moe_metrics_tracker(tracker)
        for name, layer, loss in losses:
            record(name, loss, layer, LAYERS, reduce_group=group)

    def reporting(report: Callable[..., str]) -> dict[str, torch.Tensor]:
        totals: dict[str, torch.Tensor] = {}
        options = {"force_initialize": True, "track_names": list(NAMES), "num_layers": LAYERS}
        report(loss_scale=1.0, iteration=1, total_loss_dict=totals, **options)
        return totals

    return {
        "functions": lambda: recording(save) or reporting(track),
        "class": lambda: recording(tracker.record) or reporting(tracker.report),
        "class, recording alone": lambda: recording(tracker.record),
        "class, reporting alone": lambda: reporting(tracker.report),
    }


def compare() -> dict[str, Any]:
    # As a router's, each loss is part of an autograd graph.
    table = torch.rand(LAYERS, len(NAMES), device="cuda", requires_grad=True)
    losses = [
        (name, layer + 1, table[layer, column] * 1)
        for layer in range(LAYERS)
        for column, name in enumerate(NAMES)
    ]
    ours, stock = steps(moe_logging.MoEMetricsTracker(), losses), steps(StockTracker(), losses)
    expected = dict(zip(NAMES, table.detach().double().mean(0).float(), strict=True))
    for way in "functions", "class":
        totals = ours[way]()
        torch.testing.assert_close(totals, stock[way](), rtol=0, atol=0)
        torch.testing.assert_close(totals, expected)
    measure.require_ran("MoEMetricsTracker.record", "MoEMetricsTracker.report")

    slot, detached = torch.zeros((), device="cuda"), [loss.detach() for *_, loss in losses]
    rivals = {**ours, **{f"{way}, stock": run for way, run in stock.items()}}
    rivals["an add_ per loss"] = lambda: list(map(slot.add_, detached))
    results = measure.interleaved(rivals, ROUNDS)
    for way in ours:
        mine, theirs = results[way]["ms"], results[f"{way}, stock"]["ms"]
        results[way]["of_stock"] = round(mine / theirs, 3)
        print(f"{way:26}{mine:7.3f} ms, stock {theirs:7.3f} ms{mine / theirs:6.0%}")
    print(f"{'an add_ per loss':26}{results['an add_ per loss']['ms']:7.3f} ms")
    return results


def main() -> None:
    parser = measure.options_parser(__doc__)
    options = parser.parse_args()
    measure.require_gpu()
    torch.cuda.set_device(0)
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    parallel_state.initialize_model_parallel(create_gloo_process_groups=False)
    results = compare()
    measure.save(options.out / "aux_losses.json", layers=LAYERS, names=len(NAMES), steps=results)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
