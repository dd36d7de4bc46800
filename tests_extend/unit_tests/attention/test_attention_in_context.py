"""Attention with context parallelism, alone and in whole models, against one rank's results."""

import functools
import itertools

import mega_adapt
import pytest
import torch
import torch.distributed as dist
from megatron.core import parallel_state, utils
from megatron.core.transformer import MLATransformerConfig, TransformerConfig

from tests_extend.commons import initialize_model_parallel, status_of
from tests_extend.harness.machine import DEVICE, ON_GPU
from tests_extend.support.attention import (
    DTYPES,
    SCALE,
    SIZE,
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
from tests_extend.support.gpt import tiny_gpt
from tests_extend.unit_tests.common import DistributedTest


def my_tokens(*padded_lengths):
    """A rank gets a chunk from each end of each document."""
    group = parallel_state.get_context_parallel_group()
    documents = torch.arange(sum(padded_lengths), device=DEVICE).split(list(padded_lengths))
    chunks = [document.view(2 * group.size(), -1) for document in documents]
    return torch.cat([each[[group.rank(), -1 - group.rank()]].flatten() for each in chunks])


def check(attend, mine, hidden, what, real=1, sinks=None, **sizes):
    for dtype in DTYPES:
        tensors, upstream = inputs(hidden.size(-1), dtype=dtype, **sizes)
        learnt = [] if sinks is None else [sinks]
        reference = functools.partial(formula, hidden=hidden, sinks=sinks)
        output, *gradients = differentiate(reference, tensors, upstream * real, *learnt)
        wanted = [(output * real)[mine], *(g[mine] for g in gradients[:3]), *gradients[3:]]
        output, *gradients = differentiate(
            attend, [tensor[mine] for tensor in tensors], (upstream * real)[mine], *learnt
        )
        for gradient in gradients[3:]:
            dist.all_reduce(gradient)
        found = [output * (real[mine] if torch.is_tensor(real) else 1), *gradients]
        assert_close(found, wanted, dtype, what)


class TestCoreAttention(DistributedTest):
    world_size = (2, 3)

    def test_the_ranks_together_give_one_ranks_results(self):
        ranks = dist.get_world_size()
        initialize_model_parallel(context_parallel_size=ranks)
        unit = 2 * ranks * SCALE
        length = 2 * unit
        mine, causal = my_tokens(length), band(length, length, after=0)

        def call(module, mask=None):
            return lambda *tensors: module(*tensors, mask)

        for heads, groups in (6, 6), (12, 2), (4, 1), (5, 1), (1, 1):
            module = core(heads=heads, groups=groups, built={"cp_comm_type": "p2p"})
            check(call(module), mine, causal, (heads, groups), heads=heads, groups=groups)
        check(call(core(window_size=(5, 0))), mine, band(length, length, 5, 0), "window")
        check(call(core(LikeTE), causal[mine]), mine, causal, "an ignored mask")
        for heads in 1, 6:
            mask = random_mask(2, heads, length, length) & band(length, length, 0, 0)
            check(call(core(), mask[:, :, mine]), mine, mask, "a mask's own rows")
            check(call(core(), mask), mine, mask, "a whole mask")
        latent = core(built={"k_channels": 3 * SIZE, "v_channels": 2 * SIZE})
        check(call(latent), mine, causal, "latent", sizes=(3 * SIZE, 2 * SIZE))
        module = core(heads=5, groups=1, softmax_type="learnable")
        dist.broadcast(module.softmax_offset.data, 0)
        check(call(module), mine, causal, "sinks", sinks=module.softmax_offset, heads=5, groups=1)
        if hasattr(TransformerConfig, "attention_cp_layout"):
            module = core()
            module.config.attention_cp_layout = "contiguous"
            in_order = torch.arange(length, device=DEVICE).chunk(ranks)[dist.get_rank()]
            check(call(module), in_order, causal, "contiguous")

        # Of the second document, every rank but the first has padding alone.
        lengths, padded = [2 * unit - 1, 1, 0, unit], [2 * unit, unit, 0, unit]
        for tail, is_causal in itertools.product([0, unit], [True, False]):
            tokens, params = sum(padded) + tail, packing(lengths, padded)
            numbers = document_numbers(lengths, padded, tokens)
            ahead = band(tokens, tokens, after=0 if is_causal else tokens)
            module = core(mask_type="causal" if is_causal else "padding")

            def attend(*tensors, module=module, params=params):
                rows = (tensor[:, 0] for tensor in tensors)
                return module(*rows, None, packed_seq_params=params)[:, None]

            mine, real = my_tokens(*padded, tail), (numbers >= 0)[:, None, None]
            check(attend, mine, (numbers[:, None] != numbers) | ahead, "packed", real, batch=1)
        offsets = params.cu_seqlens_q_padded
        dealt = utils.tex.thd_get_partitioned_indices(offsets, sum(padded), ranks, dist.get_rank())
        assert dealt.tolist() == my_tokens(*padded).tolist()

        # A microbatch that dynamic context parallelism keeps on one rank.
        alone = packing([length], local_cp_size=1, cp_group=dist.new_subgroups(1)[0])
        module, everything = core(), torch.arange(length, device=DEVICE)
        attend = functools.partial(attend, module=module, params=alone)
        check(attend, everything, causal, "alone", batch=1)

        tensors, _ = inputs(unit, batch=1)
        with mega_adapt.stock(), pytest.raises(RuntimeError, match="no context parallelism"):
            module(*tensors, None)
        with pytest.raises(NotImplementedError, match="attention_bias"):
            module(*tensors, None, attention_bias=torch.zeros(1))
        if not ON_GPU:  # there it ends the process
            with pytest.raises(RuntimeError, match=f"a multiple of {2 * ranks}"):
                attend(*tensors, params=packing([3, unit * ranks - 3]))


def gpt(latent=False, **options):
    torch.manual_seed(0)
    sizes = {"q_lora_rank": 8, "kv_lora_rank": 8, "qk_head_dim": 8, "qk_pos_emb_head_dim": 8}
    own = {**sizes, "v_head_dim": 8, "rope_type": "rope"} if latent else {"num_query_groups": 2}
    config = (MLATransformerConfig if latent else TransformerConfig)(
        num_layers=2,
        hidden_size=32,
        num_attention_heads=4,
        tensor_model_parallel_size=parallel_state.get_tensor_model_parallel_world_size(),
        context_parallel_size=parallel_state.get_context_parallel_world_size(),
        normalization="RMSNorm",
        add_bias_linear=False,
        use_cpu_initialization=True,
        init_method_std=0.2,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        **own,
        **options,
    )
    return tiny_gpt(config, 64, 64, one_layer_spec=True)


class TestWholeModels(DistributedTest):
    world_size = 2

    def test_packed_rows_with_rotary_positions_at_cp2_are_as_documents_alone(self):
        lengths, padded = [11, 1, 16], [12, 4, 16]
        tokens = torch.randint(64, (2, 1, 32), generator=torch.Generator().manual_seed(0))
        tokens, labels = tokens.to(DEVICE)
        numbers = document_numbers(lengths, padded, 32)
        variants = [{}, {"recompute_granularity": "selective"}, {"latent": True}]

        def losses_and_gradients(model, losses):
            losses.sum().backward()
            return [losses.detach(), *(parameter.grad for parameter in model.parameters())]

        initialize_model_parallel()
        wanted = []
        for options in variants:
            model, losses = gpt(**options), torch.zeros(1, 32, device=DEVICE)
            with mega_adapt.stock():
                for own in (numbers == number for number in range(3)):
                    losses[:, own] = model(tokens[:, own], None, None, labels=labels[:, own])
            wanted.append(losses_and_gradients(model, losses))

        for ranks in 1, 2:
            initialize_model_parallel(context_parallel_size=ranks)
            mine = my_tokens(*padded)
            params = packing(lengths, padded, max_seqlen_q=16, max_seqlen_kv=16)
            for options, (losses, *gradients) in zip(variants, wanted, strict=True):
                model = gpt(**options)
                own = model(
                    tokens[:, mine], None, None, labels=labels[:, mine], packed_seq_params=params
                )
                found = losses_and_gradients(model, own * (numbers[mine] >= 0))
                for gradient in found[1:]:
                    dist.all_reduce(gradient, group=parallel_state.get_context_parallel_group())
                assert_close(found, [losses[:, mine], *gradients], torch.float32, (ranks, options))
        assert status_of("DotProductAttention.forward").ran
