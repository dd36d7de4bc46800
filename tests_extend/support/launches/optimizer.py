import torch
from mega_adapt.kernels.optimizer import in_triton
from mega_adapt.kernels.optimizer.table import Coefficients, Column, Table


def launch():
    column = Column([torch.empty(32)], [0])
    narrow = Column([torch.empty(32).bfloat16()], [0])
    for columns in [column] * 5, [column, column, narrow, narrow, narrow]:
        table = Table(columns, [32], [0], torch.device("cpu"))
        in_triton.adam_launches(table, columns, [Coefficients(*[0.5] * 9)], 1)[0]()
    in_triton.sum_of_squares(table, [column])
