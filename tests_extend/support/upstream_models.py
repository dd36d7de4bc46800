"""Small GPTs that meet Megatron's own faults, and the same models in float64 on one rank."""

import math
import zlib

import torch
import torch.nn.functional as F
from megatron.core import distributed, parallel_state

from tests_extend.harness.machine import DEVICE
from tests_extend.support.gpt import running_sizes, tiny_config, tiny_gpt
from tests_extend.support.spec_models import local_name

VOCAB_SIZE, LENGTH, HIDDEN, HEADS, WIDTH = 32, 16, 32, 2, 16
TOLERANCE = 1e-4


def config_of(**options):
    usual = {"normalization": "RMSNorm", "add_bias_linear": False, "use_cpu_initialization": False}
    options = usual | running_sizes("tensor_model") | options
    return tiny_config(hidden_size=HIDDEN, num_attention_heads=HEADS, **options)


def _names_and_shards(model):
    """Each parameter, its name in the whole model, and its dimension, group and rank, if split."""
    config = model.config
    experts = (config.num_moe_experts or 0) // config.expert_model_parallel_size
    first = experts * parallel_state.get_expert_model_parallel_rank()
    for name, parameter in model.named_parameters():
        name, group = local_name(name), parallel_state.get_tensor_model_parallel_group()
        if "local_experts." in name:
            start, rest = name.split("local_experts.")
            name = f"{start}{first + int(rest[0])}{rest[1:]}"
            group = parallel_state.get_expert_tensor_parallel_group()
        is_whole = "norm" in name or "router" in name or name.endswith(("fc2.bias", "proj.bias"))
        is_whole |= "down_proj" in name and not parameter.tensor_model_parallel
        dimension = int(name.endswith(("fc2.weight", "linear_proj.weight")))
        parts, part = (1, 0) if is_whole else (group.size(), group.rank())
        yield parameter, name, dimension, parts, part


def _draw(name, shape):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(zlib.crc32(name.encode())))
    return values * 0.2 + ("norm" in name)


def build(config, te_spec=False, trains=lambda name: True, **options):
    """The model in its DDP, and its weights as float64 leaves, unsplit."""
    model = tiny_gpt(config, VOCAB_SIZE, LENGTH, te_spec, **options)
    whole = {}
    for parameter, name, dimension, parts, part in _names_and_shards(model):
        shape = list(parameter.shape)
        shape[dimension] *= parts
        parameter.data.copy_(_draw(name, shape).chunk(parts, dimension)[part])
        parameter.requires_grad_(trains(name))
        start, _, rest = name.partition(".experts.")
        copies = range(config.num_moe_experts) if rest else ()
        for each in [f"{start}.experts.{index}{rest[1:]}" for index in copies] or [name]:
            whole[each] = _draw(each, shape).double().requires_grad_()
    buckets = distributed.DistributedDataParallelConfig()
    return distributed.DistributedDataParallel(config, buckets, model), whole


def tokens_of(rank=0, rows=2):
    draw = torch.Generator().manual_seed(rank)
    return torch.randint(VOCAB_SIZE, (rows, LENGTH + 1), generator=draw)


def run(ddp, tokens, positions=None, **options):
    tokens, mask = tokens.to(DEVICE), None
    loss = ddp(tokens[:, :-1], positions, mask, labels=tokens[:, 1:], **options).mean()
    loss.backward()
    distributed.finalize_model_grads([ddp])
    return loss.item()


def assert_right_gradients(ddp, whole):
    gaps = {}
    for parameter, name, dimension, parts, part in _names_and_shards(ddp.module):
        if parameter.requires_grad:
            true = whole[name].grad.chunk(parts, dimension)[part]
            gaps[name] = float((parameter.main_grad.cpu() - true).norm() / true.norm())
    assert gaps
    assert not (wrong := {n: round(g, 4) for n, g in gaps.items() if not g < TOLERANCE}), wrong


