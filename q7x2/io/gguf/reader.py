"""Opening a GGUF model, whole or split.

The header is parsed here because `gguf.GGUFReader` takes seconds to read a vocabulary, and refuses
a whole file for one tensor of an unknown type. Every count in the file is checked against a limit
and against the bytes that remain, so a damaged file cannot cause a huge allocation.
"""

import bisect
import math
import os
import struct
from collections.abc import Mapping
from itertools import zip_longest
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from gguf import GGUFValueType as ValueType

from q7x2.errors import SourceError, UnsupportedError
from q7x2.io.container import Container, MappedFile, StoredTensor, check_extents
from q7x2.io.gguf import layout
from q7x2.io.paths import StrPath, expand_home
from q7x2.quants.formats import table

_FORMATS = {number: name for name, number in table.GGUF_TYPES.items()}
_LEGACY_MAGICS = (b"lmgg", b"fmgg", b"tjgg")  # of the formats that came before GGUF
# The fewest bytes that each part of a header can take.
_MIN_HEADER_BYTES, _MIN_TENSOR_BYTES, _MIN_KEY_BYTES = 24, 24, 13

_Entry = tuple[str, str, tuple[int, ...], int]


class _Shard(NamedTuple):
    """One file of a model: shard `number` of `total`."""

    file: MappedFile
    metadata: dict[str, Any]
    tensors: list[StoredTensor]
    number: int  # from 0
    total: int


def open_gguf(path: StrPath, files: Mapping[Path, MappedFile] = {}) -> Container:
    """The model in a GGUF file, or the whole model that it is a shard of.

    A split model has its first shard's metadata without the `split.*` keys, which describe the
    files and would be wrong in any file written from it. `files` stand in for those on disk.
    """
    opened = _open_shard(expand_home(path), files)
    shards = _all_shards(opened, files) if opened.total > 1 else [opened]
    metadata = layout.without_split_keys(shards[0].metadata) if len(shards) > 1 else opened.metadata
    tensors: dict[str, StoredTensor] = {}
    for shard in shards:
        for tensor in shard.tensors:
            if tensors.setdefault(tensor.name, tensor) is not tensor:
                raise shard.file.damaged(f"tensor {tensor.name!r:.200} appears twice in the model")
    return Container(
        kind="gguf",
        tensors=tensors,
        opened=tuple(shard.file for shard in shards),
        metadata={key: plain_value(value) for key, value in metadata.items()},
        typed_metadata=metadata,
    )


def plain_value(value: Any) -> Any:
    """A metadata value with NumPy scalars and arrays turned into Python's numbers and lists."""
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, layout.ArrayOfArrays):
        return [plain_value(item) for item in value]
    return list(value) if isinstance(value, list) else value


def _open_shard(path: Path, files: Mapping[Path, MappedFile]) -> _Shard:
    file = files.get(path) or MappedFile(path)
    metadata, tensors = _parse_header(file)
    with file.blamed():
        # llama-gguf-split leaves a count of 0 in the files that it merges.
        total = layout.integer_key(metadata, layout.SPLIT_COUNT, 1, range(layout.MAX_SHARDS + 1))
        number = layout.integer_key(metadata, layout.SPLIT_NUMBER, 0, range(total or 1))
    return _Shard(file, metadata, tensors, number, total)


def _all_shards(opened: _Shard, files: Mapping[Path, MappedFile]) -> list[_Shard]:
    """Open the other shards of the model, and check that they belong together."""
    shards, tensor_count = [], 0
    for number, path in enumerate(_shard_paths(opened)):
        if not (path in files or os.path.lexists(path)):
            raise SourceError(
                f"Shard {number + 1} of {opened.total} is missing: {path}. "
                "Put all the shards in one folder."
            )
        shard = opened if number == opened.number else _open_shard(path, files)
        if (shard.number, shard.total) != (number, opened.total):
            raise SourceError(
                f"{path} is not shard {number + 1} of {opened.total}, despite its name. "
                "Download it again."
            )
        tensor_count += len(shard.tensors)
        shard.file.check_limit("the model's tensor count", tensor_count, table.MAX_TENSORS)
        shards.append(shard)
    for shard in shards:
        declared = plain_value(shard.metadata.get(layout.SPLIT_TENSORS, tensor_count))
        if declared != tensor_count:
            raise SourceError(
                f"{shard.file.path} belongs to a model of {declared!r:.40} tensors, but the shards "
                f"hold {tensor_count}. Download them all again from one source."
            )
    return shards


