"""Compiles each launch of our kernels for an H100, which needs no GPU. Prints a line for each.

Triton's interpreter, which the other tests use on a CPU, does not run its compiler.
"""

import hashlib
import re

import torch
import triton
from mega_adapt.kernels import launch
from mega_adapt.kernels.grads import in_triton as bucket_triton
from mega_adapt.kernels.loss import in_triton as loss_triton
from mega_adapt.kernels.loss.formula import Formula
from triton.backends.compiler import GPUTarget

POINTERS = {torch.bfloat16: "*bf16", torch.float32: "*fp32", torch.int64: "*i64"}


def compile_launch(launcher, programs, tensors, scalars):
    kernel, types, constants, aligned = launcher._kernel, {}, {}, {}
    for parameter, value in zip(kernel.params, (*tensors, *scalars), strict=True):
        if value is None or parameter.is_constexpr:
            types[parameter.name], constants[parameter.name] = "constexpr", value
        elif isinstance(value, float):
            types[parameter.name] = "fp32"
        else:
            types[parameter.name] = "i32" if isinstance(value, int) else POINTERS[value.dtype]
            if not isinstance(value, int) or value % 16 == 0:
                aligned[(parameter.num,)] = [["tt.divisibility", 16]]
    source = triton.compiler.ASTSource(kernel, types, constants, aligned)
    ptx = triton.compile(source, GPUTarget("cuda", 90, 32), launcher._options).asm["ptx"]
    instructions = "".join(re.findall(r"^\t[@a-z].*;", ptx, re.M))
    print(kernel.__name__, hashlib.sha256(instructions.encode()).hexdigest()[:12])


launch.Launcher.__call__ = compile_launch
logits, target = torch.empty(2, 100016, dtype=torch.bfloat16), torch.empty(2, dtype=torch.int64)
upstream, every_term = torch.empty(2), Formula(100001, 0, -100, 0.1, 0.5, 8.0, 0.01, True)
_, normalizer, _ = loss_triton.whole_loss(logits, target, every_term)
loss_triton.combined_loss(torch.empty(2, 2, 7), target, every_term)
loss_triton.gradient(logits, target, normalizer, upstream, upstream, every_term)
loss_triton.loss_and_gradient(logits, target, upstream, Formula(100016, 0, *[None] * 5))
bucket_triton.scale_and_square(upstream, 0.5)
bucket_triton.sum_rows(logits, logits[0])
