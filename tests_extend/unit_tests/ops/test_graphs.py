"""torch.compile and CUDA graphs."""

import functools

import pytest
import torch
import torch.distributed as dist
from mega_adapt import ops
from torch._dynamo.testing import CompileCounterWithBackend

from tests_extend.machine import ON_GPU
from tests_extend.reference import (
    assert_matches,
    check,
    differentiate,
    expected,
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
