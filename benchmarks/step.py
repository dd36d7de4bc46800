"""A whole training step of one GPTModel, in stock Megatron and with us, in turns."""

import argparse
import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import mega_adapt
import torch

from benchmarks import measure
from examples.train_gpt import build_model, gpt_config, initialize

ROW = 2048
# layers, hidden, FFN, heads, KV heads, vocabulary, tokens
MODELS = {
    "0.5B": (24, 896, 4864, 14, 2, 151936, 16384),
    "1.2B": (16, 2048, 8192, 32, 8, 128256, 8192),
}
# Any verdict before the optimizer makes the host wait for backward. This shows what that costs.
WAITING = "mega_adapt, check off, one wait"
# name: (whether it is stock, the NaN check, gradient_accumulation_fusion)
RIVALS = {
    "stock": (True, True, False),
    "stock, check off": (True, False, False),
    "mega_adapt": (False, True, False),
    "mega_adapt, check off": (False, False, False),
    WAITING: (False, False, False),
    "mega_adapt, accumulation fusion": (False, True, True),
}


class Trainer:
    def __init__(self, name: str) -> None:
        layers, hidden, ffn, heads, kv_heads, vocab, tokens = MODELS[name]
        config = gpt_config(
            num_layers=layers,
            hidden_size=hidden,
            ffn_hidden_size=ffn,
            num_attention_heads=heads,
            num_query_groups=kv_heads,
        )
        self.model = build_model(config, vocab, ROW)
        self.tokens = torch.randint(vocab, (tokens // ROW, ROW + 1), device="cuda")
        # Without Apex or Transformer Engine, Megatron's own optimizer runs unfused.
        self.weights = [weight.detach() for weight in self.model.parameters()]
        self.masters = [weight.float() for weight in self.weights]
        for master, weight in zip(self.masters, self.model.parameters(), strict=True):
            master.grad = weight.main_grad
        self.optimizer = torch.optim.AdamW(self.masters, lr=1e-5, fused=True)
        modules = self.model.modules()
        self.linears = [each for each in modules if hasattr(each, "gradient_accumulation_fusion")]

    @contextlib.contextmanager
    def running_as(self, rival: str) -> Iterator[None]:
        """One model serves every rival, so that they share its weights and its memory."""
        stock, checked, fused = RIVALS[rival]
        for owner in self.model, *self.model.bucket_groups:
            owner.ddp_config.check_for_nan_in_grad = checked
        for linear in self.linears:
            linear.gradient_accumulation_fusion = fused
        with mega_adapt.stock() if stock else contextlib.nullcontext():
            yield

    def backward(self) -> torch.Tensor:
        self.model.zero_grad_buffer()
        loss = self.model(self.tokens[:, :-1], None, None, labels=self.tokens[:, 1:]).mean()
        loss.backward()
        self.model.finish_grad_sync()
        return loss.detach()

    def step(self, rival: str) -> None:
        with self.running_as(rival):
            self.backward()
        if rival == WAITING:
            torch.cuda.synchronize()
        torch.nn.utils.clip_grad_norm_(self.masters, 1.0)
        self.optimizer.step()
        torch._foreach_copy_(self.weights, self.masters)

    def gradient(self) -> torch.Tensor:
        return torch.cat([weight.main_grad.flatten() for weight in self.model.parameters()])


def check(trainer: Trainer) -> dict[str, float]:
    """Each rival's relative difference in the gradient. In bf16, stock's own is about 1%."""
    with trainer.running_as("stock"):
        stock_loss, stock_gradient = trainer.backward(), trainer.gradient()
    differences = {}
    for rival in RIVALS:
        with trainer.running_as(rival):
            torch.testing.assert_close(trainer.backward(), stock_loss, rtol=1e-5, atol=0)
        difference = ((trainer.gradient() - stock_gradient).norm() / stock_gradient.norm()).item()
        if not difference < 2e-2:
            raise AssertionError(f"{rival}: the gradients differ from stock's by {difference:.1%}.")
        differences[rival] = round(difference, 5)
    measure.require_ran("cross_entropy", "start_grad_sync", "ColumnParallelLinear.__init__")
    return differences


def profile(trainer: Trainer) -> dict[str, float]:
    """Milliseconds of GPU time in one of our steps, by operator, largest first."""
    for _ in range(2):
        trainer.step("mega_adapt")
    with torch.profiler.profile() as profiler:
        trainer.step("mega_adapt")
        torch.cuda.synchronize()
    events = profiler.key_averages()
    on_host = [event for event in events if event.device_type == torch.autograd.DeviceType.CPU]
    ours = [event for event in events if event.key == "_scale_and_square_kernel"]
    times = {event.key: round(event.self_device_time_total / 1000, 2) for event in on_host + ours}
    return dict(sorted((item for item in times.items() if item[1] >= 0.3), key=lambda i: -i[1]))


def compare(name: str) -> dict[str, Any]:
    trainer = Trainer(name)
    differences = check(trainer)
    runs = {rival: functools.partial(trainer.step, rival) for rival in RIVALS}
    results = measure.interleaved(runs, rounds=20)
    print(f"{name} model, {len(trainer.model.bucket_groups)} buckets")
    for rival, result in results.items():
        speed = results["stock"]["ms"] / result["ms"]
        print(f"  {rival:32}{result['ms']:7.1f} ms{speed:7.3f}x{result['mib']:8.0f} MiB")
    for side in "stock", "mega_adapt":
        cost = results[side]["ms"] / results[f"{side}, check off"]["ms"] - 1
        print(f"  the check adds {cost:.2%} to {side}")
    return {"gradient_differences": differences, "rivals": results}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("results"), help="a folder")
    parser.add_argument("--profile", action="store_true", help="also list our step's GPU time")
    options = parser.parse_args()
    measure.require_gpu()
    initialize(tp=1, pp=1, seed=0)
    measure.save(options.out / "step.json", models={name: compare(name) for name in MODELS})
    if options.profile:  # last, since the profiler slows later launches
        profiles = {name: profile(Trainer(name)) for name in MODELS}
        measure.save(options.out / "profile.json", models=profiles)
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
