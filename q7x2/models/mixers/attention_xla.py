"""Softmax attention over the KV cache and the new tokens, in plain JAX.

`tiled_attention` is an online softmax over tiles of keys, so its memory is linear in length. An
accelerator's tiles are as large as memory allows and their number is fixed, so there is no
data-dependent control flow. A CPU takes tiles that fit its caches, and only those that hold tokens.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.tree import static

from q7x2.models.pages import Keys, PagedKV
from q7x2.models.spec import Attention
from q7x2.quants.products.floats import Banded, banded_matmul, matmul
from q7x2.quants.products.matrix import Index

CPU_QUERIES, ACCELERATOR_QUERIES = 128, 512  # the new tokens in a tile
CPU_CACHED = 128, 512  # the least and most cached tokens in a tile
CPU_TILES = 8  # a full cache has this many, so that little of the last one is wasted
ACCELERATOR_SCORES = 1 << 27  # in a tile: 512 MB
LOWEST = float(jnp.finfo(jnp.float32).min)  # finite, so that a row with no key gives no NaN


class Context(NamedTuple):
    """What queries attend to."""

    k: Array  # [B, T, kv_heads, D]: the new tokens' keys
    v: Array
    past: PagedKV | None
    sinks: Array | None  # [heads]
    mask: Array  # [B, T], false at padding. Causal attention needs none, as padding comes last
    group_ends: Array | None = None  # [B, T]: the last token that each query sees, if not itself


class Partial(NamedTuple):
    """An online softmax's running max and sum `[B, H, rows]`, and its output before dividing."""

    peak: Array
    total: Array
    values: Array  # [B, H, rows, D]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Queries:
    """A tile of queries. The heads that share a key head lie side by side, as its `rows`."""

    vectors: Array  # [B, kv_heads, rows, D]
    positions: Array  # [B or 1, rows]
    latent_dim: int = static()  # this many of each vector's first entries multiply the values
    ahead: Array | None = None  # [B, rows]: how many later tokens each one sees


