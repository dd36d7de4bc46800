"""Ends a step for the model chunks that finish together: starts the rest, waits, judges once."""

import contextlib
import hashlib
import inspect
import json
import math
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import torch.distributed as dist

from ..._engine import Record
from ..._engine.store import job_store
from .._megatron.overrides import overriding
from .._megatron.taking_part import is_expected
from . import deadlock, second_finish, verdict, verifying
from .collectives import process_groups_of
from .reduction import Method, Reduction, reduction_of, reductions_of, review


def on_finalize(original: Method, record: Record) -> Method:
    def finalize_model_grads(model: Sequence[Any], **arguments: Any) -> None:
        if not (record.takes() or is_expected(record)):
            return original(model, **arguments)
        chunks = [chunk for chunk in model if hasattr(chunk, "bucket_groups")]
        unjudged = list(chunks)
        with contextlib.ExitStack() as marks:
            for chunk in chunks:  # the last one's finish judges them, and empties the list
                marks.enter_context(overriding(chunk, _finishes_with=unjudged))
            original(model, **arguments)
        _judge(unjudged)  # in case the last chunk's class has a `finish_grad_sync` of its own
        for chunk in chunks:  # the finish is not the last to change the gradients
            second_finish.remember(reductions_of(chunk))

    return finalize_model_grads


def on_finish(original: Method, record: Record) -> Method:
    def finish_grad_sync(self: Any, force_all_reduce: bool | None) -> None:
        with _finishing(self, record, force_all_reduce):
            original(self, force_all_reduce=force_all_reduce)

    return finish_grad_sync


def on_group_finish(original: Method, record: Record) -> Method:
    """If DDP's own finish was replaced, perhaps on this rank alone, its groups' do our part."""
    of_ddp = record.feature.record("DistributedDataParallel.finish_grad_sync")

    def finish_grad_sync(self: Any, force_all_reduce: bool | None) -> None:
        reduction = reduction_of(self)
        if (ddp := reduction.ddp) is not None and not reduction.finishing:
            replaced = getattr(ddp.finish_grad_sync, "__func__", None) is not of_ddp.installed
            if replaced and is_expected(of_ddp):
                ending = contextlib.ExitStack()
                ending.enter_context(_finishing(ddp, of_ddp, force_all_reduce))
                ddp._being_finished = ending, set(reductions_of(ddp))
        if ddp is None or "_being_finished" not in vars(ddp):
            return reduction.finish(original, record, force_all_reduce)
        ending, unfinished = vars(ddp).pop("_being_finished")
        with ending:
            reduction.finish(original, record, force_all_reduce)
            if unfinished := unfinished - {reduction}:
                ddp._being_finished = ending.pop_all(), unfinished

    return finish_grad_sync


@contextlib.contextmanager
def _finishing(ddp: Any, record: Record, force_all_reduce: bool | None) -> Iterator[None]:
    review(ddp, record)
    ours, chunks = record.takes(), vars(ddp).get("_finishes_with") or _finalized_with(ddp)
    takes_part, reductions = ours or is_expected(record), reductions_of(*chunks)
    ready = record.feature.record("_ParamAndGradBucketGroup.register_grad_ready")
    own = reductions_of(ddp)
    repeats = takes_part and second_finish.is_one(own)
    with contextlib.ExitStack() as marks:
        for reduction in reductions:
            marks.enter_context(overriding(reduction, finishing=True))
        sharing = _sharing_ranks(chunks)
        # Before any collective, and read after the last: NCCL's first one waits for all its ranks.
        offers = [
            (list(members), _offer_an_order(list(members), ranks))
            for ranks, members in sharing.items()
            if takes_part and any(each.order is None for each in members)
        ]
        for members in sharing.values() if ours else ():
            _start_the_rest(members, force_all_reduce)
            for member in members:
                _excuse_unused(member, ready)
        yield
    for offered, key in offers:
        _take_the_order(offered, key)
    if ddp is chunks[-1]:
        judged, chunks[:] = list(chunks), []
        if takes_part or any(each.squares for each in reductions):
            _judge(judged)
    if repeats:
        second_finish.refuse_if_wrong(own, _peers([ddp]))
    if takes_part and "_finishes_with" not in vars(ddp):
        second_finish.remember(own)


def _finalized_with(ddp: Any) -> list[Any]:
    """Its fellow chunks, if the caller has replaced `finalize_model_grads`: other ranks may not."""
    theirs = getattr(
        sys.modules.get("megatron.core.distributed.finalize_model_grads"),
        "finalize_model_grads",
        None,
    )
    code, frame = getattr(theirs, "__code__", None), inspect.currentframe()
    while frame := frame and frame.f_back:
        is_named = frame.f_code is code or frame.f_code.co_name == "finalize_model_grads"
        for model in frame.f_locals.values() if is_named else ():
            if type(model) in (list, tuple) and any(chunk is ddp for chunk in model):
                return [chunk for chunk in model if hasattr(chunk, "bucket_groups")]
    return [ddp]


def _sharing_ranks(chunks: list[Any]) -> dict[Any, dict[Reduction, Any]]:
    """By process group: the overlapped reductions over it, and each one's chunk."""
    sharing: dict[Any, dict[Reduction, Any]] = {}
    for ddp in (chunk for chunk in chunks if chunk.ddp_config.overlap_grad_reduce):
        for groups, ranks in (
            (ddp.bucket_groups, ddp.dp_cp_group),
            (ddp.expert_parallel_bucket_groups, ddp.expt_dp_group),
        ):
            sharing.setdefault(ranks, {}).update(dict.fromkeys(map(reduction_of, groups), ddp))
    return sharing


