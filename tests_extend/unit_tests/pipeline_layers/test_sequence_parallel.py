import mega_adapt
import pytest
import torch
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)

from tests_extend.commons import initialize_model_parallel, status_of
from tests_extend.support.models import batch, small_gpt
from tests_extend.unit_tests.common import DistributedTest


def norm_gradients(**options):
    model = small_gpt(**options)
    ddp = DistributedDataParallel(model.config, DistributedDataParallelConfig(), model)
    inputs, labels = batch()
    ddp(**inputs, labels=labels).mean().backward()
    finalize_model_grads([ddp])
    return {name: p.main_grad for name, p in model.named_parameters() if "norm" in name}


class TestTorchNorms(DistributedTest):
    @pytest.mark.parametrize(
        "options",
        [{}, {"normalization": "RMSNorm"}, {"qk_layernorm": True}, {"mtp_num_layers": 1}],
        ids=str,
    )
    @pytest.mark.slow_but("{}", "{'qk_layernorm': True}")
    def test_their_gradients_equal_tp1s(self, options):
        initialize_model_parallel(1)
        expected = norm_gradients(**options)
        assert not status_of("WrappedTorchNorm.__new__", "sequence_parallel").ran
        initialize_model_parallel(2)
        torch.testing.assert_close(norm_gradients(sequence_parallel=True, **options), expected)
        assert status_of("WrappedTorchNorm.__new__", "sequence_parallel").ran
        assert all(gradient.any() for name, gradient in expected.items() if "weight" in name)

    def test_stock_refuses(self):
        mega_adapt.configure(disable="sequence_parallel")
        initialize_model_parallel(2)
        with pytest.raises(AssertionError, match="sequence parallel not supported"):
            small_gpt(sequence_parallel=True)
