"""The forward pass: of a model with and without a cache, and of one layer alone."""

from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from operator import itemgetter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import AbstractMesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jax.typing import ArrayLike

from q7x2.errors import ArgumentError
from q7x2.io.names import in_layer
from q7x2.meshes import (
    constrained,
    explicit_mesh,
    leading_axes,
    on_auto_axes,
    typed_like,
    with_auto_axes,
)
from q7x2.models.cache import Cache
from q7x2.models.checks import check_cache, checked_inputs, checked_lengths, checked_types
from q7x2.models.layers.block import block
from q7x2.models.layers.head import head
from q7x2.models.layers.inputs import NO_OVERRIDES, Overrides, Positions, embed, positions_of
from q7x2.models.layers.schedule import Kind, Results, layer_taps, scan_layers
from q7x2.models.layers.scope import Scope
from q7x2.models.mixers.base import PICKS
from q7x2.models.model import Layer, Model, locate_layer, mesh_of
from q7x2.models.pages import Store
from q7x2.models.taps import EditFunctions, Request, Taps, tappable, with_edits
from q7x2.quants.products.matrix import Index


def _tapped_forward(
    request: Request, model: Model, tokens: ArrayLike, *, last_only: bool = False, **inputs: Any
) -> tuple[Array, Taps]:
    token_types = inputs.pop("token_types", None)
    ids, counts, overrides = checked_inputs(model, tokens, **inputs)
    types = checked_types(model, token_types, ids.shape)
    logits, _, taps = run_model(
        model, ids, counts, None, request, bool(last_only), overrides, types=types
    )
    return logits, taps


@tappable(_tapped_forward)
def forward(
    model: Model,
    tokens: ArrayLike,
    *,
    lengths: ArrayLike | None = None,
    last_only: bool = False,
    token_types: ArrayLike | None = None,
    embeddings: ArrayLike | None = None,
    positions: ArrayLike | None = None,
    groups: ArrayLike | None = None,
) -> Array:
    """Compute the logits of whole sequences without a cache, or an encoder's states.

    Args:
        model: A model from `load`.
        tokens: Integer ids `[B, T]`. An id out of range raises ArgumentError. Under `jax.jit` it
            cannot, and turns its row's logits to NaN.
        lengths: `[B]`: how many of each row's tokens are real. The rest is padding, which may hold
            any id. By default all are real.
        last_only: Compute logits only at each row's last real token.
        token_types: For an encoder, `[B, T]`: 0 in the first text of a pair and 1 in the second.
            By default all are 0.
        embeddings: Float `[B, T, width]`, to use in place of the tokens' rows of `token_embd`. A
            model that scales its embeddings scales these too. Gemma's per-layer embeddings are
            still looked up by `tokens`.
        positions: The rotary position of each token, `[B, T]`, if not 0, 1, 2 and so on. Qwen3.5
            also takes `[B, T, 3]`: time, row and column.
        groups: Integers `[B, T]`. Neighbours with the same number, other than 0, see one another
            in both directions in layers with a sliding window, as an image's tokens do in the
            larger Gemma 4 models.

    Returns:
        Float32 logits `[B, T, V]`, or `[B, V]` with `last_only`. An encoder gives its last layer's
        states instead, with `width` in place of `V`.

    Example:
        ```python
        tokens = np.array([tokenizer.encode("The capital of France is")])
        next_id = q7x2.forward(model, tokens, last_only=True).argmax(-1)
        ```
    """
    inputs = {"lengths": lengths, "token_types": token_types}
    inputs |= {"embeddings": embeddings, "positions": positions, "groups": groups}
    return _tapped_forward(Request(), model, tokens, last_only=last_only, **inputs)[0]


def _tapped_step(
    request: Request,
    model: Model,
    tokens: ArrayLike,
    cache: Cache,
    *,
    last_only: bool = False,
    **inputs: Any,
) -> tuple[tuple[Array, Cache], Taps]:
    ids, counts, overrides = checked_inputs(model, tokens, **inputs)
    check_cache(model, cache, counts)
    logits, cache, taps = run_model(model, ids, counts, cache, request, bool(last_only), overrides)
    return (logits, cache), taps


