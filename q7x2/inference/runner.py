"""The forward pass, a layer at a time."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from q7x2 import xla
from q7x2.inference.batches import Batch, TokenValues
from q7x2.inference.experts import Experts, Routing
from q7x2.inference.layered import Embedding, LayerWeights, StreamedModel, outer_weights
from q7x2.inference.parts import ALL_EXPERTS, WATCHING, Part, Rows, finish, inputs_of, real_rows
from q7x2.io.names import in_layer
from q7x2.models.layers.block import block
from q7x2.models.layers.feed_forward import EXPERTS_SUM
from q7x2.models.layers.inputs import positions_of
from q7x2.models.pages import Store
from q7x2.models.spec import LayerSpec
from q7x2.models.taps import Request, Site, Taps
from q7x2.models.weights.banks import Stack


class LayerInput(NamedTuple):
    """All that a layer computes one batch from, beside its weights. Each is `[B, T, ...]`."""

    x: Any
    per_layer_input: Any
    borrowed: Any
    experts_sum: Any


class Stream:
    """The residual streams of some batches of tokens, on their way through a model.

    Each layer's weights are an argument, so they may differ from those of `model`.

    Attributes:
        layer: The number of the next layer to run.
        states: Each batch's input to that layer, `[B, T, width]`.
        per_layer_inputs: Each batch's further embeddings, `[B, T, layers, side_width]`, if any.
        lent: The keys and values that later layers will borrow, by the lender's number.

    Example:
        ```python
        stream = Stream(model, in_batches(chunks))
        for number in range(len(model.spec.layers)):
            for part in stream.advancing(LayerWeights(model, number)):
                ...
        ```
    """

    def __init__(self, model: StreamedModel, batches: Sequence[Batch]) -> None:
        self.model, self.batches, self.outer = model, batches, outer_weights(model)
        self.tokens = sum(int(batch.lengths.sum()) for batch in batches)
        self.states, self.per_layer_inputs = self.new_values(), self.new_values()
        self.lent: dict[int, TokenValues] = {}
        self.layer = 0
        embedding = Embedding(model, self.outer)
        for number, batch in enumerate(batches):
            self.states[number], self.per_layer_inputs[number] = embedding.forward(batch)

    def inputs(self, weights: LayerWeights) -> Iterator[Part]:
        """What the next layer's matrices would get. The stream does not move.

        The first part is the layer without its experts, and is lost once the second is taken. The
        experts follow in order. They may be kept, and read later in any order and any thread.
        """
        return self._parts(weights, watch=True, moves=False)

    def advancing(self, weights: LayerWeights) -> Iterator[Part]:
        """Run the next layer, and give its `inputs` on the way. Read each before the next."""
        return self._parts(weights, watch=True, moves=True)

    def advance(self, weights: LayerWeights) -> None:
        """Run the next layer."""
        finish(self._parts(weights, watch=False, moves=True))

    def new_values(self) -> TokenValues:
        return TokenValues(self.batches, self.model.scratch)

    def layer_input(
        self, weights: LayerWeights, number: int, sums: TokenValues | None
    ) -> LayerInput:
        """For one batch. Without `sums`, any experts count as giving zeros."""
        x, per_layer_inputs = self.states[number], self.per_layer_inputs.view(number)
        lender = weights.spec.mixer.borrows
        experts_sum = None
        if weights.spec.routed is not None:
            experts_sum = np.zeros(x.shape, np.float32) if sums is None else sums[number]
        return LayerInput(
            x,
            None if per_layer_inputs is None else per_layer_inputs[:, :, self.layer],
            None if lender is None else self.lent[lender][number],
            experts_sum,
        )

    def run_experts(self, weights: LayerWeights) -> tuple[Experts, TokenValues]:
        """The next layer's experts, and the sum of their outputs. The stream does not move."""
        routing, sums = self.new_values(), self._zero_sums()
        finish(self._without_experts(weights, routing, None, watch=False, moves=False))
        experts = Experts(weights, routing, self.batches)
        for expert in range(len(experts.loads)):
            finish(experts.forward(expert, sums, watch=False))
        return experts, sums

    def _parts(self, weights: LayerWeights, watch: bool, moves: bool) -> Iterator[Part]:
        spec, prefix, routing = weights.spec, in_layer(self.layer), self.new_values()
        # Only the projections around a per-layer input come after the experts.
        known = self.run_experts(weights)[1] if watch and spec.routed and spec.side_width else None
        batches = self._without_experts(weights, routing, known, watch, moves)
        yield Part(prefix, self.tokens, batches)
        if spec.routed is not None or moves:
            finish(batches)
        if spec.routed is not None:
            experts = Experts(weights, routing, self.batches)
            sums = self._zero_sums() if moves else None
            for expert, load in enumerate(experts.loads.tolist()):
                batches = experts.forward(expert, sums, watch)
                yield Part(prefix, load, batches, expert)
                if moves:
                    finish(batches)
            if moves:
                self._after_experts(weights, sums)
        self.layer += moves

    def _without_experts(
        self,
        weights: LayerWeights,
        routing: TokenValues,
        sums: TokenValues | None,
        watch: bool,
        moves: bool,
    ) -> Iterator[Rows]:
        """Fills `routing`. With experts, the states move only as far as the mixer's residual."""
        lends = weights.spec.mixer.lends
        for number, batch in enumerate(self.batches):
            given = self.layer_input(weights, number, sums)
            inputs, routing[number], moved = _start(
                weights.spec, watch, moves, weights.stack, self.outer.arrays, batch.lengths, given
            )
            if moves:
                self.states[number], entries = moved
                if lends is not None:
                    self.lent.setdefault(lends, self.new_values())[number] = entries
            yield Rows(inputs, int(batch.lengths.sum()))

    def _after_experts(self, weights: LayerWeights, sums: TokenValues | None) -> None:
        for number, batch in enumerate(self.batches):
            given = self.layer_input(weights, number, sums)
            self.states[number] = _end(
                weights.spec, weights.stack, self.outer.arrays, batch.lengths, given
            )

    def _zero_sums(self) -> TokenValues:
        sums = self.new_values()
        sums.allocate(np.zeros((1, 1, self.model.spec.width), np.float32))
        return sums


