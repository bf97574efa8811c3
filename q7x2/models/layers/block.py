"""One layer. `forward`, `step`, `run_layer` and calibration all run layers through this."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from q7x2.models.layers.feed_forward import dense, routed
from q7x2.models.layers.inputs import Positions
from q7x2.models.layers.scope import Scope
from q7x2.models.mixers import mixer_for
from q7x2.models.mixers.base import MixerInputs
from q7x2.models.pages import Store
from q7x2.models.spec import LayerSpec
from q7x2.models.taps import Request, Taps
from q7x2.models.weights.banks import Stack
from q7x2.quants.products.matrix import Index


def block(
    spec: LayerSpec,
    stack: Stack,
    layer_index: Index,
    x: Array,
    positions: Positions,
    request: Request,
    *,
    past: Any = None,
    shared_kv: Store | None = None,
    per_layer_input: Array | None = None,
    after_mixer: bool = False,
) -> tuple[Array, Store, Taps]:
    """Run the residual stream `x` `[B, T, width]` through the layer at `layer_index` of `stack`.

    Args:
        past: The mixer's view of the cache, if there is one.
        shared_kv: The new keys and values of the layer whose KV cache this one shares, if any.
        per_layer_input: Its per-layer embedding, `[B, T, side_width]`, if any. A draft layer
            takes the main model's final states here.
        after_mixer: `x` is the tap `mixer.residual` of an earlier call, so the mixer is left out.

    Returns:
        The new stream, the new entries for the cache, and the taps without the layer's prefix.
    """
    scope = Scope(stack, layer_index, positions.mask, spec.norm_eps, request, spec.norm == "layer")
    post_norm = replace(scope, norm_eps=spec.post_norm_eps or spec.norm_eps).norm

    def residual(x: Array, branch: Array, branch_norm: str, stream_norm: str) -> Array:
        branch = post_norm(branch, branch_norm) if spec.post_norms else branch
        x += spec.residual_scale * branch
        return scope.norm(x, stream_norm) if spec.norms_after else x

    if spec.is_draft:
        x, per_layer_input = x if after_mixer else _joined(scope, x, per_layer_input), None
    mixer, rope = mixer_for(spec.mixer), spec.mixer.rope
    rotation = positions.rotations[rope] if rope else None
    inputs = MixerInputs(rotation, past, shared_kv, positions.group_ends)
    normed = scope.norm(x, "attn_norm") if spec.norms_before_mixer else x
    mixed, entries = mixer.mix(scope, normed, inputs)
    if not after_mixer:  # otherwise nothing uses the mixer's result, and XLA drops it
        x = residual(x, mixed, "post_attention_norm", "attn_output_norm")
    x = scope.offer("mixer.residual", x)
    if spec.has_feed_forward:
        x = residual(x, _feed_forward(spec, scope, x), "post_ffw_norm", "layer_output_norm")

    if per_layer_input is not None:
        gate = jax.nn.gelu(scope.project(x, "inp_gate")[0])
        x += scope.norm(scope.project(gate * per_layer_input, "proj")[0], "post_norm")
    if spec.output_scale:
        x *= scope.array("layer_output_scale.weight")[0].astype(x.dtype)
    return scope.offer("output", x), entries, scope.taps


def _joined(scope: Scope, embeddings: Array, states: Array | None) -> Array:
    """A draft layer's residual stream, from its two inputs."""
    assert states is not None
    both = scope.norm(embeddings, "nextn.enorm"), scope.norm(states, "nextn.hnorm")
    return scope.project(jnp.concat(both, axis=-1), "nextn.eh_proj")[0]


def _feed_forward(spec: LayerSpec, scope: Scope, x: Array) -> Array:
    normed = x if spec.norms_after else scope.norm(x, spec.ffn_norm)
    if spec.routed is None:
        assert spec.dense is not None
        return dense(spec.dense, scope, normed)
    if spec.dense is None:
        return routed(spec.routed, scope, normed, normed)
    # With both kinds (Gemma 4), each has its own norms, and so has the router.
    first = scope.norm(dense(spec.dense, scope, normed), "post_ffw_norm_1")
    router_scale = scope.array("ffn_gate_inp.scale")[None, None] * spec.width**-0.5
    router_input = scope.norm(x, None) * router_scale.astype(x.dtype)
    second = routed(spec.routed, scope, scope.norm(x, "pre_ffw_norm_2"), router_input)
    return first + scope.norm(second, "post_ffw_norm_2")
