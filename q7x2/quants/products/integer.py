"""The fast path's product for a few rows on a CPU: integer activations, in 16-bit lanes.

Like the fused product, it never stores a weight, but a vector holds twice as many values and no
code is masked or converted. For a word `w` of four 4-bit codes `c[k]` and activations `q[k]`,

    sum(c[k] * q[k]) == sum((w >> 4 * k) * (q[k] - 16 * q[k - 1]))

as each term cancels the higher codes that the one before it left in. Overflow does no harm either,
so long as the true sum over a *stretch* of weights fits in an int16. Activations are rounded as
finely as that allows.

One loop stores those sums, and a second scales and adds them. Both run over
`[blocks, groups, M, rows]`, so that the `M` activations meet a weight while it is in cache.
"""

from collections.abc import Callable
from functools import cache, partial, reduce
from operator import add, mul
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from q7x2 import xla
from q7x2.quants.bits import runs
from q7x2.quants.format import Format
from q7x2.quants.layout import NARROW_BITS, FieldsAt, Layout, stretch_of
from q7x2.quants.products.floats import chained_sum
from q7x2.quants.products.matrix import Matrix

TILE_WEIGHTS = 1 << 26  # keeps the sums at 4 MB for each stretch of a group
# The most that the second loop adds up. XLA stores an array that has many more readers.
FOLDED_GROUPS, FOLDED_BLOCKS = 4, 12


class Rounded(NamedTuple):
    """Activations as `integers * steps`: `[stretches in a group, blocks, groups, M, ...]`."""

    integers: Array
    steps: Array  # one for each stretch
    totals: Array  # of each stretch's rounded values


def integer_product(x: Array, matrix: Matrix) -> Array:
    """`[M, K] x [N, K] -> float32 [M, N]`, for a matrix whose codes lie in 16-bit words."""
    rounded = _rounded(matrix.reorder(x).astype(jnp.float32), matrix.layout)

    def one_tile(tile: Matrix) -> Array:
        tile = tile.tied_to(x)
        shares = _scaled(_integer_sums(rounded.integers, tile), rounded, tile)
        total = xla.sum_by_dot(shares.reshape(-1, len(x) * tile.rows)).reshape(len(x), -1)
        return total if (gain := tile.gain()) is None else total * gain

    return matrix.map_tiles(one_tile, TILE_WEIGHTS // len(x))


def _centre(format: Format) -> int:
    """What is taken from each code, so that the sums are smallest."""
    return 2 ** (format.fields["codes"].shape[1] - 1)


def _columns(x: Array) -> list[Array]:
    return [lax.index_in_dim(x, index, axis=-1) for index in range(x.shape[-1])]


def _rounded(x: Array, layout: Layout) -> Rounded:
    """`x` in the smallest steps with which no codes could make a stretch's sum overflow."""
    format, stretch = layout.format, stretch_of(layout.format)
    x = x.reshape(len(x), -1, format.block_size // layout.group, layout.group // stretch, stretch)
    x = xla.stored(x.swapaxes(0, 3))  # or each of its readers would compute it
    room = (2**15 - 1) // _centre(format) - stretch // 2  # rounding may add half a step to each
    steps = xla.stored(reduce(add, map(jnp.abs, _columns(x))) * (1 / room))
    integers = lax.round(x / jnp.where(steps > 0, steps, 1), lax.RoundingMethod.TO_NEAREST_EVEN)
    integers = xla.stored(integers.astype(jnp.int16))
    totals = reduce(add, _columns(integers)).astype(jnp.float32) * steps
    return Rounded(integers, steps, xla.stored(totals))


def _integer_sums(x: Array, matrix: Matrix) -> list[Array]:
    """For each stretch in a group, the int16 sums of `(code - centre) * x`."""
    codes, centre = matrix.layout.planes["codes"].fields["codes"], _centre(matrix.layout.format)
    word = cache(lambda key, index: matrix.word(key, index)[:, :, None])
    sums = []
    for stretch, bits in zip(x, codes.reshape(-1, x.shape[-1], codes.shape[-1]), strict=False):
        values = _columns(stretch)
        sums.append(_wrapped_sum(values, bits, word) - centre * reduce(add, values))
    # In a loop that also held floats, a vector would have only as many lanes as they allow.
    return xla.stored(sums)


def _scaled(sums: list[Array], x: Rounded, matrix: Matrix) -> Array:
    """Float32 shares of the product. Each adds up a few adjacent groups, to leave less to store."""
    format, (blocks, groups, rows, _) = matrix.layout.format, sums[0].shape
    axis, length, most = (1, groups, FOLDED_GROUPS) if groups > 1 else (0, blocks, FOLDED_BLOCKS)
    fold = max(count for count in range(1, most + 1) if length % count == 0)

    def part(first: int, array: Array) -> Array:
        """`[first::fold]` along the axis, or the one scale that a whole block shares."""
        return lax.slice_in_dim(array, first % array.shape[axis], None, fold, axis)

    terms = []
    for index, (products, steps, totals) in enumerate(zip(sums, x.steps, x.totals, strict=True)):
        # Several rows of `x` share one decoding of the scales.
        shared = xla.stored(_scales(matrix, index)) if rows > 1 else None
        for first in range(fold):
            own = partial(part, first)
            scale, *offsets = map(own, shared) if shared else _scales(matrix, index, first, fold)
            share = own(products).astype(jnp.float32) * own(steps)
            if format.zero != _centre(format):
                share += (_centre(format) - format.zero) * own(totals)
            terms += [share * scale, *(offset * -own(totals) for offset in offsets)]
    return xla.stored(chained_sum(terms))


def _scales(matrix: Matrix, stretch: int, first: int = 0, step: int = 1) -> list[Array]:
    """The scale, and any offset, of one stretch in each of the groups `[first::step]`."""

    def word(key: str, index: int) -> Array:
        records = (0, 1) if key == "blocks" else (first, step)
        return matrix.word(key, index, *records)[:, :, None].astype(jnp.uint32)

    format = matrix.layout.format
    fields = FieldsAt(matrix.layout, word, stretch * stretch_of(format))
    scale = reduce(mul, [scale(fields) for scale in format.scales])
    return [scale] if format.offset is None else [scale, format.offset(fields)]


def _wrapped_sum(x: list[Array], codes: np.ndarray, word: Callable[[str, int], Array]) -> Array:
    """`sum(code * x)` modulo 2^16. `codes` says where their bits lie, which is in whole words."""
    terms, counted = [], x[0]
    for value, bits in zip(x, codes, strict=True):
        for index, shift, length, place in runs(bits, NARROW_BITS):  # two, if it crosses words
            factor, shifted = value * 2**place, word("codes", index)
            if shift:  # the previous term has counted these bits already, `counted` times
                factor, shifted = factor - counted, shifted >> np.uint16(shift)
            terms.append(shifted.astype(jnp.int16) * factor)
            counted = value * 2 ** (place + length)
    return chained_sum(terms)
