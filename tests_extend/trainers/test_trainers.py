"""Each trainer runs whole, in an environment that holds only what the README installs for it.

`make trainers` builds those environments, and runs this.
"""

import itertools
import os
import re
import socket
import subprocess
from pathlib import Path

import peft
import pytest
import torch
import transformers

from tests_extend.harness.machine import ROOT
from tests_extend.harness.processes import HERE, TORCHRUN
from tests_extend.trainers import tiny_qwen
from tests_extend.trainers.commands import STEPS, Bridge, Job, Swift, Verl

FOLDER = Path(__file__).parent
JOBS = {
    f"{'moe' if moe else 'dense'}-{'lora' if lora else 'full'}": Job(moe, lora)
    for moe, lora in itertools.product((False, True), repeat=2)
}
_AWARE = {"use_precision_aware_optimizer": "true"}
OPTIMIZERS = {
    "bf16-moments": Job(
        False, False, _AWARE | {"exp_avg_dtype": "bf16", "exp_avg_sq_dtype": "bf16"}
    ),
    "offloaded": Job(
        True, False, _AWARE | {"optimizer_cpu_offload": "true", "optimizer_offload_fraction": 0.6}
    ),
}


def run(trainer, folder, *arguments, **variables):
    programs = ROOT / f".venv-{trainer.name}" / "bin"
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(folder), "MODELSCOPE_CACHE": str(folder)}
    paths = {"PATH": f"{programs}{os.pathsep}{os.environ['PATH']}", "MASTER_PORT": port}
    result = subprocess.run(
        [programs / "python", *map(str, arguments)],
        cwd=folder,
        env=os.environ | HERE | offline | paths | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=600,
    )
    assert not result.returncode, result.stdout
    return result.stdout


def loaded(folder, base=None):
    if (folder / "adapter_config.json").exists():
        return peft.PeftModel.from_pretrained(loaded(base), folder).merge_and_unload()
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def adapted_layers(trained):
    """Each trained parameter's layer. One that is no adapter's stays whole."""
    return {re.sub(r".*layers\.(.*)\.(adapter|lora_[AB])\..*", r"\1", name) for name in trained}


@pytest.mark.slow_but("ms-swift-dense-lora")
@pytest.mark.parametrize("job", JOBS.values(), ids=JOBS)
@pytest.mark.parametrize("trainer", [Swift(), Bridge(), Verl()], ids=lambda each: each.name)
def test_it_trains_saves_resumes_and_exports(trainer, job, tmp_path):
    check(trainer, job, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("job", OPTIMIZERS.values(), ids=OPTIMIZERS)
@pytest.mark.parametrize("trainer", [Swift(), Verl()], ids=lambda each: each.name)
def test_it_does_so_with_the_optimizers_of_rl_recipes(trainer, job, tmp_path):
    check(trainer, job, tmp_path)


def check(trainer, job, tmp_path):
    tiny_qwen.save(tmp_path, job.moe)
    first, second = tmp_path / "unbroken", tmp_path / "resumed"
    command, variables = trainer.as_a_user()
    observer = *TORCHRUN, 2, FOLDER / "observer.py", "seen.pt", STEPS, trainer.module
    log = run(
        trainer, tmp_path, *observer, *trainer.flags(job, first), PYTHONPATH=str(ROOT), **variables
    )
    seen = torch.load(tmp_path / "seen.pt")
    print(seen["status"])
    ran = log.partition("mega_adapt after 3 steps")[2].splitlines()[1].replace(",", "").split()
    assert {"grad_buckets", "attention", "optimizer", "layers"} <= set(ran)
    assert ("lora" in ran) == job.lora
    assert "not installed. Falling back" not in log
    lost = re.findall(
        r"(?:stock used|stock's update used|own routing is used|not reused): [^;\n]*",
        seen["reasons"],
    )
    assert lost == []
    entrances = {"TransformerLayer._forward_attention", "Attention.forward"}
    assert entrances & set(seen["ran"])
    assert ("MoELayer.forward" in seen["ran"]) == job.moe

    exported = loaded(trainer.export(job, first), tmp_path / "model")
    with torch.no_grad():
        after, before = (m(seen["tokens"]).logits for m in (exported, loaded(tmp_path / "model")))
    # By the median, since rounding may send a few tokens to another expert.
    error, change = ((seen["logits"] - each).norm(dim=-1).median() for each in (after, before))
    print(f"The logits are off by {error:.3g}, and training moved them by {change:.3g}.")
    assert error < 0.03 * after.norm(dim=-1).median()
    assert error < change / 4

    if job.lora:
        mlp = "mlp.experts" if job.moe else "mlp"
        linears = "self_attention.linear_qkv", "self_attention.linear_proj"
        linears += f"{mlp}.linear_fc1", f"{mlp}.linear_fc2"
        wanted = {f"{layer}.{linear}" for layer in (0, 1) for linear in linears}
        assert adapted_layers(seen["trained"]) == wanted

    flags = *trainer.flags(job, second), *trainer.resuming(job, first, second)
    log = run(trainer, tmp_path, *command, *flags, **variables)
    assert "on all 2 ranks" in log
    resumed = loaded(trainer.export(job, second), tmp_path / "model")
    torch.testing.assert_close(resumed.state_dict(), exported.state_dict(), rtol=0, atol=0)


@pytest.mark.slow
def test_bridges_vision_blocks_hold_the_checkpoint_that_they_call_under_fp8(tmp_path):
    module = "megatron.bridge.models.qwen_vl.modelling_qwen3_vl.transformer_block"
    code = f"import mega_adapt, {module} as block; assert callable(block.te_checkpoint)"
    run(Bridge, tmp_path, "-c", code)
