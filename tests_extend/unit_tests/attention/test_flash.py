"""Our calls of torch's flash attention, at the limits of CUDA's grids and of some GPUs."""

import functools
from unittest import mock

import pytest
import torch
from mega_adapt.ops.attention import flash, fused
from mega_adapt.ops.attention.masks import CAUSAL, Mask, documents_of
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests_extend.harness.machine import DEVICE, ON_GPU
from tests_extend.support.attention import (
    DTYPES,
    SIZE,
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


def causal(length, dtype, hidden=None, documents=None):
    return Mask(length, length, CAUSAL, hidden, documents, dtype, torch.device(DEVICE))


def packed_formula(query, key, value, bounds, sinks=None):
    """The output and the log-sum-exp, for causal documents in [tokens, heads, size]."""
    token = torch.arange(len(query))
    document = torch.bucketize(token, bounds.long(), right=True)
    hidden = (document[:, None] != document) | (token > token[:, None])
    key, value = (t.repeat_interleave(query.size(1) // t.size(1), 1) for t in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query, key).masked_fill(hidden, -torch.inf) * SIZE**-0.5
    lse = scores.logsumexp(2)
    lse = lse if sinks is None else lse.logaddexp(sinks[:, None])
    return torch.einsum("hqk,khd->qhd", (scores - lse[..., None]).exp(), value), lse


@pytest.fixture
def _a_narrow_grid(monkeypatch):
    """Without a GPU, also a kernel that fails past the limit, and leaves other rows as NaN."""
    monkeypatch.setattr(flash, "WIDEST_GRID", 3)
    if ON_GPU:
        return

    def unwritten(tensor, bounds):
        assert len(bounds) - 1 <= 3, "CUDA error: invalid argument"
        token = torch.arange(len(tensor)).view(-1, *[1] * (tensor.dim() - 1))
        return torch.zeros_like(tensor).where(
            (bounds[0] <= token) & (token < bounds[-1]), torch.nan
        )

    def forward(query, key, value, bounds, *_, **__):
        for tensor in filter(lambda t: t.requires_grad, (query, key, value)):
            tensor.register_hook(lambda gradient: gradient + unwritten(gradient, bounds))
        output, lse = packed_formula(query, key, value, bounds)
        return output + unwritten(output, bounds), lse + unwritten(lse.T, bounds).T, None

    def backward(upstream, query, key, value, output, lse, bounds, *_, **__):
        leaves = [tensor.detach().requires_grad_() for tensor in (query, key, value)]
        with torch.enable_grad():
            keys_lse = packed_formula(*leaves, bounds)[1]
            sinks = (lse.exp() - keys_lse.detach().exp()).log().nanmedian(1).values.nan_to_num()
            return torch.autograd.grad(packed_formula(*leaves, bounds, sinks)[0], leaves, upstream)

    monkeypatch.setattr(flash, "flash_forward", forward)
    monkeypatch.setattr(flash, "flash_backward", backward)


@pytest.mark.usefixtures("_a_narrow_grid")
@pytest.mark.parametrize("with_sinks", [False, True])
def test_more_documents_than_a_grid_holds(with_sinks):
    lengths, dtype = [3, 1, 0, 4, 2, 4, 1, 3], DTYPES[0]
    numbers = document_numbers(lengths, None, 18)
    hidden = (numbers[:, None] != numbers) | band(18, 18, after=0)
    tensors, upstream = inputs(18, batch=1, dtype=dtype)
    learnt = [torch.linspace(-1, 1, 6, device=DEVICE).requires_grad_()] * with_sinks
    sinks = learnt[0] if learnt else None
    mask = causal(18, dtype, None, documents_of(packing(lengths).cu_seqlens_q, None, 4, 18))

    def attend(*qkv):
        return flash.attention(*qkv, mask, SIZE**-0.5, 0.0, sinks).flatten(2)

    reference = functools.partial(formula, hidden=hidden, sinks=sinks)
    found, wanted = (differentiate(f, tensors, upstream, *learnt) for f in (attend, reference))
    assert_close(found, wanted, dtype, with_sinks)


def test_each_part_of_a_large_batch_gets_its_own_mask_and_bias(monkeypatch):
    monkeypatch.setattr(flash, "WIDEST_GRID", 13)
    given = random_mask(5, 1, 7, 7) & band(7, 7, 0, 0)
    tensors, upstream = inputs(7, batch=5)
    tensors = *tensors, torch.randn(5, 6, 7, 7, device=DEVICE)
    mask, hidden = causal(7, torch.float32, given), given | band(7, 7, after=0)

    def attend(query, key, value, bias):
        return fused.attention(query, key, value, mask, SIZE**-0.5, bias=bias).flatten(2)

    with counting(fused, ["_sdpa"]) as calls:
        found = differentiate(attend, tensors, upstream)
    wanted = differentiate(lambda *t: formula(*t[:3], hidden, bias=t[3]), tensors, upstream)
    assert calls == {"_sdpa": 3}
    assert_close(found, wanted, torch.float32, "parts")


@pytest.mark.parametrize("size", [32, 64] if ON_GPU else [8])  # flash attention, then our kernel
def test_2100_rows_of_32_heads(size):
    dtype, sizes = DTYPES[0], {"batch": 2100, "heads": 32, "groups": 8, "sizes": (size, size)}
    tensors, upstream = inputs(7, dtype=dtype, **sizes)

    def attend(*qkv):
        return fused.attention(*qkv, causal(7, dtype), size**-0.5).flatten(2)

    reference = functools.partial(formula, hidden=band(7, 7, after=0))
    found, wanted = (differentiate(f, tensors, upstream) for f in (attend, reference))
    assert_close(found, wanted, dtype, size)


class OnCuda(torch.Tensor):
    is_cuda = True


def test_a_head_with_no_backward_on_this_gpu_is_not_given_to_flash():
    def as_on_sm86(params):
        tensors, size = (params.query, params.key, params.value), params.query.size(3)
        trains = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
        return not (trains and (192 < size <= 224 or (size > 224 and params.dropout > 0)))

    def takes(size, dropout, trained=(0, 1, 2)):
        tensors = torch.zeros(3, 4, 1, 2, size).as_subclass(OnCuda).unbind()
        tensors = [each.detach().requires_grad_(i in trained) for i, each in enumerate(tensors)]
        return flash.takes(*tensors, dropout)

    with mock.patch.object(flash, "can_use_flash_attention", as_on_sm86):
        assert takes(256, 0.0)
        assert takes(128, 0.1)
        assert takes(200, 0.0, trained=())
        assert not takes(256, 0.1)
        assert not takes(200, 0.0, trained=[2])
        with torch.no_grad():  # as the first of recomputation's two passes
            assert not takes(256, 0.1)


def test_finding_20000_documents_takes_linear_memory():
    class Largest(TorchDispatchMode):
        elements = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            sizes = [each.numel() for each in tree_leaves(result) if torch.is_tensor(each)]
            self.elements = max([self.elements, *sizes])
            return result

    offsets = packing([5, 0, 7, 2] * 5000).cu_seqlens_q
    with Largest() as largest:
        documents = documents_of(offsets, None, 7, 70_020)
    assert largest.elements <= 40_000
    assert documents.bounds.unique().tolist() == [
        *offsets.unique().tolist(),
        70_007,
        70_014,
        70_020,
    ]
