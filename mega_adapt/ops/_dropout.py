"""Dropout that backward draws again, in place of keeping its mask."""

import torch
import torch.nn.functional as F
from torch import Tensor


class Dropout:
    """Every call drops the entries that the first one dropped, of a tensor of that shape."""

    def __init__(self, probability: float) -> None:
        self.probability, self._state = probability, None

    def __call__(self, x: Tensor) -> Tensor:
        if not self.probability:
            return x
        draws = (
            torch.cuda.default_generators[x.get_device()] if x.is_cuda else torch.default_generator
        )
        now = draws.get_state()
        if self._state is None:
            self._state = now  # type: ignore[assignment]
            return F.dropout(x.contiguous(), self.probability)
        draws.set_state(self._state)
        dropped = F.dropout(x.contiguous(), self.probability)
        draws.set_state(now)
        return dropped
