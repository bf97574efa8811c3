"""The tensors that a spec calls for, under their GGUF names. Importing this needs no JAX."""

from collections.abc import Iterable
from itertools import pairwise

from q7x2.io.names import DENSE, FIRST_DENSE, NGRAM_TABLE, ROUTES, in_layer
from q7x2.models.spec import Dense, LayerSpec, ModelSpec, Routed, ropes
from q7x2.models.stream_specs import BRANCHES, HEAD
from q7x2.models.weights.tensor_spec import TensorSpec, TensorSpecs, norm, projection, projections


def expected_tensors(spec: ModelSpec) -> TensorSpecs:
    """Every tensor that the model needs or may have."""
    tensors = expected_outside_layers(spec)
    for number, layer in enumerate(spec.layers):
        tensors |= {in_layer(number, name): each for name, each in expected_in_layer(layer).items()}
    return tensors


def device_tensors(spec: ModelSpec) -> TensorSpecs:
    """All but an n-gram table, which stays in its file."""
    tensors = expected_tensors(spec)
    if spec.ngrams:
        del tensors[NGRAM_TABLE]
    return tensors


def spare_names(spec: ModelSpec) -> list[str]:
    """Tensors that checkpoints of this model hold although it does not use them."""
    has_idle_pooler = spec.encoder and spec.pooling and not spec.pooling.labels
    return (["cls.weight", "cls.bias", "cls.norm.weight"] if has_idle_pooler else []) + [
        in_layer(number, name)
        for number, layer in enumerate(spec.layers)
        for name in layer.mixer.spare_tensors(layer.width)
    ]


def matrices_by_input(layer: LayerSpec) -> list[dict[str, tuple[int, ...]]]:
    """The shapes of a layer's matrices, in groups that read the same input."""
    groups: dict[str, dict[str, tuple[int, ...]]] = {}
    for name, tensor in expected_in_layer(layer).items():
        if tensor.is_matrix:
            groups.setdefault(tensor.shared_input or name, {})[name] = tensor.shape
    return list(groups.values())


def expected_outside_layers(spec: ModelSpec) -> TensorSpecs:
    """The embeddings, the head, and the tensors that rotary positions use."""
    tensors = {"token_embd.weight": TensorSpec((spec.vocab_size, spec.width), is_matrix=True)}
    if (encoder := spec.encoder) is not None:
        if encoder.input_norm:
            tensors |= norm("token_embd_norm", spec.width, "layer")
        if encoder.learned_positions:
            tensors["position_embd.weight"] = TensorSpec((spec.context_length, spec.width))
        if encoder.token_types:
            tensors["token_types.weight"] = TensorSpec((encoder.token_types, spec.width))
    if streams := spec.layers[-1].streams:
        tensors |= streams.tensors(HEAD, spec.width)
    if spec.ngrams:
        tensors[NGRAM_TABLE] = TensorSpec(spec.ngrams.table_shape, is_matrix=True)
    if spec.has_final_norm:
        tensors |= norm(spec.final_norm, spec.width, spec.layers[-1].norm)
    if encoder is None and not spec.tied:
        tensors |= projection("output", spec.vocab_size, spec.width)
    if spec.pooling and spec.pooling.has_pooler:
        tensors |= projection("cls", spec.width, spec.width)
    if spec.pooling and spec.pooling.pooler_norm:
        tensors |= norm("cls.norm", spec.width, "layer")
    if spec.pooling and spec.pooling.labels:
        tensors |= projection("cls.output", spec.pooling.labels, spec.width)
    widths = [spec.width, *(width for width, _ in (spec.pooling.dense if spec.pooling else ()))]
    for number, (inputs, outputs) in enumerate(pairwise(widths), FIRST_DENSE):
        tensors |= projection(f"{DENSE}{number}", outputs, inputs)
    if side := spec.side_width * len(spec.layers):
        tensors["per_layer_token_embd.weight"] = TensorSpec((spec.vocab_size, side), is_matrix=True)
        tensors |= projection("per_layer_model_proj", side, spec.width)
        tensors |= norm("per_layer_proj_norm", spec.side_width)
    return tensors | rope_tensors(spec.layers)


