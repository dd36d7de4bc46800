import random
import re
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from mega_adapt import ops
from tensordict import TensorDict, lazy_stack
from torch.distributed.device_mesh import init_device_mesh

from tests_extend.harness.machine import DEVICE
from tests_extend.unit_tests.common import DistributedTest

DTYPES = [torch.bool, torch.int8, torch.bfloat16, torch.float32, torch.int64, torch.complex128]


def objects(values):
    array = np.empty(len(values), dtype=object)
    array[:] = values
    return array


def proto(batch, **arrays):
    return SimpleNamespace(batch=batch, non_tensor_batch=arrays, meta_info={})


def rollout(rank, rows=2, device=None, make=SimpleNamespace):
    first = 100 * rank
    tensors = {
        "ids": torch.arange(first, first + rows * 3).view(rows, 3),
        "reward": torch.arange(rows) / 4 + rank,
    }
    return make(
        batch=TensorDict(tensors, batch_size=[rows], device=device),
        non_tensor_batch={
            "turns": objects([{"rank": rank, "row": row} for row in range(rows)]),
            "source": np.array(["é" * (rank + 1)] * rows, dtype=str),
            "score": np.arange(rows * 2.0).reshape(rows, 2) + first,
        },
        meta_info={"rank": rank},
    )


def assert_holds(data, parts):
    torch.testing.assert_close(
        data.batch.cpu().to_dict(), torch.cat([p.batch for p in parts]).to_dict(), rtol=0, atol=0
    )
    assert list(data.batch.shape) == [sum(len(part.batch) for part in parts)]
    assert list(data.non_tensor_batch) == list(parts[0].non_tensor_batch)
    for key, array in data.non_tensor_batch.items():
        assert array.dtype.kind == parts[0].non_tensor_batch[key].dtype.kind
        assert array.tolist() == [x for p in parts for x in p.non_tensor_batch[key].tolist()]


def random_batch(seed, rank):
    """The keys, dtypes and widths follow the seed; rows, values and key order the rank too."""
    shared, own = random.Random(seed), random.Random(f"{seed} {rank}")
    generator = torch.Generator().manual_seed(own.getrandbits(32))
    rows = own.choice([0, 1, 1, 2, 5])
    tensors = []
    for index in range(shared.randint(1, 7)):
        widths = [shared.choice([0, 1, 3, 7]) for _ in range(shared.randint(0, 2))]
        values = torch.randint(-9, 9, (rows, *widths, 2), generator=generator)
        tensors.append((f"key{index}", values.to(shared.choice(DTYPES))[..., 0]))  # strided
    own.shuffle(tensors)
    return proto(TensorDict(dict(tensors), batch_size=[rows]))


