"""torchrun restarts a job whose rank died. Its store still holds what the dead job wrote."""

import pytest

from tests_extend.harness.processes import HERE, TORCHRUN, python, write_files

JOB = """
    import datetime, os, time
    import mega_adapt
    import torch.distributed as dist
    from tests_extend import commons
    from tests_extend.harness import sharing
    from tests_extend.support import buckets

    # As NCCL does. Otherwise gloo itself may dial an address that the dead job left in the store.
    os.environ["TORCH_GLOO_LAZY_INIT"] = "1"
    sharing.share_a_gpu()
    dist.init_process_group("nccl", timeout=datetime.timedelta(seconds=120))
    attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
    if attempt == "0" and dist.get_rank() == 0:
        open("ahead", "w").close()
    elif attempt == "0":
        while not os.path.exists("ahead"):
            time.sleep(0.1)
        time.sleep(2)  # rank 0 runs on, until it waits for this one
        os._exit(1)

    commons.initialize_model_parallel()
    ddp = buckets.wrap(buckets.Known(), overlap_grad_reduce=True)
    for step in range(3):
        buckets.backward(ddp, buckets.gradients_for(ddp, step))
        ddp.finish_grad_sync()
        buckets.assert_mean(ddp, lambda rank: [buckets.gradients_for(ddp, step, rank=rank)])
    assert any(row.ran for row in mega_adapt.status() if row.feature == "grad_buckets")
    print(f"trained in attempt {attempt}", flush=True)
    dist.barrier()
    dist.destroy_process_group()
"""


@pytest.mark.slow
def test_the_restart_trains_after_a_rank_died_early(tmp_path):
    write_files(tmp_path, {"job.py": JOB})
    result = python(*TORCHRUN, 2, "--max-restarts", 1, "job.py", cwd=tmp_path, hot=True, **HERE)
    assert result.stdout.count("trained in attempt 1") == 2
