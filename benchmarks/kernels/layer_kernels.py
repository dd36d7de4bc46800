"""The layers' kernels at the models' shapes, beside their peers and a device copy.

Calls are replayed from CUDA graphs, since the host takes longer than the smaller kernels do.
"""

import functools
import importlib
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import mega_adapt  # noqa: F401
import torch
import torch.nn.functional as F
from mega_adapt.kernels.activation.options import Activation
from mega_adapt.kernels.norm.options import Norm
from mega_adapt.kernels.rope.options import HeadNorms, Rotation
from mega_adapt.ops.activation import activate
from mega_adapt.ops.norm import norm_and_residual
from mega_adapt.ops.rope import split_qkv
from torch import Tensor

from benchmarks.harness import measure
from benchmarks.harness.models import MODELS, Model

BUFFERS = 6  # more than the L2 cache holds
REPLAYS = 5
EPS = 1e-5
Rival = Callable[..., Sequence[Tensor]]


class Job(NamedTuple):
    shape: tuple[int, ...]
    weights: list[Tensor]
    traffic: tuple[float, float]  # the bytes that forward and backward must move, in inputs
    rivals: dict[str, Callable[[], Rival]]  # each may raise ImportError


def _find(module: str, name: str) -> Any:
    return getattr(importlib.import_module(module), name)


