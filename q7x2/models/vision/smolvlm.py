"""SmolVLM and Idefics3: a SigLIP tower that runs on square tiles, and one projection."""

from typing import Any

from q7x2.errors import UnsupportedError
from q7x2.io.settings import Settings
from q7x2.models.mapping.family import Family, Has, Rule
from q7x2.models.vision import table
from q7x2.models.vision.sizing import Layout, Tiles
from q7x2.models.vision.spec import Markup, TowerSpec

_IS_SPLIT = "q7x2.vision.split"
_USUAL_TILES = 4  # along an image's longer edge
_EDGE = "<fake_token_around_image>"
_PROCESSOR = {"do_normalize": True, "image_mean": 0.5, "image_std": 0.5, "resample": table.LANCZOS}
_DEFAULTS = {
    "hidden_size": 1152,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 16,
    "image_size": 224,
    "patch_size": 32,
    "layer_norm_eps": 1e-6,
}


def _keys(vision: table.TowerConfig) -> dict[str, Any]:
    processor, tile = vision.processor.over(_PROCESSOR), vision.count("image_size")
    if (cut := processor.section("max_image_size").count("longest_edge", tile)) != tile:
        raise UnsupportedError(
            f"{processor.origin} cuts tiles of {cut} pixels, but the tower was made for {tile}."
        )
    return table.shared_keys(
        vision, processor, "num_hidden_layers", "num_attention_heads", "hidden_act"
    ) | {
        "image_size": tile,
        "attention.layer_norm_epsilon": vision.number("layer_norm_eps"),
        "projector.scale_factor": vision.whole.count("scale_factor", 2),
        "preproc_image_size": processor.section("size").count("longest_edge", _USUAL_TILES * tile),
        _IS_SPLIT: None if processor.flag("do_image_splitting", True) else False,
    }


def _expand(layout: Layout, view: str) -> str:
    """Each tile follows a token that names its place, and the whole image comes last."""
    across, down = (range(1, count + 1) for count in layout.tiles)
    lines = ["".join(f"{_EDGE}<row_{r}_col_{c}>{view}" for c in across) + "\n" for r in down]
    return "\n".join(filter(None, ["".join(lines), f"{_EDGE}<global-img>{view}{_EDGE}"]))


def _spec(gguf: Settings, has: Has) -> TowerSpec:
    tile, patch = gguf.count("image_size"), gguf.count("patch_size")
    merge = gguf.count("projector.scale_factor")
    if tile < patch or tile // patch % merge:
        raise gguf.error(f"merges {merge} patches a side, of the {tile // patch} in a tile")
    edge = gguf.count("preproc_image_size", _USUAL_TILES * tile)
    return TowerSpec(
        **table.shared_fields(gguf),
        projector="idefics3",
        preparation=table.preparation(
            gguf, Tiles(tile, edge, gguf.flag(_IS_SPLIT, True)), table.LANCZOS
        ),
        markup=Markup(placeholder="<image>", marker="<image>", expand=_expand),
        table="grid",
        table_side=tile // patch,
        layer=table.layer(gguf, table.attention(gguf), norm="layer"),
        merge=merge,
        projections=("mm.model.fc",),
    )


_TOWER = "model.vision_model."
_LAYER_MODULES = {
    "ln1": "layer_norm1",
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in ("q", "k", "v", "out")},
    "ln2": "layer_norm2",
    "ffn_up": "mlp.fc1",
    "ffn_down": "mlp.fc2",
}
SMOLVLM = Family(
    architecture="clip",
    projector="idefics3",
    model_types={"idefics3": _DEFAULTS, "smolvlm": _DEFAULTS},
    derived_keys=_keys,
    spec=_spec,
    misread={_IS_SPLIT: "has do_image_splitting turned off, and llama.cpp always cuts tiles"},
    rules=(
        *table.kernel_rules(_TOWER + "embeddings.patch_embedding", "width channel row column"),
        Rule("v.position_embd.*", _TOWER + "embeddings.position_embedding.*"),
        Rule("v.post_ln.*", _TOWER + "post_layernorm.*"),
        Rule("mm.model.fc.*", "model.connector.modality_projection.proj.*"),
        *table.module_rules(table.LAYER, _TOWER + "encoder.layers.{i}.", _LAYER_MODULES),
    ),
)
