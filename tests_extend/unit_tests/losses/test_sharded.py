"""The loss over a vocabulary that is split across ranks."""

import ctypes
import os
from functools import partial

import pytest
import torch
import torch.distributed as dist
from mega_adapt import ops

from tests_extend.harness.machine import ON_GPU
from tests_extend.support.reference import DTYPES, assert_same_on_all_ranks, check, problem, shard
from tests_extend.unit_tests.common import DistributedTest


def collectives(function):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        result = function()
    return result, [event.name for event in profile.events() if event.name.startswith("c10d::")]


class TestAnyGroupSize(DistributedTest):
    world_size = (1, 2, 3)

    @pytest.mark.slow_when_interpreted
    def test_every_keyword_matches_float64_with_the_same_bits_on_every_rank(self, kernels):
        group = dist.group.WORLD
        options = {"label_smoothing": 0.1, "logit_scale": 0.7, "softcap": 9.0, "z_loss": 1e-2}
        for seed, dtype in enumerate(DTYPES):
            logits, target, upstream = problem(2, 4, 600, dtype=dtype, seed=seed)
            target[0] = torch.tensor([0, 299, 300, -100])
            target[1] = torch.tensor([199, 200, 400, 599])
            for chosen in {}, options:
                first = check(kernels, logits, target, upstream, group, **chosen)
                second = check(kernels, logits, target, upstream, group, **chosen)
                assert all(map(torch.equal, first, second))
                assert_same_on_all_ranks(first[0], group)
        check(kernels, *problem(600), group)
        check(kernels, *problem(0, 600), group)

    def test_one_collective_in_forward_and_none_in_backward_or_alone(self, kernels):
        logits, target, upstream = problem(4, 60)
        mine = shard(logits, dist.group.WORLD).requires_grad_()
        loss, forward = collectives(
            lambda: ops.cross_entropy(mine, target, group=dist.group.WORLD, label_smoothing=0.1)
        )
        assert len(forward) == (self.world_size > 1)
        assert collectives(lambda: loss.backward(upstream))[1] == []


class TestFourShards(DistributedTest):
    world_size = 4

    def test_padding_gets_no_probability_and_no_gradient(self, kernels):
        # In the second case, two shards are all padding.
        for vocab_size, padded in (50257, 50688), (130, 512):
            logits, target, upstream = problem(3, padded)
            logits[0, vocab_size:], logits[1, vocab_size:] = 1e4, float("nan")
            options = {"vocab_size": vocab_size, "label_smoothing": 0.1}
            group = dist.group.WORLD
            _, gradient = check(kernels, logits, target % vocab_size, upstream, group, **options)
            assert not gradient[:, shard(torch.arange(padded), group) >= vocab_size].any()

    def test_a_shard_that_is_all_masked_or_far_from_the_others(self, kernels):
        logits, target, upstream = problem(3, 400)
        logits[0, :300] = -float("inf")
        logits[1, 100:200] += 1e30
        logits[2] += 1e6
        target[0] = 350
        for smoothing in 0.0, 0.1:
            check(kernels, logits, target, upstream, dist.group.WORLD, label_smoothing=smoothing)

    def test_shards_follow_the_rank_in_the_group_not_in_the_job(self, kernels):
        groups = [dist.new_group([0, 2]), dist.new_group([1, 3])]
        replica = dist.get_rank() % 2
        check(kernels, *problem(6, 64, seed=replica), groups[replica])


FAULTS = {
    "label on all ranks": (IndexError, "a label is outside the vocabulary"),
    "label on one rank": (IndexError, "a label is outside the vocabulary"),
    "temperature on one rank": (ValueError, "temperature must be positive"),
    "uneven shards": (ValueError, "shards of different widths"),
}


@pytest.fixture
def _nccl_outlives_an_assertion(monkeypatch):
    monkeypatch.setenv("TORCH_NCCL_RETHROW_CUDA_ERRORS", "0")


def assert_raises_here(call, error, message, tmp_path):
    if not ON_GPU:
        with pytest.raises(error, match=message):
            call()
        return
    log = tmp_path / f"{dist.get_rank()}.log"
    with log.open("w") as file:  # the driver prints the assertion
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    with pytest.raises(RuntimeError, match="device-side assert"):
        call().cpu()
    ctypes.CDLL(None).fflush(None)
    assert message in log.read_text()


@pytest.mark.usefixtures("_nccl_outlives_an_assertion")
class TestFaults(DistributedTest):
    world_size = (1, 2)

    @pytest.mark.parametrize("fault", FAULTS)
    def test_every_rank_raises(self, kernels, fault, tmp_path):
        if self.world_size == 1 and fault != "label on all ranks":
            pytest.skip("needs two ranks")
        logits, target, _ = problem(4, 63 if fault == "uneven shards" else 64)
        if fault == "label on all ranks" or (fault == "label on one rank" and dist.get_rank()):
            target[2] = 64
        group = dist.group.WORLD
        call = partial(ops.cross_entropy, shard(logits, group), target, group=group)
        if fault == "temperature on one rank":
            temperature = torch.full_like(target, dist.get_rank())
            call = partial(ops.entropy, shard(logits, group), group=group, temperature=temperature)
        assert_raises_here(call, *FAULTS[fault], tmp_path)
