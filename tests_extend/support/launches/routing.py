import torch
from mega_adapt.kernels.moe import in_triton
from mega_adapt.kernels.moe.routing_options import Routing, Statistics


def launch():
    for experts, how in (128, Routing(8)), (160, Routing(6, "sqrtsoftplus", False, 8, 3, 2.5)):
        logits, padding = torch.empty(16, 2, experts), torch.empty(32, dtype=torch.bool)
        bias, wanted = None if how.groups == 1 else logits[0, 0], Statistics(True, True, True, 2)
        weights, chosen, shares, _, z, _ = in_triton.choose_experts(
            logits, bias, padding, how, wanted
        )
        in_triton.choose_experts_backward(logits, padding, chosen, weights, shares, z, how, 2)
