"""A layer of experts as a float64 loop, and the comparison with it."""

from itertools import chain
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from mega_adapt.kernels.activation.options import Activation
from mega_adapt.kernels.moe import in_torch, in_triton
from mega_adapt.ops.moe.experts import run_experts

from tests_extend.harness.machine import DEVICE, ON_GPU
from tests_extend.support.reference import counting

SWIGLU = Activation("silu", gated=True)
HALF = torch.bfloat16 if ON_GPU else torch.float16  # the interpreter cannot multiply bf16
FUNCTIONS = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda a: F.gelu(a, approximate="tanh"),
    "quick_gelu": lambda a: a * torch.sigmoid(1.702 * a),
    "relu": F.relu,
    "squared_relu": lambda a: F.relu(a) ** 2,
}


def layer(count=50, k=2, experts=3, hidden=64, width=32, dtype=HALF, activation=SWIGLU, seed=0):
    """Some slots are empty."""
    torch.manual_seed(seed)

    def leaf(*shape, scale=1.0):
        return torch.nn.Parameter((torch.randn(shape, device=DEVICE) * scale).to(dtype))

    height = width * (1 + activation.gated)
    return SimpleNamespace(
        tokens=leaf(count, hidden),
        weights=torch.rand(count, k, device=DEVICE, requires_grad=True),
        chosen=torch.randint(-1, experts, (count, k), device=DEVICE, dtype=torch.int32),
        first=[leaf(height, hidden, scale=hidden**-0.5) for _ in range(experts)],
        second=[leaf(hidden, width, scale=width**-0.5) for _ in range(experts)],
        biases=None,
        rows=None,
        activation=activation,
        upstream=leaf(hidden, count).detach().t(),
    )


def leaves(it):
    return [it.tokens, it.weights, *it.first, *it.second, *chain(*it.biases or ())]


def run(it, fusion=False):
    given = it.tokens, it.weights, it.chosen, it.first, it.second, it.activation
    return run_experts(*given, fusion, it.biases, it.rows)


def in_float64(it):
    """The output, and the copies of `leaves` that it is made from."""
    inputs = [each.detach().double().requires_grad_() for each in leaves(it)]
    tokens, weights, *matrices = inputs
    function, gated, clamp, offset = it.activation
    output = torch.zeros_like(tokens)
    for expert in range(len(it.first)):
        token, slot = (it.chosen == expert).nonzero().unbind(1)
        first, second, inner, outer = (*matrices[expert :: len(it.first)], 0, 0)[:4]
        a = tokens[token] @ first.t() + inner
        if clamp is not None:  # which side of a kink a value is on depends on its rounding
            a = a + (a.to(it.tokens.dtype) - a).detach()
        a, b = a.chunk(2, 1) if gated else (a, torch.ones_like(a))
        if clamp is not None:
            a, b = a.clamp(max=clamp), b.clamp(-clamp, clamp)
        activated = FUNCTIONS[function](a) * (b + offset)
        rows = (activated @ second.t() + outer) * weights[token, slot, None]
        output = output.index_add(0, token, rows)
    return output, inputs


def expected(it):
    """The output, and then the gradient of each of `leaves`."""
    output, inputs = in_float64(it)
    return [output.detach(), *torch.autograd.grad(output, inputs, it.upstream.double())]


def assert_near(found, wanted, dtype):
    """No row is further off than a few roundings of itself, or of a typical row."""
    assert found.shape == wanted.shape
    rounding = 1e-5 if dtype == torch.float32 else 3 * torch.finfo(dtype).eps
    error, size = (found.double() - wanted).norm(dim=-1), wanted.norm(dim=-1)
    assert (error <= rounding * size.maximum(size.square().mean().sqrt())).all(), error.max()


def kernel_calls(kernels):
    return counting({"torch": in_torch, "triton": in_triton}[kernels], in_triton.__all__)


def check(it, kernels):
    """Returns the output and the gradients of the leaves that need one."""
    with kernel_calls(kernels) as calls:
        output = run(it)
        trained = [each for each in leaves(it) if each.requires_grad]
        found = [output.detach(), *torch.autograd.grad(output, trained, it.upstream)]
    assert calls["gemm_and_activation"] == calls["activation_backward"] == 1
    needed = [True, *(each.requires_grad for each in leaves(it))]
    wanted = [each for each, kept in zip(expected(it), needed, strict=True) if kept]
    assert output.dtype == it.tokens.dtype
    for pair in zip(found, wanted, strict=True):
        assert_near(*pair, output.dtype)
    return found
