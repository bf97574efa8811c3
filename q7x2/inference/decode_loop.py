"""The compiled programs of generation: one step, the sampling after it, and a burst of both.

Each runs a batch of rows, which the scheduler picks among the slots of the cache.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.tree import static

from q7x2 import xla
from q7x2.closures import Closure
from q7x2.inference.sampling import Sampler, masked, penalized, without
from q7x2.meshes import on_auto_axes
from q7x2.models.cache import Cache
from q7x2.models.forward import run_model
from q7x2.models.layers.inputs import Overrides
from q7x2.models.model import Model
from q7x2.models.taps import Request

BURST = 16  # the most decode steps in one dispatch
NO_TOKEN = -1


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Rules:
    """How tokens are chosen in all rows."""

    is_stop: Array  # bool [V]
    penalty: Array | None = None  # on the logits of tokens that a row has
    processor: Closure | None = None
    suppressed: tuple[int, ...] = static(default=())
    logprobs: bool = static(default=False)


class Rows(NamedTuple):
    """What each row of a batch has of its own, `[B, ...]`."""

    slots: Any  # -1 in a row that only pads the batch
    steps: Any  # how many tokens to sample
    sampler: Sampler
    seeds: Any  # uint32 [B, 2]
    shifts: Any = None  # a new token's position less its index, after images


class Sampled(NamedTuple):
    """What stays on the device of each slot's tokens, so that no step waits for the host."""

    token: Any  # [slots]: the last, which is not in the cache yet
    history: Any = None  # [slots, S]: those before it, from the prompt on, if a rule reads them


class Emitted(NamedTuple):
    """Sampled tokens by step and row. NO_TOKEN follows a row's last."""

    tokens: Any
    logprobs: Array | None = None


def _step(
    model: Model,
    request: Request,
    cache: Cache,
    tokens: Array,
    counts: Array,
    overrides: Overrides,
    last: tuple[Array, Array],
) -> tuple[Array, Cache]:
    """Run `counts` `[B]` of `tokens` `[B, T]`, and give the logits `[B, V]` that follow.

    NO_TOKEN stands for a row's last sampled one. `last` has those by slot, and the rows' slots.
    """
    tokens = jnp.where(tokens == NO_TOKEN, last[0][last[1], None], tokens)
    return run_model(model, tokens, counts, cache, request, True, overrides)[:2]


def _choose(
    rules: Rules, rows: Rows, own: Array, lengths: Array, history: Any, bitmask: Any = None
) -> Emitted:
    """Each row's next token, from the model's `own` logits after `lengths` tokens."""
    logits = own if rules.penalty is None else penalized(own, history, rules.penalty)
    if rules.processor is not None:
        logits = rules.processor(logits, tokens=history, lengths=lengths)
    logits = without(logits if bitmask is None else masked(logits, bitmask), rules.suppressed)
    tokens = rows.sampler.draw(logits, rows.seeds, lengths)
    if not rules.logprobs:
        return Emitted(tokens)
    picked = jnp.take_along_axis(own, tokens[:, None], axis=1, mode="clip")[:, 0]
    return Emitted(tokens, picked - jax.nn.logsumexp(own, axis=1))


def _stored(sampled: Sampled, rows: Rows, new: Sampled) -> Sampled:
    slots = jnp.where(rows.steps > 0, rows.slots, -1)
    return jax.tree.map(lambda old, own: xla.scattered(old, 0, slots, own), sampled, new)


def _sample(
    rules: Rules,
    rows: Rows,
    sampled: Sampled,
    logits: Array,
    lengths: Array,
    history: Any,
    bitmask: Any,
) -> tuple[Sampled, Emitted]:
    """What follows a `step`. It is apart, so that a grammar's mask can be made during the step."""
    tokens, logprobs = _choose(rules, rows, logits, lengths, history, bitmask)
    emitted = Emitted(jnp.where(rows.steps > 0, tokens, NO_TOKEN), logprobs)
    return _stored(sampled, rows, Sampled(tokens, history)), emitted


class _Loop(NamedTuple):
    """The decode loop's state: the steps done, the KV cache, and the rows' tokens."""

    done: Array
    cache: Cache
    own: Sampled
    emitted: Emitted


def _burst(
    model: Model, request: Request, cache: Cache, rules: Rules, rows: Rows, sampled: Sampled
) -> tuple[Cache, Sampled, Emitted]:
    """Up to BURST decode steps, and their tokens `[BURST, B]`. A row rests after a stop token."""

    def is_active(loop: _Loop) -> Array:
        return (loop.done < rows.steps) & (loop.own.token >= 0) & ~rules.is_stop[loop.own.token]

    def one_step(loop: _Loop) -> _Loop:
        active, (token, history), lengths = is_active(loop), loop.own, loop.cache.lengths[:, None]
        if history is not None:
            is_next = jnp.arange(history.shape[1])[None] == lengths
            history = jnp.where(is_next & active[:, None], token[:, None], history)
        positions = None if rows.shifts is None else lengths + rows.shifts[:, None]
        inputs = token[:, None], active.astype(jnp.int32), loop.cache, request
        logits, cache, _ = run_model(model, *inputs, True, Overrides(positions=positions))
        chosen, logprobs = _choose(rules, rows, logits, cache.lengths, history)
        new = Emitted(jnp.where(active, chosen, NO_TOKEN), logprobs)
        emitted = jax.tree.map(lambda every, own: every.at[loop.done].set(own), loop.emitted, new)
        own = Sampled(jnp.where(active, chosen, token), history)
        return _Loop(loop.done + 1, cache, own, emitted)

    shape = BURST, len(rows.slots)
    logprobs = jnp.zeros(shape, jnp.float32) if rules.logprobs else None
    own = jax.tree.map(lambda leaf: leaf[rows.slots], sampled)
    # On an accelerator, a while loop syncs with the host at each test, so it takes all BURST steps.
    end = lax.platform_dependent(
        _Loop(jnp.int32(0), cache, own, Emitted(jnp.full(shape, NO_TOKEN, jnp.int32), logprobs)),
        cpu=partial(lax.while_loop, lambda loop: is_active(loop).any(), one_step),
        default=partial(lax.fori_loop, 0, BURST, lambda _, loop: one_step(loop)),
    )
    return end.cache, _stored(sampled, rows, end.own), end.emitted


_program = partial(jax.jit, compiler_options=xla.ENGINE_OPTIONS)
step = _program(on_auto_axes(_step), donate_argnames="cache")
sample = _program(on_auto_axes(_sample))
burst = _program(on_auto_axes(_burst), donate_argnames="cache")
