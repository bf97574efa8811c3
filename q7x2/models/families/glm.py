"""GLM-4.5 and its successors (`glm4_moe`): grouped-query attention, and DeepSeek-V3's experts."""

from functools import partial

from q7x2.io.names import in_layer
from q7x2.io.settings import Settings
from q7x2.models.families import deepseek
from q7x2.models.mapping import common
from q7x2.models.mapping.common import layer_rule
from q7x2.models.mapping.family import Config, Family, Has
from q7x2.models.spec import LayerSpec, ModelSpec

_DEFAULTS = common.DEFAULTS | {
    "vocab_size": 151552,
    "intermediate_size": 10944,
    "num_hidden_layers": 46,
    "num_attention_heads": 96,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "partial_rotary_factor": 0.5,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 1408,
    "n_routed_experts": 128,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "routed_scaling_factor": 1.0,
    "norm_topk_prob": True,
}


def _promised(config: Settings) -> list[str]:
    optional = {"attention_bias": common.QKV_BIASES, "use_qk_norm": in_layer("*", "attn_?_norm.*")}
    return [deepseek.SCORE_BIASES, *(optional[key] for key in optional if config.flag(key, False))]


def _layer(gguf: Settings, has: Has) -> LayerSpec:
    mixer = common.attention(gguf, has, qk_norm=has(in_layer(0, "attn_q_norm.weight")))
    feed_forward = deepseek.feed_forward(gguf, has)
    return common.layer(gguf, has, mixer, ffn_norm="post_attention_norm", **feed_forward)


def _config(spec: ModelSpec, config: Config) -> Config:
    own = deepseek.expert_config(spec) | {"use_qk_norm": spec.attentions[0].qk_norm}
    return {"partial_rotary_factor": 1.0} | config | own | common.named("glm4_moe", "Glm4Moe")


GLM4_MOE = Family(
    "glm4moe",
    model_types={"glm4_moe": _DEFAULTS},
    keys=common.KEYS + deepseek.EXPERT_KEYS,
    derived_keys=lambda config: (
        common.derived_keys(config, partial_rotary=True) | deepseek.expert_keys(config)
    ),
    generated=partial(common.generated, partial_rotary=True),
    promised=_promised,
    rules=(
        *common.MATRICES,
        *common.NORMS,
        *common.QK_NORMS,
        *deepseek.EXPERT_RULES,
        layer_rule("post_attention_norm.*", "post_attention_layernorm.*"),
    ),
    draft_rules=(*common.DRAFT_MATRICES, *common.DRAFT_NORMS),
    biases=("attn_q", "attn_k", "attn_v", "exp_probs_b"),
    spec=lambda gguf, has: common.model(gguf, has, _layer),
    config=_config,
)
