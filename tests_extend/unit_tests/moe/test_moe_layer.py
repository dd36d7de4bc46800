"""An MoE layer against stock in unpatched processes, and against a float64 loop over experts."""

import contextlib
import functools
from typing import NamedTuple

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from tests_extend.commons import forget_what_ran, initialize_model_parallel, status_of
from tests_extend.harness.launcher import run_on_ranks
from tests_extend.harness.machine import HAS_TE
from tests_extend.support.moe_layers import WIDTH, Layout, build, config_of, in_float64, one_pass
from tests_extend.system_tests.parity.stock_repairs import stock_repairs

# isort: split
import mega_adapt
from megatron.core.activations import squared_relu
from megatron.core.fusions.fused_bias_geglu import quick_gelu


class Case(NamedTuple):
    options: dict
    reference: dict | None = None  # keywords of `in_float64`, if it knows this layer
    building: dict = {}  # noqa: RUF012
    padded: bool = False
    hooked: bool = False  # on the first rank alone, which then runs stock beside the others


GATHER = {"moe_token_dispatcher_type": "allgather"}
GROUPED = {
    "transformer_impl": "transformer_engine",
    "moe_grouped_gemm": True,
    "gradient_accumulation_fusion": True,
    "moe_permute_fusion": True,
}
SHARED = {"moe_shared_expert_intermediate_size": WIDTH, "moe_shared_expert_gate": True}
OVERLAP = SHARED | {"moe_shared_expert_overlap": True}
BF16 = {"bf16": True, "params_dtype": torch.bfloat16}
DEEPSEEK = {
    "moe_router_score_function": "sigmoid",
    "moe_router_num_groups": 2,
    "moe_router_group_topk": 1,
    "moe_router_topk_scaling_factor": 2.5,
    "moe_router_load_balancing_type": ["aux_loss", "seq_aux_loss", "global_aux_loss"],
    "moe_aux_loss_coeff": [0.1, 0.2, 0.3],
    "moe_z_loss_coeff": 0.01,
}
CLAMPED = {"activation_func_clamp_value": 0.7, "glu_linear_offset": 1.0}
LOPSIDED = {"lopsided": True}


def recomputing(*modules):
    return {"recompute_granularity": "selective", "recompute_modules": list(modules)}


CASES = {
    "sequential": Case({}, {}),
    "grouped": Case(GROUPED, {}),
    "all-gather": Case(GATHER | SHARED, {"shared": True}),
    "overlap": Case(GROUPED | OVERLAP, {"shared": True}),
    "a rank with no tokens": Case(GROUPED, LOPSIDED, LOPSIDED | {"overlap_grad_reduce": True}),
    "no tokens gathered": Case(GATHER, LOPSIDED, LOPSIDED),
    "padding and every loss": Case(DEEPSEEK, padded=True),
    "recomputed": Case(recomputing("moe") | SHARED, padded=True),
    "recomputed activation": Case(GROUPED | recomputing("moe_act"), {}),
    "latent": Case(GROUPED | {"moe_latent_size": 16}, {"latent": 16}),
    "bf16": Case(GROUPED | BF16 | {"moe_router_dtype": "fp32", "bias_activation_fusion": True}, {}),
    # All experts are chosen, as 16-bit scores tie.
    "bf16 weights": Case(BF16 | GATHER | {"moe_router_topk": 8}),
    "fp64 weights": Case({"moe_router_dtype": "fp64"}, {}),
    "one rank on stock": Case(
        OVERLAP | DEEPSEEK | {"moe_router_enable_expert_bias": True}, hooked=True
    ),
    "few tokens gathered": Case(GATHER | {"moe_router_topk": 1, "moe_router_pre_softmax": True}),
    "one rank gathers on stock": Case(GATHER | GROUPED, {}, hooked=True),
    "partly frozen": Case(GROUPED, None, {"frozen": "fc1"}),
}
ACTIVATIONS = {
    "geglu": {"activation_func": F.gelu},
    "gelu": {"activation_func": F.gelu, "gated_linear_unit": False},
    "squared relu": {"activation_func": squared_relu, "gated_linear_unit": False},
    "clamped swiglu": {"activation_func_clamp_value": 0.7},
    "shifted swiglu": {"glu_linear_offset": 1.0},
    "fused clamped swiglu": {"activation_func_clamp_value": 0.7, "bias_activation_fusion": True},
    "quick geglu": CLAMPED | {"activation_func": quick_gelu, "bias_activation_fusion": True},
}
# Stock's local layers take biases only with expert parallelism, and in experts that are whole.
BIAS = {"add_bias_linear": True}
BIASED = {
    "biases": Case(BIAS),
    "gpt-oss": Case(GROUPED | BIAS | CLAMPED | {"activation_func": quick_gelu}),
    "clamped after the bias": Case(BIAS | ACTIVATIONS["quick geglu"]),
}
LAYOUTS = {
    "EP1": Layout(),
    "EP2": Layout(ep=2),
    "EP2xTP2": Layout(tp=2, ep=2, expert_tp=2),
    "TP2": pytest.param(Layout(tp=2, expert_tp=2), marks=pytest.mark.slow),
    "TP2 and EP4": pytest.param(Layout(tp=2, ep=4), marks=pytest.mark.slow),
}


