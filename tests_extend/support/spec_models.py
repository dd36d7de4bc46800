"""Small models that both layer specs can build, on two ranks. It does not import mega_adapt."""

import re

import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing, distributed, parallel_state, tensor_parallel
from megatron.core.transformer.module import Float16Module

from tests_extend.support.gpt import LLAMA, tiny_config, tiny_gpt

VOCAB_SIZE, LENGTH, ROWS = 128, 32, 2

TP2 = {"tensor_model_parallel_size": 2}
MOE = {"num_moe_experts": 4, "moe_ffn_hidden_size": 32, "moe_token_dispatcher_type": "alltoall"}
SHARED = {"moe_grouped_gemm": True, "moe_shared_expert_intermediate_size": 32}
EP2 = MOE | {"expert_model_parallel_size": 2}
MLA = {
    "multi_latent_attention": True,
    "qk_layernorm": True,
    "rope_type": "rope",
    **{"q_lora_rank": 32, "kv_lora_rank": 16},
    **{"qk_head_dim": 16, "qk_pos_emb_head_dim": 8, "v_head_dim": 32},
}
# Stock builds these without Transformer Engine.
ON_STOCK = {
    "gpt": TP2,
    "llama": LLAMA | TP2 | {"num_query_groups": 2, "qk_layernorm": True},
    "moe": LLAMA | EP2 | SHARED,
    "moe-with-biases": EP2 | {"moe_grouped_gemm": True, "moe_layer_freq": [0, 1]},
}
# The local spec builds these too, with us.
ON_LOCAL = ON_STOCK | {
    "zero-centred": TP2 | {"layernorm_zero_centered_gamma": True},
    "split-experts": LLAMA | TP2 | MOE | SHARED | {"moe_shared_expert_overlap": True},
    "mtp": LLAMA | TP2 | {"mtp_num_layers": 1},
    "mla": LLAMA | MLA | EP2 | {"moe_grouped_gemm": False, "moe_layer_freq": [0, 1]},
}
MODELS = ON_LOCAL | {
    "split-mla": LLAMA | MLA | TP2,
    "latent-moe": LLAMA | EP2 | {"moe_grouped_gemm": True, "moe_latent_size": 32},
    "bf16": LLAMA | {"bf16": True, "params_dtype": torch.bfloat16},
}
_FP8 = MODELS["bf16"] | {"fp8": "hybrid", "hidden_size": 128}
_SOME_EXPERTS = EP2 | {"moe_grouped_gemm": True, "moe_layer_freq": [0, 1]}
IN_FP8 = {
    "fp8-per-tensor": _FP8 | TP2 | {"fp8_recipe": "tensorwise"},
    "fp8-by-block": _FP8 | _SOME_EXPERTS | {"fp8": "e4m3", "fp8_recipe": "blockwise"},
    "fp8-delayed": _FP8 | _SOME_EXPERTS,
    "fp8-parameters": _FP8 | {"fp8_recipe": "tensorwise", "fp8_param": True},
}

KERNEL_FLAGS = "persist_layer_norm", "masked_softmax_fusion", "gradient_accumulation_fusion"
MOE_KERNEL_FLAGS = "moe_permute_fusion", "moe_router_fusion"


def config_of(name, te_spec, sequence_parallel=True, **changes):
    """With Transformer Engine's spec, it has the flags that a script for that would set."""
    options = {"hidden_size": 64} | (MODELS | IN_FP8)[name] | changes
    latent = options.get("multi_latent_attention")
    if te_spec:
        options |= dict.fromkeys(
            KERNEL_FLAGS + MOE_KERNEL_FLAGS * ("num_moe_experts" in options), True
        )
        options |= {"cross_entropy_loss_fusion": True, "cross_entropy_fusion_impl": "te"}
        options["apply_rope_fusion"] = not latent
    else:
        options["moe_grouped_gemm"] = False
    return tiny_config(
        num_layers=2,
        num_attention_heads=4,
        use_cpu_initialization=False,
        init_method_std=0.1,
        sequence_parallel=sequence_parallel and "tensor_model_parallel_size" in options,
        transformer_impl="transformer_engine" if te_spec else "local",
        **options,
    )


