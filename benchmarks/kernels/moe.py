"""One layer's experts, forward and backward in bf16, beside the dense GEMMs and the peers."""

import importlib
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from mega_adapt.kernels.activation.options import Activation
from mega_adapt.ops.moe.experts import run_experts
from torch import Tensor

from benchmarks.harness import measure
from benchmarks.harness.models import MODELS, Model
from benchmarks.training.moe_layer import CALLS, FLOOR, preferences, six_gemms

OURS = "mega_adapt"
ROUTINGS = "even", "skewed"
Run = Callable[[], object]


class Layer:
    def __init__(self, model: Model, routing: str) -> None:
        assert model.experts
        torch.manual_seed(0)
        self.model, self.experts = model, model.experts
        self.tokens = _normal(model.microbatch, model.hidden).requires_grad_()
        self.upstream = _normal(model.microbatch, model.hidden)
        self.first = 0.02 * _normal(self.experts, 2 * model.ffn, model.hidden)
        self.second = 0.02 * _normal(self.experts, model.hidden, model.ffn)
        gumbel = -torch.empty(model.microbatch, self.experts, device="cuda").exponential_().log()
        scores, chosen = (gumbel + preferences(self.experts, routing)).topk(model.top_k)
        self.weights, self.chosen = scores.softmax(1).requires_grad_(), chosen.int()
        self.counts = chosen.flatten().bincount(minlength=self.experts)

    def gradients(self, output: Tensor, *matrices: Tensor) -> tuple[Tensor, ...]:
        return output, *torch.autograd.grad(
            output, (self.tokens, self.weights, *matrices), self.upstream
        )


def _normal(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def in_torch(layer: Layer) -> Run:
    first, second = (each.detach().requires_grad_() for each in (layer.first, layer.second))

    def run() -> tuple[Tensor, ...]:
        ids, slots = layer.chosen.flatten().sort(stable=True)
        experts = torch.arange(layer.experts, device="cuda")
        ends = torch.searchsorted(ids, experts, right=True, out_int32=True)
        a, b = F.grouped_mm(layer.tokens[slots // layer.model.top_k], first.mT, offs=ends).chunk(
            2, 1
        )
        after = F.silu(a) * b * layer.weights.view(-1, 1)[slots].bfloat16()
        rows = F.grouped_mm(after, second.mT, offs=ends)
        output = rows[slots.argsort().view_as(layer.chosen)].sum(1)
        return layer.gradients(output, first, second)

    return run


def liger(layer: Layer) -> Run:
    fused = importlib.import_module("liger_kernel.ops.fused_moe").LigerFusedMoEFunction.apply
    matrices = [each.detach().requires_grad_() for each in (layer.first, layer.second)]
    return lambda: layer.gradients(
        fused(layer.tokens, *matrices, layer.chosen, layer.weights), *matrices
    )


def ours(layer: Layer, main_grad: bool) -> Run:
    first, second = (
        [each.detach().requires_grad_() for each in stack] for stack in (layer.first, layer.second)
    )
    if main_grad:
        for matrix in first + second:
            matrix.main_grad = torch.zeros_like(matrix, dtype=torch.float32)
    given = layer.tokens, layer.weights, layer.chosen, first, second, Activation("silu", True)
    return lambda: layer.gradients(
        run_experts(*given, main_grad), *[] if main_grad else first + second
    )


def require_agreement(rivals: dict[str, Any]) -> None:
    """On the output, and on the gradients of the tokens and of their weights."""
    wanted = rivals["torch, with grouped GEMMs"]()[:3]
    for name, run in rivals.items():
        for found, right in zip(run(), wanted, strict=False):
            if not (found - right).float().norm() < 0.02 * right.float().norm():
                sys.exit(f"{name} computes something else than torch does.")


def compare(model: Model, routing: str, rounds: int) -> dict[str, Any]:
    layer = Layer(model, routing)
    rivals = {"torch, with grouped GEMMs": in_torch(layer)}
    try:
        rivals["Liger"] = liger(layer)
    except ImportError as error:
        print(f"Liger is left out: {error}")
    rivals |= {f"{OURS}, bf16 gradients": ours(layer, False), OURS: ours(layer, True)}
    require_agreement(rivals)

    def turn(run: Run) -> None:
        for _ in range(CALLS):
            run()

    grouped = six_gemms(model, layer.counts.cumsum(0).int())
    rivals = {FLOOR: six_gemms(model), "six grouped GEMMs": grouped} | rivals
    turns = {name: lambda run=run: turn(run) for name, run in rivals.items()}
    results = measure.interleaved(turns, rounds, calls=CALLS)
    for name, result in results.items():
        result["over_floor"] = round(result["ms"] / results[FLOOR]["ms"], 3)
        print("  {:32}{ms:7.2f} ms{over_floor:6.2f} x{mib:7.0f} MiB".format(name, **result))
    busiest = (layer.counts.max() / layer.counts.float().mean()).item()
    return {"busiest_over_mean": round(busiest, 2), "rivals": results}


def main() -> None:
    parser = measure.options_parser(__doc__, peers=True)
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    measure.require_gpu()
    if options.peers:
        sys.path.append(str(options.peers))
    results = {}
    for name in "MoE-128", "MoE-16":
        for routing in ROUTINGS:
            print(case := f"{name}, {routing}", flush=True)
            results[case] = compare(MODELS[name], routing, options.rounds)
    measure.save(options.out / "moe.json", layers=results)


if __name__ == "__main__":
    main()
