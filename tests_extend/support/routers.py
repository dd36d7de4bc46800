"""Runs one of Megatron's routers by itself and through `route`, and compares all that it does."""

import contextlib
import dataclasses
import functools
import inspect
import os
import random
from unittest import mock

import mega_adapt
import torch
import torch.distributed as dist
from mega_adapt.kernels.moe import in_torch, in_triton
from mega_adapt.patches.moe import MOE
from mega_adapt.patches.moe.router import route
from megatron.core import parallel_state, tensor_parallel
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe import moe_utils
from megatron.core.transformer.moe.router import TopKRouter

from tests_extend.harness.machine import DEVICE, HAS_TE, ON_GPU
from tests_extend.support.aux_losses import tracker
from tests_extend.support.reference import counting

RECORD = MOE.record("MoELayer.forward")
FIELDS = {field.name for field in dataclasses.fields(TransformerConfig)}
LOSSES = ["aux_loss", "seq_aux_loss", "global_aux_loss"]
EVERY_LOSS = {
    "moe_router_load_balancing_type": LOSSES,
    "moe_aux_loss_coeff": [0.1, 0.2, 0.3],
    "moe_z_loss_coeff": 0.05,
}
ROUTING = inspect.getsource(moe_utils.topk_routing_with_score_function)
SCORES = [name for name in ("softmax", "sigmoid", "sqrtsoftplus") if name in ROUTING]
# Before this, a padding mask makes Megatron's count for the expert bias raise.
_COUNTS_WITH_PADDING = "flat_mask" in inspect.getsource(inspect.getmodule(TopKRouter))


def draw_options(seed):
    """Options of the config, and of `run`."""
    draw = random.Random(seed)

    def sometimes(value, otherwise=None):
        return value if draw.random() < 0.35 else otherwise

    score, (experts, groups) = draw.choice(SCORES), draw.choice([(6, 3), (16, 4), (20, 2)])
    grouped, losses = sometimes(True), draw.sample(LOSSES, draw.randint(0, 3))
    topk = draw.choice([2, 4] if grouped else [1, 2, 3])
    options = {
        "num_moe_experts": experts,
        "moe_router_topk": topk,
        "moe_router_score_function": score,
        "moe_router_pre_softmax": sometimes(True, topk == 1),
        "moe_router_num_groups": grouped and groups,
        "moe_router_group_topk": grouped and min(2, groups - 1),
        "moe_router_topk_scaling_factor": sometimes(2.5),
        "moe_router_enable_expert_bias": score != "softmax" and draw.random() < 0.6,
        "moe_router_load_balancing_type": losses or "none",
        "moe_aux_loss_coeff": [draw.uniform(0.1, 1) for _ in losses] or 0.0,
        "moe_z_loss_coeff": sometimes(0.1),
        "moe_input_jitter_eps": sometimes(0.1),
        "moe_router_force_load_balancing": draw.random() < 0.15,
        "moe_router_force_biased": sometimes(sometimes(0.5)),
        "moe_router_fusion": sometimes(HAS_TE, False),
        "calculate_per_token_loss": sometimes(True, False),
        "add_bias_linear": sometimes(True, False),
        "mtp_num_layers": sometimes(2),
        "mtp_use_repeated_layer": sometimes(True, False),
    }
    can_pad = _COUNTS_WITH_PADDING or not options["moe_router_enable_expert_bias"]
    mode = draw.choice(["train"] * 4 + ["recompute", "eval", "no_grad"])
    return options, {"padded": sometimes(can_pad, False), "mode": mode, "rows": draw.randint(1, 3)}


def build(kind=TopKRouter, **options):
    tp = parallel_state.get_tensor_model_parallel_world_size()
    options = {"num_moe_experts": 8, "hidden_size": 16, "add_bias_linear": False} | options
    config = TransformerConfig(
        num_layers=2,
        num_attention_heads=2,
        tensor_model_parallel_size=tp,
        sequence_parallel=tp > 1,
        expert_tensor_parallel_size=1,
        context_parallel_size=parallel_state.get_context_parallel_world_size(),
        **{name: value for name, value in options.items() if name in FIELDS},
    )
    router = kind(config, moe_utils.get_default_pg_collection()).to(DEVICE)
    router.is_mtp_layer = config.mtp_num_layers is not None
    router.set_layer_number(2)
    generator = torch.Generator().manual_seed(0)
    for tensor in *router.parameters(), router.expert_bias:
        if tensor is not None:
            tensor.data.copy_(torch.randn(tensor.shape, generator=generator) * 0.3)
    return router


