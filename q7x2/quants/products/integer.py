"""The fast path's product for a few rows on a CPU: 8-bit activations, in 16-bit lanes.

Like the fused product, it is one elementwise loop that never stores a weight, but a vector holds
twice as many values and no code is masked or converted. For a word `w` of four 4-bit codes `c[k]`
and activations `q[k]`,

    sum(c[k] * q[k]) == sum((w >> 4 * k) * (q[k] - 16 * q[k - 1]))

as each term cancels the higher codes that the one before it left in. Overflow does no harm either,
so long as the true sum over a *stretch* of weights fits in an int16.
"""

from collections.abc import Callable
from functools import cache, reduce
from operator import add, mul

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from q7x2 import xla
from q7x2.quants.bits import runs
from q7x2.quants.layout import NARROW_BITS, FieldsAt, stretch_of
from q7x2.quants.products.floats import chained_sum
from q7x2.quants.products.fused import TILE_WEIGHTS
from q7x2.quants.products.matrix import Matrix

LARGEST = 127  # of a rounded activation
MOST_FOLDED = 12  # XLA stores an array that has many more readers


def integer_product(x: Array, matrix: Matrix) -> Array:
    """`[M, K] x [N, K] -> float32 [M, N]`, for a matrix whose codes lie in 16-bit words."""
    layout, x = matrix.layout, matrix.reorder(x).astype(jnp.float32)
    x = x.reshape(len(x), -1, layout.format.block_size // layout.group, layout.group)
    x = xla.stored(x)  # or its 32 readers would each compute it
    steps = xla.stored(reduce(jnp.maximum, _columns(jnp.abs(x))) / LARGEST)
    rounded = lax.round(x / jnp.where(steps > 0, steps, 1), lax.RoundingMethod.TO_NEAREST_EVEN)
    columns = _columns(xla.stored(rounded.astype(jnp.int16)))

    def one_tile(tile: Matrix) -> Array:
        shares = _group_products(columns, tile.tied_to(x)) * steps
        total = xla.sum_by_dot(lax.collapse(_folded(shares) if len(x) > 1 else shares, 1, 3))
        return total if (gain := tile.gain()) is None else total * gain

    return matrix.map_tiles(one_tile, TILE_WEIGHTS // len(x))


def _columns(x: Array) -> list[Array]:
    return [lax.index_in_dim(x, index, axis=-1) for index in range(x.shape[-1])]


def _folded(shares: Array) -> Array:
    """`[M, blocks, groups, N]` with some of the middle summed, which leaves less to store."""
    axis = 2 if shares.shape[2] > 1 else 1
    parts = max(count for count in range(1, MOST_FOLDED + 1) if shares.shape[axis] % count == 0)
    return chained_sum(jnp.split(shares, parts, axis))


def _group_products(x: list[Array], matrix: Matrix) -> Array:
    """Each group's share of the product, `[M, blocks, groups, rows]`, given each position's `x`."""
    layout = matrix.layout
    format, stretch = layout.format, stretch_of(layout.format)
    codes = layout.planes["codes"].fields["codes"]
    centre, sub_block = 2 ** (codes.shape[1] - 1), min(format.sub_block, layout.group)
    word = cache(lambda key, index: matrix.word(key, index)[None])

    def centred_sum(start: int) -> Array:
        """Over one stretch, of `(code - centre) * x`, which fits in an int16."""
        own = slice(start, start + stretch)
        total = _wrapped_sum(x[own], codes[own], word) - centre * reduce(add, x[own])
        # In a loop that also held floats, a vector would have only as many lanes as they allow.
        return xla.stored(total).astype(jnp.float32)

    def shared(scales: Array) -> Array:
        """Decoded once for all rows of `x`. A folded loop that decoded them would not vectorise."""
        return xla.stored(scales) if len(x[0]) > 1 else scales

    shares = []
    for start in range(0, layout.group, sub_block):
        fields = FieldsAt(layout, lambda *at: word(*at).astype(jnp.uint32), start)
        x_sum = xla.stored(reduce(add, x[start : start + sub_block]).astype(jnp.float32))
        share = reduce(add, map(centred_sum, range(start, start + sub_block, stretch)))
        if format.zero != centre:
            share += (centre - format.zero) * x_sum
        share *= shared(reduce(mul, [scale(fields) for scale in format.scales]))
        if format.offset is not None:
            share -= shared(format.offset(fields)) * x_sum
        shares.append(share)
    return reduce(add, shares)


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
