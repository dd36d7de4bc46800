"""A Hugging Face folder with a tiny Qwen3, dense or MoE, and conversations to train it on."""

import json
import random

import pandas as pd
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<think>", "</think>"]
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def save_model(folder, moe):
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    by_byte = Tokenizer(models.BPE({letter: index for index, letter in enumerate(letters)}, []))
    by_byte.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    by_byte.decoder = decoders.ByteLevel()
    by_byte.add_special_tokens(SPECIAL)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=by_byte, eos_token=SPECIAL[2], pad_token=SPECIAL[0], chat_template=TEMPLATE
    )
    tokenizer.save_pretrained(folder)
    sizes = {"vocab_size": 512, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
    sizes |= {"max_position_embeddings": 256, "initializer_range": 0.1}
    sizes |= {"eos_token_id": tokenizer.eos_token_id, "pad_token_id": tokenizer.pad_token_id}
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    if moe:
        config = transformers.Qwen3MoeConfig(**sizes, **experts, norm_topk_prob=True)
    else:
        config = transformers.Qwen3Config(**sizes)
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).bfloat16().save_pretrained(folder)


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
