"""The head with the loss in its GEMM's epilogue."""

import random
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import triton
from mega_adapt import ops
from mega_adapt.kernels.head import backward, in_triton
from mega_adapt.kernels.loss.options import PEAK, PICKED, Options
from mega_adapt.ops.head import fused
from mega_adapt.ops.head.linear import head_for
from mega_adapt.ops.head.per_token import PerToken
from mega_adapt.ops.linear.wgrad import add_weight_gradient
from mega_adapt.ops.rl.policy import from_hidden
from packaging.version import Version

from tests_extend.harness.machine import DEVICE, ON_GPU
from tests_extend.support.fused_heads import assert_each_row_near, exact_problem, fusing, in_float64
from tests_extend.support.heads import KERNELS, budget, check_head, head_problem, leaves, part
from tests_extend.support.reference import LOSS_TOLERANCE, assert_same_on_all_ranks, policy
from tests_extend.unit_tests.common import DistributedTest

needs_gpu = pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
BF16, FP16 = torch.bfloat16, torch.float16
TERMS = {"logit_scale": 0.7, "z_loss": 1e-2}


def losses_of(logits, target, logit_scale=1.0, z_loss=0.0, vocab_size=None):
    x = logits[:, :vocab_size] * logit_scale
    losses = torch.nn.functional.cross_entropy(x, target, reduction="none")
    return [losses + z_loss * x.logsumexp(-1).square() * (target >= 0)]


def check(kernels, problem, call, group=None, split=False, chosen=True, ours=None, **options):
    """`call` is a reduction or "entropy". Returns the results and the calls of the kernels."""
    hidden, weight, target, upstream = problem
    upstreams = [upstream, upstream.cos()] if call == "entropy" else [upstream]
    reference = partial(policy if call == "entropy" else losses_of, target=target, **options)
    wanted, of_hidden, of_weight = in_float64(hidden, weight, reference, upstreams)
    mine = leaves(part(hidden, group if split else None), part(weight, group))
    mine[1].main_grad = torch.zeros_like(mine[1], dtype=torch.float32)
    options |= {"group": group, "sequence_parallel": split}
    if call == "sum":
        options |= {"reduction": "sum", "token_weights": upstream}
        wanted, upstreams = [(wanted[0] * upstream).sum()], [None]
    function = ops.linear_log_probs_and_entropy if call == "entropy" else ops.linear_cross_entropy
    with fusing(kernels, chosen) as calls:
        found = (ours or function)(*mine, target, **options)
        found = list(found) if call == "entropy" else [found]
        torch.autograd.backward(found, upstreams)
    assert bool(calls["statistics"]) == chosen
    # A sum of both signs may cancel.
    tolerance = LOSS_TOLERANCE | ({"atol": 1e-6 * upstream.abs().sum()} if call == "sum" else {})
    torch.testing.assert_close([each.double() for each in found], wanted, **tolerance)
    # Forming p - 1 in fp32 costs 1e-7, and fp16 loses what is below that.
    floor = 1e-6 * float(weight.double().norm(dim=-1).max())
    if group is None:
        assert_each_row_near(mine[0].grad, of_hidden, hidden.dtype, floor=floor)
    else:  # each rank's part is rounded, and then each sum
        exact = part(of_hidden.exact, group if split else None)
        assert (mine[0].grad - exact).norm() <= torch.finfo(hidden.dtype).eps * exact.norm()
    floor = torch.full_like(of_weight.terms, 1e-30 if hidden.dtype == BF16 else 1e-5)
    floor[target[target >= 0]] = 1e-6 * float(hidden.double().norm())
    rows = part(torch.arange(len(weight), device=weight.device), group)
    assert_each_row_near(mine[1].main_grad, of_weight, hidden.dtype, rows, floor[rows])
    return [*found, mine[0].grad, mine[1].main_grad], calls


