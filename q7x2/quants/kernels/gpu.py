"""The product on a Hopper GPU, in Mosaic GPU.

A block of threads takes a tile of the weight's rows, and walks along them by *steps* of eight
groups. Copies into shared memory run some steps ahead. Each thread decodes whole groups in its
registers, and the tensor cores take the weights from there as their tall operand, with the tokens
as the narrow one. The activations are permuted to the order in which weights come out.
"""

import math
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from q7x2 import xla
from q7x2.quants.kernels import registers
from q7x2.quants.kernels.pairs import Decoder, decoder_for
from q7x2.quants.layout import GROUP, ROW_MULTIPLE, Layout, Planes

STEP_GROUPS = 8
STEP = STEP_GROUPS * GROUP  # columns
CHUNK = 64  # columns in a line of swizzled shared memory, and in one call of `wgmma`
MOST_TOKENS = 128  # in a tile
MOST_RESIDENT = 3  # blocks whose registers fit one multiprocessor
MULTIPROCESSORS, SHARED_BYTES = 132, 226 << 10  # of an H100
SWIZZLED = plgpu.TilingTransform((8, CHUNK)), plgpu.SwizzleTransform(2 * CHUNK)  # for `wgmma`


class Tiling(NamedTuple):
    """A block's share of the work, and how many steps it keeps in shared memory."""

    rows: int
    tokens: int
    steps: int
    stages: int

    def grid(self, batches: int, tokens: int, rows: int, columns: int) -> dict[str, int]:
        return {
            "batch": batches,
            "split": pl.cdiv(columns, STEP * self.steps),
            "row": pl.cdiv(rows, self.rows),
            "token": pl.cdiv(tokens, self.tokens),
        }


