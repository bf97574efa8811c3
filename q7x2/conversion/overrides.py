"""The keys that a user sets, as in llama-quantize's `--override-kv`, and checks on them."""

import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from gguf import GGUFValueType

from q7x2.arguments import as_list, suggestion
from q7x2.errors import ArgumentError, Notes
from q7x2.io.gguf import rebalanced
from q7x2.io.gguf.layout import VALUE_DTYPES
from q7x2.io.gguf.writer import value_types
from q7x2.reports.key_checks import usual_type

Value = bool | int | float | str
Overrides = Mapping[str, Value] | Iterable[str]

_SPELLED = re.compile(r"\s*([^=]*?)\s*=\s*(int|float|bool|str):(.*)", re.DOTALL)
_KEY = re.compile(r"[!-~]{1,1000}")  # ASCII without spaces
_FIXED = ("general.architecture", "general.alignment", "split.", "q7x2.quantize.", rebalanced.KEY)


def parse_overrides(overrides: Overrides) -> dict[str, Value]:
    """Values by key, from a mapping or from texts such as `general.name=str:My model`."""
    pairs = overrides.items() if isinstance(overrides, Mapping) else map(_pair, as_list(overrides))
    values: dict[str, Value] = {}
    for key, given in pairs:
        value = given.item() if isinstance(given, np.generic) else given
        if not (isinstance(key, str) and _KEY.fullmatch(key)):
            raise ArgumentError(f"{key!r:.80} is not a key. Keys are like general.name.")
        if key.startswith(_FIXED):
            raise ArgumentError(f"{key} says how the file is made, so it cannot be overridden.")
        if not isinstance(value, Value) or (isinstance(value, float) and not math.isfinite(value)):
            raise ArgumentError(f"{key} needs an int, a float, a bool or a str, not {value!r:.60}.")
        if values.setdefault(key, value) != value:
            raise ArgumentError(f"{key} is given two values. Remove one.")
    return values


def overridden(
    metadata: Mapping[str, Any], values: Mapping[str, Value], notes: Notes
) -> dict[str, Any]:
    """`metadata` with `values`, each in the type that llama.cpp reads, or else that the key had."""
    result = dict(metadata)
    for key, value in values.items():
        wanted = usual_type(key, str(metadata.get("general.architecture")))
        if key in metadata:
            wanted = wanted or value_types(metadata[key])[0]
        elif wanted is None and (hint := suggestion(key, metadata)):
            notes.append(f"The model has no key {key}, so it is added.{hint}")
        result[key] = value if wanted is None else _typed(key, value, wanted)
    return result


def _pair(text: object) -> tuple[str, Value]:
    if not isinstance(text, str) or not (match := _SPELLED.fullmatch(text)):
        raise ArgumentError(
            f"{text!r:.80} is not KEY=TYPE:VALUE with the type int, float, bool or str, such as "
            "tokenizer.ggml.eos_token_id=int:2."
        )
    key, kind, value = match.groups()
    try:
        if kind == "bool":
            return key, {"true": True, "false": False}[value.strip().lower()]
        return key, int(value) if kind == "int" else float(value) if kind == "float" else value
    except (KeyError, ValueError):
        raise ArgumentError(f"{key:.100} is given {value!r:.60}, which is no {kind}.") from None


def _typed(key: str, value: Value, wanted: str) -> Any:
    if wanted == "ARRAY":
        raise ArgumentError(f"{key} is an array, and only single values can be overridden.")
    dtype = VALUE_DTYPES.get(GGUFValueType[wanted])
    kind = str if dtype is None else type(dtype.type().item())
    if type(value) is not kind:
        raise ArgumentError(
            f"{key} has the type {kind.__name__} ({wanted}), but is given the "
            f"{type(value).__name__} {value!r:.60}. Write it as {key}={kind.__name__}:VALUE."
        )
    try:
        with np.errstate(over="raise"):
            return value if dtype is None else dtype.type(value)
    except (OverflowError, FloatingPointError):
        raise ArgumentError(f"{key} is {wanted}, which cannot hold {value!r:.60}.") from None
