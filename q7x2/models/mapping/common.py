"""The keys, rules and spec builders that most families' tables share.

An argument called `config` is a config.json. One called `gguf` holds GGUF keys, seen from one layer
where a layer is being built. `features` go to the spec's constructor.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from q7x2.errors import UnsupportedError
from q7x2.io.names import in_layer
from q7x2.io.settings import Settings
from q7x2.models.mapping import rope
from q7x2.models.mapping.family import Config, Has, Key, Rule
from q7x2.models.mapping.transforms import half
from q7x2.models.spec import Attention, Dense, LayerSpec, ModelSpec, Routed

MAX_LAYERS = 4096  # far above any real model; keeps a damaged count from filling memory
QKV_BIASES = in_layer("*", "attn_[qkv].bias")
ATTENTION = ("attn_q", "attn_k", "attn_v", "attn_output")
FEED_FORWARD = ("ffn_gate", "ffn_up", "ffn_down")

# transformers' defaults for keys that a config.json may lack.
DEFAULTS: dict[str, Any] = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False,
}
KEYS = (
    Key("block_count", "num_hidden_layers"),
    Key("context_length", "max_position_embeddings"),
    Key("embedding_length", "hidden_size"),
    Key("feed_forward_length", "intermediate_size", required=False),
    Key("attention.head_count", "num_attention_heads"),
    Key("attention.head_count_kv", "num_key_value_heads", required=False),
    Key("attention.layer_norm_rms_epsilon", "rms_norm_eps", float),
    Key("vocab_size", "vocab_size"),
)
EXPERT_KEYS = (
    Key("expert_count", "num_local_experts", required=False),
    Key("expert_used_count", "num_experts_per_tok", required=False),
)


def layer_rule(gguf: str, source: str, **transforms: Any) -> Rule:
    """A rule for every layer. Both names are given without the layer's prefix."""
    return Rule(in_layer("{i}", gguf), f"model.layers.{{i}}.{source}", **transforms)


def feed_forward(module: str, suffix: str = "") -> tuple[Rule, ...]:
    """The rules for `module`'s three projections. `suffix` is GGUF's, such as `_exps`."""
    parts = ("gate", "up", "down")
    return tuple(layer_rule(f"ffn_{part}{suffix}.*", f"{module}.{part}_proj.*") for part in parts)


def stacked_experts(gate_up: str, down: str) -> tuple[Rule, ...]:
    """The rules for experts that are stored together, in two tensors.

    `gate_up` is `[E, 2F, K]` with the gate first, and `down` is `[E, K, F]`. Quantized checkpoints
    add `.weight` to both names.
    """
    rules: list[Rule] = []
    for end in [""] if down.endswith(".weight") else ["", ".weight"]:
        rules += [
            layer_rule("ffn_gate_exps.weight", gate_up + end, rows=half(0)),
            layer_rule("ffn_up_exps.weight", gate_up + end, rows=half(1)),
            layer_rule("ffn_down_exps.weight", down + end),
        ]
    return tuple(rules)


MATRICES = (
    Rule("token_embd.*", "model.embed_tokens.*"),
    Rule("output.*", "lm_head.*"),
    layer_rule("attn_q.*", "self_attn.q_proj.*"),
    layer_rule("attn_k.*", "self_attn.k_proj.*"),
    layer_rule("attn_v.*", "self_attn.v_proj.*"),
    layer_rule("attn_output.*", "self_attn.o_proj.*"),
    *feed_forward("mlp"),
)
# Any family's experts, as one stack for each projection. Binding tries these after a family's own.
EXPERT_STACKS = feed_forward("mlp.experts", "_exps")
NORMS = (Rule("output_norm.*", "model.norm.*"), layer_rule("attn_norm.*", "input_layernorm.*"))
QK_NORMS = (
    layer_rule("attn_q_norm.*", "self_attn.q_norm.*"),
    layer_rule("attn_k_norm.*", "self_attn.k_norm.*"),
)
RULES = (*MATRICES, *NORMS, layer_rule("ffn_norm.*", "post_attention_layernorm.*"))
# What a draft layer has beside an ordinary layer's tensors: see `drafts.py`.
DRAFT_MATRICES = (
    layer_rule("nextn.eh_proj.*", "eh_proj.*"),
    layer_rule("nextn.embed_tokens.*", "embed_tokens.*"),
    layer_rule("nextn.shared_head_head.*", "shared_head.head.*"),
)
DRAFT_NORMS = (
    layer_rule("nextn.enorm.*", "enorm.*"),
    layer_rule("nextn.hnorm.*", "hnorm.*"),
    layer_rule("nextn.shared_head_norm.*", "shared_head.norm.*"),
)


def named(model_type: str, stem: str) -> Config:
    """The keys of a config.json that tell transformers which classes to use."""
    return {"model_type": model_type, "architectures": [f"{stem}ForCausalLM"]}


def require(config: Settings, **required: Any) -> None:
    """Refuse settings that give any of these keys another value."""
    for key, value in required.items():
        if key in config and (found := config.values[config.full_name(key)]) != value:
            raise UnsupportedError(
                f"{config.origin} has {key} = {found!r:.60}, but q7x2 runs this "
                f"family with {value!r} only."
            )


def layer_count(config: Settings) -> int:
    return _checked_depth(config, config.count("num_hidden_layers"))


def _checked_depth(settings: Settings, count: int) -> int:
    if not 0 < count <= MAX_LAYERS:
        raise settings.error(f"has {count} layers; q7x2 runs 1 to {MAX_LAYERS}")
    return count


