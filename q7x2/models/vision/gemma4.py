"""Gemma 4: a tower with layers like the decoder's, which averages squares of patches."""

from dataclasses import replace
from typing import Any

from q7x2.errors import UnsupportedError
from q7x2.io.settings import Settings
from q7x2.models.mapping.family import Family, Has, Rule
from q7x2.models.spec import Rope
from q7x2.models.vision import table
from q7x2.models.vision.sizing import Layout, TokenBudget
from q7x2.models.vision.spec import COLUMN, LIMITS, ROW, Markup, Preparation, TowerSpec

_TOKENS, _USUAL_TOKENS = "q7x2.vision.max_tokens", 280
_USUAL_BASE = 100.0
_IS_GROUP, _PADDING = "q7x2.vision.bidirectional", "q7x2.vision.padding_token_id"
# An mmproj from llama.cpp's converter shows these, and the table's side, only by its tensors.
_USUAL_SIDE = 10240
_IS_CLAMPED, _IS_STANDARDIZED = "q7x2.vision.clamped", "q7x2.vision.standardized"
_PROCESSOR = {"do_normalize": False, "image_mean": 0, "image_std": 1, "resample": table.BICUBIC}
_DEFAULTS = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 16,
    "num_attention_heads": 12,
    "num_key_value_heads": 12,
    "head_dim": 64,
    "patch_size": 16,
    "pooling_kernel_size": 3,
    "position_embedding_size": _USUAL_SIDE,
    "rms_norm_eps": 1e-6,
}


def _keys(vision: table.TowerConfig) -> dict[str, Any]:
    processor, text = vision.processor.over(_PROCESSOR), vision.text_model
    heads = vision.count("num_attention_heads")
    is_plain = vision.count("num_key_value_heads") == heads
    if not is_plain or heads * vision.count("head_dim") != vision.count("hidden_size"):
        raise UnsupportedError(
            f"{vision.origin} has heads that share keys or that do not add up to its width."
        )
    return table.shared_keys(
        vision, processor, "num_hidden_layers", "num_attention_heads", "hidden_activation"
    ) | {
        "image_size": 224,  # llama.cpp needs the key, but does not use it for this tower
        "attention.layer_norm_epsilon": vision.number("rms_norm_eps"),
        "projector.scale_factor": vision.count("pooling_kernel_size"),
        _TOKENS: processor.count("max_soft_tokens", _USUAL_TOKENS),
        table.ROPE_BASE: table.rope_base(vision, _USUAL_BASE),
        _IS_GROUP: text.text("use_bidirectional_attention", "") == "vision",
        _PADDING: text.count("pad_token_id", 0, least=0),
        table.TABLE_SIDE: vision.count("position_embedding_size"),
        _IS_CLAMPED: vision.flag("use_clipped_linears", False),
        _IS_STANDARDIZED: vision.flag("standardize", False),
    }


def _expand(layout: Layout, view: str) -> str:
    return f"<|image>{view}<image|>"


def _preparation(gguf: Settings) -> Preparation:
    """After the processor's own steps, the tower stretches `[0, 1]` to `[-1, 1]`."""
    given = table.preparation(gguf, TokenBudget(gguf.count(_TOKENS, _USUAL_TOKENS)), table.BICUBIC)
    halves = tuple(deviation / 2 for deviation in given.deviation)
    mean = tuple(mean + half for mean, half in zip(given.mean, halves, strict=True))
    return replace(given, mean=mean, deviation=halves)


def _spec(gguf: Settings, has: Has) -> TowerSpec:
    dim = table.head_dim(gguf, multiple=4)
    axes = (COLUMN,) * (dim // 4) + (ROW,) * (dim // 4)
    rope = Rope(dim, gguf.number(table.ROPE_BASE, _USUAL_BASE), axes=axes, restarts=True, parts=2)
    mixer = table.attention(gguf, rope=rope, scale=1.0, qk_norm=True, value_norm=True)
    return TowerSpec(
        **table.shared_fields(gguf),
        projector="gemma4v",
        preparation=_preparation(gguf),
        markup=Markup(
            placeholder="<|image|>",
            marker="<|image|>",
            expand=_expand,
            is_group=gguf.flag(_IS_GROUP, None),
            stand_in=gguf.count(_PADDING, 0, least=0),
        ),
        table="axes",
        table_side=gguf.count(table.TABLE_SIDE, _USUAL_SIDE),
        layer=table.layer(gguf, mixer, gated=True, post_norms=True),
        merge=gguf.count("projector.scale_factor", 3),
        pooled=True,
        standardized=gguf.flag(_IS_STANDARDIZED, has("v.std_scale")),
        projections=("mm.input_projection",),
        biased=False,
        clamped=gguf.flag(_IS_CLAMPED, has("v.blk.0.attn_q.input_max")),
    )


_MATRICES = {
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_out": "self_attn.o_proj",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}

_NORMS = {
    "ln1": "input_layernorm",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_post_norm": "post_attention_layernorm",
    "ln2": "pre_feedforward_layernorm",
    "ffn_post_norm": "post_feedforward_layernorm",
}
_TOWER, _LAYER = "model.vision_tower.", "model.vision_tower.encoder.layers.{i}."
GEMMA4 = Family(
    architecture="clip",
    projector="gemma4v",
    model_types={"gemma4": _DEFAULTS},
    derived_keys=_keys,
    spec=_spec,
    misread=table.OTHER_ROPE_BASE,
    rules=(
        *table.kernel_rules(
            _TOWER + "patch_embedder.input_proj", "width row column channel", is_flat=True
        ),
        Rule("v.position_embd.weight", _TOWER + "patch_embedder.position_embedding_table"),
        *(Rule(f"v.{name}", _TOWER + name) for name in ("std_bias", "std_scale")),
        Rule("mm.input_projection.*", "model.embed_vision.embedding_projection.*"),
        *table.module_rules(table.LAYER, _LAYER, _NORMS),
        *table.module_rules(
            table.LAYER, _LAYER, {k: f"{own}.linear" for k, own in _MATRICES.items()}
        ),
        *(
            Rule(f"{table.LAYER}{name}.{limit}", f"{_LAYER}{own}.{limit}", values=table.FINITE)
            for name, own in _MATRICES.items()
            for limit in LIMITS
        ),
    ),
)
