"""Steps of a tiny GPT in fp8, on either stack."""

import torch
from mega_adapt.kernels.fp8 import in_torch, in_triton

from tests_extend.harness.machine import ON_GPU
from tests_extend.support import fp8
from tests_extend.support.recomputing import MOE, Model
from tests_extend.support.reference import counting

TENSORWISE = {"fp8": "hybrid", "fp8_recipe": "tensorwise"}
BLOCKWISE = {"fp8": "e4m3", "fp8_recipe": "blockwise"}
DELAYED = {"fp8": "hybrid"}
# A last bit can round a value the other way, and each GEMM after it then does so for more. A GPU's
# kernels differ in last bits. fp8 as a whole moves these gradients by 0.05 to 0.1.
SAME = 0.05 if ON_GPU else 1e-3
WIDE = {"hidden_size": 64, "ffn_hidden_size": 256}


def built(edit=None, **options):
    """With weights so small that rounding errors do not grow from layer to layer."""
    model = Model(edit=edit, **WIDE | options)
    for weight in model.gpt.decoder.parameters():
        weight.data.mul_(0.25 if weight.dim() > 1 else 1)
    return model


def step(edit=None, **options):
    """The figures, and how many of the layers' and of the experts' GEMMs were in fp8."""
    model = built(edit, **options)
    names = ["gemm", "grouped_gemm", "weight_gradients"]
    with counting(in_triton if ON_GPU else in_torch, names) as calls:
        figures = model.step()
    return figures, (calls["gemm"], calls["grouped_gemm"] + calls["weight_gradients"])


def distance(found, wanted):
    """Of all the gradients together."""
    names = [name for name in wanted if "weight" in name]
    both = (torch.cat([each[n].flatten() for n in names]).double() for each in (found, wanted))
    return fp8.distance(*both)


def hooked(ending):
    def edit(gpt):
        for name, module in gpt.named_modules():
            if name.endswith(ending):
                module.register_forward_hook(lambda *_: None)

    return edit


def replaying(experts=4):
    """Every token goes to every expert, so that rounding cannot send one elsewhere."""
    return MOE | {"moe_router_topk": experts, "moe_ffn_hidden_size": 32}
