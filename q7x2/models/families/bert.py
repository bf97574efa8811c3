"""BERT, RoBERTa and XLM-R: encoders with learned positions, which GGUF all calls `bert`."""

from q7x2.io.names import in_layer
from q7x2.io.settings import Settings
from q7x2.io.spellings import ROBERTAS
from q7x2.models.mapping import common, encoder
from q7x2.models.mapping.encoder import layer_rule
from q7x2.models.mapping.family import Family, Has
from q7x2.models.spec import Attention, Dense, LayerSpec

_DEFAULTS = encoder.DEFAULTS | {
    "vocab_size": 30522,
    "max_position_embeddings": 512,
    "type_vocab_size": 2,
}


def _layer(gguf: Settings, has: Has) -> LayerSpec:
    width, heads = gguf.count("embedding_length"), gguf.count("attention.head_count")
    if width % heads:
        raise gguf.error(f"has {heads} heads in a width of {width}")
    is_fused = has(in_layer(str(gguf.layer), "attn_qkv.weight"))
    mixer = Attention(heads, heads, width // heads, fused=is_fused)
    return encoder.layer(gguf, mixer, Dense(gguf.count("feed_forward_length"), gated=False))


BERT = Family(
    "bert",
    model_types=dict.fromkeys(("bert", *ROBERTAS), _DEFAULTS)
    | {"roberta": _DEFAULTS | {"vocab_size": 50265}},
    keys=encoder.KEYS,
    derived_keys=lambda config: encoder.derived_keys(
        config, position_embedding_type="absolute", is_decoder=False
    ),
    generated=lambda config: {},
    promised=lambda config: encoder.promised(config, *common.ATTENTION, "ffn_up", "ffn_down"),
    rules=(
        *encoder.RULES,
        layer_rule("attn_q.*", "attention.self.query.*"),
        layer_rule("attn_k.*", "attention.self.key.*"),
        layer_rule("attn_v.*", "attention.self.value.*"),
        layer_rule("attn_output.*", "attention.output.dense.*"),
        layer_rule("attn_output_norm.*", "attention.output.LayerNorm.*"),
        layer_rule("ffn_up.*", "intermediate.dense.*"),
        layer_rule("ffn_down.*", "output.dense.*"),
        layer_rule("layer_output_norm.*", "output.LayerNorm.*"),
    ),
    biases=encoder.BIASES,
    spec=lambda gguf, has: encoder.model(gguf, has, _layer, positions=True),
    # With its table of positions cut as in GGUF, a RoBERTa is a BERT.
    config=lambda spec, config: encoder.config(spec, config, "bert", "Bert"),
    is_encoder=True,
)
