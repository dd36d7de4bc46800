from tests_extend.commons import initialize_model_parallel, status_of

# isort: split
import torch
from megatron.core import tensor_parallel

from tests_extend.harness.machine import DEVICE
from tests_extend.unit_tests.common import DistributedTest


def dropped(x):
    with tensor_parallel.get_cuda_rng_tracker().fork():
        return torch.nn.functional.dropout(x)


class TestOneRank(DistributedTest):
    world_size, timeout = 1, 100

    def test_a_compiled_function_may_fork_a_random_stream(self):
        """On a GPU, stock waits for its own lock."""
        initialize_model_parallel()
        x, found = torch.ones(64, device=DEVICE), []
        for function in dropped, torch.compile(dropped, backend="eager"):
            tensor_parallel.model_parallel_cuda_manual_seed(0)
            found.append(torch.stack([function(x), function(x)]))
        assert torch.equal(*found)
        assert not torch.equal(*found[0])
        assert status_of("_set_cuda_rng_state", "upstream_fixes").state == "active"
