"""Whatever a fused path skips, a user may have changed. The test finds what that is by tracing.

Each function or module that runs less often with us than in stock gets a patch or a hook that
changes its result, and the step must then give stock's figures. A new fused path, or a release that
calls something new, joins by itself.
"""

import contextlib
import functools
import re

from tests_extend.commons import forget_what_ran, initialize_model_parallel

# isort: split
import mega_adapt
import pytest
import torch
import torch.distributed as dist

from tests_extend.harness.machine import HAS_TE, ON_GPU
from tests_extend.support.gpt import FUSED, LLAMA
from tests_extend.support.optimizers import FORMS
from tests_extend.support.recomputing import FULL
from tests_extend.support.release import RELEASE
from tests_extend.support.skipping import changes, tracing
from tests_extend.support.skipping.steps import ModelStep, OptimizerStep, on_every_rank
from tests_extend.unit_tests.common import DistributedTest

DENSE = LLAMA | FUSED | {"qk_layernorm": True}
MOE = DENSE | {
    "num_moe_experts": 2,
    "moe_router_topk": 2,
    "moe_aux_loss_coeff": 0.1,
    "moe_z_loss_coeff": 0.1,
    "moe_token_dispatcher_type": "alltoall",
    "moe_shared_expert_intermediate_size": 16,
}
GROUPED = MOE | {"te_spec": True, "moe_grouped_gemm": True}
FP8 = {"fp8": "e4m3", "fp8_recipe": "blockwise"}
EXPERTS = {"model": {"num_moe_experts": 2}}
model, optimizer = (
    functools.partial(functools.partial, each) for each in (ModelStep, OptimizerStep)
)

# The step, and the features that must have run in it.
STEPS = {
    "dense": (model(**DENSE), "layers attention losses"),
    # Before 0.20, stock rounds the fused loss's gradient to bf16.
    "dense-with-biases": (
        model(cross_entropy_loss_fusion=RELEASE >= (0, 20)),
        "layers attention losses",
    ),
    "dense-te-spec": (model(te_spec=True, **DENSE), "layers losses"),
    "fused-head": (model(**DENSE), "head"),
    "packed": (model(packed=True, **DENSE), "layers attention"),
    "moe": (model(**MOE), "moe"),
    "moe-grouped": (model(**GROUPED), "moe"),
    "moe-all-gather": (model(**MOE | {"moe_token_dispatcher_type": "allgather"}), "moe"),
    "recomputed": (model(**DENSE | FULL), "recompute"),
    "recomputed-moe": (model(**GROUPED | FULL), "recompute"),
    "adapters": (model(te_spec=True, adapters="bridge", **DENSE), "lora"),
    "adapters-moe": (model(adapters="swift", **GROUPED), "lora moe"),
    "optimizer": (optimizer(torch.bfloat16), "optimizer"),
    "optimizer-precision-aware": (optimizer(torch.bfloat16, **FORMS["remainders"]), "optimizer"),
    "optimizer-offloaded": (optimizer(torch.bfloat16, **FORMS["half-offloaded"]), "optimizer"),
    "optimizer-fp16": (optimizer(torch.float16, distributed=False, **EXPERTS), "optimizer"),
    "optimizer-fp32": (optimizer(torch.float32, distributed=False), "optimizer"),
}
if not ON_GPU:  # whose paths differ in last bits, which rounding to fp8 makes large
    STEPS["fp8"] = model(te_spec=True, **DENSE | FP8), "layers fp8"
    STEPS["fp8-moe"] = model(**GROUPED | FP8), "moe fp8"
# Scratch memory, and a random stream that attention enters whenever it has dropout. These need not
# be called, but a change to them must still give stock's figures.
BOOKKEEPING = "global_memory_buffer|GlobalMemoryBuffer|rng_tracker|RNGStatesTracker|_rng_state"
BOOKKEEPING += "|concentration_factor"  # a constant, which stock finds twice in a layer
if RELEASE < (0, 21):  # its loss asks for this group four times, and ours once
    BOOKKEEPING += "|get_tensor_model_parallel_group$"
HOOKS = "forward_pre_hook", "forward_hook"