def expected_in_layer(layer: LayerSpec) -> TensorSpecs:
    """One layer's tensors, without the layer's prefix."""
    width = layer.width
    tensors = TensorSpecs()
    if layer.norms_after or layer.norms_before_mixer:
        tensors |= norm("attn_output_norm" if layer.norms_after else "attn_norm", width, layer.norm)
    if layer.has_feed_forward and (layer.norms_after or layer.norms_before_branches):
        second = "layer_output_norm" if layer.norms_after else layer.ffn_norm
        tensors |= norm(second, width, layer.norm)
    if layer.ngrams:
        tensors |= layer.ngrams.tensors(width, layer.stream_count)
    if layer.streams:
        for name in BRANCHES[: 1 + layer.has_feed_forward]:
            tensors |= layer.streams.tensors(name, width)
    tensors |= layer.mixer.tensors(width)
    if layer.dense:
        tensors |= _dense(layer.dense, width)
    if layer.routed:
        tensors |= _routed(layer.routed, width)
    if layer.dense and layer.routed:
        tensors["ffn_gate_inp.scale"] = TensorSpec((width,))
        for name in ("post_ffw_norm_1", "pre_ffw_norm_2", "post_ffw_norm_2"):
            tensors |= norm(name, width)
    if layer.post_norms:
        tensors |= norm("post_attention_norm", width) | norm("post_ffw_norm", width)
    if layer.side_width:
        tensors |= projection("inp_gate", layer.side_width, width)
        tensors |= projection("proj", width, layer.side_width) | norm("post_norm", width)
    if layer.output_scale:
        tensors["layer_output_scale.weight"] = TensorSpec((1,))
    if layer.is_draft:
        tensors |= norm("nextn.enorm", width) | norm("nextn.hnorm", width)
        tensors |= projection("nextn.eh_proj", width, 2 * width)
        del tensors["nextn.eh_proj.bias"]
    return tensors


def _dense(spec: Dense, width: int, suffix: str = "") -> TensorSpecs:
    gate, up, down = (f"ffn_{part}{suffix}" for part in ("gate", "up", "down"))
    rows = {up: spec.width}
    if spec.gated:
        rows = {up: 2 * spec.width} if spec.fused else {gate: spec.width, up: spec.width}
    return projections(rows, width, shared_input=up) | projection(down, width, spec.width)


def _routed(spec: Routed, width: int) -> TensorSpecs:
    tensors = projection("ffn_gate_inp", spec.experts, width)
    del tensors["ffn_gate_inp.scale"]  # where there is one, it scales the router's input
    inner, rows = spec.latent_width or width, 2 * spec.width if spec.fused else spec.width
    for name in spec.input_projections:
        tensors |= projection(name, spec.experts, rows, inner, shared_input="experts")
    tensors |= projection("ffn_down_exps", spec.experts, inner, spec.width)
    if spec.latent_width:
        tensors |= projection("ffn_latent_down", inner, width)
        tensors |= projection("ffn_latent_up", width, inner)
    if spec.hashed_ids:
        tensors[ROUTES] = TensorSpec((spec.hashed_ids, spec.chosen))
    if spec.score_bias:
        tensors["exp_probs_b.bias"] = TensorSpec((spec.experts,))
    if spec.shared:
        tensors |= _dense(spec.shared, width, "_shexp")
    if spec.shared_gate:
        tensors["ffn_gate_inp_shexp.weight"] = TensorSpec((width,))
    return tensors


def rope_tensors(layers: Iterable[LayerSpec]) -> TensorSpecs:
    """The tensors that divide these layers' RoPE frequencies."""
    return {
        name: TensorSpec((rope.dims // 2,))
        for rope in ropes(layers)
        for name in filter(None, (rope.divisors, rope.long_divisors))
    }
