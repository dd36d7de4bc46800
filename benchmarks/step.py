"""A whole training step of one GPTModel, with stock's loss and with ours, in turns."""

import argparse
from pathlib import Path
from typing import Any

import mega_adapt
import torch

from benchmarks import measure
from examples.train_gpt import build_model, initialize

ROW = 2048
# layers, hidden, FFN, heads, KV heads, vocabulary, tokens
MODELS = {
    "0.5B": (24, 896, 4864, 14, 2, 151936, 16384),
    "1.2B": (16, 2048, 8192, 32, 8, 128256, 8192),
}


class Trainer:
    def __init__(self, name: str) -> None:
        layers, hidden, ffn, heads, kv_heads, vocab, tokens = MODELS[name]
        self.model = build_model(
            vocab,
            ROW,
            num_layers=layers,
            hidden_size=hidden,
            ffn_hidden_size=ffn,
            num_attention_heads=heads,
            num_query_groups=kv_heads,
        )
        self.tokens = torch.randint(vocab, (tokens // ROW, ROW + 1), device="cuda")
        # Without Apex or Transformer Engine, Megatron's own optimizer runs unfused.
        self.weights = [weight.detach() for weight in self.model.parameters()]
        self.masters = [weight.float() for weight in self.weights]
        for master, weight in zip(self.masters, self.model.parameters(), strict=True):
            master.grad = weight.main_grad
        self.optimizer = torch.optim.AdamW(self.masters, lr=1e-5, fused=True)

    def backward(self) -> torch.Tensor:
        self.model.zero_grad_buffer()
        loss = self.model(self.tokens[:, :-1], None, None, labels=self.tokens[:, 1:]).mean()
        loss.backward()
        self.model.finish_grad_sync()
        return loss.detach()

    def step(self) -> None:
        self.backward()
        torch.nn.utils.clip_grad_norm_(self.masters, 1.0)
        self.optimizer.step()
        torch._foreach_copy_(self.weights, self.masters)

    def gradient(self) -> torch.Tensor:
        return torch.cat([weight.main_grad.flatten() for weight in self.model.parameters()])


def check(trainer: Trainer) -> float:
    """Returns the gradients' relative difference. In bf16, stock differs from itself by ~1%."""
    with mega_adapt.stock():
        stock_loss, stock_gradient = trainer.backward(), trainer.gradient()
    torch.testing.assert_close(trainer.backward(), stock_loss, rtol=1e-5, atol=0)
    difference = ((trainer.gradient() - stock_gradient).norm() / stock_gradient.norm()).item()
    if not difference < 2e-2:
        raise AssertionError(f"The gradients differ from stock's by {difference:.1%}.")
    measure.require_our_loss_ran()
    return difference


def compare(name: str) -> dict[str, Any]:
    trainer = Trainer(name)
    difference = check(trainer)
    runs = {"stock": mega_adapt.stock()(trainer.step), "mega_adapt": trainer.step}
    results = measure.interleaved(runs, rounds=20)
    stock, ours = results.values()
    print(
        f"{name}: {stock['ms']:.1f} -> {ours['ms']:.1f} ms, {stock['ms'] / ours['ms']:.3f}x as "
        f"fast; activations {stock['mib']:.0f} -> {ours['mib']:.0f} MiB, "
        f"{1 - ours['mib'] / stock['mib']:.1%} less"
    )
    return {"gradient_difference": difference, "rivals": results}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("results"), help="a folder")
    options = parser.parse_args()
    measure.require_gpu()
    initialize(tp=1, pp=1, seed=0)
    measure.save(options.out / "step.json", models={name: compare(name) for name in MODELS})
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
