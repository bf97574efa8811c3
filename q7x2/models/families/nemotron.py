"""Nemotron-H and Nemotron 3: each layer is Mamba-2, attention without RoPE, or a feed-forward.

The feed-forwards, dense or routed, have a squared ReLU and no gate.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from gguf import ExpertGatingFuncType as Gating

from q7x2.errors import UnsupportedError
from q7x2.io.settings import Settings
from q7x2.io.tensor import Tensor
from q7x2.models.families import deepseek
from q7x2.models.mapping import common, mamba2, windows
from q7x2.models.mapping.common import layer_rule
from q7x2.models.mapping.family import Config, Family, Has, Key, Rule
from q7x2.models.mapping.transforms import paired_keys, paired_queries
from q7x2.models.spec import Attention, Dense, LayerSpec, Mamba2, ModelSpec, NoMixer, Routed

# A layer's letter in `hybrid_override_pattern`, by its names in `layers_block_type`.
_MAMBA, _ATTENTION, _DENSE, _ROUTED = "M*-E"
_LETTERS = {
    **dict.fromkeys(("mamba", "linear_attention"), _MAMBA),
    **dict.fromkeys(("attention", "full_attention"), _ATTENTION),
    "mlp": _DENSE,
    "moe": _ROUTED,
}
_IS_DENSE = "q7x2.feed_forward.dense_layers"  # a flag for each layer, in a model with experts
# llama.cpp's builds require one or the other, and its converters write one or both.
_EPSILONS = ("attention.layer_norm_rms_epsilon", "attention.layer_norm_epsilon")
_ONE_KIND = "q7x2.mixer.absent"
_DEFAULTS = {
    "vocab_size": 131072,
    "hidden_size": 4096,
    "intermediate_size": 21504,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 4096,
    "layer_norm_epsilon": 1e-5,
    "tie_word_embeddings": False,
    "mamba_num_heads": 128,
    "mamba_head_dim": 64,
    "n_groups": 8,
    "ssm_state_size": 128,
    "conv_kernel": 4,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 7688,
    "moe_shared_expert_intermediate_size": 7688,
    "routed_scaling_factor": 1.0,
    "norm_topk_prob": True,
}
_ALIASES = {
    "layer_types": "layers_block_type",
    "mamba_n_groups": "n_groups",
    "mamba_d_conv": "conv_kernel",
    "mamba_conv_bias": "use_conv_bias",
    "mamba_dt_limit": "time_step_limit",
}
_KEYS = (
    Key("context_length", "max_position_embeddings"),
    Key("embedding_length", "hidden_size"),
    Key("attention.head_count", "num_attention_heads"),
    Key("attention.key_length", "head_dim"),
    Key("attention.value_length", "head_dim"),
    *(Key(name, "layer_norm_epsilon", float) for name in _EPSILONS),
    Key("vocab_size", "vocab_size"),
)


def _pattern(config: Settings) -> str:
    """A letter for each layer."""
    if "layers_block_type" in config:
        kinds = list(map(str, config.items("layers_block_type")))
    else:
        kinds = list(config.text("hybrid_override_pattern", "ME*-").upper())
    letters = [_LETTERS.get(kind, kind) for kind in kinds]
    if unknown := sorted(set(letters) - set(_LETTERS.values())):
        raise UnsupportedError(f"{config.origin} has {unknown[0]!r:.60} layers, unlike its family.")
    return "".join(letters)


def _mamba_keys(config: Settings) -> dict[str, Any]:
    inner = config.count("mamba_num_heads") * config.count("mamba_head_dim")
    sizes = ("mamba_num_heads", "n_groups", "ssm_state_size", "conv_kernel")
    return mamba2.keys(config, inner, *map(config.count, sizes))


def _expert_keys(config: Settings) -> dict[str, Any]:
    return {
        "expert_count": config.count("n_routed_experts"),
        "expert_used_count": config.count("num_experts_per_tok"),
        "expert_feed_forward_length": config.count("moe_intermediate_size"),
        "expert_shared_feed_forward_length": config.count("moe_shared_expert_intermediate_size"),
        "expert_shared_count": config.count("n_shared_experts", 1),
        "expert_group_count": config.count("n_group", 1),
        "expert_group_used_count": config.count("topk_group", 1),
        "expert_weights_norm": config.flag("norm_topk_prob", False),
        "expert_weights_scale": config.number("routed_scaling_factor"),
        "moe_latent_size": config.count("moe_latent_size", None),
    }


def _derived_keys(config: Settings) -> dict[str, Any]:
    """llama.cpp tells the layers apart by which of them have key heads, and a feed-forward."""
    common.require(config, mlp_hidden_act="relu2", mamba_hidden_act="silu", sliding_window=None)
    common.require(config, attention_bias=False)
    pattern = _pattern(config)
    sizes = {_DENSE: "intermediate_size", _ROUTED: "moe_intermediate_size"}
    keys = _mamba_keys(config) | windows.recurrent_keys(config, [k != _ATTENTION for k in pattern])
    keys["block_count"] = len(pattern)
    keys["feed_forward_length"] = [config.count(sizes[k]) if k in sizes else 0 for k in pattern]
    keys[_ONE_KIND] = None if {_MAMBA, _ATTENTION} <= set(pattern) else True
    if _ROUTED not in pattern:
        return keys
    is_dense = np.array([kind == _DENSE for kind in pattern])
    return keys | _expert_keys(config) | {_IS_DENSE: is_dense if is_dense.any() else None}


def _generated(config: Settings) -> dict[str, np.ndarray]:
    is_mamba = [kind == _MAMBA for kind in _pattern(config)]
    has_bias = config.flag("use_conv_bias", True)
    return {} if has_bias else mamba2.zero_biases(config, _mamba_keys(config), is_mamba)


def _promised(config: Settings) -> list[str]:
    return [
        deepseek.SCORE_BIASES,
        *common.biases(config, "use_bias", "ssm_in", "ssm_out"),
        *common.biases(config, "mamba_proj_bias", "ssm_in", "ssm_out"),
        *common.biases(config, "mlp_bias", "ffn_up", "ffn_down", "ffn_*_shexp", "ffn_latent_*"),
    ]


def _dense(width: int) -> Dense:
    return Dense(width, "squared_relu", gated=False)


def _routed(gguf: Settings, has: Has) -> Routed:
    sigmoid = gguf.changed({"expert_gating_func": int(Gating.SIGMOID)})
    return replace(
        deepseek.feed_forward(sigmoid, has)["routed"],
        activation="squared_relu",
        gated=False,
        shared=_dense(gguf.count("expert_shared_feed_forward_length")),
        latent_width=gguf.count("moe_latent_size", 0, least=0),
    )


def _layer(gguf: Settings, has: Has) -> LayerSpec:
    if _EPSILONS[0] not in gguf:
        gguf = gguf.changed({_EPSILONS[0]: gguf.number(_EPSILONS[1], positive=False)})
    if width := gguf.count("feed_forward_length", least=0):
        is_routed = gguf.count("expert_count", 0, least=0) and not gguf.flag(_IS_DENSE, False)
        dense, routed = (None, _routed(gguf, has)) if is_routed else (_dense(width), None)
        return common.layer(gguf, has, NoMixer(), dense=dense, routed=routed, ffn_norm="attn_norm")
    if windows.is_recurrent(gguf):
        return common.layer(gguf, has, mamba2.spec(gguf), dense=None)
    mixer = common.attention(gguf.changed({"rope.dimension_count": None}), has)
    return common.layer(gguf, has, replace(mixer, rope=None), dense=None)


def _layer_config(layer: LayerSpec) -> tuple[str, Config]:
    """The layer's letter, and the keys of config.json that it tells."""
    if isinstance(mixer := layer.mixer, Attention):
        return _ATTENTION, {}
    if isinstance(mixer, Mamba2):
        return _MAMBA, {
            "mamba_num_heads": mixer.heads,
            "mamba_head_dim": mixer.head_dim,
            "n_groups": mixer.groups,
            "ssm_state_size": mixer.state_size,
            "conv_kernel": mixer.conv_kernel,
        }
    if layer.dense:
        return _DENSE, {"intermediate_size": layer.dense.width}
    routed = layer.routed
    assert routed is not None
    assert routed.shared is not None
    return _ROUTED, {
        "n_routed_experts": routed.experts,
        "num_experts_per_tok": routed.chosen,
        "moe_intermediate_size": routed.width,
        "moe_shared_expert_intermediate_size": routed.shared.width,
        "moe_latent_size": routed.latent_width or None,
        "n_group": routed.groups,
        "topk_group": routed.chosen_groups,
        "norm_topk_prob": routed.renormalize,
        "routed_scaling_factor": routed.scale,
    }