@pytest.mark.parametrize(
    ("call", "dtype", "mib", "expected"),
    [
        ("none", BF16, 1, {"statistics": 1, "factors": 1}),
        ("none", BF16, 0, {"statistics": 4, "factors": 1, "gradient": 2}),
        ("sum", BF16, 0, {"statistics": 3, "factors": 3}),
        ("sum", FP16, 0, {"statistics": 4, "gradient": 2}),
        ("entropy", BF16, 0, {"statistics": 4, "gradient": 2}),
    ],
)
def test_every_keyword_and_which_kernels_run(kernels, call, dtype, mib, expected):
    problem = exact_problem(24, dtype=dtype)
    problem[2] %= 250  # the second tile of columns is all padding
    problem[2][:3] = torch.tensor([-100, 0, 249])
    options = {"temperature": problem[3].abs() + 0.5} if call == "entropy" else TERMS
    with budget(mib):
        _, calls = check(kernels, problem, call, vocab_size=250, **{"logit_scale": 0.7} | options)
    assert calls == expected


@pytest.mark.parametrize(("chosen", "mib"), [(True, 0), (True, 1), (False, 0), (False, 1)])
def test_logits_may_stay_unrounded_as_in_verls_fused_head(kernels, chosen, mib):
    hidden, weight, target, upstream = exact_problem(24, spread=10.0)
    upstreams, reference = [upstream, upstream.cos()], partial(policy, target=target)
    wanted, of_hidden, of_weight = in_float64(hidden, weight, reference, upstreams, rounded=False)
    hidden, weight = leaves(hidden, weight)
    weight.main_grad = torch.zeros_like(weight, dtype=torch.float32)
    with budget(mib), fusing(kernels, chosen) as calls:
        found = from_hidden(hidden, weight, target, None, 1.0, rounded=False)
        torch.autograd.backward(found, upstreams)
    assert bool(calls["gradient"]) == chosen
    torch.testing.assert_close([each.double() for each in found], wanted, **LOSS_TOLERANCE)
    assert_each_row_near(hidden.grad, of_hidden, BF16, floor=1e-5)
    assert_each_row_near(weight.main_grad, of_weight, BF16, floor=1e-5)


@pytest.mark.parametrize("call", ["none", "entropy"])
def test_a_long_backward_takes_the_vocabulary_in_slabs(kernels, call):
    problem = exact_problem(40, size=8, vocab=520)
    problem[2] %= 500
    problem[2][:3] = torch.tensor([-100, 0, 499])
    with (
        budget(0),
        mock.patch.object(fused, "add_weight_gradient", wraps=add_weight_gradient) as add,
    ):
        check(kernels, problem, call, vocab_size=500)
    assert [len(each.args[0]) for each in add.call_args_list] == [31, 104] * 5


@pytest.mark.slow_when_interpreted
@pytest.mark.parametrize("seed", range(12))
def test_any_size_budget_and_masking(kernels, seed):
    pick = random.Random(seed)
    sizes = [pick.choice(each) for each in ([1, 13, 129, 300], [8, 72], [8, 256, 520])]
    problem = exact_problem(*sizes, dtype=FP16 if seed % 4 == 3 else BF16, seed=seed)
    order = torch.rand(2, sizes[0], generator=torch.Generator().manual_seed(seed))
    problem[2][order[0] < pick.choice([0, 0.5, 1])] = -100
    problem[3][order[1] < pick.choice([0, 0.5])] = 0
    with budget(pick.choice([0.03, 0.16, 9])):
        check(kernels, problem, ["none", "sum", "entropy"][seed % 3])


@pytest.mark.parametrize("kernels", ["triton"], indirect=True)
@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_logits_round_as_stocks_do_at_ties_and_powers_of_two(kernels, dtype):
    """Each logit is the sum of three terms, which lies on, or a hair from, a value or a tie."""
    eps, steps = torch.finfo(dtype).eps, torch.arange(-8.0, 8)
    hidden = torch.zeros(4, 72)
    hidden[:, :3] = torch.tensor([[4.0], [-4], [32], [0.5]]) * torch.tensor([1, eps / 4, 2**-12])
    weight = torch.zeros(256, 72)
    weight[:, 0], weight[:, 1:3] = 1, torch.cartesian_prod(-8 - steps, steps * 2**-12)
    hidden, weight = (each.to(DEVICE, dtype) for each in (hidden, weight))
    logits, target = hidden.new_empty(4, 256), torch.zeros(4, dtype=torch.int64, device=DEVICE)
    with fusing(kernels):
        options = Options(256, 0, -100, *[None] * 4)
        in_triton.statistics(hidden, weight, target, None, options, logits, False)
    assert torch.equal(logits, (hidden.double() @ weight.double().T).float().to(dtype))


