"""A rank's experts as one operation, against a float64 loop over them."""

import pickle
import random

import pytest
import torch
from mega_adapt.kernels.activation.options import Activation
from mega_adapt.kernels.internals import triton_is_known
from mega_adapt.kernels.moe import hopper
from mega_adapt.ops.moe import experts as operation
from mega_adapt.ops.moe.experts import run_experts
from mega_adapt.ops.moe.sorting import combine_rows, gather_rows, gather_weights, sort_by_expert
from torch.utils.checkpoint import checkpoint

from tests_extend.harness.machine import DEVICE, ON_GPU, run_time_range
from tests_extend.support.experts import (
    FUNCTIONS,
    HALF,
    assert_near,
    check,
    expected,
    in_float64,
    kernel_calls,
    layer,
    leaves,
    run,
)
from tests_extend.support.reference import counting

needs_gpu = pytest.mark.skipif(not ON_GPU, reason="needs a GPU")


@pytest.fixture(autouse=True)
def _unwritten_memory_is_nan():
    torch.use_deterministic_algorithms(True, warn_only=True)  # which fills torch.empty
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture
def _on_hopper(monkeypatch):
    if not triton_is_known():
        pytest.skip("this Triton keeps to plain loads")
    if not ON_GPU:
        monkeypatch.setenv("TRITON_INTERPRET", "1")
        monkeypatch.setattr("triton.runtime.interpreter.range", run_time_range, raising=False)
        monkeypatch.setattr(hopper, "is_hopper", lambda device: True)
    elif torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("the kernel runs on Hopper")


def in_one_buffer(it):
    """Aligned, as DDP lays them, and not in the experts' order."""
    for matrices in it.first, it.second:
        for matrix, place in zip(matrices, torch.stack(matrices).detach(), strict=True):
            matrix.data = place
        matrices.append(matrices.pop(0))
    return it


def assert_a_nan_stays_in_its_own_token_and_expert(it):
    it.chosen[[0, -1]] = 1  # so that its rows border on both other experts'
    it.tokens.data[[0, -1], 0] = it.upstream[[0, -1], 0] = torch.nan
    output = run(it)
    output.backward(it.upstream)
    for rows in output, it.tokens.grad, it.weights.grad:
        assert rows.isnan().any(1).tolist() == [True] + [False] * 48 + [True]
    assert [bool(each.grad.isnan().any()) for each in leaves(it)[2:]] == [0, 1, 0] * 2


class TestSorting:
    @pytest.mark.parametrize(
        ("count", "k", "experts"),
        [(0, 2, 4), (1, 1, 1), (333, 3, 8), (70, 2, 300), *[(40001, 8, 128)] * ON_GPU],
    )
    def test_it_is_stable_and_leaves_out_the_empty_slots(self, kernels, count, k, experts):
        chosen = torch.randint(-2, experts + 2, (k, count), device=DEVICE).t()
        with kernel_calls(kernels) as calls:
            sorting = sort_by_expert(chosen, experts)
        ids = chosen.flatten().tolist()
        slots = sorted((s for s, e in enumerate(ids) if 0 <= e < experts), key=ids.__getitem__)
        rows = {slot: row for row, slot in enumerate(slots)}
        assert calls["sort"] == 1
        assert sorting.counts.tolist() == [ids.count(expert) for expert in range(experts)]
        assert sorting.offsets.tolist() == [0, *sorting.counts.cumsum(0).tolist()]
        assert sorting.slot_of_row.tolist() == slots + [-1] * (len(ids) - len(slots))
        assert sorting.row_of_slot.flatten().tolist() == [rows.get(s, -1) for s in range(len(ids))]

    @pytest.mark.parametrize("cut", [False, True])
    def test_rows_go_out_and_come_back_with_their_gradients(self, kernels, cut):
        it = layer(count=21, k=3, hidden=40, dtype=torch.float32)
        sorting, used = sort_by_expert(it.chosen, 3), it.chosen >= 0
        count = int(used.sum()) if cut else None
        rows = gather_rows(it.tokens, sorting, count)
        assert torch.equal(rows[0], it.tokens[(it.chosen == 0).nonzero()[0, 0]])
        assert len(rows) == (count or 63)
        assert not rows[used.sum() :].any()
        found = combine_rows(rows * gather_weights(it.weights, sorting, count), sorting)
        wanted = it.tokens * (it.weights * used).sum(1, keepdim=True)
        torch.testing.assert_close(found, wanted)
        gradients = (torch.autograd.grad(y, leaves(it)[:2], it.upstream) for y in (found, wanted))
        torch.testing.assert_close(*gradients)


