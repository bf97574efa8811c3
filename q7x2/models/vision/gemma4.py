"""Gemma 4: a tower with layers like the decoder's, which averages squares of patches."""

from dataclasses import replace
from typing import Any

from q7x2.errors import UnsupportedError
from q7x2.io.settings import Settings
from q7x2.models.spec import Rope
from q7x2.models.vision import table
from q7x2.models.vision.sizing import Layout, TokenBudget
from q7x2.models.vision.spec import COLUMN, ROW, Markup, Preparation, TowerSpec
from q7x2.models.vision.table import Configs, Kernel, Shapes, TowerFamily

_TOKENS, _USUAL_TOKENS = "q7x2.vision.max_tokens", 280
_BASE, _USUAL_BASE = "q7x2.vision.rope.freq_base", 100.0
_IS_GROUP, _PADDING = "q7x2.vision.bidirectional", "q7x2.vision.padding_token_id"
# An mmproj from llama.cpp's converter shows these three only by its tensors.
_TABLE_SIDE, _USUAL_SIDE = "q7x2.vision.position_count", 10240
_IS_CLAMPED, _IS_STANDARDIZED = "q7x2.vision.clamped", "q7x2.vision.standardized"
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


def _keys(configs: Configs) -> dict[str, Any]:
    vision, text = configs.vision, configs.text
    heads = vision.count("num_attention_heads")
    is_plain = vision.count("num_key_value_heads") == heads
    if not is_plain or heads * vision.count("head_dim") != vision.count("hidden_size"):
        raise UnsupportedError(
            f"{vision.origin} has heads that share keys or that do not add up to its width."
        )
    return table.shared_keys(
        configs,
        depth="num_hidden_layers",
        heads="num_attention_heads",
        activation="hidden_activation",
    ) | {
        "image_size": 224,  # llama.cpp needs the key, but does not use it for this tower
        "attention.layer_norm_epsilon": vision.number("rms_norm_eps"),
        "projector.scale_factor": vision.count("pooling_kernel_size"),
        _TOKENS: configs.processor.count("max_soft_tokens", _USUAL_TOKENS),
        _BASE: vision.section("rope_parameters").number("rope_theta", _USUAL_BASE),
        _IS_GROUP: text.text("use_bidirectional_attention", "") == "vision",
        _PADDING: text.count("pad_token_id", 0, least=0),
        _TABLE_SIDE: vision.count("position_embedding_size"),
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


def _spec(gguf: Settings, shapes: Shapes) -> TowerSpec:
    dim = table.head_dim(gguf, multiple=4)
    axes = (COLUMN,) * (dim // 4) + (ROW,) * (dim // 4)
    rope = Rope(dim, gguf.number(_BASE, _USUAL_BASE), axes=axes, restarts=True, parts=2)
    mixer = table.attention(gguf, rope=rope, scale=1.0, qk_norm=True, value_norm=True)
    stored_table = shapes.get("v.position_embd.weight", ())
    side = stored_table[1] if len(stored_table) == 3 else _USUAL_SIDE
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
        table_side=gguf.count(_TABLE_SIDE, side),
        layer=table.layer(gguf, mixer, gated=True, post_norms=True),
        merge=gguf.count("projector.scale_factor", 3),
        pooled=True,
        standardized=gguf.flag(_IS_STANDARDIZED, "v.std_scale" in shapes),
        projections=("mm.input_projection",),
        biased=False,
        clamped=gguf.flag(_IS_CLAMPED, "v.blk.0.attn_q.input_max" in shapes),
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

GEMMA4 = TowerFamily(
    projector="gemma4v",
    model_types={"gemma4": _DEFAULTS},
    processor={"do_normalize": False, "image_mean": 0, "image_std": 1, "resample": table.BICUBIC},
    keys=_keys,
    spec=_spec,
    modules={
        "v.patch_embd": "vision_tower.patch_embedder.input_proj",
        "v.position_embd.weight": "vision_tower.patch_embedder.position_embedding_table",
        "v.std_bias": "vision_tower.std_bias",
        "v.std_scale": "vision_tower.std_scale",
        "mm.input_projection": "embed_vision.embedding_projection",
    },
    layer="vision_tower.encoder.layers.{i}",
    layer_modules={
        **_MATRICES,  # which hold their limits, and a further module with the weight
        **{f"{name}.weight": f"{module}.linear.weight" for name, module in _MATRICES.items()},
        "ln1": "input_layernorm",
        "attn_q_norm": "self_attn.q_norm",
        "attn_k_norm": "self_attn.k_norm",
        "attn_post_norm": "post_attention_layernorm",
        "ln2": "pre_feedforward_layernorm",
        "ffn_post_norm": "post_feedforward_layernorm",
    },
    kernel=Kernel(("width", "row", "column", "channel"), is_flat=True),
)
