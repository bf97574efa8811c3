"""DeepSeek-V3: latent attention, and after a few dense layers, experts with a sigmoid router.

GGUF files of DeepSeek-V2, Kimi K2, GLM-4.7-Flash and more have the same architecture, `deepseek2`.
"""

import math
from dataclasses import replace
from typing import Any

import numpy as np
from gguf import ExpertGatingFuncType as Gating

from q7x2.errors import UnsupportedError
from q7x2.io.names import in_layer
from q7x2.io.settings import Settings
from q7x2.models.families import qwen
from q7x2.models.mapping import common, rope
from q7x2.models.mapping.common import layer_rule
from q7x2.models.mapping.family import Config, Family, Has, Key, Rule, Selection
from q7x2.models.spec import Dense, LatentAttention, LayerSpec, ModelSpec, Routed, Sharpening

_ADJACENT = "q7x2.rope.interleaved"  # llama.cpp always pairs neighbours in this architecture
# llama.cpp takes a model of these depths for DeepSeek-V2-Lite. The key marks one that is not.
_LITE_DEPTHS, NOT_LITE = (26, 27), "q7x2.attention.has_q_lora"
_DENSE_LAYERS = "leading_dense_block_count"
_WITHOUT_LIST = ("deepseek_v3", "kimi_k2", "glm4_moe")  # their classes read no `mlp_layer_types`
_LOG_SHARE = 0.1  # `rope.LOG_MULTIPLIER` holds `mscale_all_dim` times this, in this architecture
DEFAULTS = common.DEFAULTS | {
    "vocab_size": 129280,
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "num_hidden_layers": 61,
    "num_attention_heads": 128,
    "max_position_embeddings": 4096,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "first_k_dense_replace": 3,
    "moe_intermediate_size": 2048,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "n_group": 8,
    "topk_group": 4,
    "routed_scaling_factor": 2.5,
    "norm_topk_prob": True,
}
_GLM_LITE = DEFAULTS | {
    "vocab_size": 154880,
    "hidden_size": 2048,
    "intermediate_size": 10240,
    "num_hidden_layers": 47,
    "num_attention_heads": 20,
    "max_position_embeddings": 202752,
    "rms_norm_eps": 1e-5,
    "q_lora_rank": 768,
    "qk_nope_head_dim": 192,
    "v_head_dim": 256,
    "moe_intermediate_size": 1536,
    "n_routed_experts": 64,
    "num_experts_per_tok": 4,
    "n_group": 1,
    "topk_group": 1,
    "routed_scaling_factor": 1.8,
}

# The feed-forwards, which GLM-4 MoE shares.

SCORE_BIASES = in_layer("*", "exp_probs_b.bias")
EXPERT_KEYS = (
    *qwen.EXPERT_KEYS,
    Key("expert_count", "n_routed_experts"),
    Key("expert_weights_scale", "routed_scaling_factor", float),
)
EXPERT_RULES = (
    *qwen.EXPERT_RULES,
    *common.feed_forward("mlp.shared_experts", "_shexp"),
    layer_rule("exp_probs_b.bias", "mlp.gate.e_score_correction_bias"),
)


def expert_keys(config: Settings) -> dict[str, Any]:
    for key, only in {"scoring_func": "sigmoid", "topk_method": "noaux_tc"}.items():
        if (found := config.text(key, only)) != only:
            raise UnsupportedError(
                f"{config.origin} has {key!r} = {found!r:.60}; this family runs with {only!r} only."
            )
    if config.count("moe_layer_freq", 1) != 1:
        raise UnsupportedError(
            f"{config.origin} puts dense layers among routed ones (moe_layer_freq), which this "
            "GGUF architecture cannot hold."
        )
    return {
        _DENSE_LAYERS: _dense_layers(config),
        "expert_shared_count": config.count("n_shared_experts", 0, least=0),
        "expert_group_count": config.count("n_group", 1),
        "expert_group_used_count": config.count("topk_group", 1),
        "expert_gating_func": int(Gating.SIGMOID),
        "expert_weights_norm": config.flag("norm_topk_prob", False),
    }


def _dense_layers(config: Settings) -> int:
    model_type, stated = (
        config.text("model_type"),
        config.count("first_k_dense_replace", 0, least=0),
    )
    is_listed = "mlp_layer_types" in config and model_type not in _WITHOUT_LIST
    if not (is_listed or model_type == "glm4_moe_lite"):
        return stated
    kinds = config.items("mlp_layer_types", ["dense"])
    if "sparse" in kinds[: (count := kinds.count("dense"))]:
        raise UnsupportedError(
            f"{config.origin} puts dense layers among routed ones (mlp_layer_types), which this "
            "GGUF architecture cannot hold."
        )
    return count


