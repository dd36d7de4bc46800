"""Rotary positions that stock gets wrong, against float64."""

import contextlib
import math

from tests_extend.commons import initialize_model_parallel, status_of

# isort: split
import mega_adapt
import pytest
import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.models.common.embeddings import apply_rotary_pos_emb
from megatron.core.packed_seq_params import PackedSeqParams

from tests_extend.harness.machine import DEVICE, HAS_TE
from tests_extend.support import upstream_models as models
from tests_extend.unit_tests.common import DistributedTest

OFFSETS, SECTION = (0, 4, 16), [2, 3, 3]
DOCUMENTS = torch.tensor([0] * 4 + [1] * 12)
# Images make positions advance unevenly, so a shift of the angles does not cancel.
POSITIONS = torch.randint(20, (3, 1, 16), generator=torch.Generator().manual_seed(0))


def mrope_angles():
    axis = torch.arange(3).repeat_interleave(torch.tensor(SECTION))
    return POSITIONS[axis, 0].T * models.plain_angles(models.WIDTH)[1]


def packing(longest):
    offsets = torch.tensor(OFFSETS, dtype=torch.int32, device=DEVICE)
    lengths = {"max_seqlen_q": longest, "max_seqlen_kv": longest}
    return PackedSeqParams("thd", offsets, offsets, **lengths)


def rotated_by(model, x, positions, packing):
    """x as the model's first layer would rotate it, were it the queries."""
    tokens = torch.zeros(1, x.size(0), dtype=torch.long, device=DEVICE)
    angles = model._preprocess(tokens, positions.to(DEVICE), packed_seq_params=packing)[1]
    options = {"cp_group": parallel_state.get_context_parallel_group()}
    if "max_seqlen" in apply_rotary_pos_emb.__wrapped__.__code__.co_varnames:
        options["max_seqlen"] = packing.max_seqlen_q
    x = x.to(DEVICE)
    return apply_rotary_pos_emb(x, angles, model.config, packing.cu_seqlens_q, **options).cpu()


class TestOnOneRank(DistributedTest):
    world_size = 1

    @pytest.mark.parametrize("percent", [0.5, 1.0])
    def test_yarn_rotates_only_its_share_of_a_head(self, percent):
        initialize_model_parallel()
        config, width, factor, trained = models.config_of(), int(models.WIDTH * percent), 4.0, 256
        yarn = {"rotary_scaling_factor": factor, "original_max_position_embeddings": trained}
        yarn |= {"beta_fast": 32, "beta_slow": 1, "mscale": 1.0, "mscale_all_dim": 0.0}
        for name, value in (yarn | {"correction_range_round_to_int": False}).items():
            setattr(config, f"yarn_{name}", value)
        ddp, whole = models.build(config, position_embedding_type="yarn", rotary_percent=percent)
        fast, slow = (width / 2 * math.log(trained / (2 * math.pi * n), 10000) for n in (32, 1))
        ramp = ((torch.arange(width // 2) - fast) / (slow - fast)).clamp(0, 1)
        angles = models.plain_angles(width) * (1 - ramp + ramp / factor)
        tokens, scale = models.tokens_of(), 1 + 0.1 * math.log(factor)
        models.true_loss(whole, config, tokens, angles, scale).backward()
        models.run(ddp, tokens)
        models.assert_right_gradients(ddp, whole)
        assert status_of("YarnRotaryEmbedding.__init__").ran == (percent < 1)

    @pytest.mark.parametrize("longest", [12, 16])
    def test_mrope_gives_each_packed_document_its_own_angles(self, longest):
        initialize_model_parallel()
        config, tokens = models.config_of(mrope_section=SECTION), models.tokens_of(rows=1)
        ddp, whole = models.build(config, position_embedding_type="mrope")
        models.true_loss(whole, config, tokens, mrope_angles(), documents=DOCUMENTS).backward()
        models.run(ddp, tokens, POSITIONS.to(DEVICE), packed_seq_params=packing(longest))
        models.assert_right_gradients(ddp, whole)
        assert status_of("apply_rotary_pos_emb").ran

    @pytest.mark.skipif(not HAS_TE, reason="only Transformer Engine's kernel drops these")
    @pytest.mark.parametrize(("scale", "interleaved"), [(1.5, False), (1.0, True)])
    def test_the_fused_rotation_of_packed_rows_keeps_its_options(self, scale, interleaved):
        initialize_model_parallel()
        config = models.config_of(apply_rope_fusion=True, rotary_interleaved=interleaved)
        x, angles = torch.randn(16, 2, 16), models.plain_angles(16)
        order = torch.arange(16).view(2, 8).T.flatten() if interleaved else torch.arange(16)
        table = torch.cat([angles, angles], -1)[:12, None, None, order].float().to(DEVICE)
        offsets = packing(12).cu_seqlens_q
        found = apply_rotary_pos_emb(x[..., order].to(DEVICE), table, config, offsets, mscale=scale)
        true = models.rotate(x, torch.cat([angles[:4], angles[:12]]), scale)[..., order]
        torch.testing.assert_close(found.cpu(), true.float(), rtol=1e-4, atol=1e-4)


class TestPackedMrope(DistributedTest):
    world_size = (1, 2)

    def test_under_context_parallelism_and_the_fused_kernel(self):
        ranks, rank = dist.get_world_size(), dist.get_rank()
        initialize_model_parallel(context_parallel_size=ranks)
        options = {"context_parallel_size": ranks, "apply_rope_fusion": True}
        config = models.config_of(mrope_section=SECTION, **options)
        model = models.build(config, True, position_embedding_type="mrope")[0].module
        pieces = [each.chunk(2 * ranks) for each in torch.arange(16).split([4, 12])]
        own = torch.cat([torch.cat([each[rank], each[-1 - rank]]) for each in pieces])
        x = torch.randn(16, 2, models.WIDTH)
        true = models.rotate(x, mrope_angles())[own].float()
        for block in contextlib.nullcontext, mega_adapt.stock:
            for positions in POSITIONS, POSITIONS[..., own]:
                with block():
                    found = rotated_by(model, x[own], positions, packing(16))
                torch.testing.assert_close(found, true, rtol=1e-4, atol=1e-4)
