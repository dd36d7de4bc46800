import torch
from mega_adapt.kernels.activation import in_triton as activation
from mega_adapt.kernels.activation.options import Activation
from mega_adapt.kernels.norm import in_triton as norm
from mega_adapt.kernels.norm.options import Norm
from mega_adapt.kernels.rope import in_triton as rope
from mega_adapt.kernels.rope.options import HeadNorms, Rotation


def launch():
    x, weight = torch.empty(16, 2, 2, 192, dtype=torch.bfloat16), torch.empty(192)
    norm.norm(x, weight, weight, Norm(1e-5, rms=False))
    norm.norm_backward(x, weight, None, x, x, Norm(1e-5, rms=True))
    activation.activate_backward(x, weight, x[..., :96], Activation("silu", gated=True), True)
    rope.split_qkv(x, 1, torch.empty(16, 1, 1, 32), Rotation())
    norms = HeadNorms(weight[:64], weight[:64], Norm(1e-5, rms=True))
    parts = rope.split_qkv(x, 1, torch.empty(16, 1, 1, 64), Rotation(), norms)
    rope.join_qkv(*parts, torch.empty(16, 1, 1, 64), Rotation(), norms, x)
    positions = rope.packed_positions(torch.empty(3, dtype=torch.int32), 16, 8, 2, 1, None)
    rope.rotate(x, torch.empty(8, 1, 1, 32), positions, Rotation(interleaved=True), True)
