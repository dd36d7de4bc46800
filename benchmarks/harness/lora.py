"""Frozen weights with an adapter on every linear layer of the blocks, as the trainers make them."""

import importlib
import importlib.util
import sys
from typing import Any

import torch
from torch import Tensor

FORMS = {
    "bridge": "Megatron-Bridge's, with one adapter for all experts",
    "bridge-each": "the same, with one for each expert",
    "bridge-fused": "the same on Transformer Engine's operation fuser",
    "swift": "ms-swift's, with one for each expert",
    "unknown": "a class that mega_adapt does not know",
}
_LINEARS = "linear_qkv", "linear_proj", "linear_fc1", "linear_fc2"
# Importing these would load every model and recipe of the trainer, and a hundred packages.
_PACKAGES = {
    "megatron": tuple(
        f"megatron.bridge{part}"
        for part in (
            "",
            ".training",
            ".training.utils",
            ".models",
            ".models.common",
            ".models.conversion",
        )
    ),
    "mcore_bridge": ("mcore_bridge", "mcore_bridge.tuners"),
}


def _import_alone(name: str) -> Any:
    for package in _PACKAGES[name.partition(".")[0]]:
        if package not in sys.modules and (spec := importlib.util.find_spec(package)):
            sys.modules[package] = importlib.util.module_from_spec(spec)
    return importlib.import_module(name)


def adapter_module(form: str) -> Any:
    swifts = form == "swift"
    return _import_alone("mcore_bridge.tuners.lora" if swifts else "megatron.bridge.peft.lora")


def adapt(gpt: Any, form: str, rank: int, dropout: float = 0.0, on_experts: bool = True) -> None:
    """Each adapter's scale is 2."""
    gpt.requires_grad_(False)
    for name, module in list(gpt.decoder.named_modules()):
        for child, linear in list(module.named_children()):
            if child in _LINEARS and (on_experts or ".experts" not in name):
                setattr(
                    module, child, _wrapped(linear, f"decoder.{name}", child, form, rank, dropout)
                )
    if gpt.pre_process:  # without it, stock recomputes nothing, and no adapter gets a gradient
        gpt.embedding.register_forward_hook(lambda _, __, output: output.requires_grad_())


def _wrapped(linear: Any, parent: str, name: str, form: str, rank: int, dropout: float) -> Any:
    if form == "unknown":
        return _Unknown(linear, rank)
    if form == "swift":
        if hasattr(linear, "num_gemms"):  # as ms-swift's loader does
            linear.is_expert = True
        wrapper = adapter_module(form).LoraParallelLinear
        return wrapper(linear, "default", r=rank, lora_alpha=2 * rank, lora_dropout=dropout)
    options = {"dim": rank, "alpha": 2 * rank, "dropout": dropout}
    options["share_expert_adapters"] = form != "bridge-each"
    options["use_transformer_engine_op_fuser"] = form == "bridge-fused"
    return adapter_module(form).LoRA(**options).transform(linear, name, parent)


class _Unknown(torch.nn.Module):
    """As in the trainers, the adapter of a layer with a norm in it reads that norm's output."""

    def __init__(self, linear: Any, rank: int) -> None:
        super().__init__()
        self.linear, self.has_norm = linear, hasattr(linear, "layer_norm_weight")
        if self.has_norm:
            linear.return_layernorm_output = True
        weight = linear.weight0 if hasattr(linear, "num_gemms") else linear.weight
        (outputs, inputs), like = weight.shape, {"device": weight.device, "dtype": weight.dtype}
        self.down = torch.nn.Linear(inputs, rank, bias=False, **like)
        self.up = torch.nn.Linear(rank, outputs, bias=False, **like)

    def forward(self, x: Tensor, *tokens_per_expert: Any) -> tuple[Tensor, None]:
        output, _ = self.linear(x, *tokens_per_expert)  # the models have no biases
        if self.has_norm:
            output, x = output
        return output + self.up(2 * self.down(x)), None
