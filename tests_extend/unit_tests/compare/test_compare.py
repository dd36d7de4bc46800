"""The `compare` setting. Its clock is replaced, so that nothing here is timed."""

from tests_extend.commons import initialize_model_parallel, status_of

# isort: split
import contextlib
from types import SimpleNamespace
from unittest import mock

import mega_adapt
import pytest
import torch
import torch.distributed as dist
from mega_adapt._engine.process import PROCESS
from mega_adapt._engine.stock import STOCK
from mega_adapt.patches.compare import rival, turns
from megatron.core.packed_seq_params import PackedSeqParams

from tests_extend.harness.machine import DEVICE, HAS_TE
from tests_extend.support.training import LENGTH, MICROBATCHES, ROWS, Job
from tests_extend.unit_tests.common import DistributedTest


@contextlib.contextmanager
def on_a_clock(job):
    """A microbatch takes us 2 seconds, and stock 3. Gives whose each one was."""
    whose = []
    job.model.register_forward_hook(lambda *_: whose.append("s" if STOCK.blocks else "o"))
    clock = SimpleNamespace(perf_counter=lambda: 2 * whose.count("o") + 3 * whose.count("s"))
    with mock.patch.object(turns, "time", clock):
        yield whose


class TestTwoRanks(DistributedTest):
    fresh = True  # its patches stay

    @pytest.mark.parametrize("stages", [1, 2])
    @pytest.mark.slow_but("2")
    def test_steps_take_turns_and_training_goes_on_as_it_would_have(self, stages):
        initialize_model_parallel(1, stages)
        unwatched = Job()
        unwatched.train(12)
        mega_adapt.configure(compare=" 3,")
        with on_a_clock(job := Job()) as whose:
            printed = job.train(3)
            job.passes(forward_only=True)  # an evaluation, which is ours and is not timed
            Job().train(1)  # another model's step is no turn either
            printed += job.train(9)
        assert "".join(whose[::MICROBATCHES]) == "ooo" + "o" + "s" + "ossoos" + "oo"
        line = "mega_adapt ran at 1.50 × stock's speed, from 1.50 to 1.50 over 3 pairs of steps."
        assert printed.count(line) == (dist.get_rank() == 0)
        assert "inside mega_adapt.stock()" in status_of("_forward_mlp").reason
        torch.testing.assert_close([*job.model.parameters()], [*unwatched.model.parameters()])

    def test_stock_gets_no_step_of_a_job_that_it_cannot_run_on_any_rank(self):
        initialize_model_parallel()
        mega_adapt.configure(compare=2)
        offsets = torch.tensor([0, 3, LENGTH], dtype=torch.int32, device=DEVICE)
        packed = PackedSeqParams("thd", offsets, offsets, max_seqlen_q=5, max_seqlen_kv=5)
        cases = {"it might run out of memory": {}}
        cases["its attention needs Transformer Engine"] = {"call": {"packed_seq_params": packed}}
        if not HAS_TE:
            cases["its layers need Transformer Engine"] = {"te_spec": True}
        for reason, options in cases.items():
            with (
                mock.patch.object(turns, "_now", turns.Comparison()),
                mock.patch.object(rival, "_room", return_value=1 if dist.get_rank() else 2**40),
                on_a_clock(job := Job(**options)) as whose,
            ):
                printed = job.train(7)
            assert set(whose) == {"o"}
            rate = LENGTH * (1 if "call" in options else ROWS) // 2
            line = f"stock Megatron: {reason}. With mega_adapt, rank 0 trained on {rate} tokens a"
            assert (line in printed) == (dist.get_rank() == 0), printed
            for record in PROCESS.records:
                record.beyond_stock = ""

    def test_stock_gets_no_step_whose_loss_it_would_get_wrong(self):
        initialize_model_parallel(2)
        mega_adapt.configure(compare=2)
        job = Job(tensor_model_parallel_size=2)
        job.model.output_layer.gather_output = True
        with on_a_clock(job) as whose:
            printed = job.train(7)
        assert set(whose) == {"o"}
        assert ("stock's loss is wrong for it" in printed) == (dist.get_rank() == 0)

    @pytest.mark.slow
    def test_stocks_turns_ignore_negative_labels_as_ours_do(self):
        initialize_model_parallel()

        def trained(**settings):
            mega_adapt.configure(**settings)
            job = Job()
            job.model.register_forward_pre_hook(
                lambda _, args, call: (args, call | {"labels": call["labels"] - 8}),
                with_kwargs=True,
            )
            job.train(6)
            return [*job.model.parameters()]

        torch.testing.assert_close(trained(), trained(compare=1))
        assert "inside mega_adapt.stock()" in status_of("_forward_mlp").reason

    @pytest.mark.slow
    def test_a_rank_that_takes_no_such_step_is_not_waited_for(self):
        initialize_model_parallel()
        with mock.patch.object(rival, "PATIENCE_SECONDS", 0.2):
            seen = rival.Seen(number=-1)
            if dist.get_rank():
                dist.barrier()
            assert rival.why_not_stock(seen) == "its ranks do not take their steps together"
            if not dist.get_rank():
                dist.barrier()
            dist.barrier()
