"""ms-swift's whole `megatron sft` on Qwen3-0.6B's shape, with Transformer Engine and with us.

Run it in ms-swift's environment. Each row is a process, and they take their steps in turns.
"""

import importlib
import json
import multiprocessing
import multiprocessing.connection
import os
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch

from benchmarks.harness import measure, turns
from benchmarks.harness.rows import read_row
from benchmarks.training import corpus

SIZES = {"vocab_size": 151936, "hidden_size": 1024, "intermediate_size": 3072, "head_dim": 128}
SIZES |= {"num_hidden_layers": 28, "num_attention_heads": 16, "num_key_value_heads": 8}
SIZES |= {"max_position_embeddings": 40960, "tie_word_embeddings": True}
TOKENS, WARM_UP, FIRST_PORT = 16384, 5, 29640
FLAGS = """
    --model model --model_type qwen3 --template qwen3 --check_model false --dataset training.jsonl
    --add_version false --micro_batch_size 1 --global_batch_size 1 --packing true --lr 3e-4
    --dataloader_num_workers 0 --tuner_type full --logging_steps 1 --no_save_optim true
    --recompute_granularity full --recompute_method uniform --recompute_num_layers 1
    --attention_backend fused --apply_rope_fusion true --gradient_accumulation_fusion true
    --cross_entropy_loss_fusion true --cross_entropy_fusion_impl te --save_safetensors false
"""


def prepare(folder: Path, steps: int) -> None:
    """Each answer is a piece of text, of a log-normal length."""
    from benchmarks.harness import qwen  # in a row's process, ms-swift must import transformers

    qwen.save(folder / "model", **SIZES)
    text, draw = corpus.sources(TOKENS * steps).decode("ascii", "ignore"), random.Random(0)
    with (folder / "training.jsonl").open("w") as file:
        while text:
            length = min(round(draw.lognormvariate(7, 0.8)), TOKENS // 4)
            said, text = {"user": "Write code.", "assistant": text[:length]}, text[length:]
            messages = [{"role": role, "content": content} for role, content in said.items()]
            print(json.dumps({"messages": messages}), file=file)


def train(name: str, place: int, steps: int, folder: Path, batons: list[Any], ready: Any) -> None:
    os.chdir(folder)
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", LOCAL_WORLD_SIZE="1")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(FIRST_PORT + place))
    os.environ.update(HF_HUB_OFFLINE="1", MODELSCOPE_CACHE=str(folder / f"cache-{place}"))
    turns.choose_stack(read_row(name))
    run = importlib.import_module("swift.megatron").megatron_sft_main
    trainer = importlib.import_module("swift.megatron.trainers.base").BaseMegatronTrainer
    original, ms = trainer.train_step, list[float]()

    def train_step(*args: Any) -> Any:
        if len(ms) == WARM_UP:
            ready.wait()
        if is_timed := len(ms) >= WARM_UP:
            batons[place].acquire()
        torch.cuda.synchronize()
        started = time.perf_counter()
        result = original(*args)
        torch.cuda.synchronize()
        ms.append((time.perf_counter() - started) * 1000)
        if is_timed:
            batons[(place + 1) % len(batons)].release()
        if len(ms) == steps:
            ready.wait()  # or its checkpoint would be saved during the others' last steps
        return result

    trainer.train_step = train_step
    sizes = f"--train_iters {steps} --save_steps {steps} --max_length {TOKENS} --output_dir {place}"
    run([*FLAGS.split(), *sizes.split()])
    logged = map(json.loads, Path(str(place), "logging.jsonl").read_text().splitlines())
    found = {"ms": ms[WARM_UP:], "losses": [each["loss"] for each in logged if "loss" in each]}
    peak = {"peak_mib": round(torch.cuda.max_memory_allocated() / 2**20)}
    Path(f"{place}.json").write_text(json.dumps(found | peak | {"ran": turns.features_that_ran()}))


def compare(names: list[str], steps: int) -> dict[str, Any]:
    spawn = multiprocessing.get_context("spawn")
    batons, ready = [spawn.Semaphore(not i) for i in range(len(names))], spawn.Barrier(len(names))
    with tempfile.TemporaryDirectory() as path:
        prepare(folder := Path(path), steps)
        jobs = [
            spawn.Process(target=train, args=(name, place, steps, folder, batons, ready))
            for place, name in enumerate(names)
        ]
        for job in jobs:
            job.start()
        while running := [job.sentinel for job in jobs if job.is_alive()]:
            if any(job.exitcode for job in jobs):
                break
            multiprocessing.connection.wait(running)
        if any(job.exitcode for job in jobs):
            for job in jobs:
                job.kill()
            sys.exit("A row has failed, and the others would wait for it.")
        return {n: json.loads((folder / f"{i}.json").read_text()) for i, n in enumerate(names)}


def main() -> None:
    parser = measure.options_parser(__doc__)
    parser.add_argument("--rows", nargs="+", default=["te", "te+us", "pip+us"])
    parser.add_argument("--steps", type=int, default=30)
    options = parser.parse_args()
    measure.require_gpu()
    rows = compare(options.rows, options.steps)
    first = rows[options.rows[0]]
    for name, row in rows.items():
        row["speed"] = statistics.median(a / b for a, b in zip(first["ms"], row["ms"], strict=True))
        row["gap"] = max(abs(a - b) for a, b in zip(first["losses"], row["losses"], strict=True))
        print(f"{name}: {row['speed']:.3f} x, losses within {row['gap']:.4f}, ran {row['ran']}")
    measure.save(options.out / "swift_sft.json", rows=rows)


if __name__ == "__main__":
    main()