def tiling_for(layout: Layout, batches: int, tokens: int, rows: int, columns: int) -> Tiling:
    """Tiles that fit shared memory, and as many splits as let all blocks run at once."""
    tiles, steps = pl.cdiv(tokens, MOST_TOKENS), pl.cdiv(columns, STEP)
    tokens, table = pl.cdiv(tokens, 8 * tiles) * 8, decoder_for(layout).table
    table_bytes = 0 if table is None else table.nbytes

    def stage_bytes(height: int) -> int:
        return 2 * tokens * STEP + sum(
            math.prod(_window(layout, key, height)) * plane.dtype.itemsize
            for key, plane in layout.planes.items()
        )

    free = SHARED_BYTES - table_bytes
    height = 128 if 2 * stage_bytes(128) <= free else 64
    stages = min(3 if tokens <= 32 else 2, free // stage_bytes(height))
    resident = min(MOST_RESIDENT, SHARED_BYTES // (stages * stage_bytes(height) + table_bytes))
    most = min(resident * MULTIPROCESSORS // (batches * tiles * pl.cdiv(rows, height)), steps // 2)
    splits = max(n for n in range(1, max(most, 1) + 1) if -steps % n <= steps // 16)  # little waste
    return Tiling(height, tokens, pl.cdiv(steps, splits), stages)


def multiply(x: Array, planes: Planes, which: Array, layout: Layout) -> Array:
    """`x[b] @ matrices[which[b]].T`: bfloat16 `[B, M, K]` -> float32 `[B, M, N]`.

    `planes` are those of a stack, `[S, words, N]`. A batch whose `which` is negative is skipped.
    """
    (batches, tokens, columns), rows = x.shape, next(iter(planes.values())).shape[-1]
    decoder = decoder_for(layout)
    tiling = tiling_for(layout, batches, tokens, rows, columns)
    grid = tiling.grid(batches, tokens, rows, columns)
    x = _padded(x, batches, grid["token"] * tiling.tokens, columns + -columns % STEP)
    if rows % ROW_MULTIPLE:
        planes, which = _aligned(planes, which)
    by_word = {
        key: plane.reshape(len(plane), layout.record_words(key), -1, plane.shape[-1])
        for key, plane in planes.items()
    }
    tables = [] if decoder.table is None else [jnp.asarray(decoder.table)]
    shape = grid["split"], batches, x.shape[1], grid["row"] * tiling.rows
    kernel = plgpu.kernel(
        partial(_body, decoder, tiling),
        out_type=jax.ShapeDtypeStruct(shape, jnp.float32),
        scratch_types=[
            plgpu.SMEM((tiling.stages, tiling.tokens, STEP), x.dtype, transforms=SWIZZLED),
            {
                key: plgpu.SMEM((tiling.stages, *_window(layout, key, tiling.rows)), plane.dtype)
                for key, plane in planes.items()
            },
            [plgpu.SMEM(table.shape, table.dtype) for table in tables],
            plgpu.Barrier(num_arrivals=1 + len(planes), num_barriers=tiling.stages),
        ],
        grid=tuple(grid.values()),
        grid_names=tuple(grid),
        kernel_name="packed_product",
        compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane),
    )
    with xla.traced_for("cuda"):
        parts = kernel(_permuted(x, decoder.distance), by_word, tables, which)
    # As additions, which XLA fuses into whatever reads the result.
    return sum(parts[1:, :, :tokens, :rows], parts[0, :, :tokens, :rows])


def _body(
    decoder: Decoder,
    tiling: Tiling,
    x: Any,
    planes: dict[str, Any],
    tables: list[Any],
    which: Any,
    result: Any,
    x_slots: Any,
    slots: dict[str, Any],
    own_tables: list[Any],
    arrived: Any,
) -> None:
    batch, split, row, token = map(lax.axis_index, ("batch", "split", "row", "token"))
    matrix, layout = which[batch], decoder.layout
    tokens = pl.ds(token * tiling.tokens, tiling.tokens)

    def fetch(turn: Array | int, slot: Array | int) -> None:
        step = split * tiling.steps + turn
        copy = partial(plgpu.copy_gmem_to_smem, barrier=arrived.at[slot])
        for key, plane in planes.items():  # what lies past the end of a plane arrives as zeros
            _, records, width = slots[key].shape[1:]
            first = lax.div(step * STEP_GROUPS, _record_groups(layout, key))
            window = plane.at[matrix, :, pl.ds(first, records), pl.ds(row * tiling.rows, width)]
            copy(window, slots[key].at[slot])
        copy(x.at[batch, tokens, pl.ds(step * STEP, STEP)], x_slots.at[slot])

    def accumulate(total: Any) -> Array:
        rows, groups = (
            plgpu.broadcasted_iota(
                jnp.uint32, (tiling.rows, STEP_GROUPS), axis, layout=registers.LAYOUT
            )
            for axis in range(2)
        )
        places = {
            key: (groups >> _record_groups(layout, key).bit_length() - 1) * slot.shape[-1] + rows
            for key, slot in slots.items()
        }

        @pl.loop(0, tiling.steps)
        def _(turn: Array) -> None:
            slot = lax.rem(turn, tiling.stages)
            plgpu.barrier_wait(arrived.at[slot])
            word = cache(lambda key, i: registers.gather(slots[key].at[slot, i], places[key]))
            pairs = decoder.pairs(word, *own_tables or [None])
            for start in range(0, STEP, CHUNK):
                weights = registers.operand([next(pairs) for _ in range(CHUNK // 16)])
                inputs = x_slots.at[slot, :, pl.ds(start, CHUNK)]
                plgpu.wgmma(total, weights, inputs.transpose((1, 0)))
                plgpu.wgmma_wait(1)  # the next chunk is decoded while this one is multiplied
            plgpu.wgmma_wait(0)
            pl.when(turn + tiling.stages < tiling.steps)(partial(fetch, turn + tiling.stages, slot))

        return total[...] * decoder.factor

    @pl.when(matrix >= 0)
    def _() -> None:
        for turn in range(min(tiling.stages, tiling.steps)):
            fetch(turn, turn)
        for table, own in zip(tables, own_tables, strict=True):
            own[...] = table[...]
        total = pl.run_scoped(accumulate, plgpu.ACC((tiling.rows, tiling.tokens), jnp.float32))
        tile = result.at[split, batch, tokens, pl.ds(row * tiling.rows, tiling.rows)]
        tile.transpose((1, 0))[...] = plgpu.layout_cast(total, plgpu.Layout.WGMMA_TRANSPOSED)


def _record_groups(layout: Layout, key: str) -> int:
    """How many groups share a record of a plane."""
    return layout.format.block_size // GROUP // layout.planes[key].records


def _window(layout: Layout, key: str, rows: int) -> tuple[int, int, int]:
    """The words, records and rows of a plane that a step copies."""
    plane, records = layout.planes[key], pl.cdiv(STEP_GROUPS, _record_groups(layout, key))
    if records == STEP_GROUPS and plane.word_bits == 32:
        # With a few spare rows, the groups that a warp reads at once lie in different banks.
        return layout.record_words(key), records, rows + 4
    least = 128 // (rows * plane.dtype.itemsize)  # each word must start on 128 bytes
    return layout.record_words(key), max(records, least), rows


def _permuted(x: Array, distance: int) -> Array:
    """The columns in the order of `registers.operand`: by pair, odd group, group and half."""
    by_position = x.reshape(-1, STEP_GROUPS // 2, 2, GROUP // (2 * distance), 2, distance)
    return by_position.transpose(0, 3, 5, 2, 1, 4).reshape(x.shape)


def _aligned(planes: Planes, which: Array) -> tuple[Planes, Array]:
    """Copies with rows of padding, of no more matrices than are used. A model's need none."""
    count, _, rows = next(iter(planes.values())).shape
    if len(which) < count:
        planes = {key: plane[which] for key, plane in planes.items()}
        which = jnp.where(which < 0, -1, jnp.arange(len(which)))
    rows += -rows % ROW_MULTIPLE
    return {key: _padded(plane, *plane.shape[:2], rows) for key, plane in planes.items()}, which


def _padded(array: Array, *shape: int) -> Array:
    return jnp.pad(array, [(0, new - old) for old, new in zip(array.shape, shape, strict=True)])
