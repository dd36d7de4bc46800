"""The SFT recipe under `activation_memory_mib=auto`, with rows whose length changes at every step.

Most of the GPU is filled first, so that the longer rows cannot keep everything.
"""

import math
import random
import sys

import torch
import triton

from benchmarks.harness import measure, turns
from benchmarks.harness.models import MODELS
from benchmarks.harness.recipes import with_recipe
from benchmarks.harness.rows import read_row

SHORTEST, LONGEST, WARM_UP, FREE_GIB = 512, 24576, 20, 28


def main() -> None:
    parser = measure.options_parser(__doc__)
    parser.add_argument("--steps", type=int, default=200)
    options = parser.parse_args()
    measure.require_gpu()
    turns.start(row := read_row("pip+us+keep=auto"))
    from benchmarks.harness.trainer import Trainer, packing_of

    sys.modules["mega_adapt"].configure(activation_memory_mib="auto")
    trainer = Trainer(with_recipe(MODELS["1.2B"], "sft")._replace(microbatch=LONGEST), row, LONGEST)
    compiled: list[str] = []
    triton.knobs.runtime.jit_post_compile_hook = lambda fn, **_: compiled.append(fn.name)
    whole, draw, steps = trainer.batches[0], random.Random(0), []
    for index in range(WARM_UP + options.steps):
        if index == 1:  # the optimizer has made its state
            torch.cuda.empty_cache()
            filler = torch.empty(
                torch.cuda.mem_get_info()[0] - FREE_GIB * 2**30, dtype=torch.uint8, device="cuda"
            )
        if index == WARM_UP:
            compiled.clear()
        tokens = round(math.exp(draw.uniform(math.log(SHORTEST), math.log(LONGEST))))
        trainer.batches, trainer.packings = (whole[:, : tokens + 1],), [packing_of(tokens, index)]
        torch.cuda.reset_peak_memory_stats()
        resting, (loss, _) = torch.cuda.memory_allocated(), trainer.step()
        assert math.isfinite(loss)
        steps.append((tokens, round((torch.cuda.max_memory_allocated() - resting) / 2**20)))
    measure.require_ran(":checkpoint")
    stats = torch.cuda.memory_stats()
    found = {
        "failed": stats["num_ooms"],
        "retried": stats["num_alloc_retries"],
        "compiled": compiled,
    }
    print(found, f"The largest of {len(steps)} steps took {max(mib for _, mib in steps)} MiB.")
    filled = round(filler.nbytes / 2**20)
    measure.save(
        options.out / "changing_rows.json", **found, filled_mib=filled, steps=steps[WARM_UP:]
    )


if __name__ == "__main__":
    main()
