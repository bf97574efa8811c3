"""GTE: an encoder with rotary positions and a gated feed-forward. Its makers call it `new`."""

from typing import Any

import numpy as np

from q7x2.errors import UnsupportedError
from q7x2.io.settings import Settings
from q7x2.models.mapping import common, encoder, rope
from q7x2.models.mapping.encoder import layer_rule
from q7x2.models.mapping.family import Family, Has, Selection
from q7x2.models.spec import Dense, LayerSpec

_DEFAULTS = encoder.DEFAULTS | {"type_vocab_size": 1}
_GTE = {"vocab_size": 250048, "max_position_embeddings": 8192, "rope_theta": 160000.0}
_NEW = {"vocab_size": 30528, "max_position_embeddings": 2048, "rope_theta": 10000.0}


def _derived_keys(config: Settings) -> dict[str, Any]:
    keys = encoder.derived_keys(
        config,
        position_embedding_type="rope",
        layer_norm_type="layer_norm",
        logn_attention_scale=False,
        pack_qkv=True,
    )
    return keys | rope.keys(_without_ntk(config), common.head_dim(config))


def _without_ntk(config: Settings) -> Settings:
    """GTE's `ntk` scaling multiplies RoPE's base, and then slows all frequencies alike."""
    given = rope.parameters(config)
    if rope.kind_of(given) != "ntk":
        return config
    if "mixed_b" in given:
        raise UnsupportedError(f"{config.origin} asks for mixed NTK scaling, which q7x2 lacks.")
    factor = given.number("factor")
    linear = {
        "rope_type": "linear",
        "rope_theta": given.number("rope_theta") * factor,
        "factor": factor ** (2 / common.head_dim(config)),
    }
    return config.changed({"rope_scaling": linear})


def _gate_first(layer: LayerSpec) -> Selection:
    """GTE stores the up projection's rows before the gate's."""
    assert layer.dense is not None
    rows = np.arange(2 * layer.dense.width)
    return Selection(np.roll(rows, layer.dense.width), len(rows))


def _layer(gguf: Settings, has: Has) -> LayerSpec:
    dense = Dense(gguf.count("feed_forward_length"), fused=True)
    return encoder.layer(gguf, common.attention(gguf, has, fused=True), dense)


GTE = Family(
    "gte",
    model_types={"gte": _DEFAULTS | _GTE, "new": _DEFAULTS | _NEW},
    keys=encoder.KEYS,
    derived_keys=_derived_keys,
    generated=common.generated,
    promised=lambda config: encoder.promised(config, "attn_qkv", "attn_output", "ffn_down"),
    rules=(
        *encoder.RULES,
        layer_rule("attn_qkv.*", "attention.qkv_proj.*"),
        layer_rule("attn_output.*", "attention.o_proj.*"),
        layer_rule("attn_output_norm.*", "attn_ln.*"),
        layer_rule("ffn_up.*", "mlp.up_gate_proj.*", rows=_gate_first),
        layer_rule("ffn_down.*", "mlp.down_proj.*"),
        layer_rule("layer_output_norm.*", "mlp_ln.*"),
    ),
    biases=encoder.BIASES,
    spec=lambda gguf, has: encoder.model(gguf, has, _layer, positions=False),
    config=lambda spec, config: encoder.config(spec, config, "gte", "Gte"),
    is_encoder=True,
    is_in_llama_cpp=False,
)
