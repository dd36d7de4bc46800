"""The groups. Expected ranks are worked out here: tensor-parallel ranks are adjacent."""

import contextlib
import datetime
import inspect
from unittest import mock

import mega_adapt
import pytest
import torch
import torch.distributed as dist
from megatron.core import ModelParallelConfig
from megatron.core import parallel_state as ps
from megatron.core.tensor_parallel import VocabParallelEmbedding

from tests_extend.commons import status_of
from tests_extend.harness.machine import DEVICE, ON_GPU
from tests_extend.unit_tests.common import DistributedTest

SIDES = ("encoder", "decoder")


def destroy():
    if not ON_GPU:  # gloo fails a rank that is still connecting when its peer hangs up
        dist.barrier()
    ps.destroy_model_parallel()


def start(*args, stock=False, **kwargs):
    """Initialises afresh, and returns how many process groups that made in the whole job."""
    destroy()
    before = dist.get_pg_count()
    initialize = ps.initialize_model_parallel
    (inspect.unwrap(initialize) if stock else initialize)(
        *args, create_gloo_process_groups=False, **kwargs
    )
    return dist.get_pg_count() - before


def groups_here():
    return len(dist.distributed_c10d._world.pg_names)


def is_member(side):
    return getattr(ps, f"is_rank_in_{side}_relative_position_embedding_group")()


def group_of(side):
    return getattr(ps, f"get_{side}_relative_position_embedding_group")()


def assert_groups(encoder, decoder):
    for side, ranks in zip(SIDES, (encoder, decoder), strict=True):
        assert is_member(side) is (dist.get_rank() in ranks), side
        if dist.get_rank() in ranks:
            assert dist.get_process_group_ranks(group_of(side)) == ranks, side
        else:
            with pytest.raises(AssertionError, match=f"not a member. Ask is_rank_in_{side}_"):
                group_of(side)


def assert_sums(encoder, decoder):
    for side, ranks in zip(SIDES, (encoder, decoder), strict=True):
        if dist.get_rank() in ranks:
            total = torch.tensor(2.0 ** dist.get_rank(), device=DEVICE)
            dist.all_reduce(total, group=group_of(side))
            assert total.item() == sum(2**rank for rank in ranks), side


def assert_layout(tp, pp):
    """Returns this rank's pipeline."""
    rank = dist.get_rank()
    assert ps.get_tensor_model_parallel_world_size() == tp
    assert ps.get_pipeline_model_parallel_world_size() == pp
    assert ps.get_data_parallel_world_size() == 1
    assert ps.get_tensor_model_parallel_rank() == rank % tp
    assert ps.get_pipeline_model_parallel_rank() == rank // tp
    assert ps.get_tensor_model_parallel_src_rank() == rank - rank % tp
    return list(range(rank % tp, tp * pp, tp))


def assert_cleared():
    assert not ps.model_parallel_is_initialized()
    assert ps.get_pipeline_model_parallel_split_rank() is None
    for side in SIDES:
        assert is_member(side) is False
        with pytest.raises(AssertionError, match="Call initialize_model_parallel"):
            group_of(side)


class TestEveryLayout(DistributedTest):
    world_size = (4, 8)

    @pytest.mark.slow_but("4ranks")
    def test_with_no_split_a_split_of_0_and_one_in_the_middle(self):
        world = dist.get_world_size()
        assert_cleared()
        for tp in (size for size in (1, 2, 4, 8) if size <= world):
            pp = world // tp
            sizes = {"tensor_model_parallel_size_": tp, "pipeline_model_parallel_size_": pp}

            usual = start(**sizes)
            pipeline, before = assert_layout(tp, pp), groups_here()
            assert ps.get_pipeline_model_parallel_split_rank() is None
            assert_groups(pipeline[:1], pipeline[:1])
            assert groups_here() == before

            assert start(**sizes, pipeline_model_parallel_split_rank_=0) == usual
            assert_layout(tp, pp)
            assert ps.get_pipeline_model_parallel_split_rank() == 0
            assert_groups([], pipeline)
            if pp == 1:
                continue

            middle = pp // 2
            made = start(
                **sizes,
                virtual_pipeline_model_parallel_size_=2,
                pipeline_model_parallel_split_rank_=middle,
            )
            # Two for each pipeline, but a lone first stage has the position embedding's.
            assert made - usual == tp * (1 if middle == 1 else 2)
            assert_layout(tp, pp)
            assert ps.get_virtual_pipeline_model_parallel_world_size() == 2
            assert ps.get_virtual_pipeline_model_parallel_rank() == 0
            assert ps.get_pipeline_model_parallel_split_rank() == middle
            ps.set_pipeline_model_parallel_split_rank(77)
            assert ps.get_pipeline_model_parallel_split_rank() == 77
            assert_groups(pipeline[:middle], pipeline[middle:])
            if pp == 4:  # once, as NCCL is slow to connect
                assert_sums(pipeline[:middle], pipeline[middle:])
            destroy()
            assert_cleared()
        rows = [row for row in mega_adapt.status() if row.feature == "parallel_state"]
        assert all(row.ran for row in rows if "Embedding" not in row.target)  # no model is built