def _random(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def _tokens(model: Model) -> tuple[int, int]:
    return model.sequence, model.microbatch // model.sequence


def norm_job(model: Model, rms: bool) -> Job:
    """The input goes on down the residual, so backward adds two gradients."""
    weights = [torch.nn.Parameter(_random(model.hidden)) for _ in range(2 - rms)]
    weight, bias = (*weights, None)[:2]

    def ours(x: Tensor) -> Sequence[Tensor]:
        return norm_and_residual(x, weight, bias, Norm(EPS, rms))

    def transformer_engine() -> Rival:
        kind = _find("transformer_engine.pytorch", "RMSNorm" if rms else "LayerNorm")
        module = kind(model.hidden, eps=EPS, dtype=torch.bfloat16)
        for name, parameter in zip(("weight", "bias"), weights, strict=False):
            setattr(module, name, parameter)
        return lambda x: (module(x), x)

    def liger() -> Rival:
        if rms:
            function = _find("liger_kernel.ops.rms_norm", "LigerRMSNormFunction")
            return lambda x: (function.apply(x, weight, EPS, 0.0, "gemma", False), x)
        function = _find("liger_kernel.ops.layer_norm", "LigerLayerNormFunction")
        return lambda x: (function.apply(x, weight, bias, EPS), x)

    def in_torch(x: Tensor) -> Sequence[Tensor]:
        return (F.rms_norm if rms else F.layer_norm)(x, x.shape[-1:], *weights, EPS), x

    rivals = {"TE": transformer_engine, "Liger": liger, "torch": lambda: in_torch}
    shape = *_tokens(model), model.hidden
    return Job(shape, list(weights), (2, 4), {"mega_adapt": lambda: ours, **rivals})


def swiglu_job(model: Model) -> Job:
    def transformer_engine() -> Rival:
        module = _find("transformer_engine.pytorch.ops", "SwiGLU")()
        return lambda x: [module(x)]

    def liger() -> Rival:
        function = _find("liger_kernel.ops.swiglu", "LigerFusedGateUpSiLUMulFunction")
        return lambda x: [function.apply(x.flatten(0, 1)).unflatten(0, x.shape[:2])]

    def megatron() -> Rival:
        function = _find("megatron.core.fusions.fused_bias_swiglu", "bias_swiglu_impl")
        return lambda x: [function(x, None)]

    rivals = {
        "mega_adapt": lambda: lambda x: [activate(x, None, Activation("silu", gated=True))],
        "TE": transformer_engine,
        "Liger": liger,
        "Megatron": megatron,
    }
    return Job((*_tokens(model), 2 * model.ffn), [], (1.5, 2.5), rivals)


def _angles(model: Model) -> Tensor:
    frequencies = 1e4 ** -(torch.arange(0, model.head_size, 2, device="cuda") / model.head_size)
    angles = torch.outer(torch.arange(model.sequence, device="cuda"), frequencies)
    return angles.repeat(1, 2)[:, None, None]


def _split(joined: Tensor, width: int) -> Sequence[Tensor]:
    query, key, value = joined.split([joined.size(3) - 2 * width, width, width], 3)
    return query.reshape(*joined.shape[:2], -1, width), key, value


def rotary_job(model: Model) -> Job:
    """From the projection's result to queries, keys and values, as a layer does it."""
    queries, width, angles = model.heads // model.kv_heads, model.head_size, _angles(model)

    def transformer_engine() -> Rival:
        rotate = _find("transformer_engine.pytorch.attention.rope", "apply_rotary_pos_emb")

        def rival(joined: Tensor) -> Sequence[Tensor]:
            query, key, value = _split(joined, width)
            return rotate(query, angles, fused=True), rotate(key, angles, fused=True), value

        return rival

    def liger() -> Rival:
        function = _find("liger_kernel.ops.rope", "LigerRopeFunction")
        tables = [table[None, :, 0, 0] for table in (angles.cos(), angles.sin())]

        def rival(joined: Tensor) -> Sequence[Tensor]:
            query, key, value = _split(joined, width)
            pair = function.apply(query.permute(1, 2, 0, 3), key.permute(1, 2, 0, 3), *tables)
            return *(each.permute(2, 0, 1, 3) for each in pair), value

        return rival

    rivals = {
        "mega_adapt": lambda: lambda joined: split_qkv(joined, queries, angles, Rotation()),
        "TE": transformer_engine,
        "Liger": liger,
    }
    return Job((*_tokens(model), model.kv_heads, (queries + 2) * width), [], (2, 2), rivals)


def qk_norm_job(model: Model) -> Job:
    """The same, with an RMSNorm of each query and key. Backward also reads those again."""
    queries, width, angles = model.heads // model.kv_heads, model.head_size, _angles(model)
    weights: list[Any] = [torch.nn.Parameter(_random(width)) for _ in range(2)]
    norms = HeadNorms(weights[0], weights[1], Norm(EPS, rms=True))

    def transformer_engine() -> Rival:
        rotate = _find("transformer_engine.pytorch.attention.rope", "apply_rotary_pos_emb")
        kind = _find("transformer_engine.pytorch", "RMSNorm")
        modules = [kind(width, eps=EPS, dtype=torch.bfloat16) for _ in weights]
        for module, weight in zip(modules, weights, strict=True):
            module.weight = weight

        def rival(joined: Tensor) -> Sequence[Tensor]:
            *pair, value = _split(joined, width)
            normed = (module(x) for module, x in zip(modules, pair, strict=True))
            return *(rotate(x, angles, fused=True) for x in normed), value

        return rival

    def megatron() -> Rival:
        function = _find("megatron.core.fusions.fused_qkv_qknorm_rope", "fused_qkv_qknorm_rope")
        return lambda joined: function(joined, angles, angles, *weights, queries, EPS, False)

    rivals = {
        "mega_adapt": lambda: lambda joined: split_qkv(joined, queries, angles, Rotation(), norms),
        "TE": transformer_engine,
        "Megatron": megatron,
    }
    shape = *_tokens(model), model.kv_heads, (queries + 2) * width
    return Job(shape, weights, (2, 2 + (queries + 1) / (queries + 2)), rivals)


DENSE = [name for name, model in MODELS.items() if not model.experts]
JOBS: dict[str, tuple[Callable[[Model], Job], list[str]]] = {
    "RMSNorm": (functools.partial(norm_job, rms=True), DENSE),
    "LayerNorm": (functools.partial(norm_job, rms=False), DENSE),
    "SwiGLU": (swiglu_job, DENSE),
    "rotary": (rotary_job, DENSE),
    "QK norm and rotary": (qk_norm_job, ["MoE-16"]),
}


def require_same(name: str, found: Sequence[Tensor], wanted: Sequence[Tensor]) -> None:
    for theirs, ours in zip(found, wanted, strict=True):
        if not (theirs - ours).norm() <= 0.01 * ours.norm():
            sys.exit(f"{name} and mega_adapt disagree.")


def repeated(run: Callable[[], Any]) -> Callable[[], Any]:
    return lambda: [run() for _ in range(REPLAYS)]


def compare(job: Job) -> dict[str, Any]:
    inputs = [_random(*job.shape).requires_grad_() for _ in range(BUFFERS)]
    shapes = [each.shape for each in job.rivals["mega_adapt"]()(inputs[0])]
    upstream = [[_random(*shape) for shape in shapes] for _ in inputs]
    pool, runs, wanted = torch.cuda.graph_pool_handle(), {}, None
    stream = torch.cuda.current_stream()

    def captured(run: Callable[[], Any]) -> tuple[Callable[[], Any], Any]:
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(pool)
        results = run()
        graph.capture_end()
        return repeated(graph.replay), results

    def backward(index: int, results: Sequence[Tensor], gradients: Sequence[Tensor]) -> Any:
        return torch.autograd.grad(results, [inputs[index], *job.weights], gradients)

    def add(name: str, rival: Rival) -> None:
        runs[name, "forward"], results = captured(lambda: [rival(x) for x in inputs])
        runs[name, "backward"], _ = captured(
            lambda: [backward(i, results[i], upstream[i]) for i in range(BUFFERS)]
        )

    for name, load in job.rivals.items():
        try:
            rival = load()
        except ImportError as error:
            print(f"  {name} is left out: {error}")
            continue
        results = rival(inputs[0])
        found = [*results, *backward(0, results, [each.clone() for each in upstream[0]])]
        require_same(name, found, wanted := wanted or found)
        stream.synchronize()
        add(name, rival)
    source = _random(2**28)
    runs["copy", ""] = repeated(functools.partial(torch.empty_like(source).copy_, source))
    times = measure.interleaved(runs, rounds=7, calls=REPLAYS)
    bandwidth = 2 * source.nbytes / times.pop(("copy", ""))["ms"]
    figures: dict[str, Any] = {}
    for (name, direction), time in times.items():
        traffic, ms = job.traffic[direction == "backward"] * inputs[0].nbytes, time["ms"] / BUFFERS
        share = round(traffic / ms / bandwidth, 3)
        figures.setdefault(name, {})[direction] = {"ms": round(ms, 4), "of_copy_bandwidth": share}
    return figures


def main() -> None:
    parser = measure.options_parser(__doc__, peers=True)
    options = parser.parse_args()
    measure.require_gpu()
    importlib.import_module("megatron.core")  # first, or it would take a peer's files for a package
    if options.peers:
        sys.path.append(str(options.peers))
    results: dict[str, Any] = {}
    with torch.cuda.stream(torch.cuda.Stream()):  # a graph cannot be captured on the default one
        for operation, (job, names) in JOBS.items():
            for name in names:
                print(f"{operation}, {name}: share of a copy's bandwidth, forward and backward")
                figures = results.setdefault(operation, {})[name] = compare(job(MODELS[name]))
                for rival, each in figures.items():
                    shares = (f"{way['of_copy_bandwidth']:6.0%}" for way in each.values())
                    print(f"  {rival:12}{''.join(shares)}", flush=True)
                torch.cuda.empty_cache()
    measure.save(options.out / "layer_kernels.json", operations=results)


if __name__ == "__main__":
    main()
