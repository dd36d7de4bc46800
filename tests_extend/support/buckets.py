"""Buckets and DDP models whose gradients are known, their mean by hand, and what they send."""

import contextlib
import zlib
from typing import NamedTuple

import torch
import torch.distributed as dist
from mega_adapt.kernels.buckets import in_torch as bucket_torch
from mega_adapt.kernels.buckets import in_triton as bucket_triton
from megatron.core import parallel_state
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.distributed.param_and_grad_buffer import (
    _ParamAndGradBucket,
    _ParamAndGradBucketGroup,
)
from megatron.core.transformer import TransformerConfig
from torch.utils._python_dispatch import TorchDispatchMode

from tests_extend.harness.machine import DEVICE
from tests_extend.support.reference import counting

# At a bucket size of 100, the last two share a bucket and each of the others has its own.
SIZES = {"first": 2500, "second": 128, "third": 128, "fourth": 100, "small": 7}


def random_gradient(size, dtype, *seed):
    generator = torch.Generator().manual_seed(zlib.crc32(repr(seed).encode()))
    return torch.randn(size, generator=generator).to(DEVICE, dtype)


def assert_sum(actual, terms, scale):
    """Allows one rounding of the terms' magnitudes for each of them, in any order of summation."""
    terms = torch.stack(terms).double() * scale
    limits = torch.finfo(actual.dtype)
    bound = (len(terms) + 1) * limits.eps * (terms.abs().sum(0) / 2 + limits.smallest_normal)
    error = (actual.double() - terms.sum(0)).abs()
    assert (error <= bound).all(), f"off by up to {error.max()}"


def bucket_kernel_calls(kernels):
    module = {"torch": bucket_torch, "triton": bucket_triton}[kernels]
    return counting(module, ["scale_and_square", "sum_rows"])


def bare_group(*gradients, scale=1.0, ranks=None, **options):
    """A group of a bucket per tensor, built as callers of older releases build it."""
    ranks = ranks or dist.group.WORLD
    buckets = []
    for index, gradient in enumerate(gradients):
        parts = torch.empty_like(gradient).chunk(2)
        params = [torch.nn.Parameter(part) for part in parts]
        buckets.append(_ParamAndGradBucket(params, None, gradient, 0, len(gradient), scale, index))
    config = DistributedDataParallelConfig(**options)
    return _ParamAndGradBucketGroup(buckets, config, ranks, ranks.size())


class Known(torch.nn.Module):
    """Each weight's gradient is the tensor that `forward` gets under its name."""

    def __init__(self, dtype=torch.float32, experts=(), frozen=(), fp32=()):
        super().__init__()
        for name, size in SIZES.items():
            weight = random_gradient(size, torch.float32 if name in fp32 else dtype, name)
            weight = torch.nn.Parameter(weight, requires_grad=name not in frozen)
            weight.allreduce = name not in experts
            self.register_parameter(name, weight)

    def forward(self, gradients):
        weights = {name: getattr(self, name) for name in gradients}
        return sum((weights[name] * gradient).sum() for name, gradient in gradients.items())


def wrap(module, model_options=(), disable_bucketing=False, pg_collection=None, **options):
    config = TransformerConfig(
        num_layers=8,
        hidden_size=8,
        num_attention_heads=2,
        tensor_model_parallel_size=parallel_state.get_tensor_model_parallel_world_size(),
        pipeline_model_parallel_size=parallel_state.get_pipeline_model_parallel_world_size(),
        pipeline_dtype=torch.float32,
        **dict(model_options),
    )
    module.config = config
    options = {"bucket_size": 100, "check_for_nan_in_grad": True, **options}
    return DistributedDataParallel(
        config, DistributedDataParallelConfig(**options), module, disable_bucketing, pg_collection
    )


def gradients_for(ddp, *seed, rank=None):
    rank = dist.get_rank() if rank is None else rank
    return {
        name: random_gradient(weight.numel(), weight.dtype, name, rank, *seed)
        for name, weight in ddp.module.named_parameters()
    }


def backward(ddp, *microbatches):
    ddp.zero_grad_buffer()
    for gradients in microbatches:
        with contextlib.nullcontext() if gradients is microbatches[-1] else ddp.no_sync():
            ddp(gradients).backward()


def buffers_of(ddp):
    return ddp.buffers + ddp.expert_parallel_buffers


def own_part(bucket, ranks, sharded):
    """The part of a bucket that its reduction defines on this rank."""
    width = bucket.grad_data.numel() // ranks.size()
    return slice(width * ranks.rank(), width * (ranks.rank() + 1)) if sharded else slice(None)


def reduced(ddp, sharded=None):
    """This rank's part of every `grad_data`."""
    sharded = ddp.ddp_config.use_distributed_optimizer if sharded is None else sharded
    return [
        bucket.grad_data[own_part(bucket, buffer.data_parallel_group, sharded)].clone()
        for buffer in buffers_of(ddp)
        for bucket in buffer.buckets
    ]


def assert_mean(ddp, microbatches_of, sharded=None):
    """Compares every `grad_data` with the mean of `microbatches_of(rank)` over the replicas."""
    sharded = ddp.ddp_config.use_distributed_optimizer if sharded is None else sharded
    names = {weight: name for name, weight in ddp.module.named_parameters()}
    scale = 1 if ddp.config.calculate_per_token_loss else 1 / ddp.dp_cp_group.size()
    for buffer in buffers_of(ddp):
        replicas = ddp.dp_cp_group if buffer in ddp.buffers else ddp.expt_dp_group
        terms = []
        for rank in dist.get_process_group_ranks(replicas):
            for gradients in microbatches_of(rank):
                terms.append(torch.zeros_like(buffer.grad_data))
                for weight, (start, end, _) in buffer.param_index_map.items():
                    terms[-1][start:end] = gradients.get(names[weight], 0)
        for bucket in buffer.buckets:
            part = own_part(bucket, buffer.data_parallel_group, sharded)
            span = slice(bucket.offset, bucket.offset + bucket.grad_data.numel())
            assert_sum(bucket.grad_data[part], [term[span][part] for term in terms], scale)


class Collective(NamedTuple):
    name: str
    ranks: int
    elements: int


class Observed(TorchDispatchMode):
    """Lists the collectives, and counts the values that the host reads from tensors."""

    def __init__(self):
        super().__init__()
        self.collectives, self.reads, self.operators = [], 0, []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.operators.append(name := func.overloadpacket.__name__)
        if func.namespace == "c10d":
            group = next(arg for arg in args if isinstance(arg, torch.ScriptObject))
            tensors = args[0] if isinstance(args[0], list) else args[:1]
            ranks = dist.ProcessGroup.unbox(group).size()
            self.collectives.append(Collective(name, ranks, sum(t.numel() for t in tensors)))
        self.reads += name == "_local_scalar_dense"
        return func(*args, **(kwargs or {}))
