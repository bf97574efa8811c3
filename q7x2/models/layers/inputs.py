"""What goes into the layers: the tokens' embeddings and their positions."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from q7x2.models.cache import Cache
from q7x2.models.layers.rope import Rotation, rotation
from q7x2.models.layers.scope import Scope
from q7x2.models.rope_specs import Rope
from q7x2.models.spec import Encoder, LayerSpec, ModelSpec, ropes
from q7x2.models.taps import Request, Taps
from q7x2.models.weights.banks import Stack
from q7x2.models.weights.host_table import HostTable


class Overrides(NamedTuple):
    """What a caller may give beside the tokens, as `forward` describes. Images need these."""

    embeddings: Array | None = None  # [B, T, width]
    positions: Array | None = None  # [B, T] or [B, T, axes]
    groups: Array | None = None  # [B, T]


NO_OVERRIDES = Overrides()


class Positions(NamedTuple):
    """Where the tokens of a batch lie in their sequences, in the forms that layers use."""

    mask: Array  # [B, T], true at real tokens and false at padding
    rotations: dict[Rope, Rotation]
    group_ends: Array | None = None  # [B, T]: the index of the last token in each token's group
    tokens: Array | None = None  # [B, T]: the ids, for the layers that hash them; 0 at padding
    table: HostTable | None = None  # of n-grams

    def of_tokens(self, tokens: Array, table: HostTable | None) -> "Positions":
        return self._replace(tokens=jnp.where(self.mask, tokens, 0), table=table)


def positions_of(
    layers: Iterable[LayerSpec],
    arrays: Mapping[str, Array],
    length: int,
    counts: Array,
    cache: Cache | None,
    overrides: Overrides = NO_OVERRIDES,
) -> Positions:
    """The positions of `length` tokens a row that follow those in `cache`.

    The first `counts` `[B]` of each row are real. `arrays` holds any tensors that a `Rope` names.
    """
    offsets = jnp.arange(length, dtype=jnp.int32)[None]
    mask = offsets < counts[:, None]
    if cache is None:
        numbers, final_lengths = jnp.broadcast_to(offsets, mask.shape), counts
    else:
        numbers, final_lengths = cache.lengths[:, None] + offsets, cache.reserved
    if overrides.positions is not None:
        numbers = overrides.positions
    tables = {rope: rotation(rope, numbers, final_lengths, arrays) for rope in ropes(layers)}
    groups = overrides.groups
    return Positions(mask, tables, None if groups is None else _group_ends(groups * mask))


def _group_ends(groups: Array) -> Array:
    """The index at which each token's run of equal numbers ends. A token numbered 0 is alone."""
    following = jnp.pad(groups[:, 1:], ((0, 0), (0, 1)))
    is_last = (groups == 0) | (groups != following)
    length = groups.shape[1]
    return lax.cummin(jnp.where(is_last, jnp.arange(length)[None], length), axis=1, reverse=True)


def _encoder_input(spec: Encoder, scope: Scope, x: Array, types: Array | None) -> Array:
    """The tokens' embeddings `x` plus those of their types and positions, after any LayerNorm."""
    if spec.token_types:
        types = jnp.where(scope.mask, 0 if types is None else types, 0)
        x += jnp.take(scope.array("token_types.weight"), types, axis=0)
    if spec.learned_positions:  # padding may reach past the table's end
        positions = jnp.arange(x.shape[1])[None]
        x += jnp.take(scope.array("position_embd.weight"), positions, axis=0, mode="clip")
    scope.is_centred = True
    return scope.norm(x, "token_embd_norm") if spec.input_norm else x


def embed(
    spec: ModelSpec,
    outer: Stack,
    tokens: Array,
    mask: Array,
    request: Request,
    dtype: DTypeLike,
    types: Array | None = None,
    embeddings: Array | None = None,
) -> tuple[Array, Array | None, Taps]:
    """The first layer's input `[B, T, stream_width]`, any per-layer embeddings, and the taps.

    Per-layer embeddings are `[B, T, layers, side_width]`, and `embeddings` do not replace their
    look-up. `types` `[B, T]` are an encoder's token types, all 0 if None.
    """
    scope, tokens = Scope(outer, 0, mask, spec.norm_eps, request), jnp.where(mask, tokens, 0)
    if embeddings is None:
        rows = scope.embed("token_embd", tokens)
    else:  # padding may hold anything, even NaN
        rows = scope.offer("token_embd.output", jnp.where(mask[..., None], embeddings, 0))
    if spec.encoder is not None:
        rows = _encoder_input(spec.encoder, scope, rows, types)
    if spec.embedding_norm:
        rows = scope.norm(rows, None)
    x = (rows * spec.embedding_scale).astype(dtype)
    if streams := spec.layers[0].streams:  # each starts as the embedding
        x = jnp.tile(x, (1, 1, streams.count))
    if not spec.side_width:
        return x, None, scope.taps
    shape = (*tokens.shape, len(spec.layers), spec.side_width)
    looked_up = scope.embed("per_layer_token_embd", tokens).reshape(shape) * spec.side_width**0.5
    (projected,) = scope.project(x, "per_layer_model_proj", dtype=jnp.float32)
    projected = scope.norm(projected.reshape(shape) * spec.width**-0.5, "per_layer_proj_norm")
    return x, ((looked_up + projected) * 0.5**0.5).astype(dtype), scope.taps
