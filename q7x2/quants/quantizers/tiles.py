"""Quantizing a tensor, in tiles of a fixed size that share one compilation and run on every core.

Arguments are checked here too, but their values only outside `jit`.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from q7x2 import xla
from q7x2.errors import ArgumentError
from q7x2.quants.array import PLAIN_FORMATS, QuantizedArray, dequantize
from q7x2.quants.format import Format
from q7x2.quants.formats import get_format
from q7x2.quants.quantizers.base import packed, relative, split
from q7x2.quants.quantizers.catalog import Quantizer, get_quantizer
from q7x2.quants.quantizers.lattice import Lattice
from q7x2.quants.quantizers.workers import run_all

# Weights in a tile. A tile fits a core's cache. Its size is not a power of two, because rows at
# such strides would evict each other from the cache.
TILE = 264 * 256
LATTICE_TILE = 72 * 256  # smaller, as a lattice search holds many candidates for each weight
SLAB = 4  # tiles that a thread converts to float32 at once, so no tensor is converted whole
_NO_IMPORTANCE = -1  # marks its absence by a value, so that one compilation serves both cases
PLAIN_DTYPES = {format: jnp.dtype(name) for name, format in PLAIN_FORMATS.items()}


def quantize(
    matrix: ArrayLike | QuantizedArray, format: str, importance: ArrayLike | None = None
) -> QuantizedArray:
    """Quantize an array to a GGUF format.

    It works under `jit` too, but there it cannot check that values are finite and in range.

    Args:
        matrix: Weights `[..., K]`, where K is a multiple of the format's block size. A
            `QuantizedArray` that has `format` already is returned as it is.
        format: A format's name, such as `"Q4_K"`, in any letter case.
        importance: The mean square of each input channel, as `Imatrix.importance` gives it:
            `[K]`, or `[E, K]` for experts `[E, N, K]`. Columns with more are rounded better.

    Returns:
        The packed weights, with the shape of `matrix`.

    Example:
        ```python
        w = q7x2.quantize(np.ones((64, 256), np.float32), "Q4_K")
        y = q7x2.linear(np.ones((1, 256), np.float32), w)  # [1, 64]
        ```
    """
    found = get_format(format)
    if isinstance(matrix, QuantizedArray):
        if matrix.format == found.name:
            return matrix
        matrix = dequantize(matrix)
    # Inside `jit`, an operation on a constant gives a tracer even if no argument is one.
    is_in_jit = isinstance(lax.optimization_barrier(np.float32(0)), jax.core.Tracer)
    if is_in_jit or any(isinstance(array, jax.core.Tracer) for array in (matrix, importance)):
        return QuantizedArray.from_bytes(encode_traced(matrix, found, importance), format)
    return QuantizedArray.from_bytes(encode(matrix, format, importance), format)


def encode(
    matrix: ArrayLike, format: str, importance: ArrayLike | None = None, *, name: str = "the array"
) -> np.ndarray:
    """Quantize weights `[..., K]` on the host, on every core, to GGUF blocks `[..., row bytes]`.

    `importance` is as in `quantize`. Error messages call the tensor `name`.
    """
    found = get_format(format)
    weights = checked_matrix(matrix, found, name)
    *outer, columns = weights.shape
    table = None if importance is None else checked_importance(importance, weights.shape, name)
    dtype = PLAIN_DTYPES.get(found.name)
    quantizer = None if dtype else get_quantizer(found)
    limit = quantizer.limit if quantizer else float(ml_dtypes.finfo(dtype).max)
    rows = weights.reshape(math.prod(outer), columns)
    blocks = np.empty((len(rows), columns // found.block_size * found.block_bytes), np.uint8)
    size = _tile_size(quantizer) // found.block_size
    step = max(1, SLAB * _tile_size(quantizer) // max(columns, 1))

    def encode_slab(start: int) -> None:
        x = rows[start : start + step].astype(np.float32)
        check_range(x, limit, found, name)
        if quantizer is None:
            blocks[start : start + step] = x.astype(dtype, order="C").view(np.uint8)
            return
        operands = _operands(quantizer, x, table, start, len(rows))
        tiles = [
            _jitted_tile(quantizer, *(xla.padded(part[at : at + size], size) for part in operands))
            for at in range(0, len(operands[0]), size)
        ]
        slab = blocks[start : start + step].reshape(-1, found.block_bytes)
        slab[:] = np.concatenate(tiles)[: len(slab)]

    run_all(encode_slab, range(0, len(rows) if columns else 0, step))
    return blocks.reshape(*outer, blocks.shape[-1])


def encode_traced(matrix: Any, format: Format, importance: Any) -> Array:
    """`encode` for use inside `jit`."""
    weights = lax.stop_gradient(jnp.asarray(checked_matrix(matrix, format, "the array")))
    if importance is not None:
        importance = jnp.asarray(checked_importance(importance, weights.shape, "the array"))
    if format.name in PLAIN_DTYPES:
        return weights.astype(PLAIN_DTYPES[format.name]).view(jnp.uint8)
    quantizer = get_quantizer(format)
    rows = weights.reshape(-1, weights.shape[-1]).astype(jnp.float32)
    operands = _operands(quantizer, rows, importance, 0, len(rows))
    count = len(operands[0])
    size = min(count, _tile_size(quantizer) // format.block_size)
    tiles = [xla.padded(part, size).reshape(-1, size, part.shape[1]) for part in operands]
    blocks = lax.map(lambda tile: _tile(quantizer, *tile), tiles)
    return blocks.reshape(-1, format.block_bytes)[:count].reshape(*weights.shape[:-1], -1)


def _operands(quantizer: Quantizer, x: Any, table: Any, start: int, all_rows: int) -> list[Any]:
    """The arguments of `_tile`, each `[blocks, ...]`, as NumPy or JAX arrays like `x`.

    `x` holds the rows from `start` on, of a tensor with `all_rows` rows, and `table` is that
    tensor's importance. A rule takes only the weights. A search also takes their importance and
    the mean square of their row.
    """
    xp, size = x.__array_namespace__(), quantizer.format.block_size
    if (quantizer.plain if table is None else quantizer.informed) is None:
        return [x.reshape(-1, size)]
    if table is None:
        importance = xp.full(x.shape, _NO_IMPORTANCE, np.float32)
    else:
        table = table.reshape(-1, x.shape[1])
        expert_of_row = (start + np.arange(len(x))) // (all_rows // len(table))
        importance = table[expert_of_row]
    row_power = xp.repeat(xp.einsum("nk,nk->n", x, x) / x.shape[1], x.shape[1] // size)
    return [x.reshape(-1, size), importance.reshape(-1, size), row_power[:, None]]


def _tile(quantizer: Quantizer, *operands: Array) -> Array:
    """Quantize blocks `[blocks, weights]` to bytes `[blocks, bytes]`. See `_operands`."""
    format = quantizer.format
    x = split(operands[0].T, format)
    if len(operands) == 1:
        assert quantizer.rule
        fields = quantizer.rule(x)
    else:
        assert quantizer.search
        assert quantizer.informed
        importance, row_power = split(operands[1].T, format), operands[2].T[None]
        w = importance * quantizer.informed(x, row_power)
        if quantizer.plain:
            w = jnp.where(importance < 0, quantizer.plain(x, row_power), w)
        fields = quantizer.search(x, relative(w))
    return packed(fields, format)


_jitted_tile = xla.quantizer_jit(_tile)


def _tile_size(quantizer: Quantizer | None) -> int:
    return LATTICE_TILE if quantizer and isinstance(quantizer.search, Lattice) else TILE


def real_array(value: Any, what: str) -> Any:
    """`value` as a NumPy array that shares its memory, unless it is traced."""
    try:
        array = value if isinstance(value, jax.core.Tracer) else np.asarray(value)
    except ValueError:
        raise ArgumentError(f"Expected an array for {what}, not a ragged sequence.") from None
    if not any(jnp.issubdtype(array.dtype, kind) for kind in (jnp.floating, jnp.integer)):
        raise ArgumentError(f"Expected real numbers for {what}, not {array.dtype}.")
    return array


def checked_matrix(matrix: Any, format: Format, name: str) -> Any:
    """`real_array`, whose rows must also be a multiple of the format's block."""
    matrix = real_array(matrix, name)
    if matrix.ndim == 0 or matrix.shape[-1] % format.block_size:
        raise ArgumentError(
            f"{format.name} needs rows that are a multiple of {format.block_size}, "
            f"but {name} has shape {matrix.shape}. Choose a format with smaller blocks."
        )
    return matrix


