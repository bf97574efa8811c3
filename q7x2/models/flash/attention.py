"""Arranging queries, keys and values for a kernel, and merging the parts that it gives."""

from functools import reduce
from types import ModuleType

import jax.numpy as jnp
from jax import Array

from q7x2.models.cache.pages import History
from q7x2.models.flash.keys import TILE, Partial, Pools, Sight
from q7x2.models.spec import Attention


def kernels(platform: str) -> ModuleType:
    if platform == "tpu":
        from q7x2.models.flash import tpu

        return tpu
    from q7x2.models.flash import gpu

    return gpu


def suits(kernel: ModuleType, q: Array, k: Array, history: History | None) -> bool:
    """A decode step has few scores to store, so it is not worth a copy of the cache."""
    is_in_place = history is not None and _reads_in_place(kernel, q, k, history)
    return q.shape[-1] <= kernel.WIDEST and (q.shape[1] > 1 or is_in_place)


def _reads_in_place(kernel: ModuleType, q: Array, k: Array, history: History) -> bool:
    """Whether the kernel can take the cache's own buffers. Otherwise it gets a layer's copy."""
    is_whole = history.capacity % TILE == 0 and q.shape[-1] % kernel.SIZE == 0
    is_plain = history.is_in_order and history.storage == q.dtype.name
    return is_whole and is_plain and q.shape[-1] == k.shape[-1]


def flash(
    kernel: ModuleType,
    spec: Attention,
    start: Partial,
    q: Array,
    k: Array,
    v: Array,
    history: History | None,
    mask: Array,
    horizons: Array | None,
) -> Array:
    """`start`, continued with `attend`'s arguments, but for `q` `[B, kv_heads, rows, D]`."""
    (batch, length, _, dim), parts = v.shape, [start]
    wide_q = _padded(q, -1, kernel.SIZE)

    def copied(keys: Array, values: Array, lengths: Array) -> Pools:
        """From `[B, H, D, S]` and `[B, H, S, D]`."""
        if q.shape[-1] > k.shape[-1]:  # a latent is the first part of its key too
            keys = jnp.concatenate([values.mT, keys], axis=2)
        keys = _padded(_padded(keys, 2, kernel.SIZE), 3, TILE).transpose(1, 2, 0, 3)
        values = _padded(_padded(values, 3, kernel.SIZE), 2, TILE).swapaxes(0, 1)
        keys, values = (
            keys.reshape(*keys.shape[:2], -1),
            values.reshape(len(values), -1, values.shape[-1]),
        )
        return Pools(
            keys[None].astype(q.dtype),
            values[None].astype(q.dtype),
            jnp.zeros(1, jnp.int32),
            lengths,
        )

    if history is not None:
        if _reads_in_place(kernel, q, k, history):
            keys, values = (history.pools[name].view(q.dtype) for name in "kv")
            pools = Pools(keys, values, jnp.int32(history.layer_index)[None], history.lengths)
        else:
            tile = history.tile(0, size := history.whole_pages(history.most_used))
            pools = copied(
                tile.keys.read(0, k.shape[-1]), tile.values.read(0, size), history.lengths
            )
        parts += kernel.attend(
            Sight(spec, history.capacity, history.most_used), wide_q, pools, None
        )

    if length == 1:
        parts.append(_own_key(spec, q, k[:, 0, :, None], v[:, 0, :, None]))
    else:
        # A row of nothing but padding sees its first key, to avoid NaN.
        lengths = jnp.full(batch, length) if spec.causal else mask.sum(1).clip(1)
        pools = copied(k.transpose(0, 2, 3, 1), v.swapaxes(1, 2), lengths.astype(jnp.int32))
        if horizons is not None:
            own = jnp.maximum(horizons, jnp.arange(length)[None]).astype(jnp.int32)
            horizons = jnp.repeat(own, q.shape[2] // length, axis=1)
        parts += kernel.attend(Sight(spec, 0, length), wide_q, pools, horizons)

    peak = reduce(jnp.maximum, (part.peak for part in parts))
    shares = [jnp.exp(part.peak - peak) for part in parts]
    total = sum(share * part.total for share, part in zip(shares, parts, strict=True))
    mixed = (
        share[..., None] * part.values[..., :dim] for share, part in zip(shares, parts, strict=True)
    )
    return sum(mixed) / total[..., None]


def _own_key(spec: Attention, q: Array, k: Array, v: Array) -> Partial:
    """A single new token's attention to itself, which is too small for a launch."""
    key = jnp.concatenate([v, k], axis=-1) if q.shape[-1] > k.shape[-1] else k
    score = (q.astype(jnp.float32) * key.astype(jnp.float32)).sum(-1)
    if spec.softcap is not None:
        score = spec.softcap * jnp.tanh(score / spec.softcap)
    return Partial(score, jnp.ones_like(score), v.astype(jnp.float32))


def _padded(array: Array, axis: int, multiple: int) -> Array:
    widths = [(0, 0)] * array.ndim
    widths[axis] = 0, -array.shape[axis] % multiple
    return jnp.pad(array, widths)
