"""One MoE layer under Megatron's DDP, on any layout, and the same layer as a loop in float64."""

import re
import zlib
from functools import partial
from typing import NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core import distributed
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe import moe_utils
from megatron.core.transformer.spec_utils import build_module

from tests_extend.harness.machine import DEVICE
from tests_extend.support.gpt import LLAMA
from tests_extend.support.spec_models import local_name
from tests_extend.support.wire import Wire

HIDDEN, WIDTH, EXPERTS, LENGTH, ROWS = 32, 32, 8, 12, 2
AUX = 0.1


class Layout(NamedTuple):
    tp: int = 1
    ep: int = 1
    expert_tp: int = 1

    @property
    def ranks(self):
        return max(self.tp, self.ep * self.expert_tp)

    @property
    def sizes(self):
        return {
            "tensor_model_parallel_size": self.tp,
            "expert_model_parallel_size": self.ep,
            "expert_tensor_parallel_size": self.expert_tp,
        }


def config_of(layout, **options):
    usual = {
        "num_layers": 1,
        "hidden_size": HIDDEN,
        "num_attention_heads": 2,
        "num_moe_experts": EXPERTS,
        "moe_ffn_hidden_size": WIDTH,
        "moe_router_topk": 3,
        "moe_aux_loss_coeff": AUX,
        "moe_grouped_gemm": False,
        "moe_token_dispatcher_type": "alltoall",
        "transformer_impl": "local",
        "sequence_parallel": layout.tp > 1,
    }
    return TransformerConfig(**usual | LLAMA | layout.sizes | options)


def _drawn(*key, shape):
    return torch.randn(
        shape, generator=torch.Generator().manual_seed(zlib.crc32(repr(key).encode()))
    )


def whole_weight(name, shape, lopsided=False):
    """Exact in bf16. If `lopsided`, the router gives the second half of the experts nothing."""
    weight = (0.2 * _drawn(name, shape=shape)).bfloat16().float()
    if lopsided and name == "router.weight":
        weight[:, 0] = 3 - 6 * (torch.arange(EXPERTS) >= EXPERTS // 2)
    return weight


def tokens_of(rank):
    """The layer's input, and its output's gradient. The first feature is always 1."""
    both = _drawn(rank, shape=(2, LENGTH, ROWS, HIDDEN)).bfloat16().float()
    both[0, ..., 0] = 1
    return both


def _shards(layer):
    """Each parameter, with the name and shape of its whole weight, and its place in that."""
    for name, weight in layer.named_parameters():
        name = re.sub(
            r"experts\.local_experts\.(\d+)",
            lambda found: f"expert {layer.local_expert_indices[int(found[1])]}",
            local_name(name),
        )
        routed = name.startswith("expert ")
        group = layer.token_dispatcher.tp_group if routed else layer.attn_tp_group
        rank, size, (rows, columns) = group.rank(), group.size(), weight.view(len(weight), -1).shape
        if name.endswith("linear_fc1.weight"):
            halves = 1 + layer.config.gated_linear_unit
            place = torch.arange(rows * size).view(halves, size, -1)[:, rank].flatten()
            yield weight, name, (rows * size, columns), place
        elif name.endswith("linear_fc2.weight"):
            place = slice(None), slice(rank * columns, (rank + 1) * columns)
            yield weight, name, (rows, columns * size), place
        else:
            yield weight, name, weight.shape, ...


def build(config, lopsided=False, frozen=None, **buckets):
    """The layer, and its DDP."""
    block = get_gpt_decoder_block_spec(config, config.transformer_impl != "local")
    spec = block.layer_specs[0].submodules.mlp
    layer = spec(config=config) if isinstance(spec, partial) else build_module(spec, config=config)
    layer.set_layer_number(1)
    layer.to(DEVICE, config.params_dtype)
    for weight, name, shape, place in _shards(layer):
        weight.data.copy_(whole_weight(name, shape, lopsided)[place])
        weight.requires_grad_(not (frozen and re.search(frozen, name)))
    buckets = distributed.DistributedDataParallelConfig(grad_reduce_in_fp32=True, **buckets)
    return layer, distributed.DistributedDataParallel(config, buckets, layer)


def one_pass(layer, ddp, padded=False):
    """Its figures by name, with a weight's gradient placed in its whole; and its collectives."""
    config = layer.config
    x, upstream = (t.to(DEVICE, config.params_dtype, copy=True) for t in tokens_of(dist.get_rank()))
    mask = torch.arange(LENGTH) >= torch.tensor([[LENGTH - 1 - dist.get_rank()], [5]])
    ddp.zero_grad_buffer()
    with Wire() as wire, ddp.no_sync():
        output, bias = ddp(x.requires_grad_(), padding_mask=mask.to(DEVICE) if padded else None)
        output.backward(upstream)
    assert bias is None
    figures = {"output": output, "input": x.grad, "counts": layer.router.local_tokens_per_expert}
    for weight, name, shape, place in _shards(layer):
        if weight.requires_grad:
            figures[name] = torch.zeros(shape, device="cpu")
            figures[name][place] = weight.main_grad.cpu()
    moe_utils.track_moe_metrics(1, 0, None, total_loss_dict=(logged := {}), num_layers=1)
    figures |= {name: loss for name, loss in logged.items() if loss}  # an earlier layer's stay at 0
    if "z_loss" in figures:  # before 0.19 stock logs each rank's own, and we their mean
        dist.all_reduce(figures["z_loss"].div_(dist.get_world_size()))
    arrays = {k: v.detach().double().cpu().numpy() for k, v in figures.items() if v is not None}
    return arrays, wire.collectives


def in_float64(layout, shared=False, latent=None, lopsided=False):
    """For `config_of`'s router and activation: all ranks' outputs, and the summed gradients."""
    weights, inner = {}, latent or HIDDEN

    def linear(x, name, width):
        if name not in weights:
            whole = whole_weight(name, (width, x.size(-1)), lopsided)
            weights[name] = whole.double().requires_grad_()
        return x @ weights[name].t()

    def mlp(x, name):
        gate, up = linear(x, f"{name}.linear_fc1.weight", 2 * WIDTH).chunk(2, -1)
        return linear(F.silu(gate) * up, f"{name}.linear_fc2.weight", x.size(-1))

    x, upstream = torch.stack([tokens_of(rank) for rank in range(layout.ranks)], 1).double()
    x = x.clone().requires_grad_()
    logits = linear(x, "router.weight", EXPERTS)
    taken = logits >= logits.topk(3).values[..., -1:]
    probs = logits.masked_fill(~taken, -torch.inf).softmax(-1)
    routed = linear(x, "fc1_latent_proj.weight", inner) if latent else x
    output = sum(probs[..., e, None] * mlp(routed, f"expert {e}") for e in range(EXPERTS))
    if latent:
        output = linear(output, "fc2_latent_proj.weight", HIDDEN)
    if shared:
        gate = linear(x, "shared_experts.gate_weight", 1).sigmoid()
        output = output + gate * mlp(x, "shared_experts")

    by_replica = layout.ranks // layout.tp, -1, EXPERTS
    load, score = (each.view(by_replica).mean(1) for each in (taken.double(), logits.softmax(-1)))
    balance = (load * score).sum(1) * EXPERTS / 3
    ((output * upstream).sum() + AUX * balance.sum()).backward()
    figures = {"output": output, "input": x.grad, "load_balancing_loss": balance.mean()}
    figures |= {name: weight.grad for name, weight in weights.items()}
    return {name: value.detach().numpy() for name, value in figures.items()}
