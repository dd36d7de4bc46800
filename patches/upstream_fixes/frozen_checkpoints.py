"""Recomputed layers train even if their input needs no gradient, as behind a frozen embedding.

Every release needs this. Autograd sees a checkpoint's inputs and not its parameters, so it never
runs the backward of one whose inputs are all frozen.

Where we see a parameter that trains, the input is made to need a gradient. Anything else runs
with no checkpoint. That costs nothing if it is frozen, and is still right if it is not.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..._engine import Record
from .._megatron.checkpoints import modules_run_by
from .returned_parameters import returning_copies

_OPTIONS_OF_TE = ("use_reentrant", "context_fn", "determinism_check", "debug")


def of_megatron(original: Callable[..., Any], record: Record) -> Callable[..., Any]:
    def checkpoint(function: Any, distribute_saved_activations: bool, *args: Any) -> Any:
        if _is_cut_off(args) and record.takes():
            if not _trains(function, args):
                return function(*args)
            args = args[0].detach().requires_grad_(), *args[1:]
        return original(returning_copies(function, record), distribute_saved_activations, *args)

    return checkpoint


def of_te(original: Callable[..., Any], record: Record) -> Callable[..., Any]:
    def te_checkpoint(
        forward_func: Any,
        distribute_saved_activations: bool,
        get_rng_state_tracker: Any,
        tp_group: Any,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if _is_cut_off(args) and kwargs.get("use_reentrant", True) and record.takes():
            if not _trains(forward_func, args):
                own = {name: kwargs[name] for name in kwargs if name not in _OPTIONS_OF_TE}
                return forward_func(*args, **own)
            args = args[0].detach().requires_grad_(), *args[1:]
        settings = distribute_saved_activations, get_rng_state_tracker, tp_group
        return original(returning_copies(forward_func, record), *settings, *args, **kwargs)

    return te_checkpoint


def without_output(original: Callable[..., Any], record: Record) -> Callable[..., Any]:
    """Releases from 0.20 do this themselves."""
    if "is_grad_enabled" in inspect.unwrap(original).__code__.co_names:
        return original

    def checkpoint(self: Any, run_function: Any, *args: Any) -> Any:
        if _is_cut_off(args) and record.takes():
            self.outputs = ()  # so nothing is freed, or recomputed
            return run_function(*args)
        return original(self, run_function, *args)

    return checkpoint


def _is_cut_off(args: tuple[Any, ...]) -> bool:
    needs_gradient = (isinstance(each, Tensor) and each.requires_grad for each in args)
    return torch.is_grad_enabled() and not any(needs_gradient)


def _trains(function: Any, args: tuple[Any, ...]) -> bool:
    if not (args and isinstance(args[0], Tensor) and args[0].is_floating_point()):
        return False
    modules = [inner for module in modules_run_by(function) for inner in module.modules()]
    trains = any(each.requires_grad for module in modules for each in module.parameters(False))
    dispatchers = (getattr(module, "token_dispatcher", None) for module in modules)
    group = getattr(next(filter(None, dispatchers), None), "tp_ep_group", None)
    if group is None or dist.get_world_size(group) == 1:
        return trains
    # These ranks hold different experts, of which only some may train, and they must recompute
    # together. All arrive, since this same vote has decided whether their inputs are frozen.
    anywhere = torch.tensor([int(trains)], device=args[0].device)
    dist.all_reduce(anywhere, dist.ReduceOp.MAX, group)
    return bool(anywhere)