class TestGroups(DistributedTest):
    world_size = 4

    def test_an_embedding_at_the_split_needs_its_groups_named(self):
        config = ModelParallelConfig(use_cpu_initialization=True, perform_initialization=False)

        def build():
            return VocabParallelEmbedding(8, 4, init_method=None, config=config)

        start(1, 4, None, 2)
        refused = pytest.raises(ValueError, match="get_embedding_ranks")
        with refused if dist.get_rank() == 2 else contextlib.nullcontext():
            build()
        groups = {f"get_{it}_ranks": lambda r: r[::2] for it in ("embedding", "position_embedding")}
        start(1, 4, None, 2, **groups)
        assert build().weight.shape == (8, 4)

    def test_megatrons_own_groups_stay_as_in_stock(self):
        def megatrons():
            return {
                name: dist.get_process_group_ranks(value)
                for name, value in vars(ps).items()
                if isinstance(value, dist.ProcessGroup)
            }

        count, expected = start(1, 4, stock=True), megatrons()
        assert "_PIPELINE_MODEL_PARALLEL_GROUP" in expected
        assert (start(1, 4), megatrons()) == (count, expected)
        assert_groups([0], [0])
        assert status_of("initialize_model_parallel").reason == ""

        # This is how a script gets the embedding groups that a split used to give.
        start(
            *(1, 4, None, 2),
            get_embedding_ranks=lambda ranks: [ranks[0], ranks[2], ranks[-1]],
            get_position_embedding_ranks=lambda ranks: [ranks[0], ranks[2]],
        )
        assert ps.is_rank_in_position_embedding_group() == (dist.get_rank() in (0, 2))
        assert status_of("initialize_model_parallel").reason == ""

        assert (start(1, 4, None, 2), megatrons()) == (count + 2, expected)
        assert "no longer joins the embedding" in status_of("initialize_model_parallel").reason

    def test_they_follow_megatrons_order_and_timeout_and_ignore_overrides(self):
        first = dist.get_rank() // 2 * 2
        with mock.patch.object(dist, "new_group", wraps=dist.new_group) as new_group:
            start(1, 2, None, 1, order="tp-cp-ep-pp-dp", distributed_timeout_minutes=7)
        ours = [call.kwargs for call in new_group.mock_calls if "RELATIVE" in str(call)]
        assert [call["ranks"] for call in ours] == [[1], [3]]
        assert {call["timeout"] for call in ours} == {datetime.timedelta(minutes=7)}
        ps.set_pipeline_model_parallel_rank(0)
        ps.set_pipeline_model_parallel_world_size(1)
        assert_groups([first], [first + 1])

        start(4, 1, None, 2)  # one stage takes any split
        assert_groups([dist.get_rank()], [])

    def test_a_first_stage_without_a_group_of_its_own_makes_one_alone_when_asked(self):
        moved = {"get_position_embedding_ranks": lambda ranks: [ranks[0], ranks[-1]]}
        usual = start(1, 4, stock=True, **moved)
        for _ in range(2):
            assert start(1, 4, **moved) == usual
            before = groups_here()
            assert_groups([0], [0])
            assert groups_here() - before == (dist.get_rank() == 0)

        start(1, 4, **moved)
        if dist.get_rank() == 0:
            world, bound, new_group = dist.group.WORLD, [], dist.new_group

            def watched(**options):
                bound.append(world.bound_device_id)
                assert bound == [None], "NCCL would wait for the other ranks"
                return new_group(**options)

            world.bound_device_id = torch.device("cuda:0")
            with mock.patch.object(dist, "new_group", watched):
                group_of("encoder")
            assert (bound, str(world.bound_device_id)) == ([None], "cuda:0")
            world.bound_device_id = None
        assert_sums([0], [0])

    def test_the_split_lasts_until_megatron_is_destroyed(self):
        ps.set_pipeline_model_parallel_split_rank(rank="anything")
        ps.initialize_model_parallel(1, 4, create_gloo_process_groups=False)
        assert ps.get_pipeline_model_parallel_split_rank() == "anything"
        assert_groups([0], [0])
        ps.set_pipeline_model_parallel_split_rank(pipeline_model_parallel_split_rank=None)
        assert ps.get_pipeline_model_parallel_split_rank() is None
        with pytest.raises(TypeError, match="exactly one value"):
            ps.set_pipeline_model_parallel_split_rank()

        with mega_adapt.stock():
            start(1, 4, None, 3)
        with pytest.raises(AssertionError, match="already initialized"):
            ps.initialize_model_parallel(1, 4, None, 1)
        with pytest.raises(TypeError):
            ps.destroy_model_parallel(refused=True)
        assert ps.get_pipeline_model_parallel_split_rank() == 3
        assert_groups([0, 1, 2], [3])

        mega_adapt.configure(disable="parallel_state")
        destroy()
        assert_cleared()
        with pytest.raises(TypeError, match="unexpected keyword"):
            start(pipeline_model_parallel_split_rank=0)
        start(1, 4)
        assert_groups([0], [0])
