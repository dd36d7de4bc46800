"""Our attention kernel against float64, on masks that make it skip, cut and keep whole tiles."""

import functools
import itertools
import random

import pytest
import torch
from mega_adapt.kernels.attention import in_triton, spans, tiles
from mega_adapt.ops.attention import tiled
from mega_adapt.ops.attention.fused import attention
from mega_adapt.ops.attention.masks import CAUSAL, FULL, Mask, documents_of

from tests_extend.harness.machine import DEVICE, ON_GPU, run_time_range
from tests_extend.support.attention import (
    assert_close,
    band,
    differentiate,
    document_numbers,
    formula,
    inputs,
    packing,
    random_mask,
)
from tests_extend.support.reference import counting

if ON_GPU and torch.cuda.get_device_capability()[0] != 9:
    pytest.skip("the kernel runs on Hopper", allow_module_level=True)

TILE = 128 if ON_GPU else 16
VARIANTS = [(torch.bfloat16, 128), (torch.float16, 64)] if ON_GPU else [(torch.float32, 16)]


@pytest.fixture(autouse=True)
def _in_small_tiles_and_with_either_loads(monkeypatch):
    """The calls take turns between TMA and plain loads, which other releases of Triton get."""
    turns = itertools.cycle([True, True, False, False, True, False, True])
    monkeypatch.setattr(in_triton, "is_hopper", lambda device: next(turns))
    if not ON_GPU:
        monkeypatch.setenv("TRITON_INTERPRET", "1")
        monkeypatch.setattr(tiled, "is_tuned_for", lambda query: True)
        for module in spans, tiles:
            monkeypatch.setattr(module, "range", run_time_range, raising=False)
        for tilings, masked in itertools.product(in_triton.TILINGS.values(), (False, True)):
            monkeypatch.setitem(tilings, (16, masked), in_triton.Tiling(32, 16, 4, 2))


def check(length, hidden, window=FULL, given=None, documents=None, batch=1, blind=None):
    for dtype, size in VARIANTS:
        sizes = {"batch": batch, "heads": 4, "groups": 2, "sizes": (size, size)}
        tensors, upstream = inputs(length, dtype=dtype, **sizes)
        mask = Mask(length, length, window, given, documents, dtype, tensors[0].device)
        with counting(in_triton, ["forward", "backward"]) as calls:
            found = differentiate(
                lambda *qkv, mask=mask: attention(*qkv, mask, 0.2).flatten(2), tensors, upstream
            )
        assert calls == {"forward": 1, "backward": 1}

        def reference(query, key, value):
            if blind is None:
                return formula(query, key, value, hidden, 0.2)
            mean = value.double().mean(0).repeat_interleave(2, 1).flatten(1)
            seeing = formula(query, key, value, hidden & ~blind, 0.2)
            return mean.where(blind[:, 0].transpose(0, 1), seeing)

        assert_close(found, differentiate(reference, tensors, upstream), dtype, (length, window))


@pytest.mark.slow
@pytest.mark.parametrize("window", [(3 * TILE + 5, 0), (1, 0), (2, None), (TILE, 2 * TILE)])
def test_windows(window):
    length = 5 * TILE + 3
    reach = (length if side is None else side for side in window)
    check(length, band(length, length, *reach), window)


@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in (1, 2))])
def test_packed_documents(seed):
    draw, window = random.Random(seed), [CAUSAL, FULL, (2 * TILE, 0)][seed]
    lengths = draw.sample([0, 1, TILE, draw.randint(2, TILE), draw.randint(4 * TILE, 5 * TILE)], 5)
    length = sum(lengths)
    numbers = document_numbers(lengths, None, length)
    reach = (length if side is None else side for side in window)
    hidden = (numbers[:, None] != numbers) | band(length, length, *reach)
    documents = documents_of(packing(lengths).cu_seqlens_q, None, max(lengths), length)
    check(length, hidden, window, documents=documents)


