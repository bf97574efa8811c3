"""LFM2: gated short convolutions, with attention in some layers."""

from typing import Any

from q7x2.io.settings import Settings
from q7x2.models.mapping import common, windows
from q7x2.models.mapping.common import layer_rule
from q7x2.models.mapping.family import Config, Family, Has, Key, Rule
from q7x2.models.spec import LayerSpec, ModelSpec, ShortConvolution

_FINAL_NORM = "token_embd_norm"  # despite this name in GGUF, it follows the last layer

_DEFAULTS = common.DEFAULTS | {
    "vocab_size": 65536,
    "hidden_size": 2560,
    "intermediate_size": 12288,
    "num_key_value_heads": 8,
    "max_position_embeddings": 128000,
    "norm_eps": 1e-5,
    "rope_theta": 1e6,
    "tie_word_embeddings": True,
    "conv_L_cache": 3,
    "block_auto_adjust_ff_dim": True,
    "block_ffn_dim_multiplier": 1.0,
    "block_multiple_of": 256,
}
_KEYS = (
    *(key for key in windows.HYBRID_KEYS if key.config != "rms_norm_eps"),
    Key("attention.layer_norm_rms_epsilon", "norm_eps", float),
    Key("shortconv.l_cache", "conv_L_cache"),
)


def _keys(config: Settings) -> dict[str, Any]:
    is_conv = [False] * common.layer_count(config)
    if "full_attn_idxs" in config:  # the first checkpoints have this in place of `layer_types`
        places = range(len(config.items("full_attn_idxs")))
        attending = [config.at(place).count("full_attn_idxs", least=0) for place in places]
        is_conv = [number not in attending for number in range(len(is_conv))]
    is_conv = windows.layers_of_type(config, is_conv, "conv")
    width = {"feed_forward_length": _feed_forward_width(config)}
    return common.derived_keys(config) | windows.recurrent_keys(config, is_conv) | width


def _feed_forward_width(config: Settings) -> int:
    """Most checkpoints state a width that is then cut to two thirds, scaled and rounded up."""
    width = config.count("intermediate_size")
    if not config.flag("block_auto_adjust_ff_dim"):
        return width
    width = int(2 * width // 3 * config.number("block_ffn_dim_multiplier"))
    return width + -width % config.count("block_multiple_of")


def _layer(gguf: Settings, has: Has) -> LayerSpec:
    if windows.is_recurrent(gguf):
        width, kernel = gguf.count("embedding_length"), gguf.count("shortconv.l_cache")
        return common.layer(gguf, has, ShortConvolution(channels=width, conv_kernel=kernel))
    window = gguf.count(windows.WINDOW, 0, least=0) or None
    return common.layer(gguf, has, common.attention(gguf, has, qk_norm=True, window=window))


def _config(spec: ModelSpec, config: Config) -> Config:
    kinds = [
        "conv" if isinstance(layer.mixer, ShortConvolution) else "full_attention"
        for layer in spec.layers
    ]
    # llama.cpp's converter needs all four `block_` keys, even if the width is not adjusted.
    own = {key: value for key, value in _DEFAULTS.items() if key.startswith("block_")}
    own |= {"block_auto_adjust_ff_dim": False, "block_ff_dim": config["intermediate_size"]}
    return config | own | {"layer_types": kinds} | common.named("lfm2", "Lfm2")


LFM2 = Family(
    "lfm2",
    model_types={"lfm2": _DEFAULTS},
    aliases={"block_ff_dim": "intermediate_size", "tie_embedding": "tie_word_embeddings"},
    keys=_KEYS,
    derived_keys=_keys,
    generated=common.generated,
    promised=lambda config: common.biases(config, "conv_bias", "shortconv.*"),
    rules=(
        Rule(f"{_FINAL_NORM}.*", "model.embedding_norm.*"),
        layer_rule("attn_norm.*", "operator_norm.*"),
        layer_rule("attn_q_norm.*", "self_attn.q_layernorm.*"),
        layer_rule("attn_k_norm.*", "self_attn.k_layernorm.*"),
        layer_rule("attn_output.*", "self_attn.out_proj.*"),
        layer_rule("shortconv.in_proj.*", "conv.in_proj.*"),
        layer_rule("shortconv.conv.weight", "conv.conv.weight", unit_axis=1),
        layer_rule("shortconv.conv.bias", "conv.conv.bias"),
        layer_rule("shortconv.out_proj.*", "conv.out_proj.*"),
        layer_rule("ffn_norm.*", "ffn_norm.*"),
        layer_rule("ffn_gate.*", "feed_forward.w1.*"),
        layer_rule("ffn_up.*", "feed_forward.w3.*"),
        layer_rule("ffn_down.*", "feed_forward.w2.*"),
        *common.MATRICES,
    ),
    spec=lambda gguf, has: common.model(gguf, has, _layer, final_norm=_FINAL_NORM),
    config=_config,
)
