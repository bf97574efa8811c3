"""Gemma 3 and EmbeddingGemma. Gemma 2 and 4 share the names here that have no underscore."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from q7x2.errors import UnsupportedError
from q7x2.io.settings import Settings
from q7x2.io.spellings import is_sequence_classifier
from q7x2.models.mapping import common, pooling, rope, transforms, windows
from q7x2.models.mapping.common import layer_rule
from q7x2.models.mapping.family import Config, Family, Has
from q7x2.models.spec import Attention, Dense, Encoder, LayerSpec, ModelSpec, Rope

PERIOD = 6  # every sixth layer is global, and the others have a sliding window
_SCALE, _ORIGINAL_CONTEXT = "q7x2.attention.scale", "rope.scaling.original_context_length"
_LOCAL_ROPE_BASE = 1e4
_BIDIRECTIONAL = "use_bidirectional_attention"
_LAYERS_OF_27B = {"gemma2": 46, "gemma3": 62}
GELUS = ("gelu_pytorch_tanh", "gelu_new")
MISREAD = {_SCALE: "scales attention or RoPE by layer in a way that llama.cpp has no key for"}

DEFAULTS = common.DEFAULTS | {
    "vocab_size": 262208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131072,
    "sliding_window": 4096,
    "rope_theta": 1e6,
    "tie_word_embeddings": True,
}
NORMS = (
    *common.NORMS,
    *common.QK_NORMS,
    layer_rule("post_attention_norm.*", "post_attention_layernorm.*"),
    layer_rule("ffn_norm.*", "pre_feedforward_layernorm.*"),
    layer_rule("post_ffw_norm.*", "post_feedforward_layernorm.*"),
)


def shared_keys(config: Settings) -> dict[str, Any]:
    if config.values.get(_BIDIRECTIONAL) in (True, "all"):
        raise UnsupportedError(f"{config.origin} makes an encoder of a family that has none.")
    return common.derived_keys(config, GELUS) | {
        windows.LOCAL_BASE: windows.local_rope_base(config, _LOCAL_ROPE_BASE),
        "final_logit_softcapping": config.number("final_logit_softcapping", 0.0, positive=False),
    }


def attention(gguf: Settings, has: Has, window: int | None, **features: Any) -> Attention:
    """A layer's attention. One with a `window` has its own RoPE, and maybe its own head width."""
    if window is None:
        return common.attention(gguf, has, qk_norm=True, **features)
    widths = ("attention.key_length", "attention.value_length", "rope.dimension_count")
    if f"{widths[0]}_swa" in gguf:
        gguf = gguf.changed({key: gguf.count(f"{key}_swa", None) for key in widths})
    mixer = common.attention(gguf, has, qk_norm=True, window=window, **features)
    assert mixer.rope is not None
    base = gguf.number(windows.LOCAL_BASE, _LOCAL_ROPE_BASE)
    return replace(mixer, rope=Rope(mixer.rope.dims, base))


def model(gguf: Settings, has: Has, layer: Callable[[Settings, Has], LayerSpec]) -> ModelSpec:
    softcap = gguf.number("final_logit_softcapping", 0.0, positive=False) or None
    scale = gguf.count("embedding_length") ** 0.5
    return common.model(gguf, has, layer, embedding_scale=scale, logit_softcap=softcap)


def shared_config(spec: ModelSpec) -> Config:
    """The keys for config.json. transformers needs a window size even if no layer is local."""
    ropes = [mixer.rope for mixer in spec.attentions if mixer.window and mixer.rope]
    return windows.config(spec) | {
        "sliding_window": windows.widest(spec) or spec.context_length,
        "rope_local_base_freq": ropes[0].base if ropes else _LOCAL_ROPE_BASE,
        "final_logit_softcapping": spec.logit_softcap,
    }


