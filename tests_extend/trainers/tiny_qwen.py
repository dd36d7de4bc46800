"""A Hugging Face folder with a tiny Qwen3, dense or MoE, and conversations to train it on."""

import json
import random

import pandas as pd

from benchmarks.harness import qwen


def save_model(folder, moe):
    sizes = {"vocab_size": 512, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
    sizes |= {"max_position_embeddings": 256, "initializer_range": 0.1}
    if moe:
        sizes |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    qwen.save(folder, **sizes)


def conversations(count=32):
    draw = random.Random(0)
    for _ in range(count):
        word = "".join(draw.choices("abc", k=draw.randint(3, 20)))
        turns = {"user": f"Say {word} twice.", "assistant": f"{word} {word}"}
        yield [{"role": role, "content": content} for role, content in turns.items()]


def save(folder, moe):
    save_model(folder / "model", moe)
    rows = [{"messages": each} for each in conversations()]
    (folder / "training.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    pd.DataFrame(rows).to_parquet(folder / "training.parquet")
