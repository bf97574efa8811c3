"""GLM-5.3-Flash: mixed streams, Kimi's delta rule, and latent attention over picked blocks."""

from typing import Any

from q7x2.io.settings import Settings
from q7x2.models.families import deepseek, deepseek_sparse
from q7x2.models.families.deepseek_sparse import DEEPSEEK32, INDEXED
from q7x2.models.mapping import common, streams, windows
from q7x2.models.mapping.common import layer_rule
from q7x2.models.mapping.family import Config, Family, Has, Key
from q7x2.models.mapping.transforms import DECAY_RATE
from q7x2.models.spec import Compressor, KimiDeltaRule, LatentAttention, LayerSpec, ModelSpec

_BLOCK, _TAIL = "attention.indexer.kpool", "attention.indexer.kpool_select_tail"
_HEAD_DIM, _KERNEL, _BOUND = "kda.head_dim", "ssm.conv_kernel", "kda.gate_lower_bound"
# The published config.json has these in `linear_attn_config`.
_LINEAR_KEYS = {
    "head_dim": "linear_head_dim",
    "num_heads": "linear_num_heads",
    "short_conv_kernel_size": "linear_conv_kernel_dim",
    "gate_lower_bound": "linear_lower_bound",
}
_DEFAULTS = (
    deepseek_sparse.GLM_DEFAULTS
    | streams.DEFAULTS
    | {
        "hidden_size": 4096,
        "num_hidden_layers": 45,
        "max_position_embeddings": 1048576,
        "n_routed_experts": 288,
        "q_lora_rank": 1536,
        "qk_nope_head_dim": 256,
        "qk_rope_head_dim": 0,
        "index_kpool": 16,
        "linear_head_dim": 128,
        "linear_num_heads": 64,
        "linear_conv_kernel_dim": 4,
        "linear_lower_bound": -5.0,
    }
)
_DELTA_NAMES = {
    "ssm_f_a": "f_a_proj",
    "ssm_f_b": "f_b_proj",
    "ssm_g_a": "g_a_proj",
    "ssm_g_b": "g_b_proj",
    "ssm_beta": "b_proj",
    "ssm_norm": "o_norm",
} | {f"ssm_conv1d_{part}": f"{part}_conv1d" for part in "qkv"}


def _keys(config: Settings) -> dict[str, Any]:
    given, heads = config.section("linear_attn_config"), config.count("num_attention_heads")
    config = config.changed(
        {new: given.values[old] for old, new in _LINEAR_KEYS.items() if old in given}
    )
    common.require(config, hidden_act="silu", qk_rope_head_dim=0, linear_num_heads=heads)
    common.require(config, index_kpool_always_select_tail=True, num_key_value_heads=heads)
    common.require(config, head_dim=0)
    usual, full = windows.all_but_each(4, common.layer_count(config)), "full_attention"
    is_recurrent = windows.layers_of_type(
        config, usual, "linear_attention", others=(*INDEXED, full)
    )
    widths = config.count("qk_nope_head_dim"), config.count("v_head_dim")
    return (
        deepseek.expert_keys(config)
        | deepseek.head_keys(config.count("kv_lora_rank"), 0, *widths)
        | deepseek_sparse.sharing_keys(config)
        | streams.keys(config)
        | {
            "attention.head_count_kv": [int(not flag) for flag in is_recurrent],
            "attention.layer_norm_epsilon": 1e-6,
            "rope.dimension_count": 0,
            _BLOCK: config.count("index_kpool", least=2),
            _TAIL: True,
            _HEAD_DIM: config.count("linear_head_dim"),
            _KERNEL: config.count("linear_conv_kernel_dim"),
            _BOUND: config.number("linear_lower_bound", signed=True),
        }
    )


def _mixer(gguf: Settings) -> KimiDeltaRule | LatentAttention:
    heads, rank = gguf.count("attention.head_count"), gguf.count("attention.q_lora_rank")
    if windows.is_recurrent(gguf):
        return KimiDeltaRule(
            heads=heads,
            head_dim=gguf.count(_HEAD_DIM),
            conv_kernel=gguf.count(_KERNEL),
            least_log_decay=gguf.number(_BOUND, signed=True),
        )
    common.require(gguf, **{_TAIL: True})
    block = gguf.count(_BLOCK, least=2)
    return LatentAttention(
        heads=heads,
        rank=gguf.count("attention.kv_lora_rank"),
        key_dim=gguf.count("attention.key_length_mla"),
        value_dim=gguf.count("attention.value_length_mla"),
        rope=None,
        query_rank=rank,
        norm_eps=gguf.number("attention.layer_norm_rms_epsilon"),
        indexer=deepseek_sparse.indexer(gguf, block, compressor=Compressor(block), query_rank=rank),
    )


def _layer(gguf: Settings, has: Has) -> LayerSpec:
    feed_forward = streams.clamped(gguf, deepseek.feed_forward(gguf, has))
    return common.layer(gguf, has, _mixer(gguf), streams=streams.spec(gguf), **feed_forward)


def _config(spec: ModelSpec, config: Config) -> Config:
    """transformers has a head for this model only beside a tower, which here has no layers."""
    text = config | deepseek.expert_config(spec) | deepseek_sparse.sharing_config(spec)
    text |= streams.config(spec) | {
        "model_type": "glm5_next_text",
        "num_key_value_heads": config["num_attention_heads"],
        "linear_num_heads": config["num_attention_heads"],
        "layer_types": [layer.mixer.layer_type for layer in spec.layers],
        "mlp_layer_types": ["sparse" if layer.routed else "dense" for layer in spec.layers],
    }
    for mixer in (layer.mixer for layer in spec.layers):
        if isinstance(mixer, LatentAttention):
            text |= {"qk_nope_head_dim": mixer.key_dim, "v_head_dim": mixer.value_dim}
        elif isinstance(mixer, KimiDeltaRule):
            text |= {"linear_head_dim": mixer.head_dim, "linear_lower_bound": mixer.least_log_decay}
            text["linear_conv_kernel_dim"] = mixer.conv_kernel
    return {
        "model_type": "glm5_next",
        "architectures": ["Glm5NextForConditionalGeneration"],
        "tie_word_embeddings": spec.tied,
        "text_config": text,
        "vision_config": {"depth": 0},
    }


GLM5_NEXT = Family(
    "glm5-next",
    model_types={"glm5_next_text": _DEFAULTS, "glm5_next": _DEFAULTS},
    keys=(
        *(key for key in DEEPSEEK32.keys if key.config != "num_key_value_heads"),
        *streams.KEYS,
        Key("attention.q_lora_rank", "q_lora_rank"),
        Key(_BLOCK, "index_kpool"),
    ),
    derived_keys=_keys,
    promised=deepseek_sparse.promised,
    rules=(
        *DEEPSEEK32.rules,
        *streams.RULES,
        *(
            layer_rule(f"{ours}.*", f"self_attn.{theirs}.*")
            for ours, theirs in _DELTA_NAMES.items()
        ),
        layer_rule("ssm_a", "self_attn.A_log", values=DECAY_RATE),
        layer_rule("ssm_dt.bias", "self_attn.dt_bias"),
        *(
            layer_rule(
                f"indexer_compressor_{x}.weight", f"self_attn.indexer.index_kpool_compress_{x}"
            )
            for x in ("gate", "ape")
        ),
    ),
    prefix="model.language_model.",
    biases=(*DEEPSEEK32.biases, "ssm_dt"),
    misread=streams.MISREAD,
    spec=lambda gguf, has: common.model(gguf, has, _layer),
    config=_config,
)
