"""Arranging queries, keys and values for a kernel, and merging the parts that it gives."""

from functools import reduce
from operator import add
from types import ModuleType

import jax.numpy as jnp
from jax import Array, lax

from q7x2.models.mixers.flash_keys import TILE, Partial, Pools, Sight, capped
from q7x2.models.pages import History
from q7x2.models.spec import Attention


def kernels(platform: str) -> ModuleType:
    if platform == "tpu":
        from q7x2.models.mixers import flash_tpu as tpu

        return tpu
    from q7x2.models.mixers import flash_gpu as gpu

    return gpu


def suits(kernel: ModuleType, q: Array, k: Array, history: History | None) -> bool:
    """A decode step has few scores to store, so it is not worth a copy of the cache."""
    is_in_place = history is not None and _reads_in_place(kernel, q, k, history)
    return q.shape[-1] <= kernel.WIDEST and (q.shape[1] > 1 or is_in_place)


def _reads_in_place(kernel: ModuleType, q: Array, k: Array, history: History) -> bool:
    """Whether the kernel can take the cache's own buffers. Otherwise it gets a layer's copy."""
    is_whole = history.capacity % TILE == 0 and q.shape[-1] % kernel.SIZE == 0
    is_plain = history.is_in_order and history.storage == q.dtype.name
    return is_whole and is_plain and q.shape[-1] == k.shape[-1] == history.pools["v"].shape[-1]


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
    is_latent, wide_q = q.shape[-1] > k.shape[-1], _padded(q, -1, kernel.SIZE)

    def copied(keys: Array, values: Array, lengths: Array) -> Pools:
        """From `[B, H, D, S]` and `[B, H, S, D]`."""
        if is_latent:  # a latent is the first part of its key too
            keys = jnp.concatenate([values.mT, keys], axis=2)
        keys = _padded(_padded(keys.astype(q.dtype), 2, kernel.SIZE), 3, TILE)
        values = _padded(_padded(values.astype(q.dtype), 3, kernel.SIZE), 2, TILE)
        side_by_side = lax.collapse(jnp.moveaxis(keys, 0, 2), 2)[None]
        zero = jnp.zeros(1, jnp.int32)
        return Pools(
            side_by_side, lax.collapse(values.swapaxes(0, 1), 1, 3)[None], zero, zero, lengths
        )

    if history is not None:
        if _reads_in_place(kernel, q, k, history):
            size, first_row = (
                history.capacity,
                0 if history.first_row is None else history.first_row,
            )
            stored = {name: pool.view(q.dtype) for name, pool in history.pools.items()}
            layer, row = (jnp.int32(each)[None] for each in (history.layer_index, first_row))
            pools = Pools(stored["k"], stored["v"], layer, row, history.lengths)
        else:
            keys, values, _ = history.tile(0, size := history.whole_pages(history.most_used))
            pools = copied(keys.read(0, k.shape[-1]), values.read(0, size), history.lengths)
        sight = Sight(spec, size + -size % TILE, history.most_used, history.capacity)
        parts += kernel.attend(sight, wide_q, pools, None)

    if length == 1:
        parts.append(_own_key(spec, q, k.swapaxes(1, 2), v.swapaxes(1, 2)))
    else:
        # A row of nothing but padding sees its first key, to avoid NaN.
        lengths = jnp.full(batch, length) if spec.causal else mask.sum(1).clip(1)
        pools = copied(k.transpose(0, 2, 3, 1), v.swapaxes(1, 2), lengths.astype(jnp.int32))
        if horizons is not None:
            own = jnp.maximum(horizons, jnp.arange(length)[None]).astype(jnp.int32)
            horizons = jnp.repeat(own, q.shape[2] // length, axis=1)
        sight = Sight(spec, length + -length % TILE, length)
        parts += kernel.attend(sight, wide_q, pools, horizons)
    return _merged([part._replace(values=part.values[..., :dim]) for part in parts])


def _merged(parts: list[Partial]) -> Array:
    """Elementwise, so that XLA fuses it into whatever reads the result."""
    peak = reduce(jnp.maximum, (part.peak for part in parts))
    shares = [(jnp.exp(part.peak - peak), part) for part in parts]
    total = reduce(add, (share * part.total for share, part in shares))
    return (
        reduce(add, (share[..., None] * part.values for share, part in shares)) / total[..., None]
    )


def _own_key(spec: Attention, q: Array, k: Array, v: Array) -> Partial:
    """A single new token's attention to itself, which is too small for a kernel."""
    score = capped(spec, (q.astype(jnp.float32) * k.astype(jnp.float32)).sum(-1))
    return Partial(score, jnp.ones_like(score), v.astype(jnp.float32))


def _padded(array: Array, axis: int, multiple: int) -> Array:
    widths = [(0, 0)] * array.ndim
    widths[axis] = 0, -array.shape[axis] % multiple
    return jnp.pad(array, widths)