def _config(spec: ModelSpec, config: Config) -> Config:
    letters, parts = zip(*map(_layer_config, spec.layers), strict=True)
    own = {key: value for part in parts for key, value in part.items()}
    own["hybrid_override_pattern"] = "".join(letters)
    return config | own | common.named("nemotron_h", "NemotronH")


def _bias_flags(tensors: Mapping[str, Tensor]) -> Config:
    biases = {name.split(".")[-2] for name in tensors if name.endswith(".bias")}
    return {"use_bias": "ssm_out" in biases, "mlp_bias": any("ffn_" in name for name in biases)}


def _feed_forward_rules(module: str, suffix: str = "") -> list[Rule]:
    return [layer_rule(f"ffn_{p}{suffix}.*", f"{module}.{p}_proj.*") for p in ("up", "down")]


NEMOTRON_H = Family(
    "nemotron_h",
    architecture_for=lambda config: "nemotron_h" + "_moe" * (_ROUTED in _pattern(config)),
    model_types={"nemotron_h": _DEFAULTS},
    aliases=_ALIASES,
    keys=_KEYS,
    derived_keys=_derived_keys,
    generated=_generated,
    implied=_bias_flags,
    promised=_promised,
    rules=(
        Rule("token_embd.weight", "model.embeddings.weight"),
        Rule("output_norm.*", "model.norm_f.*"),
        Rule("output.*", "lm_head.*"),
        layer_rule("attn_norm.*", "norm.*"),
        # llama.cpp's converter orders these rows for RoPE, which changes nothing without it.
        layer_rule("attn_q.*", "mixer.q_proj.*", rows=paired_queries),
        layer_rule("attn_k.*", "mixer.k_proj.*", rows=paired_keys),
        layer_rule("attn_v.*", "mixer.v_proj.*"),
        layer_rule("attn_output.*", "mixer.o_proj.*"),
        *mamba2.rules("mixer"),
        *_feed_forward_rules("mixer"),
        *_feed_forward_rules("mixer.experts.{e}", "_exps"),
        *_feed_forward_rules("mixer.shared_experts", "_shexp"),
        layer_rule("ffn_up_exps.weight", "mixer.experts.up_proj"),
        layer_rule("ffn_down_exps.weight", "mixer.experts.down_proj"),
        layer_rule("ffn_gate_inp.*", "mixer.gate.*"),
        layer_rule("exp_probs_b.bias", "mixer.gate.e_score_correction_bias"),
        layer_rule("ffn_latent_down.*", "mixer.fc1_latent_proj.*"),
        layer_rule("ffn_latent_up.*", "mixer.fc2_latent_proj.*"),
    ),
    prefix="backbone.",
    misread={
        _IS_DENSE: "has dense feed-forwards beside routed ones, which llama.cpp refuses",
        _ONE_KIND: "lacks Mamba or attention layers, at which llama.cpp aborts",
    },
    biases=(*common.ATTENTION, "ffn_up", "ffn_down", "exp_probs_b", *mamba2.BIASES),
    spec=lambda gguf, has: common.model(gguf, has, _layer),
    config=_config,
)
NEMOTRON_H_MOE = replace(NEMOTRON_H, architecture="nemotron_h_moe", model_types={})
