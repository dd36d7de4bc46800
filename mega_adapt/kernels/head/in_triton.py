"""The head's Triton kernels under one name, as in_torch.py offers their twins."""

from .backward import factors, gradient
from .forward import statistics

__all__ = ["factors", "gradient", "statistics"]
