"""A GPT on one rank, in plain torch. It imports neither Megatron nor mega_adapt.

It computes in the type of its weights: float64 as the judge, and 16 bits as a yardstick. A
microbatch is one flat run of tokens, in which a row is just another document.
"""

import collections
import dataclasses
import math
from typing import NamedTuple

import torch
import torch.nn.functional as F

YARN_FACTOR, YARN_CONTEXT = 4.0, 256
EPSILON, ROTARY_BASE, MTP_WEIGHT, ADAPTER_SCALE = 1e-5, 10_000, 0.1, 2


@dataclasses.dataclass(frozen=True)
class Architecture:
    """What the weights' names and shapes leave open. Megatron's configs have the same fields."""

    num_attention_heads: int
    kv_channels: int
    normalization: str
    gated_linear_unit: bool
    layernorm_zero_centered_gamma: bool = False
    positions: str = "rope"  # or learned_absolute, llama3, yarn or mrope
    rotary_percent: float = 1.0
    rotary_interleaved: bool = False
    mrope_section: list[int] | None = None
    mscale_all_dim: float = 0.0
    qk_pos_emb_head_dim: int = 0
    tanh_gelu: bool = False
    moe_router_topk: int = 2
    moe_router_score_function: str = "softmax"
    moe_aux_loss_coeff: float = 0.0
    moe_z_loss_coeff: float | None = None
    calculate_per_token_loss: bool = False

    @classmethod
    def among(cls, keywords):
        names = {field.name for field in dataclasses.fields(cls)}
        return cls(**{name: keywords[name] for name in names & keywords.keys()})


class Microbatch(NamedTuple):
    tokens: torch.Tensor
    labels: torch.Tensor
    mask: torch.Tensor  # 1 where a token's loss counts
    documents: torch.Tensor  # the number of each token's document
    positions: torch.Tensor  # for mrope, three rows of them

    def ahead(self):
        """What follows each token in its document, and zero after the last."""
        goes_on = F.pad(self.documents[1:] == self.documents[:-1], (0, 1))
        return Microbatch(*(each.roll(-1, -1) * goes_on for each in self))


def _widened(x):
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _mean(losses, mask):
    return (losses * mask).sum() / mask.sum().clamp(min=1)


