"""How `initialize_model_parallel` reads its arguments."""

import inspect
import os
import re
import textwrap
from unittest import mock

import mega_adapt
import pytest
import torch
import torch.distributed as dist
from mega_adapt.patches.parallel_state import PARALLEL_STATE, backends, split_rank
from megatron.core import parallel_state as ps

from tests_extend.commons import status_of
from tests_extend.harness.machine import ON_GPU
from tests_extend.harness.processes import run_code, write_files
from tests_extend.unit_tests.common import DistributedTest
from tests_extend.unit_tests.engine.test_other_releases import SKELETON
from tests_extend.unit_tests.parallel_state.test_parallel_state import destroy

TP, PP, VP = (f"{kind}_model_parallel_size" for kind in ("tensor", "pipeline", "virtual_pipeline"))
SPLIT = "pipeline_model_parallel_split_rank"
BACKEND = "pipeline_model_parallel_comm_backend"
JOBS_BACKEND = "nccl" if ON_GPU else "gloo"

# A call, then the sizes TP, PP and VP, the split rank and the pipeline's backend that it means.
ACCEPTED = [
    ((), {f"{TP}_": 2}, (2, 1, None, None, None)),
    ((1,), {PP: 2, f"{VP}_": 3, SPLIT: 1}, (1, 2, 3, 1, None)),
    ((1, 2, None), {f"{PP}_": 2, f"{VP}_": 2, SPLIT: None, f"{SPLIT}_": 1}, (1, 2, 2, 1, None)),
    ((1, 2, 2, 0), {}, (1, 2, 2, 0, None)),
    ((1, 2, None, torch.tensor([1]).numpy()[0]), {SPLIT: 1}, (1, 2, None, 1, None)),
    ((1, 2, None, 1, False, False), {}, (1, 2, None, 1, None)),
    ((1, 2, None, None, False, False), {}, (1, 2, None, None, None)),
    ((1, 2, None, "nccl"), {}, (1, 2, None, None, "nccl")),
    ((1, 2, None, "nccl", False, 1), {SPLIT: 1}, (1, 2, None, 1, "nccl")),
    ((1, 2), {"p2p_backend": " NCCL", "default_backend": "Nccl "}, (1, 2, None, None, "nccl")),
    ((1, 2), {"p2p_backend": "NCCL", BACKEND: "nccl"}, (1, 2, None, None, "nccl")),
    ((1, 2), {"p2p_backend": None, BACKEND: "nccl"}, (1, 2, None, None, "nccl")),
    ((1, 2), {"use_fp8_": True, "init_mpi_proc_group": False}, (1, 2, None, None, None)),
    (
        (1, 2),
        {"p2p_backend": JOBS_BACKEND, "default_backend": JOBS_BACKEND},
        (1, 2, None, None, "nccl" if ON_GPU else None),
    ),
]

# With virtual stages, which are the first thing that Megatron stores.
REFUSED = [
    ((), {f"{TP}_": 2}, ValueError, f"{TP}=1 and {TP}_=2"),
    ((), {f"{PP}_": 1}, ValueError, f"{PP}=2 and {PP}_=1"),
    ((), {f"{VP}_": 3}, ValueError, f"{VP}=2 and {VP}_=3"),
    ((), {SPLIT: 0, f"{SPLIT}_": 1}, ValueError, f"{SPLIT}=0 and {SPLIT}_=1"),
    ((0,), {SPLIT: 1}, ValueError, f"{SPLIT}=0 and {SPLIT}=1"),
    (("nccl",), {"p2p_backend": "ucc"}, ValueError, f"{BACKEND}='nccl' and p2p_backend='ucc'"),
    ((2,), {}, ValueError, "from 0 to 1, not 2"),
    ((-1,), {}, ValueError, "from 0 to 1, not -1"),
    ((), {SPLIT: 1.0}, TypeError, "an integer or None, not 1.0"),
    ((), {SPLIT: True}, TypeError, "an integer or None, not True"),
    ((1, False, 1), {}, TypeError, "(False, 1) after the split rank"),
    ((1, "nccl"), {}, TypeError, "pass them by keyword"),
    ((None,) * 99, {SPLIT: 1}, TypeError, "102 positional arguments"),
    ((1,), {"split": 1}, TypeError, "unexpected keyword argument 'split'"),
    ((), {"p2p_backend": "UCC"}, ValueError, "p2p_backend='ucc' cannot be honoured: this torch"),
    ((), {"p2p_backend": "ncl"}, ValueError, f"own backend, which is '{JOBS_BACKEND}'"),
    ((), {"p2p_backend": 1}, TypeError, "p2p_backend must be a backend's name"),
    ((), {"default_backend": "ucc"}, ValueError, "this torch has no UCC backend"),
    ((), {"init_mpi_proc_group": True}, ValueError, "built without MPI"),
    ((None, False, True), {}, ValueError, "built without MPI"),
    ((), {"use_fp8_": "no"}, TypeError, "use_fp8_ must be True or False"),
]


def having(present):
    """Whatever this torch was built with, UCC and MPI are both present or both absent."""
    return mock.patch.multiple(
        dist, is_ucc_available=lambda: present, is_mpi_available=lambda: present
    )


