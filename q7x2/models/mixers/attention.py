"""Softmax attention: projections, norms and RoPE around `attend`, and a paged KV cache.

The store has two pools, "k" and "v", which `pages.py` lays out. Rows find their pages through the
cache's block table. With a sliding window shorter than the cache, each row instead owns just enough
pages for the window, and reuses them as a ring buffer.

On a mesh, each device holds the pools of its own KV heads, and attends with their queries.
"""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from q7x2.errors import ArgumentError
from q7x2.models.layers.rope import rotate
from q7x2.models.layers.scope import Scope
from q7x2.models.mixer_specs import Pool
from q7x2.models.mixers.attention_xla import Context, mixed_values, probabilities, tiled_attention
from q7x2.models.mixers.base import Mixer, MixerInputs, copy_block
from q7x2.models.mixers.flash_attention import flash_for
from q7x2.models.pages import PagedKV, Paging, Store, by_page, empty_pool, token_axis
from q7x2.models.spec import Attention, LatentAttention, Sharpening
from q7x2.models.weights.sharding import batch_axes, head_axes, per_device
from q7x2.quants.kernels import choice
from q7x2.quants.products.matrix import Index

_QUERIES, _KEYS, _PROBABILITIES = "attention.queries", "attention.keys", "attention.probabilities"
_NO_SCORE = -1e30


