"""Times an MoE router, forward and backward: Megatron's, Transformer Engine's fused one, and ours.

Each has an fp32 router in a bf16 model. The row for Transformer Engine needs it installed.
"""

import functools
from collections.abc import Callable
from typing import Any
from unittest import mock

import mega_adapt
import torch
from mega_adapt.patches.moe import MOE
from mega_adapt.patches.moe.router import route
from megatron.core.transformer.moe import moe_utils
from megatron.core.transformer.moe.router import TopKRouter
from torch.profiler import ProfilerActivity, profile

from benchmarks.harness import measure
from examples import train_gpt

CALLS = 10
RECORD = MOE.record("MoELayer.forward")
ROUTERS: dict[str, dict[str, Any]] = {
    "16 experts": {"num_moe_experts": 16, "hidden_size": 2048},
    "128 experts": {"num_moe_experts": 128, "hidden_size": 2048},
    "DeepSeek-V3": {
        "num_moe_experts": 256,
        "hidden_size": 7168,
        "moe_router_score_function": "sigmoid",
        "moe_router_enable_expert_bias": True,
        "moe_router_num_groups": 8,
        "moe_router_group_topk": 4,
        "moe_router_topk_scaling_factor": 2.5,
        "moe_router_load_balancing_type": "seq_aux_loss",
    },
}


def build(options: dict[str, Any], fused: bool) -> TopKRouter:
    config = train_gpt.gpt_config(
        num_layers=1,
        num_attention_heads=8,
        moe_router_topk=8,
        moe_router_dtype="fp32",
        moe_aux_loss_coeff=0.01,
        moe_router_fusion=fused,
        **options,
    )
    torch.manual_seed(0)
    router = TopKRouter(config, moe_utils.get_default_pg_collection()).cuda()
    router.set_layer_number(1)
    return router


def rivals_of(options: dict[str, Any], length: int) -> dict[str, Callable[[], None]]:
    router = build(options, fused=False)
    hidden = router.weight.new_empty(length, 4, options["hidden_size"]).normal_().requires_grad_()
    upstream = torch.randn(4 * length, router.num_experts, device=hidden.device)
    compact = upstream[:, : router.topk].contiguous()

    def ours() -> None:
        for _ in range(CALLS):
            weights, _ = route(router, hidden, None, RECORD)
            torch.autograd.grad(weights, (hidden, router.weight), compact)

    def stock(router: TopKRouter, gemm: Any) -> None:
        with mega_adapt.stock(), mock.patch.object(moe_utils, "te_general_gemm", gemm):
            for _ in range(CALLS):
                torch.autograd.grad(router(hidden)[0], (hidden, router.weight), upstream)

    rivals = {"mega_adapt": ours, "pip stack": functools.partial(stock, router, None)}
    if (gemm := moe_utils.te_general_gemm) is not None:
        rivals["TE stack"] = functools.partial(stock, build(options, fused=True), gemm)
    return rivals


def on_the_gpu(run: Callable[[], None]) -> dict[str, float]:
    with profile(activities=[ProfilerActivity.CUDA]) as profiled:
        run()
        torch.cuda.synchronize()
    times = [event.device_time for event in profiled.events() if event.device_time]
    return {"gpu_ms": round(sum(times) / 1000 / CALLS, 4), "launches": len(times) / CALLS}


def main() -> None:
    parser = measure.options_parser(__doc__)
    parser.add_argument("--seq-length", type=int, default=4096, help="of each of four rows")
    args = parser.parse_args()
    measure.require_gpu()
    train_gpt.initialize(tp=1, pp=1, seed=0)
    rivals = {name: rivals_of(options, args.seq_length) for name, options in ROUTERS.items()}
    results = {name: measure.interleaved(each, 9, calls=CALLS) for name, each in rivals.items()}
    for name, rows in results.items():  # last, since a profiler slows every later launch
        for rival, row in rows.items():
            row.update(on_the_gpu(rivals[name][rival]))
            print(f"{name:14}{rival:12}", row, flush=True)
    if fallbacks := [reason for reason in RECORD.reasons if "routing" in reason]:
        raise SystemExit(f"Our kernel did not run: {fallbacks[0]}")
    measure.require_ran("router_gating_linear")
    measure.save(args.out / "router.json", tokens=4 * args.seq_length, routers=results)
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
