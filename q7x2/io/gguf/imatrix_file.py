"""Importance matrices on disk: llama-imatrix's GGUF schema, and its older `.dat` layout."""

import struct
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from q7x2.errors import ArgumentError, SourceError
from q7x2.io.container import MappedFile, StoredTensor, TensorInfo
from q7x2.io.gguf import layout
from q7x2.io.gguf.reader import open_gguf
from q7x2.io.gguf.writer import write_gguf
from q7x2.io.paths import StrPath, expand_home, without_folder
from q7x2.quants.formats import table

LEGACY_CHUNK_SIZE = 512  # a `.dat` file counts chunks but omits their size; this is the usual one

_SUMS, _COUNTS = ".in_sum2", ".counts"
_FINGERPRINTS = "q7x2.imatrix."  # the prefix of our own keys, which llama.cpp ignores
_MAX_NAME_BYTES = 4096


class Entry(NamedTuple):
    """One weight's float64 sums of squared inputs `[E, K]`, and the inputs counted in them `[E]`.

    E is the number of experts, or 1 for a dense weight. A `.dat` file does not say how many experts
    there are, so its entries have one row, in which the experts follow one another.
    """

    sums: np.ndarray
    counts: np.ndarray

    def problem(self) -> str | None:
        """What is wrong with the values, or None."""
        if not all(np.isfinite(part).all() for part in self):
            return "NaN or infinite values"
        return "negative values" if any((part < 0).any() for part in self) else None


class Contents(NamedTuple):
    entries: dict[str, Entry]
    datasets: tuple[str, ...]
    chunk_count: int
    chunk_size: int
    fingerprints: dict[str, str]


def is_imatrix(metadata: dict[str, Any]) -> bool:
    """Whether a GGUF file with these keys is an importance matrix."""
    return metadata.get("general.type") == "imatrix" or "imatrix.chunk_count" in metadata


def read_imatrix(path: StrPath) -> Contents:
    """Read an importance matrix in either format. The content decides which, not the name."""
    file = MappedFile(expand_home(path))
    with np.errstate(invalid="ignore"):  # widening a signalling NaN warns
        contents = _read_gguf(file) if file.head.startswith(layout.MAGIC) else _read_legacy(file)
    for name, entry in contents.entries.items():
        if problem := entry.problem():
            raise _damaged(file, f"the entry for {name!r:.200} has {problem}")
    return contents


def write_imatrix(stream: BinaryIO, contents: Contents) -> None:
    """Write the GGUF format, leaving out entries that saw no input."""
    tensors = {}
    for name, (sums, counts) in sorted(contents.entries.items()):
        if not counts.any():
            continue
        if sums.max() > np.finfo(np.float32).max:
            raise ArgumentError(f"The sums for {name!r} are beyond float32. Use fewer chunks.")
        tensors[name + _SUMS] = sums[0] if len(counts) == 1 else sums
        tensors[name + _COUNTS] = counts if len(counts) == 1 else counts[:, None]
    datasets = list(map(without_folder, contents.datasets))
    if tensors and not datasets:
        datasets = [""]  # llama-quantize reads the first name without checking that there is one
    metadata = {
        "general.type": "imatrix",
        "imatrix.datasets": datasets,
        "imatrix.chunk_count": contents.chunk_count,
        "imatrix.chunk_size": contents.chunk_size,
        **{_FINGERPRINTS + name: value for name, value in sorted(contents.fingerprints.items())},
    }
    infos = [TensorInfo(name, "F32", values.shape) for name, values in tensors.items()]
    write_gguf(stream, metadata, infos, (values.astype(np.float32) for values in tensors.values()))


def _read_gguf(file: MappedFile) -> Contents:
    with open_gguf(file.path) as container:
        metadata, tensors = container.metadata, container.tensors
        if not is_imatrix(metadata):
            raise _not_an_imatrix(file)
        entries = {}
        for name in dict.fromkeys(name.rpartition(".")[0] for name in tensors):
            if name + _SUMS not in tensors or name + _COUNTS not in tensors:
                raise _damaged(file, f"{name!r:.200} lacks its {_SUMS} or {_COUNTS} tensor")
            entries[name] = _entry(file, tensors[name + _SUMS], tensors[name + _COUNTS])
    datasets = metadata.get("imatrix.datasets", [])
    if not isinstance(datasets, list) or not all(isinstance(name, str) for name in datasets):
        raise _damaged(file, "imatrix.datasets is not a list of names")
    count = _number(file, metadata, "imatrix.chunk_count")
    size = _number(file, metadata, "imatrix.chunk_size")
    fingerprints = {
        key.removeprefix(_FINGERPRINTS): str(value)
        for key, value in metadata.items()
        if key.startswith(_FINGERPRINTS)
    }
    return Contents(entries, tuple(filter(None, datasets)), count, size, fingerprints)


def _entry(file: MappedFile, sums: StoredTensor, counts: StoredTensor) -> Entry:
    if not sums.format == counts.format == "F32" or not sums.shape or not sums.nbytes:
        raise _damaged(file, f"{sums.name!r:.200} or its counts are empty or not F32")
    rows = sums.read().reshape(-1, sums.shape[-1])
    seen = counts.read().reshape(-1)
    if len(rows) != len(seen):
        raise _damaged(file, f"{sums.name!r:.200} has {len(rows)} rows but {len(seen)} counts")
    return Entry(rows.astype(np.float64), seen.astype(np.float64))


def _number(file: MappedFile, metadata: dict[str, Any], key: str) -> int:
    value = metadata.get(key, 0)
    if type(value) is not int or not 0 <= value < 1 << 32:
        raise _damaged(file, f"{key} is {value!r:.40}, not a count")
    return value


def _read_legacy(file: MappedFile) -> Contents:
    """Read a `.dat` file, whose numbers are little-endian int32 and float32.

    It has a count of entries; for each a name, a count of chunks and the values; and optionally the
    total of chunks and the dataset's name. Names and values follow their lengths.
    """
    data, at = file.buffer(), 0

    def take(size: int) -> bytes:
        nonlocal at
        at += size
        if at > file.size:
            raise file.cut_off(at)
        return data[at - size : at]

    def integer(least: int, most: int = 2**31 - 1) -> int:
        (value,) = struct.unpack("<i", take(4))
        if not least <= value <= most:
            raise _not_an_imatrix(file)
        return int(value)

    def text(least: int) -> str:
        return take(integer(least, _MAX_NAME_BYTES)).decode(errors="surrogateescape")

    entries = {}
    for _ in range(integer(0, table.MAX_TENSORS)):
        name, calls = text(1), max(integer(0), 1)
        values = np.frombuffer(take(4 * integer(1)), "<f4").astype(np.float64)
        if name in entries:
            raise _damaged(file, f"{name!r:.200} appears twice")
        entries[name] = Entry(
            values[None] * LEGACY_CHUNK_SIZE, np.array([calls * LEGACY_CHUNK_SIZE], np.float64)
        )
    chunk_count = integer(0) if at < file.size else 0
    dataset = text(0) if at < file.size else ""
    if at < file.size:
        raise _not_an_imatrix(file)
    return Contents(entries, (dataset,) if dataset else (), chunk_count, LEGACY_CHUNK_SIZE, {})


def _not_an_imatrix(file: MappedFile) -> SourceError:
    return SourceError(
        f"{file.path} is not an importance matrix. Make one with `q7x2 imatrix` or llama-imatrix."
    )


def _damaged(file: MappedFile, reason: str) -> SourceError:
    return SourceError(f"{file.path} is damaged: {reason}. Download or collect it again.")
