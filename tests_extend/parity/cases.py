"""What a seed stands for. It gives the same case on every machine."""

import dataclasses
import random

from tests_extend.parity.habits import HABITS


@dataclasses.dataclass(frozen=True)
class Case:
    seed: int
    habit: str
    tp: int
    pp: int
    dp: int
    dtype: str
    split: list[list[int]]  # real layers, by pipeline rank and virtual chunk
    noop_chunks: list[int]  # in our model, each of these chunks has a no-op layer too
    model: dict  # keywords of TransformerConfig
    buckets: dict  # keywords of DistributedDataParallelConfig
    optimizer: dict  # keywords of OptimizerConfig
    settings: dict  # mega_adapt's
    fusions: list[str]  # flags that stock needs Apex or Transformer Engine for, and trains without
    te_spec: bool  # whether we build Transformer Engine's layer spec; stock builds the local one
    positions: str
    rotary_percent: float
    tied: bool
    frozen: str
    loss_mask: str
    passes_attention_mask: bool

    @property
    def world_size(self):
        return self.tp * self.pp * self.dp

    @property
    def chunks(self):
        return len(self.split[0])


def draw(seed):
    def pick(aspect, *values):
        """Each aspect has its own generator, so that adding one leaves the others as they were."""
        return random.Random(f"{seed} {aspect}").choice(values)

    habit = list(HABITS)[seed % len(HABITS)]
    tp, pp, dp = pick("layout", *_LAYOUTS)
    dtype = pick("dtype", "float32", "float32", "float32", "bfloat16", "bfloat16", "float16")
    chunks = pick("chunks", 1, 2) if pp > 1 else 1
    split = [[pick(f"layers {r} {c}", 1, 1, 2) for c in range(chunks)] for r in range(pp)]
    noops = [chunk for chunk in range(pp * chunks) if pick(f"no-op {chunk}", True, False)]
    model = _layers(pick) | _recomputation(pick)
    if pick("experts", True, False, False):
        model |= _experts(pick, tp, dp, dtype)
        if model.get("recompute_granularity") == "selective":
            model["recompute_modules"] = pick("recomputed", ["core_attn"], ["moe"])
    # Megatron trains experts at TP > 1 only with sequence parallelism.
    parallel = "num_moe_experts" in model or pick("sequence parallel", True, False)
    model["sequence_parallel"] = tp > 1 and parallel
    buckets = _buckets(pick, dp, dtype, model)
    return Case(
        seed=seed,
        habit=habit,
        tp=tp,
        pp=pp,
        dp=dp,
        dtype=dtype,
        split=split,
        noop_chunks=noops * pick("no-ops", 0, 0, 1),
        model=model,
        buckets=buckets,
        optimizer={
            "use_distributed_optimizer": buckets["use_distributed_optimizer"],
            "clip_grad": pick("clipping", 0.0, 0.1, 100.0),
            "weight_decay": pick("decay", 0.0, 0.1),
        },
        # At 0.001 MiB, the logits make several chunks.
        settings=pick("head", {}, {"head_memory_mib": 0.001}) | {"verify": pick("verify", 0, 0, 2)},
        fusions=[flag for flag in _FUSIONS if pick(flag, True, False)],
        te_spec=HABITS[habit].allows_te_spec and pick("spec", True, False),
        rotary_percent=pick("rotary part", 1.0, 1.0, 0.5),
        positions=pick("positions", "rope", "rope", "learned_absolute"),
        tied=pick("tied", True, False),
        frozen=pick("frozen", "nothing", "nothing", "the head", "norms", "attention", "a third"),
        loss_mask=pick("loss mask", "nothing", "at random", "prompts", "whole microbatches"),
        passes_attention_mask=pick("attention mask", True, False),
    )


# As (TP, PP, DP). Eight ranks cost most, and are drawn least.
_LAYOUTS = [
    *[(1, 1, 1), (2, 1, 1), (1, 2, 1), (1, 1, 2), (1, 3, 1), (1, 1, 3), (1, 1, 4)],
    *[(2, 2, 1), (2, 1, 2), (1, 2, 2)] * 2,
    (2, 2, 2),
]
_FUSIONS = [
    "gradient_accumulation_fusion",
    "apply_rope_fusion",
    "persist_layer_norm",
    "masked_softmax_fusion",
]


def _layers(pick):
    norm = pick("norm", "RMSNorm", "RMSNorm", "LayerNorm")
    return {
        "normalization": norm,
        "gated_linear_unit": pick("gated", True, True, False),
        "add_bias_linear": pick("bias", False, False, True),
        "num_query_groups": pick("query groups", 2, 4),
        # A bias on the keys has a true gradient of zero, so only rounding would be compared.
        "qk_layernorm": norm == "RMSNorm" and pick("qk norm", True, False),
        "rotary_interleaved": pick("interleaved", False, False, True),
        "mtp_num_layers": pick("mtp", None, None, None, 1),
        "bias_dropout_fusion": pick("residual fusion", True, False),
        "bias_activation_fusion": pick("activation fusion", True, False),
        "cross_entropy_loss_fusion": pick("loss fusion", True, False),
        "calculate_per_token_loss": pick("per token", True, False),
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


def _experts(pick, tp, dp, dtype):
    dispatcher = pick("dispatcher", "alltoall", "allgather")
    shards = pick("expert shards", 1, tp)
    replicas = tp * dp // shards
    shared = {"moe_shared_expert_intermediate_size": 32}
    overlap = {"moe_shared_expert_overlap": dispatcher == "alltoall"}
    return {
        **pick(
            "shared", {}, {}, shared, shared | overlap, shared | {"moe_shared_expert_gate": True}
        ),
        "moe_router_score_function": pick("scores", "softmax", "softmax", "sigmoid"),
        "moe_z_loss_coeff": pick("z-loss", None, None, 0.01),
        "num_moe_experts": 4,
        "expert_model_parallel_size": pick("ep", *(n for n in (1, 2, 2, 4) if replicas % n == 0)),
        "expert_tensor_parallel_size": shards,
        # In 16 bits, a rounding would send some tokens to other experts.
        "moe_router_topk": 2 if dtype == "float32" else 4,
        "moe_token_dispatcher_type": dispatcher,
        "moe_aux_loss_coeff": 0.01,
        "moe_router_dtype": "fp32",
        "add_bias_linear": False,
    }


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
