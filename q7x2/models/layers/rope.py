"""Rotary position embeddings."""

from collections.abc import Mapping

import jax.numpy as jnp
import numpy as np
from jax import Array

from q7x2.models.rope_specs import rope_frequencies
from q7x2.models.spec import Rope

Rotation = tuple[Array, Array]  # cosines and signed sines, each [B, T, 1, dims]


def rotation(
    rope: Rope, positions: Array, final_lengths: Array, tensors: Mapping[str, Array]
) -> Rotation:
    """The tables for `positions` `[B, T]`, in sequences that may grow to `final_lengths` `[B]`.

    For a `Rope` with `axes`, the positions may also be `[B, T, axes]`.
    """
    frequencies = jnp.asarray(rope_frequencies(rope), jnp.float32)[None]
    if rope.divisors is not None:
        divisors = tensors[rope.divisors].reshape(1, -1)
        if rope.long_divisors is not None:
            is_long = final_lengths[:, None] > rope.long_after
            divisors = jnp.where(is_long, tensors[rope.long_divisors].reshape(1, -1), divisors)
        frequencies /= divisors
    by_pair = positions[..., None] if positions.ndim == 2 else positions[..., np.array(rope.axes)]
    angles = by_pair.astype(jnp.float32) * frequencies[:, None]
    angles = angles.reshape(*angles.shape[:2], rope.parts, -1)
    cos, sin = rope.magnitude * jnp.cos(angles), rope.magnitude * jnp.sin(angles)
    axis, shape = (-1 if rope.adjacent else -2), (*positions.shape[:2], 1, rope.dims)
    return jnp.stack([cos, cos], axis).reshape(shape), jnp.stack([-sin, sin], axis).reshape(shape)


def rotate(x: Array, rope: Rope, tables: Rotation) -> Array:
    """Rotate the first or the last `rope.dims` values of each head of `[B, T, heads, D]`."""
    (cos, sin), start = tables, x.shape[-1] - rope.dims if rope.trailing else 0
    turning = x[..., start : start + rope.dims].astype(jnp.float32)
    pairs, axis = ((-1, 2), -1) if rope.adjacent else ((rope.parts, 2, -1), -2)
    partners = jnp.flip(turning.reshape(*x.shape[:-1], *pairs), axis).reshape(turning.shape)
    turned = (turning * cos + partners * sin).astype(x.dtype)
    parts = [x[..., :start], turned] if rope.trailing else [turned, x[..., rope.dims :]]
    return jnp.concatenate(parts, -1)