def run_layers(
    model: StreamedModel, batches: Sequence[Batch], after_layer: Callable[[], object] = lambda: None
) -> Stream:
    """The stream after the last layer."""
    stream = Stream(model, batches)
    for number in range(len(model.spec.layers)):
        stream.advance(LayerWeights(model, number))
        after_layer()
    return stream


def run_block(
    spec: LayerSpec,
    stack: Stack,
    outer_arrays: dict[str, Array],
    lengths: Array,
    request: Request,
    given: LayerInput,
    after_mixer: bool = False,
) -> tuple[Array, Store, Taps]:
    """`block` on one batch. It gives cache entries only if a later layer will borrow them."""
    if given.experts_sum is not None:
        stack = replace(stack, arrays={**stack.arrays, EXPERTS_SUM: given.experts_sum[None]})
    positions = positions_of([spec], outer_arrays, given.x.shape[1], lengths, None)
    x, entries, taps = block(
        spec,
        stack,
        0,
        given.x,
        positions,
        request,
        borrowed=given.borrowed,
        per_layer_input=given.per_layer_input,
        after_mixer=after_mixer,
    )
    return x, {} if spec.mixer.lends is None else entries, taps


@xla.repeatable_jit(0, 1, 2)
def _start(spec: LayerSpec, watch: bool, moves: bool, stack: Stack, *rest: Any) -> Any:
    """The inputs, the routing, and the new states. XLA skips the work for what is not returned."""
    outer_arrays, lengths, given = rest
    x, entries, taps = run_block(spec, stack, outer_arrays, lengths, WATCHING, given)
    inputs, routing = inputs_of(taps), None
    if spec.routed is not None:
        x, routing = taps["mixer.residual"].value, Routing.of(taps)
        weighted = routing.x * jnp.linalg.norm(routing.shares, axis=-1, keepdims=True)
        inputs[ALL_EXPERTS] = real_rows(Site(weighted, taps["experts.tokens"].mask))
    return inputs if watch else {}, routing, (x, entries) if moves else None


@xla.repeatable_jit(0)
def _end(
    spec: LayerSpec, stack: Stack, outer_arrays: dict[str, Array], lengths: Array, given: LayerInput
) -> Array:
    return run_block(spec, stack, outer_arrays, lengths, Request(), given, after_mixer=True)[0]
