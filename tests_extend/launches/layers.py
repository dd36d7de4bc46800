import torch
from mega_adapt.kernels.layers import in_triton
from mega_adapt.kernels.layers.options import Activation, HeadNorms, Norm, Rotation


def launch():
    x, weight = torch.empty(16, 2, 2, 192, dtype=torch.bfloat16), torch.empty(192)
    in_triton.norm(x, weight, weight, Norm(1e-5, rms=False))
    in_triton.norm_backward(x, weight, None, x, x, Norm(1e-5, rms=True))
    in_triton.activate_backward(x, weight, x[..., :96], Activation("silu", gated=True), True)
    in_triton.split_qkv(x, 1, torch.empty(16, 1, 1, 32), Rotation())
    norms = HeadNorms(weight[:64], weight[:64], Norm(1e-5, rms=True))
    parts = in_triton.split_qkv(x, 1, torch.empty(16, 1, 1, 64), Rotation(), norms)
    in_triton.join_qkv(*parts, torch.empty(16, 1, 1, 64), Rotation(), norms, x)
    positions = in_triton.packed_positions(torch.empty(3, dtype=torch.int32), 16, 8, 2, 1, None)
    in_triton.rotate(x, torch.empty(8, 1, 1, 32), positions, Rotation(interleaved=True), True)
