"""The backward pass, a layer at a time, from each layer's saved input.

It differentiates the log-likelihood of targets that are drawn from the model's own outputs. The
covariance of such gradients is the Fisher information, which is the curvature of the KL divergence.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from q7x2 import xla
from q7x2.inference.batches import Batch, TokenValues, scratch_array
from q7x2.inference.experts import Routing
from q7x2.inference.head import compared, head_tiles, run_head, tile_logits
from q7x2.inference.layered import Embedding, LayerWeights, StreamedModel
from q7x2.inference.parts import Part, Rows, finish, pulled_back
from q7x2.inference.runner import LayerInput, Stream, run_block
from q7x2.io.names import in_layer
from q7x2.models.spec import LayerSpec, ModelSpec
from q7x2.models.taps import Request, Taps
from q7x2.models.weights.banks import Stack


def backward(
    model: StreamedModel,
    batches: Sequence[Batch],
    seed: int,
    after_layer: Callable[[], object] = lambda: None,
) -> Iterator[Part]:
    """Every matrix's inputs and gradients: the head's tiles, the layers, and then the embedding.

    Layers come last to first, each with its experts before its other matrices. Read a part before
    taking the next. `after_layer` is called twice for each layer: going forward, and going back.
    """
    stream, count = Stream(model, batches), len(model.spec.layers)
    states = stream.states.rows
    saved = scratch_array((count, *states.shape), states.dtype, model.scratch)
    for number in range(count):
        saved[number] = states
        stream.advance(LayerWeights(model, number))
        after_layer()

    gradients, key = _Gradients(stream), jax.random.key(seed % 2**31)
    yield from _finished(gradients.through_head(key))
    for number in reversed(range(count)):
        stream.layer, stream.states.rows = number, saved[number]
        yield from _finished(gradients.through_layer(LayerWeights(model, number)))
        after_layer()
    yield Part("", stream.tokens, gradients.through_embedding())


def _finished(parts: Iterator[Part]) -> Iterator[Part]:
    """The gradients must pass through a part whether or not anybody reads it."""
    for part in parts:
        yield part
        finish(part.batches)


class _Gradients:
    """The gradients at a stream's states, per-layer inputs and lent entries, on their way back."""

    def __init__(self, stream: Stream) -> None:
        self._stream, self._spec = stream, stream.model.spec
        self._states, self._per_layer_inputs = (
            stream.states.cleared(),
            stream.per_layer_inputs.cleared(),
        )
        self._lent = {lender: entries.cleared() for lender, entries in stream.lent.items()}

    def through_head(self, key: Array) -> Iterator[Part]:
        stream = self._stream
        if self._spec.pooling is not None:
            yield Part("", sum(map(_text_count, stream.batches)), self._through_pooling(key))
            return
        draws = _draw_targets(stream, key)
        for tile, outer in head_tiles(stream.model):
            yield Part("", stream.tokens, self._through_tile(tile, outer, draws), tile=tile)

    def through_layer(self, weights: LayerWeights) -> Iterator[Part]:
        stream, prefix = self._stream, in_layer(self._stream.layer)
        sums, at_routing = None, stream.new_values()
        if (routed := weights.spec.routed) is not None:
            experts, sums = stream.run_experts(weights)
            shares = np.zeros((1, 1, routed.chosen), np.float32)
            at_routing.allocate((stream.states.view(0), shares))
            at_sums = stream.new_values()
            for number in range(len(stream.batches)):  # the experts' own gradients are still zero
                at_sums[number] = self._pull(weights, number, sums, at_routing)[2].experts_sum
            for expert, load in enumerate(experts.loads.tolist()):
                yield Part(prefix, load, experts.backward(expert, at_sums, at_routing), expert)
        yield Part(prefix, stream.tokens, self._through_block(weights, sums, at_routing))

    def through_embedding(self) -> Iterator[Rows]:
        embedding = Embedding(self._stream.model, self._stream.outer)
        for number, batch in enumerate(self._stream.batches):
            yield embedding.backward(batch, (self._states[number], self._per_layer_inputs[number]))

    def _through_pooling(self, key: Array) -> Iterator[Rows]:
        stream = self._stream
        for number, batch in enumerate(stream.batches):
            given = stream.outer, batch.mask, stream.states[number], jax.random.fold_in(key, number)
            inputs, gradients, (self._states[number],) = _pooling(self._spec, *given)
            yield Rows(inputs, _text_count(batch), gradients=gradients)

    def _through_tile(self, tile: slice, outer: Stack, draws: TokenValues) -> Iterator[Rows]:
        for number, batch in enumerate(self._stream.batches):
            x, (targets, log_totals) = self._stream.states[number], draws[number]
            inputs, gradients, (at_x,) = _tile(
                self._spec, outer, batch.mask, x, targets - tile.start, log_totals
            )
            self._states.add(number, at_x)
            yield Rows(inputs, int(batch.lengths.sum()), gradients=gradients)

    def _through_block(
        self, weights: LayerWeights, sums: TokenValues | None, at_routing: TokenValues
    ) -> Iterator[Rows]:
        for number, batch in enumerate(self._stream.batches):
            inputs, gradients, at_input = self._pull(weights, number, sums, at_routing)
            self._states[number] = at_input.x
            if at_input.per_layer_input is not None:
                self._per_layer_inputs.view(number)[:, :, self._stream.layer] = (
                    at_input.per_layer_input
                )
            if (lender := weights.spec.mixer.borrows) is not None:
                self._lent[lender].add(number, at_input.borrowed)
            yield Rows(inputs, int(batch.lengths.sum()), gradients=gradients)

    def _pull(
        self, weights: LayerWeights, number: int, sums: TokenValues | None, at_routing: TokenValues
    ) -> Any:
        stream, lends = self._stream, weights.spec.mixer.lends
        at_entries = {} if lends is None else self._lent[lends][number]
        return _layer(
            weights.spec,
            weights.stack,
            stream.outer.arrays,
            stream.batches[number].lengths,
            stream.layer_input(weights, number, sums),
            (self._states[number], at_entries, at_routing[number]),
        )


