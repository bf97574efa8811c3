"""Running a streamed layer's experts one at a time, each on all the tokens that chose it."""

from collections import OrderedDict
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from q7x2 import xla
from q7x2.inference.batches import Batch, TokenValues, batch_tokens
from q7x2.inference.parts import WATCHING, Inputs, Rows, inputs_of, pulled_back
from q7x2.inference.streaming import LayerWeights
from q7x2.io.names import EXPERTS_SUFFIX
from q7x2.models.layers.feed_forward import dense
from q7x2.models.layers.scope import Scope
from q7x2.models.spec import Dense, Routed
from q7x2.models.taps import Request, Taps
from q7x2.models.weights.banks import Stack

LEAST_ROWS = 64  # in a batch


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
        self._size = min(1 << (quarter.bit_length() - 1), batch_tokens())

    def forward(self, expert: int, sums: TokenValues | None, watch: bool) -> Iterator[Rows]:
        """Run an expert, and add its weighted outputs to any `sums`. Inputs come with `watch`."""
        for stack, tokens, _, x, shares in self._batches(expert):
            count = len(tokens)
            inputs, y = _forward(self._spec, watch, sums is not None, stack, x, shares, count)
            if sums is not None:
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


def _expert(
    spec: Routed, stack: Stack, count: Array, request: Request, x: Array, shares: Array
) -> tuple[Array, Taps]:
    """An expert is a dense feed-forward. Its output `[rows, width]` is weighted by `shares`."""
    scope = Scope(stack, 0, jnp.arange(len(x))[None] < count, 0.0, request)
    y = dense(Dense(spec.width, spec.activation, spec.fused), scope, x[None], EXPERTS_SUFFIX)
    taps = OrderedDict((_stored_name(spec, name), site) for name, site in scope.taps.items())
    return y[0].astype(jnp.float32) * shares[:, None], taps


def _stored_name(spec: Routed, name: str) -> str:
    return name.replace("ffn_up", "ffn_gate_up") if spec.fused else name


@xla.repeatable_jit(0, 1, 2)
def _forward(
    spec: Routed, watch: bool, is_summed: bool, stack: Stack, x: Array, shares: Array, count: Array
) -> tuple[Inputs, Array | None]:
    y, taps = _expert(spec, stack, count, WATCHING if watch else Request(), x, shares)
    return inputs_of(taps), y if is_summed else None


@xla.repeatable_jit(0)
def _backward(
    spec: Routed, stack: Stack, x: Array, shares: Array, count: Array, at_y: Array
) -> Any:
    run = partial(_expert, spec, stack, count)
    inputs, gradients, at_primals = pulled_back(run, (x, shares), lambda _: at_y)
    return inputs, {_stored_name(spec, name): g for name, g in gradients.items()}, at_primals
