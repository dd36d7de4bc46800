"""Lists the functions and module calls that run less often with us than in stock."""

import collections
import contextlib
import sys
from typing import Any, NamedTuple

import torch
from mega_adapt._engine.reach import layers_of

# Users patch these too, as Megatron's norms and its Adam are torch's or Transformer Engine's.
_OTHERS = {
    "torch.nn.modules.normalization": {"forward"},
    "torch.nn.modules.dropout": {"forward"},
    "torch.nn.functional": {"dropout", "rms_norm", "layer_norm"},
    "torch.optim.adam": {"step"},
    "transformer_engine.pytorch.optimizers.fused_adam": {"step"},
    "transformer_engine.pytorch.module.grouped_linear": {"forward", "_get_weight_tensors"},
    "transformer_engine.pytorch.module.linear": {"forward", "_get_weight_tensors"},
    "transformer_engine.pytorch.module.layernorm_linear": {"forward", "_get_weight_tensors"},
    "mega_adapt.patches.te_compat.linears": {"forward"},
    "mega_adapt.patches.te_compat.linear_base": {"_get_weight_tensors"},
    "mega_adapt.patches.te_compat.grouped_linears": {"forward", "_get_weight_tensors"},
}


class Function(NamedTuple):
    name: str
    places: list[tuple[Any, str]]  # each holder, and its name for the function


class Trace:
    def __init__(self, step):
        self.calls, self.modules = collections.Counter(), collections.Counter()
        self.callers = collections.defaultdict(set)
        with as_plain_python():
            sys.setprofile(self._see)
            try:
                step()
            finally:
                sys.setprofile(None)

    def _see(self, frame, event, _):
        if event != "call":
            return
        code, module = frame.f_code, frame.f_globals.get("__name__", "")
        if code is torch.nn.Module._call_impl.__code__:
            self.modules[frame.f_locals["self"]] += 1
        elif module.startswith("megatron.") or code.co_name in _OTHERS.get(module, ()):
            self.calls[code] += 1
            while frame := frame.f_back:  # decorators stand between
                self.callers[code].add(frame.f_globals.get("__name__"))
                if frame.f_code.co_name not in ("wrapper", "patched", "compile_wrapper"):
                    break


@contextlib.contextmanager
def as_plain_python():
    """Compiled functions and autograd's threads would hide calls."""
    with torch.compiler.set_stance("force_eager"), torch.autograd.set_multithreading_enabled(False):
        yield


def skipped_functions(stock, ours, objects):
    """`objects` may have been given a function, as a softmax is given its `mask_func`."""
    codes = [code for code, count in stock.calls.items() if ours.calls[code] < count]
    places = collections.defaultdict(list)
    for holder in [*_modules_and_classes(), *objects]:
        for name, value in list(vars(holder).items()):
            for layer in (
                () if isinstance(holder, type) and type(value) is property else layers_of(value)
            ):
                if type(layer).__name__ == "function":
                    places[layer.__code__].append((holder, name, layer))
    found = []
    for code in codes:
        # Only the callers' own copies change, so that a check of some other copy does not pass.
        held = [each for each in places[code] if not _is_a_decorators(code)]
        near = [each for each in held if getattr(each[0], "__name__", "") in stock.callers[code]]
        given = [each for each in held if id(each[0]) in map(id, objects)]
        if held := (near + given if near else held):
            name = f"{held[0][2].__module__}.{code.co_qualname}"
            found.append(
                Function(name, list({(id(each[0]), each[1]): each[:2] for each in held}.values()))
            )
    return found


def skipped_modules(stock, ours):
    return [module for module, count in stock.modules.items() if ours.modules[module] < count]


def _is_a_decorators(code):
    return "<locals>" in code.co_qualname


def _modules_and_classes():
    names = [name for name in sys.modules if name.startswith("megatron.") or name in _OTHERS]
    modules = [sys.modules[name] for name in names]
    classes = {
        id(value): value
        for module in modules
        for value in vars(module).values()
        if issubclass(type(value), type) and value.__module__ in names
    }
    return [*modules, *classes.values()]
