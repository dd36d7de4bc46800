"""Cross-entropy, forward and backward in bf16, beside stock and the installed peers."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from benchmarks import chart
from benchmarks.harness import measure
from benchmarks.kernels import rivals
from examples.train_gpt import initialize

SHAPES = ((8192, 128256), (8192, 16032), (4096, 50304), (1024, 6283))
CALLS_IN_A_ROW = 10


def forward_and_backward(rival: rivals.Rival, *tensors: Tensor) -> tuple[Tensor, Tensor]:
    logits, target, upstream = tensors
    loss = rival.loss(logits, target)
    return loss, torch.autograd.grad(loss, logits, upstream)[0]


class _Nothing(torch.autograd.Function):
    """The host's floor: what torch takes for a function in Python that launches no kernel."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, like: Tensor) -> Tensor:
        ctx.gradient = logits.detach()
        return torch.empty_like(like)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        return ctx.gradient, None


def _autograd_alone(logits: Tensor, upstream: Tensor) -> None:
    torch.autograd.grad(_Nothing.apply(logits, upstream), logits, upstream)


def check(name: str, results: tuple[Tensor, Tensor], *inputs: Tensor) -> None:
    """Against float64, on rows from the whole batch."""
    rows = torch.linspace(0, len(inputs[0]) - 1, 64, device="cuda").long()
    logits, target, upstream = (tensor[rows] for tensor in inputs)
    logits = logits.double().requires_grad_()
    loss = torch.nn.functional.cross_entropy(logits, target, reduction="none")
    wanted = loss, torch.autograd.grad(loss, logits, upstream.double())[0]
    for actual, reference, rtol in zip(results, wanted, (1e-5, 2e-2), strict=True):
        torch.testing.assert_close(
            actual[rows].double().view_as(reference),
            reference,
            rtol=rtol,
            atol=1e-6,
            msg=lambda text: f"{name} is wrong, so it is not timed. {text}",
        )


def in_a_row(calls: list[Callable[[], object]]) -> None:
    for call in calls:
        call()


def compare(field: dict[str, rivals.Rival], tokens: int, vocab: int) -> dict[str, Any]:
    pristine = torch.randn(tokens, vocab, dtype=torch.bfloat16, device="cuda")
    target = torch.randint(vocab, (tokens,), device="cuda")
    upstream = torch.rand(tokens, device="cuda")
    # Some rivals overwrite their logits, so each call of a turn has a buffer of its own.
    buffers = [torch.empty_like(pristine) for _ in range(CALLS_IN_A_ROW)]
    copies: list[Callable[[], Any]] = [partial(buffer.copy_, pristine) for buffer in buffers]
    idle = partial(_autograd_alone, pristine[:1].detach().requires_grad_(), upstream)
    calls = {"copy": copies, "autograd": [idle] * CALLS_IN_A_ROW}
    for name, rival in field.items():
        calls[name] = []
        for buffer in buffers:
            x, y, g = (t[:, None] if rival.batch_axis else t for t in (buffer, target, upstream))
            calls[name].append(
                partial(forward_and_backward, rival, x.detach().requires_grad_(), y, g)
            )
        for _ in range(2):  # a first call may take another path than the timed ones
            copies[0]()
            check(name, calls[name][0](), pristine, target, upstream)

    def timed(count: int, rounds: int) -> dict[str, Any]:
        turns = {name: partial(in_a_row, each[:count]) for name, each in calls.items()}
        results = measure.interleaved(turns, rounds, turns["copy"], count)
        floor = 1.5 * results.pop("copy")["ms"]  # three passes, where a copy is two
        autograd = results.pop("autograd")["ms"]
        return {"floor_ms": round(floor, 4), "autograd_ms": autograd, "rivals": results}

    return {
        "tokens": tokens,
        "vocabulary": vocab,
        "logits_mib": round(pristine.nbytes / 2**20, 2),
        **timed(CALLS_IN_A_ROW, rounds=20),
        "alone": timed(1, rounds=60),
    }


def print_table(shape: dict[str, Any]) -> None:
    print(f"\n{shape['tokens']} x {shape['vocabulary']}: the floor is {shape['floor_ms']:.3f} ms")
    print(f"autograd alone takes {shape['autograd_ms']:.3f} ms")
    print(f"{'':32}{'ms':>8}{'/ floor':>9}{'/ ours':>8}{'ms alone':>10}{'extra memory':>14}")
    for name, result in shape["rivals"].items():
        ms, ours = result["ms"], shape["rivals"][rivals.OURS]["ms"]
        alone, memory = shape["alone"]["rivals"][name]["ms"], result["mib"] / shape["logits_mib"]
        print(
            f"{name:32}{ms:8.3f}{ms / shape['floor_ms']:9.3f}{ms / ours:8.2f}"
            f"{alone:10.3f}{memory:14.2%}"
        )


def main() -> None:
    parser = measure.options_parser(__doc__, peers=True)
    options = parser.parse_args()
    measure.require_gpu()
    initialize(tp=1, pp=1, seed=0)
    field = rivals.available(options.peers)
    shapes = []
    for tokens, vocab in SHAPES:
        torch.compiler.reset()  # so that stock's fusion is compiled for this very shape
        shapes.append(compare(field, tokens, vocab))
        print_table(shapes[-1])
    measure.save(options.out / "loss.json", shapes=shapes)
    chart.draw_losses(options.out / "loss.json")
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
