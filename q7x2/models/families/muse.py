"""Muse Glimmer: gated attention, with RoPE only in the layers that have a sliding window."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from q7x2.errors import UnsupportedError
from q7x2.io.names import in_layer
from q7x2.io.settings import Settings
from q7x2.io.tensor import Tensor
from q7x2.models.families import gemma3
from q7x2.models.families.llama import PAIRED_RULES
from q7x2.models.mapping import common, rope, transforms, windows
from q7x2.models.mapping.family import Config, Family, Has, Key, Rule
from q7x2.models.spec import LayerSpec, ModelSpec

_PERIOD = 4
_OWN_EPS, _POST_NORM_EPS = "q7x2.post_norm_epsilon", 1e-8  # which is fixed in llama.cpp
_DEFAULTS = common.DEFAULTS | {
    "vocab_size": 202048,
    "hidden_size": 6656,
    "intermediate_size": 19968,
    "num_hidden_layers": 52,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "sliding_window": 2048,
    "final_logit_softcapping": 20.0,
    "qk_scale_factor": 3.87,
    "output_multiplier": 26**-0.5,
}


def _derived_keys(config: Settings) -> dict[str, Any]:
    count, keys = common.layer_count(config), common.derived_keys(config)
    if rope.kind_of(rope.parameters(config)) != "default":
        raise UnsupportedError(f"{config.origin} scales RoPE in local layers, which GGUF cannot.")
    usual = windows.all_but_each(_PERIOD, count, start=0)[::-1]  # the last layer is global
    is_local = windows.layers_of_type(config, usual, windows.SLIDING)
    base = keys["rope.freq_base"]
    for number, local in enumerate(is_local):
        theta = config.at(number).number("layer_rope_theta", base * usual[number], positive=False)
        if theta != base * local:
            raise UnsupportedError(
                f"{config.origin} gives layer {number} a layer_rope_theta of {theta:g}. q7x2 runs "
                "this family with rope_theta in the local layers, and 0 in the others."
            )
    eps = config.number("post_norm_eps", _POST_NORM_EPS)
    keys[_OWN_EPS] = None if eps == _POST_NORM_EPS else eps
    return keys | {windows.PATTERN: np.array(is_local)}


def _generated(config: Settings) -> dict[str, np.ndarray]:
    """The Q/K norms have no weights, but a factor follows the queries'. GGUF has it as weights."""
    gains = {"attn_q_norm.weight": config.number("qk_scale_factor"), "attn_k_norm.weight": 1.0}
    return {
        in_layer(number, name): np.broadcast_to(gain, common.head_dim(config))
        for number in range(common.layer_count(config))
        for name, gain in gains.items()
    }


def _query_gain(tensors: Mapping[str, Tensor]) -> Config:
    return {"qk_scale_factor": float(str(tensors[in_layer(0, "attn_q_norm.weight")].floats()[0]))}


def _layer(gguf: Settings, has: Has) -> LayerSpec:
    window = windows.periodic(gguf, _PERIOD)
    if windows.LOCAL_BASE in gguf:
        gguf = gguf.changed({"rope.freq_base": gguf.number(windows.LOCAL_BASE)})
    mixer = common.attention(
        gguf, has, adjacent=True, window=window, qk_norm=True, separate_gate=True
    )
    mixer = mixer if window else replace(mixer, rope=None)
    eps = gguf.number(_OWN_EPS, _POST_NORM_EPS)
    return common.layer(gguf, has, mixer, post_norms=True, post_norm_eps=eps)


def _spec(gguf: Settings, has: Has) -> ModelSpec:
    return common.model(
        gguf,
        has,
        _layer,
        embedding_norm=True,
        logit_divisor=1 / gguf.number("logit_scale"),
        logit_softcap=gguf.number("final_logit_softcapping", 0.0, positive=False) or None,
    )


def _config(spec: ModelSpec, config: Config) -> Config:
    """transformers has a head for this model only beside a tower, which here has no layers."""
    text = config | windows.config(spec)
    text |= {
        "model_type": "muse_glimmer_text",
        "sliding_window": windows.widest(spec) or spec.context_length,
        "layer_rope_theta": [mixer.rope.base if mixer.rope else 0 for mixer in spec.attentions],
        "post_norm_eps": spec.layers[0].post_norm_eps,
    }
    return {
        "model_type": "muse_glimmer",
        "architectures": ["MuseGlimmerForConditionalGeneration"],
        "tie_word_embeddings": spec.tied,
        "text_config": text,
        "vision_config": {"num_hidden_layers": 0},
    }


MUSE_GLIMMER = Family(
    "muse-glimmer",
    model_types={"muse_glimmer_text": _DEFAULTS},
    keys=(
        *common.KEYS,
        Key(windows.WINDOW, "sliding_window"),
        Key("logit_scale", "output_multiplier", float),
        Key("final_logit_softcapping", "final_logit_softcapping", float),
    ),
    derived_keys=_derived_keys,
    generated=_generated,
    implied=_query_gain,
    promised=common.promised,
    rules=(
        *PAIRED_RULES,
        *common.MATRICES,
        common.layer_rule("attn_gate.*", "self_attn.gate_proj.*"),
        Rule("output_norm.*", "model.norm.*"),
        *transforms.plus_one(tuple(rule for rule in gemma3.NORMS if "layernorm" in rule.source)),
    ),
    prefix="model.language_model.",
    misread={_OWN_EPS: "has a post_norm_eps other than llama.cpp's 1e-8"},
    spec=_spec,
    config=_config,
)
