"""The casts, the linear op and the experts, against float64 that rounds where the recipe does."""

from tests_extend.harness.machine import DEVICE, ON_GPU

# isort: split
import gc
import importlib
import weakref

import pytest
import torch
import torch.nn.functional as F
from mega_adapt.kernels.activation.options import Activation
from mega_adapt.kernels.fp8.in_torch import dequantized
from mega_adapt.kernels.fp8.options import Source
from mega_adapt.kernels.moe.in_triton import sort
from mega_adapt.kernels.norm.options import Norm
from mega_adapt.ops._fp8 import WeightCasts, recipe_of
from mega_adapt.ops.linear.description import (
    Adapter,
    Fp8,
    InputActivation,
    InputNorm,
    Linear,
    Relay,
)
from mega_adapt.ops.linear.op import linear
from mega_adapt.ops.moe.adapters import ExpertAdapters
from mega_adapt.ops.moe.experts import run_experts
from mega_adapt.ops.moe.grouped_linear import grouped_linear

from tests_extend.support import fp8
from tests_extend.support.reference import counting

RECIPES = {
    "tensorwise": recipe_of(hybrid=True, by_block=False, power_of_two=False),
    "blockwise": recipe_of(hybrid=False, by_block=True, power_of_two=False),
    "hybrid-blocks-of-powers": recipe_of(hybrid=True, by_block=True, power_of_two=True),
}
BOTH = pytest.mark.parametrize("recipe", [*RECIPES.values()][:2], ids=[*RECIPES][:2])
EVERY = pytest.mark.parametrize("recipe", RECIPES.values(), ids=RECIPES)
SWIGLU = Activation("silu", gated=True)
# A last bit may round one value the other way, and the tensor cores keep 14 bits of a sum, which
# moves more of them in the next GEMM. Rounding in the wrong place is 0.03 or more.
CLOSE = 0.015 if ON_GPU else 0.003


def module_of(kernels):
    return importlib.import_module(f"mega_adapt.kernels.fp8.in_{kernels}")


def drawn(*shape, seed, dtype=torch.float32, spread=1.0):
    """Rows and columns differ in size, so that a scale from the wrong one shows."""
    draw = torch.Generator().manual_seed(seed)
    values = torch.randn(shape, generator=draw) * spread
    for axis in range(len(shape) if len(shape) > 1 else 0):
        sizes = [n if i == axis else 1 for i, n in enumerate(shape)]
        values *= 0.25 + torch.rand(sizes, generator=draw)
    return values.to(DEVICE, dtype).requires_grad_()


def in_float64(*tensors):
    return [None if each is None else each.detach().double().requires_grad_() for each in tensors]


def assert_same_gradients(found, tensors, wanted, copies, close=CLOSE):
    upstream = drawn(*found.shape, seed=99, dtype=found.dtype).detach()
    assert fp8.distance(found, wanted) < close
    leaves = ([each for each in side if each is not None] for side in (tensors, copies))
    ours = torch.autograd.grad(found, next(leaves), upstream)
    right = torch.autograd.grad(wanted, next(leaves), upstream.double(), materialize_grads=True)
    distances = [
        fp8.distance(a, b) if b.any() else a.abs().max().item()
        for a, b in zip(ours, right, strict=True)
    ]
    assert all(each < close for each in distances), distances


def with_edge_cases(name):
    x = drawn(150, 272, seed=1, dtype=torch.bfloat16).detach()
    if name == "zeros":
        x[:] = 0
    elif name == "tiny":
        x = x.float() * 1e-37
    elif name != "plain":
        x[3, 5], x[140, 260] = {"outliers": 3e4, "nan": torch.nan, "inf": torch.inf}[name], 0
    return x


EDGE_CASES = "plain", "zeros", "tiny", "outliers", "nan", "inf"


@EVERY
@pytest.mark.parametrize("name", EDGE_CASES)
def test_a_cast_has_the_recipes_bits_both_ways(kernels, recipe, name):
    x, scaling = with_edge_cases(name), recipe.backward
    for is_weight in False, True:
        if is_weight:
            casts = module_of(kernels).cast_weights([x], scaling := recipe.forward, None)
        else:
            casts = module_of(kernels).cast(Source(x), scaling, True, True)
        for operand, matrix in zip(casts, (x, x.t()), strict=False):
            wanted = F.pad(fp8.rounded(matrix, scaling, is_weight), (0, -matrix.size(1) % 128))
            found = dequantized(operand)[: len(matrix)]
            torch.testing.assert_close(found, wanted.float(), rtol=0, atol=0, equal_nan=True)


