"""Whose turn a step is, and what it took. A step is its training passes and its update.

The order is ours and stock's, then stock's and ours, so that a drift favours neither.
"""

import contextlib
import dataclasses
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from ..._engine import Record, settings
from ..._engine.stock import stock
from ..._engine.summary import tell
from .rival import Seen, why_not_stock

_WARM_UP = 3  # of our steps. Stock then has one, which is not timed either.


@dataclasses.dataclass
class Step:
    in_stock: bool = False
    seconds: float = 0.0
    tokens: int = 0
    peak: int = 0  # bytes

    @property
    def rate(self) -> float:
        return max(self.tokens, 1) / self.seconds


class Comparison:
    def __init__(self) -> None:
        self.steps, self.seen = [Step()], Seen()
        self.why_alone: str | None = None
        self.is_timing = self.is_over = self.has_passes = False
        self.tokens = self.scores = 0  # of this microbatch

    @contextlib.contextmanager
    def timing(self) -> Iterator[None]:
        step, on_gpu, self.is_timing = self.steps[-1], torch.cuda.is_available(), True
        if on_gpu:
            torch.cuda.synchronize()
            torch.cuda.reset_peak_memory_stats()
        resting, started = torch.cuda.memory_allocated(), time.perf_counter()
        try:
            with stock() if step.in_stock else contextlib.nullcontext():
                yield
        finally:
            self.is_timing = False
        if on_gpu:
            torch.cuda.synchronize()
        step.seconds += time.perf_counter() - started
        step.peak = max(step.peak, peak := torch.cuda.max_memory_allocated())
        if len(self.steps) > 1:  # the first makes the optimizer's state
            self.seen.activations = max(self.seen.activations, peak - resting)

    def advance(self) -> None:
        done, self.has_passes = len(self.steps), False
        if done == _WARM_UP:
            self.why_alone = why_not_stock(self.seen)
        timed = self.steps[_WARM_UP + 1 :]
        if len(timed) >= settings.current.compare * (1 if self.why_alone else 2):
            self.is_over, self.seen.chunks = True, []
            if dist.get_rank() == 0:
                result = _alone(timed, self.why_alone) if self.why_alone else _beside_stock(timed)
                tell(f"\n{result}")  # clear of a trainer's progress bar
        is_stocks = done == _WARM_UP or len(timed) % 4 in (1, 2)
        self.steps.append(Step(in_stock=is_stocks and not self.why_alone))


_now = Comparison()


def _beside_stock(steps: list[Step]) -> str:
    ours, stocks = ([step for step in steps if step.in_stock == side] for side in (False, True))
    ratios = [mine.rate / theirs.rate for mine, theirs in zip(ours, stocks, strict=False)]
    line = (
        f"mega_adapt ran at {statistics.median(ratios):.2f} × stock's speed, from "
        f"{min(ratios):.2f} to {max(ratios):.2f} over {len(ratios)} pairs of steps."
    )
    mine, theirs = (max(step.peak for step in side) / 2**30 for side in (ours, stocks))
    peaks = (
        f"\nRank 0's memory peaked at {mine:.1f} GiB with mega_adapt, and {theirs:.1f} with stock."
    )
    return line + peaks * bool(mine)


def _alone(steps: list[Step], reason: str) -> str:
    line = f"mega_adapt cannot time this job on stock Megatron: {reason}."
    if all(step.tokens for step in steps):
        rate = statistics.median(step.rate for step in steps)
        line += f"\nWith mega_adapt, rank 0 trained on {rate:,.0f} tokens a second."
    return line


def schedule(original: Callable[..., Any], record: Record) -> Callable[..., Any]:
    def forward_backward(**call: Any) -> Any:
        chunks = call["model"] if isinstance(call["model"], list) else [call["model"]]
        is_another = _now.seen.chunks and chunks[0] is not _now.seen.chunks[0]  # as a critic is
        if _now.is_over or _now.is_timing or is_another or call.get("forward_only"):
            return original(**call)
        _now.seen.chunks, _now.has_passes = chunks, True
        with _now.timing():
            return original(**call)

    return forward_backward


def ending_a_step(original: Callable[..., Any], record: Record) -> Callable[..., Any]:
    def step(*args: Any, **kwargs: Any) -> Any:
        if _now.is_over or _now.is_timing or (_now.seen.chunks and not _now.has_passes):
            return original(*args, **kwargs)
        with _now.timing():
            result = original(*args, **kwargs)
        _now.advance()
        return result

    return step


def beginning_a_microbatch(original: Callable[..., Any], record: Record) -> Callable[..., Any]:
    def forward_step(*args: Any, **kwargs: Any) -> Any:
        _now.tokens = _now.scores = 0
        return original(*args, **kwargs)

    return forward_step


def counting_tokens(original: Callable[..., Any], record: Record) -> Callable[..., Any]:
    def forward(self: Any, input_ids: Any, *args: Any, **kwargs: Any) -> Any:
        if _now.is_timing and not _now.tokens:  # MTP embeds them again
            _now.tokens = input_ids.numel()
            _now.steps[-1].tokens += _now.tokens
            _now.seen.tokens = max(_now.seen.tokens, _now.tokens)
        return original(self, input_ids, *args, **kwargs)

    return forward


def ignoring_negative_labels(original: Callable[..., Any], record: Record) -> Callable[..., Any]:
    """As our steps do. Stock's own losses would train on them."""

    def compute_language_model_loss(self: Any, labels: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(self, labels, *args, **kwargs)
        if not (_now.is_timing and _now.steps[-1].in_stock):
            return result
        loss, *rest = result if isinstance(result, tuple) else (result,)
        loss = loss.masked_fill(labels < 0, 0)
        return (loss, *rest) if rest else loss

    return compute_language_model_loss


def counting_scores(original: Callable[..., Any], record: Record) -> Callable[..., Any]:
    def forward(self: Any, query: Any, key: Any, *args: Any, **kwargs: Any) -> Any:
        if _now.is_timing:
            seen, size = _now.seen, query.nbytes // query.size(-1) * len(key)
            _now.scores += size * torch.is_grad_enabled()
            seen.scores = max(seen.scores, _now.scores, size)
        return original(self, query, key, *args, **kwargs)

    return forward