def feed_forward(gguf: Settings, has: Has) -> dict[str, Any]:
    """A layer's `dense` or `routed`, for `common.layer`."""
    assert gguf.layer is not None
    routed = common.routed(gguf, has)
    if routed is None or gguf.layer < gguf.count(_DENSE_LAYERS, 0, least=0):
        return {"dense": Dense(gguf.count("feed_forward_length"))}
    has_bias = has(in_layer(gguf.layer, "exp_probs_b.bias"))
    # Some files do not name the function. Only models that use a sigmoid have the bias.
    usual = Gating.SIGMOID if has_bias else Gating.SOFTMAX
    gating = gguf.count("expert_gating_func", 0, least=0) or usual
    if gating not in (Gating.SIGMOID, Gating.SOFTMAX):
        raise UnsupportedError(f"{gguf.origin} has expert_gating_func {gating}, which q7x2 lacks.")
    shared = routed.width * gguf.count("expert_shared_count", 0, least=0)
    routed = replace(
        routed,
        renormalize=gguf.flag("expert_weights_norm", False),
        shared=Dense(shared) if shared else None,
        sigmoid=gating == Gating.SIGMOID,
        score_bias=has_bias,
        scale=gguf.number("expert_weights_scale", 0, positive=False) or 1.0,
    )
    return {"routed": _with_groups(routed, gguf)}


def _with_groups(routed: Routed, gguf: Settings) -> Routed:
    groups = gguf.count("expert_group_count", 0, least=0)
    kept = gguf.count("expert_group_used_count") if groups > 1 else groups
    if kept == groups:
        return routed
    size, rest = divmod(routed.experts, groups)
    if rest or size < 2 or kept > groups or kept * size < routed.chosen:
        raise gguf.error(
            f"chooses {routed.chosen} of {routed.experts} experts from {kept} of {groups} groups"
        )
    return replace(routed, groups=groups, chosen_groups=kept)


def expert_config(spec: ModelSpec) -> Config:
    dense_layers = {"first_k_dense_replace": sum(layer.routed is None for layer in spec.layers)}
    if (routed := spec.layers[-1].routed) is None:
        return dense_layers
    return dense_layers | {
        "n_shared_experts": routed.shared.width // routed.width if routed.shared else 0,
        "n_group": routed.groups,
        "topk_group": routed.chosen_groups,
        "norm_topk_prob": routed.renormalize,
        "routed_scaling_factor": routed.scale,
    }


# The attention.


def head_keys(rank: int, rotated: int, key_dim: int, value_dim: int) -> dict[str, Any]:
    """To llama.cpp, the latent is the one key-value head. The `_mla` keys are the true widths."""
    return {
        "attention.head_count_kv": 1,
        "attention.key_length": rank + rotated,
        "attention.value_length": rank,
        "attention.key_length_mla": key_dim,
        "attention.value_length_mla": value_dim,
    }


def _derived_keys(config: Settings) -> dict[str, Any]:
    rank, rotated = config.count("kv_lora_rank"), config.count("qk_rope_head_dim")
    key_dim = config.count("qk_nope_head_dim") + rotated
    keys = common.derived_keys(config.changed({"head_dim": rotated})) | expert_keys(config)
    keys |= head_keys(rank, rotated, key_dim, config.count("v_head_dim"))
    keys["attention.q_lora_rank"] = config.count("q_lora_rank", 0, least=0)
    if keys["attention.q_lora_rank"] and common.layer_count(config) in _LITE_DEPTHS:
        keys[NOT_LITE] = True
    keys[_ADJACENT] = None if config.flag("rope_interleave", True) else False

    given = rope.parameters(config)
    if (kind := rope.kind_of(given)) == "yarn":
        return keys | _yarn_keys(given, keys["rope.scaling.factor"])
    if kind != "default":
        raise UnsupportedError(f"{given.origin} asks for {kind!r} RoPE scaling, unlike its family.")
    return keys


def _yarn_keys(given: Settings, factor: float) -> dict[str, Any]:
    """YaRN also multiplies all of each query and key here, by the magnitude for `mscale_all_dim`.

    llama.cpp multiplies that by RoPE's own magnitude, so this divides by it. In published models,
    RoPE's is 1.
    """
    if factor <= 1:
        return {}
    wanted = rope.yarn_magnitude(factor, rope.all_dims_scale(given))
    multiplier = round((wanted / rope.magnitude(given, factor) - 1) / math.log(factor), 8)
    implied = 1.0 if multiplier else rope.yarn_magnitude(factor)
    return {rope.LOG_MULTIPLIER: multiplier or None} | rope.magnitude_key(given, factor, implied)


def attention(gguf: Settings, has: Has) -> LatentAttention:
    # Older files lack the `_mla` keys, and have the heads' widths under the plain ones.
    suffix = "_mla" if "attention.key_length_mla" in gguf else ""
    key_dim = gguf.count(f"attention.key_length{suffix}")
    turns = rope.spec(gguf, has, key_dim, adjacent=gguf.flag(_ADJACENT, True))
    if turns.dims == key_dim:
        raise gguf.error(f"rotates all {key_dim} values of each key, leaving none for the latent")
    scale = None
    if turns.yarn:  # the inverse of `_yarn_keys`
        multiplier = gguf.number(rope.LOG_MULTIPLIER, 0, signed=True)
        if multiplier:
            turns = replace(turns, magnitude=turns.magnitude / rope.yarn_magnitude(turns.factor))
        stretch = turns.magnitude * rope.yarn_magnitude(turns.factor, multiplier / _LOG_SHARE)
        scale = stretch**2 / math.sqrt(key_dim)
    sharpening = None
    if strength := gguf.number("attention.temperature_scale", 0, positive=False):
        sharpening = Sharpening(strength, gguf.count("attention.temperature_length"))
    return LatentAttention(
        heads=gguf.count("attention.head_count"),
        rank=gguf.count("attention.kv_lora_rank"),
        key_dim=key_dim,
        value_dim=gguf.count(f"attention.value_length{suffix}"),
        rope=turns,
        query_rank=gguf.count("attention.q_lora_rank", 0, least=0),
        scale=scale,
        sharpening=sharpening,
    )