class Model:
    """One pass over a microbatch. `experts` has a [tokens, experts] mask for each MoE layer."""

    def __init__(self, architecture, weights, batch, experts):
        self.arch, self.weights, self.batch, self.experts = architecture, weights, batch, experts
        self.router_logits, self.router_losses = {}, collections.defaultdict(list)

    def losses(self):
        """Each token's loss, their mean with that of multi-token prediction, and the routers'."""
        x = self.embed(self.batch)
        layers = {int(name.split(".")[1]) for name in self.weights if name.startswith("layers.")}
        for index in range(len(layers)):
            x = self.layer(f"layers.{index}", x)
        x = self.norm("decoder.final_layernorm", x)
        each = self.token_losses(x)
        mean = _mean(each, self.batch.mask)
        if "mtp.eh_proj.weight" in self.weights:
            mean = mean + MTP_WEIGHT * self.loss_of_the_token_after(x, self.batch)
        factors = {"load_balancing_loss": self.arch.moe_aux_loss_coeff}
        factors["z_loss"] = self.arch.moe_z_loss_coeff
        return each, mean, sum(factors[name] * sum(it) for name, it in self.router_losses.items())

    def token_losses(self, x):
        return F.cross_entropy(self.logits(x), self.batch.labels, reduction="none")

    def loss_of_the_token_after(self, x, batch):
        ahead = batch.ahead()
        both = self.norm("mtp.enorm", self.embed(ahead)), self.norm("mtp.hnorm", x)
        x = self.layer("mtp.layer", self.linear("mtp.eh_proj", torch.cat(both, -1)))
        logits = self.logits(self.norm("mtp.final_layernorm", x))
        return _mean(F.cross_entropy(logits, ahead.labels, reduction="none"), ahead.mask)

    def hooked(self, name, output):
        """Where a subclass does what a forward hook on the module of that name does."""
        return output

    def embed(self, batch):
        x = self.weights["embedding.word_embeddings.weight"][batch.tokens]
        table = self.weights.get("embedding.position_embeddings.weight")
        return x if table is None else x + table[batch.positions]

    def logits(self, x):
        tied = self.weights["embedding.word_embeddings.weight"]
        logits = x @ self.weights.get("output_layer.weight", tied).T
        return _widened(self.hooked("output_layer", logits))

    def linear(self, name, x):
        product = self.hooked(name, x @ self.weights[f"{name}.weight"].T)
        if (down := self.weights.get(f"{name}.weight_down")) is not None:
            product = product + (ADAPTER_SCALE * x @ down.T) @ self.weights[f"{name}.lora_up"].T
        return product + self.weights.get(f"{name}.bias", 0)

    def norm(self, name, x):
        """A norm that has no weight is absent."""
        if f"{name}.weight" not in self.weights:
            return x
        y = _widened(x)
        if self.arch.normalization == "LayerNorm":
            y = y - y.mean(-1, keepdim=True)
        y = y / (y.square().mean(-1, keepdim=True) + EPSILON).sqrt()
        gain = _widened(self.weights[f"{name}.weight"]) + self.arch.layernorm_zero_centered_gamma
        return self.hooked(name, (y * gain + self.weights.get(f"{name}.bias", 0)).to(x.dtype))

    def layer(self, name, x):
        x = x + self.attention(f"{name}.self_attention", self.norm(f"{name}.input_layernorm", x))
        feed_forward = self.mixture if f"{name}.mlp.router.weight" in self.weights else self.mlp
        return x + feed_forward(f"{name}.mlp", self.norm(f"{name}.pre_mlp_layernorm", x))

    def attention(self, name, x):
        latent = f"{name}.linear_kv_up_proj.weight" in self.weights
        q, k, v = (self.latent_heads if latent else self.grouped_heads)(name, x)
        scale = _yarn_gain(self.arch.mscale_all_dim) ** 2 / math.sqrt(q.size(-1))
        visible = (self.batch.documents[:, None] == self.batch.documents).tril()
        scores = (torch.einsum("qhd,khd->hqk", q, k) * scale).masked_fill(~visible, -math.inf)
        mixed = torch.einsum("hqk,khd->qhd", scores.softmax(-1), v).flatten(1)
        return self.linear(f"{name}.linear_proj", self.hooked(f"{name}.core_attention", mixed))

    def grouped_heads(self, name, x):
        """The projection gives each group's queries, then its key, then its value."""
        heads = self.linear(f"{name}.linear_qkv", x).unflatten(-1, (-1, self.arch.kv_channels))
        groups = heads.unflatten(1, ((heads.size(1) - self.arch.num_attention_heads) // 2, -1))
        q = self.rotate(self.norm(f"{name}.q_layernorm", groups[:, :, :-2].flatten(1, 2)))
        k = self.rotate(self.norm(f"{name}.k_layernorm", groups[:, :, -2]))
        return q, *(each.repeat_interleave(groups.size(2) - 2, 1) for each in (k, groups[:, :, -1]))

    def latent_heads(self, name, x):
        """As in DeepSeek-V2: the end of each head rotates, and all keys share that end."""
        heads, end = self.arch.num_attention_heads, self.arch.qk_pos_emb_head_dim
        if f"{name}.linear_q_proj.weight" in self.weights:
            q = self.linear(f"{name}.linear_q_proj", x)
        else:
            q = self.norm(f"{name}.q_layernorm", self.linear(f"{name}.linear_q_down_proj", x))
            q = self.linear(f"{name}.linear_q_up_proj", q)
        q, down = q.unflatten(-1, (heads, -1)), self.linear(f"{name}.linear_kv_down_proj", x)
        latent = self.norm(f"{name}.kv_layernorm", down[:, :-end])
        kv = self.linear(f"{name}.linear_kv_up_proj", latent).unflatten(-1, (heads, -1))
        k, v = kv.tensor_split([q.size(-1) - end], -1)
        q_end, k_end = (self.rotate(it[..., -end:], neighbours=True) for it in (q, down[:, None]))
        q = torch.cat([q[..., :-end], q_end], -1)
        return q, torch.cat([k, k_end.expand(-1, heads, -1)], -1), v

    def rotate(self, x, neighbours=False):
        arch, positions = self.arch, self.batch.positions
        if arch.positions == "learned_absolute":
            return x
        width = int(x.size(-1) * arch.rotary_percent)
        angles = positions[..., None] * _frequencies(arch.positions, width)
        if arch.positions == "mrope":  # time, height and width each turn a section of the pairs
            sections = angles.split(arch.mrope_section, -1)
            angles = torch.cat([section[axis] for axis, section in enumerate(sections)], -1)
        gain = _yarn_gain(1) / _yarn_gain(arch.mscale_all_dim) if arch.positions == "yarn" else 1
        cos, sin = ((gain * each)[:, None].to(x.dtype) for each in (angles.cos(), angles.sin()))
        if neighbours or arch.rotary_interleaved:
            a, b = x[..., 0:width:2], x[..., 1:width:2]
        else:
            a, b = x[..., :width].chunk(2, -1)
        # Queries and keys leave in the same order, which is all that their product needs.
        return torch.cat([a * cos - b * sin, a * sin + b * cos, x[..., width:]], -1)

    def mlp(self, name, x):
        x = self.linear(f"{name}.linear_fc1", x)
        if self.arch.gated_linear_unit:
            gate, x = x.chunk(2, -1)
            x = F.silu(gate) * x
        else:
            x = F.gelu(x, approximate="tanh" if self.arch.tanh_gelu else "none")
        return self.linear(f"{name}.linear_fc2", x)

    def mixture(self, name, x):
        chosen, router = self.experts[name], f"{name}.router"
        logits = _widened(x) @ _widened(self.weights[f"{router}.weight"]).T
        logits = self.router_logits[name] = logits + self.weights.get(f"{router}.bias", 0)
        softmax = self.arch.moe_router_score_function == "softmax"
        scores = logits.softmax(-1) if softmax else logits.sigmoid()
        shares, loads = (
            F.normalize(scores, p=1).mean(0),
            F.normalize(chosen.to(scores).sum(0), 1, 0),
        )
        self.router_losses["load_balancing_loss"].append(len(loads) * shares @ loads)
        if self.arch.moe_z_loss_coeff:
            self.router_losses["z_loss"].append(logits.logsumexp(-1).square().mean())

        y = torch.zeros_like(x)
        for index, share in enumerate(F.normalize(scores * chosen, p=1).T):
            (rows,) = chosen[:, index].nonzero().T
            output = share[rows, None] * self.mlp(f"{name}.experts.{index}", x[rows])
            y = y.index_add(0, rows, output.to(x.dtype))
        if f"{name}.shared_experts.linear_fc1.weight" not in self.weights:
            return y
        gate = self.weights.get(f"{name}.shared_experts.gate_weight")
        shared = self.mlp(f"{name}.shared_experts", x)
        return y + (shared if gate is None else shared * (x @ gate.T).sigmoid())


def _frequencies(kind, width):
    pairs = torch.arange(width // 2, dtype=torch.float64)
    plain = ROTARY_BASE ** (-2 * pairs / width)
    if kind == "llama3":  # 8 times slower below one turn in 8,192 tokens, and unchanged above four
        return torch.lerp(plain / 8, plain, ((8192 * plain / math.tau - 1) / 3).clamp(0, 1))
    if kind == "yarn":  # slower below one turn in the original context, and unchanged above 32
        fast, slow = (
            width / 2 * math.log(YARN_CONTEXT / math.tau / n, ROTARY_BASE) for n in (32, 1)
        )
        ramp = (pairs - math.floor(fast)) / (math.ceil(slow) - math.floor(fast))
        return torch.lerp(plain, plain / YARN_FACTOR, ramp.clamp(0, 1))
    return plain


def _yarn_gain(strength):
    return 1 + 0.1 * strength * math.log(YARN_FACTOR)
