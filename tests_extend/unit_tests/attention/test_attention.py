"""Megatron's core attention on one rank, against stock and against the formula in float64."""

import functools
import itertools
import random
import weakref
from unittest import mock

import mega_adapt
import pytest
import torch
from mega_adapt.ops.attention import fused, unfused
from mega_adapt.ops.attention.masks import Mask
from megatron.core import tensor_parallel
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer.dot_product_attention import DotProductAttention
from torch.utils.checkpoint import checkpoint

from tests_extend.commons import initialize_model_parallel, status_of
from tests_extend.harness.machine import DEVICE, ON_GPU
from tests_extend.support.attention import (
    DTYPES,
    SCALE,
    SIZE,
    TOLERANCE,
    LikeTE,
    assert_close,
    band,
    core,
    differentiate,
    document_numbers,
    formula,
    inputs,
    packing,
    random_mask,
)
from tests_extend.support.reference import counting
from tests_extend.unit_tests.common import DistributedTest

N = 13 * SCALE
FORWARD = "DotProductAttention.forward"
on_gpu = pytest.mark.skipif(not ON_GPU, reason="needs a GPU")


def call(module, mask=None, **keywords):
    return lambda query, key, value: module(query, key, value, mask, **keywords)


def packed_call(module, params, mask=None):
    """Megatron drops the batch's dimension from a packed row, and puts it back."""
    attend = call(module, mask, packed_seq_params=params)
    return lambda *tensors: attend(*(tensor[:, 0] for tensor in tensors))[:, None]


def padding(length, *kept):
    places = torch.arange(length, device=DEVICE)
    return torch.stack([places >= each for each in kept])[:, None, None]


