"""The longest single row that the 0.5B model trains on, on one GPU, without recomputation."""

import bisect
import gc

import torch

from benchmarks import measure
from benchmarks.trainer import MODELS, Setup, Trainer
from examples.train_gpt import initialize

LENGTHS = range(2048, 131072 + 1, 2048)
SETUPS = {
    "stock": Setup(disable="all"),
    "mega_adapt, head off": Setup(disable="head"),
    "mega_adapt": Setup(),
    "mega_adapt, head_memory_mib=1024": Setup(head_memory_mib=1024),
}


def runs_out_of_memory(trainer: Trainer, length: int) -> bool:
    gc.collect()
    torch.cuda.empty_cache()
    trainer.tokens = torch.randint(MODELS["0.5B"].vocabulary, (1, length + 1), device="cuda")
    try:
        trainer.step()
    except torch.OutOfMemoryError:
        return True
    return False


def main() -> None:
    parser = measure.options_parser(__doc__)
    options = parser.parse_args()
    measure.require_gpu()
    initialize(tp=1, pp=1, seed=0)
    trainer, longest = Trainer(MODELS["0.5B"], Setup()), {}
    runs_out_of_memory(trainer, LENGTHS[0])  # the optimizer makes its state
    for name, setup in SETUPS.items():
        trainer.switch(setup)
        fitting = bisect.bisect_left(LENGTHS, True, key=lambda n: runs_out_of_memory(trainer, n))
        longest[name] = fitting * LENGTHS.step
        print(f"{name:36}{longest[name]:8,} tokens", flush=True)
    measure.require_ran("GPTModel._postprocess")
    measure.save(options.out / "context.json", tokens=longest)
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
