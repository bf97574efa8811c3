"""Writing GGUF version 3, little-endian, whole or in shards as llama-gguf-split makes them.

`gguf.GGUFWriter` is not used because it writes only to paths and needs to know its position,
drops or refuses empty arrays, cannot encode a string that is not UTF-8, loses the item types of
nested arrays, adds keys of its own, and does not tell a file's size in advance.
"""

import itertools
import struct
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from gguf import GGUFValueType as ValueType

from q7x2.arguments import checked_count
from q7x2.errors import ArgumentError, naming_place
from q7x2.io.atomic import atomic_files
from q7x2.io.container import (
    TensorData,
    TensorInfo,
    check_finished,
    check_names,
    write_tensors,
)
from q7x2.io.gguf import layout
from q7x2.io.names import BY_GROUP
from q7x2.io.paths import StrPath, expand_home
from q7x2.quants.formats.table import GGUF_TYPES

_VALUE_TYPES = {dtype: kind for kind, dtype in layout.VALUE_DTYPES.items()}

# A Python int is stored in the first of these types that holds it. llama.cpp expects counts as
# u32 and integer arrays as i32.
_SCALAR_INTEGERS = ("u4", "i4", "u8", "i8")
_ARRAY_INTEGERS = ("i4", "u4", "i8", "u8")


@dataclass(frozen=True, eq=False)
class Shard:
    """One file of a model, with its exact size in bytes."""

    path: Path
    metadata: dict[str, Any] = field(repr=False)
    infos: tuple[TensorInfo, ...] = field(repr=False)
    size: int


def plan_shards(
    path: StrPath,
    metadata: Mapping[str, Any],
    infos: Sequence[TensorInfo],
    *,
    max_tensors: int | None = None,
    max_bytes: int | None = None,
) -> list[Shard]:
    """Decide which tensors go into which file. Nothing is written.

    Without a limit there is one file, at `path`. With one, the files are named like
    `model-00001-of-00003.gguf`. As in llama-gguf-split, `max_bytes` counts tensor data and not the
    header, and a tensor that is larger gets a shard to itself.
    """
    target = expand_home(path)
    metadata = layout.without_split_keys(metadata)
    if max_tensors is None and max_bytes is None:
        return [Shard(target, metadata, tuple(infos), gguf_size(metadata, infos))]
    if max_tensors is not None:
        checked_count("split_max_tensors", max_tensors)
    check_names(infos)
    groups = _group(infos, max_tensors, max_bytes, layout.alignment_of(metadata))
    if len(groups) > layout.MAX_SHARDS:
        raise ArgumentError(
            f"{len(groups):,} shards are over the limit of {layout.MAX_SHARDS:,}. Make them larger."
        )

    names = layout.shard_names(target.name.removesuffix(".gguf"), len(groups))
    shards = []
    for number, (name, group) in enumerate(zip(names, groups, strict=True)):
        keys = {
            **(metadata if number == 0 else {}),
            layout.SPLIT_NUMBER: np.uint16(number),
            layout.SPLIT_TENSORS: np.int32(len(infos)),
            layout.SPLIT_COUNT: np.uint16(len(groups)),
        }
        shards.append(Shard(target.parent / name, keys, tuple(group), gguf_size(keys, group)))
    return shards


def save_gguf(
    shards: Sequence[Shard],
    data: Iterable[TensorData],
    *,
    overwrite: bool = False,
    inputs: Iterable[StrPath] = (),
) -> None:
    """Write the planned files atomically. `data` yields an array for each tensor, in order."""
    arrays = iter(data)
    paths = [shard.path for shard in shards]
    with atomic_files(paths, overwrite=overwrite, inputs=inputs) as streams:
        for shard, stream in zip(shards, streams, strict=True):
            own_arrays = itertools.islice(arrays, len(shard.infos))
            write_gguf(stream, shard.metadata, shard.infos, own_arrays)
        check_finished(arrays)


def gguf_size(metadata: Mapping[str, Any], infos: Sequence[TensorInfo]) -> int:
    """The exact number of bytes that `write_gguf` writes."""
    alignment = layout.alignment_of(metadata)
    data_size = sum(layout.padded(info.nbytes, alignment) for info in infos)
    return len(_header(metadata, infos)) + data_size


def write_gguf(
    stream: BinaryIO,
    metadata: Mapping[str, Any],
    infos: Sequence[TensorInfo],
    data: Iterable[TensorData],
) -> None:
    """Write a GGUF file, taking one array from `data` for each of `infos` in turn.

    NumPy scalars and arrays in `metadata` keep their type. A Python int becomes u32 and a list of
    ints i32, or a wider or differently signed type if the value needs it; floats become f32.
    """
    alignment = layout.alignment_of(metadata)
    write_tensors(stream, _header(metadata, infos), infos, data, alignment)


def value_types(value: Any) -> list[str]:
    """The type that a value is stored in, such as `["UINT32"]` or `["ARRAY", "STRING"]`."""
    if not _is_array(value):
        return [ValueType(_value(value)[0]).name]
    if isinstance(value, np.ndarray) and value.ndim == 1 and value.dtype.kind not in "OU":
        return ["ARRAY", ValueType(_numbers(value[:0])[0]).name]
    if len(value) and (isinstance(value[0], str) or _is_array(value[0])):
        return ["ARRAY", *value_types(value[0])]
    return ["ARRAY", ValueType(_array(value, depth=1)[0]).name]  # its bytes start with that type


