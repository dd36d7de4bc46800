"""What limits an offloaded optimizer: the link, and the host's cores, each alone and both at once.

Rates are billions of parameters a second. `offloaded.py` takes its constants from these.
"""

import os
from functools import partial
from typing import Any

import torch
from mega_adapt.ops.optimizer import host
from mega_adapt.ops.optimizer.on_host import HostAdam, Row, Settings
from mega_adapt.ops.optimizer.passes import Adam, Column

from benchmarks.harness import measure

ROWS, LENGTH = 20, 2**24
SETTINGS = Settings(step=1, lr=1e-6, betas=(0.9, 0.999), eps=1e-8, weight_decay=0.1)


def link(rounds: int) -> dict[str, float]:
    """GB/s in each direction."""
    there = torch.randn(2, 2**27, device="cuda")
    here, other = host.pinned_zeros(there), torch.cuda.Stream()

    def both() -> None:
        other.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(other):
            here[1].copy_(there[1], non_blocking=True)
        there[0].copy_(here[0], non_blocking=True)
        torch.cuda.current_stream().wait_stream(other)

    rivals = {
        "up": lambda: there[0].copy_(here[0], non_blocking=True),
        "down": lambda: here[1].copy_(there[1], non_blocking=True),
        "both at once": both,
    }
    times = measure.interleaved(rivals, rounds, warm_up=1)
    return {name: round(there[0].nbytes / each["ms"] / 1e6, 1) for name, each in times.items()}


def random_row() -> Row:
    gradient = torch.randn(LENGTH, device="cuda")
    state = (host.pinned_zeros(gradient).copy_(each) for each in (gradient, gradient, gradient**2))
    return Row(gradient, *state, gradient.bfloat16())


def update(rows: list[Row], streamed: int, threads: int) -> Any:
    kernel, on_host = Adam([LENGTH] * streamed, [0] * streamed), HostAdam()
    columns = [Column([row[i] for row in rows[:streamed]], [0] * streamed) for i in range(5)]
    assert kernel.unsupported(*columns) is None
    beside = partial(kernel.launches, columns, [SETTINGS.coefficients(1.0)])
    return partial(on_host.run, [(SETTINGS, rows[streamed:])], 1.0, threads, beside)


def main() -> None:
    parser = measure.options_parser(__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "1")  # as Megatron's recipes do
    measure.require_gpu()
    rows, cores = [random_row() for _ in range(ROWS)], host.cores()
    cases = [(ROWS, 1), *((n, cores) for n in (0, 2, 4, 6, 8, 12)), *((n, 4) for n in (0, 10, 14))]
    rivals = {f"{n / ROWS:.0%} streamed, {t} threads": update(rows, n, t) for n, t in cases}
    times = measure.interleaved(rivals, options.rounds, warm_up=1)
    rates = {name: round(ROWS * LENGTH / each["ms"] / 1e6, 2) for name, each in times.items()}
    print(found := {"link": link(options.rounds), "rates": rates})
    measure.save(options.out / "offload.json", **found)


if __name__ == "__main__":
    main()
