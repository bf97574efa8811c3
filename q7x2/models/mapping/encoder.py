"""The keys, rules and spec builders that the tables of encoders share."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from q7x2.errors import UnsupportedError
from q7x2.io.names import in_layer
from q7x2.io.settings import Settings
from q7x2.io.spellings import first_position, is_sequence_classifier
from q7x2.models.mapping import common, pooling
from q7x2.models.mapping.family import Config, Has, Key, Rule
from q7x2.models.spec import Activation, Attention, Dense, Encoder, LayerSpec, ModelSpec

TOKEN_TYPES = "tokenizer.ggml.token_type_count"
ACTIVATION = "q7x2.activation"  # llama.cpp's encoders always use a GELU
_ACTIVATIONS: dict[str, Activation] = {
    "gelu": "exact_gelu",
    "gelu_pytorch_tanh": "gelu",
    "gelu_new": "gelu",
    "silu": "silu",
    "swish": "silu",
}

# transformers' defaults for keys that a config.json may lack.
DEFAULTS: dict[str, Any] = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "layer_norm_eps": 1e-12,
    "hidden_act": "gelu",
}
KEYS = (
    Key("block_count", "num_hidden_layers"),
    Key("embedding_length", "hidden_size"),
    Key("feed_forward_length", "intermediate_size"),
    Key("attention.head_count", "num_attention_heads"),
    Key("attention.layer_norm_epsilon", "layer_norm_eps", float),
    Key("vocab_size", "vocab_size"),
)
RULES = (
    Rule("token_embd.weight", "embeddings.word_embeddings.weight"),
    Rule("token_types.weight", "embeddings.token_type_embeddings.weight"),
    Rule("position_embd.weight", "embeddings.position_embeddings.weight"),
    Rule("token_embd_norm.*", "embeddings.LayerNorm.*"),
    Rule("cls.*", "pooler.dense.*"),
    Rule("cls.output.*", "classifier.*"),
)
NORMS = ("token_embd_norm", "attn_output_norm", "layer_output_norm")
_HEAD = ("cls.weight", "cls.bias", "cls.output.weight", "cls.output.bias")
# `output` is the end of `cls.output`.
BIASES = (*common.ATTENTION, *common.FEED_FORWARD, *NORMS, "attn_qkv", "cls", "output")


def layer_rule(gguf: str, source: str, **transforms: Any) -> Rule:
    """A rule for every layer. Both names are given without the layer's prefix."""
    return Rule(in_layer("{i}", gguf), f"encoder.layer.{{i}}.{source}", **transforms)


def derived_keys(config: Settings, **required: Any) -> dict[str, Any]:
    """The GGUF keys that every encoder has. config.json may not differ from `required`."""
    common.require(config, **required)
    activation = config.text("hidden_act")
    if activation not in _ACTIVATIONS:
        raise UnsupportedError(
            f"{config.origin} asks for the activation {activation!r:.60}; an encoder runs with "
            f"{', '.join(_ACTIVATIONS)}."
        )
    keys: dict[str, Any] = {
        "attention.causal": False,
        "context_length": config.count("max_position_embeddings") - first_position(config),
        TOKEN_TYPES: config.count("type_vocab_size", least=0),
        ACTIVATION: None if activation == "gelu" else activation,
    }
    if is_sequence_classifier(config):
        keys |= {pooling.TYPE: pooling.RANK, pooling.LABELS: pooling.labels(config)}
    return keys


def promised(config: Settings, *projections: str) -> list[str]:
    """The biases of the norms and of `projections`, any token types, and a reranker's head."""
    biases = [f"*{name}.bias" for name in (*NORMS, *projections)]
    head = list(_HEAD) if is_sequence_classifier(config) else []
    types = ["token_types.weight"] if config.count("type_vocab_size", least=0) else []
    return biases + types + head


def layer(gguf: Settings, mixer: Attention, dense: Dense, activation: str = "gelu") -> LayerSpec:
    """A layer around `mixer` and `dense`, with a LayerNorm after each."""
    name = gguf.text(ACTIVATION, activation)
    if name not in _ACTIVATIONS:
        raise gguf.error(f"has the unknown activation {name!r:.60}")
    return LayerSpec(
        gguf.count("embedding_length"),
        replace(mixer, causal=False),
        replace(dense, activation=_ACTIVATIONS[name]),
        norm_eps=gguf.number("attention.layer_norm_epsilon", positive=False),
        norm="layer",
        norms_after=True,
    )


def model(
    gguf: Settings, has: Has, layer_spec: Callable[[Settings, Has], LayerSpec], positions: bool
) -> ModelSpec:
    """The model's spec. With `positions`, it learned a table of them."""
    types = gguf.count(TOKEN_TYPES, least=0) if has("token_types.weight") else 0
    inputs = Encoder(learned_positions=positions, token_types=types)
    return common.model(gguf, has, layer_spec, encoder=inputs)


def config(spec: ModelSpec, shared: Config, model_type: str, stem: str) -> Config:
    """An encoder's config.json, from the keys that all families share."""
    assert spec.encoder is not None
    assert spec.pooling is not None
    dense, labels = spec.layers[0].dense, spec.pooling.labels
    assert dense is not None
    of_decoders = (
        "tie_word_embeddings",
        "attention_bias",
        "mlp_bias",
        "num_key_value_heads",
        "head_dim",
    )
    found = {key: value for key, value in shared.items() if key not in of_decoders} | {
        "model_type": model_type,
        "architectures": [stem + ("ForSequenceClassification" if labels else "Model")],
        "max_position_embeddings": spec.context_length,
        "type_vocab_size": spec.encoder.token_types,
        "hidden_act": next(name for name, own in _ACTIVATIONS.items() if own == dense.activation),
    }
    return found | ({"id2label": {str(i): f"LABEL_{i}" for i in range(labels)}} if labels else {})
