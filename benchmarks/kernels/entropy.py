"""Log-probabilities and entropy, forward and backward in bf16, beside verl's entropy."""

import importlib
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import mega_adapt
import torch
from torch import Tensor

from benchmarks.harness import measure
from benchmarks.kernels.loss import CALLS_IN_A_ROW, in_a_row
from examples.train_gpt import initialize

TOKENS, VOCABULARY = 8192, 128256

# Takes logits, and returns the log-probabilities, if it has them, and the entropies.
Rival = Callable[[Tensor], tuple[Tensor, ...]]


def available(target: Tensor, peers: Path | None) -> dict[str, Rival]:
    both = partial(mega_adapt.ops.log_probs_and_entropy, target=target)
    rivals: dict[str, Rival] = {
        "mega_adapt, both": both,
        "mega_adapt, both, in place": partial(both, inplace_backward=True),
        "mega_adapt, entropy": lambda logits: (mega_adapt.ops.entropy(logits),),
    }
    mega_adapt.configure(disable="rl")  # or verl's function would be ours
    if peers:
        sys.path.append(str(peers))
    try:
        verl = importlib.import_module("verl.utils.megatron.tensor_parallel")
        rivals["verl, entropy"] = lambda logits: (verl.vocab_parallel_entropy(logits),)
    except ImportError as error:
        print(f"verl is left out: {error}")
    return rivals


def differentiated(rival: Rival, logits: Tensor, upstream: Tensor) -> tuple[Tensor, ...]:
    results = rival(logits := logits.detach().requires_grad_())
    upstreams = [upstream.to(results[0].dtype)] * len(results)
    return *results, *torch.autograd.grad(results, logits, upstreams)


def error_of(found: tuple[Tensor, ...], logits: Tensor, target: Tensor, upstream: Tensor) -> float:
    """The largest relative error against float64, on rows from the whole batch."""
    rows = slice(None, None, TOKENS // 64)

    def exact(x: Tensor) -> tuple[Tensor, ...]:
        policy = torch.distributions.Categorical(logits=x)
        return (policy.log_prob(target[rows]), policy.entropy())[1 - len(found) :]

    wanted = differentiated(exact, logits[rows].double(), upstream[rows])
    pairs = zip(found, wanted, strict=True)
    return max(((mine[rows] - true).norm() / true.norm()).item() for mine, true in pairs)


def main() -> None:
    parser = measure.options_parser(__doc__, peers=True)
    options = parser.parse_args()
    measure.require_gpu()
    initialize(tp=1, pp=1, seed=0)
    pristine = torch.randn(TOKENS, VOCABULARY, dtype=torch.bfloat16, device="cuda")
    target = torch.randint(VOCABULARY, (TOKENS,), device="cuda")
    upstream = torch.rand(TOKENS, device="cuda")
    buffers = [torch.empty_like(pristine) for _ in range(CALLS_IN_A_ROW)]
    turns = {"copy": partial(in_a_row, [partial(each.copy_, pristine) for each in buffers])}
    errors = {}
    for name, rival in available(target, options.peers).items():
        found = differentiated(rival, pristine.clone(), upstream)
        errors[name] = error_of(found, pristine, target, upstream)
        if name.startswith("mega_adapt") and not errors[name] < 4e-3:  # a rounding to bf16
            sys.exit(f"{name} is wrong by {errors[name]:.2g}, so it is not timed.")
        calls = [partial(differentiated, rival, each, upstream) for each in buffers]
        turns[name] = partial(in_a_row, calls)

    results = measure.interleaved(turns, 8, turns["copy"], CALLS_IN_A_ROW)
    floor = 1.5 * results.pop("copy")["ms"]  # three passes, where a copy is two
    print(f"{TOKENS} x {VOCABULARY}: the floor is {floor:.3f} ms")
    for name, result in results.items():
        result["error"] = round(errors[name], 5)
        ms, mib = result["ms"], result["mib"]
        print(f"{name:28}{ms:8.3f} ms{ms / floor:7.3f}x{mib:7.0f} MiB  error {errors[name]:.4f}")
    measure.save(options.out / "entropy.json", floor_ms=round(floor, 4), rivals=results)
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
