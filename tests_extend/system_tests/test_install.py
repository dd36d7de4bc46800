"""The package as it is installed, away from the checkout."""

import functools
import json
import os
import shutil
import zipfile
from importlib import metadata
from pathlib import Path

import pip
import pytest
from packaging.requirements import Requirement

from tests_extend.harness.machine import ROOT
from tests_extend.harness.processes import HERE, python, write_files
from tests_extend.support.release import RELEASE
from tests_extend.system_tests.test_example import EXAMPLE, SMALL, printed_losses

NOT_SOURCE = shutil.ignore_patterns(".*", "build", "dist", "*.egg-info", "__pycache__")


def link_requirements(distribution, site, extras=frozenset(), seen=None):
    """Links into `site` what pip would install for it, from the packages of this environment."""
    seen = set() if seen is None else seen
    for required in map(Requirement, distribution.requires or ()):
        marker, key = required.marker, (required.name, *required.extras)
        if key in seen or (
            marker and not any(marker.evaluate({"extra": e}) for e in {"", *extras})
        ):
            continue
        seen.add(key)
        found = metadata.distribution(required.name)
        for name in {file.parts[0] for file in found.files} - {"..", "__pycache__"}:
            if not (site / name).is_symlink():
                (site / name).symlink_to(found.locate_file(name))
        link_requirements(found, site, required.extras, seen)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from the sdist."""
    folder = tmp_path_factory.mktemp("build")
    shutil.copytree(ROOT, folder / "source", symlinks=True, ignore=NOT_SOURCE)
    python("-m", "build", "--no-isolation", "--outdir", folder, folder / "source")
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as file:
        yield file


@pytest.fixture
def installed(wheel, tmp_path):
    """Runs Python with nothing to import but the wheel and the dependencies that it declares."""
    site = tmp_path / "site"
    wheel.extractall(site)
    link_requirements(metadata.Distribution.at(next(site.glob("*.dist-info"))), site)
    away = {"cwd": tmp_path, "PYTHONPATH": str(site), **HERE}
    return functools.partial(python, "-S", **away)  # -S hides the packages of this environment


def test_the_wheel_holds_every_file(wheel, installed, tmp_path):
    assert {name for name in wheel.namelist() if ".dist-info/" not in name} == {
        *(str(file.relative_to(ROOT)) for file in (ROOT / "mega_adapt").rglob("*.py")),
        *(f"mega_adapt/{file.relative_to(ROOT)}" for file in (ROOT / "patches").rglob("*.py")),
    }
    found = installed("-c", "import mega_adapt.patches as p; print(p.__file__)").stdout
    assert found.startswith(f"{tmp_path / 'site'}{os.sep}")
    assert "No module named 'pytest'" in installed("-c", "import pytest", fails=True).stderr


@pytest.mark.slow
def test_the_example_learns_after_a_plain_pip_install(installed, tmp_path):
    result = installed(shutil.copy(EXAMPLE, tmp_path), *SMALL, "--steps", 20)
    assert "losses active" in result.stderr
    first, last = printed_losses(result.stdout)
    assert last < first - 1


@pytest.mark.skipif(RELEASE < (0, 21), reason="the example needs megatron-core 0.21")
@pytest.mark.slow
def test_save_works_after_a_plain_pip_install(installed, tmp_path):
    script = shutil.copy(ROOT / "examples" / "pretrain.py", tmp_path)
    alone = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    result = installed(script, "--train-iters", 1, "--save", "saved", **alone)
    assert "losses active" in result.stderr
    assert (tmp_path / "saved" / "latest_checkpointed_iteration.txt").read_text() == "1"
    assert list((tmp_path / "saved" / "iter_0000001").glob("*.distcp"))


@pytest.mark.parametrize(
    "torch_version",
    [
        "2.8.0a0+5228986c39.nv25.6",
        pytest.param("2.9.0a0+145a3a7bda.nv25.10", marks=pytest.mark.slow),
        pytest.param("2.11.0a0+eb65b36", marks=pytest.mark.slow),
    ],
)
def test_pip_leaves_a_containers_torch_and_triton_alone(tmp_path, torch_version):
    """With no index, pip fails if it wants anything but what is there."""
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT, source, symlinks=True, ignore=NOT_SOURCE)
    present = {
        "torch": torch_version,
        "pytorch_triton": "3.3.0+git96316ce52.nvinternal",
        "megatron_core": "0.16.1",
        "numpy": "1.26.4",
        "psutil": "7.0.0",
        "pyyaml": "6.0.2",
        "wrapt": "1.17.2",
    }
    record = "Metadata-Version: 2.1\nName: {}\nVersion: {}\n".format
    write_files(site, {f"{n}-{v}.dist-info/METADATA": record(n, v) for n, v in present.items()})
    for tool in "pip", "setuptools", "_distutils_hack":
        (site / tool).symlink_to(Path(pip.__file__).parents[1] / tool)
    options = "--isolated install --dry-run --no-index --no-build-isolation --quiet --report -"
    # -S hides the packages that are really installed.
    report = python("-S", "-m", "pip", *options.split(), source, path=[site], cwd=tmp_path).stdout
    assert [each["metadata"]["name"] for each in json.loads(report)["install"]] == ["mega_adapt"]