def hard_problem(kind, vocab=296):
    hidden, weight, target, upstream = exact_problem(
        12, vocab=vocab, spread=12 if kind == "peaked" else 3
    )
    if kind == "peaked":  # and most labels are the peak, so their p - 1 cancels
        target[2:] = (hidden.float() @ weight.float().T).argmax(-1)[2:]
    elif kind == "shifted":
        weight[:, 0], hidden[:, 0] = 8, torch.linspace(-40, 40, 12).round()
    else:  # one logit, which is no row's label, is far above the rest in one row
        target[target == 5], weight[:, 0], hidden[:, 0] = 6, 0, 0
        weight[5, 0], hidden[3, 0] = 8, {"within reach": 8, "out of reach": 32}[kind]
    return hidden, weight, target, upstream


@pytest.mark.parametrize("kind", ["peaked", "shifted", "within reach", "out of reach"])
def test_exponentials_keep_their_precision_or_are_made_again(kernels, kind):
    with mock.patch.object(backward, "_project", wraps=backward._project) as project, budget(1):
        _, calls = check(kernels, hard_problem(kind), "none")
    assert calls == {"statistics": 1, "factors": 1}
    if kernels == "triton":
        assert project.call_args.args[2][-1].item() == (kind == "out of reach")


def test_each_rows_gradient_sums_to_zero(kernels):
    """Logits near 100, whose sums round: the two GEMMs would differ by 0.5 if they differed."""
    hidden, weight, _, upstream = head_problem(24, size=72, vocab=296, dtype=BF16)
    hidden[:, 0], weight[:, 0] = 100, 1  # so this column of hidden's gradient is that sum
    target = (hidden.float() @ weight.float().T).argmax(-1)
    with budget(0), fusing(kernels) as calls:
        ops.linear_cross_entropy(hidden.requires_grad_(), weight, target).backward(upstream)
    assert (calls["factors"], calls["gradient"]) == (1, 2)
    assert (hidden.grad[:, 0].abs() <= torch.finfo(BF16).eps * upstream.abs()).all()


def test_a_z_loss_that_cancels_the_probabilities(kernels):
    """1 + 2 * z_loss * logsumexp is 0, and the label's entry cannot be divided by that."""
    hidden, weight, target, upstream = exact_problem(4)
    hidden[0], weight[:, 0] = 0, 64
    hidden[:, 0], weight[7, 0] = torch.tensor([-2.0, 0, 0, 0]), 1
    with budget(1):
        check(kernels, (hidden, weight, target, upstream), "none", z_loss=0.25)


@pytest.mark.parametrize("reduction", ["none", "sum"])
def test_nan_stays_in_an_ignored_row_and_spreads_from_a_counted_one(kernels, reduction):
    hidden, weight, target, _ = exact_problem(12)
    hidden[[1, 2, 10]], target[[1, 10]] = torch.nan, -100
    with budget(0), fusing(kernels) as calls:
        loss = ops.linear_cross_entropy(
            hidden.requires_grad_(), weight, target, reduction=reduction
        )
        loss.backward(torch.ones_like(loss))
    assert calls["factors"]
    assert loss.isnan().sum() == 1
    assert hidden.grad.isnan().any(-1).nonzero().tolist() == [[2]]
    assert not hidden.grad[[1, 10]].any()


def test_scoring_stores_no_logits_and_has_trainings_bits(kernels):
    hidden, weight, target, _ = head_problem(20, size=72, vocab=296, dtype=BF16)
    with fusing(kernels) as calls:
        trained = ops.linear_log_probs_and_entropy(*leaves(hidden, weight), target)
        with budget(0), mock.patch.object(fused.FusedProjection, "space", None):
            scored = ops.linear_log_probs_and_entropy(hidden, weight, target)
    assert calls == {"statistics": 5}
    assert all(map(torch.equal, scored, trained))


