"""The settings, from `MEGA_ADAPT_<NAME>` variables and from `configure()`."""

import re
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

from .patch import Setting
from .record import Feature

_PREFIX = "MEGA_ADAPT_"
_PASTED = "\"'[](){}"  # what comes along from a shell script or from YAML
_SWITCH = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(
    ("0", "false", "no", "off"), False
)

current = SimpleNamespace()  # an attribute for each setting; the engine replaces it


def mebibytes(word: str) -> float | None:
    found = re.fullmatch(r"(inf|(\d{1,15}(\.\d*)?|\.\d+)(e[+-]?\d{1,2})?)\s*(mib)?", word)
    return float(found[1]) if found else None


def count(word: str) -> int | None:
    return int(word) if re.fullmatch(r"\d{1,9}", word) else {False: 0}.get(_SWITCH.get(word, True))


def declared(features: Sequence[Feature]) -> dict[str, Setting]:
    """All but `disable`."""
    switches = [feature.name for feature in features if feature.opt_in]
    found = (
        *(Setting(name, False, _SWITCH.get, "1 or 0 (true or false)") for name in switches),
        Setting("verify", 0, count, "a number of calls, such as 3"),
        *(setting for feature in features for setting in feature.settings),
    )
    return {setting.name: setting for setting in found}


def among(variables: Mapping[str, str]) -> dict[str, str]:
    """Those of the variables that are ours."""
    return {name: value for name, value in variables.items() if name.upper().startswith(_PREFIX)}


def from_environment(variables: Mapping[str, str], features: Sequence[Feature]) -> Any:
    defaults = {name: setting.default for name, setting in declared(features).items()}
    given = {name[len(_PREFIX) :]: value for name, value in among(variables).items()}
    return updated(SimpleNamespace(disable=frozenset(), **defaults), given, features)


def updated(before: Any, changes: Mapping[str, Any], features: Sequence[Feature]) -> Any:
    values, known = dict(vars(before)), declared(features)
    for name, value in changes.items():
        if name.lower() == "disable":
            values["disable"] = _feature_names(value, [feature.name for feature in features])
        elif name.lower() in known:
            values[name.lower()] = _read(known[name.lower()], value)
        else:
            valid = ", ".join(f"{each} ({_PREFIX}{each.upper()})" for each in values)
            raise ValueError(f"mega_adapt has no setting {name!r}. The settings are: {valid}.")
    return SimpleNamespace(**values)


def enables(settings: Any, feature: Feature) -> bool:
    wanted = getattr(settings, feature.name) if feature.opt_in else "all" not in settings.disable
    return wanted and feature.name not in settings.disable


def _read(setting: Setting, value: object) -> Any:
    word = "" if value is None else str(value).strip(_PASTED + " \t\r\n,").lower()
    if not word:
        return setting.default
    if (found := setting.read(word)) is None:
        raise ValueError(
            f"mega_adapt's setting {setting.name} takes {setting.takes}, not {reprlib.repr(value)}."
        )
    return found


def _feature_names(value: object, features: Sequence[str]) -> frozenset[str]:
    if value is None:
        return frozenset()
    items = value if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    text = ",".join(map(str, items)).lower().replace("-", "_")
    names = frozenset(re.findall(rf"[^\s,{re.escape(_PASTED)}]+", text))
    if unknown := sorted(names - {*features, "all"}):
        raise ValueError(
            f"mega_adapt has no feature {reprlib.repr(unknown[0])} to disable. "
            f"The valid names are: {', '.join(features)}, all."
        )
    return names
