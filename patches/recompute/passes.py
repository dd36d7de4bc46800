"""Megatron's own checkpoint runs both passes. We give each of its layers a tape for them."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._engine import NotNeeded, Record
from ..._engine.stock import STOCK
from ...kernels.internals import is_under_torch_fsdp
from .._megatron import bypass, verify
from .._megatron.checkpoints import span_of, variables_of
from .._megatron.difference import norm_difference, tolerance
from .._megatron.modes import is_traced, megatron
from .._megatron.tape import Part, Tape, address_of, using
from .plan import Plan, plan_for
from .vote import Vote, has_changing_groups

_MTP_LAYERS = "mtp_model_layer", "transformer_layer"  # by release
_waiting = weakref.WeakKeyDictionary["Passes", int]()  # for their backward, with so many bytes


def with_tapes(original: Callable[..., Any], record: Record) -> Callable[..., Any]:
    def checkpoint(function: Any, distribute_saved_activations: bool, *args: Any) -> Any:
        if is_traced(record) or not (record.enabled and torch.is_grad_enabled()):
            return original(function, distribute_saved_activations, *args)
        held = variables_of(function)
        block, (layers, start, span) = held.get("self"), _layers_in(held)
        reason = _why_stock(block, span, args)
        if not (reason or STOCK.blocks) and (alone := _why_nothing_is_kept(args[0])):
            record.takes(alone)
            function = _abstaining(function, span)
        elif record.takes(reason):
            packing = held.get("packed_seq_params")
            plan = plan_for(block, layers, start, args[0], packing, sum(_waiting.values()))
            # The next checkpoint keeps this one's output whole, and so does the final norm.
            is_sent = span[-1] is layers[-1] and not getattr(block, "post_process", True)
            is_freed = is_sent and block.config.deallocate_pipeline_outputs  # type: ignore[union-attr]
            is_held = not (distribute_saved_activations or is_freed)
            function = Passes(record, function, span, plan, is_held)
        return original(function, distribute_saved_activations, *args)

    return checkpoint


def left_to_te(original: Callable[..., Any], record: Record) -> Callable[..., Any]:
    def te_checkpoint(*args: Any, **kwargs: Any) -> Any:
        record.takes("Transformer Engine recomputes fp8 and fp4 layers itself")
        return original(*args, **kwargs)

    return te_checkpoint


def _layers_in(held: dict[str, Any]) -> tuple[Sequence[Any], int, Sequence[Any]]:
    """The block's layers, where the checkpoint's begin, and those."""
    if (span := span_of(held)) is not None:
        return held["self"].layers, held["start"], span
    inner = [getattr(held.get("self"), name, None) for name in _MTP_LAYERS]
    layers = [each for each in inner if each is not None][:1]
    return layers, 0, layers


def _why_stock(block: Any, span: Sequence[Any], args: tuple[Any, ...]) -> str | None:
    """The same on all ranks of the layers' groups."""
    if not (any(map(_is_transformer_layer, span)) and args and isinstance(args[0], Tensor)):
        return NotNeeded("the checkpoint holds no whole transformer layer")
    if block.config.cuda_graph_impl != "none":
        return "cuda_graph_impl is set"
    return "the model is wrapped in FSDP" if any(map(_is_under_fsdp, span)) else None


def _why_nothing_is_kept(x: Tensor) -> str | None:
    """It can hold on one rank of an expert-parallel group, but then on all that share its head."""
    if not x.requires_grad:
        return NotNeeded("the checkpoint's input needs no gradient")
    return None if x.numel() else NotNeeded("the microbatch is empty")


def _abstaining(function: Any, span: Sequence[Any]) -> Callable[..., Any]:
    """Stock's two passes. The other ranks learn after the first that they must not skip either."""
    unasked = [[Tape(each, ()) for each in filter(_is_transformer_layer, span)]]

    def run(*args: Any) -> Any:
        results = function(*args)
        if unasked:
            Vote(unasked.pop(), args[0].device)
        return results

    return run


def _is_transformer_layer(layer: Any) -> bool:
    is_one = isinstance(layer, megatron("transformer.transformer_layer").TransformerLayer)
    return is_one and hasattr(layer, "is_moe_layer")


def _is_under_fsdp(layer: Any) -> bool:
    return is_under_torch_fsdp(layer) or hasattr(next(layer.parameters(), None), "__fsdp_param__")


class Passes:
    def __init__(
        self, record: Record, function: Any, span: Sequence[Any], plan: Plan, holds_output: bool
    ) -> None:
        self.record, self.function, self.plan = record, function, plan
        self.holds_output, self.calls = holds_output, 0
        layers = filter(_is_transformer_layer, span)
        self.tapes = [Tape(each, plan.wanted.get(id(each), ())) for each in layers]
        self.is_verified = verify.is_due(record, self.tapes[0].layer)

    def __call__(self, *args: Any) -> Any:
        self.calls += 1
        if self.calls == 1:
            return self._first(args)
        tapes, self.tapes = self.tapes, []  # a later backward, under retain_graph, has none
        _waiting.pop(self, None)
        if not tapes or STOCK.blocks:
            return self.function(*args)
        self.vote.count()
        for tape in tapes:
            tape.is_replaying = True
            tape.wanted = set(filter(tape.holds, tape.wanted))
            tape.check = self._check if self.is_verified else None
        with using(tapes):
            return self.function(*args)

    def _check(self, kept: Tensor, fresh: Tensor) -> None:
        difference = norm_difference(kept.detach(), fresh.detach())
        verify.judge(self.record, "kept activations", difference, tolerance(kept.dtype))

    def _first(self, args: tuple[Any, ...]) -> Any:
        for tape in self.tapes:
            if has_changing_groups(tape.layer.config):
                tape.forgo(Part.ATTENTION)
            if bypass.why_hooked(each.layer for each in self.tapes):  # a hook may edit an output
                tape.forgo(Part.OUTPUT)
        with using(self.tapes):
            results = self.function(*args)
        outputs = results if isinstance(results, tuple) else (results,)
        _waiting[self] = self._settle([*args, *(outputs if self.holds_output else ())])
        self.plan.met_other_code |= any(tape.met_other_code for tape in self.tapes)
        self.vote = Vote(self.tapes, args[0].device)
        for tape in self.tapes:
            reason = (
                None if tape.holds(Part.OUTPUT) else "there is a hook or other code, or no room"
            )
            self.record.note(reason, kind="a layer's last GEMM is recomputed")
        return results

    def _settle(self, held_anyway: Sequence[Any]) -> int:
        """Lets go of what was changed in place or does not fit, and gives the bytes of the rest."""
        free = {address_of(each) for each in held_anyway if isinstance(each, Tensor)}
        sizes: dict[Part, dict[int, int]] = {part: {} for part in Part}
        for part in Part:
            for tape in self.tapes:
                kept = tape.kept(part)
                if not (tape.holds(part) and all(each.is_intact() for each in kept)):
                    tape.forgo(part)
                    continue
                storages = (each.tensor.untyped_storage() for each in kept)
                sizes[part] |= {
                    s.data_ptr(): s.nbytes() for s in storages if s.data_ptr() not in free
                }
        for worst in reversed(Part):
            amount = sum({k: n for p in Part if p <= worst for k, n in sizes[p].items()}.values())
            if self.plan.spend(amount, len(self.tapes), is_least=worst is Part.OUTPUT):
                return amount
            for tape in self.tapes:
                tape.forgo(worst)
        return 0
