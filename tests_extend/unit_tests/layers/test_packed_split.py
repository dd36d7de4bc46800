"""On packed rows too, one kernel splits and rotates, also inside adapters."""

from tests_extend.commons import initialize_model_parallel, status_of

# isort: split
import pytest
import torch
from megatron.core.packed_seq_params import PackedSeqParams

from tests_extend.harness.machine import DEVICE
from tests_extend.support import upstream_models as models
from tests_extend.unit_tests.common import DistributedTest


class Wrapped(torch.nn.Module):
    def __init__(self, linear):
        super().__init__()
        self.linear = linear

    def forward(self, x):
        return self.linear(x)


class TestPackedRows(DistributedTest):
    world_size = (1, 2)

    @pytest.mark.parametrize(("longest", "ahead"), [(9, True), (16, False)])
    def test_their_gradients_are_right(self, longest, ahead):
        ranks = torch.distributed.get_world_size()
        initialize_model_parallel(ranks)
        config, tokens = models.config_of(sequence_parallel=ranks > 1), models.tokens_of(rows=1)
        ddp, whole = models.build(config)
        documents = torch.tensor([0] * 4 + [1] * 9 + [2] * 3)
        models.true_loss(whole, config, tokens, documents=documents).backward()
        offsets = torch.tensor([0, 4, 13, 16], dtype=torch.int32, device=DEVICE)
        lengths = {"max_seqlen_q": longest, "max_seqlen_kv": longest}
        mlp = ddp.module.decoder.layers[0].mlp
        mlp.linear_fc2 = Wrapped(mlp.linear_fc2)
        models.run(
            ddp, tokens, packed_seq_params=PackedSeqParams("thd", offsets, offsets, **lengths)
        )
        mlp.linear_fc2 = mlp.linear_fc2.linear
        models.assert_right_gradients(ddp, whole)
        assert status_of("_forward_attention").ran == ahead
        assert status_of("_apply_rotary_pos_emb_thd").ran != ahead
        assert status_of("_forward_mlp").ran
