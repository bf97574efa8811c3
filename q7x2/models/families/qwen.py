"""Qwen2, Qwen2.5, Qwen3 and Qwen3-MoE."""

from dataclasses import replace
from functools import partial
from typing import Any

from q7x2.errors import UnsupportedError
from q7x2.io.settings import Settings
from q7x2.models.mapping import common, windows
from q7x2.models.mapping.common import layer_rule
from q7x2.models.mapping.family import Config, Family, Has, Key
from q7x2.models.spec import LayerSpec, ModelSpec

# Whether the chosen experts' weights are scaled to sum to one. llama.cpp always does so.
RENORMALIZE = "q7x2.expert_weights_norm"
NOT_RENORMALIZED = {RENORMALIZE: "has norm_topk_prob turned off, and llama.cpp always normalizes"}

EXPERT_KEYS = (
    Key("expert_used_count", "num_experts_per_tok"),
    Key("expert_feed_forward_length", "moe_intermediate_size"),
)
EXPERT_RULES = (
    layer_rule("ffn_gate_inp.*", "mlp.gate.*"),
    *common.feed_forward("mlp.experts.{e}", "_exps"),
    *common.stacked_experts("mlp.experts.gate_up_proj", "mlp.experts.down_proj"),
)

_QWEN2 = common.DEFAULTS | {
    "vocab_size": 151936,
    "intermediate_size": 22016,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "sliding_window": 4096,
    "max_window_layers": 28,
}
_QWEN3_MOE = _QWEN2 | {
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 24,
    "num_key_value_heads": 4,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": False,
}


def expert_keys(config: Settings) -> dict[str, Any]:
    if config.items("mlp_only_layers", []) or config.count("decoder_sparse_step", 1) != 1:
        raise UnsupportedError(
            f"{config.origin} puts dense layers among routed ones (mlp_only_layers or "
            "decoder_sparse_step), which this GGUF architecture cannot hold."
        )
    count = config.count("num_local_experts" if "num_local_experts" in config else "num_experts")
    return {
        "expert_count": count,
        RENORMALIZE: None if config.flag("norm_topk_prob", True) else False,
    }


def expert_config(spec: ModelSpec) -> Config:
    if (routed := spec.layers[0].routed) is None:
        return {}
    return {"num_experts": routed.experts, "norm_topk_prob": routed.renormalize}


def _config(names: Config, spec: ModelSpec, config: Config) -> Config:
    if windows.widest(spec):
        config = config | windows.config(spec) | {"use_sliding_window": True}
    return config | expert_config(spec) | names


def _dense_keys(config: Settings) -> dict[str, Any]:
    if not config.flag("use_sliding_window", False):
        return common.derived_keys(config)
    first = config.count("max_window_layers", 0, least=0)
    usual = [number >= first for number in range(common.layer_count(config))]
    is_local = windows.layers_of_type(config, usual, windows.SLIDING)
    return common.derived_keys(config) | windows.own_keys(config, is_local)


def _routed_keys(config: Settings) -> dict[str, Any]:
    window = windows.own_keys(config, [config.flag("use_sliding_window", False)])
    return common.derived_keys(config) | expert_keys(config) | window


def _layer(gguf: Settings, has: Has, *, qk_norm: bool) -> LayerSpec:
    mixer = common.attention(gguf, has, qk_norm=qk_norm, window=windows.own(gguf))
    routed = common.routed(gguf, has, renormalize=gguf.flag(RENORMALIZE, True))
    return common.layer(gguf, has, mixer, routed=routed)


QWEN2 = Family(
    "qwen2",
    model_types={"qwen2": _QWEN2},
    keys=common.KEYS,
    derived_keys=_dense_keys,
    generated=common.generated,
    promised=lambda config: [common.QKV_BIASES],
    rules=common.RULES,
    misread=windows.IGNORED | NOT_RENORMALIZED,
    spec=lambda gguf, has: common.model(gguf, has, partial(_layer, qk_norm=False)),
    config=partial(_config, common.named("qwen2", "Qwen2")),
)

QWEN3 = replace(
    QWEN2,
    architecture="qwen3",
    model_types={"qwen3": _QWEN2 | {"head_dim": 128}},
    promised=common.promised,
    rules=common.RULES + common.QK_NORMS,
    spec=lambda gguf, has: common.model(gguf, has, partial(_layer, qk_norm=True)),
    config=partial(_config, common.named("qwen3", "Qwen3")),
)

QWEN3_MOE = replace(
    QWEN3,
    architecture="qwen3moe",
    model_types={"qwen3_moe": _QWEN3_MOE},
    keys=common.KEYS + EXPERT_KEYS,
    derived_keys=_routed_keys,
    rules=QWEN3.rules + EXPERT_RULES,
    config=partial(_config, common.named("qwen3_moe", "Qwen3Moe")),
)
