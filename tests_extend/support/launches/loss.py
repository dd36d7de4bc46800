import torch
from mega_adapt.kernels.loss import in_triton
from mega_adapt.kernels.loss.options import Options


def launch():
    logits, target = torch.empty(2, 100016, dtype=torch.bfloat16), torch.empty(2, dtype=torch.int64)
    upstream, every_term = torch.empty(2), Options(100001, 0, -100, 0.1, 0.5, 8.0, 0.01, True)
    _, normalizer, _ = in_triton.whole_loss(logits, target, upstream, logits, every_term)
    in_triton.combined_loss(torch.empty(2, 2, 7), target, every_term)
    in_triton.gradient(
        logits, (target, upstream, normalizer, upstream, upstream), every_term, False
    )
    in_triton.loss_and_gradient(logits, target, upstream, Options(100016, 0, *[None] * 5))
