"""When the head is left to stock: something needs whole logits, or computes them its own way."""

import functools
import sys
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from ..._engine import PatchError
from ...ops._collectives import shard_of
from ...ops._packed import gather_texts
from .._megatron import bypass
from .._megatron.loss import chose_another_loss, is_observed, needs_stock_arithmetic

_TE_OPTIONS = {"cuda_graph_capturable"}  # what a model binds to Transformer Engine's loss

_agreed: weakref.WeakKeyDictionary[Any, str | None] = weakref.WeakKeyDictionary()


def stock_reason(
    model: Any, call: Mapping[str, Any], namespace: Mapping[str, Any], known: str | None = None
) -> str | None:
    """The same answer on each tensor-parallel rank.

    `namespace` is that of the model's module, and `known` is a reason that this rank has already.
    """
    if torch.compiler.is_compiling():
        return "the model is under torch.compile"
    mine = known or next(filter(None, _reasons(model, call, namespace)), None)
    group = model.pg_collection.tp
    if shard_of(group)[1] == 1:
        return mine
    if not is_capturing():
        reasons_of_all_ranks(model, mine)
    # The host cannot wait inside a CUDA graph, so there the last answer holds.
    agreed = _agreed.get(model, "a CUDA graph was captured before any ordinary call")
    if mine and not agreed:
        raise PatchError(f"The head cannot be captured, as {mine}. Run one ordinary step first.")
    return mine or (agreed and f"on some tensor-parallel rank, {agreed}")


def reasons_of_all_ranks(model: Any, mine: str | None) -> list[str]:
    """Every rank arrives: only the settings, the labels' shape and the config lead here.

    What can differ, such as a hook or an observer, is what the ranks tell each other.
    """
    reasons = gather_texts(mine or "", model.pg_collection.tp)
    _agreed[model] = next(filter(None, reasons), None)
    return reasons


def is_capturing() -> bool:
    return torch.cuda.is_available() and torch.cuda.is_current_stream_capturing()


def _reasons(model: Any, call: Mapping[str, Any], namespace: Mapping[str, Any]) -> Iterator[Any]:
    from megatron.core.tensor_parallel import ColumnParallelLinear

    layer: Any = getattr(model, "output_layer", None)
    config = model.config
    yield call.get("output_processor") is not None and "the call has its own output_processor"
    yield type(layer) is not ColumnParallelLinear and f"the output layer is {type(layer).__name__}"
    gathered = call.get("runtime_gather_output")
    yield (layer.gather_output if gathered is None else gathered) and "the logits are gathered"
    yield bypass.why_output_hooked(layer)
    yield layer.bias is not None and "the output layer has a bias"
    yield (layer.disable_grad_reduce or layer.explicit_expert_comm) and "gradients are not reduced"
    yield config.defer_embedding_wgrad_compute and "defer_embedding_wgrad_compute is on"
    yield getattr(layer, "gtp_remat_size", 1) > 1 and "the weight is sharded by gtp_remat"

    tied = model.share_embeddings_and_output_weights
    weight = model.shared_embedding_or_output_weight() if tied else layer.weight
    plain = type(weight) in (Tensor, torch.nn.Parameter) and not hasattr(weight, "__fsdp_param__")
    yield not plain and "the weight is quantised or under FSDP"
    logit_type = getattr(layer, "output_dtype", None)
    yield logit_type not in (None, weight.dtype) and f"the logits are {logit_type}"
    yield needs_stock_arithmetic(weight)
    yield getattr(config, "batch_invariant_tp_shards", None) and "batch_invariant_tp_shards is set"
    yield chose_another_loss(model)

    distilled = config.mtp_num_layers and getattr(config, "mtp_kl_loss_weight", 0) > 0
    yield distilled and "MTP's distillation reads the logits"
    yield config.config_logger_dir and "the config logger stores the logits"
    yield is_observed() and "a tensor observer reads the logits"
    # Each function that the logits would pass through.
    yield bypass.why_not(layer, "__call__", "forward")
    yield bypass.why_not(model, "_scale_logits", "compute_language_model_loss")
    if (home := sys.modules.get(namespace.get("__name__", ""))) is not None:
        yield bypass.why_not(home, "process_mtp_loss", deep=False)
    loss = getattr(model, "vocab_parallel_cross_entropy", None)
    if isinstance(loss, functools.partial) and loss.keywords.keys() == _TE_OPTIONS:
        loss = loss.func
    yield bypass.why_not_function(loss, "vocab_parallel_cross_entropy")
