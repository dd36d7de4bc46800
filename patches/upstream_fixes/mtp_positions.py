"""MTP with learned positions in a pipeline is refused. Every release needs this.

The MTP stage builds a second table of positions, and nothing ties it to the first stage's.
Megatron's command line refuses the combination, and its core does not.
"""

from collections.abc import Callable
from typing import Any

from ..._engine import Record


def refusing_two_tables(original: Callable[..., None], record: Record) -> Callable[..., None]:
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        # Every stage has these three, so all of them raise.
        is_split = self.config.mtp_num_layers and self.config.pipeline_model_parallel_size > 1
        if is_split and self.position_embedding_type == "learned_absolute" and record.takes():
            raise ValueError(
                "With mtp_num_layers and pipeline parallelism, Megatron would train two separate "
                "tables for position_embedding_type='learned_absolute'. Use 'rope', or set "
                "pipeline_model_parallel_size=1."
            )

    return __init__
