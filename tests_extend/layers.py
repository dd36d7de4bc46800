"""Two transformer layers in a real GPTModel, run with our kernels and as stock."""

import collections
import contextlib
import importlib
import warnings
from unittest import mock

import mega_adapt
import torch
from megatron.core import parallel_state
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
from megatron.core.transformer import TransformerConfig

from tests_extend.machine import DEVICE, ON_GPU

LLAMA = {
    "normalization": "RMSNorm",
    "gated_linear_unit": True,
    "activation_func": torch.nn.functional.silu,
    "add_bias_linear": False,
    "bias_activation_fusion": True,
    "bias_dropout_fusion": True,
}
KERNELS = {
    "norm": ("norm", "norm_backward"),
    "activation": ("activate", "activate_backward"),
    "rope": ("split_qkv", "join_qkv", "rotate", "packed_positions"),
}
LENGTH, BATCH, HIDDEN, FFN, VOCABULARY = 8, 3, 32, 40, 64


def model_of(te_spec=False, rotary_percent=1.0, **options):
    """A Llama, unless the options say otherwise. No two weights are alike, nor is any 1 or 0."""
    config = TransformerConfig(
        num_layers=2,
        hidden_size=HIDDEN,
        ffn_hidden_size=FFN,
        num_attention_heads=4,
        tensor_model_parallel_size=parallel_state.get_tensor_model_parallel_world_size(),
        use_cpu_initialization=True,
        init_method_std=0.2,
        attention_dropout=0.0,
        **{"num_query_groups": 2, "hidden_dropout": 0.0} | LLAMA | options,
    )
    torch.manual_seed(0)
    with warnings.catch_warnings(action="ignore"):
        model = GPTModel(
            config,
            get_gpt_decoder_block_spec(config, te_spec),
            VOCABULARY,
            LENGTH,
            position_embedding_type="rope",
            rotary_percent=rotary_percent,
        )
    for weight in model.parameters():
        if weight.dim() == 1:
            weight.data += torch.randn_like(weight) / 4
    return model.to(DEVICE)


def logits_of(model, **inputs):
    tokens = torch.randint(VOCABULARY, (BATCH, LENGTH), generator=torch.Generator().manual_seed(1))
    return model(tokens.to(DEVICE), None, None, **inputs)


def results_of(model, forward=logits_of):
    """The logits and each gradient, by name."""
    model.zero_grad()
    logits = forward(model)
    logits.sin().sum().backward()
    gradients = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    return {"logits": logits.detach(), **gradients}


def assert_same(found, wanted, case="", tolerance=2e-5):
    assert found.keys() == wanted.keys(), case
    for name, expected in wanted.items():
        error = (found[name] - expected).norm() / expected.norm().clamp(min=1e-2)
        assert error <= tolerance, f"{case}: {name} is off by {error:.2g}"


@contextlib.contextmanager
def kernel_calls(kind="triton" if ON_GPU else "torch"):
    """Counts what the layers call, and not what a twin calls in its turn."""
    depth, calls = [0], collections.Counter()

    def counted(name, function):
        def call(*args, **options):
            calls[name] += not depth[0]
            depth[0] += 1
            try:
                return function(*args, **options)
            finally:
                depth[0] -= 1

        return call

    with contextlib.ExitStack() as stack:
        for family, names in KERNELS.items():
            kernels = importlib.import_module(f"mega_adapt.kernels.{family}.in_{kind}")
            counters = {name: counted(name, getattr(kernels, name)) for name in names}
            stack.enter_context(mock.patch.multiple(kernels, **counters))
        yield calls


def check(model, case="", forward=logits_of):
    """Compares with stock, and returns how often each kernel ran."""
    with mega_adapt.stock(), kernel_calls() as calls:
        wanted = results_of(model, forward)
    assert not calls.total(), case
    with kernel_calls() as calls:
        assert_same(results_of(model, forward), wanted, case)
    return calls
