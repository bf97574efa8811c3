"""The indexer, which picks what each query attends to, and the compressor of blocks of tokens."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from q7x2 import xla
from q7x2.models.layers.rope import Rotation, rotate
from q7x2.models.layers.scope import Scope
from q7x2.models.mixer_specs import INDEX, INDEX_TAIL, Compressor, Indexer
from q7x2.models.mixers.base import PICKS, MixerInputs
from q7x2.models.mixers.entries import Entries, SparsePast, first_positions, most_tokens
from q7x2.models.mixers.recurrent import latest
from q7x2.models.pages import Store
from q7x2.quants.products.floats import matmul

CPU_TILE_VALUES, ACCELERATOR_TILE_VALUES = 1 << 22, 1 << 26  # that a tile of queries may store
_LAYER_NORM_EPS = 1e-6


def pick(
    spec: Indexer, scope: Scope, x: Array, bottleneck: Array | None, inputs: MixerInputs
) -> tuple[Array | None, Store]:
    """The blocks `[B, T, chosen]` that each token picks, or -1, and the new entries for the cache.

    The picks are None if no row can have more blocks than are chosen. `bottleneck` is that of the
    attention's queries, if they have one.
    """
    past, tables = inputs.past, inputs.index_rotation
    is_needed = most_tokens(x.shape[1], past) // spec.block > spec.chosen
    if spec.borrows:
        return inputs.picks if is_needed else None, {}
    rows = spec._input_projections()
    projected = dict(zip(rows, scope.project(x, *rows), strict=True))
    keys, entries = _keys(spec, scope, projected, tables, past)
    if spec.query_rank:
        assert bottleneck is not None
        (q,) = scope.project(bottleneck, "indexer.attn_q_b")
        q, weights = q.reshape(*x.shape[:2], spec.heads, -1), projected["indexer.proj"]
    else:
        q = projected["indexer.q_proj"].reshape(*x.shape[:2], spec.heads, -1)
        q, weights = scope.norm(q, "indexer.q_norm"), jnp.ones(q.shape[:3])
    if not is_needed:
        return None, entries
    if spec.rope is not None and tables is not None:
        q = rotate(q, spec.rope, tables)

    candidates = Entries(INDEX, spec.block, keys, scope.mask, past).all()
    q, weights, candidates = lax.stop_gradient((q, weights.astype(jnp.float32), candidates))
    whole_blocks = (token_positions(scope.mask, past) + 1) // spec.block

    def best(q: Array, weights: Array, whole_blocks: Array) -> Array:
        by_head = matmul(lax.collapse(q, 1, 3), candidates.mT).reshape(*q.shape[:3], -1)
        scores = (jax.nn.relu(by_head) * weights[..., None]).sum(2)
        is_whole = jnp.arange(scores.shape[-1])[None, None] < whole_blocks[..., None]
        _, numbers = lax.top_k(jnp.where(is_whole, scores, -jnp.inf), spec.chosen)
        return jnp.where(numbers < whole_blocks[..., None], numbers, -1)

    picks = by_tiles(best, spec.heads * candidates.shape[1], q, weights, whole_blocks)
    return picks, entries | ({PICKS: picks} if spec.lends else {})


def _keys(
    spec: Indexer, scope: Scope, projected: Store, tables: Rotation | None, past: SparsePast | None
) -> tuple[Array, Store]:
    """The keys of the blocks that this step completes, and all the new entries for the cache."""
    key_name, norm_name = spec._key_names()
    keys, entries = projected[key_name], Store()
    if spec.has_layer_norm:
        keys = replace(scope, is_centred=True, norm_eps=_LAYER_NORM_EPS).norm(keys, norm_name)
    if spec.compressor is not None:
        name, before = "indexer_compressor", None if past is None else past.states[INDEX_TAIL]
        given = keys, projected.get(f"{name}_gate"), tables
        keys, tables, entries[INDEX_TAIL] = compress(
            spec.compressor, scope, name, *given, before, past
        )
    if not spec.has_layer_norm:
        keys = scope.norm(keys, norm_name)
    if spec.rope is not None and tables is not None:
        keys = rotate(keys[:, :, None], spec.rope, tables)[:, :, 0]
    return keys, entries | {INDEX: keys}


def compress(
    spec: Compressor,
    scope: Scope,
    name: str,
    values: Array,
    gates: Array | None,
    tables: Rotation | None,
    before: Array | None,
    past: SparsePast | None,
) -> tuple[Array, Rotation | None, Array]:
    """Pool the `values` `[B, T, C]` of each block that this step completes.

    Args:
        before: The state that the last step gave, `[B, spec.reach, all that a token brings]`.

    Returns:
        The pooled values `[B, blocks, D]`, the rotation of each block's first token, and the state.
    """
    (batch, length), block = scope.mask.shape, spec.block
    parts = [values, *([] if gates is None else [gates]), *(t[:, :, 0] for t in tables or ())]
    tokens = jnp.concat([part.astype(jnp.float32) for part in parts], axis=-1)
    if before is None:
        before = jnp.zeros((batch, spec.reach, tokens.shape[-1]), jnp.float32)
    joined, starts = jnp.concat([before, tokens], axis=1), first_positions(scope.mask, past)

    # A block's window ends with its last token, and may take in the block before it too.
    numbers = starts // block + jnp.arange(-(-length // block))[None]
    positions = (numbers[..., None] + 1) * block + jnp.arange(-spec.reach - 1, 0)[None, None]
    places = positions.reshape(batch, -1, 1) - starts[..., None] + spec.reach
    windows = jnp.take_along_axis(joined, places, axis=1, mode="clip").reshape(*positions.shape, -1)
    ends = np.cumsum([part.shape[-1] for part in parts[:-1]], dtype=int)
    found, *rest = jnp.split(windows, ends, axis=-1)

    if gates is None:
        pooled = found.mean(2)
    else:
        bias = jnp.tile(scope.array(f"{name}_ape.weight"), (1 + spec.overlap, 1))
        logits = rest.pop(0) + bias[None, None]
        if spec.overlap:
            found, logits = (_own_halves(each, block) for each in (found, logits))
        pooled = (found * jax.nn.softmax(logits, axis=2, where=positions[..., None] >= 0)).sum(2)
    first = (rest[0][:, :, -block, None], rest[1][:, :, -block, None]) if tables else None
    return pooled.astype(values.dtype), first, latest(scope, joined, spec.reach)


def _own_halves(windows: Array, block: int) -> Array:
    """A token's first half is for the block after its own, and its second for its own."""
    for_next, for_own = jnp.split(windows, 2, axis=-1)
    return jnp.concat([for_next[:, :, :block], for_own[:, :, block:]], axis=2)


def token_positions(mask: Array, past: SparsePast | None) -> Array:
    """`[B, T]`: each token's place in its sequence."""
    return first_positions(mask, past) + jnp.arange(mask.shape[1])[None]


def by_tiles(function: Callable[..., Array], values_per_query: int, *arrays: Any) -> Array:
    """`function` of pytrees `[B, T, ...]`, on so few tokens at a time that memory stays bounded."""
    batch, length = jax.tree.leaves(arrays)[0].shape[:2]
    most = CPU_TILE_VALUES if jax.default_backend() == "cpu" else ACCELERATOR_TILE_VALUES
    count = -(-length // max(most // (batch * values_per_query), 1))
    if count == 1:
        return function(*arrays)

    def tiles(x: Array) -> Array:
        return xla.padded(x, 1, count).reshape(batch, count, -1, *x.shape[2:]).swapaxes(0, 1)

    one_tile = jax.checkpoint(lambda tile: function(*tile), prevent_cse=False)
    results = lax.map(one_tile, jax.tree.map(tiles, arrays))
    return lax.collapse(results.swapaxes(0, 1), 1, 3)[:, :length]
