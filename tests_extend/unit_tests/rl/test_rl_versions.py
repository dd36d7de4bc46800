"""The frameworks' next releases, made by editing a copy of the installed verl."""

import ast
import shutil
import sys
from pathlib import Path
from unittest import mock

import mega_adapt
import pytest
import torch.distributed as dist
from mega_adapt._engine import fingerprint, lookup
from mega_adapt.patches.rl import RL

from tests_extend.commons import initialize_model_parallel
from tests_extend.harness.launcher import run_on_ranks
from tests_extend.harness.processes import HERE, python, run_code

pytestmark = pytest.mark.skipif(not lookup.find_spec("verl"), reason="verl is not installed")

LOSSES = "utils/megatron/tensor_parallel.py"
KERNELS = "utils/kernel/kernels.py"
ENGINE = "workers/engine/megatron/transformer_impl.py"
LOG_PROBS, ENTROPY = "vocab_parallel_log_probs_from_logits", "vocab_parallel_entropy"
CHUNKED, HEAD = f"{ENTROPY}_with_chunking", "linear_cross_entropy"
PROCESSOR = "MegatronEngineWithLMHead._lm_head_logits_processor"

# The file, its old and new text, and the patches that must then step aside.
EDITS = {
    "sign": (LOSSES, "return -tensor_parallel.", "return tensor_parallel.", {LOG_PROBS, PROCESSOR}),
    "parameter": (
        LOSSES,
        "chunk_size: int = 2048",
        "chunk_size=2048, bits=0",
        {CHUNKED, PROCESSOR},
    ),
    "gradient": (LOSSES, "logits.mul_(-1)", "logits.mul_(-2)", {ENTROPY, CHUNKED, PROCESSOR}),
    "other file": (KERNELS, "return d_hidden, d_weight", "return d_hidden / 2, d_weight", {HEAD}),
    "constant": (ENGINE, "<= 0] = 1e-8", "<= 0] = 1.0", {PROCESSOR}),
    "renamed": (LOSSES, f"def {ENTROPY}(", "def shannon(", {ENTROPY, PROCESSOR}),
    "docstring": (LOSSES, "Compute entropy when", "The entropy when", set()),
    "annotation": (LOSSES, "(logits, labels):", "(logits: int, labels) -> int:", set()),
    "message": (ENGINE, "temperature tensor must be positive", "too cold", set()),
    "neighbour": (LOSSES, "sum_exp.pow(2)", "sum_exp.square()", set()),
}


@pytest.fixture(scope="module")
def verl_copy(tmp_path_factory):
    folder = tmp_path_factory.mktemp("release") / "verl"
    return shutil.copytree(Path(lookup.find_spec("verl").origin).parent, folder)


def edit(package, file, old, new):
    text = (package / file).read_text()
    assert text.count(old) == 1
    (package / file).write_text(text.replace(old, new))
    return text


@pytest.mark.parametrize("change", [*EDITS, "layout"])
def test_a_fingerprint_sees_changes_of_meaning_and_no_others(verl_copy, monkeypatch, change):
    if change == "layout":
        file, text, due = LOSSES, (verl_copy / LOSSES).read_text(), set()
        (verl_copy / file).write_text(ast.unparse(ast.parse(text)))
    else:
        file, old, new, due = EDITS[change]
        text = edit(verl_copy, file, old, new)
    monkeypatch.syspath_prepend(verl_copy.parent)
    monkeypatch.setattr(fingerprint, "fingerprint", fingerprint.fingerprint.__wrapped__)
    patches = [patch for patch in RL.patches if patch.homes[0].startswith("verl.")]
    found = {patch.name for patch in patches if fingerprint.mismatch(patch, patch.homes[0])}
    (verl_copy / file).write_text(text)
    assert found == due


def test_a_changed_or_moved_target_is_left_alone_and_the_rest_apply(verl_copy, tmp_path):
    release = shutil.copytree(verl_copy, tmp_path / "verl")
    edit(release, *EDITS["sign"][:3])
    (release / "utils/kernel/linear_cross_entropy.py").rename(release / "utils/kernel/head.py")
    code = f"""
        import sys
        from verl.utils.megatron.tensor_parallel import {ENTROPY}, {LOG_PROBS}
        mega_adapt = sys.modules["mega_adapt"]  # which verl imported, halfway through its own
        import torch, torch.distributed as dist
        from megatron.core import parallel_state
        from tests_extend.harness.machine import DEVICE
        dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
        parallel_state.initialize_model_parallel()
        logits, labels = torch.zeros(1, 4, device=DEVICE), torch.tensor([0], device=DEVICE)
        assert {ENTROPY}(logits).item() == {LOG_PROBS}(logits, labels).item() > 0
        for row in mega_adapt.status():
            if row.feature == "rl":
                print(row.target.partition(":")[2], row.state, row.ran, row.reason)
    """
    result = run_code(code, path=[tmp_path], VERL_USE_EXTERNAL_MODULES="mega_adapt", **HERE)
    rows = dict(line.split(maxsplit=1) for line in result.stdout.splitlines())
    rows.pop("[Gloo]", None)  # torch 2.8 reports its connections
    assert len(rows) == 6  # none of another framework
    assert rows[ENTROPY].strip() == "active True"
    assert rows[LOG_PROBS].startswith("skipped False")
    assert "differs from the versions that we have checked" in rows[LOG_PROBS]
    assert "this version has none in verl.utils.kernel.linear_cross_entropy" in rows[HEAD]
    assert result.stderr.count("mega_adapt left ") == 1


def test_ranks_with_versions_that_we_treat_differently_all_get_an_error(verl_copy, tmp_path):
    edit(shutil.copytree(verl_copy, tmp_path / "verl"), *EDITS["sign"][:3])

    def start():
        with mock.patch.object(sys, "path", [str(tmp_path)] * dist.get_rank() + sys.path):
            fingerprint.fingerprint.cache_clear()
            with pytest.raises(mega_adapt.PatchError, match=f"rank 1: .*version of {LOG_PROBS}"):
                initialize_model_parallel(2)

    run_on_ranks(start, 2)


def test_a_process_without_a_framework_hears_nothing_of_it(tmp_path):
    (tmp_path / "slime.py").write_text("")  # a namesake
    code = """
        import sys, mega_adapt
        assert "rl" not in {row.feature for row in mega_adapt.status()}
        import slime
        assert not {"verl", "swift", "mega_adapt.patches.rl.serving"} & set(sys.modules)
    """
    result = run_code(code, path=[tmp_path])
    assert result.stdout + result.stderr == ""


@pytest.mark.slow
def test_the_status_command_reads_an_installed_framework(verl_copy, tmp_path):
    edit(shutil.copytree(verl_copy, tmp_path / "verl"), *EDITS["constant"][:3])
    result = python("-m", "mega_adapt", "status", path=[tmp_path], **HERE)
    assert f"{PROCESSOR} is left alone" in " ".join(result.stdout.split())
