"""ModernBERT: a pre-norm encoder with rotary positions, and windows in two layers of three."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from q7x2.errors import UnsupportedError
from q7x2.io.names import in_layer
from q7x2.io.settings import Settings
from q7x2.io.spellings import is_sequence_classifier
from q7x2.io.tensor import Tensor
from q7x2.models.mapping import common, encoder, pooling, rope, windows
from q7x2.models.mapping.family import Config, Family, Has, Rule
from q7x2.models.spec import Dense, LayerSpec, ModelSpec, Rope

_PERIOD, _LOCAL_BASE = 3, 1e4
_ACTIVATION = "hidden_activation"  # in config.json and in GGUF
_DEFAULTS = encoder.DEFAULTS | {
    "vocab_size": 50368,
    "intermediate_size": 1152,
    "num_hidden_layers": 22,
    "max_position_embeddings": 8192,
    "type_vocab_size": 0,
    "norm_eps": 1e-5,
    "local_attention": 128,
    "rope_theta": 160000.0,
}
_ALIASES = {
    _ACTIVATION: "hidden_act",
    "norm_eps": "layer_norm_eps",
    "local_attention": "sliding_window",
    "global_attn_every_n_layers": "sliding_window_pattern",
    "global_rope_theta": "rope_theta",
    "local_rope_theta": "rope_local_base_freq",
}
_IN_LAYER = {
    "attn_norm": "attn_norm",
    "attn_qkv": "attn.Wqkv",
    "attn_output": "attn.Wo",
    "ffn_norm": "mlp_norm",
    "ffn_up": "mlp.Wi",
    "ffn_down": "mlp.Wo",
}
# The flags of config.json, and the modules that each gives a bias.
_BIASES = {
    "attention_bias": ("attn_qkv", "attn_output"),
    "mlp_bias": ("ffn_up", "ffn_down"),
    "norm_bias": ("norm",),
    "classifier_bias": ("cls",),
}


def _derived_keys(config: Settings) -> dict[str, Any]:
    common.require(config, rope_scaling=None)  # it would scale the local layers too
    keys = encoder.derived_keys(config) | rope.keys(config, common.head_dim(config))
    keys |= windows.periodic_keys(config, common.layer_count(config), _PERIOD, start=0)
    keys[windows.LOCAL_BASE] = windows.local_rope_base(config, _LOCAL_BASE)
    keys[_ACTIVATION] = keys.pop(encoder.ACTIVATION)
    if is_sequence_classifier(config):
        common.require(config, classifier_activation="gelu")
        if (mode := config.text("classifier_pooling", "cls")) not in ("cls", "mean"):
            raise UnsupportedError(f"{config.origin} has the classifier_pooling {mode!r:.60}.")
        keys[pooling.CLASSIFIER_TYPE] = pooling.MEAN if mode == "mean" else pooling.FIRST
    return keys


def _promised(config: Settings) -> list[str]:
    flags = [flag for flag in _BIASES if config.flag(flag, False)]
    head = ["cls*.weight", "cls.output.bias"] if is_sequence_classifier(config) else []
    return head + [f"*{module}.bias" for flag in flags for module in _BIASES[flag]]


def _layer(gguf: Settings, has: Has) -> LayerSpec:
    window = windows.both_ways(windows.periodic(gguf, _PERIOD, start=0))
    mixer = common.attention(gguf, has, fused=True, window=window)
    if window:
        base = gguf.number(windows.LOCAL_BASE, _LOCAL_BASE)
        mixer = replace(mixer, rope=Rope(mixer.head_dim, base))
    dense = Dense(gguf.count("feed_forward_length"), fused=True)
    layer = encoder.layer(gguf, mixer, dense, gguf.text(_ACTIVATION, "gelu"))
    return replace(layer, norms_after=False, mixer_norm=gguf.layer != 0)


def _config(spec: ModelSpec, config: Config) -> Config:
    assert spec.pooling is not None
    found = encoder.config(spec, config, "modernbert", "ModernBert")
    bases = {mixer.layer_type: mixer.rope.base for mixer in spec.attentions if mixer.rope}
    return {key: x for key, x in found.items() if key not in _ALIASES.values()} | {
        _ACTIVATION: found["hidden_act"],
        "norm_eps": spec.norm_eps,
        **{flag: config[flag] for flag in _BIASES},
        "layer_types": windows.config(spec)["layer_types"],
        "local_attention": windows.size_both_ways(spec),
        "global_rope_theta": found["rope_theta"],
        "local_rope_theta": bases.get(windows.SLIDING, _LOCAL_BASE),
        "classifier_pooling": "mean" if spec.pooling.mode == "mean" else "cls",
    }


def _bias_flags(tensors: Mapping[str, Tensor]) -> Config:
    return {
        flag: any(name.endswith(f"{modules[0]}.bias") for name in tensors)
        for flag, modules in _BIASES.items()
    }


MODERN_BERT = Family(
    "modern-bert",
    model_types={"modernbert": _DEFAULTS},
    aliases=_ALIASES,
    keys=encoder.KEYS,
    derived_keys=_derived_keys,
    generated=common.generated,
    promised=_promised,
    rules=(
        Rule("token_embd.weight", "embeddings.tok_embeddings.weight"),
        Rule("token_embd_norm.*", "embeddings.norm.*"),
        Rule("output_norm.*", "final_norm.*"),
        Rule("cls.*", "head.dense.*"),
        Rule("cls.norm.*", "head.norm.*"),
        Rule("cls.output.*", "classifier.*"),
        *(
            Rule(in_layer("{i}", f"{gguf}.*"), f"layers.{{i}}.{source}.*")
            for gguf, source in _IN_LAYER.items()
        ),
    ),
    biases=("output",),  # the end of `cls.output`
    spec=lambda gguf, has: encoder.model(gguf, has, _layer, positions=False),
    config=_config,
    implied=_bias_flags,
    is_encoder=True,
)
