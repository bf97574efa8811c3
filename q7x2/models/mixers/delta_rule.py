"""Linear attention by the gated delta rule, as in Qwen3-Next.

Each head keeps a matrix `S` that maps keys to values. A token decays it, corrects the value that
it gives for the token's key, and then reads it with the token's query:

    S = exp(g) S;   S += outer(k, beta (v - k S));   output = q S
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from q7x2.models.layers.scope import Scope
from q7x2.models.mixers.base import MixerInputs
from q7x2.models.mixers.recurrent import RecurrentMixer, convolve, decays, exact_einsum, scan_chunks
from q7x2.models.pages import Store
from q7x2.models.spec import DeltaRule

_L2_EPS = 1e-6  # as in transformers' L2 norm of queries and keys


class DeltaRuleMixer(RecurrentMixer):
    spec: DeltaRule

    def mix(self, scope: Scope, x: Array, inputs: MixerInputs) -> tuple[Array, Store]:
        spec, past = self.spec, inputs.past or self.zero_state(len(x))
        qkv, output_gate, *gates = scope.project(x, *spec._input_projections(), dtype=jnp.float32)
        if spec.fused_gates:
            gates = jnp.split(gates[0].reshape(*x.shape[:2], spec.key_heads, -1), 2, axis=-1)
        beta, alpha = (gate.reshape(*x.shape[:2], spec.value_heads) for gate in gates)
        rate, bias = (scope.array(name)[None, None] for name in ("ssm_a", "ssm_dt.bias"))
        # Padding neither decays nor corrects the state.
        beta = jnp.where(scope.mask[..., None], jax.nn.sigmoid(beta), 0)
        log_decay = jnp.where(scope.mask[..., None], rate * jax.nn.softplus(alpha + bias), 0)

        qkv, conv = convolve(scope, "ssm_conv1d", qkv, past["conv"])
        heads = jax.nn.silu(qkv).reshape(*x.shape[:2], -1, spec.head_dim)
        q, k, v = jnp.split(heads, [spec.key_heads, 2 * spec.key_heads], axis=2)
        q, k = _repeated(spec, _l2_norm(q) * spec.head_dim**-0.5), _repeated(spec, _l2_norm(k))
        if x.shape[1] == 1:
            state, mixed = _one_token(past["state"], q, k, v, beta, log_decay)
        else:
            state, mixed = scan_chunks(_one_chunk, past["state"], q, k, v, beta, log_decay)

        gated = scope.norm(mixed, "ssm_norm").reshape(output_gate.shape) * jax.nn.silu(output_gate)
        (output,) = scope.project(gated.astype(x.dtype), "ssm_out")
        return output, {"conv": conv, "state": state}


def _l2_norm(x: Array) -> Array:
    return x * lax.rsqrt((x * x).sum(-1, keepdims=True) + _L2_EPS)


def _repeated(spec: DeltaRule, heads: Array) -> Array:
    """Repeat query or key heads, so that each value head has one."""
    times = spec.value_heads // spec.key_heads
    return jnp.tile(heads, (1, 1, times, 1)) if spec.tiled_heads else jnp.repeat(heads, times, 2)


def _one_token(state: Array, *inputs: Array) -> tuple[Array, Array]:
    """The new state, and the output `[B, 1, H, D]`."""
    q, k, v, beta, log_decay = (x[:, 0] for x in inputs)
    state *= jnp.exp(log_decay)[..., None, None]
    correction = beta[..., None] * (v - exact_einsum("bhk,bhkv->bhv", k, state))
    state += k[..., :, None] * correction[..., None, :]
    return state, exact_einsum("bhk,bhkv->bhv", q, state)[:, None]


def _one_chunk(state: Array, *chunk: Array) -> tuple[Array, Array]:
    """The same as `_one_token` for each token in turn.

    A token's correction is linear in the earlier ones, so one triangular solve gives them all.
    """
    q, k, v, beta, log_decay = chunk
    decay = decays(log_decay)
    remains = jnp.exp(jnp.cumsum(log_decay, axis=2))  # of the state before the chunk
    errors = beta * (v - exact_einsum("bhtk,bhkv->bhtv", k * remains, state))
    coupling = beta * decay * exact_einsum("bhtk,bhsk->bhts", k, k)
    corrections = lax.linalg.triangular_solve(
        coupling, errors, left_side=True, lower=True, unit_diagonal=True
    )
    output = exact_einsum("bhtk,bhkv->bhtv", q * remains, state)
    scores = decay * exact_einsum("bhtk,bhsk->bhts", q, k)
    output += exact_einsum("bhts,bhsv->bhtv", scores, corrections)
    learned = exact_einsum("bhtk,bhtv->bhkv", k * decay[:, :, -1:].mT, corrections)
    return state * remains[:, :, -1:] + learned, output
