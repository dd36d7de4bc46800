"""An fp32 master as its bf16 weight and an int16, in Transformer Engine's format.

The master's bits are the weight's times 2 ** 16, plus that signed remainder.
"""

import torch
from torch import Tensor


def joined(weight: Tensor, remainder: Tensor) -> Tensor:
    return (weight.float().view(torch.int32) + remainder).view(torch.float32)


def split(master: Tensor) -> tuple[Tensor, Tensor]:
    """A tie rounds the weight away from zero."""
    # Rounding a GPU's own NaN up would carry into the sign, and give a weight of zero.
    bits = master.masked_fill(master.isnan(), torch.nan).view(torch.int32)
    remainder = bits.to(torch.int16)
    return (bits - remainder).view(torch.float32).bfloat16(), remainder


def beside_the_nearest(master: Tensor) -> Tensor:
    """For a weight that was rounded as torch does. A tie towards zero loses the last bit."""
    rest = master.view(torch.int32) - master.bfloat16().float().view(torch.int32)
    return rest.clamp(max=2**15 - 1).to(torch.int16)
