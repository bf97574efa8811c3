"""Gemma 4: per-layer embeddings, a shared KV cache, and experts beside the dense feed-forward."""

from dataclasses import replace
from typing import Any

import numpy as np

from q7x2.errors import UnsupportedError
from q7x2.io.names import in_layer
from q7x2.io.settings import Settings
from q7x2.models.families import gemma3
from q7x2.models.mapping import common, rope, windows
from q7x2.models.mapping.common import layer_rule
from q7x2.models.mapping.family import Config, Family, Has, Rule
from q7x2.models.spec import Attention, Dense, LayerSpec, ModelSpec

_SHARED = "attention.shared_kv_layers"  # how many of the last layers reuse earlier keys and values
_KV_SOURCE = "q7x2.attention.kv_source"  # for each layer, the layer whose keys and values it uses

_DEFAULTS = gemma3.DEFAULTS | {
    "vocab_size": 262144,
    "num_hidden_layers": 30,
    "sliding_window": 512,
    "hidden_size_per_layer_input": 256,
    "rope_parameters": {
        "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25}
    },
}
_UNIFIED = _DEFAULTS | {
    "max_position_embeddings": 262144,
    "sliding_window": 1024,
    "hidden_size_per_layer_input": 0,
}


def _locality(config: Settings) -> list[bool]:
    """Whether each layer has a sliding window. In transformers the last one never does."""
    usual = windows.all_but_each(gemma3.PERIOD, common.layer_count(config))
    return [*windows.layers_of_type(config, usual, windows.SLIDING)[:-1], False]


def _layer_configs(config: Settings) -> list[Settings]:
    """The config as each layer sees it. Global layers differ in head width and KV heads.

    config.json says so either in `per_layer_config`, or in keys such as `global_head_dim`.
    """
    is_local = _locality(config)
    if "per_layer_config" in config:
        table = config.section("per_layer_config")
        changes = {key.lstrip("0") or "0": table.section(key).values for key in table.values}
        return [config.changed(changes.get(str(number), {})) for number in range(len(is_local))]
    wide = {"head_dim": config.count("global_head_dim", 512)}
    if config.flag("attention_k_eq_v", False) and "num_global_key_value_heads" in config:
        wide["num_key_value_heads"] = config.count("num_global_key_value_heads")
    return [config if local else config.changed(wide) for local in is_local]


def _usual_source(own: int, is_local: bool) -> int:
    """The layer that llama.cpp shares from, if the first `own` layers have keys and values."""
    return own - 2 if is_local else own - 1


def _sharing_keys(config: Settings, is_local: list[bool]) -> dict[str, Any]:
    """The GGUF keys for layers that reuse keys and values.

    Each such layer uses the last layer of its kind, local or global, that computes its own.
    """
    shared = config.count("num_kv_shared_layers", 0, least=0)
    own = max(len(is_local) - shared, 0)
    last = {local: number for number, local in enumerate(is_local[:own])}
    if last.keys() != set(is_local):
        raise config.error("shares keys and values that no earlier layer of that kind makes")
    sources = [last[local] for local in is_local[own:]]
    is_usual = sources == [_usual_source(own, local) for local in is_local[own:]]
    return {_SHARED: shared, _KV_SOURCE: None if is_usual else [*range(own), *sources]}


def _derived_keys(config: Settings) -> dict[str, Any]:
    is_local, layers = _locality(config), _layer_configs(config)
    dims = {(local, common.head_dim(layer)) for local, layer in zip(is_local, layers, strict=True)}
    if len(dims) != len(dict(dims)):
        raise UnsupportedError(f"{config.origin} has several head widths in layers of one kind.")
    keys = gemma3.shared_keys(layers[-1]) | _sharing_keys(config, is_local)
    for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
        keys[f"{key}_swa"] = dict(dims).get(True, keys[key])

    widths = [layer.count("intermediate_size") for layer in layers]
    if config.flag("use_double_wide_mlp", False):
        own = len(layers) - keys[_SHARED]
        widths[own:] = [2 * width for width in widths[own:]]
    if config.flag("enable_moe_block", False):
        older = "expert_intermediate_size"
        keys |= {
            "expert_count": config.count("num_experts"),
            "expert_used_count": config.count("top_k_experts"),
            "expert_feed_forward_length": config.count(
                older if older in config else "moe_intermediate_size"
            ),
        }
    kv_heads = [layer.count("num_key_value_heads") for layer in layers]
    return keys | {
        "feed_forward_length": windows.one_or_each(widths),
        "attention.head_count_kv": windows.one_or_each(kv_heads),
        windows.WINDOW: config.count("sliding_window"),
        windows.PATTERN: np.array(is_local),
        "embedding_length_per_layer_input": config.count("hidden_size_per_layer_input", 0, least=0),
    }


