"""Keeps the no-op layers in one of Megatron's own fields, so that they survive being stored.

Frameworks store a config field by field, and we may add none. No-op layers need the field
`hetereogenous_dist_checkpoint` to be true, or all layers would be stacked into one tensor with
holes. Megatron only tests its truth, so the value that we give it is a sentence that lists them.
"""

import re
from typing import Any

from ...planner.reading import read_noop_layers

FIELD = "hetereogenous_dist_checkpoint"


def write(config: Any) -> None:
    if config.noop_layers:
        listed = ",".join(map(str, sorted(config.noop_layers)))
        setattr(config, FIELD, f"noop_layers {listed} of {config.num_layers}")
    elif read(getattr(config, FIELD)):
        setattr(config, FIELD, True)


def read(field: object) -> tuple[set[int], int] | None:
    """The no-op layers, and the number of layers that they were chosen among."""
    found = re.fullmatch(r"noop_layers ([\d,]+) of (\d+)", str(field))
    return (set(read_noop_layers(found[1])), int(found[2])) if found else None


class NoopLayers:
    """`config.noop_layers`, on a config that was not given any."""

    def __get__(self, config: Any, owner: type) -> set[int] | None:
        stored = read(getattr(config, FIELD, None))
        return stored[0] if stored else None
