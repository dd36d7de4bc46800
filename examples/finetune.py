"""Fine-tunes a Llama-style model from Hugging Face in Megatron, on packed documents.

pip install "transformers>=5"
python examples/finetune.py --text notes.txt --save tuned
torchrun --nproc-per-node 3 examples/finetune.py --tp 3
MEGA_ADAPT_CPU=1 python examples/finetune.py --row-length 128    # without a GPU
"""

import argparse
import itertools
import os
import random
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import mega_adapt  # noqa: F401
import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing, parallel_state, tensor_parallel
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.module import Float16Module
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

Row = list[list[int]]  # documents; each token but a document's last is trained to predict the next


def parse_args(flags: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__.splitlines()[0], formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="a name or a folder")
    parser.add_argument("--text", type=Path, help="documents, parted by blank lines")
    parser.add_argument("--save", type=Path, help="a folder for a Megatron checkpoint")
    parser.add_argument("--steps", type=int, default=50, help="each takes a row on each replica")
    parser.add_argument("--row-length", type=int, default=2048, help="in tokens")
    parser.add_argument("--tp", type=int, default=1, help="the tensor-parallel size")
    parser.add_argument("--lr", type=float, default=1e-4, help="the learning rate")
    parser.add_argument("--fp32", action="store_true", help="on a GPU, in place of bf16")
    parser.add_argument("--plain", action="store_true", help="a row's documents see each other")
    args = parser.parse_args(flags)

    if min(args.steps, args.row_length, args.tp) < 1:
        parser.error("--steps, --row-length and --tp must be at least 1")
    if int(os.environ.get("WORLD_SIZE", 1)) % args.tp:
        parser.error(f"this layout needs: torchrun --nproc-per-node {args.tp}")
    if not torch.cuda.device_count():
        parser.error("there is no GPU; set MEGA_ADAPT_CPU=1 to train on the CPU")
    try:
        text = args.text.read_text("utf-8") if args.text else "\n\n".join(topics.values())
        args.llama = AutoConfig.from_pretrained(args.model)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    if args.llama.model_type != "llama" or args.llama.rope_parameters["rope_type"] != "default":
        parser.error("--model must be a Llama with unscaled rotary positions")
    if args.llama.attention_bias or args.llama.mlp_bias or args.llama.hidden_act != "silu":
        parser.error("--model must have SwiGLU and no biases")
    sizes = args.llama.num_key_value_heads, args.llama.intermediate_size, args.llama.vocab_size
    if any(size % args.tp for size in sizes):
        parser.error(f"--tp must divide the model's KV heads, MLP width and vocabulary: {sizes}")
    args.documents = [part for part in re.split(r"\n\s*\n", text) if part.strip()]
    if not args.documents:
        parser.error("--text is empty")
    args.bf16 = torch.cuda.is_available() and not args.fp32
    return args


def rows(args: argparse.Namespace, seed: int) -> Iterator[Row]:
    """A document that overruns its row goes on in the next, so no row needs padding."""
    tokenizer, draw = AutoTokenizer.from_pretrained(args.model), random.Random(seed)
    row, room = [], args.row_length
    while True:
        tokens = [*tokenizer(draw.choice(args.documents)).input_ids, tokenizer.eos_token_id]
        while len(tokens) > 1:
            row.append(tokens[: room + 1])
            tokens, room = tokens[room:], room - (len(row[-1]) - 1)
            if not room:
                yield row
                row, room = [], args.row_length


def build_model(args: argparse.Namespace) -> GPTModel:
    llama = args.llama
    config = TransformerConfig(
        num_layers=llama.num_hidden_layers,
        hidden_size=llama.hidden_size,
        ffn_hidden_size=llama.intermediate_size,
        num_attention_heads=llama.num_attention_heads,
        num_query_groups=llama.num_key_value_heads,
        kv_channels=llama.head_dim,
        normalization="RMSNorm",
        layernorm_epsilon=llama.rms_norm_eps,
        gated_linear_unit=True,
        activation_func=torch.nn.functional.silu,
        add_bias_linear=False,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        tensor_model_parallel_size=args.tp,
        bf16=args.bf16,
        params_dtype=torch.bfloat16 if args.bf16 else torch.float32,
        finalize_model_grads_func=finalize_model_grads,
    )
    model = GPTModel(
        config,
        get_gpt_layer_local_spec(normalization="RMSNorm"),
        llama.vocab_size,
        args.row_length,
        share_embeddings_and_output_weights=llama.tie_word_embeddings,
        position_embedding_type="rope",
        rotary_base=llama.rope_parameters["rope_theta"],
    )
    weights = megatron_weights(AutoModelForCausalLM.from_pretrained(args.model), args.tp)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.copy_(weights[name])
    return model.cuda()


