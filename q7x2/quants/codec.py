"""Decoding a file's blocks, with no change of layout."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from q7x2 import xla
from q7x2.errors import ArgumentError
from q7x2.quants.format import Format
from q7x2.quants.formats import GGUF_FORMATS, get_format
from q7x2.quants.layout import file_layout

HOST_PIECE = 1 << 19  # weights


def decode(blocks: ArrayLike, format: str, dtype: DTypeLike = "float32") -> Array:
    """Decode GGUF blocks. This is a pure function, for use alone or under `jit`, `vmap` and `scan`.

    Args:
        blocks: uint8 `[..., row bytes]`, as they lie in a file.
        format: Their format's name, such as `Q4_K`.
        dtype: The result's type. Values are exact in float32, and then rounded to it. Integer
            formats decode exactly to integer types.

    Returns:
        The weights `[..., K]`.

    Example:
        ```python
        weights = q7x2.quants.decode(np.zeros((4, 144), np.uint8), "Q4_K")  # [4, 256]
        ```
    """
    found = get_format(format)
    return _decode(checked_blocks(blocks, found), found, checked_dtype(dtype))


@partial(jax.jit, static_argnums=(1, 2))
def _decode(blocks: Array, format: Format, dtype: np.dtype) -> Array:
    *outer, size = blocks.shape
    layout = file_layout(format)
    planes = {"bytes": blocks.reshape(blocks.size // format.block_bytes, format.block_bytes, 1)}
    if format.name in ("I32", "I64", "F64") and (dtype.kind in "iu" or dtype.itemsize == 8):
        values = _wide_values(list(layout.unpack(planes).values()), format)
    else:
        values = layout.values(planes)
    return values.astype(dtype).reshape(*outer, size // format.block_bytes * format.block_size)


def decode_in_pieces(blocks: np.ndarray, format: str) -> np.ndarray:
    """`decode` in pieces of one size, so that a file's many shapes share one compilation."""
    found, (*outer, size) = get_format(format), blocks.shape
    flat, step = blocks.reshape(-1, found.block_bytes), HOST_PIECE // found.block_size
    values = np.empty((len(flat), found.block_size), np.float32)
    for start in range(0, len(flat), step):
        piece = _decode(xla.padded(flat[start : start + step], step), found, values.dtype)
        values[start : start + step] = np.asarray(piece)[: len(flat) - start]
    return values.reshape(*outer, size // found.block_bytes * found.block_size)


def _wide_values(words: list[Array], format: Format) -> Array:
    """The types that float32 cannot hold, by a plain bitcast."""
    native = np.dtype(f"{format.name[0].lower()}{format.block_bytes}")
    if len(words) == 1 or jax.dtypes.canonicalize_dtype(native) != native:
        if format.name == "F64":
            raise ArgumentError("F64 decodes to an integer dtype only with jax_enable_x64.")
        return jax.lax.bitcast_convert_type(words[0], jnp.int32)
    return jax.lax.bitcast_convert_type(jnp.stack(words, -1), native)


def checked_blocks(blocks: Any, format: Format) -> Any:
    if format.name not in GGUF_FORMATS:
        raise ArgumentError(
            f"{format.name} is no GGUF format. Use q7x2.open_checkpoint to read it."
        )
    if isinstance(blocks, bytes | bytearray | memoryview):
        blocks = np.frombuffer(blocks, np.uint8)
    if getattr(blocks, "dtype", None) != np.uint8 or blocks.ndim == 0:
        found = getattr(blocks, "dtype", type(blocks).__name__)
        raise ArgumentError(f"Blocks must be a uint8 array [..., row bytes], not {found}.")
    if blocks.shape[-1] % format.block_bytes:
        raise ArgumentError(
            f"A row of {blocks.shape[-1]} bytes is no whole number of {format.name} blocks, "
            f"which take {format.block_bytes} bytes each."
        )
    return blocks


def checked_dtype(dtype: DTypeLike) -> np.dtype:
    try:
        found = jnp.dtype(dtype)
    except TypeError:
        raise ArgumentError(f"Unknown dtype {dtype!r}; try float32, bfloat16 or float16.") from None
    if not jnp.issubdtype(found, jnp.number):
        raise ArgumentError(f"{found} is not a numeric dtype; try float32, bfloat16 or float16.")
    if jax.dtypes.canonicalize_dtype(found) != found:
        raise ArgumentError(f"JAX gives {found} only with jax_enable_x64; try float32.")
    return found
