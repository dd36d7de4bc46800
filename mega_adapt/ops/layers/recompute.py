"""Lets a linear layer do without its input, where one of our operations can make it again.

The operation's own node in the graph holds all that this takes, and runs after the linear layer's.
"""

from typing import Any

from torch import Tensor

from ...kernels.internals import saved_tensors_are_hooked, version_of


def offer(result: Tensor) -> bool:
    """Marks the result's node, whose `recompute(node)` gives the result again."""
    # A hook that packs saved tensors, to offload or checkpoint them, unpacks each only once.
    if (node := result.grad_fn) is None or saved_tensors_are_hooked():
        return False
    node.offered = _identity(result)  # type: ignore[attr-defined]
    return True


def can_recompute(node: Any, tensor: Tensor) -> bool:
    """Whether this is the result that the node offered, whole and unchanged."""
    offered = getattr(node, "offered", None)
    return offered is not None and offered == _identity(tensor) and not saved_tensors_are_hooked()


def _identity(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.data_ptr(), version_of(tensor), tensor.shape, tensor.stride()
