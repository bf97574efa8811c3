"""What the GGUF and safetensors formats share: a header that lists tensors, and then their bytes.

Files are read by memory map. They are written from an iterator, one array at a time, so that a
model is never in memory whole.
"""

import io
import mmap
import os
import stat
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, BinaryIO, Literal, Self

import numpy as np

from q7x2.errors import ArgumentError, OutputError, SourceError, UnsupportedError
from q7x2.io.paths import failed_download, reading
from q7x2.quants.formats import table

# Where a block's 16-bit fields start, whose two bytes are swapped in a big-endian file. These are
# the formats that llama.cpp's endian converter handles; no other has an agreed big-endian layout.
_SWAPPED_FIELDS = {
    "Q4_0": (0,),
    "Q8_0": (0,),
    "Q4_K": (0, 2),
    "Q6_K": (208,),
    "MXFP4": (),
    "NVFP4": (),
}
_MIN_BYTES_TO_RELEASE = 1 << 20  # releasing a smaller view's pages is not worth a system call
_SAMPLED_ROWS = 16
_HEAD_BYTES = 512  # enough to tell what kind of file it is


class MappedFile:
    """A model file, memory-mapped for reading. `head` holds its first bytes."""

    is_remote = False

    def __init__(self, path: Path) -> None:
        self.path = path
        with reading(path):
            if not stat.S_ISREG(path.stat().st_mode):  # opening a pipe would block
                raise SourceError(f"{path} is not a regular file. Give the path of a model file.")
            with path.open("rb") as stream:
                self._check_head(stream.read(_HEAD_BYTES))
                self._status = os.fstat(stream.fileno())
                self.size = self._status.st_size
                mapping = mmap.mmap(stream.fileno(), self.size, access=mmap.ACCESS_READ)
        self._map: mmap.mmap | None = mapping

    def _check_head(self, start: bytes) -> None:
        self.head = start[:_HEAD_BYTES]
        if (problem := failed_download(self.head)) is not None:
            raise SourceError(f"{self.path} {problem}")

    def buffer(self, least: int | None = None) -> mmap.mmap:
        """The file's bytes. Raises if the file has shrunk, since reading would then crash.

        A caller that needs only the first `least` of them says so, for the sake of remote files.
        """
        mapping = self._map
        if mapping is None:
            raise SourceError(f"{self.path} is closed. Open it again to read its tensors.")
        with reading(self.path):
            size = mapping.size()
        if size < self.size:
            raise SourceError(
                f"{self.path} shrank from {self.size:,} to {size:,} bytes after it was opened. "
                "Open it again once nothing is writing to it."
            )
        return mapping

    def view(self, offset: int, size: int) -> np.ndarray:
        """A uint8 array over `size` bytes of the file, without a copy.

        When the array is garbage-collected its pages are handed back to the system, so that reading
        through a large model does not grow this process's memory.
        """
        mapping = self.buffer()
        self.check_unchanged()
        array = np.frombuffer(mapping, np.uint8, size, offset)
        if size >= _MIN_BYTES_TO_RELEASE and hasattr(mmap, "MADV_DONTNEED"):
            start = offset - offset % mmap.PAGESIZE
            weakref.finalize(array, _release, mapping, start, offset + size - start).atexit = False
        return array

    def check_unchanged(self) -> None:
        """Raise if the file was written to since it was opened. A map outlives a replaced file."""
        try:
            old, new = self._status, self.path.stat()
        except OSError:
            return
        # A writer can set `mtime` back, but not `ctime`. New permissions and links move that too.
        is_backdated = (
            new.st_ctime_ns != old.st_ctime_ns and new[: stat.ST_SIZE] == old[: stat.ST_SIZE]
        )
        if os.path.samestat(old, new) and (new.st_mtime_ns != old.st_mtime_ns or is_backdated):
            raise SourceError(
                f"{self.path} changed after it was opened, so its tensors may be a mix of two "
                "models. Try again once nothing is writing to it."
            )

    def close(self) -> None:
        # Arrays hold references of their own, so the last of them unmaps the file.
        self._map = None

    def cut_off(self, needed: int) -> SourceError:
        return SourceError(
            f"{self.path} is cut off: it has {self.size:,} bytes but needs at least {needed:,}. "
            "Download it again."
        )

    def damaged(self, reason: str) -> SourceError:
        return SourceError(
            f"{self.path} is damaged: {reason.removesuffix('.')}. Download or convert it again."
        )

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Report an `ArgumentError` as damage to this file, for checks on values read from it."""
        try:
            yield
        except ArgumentError as error:
            raise self.damaged(str(error)) from None

    def check_limit(self, what: str, count: int, limit: int) -> None:
        if count > limit:
            raise self.damaged(f"{what} is {count:,}, over the limit of {limit:,}")


def _release(mapping: mmap.mmap, start: int, size: int) -> None:
    with suppress(OSError):  # this only saves memory, and fails on locked pages
        mapping.madvise(mmap.MADV_DONTNEED, start, size)


@dataclass(frozen=True)
class StoredTensor:
    """Where one tensor lies in a file.

    `shape` counts values, not packed bytes, and is in NumPy's order, which is the reverse of
    GGUF's. `nbytes` is the tensor's size in the file.
    """

    name: str
    format: str
    shape: tuple[int, ...]
    nbytes: int
    file: MappedFile = field(repr=False)
    offset: int = field(repr=False)
    big_endian: bool = field(default=False, repr=False)

    @property
    def path(self) -> Path:
        return self.file.path

    @property
    def is_blocked(self) -> bool:
        """Whether `read` gives uint8 `[..., row bytes]` instead of typed values."""
        return self.format in table.BLOCKS

    def read(self) -> np.ndarray:
        """The tensor as a read-only, little-endian array.

        It is a view of the file, unless the bytes have to be swapped or aligned.
        """
        if not table.is_known(self.format):
            raise UnsupportedError(
                f"Tensor {self.name!r} in {self.path} has an unknown format, {self.format!r}. "
                "Use another quantization of this model."
            )
        dtype, shape = table.storage(self.name, self.format, self.shape)
        raw = self.file.view(self.offset, self.nbytes)
        if self.big_endian:
            raw = self._swap(raw, dtype)
        elif self.offset % dtype.alignment:
            raw = raw.copy()
        raw.flags.writeable = False
        return raw.view(dtype).reshape(shape)

    def sample(self) -> np.ndarray:
        """The stored values, flat. Of a file that is not downloaded, only the last few rows."""
        if not self.file.is_remote or len(self.shape) < 2 or self.shape[0] <= _SAMPLED_ROWS:
            return self.read().reshape(-1)
        nbytes = self.nbytes // self.shape[0] * _SAMPLED_ROWS
        shape, offset = (_SAMPLED_ROWS, *self.shape[1:]), self.offset + self.nbytes - nbytes
        return replace(self, shape=shape, nbytes=nbytes, offset=offset).read().reshape(-1)

    def _swap(self, raw: np.ndarray, dtype: np.dtype) -> np.ndarray:
        if not self.is_blocked:
            return raw.view(f"u{dtype.itemsize}").byteswap().view(np.uint8)
        if self.format not in _SWAPPED_FIELDS:
            raise UnsupportedError(
                f"Tensor {self.name!r} in {self.path} is big-endian {self.format}, which has no "
                "agreed layout. Use a little-endian file."
            )
        blocks = raw.reshape(-1, table.BLOCKS[self.format][1]).copy()
        for at in _SWAPPED_FIELDS[self.format]:
            blocks[:, [at, at + 1]] = blocks[:, [at + 1, at]]
        return blocks.reshape(-1)


def check_extents(file: MappedFile, tensors: Iterable[StoredTensor]) -> None:
    """Refuse tensors that overlap or end past the end of their file."""
    end = 0
    for tensor in sorted(tensors, key=lambda tensor: (tensor.offset, tensor.nbytes)):
        if tensor.nbytes and tensor.offset < end:
            raise file.damaged(f"tensor {tensor.name!r} overlaps another")
        end = max(end, tensor.offset + tensor.nbytes)
    if end > file.size:
        raise file.cut_off(end)


@dataclass(frozen=True, eq=False, repr=False)
class Container:
    """The tensors and metadata of one model, in one file or several.

    Attributes:
        tensors: In file order.
        opened: The files that hold tensors.
        metadata: A GGUF's keys or a folder's config.json, as plain Python values.
        typed_metadata: A GGUF's keys with their GGUF types, to be written again unchanged.
        file_metadata: The `__metadata__` strings of safetensors files.
        folder: Where a safetensors model keeps its config and tokenizer.
        has_index: Whether an index listed the safetensors files.
        unfetched: The names of the tokenizer's files that were left on the Hub.
    """

    kind: Literal["gguf", "safetensors"]
    tensors: dict[str, StoredTensor]
    opened: tuple[MappedFile, ...]
    metadata: dict[str, Any]
    typed_metadata: dict[str, Any] = field(default_factory=dict)
    file_metadata: dict[str, str] = field(default_factory=dict)
    folder: Path | None = None
    has_index: bool = False
    unfetched: tuple[str, ...] = ()

    @property
    def files(self) -> tuple[Path, ...]:
        return tuple(file.path for file in self.opened)

    @property
    def remote_bytes(self) -> int:
        """The size of the files that are on the Hub and not downloaded."""
        return sum(file.size for file in self.opened if file.is_remote)

    @property
    def origin(self) -> str:
        """What messages call the model: its folder, or its first file."""
        return str(self.folder or self.files[0])

    def close(self) -> None:
        """End reading. Arrays that were read before stay valid."""
        for tensor in self.tensors.values():
            tensor.file.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Container({self.origin!r}, {len(self.tensors)} tensors)"


@dataclass(frozen=True)
class TensorInfo:
    """A tensor to be written. `shape` counts values, not packed bytes, and is in NumPy's order."""

    name: str
    format: str
    shape: tuple[int, ...]

    def __post_init__(self) -> None:
        object.__setattr__(self, "format", self.format.upper())
        object.__setattr__(self, "shape", tuple(map(int, self.shape)))

    @property
    def nbytes(self) -> int:
        return table.byte_count(self.name, self.format, self.shape)


