"""A release may add an option to a method that we rewrote. Its users then get stock's code."""

from tests_extend.commons import initialize_model_parallel, status_of

# isort: split
import types

import pytest
import torch
from mega_adapt.patches._megatron.options import why_unserved

from tests_extend.support.gpt import tiny_config
from tests_extend.support.layers import check, model_of
from tests_extend.unit_tests.common import DistributedTest


class Layer(torch.nn.Module):
    def forward(self):
        return self.helper(), self.known, getattr(self, "branch", None), self.config.kv_channels

    def helper(self):
        return self.flag, self.config.glu_linear_offset, self.config.mlp_chunks_for_prefill

    def remembering(self):
        self.seen = True


def as_megatrons(function):
    return types.FunctionType(function.__code__, {"__name__": "megatron.core.later"})


@pytest.mark.parametrize(
    ("method", "attributes", "options", "reason"),
    [
        ("forward", {"flag": 0, "known": 1, "unread": 1}, {"fp32_residual_connection": True}, None),
        ("forward", {"flag": 0.5}, {}, "flag is set"),
        ("forward", {"branch": torch.nn.Identity()}, {}, "branch is set"),
        ("forward", {}, {"glu_linear_offset": 1.0}, "glu_linear_offset is set"),
        ("forward", {}, {"mlp_chunks_for_prefill": 2}, "mlp_chunks_for_prefill is set"),
        ("remembering", {}, {}, "this release keeps seen on a Later"),
    ],
)
def test_what_the_code_reads_must_be_served_or_off(method, attributes, options, reason):
    methods = {
        name: as_megatrons(vars(Layer)[name]) for name in ("forward", "helper", "remembering")
    }
    layer = type("Later", (torch.nn.Module,), methods)()
    layer.config = tiny_config(**options)
    for name, value in attributes.items():
        setattr(layer, name, value)
    assert why_unserved(layer, frozenset({"known", "kv_channels"}), methods[method]) == reason


class TestInAModel(DistributedTest):
    world_size = 1

    def test_an_option_of_the_layer_costs_the_layer_and_keeps_its_blocks(self):
        initialize_model_parallel()
        calls = check(model_of(recompute_granularity="selective", recompute_modules=["mlp"]))
        assert "recompute_mlp is set" in status_of("_forward_mlp").reason
        assert status_of("MLP.forward").ran
        assert calls["activate_backward"] == 2
