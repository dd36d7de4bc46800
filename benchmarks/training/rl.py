"""A policy-gradient step in verl's Megatron engine, as it is and with us, with and without logits.

It needs Transformer Engine, verl, and megatron-core 0.19 or older, on which verl's engine imports.
"""

import contextlib
import functools
import os
import sys
from collections.abc import Callable
from typing import Any

import mega_adapt
import torch

from benchmarks.harness import measure, turns
from benchmarks.harness.models import MODELS
from benchmarks.harness.rows import read_row

PROMPT, RESPONSE, TEMPERATURE = 512, 3584, 0.7
# Whether it has us, and verl's `use_fused_kernels`.
ROWS = {
    "verl": (False, False),
    "verl with us": (True, False),
    "verl, fused": (False, True),
    "verl, fused, with us": (True, True),
}


class Steps:
    """Every row works on one model, one optimizer and one batch."""

    def __init__(self, tokens: int, layers: int) -> None:
        from benchmarks.harness.trainer import Trainer
        from benchmarks.training import verl_actor

        model = MODELS["0.5B"]._replace(layers=layers, sequence=PROMPT + RESPONSE)
        trainer = Trainer(model, read_row("te"), model.microbatch)
        # Stock's logits leave no room for the layers' activations.
        trainer.config.recompute_granularity, trainer.config.recompute_method = "full", "uniform"
        trainer.config.recompute_num_layers = 1
        self._engines = {
            fused: verl_actor.engine_for(trainer.ddp, trainer.optimizer, use_fused_kernels=fused)
            for fused in (False, True)
        }
        draw = torch.Generator().manual_seed(0)
        shape = tokens // model.sequence, model.sequence
        sequences = torch.randint(model.vocabulary, shape, generator=draw).cuda()
        parts = list(sequences[:, :PROMPT]), list(sequences[:, PROMPT:])
        options = {"temperature": TEMPERATURE, "calculate_entropy": True}
        self._rollouts = functools.partial(verl_actor.rollouts, *parts, **options)
        self._advantages = list(
            torch.randn(shape[0], 1, generator=draw).cuda().expand(-1, RESPONSE)
        )
        self._loss, self._unscored, self._scored = verl_actor.PPO_LOSS, self._rollouts(), None

    def score(self, row: str) -> Any:
        with self._engine(row) as engine:
            return engine.infer_batch(self._unscored)["model_output"]

    def remember(self, log_probs: torch.Tensor) -> None:
        old = [each[PROMPT - 1 : -1] for each in log_probs.unbind()]
        self._scored = self._rollouts(old_log_probs=old, advantages=self._advantages)

    def update(self, row: str) -> float:
        """Returns the gradient's norm."""
        with self._engine(row) as engine:
            return float(engine.train_batch(self._scored, self._loss)["metrics"]["grad_norm"])

    @contextlib.contextmanager
    def _engine(self, row: str) -> Any:
        ours, fused = ROWS[row]
        with contextlib.nullcontext() if ours else mega_adapt.stock():
            yield self._engines[fused]


def checked(steps: Steps) -> dict[str, Callable[[], object]]:
    """The two halves of each row that fits the GPU. All of them must agree with the first."""
    halves, first = {}, None
    for row in ROWS:
        try:
            scores = steps.score(row)
            steps.remember(scores["log_probs"])
            means = [scores[name].values().mean().item() for name in ("log_probs", "entropy")]
            found = [*means, steps.update(row)]
        except torch.OutOfMemoryError:
            print(f"{row} is out of memory", flush=True)
            continue
        print(f"{row:22} mean log-prob, mean entropy and gradient norm: {found}", flush=True)
        first = first or found
        gaps = [abs(mine / true - 1) for mine, true in zip(found, first, strict=True)]
        if not (max(gaps[:2]) < 1e-3 and gaps[2] < 2e-2):
            sys.exit(f"{row} differs from the first row, so nothing is timed.")
        halves[f"{row}: score"] = functools.partial(steps.score, row)
        halves[f"{row}: update"] = functools.partial(steps.update, row)
    measure.require_ran("_lm_head_logits_processor", "linear_cross_entropy")
    return halves


def main() -> None:
    parser = measure.options_parser(__doc__)
    parser.add_argument("--tokens", type=int, default=32768, help="a multiple of 4096")
    parser.add_argument("--layers", type=int, default=MODELS["0.5B"].layers)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")  # as verl trains
    measure.require_gpu()
    turns.start(read_row("te"))
    halves = checked(Steps(options.tokens, options.layers))
    resting = torch.cuda.memory_allocated() / 2**20
    times = measure.interleaved(halves, options.rounds, warm_up=0)  # the check was one

    rows = {}
    for row in (row for row in ROWS if f"{row}: score" in times):
        score, update = times[f"{row}: score"], times[f"{row}: update"]
        ms, mib = score["ms"] + update["ms"], resting + max(score["mib"], update["mib"])
        rows[row] = {"ms": round(ms, 1), "peak_mib": round(mib), "score": score, "update": update}
        print(f"{row:22}{score['ms']:7.1f} +{update['ms']:7.1f} ={ms:7.1f} ms{mib:8.0f} MiB")
    measure.save(
        options.out / "rl.json", tokens=options.tokens, resting_mib=round(resting), rows=rows
    )


if __name__ == "__main__":
    main()
