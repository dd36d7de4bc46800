"""A training step made of Megatron's own layers, DDP, schedule and distributed optimizer."""

import itertools
import random
import re
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.enums import AttnBackend
from megatron.core.transformer.module import Float16Module
from megatron.core.transformer.moe import moe_utils
from megatron.core.transformer.moe.router import TopKRouter
from torch import Tensor

from benchmarks.harness import lora, te_graphs
from benchmarks.harness.models import Model
from benchmarks.harness.recipes import RECIPES
from benchmarks.harness.rows import Row


def config_of(model: Model, row: Row) -> TransformerConfig:
    """Every fusion that the row can run is on."""
    te = row.has_te_flags
    options = dict(RECIPES[model.recipe].config)
    if row.bf16:
        options.pop("fp8", None)
    if row.recomputation:
        options = {name: each for name, each in options.items() if "recompute" not in name}
    if row.recomputation == "selective":  # Megatron's default, attention, saves nothing once fused
        modules = ["moe" if model.experts else "mlp"]
        options.update(recompute_granularity="selective", recompute_modules=modules)
    if te:  # or Transformer Engine may fall back to unfused attention, without a word
        options.update(attention_backend=AttnBackend.fused)
    if model.experts:
        options.update(
            num_moe_experts=model.experts,
            moe_router_topk=model.top_k,
            moe_router_dtype="fp32",
            moe_aux_loss_coeff=1e-3,
            moe_token_dispatcher_type="alltoall",
            moe_grouped_gemm=te,
            moe_permute_fusion=te,
            moe_router_fusion=te,
            qk_layernorm=True,
        )
    if model.routing == "even":  # Megatron draws the logits at random
        options.update(moe_router_force_load_balancing=True)
    if model.routing == "skewed":  # and adds a fixed draw for each expert, of the same spread
        options.update(moe_router_force_biased=-1.0)
    if row.graphs:
        options.update(cuda_graph_impl="local", cuda_graph_warmup_steps=1)
    if row.graphs and model.experts:  # all that stock can capture: its experts wait for the GPU
        parts = ["attn", "moe_router", "moe_preprocess"]
        options.update(cuda_graph_impl="transformer_engine", cuda_graph_modules=parts)
    return TransformerConfig(
        num_layers=model.layers,
        hidden_size=model.hidden,
        ffn_hidden_size=model.ffn,
        num_attention_heads=model.heads,
        num_query_groups=model.kv_heads,
        kv_channels=model.head_size,
        normalization="RMSNorm",
        gated_linear_unit=True,
        activation_func=torch.nn.functional.silu,
        add_bias_linear=False,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        attention_softmax_in_fp32=False,
        bf16=True,
        params_dtype=torch.bfloat16,
        perform_initialization=False,
        transformer_impl="transformer_engine" if te else "local",
        bias_activation_fusion=True,
        bias_dropout_fusion=True,
        apply_rope_fusion=te,
        fused_single_qkv_rope=row.fused_qkv,
        persist_layer_norm=te,
        gradient_accumulation_fusion=te,
        cross_entropy_loss_fusion=True,
        cross_entropy_fusion_impl="te" if te else "native",
        finalize_model_grads_func=finalize_model_grads,
        **options,
    )


def fill_weights(gpt: torch.nn.Module, seed: int = 0) -> None:
    """From their names, so that both stacks start from the same model."""
    for name, weight in gpt.named_parameters():
        if weight.dim() > 1:  # the norms start at 1
            name = re.sub(r"local_experts\.(\d+)\.(.*)", r"\2\1", name)
            torch.cuda.manual_seed(zlib.crc32(name.encode(), seed))
            weight.data.normal_(std=0.02)


