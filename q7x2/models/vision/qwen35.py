"""Qwen3.5: a tower that takes an image at its own size, and merges squares of patches."""

import math
from typing import Any

from q7x2.errors import UnsupportedError
from q7x2.io.settings import Settings
from q7x2.models.mapping.family import Family, Has
from q7x2.models.spec import Rope
from q7x2.models.vision import table
from q7x2.models.vision.sizing import Layout, PixelRange
from q7x2.models.vision.spec import COLUMN, ROW, Markup, TowerSpec

_FRAMES = 2  # an mmproj has no place for any other number
_LEAST_PIXELS, _MOST_PIXELS = 256**2, 4096**2  # as published
_USUAL_BASE = 10000.0
_PROCESSOR = {"do_normalize": True, "image_mean": 0.5, "image_std": 0.5, "resample": table.BICUBIC}
_DEFAULTS = {
    "depth": 27,
    "hidden_size": 1152,
    "intermediate_size": 4304,
    "num_heads": 16,
    "patch_size": 16,
    "spatial_merge_size": 2,
    "temporal_patch_size": _FRAMES,
    "num_position_embeddings": 2304,
}


def _keys(vision: table.TowerConfig) -> dict[str, Any]:
    processor, size = vision.processor.over(_PROCESSOR), vision.processor.section("size")
    if (frames := vision.count("temporal_patch_size")) != _FRAMES:
        raise UnsupportedError(f"{vision.origin} has patches of {frames} frames, not {_FRAMES}.")
    side = math.isqrt(vision.count("num_position_embeddings"))
    least = size.count("shortest_edge", _LEAST_PIXELS)  # despite their names, these count pixels
    most = size.count("longest_edge", _MOST_PIXELS)
    return table.shared_keys(vision, processor, "depth", "num_heads", "hidden_act") | {
        "image_size": side * vision.count("patch_size"),
        "attention.layer_norm_epsilon": 1e-6,
        "spatial_merge_size": vision.count("spatial_merge_size"),
        "image_min_pixels": processor.count("min_pixels", least),
        "image_max_pixels": processor.count("max_pixels", most),
        table.ROPE_BASE: table.rope_base(vision, _USUAL_BASE),
    }


def _expand(layout: Layout, view: str) -> str:
    return f"<|vision_start|>{view}<|vision_end|>"


def _spec(gguf: Settings, has: Has) -> TowerSpec:
    if has("v.deepstack.*"):
        raise UnsupportedError(
            f"{gguf.origin} is Qwen3-VL's tower, which also feeds the decoder's later layers. "
            "q7x2 runs Qwen3.5's, which does not."
        )
    dim = table.head_dim(gguf, multiple=4)
    axes = (ROW,) * (dim // 4) + (COLUMN,) * (dim // 4)
    rope = Rope(dim, gguf.number(table.ROPE_BASE, _USUAL_BASE), axes=axes, restarts=True)
    sizing = PixelRange(
        gguf.count("image_min_pixels", _LEAST_PIXELS), gguf.count("image_max_pixels", _MOST_PIXELS)
    )
    return TowerSpec(
        **table.shared_fields(gguf),
        projector="qwen3vl_merger",
        preparation=table.preparation(gguf, sizing, table.BICUBIC),
        markup=Markup(
            placeholder="<|image_pad|>",
            marker="<|vision_start|><|image_pad|><|vision_end|>",
            expand=_expand,
            has_axes=True,
        ),
        frames=_FRAMES,
        table="grid",
        table_side=gguf.count("image_size") // gguf.count("patch_size"),
        layer=table.layer(gguf, table.attention(gguf, rope=rope, fused=True), norm="layer"),
        merge=gguf.count("spatial_merge_size", 2),
        projections=("mm.0", "mm.2"),
    )


_MODULES = {
    "v.position_embd": "pos_embed",
    "v.post_ln": "merger.norm",
    "mm.0": "merger.linear_fc1",
    "mm.2": "merger.linear_fc2",
}
_LAYER_MODULES = {
    "ln1": "norm1",
    "attn_qkv": "attn.qkv",
    "attn_out": "attn.proj",
    "ln2": "norm2",
    "ffn_up": "mlp.linear_fc1",
    "ffn_down": "mlp.linear_fc2",
}
QWEN35 = Family(
    architecture="clip",
    projector="qwen3vl_merger",
    model_types={"qwen3_5": _DEFAULTS, "qwen3_5_moe": _DEFAULTS},
    derived_keys=_keys,
    spec=_spec,
    misread=table.OTHER_ROPE_BASE,
    rules=(
        *table.kernel_rules("model.visual.patch_embed.proj", "width channel frame row column"),
        *table.module_rules("", "model.visual.", _MODULES),
        *table.module_rules(table.LAYER, "model.visual.blocks.{i}.", _LAYER_MODULES),
    ),
)
