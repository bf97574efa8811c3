"""Typed access to a model's settings: a GGUF's keys, or a config.json."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from q7x2.errors import SourceError

REQUIRED: Any = object()  # as a default: the key must be there
MAX_COUNT = 1 << 31  # sizes must fit int32
_MAX_NUMBER = 1e38  # numbers must fit float32


@dataclass(frozen=True)
class Settings:
    """Reads settings by key, and checks their types. A null counts as a missing key.

    Attributes:
        values: A GGUF's metadata, or a config.json or a section of one.
        origin: What error messages call the file.
        prefix: Put before every key that is looked up, such as `llama.`. Keys that start with
            `q7x2.` or `tokenizer.` get none.
        layer: If set, a key that holds a list gives its entry at this index.
    """

    values: Mapping[str, Any]
    origin: str
    prefix: str = ""
    layer: int | None = None

    def count(self, key: str, default: Any = REQUIRED, *, least: int = 1) -> int:
        """A whole number of at least `least`."""

        def is_count(value: Any) -> bool:
            return _is_number(value) and value == int(value) and least <= value < MAX_COUNT

        value = self._get(key, default, is_count, f"a whole number of at least {least}")
        return default if value is None else int(value)

    def number(
        self, key: str, default: Any = REQUIRED, *, positive: bool = True, signed: bool = False
    ) -> float:
        """A number above zero, or with `positive` off at least zero, or with `signed` any number.

        It is rounded to float32, as GGUF stores it, so that a folder and the GGUF converted from it
        give equal specs.
        """

        def is_valid(value: Any) -> bool:
            return _is_number(value) and (signed or value > 0 or (value == 0 and not positive))

        value = self._get(key, default, is_valid, "a number" if signed else "a positive number")
        return default if value is None else float(str(np.float32(value)))

    def flag(self, key: str, default: Any = REQUIRED) -> bool:
        return self._get(key, default, lambda value: isinstance(value, bool), "true or false")

    def text(self, key: str, default: Any = REQUIRED) -> str:
        """A string, stripped and in lower case."""
        value = self._get(key, default, lambda value: isinstance(value, str), "a string")
        return value and value.strip().lower()

    def items(self, key: str, default: Any = REQUIRED) -> list[Any]:
        """The whole list, even if these settings are at a layer."""
        if self.layer is not None:
            return replace(self, layer=None).items(key, default)
        return self._get(key, default, lambda value: isinstance(value, list), "a list")

    def section(self, key: str) -> "Settings":
        """The settings in a nested JSON object. An absent one is empty."""
        values = self._get(key, {}, lambda value: isinstance(value, dict), "an object")
        return Settings(values, f"{self.origin} ({key})")

    def at(self, layer: int) -> "Settings":
        """These settings as one layer sees them: a list gives that layer's entry."""
        return replace(self, layer=layer)

    def over(self, defaults: Mapping[str, Any]) -> "Settings":
        """These settings, with `defaults` for the keys that they lack. A null stays a null."""
        return replace(self, values={**defaults, **self.values})

    def changed(self, values: Mapping[str, Any]) -> "Settings":
        """These settings, with `values` replacing or adding keys."""
        named = {self.full_name(key): value for key, value in values.items()}
        return replace(self, values={**self.values, **named})

    def is_list(self, key: str) -> bool:
        return isinstance(self.values.get(self.full_name(key)), list | np.ndarray)

    def __contains__(self, key: str) -> bool:
        return self.values.get(self.full_name(key)) is not None

    def full_name(self, key: str) -> str:
        return key if key.startswith(("q7x2.", "tokenizer.")) else self.prefix + key

    def error(self, problem: str) -> SourceError:
        return SourceError(f"{self.origin} {problem}. Correct it, or download the model again.")

    def _get(self, key: str, default: Any, is_valid: Callable[[Any], bool], expected: str) -> Any:
        name = self.full_name(key)
        value = self.values.get(name)
        if value is None:
            if default is REQUIRED:
                raise self.error(f"lacks {name!r}")
            return default
        if isinstance(value, np.ndarray | np.generic):
            value = value.tolist()
        if self.layer is not None and isinstance(value, list):
            if self.layer >= len(value):
                raise self.error(f"has no entry for layer {self.layer} in {name!r}")
            value = value[self.layer]
        if not is_valid(value):
            raise self.error(f"has {name!r} = {value!r:.60}, which is not {expected}")
        return value


def _is_number(value: Any) -> bool:
    if isinstance(value, bool) or not isinstance(value, int | float):
        return False
    return abs(value) < _MAX_NUMBER  # false for NaN too
