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
from q7x2.errors import ArgumentError
from q7x2.inference.batches import Batch, TokenValues, scratch_array
from q7x2.inference.evaluation import compared, tile_logits
from q7x2.inference.parts import Part, Rows, finish, pulled_back
from q7x2.inference.runner import BoundLayer, LayerInput, Routing, Runner, zero_experts
from q7x2.inference.streaming import LayerWeights, StreamedModel, embed_rows
from q7x2.io.names import in_layer
from q7x2.models.layers.head import head
from q7x2.models.mixers.base import PICKS
from q7x2.models.spec import ModelSpec
from q7x2.models.taps import Request, Taps
from q7x2.models.weights.banks import Stack


class Tape:
    """A forward pass that saves each layer's input for its first `count` batches, to go back on.

    Attributes:
        runner: Runs all the batches.
        tokens: How many are in the saved batches.
    """

    def __init__(self, model: StreamedModel, batches: Sequence[Batch], count: int) -> None:
        self._model, self._count, self.runner = model, count, Runner(model, batches)
        self.tokens = sum(batch.tokens for batch in batches[:count])
        like = self.runner.states.first(count).rows
        shape = len(model.spec.layers), *like.shape
        self._inputs = scratch_array(shape, like.dtype, model.scratch)

    def advancing(self, weights: LayerWeights) -> Iterator[Part]:
        """As `Runner.advancing`."""
        self._inputs[weights.number] = self.runner.states.first(self._count).rows
        return self.runner.advancing(weights)

    def backward(
        self, seed: int, after_layer: Callable[[], object] = lambda: None
    ) -> Iterator[tuple[str, Iterator[Part]]]:
        """Every matrix's inputs and gradients: the head's tiles, the layers, and the embedding.

        Parts come in groups, each after its prefix. Layers come last to first, each with its
        experts before its other matrices. Read a part before taking the next.
        """
        model, runner = self._model, self.runner.first(self._count)
        gradients = _Gradients(model, runner)
        yield from _group("", gradients.through_head(jax.random.key(seed % 2**31)))
        for weights in model.layers(after_layer, reverse=True):
            runner.states.rows = self._inputs[weights.number]
            yield from _group(in_layer(weights.number), gradients.through_layer(weights))
        if not model.spec.layers[0].is_draft:  # whose gradients would go on into the main model
            yield "", iter([Part("", runner.tokens, gradients.through_embedding())])


def _group(prefix: str, parts: Iterator[Part]) -> Iterator[tuple[str, Iterator[Part]]]:
    """The gradients must pass through each part whether or not anybody reads it."""

    def finished() -> Iterator[Part]:
        for part in parts:
            yield part
            finish(part.batches)

    yield prefix, (group := finished())
    finish(group)


class _Gradients:
    """The gradients at a runner's states, per-layer inputs and shared KV, on their way back."""

    def __init__(self, model: StreamedModel, runner: Runner) -> None:
        self._model, self._runner, self._spec = model, runner, model.spec
        self._states = runner.states.cleared()
        self._per_layer_inputs = runner.per_layer_inputs.cleared()
        self._shared_kv = {owner: entries.cleared() for owner, entries in runner.shared_kv.items()}

    def through_head(self, key: Array) -> Iterator[Part]:
        runner = self._runner
        if self._spec.pooling is not None:
            yield Part("", sum(map(_text_count, runner.batches)), self._through_pooling(key))
            return
        draws = _draw_targets(runner, key)
        for tile, outer in runner.model.head_tiles():
            yield Part("", runner.tokens, self._through_tile(tile, outer, draws), tile=tile)

    def through_layer(self, weights: LayerWeights) -> Iterator[Part]:
        runner, prefix = self._runner, in_layer(weights.number)
        sums, at_routing = None, runner.new_values()
        if (routed := weights.spec.routed) is not None:
            experts, sums = runner.run_experts(weights)
            shares = np.zeros((1, 1, routed.chosen), np.float32)
            tokens = zero_experts(weights.spec, 1, 1).astype(runner.states.rows.dtype)
            at_routing.allocate((tokens, shares))
            at_sums = runner.new_values()
            for number in range(len(runner.batches)):  # the experts' own gradients are still zero
                at_sums[number] = self._pull(weights, number, sums, at_routing)[2].experts_sum
            for expert, load in enumerate(experts.loads.tolist()):
                yield Part(prefix, load, experts.backward(expert, at_sums, at_routing), expert)
        yield Part(prefix, runner.tokens, self._through_block(weights, sums, at_routing))

    def through_embedding(self) -> Iterator[Rows]:
        model, batches = self._model, self._runner.batches
        for number, rows in enumerate(model.table_rows(batches)):
            batch, at_y = batches[number], (self._states[number], self._per_layer_inputs[number])
            inputs, gradients = _embedding(
                self._spec, model.dtype, model.outer, rows, batch.mask, at_y
            )
            inputs[tuple(rows)] = jax.device_put(batch.ids.ravel())
            yield Rows(inputs, batch.tokens, gradients=gradients)

    def _through_pooling(self, key: Array) -> Iterator[Rows]:
        runner = self._runner
        for number, batch in enumerate(runner.batches):
            given = (
                runner.model.outer,
                batch.mask,
                runner.states[number],
                jax.random.fold_in(key, number),
            )
            inputs, gradients, (self._states[number],) = _pooling(self._spec, *given)
            yield Rows(inputs, _text_count(batch), gradients=gradients)

    def _through_tile(self, tile: slice, outer: Stack, draws: TokenValues) -> Iterator[Rows]:
        for number, batch in enumerate(self._runner.batches):
            x, (targets, log_totals) = self._runner.states[number], draws[number]
            inputs, gradients, (at_x,) = _tile(
                self._spec, outer, batch.mask, x, targets - tile.start, log_totals
            )
            self._states.add(number, at_x)
            yield Rows(inputs, batch.tokens, gradients=gradients)

    def _through_block(
        self, weights: LayerWeights, sums: TokenValues | None, at_routing: TokenValues
    ) -> Iterator[Rows]:
        for number, batch in enumerate(self._runner.batches):
            inputs, gradients, at_input = self._pull(weights, number, sums, at_routing)
            self._states[number] = at_input.x
            if at_input.per_layer_input is not None:
                self._per_layer_inputs.view(number)[:, :, weights.number] = at_input.per_layer_input
            if (owner := weights.spec.mixer.borrows) is not None:
                self._shared_kv[owner].add(number, at_input.shared_kv)
            yield Rows(inputs, batch.tokens, gradients=gradients)

    def _pull(
        self, weights: LayerWeights, number: int, sums: TokenValues | None, at_routing: TokenValues
    ) -> Any:
        shared_kv = self._shared_kv.get(weights.number)
        at_y = self._states[number], shared_kv[number] if shared_kv else {}, at_routing[number]
        return _layer(*self._runner.bound(weights, number, sums), at_y)


