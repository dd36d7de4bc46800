"""Whether a tensor's memory may take its gradient."""

import torch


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


def _holders(tensor: torch.Tensor) -> int:
    return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata)


def has_other_readers(saved: torch.Tensor) -> bool:
    """During backward: can anything still read the memory of a saved, detached tensor?

    Any variable, view or autograd node that holds it counts, and so does a retained graph.
    """
    if torch._C._autograd._get_current_graph_task_keep_graph():
        return True
    return _holders(saved) > _holders(torch.empty(0))
