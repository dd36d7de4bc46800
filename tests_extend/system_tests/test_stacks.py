"""Three training steps on two ranks, whose errors against float64 are within twice stock's.

Stock trains in a job that never imports us. With Transformer Engine and a GPU, the model has its
layers, its fusions and its loss.
"""

import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests_extend.harness.machine import HAS_TE, ROOT
from tests_extend.harness.processes import HERE, TORCHRUN, python
from tests_extend.system_tests.jobs.scenarios import ADAM, MODEL, SCENARIOS, settings_of
from tests_extend.system_tests.parity.judge import Judge, report
from tests_extend.system_tests.parity.model import Architecture
from tests_extend.system_tests.parity.recording import unsplit

# What stock can train without it.
ON_PIP = ["data-parallel", "uneven-pipeline-with-noop-layers", "expert-parallel", "recomputation"]
MARKS = {
    "te": [pytest.mark.skipif(not HAS_TE, reason="needs Transformer Engine and a GPU")],
    "pip": [pytest.mark.slow, pytest.mark.skipif(HAS_TE, reason="runs on Transformer Engine")],
}
CASES = [
    pytest.param(stack, name, through, marks=MARKS[stack])
    for stack, names in (("te", SCENARIOS), ("pip", ON_PIP))
    for name in names
    for through in settings_of(SCENARIOS[name])
]
JOBS_A_SIDE = 3  # a scenario that kills its job fails, and the next job goes on after it


@pytest.fixture(scope="module")
def results(request, tmp_path_factory):
    """One job a side trains all the selected scenarios, as a process takes longest to start."""
    selected = [item for item in request.session.items if item.module is request.module]
    cases = [item.callspec.params for item in selected]
    stack = "te" if HAS_TE else "pip"
    names = dict.fromkeys(case["name"] for case in cases if case["stack"] == stack)
    folders = {side: tmp_path_factory.mktemp(side) for side in ("stock", "ours")}
    deaths = {}

    def job(side):
        settings = HERE | ({"MEGA_ADAPT_DISABLE": "all"} if side == "stock" else {})
        script = ROOT / "tests_extend/system_tests/jobs/scenario_job.py"
        left = list(names)
        for _ in range(JOBS_A_SIDE):
            try:
                if left:
                    python(*TORCHRUN, 2, script, side, stack, folders[side], *left, **settings)
                return
            except (AssertionError, subprocess.TimeoutExpired) as error:
                left = [name for name in left if len([*folders[side].glob(f"{name}.*")]) < 2]
                deaths[side, left.pop(0) if left else None] = str(error)[-5000:]

    with ThreadPoolExecutor() as pool:
        list(pool.map(job, folders))

    def load(side, name):
        """Each rank's result."""
        files = sorted(folders[side].glob(f"{name}.*"))
        ranks = [torch.load(file, weights_only=False) for file in files]
        for file, result in zip(files, ranks, strict=True):
            assert not isinstance(result, str), f"{side}, {file.name}: {result}"
        assert len(ranks) == 2, f"{side}: {deaths.get((side, name), 'too many jobs died before')}"
        return ranks

    return load


def patches_due(stack, name, through, rank):
    due = {"_ParamAndGradBucketGroup.start_grad_sync", "bias_dropout_add_fused_train"}
    loss = "te_parallel_cross_entropy" if stack == "te" else "fused_vocab_parallel_cross_entropy"
    if through != "their-loss" and (rank == 1 or "pipeline" not in name):
        due.add("GPTModel._postprocess" if through == "head" else loss)
    if "noop_layers" in SCENARIOS[name].get("ours", {}) and "graphs" not in name:
        due.add("TransformerBlock._build_layers")
    if SCENARIOS[name].get("config", {}).get("qk_layernorm"):
        due |= {"TransformerLayer._forward_attention", "QK norms in the split"}
    if "precision-aware" in name:
        due.add("ChainedOptimizer.step")
    if name == "engines-graphs-of-routers":
        due |= {"MoELayer.forward", "TEPartialCaptureMoEMixin._te_cuda_graph_resume"}
    if name == "fp8-per-tensor" or ("fp8" in name and "expert" in name):
        due.add("get_fp8_context")
    if "expert" in name:
        due |= {"TopKRouter.routing", "MoELayer.forward"}
    return due


def assert_near_stocks_own(ours, stock):
    """Twice fp8's error leaves much room. Under their loss, we round to fp8 just as stock does."""
    for step, (mine, theirs) in enumerate(zip(ours, stock, strict=True)):
        pairs = [(mine.gradients[name], it) for name, it in theirs.gradients.items()]
        gaps, sizes = torch.tensor([((a - b).norm(), b.norm()) for a, b in pairs]).T
        each, whole = (gaps / sizes).max(), gaps.norm() / sizes.norm()
        print(f"Step {step} is within {each:.2g} of stock's, and {whole:.2g} in all")
        assert whole < 0.05, step
        assert step or each < 0.02


@pytest.mark.parametrize(("stack", "name", "through"), CASES)
def test_errors_are_within_twice_stocks(results, stack, name, through):
    notes, ran = zip(*(rank[through] for rank in results("ours", name)), strict=True)
    ours, stock = unsplit(list(notes), gated=True), unsplit(results("stock", name), gated=True)
    architecture = Architecture.among(MODEL | SCENARIOS[name].get("config", {}))
    coarser = "fp8" in name or "precision-aware" in name
    if name.endswith("at-rest"):
        assert_near_stocks_own(ours, stock)
    else:
        judge = Judge(architecture, torch.bfloat16, ADAM)
        wrong = report(*judge.shares_of_the_bounds(ours, stock, coarser))
        assert not wrong, "\n".join(["These errors are so many times their bounds:", *wrong[:20]])
    assert ours[0].gradients.keys() == ours[0].weights.keys()
    for rank in range(2):
        assert patches_due(stack, name, through, rank) <= set(ran[rank])
