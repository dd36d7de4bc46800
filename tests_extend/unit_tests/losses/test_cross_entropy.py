"""Values and gradients of the unsharded loss."""

import itertools
import random

import pytest
import torch
from mega_adapt import ops

from tests_extend.harness.machine import DEVICE, ON_GPU
from tests_extend.support.reference import (
    DTYPES,
    assert_gradient_matches,
    assert_matches,
    check,
    differentiate,
    expected,
    problem,
    running,
)

# The interpreter's numpy warns of the infinities that the kernels are meant to meet.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

INF = float("inf")
EVERY_OPTION = {
    "ignore_index": 7,
    "label_smoothing": 0.2,
    "logit_scale": 0.7,
    "softcap": 9.0,
    "z_loss": 1e-2,
    "vocab_size": 4500,
}


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("option", [None, *EVERY_OPTION, "all"])
def test_each_keyword_matches_float64(kernels, dtype, option):
    options = {k: v for k, v in EVERY_OPTION.items() if option in (k, "all")}
    logits, target, upstream = problem(5, 4608, dtype=dtype)
    target %= 4500
    target[1] = 7
    check(kernels, logits, target, upstream, **options)


@pytest.mark.parametrize("seed", range(12))
def test_random_shapes_and_keywords(kernels, seed):
    draw = random.Random(seed)
    vocab_size = draw.choice([1, 2, 31, 1000, 4097, 9001])
    leading = [draw.randint(1, 3) for _ in range(draw.randint(0, 3))]
    padded = vocab_size + draw.choice([0, 0, 5, 5000])
    logits, target, upstream = problem(*leading, padded, dtype=draw.choice(DTYPES), seed=seed)
    target = (target % vocab_size).masked_fill(upstream > 1, -100)
    options = {
        "label_smoothing": draw.choice([0, draw.random(), 1]),
        "logit_scale": draw.choice([1, draw.uniform(0.3, 1.5)]),
        "softcap": draw.choice([None, 5, 1e4]),
        "z_loss": draw.choice([0, 1e-3]),
        "inplace_backward": draw.random() < 0.5,
    }
    target = target.to(draw.choice([torch.int32, torch.int64]))
    check(kernels, logits, target, upstream, vocab_size=vocab_size, **options)


LAYOUTS = {
    "transposed leading": lambda x: x.transpose(0, 1).contiguous().transpose(0, 1),
    "transposed vocabulary": lambda x: x.mT.contiguous().mT,
    "column slice": lambda x: torch.cat([x, x, x], -1)[..., 33:66],
    "2-D column slice": lambda x: torch.cat([x, x], -1)[0, :, 33:],
    "every other column": lambda x: x.repeat_interleave(2, -1)[..., ::2],
    "shifted sequence": lambda x: x[:, :-1],
    "4-D slice": lambda x: x.view(2, 2, 3, 33)[:, :, 1:],
    "expanded": lambda x: x[:1].expand(4, 3, 33),
    "overlapping windows": lambda x: x.flatten()[:40].unfold(0, 33, 1),
}


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_strides_act_as_a_contiguous_copy(kernels, layout, inplace):
    logits = LAYOUTS[layout](problem(4, 3, 33)[0])
    assert not logits.is_contiguous()
    _, target, upstream = (torch.stack([t, t], -1)[..., 0] for t in problem(*logits.shape))
    check(kernels, logits, target, upstream, inplace_backward=inplace)


def test_no_tokens(kernels):
    loss, gradient = check(kernels, *problem(0, 3, 17))
    assert (loss.shape, gradient.shape) == ((0, 3), (0, 3, 17))


def test_a_masked_first_token_leaves_the_others_their_own_gradient(kernels):
    logits, target, upstream = problem(4, 50)
    upstream[0] = 0
    _, gradient = check(kernels, logits, target, upstream)
    assert gradient.any(-1).tolist() == [False, True, True, True]


@pytest.mark.parametrize("rows", [[1, 3], [0, 1, 2, 3]], ids=["some", "all"])
def test_ignored_rows_are_exactly_zero_whatever_they_hold(kernels, rows):
    logits, target, upstream = problem(4, 50)
    target[rows] = -100
    wanted = expected(logits, target, upstream, label_smoothing=0.1, z_loss=0.1)
    logits[1], logits[3], upstream[1] = float("nan"), -INF, INF
    with running(kernels):
        loss, gradient = differentiate(
            lambda x: ops.cross_entropy(x, target, label_smoothing=0.1, z_loss=0.1),
            logits,
            upstream,
        )
    assert_matches((loss, gradient), wanted)
    assert not loss[rows].any()
    assert not gradient[rows].any()


