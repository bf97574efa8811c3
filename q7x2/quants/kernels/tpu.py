"""The product on a TPU, in Pallas.

A step of the grid takes whole rows of the weight, as many as fill the lanes, and Pallas fetches
the next ones meanwhile. The format's formula decodes a few positions of every group at once, which
the matrix unit multiplies with those positions' activations.
"""

from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from q7x2 import xla
from q7x2.quants.layout import GROUP, FieldsAt, Layout, Planes

LANES = 128
POSITIONS = 4  # in one product, whose depth then fills the matrix unit from 1,024 columns up
MOST_TOKENS, MOST_INPUT_BYTES = 128, 4 << 20  # in a tile
VMEM_BYTES = 32 << 20

# Whatever `jax_default_matmul_precision` says, which is meant for float32.
dot = partial(lax.dot, precision=lax.Precision.DEFAULT, preferred_element_type=jnp.float32)


def multiply(x: Array, planes: Planes, which: Array, layout: Layout) -> Array:
    """`x[b] @ matrices[which[b]].T`: bfloat16 `[B, M, K]` -> float32 `[B, M, N]`.

    `planes` are those of a stack, `[S, words, N]`. A batch whose `which` is negative is skipped.
    """
    (batches, tokens, columns), rows = x.shape, next(iter(planes.values())).shape[-1]
    tile = min(tokens, MOST_TOKENS, max(MOST_INPUT_BYTES // (2 * columns) // 16, 1) * 16)
    height = min(rows, LANES)
    by_position = x.reshape(batches, tokens, -1, GROUP // POSITIONS, POSITIONS)
    x = by_position.transpose(0, 3, 1, 4, 2).reshape(batches, GROUP // POSITIONS, tokens, -1)

    def rows_at(batch: Array, token: Array, row: Array, which: Any) -> tuple:
        """A skipped batch stays on one block, which is then fetched only once."""
        return jnp.maximum(which[batch], 0), 0, jnp.where(which[batch] < 0, 0, row)

    grid = pltpu.PrefetchScalarGridSpec(
        num_scalar_prefetch=1,
        grid=(batches, pl.cdiv(tokens, tile), pl.cdiv(rows, height)),
        in_specs=[
            pl.BlockSpec((None, x.shape[1], tile, x.shape[3]), lambda b, t, *_: (b, 0, t, 0)),
            {key: pl.BlockSpec((None, p.shape[1], height), rows_at) for key, p in planes.items()},
        ],
        out_specs=pl.BlockSpec((None, tile, height), lambda b, t, row, _: (b, t, row)),
    )
    kernel = pl.pallas_call(
        partial(_body, layout, columns),
        jax.ShapeDtypeStruct((batches, tokens, rows), jnp.float32),
        grid_spec=grid,
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=("parallel",) * 3, vmem_limit_bytes=VMEM_BYTES
        ),
        name="packed_product",
    )
    with xla.traced_for("tpu"):
        return kernel(which, x, planes)


def _body(
    layout: Layout, columns: int, which: Any, x: Any, planes: dict[str, Any], result: Any
) -> None:
    format = layout.format

    @cache
    def word(key: str, index: int) -> Array:
        """`[groups, rows]`"""
        count = layout.row_records(key, columns)
        stride = len(planes[key]) // layout.record_words(key)
        words = planes[key][index * stride : index * stride + count].astype(jnp.uint32)
        return jnp.repeat(words, columns // GROUP // count, axis=0)

    @cache
    def scales(start: int) -> tuple[list[Array], Array | None]:
        fields = FieldsAt(layout, word, start)
        return [scale(fields) for scale in format.scales], format.offset and format.offset(fields)

    def weights(position: int) -> Array:
        factors, offset = scales(position - position % format.sub_block)
        values = format.level_of(FieldsAt(layout, word, position))
        for factor in factors:
            values *= factor
        return values if offset is None else values - offset

    @pl.when(which[pl.program_id(0)] >= 0)
    def _() -> None:
        total = jnp.zeros(result.shape, jnp.float32)
        for index, first in enumerate(range(0, GROUP, POSITIONS)):
            tile = jnp.concatenate([weights(at) for at in range(first, first + POSITIONS)])
            total += dot(x[index], tile.astype(x.dtype))
        result[...] = total
