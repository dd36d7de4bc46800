"""Runs a trainer's module, and saves what its model holds and computes after the last step.

observer.py FILE STEPS MODULE ARGS
"""

import runpy
import sys

import mega_adapt
import torch

TOKENS = torch.arange(64).view(2, 32) * 7 % 256
models, results = [], []


def noting_the_model(original):
    def __init__(self, *args, **kwargs):
        original(self, *args, **kwargs)
        models.append(self)

    return __init__


def observing(original):
    def step(self, *args, **kwargs):
        results.append(original(self, *args, **kwargs))
        if len(results) == int(steps):
            observe(models[-1])
        return results[-1]

    return step


def observe(ddp):
    status, tokens = mega_adapt.status(), TOKENS.cuda()
    positions = torch.arange(32).expand(2, 32).cuda()
    with torch.no_grad():
        logits = ddp(tokens, positions, None, runtime_gather_output=True)
    if torch.distributed.get_rank() == 0:
        seen = {"tokens": TOKENS, "logits": logits.float().cpu()}
        seen["trained"] = [name for name, each in ddp.named_parameters() if each.requires_grad]
        seen["ran"] = [row.target.partition(":")[2] for row in status if row.ran]
        seen["reasons"] = "\n".join(row.reason for row in status)
        torch.save(seen | {"status": str(status)}, path)


if __name__ == "__main__":
    path, steps, module, *sys.argv[1:] = sys.argv[1:]
    ddp = "megatron.core.distributed.distributed_data_parallel:DistributedDataParallel"
    mega_adapt.register_patch(f"{ddp}.__init__", noting_the_model)
    mega_adapt.register_patch("megatron.core.optimizer.optimizer:ChainedOptimizer.step", observing)
    runpy.run_module(module, run_name="__main__", alter_sys=True)
