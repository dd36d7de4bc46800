"""YaRN rotates only `rotary_percent` of a head. Every release takes the argument and ignores it."""

from collections.abc import Callable
from typing import Any

from ..._engine import Record


def with_rotary_percent(original: Callable[..., None], record: Record) -> Callable[..., None]:
    def __init__(
        self: Any, kv_channels: int, rotary_percent: float = 1.0, *args: Any, **kwargs: Any
    ) -> None:
        if rotary_percent < 1 and record.takes():
            # All of a narrower head, which a release that has mended this leaves as it is.
            kv_channels, rotary_percent = int(kv_channels * rotary_percent), 1.0
        original(self, kv_channels, rotary_percent, *args, **kwargs)

    return __init__
