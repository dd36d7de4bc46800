"""The rules for imports in docs/development.md."""

import ast
import graphlib
import importlib.util

from tests_extend.harness.machine import ROOT

# What each folder may import, besides itself.
BELOW = {
    "patches": {"_engine", "ops", "kernels", "planner"},
    "ops": {"kernels", "_engine"},
    "kernels": set(),
    "planner": set(),
    "_engine": {"version"},
}


def imports():
    """By module, those of ours that it imports anywhere, for annotations too."""
    paths = [*(ROOT / "mega_adapt").rglob("*.py"), *(ROOT / "mega_adapt/patches").rglob("*.py")]
    sources = {".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in paths}
    found = {name.removesuffix(".__init__"): set() for name in sources}
    for name, path in sources.items():
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.level:
                relative = "." * node.level + (node.module or "")
                base = importlib.util.resolve_name(relative, name.rpartition(".")[0])
                inside = (f"{base}.{each.name}" for each in node.names)
                found[name.removesuffix(".__init__")] |= {n if n in found else base for n in inside}
    assert len(found) > 200
    return found


def test_no_imports_form_a_circle():
    graphlib.TopologicalSorter(imports()).prepare()


def test_imports_run_one_way_and_no_feature_imports_another():
    wrong = []
    for module, imported in imports().items():
        _, folder, feature, *_ = *module.split("."), "", ""
        for other in imported:
            _, its_folder, its_feature, *_ = *other.split("."), "", ""
            if folder in BELOW and its_folder not in {folder, *BELOW[folder]}:
                wrong.append((module, other))
            if (
                folder == its_folder == "patches"
                and feature
                and its_feature not in (feature, "_megatron")
            ):
                wrong.append((module, other))
    assert not wrong
