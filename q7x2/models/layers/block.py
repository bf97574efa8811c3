"""One layer. `forward`, `step`, `run_layer` and calibration all run layers through this."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from q7x2.models.layers.feed_forward import dense, routed
from q7x2.models.layers.inputs import Positions
from q7x2.models.layers.ngrams import ngram_embeddings
from q7x2.models.layers.scope import Scope
from q7x2.models.layers.streams import Write, branch_input
from q7x2.models.mixers import mixer_for
from q7x2.models.mixers.base import MixerInputs
from q7x2.models.pages import Store
from q7x2.models.spec import LayerSpec
from q7x2.models.stream_specs import BRANCHES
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
    picks: Array | None = None,
    after_mixer: bool = False,
) -> tuple[Array, Store, Taps]:
    """Run the residual streams `x` `[B, T, stream_width]` through layer `layer_index` of `stack`.

    Args:
        past: The mixer's view of the cache, if there is one.
        shared_kv: The new keys and values of the layer whose KV cache this one shares, if any.
        per_layer_input: Its per-layer embedding, `[B, T, side_width]`, if any. A draft layer
            takes the main model's final states here.
        picks: Those of the last indexer that lends them, if this layer borrows them.
        after_mixer: `x` is the tap `mixer.residual` of an earlier call, so the mixer is left out.

    Returns:
        The new stream, the new entries for the cache, and the taps without the layer's prefix.
    """
    scope = Scope(stack, layer_index, positions.mask, spec.norm_eps, request, spec.norm == "layer")
    post_norm = replace(scope, norm_eps=spec.post_norm_eps or spec.norm_eps).norm

    def residual(write: Write, branch: Array, branch_norm: str, stream_norm: str) -> Array:
        branch = post_norm(branch, branch_norm) if spec.post_norms else branch
        x = write(spec.residual_scale * branch)
        return scope.norm(x, stream_norm) if spec.norms_after else x

    if spec.is_draft:
        x, per_layer_input = x if after_mixer else _joined(scope, x, per_layer_input), None
    state = Store()
    if spec.ngrams and not after_mixer:
        embedded, state = ngram_embeddings(spec, scope, x, positions, past)
        x += embedded

    rotation, index_rotation = (
        positions.rotations[part.rope] if part and part.rope else None
        for part in (spec.mixer, spec.mixer.indexer)
    )
    inputs = MixerInputs(rotation, past, shared_kv, positions.group_ends, index_rotation, picks)
    read, write = branch_input(spec.streams, scope, x, BRANCHES[0])
    normed = scope.norm(read, "attn_norm") if spec.norms_before_mixer else read
    mixed, entries = mixer_for(spec.mixer).mix(scope, normed, inputs)
    if not after_mixer:  # otherwise nothing uses the mixer's result, and XLA drops it
        x = residual(write, mixed, "post_attention_norm", "attn_output_norm")
    x = scope.offer("mixer.residual", x)
    if spec.has_feed_forward:
        read, write = branch_input(spec.streams, scope, x, BRANCHES[1])
        fed = _feed_forward(spec, scope, read, positions.tokens)
        x = residual(write, fed, "post_ffw_norm", "layer_output_norm")

    if per_layer_input is not None:
        gate = jax.nn.gelu(scope.project(x, "inp_gate")[0])
        x += scope.norm(scope.project(gate * per_layer_input, "proj")[0], "post_norm")
    if spec.output_scale:
        x *= scope.array("layer_output_scale.weight")[0].astype(x.dtype)
    return scope.offer("output", x), entries | state, scope.taps


def _joined(scope: Scope, embeddings: Array, states: Array | None) -> Array:
    """A draft layer's residual stream, from its two inputs."""
    assert states is not None
    both = scope.norm(embeddings, "nextn.enorm"), scope.norm(states, "nextn.hnorm")
    return scope.project(jnp.concat(both, axis=-1), "nextn.eh_proj")[0]


def _feed_forward(spec: LayerSpec, scope: Scope, x: Array, ids: Array | None) -> Array:
    normed = scope.norm(x, spec.ffn_norm) if spec.norms_before_branches else x
    if spec.routed is None:
        assert spec.dense is not None
        return dense(spec.dense, scope, normed)
    if spec.dense is None:
        return routed(spec.routed, scope, normed, normed, ids)
    # With both kinds (Gemma 4), each has its own norms, and so has the router.
    first = scope.norm(dense(spec.dense, scope, normed), "post_ffw_norm_1")
    router_scale = scope.array("ffn_gate_inp.scale")[None, None] * spec.width**-0.5
    router_input = scope.norm(x, None) * router_scale.astype(x.dtype)
    second = routed(spec.routed, scope, scope.norm(x, "pre_ffw_norm_2"), router_input, ids)
    return first + scope.norm(second, "post_ffw_norm_2")
