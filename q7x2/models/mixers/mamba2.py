"""Mamba-2, the selective state-space layer of Granite 4.

Each head keeps a matrix `S`. A token chooses a time step `dt`, lets the matrix decay for that long
at the head's rate `a < 0`, writes its value `x` under its key `b`, and reads with its query `c`:

    S = exp(a dt) S + outer(dt x, b);   output = S c + d x
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from q7x2.deferred import jax, jnp
from q7x2.io.display import counted, phrases
from q7x2.models.mixers.base import MixerInputs, RecurrentMixer
from q7x2.models.mixers.chunks import exact_einsum, scan_chunks
from q7x2.models.mixers.convolution import convolve
from q7x2.models.weights.tensor_spec import TensorSpec, TensorSpecs, projection
from q7x2.models.weights.wiring import Link, Wiring

if TYPE_CHECKING:
    from jax import Array

    from q7x2.models.layers.scope import Scope
    from q7x2.models.pages import Store


@dataclass(frozen=True, kw_only=True)
class Mamba2:
    """A Mamba-2 state-space layer after a short causal convolution, as a layer's `mixer`.

    It keeps a state of fixed size for each sequence, however many tokens that has.

    Attributes:
        heads: The number of heads.
        head_dim: The width of each head's values.
        state_size: The width of the keys and queries, which Mamba calls B and C.
        groups: The number of keys and of queries. It divides `heads`, and neighbours share one.
            The output of each such group of heads has an RMS norm of its own.
        conv_kernel: How many tokens the convolution sees.

    Example:
        ```python
        q7x2.Mamba2(heads=48, head_dim=64, state_size=128)
        ```
    """

    heads: int
    head_dim: int
    state_size: int
    groups: int = 1
    conv_kernel: int = 4

    @property
    def inner_width(self) -> int:
        """The width of all heads' values together."""
        return self.heads * self.head_dim

    @property
    def channels(self) -> int:
        """The width of the values, keys and queries together, which the convolution runs over."""
        return self.inner_width + 2 * self.groups * self.state_size


class Mamba2Mixer(RecurrentMixer):
    spec: Mamba2
    layer_type = "mamba"

    def describe(self) -> str:
        spec = self.spec
        return phrases(
            f"Mamba-2 state space, {counted(spec.heads, 'head')} of {spec.head_dim}",
            f"state size {spec.state_size}",
            spec.groups > 1 and f"{spec.groups} groups",
            f"convolution over {spec.conv_kernel} tokens",
        )

    def tensors(self, width: int) -> TensorSpecs:
        spec, inner = self.spec, self.spec.inner_width
        # The rows of `ssm_in` are the output's gate, the convolution's input and the time steps.
        tensors = projection("ssm_in", inner + spec.channels + spec.heads, width)
        tensors["ssm_conv1d.weight"] = TensorSpec((spec.channels, spec.conv_kernel))
        tensors["ssm_conv1d.bias"] = TensorSpec((spec.channels,))
        tensors["ssm_dt.bias"] = TensorSpec((spec.heads,))
        tensors["ssm_a"] = tensors["ssm_d"] = TensorSpec((spec.heads, 1))
        tensors["ssm_norm.weight"] = TensorSpec((spec.groups, inner // spec.groups))
        return tensors | projection("ssm_out", width, inner)

    def wiring(self) -> Wiring:
        normed = Link("ssm_norm", ("ssm_out",), (1, 1, self.spec.inner_width))
        return Wiring(("ssm_in",), ("ssm_out",), (normed,))

    def state_shapes(self) -> dict[str, tuple[int, ...]]:
        spec = self.spec
        return {
            "conv": (spec.conv_kernel - 1, spec.channels),  # the convolution's latest inputs
            "state": (spec.heads, spec.head_dim, spec.state_size),
        }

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
    # `decay[t, s]` is what remains at token `t` of what token `s` wrote. Each of its logarithms is
    # summed on its own: a difference of running sums would lose its digits after one fast decay.
    size = v.shape[2]
    is_past, is_earlier = jnp.tri(size), jnp.tri(size, k=-1)[None, None]
    between = exact_einsum("tr,bhrs->bhts", is_past, log_decay * is_earlier)
    decay = jnp.exp(between) * is_past[None, None]
    remains = jnp.exp(jnp.cumsum(log_decay, axis=2))  # of the state before the chunk

    scores = _for_each_head(exact_einsum("bgtn,bgsn->bgts", q, k), state)
    output = exact_einsum("bhts,bhsd->bhtd", decay * scores, v)
    output += remains * exact_einsum("bhtn,bhdn->bhtd", _for_each_head(q, state), state)
    written = exact_einsum("bhsd,bhsn->bhdn", decay[:, :, -1:].mT * v, _for_each_head(k, state))
    return state * remains[:, :, -1:] + written, output
