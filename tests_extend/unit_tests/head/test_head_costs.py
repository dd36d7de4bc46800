"""The fused head's memory and GEMMs, counted and never timed."""

import itertools
from unittest import mock

import pytest
import torch
from mega_adapt import ops
from mega_adapt.ops.head import per_token
from mega_adapt.ops.head.chunks import even_size, rows_per_chunk
from torch.utils._python_dispatch import TorchDispatchMode

from tests_extend.harness.machine import ON_GPU
from tests_extend.support.heads import (
    KERNELS,
    assert_near,
    budget,
    check_head,
    head_problem,
    leaves,
)
from tests_extend.support.reference import policy, running

aten = torch.ops.aten


class Gemms(TorchDispatchMode):
    """Counts multiplications, and notes the largest tensor made."""

    multiplications = largest = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if function.overloadpacket in (aten.mm, aten.addmm, aten.addmm_):
            left, right = [each for each in args if isinstance(each, torch.Tensor)][-2:]
            self.multiplications += left.numel() * right.size(1)
        if isinstance(result, torch.Tensor):
            self.largest = max(self.largest, result.nbytes)
        return result


def gemms(mib, reduction, ignored=slice(0), unweighted=slice(0)):
    hidden, weight, target, upstream = head_problem(1024, vocab=1008)
    target[ignored], upstream[unweighted] = -100, 0
    options = {} if reduction == "none" else {"reduction": reduction, "token_weights": upstream}
    with budget(mib), running(KERNELS), Gemms() as seen:
        loss = ops.linear_cross_entropy(*leaves(hidden, weight), target, **options)
        loss.backward(upstream if reduction == "none" else None)
    assert seen.largest <= mib * 2**20
    return seen.multiplications / (1024 * weight.numel())


def test_only_chunks_that_were_not_kept_are_projected_again():
    assert gemms(4, "none") == gemms(4, "sum") == gemms(0.5, "sum") == 3
    assert gemms(0.5, "none") == 3 + 7 / 8


def test_two_chunks_project_only_the_excess_again_and_count_no_rows():
    with mock.patch.object(
        per_token, "wanted_first", side_effect=AssertionError("the host would wait")
    ):
        assert gemms(3, "none") == gemms(3, "none", ignored=slice(512)) == 3 + 1 / 4


@pytest.mark.parametrize("tokens", [9, 13, 16])
def test_two_chunks_match_float64(kernels, tokens):
    problem = head_problem(tokens, seed=tokens)
    problem[2][::4] = -100
    with budget(0):
        check_head(kernels, problem)


def test_masked_rows_are_skipped():
    half = slice(0, None, 2)
    assert gemms(0.5, "sum", ignored=half) == gemms(0.5, "sum", unweighted=half) == 1.5
    assert gemms(0.5, "none", ignored=half) == 1.5 + 3 / 8
    assert gemms(0.5, "none", unweighted=half) == 1 + 2 / 8 + 3 * 7 / 16


def test_chunks_fit_the_budget_and_cover_the_tokens():
    weight = torch.empty(1000, 24)
    for tokens, mib in itertools.product([1, 9, 129, 1000, 4097], [0.04, 0.3, 0.5, 3.9, 100]):
        with budget(mib):
            rows = rows_per_chunk(tokens, weight, torch.float32)
        assert 0 < rows <= tokens
        assert rows * (1000 if rows == tokens else 1024) * 4 <= mib * 2**20
        assert -(-tokens // even_size(tokens, rows)) == -(-tokens // rows)


@pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
@pytest.mark.parametrize("training", [False, True])
def test_rl_scoring_of_65536_tokens_fits_the_budget(training):
    hidden, weight, target, _ = head_problem(65536, size=256, vocab=151936, dtype=torch.bfloat16)
    weight.main_grad = torch.zeros_like(weight, dtype=torch.float32)

    def score():
        with budget(512), torch.set_grad_enabled(training):
            found = ops.linear_log_probs_and_entropy(*leaves(hidden), weight, target)
        if training:
            sum(found).sum().backward()
        return [each.detach()[-64:].clone() for each in found]

    weight.requires_grad_()
    score()  # cuBLAS takes its workspace
    torch.cuda.reset_peak_memory_stats()
    resting = torch.cuda.memory_allocated()
    found = score()
    per_token = hidden.nbytes * training + 128 * len(target)
    assert torch.cuda.max_memory_allocated() - resting <= 512 * 2**20 + per_token
    wanted = policy(hidden[-64:].double() @ weight.detach().double().T, target[-64:])
    assert_near(found, wanted, torch.bfloat16)
