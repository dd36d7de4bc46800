"""What all our stand-ins for Transformer Engine's modules share."""

from typing import Any

import torch

from ...._engine import Record


class StandIn(torch.nn.Module):
    """Has the `_extra_state` entry, where Transformer Engine keeps its fp8 scales.

    It is written empty, as it is there without fp8, and a state may be loaded with or without it.
    """

    record: Record | None = None  # of the patch that offers the class

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.record:
            self.record.note()

    def get_extra_state(self) -> torch.Tensor:
        return torch.empty(0, dtype=torch.uint8, device="cpu")

    def set_extra_state(self, state: Any) -> None:
        pass

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any, **kwargs: Any) -> Any:
        state_dict.setdefault(f"{prefix}_extra_state")
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
