"""Two transformer layers in a real GPTModel, run with our kernels and as stock."""

import collections
import contextlib
import importlib
import warnings
from unittest import mock

import mega_adapt
import torch

from tests_extend.harness.machine import DEVICE, ON_GPU
from tests_extend.support.gpt import FUSED, LLAMA, running_sizes, tiny_config, tiny_gpt

KERNELS = {
    "norm": ("norm", "norm_backward"),
    "activation": ("activate", "activate_backward"),
    "rope": ("split_qkv", "join_qkv", "rotate", "packed_positions"),
}
LENGTH, BATCH, HIDDEN, FFN, VOCABULARY = 8, 3, 32, 40, 64


def model_of(te_spec=False, rotary_percent=1.0, **options):
    """A Llama, unless the options say otherwise. No two weights are alike, nor is any 1 or 0."""
    sizes = {"hidden_size": HIDDEN, "ffn_hidden_size": FFN, "num_attention_heads": 4}
    options = {"num_query_groups": 2} | LLAMA | FUSED | running_sizes("tensor_model") | options
    config = tiny_config(num_layers=2, init_method_std=0.2, **sizes, **options)
    torch.manual_seed(0)
    with warnings.catch_warnings(action="ignore"):
        model = tiny_gpt(config, VOCABULARY, LENGTH, te_spec, rotary_percent=rotary_percent)
    for weight in model.parameters():
        if weight.dim() == 1:
            weight.data += torch.randn(weight.shape).to(DEVICE) / 4
    return model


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


def kept_for_backward(output):
    """The bytes that the graph holds, apart from the weights."""
    sizes, seen, nodes = {}, set(), [output.grad_fn]
    while nodes:
        if (node := nodes.pop()) is None or node in seen:
            continue
        seen.add(node)
        nodes += [earlier for earlier, _ in node.next_functions]
        saved = [getattr(node, name) for name in dir(node) if name.startswith("_saved_")]
        for tensor in *saved, *getattr(node, "saved_tensors", ()):
            if type(tensor) is torch.Tensor:
                sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
    return sum(sizes.values())
