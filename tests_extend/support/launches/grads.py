import torch
from mega_adapt.kernels.buckets import in_triton


def launch():
    in_triton.scale_and_square(torch.empty(32), 0.5)
    rows = torch.empty(2, 32, dtype=torch.bfloat16)
    in_triton.sum_rows(rows, rows[0])
