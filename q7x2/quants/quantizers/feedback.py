"""Quantizing with error feedback, as in GPTQ, into ordinary GGUF blocks.

Columns are rounded in turn, and later ones are adjusted to cancel the errors of earlier ones, as
far as the correlations of the layer's inputs allow. A block's scales are chosen when its turn
comes, from its adjusted weights.

`encode_rows` adds feedback between rows, as in YAQA. The rest of a model is far more sensitive to
some mixtures of a matrix's outputs than to others. With `G`, the covariance of the gradients there,
errors `E` cost about `trace(E.T G E H)`. So `G` is to rows what the Hessian `H` is to columns.
Rows are rounded a tile at a time, and only those of one panel cancel one another's errors.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from q7x2 import xla
from q7x2.errors import ArgumentError, UnsupportedError
from q7x2.quants.formats import get_format
from q7x2.quants.products.floats import matmul
from q7x2.quants.quantizers.base import (
    Bits,
    Search,
    materialize,
    packed,
    relative,
    split,
)
from q7x2.quants.quantizers.catalog import QUANTIZERS
from q7x2.quants.quantizers.hessian import (
    Factor,
    carry_of_runs,
    factored,
    order_of,
    shares_left,
    shrunk_root,
)
from q7x2.quants.quantizers.tiles import check_range, checked_matrix, real_array
from q7x2.quants.quantizers.workers import run_all

ROWS = 264  # rows in a tile; fixed, so that matrices of one width share a compilation
TILE_ROWS = 64  # rounded together by `encode_rows`; fewer cancel more, and take longer
PANEL_ROWS = 1024  # at most, so that `G` takes no more room than a matrix of this width
ROW_SHRINKAGE = 0.01  # of `G` toward its diagonal
ACCELERATOR_ROWS = 8192  # at most; there a column takes about as long for any number of rows
FEEDBACK_FORMATS = tuple(name for name, quantizer in QUANTIZERS.items() if quantizer.search)


class Encoded(NamedTuple):
    blocks: np.ndarray  # uint8 `[..., row bytes]`
    values: np.ndarray  # what they decode to, float32 `[..., K]`


def grouping(format: str) -> tuple[int, int]:
    """The weights in a block and in a group. Formats that agree in both can share a `Factor`."""
    search = _search(format)
    return search.format.block_size, search.group


def factor(
    hessian: ArrayLike, format: str, shrinkage: ArrayLike, *, name: str = "the array"
) -> Factor:
    """Shrink and factor a Hessian `[K, K]`, once for all the matrices that share its inputs.

    `hessian` is `x.T @ x` of the layer's inputs, at any scale, and `shrinkage` moves it from itself
    (0) to its diagonal (1).
    """
    what = f"the Hessian of {name}"
    matrix = hessian if isinstance(hessian, Array) else real_array(hessian, what)  # stays in place
    checked_matrix(np.broadcast_to(np.float32(0), matrix.shape), get_format(format), what)
    matrix = jnp.asarray(matrix, jnp.float32)
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1] or not matrix.size:
        raise ArgumentError(f"Expected a square matrix for {what}, not shape {matrix.shape}.")
    if not _is_finite(matrix):
        raise ArgumentError(f"There are NaN or infinite values in {what}.")
    amount = real_array(shrinkage, "the shrinkage")
    if amount.ndim or not 0 <= amount <= 1:
        raise ArgumentError(f"The shrinkage must be a number from 0 to 1, not {amount}.")
    return factored(grouping(format), matrix, np.float32(amount))


def encode_factored(
    matrix: ArrayLike,
    format: str,
    factor: Factor,
    *,
    name: str = "the array",
    tile_rows: int | None = None,
) -> Encoded:
    """Quantize weights `[..., K]` with error feedback. All rows share one `factor`."""
    search = _search(format)
    found = search.format
    weights = checked_matrix(matrix, found, name)
    *outer, columns = weights.shape
    if columns != len(factor.order):
        raise ArgumentError(
            f"The Hessian of {name} has {len(factor.order)} columns, but its rows have {columns}."
        )
    if factor.grouping != grouping(format):
        raise ArgumentError(f"{found.name} needs another factor of the Hessian of {name}.")
    rows = weights.reshape(-1, columns)
    blocks = np.empty((len(rows), columns // found.block_size * found.block_bytes), np.uint8)
    values = np.empty(rows.shape, np.float32)
    size = tile_rows or (ROWS if _is_on_cpu() else min(len(rows), ACCELERATOR_ROWS))

    def encode_tile(start: int) -> None:
        tile = xla.padded(rows[start : start + size].astype(np.float32, "C"), size)
        check_range(tile, QUANTIZERS[found.name].limit, found, name)
        for whole, part in zip((blocks, values), _tile(search, tile, factor), strict=True):
            whole[start : start + size] = np.asarray(part)[: len(rows) - start]

    run_all(encode_tile, range(0, len(rows), size))
    return Encoded(blocks.reshape(*outer, blocks.shape[-1]), values.reshape(weights.shape))


def _is_on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def _search(format: str) -> Search:
    name = get_format(format).name
    if name not in FEEDBACK_FORMATS or not (search := QUANTIZERS[name].search):
        raise UnsupportedError(
            f"{name} has no error feedback. Choose from {', '.join(FEEDBACK_FORMATS)}."
        )
    return search


@jax.jit
def _is_finite(matrix: Array) -> Array:
    return jnp.isfinite(matrix).all()


@xla.quantizer_jit
def _tile(search: Search, rows: Array, factor: Factor) -> tuple[Array, Array]:
    """Quantize `[rows, K]`, and return its bytes and the values that they stand for."""
    format, (size, group) = search.format, factor.grouping
    order, costs = factor.order.reshape(-1, size), factor.costs.reshape(-1, size, 1)

    def round_group(x: Array, w: Array, scale: Array, offset: Array) -> tuple[Array, Bits]:
        fields, values = search.round(x, jnp.broadcast_to(w, x.shape), scale[0], offset[0])
        return values, fields

    def round_block(x: Array, w: Array, positions: Array, *carries: Array) -> tuple[Array, Array]:
        """Fit the scales of a block `[weights, rows]`, then round its groups in turn."""
        in_file = jnp.argsort(positions)  # from the order of rounding back to the file's order
        weights = split(jnp.broadcast_to(w[in_file], x.shape), format)
        header = search.fit(split(x[in_file], format), relative(weights))
        scale, offset = (
            materialize(v)[positions[::group] // format.sub_block][:, None]
            for v in search.grid(header)
        )
        values, fields = _nested(round_group, x, carries, w.reshape(-1, group, 1), scale, offset)
        groups = in_file[::group] // group
        codes = {name: bits[groups].reshape(-1, len(rows)) for name, bits in fields.items()}
        return values, packed({**header, **codes}, format)

    x = materialize(rows.T)[factor.order]
    outer, *inner = factor.carries
    values, blocks = _sweep(round_block, x, outer, costs, order % size, *inner)
    blocks = blocks[jnp.argsort(order[:, 0])].swapaxes(0, 1).reshape(len(rows), -1)
    return blocks, materialize(values[jnp.argsort(factor.order)]).T


def _sweep(
    round_run: Callable[..., Any], x: Array, carry: Array, *extras: Any
) -> tuple[Array, Any]:
    """Round `x` `[columns, rows]` one run of columns at a time, with error feedback between runs.

    `carry` is `[runs, columns in a run, columns]`: it maps the errors so far to a run's adjustment.
    `round_run` takes an adjusted run and its slice of each of `extras`, and returns the rounded
    values and their fields.
    """
    count, size, _ = carry.shape

    def step(errors: Array, inputs: tuple) -> tuple[Array, Any]:
        start, own, carry, extras = inputs
        aim = own + jnp.dot(carry, errors, precision=lax.Precision.HIGHEST)
        values, fields = round_run(aim, *extras)
        return lax.dynamic_update_slice_in_dim(errors, own - values, start, 0), (values, fields)

    inputs = size * jnp.arange(count), x.reshape(count, size, -1), carry, extras
    _, (values, fields) = lax.scan(step, jnp.zeros_like(x), inputs)
    return values.reshape(x.shape), fields


def _nested(
    round_run: Callable[..., Any], x: Array, carries: tuple, *extras: Array
) -> tuple[Array, Any]:
    """`_sweep` within `_sweep`, once for each carry. `extras` and fields are `[groups, ...]`."""
    outer, *inner = carries
    if not inner:
        return _sweep(round_run, x, outer, *extras)
    parts = [extra.reshape(len(outer), -1, *extra.shape[1:]) for extra in extras]
    values, fields = _sweep(
        lambda x, rest, *part: _nested(round_run, x, rest, *part), x, outer, inner, *parts
    )
    return values, jax.tree.map(lambda bits: bits.reshape(-1, *bits.shape[2:]), fields)


def row_panels(rows: int) -> list[slice]:
    """Runs of rows of one length, a multiple of `TILE_ROWS`. The last may reach past the end."""
    tiles, panels = -(-rows // TILE_ROWS), -(-rows // PANEL_ROWS)
    size = -(-tiles // panels) * TILE_ROWS
    return [slice(start, start + size) for start in range(0, rows, size)]


def panel_sets(rows: int) -> list[tuple[slice, range]]:
    """The panels that `encode_rows` takes at once, as their rows and their numbers."""
    panels = row_panels(rows)
    count = 1 if _is_on_cpu() else ACCELERATOR_ROWS // TILE_ROWS
    sets = (range(len(panels))[first : first + count] for first in range(0, len(panels), count))
    return [(slice(panels[each[0]].start, panels[each[-1]].stop), each) for each in sets]


def encode_rows(
    matrix: np.ndarray,
    format: str,
    factor: Factor,
    row_hessians: Sequence[Array],
    name: str = "the array",
) -> np.ndarray:
    """The GGUF blocks for panels `[n, K]`. Each has a `G`, padded with zeros to whole tiles."""
    count, size = len(row_hessians), len(row_hessians[0])
    orders, carries = zip(*(_carries(TILE_ROWS, each) for each in row_hessians), strict=True)
    order = np.stack(orders) + size * np.arange(count)[:, None]
    weights = xla.padded(matrix.astype(np.float32, "C", copy=False), count * size)[order]
    errors, blocks = jnp.zeros_like(weights), []
    for number in range(size // TILE_ROWS):
        own = weights[:, number * TILE_ROWS : (number + 1) * TILE_ROWS]
        aim = _aim(None, carries, errors, own, np.int32(number))
        tile = encode_factored(aim, format, factor, name=name, tile_rows=count * TILE_ROWS)
        errors = _with_errors(errors, own - tile.values, number)
        blocks.append(tile.blocks)
    rounded = np.concatenate(blocks, axis=1).reshape(count * size, -1)
    return rounded[np.argsort(order.ravel())[: len(matrix)]]


def left_of_columns(hessian: Array, shrinkage: float) -> np.ndarray:
    """The share of each column's squared error that feedback leaves, in a typical format."""
    return np.asarray(_left_of_columns(shrinkage, hessian))


