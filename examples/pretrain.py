"""Trains on Python's language reference through `megatron.training.pretrain`, with its flags.

torchrun --nproc-per-node 2 examples/pretrain.py --save checkpoints --load checkpoints
torchrun --nproc-per-node 2 examples/pretrain.py --pipeline-model-parallel-size 2 \
    --pipeline-num-transformer-layers [3,1]

It needs megatron-core 0.21. Without a GPU, set MEGA_ADAPT_CPU=1.
"""

import os
import sys
from collections.abc import Callable, Iterator
from pydoc_data.topics import topics
from typing import Any

import mega_adapt  # noqa: F401
import torch
from megatron.core.enums import ModelType
from megatron.training import get_args, global_vars, pretrain
from megatron.training.argument_utils import gpt_config_from_args, pretrain_cfg_container_from_args
from megatron.training.arguments import parse_and_validate_args

# A small model, with Megatron's default kernels. Your flags come after these.
FLAGS = """
--num-layers 4 --hidden-size 64 --num-attention-heads 4 --seq-length 64
--max-position-embeddings 64 --position-embedding-type rope --disable-bias-linear
--tokenizer-type NullTokenizer --vocab-size 256 --num-workers 0
--micro-batch-size 4 --global-batch-size 16 --train-iters 100 --lr 3e-3
--log-interval 10 --save-interval 50 --eval-iters 0 --eval-interval 1000
"""


class Passages(torch.utils.data.Dataset):
    """Rows of bytes. An index always gives the same row, so a resumed run sees the same data."""

    def __init__(self, rows: int, length: int) -> None:
        self.text = torch.tensor(list("\n".join(topics.values()).encode()))
        self.rows, self.length = rows, length

    def __len__(self) -> int:
        return self.rows

    def __getitem__(self, index: int) -> torch.Tensor:
        draw = torch.Generator().manual_seed(index)
        start = int(torch.randint(len(self.text) - self.length, (), generator=draw))
        return self.text[start : start + self.length + 1]


def datasets(sizes: list[int], vp_stage: int | None = None) -> tuple[Passages, None, None]:
    return Passages(sizes[0], get_args().seq_length), None, None


datasets.is_distributed = True  # every rank reads its own batches


def forward_step(batches: Iterator[torch.Tensor], model: Any) -> tuple[torch.Tensor, Callable]:
    rows = next(batches).cuda()
    tokens, labels = rows[:, :-1], rows[:, 1:]
    positions = torch.arange(tokens.size(1), device=rows.device).expand_as(tokens)
    return model(tokens, positions, attention_mask=None, labels=labels), summed_loss


def summed_loss(losses: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, dict[str, Any]]:
    total, count = losses.sum(), losses.new_full((), losses.numel(), dtype=torch.int)
    return total, count, {"lm loss": torch.stack([total.detach(), count])}


def main() -> None:
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "1")
    sys.argv[1:1] = FLAGS.split()
    args = parse_and_validate_args()
    config = pretrain_cfg_container_from_args(args, gpt_config_from_args(args))
    global_vars.set_run_config(config)
    pretrain(config, datasets, ModelType.encoder_or_decoder, forward_step)


if __name__ == "__main__":
    main()
