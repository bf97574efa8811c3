"""Checks on the arguments of a forward pass. Values that are traced cannot be checked."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from q7x2.errors import ArgumentError, CapacityError
from q7x2.models.cache import Cache
from q7x2.models.layers.inputs import Overrides
from q7x2.models.model import Layer, Model, mesh_of
from q7x2.models.spec import ModelSpec
from q7x2.quants.array import checked_ids, is_traced

AXES = 3  # of a decoder's positions, where they have several: time, row and column


def check_model(model: Any) -> None:
    if not isinstance(model, Model):
        raise ArgumentError(f"Expected a model from q7x2.load, not {type(model).__name__}.")


def check_decoder(model: Any) -> None:
    check_model(model)
    check_predicts_text(model.spec)


def check_predicts_text(spec: ModelSpec) -> None:
    is_encoder = not all(mixer.causal for mixer in spec.attentions)
    if is_encoder or (spec.pooling and spec.pooling.labels):
        kind = "an encoder" if is_encoder else "a reranker"
        raise ArgumentError(
            f"This {spec.architecture} model is {kind}, which does not predict or write "
            "text. Use embed or rerank."
        )


def checked_types(model: Model, types: Any, shape: tuple[int, ...]) -> Array | None:
    """An encoder's token types for tokens of this shape."""
    if types is None:
        return None
    if model.spec.encoder is None or not model.spec.encoder.token_types:
        raise ArgumentError("This model has no token types.")
    checked = checked_ids(types, model.spec.encoder.token_types, "Token type")
    if checked.shape != shape:
        raise ArgumentError(
            f"token_types must have the tokens' shape {shape}, not {checked.shape}."
        )
    return checked


def checked_inputs(
    model: Model, tokens: Any, *, lengths: Any = None, **overrides: Any
) -> tuple[Array, Array, Overrides]:
    """Ids `[B, T]`, each row's count of real ones, and overrides. Padding may hold any id."""
    check_model(model)
    ids = checked_ids(tokens, model.spec.vocab_size if lengths is None else None, "Token id")
    if ids.ndim != 2 or ids.size == 0:
        raise ArgumentError(f"Tokens must be [batch, length] and not empty, not {ids.shape}.")
    counts = checked_lengths(lengths, *ids.shape)
    if lengths is not None and not is_traced((tokens, lengths)):
        is_real = np.arange(ids.shape[1]) < np.asarray(lengths)[:, None]
        checked_ids(np.asarray(tokens)[is_real], model.spec.vocab_size, "Token id")
    if lengths is None or not is_traced(lengths):
        check_context(model, ids.shape[1] if lengths is None else int(np.max(np.asarray(lengths))))
    return ids, counts, checked_overrides(model, ids.shape, **overrides)


def checked_overrides(
    model: Model, shape: tuple, embeddings: Any = None, positions: Any = None, groups: Any = None
) -> Overrides:
    """`forward`'s arguments of these names, for tokens of this shape."""
    if embeddings is not None:
        embeddings = embeddings if isinstance(embeddings, Array) else np.asarray(embeddings)
        if not jnp.issubdtype(embeddings.dtype, jnp.floating):
            raise ArgumentError(f"embeddings must be floats, not {embeddings.dtype}.")
        _check_shape("embeddings", embeddings, (*shape, model.spec.width))
        embeddings = embeddings.astype(np.float32)
    if positions is not None:
        positions = checked_ids(positions, None, "Position")
        has_axes = any(rope.axes for rope in model.spec.ropes)
        _check_shape("positions", positions, shape, *([(*shape, AXES)] if has_axes else []))
    if groups is not None:
        groups = checked_ids(groups, None, "Group")
        _check_shape("groups", groups, shape)
    return Overrides(embeddings, positions, groups)


def _check_shape(name: str, array: Any, *allowed: tuple[int, ...]) -> None:
    if array.shape not in allowed:
        raise ArgumentError(
            f"For these tokens and this model, {name} must have the shape "
            f"{' or '.join(map(str, allowed))}, not {array.shape}."
        )


def checked_prompt(model: Model, prompt: Any) -> np.ndarray:
    """One prompt as ids `[T]` that are in the vocabulary and fit the context."""
    if isinstance(prompt, str):
        raise ArgumentError("A prompt is a list of token ids: use tokenizer.encode(text).")
    ids = np.asarray(checked_ids(prompt, model.spec.vocab_size, "Token id"))
    if ids.ndim != 1:
        raise ArgumentError(
            f"A prompt is a flat list of token ids, not of shape {ids.shape}. "
            "generate takes a list of prompts, and stream takes one."
        )
    if not len(ids):
        raise ArgumentError("A prompt is empty. It needs at least one token.")
    check_context(model, len(ids))
    return ids


def checked_lengths(lengths: Any, batch: int, length: int) -> Array:
    """Each row's count of real tokens, `[batch]`. Traced counts are clipped to `length`."""
    if lengths is None:
        return jax.device_put(np.full(batch, length, np.int32))
    counts = checked_ids(lengths, length + 1, "Length")
    if counts.shape != (batch,):
        raise ArgumentError(
            f"lengths must have one entry for each of {batch} rows, not {counts.shape}."
        )
    return jnp.clip(counts, 0, length) if is_traced(lengths) else counts


def check_context(model: Model, length: int) -> None:
    if length > model.spec.context_length:
        raise CapacityError(
            f"{length} tokens do not fit the model's context of {model.spec.context_length}. "
            "Shorten the input."
        )


def check_cache(model: Model | Layer, cache: Any, counts: Array) -> None:
    """Raise unless the cache suits the model, and has room for `counts` more tokens."""
    if not isinstance(cache, Cache) or cache._kinds != model._kinds():
        raise ArgumentError("The cache was not made for this model. Use q7x2.init_cache(model).")
    if cache._mesh not in (None, mesh_of(model)):
        raise ArgumentError("The cache is on another mesh than the model. Use init_cache(model).")
    if len(counts) != len(cache.lengths):
        raise ArgumentError(
            f"There are {len(counts)} rows of tokens but {len(cache.lengths)} in the cache."
        )
    if is_traced((counts, cache)):
        return
    if cache.lengths.is_deleted():
        raise ArgumentError("This cache was donated to an earlier step. Use the one it returned.")
    added, held, reserved = jax.device_get((counts, cache.lengths, cache.reserved))
    if (is_full := held + added > reserved).any():
        row = is_full.argmax()
        raise CapacityError(
            f"Row {row} would hold {held[row] + added[row]} tokens, but {reserved[row]} are "
            "reserved. Reserve more, or make the cache with a larger max_tokens."
        )
