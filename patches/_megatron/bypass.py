"""May we bypass this module, method or function? Every fused path asks here, at every call.

We may if all that stock would run is the code that we know: the function, and whatever it goes on
to call, as found in the installed release's bytecode. Each `why_` function gives a reason, or None.
The answer can differ by rank, so it must never choose a collective. Code that stays fused under
torch.compile asks from an `assume_constant_result` function, which the compiler calls once.
"""

import inspect
import operator
import sys
from collections.abc import Collection, Iterable, Sequence
from types import FunctionType, ModuleType
from typing import Any

from torch.compiler import is_dynamo_compiling

from ..._engine import Record, lookup, owner
from ..._engine.lookup import imported_packages, package_of
from ..._engine.process import PROCESS
from ..._engine.reach import Binding, Reach, layers_of
from ..._engine.versions import Versions
from ...kernels.internals import has_backward_hooks, has_forward_hooks, hooks_around

_TRACED = "the call is under torch.compile"
_OURS = package_of(__name__)
_EXTENSION = "megatron.core.extensions.transformer_engine"
# Besides Megatron's, we follow the functions of these into what they call.
_ENTERED = (
    *("transformer_engine.", f"{_OURS}.patches.te_compat."),
    *("torch.nn.modules.", "torch.optim."),
)
_KNOWN = {"megatron", _OURS, "torch", "triton", "transformer_engine", *sys.stdlib_module_names}
_CALL = "__call__", "forward"
_GATHER_HOOK = "DistributedDataParallel._make_forward_pre_hook.<locals>.hook"


def why_not(holder: Any, *names: str, but: tuple[str, ...] = (), deep: bool = True) -> str | None:
    """For these methods of an object or class, or these functions of a Python module.

    A release may lack some of them. `but` names what we call ourselves, as stock does. Without
    `deep`, what they go on to call is not judged.
    """
    if is_dynamo_compiling():
        return _TRACED
    if isinstance(holder, type | ModuleType):
        return _answer(holder, names, but, deep).reason
    return _answer(type(holder), names, but, deep).for_instance(holder)


def why_not_body(original: Any, instance: Any = None, but: tuple[str, ...] = ()) -> str | None:
    """For a patch of ours that does not call its original. Whoever wraps the patch still runs."""
    if is_dynamo_compiling():
        return _TRACED
    if instance is None:
        return _answer(None, original, but, True).reason
    return _answer(type(instance), original, but, True).for_instance(instance)


def why_not_function(function: Any, name: str, deep: bool = True) -> str | None:
    """For a function that an object was given, such as a softmax's `mask_func`."""
    if is_dynamo_compiling():
        return _TRACED
    if stranger := _stranger_in(function):
        return f"{name} was replaced by {stranger}"
    return why_not_body(function) if deep and type(function) is FunctionType else None


def why_not_modules(
    modules: Sequence[Any], but: tuple[str, ...] = (), judged: tuple[str, ...] = ()
) -> str | None:
    """For torch modules that we never call. If they have weights, call `wait_for_weights`.

    `judged` names methods set on the instances, which the caller has found harmless.
    """
    if is_dynamo_compiling():
        return _TRACED
    answers = {kind: _answer(kind, _CALL, but, True) for kind in set(map(type, modules))}
    for module in modules:
        if reason := answers[type(module)].for_instance(module, judged):
            return reason
    return why_hooked(modules)


def why_not_helpers(record: Record) -> str | None:
    """For a framework's function, whose patch lists what it `calls`."""
    if is_dynamo_compiling():
        return _Helpers.why_foreign(record)
    answer = PROCESS.bypass_answers.get((record,))
    if answer is None or not answer.holds():
        answer = PROCESS.bypass_answers[record,] = _Helpers(record)
    return answer.reason


def why_hooked(modules: Iterable[Any]) -> str | None:
    """Whether calling these modules would run any hook but DDP's wait for their weights."""
    for module, hook in hooks_around(modules):
        if not _is_gather_hook(hook):
            return f"{'every module' if module is None else type(module).__name__} has hooks"
    return None


def why_output_hooked(module: Any) -> str | None:
    """For a module that we call, and that then returns something else than it does in stock."""
    if has_forward_hooks(module):
        return f"{type(module).__name__} has a forward hook"
    return f"{type(module).__name__} has a backward hook" if has_backward_hooks(module) else None


def why_other_class(value: Any, names: Collection[str]) -> str | None:
    """Megatron's own subclasses compute other things, so its class must be one of these."""
    kind = type(value)
    if kind.__name__ in names and lookup.project(kind.__module__) in _KNOWN:
        return None
    return f"we do not know the class {kind.__module__}.{kind.__name__}"


def wait_for_weights(modules: Iterable[Any]) -> None:
    """Runs the only hooks that `why_hooked` lets pass, since weights may still be on their way."""
    for module, hook in hooks_around(modules):
        hook(module, ())