def megatron_weights(llama: Any, tp: int) -> dict[str, torch.Tensor]:
    """This rank's part of each weight, under Megatron's name."""

    def mine(weight: torch.Tensor, dim: int = 0) -> torch.Tensor:
        return weight.chunk(tp, dim)[parallel_state.get_tensor_model_parallel_rank()]

    weights = {
        "embedding.word_embeddings": mine(llama.model.embed_tokens.weight),
        "decoder.final_layernorm": llama.model.norm.weight,
        "output_layer": mine(llama.lm_head.weight),
    }
    for number, layer in enumerate(llama.model.layers):
        attention, mlp, groups = layer.self_attn, layer.mlp, llama.config.num_key_value_heads
        # Megatron keeps each group's queries, key and value together.
        projections = attention.q_proj, attention.k_proj, attention.v_proj
        qkv = torch.cat([each.weight.unflatten(0, (groups, -1)) for each in projections], 1)
        parts = {
            "input_layernorm": layer.input_layernorm.weight,
            "self_attention.linear_qkv": mine(qkv).flatten(0, 1),
            "self_attention.linear_proj": mine(attention.o_proj.weight, 1),
            "pre_mlp_layernorm": layer.post_attention_layernorm.weight,
            "mlp.linear_fc1": torch.cat([mine(mlp.gate_proj.weight), mine(mlp.up_proj.weight)]),
            "mlp.linear_fc2": mine(mlp.down_proj.weight, 1),
        }
        weights |= {f"decoder.layers.{number}.{name}": weight for name, weight in parts.items()}
    return {f"{name}.weight": weight for name, weight in weights.items()}


def forward_step(row: Row, model: Any, plain: bool) -> tuple[torch.Tensor, Callable]:
    tokens = torch.tensor([[token for document in row for token in document[:-1]]]).cuda()
    labels = torch.tensor([[token for document in row for token in document[1:]]]).cuda()
    lengths = [len(document) - 1 for document in row]
    offsets = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32).cuda()
    packing = PackedSeqParams(
        qkv_format="thd",
        cu_seqlens_q=offsets,
        cu_seqlens_kv=offsets,
        max_seqlen_q=max(lengths),
        max_seqlen_kv=max(lengths),
    )

    def mean_loss(per_token: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        loss = per_token.mean()
        return loss, loss.detach().clone()

    losses = model(tokens, None, None, labels=labels, packed_seq_params=None if plain else packing)
    return losses, mean_loss


def train(args: argparse.Namespace) -> list[float]:
    """Returns the loss of each step on this rank's replica."""
    gpt = build_model(args)
    config = gpt.config
    buckets = DistributedDataParallelConfig(grad_reduce_in_fp32=True)
    model = DistributedDataParallel(
        config, buckets, Float16Module(config, gpt) if args.bf16 else gpt
    )
    optimizer = get_megatron_optimizer(
        OptimizerConfig(lr=args.lr, bf16=args.bf16, params_dtype=config.params_dtype), [model]
    )
    data, losses = rows(args, seed=parallel_state.get_data_parallel_rank()), []
    for step in range(1, args.steps + 1):
        model.zero_grad_buffer()
        optimizer.zero_grad()
        (loss,) = get_forward_backward_func()(
            forward_step_func=lambda data, model: forward_step(next(data), model, args.plain),
            data_iterator=data,
            model=[model],
            num_microbatches=1,
            seq_length=args.row_length,
            micro_batch_size=1,
        )
        optimizer.step()
        losses.append(loss.item())
        if dist.get_rank() == 0:
            print(f"step {step:4}/{args.steps}  loss {losses[-1]:.6f}", flush=True)
    if args.save:
        args.save.mkdir(parents=True, exist_ok=True)
        dist_checkpointing.save(gpt.sharded_state_dict(), str(args.save))
    return losses


def main() -> None:
    args = parse_args()
    torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
    if "RANK" in os.environ:
        dist.init_process_group("nccl")
    else:
        dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    parallel_state.initialize_model_parallel(args.tp)
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    train(args)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
