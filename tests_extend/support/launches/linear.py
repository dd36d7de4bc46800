from unittest import mock

import torch
from mega_adapt.kernels.gemm.low_rank import LowRank
from mega_adapt.kernels.internals import triton_is_known
from mega_adapt.kernels.linear import in_triton


def launch():
    x, weight = torch.empty(2, 512, 512, dtype=torch.bfloat16)
    with mock.patch.object(in_triton, "is_hopper", return_value=triton_is_known()):
        for matrix, rank in (weight, 16), (weight.t(), 64):
            factors = x.new_empty(512, rank) if matrix is weight else x.new_empty(rank, 512).t()
            in_triton.gemm(x, matrix, LowRank(x.new_empty(512, rank), factors), None, x)