def _group(
    infos: Sequence[TensorInfo], max_tensors: int | None, max_bytes: int | None, alignment: int
) -> list[list[TensorInfo]]:
    groups: list[list[TensorInfo]] = [[]]
    used = 0
    for info in infos:
        size = layout.padded(info.nbytes, alignment)
        full = len(groups[-1]) == max_tensors or (max_bytes is not None and used + size > max_bytes)
        if full and groups[-1]:
            groups.append([])
            used = 0
        groups[-1].append(info)
        used += size
    return groups


def _header(metadata: Mapping[str, Any], infos: Sequence[TensorInfo]) -> bytes:
    check_names(infos)
    _check_limit("the key count", len(metadata), layout.MAX_KEYS)
    parts = [layout.MAGIC, struct.pack("<IQQ", 3, len(infos), len(metadata))]
    for key, value in metadata.items():
        with naming_place(f"Cannot write metadata key {key!r}"):
            kind, payload = _value(value)
            parts += [_string(key), struct.pack("<I", kind), payload]

    alignment, offset = layout.alignment_of(metadata), 0
    for info in infos:
        if info.format not in GGUF_TYPES:
            raise ArgumentError(f"Tensor {info.name!r} is {info.format}, which GGUF cannot hold.")
        shape = info.shape
        if info.name.endswith(BY_GROUP) and len(shape) == 3:  # see `spellings.gguf_tensors`
            shape = shape[0] * shape[1], shape[2]
        size, rank = layout.padded(info.nbytes, alignment), len(shape)
        fields = (rank, *reversed(shape), GGUF_TYPES[info.format], offset)
        parts += [_string(info.name), struct.pack(f"<I{rank}QIQ", *fields)]
        offset += size
    header = b"".join(parts)
    _check_limit("the header size", len(header), layout.MAX_HEADER_BYTES)
    return header + bytes(-len(header) % alignment)


def _value(value: Any) -> tuple[int, bytes]:
    """The GGUF type code and the bytes of a metadata value."""
    if isinstance(value, str):
        return ValueType.STRING, _string(value)
    if _is_array(value):
        return ValueType.ARRAY, _array(value, depth=1)
    return _numbers(value if isinstance(value, np.ndarray) else _typed([value], _SCALAR_INTEGERS))


def _array(items: Any, depth: int) -> bytes:
    _check_limit("the nesting of arrays", depth, layout.MAX_NESTING)
    _check_limit("an array's length", len(items), layout.MAX_ARRAY_ITEMS)
    kind: int
    if isinstance(items, np.ndarray) and items.ndim == 1 and items.dtype.kind not in "OU":
        kind, payload = _numbers(items)
    elif isinstance(items, layout.ArrayOfArrays) and not items:
        kind, payload = ValueType.ARRAY, b""
    elif all(isinstance(item, str) for item in items):
        kind, payload = ValueType.STRING, b"".join(map(_string, items))
    elif all(map(_is_array, items)):
        kind, payload = ValueType.ARRAY, b"".join(_array(item, depth + 1) for item in items)
    else:
        kind, payload = _numbers(_typed(items, _ARRAY_INTEGERS))
    return struct.pack("<IQ", kind, len(items)) + payload


def _is_array(value: Any) -> bool:
    return isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim > 0)


def _typed(items: Sequence[Any], integers: tuple[str, ...]) -> np.ndarray:
    """Python scalars as a NumPy array of the type that GGUF will store them in."""
    kinds = set(map(type, items))
    if len(kinds) == 1 and isinstance(items[0], np.generic | bool):
        return np.array(items)
    if bool not in kinds and all(issubclass(kind, int | np.integer) for kind in kinds):
        low, high = int(min(items)), int(max(items))
        for dtype in integers:
            if np.iinfo(dtype).min <= low and high <= np.iinfo(dtype).max:
                return np.array(items, dtype)
        raise ArgumentError("the value does not fit in 64 bits.")
    if bool not in kinds and all(issubclass(kind, int | float) for kind in kinds):
        try:
            with np.errstate(over="raise"):
                return np.array(items, np.float32)
        except (FloatingPointError, OverflowError):
            raise ArgumentError("the value is beyond float32. Give a numpy.float64.") from None
    names = " mixed with ".join(sorted(kind.__name__ for kind in kinds))
    raise ArgumentError(f"GGUF has no type for {names}.")


def _numbers(array: np.ndarray) -> tuple[int, bytes]:
    dtype = array.dtype.newbyteorder("<")
    if dtype not in _VALUE_TYPES:
        raise ArgumentError(f"GGUF has no type for {array.dtype}.")
    return _VALUE_TYPES[dtype], array.astype(dtype).tobytes()


def _string(text: str) -> bytes:
    try:
        data = str.encode(text, "utf-8", "surrogateescape")
    except (UnicodeEncodeError, TypeError):
        raise ArgumentError(f"{text!r:.80} is not valid text.") from None
    _check_limit("a string's length", len(data), layout.MAX_STRING_BYTES)
    return len(data).to_bytes(8, "little") + data


def _check_limit(what: str, count: int, limit: int) -> None:
    if count > limit:
        raise ArgumentError(f"{what} is {count:,}, over the limit of {limit:,} for a GGUF file.")
