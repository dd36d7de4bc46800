"""The router, the dispatch and the experts each serve where another of them cannot."""

from tests_extend.commons import initialize_model_parallel, status_of

# isort: split
import mega_adapt
import pytest
import torch
import torch.distributed as dist
from mega_adapt.patches.moe import router
from megatron.core.transformer.moe.token_dispatcher import MoEAlltoAllTokenDispatcher

from tests_extend.harness.machine import DEVICE, HAS_TE, ON_GPU
from tests_extend.support.experts import kernel_calls
from tests_extend.support.recomputing import FULL, LAYERS, MOE, Model, assert_same
from tests_extend.support.reference import counting
from tests_extend.unit_tests.common import DistributedTest


class Another(MoEAlltoAllTokenDispatcher):
    """It stands for `flex`, whose DeepEP needs several GPUs."""


def with_another_dispatcher(gpt):
    for layer in gpt.decoder.layers:
        layer.mlp.token_dispatcher.__class__ = Another


def with_a_hook_on_one_ranks_experts(gpt):
    for layer in gpt.decoder.layers if dist.get_rank() == 0 else ():
        layer.mlp.experts.linear_fc1.register_forward_hook(lambda _, __, out: (2 * out[0], out[1]))


CAPACITY = {"moe_expert_capacity_factor": 0.75}
# The options, and whether the router, the dispatch and the experts are then ours on rank 0.
CASES = {
    "another-dispatcher": ({"edit": with_another_dispatcher}, (True, False, True)),
    "capacity": (CAPACITY, (False, False, True)),
    "padded-capacity": (
        CAPACITY | {"moe_pad_expert_input_to_capacity": True},
        (False, False, True),
    ),
    "sequential": (CAPACITY | {"te_spec": False, "moe_grouped_gemm": False}, (False, False, True)),
    "hooked-experts": ({"edit": with_a_hook_on_one_ranks_experts}, (True, True, False)),
}


class TestParts(DistributedTest):
    world_size = 1, 2

    @pytest.mark.parametrize("name", CASES)
    @pytest.mark.slow_but("1ranks-capacity", "1ranks-another-dispatcher", "2ranks-hooked-experts")
    def test_the_others_stay_ours(self, name):
        initialize_model_parallel(expert_model_parallel_size=dist.get_world_size())
        options, due = CASES[name]
        model = Model(**MOE | FULL | options)
        with mega_adapt.stock():
            wanted = model.step()
        with (
            kernel_calls("triton" if ON_GPU else "torch") as kernels,
            counting(router, ["choose_experts"]) as routed,
        ):
            model.forward()
        assert_same(model.step(), wanted)
        ran = (
            routed["choose_experts"],
            status_of("MoELayer.forward").ran,
            kernels["gemm_and_activation"],
        )
        assert dist.get_rank() or tuple(map(bool, ran)) == due
        if name == "hooked-experts" and not (HAS_TE or dist.get_rank()):
            assert kernels["grouped_gemm"] == 2 * LAYERS  # and not one GEMM for each expert

    def test_rows_past_the_counts_are_no_experts(self):
        """HybridEP pads its rows to a capacity, and keeps the counts on the GPU."""
        initialize_model_parallel()
        experts = Model(**MOE).gpt.decoder.layers[0].mlp.experts
        rows, probs = torch.randn(12, 32, device=DEVICE), torch.rand(12, device=DEVICE)
        counts = torch.tensor([3, 0, 5, 1])
        with mega_adapt.stock():
            wanted, _ = experts(rows[:9], counts, probs[:9])
        found, _ = experts(rows, counts.to(DEVICE), probs)
        torch.testing.assert_close(found, torch.cat([wanted, torch.zeros_like(rows[9:])]))
