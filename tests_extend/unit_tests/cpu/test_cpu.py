"""The `cpu` feature. Without a GPU, every other test of Megatron relies on it too."""

import mega_adapt
import pytest
import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing, tensor_parallel

from tests_extend.commons import initialize_model_parallel, status_of
from tests_extend.harness.machine import ON_GPU
from tests_extend.harness.processes import run_code
from tests_extend.support.models import loss_and_gradients, small_gpt
from tests_extend.unit_tests.common import DistributedTest


def test_what_a_script_asks_of_cuda_happens_on_the_cpu():
    run_code(
        """
        import mega_adapt, pytest, torch, torch.distributed as dist
        torch.cuda.set_device(5 % torch.cuda.device_count())
        here = torch.cuda.current_device()
        tensors = [
            torch.ones(1, device=device)
            for device in (here, "cuda", f"cuda:{here}", torch.device("cuda", here))
        ] + [
            torch.ones(1).cuda(non_blocking=True),
            torch.ones(1).to("cuda", torch.half).pin_memory(),
            torch.nn.Linear(1, 1).to("cuda").weight,
            torch.nn.Linear(1, 1).cuda(here).weight,
        ]
        assert all(tensor.is_cpu for tensor in tensors)
        assert torch.ones(1, device="meta").is_meta

        leaf = torch.zeros((), requires_grad=True)
        leaf.register_hook(lambda gradient: torch.full((), 3.0, device=here))
        leaf.exp().backward()
        assert leaf.grad == 3

        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda.current_stream().wait_event(start)
        end.record()
        assert start.elapsed_time(end) > 0

        dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
        assert dist.get_backend() == dist.get_backend(dist.new_group(backend="nccl")) == "gloo"
        assert not torch.cuda.is_initialized()
        with pytest.raises(mega_adapt.PatchError, match="cannot turn cpu off"):
            mega_adapt.configure(cpu=False)
        """,
        MEGA_ADAPT_CPU="1",
        MEGA_ADAPT_DISABLE="all",
    )


@pytest.mark.skipif(ON_GPU, reason="the ranks use the GPU")
class TestMegatronOnCpu(DistributedTest):
    world_size = 2

    def test_the_model_parallel_generator_differs_by_rank_and_leaves_the_default_alone(self):
        initialize_model_parallel(2)
        with tensor_parallel.get_cuda_rng_tracker().fork():
            forked = torch.rand(())
        draws = [None, None]
        dist.all_gather_object(draws, (forked.item(), torch.rand(()).item()))
        assert draws[0][0] != draws[1][0]
        assert draws[0][1] == draws[1][1]

    def test_a_checkpoint_saved_at_tp2_loads_at_tp1_with_stocks_loss(self, tmp_path):
        initialize_model_parallel(2)
        model = small_gpt()
        with torch.no_grad():
            model.output_layer.weight *= 2
        dist_checkpointing.save(model.sharded_state_dict(), str(tmp_path))
        ours = loss_and_gradients(model)[0]
        assert status_of("vocab_parallel_cross_entropy").ran
        initialize_model_parallel(1)
        model = small_gpt()
        model.load_state_dict(dist_checkpointing.load(model.sharded_state_dict(), str(tmp_path)))
        with mega_adapt.stock():
            torch.testing.assert_close(loss_and_gradients(model)[0], ours)
