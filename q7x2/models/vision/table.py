"""`TowerFamily`: the table that describes one kind of tower, and the parts that tables share."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from q7x2.errors import UnsupportedError
from q7x2.io.settings import Settings
from q7x2.models.spec import Attention, Dense, LayerSpec
from q7x2.models.vision.sizing import Sizing
from q7x2.models.vision.spec import CHANNELS, Preparation, TowerSpec

PREFIX = "clip.vision."  # of an mmproj's keys
LANCZOS, BICUBIC = 1, 3  # Pillow's numbers for these filters
_LAST_FILTER = 5
_MAX_LAYERS = 1024
_RESAMPLE = "q7x2.vision.resample"
_TANH_GELU = ("gelu_pytorch_tanh", "gelu_new")

Shapes = Mapping[str, tuple[int, ...]]  # of the tensors that a source has, by their mmproj names


class Configs(NamedTuple):
    """A folder's settings: all of config.json, two of its sections, and the image processor's."""

    whole: Settings
    vision: Settings
    text: Settings
    processor: Settings


class Kernel(NamedTuple):
    """How a folder stores the weights that embed a patch."""

    axes: tuple[str, ...]  # in order, from "width", "frame", "channel", "row" and "column"
    is_flat: bool = False  # all axes but the first are stored as one


@dataclass(frozen=True, kw_only=True)
class TowerFamily:
    """One of llama.cpp's kinds of tower, and the Hugging Face models that convert to it.

    As for a decoder, a folder's settings are first translated to GGUF keys, and the spec is built
    from those. So a folder and the mmproj converted from it give the same tower.

    Attributes:
        projector: The value of `clip.projector_type`.
        model_types: Each `model_type` of config.json, with transformers' defaults for its
            `vision_config`.
        processor: The published model's settings for images, for those that a folder omits.
        keys: Computes the mmproj's keys, without their prefix.
        spec: Builds the tower's spec from those keys.
        modules: A folder's name for each module outside the layers, by its name in an mmproj. A
            tensor that is no module's weight or bias is listed whole.
        layer: A folder's name for a layer, with `{i}` for its number.
        layer_modules: As `modules`, within a layer.
        kernel: The layout of the patches' weights in a folder.
    """

    projector: str
    model_types: Mapping[str, Mapping[str, Any]]
    processor: Mapping[str, Any]
    keys: Callable[[Configs], dict[str, Any]]
    spec: Callable[[Settings, Shapes], TowerSpec]
    modules: Mapping[str, str]
    layer: str
    layer_modules: Mapping[str, str]
    kernel: Kernel


def shared_keys(configs: Configs, *, depth: str, heads: str, activation: str) -> dict[str, Any]:
    """The keys that every tower has. The keywords give this family's spellings in its config."""
    vision, processor = configs.vision, configs.processor
    if (function := vision.text(activation, _TANH_GELU[0])) not in _TANH_GELU:
        raise UnsupportedError(
            f"{vision.origin} asks for the activation {function!r:.60}; this tower runs with "
            f"{_TANH_GELU[0]!r} only."
        )
    is_rescaled = np.isclose(processor.number("rescale_factor", 1 / 255), 1 / 255)
    if not (
        is_rescaled and processor.flag("do_rescale", True) and processor.flag("do_resize", True)
    ):
        raise UnsupportedError(
            f"{processor.origin} changes do_resize, do_rescale or rescale_factor. q7x2 always "
            "resizes an image and divides its values by 255."
        )
    is_normalized = processor.flag("do_normalize")
    return {
        "projection_dim": configs.text.count("hidden_size"),
        "patch_size": vision.count("patch_size"),
        "embedding_length": vision.count("hidden_size"),
        "feed_forward_length": vision.count("intermediate_size"),
        "block_count": vision.count(depth),
        "attention.head_count": vision.count(heads),
        "image_mean": _by_channel(processor, "image_mean", False) if is_normalized else [0.0] * 3,
        "image_std": _by_channel(processor, "image_std", True) if is_normalized else [1.0] * 3,
        _RESAMPLE: processor.count("resample", least=0),
    }


def shared_fields(gguf: Settings) -> dict[str, Any]:
    """The fields of a `TowerSpec` that every family reads in the same way."""
    if (depth := gguf.count("block_count")) > _MAX_LAYERS:
        raise gguf.error(f"has {depth:,} layers, which is over the limit of {_MAX_LAYERS:,}")
    return {
        "patch_size": gguf.count("patch_size"),
        "layer_count": depth,
        "output_width": gguf.count("projection_dim"),
    }


def preparation(gguf: Settings, sizing: Sizing, usual_filter: int) -> Preparation:
    if (resample := gguf.count(_RESAMPLE, usual_filter, least=0)) > _LAST_FILTER:
        raise gguf.error(f"resamples images with filter {resample}, which Pillow lacks")
    return Preparation(
        sizing=sizing,
        resample=resample,
        mean=tuple(_by_channel(gguf, "image_mean", False)),
        deviation=tuple(_by_channel(gguf, "image_std", True)),
    )


def head_dim(gguf: Settings, multiple: int = 1) -> int:
    """The width of a head. Rotating pairs along two axes needs a `multiple` of four."""
    width, heads = gguf.count("embedding_length"), gguf.count("attention.head_count")
    if width % (heads * multiple):
        raise gguf.error(f"has a tower of width {width}, which does not divide into {heads} heads")
    return width // heads


def attention(gguf: Settings, **features: Any) -> Attention:
    heads = gguf.count("attention.head_count")
    return Attention(heads, heads, head_dim(gguf), causal=False, **features)


def layer(gguf: Settings, mixer: Attention, *, gated: bool = False, **features: Any) -> LayerSpec:
    dense = Dense(gguf.count("feed_forward_length"), "gelu", gated=gated)
    eps = gguf.number("attention.layer_norm_epsilon")
    return LayerSpec(gguf.count("embedding_length"), mixer, dense, norm_eps=eps, **features)


def _by_channel(settings: Settings, key: str, positive: bool) -> list[float]:
    """A number for each channel, from a list of them or from one for all."""
    return [settings.at(channel).number(key, positive=positive) for channel in range(CHANNELS)]
