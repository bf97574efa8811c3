"""A rough product for a CPU, which multiplies int8 about four times as fast as float32.

Its error is 1 to 2%. That is too much for inference, but far below the noise in a sample of text,
so calibration uses it. Each row of either operand has one step. So that an outlier does not make
that step coarse, both are first rotated, a block of columns at a time.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from q7x2 import xla
from q7x2.quants.hadamard import sylvester
from q7x2.quants.products.floats import matmul

BLOCK = 64  # columns that are rotated together; it shrinks an outlier 8 times


class Int8Matrix(NamedTuple):
    codes: Array  # `[K, N]`
    steps: Array  # `[1, N]`

    def rows(self, ids: Array) -> Array:
        """Those rows of the original, in float32."""
        return _rotated(jnp.moveaxis(self.codes[:, ids], 0, -1) * self.steps[0, ids][..., None])


@xla.repeatable_jit()
def to_int8(matrix: Array) -> Int8Matrix:
    """From floats `[N, K]`, where `BLOCK` divides `K`."""
    codes, steps = _rounded(matrix)
    return Int8Matrix(codes.T, steps.T)


@jax.custom_jvp
def int8_product(x: Array, matrix: Int8Matrix) -> Array:
    """`[M, K] x [N, K] -> float32 [M, N]`. Gradients reach only `x`, and are not rounded."""
    codes, steps = _rounded(x)
    return xla.int8_matmul(codes, matrix.codes) * steps * matrix.steps


@int8_product.defjvp
def _with_tangent(primals: tuple[Array, Int8Matrix], tangents: tuple) -> tuple[Array, Array]:
    x, matrix = primals
    return int8_product(x, matrix), matmul(_rotated(tangents[0]), matrix.codes) * matrix.steps


def _rotated(x: Array) -> Array:
    """It is its own inverse."""
    blocks = x.astype(jnp.float32).reshape(-1, BLOCK)
    return matmul(blocks, jnp.asarray(sylvester(BLOCK))).reshape(x.shape)


def _rounded(x: Array) -> tuple[Array, Array]:
    x = _rotated(x)
    steps = xla.largest_magnitude(x, -1) / 127
    return jnp.round(x / jnp.where(steps > 0, steps, 1)).astype(jnp.int8), steps
