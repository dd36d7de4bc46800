"""The package as it is installed, away from the checkout."""

import json
import os
import shutil
import zipfile
from pathlib import Path

import pip
import pytest

from tests_extend.machine import ROOT
from tests_extend.processes import HERE, python, write_files
from tests_extend.system_tests.test_example import EXAMPLE, SMALL, printed_losses

NOT_SOURCE = shutil.ignore_patterns(".*", "build", "dist", "*.egg-info", "__pycache__")


def test_a_wheel_built_from_the_sdist_holds_every_file_and_runs_the_example(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT, source, symlinks=True, ignore=NOT_SOURCE)
    python("-m", "build", "--no-isolation", "--outdir", tmp_path, source)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        packed = {name for name in wheel.namelist() if ".dist-info/" not in name}
        wheel.extractall(site)
    assert packed == {
        *(str(file.relative_to(ROOT)) for file in (ROOT / "mega_adapt").rglob("*.py")),
        *(f"mega_adapt/{file.relative_to(ROOT)}" for file in (ROOT / "patches").rglob("*.py")),
    }

    away = {"cwd": tmp_path, "path": [site], "cold": True, **HERE}
    found = python("-c", "import mega_adapt.patches as p; print(p.__file__)", **away).stdout
    assert found.startswith(f"{site}{os.sep}")
    result = python(shutil.copy(EXAMPLE, tmp_path), *SMALL, "--steps", 20, **away)
    assert "losses active" in result.stderr
    first, last = printed_losses(result.stdout)
    assert last < first - 1


@pytest.mark.parametrize(
    "torch_version", ["2.8.0a0+5228986c39.nv25.6", "2.9.0a0+145a3a7bda.nv25.10", "2.11.0a0+eb65b36"]
)
def test_pip_leaves_a_containers_torch_and_triton_alone(tmp_path, torch_version):
    """With no index, pip fails if it wants anything but what is there."""
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT, source, symlinks=True, ignore=NOT_SOURCE)
    installed = {
        "torch": torch_version,
        "pytorch_triton": "3.3.0+git96316ce52.nvinternal",
        "megatron_core": "0.16.1",
        "numpy": "1.26.4",
        "psutil": "7.0.0",
        "pyyaml": "6.0.2",
        "wrapt": "1.17.2",
    }
    metadata = "Metadata-Version: 2.1\nName: {}\nVersion: {}\n".format
    write_files(site, {f"{n}-{v}.dist-info/METADATA": metadata(n, v) for n, v in installed.items()})
    for tool in "pip", "setuptools", "_distutils_hack":
        (site / tool).symlink_to(Path(pip.__file__).parents[1] / tool)
    options = "--isolated install --dry-run --no-index --no-build-isolation --quiet --report -"
    # -S hides the packages that are really installed.
    report = python("-S", "-m", "pip", *options.split(), source, path=[site], cwd=tmp_path).stdout
    assert [each["metadata"]["name"] for each in json.loads(report)["install"]] == ["mega_adapt"]
