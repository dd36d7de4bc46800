"""The routing kernels and the gating GEMM, against float64."""

from tests_extend.harness.machine import DEVICE, ON_GPU

# isort: split
import random

import pytest
import torch
import torch.nn.functional as F
from mega_adapt.kernels.moe import in_torch, in_triton
from mega_adapt.kernels.moe.routing_options import Routing, Statistics
from mega_adapt.ops.moe.routing import choose_experts, from_dense
from mega_adapt.ops.moe.routing_logits import fp32_logits

from tests_extend.support.reference import counting

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's, of padding
EVERYTHING = Statistics(balance=True, z=True, load=True)
KINDS = [
    Routing(3),
    Routing(3, pre_softmax=True),
    Routing(4, "sigmoid", groups=3, group_topk=2),
    Routing(3, "sqrtsoftplus"),
]


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(DEVICE)


def largest(values, count):
    """As a mask. The first wins a tie."""
    return values.argsort(dim=-1, descending=True, stable=True).argsort(-1) < count


def in_float64(logits, bias, padding, how, rows):
    """Dense weights, the three sums that have a gradient or a count, and the choice."""
    x = logits.double().flatten(0, -2)
    scores = {"softmax": x.softmax(1), "sigmoid": x.sigmoid(), "sqrtsoftplus": F.softplus(x).sqrt()}
    scores = scores[how.score]
    after = how.score == "softmax" and not how.pre_softmax
    merits = (x if after else scores).detach() + (0 if bias is None else bias)
    grouped = merits.view(len(x), how.groups, -1)
    totals = (grouped * largest(grouped, how.topk // how.group_topk)).sum(2)
    allowed = largest(totals, how.group_topk)[..., None]
    taken = largest(grouped.where(allowed, -torch.inf).flatten(1), how.topk)
    weights = scores * taken
    if after or (how.score != "softmax" and how.topk > 1):
        weights = weights / weights.sum(1, keepdim=True)
    shares = scores / scores.sum(1, keepdim=True)
    counted = 1 if padding is None else ~padding[:, None]
    each = shares, largest(shares, how.topk), x.logsumexp(1, keepdim=True) ** 2, taken
    return weights * how.scale, *((t * counted).view(-1, rows, t.size(1)).sum(0) for t in each)


def dense(decision, experts):
    empty = decision.weights.new_zeros(len(decision.chosen), experts)
    return empty.scatter(1, decision.chosen.long(), decision.weights)


def assert_as_float64(kernels, logits, bias, padding, how, rows):
    leaf = logits.clone().requires_grad_()
    names = "choose_experts", "choose_experts_backward"
    with counting({"torch": in_torch, "triton": in_triton}[kernels], names) as calls:
        decision = choose_experts(leaf, bias, padding, how, EVERYTHING._replace(rows=rows))
        found = dense(decision, logits.size(-1)), *(parts.sum(0) for parts in decision[2:])
        upstream = [randn(*found[0].shape, seed=1), randn(*found[1].shape, seed=2), 0.01]
        ours = sum((found[i] * u).sum() for i, u in zip((0, 1, 3), upstream, strict=True))
        (gradient,) = torch.autograd.grad(ours, leaf)
    assert calls == dict.fromkeys(names, 1)

    wide = logits.double().requires_grad_()
    wanted = in_float64(wide, bias, padding, how, rows)
    for result, reference in zip(found, wanted, strict=True):
        reference = reference.view_as(result).double()
        torch.testing.assert_close(result.double(), reference, rtol=1e-5, atol=1e-6)
    sum((wanted[i] * u).sum() for i, u in zip((0, 1, 3), upstream, strict=True)).backward()
    rounding = torch.finfo(logits.dtype).eps + 1e-5
    torch.testing.assert_close(gradient.double(), wide.grad, rtol=rounding, atol=2e-6)


@pytest.mark.parametrize("seed", range(12))
def test_random_options_match_float64(kernels, seed):
    draw = random.Random(seed)
    groups, size = draw.choice([(1, 5), (1, 16), (1, 130), (3, 5), (4, 8), (8, 20)])
    group_topk, rows, experts = draw.randint(1, groups), draw.randint(1, 3), groups * size
    how = KINDS[seed % 4]._replace(
        topk=draw.choice([1, 2, 5] if groups == 1 else [group_topk, 2 * group_topk + 1]),
        groups=groups,
        group_topk=group_topk,
        scale=draw.choice([1.0, 2.5]),
    )
    logits = 2 * randn(draw.choice([1, 37]), rows, experts, seed=seed)
    bias = 0.2 * randn(experts, seed=3) if how.score != "softmax" and draw.random() < 0.7 else None
    padding = randn(logits.numel() // experts, seed=4) > 0.5 if draw.random() < 0.5 else None
    assert_as_float64(kernels, logits, bias, padding, how, rows)


def test_a_token_may_be_wider_than_a_programs_tile(kernels):
    how = Routing(4, "sigmoid", groups=3, group_topk=2)
    assert_as_float64(kernels, randn(3, 1, 3 * 257), None, None, how, 1)


@pytest.mark.parametrize("kernels", ["triton"], indirect=True)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("how", KINDS, ids=str)
def test_a_tie_goes_to_the_lowest_id(kernels, how, dtype):
    logits = randn(20, 1, 12).round() + 0.0  # a GPU's topk ranks -0 below 0, as the kernel does
    assert_as_float64(kernels, logits.to(dtype), None, None, how, 1)


@pytest.mark.parametrize("how", KINDS, ids=str)
def test_logits_that_are_not_finite_choose_distinct_experts_and_spoil_no_other_token(kernels, how):
    clean = randn(8, 1, 15)
    logits = clean.clone()
    for token, value in enumerate([torch.nan, torch.inf, -torch.inf]):
        logits[token], logits[3 + token, 0, 4] = value, value
    found, wanted = (choose_experts(x, None, None, how, EVERYTHING) for x in (logits, clean))
    for ids in found.chosen.tolist():
        assert len(set(ids) & set(range(15))) == how.topk
    assert found.weights[[0, 3]].isnan().any(1).all()  # so that the NaN check still sees it
    assert torch.equal(found.weights[6:], wanted.weights[6:])


def test_the_gradient_can_be_differentiated_again(kernels):
    def twice(function, logits):
        (first,) = torch.autograd.grad(function(logits).square().sum(), logits, create_graph=True)
        return torch.autograd.grad(first.square().sum(), logits)[0]

    logits, how = randn(5, 1, 6).requires_grad_(), KINDS[3]
    found = twice(lambda x: choose_experts(x, None, None, how, Statistics()).weights, logits)
    torch.testing.assert_close(found, twice(lambda x: in_float64(x, None, None, how, 1)[0], logits))


def test_a_dense_result_keeps_a_zero_weight_and_marks_an_empty_slot():
    probs = torch.tensor([[0, 9, 0.5, 9], [9, 9, 9, 0.25], [9, 9, 9, 9]], device=DEVICE)
    probs = probs.requires_grad_()
    weights, chosen = from_dense(probs, probs < 9, 2)
    pairs = [sorted(zip(*row, strict=True)) for row in zip(chosen.tolist(), weights.tolist())]  # noqa: B905
    assert pairs == [[(0, 0), (2, 0.5)], [(-1, 0), (3, 0.25)], [(-1, 0), (-1, 0)]]
    assert torch.equal(torch.autograd.grad(weights.sum(), probs)[0], (probs < 9).float())


@pytest.mark.skipif(ON_GPU, reason="it would end the process's use of the GPU")
def test_a_dense_result_with_too_many_experts_is_an_error():
    with pytest.raises(RuntimeError, match="more than moe_router_topk"):
        from_dense(torch.ones(2, 4), torch.eye(2, 4).bool() | torch.tensor([False, True] * 2), 2)


@pytest.mark.parametrize("with_bias", [False, True])
def test_fp32_logits_and_their_gradients_are_rounded_once(with_bias):
    shapes = [(64, 3, 96), (10, 96), (10,)][: 2 + with_bias]
    leaves = [randn(*shape, seed=len(shape)).bfloat16().requires_grad_() for shape in shapes]
    wide, upstream = [x.detach().double().requires_grad_() for x in leaves], randn(64, 3, 10)
    found, wanted = fp32_logits(*leaves, *[None] * (not with_bias)), F.linear(*wide)
    assert found.dtype == torch.float32
    torch.testing.assert_close(found.double(), wanted, rtol=1e-5, atol=1e-5)
    exact = torch.autograd.grad(wanted, wide, upstream.double())
    for gradient, reference in zip(
        torch.autograd.grad(found, leaves, upstream), exact, strict=True
    ):
        # With only the upstream gradient's high half, two in five would round the other way.
        assert (gradient != reference.bfloat16()).float().mean() < 0.01


@pytest.mark.skipif(not ON_GPU, reason="it needs a GPU's memory")
def test_the_last_token_is_right_past_two_to_the_31_logits():
    logits = torch.zeros(2**24 + 5, 1, 128, dtype=torch.bfloat16, device=DEVICE)
    logits[-1, 0, [3, 100]] = 1
    decision = choose_experts(logits.requires_grad_(), None, None, Routing(2), Statistics())
    assert decision.chosen[-1].tolist() == [3, 100]
    (gradient,) = torch.autograd.grad(decision.weights[-1, 0], logits)
    assert gradient[-1, 0, [3, 100]].tolist() == [0.25, -0.25]