def test_backward_twice_reads_the_same_exponentials(kernels):
    hidden, weight, target, upstream = exact_problem(12)
    with budget(0), fusing(kernels) as calls:
        loss = ops.linear_cross_entropy(*(mine := leaves(hidden, weight)), target)
        first = torch.autograd.grad(loss, mine, upstream, retain_graph=True)
        second = torch.autograd.grad(loss, mine, upstream)
    assert calls == {"statistics": 2, "factors": 1, "gradient": 2}
    assert all(map(torch.equal, first, second))


def test_megatrons_call_ignores_every_negative_label(kernels):
    def ours(hidden, weight, target, **_):
        head = head_for(hidden, weight, target, Options(296, 0, *[None] * 5), None, False)
        return PerToken.apply(hidden, weight, target.where(target >= 0, -1), None, head)

    problem = exact_problem(12)
    problem[2][::5] = -100
    with budget(0):
        check(kernels, problem, "none", ours=ours)


def test_strided_hidden_states_and_labels_in_int32(kernels):
    hidden, weight, target, upstream = exact_problem(12)
    problem = torch.cat([hidden, hidden], 1)[:, 1:73], weight, target, upstream[:1].expand(12)

    def ours(hidden, weight, target, **options):
        return ops.linear_cross_entropy(hidden, weight, target.int(), **options)

    with budget(0):
        check(kernels, problem, "none", ours=ours)


@pytest.mark.parametrize(
    "case", ["softcap", "smoothing", "fp32", "odd hidden size", "odd vocabulary", "odd address"]
)
def test_what_the_kernels_lack_goes_through_cublas(case):
    size, vocab = 16 + (case == "odd hidden size"), 96 + (case == "odd vocabulary")
    problem = head_problem(
        20, size=size, vocab=vocab, dtype=torch.float32 if case == "fp32" else BF16
    )
    if case == "odd address":
        problem[1] = problem[1].new_empty(vocab * size + 1)[1:].view(vocab, size).copy_(problem[1])
    options = {"softcap": {"softcap": 3.0}, "smoothing": {"label_smoothing": 0.1}}.get(case, {})
    with budget(0), fusing(KERNELS) as calls:
        for reduction in "none", "sum":
            check_head(KERNELS, problem, reduction, **options)
    assert not calls


@pytest.mark.skipif(ON_GPU, reason="on a GPU it is a device-side assertion")
def test_a_bad_label_or_temperature_is_named(kernels):
    hidden, weight, target, upstream = exact_problem(4)
    with fusing(kernels) as calls:
        with pytest.raises(IndexError, match="outside the vocabulary"):
            ops.linear_cross_entropy(hidden, weight, target + 296)
        with pytest.raises(ValueError, match="temperature must be positive"):
            ops.linear_log_probs_and_entropy(hidden, weight, target, temperature=0 * upstream)
    assert calls["statistics"] == 2


@pytest.mark.parametrize(("call", "mib"), [("none", 1), ("none", 0), ("sum", 0)])
def test_it_compiles_whole(call, mib):
    torch.compiler.reset()
    backend = "inductor" if ON_GPU else "aot_eager"
    ours = torch.compile(ops.linear_cross_entropy, fullgraph=True, backend=backend)
    with budget(mib):
        check(KERNELS, exact_problem(24), call, ours=ours)


@pytest.mark.parametrize(
    ("tokens", "chunk", "size", "width", "chosen"),
    [
        (16384, 3456, 1024, 151936, True),
        (8192, 1920, 4096, 128256, True),
        (2048, 2048, 1024, 151936, False),
        (16384, 384, 1024, 151936, False),
        (8192, 8192, 8192, 151936, False),
        (65536, 65536, 4096, 16032, False),
    ],
)
def test_the_rule(tokens, chunk, size, width, chosen):
    weight = torch.empty(1, device=DEVICE).expand(width, size)
    on_hopper = ON_GPU and torch.cuda.get_device_capability() == (9, 0)
    tuned = on_hopper and Version(triton.__version__) >= Version("3.6")
    assert fused.is_faster(tokens, chunk, weight) == (chosen and tuned)
    with mock.patch.object(fused, "_is_tuned_for", return_value=True):
        assert fused.is_faster(tokens, chunk, weight) == chosen


