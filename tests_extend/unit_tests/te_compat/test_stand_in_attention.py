"""Which masks, windows and groups the stand-in for Transformer Engine's attention obeys."""

import contextlib

import mega_adapt
import pytest
import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.extensions import transformer_engine as te
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.enums import AttnBackend, AttnMaskType

from tests_extend.commons import initialize_model_parallel, status_of
from tests_extend.harness.machine import DEVICE
from tests_extend.unit_tests.common import DistributedTest

pytestmark = pytest.mark.skipif(te.HAVE_TE, reason="it is installed")

TOKENS = 8
PLACES = torch.arange(TOKENS)
BEHIND = PLACES[:, None] - PLACES  # how far a key is behind its query
OTHER_DOCUMENT = (PLACES[:, None] < 3) != (PLACES < 3)


def attention_of(**options):
    config = TransformerConfig(
        num_layers=1, hidden_size=32, num_attention_heads=2, attention_dropout=0.0, **options
    )
    return te.TEDotProductAttention(config, 1, AttnMaskType.causal, "self")


def check(module, hidden, mask=None, kind="causal", dtype=torch.float32, rows=PLACES):
    """`hidden` is all that a query must not see, and `rows` are this rank's tokens."""
    inputs = torch.randn(3, TOKENS, 1, 2, 16, generator=torch.Generator().manual_seed(0)).to(dtype)
    query, key, value = inputs.double()
    scores = torch.einsum("qbhd,kbhd->bhqk", query, key).masked_fill(hidden, -torch.inf) / 4
    expected = torch.einsum("bhqk,kbhd->qbhd", scores.softmax(-1), value).flatten(2)[rows]
    mask = None if mask is None else mask[None, None, rows].to(DEVICE)
    found = module(*inputs[:, rows].to(DEVICE), mask, AttnMaskType[kind])
    bound = 1e-5 if dtype == torch.float32 else 3e-2
    torch.testing.assert_close(found.double().cpu(), expected, atol=bound, rtol=bound)


class TestOneRank(DistributedTest):
    world_size = 1

    @pytest.mark.parametrize("around", [contextlib.nullcontext, mega_adapt.stock])
    def test_a_mask_is_obeyed_where_transformer_engine_would_run_unfused(self, around):
        initialize_model_parallel()
        for backend, dtype, obeys in [
            ("unfused", torch.bfloat16, True),
            ("auto", torch.float32, True),
            ("auto", torch.bfloat16, False),
            ("flash", torch.bfloat16, False),
        ]:
            for window in None, (2, 0):
                module = attention_of(attention_backend=AttnBackend[backend], window_size=window)
                hidden = (BEHIND < 0) | ((2 if window else TOKENS) < BEHIND)
                with around():
                    check(module, hidden | (OTHER_DOCUMENT & obeys), OTHER_DOCUMENT, dtype=dtype)
        assert status_of("DotProductAttention.forward").ran == (around is not mega_adapt.stock)

    def test_a_window_may_be_set_later_and_another_layout_is_refused(self):
        initialize_model_parallel()
        module = attention_of()
        module.window_size = 1, 0
        check(module, (BEHIND < 0) | (BEHIND > 1))
        with pytest.raises(ValueError, match="qkv_format changed to 'bshd'"):
            module.qkv_format = "bshd"


class TestContextParallel(DistributedTest):
    world_size = 2

    def test_it_obeys_a_mask_and_the_group_that_it_was_last_given(self):
        initialize_model_parallel(context_parallel_size=2)
        rows = torch.tensor([[0, 1, 6, 7], [2, 3, 4, 5]][dist.get_rank()])
        split = attention_of(context_parallel_size=2, attention_backend=AttnBackend.unfused)
        check(split, (BEHIND < 0) | OTHER_DOCUMENT, OTHER_DOCUMENT, rows=rows)
        split.set_context_parallel_group(None, None, None)
        check(split, BEHIND < 0)
        whole = attention_of()
        whole.set_context_parallel_group(parallel_state.get_context_parallel_group(), [0, 1], None)
        check(whole, BEHIND < 0, rows=rows)
