"""Where version 0.1.0 kept this class, and so where a model that it pickled looks for it."""

from .loss.module import CrossEntropyLoss as CrossEntropyLoss
