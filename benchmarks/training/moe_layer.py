"""Megatron's whole MoELayer under its DDP, forward and backward, on each stack with and without us.

Each row has its own process, and the rows take turns on the GPU. A row with +graphs replays the
layer from a CUDA graph, which leaves out the host.
"""

import collections
import functools
import gc
import itertools
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.harness import measure
from benchmarks.harness.models import MODELS, Model
from benchmarks.harness.processes import Processes
from benchmarks.harness.rows import HELP, Row, read_row

CALLS = 4  # in a short turn, as a step has microbatches
FLOOR = "six dense GEMMs"
ROWS = "te", "te+us", "pip+us", "pip+us+graphs"


def preferences(experts: int, routing: str) -> Tensor:
    """Added to noisy scores. Skewed, the n-th most popular expert's is -log(n)."""
    ranks = torch.randperm(experts, generator=torch.Generator().manual_seed(0)) + 1.0
    return (-ranks.log() if routing == "skewed" else 0 * ranks).cuda()


def six_gemms(model: Model, ends: Tensor | None = None) -> Callable[[], None]:
    """A layer's GEMMs alone, on sorted rows. With where each expert ends, they are grouped."""
    assert model.experts
    normal = functools.partial(torch.randn, dtype=torch.bfloat16, device="cuda")
    first = 0.02 * normal(model.experts, 2 * model.ffn, model.hidden)
    second = 0.02 * normal(model.experts, model.hidden, model.ffn)
    widths = model.hidden, 2 * model.ffn, model.ffn
    rows = [normal(model.microbatch * model.top_k, width) for width in widths]
    multiply = torch.bmm if ends is None else functools.partial(F.grouped_mm, offs=ends)
    batches = [each.unflatten(0, (model.experts, -1)) for each in rows]
    tokens, before, after = batches if ends is None else rows

    def run() -> None:
        multiply(tokens, first.mT)
        multiply(after, second.mT)
        multiply(tokens, second)
        multiply(tokens.mT, after)
        multiply(before.mT, tokens)
        multiply(before, first)

    return run


def _timed(run: Callable[[], object], calls: int) -> dict[str, float]:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda.synchronize()
    started = time.perf_counter()
    start.record()
    for _ in range(calls):
        run()
    end.record()
    host_ms = (time.perf_counter() - started) * 1000
    end.synchronize()
    return {"ms": start.elapsed_time(end) / calls, "host_ms": host_ms / calls}


@functools.lru_cache(1)
def _built(model: Model, row: Row) -> Any:
    from megatron.core import tensor_parallel
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
    from megatron.core.transformer.spec_utils import build_module

    from benchmarks.harness.trainer import config_of, fill_weights

    gc.collect()
    if row.graphs:  # the default stream cannot be captured, and DDP's hooks remember theirs
        torch.cuda.set_stream(torch.cuda.Stream())
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    config = config_of(model._replace(layers=1), row._replace(graphs=False))
    spec = get_gpt_decoder_block_spec(config, row.has_te_flags).layer_specs[0]
    layer = build_module(spec, config=config, layer_number=1).mlp.cuda().bfloat16()
    fill_weights(layer)
    buckets = DistributedDataParallelConfig(
        grad_reduce_in_fp32=True, overlap_grad_reduce=True, use_distributed_optimizer=True
    )
    return DistributedDataParallel(config, buckets, layer)


def _replay_of(run: Callable[[], object]) -> Callable[[], object]:
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=torch.cuda.current_stream()):
        run()
    graph.replay()  # not timed
    return graph.replay


def take(model: Model, row: Row, routing: str, calls: int) -> dict[str, float]:
    """One turn, after one call that is not timed."""
    assert model.experts
    ddp = _built(model, row)
    torch.manual_seed(0)
    shape = 2, model.sequence, model.microbatch // model.sequence, model.hidden
    tokens, upstream = torch.randn(shape, dtype=torch.bfloat16, device="cuda")
    tokens[..., 0] = 1  # which makes the router's first column a bias
    ddp.module.router.weight.data[:, 0] = preferences(model.experts, routing)

    def both_ways() -> None:
        ddp(tokens.detach().requires_grad_())[0].backward(upstream)

    with ddp.no_sync():
        resting = torch.cuda.memory_allocated()
        output = ddp(tokens.detach().requires_grad_())[0]
        kept = torch.cuda.memory_allocated() - resting
        output.backward(upstream)
        norm = output.float().norm().item()
        del output
        resting = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        times = _timed(_replay_of(both_ways) if row.graphs else both_ways, calls)
    if row.features:
        measure.require_ran("MoELayer.forward")
    return times | {
        "kept_mib": kept / 2**20,
        "peak_mib": (torch.cuda.max_memory_allocated() - resting) / 2**20,
        "output_norm": norm,
    }


def compare(
    processes: Processes, model: Model, routing: str, rows: list[Row], rounds: int, calls: int
) -> Any:
    for warming in [processes.call(take, model, row, routing, 1) for row in rows]:
        warming.result()
    floor, turns = six_gemms(model), collections.defaultdict(list)
    for _ in range(rounds):
        floor()  # not timed, as in a row's turn
        turns[FLOOR].append(_timed(floor, calls))
        for row in rows:
            turns[row.name].append(processes.call(take, model, row, routing, calls).result())
    results = {}
    for name, own in turns.items():
        medians = {key: round(statistics.median(turn[key] for turn in own), 2) for key in own[0]}
        results[name] = {**medians, "turns_ms": [round(turn["ms"], 2) for turn in own]}
        results[name]["over_floor"] = round(medians["ms"] / results[FLOOR]["ms"], 3)
        print(f"  {name:20}{results[name]}", flush=True)
    return results


def main() -> None:
    parser = measure.options_parser(__doc__)
    parser.add_argument("--rows", nargs="+", default=ROWS, help=HELP)
    parser.add_argument("--rounds", type=int, default=5)
    long = "a long turn also brings the card to its power limit, as training does"
    parser.add_argument("--calls", nargs="+", type=int, default=[CALLS, 40], help=f"a turn; {long}")
    options = parser.parse_args()
    if min(options.rounds, *options.calls) < 1:
        parser.error("--rounds and --calls must be above 0")
    rows = [read_row(text) for text in options.rows]
    if any(row.graphs and "moe" not in row.features for row in rows):
        parser.error("+graphs needs +us: stock's layer waits for the GPU, and cannot be captured")
    measure.require_gpu()
    results = {}
    with Processes() as processes:
        cases = itertools.product(("MoE-128", "MoE-16"), ("even", "skewed"), options.calls)
        for name, routing, calls in cases:
            print(case := f"{name}, {routing}, {calls} calls")
            results[case] = compare(processes, MODELS[name], routing, rows, options.rounds, calls)
        measure.save(options.out / "moe_layer.json", layers=results)


if __name__ == "__main__":
    main()
