"""Every private name of torch and Triton that we use. test_internals.py checks each of them."""

import contextlib
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.overrides import _get_current_function_mode_stack
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

# Their public twins cost the host several times as much. A CPU-only torch lacks the first two.
current_device: Any = getattr(torch._C, "_cuda_getDevice", None)
current_stream: Any = getattr(torch._C, "_cuda_getCurrentRawStream", None)
set_grad_enabled = torch._C._set_grad_enabled
add_to_each, multiply_each = torch._foreach_add_, torch._foreach_mul_

in_torch_func = torch._C._are_functorch_transforms_active
# For use during backward. The second is False under autograd.grad and backward(inputs=...).
graph_is_retained = torch._C._autograd._get_current_graph_task_keep_graph
backward_reaches_every_leaf = torch.autograd._is_checkpoint_valid
running_node = torch._C._current_autograd_node  # None outside backward

# Raises at once on the CPU. A GPU stops the job when it gets there, and the host does not wait.
assert_on_device = torch._assert_async
# The SDPBackend that scaled_dot_product_attention would pick.
attention_backend = torch._fused_sdp_choice
# torch's public varlen_attn wraps these, from 2.10 on and without dropout.
flash_forward = torch.ops.aten._flash_attention_forward.default
flash_backward = torch.ops.aten._flash_attention_backward.default


def bare_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """What `function.apply` ends in, outside torch.func's transforms and the compiler."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def storage_holders(tensor: Tensor) -> int:
    """How many tensors share this one's memory, itself included."""
    storage = tensor.untyped_storage()  # while it is held, it counts once in every release
    return torch._C._storage_Use_Count(storage._cdata) - 1


def tensor_without_memory(cls: Any, shape: Any, dtype: torch.dtype, device: torch.device) -> Any:
    """An instance of a subclass of Tensor, whose `__torch_dispatch__` gets every operator."""
    return Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)


def has_gradient_hooks(tensor: Tensor) -> bool:
    """On the gradient that arrives, or on `.grad` once that has been added to it."""
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def saved_tensors_are_hooked() -> bool:
    """Whether this is inside `saved_tensors_hooks`, as offloading and torch's checkpoints are."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is not None


def active_modes() -> list[Any]:
    """The function and dispatch modes that the caller is inside."""
    return [*_get_current_function_mode_stack(), *_get_current_dispatch_mode_stack()]


def version_of(tensor: Tensor) -> int:
    """It grows with each change in place."""
    return tensor._version


def has_forward_hooks(module: torch.nn.Module) -> bool:
    return bool(module._forward_hooks or torch.nn.modules.module._global_forward_hooks)


def has_backward_hooks(module: torch.nn.Module) -> bool:
    everywhere = torch.nn.modules.module
    hooks = module._backward_hooks, module._backward_pre_hooks
    return any((*hooks, everywhere._global_backward_hooks, everywhere._global_backward_pre_hooks))


def hooks_around(modules: Iterable[torch.nn.Module]) -> list[tuple[Any, Callable[..., Any]]]:
    """Each hook that calling these modules would run or set, with its module or else None."""
    everywhere = torch.nn.modules.module
    kinds = [
        (None, everywhere._global_forward_pre_hooks),
        (None, everywhere._global_forward_hooks),
        (None, everywhere._global_backward_pre_hooks),
        (None, everywhere._global_backward_hooks),
    ] + [
        (each, hooks)
        for each in modules
        for hooks in (
            each._forward_pre_hooks,
            each._forward_hooks,
            each._backward_pre_hooks,
            each._backward_hooks,
        )
        if hooks
    ]
    return [(module, hook) for module, hooks in kinds for hook in hooks.values()]


def own_parameters(module: torch.nn.Module) -> dict[str, Any]:
    """By name. An attribute takes a microsecond to find, and a layer has hundreds of experts."""
    return module._parameters


def is_under_torch_fsdp(module: torch.nn.Module) -> bool:
    return "_is_fsdp_managed_module" in vars(module)


def process_groups_of_this_rank() -> Collection[Any]:
    """In the order they were made, and without any framework's wrappers."""
    return dist.distributed_c10d._world.pg_group_ranks.keys()


@contextlib.contextmanager
def making_a_group_alone() -> Iterator[dict[str, Any]]:
    """Gives `new_group` the options for a group of this rank that no other rank hears of."""
    world: Any = dist.group.WORLD
    # With a device bound, torch would split the job's communicator, and wait for every rank.
    device, world.bound_device_id = world.bound_device_id, None
    # torch names groups by a count that must stay the same on all ranks, and newer releases count
    # this one too. The negative keeps its name apart from any later group's.
    known = dist.distributed_c10d._world
    count, known.group_count = known.group_count, -known.group_count
    try:
        yield {"ranks": [dist.get_rank()], "use_local_synchronization": True}
    finally:
        world.bound_device_id, known.group_count = device, count


def step_hooks(optimizer: torch.optim.Optimizer) -> list[Callable[..., Any]]:
    own = optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks
    tables: Any = *own, _global_optimizer_pre_hooks, _global_optimizer_post_hooks
    return [hook for table in tables for hook in table.values()]


def fused_adamw(
    masters: list[Tensor],
    gradients: list[Tensor],
    exp_avgs: list[Tensor],
    exp_avg_sqs: list[Tensor],
    step: float,
    lr: float,
    betas: tuple[float, float],
    eps: float,
    weight_decay: float,
) -> None:
    """On the CPU. `step` counts from 1."""
    steps = [torch.tensor(step, dtype=torch.float32, device="cpu")] * len(masters)
    torch._fused_adamw_(
        *(masters, gradients, exp_avgs, exp_avg_sqs, [], steps),
        lr=lr,
        beta1=betas[0],
        beta2=betas[1],
        weight_decay=weight_decay,
        eps=eps,
        amsgrad=False,
        maximize=False,
    )


def triton_is_known() -> bool:
    """Whether `entry_point` can skip Triton's Python, whose calls into C change by release."""
    import triton

    return triton.__version__.startswith("3.6.") and torch.version.hip is None


def entry_point(compiled: Any) -> tuple[Callable[..., None], tuple[Any, ...]]:
    """A compiled kernel runs as `launch(*grid, stream, *fixed, *addresses, *scalars)`."""
    run = compiled.run
    metadata = compiled.packed_metadata, None, None, None  # the Nones are for Triton's profiler
    if not triton_is_known() or run.global_scratch_size or run.profile_scratch_size:
        return run, (compiled.function, *metadata)
    modes, scratch = (run.launch_cooperative_grid, run.launch_pdl), (None, None)
    return run.launch, (compiled.function, *modes, *scratch, *metadata)
