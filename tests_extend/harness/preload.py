"""Imported once by the process that ranks are forked from, so that each starts at once."""

import gc
import importlib

gc.disable()  # imports leave little garbage, and looking for it takes a fifth of their time
machine = importlib.import_module("tests_extend.harness.machine")
importlib.import_module("torch._dynamo")
if not machine.ON_GPU:  # with a GPU, Megatron's optional packages may initialise CUDA at import
    importlib.import_module("tests_extend.harness.clean_state")
gc.freeze()
gc.enable()
