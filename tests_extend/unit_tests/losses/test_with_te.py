"""Where Transformer Engine is installed, what stands in for it steps aside."""

import mega_adapt
import pytest
from megatron.core.extensions.transformer_engine import HAVE_TE

from tests_extend.support.spec_models import build, config_of, loss_and_gradients
from tests_extend.unit_tests.common import DistributedTest


@pytest.mark.skipif(not HAVE_TE, reason="needs Transformer Engine")
class TestTransformerEngine(DistributedTest):
    world_size = 1

    def test_its_modules_and_flags_stay_and_nothing_reads_as_displaced(self):
        model = build(config_of("bf16", te_spec=True))
        loss_and_gradients(model)
        assert model.config.apply_rope_fusion
        assert model.config.cross_entropy_fusion_impl == "te"
        assert not [it for it in model.modules() if "mega_adapt" in type(it).__module__]
        assert not [row for row in mega_adapt.status() if row.state in ("displaced", "failed")]
