"""Hashed n-gram embeddings, which a layer adds to its streams before anything else."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from q7x2.io.names import NGRAM_TABLE
from q7x2.models.layers.inputs import Positions
from q7x2.models.layers.scope import Scope
from q7x2.models.layers.streams import norm_each
from q7x2.models.mixers.recurrent import convolve, latest
from q7x2.models.pages import Store
from q7x2.models.spec import LayerSpec, Ngrams

_LEAST_MATCH = 1e-6  # keeps the slope of a square root finite


def ngram_embeddings(
    layer: LayerSpec, scope: Scope, x: Array, positions: Positions, past: Store | None
) -> tuple[Array, Store]:
    """What is added to the streams `x`, and the state after each row's last real token."""
    spec, count = layer.ngrams, layer.stream_count
    assert spec is not None
    if past is None:
        shapes = spec.state_shapes(layer.stream_width).items()
        past = {name: jnp.zeros((len(x), *shape), jnp.float32) for name, shape in shapes}
    rows, ids = _looked_up(spec, scope, positions, past["ngram_ids"])
    keys, value = scope.project(rows.astype(x.dtype), "ple_key", "ple_value", dtype=jnp.float32)

    # Each stream takes the value as far as it matches its own key.
    keys = norm_each(scope, keys, count, "ple_norm_key")
    queries = norm_each(scope, x.astype(jnp.float32), count, "ple_norm_query")
    match = (keys * queries).reshape(*x.shape[:2], count, -1).sum(-1) * layer.width**-0.5
    gates = jax.nn.sigmoid(jnp.sign(match) * jnp.sqrt(jnp.abs(match).clip(_LEAST_MATCH)))
    gated = (gates[..., None] * value[:, :, None]).reshape(x.shape)

    normed = norm_each(scope, gated, count, "ple_norm_conv")
    mixed, conv = convolve(scope, "ple_conv1d", normed, past["ngram_conv"], spec.longest)
    return (gated + jax.nn.silu(mixed)).astype(x.dtype), {"ngram_ids": ids, "ngram_conv": conv}


def _looked_up(
    spec: Ngrams, scope: Scope, positions: Positions, before: Array
) -> tuple[Array, Array]:
    """All heads' rows side by side, `[B, T, heads * head_dim]`, and the next call's `before`.

    A state starts as zeros, so it holds ids less the boundary's. Float32 holds those exactly.
    """
    tokens, table = positions.tokens, positions.table
    assert tokens is not None
    assert table is not None
    joined = jnp.concat([before, (tokens - spec.boundary)[..., None].astype(before.dtype)], axis=1)
    ids, length = joined.astype(jnp.int32) + spec.boundary, tokens.shape[1]
    recent = jnp.concat([ids[:, at : at + length] for at in reversed(range(spec.longest))], axis=-1)
    rows = table.rows(partial(_row_numbers, spec), recent, len(spec.sizes))
    rows = scope.looked_up(NGRAM_TABLE.removesuffix(".weight"), tokens, lax.collapse(rows, 2))
    return rows, latest(scope, joined, before.shape[1])


def _row_numbers(spec: Ngrams, recent: np.ndarray) -> np.ndarray:
    """Each head's row for the ids `[..., longest]`, the latest first. It takes 64-bit integers."""
    earlier = recent[..., 1:]
    is_cut_off = np.logical_or.accumulate(earlier == spec.boundary, axis=-1)
    ids = np.concatenate([recent[..., :1], np.where(is_cut_off, spec.boundary, earlier)], axis=-1)
    products = ids.astype(np.int64) * np.array(spec.multipliers, np.int64)
    hashes = np.bitwise_xor.accumulate(products, axis=-1)[..., 1:]
    by_head = hashes.repeat(len(spec.sizes) // hashes.shape[-1], axis=-1)
    return by_head % np.array(spec.sizes) + np.array(spec.offsets)