def packing_of(tokens: int, seed: int) -> PackedSeqParams:
    """Documents of log-normal lengths, none longer than a quarter of the row."""
    draw, lengths = random.Random(seed), list[int]()
    while left := tokens - sum(lengths):
        lengths.append(min(round(draw.lognormvariate(7, 0.8)), tokens // 4, left))
    offsets = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32).cuda()
    longest = max(lengths)
    return PackedSeqParams("thd", offsets, offsets, max_seqlen_q=longest, max_seqlen_kv=longest)


def _forward(batches: Iterator[Any], model: Any) -> tuple[Tensor, Callable[[Tensor], Any]]:
    def mean_loss(per_token: Tensor) -> tuple[Tensor, Tensor]:
        loss = per_token.mean()
        return loss, loss.detach().clone()

    batch, packing = next(batches)
    losses = model(batch[:, :-1], None, None, labels=batch[:, 1:], packed_seq_params=packing)
    return losses, mean_loss


class Trainer:
    """Two that are made from one model start from the same weights, and read the same tokens."""

    def __init__(self, model: Model, row: Row, microbatch: int, seed: int = 0) -> None:
        tensor_parallel.model_parallel_cuda_manual_seed(0, te_rng_tracker=row.graphs)
        self.config = config = config_of(model, row)
        recipe = RECIPES[model.recipe]
        gpt = GPTModel(
            config,
            get_gpt_decoder_block_spec(config, row.has_te_flags),
            model.vocabulary,
            model.sequence,
            share_embeddings_and_output_weights=model.tied,
            position_embedding_type="rope",
        ).cuda()
        if recipe.lora:
            form, rank = recipe.lora
            lora.adapt(gpt, "bridge-fused" if row.op_fuser else form, rank)
        fill_weights(gpt, seed)
        buckets = DistributedDataParallelConfig(
            grad_reduce_in_fp32=True,
            overlap_grad_reduce=True,
            use_distributed_optimizer=True,
            check_for_nan_in_grad=row.nan_check,
        )
        with te_graphs.stream_for_ddp(config):
            self.ddp = DistributedDataParallel(config, buckets, Float16Module(config, gpt))
        config.no_sync_func = self.ddp.no_sync
        # So small a rate that the experts' loads stay as they are while a row is timed.
        adam = OptimizerConfig(
            lr=1e-6,
            bf16=True,
            params_dtype=torch.bfloat16,
            use_distributed_optimizer=True,
            **recipe.optimizer,
        )
        self.optimizer = get_megatron_optimizer(adam, [self.ddp])
        is_packed, count = recipe.packed, model.tokens // microbatch
        length = microbatch if is_packed else model.sequence
        shape = count, microbatch // length, length + 1
        draw = torch.Generator().manual_seed(0)
        self.batches = torch.randint(model.vocabulary, shape, generator=draw).cuda().unbind()
        self.packings = [packing_of(length, i) if is_packed else None for i in range(count)]
        self.has_stepped, self.graphs = False, None

    def step(self, microbatches: int | None = None) -> tuple[float, float]:
        """The mean loss and the gradient's norm. The GPU may still be updating the weights."""
        batches = self.batches[:microbatches]
        rows, sequence = batches[0][:, 1:].shape
        if te_graphs.are_on(self.config) and self.has_stepped and not self.graphs:
            self.graphs = te_graphs.capture(self.ddp, self.optimizer, sequence, rows, len(batches))
        self.has_stepped = True
        self.ddp.zero_grad_buffer()
        self.optimizer.zero_grad()
        losses = get_forward_backward_func()(
            forward_step_func=_forward,
            data_iterator=zip(batches, self.packings, strict=False),
            model=self.ddp,
            num_microbatches=len(batches),
            seq_length=sequence,
            micro_batch_size=rows,
        )
        _, norm, _ = self.optimizer.step()
        return torch.stack(losses).mean().item(), float(norm)

    def busiest_experts(self) -> list[float]:
        """For each MoE layer, its busiest expert's tokens in one microbatch, over the mean."""
        loads: list[Tensor] = []
        hooks = [
            module.register_forward_hook(lambda _, __, routing: loads.append(routing[1].sum(0)))
            for module in self.ddp.modules()
            if isinstance(module, TopKRouter)
        ]
        if hooks:
            self.step(1)
        for hook in hooks:
            hook.remove()
        return [round((load.max() / load.float().mean()).item(), 2) for load in loads]

    def close(self) -> None:
        """Lets go of what Megatron's globals would keep on the GPU."""
        self.config.no_sync_func = None
        if self.graphs:
            self.graphs.delete_cuda_graphs()
        parallel_state.get_global_memory_buffer().buffer.clear()
        if self.config.num_moe_experts and hasattr(moe_utils, "RandomSTEShared"):
            moe_utils.RandomSTEShared._cache.clear()  # the next model may have more experts
