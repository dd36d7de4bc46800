"""What training frameworks do to Megatron: wrap its groups and methods, and add heads and hooks."""

import functools

import mega_adapt
import pytest
import torch
import torch.distributed as dist
from mega_adapt.patches.grad_buckets.chunks import _is_a_stage
from megatron.core import parallel_state
from megatron.core.transformer.module import Float16Module

from tests_extend.commons import initialize_model_parallel, status_of
from tests_extend.harness.processes import HERE, TORCHRUN, python, write_files
from tests_extend.support import aux_losses
from tests_extend.support.buckets import Known, assert_mean, backward, gradients_for, wrap
from tests_extend.support.models import batch, small_gpt
from tests_extend.support.pipelines import small_config
from tests_extend.unit_tests.common import DistributedTest

TAKE_A_GROUP = """all_gather_into_tensor all_gather_single all_reduce barrier get_backend
    get_process_group_ranks get_rank get_world_size"""


class Proxy(dist.ProcessGroup):
    def __init__(self, group):
        super().__init__(group.rank(), group.size())
        self.group = group

    def __getattr__(self, name):
        return getattr(self.group, name)


def proxy_every_group(functions=TAKE_A_GROUP):
    """As slime does: `new_group` returns a wrapper, which torch.distributed's functions remove."""

    def real(value):
        return value.group if isinstance(value, Proxy) else value

    def unwrapping(function):
        return lambda *args, **options: function(
            *map(real, args), **{name: real(value) for name, value in options.items()}
        )

    def new_group(*args, make=dist.new_group, **options):
        group = make(*args, **options)
        return Proxy(group) if isinstance(group, dist.ProcessGroup) else group

    for name in filter(functools.partial(hasattr, dist), functions.split()):
        setattr(dist, name, unwrapping(getattr(dist, name)))
    dist.new_group = new_group


class TestProxiedGroups(DistributedTest):
    def test_aux_losses_are_summed_over_the_stages(self):
        proxy_every_group()
        initialize_model_parallel(1, 2)
        assert isinstance(parallel_state.get_pipeline_model_parallel_group(), Proxy)
        aux_losses.save(aux_losses.BALANCE, 1.0 + 2 * dist.get_rank(), dist.get_rank() + 1, 2)
        assert aux_losses.report(num_layers=2)[aux_losses.BALANCE] == 2
        aux_losses.assert_ours_ran()

    def test_a_silent_rank_joins_its_peers_sum_and_a_split_has_its_groups(self):
        proxy_every_group()
        initialize_model_parallel(2, 1, None, 1)
        encoder = parallel_state.get_encoder_relative_position_embedding_group()
        assert dist.get_process_group_ranks(encoder) == [dist.get_rank()]
        if dist.get_rank() == 1:
            ranks = parallel_state.get_tensor_model_parallel_group()
            aux_losses.save(aux_losses.BALANCE, 3.0, 1, 1, reduce_group=ranks)
        assert aux_losses.report(num_layers=1)[aux_losses.BALANCE] == 3
        aux_losses.assert_ours_ran()

    def test_stock_reduces_aux_losses_over_proxies_that_hide_their_ranks(self):
        initialize_model_parallel(2)
        ranks = parallel_state.get_tensor_model_parallel_group()
        proxy_every_group(TAKE_A_GROUP.replace("get_process_group_ranks", ""))
        aux_losses.save("loss", 1.0 + dist.get_rank(), 1, 1, reduce_group=Proxy(ranks))
        assert aux_losses.report(num_layers=1)["loss"] == 3
        assert "cannot tell the ranks" in status_of(aux_losses.REPORTER).reason

    def test_overlapped_buckets_give_the_mean(self):
        proxy_every_group()
        initialize_model_parallel()
        ddp = wrap(Known(), overlap_grad_reduce=True)
        assert isinstance(ddp.dp_cp_group, Proxy)
        for step in range(2):
            backward(ddp, gradients_for(ddp, step))
            ddp.finish_grad_sync()
            assert_mean(ddp, lambda rank, step=step: [gradients_for(ddp, step, rank=rank)])
        assert status_of("register_grad_ready").ran


