"""What a format is: named bit fields, and one elementwise formula over them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import reduce
from operator import mul
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from q7x2 import xla
from q7x2.quants.bits import Table

# Formulas read one weight's fields as uint32 attributes, and its `position` in the block.
# On a CPU, a shift by the same amount at every position becomes a branch: multiply instead.
Fields = Any
Formula = Callable[[Fields], Array]


@dataclass(frozen=True, eq=False)
class Format:
    """A weight is `level * scales[0] * scales[1] ... - offset`.

    A field of `count` elements gives each to `block_size / count` adjacent weights, unless
    `owners` lists the element of every weight. Without a `level` formula, the level is
    `codes - zero`; `signed` says that the file holds that difference in two's complement.

    A field named `signs` negates the formula's levels: each element has a bit for each of eight
    weights. If it has only seven bits, the eighth makes the number of negated levels even.
    """

    name: str
    block_size: int
    fields: Mapping[str, Table]
    scales: tuple[Formula, ...] = ()
    offset: Formula | None = None
    level: Formula | None = None
    zero: float = 0
    signed: bool = False
    owners: Mapping[str, np.ndarray] = field(default_factory=dict)
    sub_block: int = 32  # adjacent weights that share their scales and offset

    @property
    def block_bytes(self) -> int:
        return sum(table.size for table in self.fields.values()) // 8

    @property
    def code_bits(self) -> int:
        return self.fields["codes"].shape[1]

    @property
    def centre(self) -> int:
        """The code in the middle of the range."""
        return 2 ** (self.code_bits - 1)

    @property
    def has_parity(self) -> bool:
        return self.fields["signs"].shape[1] == 7

    def span(self, name: str) -> int:
        """How many adjacent weights share an element of a field."""
        return 1 if name in self.owners else self.block_size // len(self.fields[name])

    def level_of(self, fields: Fields) -> Array:
        if self.level is not None and "signs" in self.fields:
            signs = fields.signs
            if self.has_parity:
                signs |= lax.population_count(signs) << 7
            return signed_as(self.level(fields), signs << np.uint32(31 - fields.position % 8))
        if self.level is not None:
            return self.level(fields)
        if self.signed:
            return signed(fields.codes, self.code_bits)
        return number(fields.codes) - np.float32(self.zero)

    def scale_of(self, fields: Fields) -> Array:
        return reduce(mul, (scale(fields) for scale in self.scales))

    def value_of(self, fields: Fields) -> Array:
        value = self.level_of(fields)
        for scale in self.scales:
            value = value * scale(fields)
        return value if self.offset is None else value - self.offset(fields)

    def __repr__(self) -> str:
        return f"Format({self.name})"


def number(bits: Array) -> Array:
    # Through int32, because x86 has no vector conversion from unsigned.
    return lax.bitcast_convert_type(bits, jnp.int32).astype(jnp.float32)


def signed(bits: Array, width: int) -> Array:
    top = lax.bitcast_convert_type(bits << (32 - width), jnp.int32)
    return (top >> (32 - width)).astype(jnp.float32)


def half(bits: Array) -> Array:
    """A float16. Small scales are subnormal, and a TPU's own conversion may flush those to zero."""
    return xla.by_platform(bits, tpu=_assembled_half, default=_converted_half)


def _converted_half(bits: Array) -> Array:
    return lax.bitcast_convert_type(bits.astype(jnp.uint16), jnp.float16).astype(jnp.float32)


def _assembled_half(bits: Array) -> Array:
    """From integers and normal float32 values alone."""
    magnitude = bits & 0x7FFF
    size = lax.bitcast_convert_type(magnitude, jnp.int32)
    rebias = jnp.where(size < 0x7C00, np.uint32(112 << 23), np.uint32(224 << 23))  # or not finite
    value = jnp.where(size < 0x400, number(magnitude) * 2**-24, single((magnitude << 13) + rebias))
    return signed_as(value, bits << 16)


def single(bits: Array) -> Array:
    return lax.bitcast_convert_type(bits, jnp.float32)


def bfloat(bits: Array) -> Array:
    return single(bits * np.uint32(1 << 16))


def signed_as(values: Array, bits: Array) -> Array:
    """`values`, negated where the highest bit of `bits` is set."""
    return single(lax.bitcast_convert_type(values, jnp.uint32) ^ bits & np.uint32(1 << 31))


def negated(values: Array, sign: Array) -> Array:
    """`values`, negated where the lowest bit of `sign` is set."""
    return signed_as(values, sign << 31)
