"""Configurations drawn at random train as they do on stock Megatron, in an unpatched process.

`make parity` runs hundreds, and `pytest tests_extend/system_tests/test_parity.py --seeds 17` one.
"""

import collections
import functools
import pprint

import mega_adapt
import numpy as np
import torch

from tests_extend.machine import HAS_TE
from tests_extend.parity.cases import draw
from tests_extend.parity.habits import HABITS
from tests_extend.parity.job import train
from tests_extend.unit_tests.launcher import run_on_ranks

# Of each figure's norm.
TOLERANCES = {
    "float32": {"loss": 1e-5, "norm": 1e-5, "gradient": 1e-4, "change of weight": 1e-4},
    "float16": {"loss": 1e-3, "norm": 2e-3, "gradient": 1e-2, "change of weight": 1e-2},
    "bfloat16": {"loss": 1e-2, "norm": 2e-2, "gradient": 6e-2, "change of weight": 6e-2},
}

# When a feature, or one patch of it, must have run on the last rank. A new feature adds its lines.
DUE = {
    "losses": lambda case: "head_memory_mib" not in case.settings,
    "head": lambda case: "head_memory_mib" in case.settings,
    "grad_buckets": lambda case: True,
    "attention": lambda case: True,
    "layers WrappedTorchNorm.__new__": lambda case: not case.te_spec,
    "layers TENorm.__new__": lambda case: case.te_spec and not HAS_TE,
    "layers SelfAttention.get_query_key_value_tensors": lambda case: True,
    "layers MLP.forward": lambda case: "num_moe_experts" not in case.model,
    "optimizer ChainedOptimizer.step": lambda case: True,
    "layers bias_dropout_add_fused_train": lambda case: (
        case.model["bias_dropout_fusion"] and not case.model["add_bias_linear"]
    ),
    "moe MoELayer.forward": lambda case: "num_moe_experts" in case.model,
    "moe router_gating_linear": lambda case: (
        "num_moe_experts" in case.model and case.dtype == "bfloat16"
    ),
    "pipeline_layers": lambda case: case.pp > 1 or case.noop_chunks,
    "sequence_parallel": lambda case: case.model["sequence_parallel"] and not case.te_spec,
    "aux_losses": lambda case: "num_moe_experts" in case.model,
    "parallel_state": lambda case: False,  # it serves arguments that stock no longer has
}


def pytest_generate_tests(metafunc):
    if "case" in metafunc.fixturenames:
        cases = map(draw, metafunc.config.getoption("seeds") or range(len(HABITS)))
        name = "{0.seed}-{0.habit}-{0.world_size}ranks".format
        metafunc.parametrize("case", list(cases), ids=name)


def test_every_feature_takes_part():
    features = {row.feature for row in mega_adapt.status()} - {"cpu", "user"}
    assert features == {name.split()[0] for name in DUE}


def gap_and_size(kind, mine, true, dtype):
    assert np.shape(mine) == np.shape(true)
    if kind != "change of weight":
        return mine - true, true
    # Two nearly equal master weights may round to neighbouring values, however little they moved.
    (before, after), (_, our_after) = true, mine
    last_bit = torch.finfo(getattr(torch, dtype)).eps * abs(after)
    return np.maximum(abs(our_after - after) - last_bit, 0), after - before


def differences(ours, stock, dtype):
    """For each figure, the norm of its difference over all ranks, relative to its own."""
    gaps, sizes = collections.Counter(), collections.Counter()
    for (mine, *_), (true, *_) in zip(ours, stock, strict=True):
        assert mine.keys() == true.keys()
        for key in true:
            gap, size = gap_and_size(key[1], mine[key], true[key], dtype)
            gaps[key] += np.square(gap).sum()
            sizes[key] += np.square(size).sum()
    return {key: float(np.sqrt(gaps[key] / max(sizes[key], 1e-30))) for key in gaps}


def train_on_ranks(case, ours):
    late = ours and HABITS[case.habit].imports_us_late
    settings = {} if ours and not late else {"MEGA_ADAPT_DISABLE": "all"}
    print("Training", "with mega_adapt" if ours else "on stock")
    job = functools.partial(train, case, ours)
    return run_on_ranks(job, case.world_size, fresh=late, **settings)


def test_three_steps_give_stocks_losses_gradients_and_weights(case):
    print(f"To repeat this case, pass --seeds {case.seed}.\n{pprint.pformat(case, width=100)}")
    stock = train_on_ranks(case, ours=False)
    patched = [row for rank in stock for row in rank.status if row.ran or row.state != "disabled"]
    assert {row.feature for row in patched} <= {"cpu"}

    ours = train_on_ranks(case, ours=True)
    found, tolerances = differences(ours, stock, case.dtype), TOLERANCES[case.dtype]
    for kind in tolerances:
        print(case.dtype, kind, f"within {max(found[key] for key in found if key[1] == kind):.1e}")
    wrong = [
        f"step {step}, {kind} {name}: {gap:.2g}"
        for (step, kind, name), gap in found.items()
        if not gap <= tolerances[kind]
    ]
    assert not wrong, "\n".join(["These differ from stock's:", *wrong[:20]])

    _, status, may_displace = ours[-1]
    ran = [(row.feature, row.target.partition(":")[2]) for row in status if row.ran]
    due = {name for name in DUE if DUE[name](case) and name.split()[0] not in may_displace}
    idle = due - {feature for feature, _ in ran} - set(map(" ".join, ran))
    assert not idle, f"These never ran: {idle}. Reasons: {[r.reason for r in status if r.reason]}"
