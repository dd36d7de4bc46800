"""Saves each kind of optimizer checkpoint, or resumes from everyone's: `JOB WHO TASK FOLDER`.

WHO is a side and a stack, as in `stock-te` or `ours-pip`. What went wrong is written to WHO.json.
"""

import json
import os
import sys
import traceback
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.checkpoint import CheckpointException

WHO, TASK, FOLDER = sys.argv[1], sys.argv[2], Path(sys.argv[3])
if WHO.endswith("pip"):
    sys.modules.update(dict.fromkeys(["transformer_engine", "apex", "amp_C"]))
if WHO.startswith("ours") or "MEGA_ADAPT_CPU" in os.environ:
    import mega_adapt

from megatron.core import parallel_state, tensor_parallel  # noqa: E402

from tests_extend.support.optimizers import FORMATS, FORMS, Run  # noqa: E402


def new_run(name, saver):
    if name in FORMS:
        return Run(model={"te_spec": True}, **FORMS[name]), "dp_reshardable"
    distributed, sharding = FORMATS[name]
    # Stock without Transformer Engine has only the local spec. Most formats store parameters by
    # their order, and so need the same spec on both sides.
    by_order = sharding not in (None, "fully_reshardable")
    local = WHO == "stock-pip" or (by_order and (saver == "stock-pip" or not distributed))
    return Run(distributed=distributed, model={"te_spec": not local}), sharding


def save(name):
    run, sharding = new_run(name, WHO)
    run.train(2).save(FOLDER / WHO / name, sharding)


def resume(folder):
    run, sharding = new_run(folder.name, folder.parent.name)
    run.load(folder, sharding).train(3)


def failure_of(task, *arguments):
    try:
        task(*arguments)
    except (Exception, CheckpointException):
        return traceback.format_exc()
    return None


def main():
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    parallel_state.initialize_model_parallel()
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    if TASK == "save":
        for name in *FORMATS, *(() if WHO == "stock-pip" else FORMS):
            save(name)
        for dtype in torch.bfloat16, torch.float16:
            Run(dtype, model={"num_layers": 1}).train(100)
    else:
        found = {f"{f.parent.name} {f.name}": failure_of(resume, f) for f in FOLDER.glob("*/*")}
        (FOLDER / f"{WHO}.json").write_text(json.dumps(found))
    inner = type(Run().members[0].optimizer)
    assert inner.__module__.startswith("transformer_engine" if WHO.endswith("te") else "torch")
    if WHO.startswith("ours"):
        (row,) = (
            row for row in mega_adapt.status() if row.target.endswith("ChainedOptimizer.step")
        )
        assert (row.ran, row.reason) == (True, "")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