def check_names(infos: Sequence[TensorInfo]) -> None:
    if len(infos) > table.MAX_TENSORS:
        raise ArgumentError(f"{len(infos):,} tensors are over the limit of {table.MAX_TENSORS:,}.")
    for name, count in Counter(info.name for info in infos).items():
        if count > 1:
            raise ArgumentError(f"Tensor {name!r} is declared {count} times. Names must differ.")


TensorData = np.ndarray | Iterator[np.ndarray]  # a tensor, or a matrix's runs of rows in turn


def write_tensors(
    stream: BinaryIO,
    header: bytes,
    infos: Sequence[TensorInfo],
    data: Iterable[TensorData],
    alignment: int = 1,
) -> None:
    """Write `header`, then an array from `data` for each of `infos`, padded to `alignment`."""
    arrays = iter(data)
    _write_all(stream, header)
    for info in infos:
        # No variable holds the array, so it is freed before the next one is computed.
        _write_tensor(stream, info, next(arrays, None))
        _write_all(stream, bytes(-info.nbytes % alignment))
    check_finished(arrays)


def _write_tensor(stream: BinaryIO, info: TensorInfo, data: TensorData | None) -> None:
    if not isinstance(data, Iterator):
        _write_all(stream, _checked_bytes(info, data))
        return
    rows = 0
    for slab in data:
        part = TensorInfo(info.name, info.format, (len(slab), *info.shape[1:]))
        _write_all(stream, _checked_bytes(part, slab))
        rows += len(slab)
    if rows != info.shape[0]:
        raise ArgumentError(f"Tensor {info.name!r} has {rows:,} of its {info.shape[0]:,} rows.")


