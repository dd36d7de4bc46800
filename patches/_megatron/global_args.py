"""The flags of Megatron's training loop, where a script uses it."""

import sys
from typing import Any


def global_args() -> Any:
    return getattr(sys.modules.get("megatron.training.global_vars"), "_GLOBAL_ARGS", None)