@pytest.mark.parametrize("softcap", [None, 30.0])
def test_lanes_past_the_end_of_a_row_add_nothing(kernels, softcap):
    logits, target, upstream = problem(2, 129920, spread=0.1)
    check(kernels, logits - 20, target, upstream, softcap=softcap)


def test_softcap_does_not_revive_lanes_past_the_end_of_a_row(kernels):
    check(kernels, *problem(3, 4100), softcap=1.0, label_smoothing=0.1)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("label_smoothing", [0.0, 0.1])
def test_masked_entries(kernels, dtype, label_smoothing):
    logits, target, upstream = problem(4, 9000, dtype=dtype)
    logits[0, :8500] = logits[1, 100:] = logits[2, ::2] = logits[3, 5] = -INF
    target[:] = torch.tensor([8999, 3, 1, 5])
    loss, _ = check(kernels, logits, target, upstream, label_smoothing=label_smoothing)
    assert loss[3] == INF


@pytest.mark.parametrize("label_smoothing", [0.0, 0.1])
@pytest.mark.parametrize(("offset", "spread"), [(1e6, 3), (-1e6, 3), (0, 1e30), (-3e38, 1e36)])
def test_extreme_magnitudes(kernels, offset, spread, label_smoothing):
    logits, target, upstream = problem(3, 5000, spread=spread)
    target[0] = logits[0].argmax()
    check(kernels, logits + offset, target, upstream, label_smoothing=label_smoothing)


def test_huge_logits_under_a_scale_that_rounds(kernels):
    check(kernels, *problem(8, 300, spread=1e30), logit_scale=0.3)


@pytest.mark.parametrize("poison", [float("nan"), INF])
def test_an_overflow_reaches_the_loss_scaler(kernels, poison):
    logits, target, upstream = problem(2, 5000, dtype=torch.float16)
    logits[0, 4321] = poison
    with running(kernels):
        loss, gradient = differentiate(lambda x: ops.cross_entropy(x, target), logits, upstream)
    assert loss.isfinite().tolist() == gradient.isfinite().all(-1).tolist() == [False, True]


def test_small_probabilities_keep_their_gradient_under_an_fp16_loss_scale(kernels):
    logits = torch.full((1, 64), -20.0, dtype=torch.float16, device=DEVICE)
    logits[0, :2] = 0
    target, upstream = logits.new_zeros(1, dtype=torch.long), torch.tensor([2.0**16], device=DEVICE)
    _, gradient = check(kernels, logits, target, upstream)
    assert gradient[0, 5].item() == pytest.approx(2**15 * 2.0611536e-9, rel=2e-3)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_the_comparison_notices_faults_in_small_entries(dtype):
    wanted = expected(*problem(4, 5000, dtype=dtype))[1]
    assert_gradient_matches(wanted.to(dtype), wanted)
    for factor in 0, 1.5:
        with pytest.raises(AssertionError, match="entries are off"):
            assert_gradient_matches(
                wanted.where(wanted.abs() > 9e-7, wanted * factor).to(dtype), wanted
            )


def test_a_second_run_gives_the_same_bits(kernels):
    inputs = problem(6, 9000, dtype=torch.bfloat16)
    first, second = (check(kernels, *inputs, label_smoothing=0.1) for _ in range(2))
    assert all(map(torch.equal, first, second))


@pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
@pytest.mark.parametrize("inplace", [False, True])
def test_rows_past_two_billion_elements(inplace):
    logits = torch.randn(16385, 131072, dtype=torch.bfloat16, device="cuda")
    target = torch.randint(131072, (16385,), device="cuda")
    upstream = torch.randn(16385, device="cuda")
    wanted = expected(logits[-2:], target[-2:], upstream[-2:])
    loss, gradient = differentiate(
        lambda x: ops.cross_entropy(x, target, inplace_backward=inplace), logits, upstream
    )
    assert_matches((loss[-2:], gradient[-2:]), wanted)
    torch.testing.assert_close(gradient[-2:].double(), wanted[1], rtol=1e-2, atol=0)


def test_a_remembered_launch_is_not_reused_for_other_types_or_alignments(kernels):
    for dtype, offset, label_type, _ in itertools.product(
        [torch.bfloat16, torch.float16], [0, 1], [torch.int64, torch.int32], range(2)
    ):
        logits, target, upstream = problem(3, 64, dtype=dtype)
        shifted = logits.new_empty(3 * 64 + offset)[offset:].view(3, 64).copy_(logits)
        check(kernels, shifted, target.to(label_type), upstream)
