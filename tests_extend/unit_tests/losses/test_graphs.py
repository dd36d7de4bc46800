"""torch.compile and CUDA graphs."""

import functools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from mega_adapt import ops
from mega_adapt.ops._collectives import ALL_GATHER
from torch._dynamo.testing import CompileCounterWithBackend

from tests_extend.harness.machine import ON_GPU
from tests_extend.support.heads import (
    KERNELS,
    assert_near,
    budget,
    check_head,
    head_problem,
    leaves,
    unfused,
)
from tests_extend.support.reference import (
    assert_matches,
    check,
    differentiate,
    expected,
    policy,
    problem,
    running,
    shard,
)
from tests_extend.unit_tests.common import DistributedTest

OPTIONS = {"label_smoothing": 0.1, "logit_scale": 0.5, "softcap": 8.0, "z_loss": 1e-3}


class TestGraphs(DistributedTest):
    world_size = (1, 2)

    @pytest.mark.slow_when_interpreted
    def test_one_full_graph_equals_eager_at_any_token_count(self, kernels):
        group = dist.group.WORLD
        counter = CompileCounterWithBackend("inductor")

        @torch.compile(fullgraph=True, backend=counter)
        def compiled(logits, target):
            return ops.cross_entropy(logits, target, group=group, inplace_backward=True, **OPTIONS)

        for tokens in range(2, 52 if kernels == "torch" or ON_GPU else 6):
            logits, target, upstream = problem(tokens, 64, seed=tokens)
            eager = check(kernels, logits, target, upstream, group, **OPTIONS)
            mine = shard(logits, group).contiguous()
            with running(kernels):
                actual = differentiate(functools.partial(compiled, target=target), mine, upstream)
            assert all(map(torch.equal, actual, eager))
        assert counter.frame_count == 2  # the first size, then any size

    def test_a_compiled_loss_gathers_on_the_group_of_each_call(self):
        ranks = range(dist.get_world_size())
        groups = [dist.new_group(ranks) for _ in range(2)]
        compiled = torch.compile(ops.cross_entropy, fullgraph=True, backend="aot_eager")
        logits, target, _ = problem(4, 64)
        with mock.patch.object(dist, ALL_GATHER, wraps=getattr(dist, ALL_GATHER)) as gather:
            for group in groups * 2:
                compiled(shard(logits, group), target, group=group)
        used = [call.kwargs["group"] for call in gather.call_args_list]
        assert used == (groups * 2 if len(ranks) > 1 else [])

    @pytest.mark.slow_but("2ranks")
    def test_the_head_compiles_whole_for_one_two_and_many_chunks(self):
        group = dist.group.WORLD
        for reduction, split in ("none", True), ("mean", True), ("none", False):
            torch.compiler.reset()
            counter = CompileCounterWithBackend("aot_eager")
            ours = torch.compile(ops.linear_cross_entropy, fullgraph=True, backend=counter)
            for tokens in (4, 6, 8, 12, 14, 30, 32, 50) if split else (30,):
                inputs = head_problem(tokens, seed=tokens)
                inputs[2][::3] = -100
                with budget(0):
                    check_head(KERNELS, inputs, reduction, group, split, ours, **OPTIONS)
            assert counter.frame_count <= 4  # the first size, then any size of each kind

    @pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
    def test_a_cuda_graph_replays_on_new_inputs(self):
        group = dist.group.WORLD
        logits, target, upstream = problem(32, 9000, dtype=torch.bfloat16)

        def step():
            return differentiate(
                lambda x: ops.cross_entropy(x, target, group=group, inplace_backward=True),
                shard(logits, group).clone(),
                upstream,
            )

        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda.synchronize()
            step()
        torch.cuda.synchronize()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            actual = step()
        for seed in 1, 2:
            fresh = problem(32, 9000, dtype=torch.bfloat16, seed=seed)
            for static, new in zip((logits, target, upstream), fresh, strict=True):
                static.copy_(new)
            graph.replay()
            assert_matches(actual, expected(*fresh), group)


@pytest.mark.parametrize(("reduction", "mib"), [("none", 1), ("none", 0), ("sum", 0)])
def test_a_compiled_head_adds_each_of_two_equal_calls_to_main_grad(reduction, mib):
    def twice(*tensors):
        return sum(ops.linear_cross_entropy(*tensors, reduction=reduction) for _ in range(2)).sum()

    hidden, weight, target, upstream = head_problem(20, dtype=torch.bfloat16)
    _, *wanted = unfused(hidden, weight, target, torch.full_like(upstream, 2))
    hidden, weight = leaves(hidden, weight)
    weight.main_grad = torch.zeros_like(weight, dtype=torch.float32)
    torch.compiler.reset()
    compiled = torch.compile(twice, fullgraph=True, backend="inductor" if ON_GPU else "aot_eager")
    with budget(mib), running(KERNELS):
        compiled(hidden, weight, target).backward()
        assert_near(
            torch.autograd.grad(compiled(hidden, weight, target), weight),
            wanted[1:],
            torch.bfloat16,
        )
    assert_near([hidden.grad, weight.main_grad], wanted, torch.bfloat16)
    assert not weight.grad.any()


@pytest.mark.parametrize("mib", [0, float("inf")])
def test_the_heads_entropy_compiles_whole_with_a_frozen_weight(mib):
    hidden, weight, target, upstream = head_problem(10, 2)
    (mine, exact), temperature = leaves(hidden, hidden.double()), upstream.abs() + 0.5
    wanted = policy(exact @ weight.double().T, target, temperature)
    function = ops.linear_log_probs_and_entropy
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
    with budget(mib), running(KERNELS):
        found = compiled(mine, weight, target, temperature=temperature)
        (sum(found) + sum(wanted)).backward(upstream)
    assert_near([*found, mine.grad], [*wanted, exact.grad], torch.float32)


@pytest.mark.parametrize("dynamic", [False, True])
def test_the_module_compiles_whole(dynamic):
    logits, target, _ = problem(2, 3, 50)
    module = ops.CrossEntropyLoss(label_smoothing=0.1, lse_square_scale=0.1, return_z_loss=True)
    compiled = torch.compile(module, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    actual = differentiate(lambda x: compiled(x, target)[0], logits, None)
    loss, gradient = expected(
        logits, target, torch.full_like(logits[..., 0], 1 / 6), label_smoothing=0.1, z_loss=0.1
    )
    assert_matches(actual, (loss.mean(), gradient))


@pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
def test_triton_compiles_once_for_all_token_counts(monkeypatch):
    import triton

    check("triton", *problem(7, 1001))
    compiled = []
    monkeypatch.setattr(
        triton.knobs.runtime, "jit_cache_hook", lambda **k: compiled.append(k["repr"])
    )
    for tokens in range(1, 51):
        check("triton", *problem(tokens, 1001))
    assert compiled == []
    check("triton", *problem(7, 1001), ignore_index=1, softcap=3.0)
    assert compiled, "the hook does not see compilations"
