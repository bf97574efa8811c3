"""Linear attention by the gated delta rule, as in Qwen3-Next.

Each head keeps a matrix `S` that maps keys to values. A token decays it, corrects the value that
it gives for the token's key, and then reads it with the token's query:

    S = exp(g) S;   S += outer(k, beta (v - k S));   output = q S
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from q7x2.deferred import jax, jnp, lax
from q7x2.io.display import counted
from q7x2.models.mixers.base import MixerInputs, RecurrentMixer
from q7x2.models.mixers.chunks import exact_einsum, scan_chunks
from q7x2.models.mixers.convolution import convolve
from q7x2.models.weights.tensor_spec import TensorSpec, TensorSpecs, norm, projection
from q7x2.models.weights.wiring import Link, Wiring

if TYPE_CHECKING:
    from jax import Array

    from q7x2.models.layers.scope import Scope
    from q7x2.models.pages import Store

_UNIT_EPS = 1e-6  # as in transformers' L2 norm of queries and keys


@dataclass(frozen=True)
class DeltaRule:
    """Gated delta-rule linear attention after a short causal convolution, as a layer's `mixer`.

    It keeps a state of fixed size for each sequence, however many tokens that has.

    Attributes:
        key_heads: The number of query and key heads.
        value_heads: The number of value heads, a multiple of `key_heads`.
        head_dim: The width of each head.
        conv_kernel: How many tokens the convolution sees.
        tiled_heads: Value head `h` uses key head `h % key_heads`; otherwise neighbours share one.
        fused_gates: One `ssm_ba` tensor holds each key head's betas and then its alphas.

    Example:
        ```python
        q7x2.DeltaRule(key_heads=16, value_heads=32, head_dim=128)
        ```
    """

    key_heads: int
    value_heads: int
    head_dim: int
    conv_kernel: int = 4
    tiled_heads: bool = False
    fused_gates: bool = False

    @property
    def channels(self) -> int:
        """The width of the queries, keys and values together, which the convolution runs over."""
        return (2 * self.key_heads + self.value_heads) * self.head_dim


class DeltaRuleMixer(RecurrentMixer):
    spec: DeltaRule
    layer_type = "linear_attention"

    def describe(self) -> str:
        spec = self.spec
        return (
            f"gated delta-rule linear attention, {counted(spec.value_heads, 'value head')} of "
            f"{spec.head_dim} over {counted(spec.key_heads, 'key head')}, "
            f"convolution over {spec.conv_kernel} tokens"
        )

    def tensors(self, width: int) -> TensorSpecs:
        spec, tensors = self.spec, TensorSpecs()
        for name, rows in self._input_projections().items():
            tensors |= projection(name, rows, width, shared_input="mixer")
        tensors["ssm_conv1d.weight"] = TensorSpec((spec.channels, spec.conv_kernel))
        tensors["ssm_a"] = tensors["ssm_dt.bias"] = TensorSpec((spec.value_heads,))
        tensors |= norm("ssm_norm", spec.head_dim)
        return tensors | projection("ssm_out", width, spec.value_heads * spec.head_dim)

    def wiring(self) -> Wiring:
        normed = Link("ssm_norm", ("ssm_out",), (1, self.spec.value_heads, self.spec.head_dim))
        return Wiring(tuple(self._input_projections()), ("ssm_out",), (normed,))

    def state_shapes(self) -> dict[str, tuple[int, ...]]:
        spec = self.spec
        return {
            "conv": (spec.conv_kernel - 1, spec.channels),  # the convolution's latest inputs
            "state": (spec.value_heads, spec.head_dim, spec.head_dim),
        }

    def mix(self, scope: Scope, x: Array, inputs: MixerInputs) -> tuple[Array, Store]:
        spec, past = self.spec, inputs.past or self.zero_state(len(x))
        qkv, output_gate, *gates = scope.project(x, *self._input_projections(), dtype=jnp.float32)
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
        q, k = _spread(spec, _unit(q) * spec.head_dim**-0.5), _spread(spec, _unit(k))
        if x.shape[1] == 1:
            state, mixed = _one_token(past["state"], q, k, v, beta, log_decay)
        else:
            state, mixed = scan_chunks(_one_chunk, past["state"], q, k, v, beta, log_decay)

        gated = scope.norm(mixed, "ssm_norm").reshape(output_gate.shape) * jax.nn.silu(output_gate)
        (output,) = scope.project(gated.astype(x.dtype), "ssm_out")
        return output, {"conv": conv, "state": state}

    def _input_projections(self) -> dict[str, int]:
        """The matrices that multiply the layer's input, and the rows of each."""
        spec, heads = self.spec, self.spec.value_heads
        rows = {"attn_qkv": spec.channels, "attn_gate": heads * spec.head_dim}
        if spec.fused_gates:
            return rows | {"ssm_ba": 2 * heads}
        return rows | {"ssm_beta": heads, "ssm_alpha": heads}


def _unit(x: Array) -> Array:
    return x * lax.rsqrt((x * x).sum(-1, keepdims=True) + _UNIT_EPS)


def _spread(spec: DeltaRule, heads: Array) -> Array:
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
    elapsed = jnp.cumsum(log_decay, axis=2)
    is_past = jnp.tri(q.shape[2], dtype=bool)[None, None]
    decay = jnp.exp(jnp.where(is_past, elapsed - elapsed.mT, -jnp.inf))
    errors = beta * (v - exact_einsum("bhtk,bhkv->bhtv", k * jnp.exp(elapsed), state))
    coupling = beta * decay * exact_einsum("bhtk,bhsk->bhts", k, k)
    corrections = lax.linalg.triangular_solve(
        coupling, errors, left_side=True, lower=True, unit_diagonal=True
    )
    output = exact_einsum("bhtk,bhkv->bhtv", q * jnp.exp(elapsed), state)
    scores = decay * exact_einsum("bhtk,bhsk->bhts", q, k)
    output += exact_einsum("bhts,bhsv->bhtv", scores, corrections)
    whole = elapsed[:, :, -1:]
    learned = exact_einsum("bhtk,bhtv->bhkv", k * jnp.exp(whole - elapsed), corrections)
    return state * jnp.exp(whole) + learned, output
