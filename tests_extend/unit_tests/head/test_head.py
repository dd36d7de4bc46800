"""The fused head's values and gradients."""

import random
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from mega_adapt import ops
from mega_adapt.kernels.loss.options import Options
from mega_adapt.ops._collectives import ALL_GATHER, REDUCE_SCATTER
from mega_adapt.ops._packed import gather_texts
from mega_adapt.ops.loss import rows
from torch.utils.checkpoint import checkpoint

from tests_extend.harness.machine import DEVICE, ON_GPU
from tests_extend.support.heads import (
    KERNELS,
    assert_near,
    budget,
    check_head,
    head_problem,
    leaves,
    part,
    unfused,
)
from tests_extend.support.reference import (
    DTYPES,
    assert_same_on_all_ranks,
    expected,
    kernel_calls,
    policy,
    running,
)
from tests_extend.unit_tests.common import DistributedTest

OPTIONS = {"label_smoothing": 0.1, "logit_scale": 0.7, "softcap": 9.0, "z_loss": 1e-2}
REDUCTIONS = ["none", "sum", "mean"]


@pytest.fixture(autouse=True)
def _small_chunks_and_our_kernels(request):
    """Tests on ranks, and those that choose their kernels, assert for themselves which ran."""
    with budget(0), kernel_calls(KERNELS) as calls:
        yield
    elsewhere = "kernels" in request.fixturenames or request.cls is TestShards
    assert calls or elsewhere or request.function is test_bad_input_is_named


@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_every_keyword_over_several_chunks(kernels, reduction):
    problem = head_problem(6, 2)
    problem[2] %= 90
    problem[2][0] = -100
    check_head(kernels, problem, reduction, vocab_size=90, **OPTIONS)


@pytest.mark.parametrize("options", [{}, {**OPTIONS, "vocab_size": 100001}], ids=["plain", "all"])
def test_known_weights_on_rows_wide_enough_for_one_launch(kernels, options):
    problem = head_problem(9, size=8, vocab=100016, dtype=torch.bfloat16)
    problem[2][:4] = torch.tensor([0, 32768, 100000, -100])
    check_head(kernels, problem, "sum", **options)
    # Entry by entry too, since the label's would hide the others in a norm.
    logits, terms = problem[0] @ problem[1].T, Options(100001, 0, -100, 0.1, 0.7, 9.0, 0.01)
    if options:
        wanted = expected(logits[:4], problem[2][:4], problem[3][:4], **options)[1]
        rows.loss_and_gradient(logits[:4], problem[2][:4], problem[3][:4], terms, None)
        torch.testing.assert_close(logits[:4].double(), wanted, rtol=1e-2, atol=1e-11)


@pytest.mark.parametrize("seed", range(40))
def test_any_size_budget_and_masking(seed):
    pick = random.Random(seed)
    tokens = pick.choice([(), (0,), (1,), (9,), (16,), (7, 5), (300,)])
    problem = head_problem(*tokens, vocab=pick.choice([8, 61]), dtype=DTYPES[seed % 3], seed=seed)
    order = torch.rand(2, *tokens, generator=torch.Generator().manual_seed(seed)).to(DEVICE)
    problem[2].masked_fill_(order[0] < pick.choice([0, 0.5, 0.95, 1]), -100)
    problem[3].masked_fill_(order[1] < pick.choice([0, 0, 0.5, 1]), 0)
    with budget(pick.choice([0, 0, 0.004, 0.04, 1])):
        for reduction in REDUCTIONS:
            check_head(KERNELS, problem, reduction)


@pytest.mark.parametrize("reduction", ["sum", " Mean "])
def test_a_reduction_without_weights_is_torchs(reduction):
    hidden, weight, target, _ = head_problem(30)
    target[::3] = -100
    wanted = torch.nn.functional.cross_entropy(
        hidden @ weight.T, target, reduction=reduction.strip().lower()
    )
    for tensors in (hidden, weight), leaves(hidden, weight):
        found = ops.linear_cross_entropy(*tensors, target, reduction=reduction)
        torch.testing.assert_close(found, wanted)


