"""What Megatron's training loop does for `cuda_graph_impl="transformer_engine"`."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from megatron.core import num_microbatches_calculator
from megatron.core.transformer import cuda_graphs


def are_on(config: Any) -> bool:
    return config.cuda_graph_impl == "transformer_engine"


@contextlib.contextmanager
def stream_for_ddp(config: Any) -> Iterator[None]:
    """DDP's hooks remember their stream, and the default one cannot be captured."""
    with torch.cuda.stream(torch.cuda.Stream()) if are_on(config) else contextlib.nullcontext():
        torch.cuda.synchronize()
        yield
        torch.cuda.synchronize()


def capture(ddp: Any, optimizer: Any, sequence: int, rows: int, microbatches: int) -> Any:
    """Call it between two steps. Returns Megatron's helper, which can delete the graphs."""
    num_microbatches_calculator.reconfigure_num_microbatches_calculator(
        rank=0, global_batch_size=microbatches * rows, micro_batch_size=rows, data_parallel_size=1
    )
    helper = cuda_graphs.TECudaGraphHelper([ddp], ddp.config, sequence, rows, [optimizer])
    if gathers := ddp.ddp_config.overlap_param_gather:
        ddp.disable_forward_pre_hook(param_sync=False)
    helper.create_cudagraphs()
    assert helper.graphs_created()
    if gathers:
        ddp.enable_forward_pre_hook()
        helper.cuda_graph_set_manual_hooks()
    return helper
