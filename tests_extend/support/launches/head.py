import torch
from mega_adapt.kernels.head import in_triton
from mega_adapt.kernels.loss.options import Options


def launch():
    hidden, weight, out = (
        torch.empty(shape, dtype=torch.bfloat16) for shape in ((2, 1024), (512, 1024), (2, 512))
    )
    target, upstream, normalizer = torch.empty(2).long(), torch.empty(2), torch.empty(2, 3)
    plain, with_entropy = (
        Options(512, 0, *[None] * 5),
        Options(500, 0, -100, None, 0.5, None, None, True, True),
    )
    _, samples = in_triton.statistics(hidden, weight, target, None, plain, out, True)
    in_triton.factors(hidden, weight, target, normalizer, samples, plain, out)
    in_triton.statistics(hidden, weight, target, upstream, with_entropy, out, False)
    per_token = target, upstream, normalizer, upstream, upstream
    in_triton.gradient(hidden, weight, per_token, with_entropy, out)