def test_token_weights_may_be_negative_or_learnt():
    hidden, weight, target, shares = head_problem(30)
    shares[0] = 0
    loss, *wanted = unfused(hidden, weight, target, shares)
    for learnt in False, True:
        mine, given = leaves(hidden, weight), shares.clone().requires_grad_(learnt)
        ops.linear_cross_entropy(*mine, target, token_weights=given, reduction="sum").backward()
        assert_near([each.grad for each in mine], wanted, torch.float32)
    assert_near([given.grad], [loss], torch.float32)


@pytest.mark.parametrize("reduction", ["none", "sum"])
@pytest.mark.parametrize("main_grad", [None, torch.float32, torch.bfloat16])
def test_64_chunks_in_bf16_are_summed_in_fp32(reduction, main_grad):
    # One chunk adds 2048, then 63 add 8 each. In bf16, 2048 + 8 is 2048.
    hidden = torch.ones(512, 8, dtype=torch.bfloat16, device=DEVICE)
    hidden[8:16] = hidden[-8:] = 256
    weight = hidden.new_zeros(2, 8).requires_grad_()
    if main_grad:
        weight.main_grad = torch.zeros_like(weight, dtype=main_grad)
    target = torch.zeros(512, dtype=torch.int64, device=DEVICE)
    (ops.linear_cross_entropy(hidden, weight, target, reduction=reduction) * 2).sum().backward()
    found = weight.main_grad if main_grad else weight.grad
    assert (found[1] == torch.tensor(16 * 256 + 496.0).to(found.dtype)).all()


@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_fp16_under_a_loss_scale_keeps_small_probabilities(reduction):
    hidden, weight, target, _ = head_problem(1024, vocab=4096, dtype=torch.float16)
    upstream = torch.full_like(target, 64, dtype=torch.float32)
    wanted = unfused(hidden, weight, target % 8, upstream)[2][8:]  # no label is in these rows
    with budget(1):
        loss = ops.linear_cross_entropy(
            hidden, weight.requires_grad_(), target % 8, reduction=reduction
        )
    (loss.mean() * 2**16).backward()
    assert_near([weight.grad[8:]], [wanted], torch.float16)