def _shard_paths(shard: _Shard) -> list[Path]:
    # The path may be a symbolic link. In the Hub's cache the link has the shard's name, while a
    # link that a user made usually points to a file that has it.
    for path in (shard.file.path, shard.file.path.resolve()):
        match = layout.SHARD_NAME.fullmatch(path.name)
        if match and (int(match["number"]), int(match["count"])) == (shard.number + 1, shard.total):
            return [path.with_name(name) for name in layout.shard_names(match["stem"], shard.total)]
    raise SourceError(
        f"{shard.file.path} is shard {shard.number + 1} of {shard.total}, and the others are found "
        f"by its name. Rename it to {layout.shard_names('NAME', shard.total)[shard.number]}."
    )


def _parse_header(file: MappedFile) -> tuple[dict[str, Any], list[StoredTensor]]:
    """A file's metadata, with numbers in their GGUF types as NumPy values, and its tensors."""
    cursor = _Cursor(file, _byte_order(file))
    tensor_count, key_count = cursor.unpack("QQ")
    cursor.check_count("the tensor count", tensor_count, table.MAX_TENSORS, _MIN_TENSOR_BYTES)
    cursor.check_count("the key count", key_count, layout.MAX_KEYS, _MIN_KEY_BYTES)

    metadata: dict[str, Any] = {}
    for _ in range(key_count):
        key = cursor.string()
        if key in metadata:
            raise file.damaged(f"key {key!r:.200} appears twice")
        (kind,) = cursor.unpack("I")
        metadata[key] = cursor.items(kind, 1, depth=0)[0]

    entries = [cursor.tensor_entry() for _ in range(tensor_count)]
    with file.blamed():
        start = layout.padded(cursor.position, layout.alignment_of(metadata))
        boundaries = sorted({start + offset for *_, offset in entries} | {file.size})
        of_forks = _formats_of_forks(entries, layout.alignment_of(metadata), file.size - start)
        tensors, big_endian = [], cursor.order == ">"
        for name, declared, shape, relative in entries:
            offset, format = start + relative, of_forks.get(declared, declared)
            if table.is_known(format):
                nbytes = table.byte_count(name, format, shape)
            else:  # its size is unknown, so assume that it reaches to the next tensor
                following = min(bisect.bisect_right(boundaries, offset), len(boundaries) - 1)
                nbytes = boundaries[following] - offset
            tensors.append(StoredTensor(name, format, shape, nbytes, file, offset, big_endian))
    check_extents(file, tensors)
    return metadata, tensors


def _formats_of_forks(entries: list[_Entry], alignment: int, data_size: int) -> dict[str, str]:
    """What to call each format whose type number this file uses as a fork of llama.cpp does.

    Only the room that a tensor has before the next shows that. The last one's counts only if it is
    too large, as the file may be cut off.
    """
    found, in_order = {}, sorted(entries, key=lambda entry: entry[-1])
    for (_, format, shape, start), following in zip_longest(in_order, in_order[1:]):
        weights, room = math.prod(shape), (following[-1] if following else data_size) - start
        if format == "Q2_0" and following and weights * 34 // 128 <= room < weights * 18 // 64:
            found[format] = "Q2_0 in PrismML blocks of 128"
        if format == "F8_E4M3" and (
            room > layout.padded(weights, alignment) or (following and room < weights)
        ):
            found[format] = "type 43 in a fork's blocks, not llama.cpp's F8_E4M3"
    return found