@tappable(_tapped_step)
def step(
    model: Model,
    tokens: ArrayLike,
    cache: Cache,
    *,
    lengths: ArrayLike | None = None,
    last_only: bool = False,
    embeddings: ArrayLike | None = None,
    positions: ArrayLike | None = None,
    groups: ArrayLike | None = None,
) -> tuple[Array, Cache]:
    """Compute the logits of tokens that continue the sequences in a cache.

    Jit it with `donate_argnames="cache"` to update the cache in place.

    Args:
        model: A model from `load`.
        tokens: Integer ids `[B, T]`, a row for each row of the cache.
        cache: From `init_cache`, or from the previous step.
        lengths: `[B]`: how many of each row's tokens are real. A row with 0 is left as it is.
        last_only: Compute logits only at each row's last real token.
        embeddings: As for `forward`.
        positions: As for `forward`. By default they go on from the cache's `lengths`.
        groups: As for `forward`. A group must lie within one step.

    Returns:
        Float32 logits `[B, T, V]`, or `[B, V]` with `last_only`, and the cache with these tokens.

    Raises:
        CapacityError: If a row would hold more than it has reserved. Under `jax.jit` nothing can
            be raised: that row then writes nothing, and the cache is marked `overflowed`.

    Example:
        ```python
        cache = q7x2.init_cache(model, max_tokens=256)
        logits, cache = q7x2.step(model, prompt, cache, last_only=True)
        logits, cache = q7x2.step(model, logits.argmax(-1)[:, None], cache, last_only=True)
        ```
    """
    inputs = {"lengths": lengths, "embeddings": embeddings}
    inputs |= {"positions": positions, "groups": groups}
    return _tapped_step(Request(), model, tokens, cache, last_only=last_only, **inputs)[0]


def _tapped_run_layer(
    request: Request, layer: Layer, x: Any, cache: Cache | None = None, *, lengths: Any = None
) -> tuple[tuple[Array, Cache | None], Taps]:
    x, width = jnp.asarray(x), layer.spec.stream_width
    if x.ndim != 3 or x.shape[-1] != width or not jnp.issubdtype(x.dtype, np.floating):
        raise ArgumentError(
            f"The input must be float [batch, length, {width}], not {x.dtype}{x.shape}."
        )
    counts = checked_lengths(lengths, *x.shape[:2])
    if cache is not None:
        check_cache(layer, cache, counts)
    return _run_layer(layer, x, counts, cache, request)


@tappable(_tapped_run_layer)
def run_layer(
    layer: Layer, x: ArrayLike, cache: Cache | None = None, *, lengths: ArrayLike | None = None
) -> tuple[Array, Cache | None]:
    """Run one layer on its own, as `forward` and `step` run each layer of a model.

    Args:
        layer: From `Layer.from_arrays`. Its taps are named as those of layer 0.
        x: The residual stream, float `[B, T, width]`, or several side by side. Activations have
            its dtype.
        cache: From `init_cache(layer)` or the previous call, if `x` continues earlier tokens.
        lengths: `[B]`: how many of each row's tokens are real. The rest is padding.

    Returns:
        The new stream `[B, T, width]`, and the cache with these tokens, or None without one.

    Example:
        ```python
        y, _ = q7x2.run_layer(layer, x)
        y, cache = q7x2.run_layer(layer, x, q7x2.init_cache(layer, batch=len(x)))
        ```
    """
    return _tapped_run_layer(Request(), layer, x, cache, lengths=lengths)[0]


@jax.jit
@on_auto_axes
def _run_layer(layer: Layer, x: Array, counts: Array, cache: Any, request: Request) -> Any:
    spec, stack = layer.spec, layer._stack
    positions = positions_of([spec], stack.arrays, x.shape[1], counts, cache)
    past = None
    if cache is not None:
        past, request = cache._view(0, 0), request.starting_at(lambda: cache.lengths)
    x, entries, own_taps = block(spec, stack, 0, x, positions, request, past=past)
    taps = OrderedDict((in_layer(0, name), value) for name, value in own_taps.items())
    request.check_found(list(taps))
    if cache is not None:
        cache = cache._advanced([jax.tree.map(lambda leaf: leaf[None], entries)], counts)
    return (x, cache), taps


@partial(jax.jit, static_argnames=("last_only", "pooled"))
def run_model(
    model: Model,
    tokens: Array,
    counts: Array,
    cache: Any,
    request: Request,
    last_only: bool,
    overrides: Overrides = NO_OVERRIDES,
    *,
    types: Array | None = None,
    pooled: bool = False,
) -> tuple[Array, Any, Taps]:
    """The pass behind `forward` and `step`, on checked input. `cache` may be None.

    Returns what `head` gives, the new cache and the taps. On a mesh they are replicated, except
    for the cache's heads, and for rows that come split over explicit axes.
    """
    rows, is_explicit = leading_axes(tokens, 1), explicit_mesh(tokens) is not None

    def run(cache: Any, *arguments: Any) -> tuple[Array, Any, Taps]:
        # Left to itself, XLA may shard the cache in another way, and then cannot reuse it.
        mesh = jax.sharding.get_abstract_mesh() if is_explicit else mesh_of(model)
        results = _run_model(last_only, pooled, constrained(cache, mesh), *arguments)
        return results if any(rows) else constrained(results, mesh_of(model))

    def shardings(mesh: AbstractMesh) -> tuple[NamedSharding, ...]:
        specs = rows, P(), P() if request.reduce else rows
        return tuple(NamedSharding(mesh, spec) for spec in specs)

    arguments = model, tokens, counts, request, overrides, types
    logits, advanced, taps = with_auto_axes(run, shardings, cache, *arguments)
    return logits, typed_like(advanced, cache), taps