def _latent(layer: LayerSpec) -> LatentAttention:
    assert isinstance(layer.mixer, LatentAttention)
    return layer.mixer


def _split_rules(source: str) -> tuple[Rule, ...]:
    """The rules for a matrix that has each head's rows of `K`, and then its rows of `V`."""

    def rows(layer: LayerSpec, part: int) -> Selection:
        spec = _latent(layer)
        total = spec.heads * (spec.unrotated_dim + spec.value_dim)
        parts = np.split(np.arange(total).reshape(spec.heads, -1), [spec.unrotated_dim], axis=1)
        return Selection(parts[part].ravel(), total)

    keys, values = (in_layer("{i}", f"attn_{part}_b.weight") for part in "kv")
    return (
        Rule(keys, source, lambda layer: rows(layer, 0), transposed=True, by_head=True),
        Rule(values, source, lambda layer: rows(layer, 1), by_head=True),
    )


def _newer_keys(spec: ModelSpec) -> dict[str, Any]:
    mixer = _latent(spec.layers[0])
    return head_keys(mixer.rank, mixer.rotated_dim, mixer.key_dim, mixer.value_dim)


def _promised(config: Settings) -> list[str]:
    biased = ("attn_q_a", "attn_kv_a_mqa", "attn_output")
    return [SCORE_BIASES, *common.biases(config, "attention_bias", *biased)]


def _config(spec: ModelSpec, config: Config) -> Config:
    mixer = _latent(spec.layers[0])
    assert mixer.rope is not None
    turns = rope.config(mixer.rope, mixer.rope.dims, {})
    if mixer.scale and mixer.rope.factor > 1:
        stretch = math.sqrt(mixer.scale * math.sqrt(mixer.key_dim))
        all_dims = round((stretch - 1) / (_LOG_SHARE * math.log(mixer.rope.factor)), 6)
        turns["rope_scaling"] |= {"type": "yarn", "mscale": all_dims, "mscale_all_dim": all_dims}
    own = {
        "num_key_value_heads": mixer.heads,
        "q_lora_rank": mixer.query_rank or None,
        "qk_nope_head_dim": mixer.unrotated_dim,
        "qk_rope_head_dim": mixer.rope.dims,
        "v_head_dim": mixer.value_dim,
        "rope_interleave": mixer.rope.adjacent,
        "scoring_func": "sigmoid",
        "topk_method": "noaux_tc",
    }
    return config | turns | own | expert_config(spec) | common.named("deepseek_v3", "DeepseekV3")


def _layer(gguf: Settings, has: Has) -> LayerSpec:
    return common.layer(gguf, has, attention(gguf, has), **feed_forward(gguf, has))


DEEPSEEK2 = Family(
    "deepseek2",
    model_types={"deepseek_v3": DEFAULTS, "kimi_k2": DEFAULTS, "glm4_moe_lite": _GLM_LITE},
    keys=(*common.KEYS, *EXPERT_KEYS, Key("attention.kv_lora_rank", "kv_lora_rank")),
    derived_keys=_derived_keys,
    generated=lambda config: {},
    promised=_promised,
    rules=(
        *common.RULES,
        *EXPERT_RULES,
        layer_rule("attn_q_a.*", "self_attn.q_a_proj.*"),
        layer_rule("attn_q_a_norm.*", "self_attn.q_a_layernorm.*"),
        layer_rule("attn_q_b.*", "self_attn.q_b_proj.*"),
        layer_rule("attn_kv_a_mqa.*", "self_attn.kv_a_proj_with_mqa.*"),
        layer_rule("attn_kv_a_norm.*", "self_attn.kv_a_layernorm.*"),
        *_split_rules("model.layers.{i}.self_attn.kv_b_proj.weight"),
        # MLX splits that matrix as GGUF does.
        layer_rule("attn_k_b.weight", "self_attn.embed_q.weight"),
        layer_rule("attn_v_b.weight", "self_attn.unembed_out.weight"),
    ),
    biases=("exp_probs_b",),
    misread={
        _ADJACENT: "has rope_interleave turned off, and llama.cpp always interleaves",
        NOT_LITE: "has a q_lora_rank, which llama.cpp refuses in a model of 26 or 27 layers",
    },
    older_gguf_rules=_split_rules(in_layer("{i}", "attn_kv_b.weight")),
    newer_gguf_keys=_newer_keys,
    spec=lambda gguf, has: common.model(gguf, has, _layer),
    config=_config,
)
