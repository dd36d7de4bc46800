"""The bucket kernels and the fused weight gradient, against float64."""

import math
import random

import pytest
import torch
from mega_adapt.kernels.buckets import in_triton
from mega_adapt.ops import buckets
from mega_adapt.ops.linear import wgrad

from tests_extend.harness.machine import DEVICE, ON_GPU
from tests_extend.support.buckets import assert_sum, bucket_kernel_calls, random_gradient
from tests_extend.support.reference import DTYPES


def norm_and_scale(gradient, scale):
    return buckets.norms([buckets.scale_and_square(gradient, scale)]).item()


def truncates(kernels, dtype):
    return kernels == "triton" and dtype == torch.bfloat16 and not ON_GPU  # the interpreter does


@pytest.mark.parametrize("dtype", DTYPES)
def test_one_pass_gives_the_unscaled_norm_and_the_bits_of_a_product(kernels, dtype, monkeypatch):
    if not ON_GPU:  # so that a program gets several tiles at a size that the interpreter can take
        monkeypatch.setattr(in_triton, "_PARTIAL_SUMS", 4)
    pick = random.Random(0)
    lengths = [
        0,
        1,
        2047,
        2048,
        2049,
        8192,
        *pick.sample(range(20_000_000 if ON_GPU else 30_000), 6),
    ]
    for length in lengths:
        start, scale = pick.choice([0, 1, 8]), pick.choice([1.0, 1 / 8, 1 / 3])
        buffer = random_gradient(start + length + 9, dtype, length)
        wanted, inside = buffer.clone(), slice(start, start + length)
        wanted_norm = wanted[inside].double().norm().item()
        wanted[inside] *= scale
        with bucket_kernel_calls(kernels) as calls:
            assert norm_and_scale(buffer[inside], scale) == pytest.approx(wanted_norm, rel=1e-6)
        assert calls == {"scale_and_square": 1}
        slack = torch.finfo(dtype).eps * truncates(kernels, dtype)
        torch.testing.assert_close(buffer, wanted, rtol=slack, atol=0)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_a_non_finite_value_anywhere_shows_in_the_norm_and_survives(kernels, dtype, value):
    for place in (0, 2047, 2048, 4999):
        gradient = random_gradient(5000, dtype, place)
        gradient[place] = value
        assert str(norm_and_scale(gradient, 0.5)) == str(abs(value))
        assert str(gradient[place].item()) == str(value)


def test_finite_fp16_gradients_have_a_finite_norm_past_65504(kernels):
    gradient = torch.full([10_000], 1000, dtype=torch.float16, device=DEVICE)
    assert norm_and_scale(gradient, 1) == pytest.approx(100_000)


def test_a_second_run_gives_the_same_bits(kernels):
    gradient = random_gradient(9_000_001 if ON_GPU else 9001, torch.float32)
    assert len({norm_and_scale(gradient, 1) for _ in range(5)}) == 1


@pytest.mark.parametrize("dtype", DTYPES)
def test_rows_are_summed_in_fp32_and_rounded_once(kernels, dtype):
    for count, width in (1, 5), (2, 2048), (5, 4099), (16, 160):
        rows = random_gradient((count, width), dtype, count)
        out = torch.full([width + 1], math.nan, dtype=dtype, device=DEVICE)
        with bucket_kernel_calls(kernels) as calls:
            buckets.sum_rows(rows, out[:-1])
        assert calls == {"sum_rows": 1}
        assert out[-1].isnan()
        rounding = torch.finfo(dtype).eps / (1 if truncates(kernels, dtype) else 2)
        torch.testing.assert_close(
            out[:-1].double(), rows.double().sum(0), rtol=rounding, atol=4e-6
        )


@pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
def test_a_bucket_past_two_billion_elements():
    gradient = torch.zeros(2**31 + 4100, dtype=torch.bfloat16, device=DEVICE)
    gradient[-4000], gradient[-1] = 6, 8
    assert norm_and_scale(gradient, 0.5) == 10
    out = gradient.new_empty(len(gradient) // 4)
    buckets.sum_rows(gradient.view(4, -1), out)
    assert (out[-4000], out[-1], out.count_nonzero()) == (3, 4, 2)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("tokens", [(0,), (33,), (5, 3)])
def test_weight_gradients_add_up_in_fp32(dtype, tokens):
    before = random_gradient(1 + 24 * 17, torch.float32)
    total = before.clone()[1:].view(24, 17)  # a bucket's views need not be aligned
    terms = [before[1:].view(24, 17).double()]
    for microbatch in range(3):
        inputs = random_gradient((*tokens, 17), dtype, "in", microbatch)
        gradient = random_gradient((*tokens, 24), dtype, "out", microbatch)
        wgrad.add_weight_gradient(inputs, gradient, total)
        pairs = zip(gradient.flatten(0, -2).double(), inputs.flatten(0, -2).double(), strict=True)
        terms += [torch.outer(*pair) for pair in pairs]
    assert_sum(total, terms, 1)
