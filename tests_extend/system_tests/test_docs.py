"""The manual's Python samples and its `plan` command, run as they are printed."""

import functools
import re
import shlex
import shutil
import sys
import tempfile
import textwrap
from types import SimpleNamespace

import mega_adapt
import pytest
import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.transformer.moe import moe_utils
from torch.distributed.device_mesh import DeviceMesh

from tests_extend.commons import initialize_model_parallel, status_of
from tests_extend.harness.launcher import run_on_ranks
from tests_extend.harness.machine import DEVICE, ROOT
from tests_extend.harness.processes import python, run_code, write_files
from tests_extend.support.buckets import Known, assert_mean, gradients_for, wrap
from tests_extend.support.heads import head_problem, part
from tests_extend.support.models import batch, small_gpt
from tests_extend.support.optimizers import Run
from tests_extend.support.pipelines import small_config
from tests_extend.support.reference import policy, problem, shard
from tests_extend.unit_tests.common import DistributedTest


def samples(page, language="python"):
    text = (ROOT / page).read_text()
    blocks = re.findall(r"^ *```(\w*)\n(.*?)^ *```$", text, re.M | re.S)
    return [textwrap.dedent(code) for marked, code in blocks if marked == language]


def run(code, **names):
    exec(code, names)
    return SimpleNamespace(**names)


def readme(importing):
    assert run(importing).mega_adapt is mega_adapt


def attention(packing):
    initialize_model_parallel()
    (inputs, labels), model = batch(), small_gpt()
    tokens, labels = inputs["input_ids"][:1], labels[:1]
    positions = torch.tensor([[0, 1, 2, 3, 4, 0, 1, 2]], device=DEVICE)
    names = run(
        packing, torch=torch, model=model, tokens=tokens, positions=positions, labels=labels
    )
    alone = model(tokens[:, 5:], positions[:, 5:], None, labels=labels[:, 5:])
    torch.testing.assert_close(names.losses[:, 5:], alone)


def aux_losses(reporting, reading):
    def record():
        for layer in 1, 2:
            value = torch.tensor(float(layer), device=DEVICE)
            moe_utils.save_to_aux_losses_tracker("load_balancing_loss", value, layer, 2)

    initialize_model_parallel()
    record()
    totals = run(reporting, config=small_config(2), microbatches=1, step=1).totals
    record()
    assert totals["load_balancing_loss"] == run(reading).means["load_balancing_loss"] == 1.5


def buckets(step):
    initialize_model_parallel()
    ddp = wrap(Known(), overlap_grad_reduce=True)
    first, last = gradients_for(ddp, 0), gradients_for(ddp, 1)
    run(step, ddp=ddp, first_microbatch=first, last_microbatch=last)
    assert_mean(ddp, lambda rank: [gradients_for(ddp, index, rank=rank) for index in (0, 1)])


def development(table, replacement, its_test, test_class):
    assert issubclass(run(test_class).TestSomething, DistributedTest)


def losses(function, module):
    whole, target, _ = problem(3, 64)
    logits = shard(whole, dist.group.WORLD)
    names = run(function, logits=logits, target=target, tp_group=dist.group.WORLD)
    true = torch.nn.functional.cross_entropy(whole, target, reduction="none", label_smoothing=0.1)
    torch.testing.assert_close(names.loss, true)
    mean = run(f"loss = {module}", ops=names.ops, input=whole, target=target).loss
    torch.testing.assert_close(mean, torch.nn.functional.cross_entropy(whole, target))


def optimizer(step, checkpoint):
    initialize_model_parallel()
    job = Run(model={"num_layers": 1})
    job.backward()
    assert float(run(step, optimizer=job.optimizer).grad_norm) == pytest.approx(
        job.reference.step()
    )
    job.assert_follows()
    if sys.version_info >= (3, 13):
        pytest.skip("stock loads no checkpoint here")
    dist.broadcast_object_list(folders := [tempfile.mkdtemp() if dist.get_rank() == 0 else None])
    run(checkpoint, model=job.model, optimizer=job.optimizer, folder=folders[0])
    job.train(1)
    if dist.get_rank() == 0:
        shutil.rmtree(folders[0])


