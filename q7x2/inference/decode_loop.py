"""The two compiled programs of generation: the prefill of a chunk, and a burst of decode steps."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from q7x2 import xla
from q7x2.closures import Closure
from q7x2.inference.sampling import Sampler, penalized
from q7x2.meshes import on_auto_axes
from q7x2.models.cache import Cache
from q7x2.models.forward import run_model
from q7x2.models.layers.inputs import Overrides
from q7x2.models.model import Model
from q7x2.models.taps import Request

BURST = 16  # the most decode steps in one dispatch
NO_TOKEN = -1
BROKEN = -2  # the logits were not finite


class Rules(NamedTuple):
    """What stays fixed during one generation."""

    sampler: Sampler
    seeds: Array  # uint32 [B, 2]
    is_stop: Array  # bool [V]
    shifts: Array | None = None  # [B]: a new token's position less its index, after images
    penalty: Array | None = None  # on the logits of tokens that a row has
    processor: Closure | None = None
    request: Request = Request()  # with the edits


class State(NamedTuple):
    """The decode loop's state: KV cache, last token and remaining budget."""

    cache: Cache
    token: Array  # [B]: each row's last sampled token, which is not in the cache yet
    left: Array  # [B]: how many more tokens each row may emit, that one included
    logprob: Array | None = None  # [B]: that of `token`, if it is wanted
    history: Array | None = None  # [B, S]: the prompts and then the replies, if a rule reads them


class Emitted(NamedTuple):
    """Sampled tokens by step and row. NO_TOKEN follows a row's last."""

    tokens: Any
    logprobs: Array | None = None


_Loop = tuple[Array, State, Emitted]  # the steps done, the state, and the tokens emitted


def _step(
    model: Model, rules: Rules, state: State, tokens: Array, counts: Array, overrides: Overrides
) -> State:
    """Run `counts` `[B]` of `tokens` `[B, T]`, and sample the next of each row that has some."""
    own, cache, _ = run_model(model, tokens, counts, state.cache, rules.request, True, overrides)
    logits = own if rules.penalty is None else penalized(own, state.history, rules.penalty)
    if rules.processor is not None:
        logits = rules.processor(logits, tokens=state.history, lengths=cache.lengths)
    if suppressed := model.spec.suppressed_tokens:
        logits = logits.at[:, jnp.array(suppressed)].set(-jnp.inf)

    def sample(logits: Array, seed: Array, position: Array) -> Array:
        key = jax.random.fold_in(jax.random.wrap_key_data(seed, impl="threefry2x32"), position)
        return jnp.where(jnp.isfinite(logits.max()), rules.sampler(logits, key), BROKEN)

    chosen = jax.vmap(sample)(logits, rules.seeds, cache.lengths)
    state = state._replace(cache=cache, token=jnp.where(counts > 0, chosen, state.token))
    if state.logprob is None:
        return state
    picked = jnp.take_along_axis(own, chosen[:, None], axis=1, mode="clip")[:, 0]
    logprob = picked - jax.nn.logsumexp(own, axis=1)
    return state._replace(logprob=jnp.where(counts > 0, logprob, state.logprob))


def _advance(model: Model, rules: Rules, state: State, steps: Array) -> tuple[State, Emitted]:
    """Up to `steps` decode steps, and their tokens `[BURST, B]`."""

    def will_continue(state: State) -> Array:
        return (state.left > 1) & (state.token >= 0) & ~rules.is_stop[state.token]

    def one_step(loop: _Loop) -> _Loop:
        index, state, emitted = loop
        active = will_continue(state) & (index < steps)
        counts = active.astype(jnp.int32)
        positions = None if rules.shifts is None else (state.cache.lengths + rules.shifts)[:, None]
        overrides = Overrides(positions=positions)
        if state.history is not None:
            is_next = jnp.arange(state.history.shape[1])[None] == state.cache.lengths[:, None]
            history = jnp.where(is_next & active[:, None], state.token[:, None], state.history)
            state = state._replace(history=history)
        state = _step(model, rules, state, state.token[:, None], counts, overrides)
        new = Emitted(jnp.where(active, state.token, NO_TOKEN), state.logprob)
        emitted = jax.tree.map(lambda every, own: every.at[index].set(own), emitted, new)
        return index + 1, state._replace(left=state.left - counts), emitted

    def has_work(loop: _Loop) -> Array:
        return (loop[0] < steps) & will_continue(loop[1]).any()

    shape = BURST, len(state.token)
    logprobs = None if state.logprob is None else jnp.zeros(shape, jnp.float32)
    # On an accelerator, a while loop syncs with the host at each test, so it takes all BURST steps.
    _, state, emitted = lax.platform_dependent(
        (jnp.int32(0), state, Emitted(jnp.full(shape, NO_TOKEN, jnp.int32), logprobs)),
        cpu=partial(lax.while_loop, has_work, one_step),
        default=partial(lax.fori_loop, 0, BURST, lambda _, loop: one_step(loop)),
    )
    return state, emitted


_program = partial(jax.jit, donate_argnames="state", compiler_options=xla.ENGINE_OPTIONS)
prefill, advance = _program(on_auto_axes(_step)), _program(on_auto_axes(_advance))
