"""One file per feature. Only this package knows Megatron's names.

Its files load at `import mega_adapt`, so they import torch and Megatron inside functions.
"""

from .cpu import CPU
from .losses import LOSSES
from .startup import STARTUP

FEATURES = (LOSSES, CPU)

__all__ = ["FEATURES", "STARTUP"]
