"""Attention over the tokens that an indexer picks, or over a window and compressed blocks.

Each query gathers its own few entries, so its cost does not grow with the context. One entry holds
a token's value and its key: the value is its start and the key its end, and the two may overlap.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from q7x2.models.attention_specs import CompressedAttention
from q7x2.models.layers.rope import rotate
from q7x2.models.layers.scope import Scope
from q7x2.models.mixer_specs import SUMMARY, SUMMARY_TAIL, TOKENS, WINDOW
from q7x2.models.mixers.attention import AttentionMixer, LatentAttentionMixer
from q7x2.models.mixers.attention_xla import LOWEST
from q7x2.models.mixers.base import MixerInputs
from q7x2.models.mixers.entries import Entries, SparseMixer, first_positions
from q7x2.models.mixers.indexer import by_tiles, compress, pick, token_positions
from q7x2.models.mixers.recurrent import latest
from q7x2.models.pages import Store


class Source(NamedTuple):
    """Some of what queries attend to.

    Attributes:
        read: Takes a tile of `wanted`. Gives entries that its queries share, `[B, S, D]`, or each
            one's own, `[B, t, S, D]`, and which of them each query sees, `[B, t, S]`.
        wanted: What each query asks for, `[B, T, ...]`.
        size: About `S`.
        gathered: The values that are stored for each query alone.
    """

    read: Callable[[Array], tuple[Array, Array]]
    wanted: Array
    size: int
    gathered: int = 0


class IndexedAttentionMixer(SparseMixer, AttentionMixer):
    """`Attention` with an indexer."""

    def _attention(
        self, scope: Scope, q: Array, new: Store, inputs: MixerInputs, x: Array, bottleneck: Any
    ) -> tuple[Array, Store]:
        spec, indexer, past = self.spec, self.stored.indexer, inputs.past
        picks, entries = pick(indexer, scope, x, bottleneck, inputs)
        if picks is not None:  # from blocks to their tokens, and those since the last whole block
            ends = token_positions(scope.mask, past)[..., None] + 1
            within = jnp.arange(indexer.block)[None, None]
            tail = ends - ends % indexer.block + within[..., :-1]
            picks = lax.collapse(picks[..., None] * indexer.block + within[None], 2)
            picks = jnp.concat([picks, jnp.where(tail < ends, tail, -1)], axis=-1)
        fresh = lax.collapse(jnp.concat([new[name] for name in "vk"], axis=-1), 2)
        source = _chosen(Entries(TOKENS, 1, fresh, scope.mask, past), picks)
        q *= spec.scale or q.shape[-1] ** -0.5
        return _attend(q, [source], spec.kv_heads, spec.head_dim), entries | {TOKENS: fresh}


class IndexedLatentAttentionMixer(IndexedAttentionMixer, LatentAttentionMixer):
    """`LatentAttention` with an indexer."""

    @property
    def stored(self) -> Any:
        return self.latent_spec


class CompressedAttentionMixer(SparseMixer):
    spec: CompressedAttention

    def mix(self, scope: Scope, x: Array, inputs: MixerInputs) -> tuple[Array, Store]:
        spec, tables, past = self.spec, inputs.rotation, inputs.past
        assert tables is not None
        bottleneck, kv, *for_summaries = scope.project(x, *spec._input_projections())
        bottleneck = scope.norm(bottleneck, "attn_q_a_norm")
        (q,) = scope.project(bottleneck, "attn_q_b")
        q = rotate(scope.norm(q.reshape(*x.shape[:2], spec.heads, -1), None), spec.rope, tables)
        kv = rotate(scope.norm(kv, "attn_kv_a_norm")[:, :, None], spec.rope, tables)[:, :, 0]

        recent = jnp.concat([self.state(past, WINDOW, len(x)), kv.astype(jnp.float32)], axis=1)
        sources = [_window(spec.window, recent.astype(x.dtype), scope.mask, past)]
        entries = {WINDOW: latest(scope, recent, spec.window - 1)}
        if spec.compressor is not None:
            name, before = "attn_compressor", self.state(past, SUMMARY_TAIL, len(x))
            values, gates = for_summaries
            pooled, first, entries[SUMMARY_TAIL] = compress(
                spec.compressor, scope, name, values, gates, tables, before, past
            )
            assert first is not None
            pooled = rotate(scope.norm(pooled, f"{name}_norm")[:, :, None], spec.rope, first)
            picks, own = None, Store()
            if spec.indexer is not None:
                picks, own = pick(spec.indexer, scope, x, bottleneck, inputs)
            entries |= own | {SUMMARY: pooled[:, :, 0]}
            summaries = Entries(SUMMARY, spec.compressor.block, entries[SUMMARY], scope.mask, past)
            sources.append(_chosen(summaries, picks))

        sinks = scope.array("attn_sinks.weight")
        mixed = _attend(q * spec.head_dim**-0.5, sources, 1, spec.head_dim, sinks)
        # The values are keys, and so are rotated. Turning back leaves their distance to the query.
        mixed = rotate(mixed, spec.rope, (tables[0], -tables[1]))
        low = scope.project_heads(mixed.reshape(*x.shape[:2], spec.groups, -1), "attn_output_a")
        return scope.project(lax.collapse(low, 2), "attn_output_b")[0], entries


def _chosen(entries: Entries, picks: Array | None) -> Source:
    """The entries `picks` `[B, T, S]`, where those are not negative, or else all earlier ones."""
    if picks is None:
        shared, numbers = entries.all(), jnp.arange(entries.most)[None, None]
        counts = (token_positions(entries.mask, entries.past) + 1) // entries.block
        return Source(lambda counts: (shared, numbers < counts[..., None]), counts, entries.most)

    gather: Callable[[Array], Array] = entries.at
    if picks[0].size > entries.most:  # entries are read many times, so each is decoded first
        gather = partial(jax.vmap(partial(jnp.take, axis=0, mode="clip")), entries.all())

    def read(picks: Array) -> tuple[Array, Array]:
        return gather(lax.collapse(picks, 1)).reshape(*picks.shape, -1), picks >= 0

    return Source(read, picks, picks.shape[-1], picks.shape[-1] * entries.new.shape[-1])


def _window(size: int, recent: Array, mask: Array, past: Any) -> Source:
    """Each query's latest `size` tokens. `recent` has `size - 1` before the step's own."""
    starts = first_positions(mask, past)[..., None]

    def read(offsets: Array) -> tuple[Array, Array]:
        places = offsets[0, 0] + jnp.arange(offsets.shape[1] + size - 1)
        behind = offsets[..., None] + size - 1 - places[None, None]
        is_seen = (behind >= 0) & (behind < size) & (behind <= starts + offsets[..., None])
        return recent.take(places, axis=1, mode="clip"), is_seen

    return Source(read, lax.broadcasted_iota(jnp.int32, mask.shape, 1), 4 * size)


def _attend(
    q: Array, sources: Sequence[Source], kv_heads: int, value_dim: int, sinks: Array | None = None
) -> Array:
    """One softmax over all the sources, for queries `[B, T, heads, D]` that are scaled already."""
    precision = lax.Precision.HIGHEST if q.dtype == jnp.float32 else None
    einsum = partial(jnp.einsum, precision=precision, preferred_element_type=jnp.float32)

    def one_tile(q: Array, wanted: list[Array]) -> Array:
        grouped, scores, values = q.reshape(*q.shape[:2], kv_heads, -1, q.shape[-1]), [], []
        for source, own in zip(sources, wanted, strict=True):
            entries, is_seen = source.read(own)
            axes = "bskd" if entries.ndim == 3 else "btskd"
            entries = entries.reshape(*entries.shape[:-1], kv_heads, -1)
            found = einsum(f"btkgd,{axes}->btkgs", grouped, entries[..., -q.shape[-1] :])
            scores.append(jnp.where(is_seen[:, :, None, None], found, LOWEST))
            values.append((axes, entries[..., :value_dim]))
        if sinks is not None:
            shape = *grouped.shape[:-1], 1
            scores.append(jnp.broadcast_to(sinks.reshape(kv_heads, -1, 1), shape))
        weights = jax.nn.softmax(jnp.concat(scores, axis=-1)).astype(q.dtype)
        by_source = lax.split(weights, [each.shape[-1] for each in scores], axis=4)
        mixed = sum(
            einsum(f"btkgs,{axes}->btkgd", own, entries)
            for own, (axes, entries) in zip(by_source, values, strict=False)
        )
        return jnp.reshape(mixed, (*q.shape[:3], value_dim)).astype(q.dtype)

    stored = sum(q.shape[2] * source.size + source.gathered for source in sources)
    return by_tiles(one_tile, stored, q, [source.wanted for source in sources])
