"""A dump on disk: a file of raw values for each array, and a JSON "sidecar" that describes it."""

import json
import math
import os
import re
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass, fields
from pathlib import Path
from typing import get_origin

import numpy as np

from q7x2 import quants
from q7x2.errors import ArgumentError, OutputError, SourceError, UnsupportedError
from q7x2.io.atomic import reported
from q7x2.io.names import layer_of, split_layer
from q7x2.io.paths import StrPath, expand_home, reading
from q7x2.io.text import read_json
from q7x2.quants.formats.table import MAX_AXES

VERSION = 1
FOLDER_VARIABLE = "Q7X2_DUMP_DIR"

_DTYPES: dict[str, np.dtype] = {"float32": np.dtype("<f4"), "uint8": np.dtype("u1")}
_FILE = re.compile(r"q7x2_.+_pos\d+(\.u8)?\.(bin|json)")


@dataclass(frozen=True)
class Entry:
    """One tap at one step, as its sidecar describes it.

    Attributes:
        position: The index in the sequence of the step's first token.
        tokens: The ids that the step was fed.
        dtype: The type in the file: float32, or uint8 for the blocks of a quantized cache.
        source_dtype: The type in the model, or the format of the blocks.
    """

    tap: str
    position: int
    tokens: list[int]
    shape: list[int]
    dtype: str
    source_dtype: str

    @property
    def layer(self) -> int | None:
        return layer_of(self.tap)

    @property
    def file_name(self) -> str:
        layer, name = split_layer(self.tap)
        if layer is not None:
            name = f"{name}_layer{layer:02}"
        suffix = ".u8.bin" if self.dtype == "uint8" else ".bin"
        return f"q7x2_{name}_pos{self.position}{suffix}"


def checked_folder(folder: StrPath | None, overwrite: bool) -> Path:
    """The folder for a dump: `folder`, or else `$Q7X2_DUMP_DIR`. Raises if it cannot be used."""
    if not (given := folder or os.environ.get(FOLDER_VARIABLE)):
        raise ArgumentError(f"A dump needs a folder. Name one (-o DIR), or set {FOLDER_VARIABLE}.")
    path = expand_home(given)
    with reported(path):
        if path.exists() and not path.is_dir():
            raise OutputError(f"{path} exists and is not a folder. Choose another path.")
        if path.exists() and _dump_files(path) and not overwrite:
            raise OutputError(
                f"{path} holds a dump already. Choose another folder, or replace it with "
                "--overwrite (overwrite=True in Python)."
            )
    return path


def write_dump(folder: Path, arrays: Iterable[tuple[Entry, np.ndarray]]) -> list[Entry]:
    """Write a dump, replacing the folder's old one once the new one is whole.

    Other files in the folder are left alone. The old dump is deleted before the new files are moved
    in, and every sidecar records the number of entries. So a kill can leave an incomplete dump,
    which `read_dump` detects, but never a mixture of old and new.
    """
    with reported(folder):
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(".partial", ".q7x2.", folder) as hidden:
            draft, entries = Path(hidden), []
            for entry, array in arrays:
                data = np.ascontiguousarray(array, _DTYPES[entry.dtype])
                (draft / entry.file_name).write_bytes(data.data)
                entries.append(entry)
            for order, entry in enumerate(entries):
                place = {"layer": entry.layer, "order": order, "count": len(entries)}
                sidecar = json.dumps({"version": VERSION} | place | vars(entry))
                (draft / entry.file_name).with_suffix(".json").write_text(sidecar + "\n")
            for stale in _dump_files(folder):
                stale.unlink()
            for file in _dump_files(draft):
                file.rename(folder / file.name)
    return entries


def read_dump(folder: StrPath) -> dict[tuple[int, str], tuple[Entry, Path]]:
    """Each entry and its file, by position and tap, in the order of computation."""
    path = expand_home(folder)
    with reading(path):
        sidecars = [file for file in _dump_files(path) if file.suffix == ".json"]
    if not sidecars:
        raise SourceError(f"{path} holds no dump. Make one with `q7x2 dump`.")
    found = sorted(map(_read_sidecar, sidecars), key=lambda item: item[0])
    if [place for place, *_ in found] != [(order, len(found)) for order in range(len(found))]:
        raise SourceError(f"{path} holds part of a dump, or parts of several. Dump again.")
    return {(entry.position, entry.tap): (entry, file) for _, entry, file in found}


def read_values(entry: Entry, file: Path) -> np.ndarray:
    """An entry's array in float32, dequantized if it was stored as blocks."""
    dtype = _DTYPES[entry.dtype]
    with reading(file):
        size, needed = file.stat().st_size, math.prod(entry.shape) * dtype.itemsize
        if size != needed:
            raise SourceError(f"{file} has {size:,} bytes where {needed:,} are due. Dump again.")
        values = np.fromfile(file, dtype).reshape(entry.shape)
    if entry.dtype == "float32":
        return values
    return np.asarray(quants.decode(values, entry.source_dtype))


def _dump_files(folder: Path) -> list[Path]:
    return sorted(file for file in folder.iterdir() if _FILE.fullmatch(file.name))


def _read_sidecar(path: Path) -> tuple[tuple[int, int], Entry, Path]:
    """The entry's `(order, count)` in its dump, the entry, and the file of its values.

    That file's path is made from the sidecar's own, so a sidecar cannot point outside the folder.
    """
    values = read_json(path)
    if values.get("version", VERSION) != VERSION:
        raise UnsupportedError(
            f"{path} has version {values['version']!r:.20}, not {VERSION}. Upgrade q7x2."
        )
    kinds = {field.name: get_origin(field.type) or field.type for field in fields(Entry)}
    numbers = dict.fromkeys(("version", "order", "count"), int)
    if not (
        all(type(values.get(key)) is kind for key, kind in (kinds | numbers).items())
        and values["dtype"] in _DTYPES
        and len(values["shape"]) <= MAX_AXES
        and all(type(size) is int and size > 0 for size in values["shape"])
    ):
        raise SourceError(f"{path} is not the sidecar of a dumped tap. Dump again.")
    entry = Entry(**{key: values[key] for key in kinds})
    return (values["order"], values["count"]), entry, path.with_suffix(".bin")