@pytest.mark.parametrize("reduction", ["none", "sum"])
@pytest.mark.parametrize("mib", [0, 1])
class TestAutograd:
    def run(self, mib, reduction, hidden, weight, target):
        with budget(mib):
            return ops.linear_cross_entropy(hidden, weight, target, reduction=reduction).sum()

    def case(self):
        *problem, upstream = head_problem(20)
        return problem, unfused(*problem, torch.ones_like(upstream))[1:]

    def test_either_input_may_be_frozen(self, mib, reduction):
        for trained in 0, 1:
            problem, wanted = self.case()
            problem[trained].requires_grad_()
            self.run(mib, reduction, *problem).backward()
            assert_near([problem[trained].grad], [wanted[trained]], torch.float32)

    def test_backward_twice_adds_to_main_grad_twice(self, mib, reduction):
        (hidden, weight, target), wanted = self.case()
        weight.requires_grad_().main_grad = torch.ones_like(weight)
        loss = self.run(mib, reduction, hidden.requires_grad_(), weight, target)
        loss.backward(retain_graph=True)
        loss.backward()
        assert weight.grad is None
        assert_near([hidden.grad / 2, (weight.main_grad - 1) / 2], wanted, torch.float32)

    @pytest.mark.parametrize("reader", ["autograd.grad", "hook"])
    def test_whoever_asks_autograd_gets_the_gradient_despite_main_grad(
        self, mib, reduction, reader
    ):
        (hidden, weight, target), wanted = self.case()
        weight.requires_grad_().main_grad, seen = torch.zeros_like(weight), []
        loss = self.run(mib, reduction, hidden, weight, target)
        if reader == "hook":
            weight.register_hook(seen.append)
            loss.backward()
        else:
            seen += torch.autograd.grad(loss, weight)
        assert_near(seen, wanted[1:], torch.float32)
        assert not weight.main_grad.any()

    def test_autocast_and_strided_inputs(self, mib, reduction):
        (hidden, weight, target), wanted = self.case()
        mine = leaves(hidden.T.contiguous().T, weight.T.contiguous().T)
        with torch.autocast(DEVICE, torch.bfloat16):
            loss = self.run(mib, reduction, *mine, target.int())
        loss.backward()
        assert_near([each.grad for each in mine], wanted, torch.bfloat16)

    def test_recomputation_and_a_result_that_is_masked_in_place(self, mib, reduction):
        (*tensors, target), wanted = self.case()
        mine, function = leaves(*tensors), partial(ops.linear_cross_entropy, reduction=reduction)
        with budget(mib):
            checkpoint(function, *mine, target, use_reentrant=False).mul_(2).sum().backward()
        assert_near([each.grad / 2 for each in mine], wanted, torch.float32)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hidden": torch.zeros(4, 3).double()}, "hidden must be a float32"),
        ({"weight": torch.zeros(5, 3).half()}, "cast one, or use autocast"),
        ({"weight": torch.zeros(3, 5)}, r"weight \[vocabulary, hidden size\]"),
        ({"weight": torch.zeros(5, 3, device="meta")}, "one device"),
        ({"target": torch.zeros(8).long()}, "pass sequence_parallel=True"),
        ({"reduction": "avg"}, "reduction must be"),
        ({"token_weights": torch.ones(4)}, "needs reduction="),
        ({"token_weights": torch.ones(4, 1), "reduction": "sum"}, "target's shape"),
        ({"target": torch.tensor([0, 1, 5, 0])}, "outside the vocabulary"),
    ],
)
def test_bad_input_is_named(changes, message):
    good = {"hidden": torch.ones(4, 3), "weight": torch.ones(5, 3), "target": torch.ones(4).long()}
    with pytest.raises((TypeError, ValueError, IndexError), match=message):
        ops.linear_cross_entropy(**good | changes)


@pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
@pytest.mark.parametrize("reduction", ["none", "sum"])
def test_a_cuda_graph_replays_with_other_rows_masked(reduction):
    hidden, weight, target, upstream = head_problem(40, dtype=torch.bfloat16)
    target[5:] = -100

    def step():
        mine = leaves(hidden, weight)
        loss = ops.linear_cross_entropy(*mine, target, reduction=reduction).sum()
        return loss, *torch.autograd.grad(loss, mine)

    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        step()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        found = step()
    target.copy_(head_problem(40, seed=1)[2])[:3] = -100
    graph.replay()
    loss, *gradients = unfused(hidden, weight, target, torch.ones_like(upstream))
    assert_near(found, [loss.sum(), *gradients], torch.bfloat16)


@pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_the_same_bits_twice_without_draining_the_stream(reduction):
    hidden, weight, target, _ = head_problem(3000, size=64, vocab=100016, dtype=torch.bfloat16)
    target[::3] = -100

    def step():
        mine = leaves(hidden, weight)
        loss = ops.linear_cross_entropy(*mine, target, reduction=reduction)
        return loss, *torch.autograd.grad(loss.sum(), mine)

    with budget(100):
        first = step()
        torch.cuda.set_sync_debug_mode("error")
        try:
            second = step()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert all(map(torch.equal, first, second))


