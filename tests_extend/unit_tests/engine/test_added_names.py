"""Patches that add a name, shown with the split rank's getter on a skeleton of Megatron."""

import textwrap

import pytest

from tests_extend.harness.processes import run_code, write_files
from tests_extend.unit_tests.engine.test_other_releases import SKELETON

NAME = "get_pipeline_model_parallel_split_rank"
EARLY = "import mega_adapt\nfrom megatron.core import parallel_state"
LATE = "from megatron.core import parallel_state\nimport mega_adapt"
ROW = f"def row(): return next(r for r in mega_adapt.status() if r.target.endswith(':{NAME}'))"


@pytest.fixture
def run(tmp_path):
    def run(imports, code, also_defined="", disable=""):
        files = {f"megatron/core/{name}": textwrap.dedent(text) for name, text in SKELETON.items()}
        files["megatron/core/parallel_state.py"] += also_defined
        write_files(tmp_path, {**files, "megatron/__init__.py": ""})
        script = "\n".join([imports, ROW, textwrap.dedent(code)])
        # The losses would import torch, which is slow.
        run_code(script, path=[tmp_path], MEGA_ADAPT_DISABLE=f"losses,{disable}")

    return run


@pytest.mark.parametrize("imports", [EARLY, LATE], ids=["early", "late"])
def test_the_name_is_added_pickles_and_shows_in_the_status(run, imports):
    code = f"""
        import pickle
        from megatron.core.parallel_state import {NAME} as get
        assert (row().state, row().ran) == ("active", False)
        parallel_state.set_pipeline_model_parallel_split_rank(3)
        assert get() == 3 and row().ran
        assert b"megatron.core.parallel_state" in pickle.dumps(get)
        assert pickle.loads(pickle.dumps(get)) is get
    """
    run(imports, code)


def test_the_name_is_not_added_until_its_feature_is_on_and_then_stays(run):
    code = f"""
        assert row().state == "disabled" and not hasattr(parallel_state, "{NAME}")
        mega_adapt.configure(disable="losses")
        assert row().state == "active"
        mega_adapt.configure(disable="all")
        assert parallel_state.{NAME}() is None
    """
    run(EARLY, code, disable="parallel_state")


@pytest.mark.parametrize("imports", [EARLY, LATE], ids=["early", "late"])
def test_a_release_that_has_the_name_keeps_its_own(run, imports):
    code = f"""
        assert parallel_state.{NAME}() == "theirs"
        assert row().state == "displaced" and "by megatron.core.parallel_state" in row().reason
    """
    run(imports, code, also_defined=f"def {NAME}(): return 'theirs'")


def test_a_user_can_patch_the_name_before_it_is_added(run):
    imports = f"""
        import mega_adapt
        target = "megatron.core.parallel_state:{NAME}"
        mega_adapt.register_patch(target, lambda original: lambda: ("mine", original()))
        from megatron.core import parallel_state
    """
    run(textwrap.dedent(imports), f"assert parallel_state.{NAME}() == ('mine', None)")
