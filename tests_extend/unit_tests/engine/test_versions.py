"""Every change to a module or a class shows in its version, also once Python has optimised it."""

import sys
import types

import pytest
from mega_adapt._engine import versions

CHANGES = [
    "holder.name = object()",
    "setattr(holder, 'name', object())",
    "holder.other = 1; del holder.other",
    "del holder.name; holder.name = object()",
]
OF_MODULES = [
    "global name; name = object()",
    "vars(holder).update(name=object())",
    "vars(holder)['name'] = vars(holder).pop('name')",
]


@pytest.mark.parametrize(
    ("kind", "change"),
    [*(("class", each) for each in CHANGES), *(("module", each) for each in CHANGES + OF_MODULES)],
)
def test_a_change_shows_and_a_read_does_not(kind, change):
    module = types.ModuleType("module")
    holder = module if kind == "module" else type("Class", (), {})
    holder.name = None
    exec(f"def change(holder): {change}", vars(module))
    watched = versions.Versions([{}, vars(holder)])
    for _ in range(200):
        before = watched.now()
        assert getattr(holder, "absent", holder.name) is holder.name
        assert (watched.now() == before) == (sys.version_info < (3, 14))
        module.change(holder)
        assert watched.now() != before


def test_where_nothing_counts_the_changes_there_always_may_be_one(monkeypatch):
    unknown = versions.Versions([type("Namespace", (dict,), {})()])
    monkeypatch.setattr(versions, "ARE_COUNTED", False)
    for watched in unknown, versions.Versions([{}]):
        assert watched.now() != watched.now()
