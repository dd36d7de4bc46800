"""Teaches a small language model to add, by GRPO through verl's own functions.

pip install verl
python examples/grpo.py
MEGA_ADAPT_CPU=1 python examples/grpo.py --steps 8 --questions 3    # without a GPU
MEGA_ADAPT_DISABLE=rl,losses python examples/grpo.py                # on verl's own kernels
"""

import argparse
import random
import re
from typing import Any

import mega_adapt
import numpy as np
import torch
import torch.distributed as dist
from finetune import build_model
from megatron.core import parallel_state, tensor_parallel
from torch import Tensor
from transformers import AutoConfig, AutoTokenizer
from verl.trainer.ppo import core_algos
from verl.utils.megatron.tensor_parallel import (
    vocab_parallel_entropy,
    vocab_parallel_log_probs_from_logits,
)
from verl.workers.config import ActorConfig

ANSWER_LENGTH = 2  # in tokens
ENTROPY_BONUS = 0.001
PPO = ActorConfig(strategy="megatron", rollout_n=1, use_dynamic_bsz=True)


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__.splitlines()[0], formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a Llama")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--questions", type=int, default=8, help="in each step")
    parser.add_argument("--answers", type=int, default=8, help="sampled for each question")
    parser.add_argument("--lr", type=float, default=2e-5, help="the learning rate")
    args = parser.parse_args()
    if min(args.steps, args.questions, args.answers - 1) < 1:
        parser.error("--steps and --questions must be at least 1, and --answers at least 2")
    if not torch.cuda.device_count():
        parser.error("there is no GPU; set MEGA_ADAPT_CPU=1 to train on the CPU")
    try:
        args.llama = AutoConfig.from_pretrained(args.model)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    if args.llama.model_type != "llama":
        parser.error("--model must be a Llama")
    args.tp, args.bf16, args.row_length = 1, False, 128  # what build_model asks for
    return args


@torch.no_grad()
def sample(model: Any, tokens: Tensor) -> Tensor:
    for _ in range(ANSWER_LENGTH):
        probabilities = model(tokens, None, None)[:, -1].softmax(-1)
        tokens = torch.cat([tokens, probabilities.multinomial(1)], 1)
    return tokens


def reward(answer: str, total: int) -> float:
    """The first number in the answer must be the sum."""
    return float(re.findall(r"\d+", answer)[:1] == [str(total)])


def train(args: argparse.Namespace) -> None:
    model, tokenizer = build_model(args), AutoTokenizer.from_pretrained(args.model)
    optimizer, draw = torch.optim.AdamW(model.parameters(), args.lr), random.Random(0)
    groups = np.arange(args.questions).repeat(args.answers)
    for step in range(1, args.steps + 1):
        sums = [(draw.randint(1, 4), draw.randint(1, 5)) for _ in range(args.questions)]
        prompts = ["The sum of {} and {} is".format(*sums[group]) for group in groups]
        tokens = sample(model, torch.tensor(tokenizer(prompts).input_ids).cuda())
        answers = tokens[:, -ANSWER_LENGTH:]
        ends = answers == tokenizer.eos_token_id
        mask = (ends.cumsum(1) - ends.long() == 0).float()  # up to the first end, included
        texts = [tokenizer.decode(row[kept > 0]) for row, kept in zip(answers, mask, strict=True)]
        rewards = torch.zeros_like(mask)
        rewards[:, 0] = torch.tensor(
            [reward(text, sum(sums[group])) for text, group in zip(texts, groups, strict=True)]
        )
        advantages, _ = core_algos.compute_grpo_outcome_advantage(rewards, mask, groups)

        logits = model(tokens[:, :-1], None, None)[:, -ANSWER_LENGTH:].contiguous()
        entropy = vocab_parallel_entropy(logits.clone())  # verl's own functions edit their logits
        log_probs = vocab_parallel_log_probs_from_logits(logits, answers.contiguous())
        loss, _ = core_algos.compute_policy_loss_vanilla(
            log_probs.detach(), log_probs, advantages, mask, config=PPO
        )
        mean_entropy = core_algos.agg_loss(entropy, mask, "token-mean")
        optimizer.zero_grad()
        (loss - ENTROPY_BONUS * mean_entropy).backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        print(
            f"step {step:3}  reward {rewards.sum(1).mean():.3f}  entropy {mean_entropy:.5f}  "
            f"gradient {norm:.5f}  {prompts[0] + texts[0]!r}",
            flush=True,
        )


def main() -> None:
    args = parse_args()
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    parallel_state.initialize_model_parallel()
    torch.manual_seed(0)
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    train(args)
    served = [row.target for row in mega_adapt.status() if row.feature == "rl" and row.ran]
    print("mega_adapt served:", ", ".join(served) or "none of verl's functions")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