class TestValues:
    @pytest.mark.parametrize("dtype", [torch.float32, torch.float16, *[torch.bfloat16] * ON_GPU])
    def test_sizes_that_fill_no_tile(self, kernels, dtype):
        check(layer(count=201, experts=2, hidden=75, width=37, dtype=dtype), kernels)

    @pytest.mark.slow_when_interpreted
    def test_sizes_of_several_tiles(self, kernels):
        check(layer(count=300, hidden=328, width=264), kernels)

    @needs_gpu
    @pytest.mark.parametrize("experts", [16, 128])
    def test_the_benchmarks_sizes_give_the_same_bits_every_time(self, experts):
        it = layer(count=2048, k=8, experts=experts, hidden=2048, width=768)
        it.first, it.second = (each[:4] * (experts // 4) for each in (it.first, it.second))
        it.first, it.second = (
            [matrix.detach().requires_grad_(index % 9 == 0) for index, matrix in enumerate(each)]
            for each in (it.first, it.second)
        )
        once = [each.cpu() for each in check(it, "triton")]
        for again, wanted in zip(check(it, "triton"), once, strict=True):
            assert torch.equal(again.cpu(), wanted)

    @pytest.mark.slow_when_interpreted
    @pytest.mark.parametrize(
        "activation",
        [
            Activation("gelu", gated=True),
            Activation("gelu_tanh", gated=False),
            Activation("relu", gated=True, offset=0.5),
            Activation("squared_relu", gated=False),
            Activation("quick_gelu", gated=True, clamp=0.75, offset=1.0),
        ],
    )
    def test_other_activations(self, kernels, activation):
        check(layer(activation=activation), kernels)

    @pytest.mark.parametrize("count", [0, 50])
    def test_biases(self, kernels, count):
        it = layer(count, hidden=272 if ON_GPU else 64)  # so that Hopper's loads run ahead
        it.chosen[::7, 0] = 5
        it.biases = [
            [torch.randn_like(matrix[:, 0]).requires_grad_() for matrix in matrices]
            for matrices in (it.first, it.second)
        ]
        check(it, kernels)

    @pytest.mark.slow_when_interpreted
    def test_a_known_number_of_rows(self, kernels):
        it = layer()
        it.chosen[5:45] = -1
        it.rows = int((it.chosen >= 0).sum())
        check(it, kernels)
        output = run(it)
        assert len(output.grad_fn.saved_tensors[0]) == it.rows

    @pytest.mark.parametrize("routing", ["no tokens", "no slots", "one expert"])
    @pytest.mark.slow_when_interpreted
    def test_idle_experts_get_zeros(self, kernels, routing):
        it = layer(count=0 if routing == "no tokens" else 70)
        it.chosen.fill_(-1 if routing == "no slots" else 1)
        gradients = check(it, kernels)[3:]
        assert [bool(each.any()) for each in gradients] == [0, routing == "one expert", 0] * 2

    @pytest.mark.parametrize("frozen", [[0], [1], [2, 6], [2, 3, 4], [2, 3, 4, 5, 6, 7]])
    @pytest.mark.slow_when_interpreted
    def test_frozen_inputs(self, kernels, frozen):
        it = layer()
        for index in frozen:
            leaves(it)[index].requires_grad_(False)
        check(it, kernels)

    def test_a_nan_stays_in_its_own_token_and_expert(self, kernels):
        assert_a_nan_stays_in_its_own_token_and_expert(layer())

    @pytest.mark.usefixtures("_on_hopper")
    def test_a_nan_stays_there_on_hopper_too(self):
        with counting(hopper, ["weight_gradients"]) as calls:
            assert_a_nan_stays_in_its_own_token_and_expert(in_one_buffer(layer()))
        assert calls == {"weight_gradients": 2}

    @pytest.mark.slow_when_interpreted
    @pytest.mark.parametrize("seed", range(6))
    def test_random_layers(self, kernels, seed):
        pick = random.Random(seed).choice
        activation = Activation(pick(sorted(set(FUNCTIONS) - {"relu"})), pick([False, True]))
        sizes = pick([1, 127, 260]), pick([1, 2, 5]), pick([1, 4, 9]), pick([24, 136, 256])
        it = layer(*sizes, pick([20, 64, 144]), pick([HALF, torch.float32]), activation, seed)
        it.chosen = it.chosen.minimum(it.chosen.flip(0)).to(pick([torch.int32, torch.int64]))
        for matrix in leaves(it)[2:]:
            matrix.requires_grad_(pick([True, True, False]))
        check(it, kernels)

    @needs_gpu
    def test_past_two_to_the_31_elements_the_last_token_is_right(self):
        it = layer(count=16, k=8, experts=2, hidden=2048, width=64)
        output, d_tokens, d_weights, *d_matrices = expected(it)
        before = 2**31 // (8 * 2048) + 64  # they take the first expert's rows, and add nothing
        pad = torch.nn.functional.pad
        for name in "tokens", "weights", "chosen", "upstream":
            setattr(it, name, pad(getattr(it, name).detach(), (0, 0, before, 0)))
        it.tokens.requires_grad_()
        it.weights.requires_grad_()
        found = run(it)
        found.backward(it.upstream)
        for rows, wanted in (
            (found, output),
            (it.tokens.grad, d_tokens),
            (it.weights.grad, d_weights),
        ):
            assert_near(rows[before:], wanted, HALF)
        for matrix, wanted in zip(leaves(it)[2:], d_matrices, strict=True):
            assert_near(matrix.grad, wanted, HALF)
        sorting = sort_by_expert(it.chosen, 2)
        last = sorting.row_of_slot.argmax()
        rows = gather_rows(it.tokens.detach(), sorting)
        assert torch.equal(rows[sorting.row_of_slot.max()], it.tokens[last // 8])


class TestWhereTheMatricesLie:
    @pytest.mark.parametrize("gap", [0, 3])
    @pytest.mark.slow_when_interpreted
    def test_backwards_in_one_buffer_and_then_elsewhere(self, kernels, gap):
        it = layer()
        run(it)
        buffer, end = it.tokens.new_empty(2**15), 2**15
        for matrix in leaves(it)[2:]:
            end -= matrix.numel() + gap
            matrix.data = buffer[end : end + matrix.numel()].view_as(matrix).copy_(matrix.data)
        output = run(it)
        for matrix in it.first[1], it.second[2]:  # between forward and backward
            old, matrix.data = matrix.data, matrix.data.clone()
            old.fill_(torch.nan)
        output.backward(it.upstream)
        for found, wanted in zip(
            [output, *(x.grad for x in leaves(it))], expected(it), strict=True
        ):
            assert_near(found, wanted, HALF)

    @pytest.mark.usefixtures("_on_hopper")
    @pytest.mark.parametrize("activation", [Activation("silu", True), Activation("gelu", False)])
    @pytest.mark.slow_but("activation0")
    def test_hoppers_tma_reaches_them_all(self, activation):
        count, width = (900, 144) if ON_GPU else (300, 48)  # an expert has more than one tile
        it = in_one_buffer(layer(count, hidden=272, width=width, activation=activation))
        with counting(hopper, ["gemm_and_activation", "grouped_gemm", "weight_gradients"]) as calls:
            check(it, "triton")
        assert calls == {"gemm_and_activation": 1, "grouped_gemm": 3, "weight_gradients": 2}
        if not ON_GPU:  # the interpreter cannot add through a descriptor
            return
        as_ddp_does(it)
        for matrices in it.first, it.second:
            totals = torch.stack([matrix.main_grad for matrix in matrices])
            for matrix, total in zip(matrices[::-1], totals, strict=True):
                matrix.main_grad = total
        run(it).backward(it.upstream)
        assert_main_grads(it, expected(it)[3:])

    @pytest.mark.parametrize("transposed", [[0, 1, 2], [1]])
    @pytest.mark.slow_when_interpreted
    def test_transposed_views(self, kernels, transposed):
        it = layer()
        for matrices in it.first, it.second:
            for index in transposed:
                matrices[index] = matrices[index].t().contiguous().t()
        check(it, kernels)


class TestAutograd:
    @pytest.mark.slow_when_interpreted
    def test_under_no_grad(self, kernels):
        it = layer()
        with torch.no_grad():
            output = run(it)
        assert_near(output, expected(it)[0], HALF)

    @pytest.mark.slow_when_interpreted
    def test_backward_keeps_no_copy_of_the_tokens(self, kernels):
        it, saved = layer(), []
        with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
            run(it)
        given = {each.data_ptr() for each in leaves(it)}
        assert [each.shape for each in saved if each.data_ptr() not in given] == [(100, 64)]

    @pytest.mark.slow_when_interpreted
    def test_backward_twice(self, kernels):
        it = layer()
        output = run(it)
        once, twice = (torch.autograd.grad(output, leaves(it), it.upstream, True) for _ in "12")
        assert all(map(torch.equal, once, twice))

    def test_a_matrix_changed_before_backward_is_an_error(self):
        it = layer()
        output = run(it)
        it.second[1].detach().mul_(2)
        with pytest.raises(RuntimeError, match="modified by an inplace"):
            output.backward(it.upstream)

    @needs_gpu
    @pytest.mark.parametrize("moved", [False, True])
    def test_a_cuda_graph_follows_new_routing(self, moved):
        it, graph, stream = layer(), torch.cuda.CUDAGraph(), torch.cuda.Stream()

        def step():
            output = run(it)
            return [output.detach(), *torch.autograd.grad(output, leaves(it), it.upstream)]

        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            step()
        if moved:  # so that no table is ready
            it.first[1].data = torch.cat([it.first[1].data] * 3)[64:128]
        with torch.cuda.graph(graph, stream=stream):
            results = step()
        it.chosen.copy_(layer(seed=1).chosen)
        graph.replay()
        for found, wanted in zip(results, expected(it), strict=True):
            assert_near(found, wanted, HALF)


def as_ddp_does(it, dtype=torch.float32):
    """Gives each matrix a main_grad of ones and DDP's hook. Returns the hooks that have fired."""
    fired, it.nodes = [], []
    for matrix in leaves(it)[2:]:
        matrix.main_grad = torch.ones_like(matrix, dtype=dtype)
        matrix.grad_added_to_main_grad = False

        def hook(*_, matrix=matrix):
            fired.append(matrix.grad.data_ptr())
            if not matrix.grad_added_to_main_grad:
                matrix.main_grad.add_(matrix.grad)
            matrix.grad = None

        it.nodes.append(torch.autograd.graph.get_gradient_edge(matrix).node)
        it.nodes[-1].register_hook(hook)
    return fired


def assert_main_grads(it, wanted):
    for matrix, gradient in zip(leaves(it)[2:], wanted, strict=True):
        assert_near(matrix.main_grad, gradient + 1, HALF)


@pytest.mark.parametrize("fusion", [False, True])
class TestMainGrad:
    @pytest.mark.parametrize("dtype", [torch.float32, HALF])
    @pytest.mark.slow_when_interpreted
    def test_microbatches_add_up_and_every_hook_fires(self, kernels, fusion, dtype):
        it = layer()
        it.chosen[it.chosen == 1] = 2
        fired = as_ddp_does(it, dtype)
        run(it, fusion).backward(it.upstream)
        it.first[2].main_grad = it.first[2].main_grad.clone()
        run(it, fusion).backward(it.upstream)
        assert len(fired) == 12
        assert len(set(fired)) == 2, "autograd copied a stand-in"
        assert_main_grads(it, [2 * each for each in expected(it)[3:]])

    @pytest.mark.slow_when_interpreted
    def test_a_tensor_hook_sees_and_changes_the_true_gradient(self, kernels, fusion):
        it = layer()
        as_ddp_does(it)
        it.first[1].register_hook(lambda gradient: 3 * gradient)
        run(it, fusion).backward(it.upstream)
        wanted = expected(it)[3:]
        wanted[1] *= 3
        assert_main_grads(it, wanted)

    def test_a_post_accumulate_hook_masks_the_true_gradient(self, fusion):
        it = layer()
        fired = as_ddp_does(it)

        def mask(matrix):
            matrix.grad[::2] = 0

        it.second[0].register_post_accumulate_grad_hook(mask)
        for _ in range(2):
            run(it, fusion).backward(it.upstream)
        wanted = [2 * each for each in expected(it)[3:]]
        wanted[3][::2] = 0
        assert len(fired) == 12
        assert_main_grads(it, wanted)

    def test_a_hook_that_comes_after_the_first_microbatch_loses_nothing(self, fusion):
        it, seen = layer(), []
        as_ddp_does(it)
        run(it, fusion).backward(it.upstream)
        it.first[0].register_hook(seen.append)
        run(it, fusion).backward(it.upstream)
        assert_near(seen[0], expected(it)[3], HALF)
        assert_main_grads(it, [2 * each for each in expected(it)[3:]])

    @pytest.mark.parametrize("reentrant", [False, True])
    def test_recomputation(self, fusion, reentrant):
        it = layer()
        fired = as_ddp_does(it)
        rest = it.chosen, it.first, it.second, it.activation, fusion
        checkpoint(
            lambda *given: run_experts(*given, *rest), *leaves(it)[:2], use_reentrant=reentrant
        ).backward(it.upstream)
        assert len(set(fired)) == 2
        assert_main_grads(it, expected(it)[3:])


class TestSecondDerivative:
    @pytest.mark.parametrize("curved", [False, True])
    @pytest.mark.slow_when_interpreted
    def test_a_gradient_penalty_reaches_every_input(self, kernels, curved):
        it = layer(dtype=torch.float32)
        it.chosen[it.chosen == 1] = 2
        it.biases = [
            [torch.randn_like(matrix[:, 0]).requires_grad_() for matrix in matrices]
            for matrices in (it.first, it.second)
        ]

        def of_the_penalty(output, inputs):
            loss = ((output.sin() if curved else output) * it.upstream).sum()
            gradients = torch.autograd.grad(loss, inputs, create_graph=True)
            return torch.autograd.grad(loss + sum(g.square().sum() for g in gradients), inputs)

        wanted = of_the_penalty(*in_float64(it))
        for pair in zip(of_the_penalty(run(it), leaves(it)), wanted, strict=True):
            assert_near(*pair, torch.float32)

    def test_it_is_refused_where_megatrons_fusion_would_drop_it(self):
        it = layer()
        as_ddp_does(it)
        with pytest.raises(RuntimeError, match="gradient_accumulation_fusion"):
            torch.autograd.grad(run(it, fusion=True), it.tokens, it.upstream, create_graph=True)
        assert all((matrix.main_grad == 1).all() for matrix in leaves(it)[2:])


class TestMainGradWithoutFusion:
    def test_other_users_of_a_matrix_keep_their_gradients(self):
        it = layer()
        as_ddp_does(it)
        ((run(it) * it.upstream).sum() + it.first[0].sum()).backward()
        it.second[1].sum().backward()
        wanted = expected(it)[3:]
        wanted[0] += 1
        wanted[4] += 1
        assert_main_grads(it, wanted)
        assert b"mega_adapt" not in pickle.dumps(it.first[0])

    @pytest.mark.slow_when_interpreted
    def test_autograd_grad_leaves_main_grad_alone(self, kernels):
        it = layer()
        as_ddp_does(it)
        check(it, kernels)
        assert all((matrix.main_grad == 1).all() for matrix in leaves(it)[2:])


@pytest.mark.parametrize(
    ("version", "on_hopper", "dtype", "told"),
    [
        ("3.7.1", True, torch.bfloat16, True),
        ("3.6.0", True, torch.bfloat16, False),
        ("3.7.1", False, torch.bfloat16, False),
        ("3.7.1", True, torch.float32, False),
    ],
)
def test_a_triton_that_costs_hopper_its_tma_is_named(monkeypatch, version, on_hopper, dtype, told):
    monkeypatch.setattr("triton.__version__", version)
    monkeypatch.setattr(operation, "is_hopper", lambda device: on_hopper)
    reason = operation.why_no_tma(torch.zeros(1, dtype=dtype))
    assert f"this is Triton {version}" in reason if told else reason is None


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda it: setattr(it, "chosen", it.chosen[1:]), r"\[tokens, k\]; got"),
        (lambda it: setattr(it, "chosen", it.chosen.float()), "int32 or int64"),
        (lambda it: setattr(it, "tokens", it.tokens.double()), "got torch.float64"),
        (lambda it: setattr(it, "biases", [it.tokens[:3, :9]] * 2), r"biases of \[3, 64\]"),
        (lambda it: it.first.pop(), "two matrices"),
        (lambda it: it.first.__setitem__(1, it.first[1].float()), "one is .* in torch.float32"),
        (lambda it: it.first.__setitem__(2, it.first[2][1:]), r"one is \[63, 64\]"),
        (lambda it: it.second[1].untyped_storage().resize_(0), "offloaded"),
    ],
)
def test_bad_input_is_named(spoil, message):
    it = layer()
    spoil(it)
    with pytest.raises((ValueError, TypeError), match=message):
        run(it)