class AttentionMixer(Mixer):
    spec: Attention

    def mix(self, scope: Scope, x: Array, inputs: MixerInputs) -> tuple[Array, Store]:
        spec = self.spec

        def prepared(heads: Array, norm_name: str) -> Array:
            if spec.qk_norm:
                heads = scope.norm(heads, norm_name)
            if spec.rope is None or inputs.rotation is None:
                return heads
            return rotate(heads, spec.rope, inputs.rotation)

        projected = scope.project(x, *spec._input_projections())
        q, *rest = projected[spec.separate_gate :]
        if spec.fused:
            ends = [spec.heads * spec.head_dim, (spec.heads + spec.kv_heads) * spec.head_dim]
            q, *rest = jnp.split(q, ends, axis=-1)
        q = q.reshape(*x.shape[:2], spec.heads, -1)
        q, gate = prepared(q[..., : spec.head_dim], "attn_q_norm"), q[..., spec.head_dim :]
        q = _with_temperature(scope.offer(_QUERIES, q), spec.sharpening, inputs.past)
        new = inputs.shared_kv
        if new is None:
            # With `value_is_key`, the first and the last are the same array.
            k, v = (part.reshape(*x.shape[:2], spec.kv_heads, -1) for part in (rest[0], rest[-1]))
            new = {
                "k": scope.offer(_KEYS, prepared(k, "attn_k_norm")),
                "v": scope.norm(v, None) if spec.value_norm else v,
            }
        mixed, new = self._attention(scope, q, new, inputs, x, None)
        if spec.gated:
            mixed *= jax.nn.sigmoid(gate)
        if spec.separate_gate:
            mixed *= jax.nn.sigmoid(projected[0]).reshape(mixed.shape)
        (output,) = scope.project(mixed.reshape(*x.shape[:2], -1), "attn_output")
        return output, new if inputs.shared_kv is None else {}

    def empty_store(self, layers: int, cache: Paging) -> Store:
        if not self.spec.causal:
            raise ArgumentError("Bidirectional attention sees whole sequences, so it has no cache.")
        slots = (len(cache.lengths) * self._ring_pages(cache) or cache.pages) * cache.page_size
        return {
            name: empty_pool(name, cache.dtype, layers, heads, dim, slots)
            for name, _, (heads, dim) in self._pools(cache.dtype)
        }

    def store_spec(self, mesh: Mesh) -> P:
        return P(None, head_axes(mesh, self.spec.kv_heads))

    def view(self, store: Store, layer_index: Index, cache: Paging) -> PagedKV:
        return PagedKV(
            store,
            layer_index,
            table := self._table(cache),
            cache.lengths,
            cache.dtype,
            cache.page_size,
            is_contiguous=cache._rows is None if self._ring_pages(cache) else cache._is_contiguous,
            most_tokens=cache._most_tokens,
            capacity=table.shape[1] * cache.page_size,
            span=cache.block_table.shape[1] * cache.page_size,
        )

    def updated(self, store: Store, entries: Store, counts: Array, cache: Paging) -> Store:
        if not store:
            return {}
        past, append = self.view(store, 0, cache), PagedKV.appended
        if (mesh := cache._mesh) is not None:
            heads = head_axes(mesh, self.spec.kv_heads)
            specs = past.partition_specs((), heads), P(None, None, None, heads), P()
            append = per_device(append, mesh, specs, self.store_spec(mesh))
        return append(past, entries, counts)

    def forked(self, store: Store, rows: Array, last_pages: Array, cache: Paging) -> Store:
        ring_pages = self._ring_pages(cache)
        blocks, size = (rows, ring_pages) if ring_pages else (last_pages, 1)
        return {
            name: copy_block(pool, blocks, token_axis(name, cache.dtype), size * cache.page_size)
            for name, pool in store.items()
        }

    def truncation_limit(self, cache: Paging) -> float:
        """A ring that has wrapped around has overwritten its earliest tokens."""
        return self._ring_pages(cache) * cache.page_size or math.inf

    def written(self, key: str, array: np.ndarray, at: np.ndarray, cache: Paging) -> np.ndarray:
        """Whole pages: `[kv_heads, pages, page_size, stored head]`."""
        row_pages = np.asarray(self._table(cache))[0]
        wanted = row_pages[np.unique(at // cache.page_size % len(row_pages))]
        return by_page(key, array, cache.dtype, cache.page_size)[:, wanted]

    def _attention(
        self, scope: Scope, q: Array, new: Store, inputs: MixerInputs, x: Array, bottleneck: Any
    ) -> tuple[Array, Store]:
        """The heads' outputs, and the cache's new entries. The last two are for an indexer."""
        return self._attended(scope, q, new, inputs), new

    def _attended(self, scope: Scope, q: Array, new: Store, inputs: MixerInputs) -> Array:
        """`attend`, which never forms the probabilities. They are computed apart if asked for."""
        spec, past, mesh = self.spec, inputs.past, scope.stack.mesh
        # New keys are rounded as the cache will round them, so results do not depend on chunking.
        k, v = (new[name] if past is None else past.rounded(new[name]) for name in "kv")
        sinks = scope.array("attn_sinks.weight") if spec.sinks else None
        if sinks is None and spec.window and not spec.causal:
            # Padding may have no token in its window. A sink of no weight gives it zeros, not NaN.
            sinks = jnp.full(spec.heads, _NO_SCORE, jnp.float32)
        context = Context(k, v, past, sinks, scope.mask, inputs.group_ends if spec.window else None)
        if scope.is_tapped(_PROBABILITIES) or scope.is_edited(_PROBABILITIES):
            weights, values = probabilities(spec, q, context)
            weights = scope.offer(_PROBABILITIES, weights)
            if scope.is_edited(_PROBABILITIES):
                return mixed_values(weights, values).astype(q.dtype)
        return attend(spec, q, context) if mesh is None else _attend_on_mesh(mesh, spec, q, context)

    def _pools(self, storage: str) -> list[Pool]:
        return self.spec._pools(storage)

    def _ring_pages(self, cache: Paging) -> int:
        """The pages in each row's ring, or 0 if the layer uses the block table."""
        needed = -(-(self.spec.window or 0) // cache.page_size)
        return needed if needed < cache._most_pages else 0

    def _table(self, cache: Paging) -> Array:
        """The pages of each row, `[B, pages of a row]`."""
        if not (ring_pages := self._ring_pages(cache)):
            return cache.block_table
        rows = jnp.arange(len(cache.lengths)) if cache._rows is None else cache._rows
        return rows[:, None] * ring_pages + jnp.arange(ring_pages)[None]


class LatentAttentionMixer(AttentionMixer):
    """DeepSeek-V3's multi-head latent attention, with its up-projections absorbed.

    A head's key is `K @ latent` and its value `V @ latent`, but neither is ever formed: `K`
    multiplies the query, and `V` the attention's output. RoPE does not commute with `K`, so each
    key also has a short rotated part, which all heads share. What remains is `spec`, attention with
    one KV head, whose pool "v" holds the latents and "k" the rotated parts.
    """

    def __init__(self, spec: LatentAttention) -> None:
        scale = spec.scale or spec.key_dim**-0.5
        super().__init__(Attention(spec.heads, 1, spec.rank, spec.rope, scale))
        self.latent_spec = spec

    def mix(self, scope: Scope, x: Array, inputs: MixerInputs) -> tuple[Array, Store]:
        spec, tables = self.latent_spec, inputs.rotation
        normed, bottleneck = replace(scope, norm_eps=spec.norm_eps).norm, None

        def rotated(part: Array, tap: str) -> Array:
            if spec.rope is None or tables is None:
                return part
            return scope.offer(tap, rotate(part, spec.rope, tables))

        kv, q = scope.project(x, *spec._input_projections())
        latent, position_key = jnp.split(kv[:, :, None], [spec.rank], axis=-1)
        new = {"k": rotated(position_key, _KEYS), "v": normed(latent, "attn_kv_a_norm")}

        if spec.query_rank:
            bottleneck = normed(q, "attn_q_a_norm")
            (q,) = scope.project(bottleneck, "attn_q_b")
        q = q.reshape(*x.shape[:2], spec.heads, spec.key_dim)
        content_query, position_query = jnp.split(q, [spec.unrotated_dim], axis=-1)
        latent_query = scope.project_heads(content_query, "attn_k_b")
        q = jnp.concatenate([latent_query, rotated(position_query, _QUERIES)], axis=-1)
        q = _with_temperature(q, spec.sharpening, inputs.past)

        mixed, new = self._attention(scope, q, new, inputs, x, bottleneck)
        mixed = scope.project_heads(mixed, "attn_v_b")
        (output,) = scope.project(mixed.reshape(*x.shape[:2], -1), "attn_output")
        return output, new

    def _pools(self, storage: str) -> list[Pool]:
        return self.latent_spec._pools(storage)


def attend(spec: Attention, q: Array, context: Context) -> Array:
    """Attention for queries `[B, T, heads, D]`, by a flash kernel where one applies.

    In latent attention, queries are as wide as a value and a key together, and meet both in turn.
    """
    scaled = q * (spec.scale or q.shape[-1] ** -0.5)
    on_cpu, by_xla = (partial(tiled_attention, spec, on_cpu=flag) for flag in (True, False))
    choose = partial(flash_for, spec, *jax.eval_shape(lambda *same: same, scaled, context))
    on_accelerator = partial(choice.either, by_xla, choose) if q.dtype == jnp.bfloat16 else by_xla
    return lax.platform_dependent(scaled, context, cpu=on_cpu, default=on_accelerator)


def _attend_on_mesh(mesh: Mesh, spec: Attention, q: Array, context: Context) -> Array:
    """`attend` on each device, for its own heads and rows. No device reads another's cache."""
    rows, heads = batch_axes(mesh, len(q)), head_axes(mesh, spec.kv_heads)

    def on_device(q: Array, context: Context) -> Array:
        if context.past is not None and rows:
            first_row = lax.axis_index(rows) * len(q)
            context = context._replace(past=replace(context.past, first_row=first_row))
        return attend(replace(spec, heads=q.shape[2], kv_heads=context.k.shape[2]), q, context)

    vectors, sinks, tokens = P(rows, None, heads), P(heads), P(rows)
    past = None if context.past is None else context.past.partition_specs(rows, heads)
    specs = Context._make((vectors, vectors, past, sinks, tokens, tokens))
    return per_device(on_device, mesh, (vectors, specs), vectors)(q, context)


def _with_temperature(q: Array, temperature: Sharpening | None, past: PagedKV | None) -> Array:
    """The queries `[B, T, heads, D]` of the tokens that follow `past`, scaled by position."""
    if temperature is None:
        return q
    positions = jnp.arange(q.shape[1])[None] + (0 if past is None else past.lengths[:, None])
    steps = (positions // temperature.period).astype(jnp.float32)
    return (q * (1 + temperature.strength * jnp.log1p(steps))[..., None, None]).astype(q.dtype)
