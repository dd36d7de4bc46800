"""A user's patch or hook, which scales what passes through it and counts its calls."""

import contextlib
import functools

import torch
import wrapt
from torch.utils._pytree import tree_map


def scaled(result):
    def scale(leaf):
        is_float = torch.is_tensor(leaf) and leaf.is_floating_point() and leaf.numel()
        is_a_value = is_float and not isinstance(leaf, torch.nn.Parameter)
        return 1.25 * leaf if is_a_value or type(leaf) is float else leaf

    return tree_map(scale, result) if type(result) in (tuple, torch.Tensor, float) else result


@contextlib.contextmanager
def patching(function, with_wrapt):
    """Gives the list of its calls. A function with no result to change must still be called."""
    calls = []

    def call(original, _, args, kwargs):
        calls.append(None)
        return scaled(original(*args, **kwargs))

    def changed(original):
        if isinstance(original, staticmethod | classmethod):
            return type(original)(changed(original.__func__))
        if with_wrapt:
            return wrapt.FunctionWrapper(original, call)
        return functools.wraps(original)(lambda *a, **k: call(original, None, a, k))

    before = [(holder, name, vars(holder)[name]) for holder, name in function.places]
    try:
        for holder, name, original in before:
            setattr(holder, name, changed(original))
        yield calls
    finally:
        for holder, name, original in before:
            setattr(holder, name, original)


@contextlib.contextmanager
def hooking(module, kind):
    calls = []

    def hook(_, *given):
        calls.append(None)
        return scaled(given[0] if kind != "forward_hook" else given[1])

    with getattr(module, f"register_{kind}")(hook):
        yield calls
