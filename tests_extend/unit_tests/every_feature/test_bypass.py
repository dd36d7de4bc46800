"""The one answer to whether we may skip Megatron's code. test_skipped_code.py tries whole steps."""

import functools
from unittest import mock

from tests_extend import commons

# isort: split
import mega_adapt
import pytest
import torch
import wrapt
from mega_adapt.patches._megatron import bypass
from megatron.core.fusions import fused_bias_swiglu
from megatron.core.transformer import mlp

from tests_extend.support.models import loss_and_gradients, small_gpt
from tests_extend.unit_tests.common import DistributedTest


def by_a_decorator(original):
    @functools.wraps(original)
    def wrapper(*args, **kwargs):
        return original(*args, **kwargs)

    return wrapper


def by_wrapt(original):
    return wrapt.FunctionWrapper(
        original, lambda wrapped, _, args, kwargs: wrapped(*args, **kwargs)
    )


WAYS = {
    "decorator": by_a_decorator,
    "wrapt": by_wrapt,
    "partial": functools.partial,
    "mock": lambda original: mock.Mock(wraps=original),
    "under torch's decorator": lambda original: torch.no_grad()(by_a_decorator(original)),
}
PLACES = {
    "the method": (mlp.MLP, "forward"),
    "a function that it calls": (mlp, "bias_swiglu_impl"),
    "a backward pass": (fused_bias_swiglu.SwiGLUFunction, "backward"),
    "an inherited apply": (fused_bias_swiglu.SwiGLUFunction, "apply"),
    "what backward calls": (fused_bias_swiglu, "swiglu_back"),
    "torch's functional": (torch.nn.functional, "gelu"),
}


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("way", WAYS)
def test_a_replacement_counts_from_when_it_is_made_until_it_is_undone(way, place):
    holder, name = PLACES[place]
    assert bypass.why_not(mlp.MLP, "forward") is None
    with mock.patch.object(holder, name, WAYS[way](getattr(holder, name))):
        assert f"{name} was replaced in {holder.__name__}" in bypass.why_not(mlp.MLP, "forward")
    assert bypass.why_not(mlp.MLP, "forward") is None


def test_code_that_stock_would_not_run_there_does_not_count():
    with mock.patch.object(mlp.MLP, "sharded_state_dict", by_a_decorator(print)):
        assert bypass.why_not(mlp.MLP, "forward") is None
    with mock.patch.object(mlp, "bias_swiglu_impl", by_a_decorator(print)):
        assert bypass.why_not(mlp.MLP, "forward", but=("bias_swiglu_impl",)) is None
        assert bypass.why_not(mlp.MLP, "forward", deep=False) is None


def test_a_module_is_judged_by_its_class_its_own_methods_and_its_hooks():
    class Renamed(torch.nn.RMSNorm):
        pass

    class Changed(torch.nn.RMSNorm):
        def forward(self, x):
            return x

    plain, own, hooked = (torch.nn.RMSNorm(4) for _ in range(3))
    own.forward = torch.neg
    hooked.register_full_backward_hook(print)
    assert bypass.why_not_modules([plain, Renamed(4)]) is None
    assert "forward was replaced in Changed" in bypass.why_not_modules([plain, Changed(4)])
    assert "forward was replaced on this RMSNorm" in bypass.why_not_modules([plain, own])
    assert "RMSNorm has hooks" in bypass.why_not_modules([plain, hooked])
    with torch.nn.modules.module.register_module_forward_hook(print):
        assert "every module" in bypass.why_not_modules([plain])


class TestInARankThatIsCleanedUp(DistributedTest):
    world_size = 1

    def test_register_patch_is_the_users_code_though_our_engine_installs_it(self):
        assert bypass.why_not(mlp.MLP, "forward") is None
        target = f"{fused_bias_swiglu.__name__}:bias_swiglu_impl"
        mega_adapt.register_patch(target, by_a_decorator)
        assert "register_patch" in bypass.why_not(mlp.MLP, "forward")
        assert [row.reason for row in mega_adapt.status() if row.feature == "user"] == [""]

    def test_register_patch_reaches_a_model_that_was_built_before_it(self):
        commons.initialize_model_parallel()
        model = small_gpt()
        before, _ = loss_and_gradients(model)
        target = "megatron.core.transformer.utils:attention_mask_func"
        mega_adapt.register_patch(target, lambda _: lambda scores, mask: scores)
        assert [row.reason for row in mega_adapt.status() if row.feature == "user"] == [""]
        with mega_adapt.stock():
            assert not torch.allclose(loss_and_gradients(model)[0], before)
