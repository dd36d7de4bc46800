"""The projection and its loss in bf16: training into an fp32 `main_grad`, or scoring."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import mega_adapt
import torch
from mega_adapt.ops.head import fused
from torch import Tensor

from benchmarks.harness import measure
from benchmarks.kernels import head_rivals
from benchmarks.kernels.head_rivals import Head

# tokens, hidden size, vocabulary
SHAPES = ((8192, 4096, 128256), (16384, 1024, 151936))
LENGTHS = (8192, 32768, 131072)
# GEMMs slow down once the card meets its power limit, as it does in training. So turns
# are long, and as long for every rival.
TURN_MS = 300


class Problem:
    def __init__(self, tokens: int, size: int, vocabulary: int) -> None:
        self.hidden = torch.randn(tokens, size, dtype=torch.bfloat16, device="cuda")
        self.weight = torch.randn(vocabulary, size, dtype=torch.bfloat16, device="cuda") / size**0.5
        self.main_grad = torch.zeros_like(self.weight, dtype=torch.float32)
        self.target = torch.randint(vocabulary, (tokens,), device="cuda")
        prompts = torch.arange(tokens, device="cuda") // 512 % 2 == 0
        self.masked = self.target.masked_fill(prompts, -100)
        self.upstream = torch.rand(tokens, device="cuda") / tokens

    def gemm(self) -> Tensor:
        return self.hidden @ self.weight.T

    def gemms(self) -> None:
        logits = self.gemm()
        logits @ self.weight
        total = self.main_grad
        torch.addmm(total, logits.T, self.hidden, out_dtype=torch.float32, out=total)

    def run(self, head: Head) -> tuple[Tensor, ...]:
        if head.scoring:
            return (head.losses(self.hidden, self.weight, self.target),)
        hidden, weight = (each.detach().requires_grad_() for each in (self.hidden, self.weight))
        weight.main_grad = self.main_grad
        losses = head.losses(hidden, weight, self.masked if head.masked else self.target)
        losses.backward(self.upstream.to(losses.dtype) if losses.dim() else None)
        if weight.grad is not None:  # as Megatron's DDP would
            self.main_grad.add_(weight.grad)
        return losses.detach(), hidden.grad

    def error_of(self, head: Head) -> float:
        """The largest relative error, against fp32 torch on the same bf16 logits."""
        self.main_grad.zero_()
        found = *self.run(head), self.main_grad
        target = self.masked if head.masked else self.target
        shares = self.upstream if found[0].dim() else (target >= 0) / (target >= 0).sum()
        parts, of_weight = [], torch.zeros_like(self.main_grad)
        for hidden, labels, share in zip(
            *(each.split(2048) for each in (self.hidden, target, shares)), strict=True
        ):
            logits = (hidden @ self.weight.T).float().requires_grad_()
            loss = torch.nn.functional.cross_entropy(logits, labels, reduction="none")
            gradient = torch.autograd.grad(loss, logits, share)[0].bfloat16()
            parts.append((loss.detach(), gradient @ self.weight))
            of_weight += torch.mm(gradient.T, hidden, out_dtype=torch.float32)
        losses, of_hidden = (torch.cat(each).float() for each in zip(*parts, strict=True))
        wanted = losses if found[0].dim() else (losses * shares).sum(), of_hidden, of_weight
        pairs = zip(found[:1] if head.scoring else found, wanted, strict=False)
        return max(((mine - true).norm() / true.norm()).item() for mine, true in pairs)


def repeat(run: Callable[[], object], times: int) -> None:
    for _ in range(times):
        run()


def set_up(head: Head | None, rule: Callable[..., bool] = fused.is_faster) -> None:
    mega_adapt.configure(head_memory_mib=None if head is None else head.budget_mib)
    fused.is_faster = (lambda *_: False) if head and head.on_cublas else rule


def compare(field: dict[str, Head], shape: tuple[int, int, int], turn_ms: float) -> dict[str, Any]:
    problem, errors = Problem(*shape), {}
    for name, head in field.items():
        set_up(head)
        ours = name in head_rivals.ours()
        try:
            errors[name] = problem.error_of(head)
        except Exception as error:
            if ours:
                raise
            print(f"{name} is left out: {error!r:.300}")
        if ours and not errors[name] < 4e-3:  # a rounding to bf16
            sys.exit(f"{name} is wrong by {errors[name]:.2g}, so it is not timed.")
    runs = {name: partial(problem.run, field[name]) for name in errors}
    runs |= {"GEMMs": problem.gemms, "one GEMM": problem.gemm}
    calls = {}
    for name, run in runs.items():
        set_up(field.get(name))
        run()
        calls[name] = measure.calls_lasting(run, turn_ms)
    turns = {name: partial(repeat, run, calls[name]) for name, run in runs.items()}
    results = measure.interleaved(
        turns, 5, calls=calls, prepare=lambda name: set_up(field.get(name)), warm_up=1
    )
    print(f"\ntokens, hidden size and vocabulary: {shape}")
    for name, result in results.items():
        ms, result["error"] = result["ms"], round(errors.get(name, 0.0), 5)
        scoring = name == "one GEMM" or (name in field and field[name].scoring)
        ratio = ms / results["one GEMM" if scoring else "GEMMs"]["ms"]
        print(
            f"{name:32}{ms:8.2f} ms{ratio:7.3f}x{result['mib']:7.0f} MiB  error {result['error']}"
        )
    return {"shape": shape, "rivals": results}


def growth() -> dict[str, Any]:
    """Time and memory by the number of tokens, less the hidden states' gradient."""
    heads = {name: head_rivals.ours()[name] for name in ("weights known", "any upstream")}
    problems = {tokens: Problem(tokens, *SHAPES[1][1:]) for tokens in LENGTHS}
    set_up(heads["any upstream"])
    turns = {
        f"{name}, {tokens}": partial(problem.run, head)
        for name, head in heads.items()
        for tokens, problem in problems.items()
    }
    results = measure.interleaved(turns, 3, warm_up=1)
    print()
    for name, result in results.items():
        tokens = int(name.split()[-1])
        result["mib"] = round(result["mib"] - problems[tokens].hidden.nbytes / 2**20, 2)
        print(f"{name:32}{1000 * result['ms'] / tokens:8.3f} us a token{result['mib']:7.0f} MiB")
    return results


def main() -> None:
    parser = measure.options_parser(__doc__, peers=True)
    parser.add_argument("--turn-ms", type=float, default=TURN_MS, help="default: %(default)s")
    options = parser.parse_args()
    measure.require_gpu()
    torch.manual_seed(0)
    field = head_rivals.ours() | head_rivals.peers(options.peers)
    shapes = [compare(field, shape, options.turn_ms) for shape in SHAPES]
    method = {"budget_mib": head_rivals.CHUNKED_MIB, "turn_ms": options.turn_ms}
    measure.save(options.out / "head.json", **method, shapes=shapes, growth=growth())


if __name__ == "__main__":
    main()
