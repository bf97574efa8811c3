"""Decoding a group's 32 weights in a GPU's registers, as 16 pairs of bfloat16.

A format's declaration picks one of three ways: evenly spaced levels, a table, or its own formula.
"""

import math
from collections.abc import Callable, Iterator
from functools import cache, reduce
from operator import mul, or_
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from q7x2.quants.bits import element, runs
from q7x2.quants.kernels import registers
from q7x2.quants.layout import GROUP, FieldsAt, Layout

BOTH = 0x10001  # repeats a half in both halves
MOST_INDEX_BITS = 12  # of a table, which must fit in shared memory

Word = Callable[[str, int], Array]  # a plane's name and a word's number -> that word of each group


class Decoder:
    """The format's formula in float32, which suits any format.

    Attributes:
        distance: Between the positions that form a pair.
        factor: What the decoded weights must be multiplied by.
        table: uint32, which `pairs` needs in shared memory.
    """

    distance, factor = 1, 1.0
    table: np.ndarray | None = None

    def __init__(self, layout: Layout) -> None:
        self.layout, self.format = layout, layout.format

    def pairs(self, word: Word, table: Any) -> Iterator[Array]:
        for first in self.firsts:
            yield registers.pair(*map(self.format.value_of, self.fields(word, first)))

    @property
    def firsts(self) -> list[int]:
        """The position of each pair's low half."""
        return [at for at in range(GROUP) if at // self.distance % 2 == 0]

    def fields(self, word: Word, first: int) -> list[FieldsAt]:
        return [FieldsAt(self.layout, word, at) for at in (first, first + self.distance)]

    def shared(self, word: Word, compute: Callable[..., Any]) -> Callable[[int], Any]:
        """`compute(low fields, high fields)` for a pair, done once for each set of scales."""
        size = self.format.sub_block
        once = cache(lambda *starts: compute(*(FieldsAt(self.layout, word, at) for at in starts)))
        return lambda first: once(*(at - at % size for at in (first, first + self.distance)))

    def scale(self, fields: FieldsAt) -> Array:
        return reduce(mul, (scale(fields) for scale in self.format.scales))


class EvenDecoder(Decoder):
    """For evenly spaced levels: a mask and a multiply-add decode a pair.

    Read as a bfloat16, a byte `c` is the subnormal `c * 2^-133`, so codes need no conversion. The
    scales make up for 69 of those powers of two, and `factor` for the rest.
    """

    factor = 2.0**64
    _UP = 2.0**69

    def __init__(self, layout: Layout) -> None:
        super().__init__(layout)
        self.codes = layout.planes["codes"].fields["codes"]
        self.bits = self.codes.shape[1]
        self.distance = 16 // math.gcd(16, self.bits)  # codes that lie alike in their half words
        self.centre = 2 ** (self.bits - 1)
        self.zero = self.centre if self.format.signed else self.format.zero

    def pairs(self, word: Word, table: Any) -> Iterator[Array]:
        is_centred = self.format.offset is None and self.zero == self.centre

        def scales(*fields: FieldsAt) -> Callable[[int], tuple[Array, Array]]:
            """The scale for codes that lie some bits too high, and the term to add."""
            steps = [self.scale(each) for each in fields]
            scale = registers.pair(*(step * self._UP for step in steps))
            if is_centred:  # the product is exact, so the rounded scale is the only error
                term = registers.multiply((0x8000 | self.centre) * BOTH, scale)
            else:
                term = registers.pair(*map(self._middle, fields, steps))
            return cache(lambda bits: (_halved(scale, bits), term))

        scales_at, codes_at = self.shared(word, scales), self._code_reader(word)
        for first in self.firsts:
            codes, excess = codes_at(first)
            if not is_centred:  # or rounding the large offset would show in every weight
                codes = registers.subtract(codes, (self.centre << excess) * BOTH)
            yield registers.multiply_add(codes, *scales_at(first)(excess))

    def _middle(self, fields: FieldsAt, scale: Array) -> Array:
        """The value of the central code."""
        value = scale * (self.centre - self.zero)
        if self.format.offset is not None:
            value -= self.format.offset(fields)
        return value * (1 / self.factor)

    def _code_reader(self, word: Word) -> Callable[[int], tuple[Array, int]]:
        """Gives a pair's unsigned codes, each in the low byte of its half, and how far up."""
        apart = self.distance * self.bits // 16

        @cache
        def halves(low: int) -> Array:
            if apart == 1:
                return word("codes", low // 2)
            (a, a_half), (b, b_half) = divmod(low, 2), divmod(low + apart, 2)
            return registers.halves(word("codes", a), a_half, word("codes", b), b_half)

        def part(half: int, shift: int, length: int, place: int) -> Array:
            bits = halves(half)
            if shift != place:
                bits = bits >> shift - place if shift > place else bits << place - shift
            return bits & np.uint32((2**length - 1 << place) * BOTH)

        def read(first: int) -> tuple[Array, int]:
            pieces = runs(self.codes[first], 16)
            excess = pieces[0].shift % 8 if 8 % self.bits == 0 else 0  # saves most shifts
            codes = reduce(or_, (part(*run._replace(place=run.place + excess)) for run in pieces))
            if self.format.signed:
                codes ^= np.uint32((self.centre << excess) * BOTH)
            return codes, excess

        return read


class TableDecoder(Decoder):
    """For levels that follow from a few bits: one look-up gives a pair of them."""

    def __init__(self, layout: Layout, names: list[str]) -> None:
        super().__init__(layout)
        self.names, self.is_shared = names, _is_shared(layout, names)
        levels = _levels(layout, names).view(np.uint16).astype(np.uint32)
        low, high = levels[::2], levels[1::2] << 16
        both = low | high if self.is_shared else low[:, None] | high[:, :, None]
        self.table, self.row_of = np.unique(
            both.reshape(len(both), -1), axis=0, return_inverse=True
        )

    def pairs(self, word: Word, table: Any) -> Iterator[Array]:
        scale_at = self.shared(word, lambda *fields: registers.pair(*map(self.scale, fields)))
        for first, row in zip(self.firsts, self.row_of.tolist(), strict=True):
            low, high = self.fields(word, first)
            levels = registers.gather(table.at[row], self._index(low, high))
            if "signs" in self.format.fields:
                signs = low.signs
                if self.format.has_parity:
                    signs |= (registers.count_ones(signs) & 1) << 7
                # Two copies of the byte, which bring this pair's bits to the tops of the halves.
                levels ^= signs * np.uint32(0x40008000 >> first % 8) & np.uint32(0x8000 * BOTH)
            yield registers.multiply(levels, scale_at(first))

    def _index(self, low: FieldsAt, high: FieldsAt) -> Array:
        """The fields' bits, one above the other."""
        owners = [low] if self.is_shared else [low, high]
        places = [each.place(name) for each in owners for name in self.names]
        (key,) = {key for key, _ in places}
        bits = np.concatenate([bits for _, bits in places])
        return element(lambda i: low.word(key, i), self.layout.planes[key].word_bits, bits)


@cache
def decoder_for(layout: Layout) -> Decoder:
    format = layout.format
    if not format.scales or format.sub_block % 2:
        return Decoder(layout)
    if format.level is None:
        return EvenDecoder(layout)
    names = _level_fields(layout)
    bits = sum(format.fields[name].shape[1] for name in names) * (2 - _is_shared(layout, names))
    is_together = any(plane.fields.keys() >= {*names} for plane in layout.planes.values())
    if format.offset is None and is_together and bits <= MOST_INDEX_BITS:
        return TableDecoder(layout, names)
    return Decoder(layout)


def _halved(pairs: Array, times: int) -> Array:
    return registers.multiply(pairs, (127 - times << 7) * BOTH) if times else pairs


def _is_shared(layout: Layout, names: list[str]) -> bool:
    """Whether the two weights of a pair have the same elements of these fields."""
    return all(layout.format.span(name) % 2 == 0 for name in names)


def _level_fields(layout: Layout) -> list[str]:
    """The fields that the level's formula reads."""
    read = set()

    class Recorder:
        position = 0

        def __getattr__(self, name: str) -> Array:
            read.add(name)
            return jnp.zeros(1, jnp.uint32)

    level = layout.format.level
    assert level is not None
    jax.eval_shape(lambda: level(Recorder()))
    return [name for name in layout.format.fields if name in read]


def _levels(layout: Layout, names: list[str]) -> np.ndarray:
    """The level at each position for each value of the fields, as bfloat16 `[32, values]`."""
    level, widths = layout.format.level, [layout.format.fields[name].shape[1] for name in names]
    assert level is not None
    values = np.indices([2**width for width in widths[::-1]], np.uint32).reshape(len(names), 1, -1)

    @jax.jit
    def evaluate(fields: dict[str, Array]) -> Array:
        levels = level(SimpleNamespace(**fields, position=np.arange(GROUP)[:, None]))
        return jnp.broadcast_to(levels, (GROUP, values.shape[-1])).astype(jnp.bfloat16)

    with jax.core.eval_context():
        return np.asarray(evaluate(dict(zip(names, values[::-1], strict=True))))
