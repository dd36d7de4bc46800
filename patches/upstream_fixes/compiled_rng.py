"""Forking a random stream does not hang under torch.compile. Every release needs this.

Megatron sets the GPU's random state in a callback, while it holds a lock of torch's. The compiler
would compile that callback, and takes the same lock to restore the random state afterwards.
"""

from collections.abc import Callable
from typing import Any

import torch

from ..._engine import Record


def never_compiled(original: Callable[..., None], record: Record) -> Callable[..., None]:
    @torch.compiler.disable
    def _set_cuda_rng_state(*args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)

    return _set_cuda_rng_state  # type: ignore[no-any-return]
