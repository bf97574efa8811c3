"""Finding the Q4_0 grid that quantization-aware training has left in float weights.

Such weights are `scale * level` in blocks of 32, rounded to 16 bits. The scales were trained, so a
block's largest weight may be at any level. An ordinary quantizer puts it at the last one, and so
rounds the whole block again.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from q7x2 import xla
from q7x2.quants.formats.ggml import Q4_0
from q7x2.quants.quantizers.base import TINY, half_bits, integer, packed
from q7x2.quants.quantizers.tiles import encode

BLOCK, REACH = Q4_0.block_size, 8  # the levels go from -REACH to REACH - 1
# How far a weight may be from its level, as a share of the block's largest. Rounding to bfloat16
# moves a weight by up to 1/256 of itself, and a scale that is fitted to such weights by as much.
TOLERANCE = 1 / 128
LEAST_SHARE = 0.9  # of the blocks must be on the grid
LEAST_LEVELS = 4  # ternary weights are on the grid too, but they have formats of their own
TILE = 1 << 13  # blocks
_TIE = 1e-5  # a block of even levels fits two grids equally well, and the coarser one wins by this


def is_on_grid(sample: np.ndarray) -> bool:
    """Whether some weights `[..., K]` lie on the grid. It uses NumPy, so nothing is compiled."""
    blocks = sample.reshape(-1, BLOCK).astype(np.float32)
    with np.errstate(all="ignore"):  # the quantizer will name a tensor that is not finite
        levels, _, fits = _nearest_grid(blocks[blocks.any(-1)].T)
    return len(np.unique(levels)) >= LEAST_LEVELS and bool(fits.mean() >= LEAST_SHARE)


def encode_on_grid(matrix: np.ndarray, *, name: str = "the array") -> np.ndarray:
    """As `encode` into Q4_0, but a block that lies on a grid keeps it."""
    result = encode(matrix, Q4_0.name, name=name)
    weights, blocks = matrix.reshape(-1, BLOCK), result.reshape(-1, Q4_0.block_bytes)
    for start in range(0, len(blocks), TILE):
        own = blocks[start : start + TILE]
        tile = xla.padded(weights[start : start + TILE].astype(np.float32), TILE)
        found, fits = (np.asarray(part)[: len(own)] for part in _packed_tile(tile))
        own[fits] = found[fits]
    return result


@jax.jit
def _packed_tile(tile: Array) -> tuple[Array, Array]:
    levels, scale, fits = _nearest_grid(tile.T)
    fields = {"d": half_bits(scale)[None], "codes": integer(jnp.minimum(levels + REACH, 15))}
    return packed(fields, Q4_0), fits


def _nearest_grid(x: Any) -> tuple[Any, Any, Any]:
    """For blocks `[BLOCK, n]` in NumPy or JAX: their levels, their scales, and whether these fit.

    The block's largest magnitude is tried at each level. A scale is positive unless only a negative
    one fits, since the weights cannot tell which it was.
    """
    xp = x.__array_namespace__()
    largest = xp.abs(x).max(0) + TINY
    reaches = xp.arange(1, REACH + 1, dtype=x.dtype)[:, None, None]
    shares = (x / largest[None])[None]
    trials = xp.round(shares * reaches)
    units = (shares * trials).sum(1) / ((trials * trials).sum(1) + TINY)  # by least squares
    misses = xp.abs(shares - units[:, None] * trials).max(1)
    best = (misses + _TIE * reaches[:, 0]).argmin(0)[None]

    levels = xp.take_along_axis(trials, best[None], axis=0)[0]
    sign = xp.where(levels.max(0) == REACH, -1, 1).astype(x.dtype)
    levels, scale = levels * sign[None], xp.take_along_axis(units, best, axis=0)[0] * largest * sign
    stored = scale.astype(xp.float16).astype(x.dtype)
    is_near = xp.abs(x - stored[None] * levels).max(0) <= TOLERANCE * largest
    return levels, scale, is_near & (levels.max(0) < REACH)
