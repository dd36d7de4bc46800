"""Three training steps on two ranks, against stock Megatron in a job that never imports us.

With Transformer Engine and a GPU, the model has its layers, its fusions and its loss.
"""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests_extend.machine import HAS_TE, ROOT
from tests_extend.processes import HERE, TORCHRUN, python
from tests_extend.scenarios import SCENARIOS, settings_of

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
# Of each parameter's gradient in the first step, and of the whole gradient in any. After an update
# the weights differ in their last bits. That is 0.4% in bf16, and can flip one of fp8: 6 to 25%.
TOLERANCES, FP8_TOLERANCES = (0.02, 0.05), (0.15, 0.15)


@pytest.fixture(scope="module")
def results(request, tmp_path_factory):
    """One job a side trains all the selected scenarios, as a process takes longest to start."""
    selected = [item for item in request.session.items if item.module is request.module]
    cases = [item.callspec.params for item in selected]
    stack = "te" if HAS_TE else "pip"
    names = dict.fromkeys(case["name"] for case in cases if case["stack"] == stack)
    folders = {side: tmp_path_factory.mktemp(side) for side in ("stock", "ours")}

    def job(side):
        settings = HERE | ({"MEGA_ADAPT_DISABLE": "all"} if side == "stock" else {})
        script = ROOT / "tests_extend" / "scenario_job.py"
        python(*TORCHRUN, 2, script, side, stack, folders[side], *names, **settings)

    with ThreadPoolExecutor() as pool:
        list(pool.map(job, folders))

    def load(side, name, rank):
        result = torch.load(folders[side] / f"{name}.{rank}")
        assert not isinstance(result, str), f"{side}, rank {rank}: {result}"
        return result

    return load


def patches_due(stack, name, through, rank):
    due = {"_ParamAndGradBucketGroup.start_grad_sync", "bias_dropout_add_fused_train"}
    loss = "te_parallel_cross_entropy" if stack == "te" else "fused_vocab_parallel_cross_entropy"
    if through != "their-loss" and (rank == 1 or "pipeline" not in name):
        due.add("GPTModel._postprocess" if through == "head" else loss)
    if "noop_layers" in SCENARIOS[name].get("ours", {}) and "graphs" not in name:
        due.add("TransformerBlock._build_layers")
    if SCENARIOS[name].get("config", {}).get("qk_layernorm"):
        due.add("Attention.forward")  # only if our kernel takes the norms too
    if name == "engines-graphs-of-routers":
        due |= {"MoELayer.forward", "TEPartialCaptureMoEMixin._te_cuda_graph_resume"}
    if "expert" in name:
        due |= {"TopKRouter.routing", "MoELayer.forward"}
    return due


def differences(ours, stock):
    """Each parameter's, and the whole gradient's."""
    assert ours.keys() == stock.keys()
    gaps = torch.stack([(ours[name] - stock[name]).norm() for name in stock])
    sizes = torch.stack([gradient.norm() for gradient in stock.values()])
    return dict(zip(stock, (gaps / sizes).tolist(), strict=True)), float(gaps.norm() / sizes.norm())


@pytest.mark.parametrize(("stack", "name", "through"), CASES)
def test_losses_and_gradients_are_stocks(results, stack, name, through):
    first, later = FP8_TOLERANCES if "fp8" in name and through != "their-loss" else TOLERANCES
    for rank in range(2):
        steps, ran = results("ours", name, rank)[through]
        assert patches_due(stack, name, through, rank) <= set(ran)
        for step, (ours, stock) in enumerate(zip(steps, results("stock", name, rank), strict=True)):
            each, whole = differences(ours["gradients"], stock["gradients"])
            print(f"rank {rank}, step {step}: {max(each.values()):.2g}, {whole:.2g} in all")
            assert ours["losses"] == pytest.approx(stock["losses"], rel=1e-3)
            assert ours["norm"] == pytest.approx(stock["norm"], rel=1e-2)
            assert whole < later
            if not step or "graphs" in name:  # graphs are not replayed in the first step
                limit = later if step else first
                assert {weight: gap for weight, gap in each.items() if not gap < limit} == {}
