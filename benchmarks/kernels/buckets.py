"""The passes over a gradient bucket, beside stock's and a device copy."""

from collections.abc import Callable
from typing import Any

import mega_adapt  # noqa: F401
import torch
from mega_adapt.ops import buckets as _buckets
from torch import Tensor

from benchmarks.harness import measure

# Megatron's default bucket, and the 1.2B model's embedding
LENGTHS = (40_000_000, 128256 * 2048)
RANKS = 8
# More than the L2 cache can hold, in a row so that the host runs ahead as it does in backward.
BUFFERS = 8
SCALE = -1.0  # costs what any scale does, and leaves the values random however often it is applied


def stock_check(bucket: Tensor) -> None:
    norm = bucket.norm(p=2)
    if torch.isnan(norm) or torch.isinf(norm):
        raise AssertionError("The bucket is not finite.")


def check(bucket: Tensor, shard: Tensor) -> None:
    scaled = bucket.clone()
    norm = _buckets.norms([_buckets.scale_and_square(scaled, SCALE)])[0]
    torch.testing.assert_close(norm.double(), bucket.double().norm(), rtol=1e-6, atol=0)
    torch.testing.assert_close(scaled, bucket * SCALE, rtol=0, atol=0)
    _buckets.sum_rows(bucket.view(RANKS, -1), shard)
    torch.testing.assert_close(shard, bucket.view(RANKS, -1).double().sum(0).to(shard.dtype))


def compare(length: int, dtype: torch.dtype) -> dict[str, Any]:
    buckets = [torch.randn(length, dtype=dtype, device="cuda") for _ in range(BUFFERS)]
    spare, shard = torch.empty_like(buckets[0]), buckets[0].new_empty(length // RANKS)
    check(buckets[0], shard)
    # name: (the bytes that the job needs to move, in buckets; the call)
    jobs: dict[str, tuple[float, Callable[[Tensor], object]]] = {
        "copy": (2, spare.copy_),
        "check": (1, lambda b: _buckets.scale_and_square(b, 1)),
        "check, stock": (1, stock_check),
        "check and scale": (2, lambda b: _buckets.scale_and_square(b, SCALE)),
        "check and scale, stock": (2, lambda b: (stock_check(b), b.mul_(SCALE))),
        "fp32 sum": (1 + 1 / RANKS, lambda b: _buckets.sum_rows(b.view(RANKS, -1), shard)),
        "fp32 sum, stock": (
            1 + 1 / RANKS,
            lambda b: shard.copy_(b.view(RANKS, -1).sum(0, dtype=torch.float32)),
        ),
    }
    runs = {name: lambda call=call: list(map(call, buckets)) for name, (_, call) in jobs.items()}
    results = measure.interleaved(runs, rounds=20, calls=BUFFERS)
    print(f"{length:,} x {dtype}")
    for name, result in results.items():
        share = jobs[name][0] / result["ms"] / (2 / results["copy"]["ms"])
        result["of_copy_bandwidth"] = round(share, 3)
        print(f"  {name:24}{result['ms']:8.3f} ms{share:6.0%} of copy{result['mib']:8.1f} MiB")
    return results


def main() -> None:
    parser = measure.options_parser(__doc__)
    options = parser.parse_args()
    measure.require_gpu()
    cases = [(length, dtype) for length in LENGTHS for dtype in (torch.float32, torch.bfloat16)]
    results = {f"{length} x {dtype}": compare(length, dtype) for length, dtype in cases}
    measure.save(options.out / "buckets.json", buckets=results)


if __name__ == "__main__":
    main()
