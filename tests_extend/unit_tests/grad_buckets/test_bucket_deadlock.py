"""With one work queue, an unused parameter can deadlock the GPUs. Every rank must hear why."""

import re

import pytest

from tests_extend.harness.processes import HERE, TORCHRUN, python

JOB = """
import time

from tests_extend.harness.machine import DEVICE, ON_GPU
from tests_extend.harness.sharing import share_a_gpu

import torch
import torch.distributed as dist
from mega_adapt.patches.grad_buckets import deadlock
from mega_adapt.patches.grad_buckets.reduction import reductions_of
from tests_extend.support.buckets import Known, assert_mean, backward, gradients_for, wrap
from tests_extend.commons import initialize_model_parallel

share_a_gpu()
dist.init_process_group("nccl")
rank = dist.get_rank()
torch.cuda.set_device(rank % max(1, torch.cuda.device_count()))
initialize_model_parallel()
deadlock.PATIENCE_SECONDS, deadlock.ROUND_SECONDS = 0.2, 0.5
ddp, experts = wrap(Known(), overlap_grad_reduce=True), dist.new_group()
is_blocked = False
if not ON_GPU:  # the host stands for the GPU, and runs what it is given in order
    torch.cuda.Stream.query = lambda self: not is_blocked


def exchange(_):
    global is_blocked
    is_blocked = True
    for reduction in [] if ON_GPU else reductions_of(ddp):
        for work in reduction.works:
            work.wait()
    dist.all_reduce(torch.ones(1, device=DEVICE), group=experts)
    is_blocked = False


def step(unused=None):
    gradients = {k: v for k, v in gradients_for(ddp).items() if k != unused}
    backward(ddp, gradients)
    ddp.finish_grad_sync()
    assert_mean(ddp, lambda rank: [gradients_for(ddp, rank=rank)])


# Rank 1 is slow in the middle of backward, while rank 0 has sent that bucket and waits.
slow = ddp.module.third.register_hook(lambda _: time.sleep(pause * rank))
for pause in 0, 0, 2.5:
    is_blocked = rank == 0
    step()
slow.remove()
print("a slow rank is no deadlock", flush=True)
ddp.module.first.register_hook(exchange)
step()
step("small" if rank else None)
"""


@pytest.mark.slow
def test_every_rank_is_told_the_parameter_and_a_slow_job_is_left_alone(tmp_path):
    (tmp_path / "job.py").write_text(JOB)
    one_queue = {"CUDA_DEVICE_MAX_CONNECTIONS": "1", **HERE}
    job = python(*TORCHRUN, 2, tmp_path / "job.py", fails=True, **one_queue)
    assert job.stdout.count("a slow rank is no deadlock") == 2, job.stderr
    told = r"stops rank (\d): the job is deadlocked. On rank 1, small got no gradient, while rank 0"
    assert sorted(re.findall(told, job.stderr)) == ["0", "1"], job.stderr
