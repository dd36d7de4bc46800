"""ms-swift wraps Megatron's rotary functions, and looks up a packed row's angles by token."""

from tests_extend.commons import initialize_model_parallel, status_of

# isort: split
import pytest
import torch
from megatron.core.models.common.embeddings import rope_utils
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer import attention

from benchmarks.harness import lora
from tests_extend.harness.machine import DEVICE
from tests_extend.support import upstream_models as models
from tests_extend.unit_tests.common import DistributedTest


class TestOneRank(DistributedTest):
    world_size, fresh = 1, True

    @pytest.mark.parametrize("users_patch", [False, True])
    def test_our_block_runs_unless_the_user_has_patched_what_it_wraps(self, users_patch):
        initialize_model_parallel()
        calls, real = [], rope_utils.apply_rotary_pos_emb
        if users_patch:
            rope_utils.apply_rotary_pos_emb = lambda *a, **k: calls.append(1) or real(*a, **k)
        try:
            lora._import_alone("mcore_bridge.patcher")._patch_mrope()
        except ImportError as error:
            pytest.skip(f"ms-swift's patches do not import: {error}")
        assert not status_of("_patch_mrope").ran  # or the start-up line would come at the import
        attention.apply_rotary_pos_emb = rope_utils.apply_rotary_pos_emb  # as a later import would
        config, tokens = models.config_of(), models.tokens_of(rows=1)
        ddp, whole = models.build(config)
        documents = torch.tensor([0] * 4 + [1] * 9 + [2] * 3)
        models.true_loss(whole, config, tokens, documents=documents).backward()
        # Positions that start anew in each document, from another place in each.
        positions = torch.cat([torch.arange(4), 5 + torch.arange(9), 2 + torch.arange(3)])

        def by_token(_, args, call):
            angles = ddp.module.rotary_pos_emb(16)[positions.to(DEVICE)]
            return args, call | {"rotary_pos_emb": angles}

        ddp.module.decoder.register_forward_pre_hook(by_token, with_kwargs=True)
        offsets = torch.tensor([0, 4, 13, 16], dtype=torch.int32, device=DEVICE)
        packing = PackedSeqParams("thd", offsets, offsets, max_seqlen_q=9, max_seqlen_kv=9)
        models.run(ddp, tokens, packed_seq_params=packing)
        models.assert_right_gradients(ddp, whole)
        assert status_of("_forward_attention").ran != users_patch
        assert bool(calls) == users_patch
