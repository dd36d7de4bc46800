"""Who wants to hear of each call of a router, also where `moe` does the work of its `routing`."""

from collections.abc import Callable
from typing import Any

listeners: list[Callable[[Any], None]] = []
