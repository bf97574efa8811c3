"""Mamba-2, the selective state-space layer of Granite 4.

Each head keeps a matrix `S`. A token chooses a time step `dt`, lets the matrix decay for that long
at the head's rate `a < 0`, writes its value `x` under its key `b`, and reads with its query `c`:

    S = exp(a dt) S + outer(dt x, b);   output = S c + d x
"""

import jax
import jax.numpy as jnp
from jax import Array

from q7x2.models.layers.scope import Scope
from q7x2.models.mixers.base import MixerInputs
from q7x2.models.mixers.recurrent import RecurrentMixer, convolve, decays, exact_einsum, scan_chunks
from q7x2.models.pages import Store
from q7x2.models.spec import Mamba2


class Mamba2Mixer(RecurrentMixer):
    spec: Mamba2

    def mix(self, scope: Scope, x: Array, inputs: MixerInputs) -> tuple[Array, Store]:
        spec, past = self.spec, inputs.past or self.zero_state(len(x))
        inner, tokens = spec.inner_width, x.shape[:2]
        (joined,) = scope.project(x, "ssm_in", dtype=jnp.float32)
        gate, channels, steps = jnp.split(joined, [inner, inner + spec.channels], axis=-1)
        channels, conv = convolve(scope, "ssm_conv1d", channels, past["conv"])
        values, rest = jnp.split(jax.nn.silu(channels), [inner], axis=-1)
        values = values.reshape(*tokens, spec.heads, spec.head_dim)
        keys, queries = jnp.split(rest.reshape(*tokens, -1, spec.state_size), 2, axis=2)

        # No time passes at padding, so it neither decays nor writes to the state.
        steps = jax.nn.softplus(steps + scope.array("ssm_dt.bias")[None, None])
        steps = jnp.where(scope.mask[..., None], steps, 0)[..., None]
        log_decay = steps * scope.array("ssm_a")[None, None]
        terms = queries, keys, steps * values, log_decay
        if x.shape[1] == 1:
            state, mixed = _one_token(past["state"], *terms)
        else:
            state, mixed = scan_chunks(_one_chunk, past["state"], *terms)
        mixed += scope.array("ssm_d")[None, None] * values

        gated = mixed.reshape(gate.shape) * jax.nn.silu(gate)
        normed = scope.norm(gated.reshape(*tokens, spec.groups, -1), "ssm_norm").reshape(gate.shape)
        (output,) = scope.project(normed.astype(x.dtype), "ssm_out")
        return output, {"conv": conv, "state": state}


def _for_each_head(groups: Array, state: Array) -> Array:
    """Repeat the entries of `[B, groups, ...]`, so that each head of `state` has its group's."""
    return jnp.repeat(groups, state.shape[1] // groups.shape[1], axis=1)


def _one_token(state: Array, *inputs: Array) -> tuple[Array, Array]:
    """The new state `[B, heads, D, state_size]`, and the output `[B, 1, heads, D]`."""
    q, k, v, log_decay = (x[:, 0] for x in inputs)
    q, k = (_for_each_head(x, state)[:, :, None] for x in (q, k))
    state = state * jnp.exp(log_decay)[..., None] + v[..., None] * k
    return state, (state * q).sum(-1)[:, None]


def _one_chunk(state: Array, q: Array, k: Array, v: Array, log_decay: Array) -> tuple[Array, Array]:
    """The same as `_one_token` for each token in turn. Within a chunk, it is like attention."""
    decay = decays(log_decay)
    remains = jnp.exp(jnp.cumsum(log_decay, axis=2))  # of the state before the chunk

    scores = _for_each_head(exact_einsum("bgtn,bgsn->bgts", q, k), state)
    output = exact_einsum("bhts,bhsd->bhtd", decay * scores, v)
    output += remains * exact_einsum("bhtn,bhdn->bhtd", _for_each_head(q, state), state)
    written = exact_einsum("bhsd,bhsn->bhdn", decay[:, :, -1:].mT * v, _for_each_head(k, state))
    return state * remains[:, :, -1:] + written, output
