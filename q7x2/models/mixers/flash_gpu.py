"""Flash attention on a Hopper GPU, in Mosaic GPU.

A block of threads takes 64 rows of queries through a run of keys. Where that would leave most of
the card idle, as in decoding, the keys are split among blocks.
"""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from q7x2.models.mixers.attention_xla import LOWEST, Partial
from q7x2.models.mixers.flash_keys import KeyMask, Pools
from q7x2.quants.kernels.gpu import MULTIPROCESSORS, SWIZZLED

SIZE = 64  # the queries and the keys in a tile; heads are a multiple of this wide
WIDEST = 640  # of a key, for shared memory
MOST_SPLITS = 8
ROWS = plgpu.Layout.WGMMA.reduce(1)


def attend(mask: KeyMask, q: Array, pools: Pools, group_ends: Array | None) -> list[Partial]:
    """Queries `[B, H, rows, D]` over the pools, in parts that are yet to be merged."""
    (batch, heads, rows, depth), dim = q.shape, pools.values.shape[-1]
    tiles, width = pl.cdiv(rows, SIZE), math.gcd(dim, 128)
    blocks = batch * heads * tiles * dim // width
    splits = max(1, min(MULTIPROCESSORS // blocks, mask.most_used // (2 * SIZE), MOST_SPLITS))
    stages = 2 if depth <= 256 else 1
    q = jnp.pad(q, ((0, 0), (0, 0), (0, -rows % 8), (0, 0)))
    extra = [] if group_ends is None else [jnp.pad(group_ends, ((0, 0), (0, -rows % SIZE)))]
    # Only the last axis may be longer than 65,535.
    grid = {"head": heads, "split": splits, "part": dim // width, "tile": tiles, "batch": batch}
    statistic = jax.ShapeDtypeStruct((splits, batch, heads, tiles * SIZE), jnp.float32)
    mixed = jax.ShapeDtypeStruct((splits, *q.shape[:3], dim), jnp.float32)
    kernel = plgpu.kernel(
        partial(_body, mask, splits),
        out_type=[Partial._make((statistic, statistic, mixed))],
        scratch_types=[
            plgpu.SMEM((SIZE, depth), q.dtype, transforms=SWIZZLED),
            [plgpu.SMEM((SIZE,), jnp.int32) for _ in extra],
            plgpu.SMEM((stages, depth, SIZE), q.dtype, transforms=SWIZZLED),
            plgpu.SMEM((stages, SIZE, width), q.dtype, transforms=SWIZZLED),
            plgpu.SMEM(
                (SIZE, width),
                jnp.float32,
                transforms=(plgpu.TilingTransform((8, 32)), plgpu.SwizzleTransform(128)),
            ),
            plgpu.Barrier(num_arrivals=1 + len(extra)),
            plgpu.Barrier(num_arrivals=2, num_barriers=stages),
        ],
        grid=tuple(grid.values()),
        grid_names=tuple(grid),
        kernel_name="flash_attention",
        compiler_params=plgpu.CompilerParams(
            approx_math=True, lowering_semantics=plgpu.LoweringSemantics.Lane
        ),
    )
    (parts,) = kernel(q, pools, extra)
    return [Partial(*(each[split, :, :, :rows] for each in parts)) for split in range(splits)]


def _body(
    mask: KeyMask,
    splits: int,
    q: Any,
    pools: Any,
    group_ends: list[Any],
    result: Any,
    own_q: Any,
    own_ends: list[Any],
    keys: Any,
    values: Any,
    own_result: Any,
    q_arrived: Any,
    arrived: Any,
) -> None:
    batch, head, split, part, tile = map(lax.axis_index, ("batch", "head", "split", "part", "tile"))
    (stages, _, width), layer, length = values.shape, pools.layer[0], pools.lengths[batch]
    rows, columns = pl.ds(tile * SIZE, SIZE), pl.ds(part * width, width)
    first, stop = mask.tiles(length, tile * SIZE, SIZE, SIZE, bool(group_ends))
    share = lax.div(jnp.maximum(stop - first, 0) + splits - 1, splits)
    first += split * share
    count = jnp.minimum(share, stop - first)

    def fetch(turn: Array | int, slot: Array | int) -> None:
        at = mask.pool_tile(pools.table, pools.lengths, batch, first + turn, SIZE)
        places = pl.ds(at * SIZE, SIZE)
        copy = partial(plgpu.copy_gmem_to_smem, barrier=arrived.at[slot])
        copy(pools.keys.at[layer, head, :, places], keys.at[slot])
        copy(pools.values.at[layer, head, places, columns], values.at[slot])

    def across(statistic: Array, size: int) -> Array:
        return lax.broadcast_in_dim(statistic, (SIZE, size), [0])

    def product(a: Any, b: Any, start: Any) -> Array:
        return pl.run_state(lambda total: plgpu.wgmma(total, a, b))(plgpu.ACC.init(start))

    def zeros(size: int) -> Array:
        return plgpu.layout_cast(jnp.zeros((SIZE, size), jnp.float32), plgpu.Layout.WGMMA)

    def add(turn: Array, state: Partial) -> Partial:
        slot = lax.rem(turn, stages)
        row, place = (
            plgpu.broadcasted_iota(jnp.int32, (SIZE, SIZE), axis, layout=plgpu.Layout.WGMMA)
            for axis in range(2)
        )
        plgpu.barrier_wait(arrived.at[slot])
        scores = mask.scores(
            product(own_q, keys.at[slot], zeros(SIZE)),
            tile * SIZE + row,
            (first + turn) * SIZE + place,
            length,
            across(seen[0], SIZE) if seen else None,
        )
        peak = jnp.maximum(state.peak, scores.max(1))
        weights, decay = jnp.exp(scores - across(peak, SIZE)), jnp.exp(state.peak - peak)
        total, mixed = state.total * decay + weights.sum(1), state.values * across(decay, width)
        mixed = product(weights.astype(q.dtype), values.at[slot], mixed)
        pl.when(turn + stages < count)(partial(fetch, turn + stages, slot))
        return Partial(peak, total, mixed)

    plgpu.copy_gmem_to_smem(q.at[batch, head, rows], own_q, q_arrived)
    for each, own in zip(group_ends, own_ends, strict=True):
        plgpu.copy_gmem_to_smem(each.at[batch, rows], own, q_arrived)
    for turn in range(stages):
        pl.when(turn < count)(partial(fetch, turn, turn))
    plgpu.barrier_wait(q_arrived)
    seen = [plgpu.layout_cast(own[...], ROWS) for own in own_ends]
    peak, total = (plgpu.layout_cast(jnp.full(SIZE, at, jnp.float32), ROWS) for at in (LOWEST, 0))
    state = lax.fori_loop(0, jnp.maximum(count, 0), add, Partial(peak, total, zeros(width)))

    own_result[...] = state.values
    plgpu.commit_smem()
    plgpu.copy_smem_to_gmem(own_result, result.values.at[split, batch, head, rows, columns])

    @pl.when(part == 0)
    def _write_statistics() -> None:
        result.peak[split, batch, head, rows] = state.peak
        result.total[split, batch, head, rows] = state.total

    plgpu.wait_smem_to_gmem(0)
