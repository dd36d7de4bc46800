"""GEMMs with an adapter's term in them, against float64."""

from tests_extend.harness.machine import DEVICE, ON_GPU, run_time_range

# isort: split
import pytest
import torch
import torch.nn.functional as F
from mega_adapt.kernels.internals import triton_is_known
from mega_adapt.kernels.linear import in_triton
from mega_adapt.kernels.moe import hopper
from mega_adapt.ops.linear.description import Adapter, Linear
from mega_adapt.ops.linear.op import linear
from mega_adapt.ops.moe.adapters import ExpertAdapters
from mega_adapt.ops.moe.experts import run_experts

from tests_extend.support import experts
from tests_extend.support.experts import HALF, assert_near
from tests_extend.support.reference import counting


@pytest.fixture(params=["torch", "portable", "hopper"][ON_GPU:])
def way(request, monkeypatch):
    is_hopper = request.param == "hopper"
    if is_hopper and not (triton_is_known() and (not ON_GPU or hopper.is_hopper(0))):
        pytest.skip("it needs TMA")
    if not ON_GPU:
        monkeypatch.setenv("TRITON_INTERPRET", str(int(request.param != "torch")))
        monkeypatch.setattr("triton.runtime.interpreter.range", run_time_range, raising=False)
    for module in hopper, in_triton:
        monkeypatch.setattr(module, "is_hopper", lambda device: is_hopper)
    return request.param


def leaf(*shape):
    return torch.nn.Parameter((torch.randn(shape, device=DEVICE) * shape[-1] ** -0.5).to(HALF))


def wide(tensors):
    return [each.detach().double().requires_grad_() for each in tensors]


SIZES = [(130, 72, 264, 8), (7, 128, 64, 80)]
SIZES += [(4100, 2048, 3072, 16), (5000, 1024, 520, 64)] * ON_GPU  # several tiles a program


@pytest.mark.parametrize("dropout", [0.0, 0.3])
@pytest.mark.parametrize(("tokens", "inputs", "outputs", "rank"), SIZES)
@pytest.mark.slow_but(
    "torch-130-72-264-8-0.3", "portable-7-128-64-80-0.3", "hopper-130-72-264-8-0.0"
)
def test_a_linear_layer(way, tokens, inputs, outputs, rank, dropout):
    torch.manual_seed(0)
    shapes = (tokens, inputs), (outputs, inputs), (outputs,), (rank, inputs), (outputs, rank)
    x, weight, bias, down, up = leaves = [leaf(*each) for each in shapes]
    upstream = leaf(tokens, outputs).detach()
    torch.manual_seed(1)
    with counting(in_triton, ["_adapted_gemm"]) as calls:
        y = linear(x, Linear(weight, bias, adapter=Adapter(down, up, 1.5, dropout)))[0]
        drawn = torch.rand(3, device=DEVICE)
        found = y, *torch.autograd.grad(y, leaves, upstream)
    assert calls["_adapted_gemm"] == (way == "hopper") * (2 - bool(dropout))

    torch.manual_seed(1)
    mask = (F.dropout(torch.ones_like(x), dropout) != 0) / (1 - dropout)
    assert torch.equal(drawn, torch.rand(3, device=DEVICE))
    x, weight, bias, down, up = leaves = wide(leaves)
    y = F.linear(x, weight, bias) + 1.5 * (x * mask) @ down.t() @ up.t()
    for pair in zip(found, (y, *torch.autograd.grad(y, leaves, upstream.double())), strict=True):
        assert_near(*pair, HALF)


LAYERS = [(50, 3, 64, 32, 4), (20, 2, 256, 48, 16)] + [(3000, 8, 1024, 384, 64)] * ON_GPU


@pytest.mark.parametrize("form", ["each", "stacked", "shared", "second-alone"])
@pytest.mark.parametrize(("count", "number", "hidden", "width", "rank"), LAYERS)
@pytest.mark.slow_but(
    "torch-50-3-64-32-4-shared", "portable-20-2-256-48-16-stacked", "hopper-20-2-256-48-16-each"
)
def test_experts_are_as_with_merged_weights(way, form, count, number, hidden, width, rank):
    it = experts.layer(count, 2, number, hidden, width)
    it.first, it.second = (
        [*map(torch.nn.Parameter, torch.stack(m))] for m in (it.first, it.second)
    )

    def factor(*shape):
        if form == "stacked":
            return [leaf(number, *shape)]
        return [leaf(*shape) for _ in range(1 if form == "shared" else number)]

    shapes = (2 * width, hidden), (hidden, width)
    adapters = [ExpertAdapters(factor(rank, n), factor(m, rank), 0.75) for m, n in shapes]
    adapters[0] = None if form == "second-alone" else adapters[0]
    factors = [w for each in filter(None, adapters) for w in (*each.down, *each.up)]
    given = it.tokens, it.weights, it.chosen, it.first, it.second, it.activation
    with counting(hopper, ["gemm_and_activation"]) as calls:
        output = run_experts(*given, adapters=adapters, keeps_preact=form != "shared")
        found = output, *torch.autograd.grad(output, [it.tokens, it.weights, *factors], it.upstream)
    assert bool(calls) == (way == "hopper")

    tokens, weights, *copies = leaves = wide([it.tokens, it.weights, *factors])
    rest = iter(copies)

    def merged(matrices, adapter):
        whole = torch.stack(matrices).double()
        if adapter is None:
            return whole
        down, up = (torch.stack([next(rest) for _ in w]).flatten(0, -3) for w in adapter[:2])
        return whole + 0.75 * up @ down

    first, second = merged(it.first, adapters[0]), merged(it.second, adapters[1])
    gate, linear_part = torch.einsum("th,ewh->tew", tokens, first).chunk(2, -1)
    shares = (weights[..., None] * (it.chosen[..., None] == torch.arange(number).to(DEVICE))).sum(1)
    output = torch.einsum("tew,ehw->th", F.silu(gate) * linear_part * shares[..., None], second)
    wanted = output, *torch.autograd.grad(output, leaves, it.upstream.double())
    for pair in zip(found, wanted, strict=True):
        assert_near(*pair, HALF)