def _text_count(batch: Batch) -> int:
    return int(np.count_nonzero(batch.lengths))


def _draw_targets(runner: Runner, key: Array) -> TokenValues:
    """For each position, a token drawn from the model, and the log of its softmax's total."""
    draws = runner.new_values()
    draws.allocate((np.zeros((1, 1), np.int32), np.zeros((1, 1), np.float32)))
    draws.rows[1].fill(-np.inf)
    for tile, outer in runner.model.head_tiles():
        for number in range(len(runner.batches)):
            logits = tile_logits(runner.model.spec, outer, runner.states[number])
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
    drawn = first + _by_inversion(within, jnp.exp(logits - own[..., None]))
    return jnp.where(is_replaced, drawn.astype(targets.dtype), targets), log_totals


def _by_inversion(key: Array, odds: Array) -> Array:
    """An index along the last axis. `categorical` would need a random number for every one."""
    totals = odds.cumsum(-1)
    drawn = jax.random.uniform(key, (*odds.shape[:-1], 1), odds.dtype) * totals[..., -1:]
    return (totals[..., :-1] <= drawn).sum(-1)


@xla.repeatable_jit(0)
def _tile(
    spec: ModelSpec, outer: Stack, mask: Array, x: Array, targets: Array, log_totals: Array
) -> Any:
    def at_logits(logits: Array) -> Array:
        is_target = jax.nn.one_hot(targets, logits.shape[-1], dtype=logits.dtype)
        return jnp.where(mask[..., None], is_target - jnp.exp(logits - log_totals[..., None]), 0)

    return pulled_back(lambda request, x: head(spec, outer, x, mask, request), (x,), at_logits)


@xla.repeatable_jit(0)
def _pooling(spec: ModelSpec, outer: Stack, mask: Array, x: Array, key: Array) -> Any:
    """The target is the output plus normal noise, so the gradient is that noise."""
    is_real = mask[:, :1, None]

    def run(request: Request, x: Array) -> tuple[Array, Taps]:
        pooled, taps = head(spec, outer, x, mask, request, pooled=True)
        return compared(spec, pooled), taps

    inputs, gradients, (at_x,) = pulled_back(
        run, (x,), lambda y: jnp.where(is_real, jax.random.normal(key, y.shape, y.dtype), 0)
    )
    # A text of length 0 has a vector of zeros, whose direction has no gradient.
    gradients = {name: jnp.where(is_real[:, 0], g, 0) for name, g in gradients.items()}
    return inputs, gradients, [jnp.where(is_real, at_x, 0)]


@xla.repeatable_jit()
def _layer(layer: BoundLayer, given: LayerInput, gradient: Any) -> Any:
    """`gradient` is at the layer's output, at its shared KV, and at what its experts get."""

    def run(request: Request, given: LayerInput) -> tuple[Any, Taps]:
        x, entries, taps = layer(request, given)
        entries.pop(PICKS, None)
        return (x, entries, layer.spec.routed and Routing.of(taps)[:2]), taps

    inputs, gradients, (at_input,) = pulled_back(run, (given,), lambda _: gradient)
    return inputs, gradients, at_input


@xla.repeatable_jit(0, 1)
def _embedding(
    spec: ModelSpec, dtype: str, outer: Stack, rows: dict[str, Array], mask: Array, gradient: Any
) -> Any:
    return pulled_back(partial(embed_rows, spec, dtype, outer, rows, mask), (), lambda _: gradient)[
        :2
    ]


def check_gradient(name: str, sums: np.ndarray) -> None:
    if not np.isfinite(sums).all():
        raise ArgumentError(f"The gradient at {name.removesuffix('.weight')} is NaN or infinite.")
