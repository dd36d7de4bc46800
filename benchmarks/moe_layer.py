"""Megatron's whole MoELayer under its DDP, forward and backward, on each stack with and without us.

Each row has its own process, and the rows take turns on the GPU.
"""

import functools
import gc
import statistics
import time
from typing import Any

import torch

from benchmarks import measure
from benchmarks.models import MODELS, Model
from benchmarks.processes import Processes
from benchmarks.rows import HELP, Row, read_row

CALLS = 4  # in a turn, as a step has microbatches


def preferences(experts: int, routing: str) -> torch.Tensor:
    """Added to noisy scores. Skewed, the n-th most popular expert's is -log(n)."""
    ranks = torch.randperm(experts, generator=torch.Generator().manual_seed(0)) + 1.0
    return (-ranks.log() if routing == "skewed" else 0 * ranks).cuda()


@functools.lru_cache(1)
def _built(model: Model, row: Row) -> Any:
    from megatron.core import tensor_parallel
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
    from megatron.core.transformer.spec_utils import build_module

    from benchmarks.trainer import config_of, fill_weights

    gc.collect()
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    config = config_of(model._replace(layers=1), row)
    spec = get_gpt_decoder_block_spec(config, row.has_te_flags).layer_specs[0]
    layer = build_module(spec, config=config, layer_number=1).mlp.cuda().bfloat16()
    fill_weights(layer)
    buckets = DistributedDataParallelConfig(
        grad_reduce_in_fp32=True, overlap_grad_reduce=True, use_distributed_optimizer=True
    )
    return DistributedDataParallel(config, buckets, layer)


def take(model: Model, row: Row, routing: str) -> dict[str, float]:
    """One turn, after one call that is not timed."""
    assert model.experts
    ddp = _built(model, row)
    torch.manual_seed(0)
    shape = 2, model.sequence, model.microbatch // model.sequence, model.hidden
    tokens, upstream = torch.randn(shape, dtype=torch.bfloat16, device="cuda")
    tokens[..., 0] = 1  # which makes the router's first column a bias
    ddp.module.router.weight.data[:, 0] = preferences(model.experts, routing)
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    with ddp.no_sync():
        resting = torch.cuda.memory_allocated()
        output = ddp(tokens.detach().requires_grad_())[0]
        kept = torch.cuda.memory_allocated() - resting
        output.backward(upstream)
        norm = output.float().norm().item()  # waits for the GPU
        del output
        resting = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        started = time.perf_counter()
        start.record()
        for _ in range(CALLS):
            ddp(tokens.detach().requires_grad_())[0].backward(upstream)
        end.record()
        host_ms = (time.perf_counter() - started) * 1000
        end.synchronize()
    if row.features:
        measure.require_ran("MoELayer.forward")
    return {
        "ms": start.elapsed_time(end) / CALLS,
        "host_ms": host_ms / CALLS,
        "kept_mib": kept / 2**20,
        "peak_mib": (torch.cuda.max_memory_allocated() - resting) / 2**20,
        "output_norm": norm,
    }


def compare(processes: Processes, model: Model, routing: str, rows: list[Row], rounds: int) -> Any:
    for warming in [processes.call(take, model, row, routing) for row in rows]:
        warming.result()
    turns = [
        [processes.call(take, model, row, routing).result() for row in rows] for _ in range(rounds)
    ]
    results = {}
    for row, own in zip(rows, zip(*turns, strict=True), strict=True):
        medians = {key: round(statistics.median(turn[key] for turn in own), 2) for key in own[0]}
        results[row.name] = {**medians, "turns_ms": [round(turn["ms"], 2) for turn in own]}
        print(f"  {row.name:8}{medians}", flush=True)
    return results


def main() -> None:
    parser = measure.options_parser(__doc__)
    parser.add_argument("--rows", nargs="+", default=["te", "te+us", "pip+us"], help=HELP)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    rows = [read_row(text) for text in options.rows]
    measure.require_gpu()
    results = {}
    with Processes() as processes:
        for name in "MoE-128", "MoE-16":
            for routing in "even", "skewed":
                print(case := f"{name}, {routing}")
                results[case] = compare(processes, MODELS[name], routing, rows, options.rounds)
        measure.save(options.out / "moe_layer.json", layers=results)


if __name__ == "__main__":
    main()
