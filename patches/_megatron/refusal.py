"""The error for what only Transformer Engine can do, where it is not installed."""

from typing import Any


def refuse(**asked: Any) -> None:
    """Raises if any of these is set."""
    if names := [name for name, value in asked.items() if value]:
        raise ValueError(
            f"Transformer Engine is not installed, and mega_adapt cannot stand in for it with "
            f"{', '.join(names)}. Leave that out, or install Transformer Engine."
        )
