"""Factoring a layer's Hessian into the linear maps that error feedback applies.

The Hessian is `H = x.T @ x` over the layer's inputs, and its diagonal is each channel's "power".
With `H = R @ R.T` and `R` upper triangular, weight errors `E` cause an output error of `|E @ R|^2`.
Given the errors of the columns before it, the best target for a run of columns `s`, of any length,
is `W[s] + E[before] @ R[before, s] @ inv(R[s, s])`. The map applied to `E` is the run's "carry".

Cholesky factors and triangular inverses are made here from plain matrix products. On a CPU, JAX
hands both to LAPACK, whose rounding depends on the BLAS library and on its number of threads.
Error feedback turns a difference in the last bit into other codes, and so another file.
"""

import math
from dataclasses import dataclass, field
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from q7x2 import xla
from q7x2.quants.products.floats import matmul

RUN = 32  # columns that share one matrix product within a larger block
MIN_SHRINKAGE = 1e-3  # keeps a singular Hessian positive definite in float32
# This share of the median channel's power is added to the diagonal. Without it, a channel that is
# nearly always zero would get huge weights to cancel the errors of others.
RIDGE = 0.01
_LEAST_POWER = 1e-9  # relative to the strongest channel; avoids dividing by zero
PANEL = 32  # columns that are factored together
STRIP, MOST_STRIPS = 384, 8  # more strips waste less arithmetic on zeros, but each is compiled


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Factor:
    """A shrunk and factored Hessian. It serves any format with the same `grouping`."""

    order: Array  # [K]: the columns, in the order in which they are rounded
    costs: Array  # [K]: what a squared error costs after feedback, in that order
    carries: tuple[Array, ...]  # for blocks, runs and groups: `[*outer, size, enclosing size]`
    grouping: tuple[int, int] = field(metadata={"static": True})  # weights in a block and a group


@xla.quantizer_jit
def factored(grouping: tuple[int, int], hessian: Array, shrinkage: Array) -> Factor:
    """Factor a Hessian `[K, K]`, after reducing its off-diagonal part by the share `shrinkage`."""
    block, group = grouping
    order = order_of(jnp.diagonal(hessian), block, group)
    root = shrunk_root(hessian, order, shrinkage)
    carries = []
    for size in (block, RUN, group) if block > RUN else (block, group):
        carry, root = carry_of_runs(root, size)
        carries.append(carry)
    return Factor(order, jnp.square(root).sum(-1).ravel(), tuple(carries), grouping)


def shrunk_root(hessian: Array, order: Array, shrinkage: Array | float) -> Array:
    """`R` for the shrunk Hessian with its columns in `order`, up to a common factor."""
    root, spread = _root_of_correlations(hessian, order, shrinkage)
    return root * spread[:, None]


def shares_left(hessian: Array, order: Array, shrinkage: float, size: int) -> Array:
    """The share of each channel's power that feedback between runs of `size` cannot cancel."""
    root, _ = _root_of_correlations(hessian, order, shrinkage)
    return jnp.square(_diagonal_blocks(root, size)).sum(-1).ravel()[jnp.argsort(order)]


def _root_of_correlations(
    hessian: Array, order: Array, shrinkage: Array | float
) -> tuple[Array, Array]:
    """`R` with rows of length one, and the lengths that they should have."""
    power = jnp.maximum(jnp.diagonal(hessian), 0)
    top = jnp.where(power.max() > 0, power.max(), 1)
    spread = jnp.sqrt(power / top + RIDGE * jnp.median(power / top) + _LEAST_POWER)

    # Cholesky gives a lower triangle. Reversing both axes before and after gives the upper `R`.
    rows, columns = order[::-1, None], order[None, ::-1]
    inverse = jnp.sqrt((1 - jnp.maximum(shrinkage, MIN_SHRINKAGE)) / top) / spread
    inverse = lax.optimization_barrier(inverse[order[::-1]])
    correlation = hessian.at[rows, columns].get(
        mode="promise_in_bounds", wrap_negative_indices=False
    )
    # XLA could fold `jnp.eye` into a constant, which takes minutes for a large matrix.
    is_own = rows == columns
    lower = cholesky(jnp.where(is_own, 1, correlation * inverse[:, None] * inverse[None]))
    # Its diagonal has NaN if the matrix is not positive definite. The identity means no feedback.
    lower = jnp.where(jnp.isfinite(jnp.diagonal(lower)).all(), lower, is_own)
    return lower[::-1, ::-1], spread[order]


