"""Llama, SmolLM, Mistral, Ministral and Mixtral."""

from typing import Any

from q7x2.io.settings import Settings
from q7x2.models.mapping import common, windows
from q7x2.models.mapping.common import layer_rule
from q7x2.models.mapping.family import Config, Family, Has
from q7x2.models.mapping.transforms import paired_keys, paired_queries
from q7x2.models.spec import LayerSpec, ModelSpec

_LLAMA = common.DEFAULTS | {"intermediate_size": 11008, "max_position_embeddings": 2048}
_MISTRAL = common.DEFAULTS | {
    "intermediate_size": 14336,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
}
_MIXTRAL = _MISTRAL | {
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e6,
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
}

# These GGUFs reorder the rows of Q and K, so that RoPE pairs neighbouring values.
PAIRED_RULES = (
    layer_rule("attn_q.*", "self_attn.q_proj.*", rows=paired_queries),
    layer_rule("attn_k.*", "self_attn.k_proj.*", rows=paired_keys),
)


def _derived_keys(config: Settings) -> dict[str, Any]:
    model_type = config.text("model_type")
    is_local = [model_type != "llama"] * common.layer_count(config)
    if model_type in ("mistral", "ministral"):  # Ministral 8B says `mistral`, and lists its layers
        is_local = windows.layers_of_type(config, is_local, windows.SLIDING)
    return common.derived_keys(config) | windows.own_keys(config, is_local)


def _layer(gguf: Settings, has: Has) -> LayerSpec:
    mixer = common.attention(gguf, has, adjacent=True, window=windows.own(gguf))
    return common.layer(gguf, has, mixer)


def _config(spec: ModelSpec, config: Config) -> Config:
    window = {"sliding_window": windows.widest(spec)}
    if spec.layers[0].routed:
        return config | window | common.named("mixtral", "Mixtral")
    if len({mixer.window for mixer in spec.attentions}) > 1:
        return config | windows.config(spec) | common.named("ministral", "Ministral")
    if windows.widest(spec):
        return config | window | common.named("mistral", "Mistral")
    return config | common.named("llama", "Llama")


LLAMA = Family(
    "llama",
    model_types={
        "llama": _LLAMA,
        "mistral": _MISTRAL | {"sliding_window": 4096},
        "ministral": _MISTRAL | {"sliding_window": 4096},
        "mixtral": _MIXTRAL,
    },
    keys=common.KEYS + common.EXPERT_KEYS,
    derived_keys=_derived_keys,
    generated=common.generated,
    promised=common.promised_with_mlp,
    rules=(
        *PAIRED_RULES,
        *common.RULES,
        layer_rule("ffn_gate_inp.*", "block_sparse_moe.gate.*"),
        layer_rule("ffn_gate_exps.*", "block_sparse_moe.experts.{e}.w1.*"),
        layer_rule("ffn_up_exps.*", "block_sparse_moe.experts.{e}.w3.*"),
        layer_rule("ffn_down_exps.*", "block_sparse_moe.experts.{e}.w2.*"),
        layer_rule("ffn_gate_inp.*", "mlp.gate.*"),
        *common.stacked_experts("mlp.experts.gate_up_proj", "mlp.experts.down_proj"),
    ),
    noted=windows.IGNORED,
    biases=common.ATTENTION + common.FEED_FORWARD,
    spec=lambda gguf, has: common.model(gguf, has, _layer),
    config=_config,
)
