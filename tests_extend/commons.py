"""Set-up that tests of Megatron share."""

from tests_extend.harness import machine

# isort: split
import mega_adapt
import torch
from mega_adapt._engine.process import PROCESS
from megatron.core import parallel_state, tensor_parallel
from torch.utils._pytree import tree_map_only


def initialize_model_parallel(*args, seed=1234, **kwargs):
    """Starts Megatron's groups afresh, with Megatron's arguments, and seeds its generators."""
    if parallel_state.is_initialized() and not machine.ON_GPU:
        torch.distributed.barrier()  # a gloo peer may still be connecting to the old groups
    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(*args, **kwargs)
    torch.manual_seed(seed)
    tensor_parallel.model_parallel_cuda_manual_seed(seed)


def status_of(name, feature=None):
    """The status row of our patch on this function or method."""
    (row,) = (
        row
        for row in mega_adapt.status()
        if row.target.replace(":", ".").endswith(f".{name}")
        and (row.feature == feature if feature else row.feature != "user")
    )
    return row


def as_arrays(value):
    """For what ranks return. A tensor would travel as a handle to its rank's memory."""
    return tree_map_only(torch.Tensor, lambda tensor: tensor.detach().cpu().numpy(), value)


def forget_what_ran():
    """Clears the status, for a process that runs several cases. Between tests, ranks do so."""
    for record in PROCESS.records:
        record.ran, record.reasons = False, []
        record.tally.clear()