def _generated(config: Settings) -> dict[str, np.ndarray]:
    """RoPE's divisors for the global layers. llama.cpp needs them even if all are one."""
    dim = common.head_dim(_layer_configs(config)[-1])
    return {"rope_freqs.weight": np.ones(dim // 2)} | rope.tensors(config, dim)


def _promised(config: Settings) -> list[str]:
    """With `attention_k_eq_v`, global layers use K as V. All other layers need a V matrix."""
    is_key = config.flag("attention_k_eq_v", False)
    with_values = [number for number, local in enumerate(_locality(config)) if local or not is_key]
    values = [in_layer(number, "attn_v.weight") for number in with_values]
    return [*common.promised(config), *values, in_layer("*", "ffn_down_exps.scale")]


def _layer(gguf: Settings, has: Has) -> LayerSpec:
    window = windows.periodic(gguf, gemma3.PERIOD)
    has_values = has(in_layer(str(gguf.layer), "attn_v.weight"))
    return common.layer(
        gguf,
        has,
        gemma3.attention(gguf, has, window, scale=1, value_norm=True, value_is_key=not has_values),
        dense=Dense(gguf.count("feed_forward_length"), "gelu"),
        routed=common.routed(gguf, has, activation="gelu"),
        post_norms=True,
        side_width=gguf.count("embedding_length_per_layer_input", 0, least=0),
        output_scale=True,
    )


def _spec(gguf: Settings, has: Has) -> ModelSpec:
    """The model's spec, with the sharing layers linked to the layers that they share from."""
    spec = gemma3.model(gguf, has, _layer)
    mixers = spec.attentions
    own = max(len(mixers) - gguf.count(_SHARED, 0, least=0), 0)

    def keys_of(mixer: Attention) -> object:
        return mixer.window, mixer.kv_heads, mixer.head_dim

    for number, mixer in list(enumerate(mixers))[own:]:
        source = gguf.at(number).count(_KV_SOURCE, _usual_source(own, bool(mixer.window)), least=0)
        if not 0 <= source < own or keys_of(mixers[source]) != keys_of(mixer):
            raise gguf.error(f"has layer {number} read keys from layer {source}, which do not fit")
        mixers[source] = replace(mixers[source], lends=source)
        mixers[number] = replace(mixer, borrows=source, value_is_key=False)
    layers = zip(spec.layers, mixers, strict=True)
    return replace(spec, layers=tuple(replace(layer, mixer=mixer) for layer, mixer in layers))


def _config(spec: ModelSpec, config: Config) -> Config:
    config = config | gemma3.shared_config(spec) | common.named("gemma4_text", "Gemma4")
    first, mixers = spec.layers[0], spec.attentions
    local = next((mixer for mixer in mixers if mixer.window), mixers[-1])
    plain = {"rope_type": "default"}
    ropes = {
        "full_attention": (config.pop("rope_scaling") or plain)
        | {"rope_theta": config.pop("rope_theta")},
        windows.SLIDING: plain | {"rope_theta": config.pop("rope_local_base_freq")},
    }
    if first.routed is not None:
        config |= {
            "num_experts": first.routed.experts,
            "top_k_experts": first.routed.chosen,
            "moe_intermediate_size": first.routed.width,
        }
    return config | {
        "rope_parameters": ropes,
        "head_dim": local.head_dim,
        "num_key_value_heads": local.kv_heads,
        "global_head_dim": mixers[-1].head_dim,
        "num_global_key_value_heads": mixers[-1].kv_heads,
        "attention_k_eq_v": any(mixer.value_is_key for mixer in mixers),
        "num_kv_shared_layers": sum(mixer.borrows is not None for mixer in mixers),
        "use_double_wide_mlp": spec.layers[-1].dense != first.dense,
        "enable_moe_block": first.routed is not None,
        "hidden_size_per_layer_input": spec.side_width,
        "vocab_size_per_layer_input": spec.vocab_size,
    }


GEMMA4 = Family(
    "gemma4",
    model_types={"gemma4_text": _DEFAULTS, "gemma4": _DEFAULTS, "gemma4_unified_text": _UNIFIED},
    keys=common.KEYS,
    derived_keys=_derived_keys,
    generated=_generated,
    promised=_promised,
    rules=(
        *common.MATRICES,
        *gemma3.NORMS,
        layer_rule("layer_output_scale.weight", "layer_scalar"),
        Rule("per_layer_token_embd.*", "model.embed_tokens_per_layer.*"),
        Rule("per_layer_model_proj.*", "model.per_layer_model_projection.*"),
        Rule("per_layer_proj_norm.*", "model.per_layer_projection_norm.*"),
        layer_rule("inp_gate.*", "per_layer_input_gate.*"),
        layer_rule("proj.*", "per_layer_projection.*"),
        layer_rule("post_norm.*", "post_per_layer_input_norm.*"),
        layer_rule("post_ffw_norm_1.*", "post_feedforward_layernorm_1.*"),
        layer_rule("pre_ffw_norm_2.*", "pre_feedforward_layernorm_2.*"),
        layer_rule("post_ffw_norm_2.*", "post_feedforward_layernorm_2.*"),
        layer_rule("ffn_gate_inp.*", "router.proj.*"),
        layer_rule("ffn_gate_inp.scale", "router.scale"),
        layer_rule("ffn_down_exps.scale", "router.per_expert_scale"),
        layer_rule("ffn_gate_up_exps.weight", "experts.gate_up_proj"),
        layer_rule("ffn_gate_up_exps.weight", "experts.gate_up_proj.weight"),
        *common.stacked_experts("experts.gate_up_proj", "experts.down_proj"),
        *common.feed_forward("experts.{e}", "_exps"),
    ),
    per_layer_keys=("head_dim", "num_key_value_heads", "intermediate_size"),
    misread={
        _KV_SOURCE: "shares keys and values from other layers than llama.cpp assumes",
        rope.MAGNITUDE: "has an attention_factor, which llama.cpp applies to local layers too",
    },
    biases=(),
    spec=_spec,
    config=_config,
)
