"""Qwen3-Next and Qwen3.5: mostly delta-rule layers, with gated attention in every fourth."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from q7x2.errors import UnsupportedError
from q7x2.io.names import in_layer
from q7x2.io.settings import Settings
from q7x2.models.families import qwen
from q7x2.models.mapping import common, rope, transforms, windows
from q7x2.models.mapping.common import layer_rule
from q7x2.models.mapping.family import Config, Family, Has, Key, Rule
from q7x2.models.mapping.transforms import DECAY_RATE, tiled_channels, tiled_heads, tiled_values
from q7x2.models.spec import Attention, DeltaRule, LayerSpec, ModelSpec

_INTERVAL, _RECURRENT = "full_attention_interval", "attention.recurrent_layers"
_SECTIONS, _USUAL_SECTIONS = "rope.dimension_sections", [11, 11, 10]
_OLDER_INPUT = in_layer("{i}", "ssm_in.*")  # older GGUFs hold Q, K, V and the gate in this matrix

_DEFAULTS = common.DEFAULTS | {
    "vocab_size": 248320,
    "num_attention_heads": 16,
    "head_dim": 256,
    "max_position_embeddings": 32768,
    "partial_rotary_factor": 0.25,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}
_DENSE = _DEFAULTS | {"intermediate_size": 12288, "num_key_value_heads": 4}
_ROUTED = _DEFAULTS | {
    "hidden_size": 2048,
    "num_hidden_layers": 40,
    "num_key_value_heads": 2,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
    "num_experts": 256,
    "num_experts_per_tok": 8,
}
_NEXT = _ROUTED | {
    "vocab_size": 151936,
    "intermediate_size": 5632,
    "num_hidden_layers": 48,
    "num_experts": 512,
    "num_experts_per_tok": 10,
}

_KEYS = (
    *common.KEYS,
    Key("ssm.conv_kernel", "linear_conv_kernel_dim"),
    Key("ssm.state_size", "linear_key_head_dim"),
    Key("ssm.group_count", "linear_num_key_heads"),
    Key("ssm.time_step_rank", "linear_num_value_heads"),
)
_EXPERT_KEYS = (
    *qwen.EXPERT_KEYS,
    Key("expert_shared_feed_forward_length", "shared_expert_intermediate_size"),
)

_NORMS = (
    *common.NORMS,
    *common.QK_NORMS,
    layer_rule("post_attention_norm.*", "post_attention_layernorm.*"),
)
_RULES = (
    *common.MATRICES,
    *transforms.plus_one(_NORMS),
    *qwen.EXPERT_RULES,
    *common.feed_forward("mlp.shared_expert", "_shexp"),
    layer_rule("ffn_gate_inp_shexp.weight", "mlp.shared_expert_gate.weight", unit_axis=0),
    layer_rule("ssm_norm.*", "linear_attn.norm.*"),
)


def _keys(config: Settings) -> dict[str, Any]:
    count = common.layer_count(config)
    usual = windows.all_but_each(config.count(_INTERVAL, 4), count)
    is_recurrent = windows.layers_of_type(config, usual, "linear_attention")
    interval = windows.period_of(is_recurrent)
    inner = config.count("linear_value_head_dim") * config.count("linear_num_value_heads")
    return common.derived_keys(config, partial_rotary=True) | {
        "ssm.inner_size": inner,
        _INTERVAL: interval,
        _RECURRENT: None if interval else np.array(is_recurrent),
    }


def _keys_with_sections(config: Settings) -> dict[str, Any]:
    """`_keys`, and how RoPE's frequencies are divided among the axes of an image."""
    given = rope.parameters(config).over({"mrope_section": _USUAL_SECTIONS})
    count = len(given.items("mrope_section"))
    sections = [given.at(axis).count("mrope_section", least=0) for axis in range(count)]
    return _keys(config) | {_SECTIONS: [*sections, 0, 0, 0, 0][:4]}