def start(*args, **kwargs):
    """Initialises afresh, and returns the backend asked of torch for each kind of group."""
    asked, new_group = {}, dist.new_group

    def recording(backend=None, group_desc=None, **options):
        asked[group_desc] = backend
        return new_group(backend=None if backend in ("ucc", "mpi") else backend, **options)

    destroy()
    with mock.patch.object(dist, "new_group", recording):
        ps.initialize_model_parallel(*args, create_gloo_process_groups=False, **kwargs)
    return asked


class TestCalls(DistributedTest):
    def test_each_spelling_means_what_it_did(self):
        for args, kwargs, expected in ACCEPTED:
            asked = start(*args, **kwargs)
            assert expected == (
                ps.get_tensor_model_parallel_world_size(),
                ps.get_pipeline_model_parallel_world_size(),
                ps.get_virtual_pipeline_model_parallel_world_size(),
                ps.get_pipeline_model_parallel_split_rank(),
                asked.pop("PIPELINE_MODEL_PARALLEL_GROUP"),
            ), (args, kwargs)
            assert set(asked.values()) == {None}
        assert "use_sharp" not in status_of("initialize_model_parallel").reason

        start(2, 1, None, None, True, p2p_backend=None)
        assert dist.get_process_group_ranks(ps.get_amax_reduction_group()) == [0, 1]
        assert "read as Apex's use_fp8_" in status_of("initialize_model_parallel").reason

        os.environ.pop("CUDA_DEVICE_MAX_CONNECTIONS", None)  # Megatron refuses UCC if it is 1
        with having(True):
            asked = start(1, 2, p2p_backend="ucc", init_mpi_proc_group=True)
        assert (asked["PIPELINE_MODEL_PARALLEL_GROUP"], asked[None]) == ("ucc", "mpi")

    def test_what_cannot_be_honoured_is_refused_with_nothing_changed(self):
        def assert_refused(args, kwargs, kind, message):
            before = dist.get_pg_count()
            with pytest.raises(kind, match=re.escape(message)):
                ps.initialize_model_parallel(1, 2, 2, *args, **kwargs)
            assert dist.get_pg_count() == before
            assert ps.get_virtual_pipeline_model_parallel_world_size() is None
            assert ps.get_pipeline_model_parallel_split_rank() is None

        with having(False):
            for case in REFUSED:
                assert_refused(*case)
        with having(True):
            assert_refused((), {"default_backend": "ucc"}, ValueError, "to init_process_group")
            with mock.patch.dict(os.environ, CUDA_DEVICE_MAX_CONNECTIONS="1"):
                assert_refused((), {"p2p_backend": "ucc"}, ValueError, "Raise that variable")
        with (
            mock.patch.object(backends, "_in_effect", str),  # as without the cpu feature
            mock.patch.object(dist, "is_nccl_available", return_value=True),
            mock.patch.object(torch.cuda, "is_available", return_value=False),
        ):
            assert_refused((), {"p2p_backend": "nccl"}, ValueError, "NCCL needs a GPU")
        if dist.get_rank() == 1:  # the refused calls' answers must not stand in for this one's
            mega_adapt.configure(disable="parallel_state")
        with pytest.raises(mega_adapt.PatchError, match="differ between ranks"):
            start(1, 2, 2, 1)
        mega_adapt.configure(disable="")
        start(1, 2, 2, 1)
        assert ps.get_pipeline_model_parallel_split_rank() == 1


@pytest.mark.parametrize(
    "args", [(), (1, 2, None, None), (1, 2, 2, None, True), (1, 2, None, None, True, 2, None)]
)
def test_todays_calls_reach_megatron_untouched(args):
    original = mock.Mock(__signature__=inspect.signature(ps.initialize_model_parallel))
    result = PARALLEL_STATE.patches[0].wrapper(original, PARALLEL_STATE.records[0])(
        *args, order="tp-pp-dp"
    )
    original.assert_called_once_with(*args, order="tp-pp-dp")
    assert result is original.return_value


def test_an_older_call_returns_what_megatron_returns():
    ours = PARALLEL_STATE.patches[0].wrapper(
        lambda *args, **kwargs: kwargs, PARALLEL_STATE.records[0]
    )
    assert ours(2, **{f"{PP}_": 4}) == {TP: 2, PP: 4}
    assert ours(2, 4, None, 0)[PP] == 4
    split_rank.clear()


@pytest.mark.parametrize("name", ["initialize_model_parallel", "destroy_model_parallel"])
def test_the_signatures_are_megatrons(name):
    ours = getattr(ps, name)
    assert ours is not inspect.unwrap(ours)
    assert inspect.signature(ours) == inspect.signature(inspect.unwrap(ours))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ("del create_group", "no longer has create_group"),
        ("def initialize_model_parallel(tp): pass", f"no longer has the parameter {TP}"),
        (f"def initialize_model_parallel({SPLIT}): pass", f"already has the parameter {SPLIT}"),
    ],
)
def test_a_release_that_does_not_fit_is_refused(tmp_path, change, cause):
    files = {f"megatron/core/{name}": textwrap.dedent(text) for name, text in SKELETON.items()}
    files["megatron/core/parallel_state.py"] += change
    write_files(tmp_path, {**files, "megatron/__init__.py": ""})
    code = "import mega_adapt, megatron.core"
    result = run_code(code, path=[tmp_path], fails=True, MEGA_ADAPT_DISABLE="losses")
    assert cause in result.stderr.splitlines()[-1]
    assert "MEGA_ADAPT_DISABLE=parallel_state" in result.stderr
