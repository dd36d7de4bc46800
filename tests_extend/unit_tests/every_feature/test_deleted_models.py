"""A trainer that deletes its model gets the gradient buffer back at the next collection."""

import gc

import pytest
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from torch.multiprocessing.reductions import StorageWeakRef

from tests_extend.commons import initialize_model_parallel, status_of
from tests_extend.support.gpt import UNFUSED
from tests_extend.support.layers import logits_of, model_of
from tests_extend.unit_tests.common import DistributedTest


def buffer_of_a_trained_model(**options):
    model = model_of(**UNFUSED, **options)
    ddp = DistributedDataParallel(model.config, DistributedDataParallelConfig(), model)
    optimizer = get_megatron_optimizer(OptimizerConfig(lr=0.1), [ddp])
    ddp.zero_grad_buffer()
    logits_of(ddp).sum().backward()
    ddp.finish_grad_sync()
    optimizer.step()
    return StorageWeakRef(ddp.buffers[0].grad_data.untyped_storage())


class TestOneRank(DistributedTest):
    world_size = 1

    @pytest.mark.parametrize("experts", [None, 2])
    def test_one_collection_frees_the_gradient_buffer(self, experts):
        initialize_model_parallel()
        gc.disable()
        try:
            buffer = buffer_of_a_trained_model(num_moe_experts=experts)
            gc.collect()
        finally:
            gc.enable()
        assert buffer.expired()
        assert status_of("MoELayer.forward", "moe").ran == bool(experts)
