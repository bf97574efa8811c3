"""The parts that the towers' tables share. Each table is a `Family`."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from q7x2.errors import UnsupportedError
from q7x2.io.settings import Settings
from q7x2.io.tensor import Tensor
from q7x2.models.mapping.family import Rule, ValueMap
from q7x2.models.spec import Attention, Dense, LayerSpec
from q7x2.models.vision.sizing import Sizing
from q7x2.models.vision.spec import CHANNELS, PATCHES, Preparation, TowerSpec

LANCZOS, BICUBIC = 1, 3  # Pillow's numbers for these filters
_LAST_FILTER = 5
_LARGEST = np.finfo(np.float32).max
FINITE = ValueMap(lambda limit: limit.clip(-_LARGEST, _LARGEST), lambda limit: limit)
_MAX_LAYERS = 1024
_RESAMPLE = "q7x2.vision.resample"
LAYER = "v.blk.{i}."
TABLE_SIDE = "q7x2.vision.position_count"
ROPE_BASE = "q7x2.vision.rope.freq_base"
OTHER_ROPE_BASE = {ROPE_BASE: "has a tower with another rope_theta than llama.cpp assumes"}
_TANH_GELU = ("gelu_pytorch_tanh", "gelu_new")


@dataclass(frozen=True, kw_only=True)
class TowerConfig(Settings):
    """A folder's `vision_config`, with all of config.json, its text's, and the processor's."""

    whole: Settings
    text_model: Settings
    processor: Settings


def module_rules(gguf: str, source: str, modules: Mapping[str, str]) -> list[Rule]:
    """Rules for the weights and biases of modules whose names follow these two prefixes."""
    return [Rule(f"{gguf}{name}.*", f"{source}{own}.*") for name, own in modules.items()]


def kernel_rules(source: str, axes: str, *, is_flat: bool = False) -> list[Rule]:
    """Rules for the weights that embed a patch: `[width, channel, row, column]` for each frame.

    `axes` names the source's, in order. If it `is_flat`, all but the first are stored as one.
    """
    stored = axes.split()

    def frame(number: int, kernel: Tensor, spec: TowerSpec) -> Tensor:
        sizes = {"frame": spec.frames, "width": spec.width, "channel": CHANNELS}
        sizes |= dict.fromkeys(("row", "column"), spec.patch_size)
        shape, by_frame = tuple(sizes[axis] for axis in stored), tuple(sizes.values())
        kernel = kernel.reshaped((shape[0], math.prod(shape[1:])) if is_flat else shape)
        order = [stored.index(axis) for axis in sizes if axis in stored]

        def read() -> np.ndarray:
            return kernel.floats().reshape(shape).transpose(order).reshape(by_frame)[number]

        return Tensor("F32", by_frame[1:], read, kernel.sources)

    names = f"{PATCHES}.weight", f"{PATCHES}.weight.1"
    frames = [Rule(x, f"{source}.weight", kernel=partial(frame, n)) for n, x in enumerate(names)]
    return [*frames, Rule(f"{PATCHES}.bias", f"{source}.bias")]


def rope_base(vision: TowerConfig, usual: float) -> float | None:
    """The value of `ROPE_BASE`, which is left out if it is the `usual` one of llama.cpp."""
    base = vision.section("rope_parameters").number("rope_theta", usual)
    return None if base == usual else base


def shared_keys(
    vision: TowerConfig, processor: Settings, depth: str, heads: str, activation: str
) -> dict[str, Any]:
    """The keys that every tower has. The strings are this family's spellings in its config."""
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
        "projection_dim": vision.text_model.count("hidden_size"),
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