@EVERY
def test_a_largest_value_of_any_size_gets_the_scale_of_a_true_division(kernels, recipe):
    """The kernel divides by steps of its own. A GPU gets all of bf16's, and as many more."""
    scaling, stride = recipe.backward._replace(by_block=True), 1 if ON_GPU else 127
    bits = torch.arange(0, 2**31, 2**16 * stride).int()
    lower = torch.randint(2**16, bits.shape, generator=torch.Generator().manual_seed(0)).int()
    amax = torch.cat([bits, bits + lower]).view(torch.float32)
    scales = module_of(kernels).cast(Source(amax[:, None].to(DEVICE)), scaling, True, False)[0][1]
    scale = (torch.finfo(scaling.dtype).max / amax.double()).clamp(max=torch.finfo().max).float()
    scale = scale.where((amax > 0) & amax.isfinite(), 1)
    if scaling.power_of_two:
        scale = (2 ** scale.double().log2().floor()).float()
    assert torch.equal(scales[0, : len(amax)].cpu(), (1 / scale.double()).float())


@BOTH
def test_wide_tokens_are_gathered_as_if_sorted_before(recipe):
    x, cast = drawn(100, 640, seed=1, dtype=torch.bfloat16).detach(), module_of("triton").cast
    sorting = sort(drawn(100, 3, seed=2).topk(2)[1], 3)
    sources = Source(x, gathers=True), Source(x[sorting.slot_of_row // 2])
    found, wanted = (cast(it._replace(sorting=sorting), recipe[1], True, True) for it in sources)
    used = int(((sorting.counts + 127) // 128).sum()) * 128
    assert torch.equal(dequantized(found[0])[:used], dequantized(wanted[0])[:used])
    assert torch.equal(dequantized(found[1])[:, :used], dequantized(wanted[1])[:, :used])
    assert fp8.distance(dequantized(found[0])[0], x[sorting.slot_of_row[0] // 2].double()) < 0.1


@EVERY
@pytest.mark.parametrize(
    "kind", ["norm", "biased-norm", "activation", "biased-activation", "gradient"]
)
def test_a_fused_cast_in_bf16_is_its_twins_both_ways(kernels, recipe, kind):
    """Each is compiled apart, and a compiler has broken some and not others."""
    shapes = (130, 256), (130, 128), (256,)
    x, upstream, gain = (
        drawn(*s, seed=i, dtype=torch.bfloat16).detach() for i, s in enumerate(shapes)
    )
    source = {
        "norm": Source(x, Norm(1e-5, True, False), gain=gain),
        "biased-norm": Source(x, Norm(1e-5, False, False), gain=gain, bias=gain.flip(0)),
        "activation": Source(x, None, SWIGLU),
        "biased-activation": Source(x, None, SWIGLU, bias=gain),
        "gradient": Source(x, None, SWIGLU, upstream=upstream),
    }[kind]
    scaling = recipe.backward if kind == "gradient" else recipe.forward
    wanted = module_of("torch").cast(source, scaling, True, True)
    # The interpreter truncates to bf16.
    close = 0.06 if kind == "gradient" and not ON_GPU else 0.003
    for ways in (True, True), (True, False), (False, True):
        found = module_of(kernels).cast(source, scaling, *ways)
        for i in (i for i in range(2) if ways[i]):
            assert fp8.distance(dequantized(found[i]), dequantized(wanted[i])) < close


def normed(x, gain, bias, options):
    x = x if options.rms else x - x.mean(-1, keepdim=True)
    y = (
        x
        * (x.square().mean(-1, keepdim=True) + options.eps).rsqrt()
        * (gain + options.zero_centered)
    )
    return y if bias is None else y + bias


def activated(x, options):
    function = {"silu": F.silu, "gelu": F.gelu}[options.function]
    return function(x.chunk(2, -1)[0]) * x.chunk(2, -1)[1] if options.gated else function(x)


@BOTH
@pytest.mark.parametrize("keeps_cast", [False, True])
@pytest.mark.parametrize(
    ("tokens", "ffn", "llama"), [(131, 128, True), (40, 48, True), (7, 128, False)]
)
def test_an_mlp_rounds_only_its_gemms_operands(kernels, recipe, keeps_cast, tokens, ffn, llama):
    activation = SWIGLU if llama else Activation("gelu", gated=False)
    norm, inner = Norm(1e-5, llama, not llama), ffn * (1 + llama)
    shapes = (tokens, 1, 144), (144,), (inner, 144), (144, ffn), (144,), (inner,), (144,)
    tensors = [
        drawn(*shape, seed=seed) if seed < 4 or not llama else None
        for seed, shape in enumerate(shapes)
    ]
    x, gain, first, second, shift, inner_bias, bias = tensors
    first.data *= 0.2
    in_fp8 = Fp8(recipe, keeps_cast, Relay())
    with counting(module_of(kernels), ["gemm"]) as calls:
        preact, residual = linear(x, Linear(first, None, InputNorm(gain, shift, norm), fp8=in_fp8))
        before = InputActivation(inner_bias, activation)
        found = linear(preact, Linear(second, bias, before, fp8=in_fp8))[0] + residual
        between = []
        preact.register_hook(between.append)
        x, gain, first, second, shift, inner_bias, bias = copies = in_float64(*tensors)
        preact = fp8.linear(normed(x, gain, shift, norm), first, recipe)
        postact = activated(preact if llama else preact + inner_bias, activation)
        wanted = fp8.linear(postact, second, recipe) + x + (0 if llama else bias)
        assert_same_gradients(found, tensors, wanted, copies)
    assert calls["gemm"] == 6
    was_written = between[0].isfinite().all()
    assert was_written != (llama and ffn == 128)


@BOTH
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_an_adapter_stays_in_16_bits_beside_a_frozen_weight(kernels, recipe, dtype):
    shapes = (33, 2, 64), (8, 64), (96, 8), (96,), (96, 64)
    *tensors, weight = (drawn(*s, seed=i, dtype=dtype, spread=0.5) for i, s in enumerate(shapes))
    x, down, up, bias = tensors
    layer = Linear(weight.detach(), bias, adapter=Adapter(down, up, 0.5), fp8=Fp8(recipe, True))
    with counting(module_of(kernels), ["gemm"]) as calls:
        found = linear(x, layer)[0]
        x, down, up, bias = copies = in_float64(*tensors)
        wanted = fp8.linear(x, weight.double(), recipe) + bias + 0.5 * x @ down.t() @ up.t()
        assert_same_gradients(found, tensors, wanted, copies, 0.01)
    assert calls["gemm"] == 2


@BOTH
@pytest.mark.parametrize(
    ("dtype", "offset"), [(torch.float32, 0), (torch.float32, 1), (torch.bfloat16, 0)], ids=str
)
def test_the_gradient_is_added_to_main_grad(kernels, recipe, dtype, offset):
    x, weight, dy = (
        drawn(*s, seed=i, dtype=torch.bfloat16)
        for i, s in enumerate([(200, 48), (32, 48), (200, 32)])
    )
    earlier = drawn(32 * 48 + offset, seed=5, dtype=dtype, spread=10).detach()[offset:].view(32, 48)
    weight.main_grad, wanted = earlier, earlier.double()
    for rows in 200, 0, 1:
        layer = Linear(weight, accumulation_fusion=True, fp8=Fp8(recipe, True))
        linear(x[:rows], layer)[0].backward(dy[:rows].detach())
        wanted += (
            fp8.rounded(dy[:rows].t(), recipe.backward)
            @ fp8.rounded(x[:rows].t(), recipe.forward).t()
        )
    assert fp8.distance(weight.main_grad, wanted) < (1e-3 if dtype == torch.float32 else 1e-2)


CHANGES = {
    "through data": lambda w: w.data.mul_(-1),
    "one last bit": lambda w: w.data.view(torch.int16)[130, 3].add_(1),
    "two rows swapped": lambda w: w.data[:2].copy_(w.data[:2].flip(0)),
    "two blocks swapped": lambda w: w.data.copy_(w.data.roll(128, 0)),
    "other memory": lambda w: setattr(w, "data", w.data * 3),
}


@BOTH
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_weights_are_cast_again_if_and_only_if_they_have_changed(kernels, recipe, change):
    weights = [drawn(256, 32, seed=seed, dtype=torch.bfloat16) for seed in range(2)]

    @torch.no_grad()
    def cast():
        return WeightCasts(weights, recipe.forward, weights[0]).of(weights)

    cast().rowwise.values.view(torch.int8).zero_()
    assert dequantized(cast().rowwise).any() == (kernels == "torch")  # the twin keeps nothing
    change(weights[1])
    wanted = torch.cat([fp8.rounded(each, recipe.forward, True) for each in weights]).float()
    assert torch.equal(dequantized(cast().rowwise)[:, :32], wanted)
    kept = weakref.ref(cast().rowwise.values)
    weights.clear()
    gc.collect()
    assert kept() is None


@BOTH
def test_a_reference_policy_between_forward_and_backward_leaves_no_trace(kernels, recipe):
    tensors = x, weight = drawn(20, 32, seed=0), drawn(48, 32, seed=1)
    found = linear(x, layer := Linear(weight, fp8=Fp8(recipe)))[0]
    weight.data.neg_()
    assert torch.equal(linear(x, layer)[0], -found)
    weight.data.neg_()
    copies = in_float64(*tensors)
    assert_same_gradients(found, tensors, fp8.linear(*copies, recipe), copies)


def test_other_widths_and_second_derivatives_are_refused():
    x, in_fp8 = drawn(4, 32, seed=0), Fp8(RECIPES["tensorwise"])
    with pytest.raises(ValueError, match=r"multiples of 16.*\[24, 32\]"):
        linear(x, Linear(drawn(24, 32, seed=1), fp8=in_fp8))
    y = linear(x, Linear(drawn(16, 32, seed=1), fp8=in_fp8))[0]
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(y.sum(), x, create_graph=True)


@BOTH
@pytest.mark.parametrize("extras", [False, True], ids=["plain", "biases-adapters-recomputed"])
def test_each_expert_rounds_as_a_layer_of_its_own(kernels, recipe, extras):
    """The second expert gets no token, the first more than a block, and some slots are empty."""
    count, hidden, ffn = 140, 144, 48
    others = torch.randint(2, 5, (count,), generator=torch.Generator().manual_seed(0))
    chosen = torch.stack([others * 0, others], 1).to(DEVICE)
    shapes = [(count, hidden), (count, 2), *[(2 * ffn, hidden)] * 4, *[(hidden, ffn)] * 4]
    shapes += [
        *[(2 * ffn,)] * 4,
        *[(hidden,)] * 4,
        (8, hidden),
        (2 * ffn, 8),
        (8, ffn),
        (hidden, 8),
    ] * extras
    tensors = [drawn(*shape, seed=i, spread=0.2 if i > 1 else 1) for i, shape in enumerate(shapes)]
    options = {"fp8": recipe}
    if extras:
        adapters = [ExpertAdapters([tensors[i]], [tensors[i + 1]], 1.0) for i in (18, 20)]
        biases = tensors[10:14], tensors[14:18]
        options |= {"biases": biases, "adapters": adapters, "keeps_preact": False}
    with counting(module_of(kernels), ["grouped_gemm", "weight_gradients", "cast"]) as calls:
        found = run_experts(*tensors[:2], chosen, tensors[2:6], tensors[6:10], SWIGLU, **options)
        x, weights, *of = copies = in_float64(*tensors)
        wanted = torch.zeros_like(x)
        for expert in 0, 2, 3:
            token, slot = (chosen == expert).nonzero(as_tuple=True)
            preact, scale = fp8.linear(x[token], of[expert], recipe), weights[token, slot, None]
            if extras:
                preact = preact + of[8 + expert] + x[token] @ of[16].t() @ of[17].t()
            postact = activated(preact, SWIGLU) * scale
            rows = fp8.linear(postact, of[4 + expert], recipe)
            if extras:
                rows = rows + of[12 + expert] * scale + postact @ of[18].t() @ of[19].t()
            wanted = wanted.index_add(0, token, rows)
        assert_same_gradients(found, tensors, wanted, copies)
    assert calls == {"grouped_gemm": 4 + extras, "weight_gradients": 2, "cast": 6 + extras}


@BOTH
@pytest.mark.parametrize("sizes", [(32, 160), (160, 32)], ids=str)
def test_a_grouped_linear_layer_adds_to_main_grad_in_every_backward(kernels, recipe, sizes):
    counts = [3, 0, 129]
    shapes = (sum(counts), sizes[1]), sizes, sizes, sizes
    rows, *weights = tensors = [drawn(*shape, seed=i) for i, shape in enumerate(shapes)]
    for weight in weights:
        weight.main_grad = torch.zeros_like(weight)
    found = grouped_linear(rows, torch.tensor(counts), weights, [], True, recipe)
    x, *of = in_float64(*tensors)
    wanted = torch.cat(
        [fp8.linear(*pair, recipe) for pair in zip(x.split(counts), of, strict=True)]
    )
    for seed in 8, 9:
        upstream = drawn(*found.shape, seed=seed).detach()
        found.backward(upstream, retain_graph=True)
        wanted.backward(upstream.double(), retain_graph=True)
    pairs = (found, wanted), (rows.grad, x.grad)
    pairs += ((torch.cat([w.main_grad for w in weights]), torch.cat([w.grad for w in of])),)
    assert all(fp8.distance(*pair) < 1e-3 for pair in pairs)
