"""Products for a few rows of activations, as in a decode step. They never store a weight.

The positions of a group are unrolled into one elementwise expression over `[groups, weight rows]`,
and the groups are then summed.
"""

from collections.abc import Callable
from functools import cache, partial, reduce
from operator import add
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from q7x2 import xla
from q7x2.quants.bits import runs
from q7x2.quants.format import number
from q7x2.quants.layout import NARROW_BITS, FieldsAt, Layout, stretch_of
from q7x2.quants.products.floats import chained_sum, matmul
from q7x2.quants.products.matrix import Matrix

TILE_WEIGHTS = 1 << 25  # keeps the per-group sums at 4 MB
LOOK_UP_TILE_WEIGHTS = 1 << 23  # XLA copies some of a lattice format's words
INTEGER_TILE_WEIGHTS = 1 << 26  # keeps the sums at 4 MB for each stretch of a group
# The most that the integer product's second loop adds up. XLA stores what has many more readers.
FOLDED_GROUPS, FOLDED_BLOCKS = 4, 12


def fused_product(x: Array, matrix: Matrix) -> Array:
    """`[M, K] x [N, K] -> float32 [M, N]`, in one loop.

    Codes are masked where they lie in their word. The activations absorb the missing shift, and
    their sums absorb zero points and offsets.
    """
    x = matrix.reorder(x).astype(jnp.float32)
    weights = TILE_WEIGHTS if "codes" in matrix.layout.planes else LOOK_UP_TILE_WEIGHTS
    if len(x) * matrix.rows * matrix.columns <= weights:
        return _product(x, matrix)
    return lax.platform_dependent(  # an accelerator stores nothing, so it needs no tiles
        cpu=lambda: matrix.map_tiles(lambda tile: _product(x, tile), weights // len(x)),
        default=lambda: _product(x, matrix),
    )


def _product(x: Array, matrix: Matrix) -> Array:
    shares = _group_products(x, matrix.tied_to(x))
    total = lax.platform_dependent(shares, cpu=_sum_by_dot, tpu=_sum_flat, default=_sum_in_place)
    return matrix.with_gain(total)


def _sum_by_dot(shares: Array) -> Array:
    return xla.sum_by_dot(shares.reshape(len(shares), -1, shares.shape[-1]))


def _sum_flat(shares: Array) -> Array:
    return shares.reshape(len(shares), -1, shares.shape[-1]).sum(1)


def _sum_in_place(shares: Array) -> Array:
    """A GPU would otherwise bring the summed axes innermost, and store every transposed term."""
    return xla.row_major(shares).sum((1, 2))


def _group_products(x: Array, matrix: Matrix) -> Array:
    """Each group's share of the product: `[M, blocks, groups, rows]`."""
    layout = matrix.layout
    format, group = layout.format, layout.group
    sub_block = min(format.sub_block, group)
    word = _word_reader(x, matrix)
    fields = [FieldsAt(layout, word, position) for position in range(group)]
    if format.level is None:
        levels, shrink = zip(*(_code_in_place(at) for at in fields), strict=True)
        zero = format.centre if format.signed else format.zero
    else:
        levels, shrink, zero = tuple(format.level_of(at) for at in fields), (1.0,) * group, 0

    x = x.reshape(len(x), -1, format.block_size // group, group)
    sums = matmul(x.reshape(*x.shape[:-1], -1, sub_block), jnp.ones(sub_block, x.dtype))
    x = xla.stored(x * np.array(shrink, np.float32).reshape(1, 1, 1, -1))

    def column(values: Array, index: int) -> Array:
        return lax.index_in_dim(values, index, axis=3)

    shares = []
    for index, start in enumerate(range(0, group, sub_block)):
        terms = [levels[p] * column(x, p) for p in range(start, start + sub_block)]
        share = chained_sum(terms)
        if zero:
            share -= zero * column(sums, index)
        for scale in format.scales:
            share *= scale(fields[start])
        if format.offset is not None:
            share -= format.offset(fields[start]) * column(sums, index)
        shares.append(share)
    return reduce(add, shares)


def _word_reader(x: Array, matrix: Matrix) -> Callable[[str, int], Array]:
    """Reads one word of each record, as uint32 `[M or 1, blocks, records, rows]`."""
    read = cache(lambda key, index: matrix.word(key, index)[None].astype(jnp.uint32))
    if len(x) == 1:
        return read
    # A GPU stores the decoded weights that rows share, so each row seems to have its own.
    first = x[:, 0, None, None, None]
    zeros = lax.platform_dependent(
        cuda=lambda: first < first, default=lambda: jnp.zeros_like(first, bool)
    )
    return cache(lambda key, index: read(key, index) ^ zeros)


def _code_in_place(at: FieldsAt) -> tuple[Array, float]:
    """An unsigned code times a power of two, and the factor that undoes it."""
    plane = at.layout.planes["codes"]
    (word, shift, width, _), *rest = runs(plane.fields["codes"][at.position], plane.word_bits)
    if rest:
        return number(at.codes), 1.0
    bits = at.word("codes", word)
    if at.layout.format.signed:
        bits ^= np.uint32(sum(1 << top for top in range(width - 1, 32, width)))
    if shift + width == 32:  # in place, it would reach the sign bit
        return number(bits >> shift), 1.0
    return number(bits & np.uint32((2**width - 1) << shift)), 2.0**-shift


class _Quantized(NamedTuple):
    """Activations as `integers * steps`: `[stretches in a group, blocks, groups, M, ...]`."""

    integers: Array
    steps: Array  # one for each stretch
    totals: Array  # of each stretch's values, as quantized


def integer_product(x: Array, matrix: Matrix) -> Array:
    """The fast path's `fused_product` on a CPU: int16 activations, and codes in 16-bit words.

    A vector holds twice as many values, and no code is masked or converted. For a word `w` of four
    4-bit codes `c[k]` and activations `q[k]`,

        sum(c[k] * q[k]) == sum((w >> 4 * k) * (q[k] - 16 * q[k - 1]))

    as each term cancels the higher codes that the one before it left in. Overflow does no harm
    either, so long as the true sum over a *stretch* of weights fits in an int16. Activations are
    quantized as finely as that allows, and codes are centred, so that the sums are smallest.

    One loop stores those sums, and a second scales and adds them. Both run over
    `[blocks, groups, M, rows]`, so that the `M` activations meet a weight while it is in cache.
    """
    quantized = _quantized(matrix.reorder(x).astype(jnp.float32), matrix.layout)

    def one_tile(tile: Matrix) -> Array:
        tile = tile.tied_to(x)
        shares = _scaled(_integer_sums(quantized.integers, tile), quantized, tile)
        total = xla.sum_by_dot(shares.reshape(-1, len(x) * tile.rows))
        return tile.with_gain(total.reshape(len(x), -1))

    return matrix.map_tiles(one_tile, INTEGER_TILE_WEIGHTS // len(x))


def _columns(x: Array) -> list[Array]:
    return [lax.index_in_dim(x, index, axis=-1) for index in range(x.shape[-1])]


def _quantized(x: Array, layout: Layout) -> _Quantized:
    """`x` in the smallest steps with which no codes could make a stretch's sum overflow."""
    format, stretch = layout.format, stretch_of(layout.format)
    x = x.reshape(len(x), -1, format.block_size // layout.group, layout.group // stretch, stretch)
    x = xla.stored(x.swapaxes(0, 3))  # or each of its readers would compute it
    room = (2**15 - 1) // format.centre - stretch // 2  # rounding may add half a step to each
    steps = xla.stored(reduce(add, map(jnp.abs, _columns(x))) * (1 / room))
    integers = lax.round(x / jnp.where(steps > 0, steps, 1), lax.RoundingMethod.TO_NEAREST_EVEN)
    integers = xla.stored(integers.astype(jnp.int16))
    totals = reduce(add, _columns(integers)).astype(jnp.float32) * steps
    return _Quantized(integers, steps, xla.stored(totals))


def _integer_sums(x: Array, matrix: Matrix) -> list[Array]:
    """For each stretch in a group, the int16 sums of `(code - centre) * x`."""
    codes, centre = matrix.layout.planes["codes"].fields["codes"], matrix.layout.format.centre
    word = cache(lambda key, index: matrix.word(key, index)[:, :, None])
    sums = []
    for stretch, bits in zip(x, codes.reshape(-1, x.shape[-1], codes.shape[-1]), strict=False):
        values = _columns(stretch)
        sums.append(_wrapped_sum(values, bits, word) - centre * reduce(add, values))
    # In a loop that also held floats, a vector would have only as many lanes as they allow.
    return xla.stored(sums)


def _scaled(sums: list[Array], x: _Quantized, matrix: Matrix) -> Array:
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
            if format.zero != format.centre:
                share += (format.centre - format.zero) * own(totals)
            terms += [share * scale, *(offset * -own(totals) for offset in offsets)]
    return xla.stored(chained_sum(terms))


def _scales(matrix: Matrix, stretch: int, first: int = 0, step: int = 1) -> list[Array]:
    """The scale, and any offset, of one stretch in each of the groups `[first::step]`."""

    def word(key: str, index: int) -> Array:
        records = (0, 1) if key == "blocks" else (first, step)
        return matrix.word(key, index, *records)[:, :, None].astype(jnp.uint32)

    format = matrix.layout.format
    fields = FieldsAt(matrix.layout, word, stretch * stretch_of(format))
    scale = format.scale_of(fields)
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
