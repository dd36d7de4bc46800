"""Hooks and patches on attention's softmax and dropout act on every kind of call."""

import contextlib
import functools
import itertools
from unittest import mock

import mega_adapt
import pytest
import torch
import torch.distributed as dist
from megatron.core.fusions.fused_softmax import FusedScaleMaskSoftmax

from tests_extend.commons import forget_what_ran, initialize_model_parallel, status_of
from tests_extend.harness.machine import DEVICE, ON_GPU
from tests_extend.support.attention import (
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
from tests_extend.support.moe_layers import Wire
from tests_extend.unit_tests.common import DistributedTest

N, FORWARD = 12, "DotProductAttention.forward"


def alibi(heads=6):
    places = torch.arange(N, device=DEVICE)
    slopes = 0.5 ** torch.arange(1, heads + 1, device=DEVICE)
    return slopes[:, None, None] * (places - places[:, None])


def with_alibi(module, heads=6):
    softmax, bias = module.scale_mask_softmax, alibi(heads)
    return softmax.register_forward_pre_hook(lambda _, given: (given[0] + bias, *given[1:]))


def squaring(owner, name):
    function = getattr(owner, name)
    return mock.patch.object(owner, name, lambda *args, **kwargs: function(*args, **kwargs) ** 2)


def squared(_, given, result):
    return result**2


class Wrapper(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, *given):
        return self.inner(*given) ** 2


@contextlib.contextmanager
def wrapping(module, name):
    setattr(module, name, Wrapper(getattr(module, name)))
    yield


def sharper(scores, mask):
    return (2 * scores).masked_fill(mask, -10000.0)


CHANGES = {
    "a pre-hook": with_alibi,
    "a forward hook": lambda it: it.scale_mask_softmax.register_forward_hook(squared),
    "a hook on dropout": lambda it: it.attention_dropout.register_forward_hook(squared),
    "a backward hook": lambda it: it.attention_dropout.register_full_backward_hook(
        lambda _, gradients, __: (3 * gradients[0],)
    ),
    "a global hook": lambda it: torch.nn.modules.module.register_module_forward_hook(
        lambda module, _, result: result**2 if module is it.scale_mask_softmax else None
    ),
    "the class's forward": lambda _: squaring(FusedScaleMaskSoftmax, "forward"),
    "the module's forward": lambda it: squaring(it.scale_mask_softmax, "forward"),
    "a method": lambda _: squaring(FusedScaleMaskSoftmax, "forward_torch_softmax"),
    "the mask function": lambda it: mock.patch.object(it.scale_mask_softmax, "mask_func", sharper),
    "torch's dropout": lambda _: squaring(torch.nn.functional, "dropout"),
    "a wrapped softmax": lambda it: wrapping(it, "scale_mask_softmax"),
    "a wrapped dropout": lambda it: wrapping(it, "attention_dropout"),
}


def plain(module, *tensors):
    return module(*tensors, None)


def packed(module, *tensors):
    rows = (tensor[:, 0] for tensor in tensors)
    return module(*rows, None, packed_seq_params=packing([5, N - 5]))[:, None]


class TestOneRank(DistributedTest):
    world_size = 1

    def test_each_change_has_the_effect_that_it_has_in_stock_under_the_same_mask(self):
        initialize_model_parallel()
        numbers, causal = document_numbers([5, N - 5], None, N), band(N, N, after=0)
        apart = numbers[:, None] != numbers
        scaling = {"apply_query_key_layer_scaling": True, "attention_softmax_in_fp32": True}
        like_te, window = {"kind": LikeTE}, {"window_size": (3, 0)}
        calls = {  # how it is called, what that hides, our layer's options, and both layers'
            "plain": (plain, causal, {}, {}),
            "packed": (packed, causal | apart, {}, scaling),
            "packed in a window": (packed, band(N, N, 3, 0) | apart, window, {}),
            "like TE in a window": (plain, band(N, N, 3, 0), like_te | window, {}),
            "like TE": (plain, causal, like_te, {"softmax_type": "off-by-one"}),
        }
        tensors, upstream = inputs(N, batch=1)
        tensors = [tensor.contiguous() for tensor in tensors]
        for what in itertools.product(CHANGES, calls):
            change, (attend, hidden, own, shared) = CHANGES[what[0]], calls[what[1]]
            ours, stocks = core(**own, **shared), core(**shared)
            unchanged = differentiate(functools.partial(attend, ours), tensors, upstream)
            forget_what_ran()
            with change(ours):
                found = differentiate(functools.partial(attend, ours), tensors, upstream)
            assert status_of(FORWARD).reason, what
            with change(stocks), mega_adapt.stock():
                masked = functools.partial(stocks, attention_mask=hidden)
                wanted = differentiate(masked, tensors, upstream)
            assert_close(found, wanted, torch.float32, what)
            assert not torch.allclose(found[1], unchanged[1], atol=1e-3), what

    def test_a_hook_adds_to_a_bias(self):
        initialize_model_parallel()
        module = core(apply_query_key_layer_scaling=True, attention_softmax_in_fp32=True)
        tensors, upstream = inputs(N)
        tensors, hidden = (*tensors, torch.randn(1, 6, N, N, device=DEVICE)), band(N, N, after=0)
        with with_alibi(module):
            found = differentiate(
                lambda *t: module(*t[:3], None, attention_bias=t[3]), tensors, upstream
            )
        # The hook comes before the softmax undoes the layer scaling.
        added = module.layer_number * alibi()
        wanted = differentiate(
            lambda *t: formula(*t[:3], hidden, bias=t[3] + added), tensors, upstream
        )
        assert_close(found, wanted, torch.float32, "bias")

    @pytest.mark.slow
    def test_the_compiler_sees_them_too(self):
        initialize_model_parallel()
        tensors, _ = inputs(N, batch=1)
        for name, attend in itertools.product(["a pre-hook", "a method"], [plain, packed]):
            torch.compiler.reset()
            with CHANGES[name](module := core()):
                found = torch.compile(attend, backend="eager")(module, *tensors)
                assert_close([found], [attend(module, *tensors)], torch.float32, name)


class TestContextParallel(DistributedTest):
    world_size = 2

    def test_a_hook_sees_every_heads_place_and_on_one_rank_changes_no_collective(self):
        initialize_model_parallel(context_parallel_size=2)
        rank = dist.get_rank()
        mine = torch.arange(N, device=DEVICE).view(4, -1)[[rank, 3 - rank]].flatten()
        for heads, hooked in (6, [0, 1]), (5, [0, 1]), (6, [1]):
            module, hidden = (
                core(heads=heads, groups=1),
                random_mask(1, heads, N, N) & band(N, N, 0, 0),
            )
            tensors, upstream = inputs(N, heads=heads, groups=1)
            attend = functools.partial(module, attention_mask=hidden[:, :, mine])
            given = attend, [tensor[mine] for tensor in tensors], upstream[mine]
            with Wire() as unhooked:
                differentiate(*given)
            if rank in hooked:
                with_alibi(module, heads)
            with Wire() as wire:
                found = differentiate(*given)
            assert wire.collectives == unhooked.collectives != []
            bias = alibi(heads)
            bias[: 3 * hooked[0]] = 0  # the first rank's heads
            reference = functools.partial(formula, hidden=hidden, bias=bias)
            wanted = [each[mine] for each in differentiate(reference, tensors, upstream)]
            assert_close(found, wanted, torch.float32, (heads, hooked))

    def test_ranks_gather_a_changed_mask_together_or_all_get_an_error(self):
        initialize_model_parallel(context_parallel_size=2)
        rank = dist.get_rank()
        mine = torch.arange(N, device=DEVICE).view(4, -1)[[rank, 3 - rank]].flatten()
        first, second, third = (core(built={"layer_number": n}) for n in (1, 2, 3))
        whole, _ = inputs(N)
        tensors, mask = [tensor[mine] for tensor in whole], band(N, N, after=0)[mine]
        first(*tensors, mask)
        mask.copy_(band(N, N, 2, 0)[mine])
        wanted = formula(*whole, band(N, N, 2, 0))[mine]
        assert_close([second(*tensors, mask)], [wanted], torch.float32, "on all ranks")
        if not ON_GPU:  # there it ends the process
            with pytest.raises(RuntimeError, match="Only some context-parallel ranks"):
                third(*tensors, mask.clone() if rank else mask)