def layer_with_axes(gguf: Settings, has: Has) -> LayerSpec:
    """A layer of Qwen3.5, whose rotated pairs take turns to follow time, the row and the column.

    Once the row or the column has its section's number of pairs, its turns go to time.
    """
    layer = _layer(gguf, has, tiled_heads=True)
    if not isinstance(mixer := layer.mixer, Attention) or mixer.rope is None:
        return layer
    sections = [
        gguf.at(axis).count(_SECTIONS, usual, least=0) for axis, usual in enumerate(_USUAL_SECTIONS)
    ]
    turns = (divmod(pair, len(sections)) for pair in range(mixer.rope.dims // 2))
    axes = tuple(axis if turn < sections[axis] else 0 for turn, axis in turns)
    return replace(layer, mixer=replace(mixer, rope=replace(mixer.rope, axes=axes)))


def _delta_rule(gguf: Settings, **features: bool) -> DeltaRule:
    key_heads, value_heads = gguf.count("ssm.group_count"), gguf.count("ssm.time_step_rank")
    dim = gguf.count("ssm.state_size")
    if value_heads % key_heads:
        raise gguf.error(f"has {value_heads} linear value heads over {key_heads} key heads")
    if gguf.count("ssm.inner_size") != value_heads * dim:
        raise UnsupportedError(f"{gguf.origin} has linear keys and values of different widths.")
    return DeltaRule(key_heads, value_heads, dim, gguf.count("ssm.conv_kernel"), **features)


def _layer(gguf: Settings, has: Has, **features: bool) -> LayerSpec:
    assert gguf.layer is not None
    mixer: Attention | DeltaRule
    if gguf.flag(_RECURRENT, (gguf.layer + 1) % gguf.count(_INTERVAL, 4) != 0):
        mixer = _delta_rule(gguf, **features)
    else:
        mixer = common.attention(gguf, has, qk_norm=True, gated=True)
    routed = common.routed(gguf, has, renormalize=gguf.flag(qwen.RENORMALIZE, True))
    routed = routed and replace(routed, shared_gate=routed.shared is not None)
    return common.layer(gguf, has, mixer, routed=routed, ffn_norm="post_attention_norm")


def _config(names: Config, spec: ModelSpec, config: Config) -> Config:
    own = {
        "layer_types": windows.config(spec)["layer_types"],
        "linear_value_head_dim": config["linear_key_head_dim"],
    }
    if axes := next((each.axes for each in spec.ropes), ()):
        sections = {"mrope_section": [axes.count(axis) for axis in range(len(_USUAL_SECTIONS))]}
        own["rope_scaling"] = (config["rope_scaling"] or {"rope_type": "default"}) | sections
    return {"partial_rotary_factor": 1.0} | config | own | qwen.expert_config(spec) | names


QWEN3_NEXT = Family(
    "qwen3next",
    model_types={"qwen3_next": _NEXT},
    keys=_KEYS + _EXPERT_KEYS,
    derived_keys=lambda config: _keys(config) | qwen.expert_keys(config),
    generated=partial(common.generated, partial_rotary=True),
    promised=common.promised,
    rules=(
        *_RULES,
        layer_rule("attn_qkv.*", "linear_attn.in_proj_qkvz.*", rows=transforms.grouped_qkv),
        layer_rule("attn_gate.*", "linear_attn.in_proj_qkvz.*", rows=transforms.grouped_gate),
        layer_rule("ssm_ba.*", "linear_attn.in_proj_ba.*"),
        layer_rule("ssm_conv1d.*", "linear_attn.conv1d.*", unit_axis=1),
        layer_rule("ssm_a", "linear_attn.A_log", values=DECAY_RATE),
        layer_rule("ssm_dt.bias", "linear_attn.dt_bias"),
        layer_rule("ssm_out.*", "linear_attn.out_proj.*"),
    ),
    draft_rules=(*common.DRAFT_MATRICES, *transforms.plus_one(common.DRAFT_NORMS)),
    misread=qwen.NOT_RENORMALIZED,
    biases=("attn_q", "attn_k", "attn_v", "ssm_dt"),
    older_gguf_rules=(
        Rule(in_layer("{i}", "attn_qkv.*"), _OLDER_INPUT, rows=transforms.grouped_qkv),
        Rule(in_layer("{i}", "attn_gate.*"), _OLDER_INPUT, rows=transforms.grouped_gate),
    ),
    spec=lambda gguf, has: common.model(gguf, has, partial(_layer, fused_gates=True)),
    config=partial(_config, common.named("qwen3_next", "Qwen3Next")),
)

QWEN35 = replace(
    QWEN3_NEXT,
    architecture="qwen35",
    model_types={"qwen3_5_text": _DENSE, "qwen3_5": _DENSE},
    keys=_KEYS,
    derived_keys=_keys_with_sections,
    rules=(
        *_RULES,
        layer_rule("attn_qkv.*", "linear_attn.in_proj_qkv.*", rows=tiled_channels),
        layer_rule("attn_gate.*", "linear_attn.in_proj_z.*", rows=tiled_values),
        layer_rule("ssm_beta.*", "linear_attn.in_proj_b.*", rows=tiled_heads),
        layer_rule("ssm_alpha.*", "linear_attn.in_proj_a.*", rows=tiled_heads),
        layer_rule("ssm_conv1d.*", "linear_attn.conv1d.*", rows=tiled_channels, unit_axis=1),
        layer_rule("ssm_a", "linear_attn.A_log", rows=tiled_heads, values=DECAY_RATE),
        layer_rule("ssm_dt.bias", "linear_attn.dt_bias", rows=tiled_heads),
        layer_rule("ssm_out.*", "linear_attn.out_proj.*", columns=tiled_values),
    ),
    older_gguf_rules=(),
    spec=lambda gguf, has: common.model(gguf, has, layer_with_axes),
    config=partial(_config, common.named("qwen3_5_text", "Qwen3_5")),
)

QWEN35_MOE = replace(
    QWEN35,
    architecture="qwen35moe",
    model_types={"qwen3_5_moe_text": _ROUTED, "qwen3_5_moe": _ROUTED},
    keys=_KEYS + _EXPERT_KEYS,
    # transformers renormalises here whatever `norm_topk_prob` says.
    derived_keys=lambda config: (
        _keys_with_sections(config) | qwen.expert_keys(config) | {qwen.RENORMALIZE: None}
    ),
    config=partial(_config, common.named("qwen3_5_moe_text", "Qwen3_5Moe")),
)