def older_parallel_state(split, shared_embeddings):
    assert hasattr(run(split), "group") == (dist.get_rank() >= 4)
    parallel_state.destroy_model_parallel()
    run(shared_embeddings, parallel_state=parallel_state)
    embeds = parallel_state.get_embedding_group(check_initialized=False) is not None
    assert embeds == (parallel_state.get_pipeline_model_parallel_rank() != 1)


def patching(asking, comparing, registering):
    run(asking)
    initialize_model_parallel()
    inputs, labels = batch()
    names = dict(zip(("tokens", "positions", "mask"), inputs.values(), strict=True))
    run(comparing, mega_adapt=mega_adapt, model=small_gpt(), labels=labels, **names)
    assert "stock()" in status_of("vocab_parallel_cross_entropy").reason
    run(registering, mega_adapt=mega_adapt)
    assert [row.state for row in mega_adapt.status() if row.feature == "user"] == ["active"]


def head(sample):
    group, (hidden, weight, target, mask) = dist.group.WORLD, head_problem(6)
    given = {"hidden": hidden, "weight": part(weight, group), "target": target}
    names = run(sample, tp_group=group, loss_mask=mask > 0, **given)
    true = torch.nn.functional.cross_entropy(hidden @ weight.T, target, reduction="none")
    torch.testing.assert_close((names.per_token, names.mean), (true, true[mask > 0].mean()))


def rl(scoring, gathering):
    group, (whole, actions, _) = dist.group.WORLD, problem(3, 64)
    names = run(scoring, logits=shard(whole, group), actions=actions, tp_group=group)
    torch.testing.assert_close((names.log_probs, names.entropy), policy(whole, actions, 0.7))
    rows = {"rank": torch.tensor([dist.get_rank()])}
    data = SimpleNamespace(batch=rows, non_tensor_batch={}, meta_info={})
    run(
        gathering,
        data=data,
        mesh=DeviceMesh.from_group(dist.group.WORLD, DEVICE, mesh_dim_names=("dp",)),
    )
    assert data.batch["rank"].tolist() == list(range(dist.get_world_size()))


def without_te(sample):
    layer = run(sample).spec.layer_specs[0].submodules.self_attention.submodules
    assert layer.linear_qkv.__name__ == "TELayerNormColumnParallelLinear"


PAGES = {
    "README.md": readme,
    "docs/attention.md": attention,
    "docs/aux_losses.md": aux_losses,
    "docs/buckets.md": buckets,
    "docs/development.md": development,
    "docs/head.md": head,
    "docs/losses.md": losses,
    "docs/optimizer.md": optimizer,
    "docs/parallel_state.md": older_parallel_state,
    "docs/patching.md": patching,
    "docs/rl.md": rl,
    "docs/without_te.md": without_te,
}


def test_no_page_with_samples_is_left_out():
    pages = ["README.md", *(f"docs/{page.name}" for page in ROOT.glob("docs/*.md"))]
    assert {page for page in pages if samples(page)} == PAGES.keys()


@pytest.mark.parametrize("page", PAGES)
def test_the_samples_do_what_the_page_says(page):
    ranks = 8 if page == "docs/parallel_state.md" else 2  # its samples spell out eight ranks
    run_on_ranks(functools.partial(PAGES[page], *samples(page)), ranks)


def test_the_feature_of_the_development_page_passes_its_test(tmp_path):
    for folder in "mega_adapt", "patches":
        shutil.copytree(ROOT / folder, tmp_path / folder, symlinks=True)
    table, replacement, its_test, _ = samples("docs/development.md")
    write_files(tmp_path, {code.split()[1]: code for code in (table, replacement)})
    with (tmp_path / "patches/__init__.py").open("a") as features:
        features.write("from .small_relu import SMALL_RELU\nFEATURES += (SMALL_RELU,)\n")
    (name,) = re.findall(r"def (test_\w+)", its_test)
    run_code(f"{its_test}\n{name}()", path=[tmp_path], cwd=tmp_path)


def test_plan_prints_what_the_page_shows():
    (shown,) = samples("docs/pipeline.md", language="")
    command, _, output = shown.replace("\\\n", "").partition("\n")
    assert python(*shlex.split(command.removeprefix("$ python"))).stdout == output
