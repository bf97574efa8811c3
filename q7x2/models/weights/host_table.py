"""A table too large for any device, which stays in its file and is read by row."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from q7x2.io.tensor import Tensor, slice_reader
from q7x2.quants.codec import decode
from q7x2.quants.formats.table import byte_count


class HostTable:
    """A static part of a model. Programs call back into it, so two are never equal."""

    def __init__(self, tensor: Tensor) -> None:
        self._format, self._width = tensor.format, tensor.shape[-1]
        # A callback must not run JAX, so rows travel as they are stored.
        self._read = tensor.blocks().__getitem__ if tensor.is_quantized else slice_reader(tensor)

    def rows(self, choose: Callable[[np.ndarray], np.ndarray], keys: Array, count: int) -> Array:
        """Float32 `[..., count, width]` for integer `keys` `[..., n]`, by one host callback.

        `choose` runs on the host, and gives the rows' numbers `[..., count]` for the keys.
        """
        shape = *keys.shape[:-1], count, byte_count("a row", self._format, (self._width,))

        def read(keys: np.ndarray) -> np.ndarray:
            rows = self._read(choose(np.asarray(keys)).ravel())
            return np.ascontiguousarray(rows).view(np.uint8).reshape(shape)

        return decode(
            jax.pure_callback(read, jax.ShapeDtypeStruct(shape, jnp.uint8), keys), self._format
        )
