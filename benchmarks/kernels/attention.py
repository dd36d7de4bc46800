"""Core attention, forward and backward: Megatron's local one with us and without, and TE's.

Transformer Engine takes part where it is installed, with its fused kernels, which are cuDNN's.
"""

import itertools
import os
import time
from collections.abc import Callable
from typing import Any, NamedTuple

os.environ.update(NVTE_FUSED_ATTN="1", NVTE_FLASH_ATTN="0", NVTE_UNFUSED_ATTN="0")

import mega_adapt
import torch
from megatron.core.extensions import transformer_engine
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.core.transformer.enums import AttnMaskType

from benchmarks.harness import measure
from examples.train_gpt import initialize

TOKENS, CALLS = 16384, 4
DOCUMENTS = {
    "short": (300, 212) * 32,
    "mixed": (4096, 3000, 2500, 2048, 1500, 1000, 800, 600, 400, 240, 200),
    "long": (7000, 5384, 4000),
}


class Case(NamedTuple):
    heads: int = 32
    groups: int = 8
    size: int = 128
    row: int = 4096
    value_size: int | None = None
    packed: tuple[int, ...] = ()  # the documents' lengths
    masked: bool = False  # with the causal tensor of Megatron's loop, which TE does not read
    options: tuple[tuple[str, Any], ...] = ()


CASES = {
    "0.5B": Case(14, 2, 64, 2048),
    "1.2B": Case(32, 8, 64, 2048),
    "8B": Case(),
    "dropout": Case(options=(("attention_dropout", 0.1),)),
    "latent": Case(16, 16, 192, value_size=128),
    **{
        f"{name}-{size}": Case(size=size, row=TOKENS, packed=lengths)
        for size in (64, 128)
        for name, lengths in DOCUMENTS.items()
    },
    "window": Case(options=(("window_size", (1023, 0)),)),
    "sinks": Case(64, 8, 64, options=(("window_size", (127, 0)), ("softmax_type", "learnable"))),
    "mask": Case(masked=True),
}


def rival(
    kind: type, case: Case, row: int | None = None, layers: int = CALLS
) -> Callable[[], None]:
    """A shorter `row` leaves the GPU next to nothing to do, and so times the host.

    The calls of a turn are so many `layers` of a model, which share what they make of a mask.
    """
    row, batch, value_size = row or case.row, TOKENS // case.row, case.value_size or case.size
    config = TransformerConfig(
        num_layers=layers,
        hidden_size=case.heads * case.size,
        num_attention_heads=case.heads,
        num_query_groups=case.groups,
        bf16=True,
        params_dtype=torch.bfloat16,
        attention_softmax_in_fp32=False,
        **{"attention_dropout": 0.0, **dict(case.options)},
    )
    sizes = {"k_channels": case.size, "v_channels": value_size} if case.value_size else {}
    modules = [
        kind(config, 1 + i % layers, AttnMaskType.causal, "self", **sizes) for i in range(CALLS)
    ]
    front = (row,) if case.packed else (row, batch)
    shapes = (case.heads, case.size), (case.groups, case.size), (case.groups, value_size)
    torch.manual_seed(0)
    like = {"dtype": torch.bfloat16, "device": "cuda"}
    tensors = [torch.randn(*front, *shape, **like, requires_grad=True) for shape in shapes]
    upstream = torch.randn(*front, case.heads * value_size, **like)
    mask = packing = None
    if case.masked:
        mask = torch.ones(batch, 1, row, row, dtype=torch.bool, device="cuda").triu(1)
    if case.packed:
        ends = torch.tensor([0, *itertools.accumulate(case.packed)], dtype=torch.int32).cuda()
        packing = PackedSeqParams("thd", ends, ends, None, None, *[max(case.packed)] * 2)

    def run() -> None:
        given = *tensors, mask, AttnMaskType.causal
        for output in [each(*given, packed_seq_params=packing) for each in modules]:
            torch.autograd.grad(output, tensors, upstream)

    return run


def in_stock(run: Callable[[], None]) -> Callable[[], None]:
    def unpatched() -> None:
        with mega_adapt.stock():
            run()

    return unpatched


def host_microseconds(run: Callable[[], None]) -> float:
    times = []
    for _ in range(20):
        torch.cuda.synchronize()
        started = time.perf_counter()
        run()
        times.append(time.perf_counter() - started)
    return round(sorted(times)[len(times) // 2] / CALLS * 1e6)


def compare(name: str, kinds: dict[str, type], rounds: int) -> dict[str, Any]:
    case = CASES[name]
    rivals = {label: rival(kind, case) for label, kind in kinds.items()}
    if case.packed or case.masked:
        rivals["unshared"] = rival(DotProductAttention, case, layers=1)
    if name in ("0.5B", "1.2B", "8B"):
        rivals["stock"] = in_stock(rival(DotProductAttention, case))
    results = measure.interleaved(rivals, rounds, calls=CALLS)
    cells = (f"{label} {r['ms']:6.2f} ms {r['mib']:6.0f} MiB" for label, r in results.items())
    ratio = f"{results['te']['ms'] / results['ours']['ms']:.2f} x TE" if "te" in results else ""
    print(f"{name:8}", *cells, ratio, sep="   ", flush=True)
    return results


def main() -> None:
    parser = measure.options_parser(__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    measure.require_gpu()
    initialize(tp=1, pp=1, seed=0)
    kinds = {"ours": DotProductAttention}
    if transformer_engine.HAVE_TE:
        kinds["te"] = transformer_engine.TEDotProductAttention
    host = {name: host_microseconds(rival(k, CASES["0.5B"], 128)) for name, k in kinds.items()}
    print(f"microseconds on the host: {host}", flush=True)
    cases = {name: compare(name, kinds, options.rounds) for name in options.cases}
    measure.require_ran("DotProductAttention.forward")
    measure.save(options.out / "attention.json", cases=cases, host_microseconds=host)
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
