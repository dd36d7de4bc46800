import torch
from mega_adapt.kernels.activation.options import Activation
from mega_adapt.kernels.fp8 import in_triton
from mega_adapt.kernels.fp8.options import Source
from mega_adapt.kernels.moe import in_triton as experts
from mega_adapt.kernels.norm.options import Norm
from mega_adapt.ops._fp8 import recipe_of


def launch(width=2048):
    x = torch.empty(256, width, dtype=torch.bfloat16)
    weights = x.new_empty(3, width, width)
    swiglu, sorting = Activation("silu", True), experts.sort(torch.empty(256, 2).int(), 3)
    for by_block in False, True:
        forward, backward = recipe_of(not by_block, by_block, False)
        in_triton.cast(Source(x), forward, True, True)
        in_triton.cast(Source(x, Norm(1e-6, True, False), gain=x[0]), forward, True, True)
        in_triton.cast(Source(x, None, swiglu), forward, True, True)
        in_triton.cast(Source(x, None, swiglu, upstream=x), backward, True, True)
        rows = in_triton.cast(Source(x, sorting=sorting, gathers=True), backward, True, True)
        casts = in_triton.cast_weights(weights.unbind(), forward, None)
    in_triton.grouped_gemm(rows.rowwise, casts.rowwise, sorting, True, None, x)
    in_triton.grouped_gemm(rows.rowwise, casts.columnwise, sorting, False, x, x)
    in_triton.weight_gradients(rows.columnwise, rows.columnwise, sorting, weights.float(), True)
