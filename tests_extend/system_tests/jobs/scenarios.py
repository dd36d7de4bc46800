"""The layouts and options under which two ranks train, stock and with us.

Each has keywords for Megatron's `config`, `buckets` and `optimizer`. `ours` and `stock` add to the
config on one side, and describe the same model.
"""

import torch

MODEL = {
    "hidden_size": 128,
    "num_attention_heads": 2,
    "kv_channels": 64,
    "normalization": "RMSNorm",
    "gated_linear_unit": True,
}
ADAM = {"lr": 1e-4, "adam_eps": 1e-8, "weight_decay": 0.01, "clip_grad": 1.0}
# Ours. At 0.05 MiB the logits make two chunks at TP2, and four otherwise.
SETTINGS = {
    "loss": {},
    "head": {"head_memory_mib": 0.05},
    "verified": {"verify": 100},
    "their-loss": {"disable": "losses, head"},
}
_VERIFIED_TOO = ("loss", "head", "verified")
_QK_NORM = {"qk_layernorm": True}
_MOE = {
    "num_moe_experts": 4,
    "moe_router_topk": 2,
    "moe_router_dtype": "fp32",
    "moe_aux_loss_coeff": 0.01,
}
_ALL_TO_ALL = _MOE | {"moe_token_dispatcher_type": "alltoall"}
_TE_GRAPHS = {"cuda_graph_impl": "transformer_engine", "cuda_graph_warmup_steps": 1}
_FP8 = {"config": {"fp8": "hybrid", "fp8_recipe": "delayed"}}
_FP8_PARAMETERS = {
    "config": {"fp8": "hybrid", "fp8_recipe": "tensorwise", "fp8_param": True},
    "buckets": {"fp8_param_gather": True},
    "optimizer": {"fp8_recipe": "tensorwise"},
}


def _at_rest(scenario):
    """Two runs round to fp8 alike only while their weights are the same."""
    still = scenario.get("optimizer", {}) | {"lr": 0.0}
    return scenario | {"optimizer": still, "settings": ("their-loss",)}


SCENARIOS = {
    "data-parallel": {"buckets": {"overlap_param_gather": True}},
    "qk-norm": {
        "config": _QK_NORM | {"layernorm_zero_centered_gamma": True},
        "buckets": {"overlap_param_gather": True},
        "settings": ("loss", "verified"),
    },
    "qk-norm-in-shards": {
        "config": _QK_NORM | {"tensor_model_parallel_size": 2, "sequence_parallel": True},
        "settings": ("loss",),
    },
    "plain-optimizer": {
        "buckets": {"use_distributed_optimizer": False},
        "optimizer": {"use_distributed_optimizer": False},
    },
    "tensor-and-sequence-parallel": {
        "config": {"tensor_model_parallel_size": 2, "sequence_parallel": True},
        "settings": _VERIFIED_TOO,
    },
    "uneven-pipeline-with-noop-layers": {
        "config": {"pipeline_model_parallel_size": 2},
        "ours": {"num_layers": 6, "pipeline_num_transformer_layers": "[4,2]", "noop_layers": "1,5"},
        "stock": {"num_layers_in_first_pipeline_stage": 3},
    },
    "expert-parallel": {"config": _ALL_TO_ALL | {"expert_model_parallel_size": 2}},
    "replicated-experts": {
        "config": _ALL_TO_ALL | {"mtp_num_layers": 1},
        "buckets": {"overlap_param_gather": True},
        "settings": ("loss", "verified"),
    },
    "sharded-and-shared-experts": {
        "config": _ALL_TO_ALL
        | {"tensor_model_parallel_size": 2, "sequence_parallel": True}
        | {"moe_shared_expert_intermediate_size": 128, "moe_shared_expert_overlap": True},
        "settings": ("loss",),
    },
    "gathered-and-recomputed-experts": {
        "config": _MOE
        | {"expert_model_parallel_size": 2, "moe_token_dispatcher_type": "allgather"}
        | {"recompute_granularity": "selective", "recompute_modules": ["moe", "layernorm"]},
        "settings": ("loss",),
    },
    "mtp": {"config": {"mtp_num_layers": 1}},
    "recomputation": {
        "config": {
            "recompute_granularity": "full",
            "recompute_method": "uniform",
            "recompute_num_layers": 1,
        },
        "ours": {"num_layers": 5, "noop_layers": "2"},
    },
    "fp8": _FP8 | {"settings": _VERIFIED_TOO},
    "fp8-parameters": _FP8_PARAMETERS,
    "fp8-per-tensor": {
        "config": {"fp8": "hybrid", "fp8_recipe": "tensorwise"},
        "buckets": {"overlap_param_gather": True},
        "settings": ("loss", "verified"),
    },
    "fp8-experts-by-block": {
        "config": _ALL_TO_ALL
        | {"expert_model_parallel_size": 2, "fp8": "e4m3", "fp8_recipe": "blockwise"},
        "settings": ("loss", "verified"),
    },
    "fp8-recomputed-experts": {
        "config": _ALL_TO_ALL
        | {"fp8": "hybrid", "fp8_recipe": "tensorwise", "recompute_granularity": "full"}
        | {"recompute_method": "uniform", "recompute_num_layers": 1},
        "settings": ("loss",),
    },
    "fp8-at-rest": _at_rest(_FP8),
    "fp8-parameters-at-rest": _at_rest(_FP8_PARAMETERS),
    "precision-aware-optimizer": {
        "optimizer": {
            "use_precision_aware_optimizer": True,
            "exp_avg_dtype": torch.bfloat16,
            "exp_avg_sq_dtype": torch.bfloat16,
        }
    },
    "cpu-offloading": {
        "config": {"cpu_offloading": True, "cpu_offloading_num_layers": 2},
        "ours": {"num_layers": 5, "noop_layers": "1"},
    },
    "engines-graphs": {
        "config": _TE_GRAPHS,
        "buckets": {"overlap_param_gather": True},
        "ours": {"num_layers": 5, "noop_layers": "1"},
    },
    "engines-graphs-of-routers": {
        "config": _ALL_TO_ALL
        | _TE_GRAPHS
        | {"cuda_graph_modules": ["attn", "moe_router", "moe_preprocess"]},
        "buckets": {"overlap_param_gather": True},
        "settings": ("loss",),
    },
    "engines-graphs-beside-experts": {
        "config": _ALL_TO_ALL | _TE_GRAPHS | {"cuda_graph_modules": ["attn"]},
        "settings": ("loss",),
    },
    "engines-graphs-of-experts": {
        "config": _ALL_TO_ALL,
        "buckets": {"overlap_param_gather": True},
        "ours": _TE_GRAPHS,
        "settings": ("loss",),
    },
    # Last, since Megatron's graphs leave the process on a stream of their own.
    "cuda-graphs": {"config": {"cuda_graph_impl": "local"}},
    "cuda-graphs-of-routers": {
        "config": _ALL_TO_ALL | {"cuda_graph_impl": "local", "cuda_graph_modules": ["moe_router"]},
        "settings": ("loss",),
    },
    # Stock cannot capture these, as it waits for the GPU.
    "cuda-graphs-of-experts": {
        "config": _ALL_TO_ALL,
        "ours": {"cuda_graph_impl": "local"},
        "settings": ("loss",),
    },
}


def settings_of(scenario):
    return scenario.get("settings", ("loss", "head"))
