"""Text to train on that every install has: torch's Python sources, with their documentation."""

import random
from pathlib import Path

import torch

# These sources have about 3.5. Reading no more than is needed keeps tokenizing short.
_BYTES_PER_TOKEN = 5


def sources(size: int) -> bytes:
    paths = sorted(Path(torch.__file__).parent.rglob("*.py"))
    random.Random(0).shuffle(paths)
    text = bytearray()
    for path in paths:
        if len(text) >= size:
            break
        text += path.read_bytes()
    return bytes(text)


def rows(count: int, length: int, vocabulary: int, file: Path | None = None) -> torch.Tensor:
    """Shuffled rows of `length` + 1 tokens. No label comes twice, so a loss is on unseen text."""
    from examples.train_gpt import tokenize  # it imports mega_adapt

    needed = count * length + 1
    text = file.read_bytes() if file else sources(needed * _BYTES_PER_TOKEN)
    tokens = tokenize(text, vocabulary)
    if len(tokens) < needed:
        raise ValueError(f"the text has {len(tokens):,} tokens, and this run needs {needed:,}")
    every = tokens.unfold(0, length + 1, length)
    return every[torch.randperm(len(every), generator=torch.Generator().manual_seed(0))[:count]]
