"""Products with a matrix for each head, where every token uses them all."""

from functools import partial
from operator import itemgetter

import jax
import jax.numpy as jnp
from jax import Array, lax

from q7x2.quants.array import QuantizedArray
from q7x2.quants.products.dense import product
from q7x2.quants.products.kernels import Batched, with_kernel
from q7x2.quants.products.matrix import Matrix


@jax.jit
def head_product(x: Array, matrices: Matrix, heads: Array) -> Array:
    """`[M, H, K] x [H, N, K] -> float32 [M, H, N]`, in one batched product.

    `heads` `[M, H]` numbers the heads in order, as `expert_product` takes its choices. On a mesh,
    a device may hold only a run of them. Its first is then numbered 0, and the others give zeros.
    """
    all_heads, held = partial(with_kernel, _by_xla, _by_kernel), matrices.weight.shape[-3]
    if held == x.shape[1]:
        return all_heads(x, matrices)
    first = -heads[0, 0]
    own = all_heads(lax.dynamic_slice_in_dim(x, first, held, axis=1), matrices)
    zeros = jnp.zeros((*heads.shape, matrices.rows), own.dtype)
    return lax.dynamic_update_slice_in_dim(zeros, own, first, axis=1)


def _by_kernel(kernel: Batched, x: Array, matrices: Matrix) -> Array:
    return kernel(x.swapaxes(0, 1), matrices, jnp.arange(x.shape[1])).swapaxes(0, 1)


def _by_xla(x: Array, matrices: Matrix) -> Array:
    def one_head(x: Array, weight: QuantizedArray) -> Array:
        return product(x, Matrix.of(weight))

    weights = jax.tree.map(itemgetter(matrices.index), matrices.weight)
    return jax.vmap(one_head, in_axes=(1, 0), out_axes=1)(x, weights)