def tiled_attention(spec: Attention, q: Array, context: Context, on_cpu: bool) -> Array:
    """Attention for queries `[B, T, heads, D]` that are scaled already."""
    k, v, past, sinks, mask, group_ends = context
    (batch, length, heads, _), dim = q.shape, v.shape[-1]
    size = min(length, CPU_QUERIES if on_cpu else ACCELERATOR_QUERIES)
    count, group, offsets = -(-length // size), heads // spec.kv_heads, jnp.arange(size)[None]
    # How many tiles a query can see: its own, and those before it that its window reaches.
    reach = min(count, 1 + -(-((spec.window or length) - 1) // size))

    def tiles(x: Array) -> Array:
        """-> `[count, B, kv_heads, size * heads of each, D]`"""
        x = jnp.pad(x, ((0, 0), (0, count * size - length), (0, 0), (0, 0)))
        x = x.reshape(batch, count, size, spec.kv_heads, -1, x.shape[-1])
        return x.transpose(1, 0, 3, 2, 4, 5).reshape(count, batch, spec.kv_heads, -1, x.shape[-1])

    vectors, keys, values = tiles(q), tiles(k).mT, tiles(v)

    def one_tile(index: Index, vectors: Array) -> Array:
        positions = index * size + jnp.repeat(offsets, group, axis=1)
        queries = _Queries(vectors, positions, q.shape[-1] - k.shape[-1])
        if group_ends is not None:
            ends = group_ends[:, jnp.minimum(positions[0], length - 1)]
            queries = replace(queries, ahead=jnp.maximum(ends - positions, 0))
        state = initial_state(vectors[..., :dim], sinks)
        if past is not None:
            state = _add_past(spec, state, queries, past, on_cpu)

        def add(state: Partial, at: Index) -> Partial:
            tile = jnp.maximum(at, 0)  # a tile before the first has negative positions
            positions = at * size + offsets
            if not spec.causal:  # a row of nothing but padding sees its first key, to avoid NaN
                positions = jnp.where(positions < mask.sum(1, keepdims=True).clip(1), positions, -1)
            new = Keys(Banded.of(keys[tile]), Banded.of(values[tile]), positions)
            return _add(spec, state, queries, new, on_cpu)

        def add_earlier(state: Partial, at: Array) -> tuple[Partial, None]:
            if on_cpu:
                return lax.cond(at >= 0, add, lambda state, _: state, state, at), None
            return add(state, at), None

        if not spec.causal and 2 * reach - 1 < count:  # a window to both sides
            first = jnp.clip(index + 1 - reach, 0, count + 1 - 2 * reach)
            state = lax.fori_loop(0, 2 * reach - 1, lambda at, state: add(state, first + at), state)
        elif (not spec.causal or group_ends is not None) and count > 1:
            state = lax.fori_loop(0, count, lambda at, state: add(state, at), state)
        elif reach == 1:
            state = add(state, index)
        else:
            state, _ = lax.scan(add_earlier, state, index + jnp.arange(1 - reach, 1))
        return state.values / state.total[..., None]

    if count == 1:
        result = one_tile(0, vectors[0])[None]
    else:
        tile = jax.checkpoint(lambda pair: one_tile(*pair), prevent_cse=False)
        result = lax.map(tile, (jnp.arange(count), vectors))
    result = result.reshape(count, batch, spec.kv_heads, size, group, dim)
    result = result.transpose(1, 0, 3, 2, 4, 5).reshape(batch, count * size, heads, dim)
    return result[:, :length].astype(q.dtype)


def initial_state(vectors: Array, sinks: Array | None) -> Partial:
    """Attention over no tokens. A sink is a key with a learned score and a value of zero."""
    *shape, _ = vectors.shape
    zeros = jnp.zeros(vectors.shape, jnp.float32)
    if sinks is None:
        return Partial(jnp.full(shape, LOWEST, jnp.float32), zeros[..., 0], zeros)
    by_head = sinks.reshape(1, shape[1], -1)
    peak = jnp.tile(by_head, (shape[0], 1, shape[2] // by_head.shape[2]))
    return Partial(peak, jnp.ones_like(peak), zeros)


def _add_past(
    spec: Attention, state: Partial, queries: _Queries, past: PagedKV, on_cpu: bool
) -> Partial:
    queries = replace(queries, positions=queries.positions + past.lengths[:, None])
    if on_cpu and past.has_large_pages and not past.is_contiguous:
        return _add_by_row(spec, state, queries, past)
    if on_cpu:
        past = replace(past, table=None) if past.is_contiguous else past  # `tile` does not use it
        return _add_used_tiles(spec, state, queries, past)
    count = -(-past.most_used * state.peak.size // ACCELERATOR_SCORES)
    size = past.whole_pages(-(-past.most_used // count))

    def add(index: Index, state: Partial) -> Partial:
        return _add(spec, state, queries, past.tile(index, size), on_cpu)

    return add(0, state) if count == 1 else lax.fori_loop(0, count, add, state)


def _add_by_row(spec: Attention, state: Partial, queries: _Queries, past: PagedKV) -> Partial:
    """Each row reads its own pages in place, so a long row costs the short ones nothing."""

    def one_row(row: tuple) -> Partial:
        state, queries, table, lengths = jax.tree.map(lambda leaf: leaf[None], row)
        added = _add_used_tiles(spec, state, queries, replace(past, table=table, lengths=lengths))
        return jax.tree.map(lambda leaf: leaf[0], added)

    return lax.map(one_row, (state, queries, past.table, past.lengths))


def _add_cpu_tiles(
    is_fixed: bool, spec: Attention, state: Partial, queries: _Queries, past: PagedKV
) -> Partial:
    """As many tiles as hold tokens or, if their number `is_fixed`, all that might."""
    least, most = CPU_CACHED
    size = past.whole_pages(min(max(past.capacity // CPU_TILES, least), most))
    size = past.page_size if past.has_large_pages and not past.is_contiguous else size
    count = -(-(past.most_used if is_fixed else past.used()) // size)

    def add(index: Index, state: Partial) -> Partial:
        return _add(spec, state, queries, past.tile(index, size), True)

    return lax.fori_loop(0, count, add, state)


_add_used_tiles = jax.custom_jvp(partial(_add_cpu_tiles, False), nondiff_argnums=(0,))


@_add_used_tiles.defjvp
def _add_every_tile(spec: Attention, at: tuple, change: tuple) -> tuple:
    """`jax.grad` cannot reverse a loop of unknown length."""
    return jax.jvp(partial(_add_cpu_tiles, True, spec), at, change)


def _add(spec: Attention, state: Partial, queries: _Queries, new: Keys, on_cpu: bool) -> Partial:
    """One step of the online softmax."""
    distance = queries.positions[:, None, :, None] - new.positions[:, None, None, :]
    if not spec.causal:
        distance = jnp.abs(distance)
    ahead = 0 if queries.ahead is None else queries.ahead[:, None, :, None]
    is_visible = (distance >= -ahead) & (new.positions >= 0)[:, None, None, :]
    if spec.window is not None:
        is_visible &= distance < spec.window
    scores = banded_matmul(queries.vectors[..., queries.latent_dim :], new.keys, on_cpu)
    if queries.latent_dim:
        latents = new.values.read(0, scores.shape[-1])
        scores += matmul(queries.vectors[..., : queries.latent_dim], latents.mT)
    scores = jnp.where(is_visible, capped(spec, scores), -jnp.inf)
    peak = lax.stop_gradient(jnp.maximum(state.peak, scores.max(-1)))
    weights, decay = jnp.exp(scores - peak[..., None]), jnp.exp(state.peak - peak)
    mixed = banded_matmul(weights.astype(queries.vectors.dtype), new.values, on_cpu)
    total = state.total * decay + weights.sum(-1)
    return Partial(peak, total, state.values * decay[..., None] + mixed)


def capped(spec: Attention, scores: Array) -> Array:
    return scores if spec.softcap is None else spec.softcap * jnp.tanh(scores / spec.softcap)


def probabilities(spec: Attention, q: Array, context: Context) -> tuple[Array, Array]:
    """For taps and edits: all of float32 `[B, T, heads, S]`, and the values `[B, S, kv_heads, D]`.

    Column `s` is the token at position `s`. `S` is `T` or, with a cache, the most that a row holds.
    """
    k, v, past, sinks, mask, group_ends = context
    batch, length, heads, dim = q.shape
    starts = jnp.zeros((batch, 1), jnp.int32) if past is None else past.lengths[:, None]
    keys, values, is_held = k.astype(jnp.float32), v.astype(jnp.float32), mask
    if past is not None:
        keys, values, is_held = _after_past(keys, values, mask, past)
    # Padding and unused slots may hold NaN, which even a weight of zero would pass on.
    keys, values = (jnp.where(is_held[..., None, None], each, 0) for each in (keys, values))
    if dim > keys.shape[-1]:  # latent attention
        keys = jnp.concatenate([values, keys], axis=-1)

    grouped = q.astype(jnp.float32).reshape(batch, length, spec.kv_heads, -1, dim)
    scores = jnp.einsum("btkgd,bskd->btkgs", grouped, keys, precision="highest")
    scores = capped(spec, scores.reshape(batch, length, heads, -1) * (spec.scale or dim**-0.5))

    own, columns = jnp.arange(length)[None], jnp.arange(keys.shape[1])[None, None]
    distance = (starts + own)[..., None] - columns
    ahead = 0 if group_ends is None else jnp.maximum(group_ends - own, 0)[..., None]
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


def mixed_values(weights: Array, values: Array) -> Array:
    """Each head's mix of the values, `[B, T, heads, D]`."""
    batch, length, heads, span = weights.shape
    grouped = weights.reshape(batch, length, values.shape[2], -1, span)
    result = jnp.einsum("btkgs,bskd->btkgd", grouped, values, precision="highest")
    return result.reshape(batch, length, heads, -1)


def _after_past(k: Array, v: Array, mask: Array, past: PagedKV) -> tuple[Array, Array, Array]:
    """Cached and new keys and values by position, `[B, S, kv_heads, D]`, and where there is one."""
    cached, capacity = past.tile(0, past.capacity), past.capacity
    columns = jnp.arange(past.span)
    offsets = columns[None] - past.lengths[:, None]  # among the new tokens

    def joined(old: Array, new: Array) -> Array:
        new = jnp.take_along_axis(new, offsets.clip(0)[..., None, None], axis=1, mode="clip")
        old = old[:, columns % capacity].astype(new.dtype)
        return jnp.where(offsets[..., None, None] < 0, old, new)

    keys = joined(cached.keys.read(0, k.shape[-1]).transpose(0, 3, 1, 2), k)
    values = joined(cached.values.read(0, capacity).transpose(0, 2, 1, 3), v)
    return keys, values, (offsets >= -capacity) & (offsets < mask.sum(1, keepdims=True))
