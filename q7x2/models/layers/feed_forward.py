"""Feed-forwards, dense and routed."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from q7x2.io.names import ROUTES
from q7x2.models.layers.scope import Scope
from q7x2.models.spec import Activation, Dense, Routed

# A caller that runs the experts itself gives their weighted sum as an array of this name.
EXPERTS_SUM = "experts.sum"
_CLAMP = 7  # GPT-OSS's limit on the gate and the up projection
_LEAST_SCORE = -80  # whose softplus float32 still holds
_GELU_ALPHA = 1.702  # makes `x * sigmoid(alpha * x)` close to GELU
ACTIVATIONS: dict[Activation, Callable[[Array], Array]] = {
    "silu": jax.nn.silu,
    "gelu": jax.nn.gelu,
    "exact_gelu": partial(jax.nn.gelu, approximate=False),
    "quick_gelu": lambda x: x * jax.nn.sigmoid(_GELU_ALPHA * x),
    "squared_relu": lambda x: jnp.square(jax.nn.relu(x)),
}


def dense(spec: Dense, scope: Scope, x: Array, suffix: str = "") -> Array:
    """`[B, T, width]` to the same shape. `suffix` ends the names of a shared expert's tensors."""
    names = ("ffn_gate", "ffn_up") if spec.gated and not spec.fused else ("ffn_up",)
    parts = scope.project(x, *(name + suffix for name in names))
    return scope.project(_hidden(spec, parts), f"ffn_down{suffix}")[0]


def routed(spec: Routed, scope: Scope, x: Array, router_input: Array, ids: Array | None) -> Array:
    """`[B, T, width]` to the same shape, through the experts that the router or `ids` select."""
    (scores,) = scope.project(router_input, "ffn_gate_inp", dtype=jnp.float32)
    chosen, weights = _route(spec, scope, scores, ids)
    chosen, weights = scope.offer("experts.chosen", chosen), scope.offer("experts.weights", weights)

    (tokens,) = scope.project(x, "ffn_latent_down") if spec.latent_width else (x,)
    if EXPERTS_SUM in scope.stack.arrays:
        scope.offer("experts.tokens", tokens)
        result = scope.array(EXPERTS_SUM)
    else:
        result = _experts_sum(spec, scope, tokens, chosen, weights)
    if spec.latent_width:
        (result,) = scope.project(result.astype(x.dtype), "ffn_latent_up", dtype=jnp.float32)

    if spec.shared is not None:
        shared = dense(spec.shared, scope, x, "_shexp").astype(jnp.float32)
        if spec.shared_gate:
            gate = scope.array("ffn_gate_inp_shexp.weight")[:, None]
            gate_input = scope.offer("ffn_gate_inp_shexp.input", x).astype(jnp.float32)
            shared *= jax.nn.sigmoid(jnp.matmul(gate_input, gate, precision="highest"))
        result += shared
    return jnp.asarray(result, x.dtype)


def _experts_sum(spec: Routed, scope: Scope, x: Array, chosen: Array, weights: Array) -> Array:
    parts = scope.project_experts(x[:, :, None], chosen, spec.experts, *spec.input_projections)
    (outputs,) = scope.project_experts(_hidden(spec, parts), chosen, spec.experts, "ffn_down_exps")
    terms = (
        outputs[:, :, i].astype(jnp.float32) * weights[..., i, None] for i in range(spec.chosen)
    )
    return jnp.asarray(sum(terms))


def _route(spec: Routed, scope: Scope, scores: Array, ids: Array | None) -> tuple[Array, Array]:
    """Each token's experts and their weights, `[B, T, chosen]`, from scores `[B, T, experts]`."""
    # The experts' weights are `exp(logits)`, up to a factor for each token in a softmax.
    logits = jax.nn.log_sigmoid(scores) if spec.sigmoid else scores
    if spec.softplus:
        logits = jnp.log(jax.nn.softplus(scores.clip(_LEAST_SCORE))) / 2
    if spec.hashed_ids:
        assert ids is not None
        routes = scope.stack.arrays[ROUTES][scope.layer_index, ids]
        chosen = routes.astype(jnp.int32).clip(0, spec.experts - 1)
        best = jnp.take_along_axis(logits, chosen, axis=-1, mode="clip")
    elif spec.score_bias or spec.groups > 1:
        affinity = jax.nn.sigmoid(scores) if spec.sigmoid else jax.nn.softmax(scores)
        affinity = jnp.exp(logits) if spec.softplus else affinity
        if spec.score_bias:
            affinity += scope.array("exp_probs_b.bias")[None, None]
        _, chosen = lax.top_k(_within_best_groups(spec, affinity), spec.chosen)
        best = jnp.take_along_axis(logits, chosen, axis=-1, mode="clip")
    else:
        best, chosen = lax.top_k(logits, spec.chosen)
    if spec.renormalize or not (spec.sigmoid or spec.softplus):
        best -= jax.nn.logsumexp(best if spec.renormalize else logits, -1, keepdims=True)
    return chosen, spec.scale * jnp.exp(best)


def _within_best_groups(spec: Routed, affinity: Array) -> Array:
    """`affinity` `[B, T, experts]`, with minus infinity outside each token's chosen groups."""
    if spec.groups == 1:
        return affinity
    by_group = affinity.reshape(*affinity.shape[:-1], spec.groups, -1)
    two_best, _ = lax.top_k(by_group, 2)
    _, groups = lax.top_k(two_best.sum(-1), spec.chosen_groups)
    is_chosen = jax.nn.one_hot(groups, spec.groups, dtype=bool).any(-2)
    return jnp.where(is_chosen[..., None], by_group, -jnp.inf).reshape(affinity.shape)


def _hidden(spec: Dense | Routed, parts: list[Array]) -> Array:
    """The hidden layer, from the up projection and any gate: two arrays, or one that holds both."""
    if not spec.gated:
        return ACTIVATIONS[spec.activation](*parts)
    gate, up = parts if len(parts) == 2 else jnp.split(parts[0], 2, axis=-1)
    if spec.limit:
        gate, up = jnp.minimum(gate, spec.limit), jnp.clip(up, -spec.limit, spec.limit)
    if spec.activation == "clamped_silu":
        gate, up = jnp.minimum(gate, _CLAMP), jnp.clip(up, -_CLAMP, _CLAMP)
        return ACTIVATIONS["quick_gelu"](gate) * (up + 1)
    return ACTIVATIONS[spec.activation](gate) * up
