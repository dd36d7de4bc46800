import itertools
import pickle

import pytest
import torch
import torch.distributed as dist
from mega_adapt import ops

from tests_extend.harness.machine import ON_GPU
from tests_extend.support.reference import (
    DTYPES,
    assert_matches,
    differentiate,
    expected,
    problem,
    running,
    shard,
)
from tests_extend.unit_tests.common import DistributedTest


class TestAgainstTorch(DistributedTest):
    world_size = (1, 2, 4, 8)

    @pytest.mark.slow_when_interpreted
    @pytest.mark.slow_but("1ranks-torch", "2ranks-torch")
    def test_every_dtype_smoothing_and_inplace(self, kernels):
        # The interpreter is slow, and on the CPU torch's own fp32 gradient misses the bounds.
        tokens, ignored = (1024, 10) if ON_GPU else {"torch": (32, 10), "triton": (3, 1)}[kernels]
        precisions = [torch.float64, torch.float32] if ON_GPU else [torch.float64]
        group = dist.group.WORLD
        for dtype, smoothing in itertools.product(DTYPES, [0.0, 0.9]):
            logits, target, upstream = problem(tokens, 50264, dtype=dtype, spread=10)
            target[upstream.argsort()[:ignored]] = -100
            reference = torch.nn.CrossEntropyLoss(reduction="none", label_smoothing=smoothing)
            wanted = [
                differentiate(lambda x: reference(x, target), logits.to(p), upstream.to(p))  # noqa: B023
                for p in precisions
            ]
            for inplace in False, True:
                module = ops.CrossEntropyLoss(
                    label_smoothing=smoothing,
                    reduction="none",
                    inplace_backward=inplace,
                    process_group=group if inplace else None,
                )
                in_call = {} if inplace else {"process_group": group}
                mine = shard(logits, group).clone().requires_grad_()
                with running(kernels):
                    loss = module(mine, target, **in_call)
                    loss.backward(upstream)
                for each in wanted:
                    assert_matches((loss.detach(), mine.grad), each, group)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none", " Mean "])
def test_reductions_and_the_returned_z_loss(kernels, reduction):
    logits, target, _ = problem(6, 50)
    target[:2] = torch.tensor([3, 4])
    counted = target != 3
    weights = torch.ones(6, device=logits.device)
    if reduction.strip().lower() == "mean":
        weights /= counted.sum()
    options = {"ignore_index": 3, "label_smoothing": 0.1, "logit_scale": 0.5}
    per_token, gradient = expected(logits, target, weights, z_loss=0.01, **options)
    z_per_token = 0.01 * (logits.double() * 0.5).logsumexp(-1).square() * counted

    module = ops.CrossEntropyLoss(3, reduction, 0.1, 0.5, 0.01, False, None, True)
    with running(kernels):
        loss, z_loss = module(logits.requires_grad_(), target, precomputed_lse=None)
        loss.sum().backward()

    def reduced(values):
        return values if reduction == "none" else values @ weights.double()

    assert_matches((loss.detach(), logits.grad), (reduced(per_token), gradient))
    torch.testing.assert_close(z_loss, reduced(z_per_token).float())
    assert not z_loss.requires_grad


def test_the_mean_of_no_counted_tokens_is_zero(kernels):
    logits, target, _ = problem(3, 50)
    loss = ops.CrossEntropyLoss()(logits.requires_grad_(), target.fill_(-100))
    loss.backward()
    assert loss == 0
    assert not logits.grad.any()


def test_a_pickled_module_names_the_place_where_the_release_kept_it():
    saved = pickle.dumps(ops.CrossEntropyLoss(label_smoothing=0.1), protocol=2)
    assert b"mega_adapt.ops.loss.module" in saved
    logits, target, _ = problem(3, 50)
    wanted = torch.nn.functional.cross_entropy(logits, target, label_smoothing=0.1)
    torch.testing.assert_close(pickle.loads(saved)(logits, target), wanted)


def test_an_unknown_reduction_lists_the_valid_ones():
    with pytest.raises(ValueError, match="'mean', 'sum', 'none'"):
        ops.CrossEntropyLoss(reduction="average")


def test_a_group_in_the_place_of_precomputed_lse_is_not_dropped():
    with pytest.raises(TypeError, match="process_group by keyword"):
        ops.CrossEntropyLoss()(*problem(3, 50)[:2], object())
