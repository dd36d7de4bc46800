"""An MoE layer's part in Transformer Engine's graphs of `moe_router`, through Megatron's own calls.

What a graph would hold runs as ordinary code here. system_tests/test_stacks.py captures it.
"""

import contextlib
from unittest import mock

import numpy as np
import pytest
import torch

from tests_extend.commons import forget_what_ran, initialize_model_parallel, status_of
from tests_extend.support.moe_layers import WIDTH, Layout, build, config_of, one_pass
from tests_extend.unit_tests.common import DistributedTest

# isort: split
import mega_adapt
from megatron.core.transformer import cuda_graphs, enums
from megatron.core.transformer.moe.moe_layer import MoELayer

pytestmark = pytest.mark.skipif(
    not hasattr(MoELayer, "_te_cuda_graph_resume"), reason="needs megatron-core 0.21"
)
FORWARD, BOTH = "MoELayer.forward", ("moe_router", "moe_preprocess")


def graphed(layout, parts=BOTH, **options):
    config = config_of(layout, moe_shared_expert_intermediate_size=WIDTH, **options)
    config.cuda_graph_impl = "transformer_engine"  # which needs TE if the config is made with it
    config.cuda_graph_modules = [enums.CudaGraphModule[part] for part in parts]
    return build(config)


def replayed(layer, ddp, capture=contextlib.nullcontext, replay=contextlib.nullcontext):
    """The figures of a pass in two parts, and how many tensors the first hands to the second."""
    handed = []

    def in_two_parts(x, padding_mask):
        with capture(), mock.patch.object(cuda_graphs, "_IS_GRAPH_CAPTURING", True):
            handed.extend(layer(x, padding_mask=padding_mask))
        forget_what_ran()
        with replay():
            return layer._te_cuda_graph_resume(list(handed), padding_mask)

    with mock.patch.object(ddp, "forward", in_two_parts):
        return one_pass(layer, ddp, padded=True)[0], len(handed)


def assert_same(found, wanted):
    assert found.keys() == wanted.keys()
    for name in wanted:
        np.testing.assert_allclose(found[name], wanted[name], 1e-4, 1e-4, err_msg=name)


def stocks(layer, ddp):
    with mega_adapt.stock():
        return one_pass(layer, ddp, padded=True)[0]


class TestPartialGraphs(DistributedTest):
    layout = Layout()

    @pytest.mark.parametrize("parts", [BOTH[:1], BOTH])
    def test_the_graph_of_a_served_layer_ends_before_it(self, parts):
        initialize_model_parallel(**self.layout.sizes)
        layer, ddp = graphed(self.layout, parts)
        wanted = stocks(layer, ddp)
        one_pass(layer, ddp)
        found, handed = replayed(layer, ddp)
        assert (handed, status_of(FORWARD).ran, status_of(FORWARD).reason) == (1, True, "")
        assert_same(found, wanted)

    def test_either_kind_of_graph_replays_whoever_runs_later(self):
        initialize_model_parallel(**self.layout.sizes)
        layer, ddp = graphed(self.layout)
        wanted = stocks(layer, ddp)
        for part in "capture", "replay":
            one_pass(layer, ddp)
            found, handed = replayed(layer, ddp, **{part: mega_adapt.stock})
            assert (handed == 1, status_of(FORWARD).ran) == (part == "replay", False)
            assert_same(found, wanted)

    def test_ranks_need_not_agree_and_a_layer_that_we_never_served_is_captured_by_stock(self):
        initialize_model_parallel(**self.layout.sizes)
        layer, ddp = graphed(self.layout)
        wanted = stocks(layer, ddp)
        found, handed = replayed(layer, ddp)
        assert handed > 1
        assert "did not serve the step before" in status_of(FORWARD).reason
        assert_same(found, wanted)

        one_pass(layer, ddp)
        if hooked := torch.distributed.get_rank() == 1:
            layer.experts.register_forward_hook(lambda *_: None)
        one_pass(layer, ddp)
        found, handed = replayed(layer, ddp)
        assert (handed > 1, not status_of(FORWARD).ran) == (hooked, hooked)
        assert_same(found, wanted)

    @pytest.mark.parametrize(
        ("layout", "balancing"),
        [
            (Layout(ep=2), "aux_loss"),
            (Layout(tp=2), "aux_loss"),
            (Layout(expert_tp=2), "aux_loss"),
            (Layout(), "global_aux_loss"),
        ],
    )
    def test_ranks_that_route_together_all_capture_stocks_graph(self, layout, balancing):
        initialize_model_parallel(**layout.sizes)
        layer, ddp = graphed(layout, moe_router_load_balancing_type=balancing)
        if torch.distributed.get_rank() == 1:
            layer.experts.register_forward_hook(lambda *_: None)
        one_pass(layer, ddp)
        assert replayed(layer, ddp)[1] > 1
        assert "routing involves other ranks" in status_of(FORWARD).reason

    def test_a_change_to_the_layers_input_is_made_once(self):
        initialize_model_parallel(**self.layout.sizes)

        class Doubling(MoELayer):
            def forward(self, x, **options):
                return super().forward(2 * x, **options)

        def add_a_hook(layer):
            layer.register_forward_pre_hook(lambda _, inputs: 2 * inputs[0])

        def subclass(layer):
            layer.__class__ = Doubling

        def replace_forward(layer):
            layer.forward = lambda x, **options: MoELayer.forward(layer, 2 * x, **options)

        for change in add_a_hook, subclass, replace_forward:
            layer, ddp = graphed(self.layout)
            change(layer)
            wanted = stocks(layer, ddp)
            one_pass(layer, ddp)
            assert_same(replayed(layer, ddp)[0], wanted)

    def test_options_whose_replay_we_could_not_serve_get_stock(self):
        initialize_model_parallel(**self.layout.sizes)
        recomputing = {"recompute_granularity": "selective", "recompute_modules": ["layernorm"]}
        for reason, options in {
            "overlap_moe_expert_parallel_comm is set": {"overlap_moe_expert_parallel_comm": True},
            "moe_num_hash_layers is set": {"moe_num_hash_layers": 1},
            "enable_mhc_connections is set": {"enable_mhc_connections": True},
            "norms are recomputed": recomputing,
        }.items():
            layer, ddp = graphed(self.layout)
            vars(layer.config).update(options)
            forget_what_ran()
            one_pass(layer, ddp)
            assert not status_of(FORWARD).ran
            assert reason in status_of(FORWARD).reason
