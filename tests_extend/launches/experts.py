import torch
from mega_adapt.kernels.moe import in_triton
from mega_adapt.kernels.moe.options import Activation
from mega_adapt.kernels.moe.streamed_product import streamed_product
from mega_adapt.kernels.moe.table import located


def launch(dtype=torch.bfloat16, hidden=96, width=48):
    tokens, weights = torch.empty(16, hidden, dtype=dtype), torch.empty(16, 2)
    first, second = tokens.new_empty(3, 2 * width, hidden), tokens.new_empty(3, hidden, width)
    sorting, swiglu = in_triton.sort(weights.int(), 3), Activation("silu", gated=True)
    after, before = in_triton.activated_product(tokens, weights, sorting, first, None, swiglu, True)
    in_triton.combined_product(after, sorting, second, True)
    in_triton.activated_product_backward(tokens, weights, sorting, second, swiglu, before)
    in_triton.weight_gradients(after, tokens, sorting, second.float(), True, True)
    streamed_product(after, sorting, *located(second), True, tokens)
    in_triton.gather(tokens, sorting.slot_of_row, 2)
