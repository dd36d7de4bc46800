"""Optimizer checkpoints pass between stock and us, with Transformer Engine and without.

Each of the four has its own process, and also follows AdamW in float64 for 100 steps.
"""

import json
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests_extend.harness.machine import HAS_TE, ROOT
from tests_extend.harness.processes import HERE, python
from tests_extend.support.optimizers import FORMATS, FORMS

EVERYONE = "ours-pip", "stock-pip", "ours-te", "stock-te"
WITH_EVERY_FORM = ["ours-pip", *["ours-te", "stock-te"] * HAS_TE]
pytestmark = [
    pytest.mark.skipif(sys.version_info >= (3, 13), reason="stock loads no checkpoint here"),
    *[pytest.mark.slow] * (not HAS_TE),
]


@pytest.fixture(scope="module")
def failures(tmp_path_factory):
    folder, present = tmp_path_factory.mktemp("checkpoints"), EVERYONE[: 4 if HAS_TE else 2]

    def job(who, task):
        settings = HERE | ({"MEGA_ADAPT_DISABLE": "all"} if who.startswith("stock") else {})
        python(
            ROOT / "tests_extend/system_tests/jobs/optimizer_job.py", who, task, folder, **settings
        )

    for task in "save", "resume":
        with ThreadPoolExecutor() as pool:
            list(pool.map(job, present, [task] * len(present)))
    return {who: json.loads((folder / f"{who}.json").read_text()) for who in present}


def can_resume(saver, loader, distributed):
    """No plain optimizer's state suits both of stock's Adams, so it stays its own stack's."""
    if loader == "stock-pip":
        return saver == "ours-pip" and not distributed
    return loader != "stock-te" or saver == "ours-te" or (saver == "ours-pip" and distributed)


@pytest.mark.parametrize(
    ("saver", "loader", "name"),
    [
        (saver, loader, name)
        for saver in EVERYONE
        for loader in EVERYONE
        for name, (distributed, _) in FORMATS.items()
        if can_resume(saver, loader, distributed) and (HAS_TE or "te" not in saver + loader)
    ],
)
def test_steps_3_to_5_are_those_of_a_run_that_never_stopped(failures, saver, loader, name):
    failure = failures[loader][f"{saver} {name}"]
    assert failure is None, failure


@pytest.mark.parametrize("name", FORMS)
@pytest.mark.parametrize("loader", WITH_EVERY_FORM)
@pytest.mark.parametrize("saver", WITH_EVERY_FORM)
def test_the_precision_aware_and_the_offloaded_resume_on_every_side(failures, saver, loader, name):
    failure = failures[loader][f"{saver} {name}"]
    assert failure is None, failure
