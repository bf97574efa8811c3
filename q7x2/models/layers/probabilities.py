"""Attention with its probabilities written out, for taps and edits.

Unlike `attend`, this holds a score for every query and key at once.
"""

import jax
import jax.numpy as jnp
from jax import Array

from q7x2.models.pages import History
from q7x2.models.spec import Attention


def probabilities_and_values(
    spec: Attention,
    q: Array,
    k: Array,
    v: Array,
    history: History | None,
    sinks: Array | None,
    mask: Array,
    horizons: Array | None,
) -> tuple[Array, Array]:
    """For `attend`'s arguments, float32 `[B, T, heads, S]` and the values `[B, S, kv_heads, D]`.

    Column `s` is the token at position `s`. `S` is `T` or, with a cache, the most that a row holds.
    """
    batch, length, heads, dim = q.shape
    starts = jnp.zeros((batch, 1), jnp.int32) if history is None else history.lengths[:, None]
    keys, values, is_held = k.astype(jnp.float32), v.astype(jnp.float32), mask
    if history is not None:
        keys, values, is_held = _after_history(keys, values, mask, history)
    # Padding and unused slots may hold NaN, which even a weight of zero would pass on.
    keys, values = (jnp.where(is_held[..., None, None], each, 0) for each in (keys, values))
    if dim > keys.shape[-1]:  # latent attention
        keys = jnp.concatenate([values, keys], axis=-1)

    grouped = q.astype(jnp.float32).reshape(batch, length, spec.kv_heads, -1, dim)
    scores = jnp.einsum("btkgd,bskd->btkgs", grouped, keys, precision="highest")
    scores = scores.reshape(batch, length, heads, -1) * (spec.scale or dim**-0.5)
    if spec.softcap is not None:
        scores = spec.softcap * jnp.tanh(scores / spec.softcap)

    own, columns = jnp.arange(length)[None], jnp.arange(keys.shape[1])[None, None]
    distance = (starts + own)[..., None] - columns
    ahead = 0 if horizons is None else jnp.maximum(horizons - own, 0)[..., None]
    distance = distance if spec.causal else jnp.abs(distance)
    is_visible = (distance >= -ahead) & is_held[:, None]
    if spec.window is not None:
        is_visible &= distance < spec.window
    is_visible = jnp.broadcast_to(is_visible[:, :, None], scores.shape)

    if sinks is None:
        return jax.nn.softmax(scores, where=is_visible), values
    sink_scores = jnp.broadcast_to(sinks[None, None, :, None], (batch, length, heads, 1))
    scores = jnp.concatenate([jnp.where(is_visible, scores, -jnp.inf), sink_scores], axis=-1)
    return jax.nn.softmax(scores)[..., :-1], values


def mixed(probabilities: Array, values: Array) -> Array:
    """Each head's mix of the values, `[B, T, heads, D]`."""
    batch, length, heads, span = probabilities.shape
    grouped = probabilities.reshape(batch, length, values.shape[2], -1, span)
    result = jnp.einsum("btkgs,bskd->btkgd", grouped, values, precision="highest")
    return result.reshape(batch, length, heads, -1)


def _after_history(k: Array, v: Array, mask: Array, history: History) -> tuple[Array, Array, Array]:
    """Cached and new keys and values by position, `[B, S, kv_heads, D]`, and where there is one."""
    cached, capacity = history.tile(0, history.capacity), history.capacity
    columns = jnp.arange(history.span)
    offsets = columns[None] - history.lengths[:, None]  # among the new tokens

    def joined(old: Array, new: Array) -> Array:
        new = jnp.take_along_axis(new, offsets.clip(0)[..., None, None], axis=1, mode="clip")
        old = old[:, columns % capacity].astype(new.dtype)
        return jnp.where(offsets[..., None, None] < 0, old, new)

    keys = joined(cached.keys.read(0, k.shape[-1]).transpose(0, 3, 1, 2), k)
    values = joined(cached.values.read(0, capacity).transpose(0, 2, 1, 3), v)
    return keys, values, (offsets >= -capacity) & (offsets < mask.sum(1, keepdims=True))
