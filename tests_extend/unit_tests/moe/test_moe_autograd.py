"""An MoE layer under DDP, with what autograd offers beyond one plain backward."""

import pytest
import torch
import torch.distributed as dist

from tests_extend.commons import initialize_model_parallel, status_of
from tests_extend.harness.machine import DEVICE
from tests_extend.support.moe_layers import Layout, build, config_of, one_pass, tokens_of
from tests_extend.unit_tests.common import DistributedTest

# isort: split
import mega_adapt

FORWARD = "MoELayer.forward"


def penalized(layout, lopsided):
    """The input's gradient, the router's, and each expert's summed over the ranks."""
    initialize_model_parallel(**layout.sizes)
    layer, ddp = build(config_of(layout), lopsided)
    x, upstream = (each.to(DEVICE, copy=True) for each in tokens_of(dist.get_rank()))
    with ddp.no_sync():
        loss = (ddp(x.requires_grad_())[0] * upstream).sum()
        (slope,) = torch.autograd.grad(loss, x, create_graph=True)
        (loss + slope.square().sum()).backward()
    mine = torch.cat([each.main_grad.flatten() for each in layer.experts.parameters()])
    if layout.ep == 1:
        dist.all_reduce(mine)
        mine = mine.chunk(2)[dist.get_rank()]
    return x.grad, layer.router.weight.main_grad, mine


class TestExpertParallel(DistributedTest):
    world_size = 2

    @pytest.mark.parametrize("lopsided", [False, True])
    def test_a_gradient_penalty_has_stocks_value(self, lopsided):
        found = penalized(Layout(ep=2), lopsided)
        assert status_of(FORWARD).ran
        # Stock's compiled activations have no second derivative, and its ranks lose step if one
        # of them gets no token.
        with mega_adapt.stock(), torch.compiler.set_stance("force_eager"):
            wanted = penalized(Layout(), lopsided)
        for one, other in zip(found, wanted, strict=True):
            assert (one - other).norm() <= 1e-4 * other.norm()

    def test_gradient_hooks_on_one_rank_have_stocks_effect_and_change_no_collective(self):
        layout = Layout(ep=2)
        initialize_model_parallel(**layout.sizes)

        def mask(weight):
            weight.grad[::2] = 0

        def hooked():
            layer, ddp = build(config_of(layout))
            first, *_, last = layer.experts.parameters()
            if dist.get_rank() == 0:
                first.register_post_accumulate_grad_hook(mask)
                last.register_hook(lambda gradient: 3 * gradient)
            figures, collectives = one_pass(layer, ddp)
            assert first.main_grad[::2].any() == (dist.get_rank() != 0)
            return figures, collectives

        found, ours = hooked()
        assert status_of(FORWARD).ran
        assert not status_of(FORWARD).reason
        with mega_adapt.stock():
            wanted, stocks = hooked()
        torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-4)
        assert ours == stocks
