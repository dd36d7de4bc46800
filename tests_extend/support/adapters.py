"""The trainers' adapters, where this megatron-core can import them."""

import importlib

import pytest

from benchmarks.harness import lora


def require_adapters(*forms):
    try:
        for form in forms:
            lora.adapter_module(form)
            if form.startswith("bridge"):  # which it imports only as it adapts a layer
                importlib.import_module("megatron.bridge.models.common.nvfp4_grouped_linear")
    except ImportError as error:
        pytest.skip(f"the trainers' adapters do not import: {error}", allow_module_level=True)