def _byte_order(file: MappedFile) -> Literal["<", ">"]:
    """Check the magic number and the version, and return the file's byte order.

    GGUF has no flag for it. The version is small, so it starts with zeros only if big-endian.
    """
    magic, version_bytes = file.head[:4], file.head[4:8]
    if magic in _LEGACY_MAGICS:
        raise UnsupportedError(
            f"{file.path} is a GGML file, older than GGUF. Convert the original model again."
        )
    if not layout.MAGIC.startswith(magic):
        raise SourceError(f"{file.path} is not a GGUF file: it starts with {magic!r}.")
    if len(version_bytes) < 4:
        raise file.cut_off(_MIN_HEADER_BYTES)
    order: Literal["<", ">"] = ">" if version_bytes[:2] == b"\0\0" else "<"
    (version,) = struct.unpack(order + "I", version_bytes)
    if version not in (2, 3):
        remedy = "Convert the original model again" if version < 2 else "Try a newer q7x2"
        raise UnsupportedError(
            f"{file.path} is GGUF version {version}; only versions 2 and 3 are read. {remedy}."
        )
    return order


class _Cursor:
    """Reads a header's values one after another, never past the end of the file."""

    def __init__(self, file: MappedFile, order: Literal["<", ">"]) -> None:
        self.file = file
        self.order = order
        self.buffer = file.buffer(0)
        self.position = 8  # past the magic and the version

    def check_end(self, end: int) -> None:
        self.file.check_limit("the header size", end, layout.MAX_HEADER_BYTES)
        if end > self.file.size:
            raise self.file.cut_off(end)
        if end > len(self.buffer):
            self.buffer = self.file.buffer(end)

    def check_count(self, what: str, count: int, limit: int, item_bytes: int) -> None:
        """Refuse a count that is over `limit`, or whose items of `item_bytes` would not fit."""
        self.file.check_limit(what, count, limit)
        self.check_end(self.position + count * item_bytes)

    def take(self, size: int) -> bytes:
        start, self.position = self.position, self.position + size
        self.check_end(self.position)
        return self.buffer[start : self.position]

    def unpack(self, fields: str) -> tuple[int, ...]:
        fields = self.order + fields
        return struct.unpack(fields, self.take(struct.calcsize(fields)))

    def string(self) -> str:
        return self.strings(1)[0]

    def strings(self, count: int) -> list[str]:
        # This loop reads whole vocabularies. For speed its checks are inline, and the methods
        # are called only to raise the error, or to fetch more of a remote file.
        position, strings = self.position, []
        unpack_length = struct.Struct(self.order + "Q").unpack_from
        end, longest = min(len(self.buffer), layout.MAX_HEADER_BYTES), layout.MAX_STRING_BYTES
        for _ in range(count):
            start = position + 8
            if start > end:
                self.check_end(start)
            (length,) = unpack_length(self.buffer, position)
            position = start + length
            if position > end or length > longest:
                self.file.check_limit("a string's length", length, longest)
                self.check_end(position)
                end = min(len(self.buffer), layout.MAX_HEADER_BYTES)
            strings.append(self.buffer[start:position].decode("utf-8", "surrogateescape"))
        self.position = position
        return strings

    def array(self, depth: int) -> Any:
        self.file.check_limit("the nesting of arrays", depth, layout.MAX_NESTING)
        kind, count = self.unpack("IQ")
        item_bytes = layout.VALUE_DTYPES[kind].itemsize if kind in layout.VALUE_DTYPES else 8
        self.check_count("an array's length", count, layout.MAX_ARRAY_ITEMS, item_bytes)
        return self.items(kind, count, depth)

    def items(self, kind: int, count: int, depth: int) -> Any:
        if kind == ValueType.STRING:
            return self.strings(count)
        if kind == ValueType.ARRAY:
            return layout.ArrayOfArrays(self.array(depth + 1) for _ in range(count))
        if kind not in layout.VALUE_DTYPES:
            raise self.file.damaged(f"a metadata value has the unknown type {kind}")
        dtype = layout.VALUE_DTYPES[kind]
        stored = np.uint8 if kind == ValueType.BOOL else dtype.newbyteorder(self.order)
        return np.frombuffer(self.take(count * dtype.itemsize), stored).astype(dtype)

    def tensor_entry(self) -> _Entry:
        """A tensor's name, format, shape in NumPy's order, and offset in the data section."""
        name = self.string()
        (rank,) = self.unpack("I")
        self.file.check_limit(f"the axis count of tensor {name!r:.200}", rank, table.MAX_AXES)
        *sizes, kind, offset = self.unpack(f"{rank}QIQ")
        return name, _FORMATS.get(kind, f"type {kind}"), tuple(reversed(sizes)), offset