def _start_the_rest(members: dict[Reduction, Any], force_all_reduce: bool | None) -> None:
    """Backward is over, so a parameter that has no gradient yet counts as zero."""
    for reduction in sorted(members, key=lambda it: it.order.index(it) if it.order else 0):
        if not reduction.begun and reduction.group.grad_reduce_handle is None:
            _refuse_if_overtaken(reduction)
            deadlock.await_backward(reduction)
            # Later batches start as DDP's hooks do, which may have started it on other ranks.
            first = reduction.group.is_first_batch
            forced = force_all_reduce if first else members[reduction].force_all_reduce
            reduction.group.start_grad_sync(force_all_reduce=forced)


def _refuse_if_overtaken(reduction: Reduction) -> None:
    """Other ranks may have sent it before one that we have sent, and the two would be mixed up."""
    group, lacking = reduction.group, reduction.unused()
    if not (lacking and reduction.order) or reduction.starts_last:
        return
    for other in Reduction.alive:
        if other.took_turn_at < reduction.touched_at or other in reduction.order:
            continue
        if set(process_groups_of(group)).isdisjoint(process_groups_of(other.group)):
            continue
        # A model that is always run under no_sync() has gradients but no counts, on all ranks.
        if not (group.is_first_batch and any(b.grad_data.any() for b in group.buckets)):
            raise RuntimeError(
                f"{reduction.name_of(lacking[0])} got no gradient, and buckets that do not wait "
                "for it were reduced over the same ranks. Finish all model chunks together, with "
                "finalize_model_grads, or turn overlap_grad_reduce off."
            )


def _offer_an_order(members: list[Reduction], ranks: dist.ProcessGroup) -> str | None:
    """All take the order in which the first rank's groups were filled. Returns its key.

    Otherwise a rank with an unused parameter would pair its next bucket with the others' last.
    """
    if dist.get_world_size(ranks) == 1 or dist.get_backend(ranks) in ("fake", "mpi"):
        return None
    sizes = [[bucket.grad_data.numel() for bucket in each.group.buckets] for each in members]
    layout = repr((dist.get_process_group_ranks(ranks), sizes)).encode()
    key = f"mega_adapt/order/{hashlib.sha256(layout).hexdigest()}"
    # The first rank writes the key, as every rank is in this model's first finish. An order that is
    # there from before a restart stays, since the others may have read it already.
    if dist.get_rank(ranks) == 0:
        times = [(each.starts_last, bool(each.unused()), each.touched_at) for each in members]
        mine = sorted(range(len(members)), key=times.__getitem__)
        job_store().compare_set(key, "", json.dumps(mine))
    return key


def _take_the_order(members: list[Reduction], key: str | None) -> None:
    order = [members[index] for index in json.loads(job_store().get(key))] if key else []
    if key and deadlock.is_possible():
        deadlock.watch(key, order)
    for member in members:
        member.order = order


def _excuse_unused(reduction: Reduction, ready: Record) -> None:
    group, counts = reduction.group, reduction.group.per_param_grad_ready_counts
    # With no count at all, the schedule may be starting the reductions itself.
    if (group.is_first_batch and not counts) or not (unused := reduction.unused()):
        return
    name = reduction.name_of(unused[0])
    ready.note(f"{name} got no gradient, so its bucket was reduced after backward")
    ready.beyond_stock = "it leaves a parameter unused"
    if group.is_first_batch:  # Megatron learns from these what to wait for in later batches
        counts.update(dict.fromkeys(unused, 1))


def _judge(chunks: list[Any]) -> None:
    checked = [chunk for chunk in chunks if chunk.ddp_config.check_for_nan_in_grad]
    verdict.judge(reductions_of(*chunks), _peers(checked) if checked else None)


def _peers(chunks: list[Any]) -> list[Any]:
    """The process groups that, in turn, carry a verdict to every rank that holds this model.

    Those ranks all arrive: they finish the model equally often, and only its config is read here.
    """
    axes: list[Any] = []
    for chunk in chunks:
        axes += [chunk.dp_cp_group, chunk.tp_group, getattr(chunk, "gtp_remat_group", None)]
        # A module that lives on one stage, such as a value head, has no peers on the others.
        staged = getattr(chunk.config, "pipeline_model_parallel_size", 1) > 1
        if staged and _is_a_stage(chunk.module):
            axes += chunk.pp_group if isinstance(chunk.pp_group, list) else [chunk.pp_group]
    sizes = {axis: dist.get_world_size(axis) for axis in axes if axis is not None}
    axes = [axis for axis, size in sizes.items() if size > 1]
    fills_job = len(axes) > 1 and math.prod(sizes.values()) == dist.get_world_size()
    return [dist.group.WORLD] if fills_job else axes


def _is_a_stage(module: Any) -> bool:
    """Float16Module has `set_input_tensor` whatever it wraps, so what it wraps decides."""
    from megatron.core.transformer.module import Float16Module

    inner = module.module if isinstance(module, Float16Module) else module
    return hasattr(inner, "set_input_tensor")


def noticing_fsdp(original: Method, record: Record) -> Method:
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        from megatron.core.distributed import DistributedDataParallel

        original(self, *args, **kwargs)
        if not isinstance(self, DistributedDataParallel):
            reason = f"unused: {type(self).__name__} reduces gradients without these buckets"
            record.feature.record(verifying.START).note(reason)

    return __init__