def left_of_rows(row_hessian: Array) -> np.ndarray:
    """The same for the rows of a panel."""
    return np.asarray(_left_of_rows(TILE_ROWS, row_hessian))


@xla.quantizer_jit
def _left_of_columns(shrinkage: float, hessian: Array) -> Array:
    order = order_of(jnp.diagonal(hessian), 32 if len(hessian) % 256 else 256, 1)
    return shares_left(hessian, order, shrinkage, 1)


@xla.quantizer_jit
def _left_of_rows(tile_rows: int, row_hessian: Array) -> Array:
    return shares_left(row_hessian, _row_order(row_hessian), ROW_SHRINKAGE, tile_rows)


def _row_order(row_hessian: Array) -> Array:
    """The most sensitive first."""
    return jnp.argsort(-jnp.diagonal(row_hessian))


@xla.quantizer_jit
def _carries(tile_rows: int, row_hessian: Array) -> tuple[Array, Array]:
    """The order of the rows, and each tile's carry."""
    order = _row_order(row_hessian)
    return order, carry_of_runs(shrunk_root(row_hessian, order, ROW_SHRINKAGE), tile_rows)[0]


@xla.quantizer_jit
def _aim(_: None, carries: Sequence[Array], errors: Array, tile: Array, number: Array) -> Array:
    """A tile of each panel, `[panels, rows, K]`, adjusted for the errors of the earlier tiles."""
    return tile + matmul(jnp.stack([carry[number] for carry in carries]), errors)


@jax.jit(donate_argnums=0)
def _with_errors(errors: Array, tile: Array, number: Array) -> Array:
    return lax.dynamic_update_slice_in_dim(errors, tile, number * tile.shape[1], axis=1)