class TestShards(DistributedTest):
    world_size = 2

    @pytest.mark.slow_when_interpreted
    def test_ranks_may_take_either_gemm(self, kernels):
        group, problem = dist.group.WORLD, exact_problem(24, vocab=2 * 296)
        problem[2] %= 300  # the second shard has four real columns
        problem[2][:3] = torch.tensor([-100, 296, 299])
        for call, split, chosen in [
            ("none", True, True),
            ("sum", False, True),
            ("sum", True, group.rank() == 0),
            ("entropy", False, group.rank() == 1),
        ]:
            options = {"temperature": 0.6} if call == "entropy" else TERMS
            with budget(0):
                found, _ = check(
                    kernels, problem, call, group, split, chosen, vocab_size=300, **options
                )
            assert_same_on_all_ranks(found[0].view(-1), group)
        with budget(0):  # the far peak is on one shard, and then the other is all padding
            check(kernels, hard_problem("out of reach", 592), "sum", group)
            problem[2][1:] %= 290
            check(kernels, problem, "sum", group, vocab_size=290)


@needs_gpu
@pytest.mark.parametrize(("size", "dtype"), [(1024, BF16), (1000, FP16)])
def test_every_kernel_makes_the_same_logits(size, dtype):
    """On values whose sums round. A label's logit that is one bit off would spoil a small loss."""
    hidden, weight, _, _ = head_problem(8000, size=size, vocab=4008, dtype=dtype)
    logits, options = hidden.new_empty(8000, 4008), Options(4008, 0, -100, *[None] * 4)
    target = (hidden @ weight.T).argmax(-1)
    found, _ = in_triton.statistics(hidden, weight, target, None, options, logits, False)
    assert torch.equal(found[:, PICKED], logits.gather(1, target[:, None])[:, 0].float())
    assert torch.equal(found[:, PEAK], logits.amax(-1).float())
    exact = (hidden.double() @ weight.double().T).to(dtype)
    assert (logits != exact).float().mean() < 0.01


@needs_gpu
@pytest.mark.parametrize("call", ["none", "sum", "entropy"])
def test_a_real_size_has_the_same_bits_twice(call):
    problem = exact_problem(2500, size=1024, vocab=50304)
    problem[2][::7] = -100
    with budget(100):
        first, second = (check("triton", problem, call)[0] for _ in range(2))
    assert all(map(torch.equal, first, second))


@needs_gpu
@pytest.mark.parametrize("mib", [4500, 9000])
def test_offsets_past_2_to_the_31(mib):
    """With the smaller budget, it is the second GEMM that writes so far."""
    tokens = 15000 if mib == 9000 else 30000
    hidden, weight, target, upstream = exact_problem(tokens, vocab=151936)
    with budget(mib), fusing("triton") as calls:
        loss = ops.linear_cross_entropy(hidden.requires_grad_(), weight, target)
        loss.backward(upstream)
    assert (calls["factors"], calls["gradient"]) == (1, mib == 4500)
    rows = slice(14300, 14400)
    reference = partial(losses_of, target=target[rows])
    wanted, of_hidden, _ = in_float64(hidden[rows], weight, reference, [upstream[rows]])
    torch.testing.assert_close(loss[rows].double(), wanted[0], **LOSS_TOLERANCE)
    assert_each_row_near(hidden.grad[rows], of_hidden, BF16)


@needs_gpu
@pytest.mark.parametrize("reduction", ["none", "sum"])
def test_a_cuda_graph_replays_with_a_peak_out_of_reach(reduction):
    hidden, weight, target, _ = hard_problem("within reach")

    def step():
        mine = leaves(hidden, weight)
        loss = ops.linear_cross_entropy(*mine, target, reduction=reduction).sum()
        return loss, *torch.autograd.grad(loss, mine)

    with budget(0), fusing("triton") as calls:
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda.synchronize()
            step()
        torch.cuda.synchronize()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
            found = step()
        hidden[[3, 11], 0] = 32
        graph.replay()
        assert calls["factors"]
        assert all(map(torch.equal, found, step()))
    assert found[1].isfinite().all()
