"""Reading a branch's input from the residual streams, and writing its output to them.

A token's streams lie side by side, `[B, T, count * width]`, so the loops over layers see one array.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from q7x2.models.layers.scope import Scope
from q7x2.models.stream_specs import HEAD, GatedStreams, MixedStreams, Streams
from q7x2.quants.products.floats import matmul

Write = Callable[[Array], Array]  # from a branch's output `[B, T, width]` to the new streams


def branch_input(spec: Streams | None, scope: Scope, x: Array, name: str) -> tuple[Array, Write]:
    """What the branch `name` reads, `[B, T, width]`, and how its output is written."""
    if spec is None:
        return x, lambda branch: x + branch
    streams = _apart(x, spec.count)
    if isinstance(spec, GatedStreams):
        normed = norm_each(scope, x, spec.count, f"{name}_norm")
        low, inject = scope.project(normed, f"{name}_down", f"{name}_inject", dtype=jnp.float32)
        (gates,) = scope.project(jax.nn.silu(low / spec.count).astype(x.dtype), f"{name}_up")
        read, shares = _gated_mean(spec, normed, gates), inject / spec.count
    else:
        reads, shares, mixing = _mixing_logits(spec, scope, x, name)
        read = _weighted_sum(spec, streams, reads)
        mixing = _sinkhorn(spec, mixing.reshape(*x.shape[:2], spec.count, spec.count))
        streams = (mixing[..., None] * streams[:, :, :, None]).sum(2)

    def write(branch: Array) -> Array:
        added = 2 * jax.nn.sigmoid(shares)[..., None] * branch[:, :, None].astype(jnp.float32)
        return (streams + added).reshape(x.shape).astype(x.dtype)

    return read.astype(x.dtype), write


def head_input(spec: Streams, scope: Scope, x: Array) -> Array:
    """The one vector for each token, `[B, T, width]`, that the last layer's streams come to."""
    if isinstance(spec, GatedStreams):
        normed = norm_each(scope, x.astype(jnp.float32), spec.count, f"{HEAD}_norm")
        down, up = (scope.array(f"{HEAD}_{part}.weight").T for part in ("down", "up"))
        read = _gated_mean(spec, normed, matmul(jax.nn.silu(matmul(normed, down) / spec.count), up))
    elif spec.weighted_head:
        read = _weighted_sum(spec, _apart(x, spec.count), _mixing_logits(spec, scope, x, HEAD)[0])
    else:
        read = _apart(x, spec.count).mean(2)
    return read.astype(x.dtype)


def norm_each(scope: Scope, x: Array, count: int, name: str) -> Array:
    """Each stream's own RMS norm."""
    normed = scope.norm(_apart(x, count), None).reshape(x.shape)
    return (normed * scope.array(f"{name}.weight")[None, None]).astype(x.dtype)


def _apart(x: Array, count: int) -> Array:
    """Float32 `[B, T, count, width]`."""
    return x.reshape(*x.shape[:2], count, -1).astype(jnp.float32)


def _gated_mean(spec: GatedStreams, normed: Array, gates: Array) -> Array:
    return (_apart(normed, spec.count) * jax.nn.sigmoid(_apart(gates, spec.count))).mean(2)


def _weighted_sum(spec: MixedStreams, streams: Array, logits: Array) -> Array:
    return ((jax.nn.sigmoid(logits) + spec.eps)[..., None] * streams).sum(2)


def _mixing_logits(spec: MixedStreams, scope: Scope, x: Array, name: str) -> list[Array]:
    """Those for reading the streams and, at a branch, for writing to them and for mixing them."""
    fn, base, scales = (scope.array(f"{name}_{part}.weight") for part in ("fn", "base", "scale"))
    logits = matmul(scope.norm(x.astype(jnp.float32), None), fn.T)
    parts = (jnp.arange(len(base)) // spec.count).clip(max=2)
    logits = logits * scales[parts][None, None] + base[None, None]
    return jnp.split(logits, [spec.count, 2 * spec.count][: len(scales) - 1], axis=-1)


def _sinkhorn(spec: MixedStreams, logits: Array) -> Array:
    """Weights `[B, T, from, to]`, whose rows and columns each come close to a sum of one."""

    def normalized(weights: Array, axis: int) -> Array:
        return weights / (weights.sum(axis, keepdims=True) + spec.eps)

    first = normalized(jax.nn.softmax(logits) + spec.eps, -2)
    return lax.fori_loop(1, spec.iterations, lambda _, w: normalized(normalized(w, -1), -2), first)
