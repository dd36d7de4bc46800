"""Megatron's own training loop with context parallelism, and no Transformer Engine."""

import re

import pytest

from tests_extend.harness.processes import under_torchrun, write_files
from tests_extend.system_tests.test_pretrain import FLAGS, HAS_TE, RELEASE

SCRIPT = """
    import torch
    from examples import pretrain
    from megatron.core import parallel_state, utils

    def forward_step(batches, model):
        rows = next(batches).cuda()
        length = rows.size(1) - 1
        mask = torch.ones(len(rows), 1, length, length, dtype=torch.bool, device=rows.device)
        batch = {"tokens": rows[:, :-1], "labels": rows[:, 1:], "attention_mask": mask.triu(1)}
        group = parallel_state.get_context_parallel_group()
        tokens, labels, mask = utils.get_batch_on_this_cp_rank(batch, False, group).values()
        return model(tokens, None, mask, labels=labels), pretrain.summed_loss

    pretrain.forward_step = forward_step
    pretrain.main()
"""


@pytest.mark.slow
@pytest.mark.skipif(RELEASE < (0, 21), reason="the example needs megatron-core 0.21")
@pytest.mark.parametrize("layers", ["transformer_engine", "local"])
def test_two_context_parallel_ranks_train_as_two_replicas_do(layers, tmp_path):
    if HAS_TE and layers != "local":
        pytest.skip("Transformer Engine has its own context parallelism")
    write_files(tmp_path, {"script.py": SCRIPT})

    def train(size):
        flags = "--transformer-impl", layers, "--context-parallel-size", size, "--train-iters", 3
        job, ran = under_torchrun(tmp_path, 2, tmp_path / "script.py", *FLAGS.split(), *flags)
        assert all("attention" in features for features in ran)
        steps = re.findall(r"iteration .* lm loss: (\S+) .* grad norm: (\S+)", job.stdout)
        assert len(steps) == 3
        return [[float(figure) for figure in each] for each in zip(*steps, strict=True)]

    (losses, norms), (wanted_losses, wanted_norms) = train(2), train(1)
    assert losses == pytest.approx(wanted_losses, rel=1e-5)
    assert norms == pytest.approx(wanted_norms, abs=1.5e-3)  # they have three decimals
