"""Adding a weight's gradient to its `main_grad`, the buffer that Megatron's DDP gives it."""

from torch import Tensor

from ...kernels.internals import backward_reaches_every_leaf, has_gradient_hooks


def main_grad_of(weight: Tensor, fusion: bool) -> Tensor | None:
    """During backward: the buffer, unless someone needs the gradient to pass through autograd.

    Under Megatron's accumulation `fusion`, DDP drops what does, and a hook sees only a dummy.
    """
    buffer = getattr(weight, "main_grad", None)
    if not isinstance(buffer, Tensor) or buffer.shape != weight.shape or not weight.is_leaf:
        return None
    fusion = fusion or getattr(weight, "grad_added_to_main_grad", False)
    if (has_gradient_hooks(weight) and not fusion) or hasattr(weight, "__fsdp_param__"):
        return None
    return buffer if backward_reaches_every_leaf() else None


def stand_in_gradient(weight: Tensor, compiled: bool = False) -> Tensor | None:
    """What autograd gets instead, since DDP's hook needs a gradient to fire on.

    It is zeros, and `grad_added_to_main_grad` stays unset. Setting that would make the hook drop
    what other users of the weight, such as a tied embedding, add to it.
    """
    if compiled:  # the graph was promised a whole tensor
        return weight.new_zeros(weight.shape)
    if not hasattr(weight, "grad_added_to_main_grad"):
        return None
    return weight.new_zeros(()).expand(weight.shape)