def _usual_scalar(architecture: str, layers: int, width: int, heads: int, head_dim: int) -> int:
    """The `query_pre_attn_scalar` that llama.cpp assumes, since GGUF has no key for it.

    It is the head width, except in the 27B model, which llama.cpp recognises by its depth.
    """
    return max(width // heads, 1) if layers == _LAYERS_OF_27B.get(architecture) else head_dim


def with_scale(keys: dict[str, Any], config: Settings, architecture: str) -> dict[str, Any]:
    """`keys`, and one for a `query_pre_attn_scalar` that llama.cpp would not assume."""
    count, scalar = common.layer_count(config), config.number("query_pre_attn_scalar", 256)
    sizes = config.count("hidden_size"), config.count("num_attention_heads")
    usual = _usual_scalar(architecture, count, *sizes, common.head_dim(config))
    if scalar == usual and keys.get(rope.MAGNITUDE) is None:
        return keys
    if _ORIGINAL_CONTEXT in keys:
        return keys | {_SCALE: scalar**-0.5}
    # llama.cpp multiplies every layer's queries and keys by this, and so the scores by its square.
    return keys | {rope.MAGNITUDE: (usual / scalar) ** 0.25}


def layer(gguf: Settings, has: Has, mixer_of: Callable[[Settings, Has], Attention]) -> LayerSpec:
    """A layer of Gemma 2 or 3, whose attention gets the scale that `with_scale` has written."""
    gain = 1.0
    if _ORIGINAL_CONTEXT not in gguf:  # or else the magnitude belongs to RoPE's scaling
        gain, gguf = gguf.number(rope.MAGNITUDE, 1.0) ** 2, gguf.changed({rope.MAGNITUDE: None})
    mixer, architecture = mixer_of(gguf, has), gguf.prefix.removesuffix(".")
    sizes = gguf.count("block_count"), gguf.count("embedding_length"), mixer.heads, mixer.head_dim
    scale = gguf.number(_SCALE, gain * _usual_scalar(architecture, *sizes) ** -0.5)
    dense = Dense(gguf.count("feed_forward_length"), "gelu")
    return common.layer(gguf, has, replace(mixer, scale=scale), dense=dense, post_norms=True)


def scale_config(spec: ModelSpec) -> Config:
    return {"query_pre_attn_scalar": round((spec.attentions[0].scale or 1) ** -2)}


def _derived_keys(config: Settings, architecture: str = "gemma3") -> dict[str, Any]:
    keys = shared_keys(config) | windows.periodic_keys(config, common.layer_count(config), PERIOD)
    return with_scale(keys, config, architecture)


def _attention(gguf: Settings, has: Has) -> Attention:
    return attention(gguf, has, windows.periodic(gguf, PERIOD))


def _config(spec: ModelSpec, config: Config) -> Config:
    return config | shared_config(spec) | scale_config(spec) | common.named("gemma3_text", "Gemma3")


def _architecture(config: Settings) -> str:
    return pooling.GEMMA_EMBEDDING if config.values.get(_BIDIRECTIONAL) is True else "gemma3"


def _encoder_keys(config: Settings) -> dict[str, Any]:
    if is_sequence_classifier(config):
        raise UnsupportedError(f"{config.origin} has a score head on a bidirectional Gemma.")
    keys = _derived_keys(config.changed({_BIDIRECTIONAL: None}), pooling.GEMMA_EMBEDDING)
    return keys | {pooling.CAUSAL: False, "final_logit_softcapping": None}


def _encoder_attention(gguf: Settings, has: Has) -> Attention:
    return attention(gguf, has, windows.both_ways(windows.periodic(gguf, PERIOD)), causal=False)


def _encoder(gguf: Settings, has: Has) -> ModelSpec:
    return common.model(
        gguf,
        has,
        partial(layer, mixer_of=_encoder_attention),
        embedding_scale=gguf.count("embedding_length") ** 0.5,
        encoder=Encoder(learned_positions=False, token_types=0, input_norm=False),
    )


def _encoder_config(spec: ModelSpec, config: Config) -> Config:
    own = {"architectures": ["Gemma3TextModel"], "sliding_window": windows.size_both_ways(spec)}
    return _config(spec, config) | own | {_BIDIRECTIONAL: True, "tie_word_embeddings": True}


GEMMA3 = Family(
    "gemma3",
    architecture_for=_architecture,
    model_types={"gemma3_text": DEFAULTS, "gemma3": DEFAULTS},
    keys=common.KEYS,
    derived_keys=_derived_keys,
    generated=common.generated,
    promised=common.promised,
    rules=common.MATRICES + transforms.plus_one(NORMS),
    misread=MISREAD,
    spec=lambda gguf, has: model(gguf, has, partial(layer, mixer_of=_attention)),
    config=_config,
)
GEMMA_EMBEDDING = replace(
    GEMMA3,
    architecture=pooling.GEMMA_EMBEDDING,
    model_types={},
    derived_keys=_encoder_keys,
    spec=_encoder,
    config=_encoder_config,
    prefix="",
    is_encoder=True,
)