def plain_angles(width):
    """[tokens, width / 2]."""
    return torch.arange(LENGTH).double()[:, None] * 10000 ** (-torch.arange(0, width, 2) / width)


def rotate(x, angles, scale=1.0):
    """x is [..., tokens, heads, width], and the columns after the angles' stay as they are."""
    cos, sin = (scale * each[:, None] for each in (angles.cos(), angles.sin()))
    half = angles.size(-1)
    a, b, rest = x[..., :half], x[..., half : 2 * half], x[..., 2 * half :]
    return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], -1)


def true_loss(whole, config, tokens, angles=None, scale=1.0, documents=None):
    """`documents` numbers the document of each token."""

    def norm(x, name):
        weight = whole.get(f"{name}.weight")
        return x if weight is None else F.rms_norm(x, x.shape[-1:], weight, 1e-5)

    def linear(x, name):
        return F.linear(x, whole[f"{name}.weight"], whole.get(f"{name}.bias"))

    def heads(x):
        return x.unflatten(-1, (HEADS, -1))

    def mlp(x, name):
        return linear(F.gelu(linear(x, f"{name}.linear_fc1")), f"{name}.linear_fc2")

    def plain_qkv(x, name):
        query, key, value = heads(linear(x, f"{name}.linear_qkv")).chunk(3, -1)
        turn = plain_angles(WIDTH) if angles is None else angles
        return rotate(query, turn, scale), rotate(key, turn, scale), value

    def latent_qkv(x, name):
        def turned(x):  # pairs are neighbours
            return rotate(torch.cat([x[..., ::2], x[..., 1::2]], -1), plain_angles(x.size(-1)))

        if config.q_lora_rank:
            query = norm(linear(x, f"{name}.linear_q_down_proj"), f"{name}.q_layernorm")
            query = heads(linear(query, f"{name}.linear_q_up_proj"))
        else:
            query = heads(linear(x, f"{name}.linear_q_proj"))
        joined, rank, width = linear(x, f"{name}.linear_kv_down_proj"), config.kv_lora_rank, WIDTH
        latent = norm(joined[..., :rank], f"{name}.kv_layernorm")
        key, value = heads(linear(latent, f"{name}.linear_kv_up_proj")).split(width, -1)
        shared = turned(joined[..., None, rank:]).expand(-1, -1, HEADS, -1)
        query = torch.cat([query[..., :width], turned(query[..., width:])], -1)
        return query, torch.cat([key, shared], -1), value

    seen = torch.ones(LENGTH, LENGTH, dtype=torch.bool).tril()
    if documents is not None:
        seen &= documents[:, None] == documents
    x = whole["embedding.word_embeddings.weight"][tokens[:, :-1]]
    for layer in (f"decoder.layers.{index}" for index in range(config.num_layers)):
        project = latent_qkv if config.multi_latent_attention else plain_qkv
        query, key, value = project(norm(x, f"{layer}.input_layernorm"), f"{layer}.self_attention")
        scores = torch.einsum("bqhd,bkhd->bhqk", query, key) / math.sqrt(key.size(-1))
        shares = scores.masked_fill(~seen, -math.inf).softmax(-1)
        mixed = torch.einsum("bhqk,bkhd->bqhd", shares, value).flatten(2)
        x = x + linear(mixed, f"{layer}.self_attention.linear_proj")
        y = norm(x, f"{layer}.pre_mlp_layernorm")
        if config.num_moe_experts:
            best, chosen = linear(y, f"{layer}.mlp.router").topk(config.moe_router_topk)
            for expert in range(config.num_moe_experts):
                share = (best.softmax(-1) * (chosen == expert)).sum(-1, keepdim=True)
                x = x + share * mlp(y, f"{layer}.mlp.experts.{expert}")
        else:
            x = x + mlp(y, f"{layer}.mlp")
    logits = linear(norm(x, "decoder.final_layernorm"), "output_layer")
    return F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
