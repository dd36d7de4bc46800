"""When mega_adapt is imported, relative to the real Megatron."""

import importlib.util

from mega_adapt._engine.applying import named_features

from tests_extend.harness.machine import ON_GPU
from tests_extend.harness.processes import HERE, python, run_code, write_files

HAS_TE = importlib.util.find_spec("transformer_engine") is not None

# Nothing that Megatron's models can reach may still be the original.
NO_STALE_COPY = """
import sys
from megatron.core.models.gpt import GPTModel, gpt_layer_specs
names = "vocab_parallel_cross_entropy", "fused_vocab_parallel_cross_entropy"
copies = [
    value
    for name, module in list(sys.modules.items()) if name.startswith(("megatron.", "__main__"))
    for value in list(vars(module).values())
    if type(value) is type(lambda: 0) and value.__name__ in names
]
assert len(copies) >= 4 and len(set(copies)) == 2, copies
for function in *copies, GPTModel.compute_language_model_loss:
    assert function.__globals__["__name__"].startswith("mega_adapt"), function
    assert not hasattr(function.__wrapped__, "__wrapped__"), "patched twice"
from mega_adapt._engine.process import PROCESS
optional = {record.target for record in PROCESS.records if record.patch.optional}
rows = [row for row in mega_adapt.status() if row.feature != "cpu" and row.target not in optional]
assert {row.state for row in rows} == {"active"}
"""


def test_the_import_loads_nothing_heavy_and_reads_no_arguments():
    code = """
        import sys
        del sys.argv
        import mega_adapt
        assert {row.state for row in mega_adapt.status()} == {"waiting", "disabled"}
        heavy = {"torch", "triton", "megatron", "numpy"} & set(sys.modules)
        assert not heavy, heavy
    """
    result = run_code(code, cold=True)
    assert result.stdout + result.stderr == ""


def test_importing_first_and_again_patches_once_with_the_signatures_kept():
    result = run_code(
        "import importlib, inspect, sys, mega_adapt\n"
        "importlib.reload(mega_adapt)\n"
        "import megatron.core\n"
        "del sys.modules['mega_adapt']\n"
        "import mega_adapt\n"
        f"{NO_STALE_COPY}"
        "assert all(inspect.signature(f) == inspect.signature(f.__wrapped__) for f in copies)\n"
        "print(sys.modules['torch'].cuda.is_initialized())\n",
        cold=ON_GPU,
    )
    if ON_GPU:  # where CUDA starts, it must be Megatron's own doing
        stock = "import torch, megatron.core.models.gpt; print(torch.cuda.is_initialized())"
        assert result.stdout == run_code(stock, cold=True).stdout


def test_importing_after_megatron_rebinds_every_copy():
    run_code(
        "import sys; sys.argv[:] = ['uvicorn', '--tp', 'x']\n"
        "from megatron.core.tensor_parallel import vocab_parallel_cross_entropy as renamed\n"
        "import megatron.core.models.gpt\n"
        "import mega_adapt\n"
        f"{NO_STALE_COPY}"
        "assert renamed in copies\n"
    )


def test_a_copy_that_cannot_be_rebound_raises_with_nothing_patched():
    run_code("""
        import functools, pytest
        from megatron.core import tensor_parallel
        from megatron.core.models.gpt import GPTModel
        original = tensor_parallel.vocab_parallel_cross_entropy
        held = functools.partial(original, label_smoothing=0.1)
        for attempt in range(2):
            with pytest.raises(RuntimeError, match="held by a partial.*above every Megatron"):
                import mega_adapt
        assert tensor_parallel.vocab_parallel_cross_entropy is held.func
        assert not hasattr(GPTModel.compute_language_model_loss, "__wrapped__")
    """)


def test_the_status_command_shows_what_applies():
    result = python("-m", "mega_adapt", "status", MEGA_ADAPT_DISABLE="head", **HERE)
    heading, *lines = result.stdout.splitlines()
    assert result.stderr == ""
    assert heading.endswith("(the TE stack)" if HAS_TE else "(the pip stack)")
    said = dict(line.split(maxsplit=1) for line in lines)
    said.pop("rl", None)  # it is there if a framework is installed
    assert list(said) == [f.name for f in named_features() if f.name not in ("rl", "compare")]
    assert (said["losses"], said["head"]) == ("on, has not run", "off")


def test_the_status_command_shows_every_patch_on_request():
    table = python("-m", "mega_adapt", "status", "--all", **HERE).stdout
    rows = [line.split() for line in table.splitlines() if line.startswith("losses")]
    of_te = rows.pop(2)
    assert [row[2:] for row in rows] == [["active", "no"]] * 5
    assert of_te[1].endswith(":te_parallel_cross_entropy")
    assert of_te[2] == ("active" if HAS_TE else "absent")


def test_disabling_everything_leaves_megatron_and_torch_as_they_are():
    run_code(
        """
        import gc, os, sys
        before = list(sys.meta_path), dict(os.environ)
        import mega_adapt
        assert (sys.meta_path, os.environ) == before and "wrapt" not in sys.modules
        import megatron.core.models.gpt, megatron.core.optimizer
        assert {row.state for row in mega_adapt.status()} == {"disabled"}
        # Every stand-in, on any class or module, is a function of ours around an original.
        functions = [each for each in gc.get_objects() if type(each) is type(lambda: 0)]
        ours = [f for f in functions if f.__globals__.get("__name__", "").startswith("mega_adapt")]
        assert ours and all(f.__module__.startswith(("mega_adapt", "typing")) for f in ours)
        assert not hasattr(megatron.core.parallel_state.initialize_model_parallel, "__wrapped__")
        """,
        MEGA_ADAPT_DISABLE="all",
    )


def test_the_status_command_says_when_megatron_is_missing(tmp_path):
    write_files(tmp_path, {"megatron/__init__.py": ""})
    result = python("-m", "mega_adapt", "status", path=[tmp_path], fails=True)
    assert "cannot" in result.stderr
    assert "active" not in result.stdout