def _text_count(batch: Batch) -> int:
    return int(np.count_nonzero(batch.lengths))


def _draw_targets(stream: Stream, key: Array) -> TokenValues:
    """For each position, a token drawn from the model, and the log of its softmax's total."""
    draws = stream.new_values()
    draws.allocate((np.zeros((1, 1), np.int32), np.zeros((1, 1), np.float32)))
    draws.rows[1].fill(-np.inf)
    for tile, outer in head_tiles(stream.model):
        for number in range(len(stream.batches)):
            logits = tile_logits(stream.model.spec, outer, stream.states[number])
            draws[number] = _redrawn(*draws[number], logits, tile.start, key, number)
    return draws


@xla.repeatable_jit()
def _redrawn(
    targets: Array, log_totals: Array, logits: Array, first: Array, key: Array, number: Array
) -> tuple[Array, Array]:
    """A draw from one more tile replaces the last, with the tile's share of the total so far."""
    within, between = jax.random.split(jax.random.fold_in(jax.random.fold_in(key, number), first))
    own = jax.nn.logsumexp(logits, axis=-1)
    log_totals = jnp.logaddexp(log_totals, own)
    is_replaced = jax.random.uniform(between, own.shape, own.dtype) < jnp.exp(own - log_totals)
    drawn = (first + jax.random.categorical(within, logits)).astype(targets.dtype)
    return jnp.where(is_replaced, drawn, targets), log_totals


@xla.repeatable_jit(0)
def _tile(
    spec: ModelSpec, outer: Stack, mask: Array, x: Array, targets: Array, log_totals: Array
) -> Any:
    def at_logits(logits: Array) -> Array:
        is_target = jax.nn.one_hot(targets, logits.shape[-1], dtype=logits.dtype)
        return jnp.where(mask[..., None], is_target - jnp.exp(logits - log_totals[..., None]), 0)

    return pulled_back(partial(run_head, spec, outer, mask), (x,), at_logits)


@xla.repeatable_jit(0)
def _pooling(spec: ModelSpec, outer: Stack, mask: Array, x: Array, key: Array) -> Any:
    """The target is the output plus normal noise, so the gradient is that noise."""
    is_real = mask[:, :1, None]

    def run(request: Request, x: Array) -> tuple[Array, Taps]:
        pooled, taps = run_head(spec, outer, mask, request, x)
        return compared(spec, pooled), taps

    inputs, gradients, (at_x,) = pulled_back(
        run, (x,), lambda y: jnp.where(is_real, jax.random.normal(key, y.shape, y.dtype), 0)
    )
    # A text of length 0 has a vector of zeros, whose direction has no gradient.
    gradients = {name: jnp.where(is_real[:, 0], g, 0) for name, g in gradients.items()}
    return inputs, gradients, [jnp.where(is_real, at_x, 0)]


@xla.repeatable_jit(0)
def _layer(
    spec: LayerSpec,
    stack: Stack,
    outer_arrays: dict[str, Array],
    lengths: Array,
    given: LayerInput,
    gradient: Any,
) -> Any:
    """`gradient` is at the layer's output, at its lent entries, and at what its experts get."""

    def run(request: Request, given: LayerInput) -> tuple[Any, Taps]:
        x, entries, taps = run_block(spec, stack, outer_arrays, lengths, request, given)
        return (x, entries, spec.routed and Routing.of(taps)[:2]), taps

    inputs, gradients, (at_input,) = pulled_back(run, (given,), lambda _: gradient)
    return inputs, gradients, at_input
