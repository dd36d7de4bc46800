"""Our scales, our 8-bit values and a layer's errors, beside Transformer Engine's own."""

from tests_extend.harness.machine import HAS_TE

# isort: split
import pytest
import torch
from mega_adapt.kernels.fp8 import in_torch, in_triton
from mega_adapt.kernels.fp8.options import Source
from mega_adapt.ops._fp8 import recipe_of
from mega_adapt.ops.linear.description import Fp8, Linear
from mega_adapt.ops.linear.op import linear

from tests_extend.support import fp8
from tests_extend.unit_tests.fp8.test_fp8_ops import EDGE_CASES, EVERY, drawn, with_edge_cases

pytestmark = pytest.mark.skipif(not HAS_TE, reason="needs Transformer Engine and a GPU")


def cast_by_te(x, scaling, is_weight):
    import transformer_engine.pytorch as te
    import transformer_engine_torch as tex

    dtype = tex.DType.kFloat8E5M2 if scaling.dtype == fp8.E5M2 else tex.DType.kFloat8E4M3
    options = {"rowwise": True, "columnwise": True, "force_pow_2_scales": scaling.power_of_two}
    if not scaling.by_block:
        cast = te.Float8CurrentScalingQuantizer(dtype, x.device, **options)(x)
        return (cast._data, cast._scale_inv[None]), (cast._transpose, cast._scale_inv[None])
    cast = te.Float8BlockQuantizer(dtype, block_scaling_dim=1 + is_weight, **options)(x)
    return (cast._rowwise_data, cast._rowwise_scale_inv), (
        cast._columnwise_data,
        cast._columnwise_scale_inv,
    )


@EVERY
@pytest.mark.parametrize("name", EDGE_CASES)
@pytest.mark.parametrize("module", [in_triton, in_torch], ids=["triton", "torch"])
def test_scales_and_values_have_its_bits(module, recipe, name):
    x = with_edge_cases(name)[:144]
    for is_weight, scaling in (False, recipe.backward), (True, recipe.forward):
        ours = (
            module.cast_weights([x], scaling, None)
            if is_weight
            else module.cast(Source(x), scaling, True, True)
        )
        for operand, (values, scales) in zip(ours, cast_by_te(x, scaling, is_weight), strict=False):
            found = operand.values[: values.size(0), : values.size(1)].float()
            wanted = values.view(scaling.dtype).float()
            torch.testing.assert_close(found, wanted, rtol=0, atol=0, equal_nan=True)
            used = operand.values.size(1) // 128 if is_weight else values.size(0)
            rows, columns = len(scales), min(scales.size(1), used)
            assert torch.equal(operand.scales[:rows, :columns], scales[:, :columns])


@pytest.mark.parametrize("hybrid", [False, True])
@pytest.mark.parametrize("by_block", [False, True])
def test_a_layers_errors_are_no_larger_than_its(hybrid, by_block):
    import transformer_engine.pytorch as te
    from transformer_engine.common import recipe as recipes

    kind = recipes.Float8BlockScaling if by_block else recipes.Float8CurrentScaling
    theirs = kind(fp8_format=recipes.Format.HYBRID if hybrid else recipes.Format.E4M3)
    ours = Fp8(recipe_of(hybrid, by_block, theirs.fp8_quant_fwd_inp.power_2_scale), True)
    shapes = (1024, 2048), (768, 2048), (1024, 768)
    x, weight, dy = (drawn(*s, seed=i, dtype=torch.bfloat16) for i, s in enumerate(shapes))
    module = te.Linear(2048, 768, bias=False, params_dtype=torch.bfloat16)
    module.weight.data.copy_(weight)
    with te.fp8_autocast(fp8_recipe=theirs):
        sides = [(module(x), module.weight), (linear(x, Linear(weight, fp8=ours))[0], weight)]
    right = (
        x.double() @ weight.double().t(),
        dy.double() @ weight.double(),
        dy.double().t() @ x.double(),
    )
    its, found = (
        [
            fp8.distance(*pair)
            for pair in zip((y, *torch.autograd.grad(y, (x, w), dy)), right, strict=True)
        ]
        for y, w in sides
    )
    print(f"errors of a layer in fp8: ours {found}, Transformer Engine's {its}")
    assert all(0.01 < mine <= 1.001 * other for mine, other in zip(found, its, strict=True))
