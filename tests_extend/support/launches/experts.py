import torch
from mega_adapt.kernels.activation.options import Activation
from mega_adapt.kernels.gemm.low_rank import LowRank
from mega_adapt.kernels.internals import triton_is_known
from mega_adapt.kernels.moe import hopper, in_triton
from mega_adapt.kernels.moe.table import located


def launch(dtype=torch.bfloat16, hidden=96, width=48):
    tokens, weights = torch.empty(16, hidden, dtype=dtype), torch.empty(16, 2)
    first, second = tokens.new_empty(3, 2 * width, hidden), tokens.new_empty(3, hidden, width)
    sorting, swiglu = in_triton.sort(weights.int(), 3), Activation("silu", gated=True)
    postact, preact = in_triton.gemm_and_activation(
        tokens, weights, sorting, first, None, swiglu, True
    )
    rows = in_triton.gather(tokens, sorting.slot_of_row, sorting.row_of_slot)
    in_triton.combine(rows, sorting.row_of_slot)
    in_triton.activation_backward(postact, preact, weights, sorting, swiglu)
    in_triton.grouped_gemm(postact, sorting, second, True)
    in_triton.gathered_gemm(tokens, sorting, second)
    in_triton.weight_gradients(tokens, preact, sorting, True, first.float(), True)
    if triton_is_known():
        tensors = tokens, weights, None, postact, preact
        hopper.gemm_and_activation(tensors, sorting, *located(first), swiglu)
        hopper.grouped_gemm(postact, None, sorting, *located(second), True)
        hopper.grouped_gemm(tokens, 2, sorting, *located(second), False)
        hopper.weight_gradients(tokens, preact, sorting, *located(first.float()), True, True)
        term = LowRank(postact.new_empty(32, 16), first.new_empty(3, 2 * width, 16))
        hopper.gemm_and_activation(tensors, sorting, *located(first), swiglu, term)
        hopper.grouped_gemm(postact, None, sorting, *located(second), True, term)
        hopper.grouped_gemm(tokens, 2, sorting, *located(second), False, term)
