import contextlib
import datetime
import importlib
import io
import re
import sys

import mega_adapt
import pytest
import torch.distributed as dist
from mega_adapt._engine import Feature, Patch
from mega_adapt._engine.settings import enables, from_environment, updated
from mega_adapt.patches import CPU, HEAD, LOSSES

from tests_extend.commons import initialize_model_parallel
from tests_extend.harness.processes import run_code
from tests_extend.unit_tests.common import DistributedTest

FEATURES = (LOSSES, HEAD, CPU)
DEFAULTS = from_environment({}, FEATURES)


@pytest.mark.parametrize(
    "typed", ["losses,cpu", " Losses , CPU, ", "cpu losses", ["LOSSES", " cpu"], {"cpu,losses"}]
)
def test_features_as_people_type_them(typed):
    assert updated(DEFAULTS, {"disable": typed}, FEATURES).disable == {"losses", "cpu"}


@pytest.mark.parametrize(
    ("typed", "on"), [("1", True), (" True ", True), ("0", False), ("OFF", False), ("", False)]
)
def test_switches_as_people_type_them(typed, on):
    assert enables(from_environment({"MEGA_ADAPT_CPU": typed}, FEATURES), CPU) is on


@pytest.mark.parametrize(
    ("typed", "calls"), [("3", 3), (" 10 ", 10), ("0", 0), ("Off", 0), ("", 0)]
)
def test_counts_as_people_type_them(typed, calls):
    assert from_environment({"MEGA_ADAPT_VERIFY": typed}, FEATURES).verify == calls


@pytest.mark.parametrize(
    ("typed", "mib"), [("512", 512), (" 512 MiB, ", 512), ("0.5", 0.5), ("1e-05", 1e-5), ("", 5120)]
)
def test_sizes_as_people_type_them(typed, mib):
    assert from_environment({"MEGA_ADAPT_HEAD_MEMORY_MIB": typed}, FEATURES).head_memory_mib == mib


@pytest.mark.parametrize("form", ['"{}"', "'{}'", "[{}]", "['{}', ]", "{},", " {}\r\n", "({},)"])
def test_any_setting_may_keep_its_quotes_brackets_and_comma(form):
    clean = {"DISABLE": "losses", "CPU": "1", "VERIFY": "3", "HEAD_MEMORY_MIB": "512"}
    pasted = {f"MEGA_ADAPT_{name}": form.format(value) for name, value in clean.items()}
    assert list(vars(from_environment(pasted, FEATURES)).values()) == [{"losses"}, True, 3, 512]


def test_two_patches_of_one_name_both_apply_or_are_refused():
    twins = tuple(Patch("forward", (home,), print) for home in ("here", "there"))
    with pytest.raises(ValueError, match="two patches named forward"):
        Feature("twice", (twins[0], twins[0]))
    assert [r.target for r in Feature("both", twins).records] == ["here:forward", "there:forward"]


@pytest.mark.parametrize("typed", ["-1", "nan", "2 GiB", "1,024", "MiB", True])
def test_a_size_that_could_be_misread_is_refused(typed):
    with pytest.raises(ValueError, match="takes a number of MiB"):
        updated(DEFAULTS, {"head_memory_mib": typed}, FEATURES)


def test_cpu_is_off_unless_asked_and_outside_all():
    assert not enables(DEFAULTS, CPU)
    both = from_environment({"MEGA_ADAPT_CPU": "1", "MEGA_ADAPT_DISABLE": "all"}, FEATURES)
    assert (enables(both, CPU), enables(both, LOSSES)) == (True, False)


@pytest.mark.parametrize(
    ("name", "value", "listing"),
    [
        ("disabel", "all", "disable (MEGA_ADAPT_DISABLE), cpu (MEGA_ADAPT_CPU)"),
        ("disable", "loses", "'loses' to disable. The valid names are: losses, head, grad_buckets"),
        ("cpu", "maybe", "takes 1 or 0"),
        ("verify", "-1", "takes a number of calls"),
    ],
)
def test_a_misspelling_lists_what_is_valid(name, value, listing):
    before = mega_adapt.status()
    with pytest.raises(ValueError, match=re.escape(listing)):
        mega_adapt.configure(**{"disable": "all", name: value})
    assert mega_adapt.status() == before
    variable = {f"MEGA_ADAPT_{name.upper()}": value}
    assert listing in run_code("import mega_adapt", fails=True, **variable).stderr


class TestAgreement(DistributedTest):
    world_size = 3

    def test_ranks_that_differ_all_raise_and_may_try_again(self):
        initialize_model_parallel()
        if dist.get_rank() == 1:
            mega_adapt.configure(disable="all")
        with pytest.raises(mega_adapt.PatchError, match=r"rank 0, 2: .* losses.*\n  rank 1: "):
            initialize_model_parallel()
        mega_adapt.configure(disable="all")
        initialize_model_parallel()

    def test_head_budgets_must_agree(self):
        mega_adapt.configure(head_memory_mib=64 + dist.get_rank() // 2)
        with pytest.raises(mega_adapt.PatchError, match=r"rank 2: .*head_memory_mib=65"):
            initialize_model_parallel()

    def test_a_rank_that_never_answers_is_named(self):
        store = dist.distributed_c10d._get_default_store()
        store.set(f"here/{dist.get_rank()}", "")
        store.wait(["here/0", "here/1", "here/2"])
        if dist.get_rank() != 2:
            store.set_timeout(datetime.timedelta(seconds=2))
            with pytest.raises(mega_adapt.PatchError, match="nothing from rank 2 "):
                initialize_model_parallel()

    @pytest.mark.parametrize("survivor", [0, 1])
    def test_a_restart_is_not_held_up_by_what_the_last_attempt_left(self, survivor):
        """torchrun keeps its store. In the last attempt, all ranks but one died before this."""
        store = dist.distributed_c10d._get_default_store()
        if dist.get_rank() == survivor:
            store.set_timeout(datetime.timedelta(seconds=0.2))
            with pytest.raises(mega_adapt.PatchError, match="heard nothing"):
                initialize_model_parallel()
            importlib.reload(sys.modules["mega_adapt._engine.agreement"])  # as in a new process
        store.set_timeout(datetime.timedelta(seconds=30))
        dist.barrier()
        initialize_model_parallel()

    def test_rank_0_alone_prints_one_line(self):
        with contextlib.redirect_stderr(io.StringIO()) as printed:
            initialize_model_parallel()
            initialize_model_parallel()
        line = (
            f"mega_adapt .* on megatron-core .*, on all {dist.get_world_size()} ranks: losses act"
        )
        lines = re.findall(line, printed.getvalue())
        assert len(lines) == (dist.get_rank() == 0)
