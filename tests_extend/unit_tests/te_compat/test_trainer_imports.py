"""A trainer's own files may import Transformer Engine. Nobody else finds it."""

import pytest

from tests_extend.harness.machine import HAS_TE
from tests_extend.harness.processes import run_code, write_files

pytestmark = pytest.mark.skipif(HAS_TE, reason="it is installed")

FILES = {
    "mcore_bridge/__init__.py": "",
    "mcore_bridge/layers.py": """
        from importlib.metadata import version
        import transformer_engine.pytorch as te
        from transformer_engine.pytorch import LayerNorm

        try:
            import transformer_engine
            HAVE_TE = True
        except ImportError:
            HAVE_TE = False

        class Adapter(te.Linear):
            branches: tuple[te.ops.Sequential, LayerNorm] | None

        def release():
            return version("transformer-engine")

        def uses_flash():
            from transformer_engine.pytorch.attention import Flash
            return bool(Flash.is_installed)
    """,
    "another.py": "import transformer_engine",
}


def test_a_trainer_loads_and_gets_an_error_that_names_what_it_then_uses(tmp_path):
    write_files(tmp_path, FILES)
    code = """
        import importlib.util, sys
        import mega_adapt, pytest
        from mcore_bridge import layers

        assert not layers.HAVE_TE
        assert not isinstance(object(), layers.te.Linear)
        assert layers.te.LayerNorm is layers.LayerNorm
        assert not hasattr(layers.Adapter, "weight")
        assert layers.release() == "2.21.0"
        with layers.te.fp8_autocast(enabled=False):
            pass
        for use, name in (
            (layers.Adapter, "pytorch.Linear"),
            (layers.te.ops.Sequential, "pytorch.ops.Sequential"),
            (lambda: layers.te.fp8_autocast(enabled=True), "pytorch.fp8_autocast"),
            (layers.uses_flash, "pytorch.attention.Flash.is_installed"),
        ):
            with pytest.raises(ImportError, match=f"uses transformer_engine.{name},"):
                use()

        assert importlib.util.find_spec("transformer_engine") is None
        assert not [name for name in sys.modules if name.startswith("transformer_engine")]
        with pytest.raises(ModuleNotFoundError):
            import another
    """
    run_code(code, path=[tmp_path])


@pytest.mark.parametrize("disabled", ["layers", "all"])
def test_without_the_feature_the_import_fails(tmp_path, disabled):
    write_files(tmp_path, FILES)
    code = "import mega_adapt, mcore_bridge.layers"
    result = run_code(code, path=[tmp_path], fails=True, MEGA_ADAPT_DISABLE=disabled)
    assert "No module named 'transformer_engine'" in result.stderr


def test_an_installed_package_is_the_one_that_a_trainer_gets(tmp_path):
    files = {"mcore_bridge/__init__.py": "", "mcore_bridge/real.py": FILES["another.py"]}
    write_files(tmp_path, files | {"transformer_engine.py": "REAL = 7"})
    code = "import mega_adapt, mcore_bridge.real as it; assert it.transformer_engine.REAL == 7"
    run_code(code, path=[tmp_path])
