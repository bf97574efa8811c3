"""A lazy tensor, which is read whole or in slices, such as one expert or some rows.

Only the code that touches values imports JAX, so that a report from headers starts at once.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Union

import numpy as np

from q7x2 import quants
from q7x2.errors import ArgumentError, SourceError
from q7x2.io.container import StoredTensor
from q7x2.io.names import NGRAM_TABLE
from q7x2.quants.formats.table import DTYPES, byte_count
from q7x2.quants.hadamard import Hadamard

if TYPE_CHECKING:
    from jax.typing import ArrayLike

    from q7x2.quants.array import QuantizedArray

Values = Union[np.ndarray, "QuantizedArray"]
FLOAT_FORMATS = ("F32", "F16", "BF16")
SLAB_WEIGHTS = 1 << 25  # the most of a large matrix that is held in float32 at once
STREAMED_WEIGHTS = 1 << 22  # in each of the `Slabs` of a table that is never whole in memory

Index = int | slice | np.ndarray  # along the first axis; an array only for a matrix
SliceReader = Callable[[Index], np.ndarray]


class MisshapenError(SourceError):
    """A tensor does not have the shape or type that its model calls for."""


@dataclass(frozen=True)
class Tensor:
    """A weight whose format and shape are known, and whose values are read only when asked for.

    Loading and converting both work on these. A transformation wraps `read` in a new `Tensor`, so
    no more than one weight needs to be in memory at a time.

    Attributes:
        shape: Counts values, not packed bytes.
        read: Gives a NumPy array for a plain type such as F16, and else a `QuantizedArray`.
        sources: The names of the stored tensors that it is made from.
        read_blocks: Gives its GGUF bytes directly, if that is cheaper than going through `read`.
        has_gain: Each row has a multiplier of its own, which GGUF blocks cannot hold.
        has_order: Its columns are stored in another order, which GGUF blocks cannot hold.
        rotation: Its rows are stored in this, which makes it a `Rotated`.
    """

    format: str
    shape: tuple[int, ...]
    read: Callable[[], Values]
    sources: tuple[str, ...] = ()
    read_blocks: Callable[[], np.ndarray] | None = None
    has_gain: bool = False
    has_order: bool = False
    rotation: Hadamard | None = None

    @classmethod
    def stored(cls, tensor: StoredTensor) -> Tensor:
        """Wrap a tensor that lies in a file."""
        if tensor.is_blocked:
            return cls.from_blocks(tensor.format, tensor.shape, tensor.read, (tensor.name,))
        return cls(tensor.format, tensor.shape, tensor.read, (tensor.name,))

    @classmethod
    def held(cls, values: QuantizedArray | ArrayLike, name: str) -> Tensor:
        """Wrap an array that is in memory. Any type but a 16-bit float becomes float32."""
        if isinstance(values, quants.array.QuantizedArray):
            return cls(
                values.format,
                values.shape,
                lambda: quants.array.with_rotation(values, None),
                sources=(name,),
                has_gain=quants.array.has_gain(values),
                has_order=quants.array.has_order(values),
            ).rotated(quants.array.rotation_of(values))
        array, formats = np.asarray(values), quants.array.PLAIN_FORMATS
        if array.dtype.name not in formats:
            array = array.astype(np.float32)
        return cls(formats[array.dtype.name], array.shape, lambda: array, (name,))

    @classmethod
    def from_blocks(
        cls,
        format: str,
        shape: tuple[int, ...],
        read_blocks: Callable[[], np.ndarray],
        sources: tuple[str, ...] = (),
    ) -> Tensor:
        """Wrap a function that gives GGUF bytes, uint8 `[..., row bytes]`."""

        def read() -> Values:
            if format in DTYPES:
                return read_blocks().view(DTYPES[format])
            return quants.array.QuantizedArray.from_bytes(read_blocks(), format)

        return cls(format, shape, read, sources, read_blocks)

    @property
    def is_quantized(self) -> bool:
        return self.format not in DTYPES or self.format == "F8_E4M3"

    @property
    def has_blocks(self) -> bool:
        """Whether GGUF can hold it bit for bit."""
        format, *extras = self.kind
        return format in quants.formats.GGUF_FORMATS and not any(extras)

    @property
    def kind(self) -> tuple[str, bool, bool, Hadamard | None]:
        """How it is stored. Only tensors of equal kind can be stacked."""
        return self.format, self.has_gain, self.has_order, self.rotation

    def reshaped(self, shape: tuple[int, ...]) -> Tensor:
        """Check that the tensor has `shape`, and return it.

        One that is not quantized may differ in axes of length one, which are added or removed.
        """
        if self.shape == shape:
            return self
        if self.is_quantized or [n for n in self.shape if n != 1] != [n for n in shape if n != 1]:
            raise MisshapenError(
                f"Tensor {self.sources[0]!r} has shape {self.shape} where {shape} is needed."
            )
        return replace(
            self, shape=shape, read=lambda: self.floats().reshape(shape), read_blocks=None
        )

    def scaled(self, scale: Tensor) -> Tensor:
        """The tensor in float32, with each matrix multiplied by its number in `scale`."""

        def read() -> np.ndarray:
            return self.floats() * scale.floats().reshape(*self.shape[:-2], 1, 1)

        return Tensor("F32", self.shape, read, self.sources + scale.sources)

    def rotated(self, rotation: Hadamard | None) -> Tensor:
        """The weight that this stands for, if these are its rows in a rotation."""
        if rotation is None:
            return self

        def open_reader() -> SliceReader:
            read = slice_reader(self)
            return lambda index: rotation.undo(read(index))

        read = Sliceable(lambda: quants.array.with_rotation(self.packed(), rotation), open_reader)
        return Rotated(self.format, self.shape, read, self.sources, rotation=rotation, rows=self)

    def in_basis(self, rotation: Hadamard | None) -> Tensor:
        """The inverse of `rotated`. Rows that are not stored in this rotation become float32."""
        if rotation == self.rotation:
            return self.rows if isinstance(self, Rotated) else self

        def open_reader() -> SliceReader:
            read = slice_reader(self)
            return read if rotation is None else lambda index: rotation.apply(read(index))

        read = Sliceable(lambda: open_reader()(slice(None)), open_reader)
        return Tensor("F32", self.shape, read, self.sources)

    def check_requantizing(self, format: str, name: str, is_allowed: bool) -> None:
        """Refuse to quantize a quantized tensor again as `format`, unless that `is_allowed`."""
        is_kept = format == self.format and self.has_blocks
        if self.is_quantized and not (is_kept or format in FLOAT_FORMATS or is_allowed):
            raise ArgumentError(
                f"Tensor {name!r} is {self.format} already, and making it {format} would add to "
                "its error. Start from the float model, or pass --allow-requantize "
                "(allow_requantize=True)."
            )

    def blocks(self) -> np.ndarray:
        """Its GGUF bytes, uint8 `[..., row bytes]`."""
        if self.read_blocks is not None:
            return self.read_blocks()
        values = self.read()
        if isinstance(values, np.ndarray):
            return np.ascontiguousarray(values).view(np.uint8)
        return values.to_bytes()

    def floats(self) -> np.ndarray:
        """Its values as a NumPy array: a plain type as it is, and a quantized one in float32."""
        if self.is_quantized and self.read_blocks is not None:
            return quants.codec.decode_in_pieces(self.read_blocks(), self.format)
        values = self.read()
        if isinstance(values, quants.array.QuantizedArray):
            return np.asarray(quants.array.dequantize(values))
        return values.astype(np.float32) if self.is_quantized else values

    def packed(self) -> QuantizedArray:
        """Its values as a `QuantizedArray`. Plain floats are wrapped in one, unchanged."""
        if self.has_blocks:
            return quants.array.QuantizedArray.from_bytes(self.blocks(), self.format)
        values = self.read()
        if isinstance(values, quants.array.QuantizedArray):
            return values
        return quants.array.from_dense(values)

    def encoded(self, format: str, name: str, importance: np.ndarray | None = None) -> Tensor:
        """The tensor in a GGUF format. It is quantized when read, unless it has that format.

        Rows are quantized independently, so a slice needs only its own. A large tensor that must
        be dequantized or assembled is taken in slabs.
        """
        if format == self.format and self.has_blocks:
            return self
        shape = self.shape

        def encode(values: np.ndarray, index: Index) -> np.ndarray:
            weights = importance
            if weights is not None and shape[:-2] and weights.shape[:-1] == shape[:-2]:
                weights = weights[index]
            return quants.quantizers.encode(values, format, weights, name=f"tensor {name!r}")

        def read_blocks() -> np.ndarray:
            is_computed = self.is_quantized or isinstance(self.read, Sliceable)
            if not is_computed or len(shape) < 2 or math.prod(shape) <= SLAB_WEIGHTS:
                return encode(self.floats(), slice(None))
            read, step = slice_reader(self), max(1, SLAB_WEIGHTS // math.prod(shape[1:]))
            blocks = np.empty((*shape[:-1], byte_count(name, format, shape[-1:])), np.uint8)
            for slab in (slice(start, start + step) for start in range(0, shape[0], step)):
                blocks[slab] = encode(read(slab), slab)
            return blocks

        def open_reader() -> SliceReader:
            read = slice_reader(self)
            return lambda index: decoded(encode(read(index), index), format)

        def slabs() -> Iterator[np.ndarray]:
            read = slice_reader(self)
            return (encode(read(rows), rows) for rows in _row_slabs(shape))

        is_streamed = name == NGRAM_TABLE and len(shape) == 2
        blocks = Slabs(read_blocks, slabs) if is_streamed else read_blocks
        tensor = Tensor.from_blocks(format, shape, blocks, self.sources)
        return replace(tensor, read=Sliceable(tensor.read, open_reader))


@dataclass(frozen=True)
class Rotated(Tensor):
    """A weight whose stored `rows` are in a `rotation`. Its values are those with that undone."""

    rows: Tensor = field(kw_only=True)

    def reshaped(self, shape: tuple[int, ...]) -> Tensor:
        return self.rows.reshaped(shape).rotated(self.rotation)

    def check_requantizing(self, format: str, name: str, is_allowed: bool) -> None:
        self.rows.check_requantizing(format, name, is_allowed)

    def floats(self) -> np.ndarray:
        return slice_reader(self)(slice(None))

    def encoded(self, format: str, name: str, importance: np.ndarray | None = None) -> Tensor:
        """It is the stored rows that are rounded, as in a file that keeps the rotation."""
        return self.rows.encoded(format, name, importance).rotated(self.rotation)


@dataclass(frozen=True)
class Sliceable:
    """A `Tensor.read` for values that are assembled as they are read, and not memory-mapped.

    It also knows how to make only a slice. A transformation that replaces `read` drops that too.
    """

    read_whole: Callable[[], Values]
    open_reader: Callable[[], SliceReader]

    def __call__(self) -> Values:
        return self.read_whole()


@dataclass(frozen=True)
class Slabs:
    """A `Tensor.read_blocks` that can also give the bytes a few rows at a time, for writing."""

    read_whole: Callable[[], np.ndarray]
    in_turn: Callable[[], Iterator[np.ndarray]]

    def __call__(self) -> np.ndarray:
        return self.read_whole()


def _row_slabs(shape: tuple[int, ...]) -> Iterator[slice]:
    step = max(1, STREAMED_WEIGHTS // max(shape[1], 1))
    return (slice(start, start + step) for start in range(0, shape[0], step))


def joined_shards(shards: Sequence[Tensor]) -> Tensor:
    """Plain matrices of one format and width as one, each below the last. They stay on disk."""
    format, starts = shards[0].format, np.cumsum([0, *(shard.shape[0] for shard in shards)])
    shape = int(starts[-1]), shards[0].shape[1]

    def open_reader() -> SliceReader:
        readers = list(map(slice_reader, shards))

        def read(index: Index) -> np.ndarray:
            wanted = np.arange(*index.indices(shape[0])) if isinstance(index, slice) else index
            owners = np.searchsorted(starts, rows := np.ravel(wanted), "right") - 1
            found = np.empty((len(rows), shape[1]), DTYPES[format])
            for owner in np.unique(owners).tolist():
                found[owners == owner] = readers[owner](rows[owners == owner] - starts[owner])
            return found.reshape(*np.shape(wanted), shape[1])

        return read

    whole = Sliceable(lambda: open_reader()(slice(None)), open_reader)
    blocks = Slabs(lambda: np.asarray(whole()).view(np.uint8), lambda: map(Tensor.blocks, shards))
    sources = tuple(source for shard in shards for source in shard.sources)
    return Tensor(format, shape, whole, sources, blocks)


def slice_reader(tensor: Tensor) -> SliceReader:
    """A function that gives `tensor.floats()[index]`.

    A tensor that lies in a file stays there. One that is computed is computed once, and held for
    as long as the function is, unless it is `Sliceable`.
    """
    if isinstance(tensor.read, Sliceable):
        return tensor.read.open_reader()
    if tensor.is_quantized and tensor.read_blocks is not None:
        blocks = tensor.read_blocks()
        return lambda index: quants.codec.decode_in_pieces(blocks[index], tensor.format)
    values = tensor.read()
    if isinstance(values, np.ndarray):
        if tensor.is_quantized:
            return lambda index: values[index].astype(np.float32)
        return values.__getitem__

    def read_packed(index: Index) -> np.ndarray:
        if values.ndim > 2:
            return np.asarray(quants.array.dequantize(values[index]))
        rows = np.arange(values.shape[0])[index]
        picked = quants.array.take_rows(values, rows.ravel())
        return np.asarray(quants.array.dequantize(picked)).reshape(*rows.shape, -1)

    return read_packed


def decoded(blocks: np.ndarray, format: str) -> np.ndarray:
    if format in DTYPES:
        return blocks.view(DTYPES[format])
    return quants.codec.decode_in_pieces(blocks, format)
