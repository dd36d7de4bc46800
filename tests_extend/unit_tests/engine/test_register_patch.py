import importlib
import pickle
import sys

import mega_adapt
import pytest
from mega_adapt._engine import owner
from mega_adapt._engine.process import PROCESS

from tests_extend.harness.processes import write_files

LIBRARY = """
    from copy import deepcopy
    LIMIT = 3
    def double(x): return 2 * x
    class Base:
        def method(self, x): return x
        @staticmethod
        def static(x): return x
        @classmethod
        def bound(cls, x): return x
    class Derived(Base): pass
    class Number(int): pass
"""


@pytest.fixture
def package(tmp_path, monkeypatch):
    """The name of a package that no other test has imported."""
    name = tmp_path.parent.name.replace("-", "_") + tmp_path.name
    files = {"__init__.py": "", "lib.py": LIBRARY, "other.py": LIBRARY}
    files["user.py"] = "from .lib import double as twice"
    write_files(tmp_path / name, files)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(PROCESS.features[-1], "records", [])
    return name


def plus_one(original):
    return lambda *args: original(*args) + 1


def user_rows():
    return [row for row in mega_adapt.status() if row.feature == "user"]


@pytest.mark.parametrize("imported_first", [False, True])
def test_it_reaches_every_importer_once(package, imported_first):
    if imported_first:
        importlib.import_module(f"{package}.user")
    for _ in range(2):
        mega_adapt.register_patch(f" {package}.lib : double ", plus_one)
    assert [(r.state, r.ran) for r in user_rows()] == [
        ("active" if imported_first else "waiting", False)
    ]
    twice = importlib.import_module(f"{package}.user").twice
    assert twice(5) == 11
    assert pickle.loads(pickle.dumps(twice)) is twice
    assert [(r.state, r.ran) for r in user_rows()] == [("active", True)]


def test_a_class_method_written_in_c_belongs_to_its_class_and_gets_it(package):
    """As an autograd function's `apply` is in torch 2.14."""
    number = importlib.import_module(f"{package}.lib").Number
    assert owner.author(number.from_bytes) == f"{package}.lib"
    mega_adapt.register_patch(f"{package}.lib:Number.from_bytes", plus_one)
    assert (number.from_bytes(b"\x05"), int.from_bytes(b"\x05")) == (6, 5)


def test_patches_stack_in_order_until_someone_displaces_them(package):
    mega_adapt.register_patch(f"{package}.lib:double", plus_one)
    mega_adapt.register_patch(f"{package}.lib:double", lambda f: lambda x: 10 * f(x))
    lib = importlib.import_module(f"{package}.lib")
    assert lib.double(1) == 30
    assert [row.state for row in user_rows()] == ["active"] * 2
    lib.double = abs
    assert [row.state for row in user_rows()] == ["displaced"] * 2


@pytest.mark.parametrize("method", ["method", "static", "bound"])
def test_each_kind_of_method(package, method):
    mega_adapt.register_patch(f"{package}.lib:Derived.{method}", plus_one)
    lib = importlib.import_module(f"{package}.lib")
    assert (getattr(lib.Base(), method)(1), getattr(lib.Derived(), method)(1)) == (1, 2)
    assert user_rows()[0].state == "active"


def test_a_class_may_be_replaced_by_a_subclass(package):
    mega_adapt.register_patch(f"{package}.lib:Base", lambda base: type("Mine", (base,), {}))
    assert importlib.import_module(f"{package}.lib").Base.__name__ == "Mine"


def test_a_borrowed_name_is_patched_in_that_module_alone(package):
    mega_adapt.register_patch(f"{package}.lib:deepcopy", plus_one)
    assert importlib.import_module(f"{package}.lib").deepcopy(1) == 2
    assert sys.modules["copy"].deepcopy(1) == 1


def test_a_copy_that_keeps_the_original_is_on_record(package):
    held = [importlib.import_module(f"{package}.lib").double]
    mega_adapt.register_patch(f"{package}.lib:double", plus_one)
    assert held[0](1) == 2
    assert "still held by a list" in user_rows()[0].reason


@pytest.mark.parametrize(
    ("target", "wrapper", "message"),
    [
        ("lib:triple", plus_one, "it is not in"),
        ("lbi:double", plus_one, "it is not in"),
        ("lib:LIMIT", plus_one, "not a function"),
        ("lib:double", lambda original: None, "returned None"),
        ("lib:double", lambda original: 1 / 0, "division by zero"),
    ],
)
@pytest.mark.parametrize("imported_first", [False, True])
def test_a_patch_that_cannot_apply_raises(package, target, wrapper, message, imported_first):
    steps = [
        lambda: mega_adapt.register_patch(f"{package}.{target}", wrapper),
        lambda: importlib.import_module(f"{package}.lib"),
    ]
    first, second = steps[::-1] if imported_first else steps
    first()
    with pytest.raises(mega_adapt.PatchError, match=message):
        second()


@pytest.mark.parametrize("target", ["json.dumps", "json:", ":dumps", "json:a:b", "a b:c", None])
def test_a_malformed_target_shows_the_form(target):
    with pytest.raises(ValueError, match=r"package\.module:Class\.method"):
        mega_adapt.register_patch(target, plus_one)


@pytest.mark.parametrize("imported_first", [False, True])
def test_a_wrapper_may_import_another_patched_module(package, imported_first):
    def importing(original):
        importlib.import_module(f"{package}.other")
        return plus_one(original)

    if imported_first:
        importlib.import_module(f"{package}.lib")
    mega_adapt.register_patch(f"{package}.other:double", plus_one)
    mega_adapt.register_patch(f"{package}.lib:double", importing)
    mega_adapt.register_patch(f"{package}.lib:double", lambda f: lambda x: 10 * f(x))
    assert importlib.import_module(f"{package}.lib").double(1) == 30
    assert sys.modules[f"{package}.other"].double(1) == 3


def test_an_interrupted_import_is_patched_when_it_is_retried(package):
    interruptions = [KeyboardInterrupt()]

    def interrupted_once(original):
        if interruptions:
            raise interruptions.pop()
        return lambda x: 10 * original(x)

    mega_adapt.register_patch(f"{package}.lib:double", plus_one)
    mega_adapt.register_patch(f"{package}.lib:double", interrupted_once)
    with pytest.raises(KeyboardInterrupt):
        importlib.import_module(f"{package}.lib")
    assert importlib.import_module(f"{package}.lib").double(1) == 30
