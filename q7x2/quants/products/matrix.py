"""One matrix of a stack of packed weights, read in place."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import jax
import jax.numpy as jnp
from jax import Array, lax

from q7x2 import xla
from q7x2.quants.format import Formula
from q7x2.quants.layout import GAIN, Layout, PackedWeight, Planes, holds_floats, stored_values

Index = Array | int
TILE_ROWS = 128  # a tile has a multiple of this many rows


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Matrix:
    """`rows` rows from `start` of `weight[index]`.

    Slicing a stack before a loop would copy it. This holds the position instead, so that every
    read is one dynamic slice of the original buffer, which XLA fuses into its consumer.
    """

    weight: PackedWeight
    index: tuple[Index, ...]
    start: Index
    rows: int = field(metadata={"static": True})
    zero: Array | None = None

    @classmethod
    def of(cls, weight: PackedWeight, *index: Index) -> "Matrix":
        return cls(weight, index, 0, weight.shape[-2])

    def at(self, index: Index) -> "Matrix":
        return replace(self, index=(*self.index, index))

    @property
    def layout(self) -> Layout:
        return self.weight._layout

    @property
    def columns(self) -> int:
        return self.weight.shape[-1]

    @property
    def count(self) -> int:
        """How many matrices `at` chooses among, such as experts."""
        return self.weight.shape[-3]

    def word(self, key: str, word: int, first: int = 0, step: int = 1) -> Array:
        """That word of a plane's records `[first::step]`: `[blocks, records, rows]`."""
        plane, count = self.weight._planes[key], self.layout.row_records(key, self.columns)
        start = word * plane.shape[-2] // self.layout.record_words(key)
        part = self._slice(plane, start + first, count - step + 1)[::step]
        return part.reshape(-1, max(self.layout.planes[key].records // step, 1), self.rows)

    def with_gain(self, product: Array) -> Array:
        """`product` `[M, rows]`, times each row's multiplier if there is one."""
        planes = self.weight._planes
        return product * self._slice(planes[GAIN], 0, 1) if GAIN in planes else product

    def values(self) -> Array:
        """Float32 `[K, rows]`, in stored column order."""
        planes = {
            key: self._slice(plane, 0, plane.shape[-2])
            for key, plane in self.weight._planes.items()
        }
        if not holds_floats(self.weight):
            # An accelerator would otherwise rearrange the whole stack to suit a tile's decoding.
            planes = lax.platform_dependent(planes, cpu=lambda same: same, default=_as_stored)
        layout = _with_stored_scales(self.layout) if self.weight._is_narrow else self.layout
        return stored_values(layout, planes, self.columns)

    def reorder(self, x: Array) -> Array:
        """Activations `[..., K]` in stored column order."""
        order = self.weight._order
        return x if order is None else x[..., order[self.index]]

    def in_stored_basis(self, x: Array) -> tuple[Array, "Matrix"]:
        """Operands with the same product as `x` and this matrix, and no rotation left to apply."""
        if (rotation := self.weight._rotation) is None:
            return x, self
        stored = replace(self, weight=replace(self.weight, _rotation=None))
        return rotation.apply(x).astype(x.dtype), stored

    def tied_to(self, x: Array) -> "Matrix":
        """The same matrix, whose decoding XLA will not hoist out of a loop that changes `x`."""
        return replace(self, zero=xla.opaque_zero(x))

    def map_tiles(self, product: Callable[["Matrix"], Array], weights: int) -> Array:
        """Join `product(tile)`, each `[M, tile rows]`, over tiles of about `weights` weights."""
        count = -(-self.rows * self.columns // weights)
        size = -(-self.rows // (count * TILE_ROWS)) * TILE_ROWS
        if size >= self.rows:
            return product(self)

        def write_tile(tile: Array, result: Array) -> Array:
            start = jnp.minimum(tile * size, self.rows - size)  # the last tile may overlap
            part = product(replace(self, start=self.start + start, rows=size))
            return lax.dynamic_update_slice_in_dim(result, part, start, axis=1)

        part = jax.eval_shape(product, replace(self, rows=size))
        result = jnp.zeros((part.shape[0], self.rows), part.dtype)
        return lax.fori_loop(0, -(-self.rows // size), write_tile, result)

    def _slice(self, plane: Array, first: int, count: int) -> Array:
        """`count` of a plane's words from `first`, for this matrix's rows."""
        starts = *self.index, first if self.zero is None else first + self.zero, self.start
        sizes = *[1] * len(self.index), count, self.rows
        part = lax.dynamic_slice(
            plane, list(map(jnp.int32, starts)), sizes, allow_negative_indices=False
        )
        if self.zero is not None and count == plane.shape[-2] and part.dtype.kind == "u":
            part ^= self.zero.astype(part.dtype)  # XLA ignores an offset into a whole axis
        return part.reshape(count, self.rows)


def _as_stored(planes: Planes) -> Planes:
    return {key: xla.row_major(plane) for key, plane in planes.items()}


def _with_stored_scales(layout: Layout) -> Layout:
    """`layout`, decoding scales in a loop of their own. A CPU would decode them for each weight."""

    def stored(formula: Formula) -> Formula:
        return lambda fields: xla.stored(formula(fields))

    format = layout.format
    scales, offset = tuple(map(stored, format.scales)), format.offset and stored(format.offset)
    return replace(layout, format=replace(format, scales=scales, offset=offset))
