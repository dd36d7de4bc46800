import pytest
import torch


@pytest.fixture(autouse=True)
def _one_thread():
    """The judge's tensors are tiny, and its threads would wait for cores that other ranks hold."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
