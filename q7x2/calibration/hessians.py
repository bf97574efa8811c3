"""The Hessians that error feedback needs: summed on the device, damped, and packed for the disk.

Between columns it is `x.T @ x` over a projection's inputs. Between rows it is the same over the
gradients at its outputs. A Hessian is symmetric, so it is held as strips that end at the diagonal.
"""

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from q7x2 import xla
from q7x2.models.weights.sharding import batch_axes
from q7x2.quants.products.floats import matmul

LEAST_STRIP, MOST_STRIPS = 256, 8
_UNIT = 32767  # a correlation of 1, in int16
SHRINKAGE = 0.005  # toward the diagonal, which keeps a Hessian positive definite after packing


class Hessians(NamedTuple):
    """A packed Hessian `[K, K]` for each of some heads, experts or panels of rows."""

    power: np.ndarray  # the diagonals, float32 `[count, K]`
    correlations: np.ndarray  # the strips, int16 `[count, packed_size(K)]`

    def whole(self, index: int, gains: np.ndarray | None = None) -> Array:
        """One of them, as it would be if its channels were multiplied by `gains`."""
        spread = np.sqrt(self.power[index])
        return _unpacked(self.correlations[index], spread if gains is None else spread * gains)


class HessianSum:
    """Sums `x.T @ x` over batches of rows `[n, heads * K]`, for each head.

    Attributes:
        cap: A row counts as if its squared norm were at most this multiple of the median in the
            first batch. Or a few huge ones, as at attention sinks, would drown out all the others.
        tokens: How many real rows were added.
        strips: The sums so far, each `[heads, its rows, columns up to its last row]`.
    """

    def __init__(self, heads: int, columns: int, cap: float) -> None:
        self.cap, self.tokens, self.strips = cap, 0, _zeros(heads, columns)
        self._limit: Array | None = None

    def add(self, x: Array, tokens: int, shares: Any = None) -> None:
        """An expert's rows are multiplied by their routing weights `shares`, as its errors are."""
        if self._limit is None:
            self._limit = _norm_limit(len(self.strips[0]), x, np.float32(self.cap))
        jax.block_until_ready(self.strips)  # or the batches would pile up
        self.strips = _added(self.strips, x, self._limit, shares)
        self.tokens += tokens

    def add_prior(self, other: "HessianSum", tokens: int) -> None:
        """Add another sum's mean, with the weight of this many rows."""
        self.strips = _plus_share(self.strips, other.strips, np.float32(tokens / other.tokens))
        self.tokens += tokens

    def packed(self, ridge: float) -> Hessians:
        """With `ridge` times the median channel's power added to every channel's."""
        return Hessians(*jax.device_get(_packed(self.strips, np.float32(ridge))))


def packed_size(columns: int) -> int:
    return sum((stop - start) * stop for start, stop in _spans(columns))


def _spans(columns: int) -> list[tuple[int, int]]:
    size = max(LEAST_STRIP, math.ceil(columns / MOST_STRIPS))
    return [(start, min(start + size, columns)) for start in range(0, columns, size)]


@partial(jax.jit, static_argnums=(0, 1))
def _zeros(heads: int, columns: int) -> list[Array]:
    return [jnp.zeros((heads, stop - start, stop), "f4") for start, stop in _spans(columns)]


def _by_head(x: Array, heads: int) -> Array:
    return x.reshape(len(x), heads, -1).swapaxes(0, 1)


@xla.repeatable_jit(0)
def _norm_limit(heads: int, x: Array, cap: Array) -> Array:
    norms = jnp.square(_by_head(x, heads)).sum(-1, keepdims=True)
    median = jnp.nanmedian(jnp.where(norms > 0, norms, jnp.nan), axis=1, keepdims=True)
    return jnp.where(median > 0, cap * median, jnp.inf)


@xla.repeatable_jit(donated=0)
def _added(strips: list[Array], x: Array, limit: Array, shares: Array | None) -> list[Array]:
    if (mesh := jax.typeof(x).sharding.mesh).size > 1:  # each device multiplies its own rows
        x = lax.with_sharding_constraint(x, NamedSharding(mesh, P(batch_axes(mesh, len(x)))))
    x = _by_head(x, len(strips[0]))
    norms = jnp.square(x).sum(-1, keepdims=True)
    x *= jnp.where(norms > limit, jnp.sqrt(limit / norms), 1)
    x = x if shares is None else x * shares[:, None]
    return lax.platform_dependent(strips, x, cpu=_plus_int8, default=_plus_bfloat16)


def _plus_bfloat16(strips: list[Array], x: Array) -> list[Array]:
    x = x.astype(jnp.bfloat16)
    return [
        strip + matmul(x[..., start:stop].mT, x[..., :stop])
        for strip, (start, stop) in zip(strips, _spans(x.shape[-1]), strict=True)
    ]


def _plus_int8(strips: list[Array], x: Array) -> list[Array]:
    """With a step for each column, rounding 512 rows changes no column's power by over 0.3%."""
    step = xla.largest_magnitude(x, 1) / 127
    codes = jnp.round(x / jnp.where(step > 0, step, 1)).astype(jnp.int8)
    return [
        strip
        + xla.int8_matmul(codes[..., start:stop].mT, codes[..., :stop])
        * (step[..., start:stop].mT * step[..., :stop])
        for strip, (start, stop) in zip(strips, _spans(x.shape[-1]), strict=True)
    ]


@jax.jit
def _plus_share(strips: list[Array], others: list[Array], share: Array) -> list[Array]:
    return [own + share * other for own, other in zip(strips, others, strict=True)]


@xla.repeatable_jit()
def _packed(strips: list[Array], ridge: Array) -> tuple[Array, Array]:
    spans = _spans(strips[-1].shape[-1])
    diagonals = (jnp.diagonal(x, start, 1, 2) for x, (start, _) in zip(strips, spans, strict=True))
    power = jnp.concatenate(list(diagonals), axis=1)
    power += ridge * jnp.median(power, axis=1, keepdims=True)
    inverse = jnp.where(power > 0, lax.rsqrt(power), 0)[:, None]
    correlations = [
        jnp.round(strip * inverse[..., start:stop].mT * inverse[..., :stop] * _UNIT)
        for strip, (start, stop) in zip(strips, spans, strict=True)
    ]
    flat = [each.astype(jnp.int16).reshape(len(power), -1) for each in correlations]
    return power, jnp.concatenate(flat, axis=1)


@jax.jit
def _unpacked(correlations: Array, spread: Array) -> Array:
    """A triangular mask would be simpler, but XLA takes minutes to fold a large one."""
    spans = _spans(len(spread))
    ends = np.cumsum([(stop - start) * stop for start, stop in spans])
    pieces = zip(jnp.split(correlations, ends[:-1]), spans, strict=True)
    strips = [piece.reshape(-1, stop) for piece, (_, stop) in pieces]
    rows = [
        jnp.hstack([strips[number], *(later[:, start:stop].T for later in strips[number + 1 :])])
        for number, (start, stop) in enumerate(spans)
    ]
    hessian = jnp.vstack(rows) * (spread[:, None] / _UNIT) * spread[None]
    return jnp.fill_diagonal(hessian, spread * spread, inplace=False)