class TestValueHead(DistributedTest):
    timeout = 60

    def test_on_the_last_stage_it_waits_for_no_other(self):
        initialize_model_parallel(1, 2)
        if dist.get_rank() == 1:
            config = small_config(2, pp=2, bf16=True)
            ddp = wrap(Float16Module(config, Known()))
            ddp.zero_grad_buffer()
            ddp.module.module.small.sum().backward()
            ddp.finish_grad_sync()
            assert (ddp.module.module.small.main_grad == 1).all()
            assert status_of("_ParamAndGradBucketGroup.start_grad_sync").ran
        # Only now can the first stage tell that nothing was sent its way.
        dist.barrier()


def test_a_stage_with_a_child_called_module_is_still_a_stage():
    """Or it would skip the pipeline's verdict, and stages without that child would wait for it."""
    stage = torch.nn.ModuleDict({"module": torch.nn.Identity()})
    stage.set_input_tensor = lambda tensor: None
    assert _is_a_stage(stage)


class TestHookedOutputWeight(DistributedTest):
    world_size = 1

    @pytest.mark.parametrize("budgets", [(None, 0), (0, None), (0, 0)], ids=str)
    def test_accumulation_fusion_keeps_every_microbatchs_gradient(self, budgets):
        initialize_model_parallel()
        inputs, labels = batch()

        def gradient(budgets):
            model = small_gpt(gradient_accumulation_fusion=True)
            model.output_layer.weight.register_hook(lambda gradient: None)
            ddp = wrap(torch.nn.ModuleList([model]))
            ddp.zero_grad_buffer()
            for budget in budgets:
                mega_adapt.configure(head_memory_mib=budget)
                model(**inputs, labels=labels).sum().backward()
            return model.output_layer.weight.main_grad

        unfused = gradient((None, None))
        torch.testing.assert_close(gradient(budgets), unfused, rtol=1e-4, atol=1e-5)
        assert status_of("GPTModel._postprocess").ran


@pytest.mark.slow
def test_the_buckets_step_aside_whole_for_a_library_that_wrapped_them_first(tmp_path):
    script = """
        from megatron.core.distributed.param_and_grad_buffer import _ParamAndGradBucketGroup as G

        starts, original = [], G.start_grad_sync
        G.start_grad_sync = lambda self, **options: starts.append(self) or original(self, **options)

        import mega_adapt
        from tests_extend import commons
        from tests_extend.harness import sharing
        from tests_extend.support import buckets
        import torch.distributed as dist

        sharing.share_a_gpu()
        dist.init_process_group("nccl")
        commons.initialize_model_parallel(num_distributed_optimizer_instances=2)
        mega_adapt.configure(disable="")  # which must not bring a part of it back
        ddp = buckets.wrap(
            buckets.Known(), overlap_grad_reduce=True,
            use_distributed_optimizer=True, num_distributed_optimizer_instances=2,
        )
        for step in range(2):
            buckets.backward(ddp, buckets.gradients_for(ddp, step))
            ddp.finish_grad_sync()
            buckets.assert_mean(ddp, lambda rank: [buckets.gradients_for(ddp, step, rank=rank)])
        assert len(starts) == 2 * len(ddp.bucket_groups)
        assert commons.status_of("register_grad_ready").state == "displaced"
        assert commons.status_of("ColumnParallelLinear.__init__").state == "active"
        dist.barrier()
        dist.destroy_process_group()
    """
    write_files(tmp_path, {"job.py": script})
    result = python(*TORCHRUN, 2, tmp_path / "job.py", **HERE)
    assert "_ParamAndGradBucketGroup.start_grad_sync was replaced by __main__, so" in result.stderr