def order_of(power: Array, block: int, group: int) -> Array:
    """The order of rounding: blocks by falling input power, and likewise the groups in each."""
    groups = power.reshape(-1, block // group, group).sum(-1)
    blocks = jnp.argsort(-groups.sum(-1))
    starts = blocks[:, None] * block + jnp.argsort(-groups[blocks]) * group
    return (starts.reshape(-1, 1) + jnp.arange(group)[None]).ravel().astype(jnp.int32)


def carry_of_runs(root: Array, size: int) -> tuple[Array, Array]:
    """For each run of `size` columns: its carry, and its diagonal block of `root`."""
    *outer, columns, _ = root.shape
    count, own = columns // size, _diagonal_blocks(root, size)
    inverse = lower_inverse(own.mT).mT
    runs = root.reshape(*outer, columns, count, size)
    # The errors of later columns are still zero when a run is rounded, so they need no mask.
    carry = jnp.einsum("...kci,...cij->...cjk", runs, inverse, precision=lax.Precision.HIGHEST)
    return carry, own


def _diagonal_blocks(matrix: Array, size: int) -> Array:
    places = jnp.arange(matrix.shape[-1]).reshape(-1, size)
    return matrix[..., places[:, :, None], places[:, None]]


def cholesky(matrix: Array) -> Array:
    """The lower triangle `L` with `L @ L.T == matrix`, whose size is a multiple of `PANEL`.

    It holds NaN unless the matrix is positive definite.
    """
    native = partial(jnp.linalg.cholesky, symmetrize_input=False)
    return lax.platform_dependent(matrix, cpu=_in_strips, default=native)


def lower_inverse(lower: Array) -> Array:
    """The inverses of lower triangles `[..., n, n]`, where n is a power of two."""
    half = lower.shape[-1] // 2
    if not half:
        return 1 / lower
    top, bottom = lower_inverse(jnp.stack([lower[..., :half, :half], lower[..., half:, half:]]))
    corner = -matmul(bottom, matmul(lower[..., half:, :half], top))
    return jnp.block([[top, jnp.zeros_like(top)], [corner, bottom]])


@xla.repeatable_jit()
def solved(hessian: Array, right: Array, shrinkage: Array) -> Array:
    """`inv(H) @ right`, where `H` is the shrunk Hessian. A channel without power gets zeros."""
    power, places = jnp.diagonal(hessian), lax.optimization_barrier(jnp.arange(len(hessian)))
    inverse = jnp.where(power > 0, lax.rsqrt(power), 0)[:, None]
    others = hessian * inverse * inverse.T * (1 - shrinkage)
    lower = cholesky(jnp.where(places[:, None] == places[None], 1, others))
    half = _substituted(lower, right * inverse)
    return _substituted(lower.T[::-1, ::-1], half[::-1])[::-1] * inverse


def _substituted(lower: Array, right: Array) -> Array:
    """`inv(lower) @ right`, a run of rows at a time."""
    size = math.gcd(len(lower), 8 * PANEL)
    inverses = lower_inverse(_diagonal_blocks(lower, size))

    def add_run(number: Array, found: Array) -> Array:
        rows, own = (lax.dynamic_slice_in_dim(x, number * size, size) for x in (lower, right))
        run = matmul(inverses[number], own - matmul(rows, found))
        return lax.dynamic_update_slice_in_dim(found, run, number * size, axis=0)

    return lax.fori_loop(0, len(inverses), add_run, jnp.zeros_like(right))


def _in_strips(matrix: Array) -> Array:
    """Factor a strip of columns at a time, less what the strips before it account for."""
    size = len(matrix)
    count = min(-(-size // STRIP), MOST_STRIPS)
    width = -(-size // (count * PANEL)) * PANEL
    lower = jnp.zeros_like(matrix)
    for start in range(0, size, width):
        strip, done = matrix[start:, start : start + width], lower[start:, :start]
        if start:
            strip -= matmul(done, done[:width].T)
        lower = lax.dynamic_update_slice(lower, _in_panels(strip), (start, start))
    return lower


def _in_panels(strip: Array) -> Array:
    """The first columns of the factor of a matrix, given those columns of the matrix."""
    rows = jnp.arange(len(strip))[:, None]

    def add_panel(number: Array, lower: Array) -> Array:
        start = number * PANEL
        panel = lax.dynamic_slice_in_dim(strip, start, PANEL, axis=1)
        panel -= matmul(lower, lax.dynamic_slice_in_dim(lower, start, PANEL).T)
        panel = matmul(panel, _inverse_factor(lax.dynamic_slice_in_dim(panel, start, PANEL)).T)
        panel = jnp.where(rows >= start + jnp.arange(PANEL)[None], panel, 0)
        return lax.dynamic_update_slice_in_dim(lower, panel, start, axis=1)

    return lax.fori_loop(0, strip.shape[1] // PANEL, add_panel, jnp.zeros_like(strip))


def _inverse_factor(block: Array) -> Array:
    """The inverse of a small block's factor.

    Gaussian elimination turns the block into `L.T`, and so an identity beside it into `inv(L)`.
    """
    size = len(block)
    rows = jnp.arange(size)[:, None]

    def eliminate(step: Array, pair: Array) -> Array:
        pivot = pair[step][None] / jnp.sqrt(pair[step, step])
        below = jnp.where(rows > step, pivot[:, :size].T, 0)
        return jnp.where(rows == step, pivot, pair - below * pivot)

    pair = jnp.concatenate([block, jnp.eye(size, dtype=block.dtype)], axis=1)
    return lax.fori_loop(0, size, eliminate, pair)[:, size:]
