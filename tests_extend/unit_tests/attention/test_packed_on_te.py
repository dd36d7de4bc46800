"""Transformer Engine's attention runs our kernel on packed rows with heads of 64, and no other."""

import dataclasses
from unittest import mock

import mega_adapt
import pytest
import torch
from mega_adapt.ops.attention import tiled
from megatron.core.extensions import transformer_engine as extension
from megatron.core.transformer.enums import AttnMaskType

from tests_extend.commons import initialize_model_parallel, status_of
from tests_extend.harness.machine import HAS_TE
from tests_extend.support.attention import (
    assert_close,
    band,
    core,
    differentiate,
    document_numbers,
    formula,
    inputs,
    packing,
)
from tests_extend.unit_tests.common import DistributedTest

LENGTHS, DTYPE = [130, 1, 300, 81], torch.bfloat16
TOKENS = sum(LENGTHS)


def run(module, row):
    """The output and the gradients, and whether our kernel gave them."""
    tensors, upstream = inputs(TOKENS, batch=1, dtype=DTYPE)

    def attend(*heads):
        flat = (each.squeeze(1).contiguous() for each in heads)
        options = {"attn_mask_type": AttnMaskType.causal, "packed_seq_params": row}
        return module(*flat, None, **options).view(TOKENS, 1, -1)

    with mock.patch.object(tiled, "attention", side_effect=tiled.attention) as ours:
        return differentiate(attend, tensors, upstream), ours.called


def plain_row():
    row = packing(LENGTHS)
    return dataclasses.replace(row, cu_seqlens_kv=row.cu_seqlens_q)


@pytest.mark.skipif(not HAS_TE, reason="needs Transformer Engine and a GPU")
class TestOnTransformerEngine(DistributedTest):
    world_size = 1

    @pytest.mark.parametrize("scale", [None, 0.2])
    def test_ours_gives_float64s_values_and_verifies(self, scale):
        initialize_model_parallel()
        module = core(extension.TEDotProductAttention, built={"softmax_scale": scale})
        numbers = document_numbers(LENGTHS, None, TOKENS)
        hidden = (numbers[:, None] != numbers) | band(TOKENS, TOKENS, after=0)
        tensors, upstream = inputs(TOKENS, batch=1, dtype=DTYPE)
        wanted = differentiate(lambda *each: formula(*each, hidden, scale), tensors, upstream)
        with mega_adapt.stock():
            theirs, is_ours = run(module, plain_row())
        assert not is_ours
        assert_close(theirs, wanted, DTYPE, "Transformer Engine's")
        mega_adapt.configure(verify=1)
        found, is_ours = run(module, plain_row())
        status = status_of("TEDotProductAttention.forward", "attention")
        assert is_ours, status
        assert_close(found, wanted, DTYPE, "ours")
        assert "gradients within" in status.verified

    @pytest.mark.parametrize("why", ["window", "dropout", "other keys", "hook", "patch"])
    def test_any_other_call_is_its_own(self, why):
        initialize_model_parallel()
        options = {"window": {"window_size": (9, 0)}, "dropout": {"attention_dropout": 0.1}}
        module = core(extension.TEDotProductAttention, **options.get(why, {}))
        if why == "hook":
            module.fused_attention.register_forward_hook(lambda *_: None)
        if why == "patch":
            before = module.fused_attention.forward
            module.fused_attention.forward = lambda *args, **more: before(*args, **more)
        assert not run(module, packing(LENGTHS) if why == "other keys" else plain_row())[1]
