"""When the head is left to stock: something needs whole logits, or computes them its own way."""

import functools
import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from ..._engine.owner import is_megatrons
from ..losses import chose_another_loss
from ..losses.calls import head_has_forward_hook, needs_stock_arithmetic

_LOSSES = (
    "vocab_parallel_cross_entropy",
    "fused_vocab_parallel_cross_entropy",
    "te_parallel_cross_entropy",
)
_TE_OPTIONS = {"cuda_graph_capturable"}  # what a model binds to Transformer Engine's loss
_OBSERVED = ("output_logits", "mtp_logits")


def stock_reason(model: Any, call: Mapping[str, Any], namespace: Mapping[str, Any]) -> str | None:
    """`namespace` holds the globals of the model's module. Ranks set up alike answer alike."""
    if torch.compiler.is_compiling():
        return "the model is under torch.compile"
    return next(filter(None, _reasons(model, call, namespace)), None)


def _reasons(model: Any, call: Mapping[str, Any], namespace: Mapping[str, Any]) -> Iterator[Any]:
    from megatron.core.tensor_parallel import ColumnParallelLinear

    layer, config = model.output_layer, model.config
    yield call.get("output_processor") is not None and "the call has its own output_processor"
    yield type(layer) is not ColumnParallelLinear and f"the output layer is {type(layer).__name__}"
    gathered = call.get("runtime_gather_output")
    yield (layer.gather_output if gathered is None else gathered) and "the logits are gathered"
    yield head_has_forward_hook(model) and "the output layer has a forward hook"
    hooked = layer._backward_hooks or layer._backward_pre_hooks
    yield hooked and "the output layer has a backward hook"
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
    yield _is_observed() and "a tensor observer reads the logits"
    for name, function in _steps_skipped(model, namespace):
        yield function is not None and not is_megatrons(function) and f"{name} was replaced"


def _is_observed() -> bool:
    import megatron.core

    observation = getattr(megatron.core, "tensor_observation", None)
    return observation is not None and any(map(observation.is_observing_tensor, _OBSERVED))


def _steps_skipped(model: Any, namespace: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Each function that the logits would pass through."""
    from megatron.core import tensor_parallel

    for name in "forward", "_forward_impl":
        yield f"the output layer's {name}", getattr(model.output_layer, name)
    yield "_scale_logits", getattr(model, "_scale_logits", None)
    yield "process_mtp_loss", namespace.get("process_mtp_loss")
    yield _LOSSES[0], tensor_parallel.vocab_parallel_cross_entropy
    for name in "compute_language_model_loss", _LOSSES[0]:
        if caller := getattr(model, name, None):
            if isinstance(caller, functools.partial) and caller.keywords.keys() == _TE_OPTIONS:
                caller = caller.func
            yield name, caller
            names = inspect.unwrap(caller).__globals__
            yield from ((loss, names.get(loss)) for loss in _LOSSES)
