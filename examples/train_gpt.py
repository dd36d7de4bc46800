"""Trains a GPT on a text file with megatron-core. `import mega_adapt` is all that it adds.

python examples/train_gpt.py
torchrun --nproc-per-node 4 examples/train_gpt.py --tp 2 --pp 2
torchrun --nproc-per-node 2 examples/train_gpt.py --pp 2 --pipeline-num-transformer-layers auto
MEGA_ADAPT_CPU=1 python examples/train_gpt.py    # without a GPU
"""

import argparse
import collections
import os
import re
import resource
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import mega_adapt  # noqa: F401
import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.module import Float16Module
from megatron.core.transformer.moe import moe_utils

ON_GPU = torch.cuda.is_available()

# flag: (default on a GPU, default on the CPU)
SIZES = {
    "steps": (200, 120),
    "layers": (8, 2),
    "hidden": (512, 128),
    "heads": (8, 4),
    "vocab-size": (50304, 2048),
    "seq-length": (1024, 64),
    "micro-batch-size": (16, 8),
    "micro-batches": (1, 1),
    "tp": (1, 1),
    "pp": (1, 1),
    "log-interval": (20, 20),
}


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--text", type=Path, help="default: Python's language reference")
    for flag, (on_gpu, on_cpu) in SIZES.items():
        parser.add_argument(
            f"--{flag}", type=int, default=on_gpu if ON_GPU else on_cpu, help="default: %(default)s"
        )
    parser.add_argument("--lr", type=float, default=3e-4 if ON_GPU else 3e-3)
    parser.add_argument("--seed", type=int, default=1234)
    parser.add_argument("--pipeline-num-transformer-layers", help="as in [5,3], or auto")
    parser.add_argument("--noop-layers", help="as in 0,7")
    parser.add_argument("--experts", type=int, help="makes every layer an MoE")
    args = parser.parse_args()

    ranks = int(os.environ.get("WORLD_SIZE", 1))
    if small := [flag for flag in SIZES if getattr(args, flag.replace("-", "_")) < 1]:
        parser.error(f"--{small[0]} must be at least 1")
    if args.experts is not None and args.experts < 2:
        parser.error("--experts must be at least 2")
    if ranks % (args.tp * args.pp):
        parser.error(f"this layout needs: torchrun --nproc-per-node {args.tp * args.pp}")
    if args.heads % args.tp or args.hidden % args.heads:
        parser.error("--tp must divide --heads, and --heads --hidden")
    if args.layers % args.pp and args.pipeline_num_transformer_layers is None:
        parser.error("--pp must divide --layers, or give --pipeline-num-transformer-layers")
    if args.vocab_size < 256 or args.vocab_size % args.tp:
        parser.error("--vocab-size must be at least 256, and a multiple of --tp")
    try:
        text = args.text.read_bytes() if args.text else "\n".join(topics.values()).encode()
    except OSError as error:
        parser.error(f"cannot read --text: {error}")
    args.tokens = tokenize(text, args.vocab_size)
    if len(args.tokens) <= args.seq_length:
        parser.error(f"the text has {len(args.tokens)} tokens; it needs more than --seq-length")
    if not torch.cuda.device_count():
        parser.error("there is no GPU; set MEGA_ADAPT_CPU=1 to train on the CPU")
    try:
        args.config = config_of(args)
    except (TypeError, ValueError) as error:
        parser.error(str(error))
    args.chunks = args.config.virtual_pipeline_model_parallel_size
    if args.chunks and args.micro_batches % args.pp:
        parser.error("with virtual chunks, --micro-batches must be a multiple of --pp")
    return args


def config_of(args: argparse.Namespace) -> TransformerConfig:
    split = args.pipeline_num_transformer_layers
    if split and split.strip().lower() == "auto":  # a config does not know these two sizes
        split = f"auto, vocab_size={args.vocab_size}, seq_length={args.seq_length}"
    options = {"pipeline_num_transformer_layers": split, "noop_layers": args.noop_layers}
    if args.experts:
        options.update(num_moe_experts=args.experts, moe_token_dispatcher_type="allgather")
        options.update(moe_aux_loss_coeff=0.01, sequence_parallel=args.tp > 1)
    return gpt_config(
        num_layers=args.layers,
        hidden_size=args.hidden,
        num_attention_heads=args.heads,
        tensor_model_parallel_size=args.tp,
        pipeline_model_parallel_size=args.pp,
        **{name: value for name, value in options.items() if value is not None},
    )


def tokenize(text: bytes, vocab_size: int) -> torch.Tensor:
    """The most frequent words get a token each, and the rest are spelt in bytes."""
    words = re.findall(rb" ?\w+| ?[^\w\s]+|\s+", text)
    frequent = collections.Counter(words).most_common(vocab_size - 256)
    ids = {word: [256 + index] for index, (word, _) in enumerate(frequent)}
    return torch.tensor([token for word in words for token in ids.get(word, word)])


def batches(args: argparse.Namespace) -> Iterator[torch.Tensor]:
    """Random windows of the text, the same on all ranks of one model replica."""
    generator = torch.Generator().manual_seed(args.seed + parallel_state.get_data_parallel_rank())
    windows = args.tokens.unfold(0, args.seq_length + 1, 1)
    while True:
        yield windows[torch.randint(len(windows), [args.micro_batch_size], generator=generator)]