def _start_groups(tp, ep):
    if parallel_state.is_initialized():
        tp_now = parallel_state.get_tensor_model_parallel_world_size()
        if (tp, ep) == (tp_now, parallel_state.get_expert_model_parallel_world_size()):
            return  # connecting anew takes longer than a model does
        dist.barrier()
        parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(tp, expert_model_parallel_size=ep)


def build(config, seed=0):
    """The model inside its DDP."""
    _start_groups(config.tensor_model_parallel_size, config.expert_model_parallel_size)
    torch.manual_seed(seed)
    tensor_parallel.model_parallel_cuda_manual_seed(seed)
    te_spec = config.transformer_impl == "transformer_engine"
    model = tiny_gpt(config, VOCAB_SIZE, LENGTH, te_spec, one_layer_spec=not config.num_moe_experts)
    buckets = distributed.DistributedDataParallelConfig(
        grad_reduce_in_fp32=True,
        use_distributed_optimizer=config.bf16,
        fp8_param_gather=config.fp8_param,
    )
    if config.bf16:
        model = Float16Module(config, model)
    return distributed.DistributedDataParallel(config, buckets, model)


def vary_norms_and_biases(model):
    """They start as ones and zeros, which a checkpoint that dropped them would give too."""
    for index, (name, weight) in enumerate(model.named_parameters()):
        if weight.dim() == 1:
            draw = torch.Generator().manual_seed(
                2 * index + (".experts." in name) * dist.get_rank()
            )
            weight.data += 0.2 * torch.randn(weight.shape, generator=draw).to(weight)


def local_name(name):
    """A parameter's name under the local spec."""
    name = re.sub(
        r"experts\.(linear_fc\d)\.(weight|bias)(\d+)", r"experts.local_experts.\3.\1.\2", name
    )
    name = re.sub(r"linear_(q|kv)_up_proj\.layer_norm_", r"\1_layernorm.", name)
    name = name.replace("self_attention.linear_qkv.layer_norm_", "input_layernorm.")
    return name.replace("mlp.linear_fc1.layer_norm_", "pre_mlp_layernorm.")


def loss_and_gradients(model, seed=None):
    """Without a seed, each data-parallel rank has rows of its own."""
    seed = parallel_state.get_data_parallel_rank() if seed is None else seed
    draw = torch.Generator().manual_seed(seed)
    rows = torch.randint(VOCAB_SIZE, (ROWS, LENGTH + 1), generator=draw).cuda()
    positions = torch.arange(LENGTH).expand(ROWS, -1).cuda()
    model.zero_grad_buffer()
    model.module.set_is_first_microbatch()  # as the schedules do, or TE's fp8 keeps its old casts
    loss = model(rows[:, :-1], positions, None, labels=rows[:, 1:]).mean()
    loss.backward()
    distributed.finalize_model_grads([model])
    named = model.named_parameters()
    return loss.item(), {local_name(name): weight.main_grad.cpu().clone() for name, weight in named}


def state_of(model, optimizer=None, layout="dp_reshardable", **options):
    state = {"model": model.module.sharded_state_dict()}
    if optimizer:
        metadata = {"distrib_optim_sharding_type": layout}
        state["optimizer"] = optimizer.sharded_state_dict(state, metadata=metadata, **options)
    return state


def save(folder, model, optimizer=None, **options):
    folder.mkdir(parents=True, exist_ok=True)
    dist_checkpointing.save(state_of(model, optimizer, **options), str(folder))


def load(folder, model, optimizer=None, **options):
    wanted = state_of(model, optimizer, is_loading=True, **options)
    state = dist_checkpointing.load(wanted, str(folder))
    model.module.load_state_dict(state["model"])
    if optimizer:
        optimizer.load_state_dict(state["optimizer"])


def assert_alike(found, expected, tolerance, what):
    """Compares two results of `loss_and_gradients`, each gradient relative to its size."""
    assert abs(found[0] - expected[0]) < tolerance * expected[0], (what, found[0], expected[0])
    assert found[1].keys() == expected[1].keys(), what
    # An expert that got no token has a gradient of zero.
    gaps = {
        name: float((found[1][name] - it).norm() / it.norm().clamp(min=1e-30))
        for name, it in expected[1].items()
    }
    assert {name: gap for name, gap in gaps.items() if not gap < 10 * tolerance} == {}, what