def head_dim(config: Settings) -> int:
    if "head_dim" in config:
        return config.count("head_dim")
    return config.count("hidden_size") // config.count("num_attention_heads")


def derived_keys(
    config: Settings, activations: tuple[str, ...] = ("silu", "swish"), partial_rotary: bool = False
) -> dict[str, Any]:
    """The GGUF keys for head widths and RoPE.

    GGUF has no key for the activation function, so it must be one of `activations`.
    """
    activation = config.text("hidden_activation", config.text("hidden_act", activations[0]))
    if activation not in activations:
        raise UnsupportedError(
            f"{config.origin} asks for the activation {activation!r}; "
            f"this family runs with {activations[0]!r} only."
        )
    dim = head_dim(config)
    widths = {"attention.key_length": dim, "attention.value_length": dim}
    return widths | rope.keys(config, _rotary_dims(config, partial_rotary))


def generated(config: Settings, partial_rotary: bool = False) -> dict[str, np.ndarray]:
    """The tensors of RoPE's scaling, if the model has any."""
    return rope.tensors(config, _rotary_dims(config, partial_rotary))


def _rotary_dims(config: Settings, partial_rotary: bool) -> int:
    """How many values of a head RoPE rotates. Only some families use `partial_rotary_factor`."""
    share = rope.parameters(config).number("partial_rotary_factor", 1.0) if partial_rotary else 1
    return int(head_dim(config) * share)


def biases(config: Settings, flag: str, *projections: str) -> list[str]:
    """The patterns of these projections' biases, if config.json sets the `flag`."""
    return [in_layer("*", f"{name}.bias") for name in projections if config.flag(flag, False)]


def promised(config: Settings) -> list[str]:
    return biases(config, "attention_bias", "attn_[qkv]", "attn_output")


def promised_with_mlp(config: Settings) -> list[str]:
    return promised(config) + biases(config, "mlp_bias", *FEED_FORWARD)


def attention(gguf: Settings, has: Has, *, adjacent: bool = False, **features: Any) -> Attention:
    """A layer's attention. With `adjacent`, RoPE pairs neighbouring values and not halves."""
    heads = gguf.count("attention.head_count")
    kv_heads = gguf.count("attention.head_count_kv", heads)
    dim = gguf.count("attention.key_length", gguf.count("embedding_length") // heads)
    if heads % kv_heads or not dim:
        raise gguf.error(f"has {heads} heads of width {dim} over {kv_heads} key heads")
    if gguf.count("attention.value_length", dim) != dim:
        raise UnsupportedError(f"{gguf.origin} has keys and values of different widths.")
    return Attention(heads, kv_heads, dim, rope.spec(gguf, has, dim, adjacent=adjacent), **features)


def routed(gguf: Settings, has: Has, **features: Any) -> Routed | None:
    """A layer's routed experts, or None if the model has none."""
    if not (experts := gguf.count("expert_count", 0, least=0)):
        return None
    chosen = gguf.count("expert_used_count")
    if chosen > experts:
        raise gguf.error(f"chooses {chosen} of {experts} experts")
    key = "expert_feed_forward_length"
    shared = gguf.count("expert_shared_feed_forward_length", 0, least=0)
    return Routed(
        experts,
        chosen,
        gguf.count(key if key in gguf else "feed_forward_length"),
        fused=has(in_layer(str(gguf.layer), "ffn_gate_up_exps.weight")),
        shared=Dense(shared) if shared else None,
        **features,
    )


def layer(gguf: Settings, has: Has, mixer: Any, **features: Any) -> LayerSpec:
    """A layer around `mixer`.

    Unless `features` has `dense`, it gets routed experts if the model has any, and else a dense
    feed-forward.
    """
    if "dense" not in features:
        features["routed"] = features.get("routed") or routed(gguf, has)
        if features["routed"] is None:
            features["dense"] = Dense(gguf.count("feed_forward_length"))
    eps = gguf.number("attention.layer_norm_rms_epsilon", positive=False)
    return LayerSpec(gguf.count("embedding_length"), mixer, norm_eps=eps, **features)


def _bidirectional(layer: LayerSpec, gguf: Settings) -> LayerSpec:
    """Tools disagree on how far a sliding window reaches in both directions."""
    mixer = layer.mixer
    if not isinstance(mixer, Attention) or (mixer.window or 1 << 31) < gguf.count("context_length"):
        raise UnsupportedError(
            f"{gguf.origin} makes a decoder bidirectional, which q7x2 runs only if every layer has "
            "ordinary attention without a sliding window."
        )
    return replace(layer, mixer=replace(mixer, causal=False, window=None))


def model(
    gguf: Settings, has: Has, layer_spec: Callable[[Settings, Has], LayerSpec], **features: Any
) -> ModelSpec:
    """The model's spec, with `layer_spec` called for each layer.

    Draft layers for speculative decoding, which follow the real ones, are left out.
    """
    count = gguf.count("block_count") - gguf.count("nextn_predict_layers", 0, least=0)
    is_decoder = "encoder" not in features
    layers = tuple(
        layer_spec(gguf.at(number), has) for number in range(_checked_depth(gguf, count))
    )
    if is_decoder and not gguf.flag("attention.causal", True):
        layers = tuple(_bidirectional(layer, gguf) for layer in layers)
    return ModelSpec(
        gguf.prefix.removesuffix("."),
        gguf.count("vocab_size"),
        rope.context_length(gguf),
        layers,
        tied=is_decoder and not has("output.weight"),
        **features,
    )
