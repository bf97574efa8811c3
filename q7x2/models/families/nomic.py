"""Nomic Embed: BERT with rotary positions, a fused projection and SwiGLU, and without biases."""

from typing import Any

from q7x2.io.names import in_layer
from q7x2.io.settings import Settings
from q7x2.models.mapping import common, encoder, rope
from q7x2.models.mapping.family import Config, Family, Has, Rule
from q7x2.models.spec import Dense, LayerSpec, ModelSpec

_DEFAULTS = encoder.DEFAULTS | {
    "vocab_size": 30528,
    "max_position_embeddings": 2048,
    "type_vocab_size": 2,
    "hidden_act": "silu",
    "rope_theta": 1000.0,
}
# The keys of its makers' own code. Past the trained length, that code scales RoPE dynamically.
_ALIASES = {
    "n_embd": "hidden_size",
    "n_inner": "intermediate_size",
    "n_layer": "num_hidden_layers",
    "n_head": "num_attention_heads",
    "layer_norm_epsilon": "layer_norm_eps",
    "rotary_emb_base": "rope_theta",
    "max_trained_positions": "max_position_embeddings",
}
_REQUIRED = {
    "hidden_act": "silu",
    "activation_function": "swiglu",
    "rotary_emb_fraction": 1,
    "rotary_emb_scale_base": None,
    "moe_every_n_layers": 0,
    **dict.fromkeys(("causal", "prenorm", "parallel_block", "use_rms_norm"), False),
    **dict.fromkeys(("rotary_emb_interleaved", "scale_attn_by_inverse_layer_idx"), False),
}
_IN_LAYER = {
    "attn_qkv": "attn.Wqkv",
    "attn_output": "attn.out_proj",
    "attn_output_norm": "norm1",
    "ffn_up": "mlp.fc11",
    "ffn_gate": "mlp.fc12",
    "ffn_down": "mlp.fc2",
    "layer_output_norm": "norm2",
}


def _derived_keys(config: Settings) -> dict[str, Any]:
    dim = config.count("hidden_size") // config.count("num_attention_heads")
    keys = encoder.derived_keys(config, head_dim=dim, **_REQUIRED)
    return keys | rope.keys(config, dim) | {encoder.ACTIVATION: None}


def _layer(gguf: Settings, has: Has) -> LayerSpec:
    mixer = common.attention(gguf, has, fused=True)
    return encoder.layer(gguf, mixer, Dense(gguf.count("feed_forward_length")), "silu")


def _config(spec: ModelSpec, config: Config) -> Config:
    return encoder.config(spec, config, "nomic_bert", "NomicBert")


NOMIC_BERT = Family(
    "nomic-bert",
    model_types={"nomic_bert": _DEFAULTS},
    aliases=_ALIASES,
    keys=encoder.KEYS,
    derived_keys=_derived_keys,
    generated=common.generated,
    promised=encoder.promised,
    rules=(
        Rule("token_embd_norm.*", "emb_ln.*"),
        *encoder.RULES,
        *(
            Rule(in_layer("{i}", f"{gguf}.*"), f"encoder.layers.{{i}}.{source}.*")
            for gguf, source in _IN_LAYER.items()
        ),
    ),
    biases=encoder.NORMS,
    spec=lambda gguf, has: encoder.model(gguf, has, _layer, positions=False),
    config=_config,
    is_encoder=True,
)
