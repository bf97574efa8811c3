"""What follows the layers: a decoder's logits, an encoder's states, or one result for each text."""

import jax
import jax.numpy as jnp
from jax import Array

from q7x2.io.names import DENSE, FIRST_DENSE
from q7x2.models.layers.scope import Scope
from q7x2.models.layers.streams import head_input
from q7x2.models.spec import ModelSpec, Pooling
from q7x2.models.taps import Request, Taps
from q7x2.models.weights.banks import Stack

_LEAST_NORM = 1e-12  # a vector of zeros stays zeros


def head(
    spec: ModelSpec, outer: Stack, x: Array, mask: Array, request: Request, pooled: bool = False
) -> tuple[Array, Taps]:
    """The model's float32 output for the last layer's, and the requested taps.

    A decoder gives logits `[B, T, V]`, and an encoder its states `[B, T, width]`. With `pooled`,
    either gives what `spec.pooling` makes of each text, `[B, 1, width or labels]`.
    """
    scope = Scope(outer, 0, mask, spec.norm_eps, request, spec.layers[-1].norm == "layer")
    if streams := spec.layers[-1].streams:
        x = head_input(streams, scope, x)
    if spec.has_final_norm:
        x = scope.norm(x, spec.final_norm)
    if pooled:
        assert spec.pooling is not None
        return _pool(spec.pooling, scope, x), scope.taps
    if spec.encoder is not None:
        return x.astype(jnp.float32), scope.taps

    weight = "token_embd" if spec.tied else "output"
    (logits,) = scope.project(x, "output", dtype=jnp.float32, weight=weight)
    logits /= spec.logit_divisor
    if spec.logit_softcap:
        logits = spec.logit_softcap * jnp.tanh(logits / spec.logit_softcap)
    return logits, scope.taps


def _pool(spec: Pooling, scope: Scope, states: Array) -> Array:
    """From final states `[B, T, width]` to float32 `[B, 1, width]`, or `[B, 1, labels]`."""
    is_real = scope.mask[..., None]
    states = jnp.where(is_real, states.astype(jnp.float32), 0)  # a text without tokens gives zeros
    counts = is_real.sum(1, keepdims=True).clip(1)
    if spec.mode == "mean":
        x = states.sum(1, keepdims=True) / counts
    elif spec.mode == "last":
        x = jnp.take_along_axis(states, counts - 1, axis=1)
    else:
        x = states[:, :1]

    scope.mask = scope.mask[:, :1]  # from here on, each text is one token to the taps
    if spec.has_pooler:
        (x,) = scope.project(x, "cls")
        x = scope.norm(jax.nn.gelu(x, False), "cls.norm") if spec.pooler_norm else jnp.tanh(x)
    if spec.labels:
        (x,) = scope.project(x, "cls.output")
    if spec.yes_no:
        x = x[..., :1] - x[..., 1:]
    for number, (_, activation) in enumerate(spec.dense, FIRST_DENSE):
        (x,) = scope.project(x, f"{DENSE}{number}")
        x = x if activation == "identity" else getattr(jax.nn, activation)(x)
    if spec.normalize:
        x /= jnp.linalg.norm(x, axis=-1, keepdims=True).clip(_LEAST_NORM)
    return x[..., : spec.dimensions]