class TestOnAMesh(DistributedTest):
    world_size = 4

    def gather_over_dp(self, make):
        group = init_device_mesh(DEVICE, (2, 2), mesh_dim_names=("dp", "tp")).get_group("dp")
        rank = dist.get_rank()
        data = rollout(rank, rows=rank + 1, make=make)
        meta_info = data.meta_info
        assert ops.all_gather_data_proto(data=data, process_group=group) is None
        assert_holds(data, [rollout(peer, peer + 1) for peer in (rank % 2, rank % 2 + 2)])
        assert data.meta_info is meta_info
        assert meta_info == {"rank": rank}
        return data

    def test_the_dp_group_gathers_in_rank_order(self):
        self.gather_over_dp(SimpleNamespace)

    def test_verls_own_class(self):
        data = self.gather_over_dp(pytest.importorskip("verl.protocol").DataProto)
        data.check_consistency()
        assert [len(half) for half in data.chunk(2)] == [len(data) // 2] * 2

    def test_a_rank_outside_the_group_is_told(self):
        group = dist.new_group([1, 3])
        data = rollout(dist.get_rank())
        if dist.get_rank() % 2:
            ops.all_gather_data_proto(data, group)
            assert_holds(data, [rollout(1), rollout(3)])
        else:
            with pytest.raises(ValueError, match="not in process_group"):
                ops.all_gather_data_proto(data, group)


class TestBatches(DistributedTest):
    world_size = (1, 3)

    def test_random_batches(self):
        for seed in range(60):
            data = random_batch(seed, dist.get_rank())
            order = list(data.batch.keys())
            ops.all_gather_data_proto(data, None)
            assert_holds(data, [random_batch(seed, rank) for rank in range(self.world_size)])
            assert list(data.batch.keys()) == order

    def test_tensors_return_to_the_batchs_device_or_stay_on_the_collectives(self):
        for device in ("cpu", DEVICE, None):
            data = rollout(dist.get_rank(), device=device)
            before = data.batch.device
            ops.all_gather_data_proto(data, None)
            assert data.batch.device == before
            assert {tensor.device.type for tensor in data.batch.values()} == {device or DEVICE}
            assert_holds(data, [rollout(rank) for rank in range(self.world_size)])

    def test_nested_lazy_plain_empty_and_absent_batches(self):
        ranks = list(range(self.world_size))
        mine = torch.full((1, 2), float(dist.get_rank()), requires_grad=True)
        expected = [[rank, rank] for rank in ranks]

        def gathered(batch):
            data = proto(batch, rank=np.array([dist.get_rank()]))
            ops.all_gather_data_proto(data, None)
            assert data.non_tensor_batch["rank"].tolist() == ranks
            return data.batch

        nested = gathered(TensorDict({"in": TensorDict({"x": mine}, [1, 2])}, [1]))
        assert nested["in", "x"].tolist() == expected
        assert nested["in"].shape == (self.world_size, 2)
        assert not nested["in", "x"].requires_grad
        assert gathered(lazy_stack([TensorDict({"x": mine[0]})]))["x"].tolist() == expected
        assert gathered({"x": mine})["x"].tolist() == expected
        assert gathered(TensorDict({}, [1])).shape == (self.world_size,)
        assert gathered(None) is None

    def test_collectives_do_not_grow_with_the_keys(self):
        def collectives(keys):
            tensors = {f"t{i}": torch.ones(2, dtype=DTYPES[i % len(DTYPES)]) for i in range(keys)}
            data = proto(TensorDict(tensors, [2]), **{f"a{i}": np.ones(2) for i in range(keys)})
            with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as run:
                ops.all_gather_data_proto(data, None)
            return sum(event.name.startswith("c10d::") for event in run.events())

        assert collectives(1) == collectives(20) == 3


def jagged():
    return torch.nested.nested_tensor([torch.ones(1), torch.ones(2)], layout=torch.jagged)


# What rank 1 does to its batch, and what every rank must then be told.
FAULTS = [
    (lambda d: d.batch.pop("ids"), "batch['ids'] is torch.int64 [rows, 3] on rank 0 and missing"),
    (lambda d: d.batch.set("more", torch.ones(2)), "batch['more'] is missing on rank 0"),
    (lambda d: d.batch.set("ids", d.batch["ids"].double()), "torch.float64 [rows, 3] on rank 1"),
    (lambda d: d.batch.set("ids", d.batch["ids"][:, :2]), "torch.int64 [rows, 2] on rank 1"),
    (lambda d: d.batch.set("ids", jagged()), "batch['ids'] is jagged or sparse"),
    (lambda d: d.batch.set_non_tensor("note", "text"), "batch['note'] is not a tensor"),
    (lambda d: setattr(d, "batch", None), "batch is TensorDict [rows] on rank 0 and missing"),
    (lambda d: setattr(d.batch, "batch_size", []), "batch has no rows"),
    (lambda d: d.non_tensor_batch.pop("turns"), "non_tensor_batch['turns'] is object [rows]"),
    (lambda d: d.non_tensor_batch.update(source=np.ones(2)), "str_ [rows] on rank 0 and float64"),
    (lambda d: d.non_tensor_batch.update(score=[1, 2]), "['score'] is not an array"),
    (lambda d: d.non_tensor_batch["turns"].fill(x for x in ()), "cannot pickle 'generator'"),
]


class TestBadBatches(DistributedTest):
    world_size = 3

    def test_every_rank_is_told_and_keeps_its_batch(self):
        for spoil, message in FAULTS:
            data = rollout(dist.get_rank())
            if dist.get_rank() == 1:
                spoil(data)
            batch, arrays = data.batch, data.non_tensor_batch
            with pytest.raises(ValueError, match=re.escape(message)):
                ops.all_gather_data_proto(data, None)
            assert data.batch is batch
            assert data.non_tensor_batch is arrays
        data = rollout(dist.get_rank())
        ops.all_gather_data_proto(data, None)
        assert_holds(data, [rollout(rank) for rank in range(3)])

    def test_a_rank_that_cannot_unpickle_strands_no_other(self):
        data = rollout(dist.get_rank())
        if dist.get_rank() == 1:
            with (
                mock.patch("pickle.loads", side_effect=ImportError("no such class")),
                pytest.raises(ImportError, match="no such class"),
            ):
                ops.all_gather_data_proto(data, None)
            assert_holds(data, [rollout(1)])
        else:
            ops.all_gather_data_proto(data, None)
            assert_holds(data, [rollout(rank) for rank in range(3)])
