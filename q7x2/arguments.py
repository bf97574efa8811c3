"""Checks on plain arguments that several layers of the package share."""

import difflib
import math
import sys
from collections.abc import Callable, Iterable, Mapping
from numbers import Integral, Real
from typing import Any

from q7x2.errors import ArgumentError


def checked_count(name: str, value: Any, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ArgumentError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    return int(value)


def checked_number(name: str, value: Any, least: float, most: float = math.inf) -> float:
    if not isinstance(value, Real) or not least <= value <= min(most, sys.float_info.max):  # type: ignore[operator]
        bounds = f"of at least {least}" if most == math.inf else f"from {least} to {most}"
        raise ArgumentError(f"{name} must be a number {bounds}, not {value!r}.")
    return float(value)


def suggestion(word: str, known: Iterable[str], spell: Callable[[str], str] = repr) -> str:
    """` Did you mean ...?` if `word` looks like a slip for one of `known`, and else nothing."""
    close = difflib.get_close_matches(word, list(known), n=1, cutoff=0.75)
    return f" Did you mean {spell(close[0])}?" if close else ""


def flattened(table: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested tables as one, whose keys are joined by dots."""
    flat: dict[str, Any] = {}
    for key, value in table.items():
        is_nested = isinstance(value, Mapping)
        flat |= flattened(value, f"{prefix}{key}.") if is_nested else {prefix + key: value}
    return flat


def as_list(value: Any) -> list[Any]:
    """An argument that is one item or several, as a list. A string is one item."""
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
