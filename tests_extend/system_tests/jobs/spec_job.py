"""Saves models, then goes on from the checkpoints of another job: `JOB FOLDER SIDE PEER NAME...`.

The sides are `ours` and `stock`, which find no Transformer Engine, and `te`. Only ours has our
features. The two jobs run at the same time.
"""

import os
import sys
import time
import traceback
from pathlib import Path

import torch
import torch.distributed as dist

from benchmarks.harness import apex_wgrad
from tests_extend.harness.sharing import share_a_gpu

FOLDER, SIDE, PEER, *NAMES = Path(sys.argv[1]), *sys.argv[2:]
if SIDE == "te":
    apex_wgrad.provide()
else:
    sys.modules["transformer_engine"] = None
if SIDE == "ours" or "MEGA_ADAPT_CPU" in os.environ:
    import mega_adapt

    mega_adapt.configure(disable="" if SIDE == "ours" else "all")

from megatron.core import optimizer  # noqa: E402

from tests_extend.support import spec_models  # noqa: E402

# What Megatron takes a parameter without the mark to have.
MARKS = {"tensor_model_parallel": False, "sequence_parallel": False, "allreduce": True}


def build(name, seed):
    changes = {} if SIDE == "te" else {"fp8_param": False}
    config = spec_models.config_of(name, SIDE != "stock", SIDE != "stock", **changes)
    model = spec_models.build(config, seed)
    if SIDE == "stock":
        for layer in model.module.decoder.layers:
            if hasattr(layer.mlp, "experts"):  # as docs/without_te.md says
                keys = layer.submodules_config.sharded_state_dict_keys_map
                keys.pop("pre_mlp_layernorm.", None)
    return model


def adam(model, name):
    if model.config.bf16 and name != "fp8-parameters":  # whose buffers Megatron lays out otherwise
        options = {"bf16": True, "params_dtype": torch.bfloat16, "use_distributed_optimizer": True}
        rate = 3e-4 if model.config.fp8 else 3e-3  # near a loss of 0, its rounding would dominate
        config = optimizer.OptimizerConfig(lr=rate, **options)
        return optimizer.get_megatron_optimizer(config, [model])


def weights_of(model):
    named = model.module.named_parameters()
    return {spec_models.local_name(name): it.detach().float().cpu().clone() for name, it in named}


def described(model):
    """Everything that a weight converter or Megatron's optimizer reads."""
    weights = dict(model.module.named_parameters())
    return {
        "weights": weights_of(model),
        "types": {name: str(weight.dtype) for name, weight in weights.items()},
        "marks": {
            name: [bool(getattr(weight, *mark)) for mark in MARKS.items()]
            for name, weight in weights.items()
        },
        "state": list(model.module.state_dict()),
        "keys": {name: it.key for name, it in model.module.sharded_state_dict().items()},
    }


def go_on(model, stepper):
    """The next loss and gradients and, with an optimizer, the losses after two more steps."""
    weights, result = weights_of(model), spec_models.loss_and_gradients(model)
    later = []
    for _ in range(2 * bool(stepper)):
        stepper.step()
        later.append(spec_models.loss_and_gradients(model)[0])
    return {"held": weights, "next": result, "later": later}


def save(name):
    model = build(name, seed=1)
    description = described(model)
    spec_models.vary_norms_and_biases(model)
    stepper = adam(model, name)
    go_on(model, stepper)
    spec_models.save(FOLDER / SIDE / name, model, stepper)
    return description | go_on(model, stepper)


def resume(name):
    model = build(name, seed=2)
    stepper = adam(model, name)
    spec_models.load(FOLDER / PEER / name, model, stepper)
    return go_on(model, stepper)


def attempt(work, name):
    try:
        result = work(name)
    except Exception:  # it fails that model's test, and the others still get a result
        result = traceback.format_exc()
    torch.save(result, FOLDER / f"{SIDE}.{work.__name__}.{name}.{dist.get_rank()}")


def main():
    share_a_gpu()
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    dist.init_process_group("nccl")
    for name in NAMES:
        attempt(save, name)
        deadline = time.monotonic() + 200
        while not (FOLDER / f"{PEER}.save.{name}.0").exists():
            assert time.monotonic() < deadline, f"{PEER} did not save {name}"
            time.sleep(0.1)
        attempt(resume, name)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
