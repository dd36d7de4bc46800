"""Checkpoints pass between Transformer Engine's spec as we serve it, stock, and the real thing.

Each side runs on two ranks in a job of its own, and only ours has our features.
"""

import functools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests_extend.harness.machine import HAS_TE, ROOT
from tests_extend.harness.processes import HERE, TORCHRUN, python
from tests_extend.support.spec_models import IN_FP8, MODELS, ON_STOCK, assert_alike

NEEDS_TE = pytest.mark.skipif(not HAS_TE, reason="needs Transformer Engine and a GPU")
NAMES = {"stock": ON_STOCK, "te": MODELS | IN_FP8}
CASES = [pytest.param("stock", name, marks=pytest.mark.slow) for name in ON_STOCK]
CASES += [pytest.param("te", name, marks=NEEDS_TE) for name in MODELS]
# Transformer Engine would round fp32 GEMMs to tf32. Compiling takes longer than the models do.
VARIABLES = {"TORCH_COMPILE_DISABLE": "1"}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    @functools.cache
    def run_beside(peer):
        folder = tmp_path_factory.mktemp(peer)
        command = *TORCHRUN, 2, ROOT / "tests_extend/system_tests/jobs/spec_job.py", folder

        def job(sides):
            python(*command, *sides, *NAMES[peer], **HERE, **VARIABLES)

        with ThreadPoolExecutor() as pool:
            list(pool.map(job, [("ours", peer), (peer, "ours")]))
        return folder

    def load(peer, side, work, name):
        """The result on each rank."""
        found = [torch.load(run_beside(peer) / f"{side}.{work}.{name}.{rank}") for rank in range(2)]
        for result in found:
            assert not isinstance(result, str), f"{side}: {result}"
        return found

    return load


@pytest.mark.parametrize(("peer", "name"), CASES)
def test_each_side_goes_on_from_the_others_checkpoint_as_that_did(results, peer, name):
    tolerance = 3e-3 if name == "bf16" else 1e-5
    for writer, reader in ("ours", peer), (peer, "ours"):
        pairs = results(peer, writer, "save", name), results(peer, reader, "resume", name)
        for saved, resumed in zip(*pairs, strict=True):
            print(f"{writer} to {reader}:", *(it["next"][0] for it in (saved, resumed)))
            torch.testing.assert_close(resumed["held"], saved["held"], rtol=0, atol=0)
            assert_alike(resumed["next"], saved["next"], tolerance, f"{writer} to {reader}")
            assert resumed["later"] == pytest.approx(saved["later"], rel=tolerance)


@NEEDS_TE
@pytest.mark.parametrize("name", MODELS)
def test_names_order_sharding_and_first_weights_are_transformer_engines(results, name):
    pairs = results("te", "ours", "save", name), results("te", "te", "save", name)
    for ours, theirs in zip(*pairs, strict=True):
        assert ours["state"] == theirs["state"]
        assert ours["keys"] == theirs["keys"]
        assert ours["types"] == theirs["types"]
        assert ours["marks"] == theirs["marks"]
        torch.testing.assert_close(ours["weights"], theirs["weights"], rtol=0, atol=0)


@NEEDS_TE
@pytest.mark.parametrize("name", IN_FP8)
@pytest.mark.parametrize(("writer", "reader"), [("te", "ours"), ("ours", "te")])
def test_checkpoints_pass_between_its_fp8_and_ours(results, writer, reader, name):
    pairs = results("te", writer, "save", name), results("te", reader, "resume", name)
    for saved, resumed in zip(*pairs, strict=True):
        if name == "fp8-parameters":  # one side holds them in 8 bits, and the file has 16
            for key, weight in saved["held"].items():
                gap = (resumed["held"][key] - weight).norm() / weight.norm()
                assert gap <= (2**-8 if writer == "te" else 2**-4), key
        else:
            torch.testing.assert_close(resumed["held"], saved["held"], rtol=0, atol=0)
        found, wanted = ([it["next"][0], *it["later"]] for it in (resumed, saved))
        print(f"errors of {name}, {writer} to {reader}: losses {found}, and unbroken {wanted}")
        assert found == pytest.approx(wanted, rel=0.02)
