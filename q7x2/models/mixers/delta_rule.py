"""Linear attention by the gated delta rule, as in Qwen3-Next.

Each head keeps a matrix `S` that maps keys to values. A token decays it, corrects the value that
it gives for the token's key, and then reads it with the token's query:

    S = exp(g) S;   S += outer(k, beta (v - k S));   output = q S

In Kimi's form, each row of `S` has a `g` of its own.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from q7x2.models.layers.scope import Scope
from q7x2.models.mixers.base import MixerInputs
from q7x2.models.mixers.recurrent import (
    CHUNK,
    RecurrentMixer,
    convolve,
    decays,
    exact_einsum,
    scan_chunks,
)
from q7x2.models.pages import Store
from q7x2.models.spec import DeltaRule, KimiDeltaRule

_L2_EPS = 1e-6  # as in transformers' L2 norm of queries and keys
_KIMI_CHUNK = 16  # tokens; each pair of them has a decay for each channel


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
        state, mixed = _delta_rule(past["state"], q, k, v, beta, log_decay[..., None])

        gate = jax.nn.sigmoid(output_gate) if spec.sigmoid_gate else jax.nn.silu(output_gate)
        gated = scope.norm(mixed, "ssm_norm").reshape(gate.shape) * gate
        (output,) = scope.project(gated.astype(x.dtype), "ssm_out")
        return output, {"conv": conv, "state": state}


class KimiDeltaRuleMixer(RecurrentMixer):
    spec: KimiDeltaRule

    def mix(self, scope: Scope, x: Array, inputs: MixerInputs) -> tuple[Array, Store]:
        spec, past, entries = self.spec, inputs.past or self.zero_state(len(x)), Store()
        *qkv, forget, gate, beta = scope.project(x, *spec._input_projections(), dtype=jnp.float32)
        (forget,) = scope.project(forget.astype(x.dtype), "ssm_f_b", dtype=jnp.float32)
        (gate,) = scope.project(gate.astype(x.dtype), "ssm_g_b", dtype=jnp.float32)
        by_head = *x.shape[:2], spec.heads, spec.head_dim

        def convolved(part: str, values: Array) -> Array:
            name = f"conv_{part}"
            values, entries[name] = convolve(scope, f"ssm_conv1d_{part}", values, past[name])
            return jax.nn.silu(values).reshape(by_head)

        q, k, v = map(convolved, "qkv", qkv)
        forget = (forget + scope.array("ssm_dt.bias")[None, None]).reshape(by_head)
        rate, is_real = -scope.array("ssm_a")[None, None, :, None], scope.mask[..., None]
        log_decay = spec.least_log_decay * jax.nn.sigmoid(rate * forget)
        gates = (
            jnp.where(is_real, jax.nn.sigmoid(beta), 0),
            jnp.where(is_real[..., None], log_decay, 0),
        )
        q, k = _l2_norm(q) * spec.head_dim**-0.5, _l2_norm(k)
        entries["state"], mixed = _delta_rule(past["state"], q, k, v, *gates)

        gated = scope.norm(mixed, "ssm_norm").reshape(gate.shape) * jax.nn.sigmoid(gate)
        return scope.project(gated.astype(x.dtype), "attn_output")[0], entries


def _delta_rule(state: Array, *inputs: Array) -> tuple[Array, Array]:
    """The new state and the outputs. The last input, `log_decay`, is `[B, T, H, 1 or D]`."""
    _, length, _, channels = inputs[-1].shape
    if length == 1:
        return _one_token(state, *inputs)
    return scan_chunks(_one_chunk, state, *inputs, size=CHUNK if channels == 1 else _KIMI_CHUNK)


def _l2_norm(x: Array) -> Array:
    return x * lax.rsqrt((x * x).sum(-1, keepdims=True) + _L2_EPS)


def _repeated(spec: DeltaRule, heads: Array) -> Array:
    """Repeat query or key heads, so that each value head has one."""
    times = spec.value_heads // spec.key_heads
    return jnp.tile(heads, (1, 1, times, 1)) if spec.tiled_heads else jnp.repeat(heads, times, 2)


def _one_token(state: Array, *inputs: Array) -> tuple[Array, Array]:
    """The new state, and the output `[B, 1, H, D]`."""
    q, k, v, beta, log_decay = (x[:, 0] for x in inputs)
    state *= jnp.exp(log_decay)[..., None]
    correction = beta[..., None] * (v - exact_einsum("bhk,bhkv->bhv", k, state))
    state += k[..., :, None] * correction[..., None, :]
    return state, exact_einsum("bhk,bhkv->bhv", q, state)[:, None]


def _one_chunk(state: Array, *chunk: Array) -> tuple[Array, Array]:
    """The same as `_one_token` for each token in turn.

    A token's correction is linear in the earlier ones, so one triangular solve gives them all.
    """
    q, k, v, beta, log_decay = chunk
    if log_decay.shape[-1] == 1:
        decay = decays(log_decay)
        coupling, scores = (decay * exact_einsum("bhtk,bhsk->bhts", x, k) for x in (k, q))
        last_keys = k * decay[:, :, -1:].mT
    else:  # `[B, H, t, s, D]`: each key as it has decayed by token `t`
        keys = jax.vmap(decays, -1, -1)(log_decay[..., None, :]) * k[:, :, None]
        coupling, scores = ((x[:, :, :, None] * keys).sum(-1) for x in (k, q))
        last_keys = keys[:, :, -1]
    remains = jnp.exp(jnp.cumsum(log_decay, axis=2))  # of the state before the chunk
    errors = beta * (v - exact_einsum("bhtk,bhkv->bhtv", k * remains, state))
    corrections = lax.linalg.triangular_solve(
        beta * coupling, errors, left_side=True, lower=True, unit_diagonal=True
    )
    output = exact_einsum("bhtk,bhkv->bhtv", q * remains, state)
    output += exact_einsum("bhts,bhsv->bhtv", scores, corrections)
    learned = exact_einsum("bhtk,bhtv->bhkv", last_keys, corrections)
    return state * remains[:, :, -1:].mT + learned, output
