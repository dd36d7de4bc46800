"""A clipped policy loss with an entropy bonus, on a toy task: answer each token with the next one.

python examples/policy_loss.py
"""

import mega_adapt
import torch
from mega_adapt import ops
from torch import Tensor

VOCABULARY, HIDDEN, TOKENS, STEPS = 32, 32, 512, 40
TEMPERATURE, CLIP, BONUS = 0.8, 0.2, 0.01


def policy_loss(
    hidden: Tensor, weight: Tensor, actions: Tensor, old_log_probs: Tensor, advantages: Tensor
) -> tuple[Tensor, Tensor]:
    """Prompt and padding tokens have the action -100, so the head skips them."""
    log_probs, entropy = ops.linear_log_probs_and_entropy(
        hidden, weight, actions, temperature=TEMPERATURE
    )
    ratio = (log_probs - old_log_probs).exp()
    gain = torch.minimum(ratio * advantages, ratio.clamp(1 - CLIP, 1 + CLIP) * advantages)
    answered = actions != -100
    mean_entropy = entropy.sum() / answered.sum()
    return -(gain * answered).sum() / answered.sum() - BONUS * mean_entropy, mean_entropy


def main() -> float:
    mega_adapt.configure(head_memory_mib=0.03)  # so that even this toy runs in chunks
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    body = torch.nn.Embedding(VOCABULARY, HIDDEN, device=device)
    head = torch.nn.Linear(HIDDEN, VOCABULARY, bias=False, device=device)
    optimizer = torch.optim.Adam([body.weight, head.weight], lr=0.03)
    for step in range(1, STEPS + 1):
        with torch.no_grad():  # the rollout
            tokens = torch.randint(VOCABULARY, (TOKENS,), device=device)
            actions = (head(body(tokens)) / TEMPERATURE).softmax(-1).multinomial(1).squeeze(1)
            rewards = (actions == (tokens + 1) % VOCABULARY).float()
            actions[: TOKENS // 4] = -100
            old_log_probs, _ = ops.linear_log_probs_and_entropy(
                body(tokens), head.weight, actions, temperature=TEMPERATURE
            )
        for _ in range(2):
            advantages = rewards - rewards.mean()
            loss, entropy = policy_loss(
                body(tokens), head.weight, actions, old_log_probs, advantages
            )
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        if step == 1 or step % 10 == 0:
            print(f"step {step:3}  reward {rewards.mean():.3f}  entropy {entropy:.3f}")
    return rewards.mean().item()


if __name__ == "__main__":
    main()