def saved_by(function, *tensors):
    """The bytes of each piece of memory that is kept for backward."""
    saved = {}

    def pack(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        function(*(tensor.detach().requires_grad_() for tensor in tensors))
    return [storage.nbytes() for storage in saved.values()]


class OnOneRank(DistributedTest):
    world_size = 1


class TestResults(OnOneRank):
    def test_the_local_layer_gives_stocks_results(self):
        initialize_model_parallel()
        causal, pads = band(N, N, after=0), padding(N, N, N // 2)
        scaling = {"apply_query_key_layer_scaling": True, "attention_softmax_in_fp32": True}
        cases = {  # the module's options, the mask, and the inputs' sizes
            "causal by type": ({}, None, {}),
            "no groups": ({"groups": 6}, None, {"groups": 6}),
            "one row": ({"groups": 1}, None, {"batch": 1, "groups": 1}),
            "the training loop's mask": ({}, causal.expand(2, 1, N, N), {}),
            "a mask in place of causality": ({}, random_mask(2, 1, N, N), {}),
            "a mask for each head": ({}, random_mask(1, 6, N, N), {}),
            "a mask of two dimensions": ({}, causal, {}),
            "padded keys": ({"mask_type": "padding"}, pads, {}),
            "queries that see nothing": ({"mask_type": "padding"}, pads | pads.mT, {}),
            "no mask at all": ({"mask_type": "padding"}, None, {}),
            "a mask though the type is no_mask": ({"mask_type": "no_mask"}, pads, {}),
            "cross": ({"mask_type": "arbitrary"}, random_mask(2, 1, N, 40), {"keys": 40}),
            "decoding": ({}, None, {"queries": 1, "keys": N}),
            "window": ({"window_size": (N // 3, 0)}, None, {}),
            "window on both sides": ({"window_size": (2, N // 4)}, None, {}),
            "window over all": ({"window_size": (2 * N, 0)}, None, {}),
            "window in decoding": ({"window_size": (N // 3, 0)}, None, {"queries": 2, "keys": N}),
            "window skipped": ({"window_size": (2, 0), "window_attn_skip_freq": 3}, None, {}),
            "scale": ({"built": {"softmax_scale": 0.21}}, None, {}),
            "layer scaling": (scaling, None, {}),
            "latent": ({"built": {"k_channels": 3 * SIZE, "v_channels": 2 * SIZE}}, None, {}),
        }
        for (name, (options, mask, sizes)), dtype in itertools.product(cases.items(), DTYPES):
            module = core(**options)
            latent = {"sizes": (3 * SIZE, 2 * SIZE)} if name == "latent" else {}
            tensors, upstream = inputs(**{"queries": N, **sizes, **latent}, dtype=dtype)
            with mock.patch("torch.baddbmm", side_effect=AssertionError(f"stock ran {name}")):
                found = differentiate(call(module, mask), tensors, upstream)
            assert found[0].is_contiguous(), name
            with mega_adapt.stock():
                in_fp32 = [tensor.float().contiguous() for tensor in tensors]
                wanted = differentiate(call(module, mask), in_fp32, upstream)
            assert_close(found, wanted, dtype, name)

    @on_gpu
    def test_round_lengths_which_cudnn_takes(self):
        initialize_model_parallel()
        length, latent = 320, (3 * SIZE, 2 * SIZE)
        causal, mask = band(length, length, after=0), random_mask(2, 6, length, length)
        for given, sizes in (None, (SIZE, SIZE)), (None, latent), (mask, (SIZE, SIZE)):
            module = core(built={"k_channels": sizes[0], "v_channels": sizes[1]})
            tensors, upstream = inputs(length, sizes=sizes, dtype=torch.bfloat16)
            reference = functools.partial(formula, hidden=causal if given is None else given)
            found = differentiate(call(module, given), tensors, upstream)
            assert_close(found, differentiate(reference, tensors, upstream), torch.bfloat16, sizes)

    def test_a_stand_in_for_te_reads_the_mask_type(self):
        initialize_model_parallel()
        arbitrary, pads, more = random_mask(2, 1, N, N), padding(N, N, N // 2), N + 5
        window, far_pads = {"window_size": (N // 3, 0)}, padding(more, 3, more)
        cases = [  # the type, the mask that is passed, what is hidden, keys, options
            ("causal", arbitrary, band(N, N, after=0), N, {}),
            ("no_mask", arbitrary, None, N, {}),
            ("arbitrary", arbitrary, arbitrary, N, {}),
            ("padding", pads, pads, N, {}),
            ("padding", (pads, far_pads), far_pads, more, {}),
            ("padding_causal", pads, pads | band(N, N, after=0), N, {}),
            ("causal", None, band(N, more, after=0), more, {}),
            ("causal_bottom_right", None, band(N, more, after=5), more, {}),
            ("causal", arbitrary, band(N, N, N // 3, 0), N, window),
            ("causal", None, band(N, N, 3, 0), N, {"window_size": (3, 3)}),
            ("causal", None, band(N, N, after=0), N, {"window_size": (-1, 0)}),
            ("no_mask", None, band(N, N, 3, 2), N, {"window_size": (3, 2)}),
        ]
        for (mask_type, mask, hidden, keys, options), dtype in itertools.product(cases, DTYPES):
            tensors, upstream = inputs(N, keys, dtype=dtype)
            # The call's type counts, not the module's.
            attend = call(
                core(LikeTE, **options), mask, attn_mask_type=core(LikeTE, mask_type).attn_mask_type
            )
            wanted = differentiate(functools.partial(formula, hidden=hidden), tensors, upstream)
            assert_close(differentiate(attend, tensors, upstream), wanted, dtype, (mask_type, keys))

    def test_a_window_and_a_mask_both_hold(self):
        initialize_model_parallel()
        mask = random_mask(2, 1, N, N) & band(N, N, 0, 0)
        hidden = mask | band(N, N, 4, 0)
        for dtype in DTYPES:
            tensors, upstream = inputs(N, dtype=dtype)
            found = differentiate(call(core(window_size=(4, 0)), mask), tensors, upstream)
            wanted = differentiate(functools.partial(formula, hidden=hidden), tensors, upstream)
            assert_close(found, wanted, dtype, "window")

    def test_packed_documents_see_only_themselves(self):
        initialize_model_parallel()
        draw = random.Random(0)
        for trial, dtype in itertools.product(range(24), DTYPES):
            lengths = [draw.choice([0, 1, draw.randint(2, N)]) for _ in range(draw.randint(0, 4))]
            lengths.insert(draw.randint(0, len(lengths)), draw.randint(2, N))
            padded = [n + draw.choice([0, 1, 2 * N]) for n in lengths] if trial % 2 else None
            tokens = sum(padded or lengths) + draw.choice([0, 3, 2 * N])
            causal, before = trial % 3 > 0, draw.choice([None, 3])
            window = before and (before, 0 if causal else 2)
            sizes = draw.choice([(SIZE, SIZE), (3 * SIZE, 2 * SIZE)])
            longest = draw.choice([max(lengths), None, torch.tensor(max(lengths), device=DEVICE)])
            module = core(
                draw.choice([DotProductAttention, LikeTE]),
                "causal" if causal else "padding",
                built={"k_channels": sizes[0], "v_channels": sizes[1]},
                window_size=window,
            )
            numbers = document_numbers(lengths, padded, tokens)
            reach = window or (tokens, 0 if causal else tokens)
            hidden = (numbers[:, None] != numbers) | band(tokens, tokens, *reach)
            tensors, upstream = inputs(tokens, batch=1, sizes=sizes, dtype=dtype)
            real = (numbers >= 0)[:, None, None]
            attend = packed_call(module, packing(lengths, padded, max_seqlen_q=longest))
            torch.full((2**22,), torch.nan, device=DEVICE)  # shows rows that nothing writes
            found = differentiate(attend, tensors, upstream * real)
            reference = functools.partial(formula, hidden=hidden)
            wanted = differentiate(reference, tensors, upstream * real)
            found, wanted = ((each[0] * real, *each[1:]) for each in (found, wanted))
            assert_close(found, wanted, dtype, (trial, lengths, padded, tokens))

    def test_a_packed_row_on_the_local_layer_obeys_its_mask_too(self):
        initialize_model_parallel()
        numbers, mask = document_numbers([5, N - 5], None, N), random_mask(N, N) & band(N, N, 0, 0)
        hidden = (numbers[:, None] != numbers) | band(N, N, after=0) | mask
        tensors, upstream = inputs(N, batch=1)
        found = differentiate(packed_call(core(), packing([5, N - 5]), mask), tensors, upstream)
        wanted = differentiate(functools.partial(formula, hidden=hidden), tensors, upstream)
        assert_close(found, wanted, torch.float32, "packed")

    def test_a_bias_is_added_and_learns(self):
        initialize_model_parallel()
        hidden = band(N, N, after=0)
        for dtype in DTYPES:
            tensors, upstream = inputs(N, dtype=dtype)
            tensors = (*tensors, torch.randn(1, 6, N, N, device=DEVICE, dtype=dtype))
            found = differentiate(
                lambda q, k, v, bias: core()(q, k, v, None, attention_bias=bias), tensors, upstream
            )
            wanted = differentiate(
                lambda q, k, v, bias: formula(q, k, v, hidden, bias=bias), tensors, upstream
            )
            assert_close(found, wanted, dtype, "bias")

    def test_sinks_join_the_softmax_and_learn(self):
        initialize_model_parallel()
        numbers = document_numbers([5, N - 5], None, N)
        kinds = [DotProductAttention, LikeTE]
        for kind, packed, before, dtype in itertools.product(kinds, [0, 1], [N, 4], DTYPES):
            module = core(kind, softmax_type="learnable", window_size=(before, 0))
            attend, hidden, sinks = call(module), band(N, N, before, 0), module.softmax_offset
            if packed:
                attend = packed_call(module, packing([5, N - 5]))
                hidden = hidden | (numbers[:, None] != numbers)
            tensors, upstream = inputs(N, batch=2 - packed, dtype=dtype)
            with counting(unfused, ["attention"]) as calls:
                found = differentiate(attend, tensors, upstream, sinks)
            assert not calls or dtype == torch.float32
            reference = functools.partial(formula, hidden=hidden, sinks=sinks)
            wanted = differentiate(reference, tensors, upstream, sinks)
            assert_close(found, wanted, dtype, (kind, packed, before))
        assert "softmax_type=learnable" in str(status_of(FORWARD))

    def test_a_softcap_is_applied_and_its_cost_is_named(self):
        initialize_model_parallel()
        if not hasattr(core(), "softcap"):
            pytest.skip("this Megatron has no softcap")
        tensors, upstream = inputs(N)
        reference = functools.partial(formula, hidden=band(N, N, after=0), softcap=1.5)
        wanted = differentiate(reference, tensors, upstream)
        for kind, scaling in itertools.product([DotProductAttention, LikeTE], [False, True]):
            module = core(kind, attn_logit_softcapping=1.5, apply_query_key_layer_scaling=scaling)
            found = differentiate(call(module), tensors, upstream)
            assert_close(found, wanted, torch.float32, kind)
        assert str(status_of(FORWARD)).count("attn_logit_softcapping") == 2


def penalized(function, tensors, upstream, *parameters):
    """The gradients of a penalty on the gradients."""
    leaves = [*(tensor.detach().requires_grad_() for tensor in tensors), *parameters]
    output = function(*leaves[: len(tensors)])
    loss = (output * (upstream + output / 4)).sum()
    slopes = torch.autograd.grad(loss, leaves, create_graph=True)
    return torch.autograd.grad(sum(each.float().square().sum() for each in slopes), leaves)


def assert_penalties_close(found, wanted, dtype, what):
    """A second derivative in 16 bits has the roundings of three passes."""
    for one, other in zip(found, wanted, strict=True):
        error = (one.double() - other.double()).norm() / other.double().norm()
        assert error <= 3 * TOLERANCE[dtype], (what, dtype, error)


class TestSecondDerivative(OnOneRank):
    def test_every_kind_of_call_has_the_formulas(self):
        initialize_model_parallel()
        numbers, mask = document_numbers([5, N - 5], None, N), random_mask(N, N) & band(N, N, 0, 0)
        causal, with_sinks = band(N, N, after=0), core(softmax_type="learnable")
        plain = call(core())
        cases = {  # the call, what is hidden, and any sinks
            "causal": (plain, causal),
            "a round length": (plain, band(64, 64, after=0)),
            "masked": (call(core(), mask), mask),
            "window": (call(core(window_size=(4, 0))), band(N, N, 4, 0)),
            "packed": (
                packed_call(core(), packing([5, N - 5])),
                causal | (numbers[:, None] != numbers),
            ),
            "sinks": (call(with_sinks), causal, with_sinks.softmax_offset),
            "checkpointed": (lambda *t: checkpoint(plain, *t, use_reentrant=False), causal),
        }
        for (name, (attend, hidden, *sinks)), dtype in itertools.product(cases.items(), DTYPES):
            tensors, upstream = inputs(len(hidden), batch=1, dtype=dtype)
            reference = functools.partial(formula, hidden=hidden, sinks=(*sinks, None)[0])
            found = penalized(attend, tensors, upstream, *sinks)
            wanted = penalized(reference, [t.double() for t in tensors], upstream, *sinks)
            assert_penalties_close(found, wanted, dtype, name)
        assert status_of(FORWARD).ran

    def test_it_is_stocks_where_a_query_sees_nothing_or_only_the_values_train(self):
        initialize_model_parallel()
        pads = padding(N, N, N // 2)
        attend = call(core(mask_type="padding"), pads | pads.mT)
        tensors, upstream = inputs(N)
        query, key, value = (tensor.contiguous() for tensor in tensors)
        for function, trained in (
            (attend, (query, key, value)),
            (functools.partial(attend, query, key), (value,)),
        ):
            found = penalized(function, trained, upstream)
            with mega_adapt.stock():
                wanted = penalized(function, trained, upstream)
            assert_penalties_close(found, wanted, torch.float32, len(trained))

    def test_with_dropout_it_drops_what_forward_dropped(self):
        initialize_model_parallel()
        tracker, attend = tensor_parallel.get_cuda_rng_tracker(), call(core(attention_dropout=0.25))
        for dtype in DTYPES:
            # Values that are one-hot show the weights, in two halves.
            (query, key, value), upstream = inputs(2 * SIZE, dtype=dtype)
            states, halves = tracker.get_states(), []
            for columns in torch.eye(2 * SIZE).to(value)[:, None, None].chunk(2, 3):
                tracker.set_states({name: state.clone() for name, state in states.items()})
                shown = differentiate(attend, (0 * query, key, 0 * value + columns), upstream)[0]
                halves.append(shown.unflatten(2, (6, SIZE)) > 0)
            kept = torch.cat(halves, 3).permute(1, 2, 0, 3)

            def reference(query, key, value, kept=kept):
                key, value = key.repeat_interleave(3, 2), value.repeat_interleave(3, 2)
                scores = torch.einsum("qbhd,kbhd->bhqk", query, key) * SIZE**-0.5
                weights = scores.masked_fill(band(*scores.shape[2:], after=0), -1e9).softmax(3)
                return torch.einsum("bhqk,kbhd->qbhd", weights * kept / 0.75, value).flatten(2)

            tracker.set_states(states)
            default_state = torch.cuda.get_rng_state()
            found = penalized(attend, (query, key, value), upstream)
            assert torch.equal(torch.cuda.get_rng_state(), default_state)
            wanted = penalized(reference, [t.double() for t in (query, key, value)], upstream)
            assert_penalties_close(found, wanted, dtype, "dropout")

    def test_a_mask_that_changed_since_forward_is_an_error(self):
        initialize_model_parallel()
        (query, key, value), upstream = inputs(N)
        mask = band(N, N, after=0)
        output = core()(query, key, value := value.clone().requires_grad_(), mask)
        mask.copy_(band(N, N, 1, 1))
        with pytest.raises(RuntimeError, match="Change neither the mask"):
            torch.autograd.grad(output, value, upstream, create_graph=True)


class TestDropout(DistributedTest):
    world_size = 2

    def test_it_draws_from_megatrons_tracker(self):
        initialize_model_parallel(2)
        tracker, rows = tensor_parallel.get_cuda_rng_tracker(), 64
        ways = {
            "plain": lambda module: call(module),
            "masked": lambda module: call(module, band(SIZE, SIZE, 0, 0) & False),
            "packed": lambda module: packed_call(module, packing([SIZE])),
        }
        for (name, way), dtype in itertools.product(ways.items(), DTYPES):
            module = core(
                mask_type="padding",
                heads=2 * rows,
                groups=2 * rows,
                attention_dropout=0.25,
                tensor_model_parallel_size=2,
            )
            # Equal scores and one-hot values make the output the dropped probabilities.
            zeros = torch.zeros(SIZE, 1, rows, SIZE, device=DEVICE, dtype=dtype)
            tensors = zeros, zeros, zeros + torch.eye(SIZE).to(zeros)[:, None, None]
            upstream = torch.ones(SIZE, 1, rows * SIZE, device=DEVICE)
            default_state = torch.cuda.get_rng_state()
            states = {name: state.clone() for name, state in tracker.get_states().items()}
            first = differentiate(way(module), tensors, upstream)
            kept = first[0] > 0
            assert 0.72 < kept.float().mean() < 0.78, name
            assert_close([first[0]], [kept / SIZE / 0.75], dtype, name)
            by_key = first[0].view(SIZE, rows, SIZE).float().sum(0).T
            assert_close([first[3][:, 0, :, 0]], [by_key], dtype, name)  # backward drops the same
            assert torch.equal(torch.cuda.get_rng_state(), default_state), name
            assert not torch.equal(way(module)(*tensors), first[0]), name

            tracker.set_states(states)  # as recomputing does
            assert torch.equal(differentiate(way(module), tensors, upstream)[0], first[0]), name
            both = [torch.empty_like(first[0]) for _ in range(2)]
            torch.distributed.all_gather(both, first[0])
            assert not torch.equal(*both), name
            assert (way(module.eval())(*tensors) > 0).all(), name
        assert status_of(FORWARD).ran


class TestCosts(OnOneRank):
    def test_no_scores_are_kept_and_layers_share_a_mask(self):
        initialize_model_parallel()
        length, layers = 512, [core(built={"layer_number": n}) for n in (1, 2, 3)]
        for dtype in DTYPES:
            tensors, _ = inputs(length, batch=1, sizes=(8, 8), dtype=dtype)
            one_matrix = length**2 * dtype.itemsize
            for mask in None, band(length, length, after=0):

                def three_layers(*qkv, mask=mask):
                    return [layer(*qkv, mask) for layer in layers]

                large = [size for size in saved_by(three_layers, *tensors) if size >= one_matrix]
                assert large == ([] if mask is None else [one_matrix])

    def test_a_mask_that_is_refilled_is_read_again(self):
        initialize_model_parallel()
        first, second = (core(built={"layer_number": n}) for n in (1, 2))
        tensors, _ = inputs(N)
        mask = band(N, N, after=0)
        first(*tensors, mask)
        mask.copy_(band(N, N, 1, 1))  # between layers
        assert_close([second(*tensors, mask)], [formula(*tensors, mask)], torch.float32, "layers")
        mask.data.copy_(band(N, N, 2, 0))  # between passes, unseen, as by a broadcast
        assert_close([second(*tensors, mask)], [formula(*tensors, mask)], torch.float32, "passes")

    def test_a_mask_or_offsets_refilled_under_inference_mode_are_read_again(self):
        initialize_model_parallel()
        first, second = (core(built={"layer_number": n}) for n in (1, 2))
        tensors, _ = inputs(N, batch=1)
        with torch.inference_mode():
            mask, params = band(N, N, after=0), packing([5, N - 5], max_seqlen_q=N)
            first(*tensors, mask)
            mask.copy_(band(N, N, 1, 1))
            found = [second(*tensors, mask)]
            packed_call(first, params)(*tensors)
            params.cu_seqlens_q[1] = 9
            found.append(packed_call(second, params)(*tensors))
        numbers = document_numbers([9, N - 9], None, N)
        hidden = band(N, N, 1, 1), (numbers[:, None] != numbers) | band(N, N, after=0)
        assert_close(found, [formula(*tensors, each) for each in hidden], torch.float32, "refilled")

    def test_a_buffer_refilled_unseen_is_read_by_the_next_chunk_and_refused_within_one(self):
        initialize_model_parallel()
        first, second, far = (core(built={"layer_number": n}) for n in (1, 2, 4))
        tensors, _ = inputs(N, batch=1)
        mask, params = band(N, N, after=0), packing([5, N - 5], max_seqlen_q=N)
        far.config.virtual_pipeline_model_parallel_size = 2
        first(*tensors, mask)
        mask.data.copy_(band(N, N, 1, 1))
        assert_close([far(*tensors, mask)], [formula(*tensors, mask)], torch.float32, "chunks")
        if not ON_GPU:  # there it ends the process
            packed_call(first, params)(*tensors)
            params.cu_seqlens_q.data[1] = 9
            with pytest.raises(RuntimeError, match="cu_seqlens changed between two layers"):
                packed_call(second, params)(*tensors)
            first(*tensors, mask)
            mask.data.copy_(band(N, N, 2, 0))
            with pytest.raises(RuntimeError, match="attention_mask changed between two layers"):
                second(*tensors, mask)

    def test_a_mask_and_its_bias_are_freed_after_the_pass(self):
        initialize_model_parallel()
        tensors, upstream = inputs(N)
        tensors, as_bias, biases = [t.detach().requires_grad_() for t in tensors], Mask.as_bias, []

        def watched(mask):
            made = as_bias(mask)
            biases.append(weakref.ref(made[0].untyped_storage()))
            return made

        def two_layers(last, mask):
            biases.clear()
            with mock.patch.object(Mask, "as_bias", watched):
                layers = [core(built={"layer_number": n}) for n in (last - 1, last)]
                output = sum(layer(*tensors, mask) for layer in layers)
            assert len(biases) == 1
            return output

        mask = band(N, N, after=0)
        for last in 2, 4:  # a pipeline's first stage, and its last
            (output := two_layers(last, mask)).backward(upstream)
            assert biases[0]() is None, (last, output.grad_fn)
        with torch.no_grad():
            two_layers(4, mask)
            assert biases[0]() is None
            two_layers(2, mask)
        memory = weakref.ref(mask.untyped_storage())
        del mask
        assert memory() is biases[0]() is None

    def test_it_compiles_as_one_graph(self):
        initialize_model_parallel()
        tensors, upstream = inputs(N, dtype=DTYPES[0])
        for mask in None, band(N, N, 2, 0):
            attend = call(core(), mask)
            compiled = torch.compile(attend, backend="eager", fullgraph=True)
            found, wanted = (differentiate(f, tensors, upstream) for f in (compiled, attend))
            assert_close(found, wanted, DTYPES[0], "compiled")

    @on_gpu
    def test_it_never_waits_for_the_gpu_and_replays_in_a_graph(self):
        initialize_model_parallel()
        tensors, upstream = inputs(N, batch=1, dtype=torch.bfloat16)
        mask, params = band(N, N, after=0), packing([5, N - 5], max_seqlen_q=N)
        ways = {
            "plain": call(core()),
            "masked": call(core(), mask),
            "masked by head": call(core(), mask.expand(6, N, N)),
            "window": call(core(window_size=(7, 0))),
            "sinks": call(core(softmax_type="off-by-one")),
            "packed": packed_call(core(), params),
        }
        for seed, (name, attend) in enumerate(ways.items()):
            torch.cuda.set_sync_debug_mode("error")
            differentiate(attend, tensors, upstream)
            torch.cuda.set_sync_debug_mode("default")
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                found = differentiate(attend, tensors, upstream)
            tensors[0].normal_()
            mask.copy_(band(N, N, 9 + seed, 0))
            params.cu_seqlens_q[1] += 20
            graph.replay()
            assert_close(found, differentiate(attend, tensors, upstream), torch.bfloat16, name)

    @on_gpu
    def test_the_usual_calls_copy_nothing(self):
        initialize_model_parallel()
        tensors, upstream = inputs(256, dtype=torch.bfloat16)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            differentiate(call(core(LikeTE), band(256, 256, after=0)), tensors, upstream)
        names = {event.name for event in profile.events()}
        assert not names & {"aten::copy_", "aten::repeat_interleave", "aten::bmm"}

    @on_gpu
    def test_decoding_builds_no_cudnn_plan_for_each_length(self):
        initialize_model_parallel()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            for keys, masked in itertools.product((99, 128), (False, True)):
                mask = random_mask(2, 1, 1, keys) if masked else None
                call(core(), mask)(*inputs(1, keys, dtype=torch.bfloat16)[0])
        names = " ".join(event.name for event in profile.events())
        assert "attention" in names
        assert "cudnn" not in names


class TestLimits(OnOneRank):
    def test_bad_input_is_named(self):
        initialize_model_parallel()
        tensors, _ = inputs(N, batch=1)
        cross = core(built={"attention_type": "cross"})
        padded_rows = PackedSeqParams("bshd", packing([N]).cu_seqlens_q)
        cases = {
            "must be a bool tensor": call(core(), torch.zeros(N, N, device=DEVICE)),
            "does not broadcast": call(core(), band(N, N + 1)),
            "qkv_format is 'bshd'": call(core(), packed_seq_params=padded_rows),
            "self-attention only": packed_call(cross, packing([N])),
            "unexpected keyword argument 'novelty'": call(core(), novelty=1),
        }
        if not ON_GPU:  # there they end the process
            cases["over max_seqlen_q"] = packed_call(core(), packing([N], max_seqlen_q=4))
            cases["end within the row"] = packed_call(core(), packing([4, N]))
            cases["must rise"] = packed_call(core(), packing([6, -2, 4]))
        for message, attend in cases.items():
            with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
                attend(*tensors)
        with pytest.raises(AssertionError, match="only for self attention"):
            call(core())(*inputs(N, N + 1)[0])

    def test_verify_passes_right_calls_and_stops_a_wrong_one(self):
        initialize_model_parallel()
        mega_adapt.configure(verify=1)
        for dtype in DTYPES:
            tensors, upstream = inputs(N, batch=1, dtype=dtype)
            for attend in (
                call(core(attention_dropout=0.5, apply_query_key_layer_scaling=True)),
                call(core(), random_mask(1, 6, N, N)),
                call(core(LikeTE, window_size=(3, 0), softmax_type="learnable")),
                packed_call(core(), packing([5, N - 5])),
            ):
                differentiate(attend, tensors, upstream)
        assert "gradients within" in str(status_of(FORWARD))

        real = fused.scaled_dot_product_attention

        def unscaled(*args, scale, **options):
            return real(*args, scale=1.0, **options)

        with (
            mock.patch.object(fused, "scaled_dot_product_attention", unscaled),
            pytest.raises(mega_adapt.PatchError, match="MEGA_ADAPT_DISABLE=attention"),
        ):
            call(core())(*tensors)
