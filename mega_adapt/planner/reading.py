"""Reads a layer split and a set of no-op layers, as people type them or as Python values."""

import itertools
import numbers
import re
import reprlib
from collections.abc import Iterable, Mapping, Set
from typing import Any

from .splits import Split

MOST_ENTRIES = 4096
_MOST_CHARACTERS = 65536
_TOKEN = re.compile(r"[][(),*]|[^][(),*\s]+")
_SIZE = re.compile(r"(vocab_size|seq_length)\s*=\s*(\d{1,12})")
_CLOSING = {"[": "]", "(": ")"}
_SET_AS_LIST = str.maketrans("{}", "[]")

_brief = reprlib.Repr()
_brief.maxstring, _brief.maxlist = 200, 32


def read_auto(value: object) -> dict[str, int] | None:
    """For `auto`, the sizes given with it, as in `auto, vocab_size=32000`. Otherwise None."""
    text = _unquoted(value).lower() if isinstance(value, str) else ""
    if not re.match(r"auto\b", text):
        return None
    sizes = {name: int(size) for name, size in _SIZE.findall(text)}
    if (rest := _SIZE.sub("", text)[4:].strip(" ,")) or 0 in sizes.values():
        raise ValueError(
            f"cannot read {_brief.repr(rest or value)}: auto takes vocab_size=N and seq_length=N"
        )
    return sizes


def read_split(value: object) -> Split:
    """A flat list gives each rank one chunk. The rows may be ragged, and are not yet checked."""
    try:
        items = _parsed(value) if isinstance(value, str) else _items(value)
        if all(map(_is_list, items)):
            rows = [_items(row) for row in items]
        elif not any(map(_is_list, items)):
            rows = [[count] for count in items]
        else:
            raise ValueError("it mixes numbers and rows")
        _within_limit(sum(map(len, rows)))
        return [[_whole(count) for count in row] for row in rows]
    except ValueError as error:
        raise ValueError(f"cannot read {_brief.repr(value)}: {error}") from None


def read_noop_layers(value: Any, layers: int | None = None) -> frozenset[int]:
    """They count from 0. With `layers`, each must be one of that many."""
    try:
        if value is None:
            items = []
        elif isinstance(value, str):
            items = _parsed(value.translate(_SET_AS_LIST))
        elif isinstance(value, Set) or _is_list(value):
            items = _items(iter(value))
        else:
            items = [value]
        found = frozenset(map(_whole, items))
    except ValueError as error:
        raise ValueError(
            f"noop_layers: cannot read {_brief.repr(value)}: {error}. "
            "List the layers with commas, counting from 0, as in 0,7."
        ) from None
    if layers is not None and (beyond := sorted(index for index in found if index >= layers)):
        raise ValueError(
            f"noop_layers names layer {beyond[0]}, but the {layers} layers are 0 to {layers - 1}. "
            f"No-op layers count from 0 and are included in num_layers: 0,{layers - 1} is "
            "the first and the last."
        )
    return found


def _unquoted(text: str) -> str:
    """Quotes survive a shell variable that holds a script's flags."""
    return text.strip().strip("\"'").strip()


def _is_list(value: object) -> bool:
    """An array or tensor of no dimensions is a number. A set has no order."""
    ordered = not isinstance(value, str | bytes | Set | Mapping)
    return ordered and isinstance(value, Iterable) and getattr(value, "ndim", 1) > 0


def _items(value: Any) -> list[Any]:
    if not _is_list(value):
        raise ValueError("it is not a list")
    items = list(itertools.islice(value, MOST_ENTRIES + 1))
    _within_limit(len(items))
    return items


def _within_limit(entries: int) -> None:
    if entries > MOST_ENTRIES:
        raise ValueError(f"it has more than the limit of {MOST_ENTRIES} entries")


def _whole(count: Any) -> int:
    if isinstance(count, str) and re.fullmatch(r"\s*\d{1,18}\s*", count):
        return int(count)
    count = count.item() if getattr(count, "ndim", None) == 0 else count
    if isinstance(count, numbers.Integral) and not isinstance(count, bool) and int(count) >= 0:
        return int(count)
    raise ValueError(f"{_brief.repr(count)} is not a whole number of 0 or more")


def _parsed(text: str) -> list[Any]:
    """`*N` repeats the item before it, as MindSpeed has it. The outer brackets are optional."""
    if len(text) > _MOST_CHARACTERS:
        raise ValueError(f"it is longer than the limit of {_MOST_CHARACTERS} characters")
    tokens = _TOKEN.findall(_unquoted(text))[::-1]
    if tokens and tokens[-1] in _CLOSING:
        items = _sequence(tokens, _CLOSING[tokens.pop()], depth=1)
        if set(tokens) - {","}:
            raise ValueError(f"{''.join(tokens[::-1])[:20]!r} follows the closing bracket")
        return items
    return _sequence(tokens, None, depth=1)


def _sequence(tokens: list[str], closing: str | None, depth: int) -> list[Any]:
    """Consumes items from the end of `tokens`, up to the closing bracket."""
    items: list[Any] = []
    entries = 0
    while tokens and tokens[-1] != closing:
        item, repeats = _item(tokens, depth), 1
        while tokens and tokens[-1] == "*":
            tokens.pop()
            if not tokens or not (factor := _whole(tokens.pop())):
                raise ValueError("* takes a count of 1 or more")
            repeats *= factor
        entries += repeats * (max(len(item), 1) if isinstance(item, list) else 1)
        _within_limit(entries)
        items += [item] * repeats
        if tokens and tokens[-1] == ",":
            tokens.pop()
    if closing and not tokens:
        raise ValueError(f"a {closing} is missing")
    if closing:
        tokens.pop()
    return items


def _item(tokens: list[str], depth: int) -> int | list[Any]:
    token = tokens.pop()
    if token not in _CLOSING:
        if token in "]),*":
            raise ValueError(f"a number is missing before a {token}, or the {token} is surplus")
        return _whole(token)
    if depth == 2:
        raise ValueError("its brackets are more than two deep")
    return _sequence(tokens, _CLOSING[token], depth + 1)