def check_finished(arrays: Iterator[TensorData]) -> None:
    """Refuse arrays that are left over after the last declared tensor."""
    if next(arrays, None) is not None:
        raise ArgumentError("The data has more arrays than tensors were declared.")


def _checked_bytes(info: TensorInfo, array: np.ndarray | None) -> memoryview:
    """`array` must have the format's dtype, or hold raw bits as unsigned ints."""
    if array is None:
        raise ArgumentError(f"The data ended before tensor {info.name!r}. Give one array a tensor.")
    array = np.asarray(array)
    if array.dtype.byteorder == ">":
        array = array.astype(array.dtype.newbyteorder("<"))
    dtype, _ = table.storage(info.name, info.format, info.shape)
    if array.nbytes != info.nbytes or not (array.dtype == dtype or array.dtype.kind == "u"):
        raise ArgumentError(
            f"Tensor {info.name!r} is declared as {info.format} {info.shape}, {info.nbytes:,} "
            f"bytes, but its data is {array.dtype} {array.shape}, {array.nbytes:,} bytes."
        )
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def _write_all(stream: BinaryIO, data: bytes | memoryview) -> None:
    """Write all of `data`, even to a stream that takes only a part in each call."""
    rest = memoryview(data)
    while rest:
        written: int | None = stream.write(rest)
        if written is None and not isinstance(stream, io.RawIOBase):
            return  # a simple sink that takes everything and reports nothing
        if not written:
            raise OutputError("Cannot write: the stream takes no bytes. Use a blocking one.")
        rest = rest[written:]  # an unbuffered stream may take only a part
