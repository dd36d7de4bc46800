"""The settings, from `MEGA_ADAPT_<NAME>` variables and from `configure()`."""

import dataclasses
import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

_PREFIX = "MEGA_ADAPT_"
_YES = ("1", "true", "yes", "on")
_PASTED = "\"'[](){}"
_NO = ("0", "false", "no", "off", "")
# The least that costs the benchmark's models no time: see docs/benchmarks.md.
_HEAD_MEMORY_MIB = 5120.0


@dataclasses.dataclass(frozen=True)
class Settings:
    disable: frozenset[str] = frozenset()
    cpu: bool = False
    verify: int = 0
    head_memory_mib: float = _HEAD_MEMORY_MIB

    def enables(self, feature: str) -> bool:
        if feature == "cpu":  # outside "all", so that stock can be compared on CPU
            return self.cpu and feature not in self.disable
        return not self.disable & {feature, "all"}

    def updated(self, changes: Mapping[str, Any], features: Collection[str]) -> "Settings":
        parsed: dict[str, Any] = {}
        for name, value in changes.items():
            if name.lower() == "disable":
                parsed["disable"] = _feature_names(value, features)
            elif name.lower() == "cpu":
                parsed["cpu"] = _switch("cpu", value)
            elif name.lower() == "verify":
                parsed["verify"] = _count("verify", value)
            elif name.lower() == "head_memory_mib":
                parsed["head_memory_mib"] = _mebibytes("head_memory_mib", value)
            else:
                valid = [f"{f.name} ({_PREFIX}{f.name.upper()})" for f in dataclasses.fields(self)]
                raise ValueError(
                    f"mega_adapt has no setting {name!r}. The settings are: {', '.join(valid)}."
                )
        return dataclasses.replace(self, **parsed)


current = Settings()  # the engine replaces it


def from_environment(environment: Mapping[str, str], features: Collection[str]) -> Settings:
    given = {
        name[len(_PREFIX) :]: value
        for name, value in environment.items()
        if name.upper().startswith(_PREFIX)
    }
    return Settings().updated(given, features)


def _word(value: object) -> str:
    """Without the quotes, brackets and commas that come along from a shell script or YAML."""
    return str(value).strip(_PASTED + " \t\r\n,").lower()


def _switch(name: str, value: object) -> bool:
    word = _word(value)
    if word not in _YES + _NO:
        raise ValueError(
            f"mega_adapt's setting {name} takes 1 or 0 (true or false), not {value!r}."
        )
    return word in _YES


def _count(name: str, value: object) -> int:
    word = _word(value)
    if word in _NO:
        return 0
    if not re.fullmatch(r"\d{1,9}", word):
        raise ValueError(
            f"mega_adapt's setting {name} takes a number of calls, such as 3, not {value!r}."
        )
    return int(word)


def _mebibytes(name: str, value: object) -> float:
    word = _word(value).removesuffix("mib").strip()
    if value is None or not _word(value):
        return _HEAD_MEMORY_MIB
    if not re.fullmatch(r"inf|(\d{1,15}(\.\d*)?|\.\d+)(e[+-]?\d{1,2})?", word):
        raise ValueError(
            f"mega_adapt's setting {name} takes a number of MiB, such as 2048, not {value!r}."
        )
    return float(word)


def _feature_names(value: object, features: Collection[str]) -> frozenset[str]:
    if value is None:
        return frozenset()
    items = value if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    text = ",".join(map(str, items)).lower().replace("-", "_")
    names = frozenset(re.findall(rf"[^\s,{re.escape(_PASTED)}]+", text))
    if unknown := sorted(names - {*features, "all"}):
        raise ValueError(
            f"mega_adapt has no feature {', '.join(map(repr, unknown))} to disable. "
            f"The valid names are: {', '.join(features)}, all."
        )
    return names
