"""The package as it is installed, away from the checkout."""

import os
import shutil
import zipfile

from tests_extend.machine import ROOT
from tests_extend.processes import HERE, python
from tests_extend.system_tests.test_example import EXAMPLE, SMALL, printed_losses


def test_a_wheel_built_from_the_sdist_holds_every_file_and_runs_the_example(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    skipped = shutil.ignore_patterns(".*", "build", "dist", "*.egg-info", "__pycache__")
    shutil.copytree(ROOT, source, symlinks=True, ignore=skipped)
    python("-m", "build", "--no-isolation", "--outdir", tmp_path, source)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        packed = {name for name in wheel.namelist() if ".dist-info/" not in name}
        wheel.extractall(site)
    assert packed == {
        *(str(file.relative_to(ROOT)) for file in (ROOT / "mega_adapt").rglob("*.py")),
        *(f"mega_adapt/{file.relative_to(ROOT)}" for file in (ROOT / "patches").rglob("*.py")),
    }

    away = {"cwd": tmp_path, "path": [site], **HERE}
    found = python("-c", "import mega_adapt.patches as p; print(p.__file__)", **away).stdout
    assert found.startswith(f"{site}{os.sep}")
    result = python(shutil.copy(EXAMPLE, tmp_path), *SMALL, "--steps", 20, **away)
    assert "losses active" in result.stderr
    first, last = printed_losses(result.stdout)
    assert last < first - 1