def _run_model(
    last_only: bool,
    pooled: bool,
    cache: Any,
    model: Model,
    tokens: Array,
    counts: Array,
    request: Request,
    overrides: Overrides,
    types: Array | None,
) -> tuple[Array, Any, Taps]:
    spec, outer = model.spec, model._outer
    positions = positions_of(spec.layers, outer.arrays, tokens.shape[1], counts, cache, overrides)
    positions, mask = positions.of_tokens(tokens, outer.table), positions.mask
    if cache is not None:
        request = request.starting_at(lambda: cache.lengths)
    x, per_layer_inputs, taps = embed(
        spec, outer, tokens, mask, request, model.dtype, types, overrides.embeddings
    )
    x, entries, inner_taps = _run_layers(model, x, per_layer_inputs, positions, cache, request)
    if last_only:
        x = jnp.take_along_axis(x, jnp.maximum(counts - 1, 0)[:, None, None], axis=1, mode="clip")
        mask = counts[:, None] > 0
        request = request.starting_at(lambda: counts - 1 + (0 if cache is None else cache.lengths))
    logits, head_taps = head(spec, outer, x, mask, request, pooled)
    taps = taps | inner_taps | head_taps
    request.check_found(list(taps))
    if cache is not None:
        cache = cache._advanced(entries, counts)
    return logits[:, 0] if last_only else logits, cache, taps


def request_for_steps(
    model: Model, edit: EditFunctions, new_cache: Callable[[], Cache], size: int, last_only: bool
) -> Request:
    """The request that makes these edits in steps of `size` tokens, on a cache like the new one."""

    def taps_of(survey: Request) -> Taps:
        cache = new_cache()
        tokens = jnp.zeros((len(cache.lengths), size), jnp.int32)
        return run_model(model, tokens, cache.lengths, cache, survey, last_only)[2]

    return with_edits(Request(), edit, taps_of)


@jax.jit
@on_auto_axes
def embeddings_of(model: Model, tokens: Array) -> Array:
    """What the look-up gives for ids of any shape: the default of `forward`'s `embeddings`."""
    scope = Scope(model._outer, 0, jnp.ones(tokens.shape, bool), model.spec.norm_eps, Request())
    return scope.embed("token_embd", tokens)


def _run_layers(
    model: Model,
    x: Array,
    per_layer_inputs: Array | None,
    positions: Positions,
    cache: Cache | None,
    request: Request,
) -> tuple[Array, list[Store], Taps]:
    """The last layer's output, each stack's new cache entries, and the layers' taps.

    The layers only read the cache. The caller writes all their entries to it at once.
    """
    places = [locate_layer(model, layer) for layer in range(len(model.spec.layers))]
    layer_indices = [index for _, index in places]

    def body(kind: Kind, layer: Index, carry: Any, earlier: Results) -> tuple[Any, Any]:
        stack = model._stacks[kind.stack]
        stack = stack if kind.variants is None else stack.narrowed(kind.variants)
        spec = model.spec.layers[stack.layers[0]]
        index = layer if len(model._stacks) == 1 else jnp.array(layer_indices, jnp.int32)[layer]
        per_layer_input = None if per_layer_inputs is None else per_layer_inputs[:, :, layer]
        cached_at, shared_kv = (kind.stack, index), None
        if spec.mixer.borrows is not None:
            # A layer that shares its KV cache has a unique spec, so it is alone in its stack.
            cached_at = places[spec.mixer.borrows]
            shared, _ = earlier[cached_at[0]]
            shared_kv = jax.tree.map(itemgetter(0), shared)
        run_block = partial(block, shared_kv=shared_kv, per_layer_input=per_layer_input)

        @partial(jax.checkpoint, prevent_cse=False)  # remat: only each layer's input is saved
        def run(x: Array, picks: Array | None) -> tuple[Any, tuple[Store, Taps]]:
            past = None if cache is None else cache._view(*cached_at)
            x, entries, taps = run_block(
                spec, stack, index, x, positions, request, past=past, picks=picks
            )
            carry = x, entries.pop(PICKS, picks)
            is_needed = cache is not None or spec.mixer.lends is not None
            return carry, (entries if is_needed else {}, taps)

        return run(*carry)

    indexers = (layer.mixer.indexer for layer in model.spec.layers)
    lent = next((each.chosen for each in indexers if each and each.lends), 0)
    carry = x, jnp.zeros((*x.shape[:2], lent), jnp.int32) if lent else None
    by_stack = [Kind(stack) for stack, _ in places]
    by_format = [Kind(stack, model._stacks[stack].variants_of(index)) for stack, index in places]
    switching, narrowed = (
        partial(scan_layers, kinds, body, carry) for kinds in (by_stack, by_format)
    )
    if len(set(by_format)) == len(set(by_stack)):
        (x, _), results = switching()
    else:  # a switch on the format costs a CPU nothing, but would sync an accelerator with the host
        (x, _), results = lax.platform_dependent(cpu=switching, default=narrowed)
    entries = [results[stack][0] for stack in range(len(results))]
    return x, entries, layer_taps(request, places, {at: own for at, (_, own) in results.items()})
