import gc

import pytest

from tests_extend.harness.machine import ON_GPU


def pytest_addoption(parser):
    parser.addoption("--seeds", type=seeds, help="for test_parity.py, such as 17 or 0-299,512")


def seeds(text):
    spans = [[int(end) for end in part.split("-")] for part in text.replace(",", " ").split()]
    return [seed for span in spans for seed in range(span[0], span[-1] + 1)]


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(items):
    for item in items:
        marked = item.get_closest_marker("slow_when_interpreted")
        if marked and not ON_GPU and item.callspec.params["kernels"] == "triton":
            item.add_marker("slow")
        if (sample := item.get_closest_marker("slow_but")) and item.callspec.id not in sample.args:
            item.add_marker("slow")


def pytest_collection_finish():
    gc.freeze()  # or every full collection would go through all of torch and Megatron


@pytest.fixture(params=["triton"] if ON_GPU else ["torch", "triton"])
def kernels(request, monkeypatch):
    """Runs a test on the Triton kernels and, without a GPU, on their torch twins too."""
    interpreted = request.param == "triton" and not ON_GPU
    monkeypatch.setenv("TRITON_INTERPRET", "1" if interpreted else "0")
    return request.param
