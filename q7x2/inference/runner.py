"""The layer-by-layer runner: all of some tokens pass through a layer before the next is used.

So a model of any size needs one layer in memory. Imatrix collection, evaluation, sampling and each
stage of calibration attach to it:

    runner = Runner(model, in_batches(chunks))
    for weights in model.layers():
        for part in runner.advancing(weights):
            ...
"""

import copy
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Protocol, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree import static

from q7x2 import xla
from q7x2.inference.batches import Batch, TokenValues, batch_tokens
from q7x2.inference.parts import (
    ALL_EXPERTS,
    WATCHING,
    Activations,
    Part,
    Rows,
    finish,
    inputs_of,
    pulled_back,
    real_rows,
)
from q7x2.inference.streaming import LayerWeights, LayerwiseModel
from q7x2.io.names import EXPERTS_SUFFIX, in_layer
from q7x2.meshes import constrained, on_auto_axes
from q7x2.models.cache import Cache
from q7x2.models.layers.block import block
from q7x2.models.layers.feed_forward import EXPERTS_SUM, dense
from q7x2.models.layers.inputs import Overrides, positions_of
from q7x2.models.layers.scope import Scope
from q7x2.models.mixers import MixerSpec, mixer_for
from q7x2.models.mixers.base import PICKS
from q7x2.models.pages import Store
from q7x2.models.spec import Dense, LayerSpec, Routed
from q7x2.models.taps import Request, Site, Taps
from q7x2.models.weights.banks import Stack
from q7x2.models.weights.host_table import HostTable
from q7x2.models.weights.sharding import data_size

LEAST_ROWS = 64  # in a batch


class LayerInput(NamedTuple):
    """The activations that a layer computes one batch from. Each is `[B, T, ...]`."""

    x: Any
    per_layer_input: Any
    shared_kv: Any
    experts_sum: Any  # if the runner computes it


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Past:
    """What a layer attends to in a decode step: the `store` of the mixer `owner` in a KV cache."""

    store: Store
    cache: Cache
    owner: MixerSpec = static()


class LayerCaches(Protocol):
    """A KV cache that is read and written a layer at a time."""

    def past(self, number: int) -> Past: ...

    def add(self, number: int, entries: Store) -> None: ...


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class BoundLayer:
    """`block` with one layer's weights and one batch's positions. No gradient reaches these."""

    stack: Stack
    index: int | None
    outer_arrays: dict[str, Array]
    lengths: Any
    overrides: Overrides
    past: Past | None
    spec: LayerSpec = static()
    tokens: Any = None  # for a layer that `needs_model`, as are the next two
    picks: Any = None
    table: HostTable | None = static(default=None)

    def __call__(
        self, request: Request, given: LayerInput, after_mixer: bool = False
    ) -> tuple[Array, Store, Taps]:
        """It gives KV entries only for a cache or a later layer, and any picks that it lends."""
        stack, past, length = self.stack, self.past, given.x.shape[1]
        if given.experts_sum is not None:
            stack = replace(stack, arrays={**stack.arrays, EXPERTS_SUM: given.experts_sum[None]})
        cache = None if past is None else past.cache
        positions = positions_of(
            [self.spec], self.outer_arrays, length, self.lengths, cache, self.overrides
        )
        x, entries, taps = block(
            self.spec,
            stack,
            0 if self.index is None else self.index,
            given.x,
            positions if self.tokens is None else positions.of_tokens(self.tokens, self.table),
            request,
            past=past and mixer_for(past.owner).view(past.store, 0, past.cache),
            shared_kv=given.shared_kv,
            per_layer_input=given.per_layer_input,
            picks=self.picks,
            after_mixer=after_mixer,
        )
        is_needed = past is not None or self.spec.mixer.lends is not None
        return x, {name: entries[name] for name in entries if is_needed or name == PICKS}, taps


class Routing(NamedTuple):
    """What a router decides."""

    x: Any  # the experts' input, `[..., width]`
    shares: Any  # the weights of each token's experts, `[..., k]`
    chosen: Any  # their numbers, `[..., k]`

    @classmethod
    def of(cls, taps: Taps) -> "Routing":
        return cls(*(taps[f"experts.{name}"].value for name in ("tokens", "weights", "chosen")))


