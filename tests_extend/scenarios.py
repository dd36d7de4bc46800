"""The layouts and options under which two ranks train, stock and with us.

Each has keywords for Megatron's `config`, `buckets` and `optimizer`. `ours` and `stock` add to the
config on one side, and describe the same model.
"""

import torch

SCENARIOS = {
    "data-parallel": {"buckets": {"overlap_param_gather": True}},
    "plain-optimizer": {
        "buckets": {"use_distributed_optimizer": False},
        "optimizer": {"use_distributed_optimizer": False},
    },
    "tensor-and-sequence-parallel": {
        "config": {"tensor_model_parallel_size": 2, "sequence_parallel": True}
    },
    "uneven-pipeline-with-noop-layers": {
        "config": {"pipeline_model_parallel_size": 2},
        "ours": {"num_layers": 6, "pipeline_num_transformer_layers": "[4,2]", "noop_layers": "1,5"},
        "stock": {"num_layers_in_first_pipeline_stage": 3},
    },
    "expert-parallel": {
        "config": {
            "num_moe_experts": 4,
            "expert_model_parallel_size": 2,
            "moe_token_dispatcher_type": "alltoall",
            "moe_router_dtype": "fp32",
            "moe_aux_loss_coeff": 0.01,
        },
        # Weights that differed in their last bits would send some tokens to other experts.
        "optimizer": {"lr": 0.0},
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
    "fp8": {"config": {"fp8": "hybrid", "fp8_recipe": "delayed"}},
    "fp8-parameters": {
        "config": {"fp8": "hybrid", "fp8_recipe": "tensorwise", "fp8_param": True},
        "buckets": {"fp8_param_gather": True},
        "optimizer": {"fp8_recipe": "tensorwise"},
    },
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
    # Last, since Megatron's graphs leave the process on a stream of their own.
    "cuda-graphs": {"config": {"cuda_graph_impl": "local"}},
}
