"""Flash attention on a TPU, in Pallas. The grid's last axis runs over tiles of keys."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from q7x2.models.mixers.attention_xla import LOWEST, Partial
from q7x2.models.mixers.flash_keys import KeyMask, Pools
from q7x2.quants.kernels.tpu import dot

SIZE = 8  # heads are a multiple of this wide
WIDEST = 1024
MOST_ROWS, MOST_KEYS = 512, 512  # in a tile


def attend(mask: KeyMask, q: Array, pools: Pools, group_ends: Array | None) -> list[Partial]:
    """Queries `[B, H, rows, D]` over the pools, in parts that are yet to be merged."""
    (batch, heads, rows, depth), dim = q.shape, pools.values.shape[-1]
    height, size = min(rows, MOST_ROWS), math.gcd(mask.page_size, MOST_KEYS)

    def values_at(b: Array, head: Array, row: Array, turn: Array, *scalars: Any) -> tuple:
        """Outside the range that the rows see, the block stays the same, and is not fetched."""
        layer, table, lengths = scalars
        first, stop = mask.tiles(lengths[b], row * height, height, size, group_ends is not None)
        tile = jnp.maximum(jnp.minimum(jnp.maximum(turn, first), stop - 1), 0)
        return layer[0], head, mask.pool_tile(table, lengths, b, tile, size), 0

    def keys_at(*at: Any) -> tuple:
        layer, head, tile, _ = values_at(*at)
        return layer, head, 0, tile

    def by_row(width: int) -> pl.BlockSpec:
        return pl.BlockSpec((None, None, height, width), lambda b, head, row, *_: (b, head, row, 0))

    extra = [] if group_ends is None else [group_ends[..., None]]
    grid = pltpu.PrefetchScalarGridSpec(
        num_scalar_prefetch=3,
        grid=(batch, heads, pl.cdiv(rows, height), pl.cdiv(mask.most_used, size)),
        in_specs=[
            by_row(depth),
            pl.BlockSpec((None, None, depth, size), keys_at),
            pl.BlockSpec((None, None, size, dim), values_at),
            [pl.BlockSpec((None, height, 1), lambda b, _, row, *__: (b, row, 0))] * len(extra),
        ],
        out_specs=[by_row(width) for width in (1, 1, dim)],
    )
    peak, total, values = pl.pallas_call(
        partial(_body, mask),
        [jax.ShapeDtypeStruct((*q.shape[:3], width), jnp.float32) for width in (1, 1, dim)],
        grid_spec=grid,
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=("parallel", "parallel", "parallel", "arbitrary")
        ),
        name="flash_attention",
    )(pools.layer, pools.table, pools.lengths, q, pools.keys, pools.values, extra)
    return [Partial(peak[..., 0], total[..., 0], values)]


def _body(
    mask: KeyMask,
    _layer: Any,
    _table: Any,
    lengths: Any,
    q: Any,
    keys: Any,
    values: Any,
    group_ends: list[Any],
    peak: Any,
    total: Any,
    mixed: Any,
) -> None:
    shape, length = (q.shape[0], values.shape[0]), lengths[pl.program_id(0)]
    first_row, turn = pl.program_id(2) * shape[0], pl.program_id(3)
    first, stop = mask.tiles(length, first_row, *shape, bool(group_ends))

    @pl.when(turn == 0)
    def _start() -> None:
        for ref, value in ((peak, LOWEST), (total, 0), (mixed, 0)):
            ref[...] = jnp.full(ref.shape, value, ref.dtype)

    @pl.when((first <= turn) & (turn < stop))
    def _add() -> None:
        scores = mask.scores(
            dot(q[...], keys[...]),
            first_row + lax.broadcasted_iota(jnp.int32, shape, 0),
            turn * shape[1] + lax.broadcasted_iota(jnp.int32, shape, 1),
            length,
            group_ends[0][...] if group_ends else None,
        )
        highest = jnp.maximum(peak[...], scores.max(1, keepdims=True))
        weights, decay = jnp.exp(scores - highest), jnp.exp(peak[...] - highest)
        peak[...] = highest
        total[...] = total[...] * decay + weights.sum(1, keepdims=True)
        mixed[...] = mixed[...] * decay + dot(weights.astype(q.dtype), values[...])
