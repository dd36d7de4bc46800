import torch
from mega_adapt.kernels.optimizer import in_triton
from mega_adapt.kernels.optimizer.table import Coefficients, Column, Table


def launch():
    column = Column([torch.empty(32)], [0])
    table = Table([column] * 5, [32], [0], torch.device("cpu"))
    in_triton.sum_of_squares(table, [column])
    in_triton.adam(table, [column] * 5, [Coefficients(*[0.5] * 9)])
