"""The interface of a search, and the array helpers that all quantizers share.

Quantizers see weights `x`, and the weights `w` of their squared errors, as
`[position, sub-block, block]`: a position is a weight's index within its sub-block. With blocks on
the last axis, the CPU's vector instructions work on many blocks at once. Sums over positions are
written as Python loops, so that a whole trial of a search compiles to one elementwise loop.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import reduce
from operator import add
from types import SimpleNamespace
from typing import ClassVar

import jax.numpy as jnp
from jax import Array, lax

from q7x2.quants.format import Format
from q7x2.quants.layout import file_layout

HALF_MAX = 65504.0  # the largest float16
TINY = 1e-30  # a divisor below this counts as zero
_LEAST_WEIGHT = 1e-9  # of an error, so that a block with no importance treats its errors alike

Bits = dict[str, Array]  # the fields of a format's blocks by name, each uint32 `[count, blocks]`


@dataclass(frozen=True, eq=False)
class Search(ABC):
    """A way to minimise `sum(w * (x - decoded) ** 2)` in one format."""

    format: Format
    group: ClassVar[int] = 1  # adjacent weights that must be rounded together

    @abstractmethod
    def __call__(self, x: Array, w: Array) -> Bits:
        """Quantize whole blocks, and return all their fields."""

    @abstractmethod
    def fit(self, x: Array, w: Array) -> Bits:
        """Choose only the scales and offsets, and return the fields that hold them."""

    @abstractmethod
    def round(self, x: Array, w: Array, scale: Array, offset: Array) -> tuple[Bits, Array]:
        """Round a group `[position, ...]` at a given scale: its fields, and the rounded values."""

    def grid(self, header: Bits) -> tuple[Array, Array]:
        """The scale and the offset for `round`, from the fields of `fit`."""
        return scale_and_offset(header, self.format)


def split(blocks: Array, format: Format) -> Array:
    """`[weight, block]` -> `[position, sub-block, block]`."""
    return materialize(blocks.reshape(-1, format.sub_block, blocks.shape[-1]).swapaxes(0, 1))


def join(x: Array) -> Array:
    """The inverse of `split`."""
    return materialize(x).swapaxes(0, 1).reshape(-1, x.shape[-1])


def scale_and_offset(fields: Bits, format: Format) -> tuple[Array, Array]:
    """The scale and the offset that `fields` stand for, each `[sub-block, block]`."""
    found = SimpleNamespace(**fields)
    scale = jnp.asarray(math.prod(formula(found) for formula in format.scales))
    return scale, format.offset(found) if format.offset else jnp.zeros_like(scale)


def packed(fields: Bits, format: Format) -> Array:
    """Pack fields `[count, blocks]` into GGUF blocks, uint8 `[blocks, bytes]`."""
    planes = file_layout(format).pack({name: materialize(bits) for name, bits in fields.items()})
    return materialize(planes["bytes"]).T


def materialize(x: Array) -> Array:
    """Make XLA compute `x` once and store it in row-major order. The value is unchanged.

    Otherwise XLA repeats a sum for every element that it is broadcast to, and carries a transposed
    layout into the loops that follow. The barrier is on a flat array, which has only one layout.
    """
    return lax.optimization_barrier(x.ravel()).reshape(x.shape)


def total(terms: Iterable[Array]) -> Array:
    """The sum over the first axis, as separate additions that XLA can fuse with their inputs."""
    return reduce(add, terms)


def dot(a: Iterable[Array], b: Iterable[Array]) -> Array:
    """The sum of products over the first axis."""
    return total(map(lax.mul, a, b))


def largest(terms: Iterable[Array]) -> Array:
    """The maximum over the first axis."""
    # A select of this form is one instruction, and `maximum` is several.
    return _tournament(terms, lambda a, b: lax.select(b > a, b, a))


def peak(terms: Iterable[Array]) -> Array:
    """The first value of largest magnitude, with its sign."""
    return _tournament(terms, lambda a, b: lax.select(lax.abs(b) > lax.abs(a), b, a))


def _tournament(terms: Iterable[Array], winner: Callable[[Array, Array], Array]) -> Array:
    """Reduce by comparing neighbours in pairs, which keeps the chain of dependencies short."""
    left = list(terms)
    while len(left) > 1:
        unpaired = left[-1:] if len(left) % 2 else []
        left = list(map(winner, left[::2], left[1::2])) + unpaired
    return left[0]


def ratio(top: Array | float, bottom: Array) -> Array:
    """`top / bottom`, or zero where `bottom` is zero or nearly so."""
    return jnp.where(jnp.abs(bottom) > TINY, top / bottom, 0)


def relative(w: Array) -> Array:
    """Scale error weights so that each block's largest is 1, and none is zero."""
    w = materialize(w)
    block_max = largest(materialize(largest(w)))
    return w * materialize(ratio(1, block_max))[None, None] + _LEAST_WEIGHT


def half_bits(value: Array) -> Array:
    """The bits of the nearest finite float16, as a uint32 field."""
    nearest = jnp.clip(value, -HALF_MAX, HALF_MAX).astype(jnp.float16)
    return lax.bitcast_convert_type(nearest, jnp.uint16).astype(jnp.uint32)


def integer(value: Array) -> Array:
    """A number truncated to an integer, as a uint32 field in two's complement."""
    return lax.bitcast_convert_type(value.astype(jnp.int32), jnp.uint32)


def bits_of(value: Array) -> Array:
    """The bits of a float32, as uint32."""
    return lax.bitcast_convert_type(value, jnp.uint32)