class Experts:
    """A layer's experts, and the tokens that each must run on.

    Attributes:
        loads: How many tokens chose each expert, `[E]`.
    """

    def __init__(self, weights: LayerWeights, routing: TokenValues, batches: Sequence[Batch]):
        assert weights.spec.routed is not None
        assert weights.experts is not None
        self._spec, self._read, self._routing = weights.spec.routed, weights.experts, routing.rows
        is_real = np.concatenate([batch.mask.ravel() for batch in batches])
        chosen = np.where(is_real[:, None], self._routing.chosen, self._spec.experts).ravel()
        self._choices = np.argsort(chosen, kind="stable")  # each expert's, in turn
        self.loads = np.bincount(chosen, minlength=self._spec.experts)[: self._spec.experts]
        # An expert's last batch is half empty on average, so it gets at least four.
        quarter = max(int(self.loads.mean()) // 4, LEAST_ROWS)
        self._size = min(
            1 << (quarter.bit_length() - 1), batch_tokens() * data_size(weights.stack.mesh)
        )

    def forward(self, expert: int, sums: TokenValues, watch: bool) -> Iterator[Rows]:
        """Run an expert, and add its weighted outputs to `sums`. Inputs come with `watch`."""
        for stack, tokens, _, x, shares in self._batches(expert):
            count = len(tokens)
            inputs, y = _forward(self._spec, watch, stack, x, shares, count)
            sums.rows[tokens] += np.asarray(y)[:count]
            yield Rows(inputs, count, shares)

    def backward(
        self, expert: int, at_sums: TokenValues, at_routing: TokenValues
    ) -> Iterator[Rows]:
        """Add an expert's part to the gradients at the routing's `x` and `shares`."""
        all_at_x, all_at_shares = at_routing.rows
        for stack, tokens, slots, x, shares in self._batches(expert):
            count, at_y = len(tokens), self._padded(at_sums.rows[tokens])
            inputs, gradients, (at_x, at_shares) = _backward(
                self._spec, stack, x, shares, count, at_y
            )
            all_at_x[tokens] += np.asarray(at_x)[:count]
            all_at_shares[tokens, slots] = np.asarray(at_shares)[:count]
            yield Rows(inputs, count, shares, gradients)

    def _batches(self, expert: int) -> Iterator[tuple[Any, ...]]:
        """The expert's weights, some tokens, its place among their choices, inputs and shares."""
        first, load = int(self.loads[:expert].sum()), int(self.loads[expert])
        stack = self._read(expert) if load else None
        choices = self._choices[first : first + load]
        for start in range(0, load, self._size):
            tokens, slots = np.divmod(choices[start : start + self._size], self._spec.chosen)
            x, shares = self._routing.x[tokens], self._routing.shares[tokens, slots]
            yield stack, tokens, slots, self._padded(x), self._padded(shares)

    def _padded(self, rows: np.ndarray) -> np.ndarray:
        missing = np.zeros((self._size - len(rows), *rows.shape[1:]), rows.dtype)
        return np.concatenate([rows, missing]) if len(missing) else rows


class Runner:
    """The activations of some batches of tokens, on their way through a model.

    Each layer's weights are an argument, so they may differ from those of `model`.

    Attributes:
        states: Each batch's input to the next layer, `[B, T, stream_width]`.
        per_layer_inputs: Each batch's per-layer embeddings, `[B, T, layers, side_width]`, if any.
        shared_kv: The keys and values that later layers will use, by the layer that made them.
    """

    def __init__(
        self, model: LayerwiseModel, batches: Sequence[Batch], caches: LayerCaches | None = None
    ) -> None:
        self.model, self.batches, self._caches = model, batches, caches
        self.tokens = sum(batch.tokens for batch in batches)
        self.states, self.per_layer_inputs = self.new_values(), self.new_values()
        self.shared_kv: dict[int, TokenValues] = defaultdict(partial(model.new_values, batches))
        self._picks: dict[int, TokenValues] = defaultdict(partial(model.new_values, batches))
        self._picked: set[tuple[int, int]] = set()  # the layers and batches that `_picks` has
        for number, embedded in enumerate(model.embed(batches)):
            self.states[number], self.per_layer_inputs[number] = embedded

    def run(self, after_layer: Callable[[], object] = lambda: None) -> Self:
        """Run all the model's layers. Only the states are kept."""
        for weights in self.model.layers(after_layer):
            self.advance(weights)
        del self.per_layer_inputs, self.shared_kv, self._picks
        return self

    def first(self, count: int) -> Self:
        """A runner of only the first batches, with a view of their activations."""
        view = copy.copy(self)
        view.batches, view.states = self.batches[:count], self.states.first(count)
        view.tokens = sum(batch.tokens for batch in view.batches)
        view.per_layer_inputs = self.per_layer_inputs.first(count)
        view.shared_kv = {owner: each.first(count) for owner, each in self.shared_kv.items()}
        return view

    def advance(self, weights: LayerWeights) -> None:
        """Run the next layer."""
        finish(self._parts(weights, watch=False))

    def advancing(self, weights: LayerWeights) -> Iterator[Part]:
        """Run the next layer, and give its matrices' inputs on the way.

        The first part is the layer without any streamed experts, which follow in order. Read each
        before taking the next.
        """
        return self._parts(weights, watch=True)

    def head_inputs(self) -> Iterator[Part]:
        """What the head gets after the last layer, as one part."""
        inputs, numbered = self.model.head_inputs(), enumerate(self.batches)
        rows = (Rows(inputs(batch.mask, self.states[n]), batch.tokens) for n, batch in numbered)
        yield Part("", self.tokens, rows)

    def new_values(self) -> TokenValues:
        return self.model.new_values(self.batches)

    def bound(
        self, weights: LayerWeights, number: int, sums: TokenValues | None
    ) -> tuple[BoundLayer, LayerInput]:
        """The layer and its input for one batch. Without `sums`, streamed experts give zeros."""
        batch, x, embedded = self.batches[number], self.states[number], self.per_layer_inputs
        layer = BoundLayer(
            weights.stack,
            weights.index,
            self.model.outer.arrays,
            batch.lengths,
            Overrides(positions=batch.patches and batch.patches.places),
            self._caches.past(weights.number) if self._caches else None,
            weights.spec,
        )
        if weights.spec.needs_model:
            picks, table = self._lent_picks(weights, number), self.model.outer.table
            layer = replace(layer, tokens=batch.ids, picks=picks, table=table)
        own, owner, experts_sum = embedded.view(number), weights.spec.mixer.borrows, None
        if weights.experts is not None:
            experts_sum = zero_experts(weights.spec, *x.shape[:2]) if sums is None else sums[number]
        shared_kv = None if owner is None else self.shared_kv[owner][number]
        own = None if own is None else own[:, :, weights.number]
        return layer, LayerInput(x, own, shared_kv, experts_sum)

    def run_experts(self, weights: LayerWeights) -> tuple[Experts, TokenValues]:
        """The next layer's experts, and the sum of their outputs. The states do not change."""
        routing, sums = self.new_values(), self._zero_sums(weights.spec)
        finish(self._without_experts(weights, routing, None, watch=False, moves=False))
        experts = Experts(weights, routing, self.batches)
        for expert in range(len(experts.loads)):
            finish(experts.forward(expert, sums, watch=False))
        return experts, sums

    def _lent_picks(self, weights: LayerWeights, number: int) -> Any:
        """The picks that a layer borrows. A batch of short texts has none."""
        lenders = [at for at in self._picks if at < weights.number and (at, number) in self._picked]
        return self._picks[max(lenders)][number] if lenders else None

    def _parts(self, weights: LayerWeights, watch: bool) -> Iterator[Part]:
        prefix, routing, known = in_layer(weights.number), self.new_values(), None
        if watch and weights.experts and _projects_after_experts(weights.spec):
            known = self.run_experts(weights)[1]
        batches = self._without_experts(weights, routing, known, watch, moves=True)
        yield Part(prefix, self.tokens, batches)
        finish(batches)
        if weights.experts is None:
            return
        experts, sums = Experts(weights, routing, self.batches), self._zero_sums(weights.spec)
        for expert, load in enumerate(experts.loads.tolist()):
            batches = experts.forward(expert, sums, watch)
            yield Part(prefix, load, batches, expert)
            finish(batches)
        for number in range(len(self.batches)):
            self.states[number] = _after_experts(*self.bound(weights, number, sums))

    def _without_experts(
        self,
        weights: LayerWeights,
        routing: TokenValues,
        sums: TokenValues | None,
        watch: bool,
        moves: bool,
    ) -> Iterator[Rows]:
        """Fills `routing`. With streamed experts, the states move only past the mixer."""
        for number, batch in enumerate(self.batches):
            inputs, routing[number], moved = _run(watch, moves, *self.bound(weights, number, sums))
            if moves:
                self.states[number], entries = moved
                if PICKS in entries:
                    self._picks[weights.number][number] = entries.pop(PICKS)
                    self._picked.add((weights.number, number))
                if weights.spec.mixer.lends is not None:
                    self.shared_kv[weights.number][number] = entries
                if self._caches is not None:
                    self._caches.add(weights.number, entries)
            yield Rows(inputs, batch.tokens)

    def _zero_sums(self, spec: LayerSpec) -> TokenValues:
        sums = self.new_values()
        sums.allocate(zero_experts(spec, 1, 1))
        return sums


def zero_experts(spec: LayerSpec, *tokens: int) -> np.ndarray:
    """Float32 zeros in the shape of the experts' input and output, for tokens of this shape."""
    assert spec.routed is not None
    return np.zeros((*tokens, spec.routed.latent_width or spec.width), np.float32)


def _projects_after_experts(spec: LayerSpec) -> bool:
    """Whether the input of one of the layer's matrices depends on its experts' output."""
    return bool(spec.side_width or (spec.routed and spec.routed.latent_width))


@xla.repeatable_jit(0, 1)
@on_auto_axes
def _run(watch: bool, moves: bool, layer: BoundLayer, given: LayerInput) -> Any:
    """The inputs, the routing, and the new states. XLA skips the work for what is not returned."""
    x, entries, taps = layer(WATCHING, given)
    inputs, routing = inputs_of(taps), None
    if given.experts_sum is not None:
        x, routing = taps["mixer.residual"].value, Routing.of(taps)
        weighted = routing.x * jnp.sqrt(jnp.square(routing.shares).mean(-1, keepdims=True))
        inputs[ALL_EXPERTS] = real_rows(Site(weighted, taps["experts.tokens"].mask))
    results = inputs if watch else {}, routing, (x, entries) if moves else None
    return constrained(results, layer.stack.mesh)  # so that every host can read them


@xla.repeatable_jit()
def _after_experts(layer: BoundLayer, given: LayerInput) -> Array:
    return layer(Request(), given, after_mixer=True)[0]


def _expert(
    spec: Routed, stack: Stack, count: Array, request: Request, x: Array, shares: Array
) -> tuple[Array, Taps]:
    """An expert is a dense feed-forward. Its output `[rows, width]` is weighted by `shares`."""
    scope = Scope(stack, 0, jnp.arange(len(x))[None] < count, 0.0, request)
    one = Dense(spec.width, spec.activation, spec.fused, spec.gated, spec.limit)
    y = dense(one, scope, x[None], EXPERTS_SUFFIX)
    taps = OrderedDict((_stored_name(spec, name), site) for name, site in scope.taps.items())
    return y[0].astype(jnp.float32) * shares[:, None], taps


def _stored_name(spec: Routed, name: str) -> str:
    return name.replace("ffn_up", "ffn_gate_up") if spec.fused else name


@xla.repeatable_jit(0, 1)
def _forward(
    spec: Routed, watch: bool, stack: Stack, x: Array, shares: Array, count: Array
) -> tuple[Activations, Array]:
    y, taps = _expert(spec, stack, count, WATCHING if watch else Request(), x, shares)
    return inputs_of(taps), y


@xla.repeatable_jit(0)
def _backward(
    spec: Routed, stack: Stack, x: Array, shares: Array, count: Array, at_y: Array
) -> Any:
    run = partial(_expert, spec, stack, count)
    inputs, gradients, at_primals = pulled_back(run, (x, shares), lambda _: at_y)
    return inputs, {_stored_name(spec, name): g for name, g in gradients.items()}, at_primals
