"""Flash attention: whether a kernel applies, laying out its operands, and merging its results."""

from collections.abc import Callable, Iterator
from functools import partial, reduce
from operator import add
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from q7x2 import xla
from q7x2.models.mixers.attention_xla import (
    Context,
    Partial,
    capped,
    initial_state,
    tiled_attention,
)
from q7x2.models.mixers.flash_keys import KeyMask, Pools
from q7x2.models.pages import LARGE_PAGE, PagedKV
from q7x2.models.spec import Attention
from q7x2.quants.kernels import verdicts
from q7x2.quants.kernels.verdicts import Trial, Verdict


def attention_verdict(platform: str, dtype: Any) -> Verdict:
    """Which attention runs on a GPU or a TPU, for activations of `dtype`."""
    return verdicts.verdict(platform, "attention", dtype, _kernels, _trials)


def flash_for(spec: Attention, q: Array, context: Context, platform: str) -> Callable | None:
    """The platform's flash attention, if it suits arguments of these shapes."""
    if not attention_verdict(platform, q.dtype).uses_kernel:
        return None
    kernel = _kernels(platform)
    # A decode step has few scores to store, so it is not worth a copy of the cache.
    is_worthwhile = q.shape[1] > 1 or _reads_in_place(kernel, q, context)
    return partial(_flash, kernel, spec) if q.shape[-1] <= kernel.WIDEST and is_worthwhile else None


def _kernels(platform: str) -> ModuleType:
    if platform == "tpu":
        from q7x2.models.mixers import flash_tpu

        return flash_tpu
    from q7x2.models.mixers import flash_gpu

    return flash_gpu


def _trials(kernel: ModuleType) -> Iterator[Trial]:
    """A prefill and a decode step, after 700 cached tokens."""
    spec, random = Attention(heads=16, kv_heads=4, head_dim=128), np.random.default_rng(0)

    def draw(*shape: int) -> Array:
        return jax.device_put(random.standard_normal(shape, np.float32).astype(jnp.bfloat16))

    pools = {"k": draw(1, 4, 128, 1024).view(np.uint16), "v": draw(1, 4, 1024, 128).view(np.uint16)}
    past = PagedKV(pools, 0, None, jnp.array([700]), "bfloat16", 16, True, None, 1024, 1024)
    for length in (512, 1):
        q, k, v = draw(verdicts.REPEATS, 1, length, 16, 128) / 16, *draw(2, 1, length, 4, 128)
        context = Context(k, v, past, None, jnp.ones((1, length), bool))
        by_xla = partial(tiled_attention, spec, on_cpu=False)
        yield Trial(partial(_flash, kernel, spec), by_xla, (q, context))


def _reads_in_place(kernel: ModuleType, q: Array, context: Context) -> bool:
    """Whether the kernel can take the cache's own buffers. Otherwise it gets a layer's copy."""
    if (past := context.past) is None:
        return False
    is_whole = _page_size(past) % LARGE_PAGE == 0 and q.shape[-1] % kernel.SIZE == 0
    is_plain = past.storage == q.dtype.name
    return is_whole and is_plain and q.shape[-1] == context.k.shape[-1] == past.pools["v"].shape[-1]


def _page_size(past: PagedKV) -> int:
    return past.capacity if past.is_contiguous else past.page_size


def _in_place(past: PagedKV) -> Pools:
    if past.is_contiguous:
        table = jnp.arange(len(past.lengths)) + (0 if past.first_row is None else past.first_row)
    else:  # a TPU fetches a tile even for an empty row
        table = past.table.clip(0).ravel()
    keys, values = (past.pools[name].view(past.storage) for name in "kv")
    return Pools(keys, values, jnp.int32(past.layer_index)[None], jnp.int32(table), past.lengths)


def _flash(kernel: ModuleType, spec: Attention, q: Array, context: Context) -> Array:
    """`tiled_attention` by one kernel call for the cache, and one for the new tokens."""
    k, v, past, sinks, mask, group_ends = context
    (batch, length, heads, _), dim = q.shape, v.shape[-1]
    by_head = q.reshape(batch, length, spec.kv_heads, -1, q.shape[-1]).swapaxes(1, 2)
    q = lax.collapse(by_head, 2, 4)  # [B, kv_heads, rows, D]
    parts = [initial_state(q[..., :dim], sinks)]
    is_latent, wide_q = q.shape[-1] > k.shape[-1], xla.padded(q, *[1] * (q.ndim - 1), kernel.SIZE)

    def copied(keys: Array, values: Array, lengths: Array) -> Pools:
        """From `[B, H, D, S]` and `[B, H, S, D]`."""
        if is_latent:  # a latent is the first part of its key too
            keys = jnp.concatenate([values.mT, keys], axis=2)
        keys = xla.padded(keys.astype(q.dtype), 1, 1, kernel.SIZE, LARGE_PAGE)
        values = xla.padded(values.astype(q.dtype), 1, 1, LARGE_PAGE, kernel.SIZE)
        keys, zero = lax.collapse(jnp.moveaxis(keys, 0, 2), 2)[None], jnp.zeros(1, jnp.int32)
        values = lax.collapse(values.swapaxes(0, 1), 1, 3)[None]
        return Pools(keys, values, zero, jnp.arange(batch, dtype=jnp.int32), lengths)

    if past is not None:
        if _reads_in_place(kernel, q, context):
            size, pools = _page_size(past), _in_place(past)
        else:
            keys, values, _ = past.tile(0, size := past.whole_pages(past.most_used))
            pools = copied(keys.read(0, k.shape[-1]), values.read(0, size), past.lengths)
        key_mask = KeyMask(spec, size + -size % LARGE_PAGE, past.most_used, past.capacity)
        parts += kernel.attend(key_mask, wide_q, pools, None)

    if length == 1:
        parts.append(_own_key(spec, q, k.swapaxes(1, 2), v.swapaxes(1, 2)))
    else:
        # A row of nothing but padding sees its first key, to avoid NaN.
        lengths = jnp.full(batch, length) if spec.causal else mask.sum(1).clip(1)
        pools = copied(k.transpose(0, 2, 3, 1), v.swapaxes(1, 2), lengths.astype(jnp.int32))
        if group_ends is not None:
            own = jnp.maximum(group_ends, jnp.arange(length)[None]).astype(jnp.int32)
            group_ends = jnp.repeat(own, q.shape[2] // length, axis=1)
        key_mask = KeyMask(spec, length + -length % LARGE_PAGE, length)
        parts += kernel.attend(key_mask, wide_q, pools, group_ends)
    mixed = _merged([part._replace(values=part.values[..., :dim]) for part in parts])
    by_token = mixed.reshape(batch, spec.kv_heads, length, -1).swapaxes(1, 2)
    return by_token.reshape(batch, length, heads, -1).astype(q.dtype)


def _merged(parts: list[Partial]) -> Array:
    """Elementwise, so that XLA fuses it into whatever reads the result."""
    peak = reduce(jnp.maximum, (part.peak for part in parts))
    scaled = [(jnp.exp(part.peak - peak), part) for part in parts]
    total = reduce(add, (scale * part.total for scale, part in scaled))
    values = reduce(add, (scale[..., None] * part.values for scale, part in scaled))
    return values / total[..., None]


def _own_key(spec: Attention, q: Array, k: Array, v: Array) -> Partial:
    """A single new token's attention to itself, which is too small for a kernel."""
    score = capped(spec, (q.astype(jnp.float32) * k.astype(jnp.float32)).sum(-1))
    return Partial(score, jnp.ones_like(score), v.astype(jnp.float32))
