"""The product for a few rows of activations: one elementwise loop that never stores a weight.

The positions of a group are unrolled into one expression over `[groups, weight rows]`, and the
groups are then summed. Codes are masked where they lie in their word; the activations absorb the
missing shift, and their sums absorb zero points and offsets.
"""

from collections.abc import Callable
from functools import cache, reduce
from operator import add

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from q7x2 import xla
from q7x2.quants.bits import runs
from q7x2.quants.format import number
from q7x2.quants.layout import FieldsAt
from q7x2.quants.products.floats import chained_sum, matmul
from q7x2.quants.products.matrix import Matrix

TILE_WEIGHTS = 1 << 25  # keeps the per-group sums at 4 MB
LOOK_UP_TILE_WEIGHTS = 1 << 23  # XLA copies some of a lattice format's words


def fused_product(x: Array, matrix: Matrix) -> Array:
    """`[M, K] x [N, K] -> float32 [M, N]`."""
    x = matrix.reorder(x).astype(jnp.float32)
    has_codes = "codes" in matrix.layout.planes
    weights = TILE_WEIGHTS if has_codes else LOOK_UP_TILE_WEIGHTS
    if len(x) * matrix.rows * matrix.columns <= weights:
        return _product(x, matrix)
    return lax.platform_dependent(  # an accelerator stores nothing, so it needs no tiles
        cpu=lambda: matrix.map_tiles(lambda tile: _product(x, tile), weights // len(x)),
        default=lambda: _product(x, matrix),
    )


def _product(x: Array, matrix: Matrix) -> Array:
    shares = _group_products(x, matrix.tied_to(x))
    total = lax.platform_dependent(shares, cpu=_sum_by_dot, tpu=_sum_flat, default=_sum_in_place)
    return total if (gain := matrix.gain()) is None else total * gain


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
        zero = 2 ** (format.fields["codes"].shape[1] - 1) if format.signed else format.zero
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