class _Held:
    """An answer holds while every name that was judged holds the very same object."""

    def __init__(self, bindings: Sequence[Binding]) -> None:
        bound = [each for each in bindings if each.name in each.namespace]
        absent = [each for each in bindings if each.name not in each.namespace]
        self._bound, self._absent = (
            ([each.namespace for each in some], [each.name for each in some])
            for some in (bound, absent)
        )
        self._values = [each.value for each in bound]
        self._versions = Versions(each.namespace for each in bindings)
        self._held_at: object = None

    def holds(self) -> bool:
        if (now := self._versions.now()) != self._held_at:
            if not self._has_the_same_objects():
                return False
            self._held_at = now
        return True

    def _has_the_same_objects(self) -> bool:
        # By identity, as wrapt's proxy equals what it wraps. The loops run in C.
        try:
            are_same = all(map(operator.is_, map(operator.getitem, *self._bound), self._values))
        except KeyError:
            return False
        return are_same and not any(map(operator.contains, *self._absent))


class _Helpers(_Held):
    def __init__(self, record: Record) -> None:
        shallow, deep, files = Reach(is_entered), Reach(is_entered), set[str]()
        for module, name in (call.split(":") for call in record.patch.calls):
            for file in _holders_of(module, record):
                files.add(file)
                holder: Any = sys.modules.get(file)
                for part in name.split("."):
                    if issubclass(type(holder), type | ModuleType):
                        holder = shallow.add_attribute(holder, part, deep=False)
            if lookup.project(module) == "megatron" and module in sys.modules:
                deep.add_attribute(sys.modules[module], name)
        judged = list(filter(_is_judged, deep.bindings.values()))
        self.reason = self.why_foreign(record) or _why_any_replaced(judged)
        modules = [Binding("", "", sys.modules, each, sys.modules.get(each)) for each in files]
        super().__init__([*modules, *shallow.bindings.values(), *judged])

    @staticmethod
    def why_foreign(record: Record) -> str | None:
        for module, name in (call.split(":") for call in record.patch.calls):
            for file in _holders_of(module, record):
                helper = lookup.attribute(sys.modules.get(file), name)
                if helper is not None and not owner.is_own(helper, module):
                    return f"the script or another library has replaced {name}"
        return None


def _holders_of(module: str, record: Record) -> list[str]:
    """A helper's own module, and the framework's files that may have imported it."""
    home, files = record.home or module, [call.partition(":")[0] for call in record.patch.calls]
    theirs = (each for each in files if lookup.project(each) == lookup.project(home))
    return list(dict.fromkeys([module, home, *theirs]))


class _Answer(_Held):
    def __init__(self, holder: Any, roots: Any, but: tuple[str, ...], deep: bool) -> None:
        reach = Reach(is_entered, but)
        if isinstance(roots, tuple):
            add = reach.add_method if isinstance(holder, type) else reach.add_attribute
            for name in roots:
                add(holder, name, deep)
        else:
            reach.add_body(roots, holder)
        bindings = list(filter(_is_judged, reach.bindings.values()))
        self.reason, self._methods = _why_any_replaced(bindings), frozenset(reach.methods)
        super().__init__(bindings)

    def for_instance(self, instance: Any, judged: tuple[str, ...] = ()) -> str | None:
        if self.reason or vars(instance).keys().isdisjoint(self._methods):
            return self.reason
        names = self._methods.intersection(vars(instance)).difference(judged)
        return f"{min(names)} was replaced on this {type(instance).__name__}" if names else None


def _answer(*question: Any) -> _Answer:
    answer = PROCESS.bypass_answers.get(question)
    if answer is None or not answer.holds():
        answer = PROCESS.bypass_answers[question] = _Answer(*question)
    return answer


def is_entered(module: str) -> bool:
    return lookup.project(module) == "megatron" or module.startswith(_ENTERED)


def _is_judged(binding: Binding) -> bool:
    """Data is not, nor most of torch's names: frameworks wrap its collectives and allocators."""
    if binding.value is not None and next(layers_of(binding.value), None) is None:
        return False
    if binding.holder != binding.module:  # a class
        return True
    watched = is_entered(binding.module) or binding.module == "torch.nn.functional"
    return watched and package_of(binding.module) != _OURS


def _why_any_replaced(bindings: Iterable[Binding]) -> str | None:
    return next(filter(None, map(_why_replaced, bindings)), None)


def _why_replaced(binding: Binding) -> str | None:
    stranger = _stranger_in(binding.value)
    if stranger is None:
        return None
    if lookup.project(binding.module) in _KNOWN:
        # A library holds what its own imports made, or mocks where a package is missing.
        extension = vars(sys.modules.get(_EXTENSION, sys)).get(binding.name)
        module = _EXTENSION if extension is binding.value else binding.module
        if package_of(stranger) in imported_packages(module) - {"functools", "megatron"}:
            return None
    return f"{binding.name} was replaced in {binding.holder} by {stranger}"


def _stranger_in(value: Any) -> str | None:
    """Where it, or a wrapper around it, was written, if that is not in code that we know."""
    for layer in layers_of(value):
        module = owner.written_in(layer)
        if package_of(module) == _OURS and owner.is_users_patch(layer):
            return "register_patch"
        # Instances of these two carry someone else's behaviour.
        if module == "unittest.mock" or (module, type(layer).__name__) == ("functools", "partial"):
            return f"{module}.{type(layer).__name__}"
        if lookup.project(module) not in _KNOWN:
            return module or "code with no module"
    return None


def _is_gather_hook(hook: Any) -> bool:
    """Not cached: each module has a hook of its own, which holds the whole model."""
    if getattr(hook, "__qualname__", "") != _GATHER_HOOK:
        return False
    return owner.is_megatrons(hook) and owner.is_megatrons(inspect.unwrap(hook))
