"""Records the collectives that a block of code makes."""

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Wire(TorchDispatchMode):
    """Lists each collective with its group, and the shape and type of each of its tensors."""

    def __init__(self):
        super().__init__()
        self.collectives = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "c10d":
            group = dist.ProcessGroup.unbox(next(a for a in args if type(a) is torch.ScriptObject))
            tensors = [(*t.shape, str(t.dtype)) for t in tree_leaves(args) if torch.is_tensor(t)]
            if group.size() > 1:
                self.collectives.append((str(func), group.group_desc, tensors))
        return func(*args, **(kwargs or {}))