def masks_in_memory(length):
    causal, places = band(length, length, after=0), torch.arange(length, device=DEVICE)
    pads = torch.stack([places >= length - 3, places >= TILE // 2])[:, None, None]
    one_hole = torch.zeros_like(causal)
    one_hole[TILE + 1, 2 * TILE + 1] = True
    return {
        "causal beside documents": torch.stack(
            [causal, causal | (places < 40) ^ (places < 40)[:, None]]
        )[:, None],
        "random": random_mask(1, 1, length, length),
        "one hole": one_hole[None, None],
        "padded keys": pads,
        "padded queries too": pads | pads.mT,
        "a prefix and a window": (causal | band(length, length, 9) & (places > 3))[None, None],
    }


@pytest.mark.slow
@pytest.mark.parametrize("name", masks_in_memory(4 * TILE))
def test_masks_in_memory(name):
    length = 4 * TILE + (0 if name in ("one hole", "padded keys") else 7)
    hidden = masks_in_memory(length)[name]
    blind = hidden.expand(2, 1, length, length).all(3, keepdim=True)
    check(length, hidden, given=hidden, batch=2, blind=blind)


def test_a_second_derivative_with_one_tensor_as_queries_keys_and_values():
    (dtype, size), length = VARIANTS[0], TILE + 3
    (x, _, _), upstream = inputs(length, batch=1, heads=2, sizes=(size, size), dtype=dtype)
    mask = Mask(length, length, (5, 0), None, None, dtype, x.device)

    def of_the_penalty(attend, x):
        (slope,) = torch.autograd.grad((attend(x) * upstream).sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), x)

    with counting(in_triton, ["forward"]) as calls:
        found = of_the_penalty(
            lambda x: attention(x, x, x, mask, 0.05).flatten(2), x.requires_grad_()
        )
    hidden = band(length, length, 5, 0)
    wanted = of_the_penalty(lambda x: formula(x, x, x, hidden, 0.05), x.double())
    assert calls == {"forward": 1}
    assert_close(found, wanted, dtype, "second")


def test_a_measured_span_is_the_one_that_the_window_gives():
    length = 2 * TILE + 5
    mask = Mask(length, length, (7, 2), None, None, torch.float32, torch.device(DEVICE))
    assert torch.equal(in_triton.spans_of(band(length, length, 7, 2)[None]), tiled._spans(mask))


def test_a_broadcast_upstream_gradient_and_torch_compile():
    (dtype, size), length = VARIANTS[0], TILE + 3
    tensors, upstream = inputs(length, batch=1, heads=2, groups=1, sizes=(size, size), dtype=dtype)
    upstream, hidden = upstream[:1].expand_as(upstream), band(length, length, 5, 0)[None, None]

    def attend(*qkv):
        mask = Mask(length, length, FULL, hidden, None, dtype, qkv[0].device)
        return tiled.attention(*qkv, mask, size**-0.5).flatten(2)

    wanted = differentiate(functools.partial(formula, hidden=hidden), tensors, upstream)
    for function in attend, torch.compile(attend, backend="aot_eager", fullgraph=True):
        assert_close(differentiate(function, tensors, upstream), wanted, dtype, function)


@pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
@pytest.mark.slow
def test_the_last_rows_past_2_to_the_31_elements():
    length, window = 2**17 + 64, (63, 0)
    memory = torch.zeros(length, 1, 128, 128, dtype=torch.bfloat16, device=DEVICE)
    memory[-256:].normal_()
    tensors = memory[:, :, :2], memory[:, :, 2:3], memory[:, :, 3:4]
    upstream = memory[:, :, 4:6].flatten(2)
    mask = Mask(length, length, window, None, None, memory.dtype, memory.device)
    found = differentiate(lambda *qkv: attention(*qkv, mask, 0.1).flatten(2), tensors, upstream)
    reference = functools.partial(formula, hidden=band(512, 512, *window), scale=0.1)
    wanted = differentiate(reference, [t[-512:] for t in tensors], upstream[-512:])
    assert_close([t[-256:] for t in found], [t[-256:] for t in wanted], memory.dtype, "far")
