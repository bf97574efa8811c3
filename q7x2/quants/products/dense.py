"""Choosing a product for one matrix."""

from collections.abc import Callable

import jax
from jax import Array, lax

from q7x2.quants.array import holds_floats
from q7x2.quants.layout import GROUP
from q7x2.quants.products.floats import matmul
from q7x2.quants.products.fused import fused_product
from q7x2.quants.products.integer import integer_product
from q7x2.quants.products.kernels import Batched, with_kernel
from q7x2.quants.products.matrix import Matrix
from q7x2.quants.products.tiled import tiled_product

# The most rows for a product that decodes once for each row. Decoding a tile takes longer.
FUSED_ROWS, INTEGER_ROWS = 8, 16
KERNEL_ROWS = 1024  # the kernel decodes again for every 128 rows, where XLA decodes once

Product = Callable[[Array, Matrix], Array]


@jax.jit
def product(x: Array, matrix: Matrix) -> Array:
    """`[M, K] x [N, K] -> float32 [M, N]`."""
    if len(x) > KERNEL_ROWS:
        return _by_xla(x, matrix)
    return with_kernel(_by_xla, _by_kernel, x, matrix)


def _by_kernel(kernel: Batched, x: Array, matrix: Matrix) -> Array:
    return kernel(x[None], matrix, None)[0]


def _by_xla(x: Array, matrix: Matrix) -> Array:
    if holds_floats(matrix.weight):
        return matmul(x, matrix.values())
    is_fused = len(x) <= FUSED_ROWS and matrix.layout.group <= GROUP
    in_floats = _fused if is_fused else tiled_product
    if matrix.weight._is_narrow and len(x) <= INTEGER_ROWS:
        return lax.platform_dependent(x, matrix, cpu=_integer, default=in_floats)
    return in_floats(x, matrix)


def _with_tiled_derivative(unrolled: Product) -> Product:
    """The transpose of an unrolled loop would store every decoded weight."""
    wrapped = jax.custom_jvp(unrolled)
    wrapped.defjvp(lambda at, change: (wrapped(*at), jax.jvp(tiled_product, at, change)[1]))
    return wrapped


_fused, _integer = map(_with_tiled_derivative, (fused_product, integer_product))
