"""Softmax attention over the cache and the new tokens, with memory that is linear in length.

Keys are taken in a tile at a time, and the softmax is rescaled as they come. An accelerator does
that in a kernel from `flash/`. Without one, its tiles are as large as memory allows and their
number is fixed, so there is no data-dependent control flow. A CPU takes tiles that fit its caches,
and only as many as hold tokens.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from q7x2.models.mixers import flash_attention as flash
from q7x2.models.mixers.flash_keys import LOWEST, Partial, capped
from q7x2.models.pages import History, Keys
from q7x2.models.spec import Attention
from q7x2.quants.kernels import choice, verdicts
from q7x2.quants.kernels.verdicts import Trial, Verdict
from q7x2.quants.products.floats import Banded, banded_matmul, matmul
from q7x2.quants.products.matrix import Index

CPU_QUERIES, ACCELERATOR_QUERIES = 128, 512  # the new tokens in a tile
CPU_CACHED = 128, 512  # the least and most cached tokens in a tile
CPU_TILES = 8  # a full cache has this many, so that little of the last one is wasted
ACCELERATOR_SCORES = 1 << 27  # in a tile: 512 MB


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Queries:
    """A tile of queries. The heads that share a key head lie side by side, as its `rows`."""

    vectors: Array  # [B, kv_heads, rows, D]
    positions: Array  # [B or 1, rows]
    # This many of each vector's first entries are multiplied with the values.
    latent_dim: int = field(metadata={"static": True})
    ahead: Array | None = None  # [B, rows]: how many later tokens each one sees


def attend(
    spec: Attention,
    q: Array,
    k: Array,
    v: Array,
    history: History | None,
    sinks: Array | None,
    mask: Array,
    horizons: Array | None = None,
) -> Array:
    """Queries `[B, T, heads, D]` over cached keys and over `k`, `v` `[B, T, kv_heads, D]`.

    `mask` `[B, T]` is false at padding. Causal attention needs none, as padding comes last.
    `horizons` `[B, T]` is the index of the last token that each query sees, if not its own.

    In latent attention, queries are as wide as a value and a key together, and meet both in turn.
    """
    scaled = q * (spec.scale or q.shape[-1] ** -0.5)
    arguments = scaled, k, v, history, sinks, mask, horizons
    on_cpu, by_xla = (partial(_attend, spec, on_cpu=flag) for flag in (True, False))
    shapes = jax.eval_shape(lambda *same: same, scaled, k, history)

    def choose(platform: str) -> Callable[..., Array] | None:
        if not attention_verdict(platform, q.dtype).uses_kernel:
            return None
        kernel = flash.kernels(platform)
        return partial(_by_kernel, kernel, spec) if flash.suits(kernel, *shapes) else None

    on_accelerator = partial(choice.either, by_xla, choose) if q.dtype == jnp.bfloat16 else by_xla
    return lax.platform_dependent(*arguments, cpu=on_cpu, default=on_accelerator)


def attention_verdict(platform: str, dtype: Any) -> Verdict:
    """Which attention runs on a GPU or a TPU, for activations of `dtype`."""
    return verdicts.verdict(platform, "attention", dtype, flash.kernels, _trials)


def _by_kernel(
    kernel: ModuleType,
    spec: Attention,
    q: Array,
    k: Array,
    v: Array,
    history: History | None,
    sinks: Array | None,
    mask: Array,
    horizons: Array | None,
) -> Array:
    batch, length, heads, _ = q.shape
    by_head = q.reshape(batch, length, spec.kv_heads, -1, q.shape[-1]).swapaxes(1, 2)
    rows = lax.collapse(by_head, 2, 4)
    start = _start(rows[..., : v.shape[-1]], sinks)
    mixed = flash.flash(kernel, spec, start, rows, k, v, history, mask, horizons)
    by_token = mixed.reshape(batch, spec.kv_heads, length, -1).swapaxes(1, 2)
    return by_token.reshape(batch, length, heads, -1).astype(q.dtype)


def _trials(kernel: ModuleType) -> Iterator[Trial]:
    """A prefill and a decode step, after 700 cached tokens."""
    spec, random = Attention(heads=16, kv_heads=4, head_dim=128), np.random.default_rng(0)

    def draw(*shape: int) -> Array:
        return jax.device_put(random.standard_normal(shape, np.float32).astype(jnp.bfloat16))

    pools = {"k": draw(1, 4, 128, 1024).view(np.uint16), "v": draw(1, 4, 1024, 128).view(np.uint16)}
    history = History(pools, 0, None, jnp.array([700]), "bfloat16", 16, True, None, 1024, 1024)
    for length in (512, 1):
        q, k, v = draw(verdicts.REPEATS, 1, length, 16, 128) / 16, *draw(2, 1, length, 4, 128)
        arguments = q, k, v, history, None, jnp.ones((1, length), bool), None
        yield Trial(
            partial(_by_kernel, kernel, spec), partial(_attend, spec, on_cpu=False), arguments
        )


def _attend(
    spec: Attention,
    q: Array,
    k: Array,
    v: Array,
    history: History | None,
    sinks: Array | None,
    mask: Array,
    horizons: Array | None,
    on_cpu: bool,
) -> Array:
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
        if horizons is not None:
            own = horizons[:, jnp.minimum(queries.positions[0], length - 1)]
            queries = replace(queries, ahead=jnp.maximum(own - queries.positions, 0))
        state = _start(vectors[..., :dim], sinks)
        if history is not None:
            state = _add_history(spec, state, queries, history, on_cpu)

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

        if (not spec.causal or horizons is not None) and count > 1:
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


def _start(vectors: Array, sinks: Array | None) -> Partial:
    """Attention over no tokens. A sink is a key with a learned score and a value of zero."""
    *shape, _ = vectors.shape
    zeros = jnp.zeros(vectors.shape, jnp.float32)
    if sinks is None:
        return Partial(jnp.full(shape, LOWEST, jnp.float32), zeros[..., 0], zeros)
    by_head = sinks.reshape(1, shape[1], -1)
    peak = jnp.tile(by_head, (shape[0], 1, shape[2] // by_head.shape[2]))
    return Partial(peak, jnp.ones_like(peak), zeros)


def _add_history(
    spec: Attention, state: Partial, queries: _Queries, history: History, on_cpu: bool
) -> Partial:
    queries = replace(queries, positions=queries.positions + history.lengths[:, None])
    if on_cpu:
        return _add_used_tiles(spec, state, queries, history.for_reading())
    count = -(-history.most_used * state.peak.size // ACCELERATOR_SCORES)
    size = history.whole_pages(-(-history.most_used // count))

    def add(index: Index, state: Partial) -> Partial:
        return _add(spec, state, queries, history.tile(index, size), on_cpu)

    return add(0, state) if count == 1 else lax.fori_loop(0, count, add, state)


def _add_cpu_tiles(
    is_fixed: bool, spec: Attention, state: Partial, queries: _Queries, history: History
) -> Partial:
    """As many tiles as hold tokens or, if their number `is_fixed`, all that might."""
    least, most = CPU_CACHED
    size = history.whole_pages(min(max(history.capacity // CPU_TILES, least), most))
    count = -(-(history.most_used if is_fixed else history.used()) // size)

    def add(index: Index, state: Partial) -> Partial:
        return _add(spec, state, queries, history.tile(index, size), True)

    return lax.fori_loop(0, count, add, state)


_add_used_tiles = jax.custom_jvp(partial(_add_cpu_tiles, False), nondiff_argnums=(0,))


@_add_used_tiles.defjvp
def _add_every_tile(spec: Attention, at: tuple, change: tuple) -> tuple:
    """`jax.grad` cannot reverse a loop of unknown length."""
    return jax.jvp(partial(_add_cpu_tiles, True, spec), at, change)


def _add(spec: Attention, state: Partial, queries: _Queries, new: Keys, on_cpu: bool) -> Partial:
    """Take more keys into the softmax."""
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
    return Partial(
        peak, state.total * decay + weights.sum(-1), state.values * decay[..., None] + mixed
    )