class TestShards(DistributedTest):
    world_size = (2, 3)

    def test_the_loss_with_and_without_sequence_parallelism(self):
        group, problem = dist.group.WORLD, head_problem(12, 3)
        problem[2][::2, 1:] = -100
        for mib in 0, 1:
            for reduction in "none", "mean":
                for split in False, True:
                    with budget(mib):
                        found = check_head(KERNELS, problem, reduction, group, split, **OPTIONS)
                    assert_same_on_all_ranks(found[0].view(-1), group)

    def test_log_probs_and_entropy(self):
        group, (hidden, weight, target, upstream) = dist.group.WORLD, head_problem(12, 3)
        target[0] = -100
        upstreams = upstream.clone(), upstream.cos()
        upstreams[0][1:5] = upstreams[1][3:7] = 0
        each_own = upstream.abs() + 0.5
        for mib, split, t in (0, None, 0.6), (0, group, each_own), (1, group, each_own):
            exact = leaves(hidden.double(), weight.double())
            wanted = policy(exact[0] @ exact[1].T, target, temperature=t)
            torch.autograd.backward(wanted, [each.double() for each in upstreams])
            mine = leaves(part(hidden, split), part(weight, group))
            with budget(mib), running(KERNELS):
                found = ops.linear_log_probs_and_entropy(
                    *mine, target, group=group, sequence_parallel=bool(split), temperature=t
                )
                torch.autograd.backward(found, upstreams)
            gradients = part(exact[0].grad, split), part(exact[1].grad, group)
            assert_near([*found, mine[0].grad, mine[1].grad], [*wanted, *gradients], torch.float32)

    @pytest.mark.parametrize("reduction", ["none", "sum"])
    def test_ranks_that_mask_other_rows_do_not_hang(self, reduction):
        group, (hidden, weight, target, _) = dist.group.WORLD, head_problem(40)
        target[: 15 * group.rank()] = -100
        mine = leaves(hidden, part(weight, group))
        with budget(0), running(KERNELS):
            loss = ops.linear_cross_entropy(*mine, target, group=group, reduction=reduction)
            loss.sum().backward()
        assert_same_on_all_ranks(mine[0].grad, group)

    def test_a_group_that_only_torchs_functions_can_look_into(self):
        group, problem, handle = dist.group.WORLD, head_problem(12, 3), object()

        def unwrapping(function):
            def call(*args, **kwargs):
                args = [group if each is handle else each for each in args]
                return function(*args, **kwargs | ({"group": group} if "group" in kwargs else {}))

            return call

        def ours(*tensors, **options):
            return ops.linear_cross_entropy(*tensors, **options | {"group": handle})

        names = (
            "get_rank",
            "get_world_size",
            "get_backend",
            "all_reduce",
            ALL_GATHER,
            REDUCE_SCATTER,
        )
        with (
            budget(0),
            mock.patch.multiple(dist, **{n: unwrapping(getattr(dist, n)) for n in names}),
        ):
            for reduction, split in ("none", True), ("mean", False):
                check_head(KERNELS, problem, reduction, group, split, ours)
            assert gather_texts("same", handle) == ["same"]

    def test_a_weight_that_one_rank_alone_trains(self):
        group, (hidden, weight, target, upstream) = dist.group.WORLD, head_problem(40)
        mine = part(weight, group).detach().requires_grad_(group.rank() == 0)
        with budget(0), running(KERNELS):
            total = ops.linear_cross_entropy(hidden, mine, target, group=group, reduction="sum")
        loss, _, of_weight = unfused(hidden, weight, target, torch.ones_like(upstream))
        assert_near([total], [loss.sum()], torch.float32)
        if mine.requires_grad:
            assert_near(torch.autograd.grad(total, mine), [part(of_weight, group)], torch.float32)

    @pytest.mark.skipif(ON_GPU, reason="on a GPU it is a device-side assertion")
    def test_uneven_shards_raise_on_every_rank_whatever_path_each_takes(self):
        hidden, weight, target, _ = head_problem(40, vocab=8 + 200 * dist.get_rank())
        with budget(0.01), pytest.raises(ValueError, match="different widths"):
            ops.linear_cross_entropy(
                *leaves(hidden, weight), target % 8, group=dist.group.WORLD, reduction="sum"
            )
