"""Whether a tensor's memory may take its gradient."""

import torch

from ...kernels.internals import graph_is_retained, storage_holders


def overlaps_itself(tensor: torch.Tensor) -> bool:
    """True if two elements may share an address, as after `expand` or `unfold`."""
    if tensor.is_contiguous():
        return False
    span = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride < span:
            return True
        span += (size - 1) * stride
    return False


def has_other_readers(saved: torch.Tensor) -> bool:
    """During backward: can anything still read the memory of a saved, detached tensor?

    Any variable, view or autograd node that holds it counts, and so does a retained graph.
    """
    return graph_is_retained() or storage_holders(saved) > 1
