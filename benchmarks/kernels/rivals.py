"""The losses to compare. Each maps [tokens, vocabulary] logits and labels to a loss per token."""

import functools
import importlib
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import mega_adapt
from megatron.core import parallel_state, tensor_parallel
from megatron.core.fusions.fused_cross_entropy import fused_vocab_parallel_cross_entropy
from torch import Tensor

OURS, STOCK = "mega_adapt", "stock"


class Rival(NamedTuple):
    loss: Callable[[Tensor, Tensor], Tensor]
    # Megatron's layout is [tokens, 1, vocabulary]. The view is made outside the timed call.
    batch_axis: bool = True


def _liger() -> Rival:
    module = importlib.import_module("liger_kernel.megatron.cross_entropy")
    group = parallel_state.get_tensor_model_parallel_group()
    return Rival(functools.partial(module.LigerMegatronCrossEntropy(), tp_group=group))


def _transformer_engine() -> Rival:
    module = importlib.import_module("transformer_engine.pytorch.cross_entropy")
    return Rival(functools.partial(module.parallel_cross_entropy, overwrite_input=True))


def _flash_attn() -> Rival:
    loss = importlib.import_module("flash_attn.ops.triton.cross_entropy").cross_entropy_loss
    return Rival(lambda x, y: loss(x, y, inplace_backward=True)[0], batch_axis=False)


def available(peer_folder: Path | None) -> dict[str, Rival]:
    group = parallel_state.get_tensor_model_parallel_group()
    plain = tensor_parallel.vocab_parallel_cross_entropy
    fused = fused_vocab_parallel_cross_entropy
    rivals = {
        STOCK: Rival(plain.__wrapped__),
        "stock, native fusion": Rival(functools.partial(fused.__wrapped__, tp_group=group)),
        "mega_adapt, keeping the logits": Rival(plain),
        OURS: Rival(functools.partial(mega_adapt.ops.cross_entropy, inplace_backward=True)),
    }
    if peer_folder:  # only now, or Megatron would take a partial Transformer Engine for the whole
        sys.path.append(str(peer_folder))
    peers = {"Liger": _liger, "Transformer Engine": _transformer_engine, "flash-attn": _flash_attn}
    for name, load in peers.items():
        try:
            rivals[name] = load()
        except ImportError as error:
            print(f"{name} is left out: {error}")
    return rivals
