"""Residual connections that skip torch.compile."""

import mega_adapt
import pytest
import torch
from megatron.core.fusions.fused_bias_dropout import get_bias_dropout_add

from tests_extend.commons import initialize_model_parallel, status_of
from tests_extend.machine import DEVICE
from tests_extend.models import loss_and_gradients, small_gpt
from tests_extend.processes import run_code
from tests_extend.unit_tests.common import DistributedTest

TARGET = "bias_dropout_add_fused_train"


class TestResiduals(DistributedTest):
    world_size = 1

    def test_a_model_gets_stocks_bits(self):
        initialize_model_parallel()
        model = small_gpt(add_bias_linear=False, bias_dropout_fusion=True)
        mega_adapt.configure(disable="layers")
        stock = loss_and_gradients(model)
        assert not status_of(TARGET).ran
        mega_adapt.configure(disable="")
        torch.testing.assert_close(loss_and_gradients(model), stock, rtol=0, atol=0)
        assert status_of(TARGET).ran

    @pytest.mark.parametrize("work", ["bias", "dropout", "cast"])
    def test_what_there_is_to_fuse_stays_megatrons(self, work):
        x, residual = torch.randn(2, 64, 1, 8, device=DEVICE)
        bias = torch.randn(8, device=DEVICE) if work == "bias" else None
        residual = residual.bfloat16() if work == "cast" else residual

        def added():
            torch.manual_seed(0)
            return get_bias_dropout_add(True, True)((x, bias), residual, 0.5 * (work == "dropout"))

        with mega_adapt.stock():
            stock = added()
        torch.testing.assert_close(added(), stock, rtol=0, atol=0)
        assert not status_of(TARGET).ran
        assert "not needed" in status_of(TARGET).reason


def test_megatrons_compiled_function_is_not_taken_for_another_librarys():
    run_code(
        """
        from megatron.core.fusions.fused_bias_dropout import get_bias_dropout_add
        import mega_adapt, torch

        x = torch.arange(3.0)
        assert get_bias_dropout_add(True, True)((x, None), x, 0.0).tolist() == [0, 2, 4]
        (row,) = (row for row in mega_adapt.status() if "bias_dropout_add" in row.target)
        assert row.state == "active" and row.ran, row
        """
    )
