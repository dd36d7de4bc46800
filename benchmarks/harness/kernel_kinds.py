"""Sorts the GPU's time in one step by the kind of kernel."""

import collections
import json
import re
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch

# The first pattern that is in a kernel's name gives its kind.
KINDS = {
    "attention": r"sdpa|flash|fmha|cudnn|softmax_warp|cunn_SoftMax|masked_fill"
    r"|^(forward|query_gradient|key_and_value_gradients|measure)$",
    "fp8 casts": r"^_fp8_cast|^_fp8_norm|cast_transpose|quantize|amax|compute_scale|transpose",
    "GEMMs": r"nvjet|gemm|cutlass|cublas|splitKreduce|_weight_gradients|_activated_kernel",
    "loss": r"cross_entropy|online_softmax|^scan_kernel|^_gradient_kernel|^_combine_kernel",
    "NaN check": r"_scale_and_square|NormTwoOps",
    "optimizer": r"multi_tensor|adam|^cleanup|^_sum_of_squares",
    "norms": r"rmsnorm|rms_norm|layer_norm|GammaBeta|^_norm_",
    "activations": r"swiglu|silu|^_fwd_kernel|^_bwd_kernel|^_activation_",
    "rotary positions": r"rope|^_rotary_",
    "MoE routing": r"permute|sort_chunks|row_id_map|topk|router|moe_aux|score_for"
    r"|^_routing_|^_count_kernel|^_place_kernel|^_gather_|^_combine_rows",
    "collectives": r"nccl",
    "adds, copies and fills": r"Functor_add|_add_\d|copy|Memcpy|Memset|FillFunctor",
}
_ON_THE_GPU = ("kernel", "gpu_memcpy", "gpu_memset")
_MOST_NAMED = 20

Span = tuple[str, float, float]  # a kernel's name, start and length, in microseconds


def kind_of(kernel: str) -> str:
    return next((kind for kind, names in KINDS.items() if re.search(names, kernel, re.I)), "other")


def summary(spans: Iterable[Span]) -> dict[str, Any]:
    """Milliseconds. Kernels that overlap count once in the time that the GPU is busy."""
    by_name: dict[str, float] = collections.defaultdict(float)
    by_kind: dict[str, float] = collections.defaultdict(float)
    busy, busy_until, launches = 0.0, 0.0, 0
    for name, start, length in sorted(spans, key=lambda span: span[1]):
        by_name[name] += length
        busy += max(start + length - max(start, busy_until), 0)
        busy_until, launches = max(busy_until, start + length), launches + 1
    for name, length in by_name.items():
        by_kind[kind_of(name)] += length

    def largest(times: dict[str, float]) -> list[tuple[str, float]]:
        ranked = collections.Counter(times).most_common(_MOST_NAMED)
        return [(name[:100], round(length / 1000, 2)) for name, length in ranked]

    return {
        "busy_ms": round(busy / 1000, 2),
        "launches": launches,
        "kinds": dict(largest(by_kind)),
        "kernels": largest(by_name),
    }


def profile(step: Callable[[], object]) -> dict[str, Any]:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        step()
        torch.cuda.synchronize()
    with tempfile.TemporaryDirectory() as folder:  # quicker than torch's own event objects
        profiler.export_chrome_trace(f"{folder}/trace.json")
        events = json.loads(Path(folder, "trace.json").read_bytes())["traceEvents"]
    return summary((e["name"], e["ts"], e["dur"]) for e in events if e.get("cat") in _ON_THE_GPU)
