"""Configurations drawn at random train as a float64 model on one rank does.

`make parity` runs hundreds, and `pytest tests_extend/system_tests/test_parity.py --seeds 17` one.
"""

import dataclasses
import functools
import pprint
from unittest import mock

import mega_adapt
import pytest
import torch

from tests_extend.harness.launcher import run_on_ranks
from tests_extend.harness.machine import HAS_TE
from tests_extend.harness.processes import run_code
from tests_extend.support.adapters import require_adapters
from tests_extend.system_tests.parity.cases import FROZEN, draw
from tests_extend.system_tests.parity.habits import HABITS, Plain
from tests_extend.system_tests.parity.job import FP16_LOSS_SCALE, SIZES, train
from tests_extend.system_tests.parity.judge import Judge, report
from tests_extend.system_tests.parity.model import Architecture
from tests_extend.system_tests.parity.recording import unsplit

# When a feature, or one patch of it, must have run on the last rank. A new feature adds its lines.
DUE = {
    "losses": lambda case: "head_memory_mib" not in case.settings,
    "head": lambda case: "head_memory_mib" in case.settings,
    "grad_buckets": lambda case: True,
    "attention": lambda case: True,
    "layers WrappedTorchNorm.__new__": lambda case: not case.te_spec,
    "layers TENorm.__new__": lambda case: case.te_spec and not HAS_TE,
    "layers split": lambda case: not case.latent,
    "layers MLP": lambda case: "num_moe_experts" not in case.model,
    "optimizer ChainedOptimizer.step": lambda case: True,
    "layers bias_dropout_add_fused_train": lambda case: (
        case.model["bias_dropout_fusion"] and not case.model["add_bias_linear"]
    ),
    "moe MoELayer.forward": lambda case: "num_moe_experts" in case.model,
    "moe router_gating_linear": lambda case: (
        "num_moe_experts" in case.model and case.dtype == "bfloat16"
    ),
    "recompute": lambda case: case.last_rank_recomputes and case.frozen == "nothing",
    "lora": lambda case: case.adapters,
    "pipeline_layers": lambda case: case.pp > 1 or case.noop_chunks,
    "sequence_parallel": lambda case: case.model["sequence_parallel"] and not case.te_spec,
    "aux_losses": lambda case: "num_moe_experts" in case.model,
    "upstream_fixes MLASelfAttention.get_query_key_value_tensors": lambda case: (
        case.latent and case.tp > 1 and not (case.te_spec and case.model["sequence_parallel"])
    ),
    "upstream_fixes YarnRotaryEmbedding.__init__": lambda case: (
        case.positions == "yarn" and case.rotary_percent < 1
    ),
    "fp8": lambda case: False,  # the judge does not round; unit_tests/fp8 has one that does
    "parallel_state": lambda case: False,  # it serves arguments that stock no longer has
}
# A block is entered by any one of these.
ENTRANCES = {
    "TransformerLayer._forward_attention": "split",
    "Attention.forward": "split",
    "SelfAttention.get_query_key_value_tensors": "split",
    "TransformerLayer._forward_mlp": "MLP",
    "MLP.forward": "MLP",
}


def pytest_generate_tests(metafunc):
    if "case" in metafunc.fixturenames:
        cases = map(draw, metafunc.config.getoption("seeds") or [*range(len(HABITS)), 300, 301])
        name = "{0.seed}-{0.habit}-{0.world_size}ranks".format
        metafunc.parametrize("case", list(cases), ids=name)


def test_every_feature_takes_part():
    features = {row.feature for row in mega_adapt.status()} - {"cpu", "user"}
    assert features == {name.split()[0] for name in DUE}


def train_on_ranks(case, ours, train=train):
    """The run's steps, and each rank's result."""
    late = ours and HABITS[case.habit].imports_us_late
    settings = {} if ours and not late else {"MEGA_ADAPT_DISABLE": "all"}
    print("Training", "with mega_adapt" if ours else "on stock")
    job = functools.partial(train, case, ours)
    ranks = run_on_ranks(job, case.world_size, fresh=late, **settings)
    return unsplit([rank.notes for rank in ranks], case.model["gated_linear_unit"]), ranks


