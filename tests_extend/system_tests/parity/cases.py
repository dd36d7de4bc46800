"""What a seed stands for. It gives the same case on every machine."""

import dataclasses
import random
import zlib

from tests_extend.support.release import RELEASE
from tests_extend.system_tests.parity.habits import HABITS
from tests_extend.system_tests.parity.model import YARN_CONTEXT, YARN_FACTOR


@dataclasses.dataclass(frozen=True)
class Case:
    seed: int
    habit: str
    tp: int
    pp: int
    dp: int
    cp: int
    dtype: str
    split: list[list[int]]  # real layers, by pipeline rank and virtual chunk
    noop_chunks: list[int]  # in our model, each of these chunks has a no-op layer too
    model: dict  # keywords of TransformerConfig
    buckets: dict  # keywords of DistributedDataParallelConfig
    optimizer: dict  # keywords of OptimizerConfig
    optimizer_form: dict  # more of them, for our side alone: stock would need Transformer Engine
    settings: dict  # mega_adapt's
    fusions: list[str]  # flags that stock needs Apex or Transformer Engine for, and trains without
    te_spec: bool  # whether we build Transformer Engine's layer spec; stock builds the local one
    positions: str  # one of those in model.py
    rotary_percent: float
    tied: bool
    frozen: str
    loss_mask: str
    passes_attention_mask: bool
    packing: str | None  # what a packed row gives as its `max_seqlen`
    adapters: bool  # Megatron-Bridge's, on every linear layer of the blocks but the experts'

    @property
    def world_size(self):
        return self.tp * self.pp * self.dp * self.cp

    @property
    def chunks(self):
        return len(self.split[0])

    def place_of_the_noop(self, chunk):
        return self.seed % (self.split[chunk % self.pp][chunk // self.pp] + 1)

    @property
    def last_rank_recomputes(self):
        """A real layer. The method `block` takes only the first layer of each chunk."""
        chunks = range(self.pp - 1, self.pp * self.chunks, self.pp)
        only_noops = all(c in self.noop_chunks and not self.place_of_the_noop(c) for c in chunks)
        method = self.model.get("recompute_method")
        return method == "uniform" or (method == "block" and not only_noops)

    @property
    def latent(self):
        return "kv_lora_rank" in self.model

    @property
    def needs_our_attention(self):
        return self.packing or self.cp > 1 or self.latent

    @property
    def suits_stock(self):
        """Whether stock trains it without Transformer Engine, and is not known to be wrong."""
        model = self.model
        return not (
            self.needs_our_attention
            or self.adapters
            or (RELEASE == (0, 18) and model["mtp_num_layers"] and "recompute_method" in model)
            or "layernorm" in model.get("recompute_modules", ())  # it would compile C++
            or (self.positions == "yarn" and self.rotary_percent < 1)
            or ("num_moe_experts" in model and model["add_bias_linear"])
            or (model.get("recompute_modules") == ["mlp"] and model["add_bias_linear"])
            or (self.frozen == "the embedding" and "recompute_method" in model)
            or (self.frozen == "the layers' matrices" and model["add_qkv_bias"])
        )


def draw(seed):
    def pick(aspect, *values):
        """Each aspect has its own generator, so that adding one leaves the others as they were."""
        return random.Random(f"{seed} {aspect}").choice(values)

    adapters = seed >= FIRST_WITH_ADAPTERS
    habit = "Plain" if adapters else list(HABITS)[seed % len(HABITS)]
    tp, pp, dp, cp = pick("layout", *_LAYOUTS)
    dtype = pick("dtype", "float32", "float32", "float32", "bfloat16", "bfloat16", "float16")
    chunks = pick("chunks", 1, 2) if pp > 1 else 1
    split = [[pick(f"layers {r} {c}", 1, 1, 2) for c in range(chunks)] for r in range(pp)]
    noops = [chunk for chunk in range(pp * chunks) if pick(f"no-op {chunk}", True, False)]
    model = _layers(pick) | _recomputation(pick)
    positions = pick("positions", "rope", "rope", "learned_absolute", "llama3", "yarn", "mrope")
    rotary_percent = pick("rotary part", 1.0, 1.0, 0.5)
    if pick("latent attention", True, False, False, False) and not adapters:
        positions, rotary_percent = pick("latent positions", "rope", "yarn"), 1.0
        model |= _latent_attention(pick, positions, model["qk_layernorm"])
    elif positions in ("rope", "llama3"):  # Megatron interleaves no others
        model["rotary_interleaved"] = pick("interleaved", False, True)
    elif positions == "mrope":
        model["mrope_section"] = [2, 3, 3] if rotary_percent == 1 else [2, 1, 1]
    if positions == "learned_absolute" and pp > 1:
        model["mtp_num_layers"] = None  # we refuse it, as Megatron's command line does
    if pick("experts", True, False, False):
        model |= _experts(pick, tp, dp * cp, model["add_bias_linear"])
    if model.get("recompute_granularity") == "selective":
        feed_forward = "moe" if "num_moe_experts" in model else "mlp"
        projections = ["mla_up_proj"] * ("kv_lora_rank" in model)
        model["recompute_modules"] = pick(
            "recomputed", ["core_attn"], [feed_forward], ["layernorm", *projections]
        )
    # Megatron trains experts at TP > 1 only with sequence parallelism.
    parallel = "num_moe_experts" in model or pick("sequence parallel", True, False)
    model["sequence_parallel"] = tp > 1 and parallel
    # Megatron fuses a plain GELU only with its bias.
    model["bias_activation_fusion"] &= model["gated_linear_unit"] or model["add_bias_linear"]
    buckets = _buckets(pick, dp, dtype, model)
    # Stock's precision-aware step clips no fp16 gradients, and rounds bf16 ones as it clips them.
    suits_the_step = dtype == "bfloat16" and not HABITS[habit].imports_us_late
    suits_the_step |= dtype != "float32" and buckets["grad_reduce_in_fp32"]
    has_masters_in_shards = buckets["use_distributed_optimizer"] and suits_the_step
    return Case(
        seed=seed,
        habit=habit,
        tp=tp,
        pp=pp,
        dp=dp,
        cp=cp,
        dtype=dtype,
        split=split,
        noop_chunks=noops * pick("no-ops", 0, 0, 1),
        model=model,
        buckets=buckets,
        optimizer_form=_optimizer_form(pick) if has_masters_in_shards else {},
        optimizer={
            "lr": 0.01,
            "adam_eps": 0.01,  # an update then shows its gradient's size, and not only its sign
            "use_distributed_optimizer": buckets["use_distributed_optimizer"],
            "clip_grad": pick("clipping", 0.0, 0.1, 100.0),
            "weight_decay": pick("decay", 0.0, 0.1),
        },
        # At 0.001 MiB, the logits make several chunks.
        settings=pick("head", {}, {"head_memory_mib": 0.001})
        | {"verify": pick("verify", 0, 0, 2)}
        | {"activation_memory_mib": pick("activation memory", None, 0.02, "inf")},
        fusions=[flag for flag in _FUSIONS if pick(flag, True, False)],
        te_spec=HABITS[habit].allows_te_spec and pick("spec", True, False),
        rotary_percent=rotary_percent,
        positions=positions,
        tied=pick("tied", True, False),
        frozen="all but adapters"
        if adapters
        else pick("frozen", "nothing", "nothing", *[*FROZEN][:-1]),
        adapters=adapters,
        loss_mask=pick("loss mask", "nothing", "at random", "prompts", "whole microbatches"),
        passes_attention_mask=pick("attention mask", True, False),
        packing=pick("packing", None, None, None, None, "the longest document", "the row"),
    )


FROZEN = {
    "nothing": lambda name: False,
    "the head": lambda name: "output_layer" in name,
    "the embedding": lambda name: "embedding" in name,
    "norms": lambda name: "norm" in name,
    "attention": lambda name: "self_attention" in name,
    "the layers' matrices": lambda name: "linear_" in name and name.endswith("weight"),
    "a third": lambda name: zlib.crc32(name.rpartition(".")[0].encode()) % 3 == 0,
    "all but adapters": lambda name: not name.endswith(("weight_down", "lora_up")),
}
FIRST_WITH_ADAPTERS = 300
# As (TP, PP, DP, CP). Eight ranks cost most, and are drawn least.
_LAYOUTS = [
    *[(1, 1, 1, 1), (1, 2, 1, 1), (1, 1, 2, 1), (1, 3, 1, 1), (1, 1, 3, 1), (1, 1, 4, 1)],
    *[(2, 1, 1, 1), (2, 2, 1, 1), (2, 1, 2, 1), (1, 2, 2, 1)] * 2,
    *[(1, 1, 1, 2), (2, 1, 1, 2), (1, 2, 1, 2), (1, 1, 2, 2)],
    (2, 2, 2, 1),
]
_FUSIONS = [
    "gradient_accumulation_fusion",
    "apply_rope_fusion",
    "persist_layer_norm",
    "masked_softmax_fusion",
]


def _layers(pick):
    norm = pick("norm", "RMSNorm", "RMSNorm", "LayerNorm")
    bias = pick("bias", False, False, True)
    return {
        "normalization": norm,
        "gated_linear_unit": pick("gated", True, True, False),
        "add_bias_linear": bias,
        "add_qkv_bias": bias or pick("qkv bias", False, False, True),
        "num_query_groups": pick("query groups", 2, 4),
        # A bias on the keys has a true gradient of zero, so only rounding would be compared.
        "qk_layernorm": norm == "RMSNorm" and pick("qk norm", True, False),
        "mtp_num_layers": pick("mtp", None, None, None, 1),
        "bias_dropout_fusion": pick("residual fusion", True, False),
        "bias_activation_fusion": pick("activation fusion", True, False),
        "cross_entropy_loss_fusion": pick("loss fusion", True, False),
        "calculate_per_token_loss": pick("per token", True, False),
    }


def _latent_attention(pick, positions, norms):
    yarn = {
        "rotary_scaling_factor": YARN_FACTOR,
        "original_max_position_embeddings": YARN_CONTEXT,
        "mscale_all_dim": pick("softmax gain", 0.0, 1.0),
    }
    return (yarn if positions == "yarn" else {}) | {
        "rope_type": positions,
        "num_query_groups": 4,
        "q_lora_rank": 24
        if norms
        else pick("query rank", 24, None),  # the local spec's norm needs one
        "kv_lora_rank": 16,
        "qk_head_dim": 16,
        "qk_pos_emb_head_dim": 8,
        "v_head_dim": pick("value head", 16, 24),
    }


def _recomputation(pick):
    full = {"recompute_granularity": "full", "recompute_num_layers": 1}
    return pick(
        "recomputation",
        {},
        {},
        {"recompute_granularity": "selective"},
        full | {"recompute_method": "uniform"},
        full | {"recompute_method": "block"},
    )


def _experts(pick, tp, dp, biases):
    dispatcher = pick("dispatcher", "alltoall", "allgather")
    shards = 1 if biases else pick("expert shards", 1, tp)
    replicas = tp * dp // shards
    shared = {"moe_shared_expert_intermediate_size": 32}
    overlap = {"moe_shared_expert_overlap": dispatcher == "alltoall"}
    unfused = {"bias_activation_fusion": False, "bias_dropout_fusion": False}
    gated = {"moe_shared_expert_gate": True}
    shared = pick("shared", {}, {}, shared, shared | overlap, shared | gated)
    return {
        # Megatron allows biases in no split, shared or fused experts.
        **(unfused if biases else shared),
        "moe_router_score_function": pick("scores", "softmax", "softmax", "sigmoid"),
        "moe_z_loss_coeff": pick("z-loss", None, None, 0.01),
        "num_moe_experts": 4,
        "expert_model_parallel_size": pick("ep", *(n for n in (1, 2, 2, 4) if replicas % n == 0)),
        "expert_tensor_parallel_size": shards,
        "moe_router_topk": 2,
        "moe_token_dispatcher_type": dispatcher,
        "moe_aux_loss_coeff": 0.01,
        "moe_router_dtype": "fp32",
    }


def _optimizer_form(pick):
    aware = {"use_precision_aware_optimizer": True}
    offloaded = aware | {
        "optimizer_cpu_offload": True,
        "optimizer_offload_fraction": pick("offloaded share", 0.4, 1.0),
        "overlap_cpu_optimizer_d2h_h2d": pick("overlapped copies", True, False),
    }
    aware["store_param_remainders"] = pick("remainders", True, True, False)
    return pick("optimizer form", {}, aware, offloaded)


def _buckets(pick, dp, dtype, model):
    sharded, overlap = pick("sharded", True, False), pick("overlap", True, True, False)
    two_instances = sharded and dp == 4 and "num_moe_experts" not in model
    averaged = not model["calculate_per_token_loss"] and pick("average", True, False, False)
    return {
        "use_distributed_optimizer": sharded,
        "num_distributed_optimizer_instances": pick("instances", 1, 2) if two_instances else 1,
        "overlap_grad_reduce": overlap,
        "overlap_param_gather": sharded and overlap and pick("gather", True, False),
        "grad_reduce_in_fp32": pick("fp32 gradients", True, True, False),
        "average_in_collective": averaged,
        "check_for_nan_in_grad": dtype != "float16" and pick("check", True, True, False),
        "bucket_size": pick("bucket size", 2000, 10_000, None),
    }
