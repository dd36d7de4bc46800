"""What the NaN check adds to our step, where it weighs most: a step of one microbatch."""

import functools
from typing import Any

from benchmarks.harness import measure
from benchmarks.harness.models import MODELS, Model
from benchmarks.harness.processes import Processes
from benchmarks.harness.rows import STACKS, Row, read_row
from benchmarks.training.optimizer import free

TOKENS = {"0.5B": 16384, "1.2B": 8192}


def compare(model: Model, row: Row, tokens: int, rounds: int) -> dict[str, Any]:
    from benchmarks.harness.trainer import Trainer

    trainer = Trainer(model, row, tokens)

    def choose(name: str) -> None:
        trainer.ddp.ddp_config.check_for_nan_in_grad = name == "checked"

    rivals = dict.fromkeys(("checked", "unchecked"), functools.partial(trainer.step, 1))
    times = measure.interleaved(rivals, rounds, prepare=choose)
    measure.require_ran("start_grad_sync", "ChainedOptimizer.step")
    trainer.close()
    return times | {"added": round(times["checked"]["ms"] / times["unchecked"]["ms"] - 1, 4)}


def main() -> None:
    parser = measure.options_parser(__doc__)
    parser.add_argument("--stack", choices=STACKS, default="pip")
    parser.add_argument("--rounds", type=int, default=21)
    options = parser.parse_args()
    measure.require_gpu()
    row, results = read_row(f"{options.stack}+us"), {}
    with Processes() as processes:
        for name, tokens in TOKENS.items():
            found = processes.call(compare, MODELS[name], row, tokens, options.rounds).result()
            processes.call(free, None, row).result()
            results[name] = found
            print(f"{name}: {found['added']:.1%} on {found['unchecked']['ms']:.1f} ms", flush=True)
    measure.save(options.out / "nan_check.json", stack=options.stack, steps=results)


if __name__ == "__main__":
    main()