def cases_of(layout):
    if layout == Layout(ep=2):
        return CASES | BIASED
    return CASES | {name: Case(each) for name, each in ACTIVATIONS.items() if layout.ranks == 1}


def run_cases(layout, ours):
    initialize_model_parallel(**layout.sizes)
    results = {}
    for name, case in cases_of(layout).items():
        options = case.options
        if not (ours or HAS_TE):  # stock has only its local layers
            if "moe_latent_size" in options:
                continue
            options = {key: value for key, value in options.items() if key not in GROUPED}
            options |= {"recompute_modules": []} if name == "recomputed activation" else {}
        if not ours and name == "clamped after the bias":  # its fused kernel clamps before
            options = options | {"bias_activation_fusion": False}
        layer, ddp = build(config_of(layout, **options), **case.building)
        seen, hooked = [], case.hooked and dist.get_rank() == 0
        if hooked:
            layer.experts.register_forward_hook(lambda *_, seen=seen: seen.append(True))
        forget_what_ran()
        with contextlib.nullcontext() if ours else stock_repairs():
            results[name] = one_pass(layer, ddp, case.padded)
        assert len(seen) == hooked, name
        row = status_of("MoELayer.forward")
        assert (row.ran, "own code" in row.reason) == (ours, ours and hooked), (name, row.reason)
    assert ours or {row.feature for row in mega_adapt.status() if row.ran} <= {"cpu"}
    return results


def gaps(found, wanted):
    assert found.keys() == wanted.keys()
    norm = np.linalg.norm
    return {k: norm(found[k] - v) / max(norm(v), 1e-30) for k, v in wanted.items()}


def together(ranks):
    """As `in_float64` gives them."""
    names = {name for figures in ranks for name in figures}
    joined = {name: np.stack([each[name] for each in ranks if name in each]) for name in names}
    for name in names - {"output", "input"}:
        joined[name] = joined[name].mean(0) if "loss" in name else joined[name].sum(0)
    return joined


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.slow_but("EP2")
def test_results_and_collectives_are_stocks_and_results_are_float64s(layout):
    job = functools.partial(run_cases, layout)
    stock = run_on_ranks(functools.partial(job, False), layout.ranks, MEGA_ADAPT_DISABLE="all")
    ours, wrong = run_on_ranks(functools.partial(job, True), layout.ranks), []
    for name, case in cases_of(layout).items():
        found = {}
        for rank, (mine, true) in enumerate(zip(ours, stock, strict=True)):
            if name in true:
                found[f"stock's rank {rank}"] = gaps(mine[name][0], true[name][0])
                assert mine[name][1] == true[name][1], f"{name}: other collectives than stock's"
                assert bool(mine[name][1]) == (layout.ranks > 1)
        if case.reference is not None:
            wanted = in_float64(layout, **case.reference)
            found["float64"] = gaps(together([rank[name][0] for rank in ours]), wanted)
        limit = 2e-2 if "bf16" in case.options else 1e-5
        for judge, each in found.items():
            print(f"{name}, from {judge}: {max(each.values()):.1e}")
            wrong += [(name, judge, what, gap) for what, gap in each.items() if not gap < limit]
    assert not wrong
