"""Where a format's fields lie: in a file's blocks, or in the planes that products read.

A plane is an unsigned array `[..., blocks, words, rows]`. With the matrix's rows last, they fill
the vector lanes, and every lane runs the same shifts and masks. A file's blocks are the special
case of one uint8 plane with one lane.

For products, each *group* of 32 weights keeps its codes in one continuous bit stream (plane
`codes`) and its sub-scales in another (`groups`); what several groups share is in `blocks`.
They are stored *by word*, `[..., words, rows]`: the first word of every group, then the second,
and so on. A product then reads each word as one plain matrix, which a CPU's compiler vectorises
and a TPU tiles without waste. A `PackedWeight` holds one weight's planes in that form.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, partial, reduce
from itertools import pairwise
from operator import or_
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from q7x2 import xla
from q7x2.errors import ArgumentError
from q7x2.quants.bits import Table, element, gather_bits, inverse
from q7x2.quants.format import Format
from q7x2.quants.formats import get_format
from q7x2.quants.hadamard import Hadamard

GROUP = 32
TPU_SUBLANES = 8
ROW_MULTIPLE = 16  # a GPU's copy engine needs strides of whole 16 bytes
NARROW_BITS = 16  # in a word of codes, for the integer product
GAIN = "gain"  # an optional plane of float32 multipliers, one for each row
FLOATS = "floats"  # the only plane of a weight that gradients reach: see `array.as_floats`

Planes = dict[str, Array]


@dataclass(frozen=True, eq=False)
class Plane:
    word_bits: int
    words: int  # in one block
    fields: Mapping[str, Table]
    records: int = 1  # bit streams in one block

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(f"uint{self.word_bits}")


@dataclass(frozen=True, eq=False)
class Layout:
    format: Format
    planes: Mapping[str, Plane]
    group: int

    def unpack(self, planes: Planes) -> dict[str, Array]:
        """Each field as uint32 `[..., blocks, count, lanes]`."""
        return {
            name: gather_bits(planes[key], table)
            for key, plane in self.planes.items()
            for name, table in plane.fields.items()
        }

    def pack(self, fields: Mapping[str, Array]) -> Planes:
        """The inverse of `unpack`. Bits beyond a field's width are dropped."""

        def placed(name: str, plane: Plane) -> Array:
            table = inverse(plane.fields[name], plane.words, plane.word_bits)
            return gather_bits(fields[name].astype(jnp.uint32), table)

        return {
            key: reduce(or_, (placed(name, plane) for name in plane.fields)).astype(plane.dtype)
            for key, plane in self.planes.items()
        }

    def repack(self, planes: Planes, target: "Layout") -> Planes:
        """The same bits in another layout of the same format."""
        result = {}
        for key, plane in target.planes.items():
            parts = []
            for source_key, source in self.planes.items():
                table = np.full(plane.words * plane.word_bits, -1)
                for name in plane.fields.keys() & source.fields.keys():
                    table[plane.fields[name]] = source.fields[name]
                if (table >= 0).any():
                    parts.append(gather_bits(planes[source_key], table.reshape(plane.words, -1)))
            result[key] = reduce(or_, parts).astype(plane.dtype)
        return result

    def by_word(self, planes: Planes) -> Planes:
        """As stored. A plane that is not this layout's stays as it is."""
        stored = dict(planes)
        for key in self.planes:
            *outer, blocks, _, rows = planes[key].shape
            plane = planes[key].reshape(*outer, -1, self.record_words(key), rows).swapaxes(-3, -2)
            plane = _whole_tiles(plane, row_bytes=blocks * self.format.block_bytes)
            stored[key] = plane.reshape(*outer, -1, rows)
        return stored

    def by_block(self, stored: Planes, columns: int) -> Planes:
        """The inverse of `by_word`."""
        planes = dict(stored)
        for key, plane in self.planes.items():
            *outer, _, rows = stored[key].shape
            words = stored[key].reshape(*outer, self.record_words(key), -1, rows)
            words = words[..., : self.row_records(key, columns), :]
            planes[key] = words.swapaxes(-3, -2).reshape(*outer, -1, plane.words, rows)
        return planes

    def record_words(self, key: str) -> int:
        return self.planes[key].words // self.planes[key].records

    def row_records(self, key: str, columns: int) -> int:
        return columns // self.format.block_size * self.planes[key].records

    def values(self, planes: Planes) -> Array:
        """The weights, float32 `[..., blocks * block_size, lanes]`."""
        format = self.format
        # One axis for each size of sharing, so that fields meet by broadcasting alone.
        spans = sorted({format.block_size, 1, *map(format.span, format.fields)}, reverse=True)
        axes = [outer // inner for outer, inner in pairwise(spans)]
        fields = {}
        for name, bits in self.unpack(planes).items():
            if name in format.owners:
                bits = bits[..., format.owners[name], :]
            *outer, _, lanes = bits.shape
            depth = spans.index(format.span(name))
            fields[name] = bits.reshape(*outer, *axes[:depth], *[1] * (len(axes) - depth), lanes)
        position = np.arange(format.block_size).reshape(*[1] * len(outer), *axes, 1)
        values = format.value_of(SimpleNamespace(**fields, position=position))
        return values.reshape(*outer[:-1], outer[-1] * format.block_size, lanes)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class PackedWeight:
    """What products read of a `QuantizedArray`, which adds the public methods that call them."""

    _planes: Planes  # each [..., words, N]
    _order: Array | None  # [..., K]: stored column j is the weight's column _order[j]
    format: str = field(metadata={"static": True})
    _columns: int = field(metadata={"static": True})
    _has_rows: bool = field(default=True, metadata={"static": True})
    _is_fast: bool = field(default=False, metadata={"static": True})  # products may round
    _is_narrow: bool = field(default=False, metadata={"static": True})  # codes in 16-bit words
    _rotation: Hadamard | None = field(default=None, metadata={"static": True})  # of stored rows

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the decoded weight."""
        *leading, _, rows = self._any_plane.shape
        return (*leading, *[rows] * self._has_rows, self._columns)

    @property
    def _any_plane(self) -> Array:
        return next(iter(self._planes.values()))

    @property
    def _layout(self) -> Layout:
        layout = layout_for(get_format(self.format), self._columns, self._is_narrow)
        for key in layout.planes.keys() & self._planes.keys():
            if self._planes[key].dtype != layout.planes[key].dtype:
                raise self._cast_error(self._planes[key].dtype)
        return layout

    def _cast_error(self, dtype: Any) -> ArgumentError:
        return ArgumentError(
            f"The leaves of a {self.format} weight are packed bits, which mean nothing as {dtype}. "
            "For floats, use q7x2.dequantize(w) or q7x2.load(source, dense=patterns). For the "
            "activations' type, use q7x2.load(source, dtype=...)."
        )


class FieldsAt:
    """The fields of the weights at one position of every group, for a format's formulas.

    `word(key, index)` reads that word of each of a plane's records, as uint32.
    """

    def __init__(self, layout: Layout, word: Callable[[str, int], Array], position: int) -> None:
        self.layout, self.word, self.position = layout, word, position

    def place(self, name: str) -> tuple[str, np.ndarray]:
        """The plane that holds a field, and where its bits lie in a record."""
        format = self.layout.format
        key, plane = next(item for item in self.layout.planes.items() if name in item[1].fields)
        owners = format.owners.get(name)
        index = self.position // format.span(name) if owners is None else owners[self.position]
        return key, plane.fields[name][index]

    def __getattr__(self, name: str) -> Array:
        key, place = self.place(name)
        bits = element(partial(self.word, key), self.layout.planes[key].word_bits, place)
        return xla.disguised(bits, np.uint32(self.position + 1)) if name == "index" else bits


def _whole_tiles(plane: Array, row_bytes: int) -> Array:
    """Pad the records of `[..., words, records, rows]` to whole TPU tiles, if that adds under 1%.

    A TPU would otherwise tile the experts' axis instead, and copy the stack back at every step.
    """
    words, records, _ = plane.shape[-3:]
    unit = TPU_SUBLANES // math.gcd(words, TPU_SUBLANES)
    spare = -records % unit
    if plane.dtype.itemsize == 1 and words * (records + spare) % (4 * TPU_SUBLANES) == 0:
        spare += unit  # or bytes get taller tiles, which a dynamic slice cannot read
    if 100 * words * spare * plane.dtype.itemsize >= row_bytes:
        return plane
    return jnp.pad(plane, [*[(0, 0)] * (plane.ndim - 2), (0, spare), (0, 0)])


@cache
def file_layout(format: Format) -> Layout:
    return Layout(format, {"bytes": Plane(8, format.block_bytes, format.fields)}, format.block_size)


@cache
def compute_layout(format: Format, is_narrow: bool = False) -> Layout:
    group = format.block_size if format.owners else math.gcd(format.block_size, GROUP)
    members: dict[str, list[str]] = {}
    for name in format.fields:
        key = "codes" if name == "codes" else "groups" if format.span(name) <= group else "blocks"
        members.setdefault(key, []).append(name)
    planes = {
        key: _plane(
            format,
            names,
            records=1 if key == "blocks" else format.block_size // group,
            sizes=(NARROW_BITS,) if is_narrow and key == "codes" else (32, 16, 8),
        )
        for key, names in members.items()
    }
    return Layout(format, planes, group)


def layout_for(format: Format, columns: int, is_narrow: bool = False) -> Layout:
    """The compute layout for rows of `columns` weights."""
    if format.block_size < GROUP and GROUP % format.block_size == 0:
        format = _widened(format, math.gcd(columns, GROUP) // format.block_size)
    return compute_layout(format, is_narrow)


def stretch_of(format: Format) -> int:
    """How many adjacent weights the integer product can sum in an int16; 0 if it cannot run.

    The levels must be evenly spaced, and a stretch must share its scales and fill whole words.
    Its activations must have room for a mean size of 64 steps, which is about 8 bits' worth.
    """
    if format.level is not None or format.signed:
        return 0
    stretch = min(format.sub_block, math.gcd(format.block_size, GROUP))
    fits = stretch * format.centre * 64 <= 2**15
    return (
        stretch if fits and stretch >= 16 and stretch * format.code_bits % NARROW_BITS == 0 else 0
    )


@cache
def _widened(format: Format, count: int) -> Format:
    """`count` small blocks as one, so that products see the same groups as in other formats."""
    starts = 8 * format.block_bytes * np.arange(count)[:, None, None]
    fields = {name: np.concatenate(starts + table) for name, table in format.fields.items()}
    size = count * format.block_size
    sub_block = format.block_size if format.scales else size
    return replace(format, block_size=size, fields=fields, sub_block=sub_block)


def _plane(format: Format, names: list[str], records: int, sizes: tuple[int, ...]) -> Plane:
    """The named fields as `records` bit streams a block, in the words that waste least."""
    bits = sum(format.fields[name].size for name in names) // records
    word_bits = min(sizes, key=lambda size: -bits % size)
    record_words = -(-bits // word_bits)
    starts = record_words * word_bits * np.arange(records)[:, None]
    fields = {}
    for name in names:
        table = format.fields[name]
        fields[name] = (starts + np.arange(table.size // records)).reshape(table.shape)
        starts = starts + table.size // records
    return Plane(word_bits, records * record_words, fields, records)


@partial(jax.jit, static_argnums=1)
def to_planes(blocks: Array, layout: Layout) -> Planes:
    """A file's blocks `[..., N, row bytes]` -> stored planes."""
    blocks = blocks.reshape(*blocks.shape[:-1], -1, layout.format.block_bytes)
    # The barrier makes the transpose a copy, after which every shift runs on whole vectors.
    source = {"bytes": lax.optimization_barrier(jnp.moveaxis(blocks, -3, -1))}
    return layout.by_word(file_layout(layout.format).repack(source, layout))


def stored_values(layout: Layout, planes: Planes, columns: int) -> Array:
    """Stored planes -> float32 `[..., K, rows]`, in stored column order."""
    if FLOATS in planes:
        return planes[FLOATS].astype(jnp.float32)
    values = layout.values(layout.by_block(planes, columns))
    return values * planes[GAIN] if GAIN in planes else values


def holds_floats(w: PackedWeight) -> bool:
    """Whether `w` is from `array.as_floats`."""
    return FLOATS in w._planes
