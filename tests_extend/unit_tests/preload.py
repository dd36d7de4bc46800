"""Imported once by the process that ranks are forked from, so that each starts at once."""

import importlib

from tests_extend import machine

importlib.import_module("torch._dynamo")
if not machine.ON_GPU:  # with a GPU, Megatron's optional packages may initialise CUDA at import
    importlib.import_module("tests_extend.models")
