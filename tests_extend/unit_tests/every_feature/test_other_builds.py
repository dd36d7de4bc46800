"""What differs between builds of torch and Triton."""

import logging
from unittest import mock

import pytest
import torch
from mega_adapt import ops
from mega_adapt.ops import _device, buckets
from mega_adapt.ops.linear import wgrad
from mega_adapt.patches._megatron.loss import needs_stock_arithmetic

from tests_extend.harness.machine import DEVICE
from tests_extend.support.reference import problem


class OnCuda(torch.Tensor):
    """So that a machine without a GPU takes CUDA's branches too."""

    is_cuda = True


def test_without_out_dtype_weight_gradients_are_rounded_first_and_say_so(caplog):
    inputs, gradient = torch.randn(2, 9, 16, device=DEVICE).bfloat16()
    wgrad._tell_of_rounding.cache_clear()
    with mock.patch.object(wgrad, "_HAS_OUT_DTYPE", False), caplog.at_level(logging.WARNING):
        total = wgrad.weight_gradient(inputs.as_subclass(OnCuda), gradient)
        wgrad.add_weight_gradient(inputs, gradient, total)
    true = 2 * gradient.double().T @ inputs.double()
    assert total.dtype == torch.float32
    assert (total - true).norm() < 2**-8 * true.norm()
    assert caplog.text.count("no out_dtype") == 1


def test_without_triton_a_gpus_losses_and_buckets_go_to_stock():
    tensor = torch.zeros(4).as_subclass(OnCuda)
    assert needs_stock_arithmetic(tensor) is buckets.unsupported(tensor) is None
    with mock.patch.object(_device, "HAS_TRITON", False):
        assert needs_stock_arithmetic(tensor) == "Triton is not installed"
        assert buckets.unsupported(tensor) == "Triton is not installed"
        assert needs_stock_arithmetic(torch.zeros(4)) is None


def test_torch_func_is_refused_in_torchs_own_words():
    logits, target, _ = problem(2, 5)
    with pytest.raises(RuntimeError, match="setup_context"):
        torch.func.grad(lambda x: ops.cross_entropy(x, target).sum())(logits)
