from tests_extend.commons import initialize_model_parallel, status_of

# isort: split
import pytest
import torch
from megatron.core.tensor_parallel.layers import linear_with_frozen_weight
from torch.utils._python_dispatch import TorchDispatchMode

from tests_extend.harness.machine import DEVICE
from tests_extend.support import upstream_models as models
from tests_extend.unit_tests.common import DistributedTest


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.names.append(function.overloadpacket.__name__)
        return function(*args, **kwargs or {})

    def count(self, *names):
        return [self.names.count(name) for name in names]


class TestFrozenLinear(DistributedTest):
    world_size = 1

    @pytest.mark.parametrize("rows", [1, 3])
    def test_it_is_one_gemm_each_way(self, rows):
        initialize_model_parallel()
        weight = torch.randn(6, 8, device=DEVICE)
        # As the embedding and the loss leave them.
        x, gradient = (torch.randn(rows, 5, n, device=DEVICE).transpose(0, 1) for n in (8, 6))
        with Operations() as operations:
            y = linear_with_frozen_weight(x.requires_grad_(), weight, None, *[False] * 3, None)
            (found,) = torch.autograd.grad(y, x, gradient)
        assert operations.count("mm", "bmm", "clone") == [2, 0, 0 if rows == 1 else 2]
        weight = weight.double()
        true = x.double() @ weight.T, gradient.double() @ weight
        torch.testing.assert_close((y, found), tuple(each.float() for each in true))
        assert status_of("LinearWithFrozenWeight.forward").ran

    @pytest.mark.parametrize("te_spec", [False, True])
    def test_no_layer_of_a_frozen_model_multiplies_token_by_token(self, te_spec):
        initialize_model_parallel()
        ddp, _ = models.build(models.config_of(), te_spec, trains=lambda name: "norm" in name)
        with torch.profiler.profile(record_shapes=True) as profile:
            models.run(ddp, models.tokens_of(rows=1))
        batched = [event.input_shapes[0] for event in profile.events() if event.name == "aten::bmm"]
        assert [shape for shape in batched if shape[0] == models.LENGTH] == []
