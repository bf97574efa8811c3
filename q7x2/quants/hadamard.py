"""The blockwise Hadamard rotation that some matrices are stored in. Importing this needs no JAX."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import numpy as np

from q7x2.deferred import jnp


@dataclass(frozen=True)
class Hadamard:
    """An orthogonal map of a matrix's rows. Rotating its inputs likewise keeps every product.

    It regroups the columns, flips some signs, and applies Sylvester's normalized Hadamard matrix to
    each block. It is static, so that layers and experts share one constant in the graph.

    Attributes:
        block_size: A power of two that divides the rows' length.
        signs: A `+` or a `-` for each column, after regrouping.
        heads: The columns form a grid of this many heads, which is transposed first.
    """

    block_size: int
    signs: str = field(repr=False)
    heads: tuple[int, int] = (1, 1)

    def apply(self, x: Any) -> Any:
        """Rotate the last axis of a NumPy or a JAX array, into float32."""
        grouped = _transposed(x.astype(np.float32), *self.heads)
        return self._mixed(self._flipped(grouped))

    def undo(self, x: Any) -> Any:
        """The inverse of `apply`."""
        grouped = self._flipped(self._mixed(x.astype(np.float32)))
        return _transposed(grouped, *self.heads[::-1])

    def _flipped(self, x: Any) -> Any:
        is_minus = np.frombuffer(self.signs.encode(), "S1") == b"-"
        return x * np.where(is_minus, np.float32(-1), 1).reshape(*[1] * (x.ndim - 1), -1)

    def _mixed(self, x: Any) -> Any:
        """The matrix is a Kronecker product of two small ones, so a block takes two matmuls."""
        einsum: Any = partial(np.einsum, optimize=True)
        if not isinstance(x, np.ndarray):
            einsum = partial(jnp.einsum, precision="highest")
        rows = 1 << self.block_size.bit_length() // 2
        columns = self.block_size // rows
        blocks = einsum("nab,bj->naj", x.reshape(-1, rows, columns), sylvester(columns))
        return einsum("ia,naj->nij", sylvester(rows), blocks).reshape(x.shape)


def _transposed(x: Any, rows: int, columns: int) -> Any:
    size = x.shape[-1] // (rows * columns)
    return x.reshape(-1, rows, columns, size).swapaxes(1, 2).reshape(x.shape)


@cache
def sylvester(size: int) -> np.ndarray:
    """The orthogonal and symmetric Hadamard matrix whose `size` is a power of two."""
    index = np.arange(size)
    return ((-1.0) ** np.bitwise_count(index[:, None] & index) / size**0.5).astype(np.float32)
