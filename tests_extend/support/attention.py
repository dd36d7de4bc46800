"""Attention in float64, a core attention module as Megatron builds it, and inputs for both."""

import itertools

import torch
from megatron.core import parallel_state
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.core.transformer.enums import AttnMaskType

from tests_extend.harness.machine import DEVICE, ON_GPU

# On a GPU, each kernel needs several tiles and a ragged last one.
SCALE, SIZE = (23, 64) if ON_GPU else (1, 8)
DTYPES = [torch.bfloat16, torch.float32] if ON_GPU else [torch.float32]
TOLERANCE = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.2e-2}


class LikeTE(DotProductAttention):
    follows_mask_type = True


def core(kind=DotProductAttention, mask_type="causal", heads=6, groups=2, built=(), **options):
    """`built` has keywords for the module, and `options` are the config's."""
    config = TransformerConfig(
        num_layers=4,
        hidden_size=heads * SIZE,
        num_attention_heads=heads,
        num_query_groups=groups,
        context_parallel_size=parallel_state.get_context_parallel_world_size(),
        init_method_std=1.0,
        **{"attention_dropout": 0.0, **options},
    )
    keywords = {"layer_number": 3, "attention_type": "self", **dict(built)}
    return kind(config=config, attn_mask_type=AttnMaskType[mask_type], **keywords)


def inputs(queries, keys=None, batch=2, heads=6, groups=2, sizes=(SIZE, SIZE), dtype=torch.float32):
    """Queries, keys and values, the last two as slices of one GEMM, and an upstream gradient."""
    generator = torch.Generator().manual_seed(queries)

    def random(*shape):
        return torch.randn(shape, generator=generator).to(DEVICE, dtype)

    key, value = random(keys or queries, batch, groups, sum(sizes)).split(list(sizes), -1)
    query = random(queries, batch, heads, sizes[0])
    return (query, key, value), random(queries, batch, heads * sizes[1])


def random_mask(*shape):
    return (torch.rand(shape, generator=torch.Generator().manual_seed(1)) < 0.4).to(DEVICE)


def band(queries, keys, before=10**6, after=10**6):
    """Hides all but the keys from `before` ahead of a query's number to `after` past it."""
    distance = torch.arange(keys, device=DEVICE) - torch.arange(queries, device=DEVICE)[:, None]
    return (distance < -before) | (distance > after)


def packing(lengths, padded=None, **options):
    def offsets(each):
        return torch.tensor([0, *itertools.accumulate(each)], dtype=torch.int32, device=DEVICE)

    options = {"max_seqlen_q": max(lengths), "max_seqlen_kv": max(lengths), **options}
    if padded:
        options.update(cu_seqlens_q_padded=offsets(padded), cu_seqlens_kv_padded=offsets(padded))
    return PackedSeqParams("thd", offsets(lengths), offsets(lengths), **options)


def document_numbers(lengths, padded, tokens):
    """-1 for padding."""
    numbers = []
    for number, (length, room) in enumerate(zip(lengths, padded or lengths, strict=True)):
        numbers += [number] * length + [-1] * (room - length)
    return torch.tensor(numbers + [-1] * (tokens - len(numbers)), device=DEVICE)


def formula(query, key, value, hidden=None, scale=None, bias=0, sinks=None, softcap=None):
    query, key, value = (t.double().permute(1, 2, 0, 3) for t in (query, key, value))
    mine = torch.arange(query.size(1)) // (query.size(1) // key.size(1))
    scores = query @ key[:, mine].mT * (scale or query.size(3) ** -0.5)
    scores = (scores if softcap is None else softcap * (scores / softcap).tanh()) + bias
    weights = scores.exp() if hidden is None else scores.exp() * ~hidden
    total = weights.sum(3, keepdim=True) + (0 if sinks is None else sinks.exp()[:, None, None])
    return (weights / total @ value[:, mine]).permute(2, 0, 1, 3).flatten(2)


def differentiate(function, tensors, upstream, *parameters):
    """The output, and the gradient of each tensor and parameter."""
    leaves = [tensor.detach().requires_grad_() for tensor in tensors]
    output = function(*leaves)
    wanted = [*leaves, *parameters]
    return output.detach(), *torch.autograd.grad(output, wanted, upstream.to(output.dtype))


def assert_close(found, wanted, dtype, what):
    for index, (one, other) in enumerate(zip(found, wanted, strict=True)):
        assert one.shape == other.shape, (what, dtype, index)
        size = max(other.double().norm().item(), 1e-2 * other.numel() ** 0.5)
        error = (one.double() - other.double()).norm().item() / size
        assert error <= TOLERANCE[dtype], (what, dtype, index, error)