def gpt_config(**sizes: Any) -> TransformerConfig:
    dtype = torch.bfloat16 if ON_GPU else torch.float32
    return TransformerConfig(
        **sizes,
        normalization="RMSNorm",
        gated_linear_unit=True,
        activation_func=torch.nn.functional.silu,
        bias_activation_fusion=True,
        add_bias_linear=False,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        bf16=ON_GPU,
        params_dtype=dtype,
        pipeline_dtype=dtype,
        finalize_model_grads_func=finalize_model_grads,
    )


def build_model(
    config: TransformerConfig, vocab_size: int, seq_length: int, chunk: int | None = None
) -> DistributedDataParallel:
    model = GPTModel(
        config,
        get_gpt_layer_local_spec(config.num_moe_experts, normalization="RMSNorm"),
        vocab_size,
        seq_length,
        pre_process=parallel_state.is_pipeline_first_stage(ignore_virtual=False, vp_stage=chunk),
        post_process=parallel_state.is_pipeline_last_stage(ignore_virtual=False, vp_stage=chunk),
        share_embeddings_and_output_weights=True,
        position_embedding_type="rope",
        vp_stage=chunk,
    ).cuda()
    buckets = DistributedDataParallelConfig(
        grad_reduce_in_fp32=True, overlap_grad_reduce=True, check_for_nan_in_grad=True
    )
    return DistributedDataParallel(
        config, buckets, Float16Module(config, model) if ON_GPU else model
    )


def forward_step(data: Iterator[torch.Tensor], model: Any) -> tuple[torch.Tensor, Callable]:
    window = next(data).cuda()

    def mean_loss(per_token: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        loss = per_token.mean()
        return loss, loss.detach().clone()

    return model(window[:, :-1], None, None, labels=window[:, 1:]), mean_loss


def balancing_loss(step: int, args: argparse.Namespace) -> float:
    """The routers' mean load-balancing loss: 1 when the experts get equal shares."""
    totals: dict[str, torch.Tensor] = {}
    moe_utils.track_moe_metrics(
        1 / args.micro_batches, step, None, total_loss_dict=totals, num_layers=args.layers
    )
    return totals["load_balancing_loss"].item()


def peak_memory_mib() -> float:
    if ON_GPU:
        return torch.cuda.max_memory_allocated() / 2**20
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (
        2**20 if sys.platform == "darwin" else 2**10
    )


def train(args: argparse.Namespace) -> dict[str, Any]:
    config, chunks = args.config, range(args.chunks) if args.chunks else [None]
    models = [build_model(config, args.vocab_size, args.seq_length, chunk) for chunk in chunks]
    config.no_sync_func = [model.no_sync for model in models] if args.chunks else models[0].no_sync
    dtype = config.params_dtype
    optimizer = get_megatron_optimizer(
        OptimizerConfig(lr=args.lr, adam_beta2=0.95, bf16=ON_GPU, params_dtype=dtype), models
    )
    data, replicas = [batches(args) for _ in models], parallel_state.get_data_parallel_world_size()
    tokens_per_step = args.seq_length * args.micro_batch_size * args.micro_batches * replicas
    losses, speeds = [], []
    for step in range(1, args.steps + 1):
        started = time.perf_counter()
        for group in optimizer.param_groups:
            group["lr"] = args.lr * min(step / 20, 1)
        for model in models:
            model.zero_grad_buffer()
        optimizer.zero_grad()
        micro_losses = get_forward_backward_func()(
            forward_step_func=forward_step,
            data_iterator=data,
            model=models,
            num_microbatches=args.micro_batches,
            seq_length=args.seq_length,
            micro_batch_size=args.micro_batch_size,
        )
        optimizer.step()

        # Only the last stage has a loss.
        loss = sum(micro_losses, torch.zeros((), device="cuda"))
        dist.all_reduce(loss)
        losses.append(loss.item() / (args.micro_batches * replicas * args.tp))
        speeds.append(tokens_per_step / (time.perf_counter() - started))
        balance = f"balancing loss {balancing_loss(step, args):.4f}  " if args.experts else ""
        due = step % args.log_interval == 0 or step in (1, args.steps)
        if due and dist.get_rank() == dist.get_world_size() - 1:
            print(
                f"step {step:4}/{args.steps}  loss {losses[-1]:7.4f}  {balance}"
                f"{speeds[-1]:9,.0f} tokens/s  peak memory {peak_memory_mib():,.0f} MiB",
                flush=True,
            )
    return {
        "device": torch.cuda.get_device_name() if ON_GPU else "CPU",
        "losses": losses,
        "tokens_per_second": statistics.median(speeds),
        "peak_memory_mib": peak_memory_mib(),
    }


def initialize(tp: int, pp: int, seed: int, chunks: int | None = None) -> None:
    torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
    if "RANK" in os.environ:
        dist.init_process_group("nccl")
    else:
        dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    parallel_state.initialize_model_parallel(tp, pp, chunks)
    torch.manual_seed(seed)
    tensor_parallel.model_parallel_cuda_manual_seed(seed)


def main() -> dict[str, Any]:
    args = parse_args()
    initialize(args.tp, args.pp, args.seed, args.chunks)
    figures = train(args)
    dist.destroy_process_group()
    return figures


if __name__ == "__main__":
    main()
