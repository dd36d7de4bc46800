"""The trainers' adapters, where this megatron-core can import them."""

import pytest

from benchmarks.harness import lora


def require_adapters(*forms):
    try:
        for form in forms:
            lora.adapter_module(form)
    except ImportError as error:
        pytest.skip(f"the trainers' adapters do not import: {error}", allow_module_level=True)
