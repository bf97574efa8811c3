"""The keys of a job file's tables, and checks on their values."""

import re
from collections.abc import Collection
from typing import Any

from q7x2.arguments import checked_count, flattened, suggestion
from q7x2.conversion.options import JOB_OPTIONS, Options
from q7x2.errors import ArgumentError

# The keys of each table. Shared ones may stand at the top of the file, as defaults for its models.
CONVERT_KEYS = tuple(key for key in JOB_OPTIONS if key not in ("quant", "size", "plan"))
RECIPE_KEYS = (*JOB_OPTIONS, "label")
IMATRIX_FLAGS = ("parse_special", "process_output")
_SHARED_KEYS = (
    *("output_dir", "quants", "lora", "text", "chunks", "ctx", *IMATRIX_FLAGS),
    *("check", "eval", "eval_chunks", "card", *CONVERT_KEYS),
)
MODEL_KEYS = ("source", "name", "imatrix", *_SHARED_KEYS)
FILE_KEYS = ("models", *_SHARED_KEYS)
_SWITCHES = (
    *(key for key in JOB_OPTIONS if getattr(Options, key) is False),
    "check",
    *IMATRIX_FLAGS,
)

BACKSLASHES = "Write a Windows path in 'single quotes', or with forward slashes."
_NAME = re.compile(r'(?!\.)[^/\\:*?"<>|]{1,100}')  # what every system allows in a file's name


def checked_table(table: object, keys: Collection[str]) -> dict[str, Any]:
    """A table with its keys in one spelling and its values checked."""
    if not isinstance(table, dict):
        raise ArgumentError(f"Expected a [[models]] table, not {table!r:.60}.")
    checked = {}
    for written, value in table.items():
        key = re.sub(r"[\s-]+", "_", written.strip().lower())
        if key not in keys:
            misplaced = key in MODEL_KEYS and keys == FILE_KEYS
            hint = " It belongs under [[models]]." if misplaced else suggestion(key, keys)
            raise ArgumentError(
                f"Unknown key {written!r:.60}.{hint} The keys here are {', '.join(keys)}."
            )
        if key in checked:
            raise ArgumentError(f"The key {key!r} is given twice. Remove one.")
        checked[key] = _checked_value(key, value)
    if "imatrix" in checked and checked.get("text"):
        raise ArgumentError("Give an imatrix, or the text to collect one from, but not both.")
    return checked


def _checked_value(key: str, value: Any) -> Any:
    entries = value if isinstance(value, list) else [value]
    match key:
        case "models" | "quants":
            return entries
        case "text" | "calibrate" | "eval":
            return [_checked_text(key, entry) for entry in entries]
        case _ if key in _SWITCHES:
            if not isinstance(value, bool):
                raise ArgumentError(f"{key} must be true or false, unquoted, not {value!r:.60}.")
            return value
        case "chunks" | "eval_chunks" | "ctx" | "split_max_tensors" | "seed":
            is_quoted = isinstance(value, str) and re.fullmatch(r"\s*\d{1,18}\s*", value)
            least = 0 if key == "seed" else 1
            return checked_count(key, int(value) if is_quoted else value, least)
        case "override_kv":  # TOML reads an unquoted `general.name` as a table in a table
            return JOB_OPTIONS[key](flattened(value) if isinstance(value, dict) else entries)
        case "size" | "split_max_size" | "tensor_types":
            return JOB_OPTIONS[key](value)
        case _ if check := JOB_OPTIONS.get(key):
            return check(_checked_text(key, value))
        case "mmproj" | "card" if isinstance(value, bool):
            return value
        case "mmproj" | "card" if not _NAME.fullmatch(_checked_text(key, value)):
            raise ArgumentError(
                f"{key} is true, or a file's name in output_dir, not {value!r:.60}."
            )
        case "card" if not value.strip().lower().endswith(".md"):
            raise ArgumentError(f"card is true, or a name that ends in .md, not {value!r:.60}.")
        case "name" | "label" if not _NAME.fullmatch(_checked_text(key, value)):
            raise ArgumentError(
                f"{key} {value!r:.60} is part of a file's name. Keep it short, with no / or :."
            )
    return _checked_text(key, value)


def _checked_text(key: str, value: object) -> str:
    if not isinstance(value, str) or not value.strip():
        raise ArgumentError(f"{key} must be some text in quotes, not {value!r:.60}.")
    if re.search(r"[\x00-\x1f]", value.strip()):  # TOML reads "models\tiny" as holding a tab
        raise ArgumentError(f"{key} {value!r:.80} holds a control character. {BACKSLASHES}")
    return value.strip()