def changes_to(step, features):
    """By name, something that makes each change."""
    step(in_stock=False)
    forget_what_ran()
    stock, ours = (tracing.Trace(functools.partial(step, side)) for side in (True, False))
    assert set(features.split()) <= {row.feature for row in mega_adapt.status() if row.ran}
    found = {
        each.name: functools.partial(changes.patching, each, with_wrapt=index % 2)
        for index, each in enumerate(tracing.skipped_functions(stock, ours, step.objects))
    }
    names = {
        module: name for name, module in getattr(step, "model", torch.nn.Module()).named_modules()
    }
    for module in tracing.skipped_modules(stock, ours):
        for kind in HOOKS:
            name = f"{kind} on {names.get(module, type(module).__name__)}"
            found[name] = functools.partial(changes.hooking, module, kind)
    assert found
    return found


def fault_with(step, what, change):
    """What is wrong with our step under this change, if anything."""
    with change() as in_stock:
        wanted = step(in_stock=True)
    with change() as with_us:
        found = step(in_stock=False)
    if len(with_us) < len(in_stock) and not re.search(BOOKKEEPING, what):
        return f"called {len(with_us)} times, and {len(in_stock)} in stock"
    for name in wanted:
        if not (found[name] - wanted[name]).norm() <= 1e-4 * wanted[name].norm() + 1e-7:
            return f"{name} differs from stock's"
    return None


def assert_nothing_is_skipped(name, changed_ranks):
    build, features = STEPS[name]
    if name == "fused-head":
        mega_adapt.configure(head_memory_mib=0)
    mega_adapt.configure(activation_memory_mib="inf")
    with tracing.as_plain_python():
        step = build()
        mine, faults = changes_to(step, features), {}
        for what in on_every_rank(list(mine))[0]:
            is_changed = dist.get_rank() in changed_ranks
            change = mine[what] if is_changed else functools.partial(contextlib.nullcontext, ())
            print(what, flush=True)  # the last one names a hang
            if fault := fault_with(step, what, change):
                faults[what] = fault
    assert not faults, "\n".join(f"{what}: {fault}" for what, fault in faults.items())


class TestOneRank(DistributedTest):
    world_size = 1

    @pytest.mark.parametrize("name", STEPS)
    @pytest.mark.slow_but("fused-head", "moe-grouped", "optimizer")
    def test_a_change_to_anything_that_we_skip_gives_stocks_result(self, name):
        initialize_model_parallel()
        assert_nothing_is_skipped(name, changed_ranks={0})

    # Transformer Engine's modules have another order. There, `grad_buckets` pairs the buckets up.
    @pytest.mark.parametrize("name", ["dense", "dense-with-biases", "dense-te-spec"][: 3 - HAS_TE])
    def test_dense_gradients_arrive_in_stocks_order_so_buckets_pair_up(self, name):
        initialize_model_parallel()
        step, orders = STEPS[name][0](), [[], []]
        for weight, parameter in step.model.named_parameters():
            accumulator = torch.autograd.graph.get_gradient_edge(parameter).node
            accumulator.register_hook(lambda *_, weight=weight: orders[0].append(weight))
        with tracing.as_plain_python():
            for in_stock in True, False:
                step(in_stock)
                orders.reverse()
        assert orders[0] == orders[1] != [], orders


class TestOnOneOfTwoRanks(DistributedTest):
    timeout = 200

    @pytest.mark.parametrize(
        ("name", "layout"),
        [
            ("dense", {}),
            ("dense-te-spec", {}),
            ("dense", {"tensor_model_parallel_size": 2}),
            ("dense-te-spec", {"tensor_model_parallel_size": 2}),
            ("fused-head", {"tensor_model_parallel_size": 2}),
            ("packed", {"tensor_model_parallel_size": 2}),
            ("moe-grouped", {"expert_model_parallel_size": 2}),
            ("moe", {"tensor_model_parallel_size": 2}),
            ("moe-all-gather", {"expert_model_parallel_size": 2}),
            ("recomputed", {"tensor_model_parallel_size": 2}),
            ("recomputed-moe", {"expert_model_parallel_size": 2}),
            ("adapters", {"tensor_model_parallel_size": 2}),
            ("optimizer", {}),
            ("optimizer-offloaded", {}),
            ("optimizer-fp16", {"expert_model_parallel_size": 2}),
            ("optimizer-fp32", {"tensor_model_parallel_size": 2}),
        ],
        ids=lambda each: (
            each if isinstance(each, str) else "".join(each).partition("_")[0] or "data"
        ),
    )
    @pytest.mark.slow_but("optimizer-data")
    def test_a_change_to_anything_that_we_skip_gives_stocks_result(self, name, layout):
        initialize_model_parallel(**layout)
        assert_nothing_is_skipped(name, changed_ranks={0})
