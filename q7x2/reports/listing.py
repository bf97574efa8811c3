"""A source's keys and tensors, one by one, with the facts and the names that gguf-dump gives."""

import math
from typing import Any

from q7x2.arguments import flattened
from q7x2.io.container import Container
from q7x2.io.display import Row, Table
from q7x2.io.gguf.reader import plain_value
from q7x2.io.gguf.writer import value_types

Entries = dict[str, dict[str, Any]]

_SHOWN_CHARACTERS, _SHOWN_ITEMS = 60, 6
_JSON_TYPES = {str: "STRING", bool: "BOOL", int: "INT", float: "FLOAT", list: "ARRAY"}


def key_entries(container: Container) -> Entries:
    """Each key's `type` and whole `value`, and any `array_types`. A folder's are its config's."""
    if container.kind != "gguf":
        return {
            key: {"type": _JSON_TYPES.get(type(value), "NULL"), "value": _finite(value)}
            for key, value in flattened(container.metadata).items()
        }
    version = container.opened[0].head[4:8]
    entries: Entries = {
        "GGUF.version": {"type": "UINT32", "value": max(version)},  # in either byte order
        "GGUF.tensor_count": {"type": "UINT64", "value": len(container.tensors)},
        "GGUF.kv_count": {"type": "UINT64", "value": len(container.metadata)},
    }
    for key, value in container.typed_metadata.items():
        kind, *items = value_types(value)
        entries[key] = {"type": kind} | ({"array_types": items} if items else {})
        entries[key]["value"] = _finite(plain_value(value))
    return entries


def tensor_entries(container: Container) -> Entries:
    """Each stored tensor. Its shape is in its file's order: for GGUF, the reverse of NumPy's."""
    order = -1 if container.kind == "gguf" else 1
    return {
        name: {
            "shape": list(tensor.shape[::order]),
            "type": tensor.format,
            "bytes": tensor.nbytes,
            "file": tensor.path.name,
            "data_offset": tensor.offset,
        }
        for name, tensor in container.tensors.items()
    }


def key_table(entries: Entries) -> Table:
    rows: list[Row] = []
    for key, entry in entries.items():
        value, items = entry["value"], entry.get("array_types")
        kind = "[" * len(items) + items[-1] + "]" * len(items) if items else entry["type"]
        rows.append((key, kind, str(len(value) if isinstance(value, list) else 1), _short(value)))
    return Table(rows, ("Key", "Type", "Count", "Value"), align="<<><")


def tensor_table(entries: Entries) -> Table:
    rows: list[Row] = []
    for name, entry in entries.items():
        shape, values = ", ".join(map(str, entry["shape"])), math.prod(entry["shape"])
        rows.append((name, entry["type"], shape, str(values), str(entry["bytes"])))
    return Table(rows, ("Tensor", "Type", "Shape", "Values", "Bytes"), align="<<>")


def _short(value: Any) -> str:
    if isinstance(value, list):
        more = ["..."] if len(value) > _SHOWN_ITEMS else []
        return f"[{', '.join([*map(_short, value[:_SHOWN_ITEMS]), *more])}]"
    if isinstance(value, str) and len(value) > _SHOWN_CHARACTERS:
        value = value[: _SHOWN_CHARACTERS - 3] + "..."
    return repr(value)


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity, so those become text."""
    if isinstance(value, list):
        return list(map(_finite, value))
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