def stocks_steps(case):
    if case.dtype == "float32" or not case.suits_stock:
        return None
    steps, ranks = train_on_ranks(case, ours=False)
    patched = [row for rank in ranks for row in rank.status if row.ran or row.state != "disabled"]
    assert {row.feature for row in patched} <= {"cpu"}
    return steps


def judge_of(case):
    keywords = SIZES | case.model | vars(case)
    keywords["tanh_gelu"] = case.model["bias_activation_fusion"]  # as Megatron's fused GELU is
    return Judge(
        Architecture.among(keywords),
        getattr(torch, case.dtype),
        case.optimizer,
        HABITS[case.habit].plain_model,
        FP16_LOSS_SCALE if case.dtype == "float16" else 1,
    )


@pytest.mark.slow_but(
    "0-Plain-4ranks",
    "1-ProxiedGroups-4ranks",
    "6-Subclassed-2ranks",
    "9-ModuleHooks-4ranks",
    "10-OwnLoss-3ranks",
)
def test_three_steps_give_the_losses_gradients_and_weights_of_float64(case):
    print(f"To repeat this case, pass --seeds {case.seed}.\n{pprint.pformat(case, width=100)}")
    if case.adapters:
        require_adapters("bridge")
    steps, ranks = train_on_ranks(case, ours=True)
    assert all(map(FROZEN[case.frozen], steps[0].weights.keys() - steps[0].gradients.keys()))
    wrong = report(*judge_of(case).shares_of_the_bounds(steps, stocks_steps(case)))
    assert not wrong, "\n".join(["These errors are so many times their bounds:", *wrong[:20]])

    _, status, may_displace, routed_by_our_kernel = ranks[-1]
    ran = [(row.feature, row.target.partition(":")[2]) for row in status if row.ran]
    ran = [(feature, ENTRANCES.get(target, target)) for feature, target in ran]
    due = {name for name in DUE if DUE[name](case) and name.split()[0] not in may_displace}
    idle = due - {feature for feature, _ in ran} - set(map(" ".join, ran))
    if "moe MoELayer.forward" in due and not routed_by_our_kernel:
        idle.add("the router's kernel")
    assert not idle, f"These never ran: {idle}. Reasons: {[r.reason for r in status if r.reason]}"


@pytest.mark.parametrize(("dtype", "factor"), [("float32", 1.01), ("bfloat16", 1.1)])
@pytest.mark.slow_but("float32-1.01")
def test_the_judge_finds_one_gradient_that_is_off_on_one_rank(dtype, factor):
    def spoil(habit, model):
        if torch.distributed.get_rank() == 1:
            weight = model.decoder.layers[0].input_layernorm.weight
            weight.register_hook(lambda gradient: gradient * factor)

    def train_with_the_fault(case, ours):
        with mock.patch.object(Plain, "after_building", spoil):
            return train(case, ours)

    def is_plain(case):
        return case.world_size == case.dp == 2 and case.frozen == "nothing" and case.suits_stock

    def without_mtp(case):  # which stock 0.18.2 cannot recompute
        return dataclasses.replace(case, model=case.model | {"mtp_num_layers": None})

    case = next(filter(is_plain, map(without_mtp, map(draw, range(1000)))))
    case = dataclasses.replace(case, habit="Plain", te_spec=False, dtype=dtype)
    steps, _ = train_on_ranks(case, True, train_with_the_fault)
    wrong = report(*judge_of(case).shares_of_the_bounds(steps, stocks_steps(case)))
    assert [line.split(":")[0] for line in wrong] == ["gradient layers.0.input_layernorm.weight"]


def test_the_judge_imports_neither_megatron_nor_us():
    run_code("""
        import sys, tests_extend.system_tests.parity.judge
        assert not {"megatron", "mega_adapt"} & sys.modules.keys()
    """)
