"""Softmax attention: projections, norms and rotations around `attend`, and a cache of pages.

The store has two pools, "k" and "v", which `cache/pages.py` lays out. Rows find their pages through
the cache's block table. With a sliding window shorter than the cache, each row instead owns just
enough pages for the window, and reuses them as a ring.

On a mesh, each device holds the pools of its own KV heads, and attends with their queries.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from q7x2.deferred import deferred, jax, jnp
from q7x2.errors import ArgumentError
from q7x2.io.display import counted, phrases
from q7x2.models.layers.rope import Rope, describe_rope, rotate
from q7x2.models.mixers.base import Mixer, MixerInputs, copy_block
from q7x2.models.weights.tensor_spec import TensorSpec, TensorSpecs, norm, projection
from q7x2.models.weights.wiring import Link, Wiring
from q7x2.quants.formats import table

if TYPE_CHECKING:
    from jax import Array
    from jax.sharding import Mesh, PartitionSpec

    from q7x2.models import pages
    from q7x2.models.cache import Cache
    from q7x2.models.layers import attend, probabilities
    from q7x2.models.layers.scope import Scope
    from q7x2.models.pages import History, Store
    from q7x2.models.weights import sharding
    from q7x2.quants.products.matrix import Index
else:
    attend, pages = deferred("q7x2.models.layers.attend"), deferred("q7x2.models.cache.pages")
    probabilities = deferred("q7x2.models.layers.probabilities")
    sharding = deferred("q7x2.models.weights.sharding")

QUERIES, KEYS, PROBABILITIES = "attention.queries", "attention.keys", "attention.probabilities"

_FLOAT_FORMATS = {"float32": "F32", "bfloat16": "BF16", "float16": "F16"}


@dataclass(frozen=True)
class Sharpening:
    """Multiplies the query at position `p` by `1 + strength * log(1 + p // period)`.

    That keeps attention from thinning out over a long context. Llama 4 and llama.cpp call it
    attention's temperature.

    Attributes:
        strength: How fast the multiplier grows.
        period: It rises in steps, each time that this many tokens have passed.

    Example:
        ```python
        q7x2.Attention(heads=8, kv_heads=2, head_dim=64, sharpening=q7x2.Sharpening(0.1, 16384))
        ```
    """

    strength: float
    period: int

    def describe(self) -> str:
        return f"queries scaled up every {self.period:,} positions"


@dataclass(frozen=True)
class Attention:
    """Softmax attention with grouped queries, as the `mixer` of a `LayerSpec`.

    Attributes:
        heads: The number of query heads.
        kv_heads: The number of key and value heads. It divides `heads`.
        head_dim: The width of each head.
        rope: Rotary positions for queries and keys, if any.
        scale: Multiplies the scores; `head_dim ** -0.5` if None.
        window: How many positions a query sees, its own included; all earlier ones if None.
        softcap: Scores become `softcap * tanh(scores / softcap)`.
        qk_norm: Each head's queries and keys get an RMS norm with a weight, before the rotation.
        value_norm: Each head's values get an RMS norm without a weight.
        sinks: Each head has a learned score that takes part in the softmax and adds no value.
        gated: `attn_q` gives each head a query and then a sigmoid gate for its output.
        fused: One `attn_qkv` tensor holds the three projections.
        value_is_key: There is no `attn_v`; values come from the key projection.
        lends: This layer's number, if later layers use its keys and values.
        borrows: The number of the layer whose keys and values this one uses.
        causal: A token sees only itself and earlier ones. If false, it sees its whole sequence,
            and the layer has no cache.
        sharpening: Scales queries up with their position.

    Example:
        ```python
        q7x2.Attention(heads=8, kv_heads=2, head_dim=64, rope=q7x2.Rope(64), window=512)
        ```
    """

    heads: int
    kv_heads: int
    head_dim: int
    rope: Rope | None = None
    scale: float | None = None
    window: int | None = None
    softcap: float | None = None
    qk_norm: bool = False
    value_norm: bool = False
    sinks: bool = False
    gated: bool = False
    fused: bool = False
    value_is_key: bool = False
    lends: int | None = None
    borrows: int | None = None
    causal: bool = field(default=True, kw_only=True)
    sharpening: Sharpening | None = field(default=None, kw_only=True)


class AttentionMixer(Mixer):
    spec: Attention

    def __init__(self, spec: Attention) -> None:
        super().__init__(spec)
        self.layer_type = "sliding_attention" if spec.window else "full_attention"
        self.head_counts = spec.heads, spec.kv_heads
        self.rope, self.lends, self.borrows = spec.rope, spec.lends, spec.borrows

    def describe(self) -> str:
        spec = self.spec
        heads = f"{counted(spec.heads, 'head')} of {spec.head_dim}"
        return phrases(
            f"multi-head, {heads}"
            if spec.heads == spec.kv_heads
            else f"grouped-query, {heads} over {counted(spec.kv_heads, 'KV head')}",
            not spec.causal and "bidirectional",
            spec.window and f"sliding window of {spec.window:,}",
            describe_rope(spec.rope, spec.head_dim) if spec.rope else "no rotary positions",
            spec.qk_norm and "Q/K RMS norm",
            spec.value_norm and "V RMS norm",
            spec.softcap and f"scores capped at {spec.softcap:g}",
            spec.sharpening and spec.sharpening.describe(),
            spec.sinks and "learned sinks",
            spec.gated and "gated output",
            spec.fused and "fused QKV projection",
            spec.value_is_key and "one projection for K and V",
            spec.borrows is not None and f"keys and values of layer {spec.borrows}",
        )

    def tensors(self, width: int) -> TensorSpecs:
        spec, tensors = self.spec, TensorSpecs()
        for name, rows in self._input_projections().items():
            tensors |= projection(name, rows, width, shared_input="mixer")
        if spec.qk_norm:
            tensors |= norm("attn_q_norm", spec.head_dim)
        if spec.qk_norm and spec.borrows is None:
            tensors |= norm("attn_k_norm", spec.head_dim)
        if spec.sinks:
            tensors["attn_sinks.weight"] = TensorSpec((spec.heads,))
        return tensors | projection("attn_output", width, spec.heads * spec.head_dim)

    def spare_tensors(self, width: int) -> list[str]:
        """Checkpoints keep the key and value projections of layers that borrow another's."""
        used, independent = self.tensors(width), AttentionMixer(replace(self.spec, borrows=None))
        return [name for name in independent.tensors(width) if name not in used]

    def wiring(self) -> Wiring:
        spec, inputs, outputs = self.spec, tuple(self._input_projections()), ("attn_output",)
        is_shared = spec.value_is_key or spec.lends is not None or spec.borrows is not None
        if is_shared or spec.value_norm:
            return Wiring(inputs, outputs)
        shape = spec.kv_heads, spec.heads // spec.kv_heads, spec.head_dim
        first_row = (spec.heads + spec.kv_heads) * spec.head_dim if spec.fused else 0
        values = Link(inputs[-1], outputs, shape, first_row, can_rotate=not spec.gated)
        return Wiring(inputs, outputs, (values,))

    def mix(self, scope: Scope, x: Array, inputs: MixerInputs) -> tuple[Array, Store]:
        spec, history = self.spec, inputs.past

        def prepared(heads: Array, norm_name: str) -> Array:
            if spec.qk_norm:
                heads = scope.norm(heads, norm_name)
            if spec.rope is None or inputs.rotation is None:
                return heads
            return rotate(heads, spec.rope, inputs.rotation)

        q, *rest = scope.project(x, *self._input_projections())
        if spec.fused:
            ends = [spec.heads * spec.head_dim, (spec.heads + spec.kv_heads) * spec.head_dim]
            q, *rest = jnp.split(q, ends, axis=-1)
        q = q.reshape(*x.shape[:2], spec.heads, -1)
        q, gate = prepared(q[..., : spec.head_dim], "attn_q_norm"), q[..., spec.head_dim :]
        q = sharpened(scope.offer(QUERIES, q), spec.sharpening, history)
        new = inputs.borrowed
        if new is None:
            # With `value_is_key`, the first and the last are the same array.
            k, v = (part.reshape(*x.shape[:2], spec.kv_heads, -1) for part in (rest[0], rest[-1]))
            new = {
                "k": scope.offer(KEYS, prepared(k, "attn_k_norm")),
                "v": scope.norm(v, None) if spec.value_norm else v,
            }

        # New keys are rounded as the cache will round them, so results do not depend on chunking.
        k, v = (new[name] if history is None else history.rounded(new[name]) for name in "kv")
        sinks = scope.array("attn_sinks.weight") if spec.sinks else None
        horizons = inputs.horizons if spec.window else None
        mixed = self._attended(scope, q, k, v, history, sinks, horizons)
        if spec.gated:
            mixed *= jax.nn.sigmoid(gate)
        (output,) = scope.project(mixed.reshape(*x.shape[:2], -1), "attn_output")
        return output, new if inputs.borrowed is None else {}

    def cache_bytes(self, tokens: int, storage: str) -> int:
        kept = min(tokens, self.spec.window or tokens) if self.spec.causal else 0
        return kept * sum(table.byte_count(*pool) for pool in self._pools(storage))

    def empty_store(self, layers: int, cache: Cache) -> Store:
        if not self.spec.causal:
            raise ArgumentError("Bidirectional attention sees whole sequences, so it has no cache.")
        page_count = len(cache.lengths) * self._ring_pages(cache) or cache.pages
        slots = page_count * cache.page_size
        return {
            name: pages.empty_pool(name, cache.dtype, layers, heads, dim, slots)
            for name, _, (heads, dim) in self._pools(cache.dtype)
        }

    def store_spec(self, mesh: Mesh) -> PartitionSpec:
        return jax.P(None, sharding.head_axes(mesh, self.spec.kv_heads))

    def view(self, store: Store, layer_index: Index, cache: Cache) -> History:
        return pages.History(
            store,
            layer_index,
            row_pages := self._table(cache),
            cache.lengths,
            cache.dtype,
            cache.page_size,
            is_in_order=cache._is_in_order or self._ring_pages(cache) > 0,
            most_tokens=cache._most_tokens,
            capacity=row_pages.shape[1] * cache.page_size,
            span=cache.block_table.shape[1] * cache.page_size,
        )

    def updated(self, store: Store, entries: Store, counts: Array, cache: Cache) -> Store:
        if not store:
            return {}
        history, append = self.view(store, 0, cache), pages.History.appended
        if (mesh := cache._mesh) is not None:
            heads = sharding.head_axes(mesh, self.spec.kv_heads)
            specs = history.partition_specs((), heads), jax.P(None, None, None, heads), jax.P()
            append = sharding.per_device(append, mesh, specs, self.store_spec(mesh))
        return append(history, entries, counts)

    def forked(self, store: Store, rows: Array, last_pages: Array, cache: Cache) -> Store:
        ring_pages = self._ring_pages(cache)
        blocks, size = (rows, ring_pages) if ring_pages else (last_pages, 1)
        return {
            name: copy_block(
                pool, blocks, pages.token_axis(name, cache.dtype), size * cache.page_size
            )
            for name, pool in store.items()
        }

    def undoable(self, cache: Cache) -> float:
        """A ring that has wrapped around has overwritten its earliest tokens."""
        return self._ring_pages(cache) * cache.page_size or math.inf

    def written(
        self, key: str, array: np.ndarray, positions: np.ndarray, cache: Cache
    ) -> np.ndarray:
        """Whole pages: `[kv_heads, pages, page_size, stored head]`."""
        row_pages = np.asarray(self._table(cache))[0]
        wanted = row_pages[np.unique(positions // cache.page_size % len(row_pages))]
        return pages.by_page(key, array, cache.dtype, cache.page_size)[:, wanted]

    def _attended(
        self,
        scope: Scope,
        q: Array,
        k: Array,
        v: Array,
        history: History | None,
        sinks: Array | None = None,
        horizons: Array | None = None,
    ) -> Array:
        """`attend`, which never forms the probabilities. They are computed apart if asked for."""
        arguments = self.spec, q, k, v, history, sinks, scope.mask, horizons
        if scope.is_tapped(PROBABILITIES) or scope.is_edited(PROBABILITIES):
            weights, values = probabilities.probabilities_and_values(*arguments)
            weights = scope.offer(PROBABILITIES, weights)
            if scope.is_edited(PROBABILITIES):
                return probabilities.mixed(weights, values).astype(q.dtype)
        mesh = scope.stack.mesh
        return attend.attend(*arguments) if mesh is None else _attend_on_mesh(mesh, *arguments)

    def _input_projections(self) -> dict[str, int]:
        """The matrices that multiply the layer's input, and the rows of each."""
        spec = self.spec
        queries, keys = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
        if spec.fused:
            return {"attn_qkv": queries + 2 * keys}
        rows = {"attn_q": 2 * queries if spec.gated else queries}
        if spec.borrows is None:
            rows["attn_k"] = keys
            if not spec.value_is_key:
                rows["attn_v"] = keys
        return rows

    def _pools(self, storage: str) -> list[tuple[str, str, tuple[int, ...]]]:
        """The name, format and shape of each thing that is cached for a token."""
        spec, format = self.spec, _FLOAT_FORMATS.get(storage, storage)
        if spec.borrows is not None:
            return []
        widths = self._cached_widths()
        for width in widths.values():
            if format in table.BLOCKS and width % (block := table.BLOCKS[format][0]):
                raise ArgumentError(
                    f"A {storage} cache needs heads that are a multiple of {block} wide, not "
                    f"{width}. Use bfloat16."
                )
        return [(name, format, (spec.kv_heads, width)) for name, width in widths.items()]

    def _cached_widths(self) -> dict[str, int]:
        """The width of a head in each pool."""
        return dict.fromkeys("kv", self.spec.head_dim)

    def _ring_pages(self, cache: Cache) -> int:
        """The pages in each row's ring, or 0 if the layer uses the block table."""
        needed = -(-(self.spec.window or 0) // cache.page_size)
        return needed if needed < cache.block_table.shape[1] else 0

    def _table(self, cache: Cache) -> Array:
        """The pages of each row, `[B, pages of a row]`."""
        batch, ring_pages = len(cache.lengths), self._ring_pages(cache)
        if ring_pages:
            return jnp.arange(batch * ring_pages).reshape(batch, ring_pages)
        return cache.block_table


def _attend_on_mesh(
    mesh: Mesh, spec: Attention, q: Array, k: Array, v: Array, history: History | None, *rest: Any
) -> Array:
    """`attend` on each device, for its own heads and rows. No device reads another's cache."""
    rows, heads = sharding.batch_axes(mesh, len(q)), sharding.head_axes(mesh, spec.kv_heads)

    def on_device(q: Array, k: Array, v: Array, history: History | None, *rest: Any) -> Array:
        if history is not None and rows:
            history = replace(history, first_row=jax.lax.axis_index(rows) * len(q))
        local = replace(spec, heads=q.shape[2], kv_heads=k.shape[2])
        return attend.attend(local, q, k, v, history, *rest)

    vectors, sinks, tokens = jax.P(rows, None, heads), jax.P(heads), jax.P(rows)
    cached = None if history is None else history.partition_specs(rows, heads)
    specs = vectors, vectors, vectors, cached, sinks, tokens, tokens
    return sharding.per_device(on_device, mesh, specs, vectors)(q, k, v, history, *rest)


def sharpened(q: Array, sharpening: Sharpening | None, history: History | None) -> Array:
    """The queries `[B, T, heads, D]` of the tokens that follow `history`, scaled by position."""
    if sharpening is None:
        return q
    positions = jnp.arange(q.shape[1])[None] + (0 if history is None else history.lengths[:, None])
    steps = (positions // sharpening.period).astype(jnp.float32)
    return (q * (1 + sharpening.strength * jnp.log1p(steps))[..., None, None]).astype(q.dtype)