def by_itself(router, hidden, padding, **more):
    probs, routing_map = router(hidden, padding, **more)
    return probs * routing_map, routing_map.float()


def through_route(router, hidden, padding, **more):
    weights, chosen = route(router, hidden, padding, RECORD, **more)
    assert (weights.dtype, chosen.dtype) == (torch.float32, torch.int32)
    empty, columns = weights.new_zeros(len(chosen), router.num_experts + 1), chosen.long() + 1
    return empty.scatter(1, columns, weights)[:, 1:], empty.scatter(1, columns, 1.0)[:, 1:]


def run(router, call, padded=False, mode="train", rows=2, **more):
    """Two microbatches, which differ by rank. Returns all that came of them."""
    tracker().clear()
    torch.manual_seed(dist.get_rank())
    tensor_parallel.model_parallel_cuda_manual_seed(5)
    moe_utils.MoEAuxLossAutoScaler.set_loss_scale(torch.tensor(3.0, device=DEVICE))
    generator, found, sent = torch.Generator().manual_seed(dist.get_rank()), {}, []
    router.train(mode != "eval")

    def all_reduce(tensor, group, original=dist.all_reduce):
        sent.append((tensor.shape, tensor.dtype, dist.get_process_group_ranks(group)))
        return original(tensor, group=group)

    for step in range(2):
        hidden = torch.randn(9, rows, router.config.hidden_size, generator=generator)
        hidden = hidden.to(router.weight).requires_grad_()
        upstream = torch.randn(9 * rows, router.num_experts, generator=generator).to(DEVICE)
        padding = (torch.rand(rows, 9, generator=generator) < 0.3).t().to(DEVICE)
        forward = functools.partial(call, router, padding=padding if padded else None, **more)
        with mock.patch.object(dist, "all_reduce", all_reduce):
            with torch.set_grad_enabled(mode != "no_grad"):
                if mode == "recompute":
                    weights, taken = tensor_parallel.checkpoint(forward, False, hidden)
                else:
                    weights, taken = forward(hidden)
            if mode != "no_grad":
                (weights * upstream).sum().backward()
        found[step] = {"weights": weights.float(), "taken": taken, "gradient": hidden.grad}
    found["gradients"] = {name: parameter.grad for name, parameter in router.named_parameters()}
    found["buffers"] = dict(router.named_buffers())
    found["logged"] = {name: entry["values"].clone() for name, entry in tracker().items()}
    groups = {name: {**entry, "values": None} for name, entry in tracker().items()}
    return found, sent, groups


@contextlib.contextmanager
def kernel_calls():
    triton = ON_GPU or os.environ.get("TRITON_INTERPRET") == "1"
    with counting(in_triton if triton else in_torch, ["choose_experts"]) as calls:
        yield calls


def assert_as_stock(options, reason=None, change=lambda router: None, **how):
    """`reason` is part of why the kernel must not run. The rival is always Megatron's unfused."""
    ours = build(**options)
    stock = build(**options | {"moe_router_fusion": False})
    change(ours), change(stock)
    RECORD.reasons.clear()
    with kernel_calls() as calls:
        found, sent, groups = run(ours, through_route, **how)
    assert bool(calls) == (reason is None), RECORD.reasons
    assert reason is None or reason in " ".join(RECORD.reasons)
    with mega_adapt.stock():
        wanted, stock_sent, _ = run(stock, by_itself, **how)
    assert sent == stock_sent
    loose = ours.weight.dtype == torch.bfloat16
    limits = {"rtol": 2e-2, "atol": 2e-2} if loose else {"rtol": 1e-4, "atol": 1e-5}
    torch.testing.assert_close(found, wanted, **limits, msg=lambda m: f"{m}\n{options}\n{how}")
    if groups:  # the `aux_losses` feature has a say in these
        assert groups == run(stock, by_itself, **how)[2]