def check_range(values: np.ndarray, limit: float, format: Format, name: str) -> None:
    """Refuse values that are not finite, or whose magnitude is above `limit`."""
    magnitude = np.maximum(values.max(), -values.min())
    if not np.isfinite(magnitude):
        raise ArgumentError(f"Cannot encode {name}: it holds NaN or infinite values.")
    if magnitude > limit:
        raise ArgumentError(
            f"Cannot encode {name} as {format.name}: it holds a magnitude of {magnitude:.6g}, "
            f"and the format reaches {limit:.6g}. Keep it as BF16 or F32."
        )


def checked_importance(importance: Any, shape: tuple[int, ...], name: str) -> Any:
    """Importance as float32 `[matrices, K]`, each row scaled to a maximum of 1.

    A row of zeros becomes a row of ones.
    """
    importance = real_array(importance, f"the importance of {name}")
    allowed = dict.fromkeys([shape[-1:], (*shape[:-2], shape[-1])])
    if importance.shape not in [*allowed, (1, shape[-1])]:
        raise ArgumentError(
            f"The importance of {name} has shape {importance.shape}, but weights of shape "
            f"{shape} need {' or '.join(map(str, allowed))}."
        )
    xp = np if isinstance(importance, np.ndarray) else jnp
    if xp is np and not (np.isfinite(importance) & (importance >= 0)).all():
        raise ArgumentError(f"The importance of {name} holds negative, NaN or infinite values.")
    top = importance.max(-1, keepdims=True, initial=0)
    relative = xp.where(top > 0, importance / xp.where(top > 0, top, 1), 1)
    return xp.atleast_2d(relative.astype(np.float32))
