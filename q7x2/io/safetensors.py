"""Reading safetensors files and folders by memory map, and writing them a tensor at a time.

The `safetensors` library copies each tensor, cannot give bfloat16 or float8 as NumPy arrays, and
needs all tensors in memory to write them.
"""

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from q7x2.errors import ArgumentError, SourceError
from q7x2.io import model_files
from q7x2.io.container import (
    Container,
    MappedFile,
    StoredTensor,
    TensorInfo,
    check_extents,
    check_names,
    write_tensors,
)
from q7x2.io.paths import StrPath, expand_home
from q7x2.io.text import parse_json, read_json
from q7x2.quants.formats import table

MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_METADATA = "__metadata__"


def open_safetensors(path: StrPath) -> Container:
    """Open the model in a folder, or one file. A config.json beside it becomes the metadata."""
    path = expand_home(path)
    if not os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises on a name that is too long)
        return safetensors_container(path.parent, {path.name: MappedFile(path)}, {})
    names, index = model_files.safetensors_weights(path, model_files.file_names(path), str(path))
    return safetensors_container(path, {name: MappedFile(path / name) for name in names}, index)


def safetensors_container(
    folder: Path, files: Mapping[str, MappedFile], index: Mapping[str, str]
) -> Container:
    """The model in `files`, which are keyed by their names in `folder`."""
    tensors: dict[str, StoredTensor] = {}
    file_metadata: dict[str, str] = {}
    for name, file in files.items():
        strings, found = _parse_header(file)
        file_metadata |= strings
        for tensor in found:
            if index.get(tensor.name, name) != name:
                continue  # the index says to take this tensor from another file
            if (first := tensors.setdefault(tensor.name, tensor)) is not tensor:
                raise SourceError(
                    f"Tensor {tensor.name!r} is in both {first.path} and {tensor.path}. "
                    "Keep one model's files in a folder."
                )
        file.check_limit("the model's tensor count", len(tensors), table.MAX_TENSORS)
    for tensor_name, name in index.items():
        if tensor_name not in tensors:
            raise SourceError(
                f"{folder / model_files.INDEX} puts tensor {tensor_name!r} in {name!r}, which "
                "lacks it. Download the model again."
            )

    config = folder / "config.json"
    return Container(
        kind="safetensors",
        tensors=tensors,
        opened=tuple(files.values()),
        metadata=read_json(config) if os.path.lexists(config) else {},
        file_metadata=file_metadata,
        folder=folder,
        has_index=bool(index),
    )


def _parse_header(file: MappedFile) -> tuple[dict[str, str], list[StoredTensor]]:
    """A file's `__metadata__` and its tensors. The header is a 64-bit length, then JSON."""
    if file.size <= 8:
        raise file.cut_off(8 + len("{}"))
    if not file.head[8:].lstrip().startswith(b"{"):
        raise SourceError(
            f"{file.path} is not a safetensors file: it starts with {file.head[:12]!r}."
        )
    length = int.from_bytes(file.head[:8], "little")
    file.check_limit("the header size", length, MAX_HEADER_BYTES)
    start = 8 + length
    if start > file.size:
        raise file.cut_off(start)
    try:
        header = parse_json(file.buffer(start)[8:start].decode(), f"The header of {file.path}")
    except UnicodeDecodeError:
        raise file.damaged("its header is not UTF-8") from None

    strings = header.pop(_METADATA, None) or {}
    if not isinstance(strings, dict) or not all(isinstance(s, str) for s in strings.values()):
        raise file.damaged("its __metadata__ is not a table of strings")
    file.check_limit("the tensor count", len(header), table.MAX_TENSORS)
    with file.blamed():
        tensors = [_tensor(file, start, name, entry) for name, entry in header.items()]
    check_extents(file, tensors)
    return strings, sorted(tensors, key=lambda tensor: (tensor.offset, tensor.nbytes))


def _tensor(file: MappedFile, start: int, name: str, entry: Any) -> StoredTensor:
    match entry:
        case {"dtype": str(format), "shape": [*sizes], "data_offsets": [begin, end]} if (
            all(type(number) is int and 0 <= number < 1 << 63 for number in (*sizes, begin, end))
            and begin <= end
            and format not in table.BLOCKS
        ):
            shape, nbytes = tuple(sizes), end - begin
        case _:
            raise file.damaged(f"tensor {name!r:.200} has no valid dtype, shape and data_offsets")
    file.check_limit(f"the axis count of tensor {name!r:.200}", len(shape), table.MAX_AXES)
    if table.is_known(format) and nbytes != table.byte_count(name, format, shape):
        raise file.damaged(f"tensor {name!r:.200} has {nbytes:,} bytes for {format} {shape}")
    return StoredTensor(name, format, shape, nbytes, file, start + begin)


def write_safetensors(
    stream: BinaryIO,
    infos: Sequence[TensorInfo],
    data: Iterable[np.ndarray],
    metadata: Mapping[str, str] | None = None,
) -> None:
    """Write a safetensors file, taking one array from `data` for each of `infos` in turn."""
    write_tensors(stream, _header(infos, metadata or {}), infos, data)


def _header(infos: Sequence[TensorInfo], metadata: Mapping[str, str]) -> bytes:
    check_names(infos)
    for key, value in metadata.items():
        if not isinstance(key, str) or not isinstance(value, str):
            raise ArgumentError(f"Safetensors metadata holds only strings, unlike key {key!r}.")
    entries: dict[str, Any] = {_METADATA: dict(metadata)} if metadata else {}
    offset = 0
    for info in infos:
        if info.name == _METADATA:
            raise ArgumentError(f"Safetensors reserves the name {_METADATA}. Rename the tensor.")
        if info.format not in table.DTYPES:
            raise ArgumentError(
                f"Tensor {info.name!r} is {info.format}, which safetensors cannot hold. "
                "Dequantize it first."
            )
        extent = [offset, offset + info.nbytes]
        entries[info.name] = {"dtype": info.format, "shape": info.shape, "data_offsets": extent}
        offset += info.nbytes
    try:
        text = json.dumps(entries, ensure_ascii=False, separators=(",", ":")).encode()
    except UnicodeEncodeError as error:
        near = error.object[max(error.start - 30, 0) : error.end + 30]
        raise ArgumentError(f"Safetensors names must be UTF-8, unlike {near!r}.") from None
    text += b" " * (-len(text) % 8)  # so that the data is aligned
    return len(text).to_bytes(8, "little") + text
