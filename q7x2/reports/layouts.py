"""The part of a model's report that comes from its spec: its layers in words, and cache sizes."""

import sys
from collections.abc import Callable
from contextlib import suppress
from itertools import groupby
from typing import Any

from q7x2.errors import ArgumentError
from q7x2.io.display import counted, phrases
from q7x2.models.mixer_specs import MixerSpec
from q7x2.models.spec import Dense, Encoder, LayerSpec, ModelSpec, Routed, describe_pooling

_CACHE_DTYPES = ("float32", "bfloat16", "Q8_0", "Q4_0")
_GATES = {
    "silu": "SwiGLU",
    "gelu": "gated GELU",
    "exact_gelu": "gated exact GELU",
    "quick_gelu": "gated quick GELU",
    "clamped_silu": "clamped SwiGLU",
}


def spec_facts(spec: ModelSpec) -> dict[str, Any]:
    """The fields of a report that follow from the spec alone."""
    mixers = [layer.mixer for layer in spec.layers]
    heads, kv_heads = zip(*(mixer.head_counts for mixer in mixers), strict=True)
    routed = [layer.routed for layer in spec.layers if layer.routed]
    facts = {
        "architecture": spec.architecture,
        "vocab_size": spec.vocab_size,
        "context_length": spec.context_length,
        "width": spec.width,
        "layer_count": len(spec.layers),
        "head_count": max(heads),
        "kv_head_count": max(kv_heads),
        "expert_count": max((part.experts for part in routed), default=0),
        "experts_per_token": max((part.chosen for part in routed), default=0),
        "output_tied": spec.tied,
        "attention": _by_layers(spec, lambda layer: layer.mixer.describe()),
        "feed_forward": _by_layers(spec, _feed_forward),
        "pooling": spec.pooling and describe_pooling(spec.pooling),
    }
    if spec.encoder is not None:
        return facts | {"output_tied": None, "encoder": _encoder(spec.encoder)}
    return facts | {
        "cache_bytes_per_token": _next_token_bytes(mixers, 0),
        "cache_bytes_per_token_past_window": _next_token_bytes(mixers, sys.maxsize),
        "state_bytes_per_sequence": sum(mixer.cache_bytes(0, "float32") for mixer in mixers),
    }


def _encoder(spec: Encoder) -> str:
    return phrases(
        spec.learned_positions and "learned positions",
        spec.token_types and counted(spec.token_types, "token type"),
        "LayerNorm after the embeddings and after each branch",
    )


def _next_token_bytes(mixers: list[MixerSpec], held: int) -> dict[str, int]:
    """What one more token adds to a cache that has `held`, in each dtype that the model can use."""
    sizes = {}
    for storage in _CACHE_DTYPES:
        with suppress(ArgumentError):
            sizes[storage] = sum(
                mixer.cache_bytes(held + 1, storage) - mixer.cache_bytes(held, storage)
                for mixer in mixers
            )
    return sizes


def _by_layers(spec: ModelSpec, words: Callable[[LayerSpec], str]) -> list[str]:
    """A line for each distinct description that `words` gives, with the layers that have it."""
    alike: dict[str, list[int]] = {}
    for number, layer in enumerate(spec.layers):
        alike.setdefault(words(layer), []).append(number)
    if len(alike) == 1:
        return list(alike)
    return [
        f"{'layers' if len(numbers) > 1 else 'layer'} {_ranges(numbers)}: {layout}"
        for layout, numbers in alike.items()
    ]


def _ranges(numbers: list[int]) -> str:
    """Ascending numbers as text, such as "0-2, 5"."""
    groups = groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])
    runs = ([number for _, number in group] for _, group in groups)
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def _feed_forward(layer: LayerSpec) -> str:
    parts = (layer.dense and _dense(layer.dense), layer.routed and _routed(layer.routed))
    return phrases(
        " beside ".join(part for part in parts if part),
        layer.side_width and f"then a per-layer input of width {layer.side_width:,}",
    )


def _dense(spec: Dense) -> str:
    kind = _GATES[spec.activation]
    if not spec.gated:
        kind = kind.removeprefix("gated ").replace("SwiGLU", "SiLU")
    return f"dense {kind} of width {spec.width:,}"


def _routed(spec: Routed) -> str:
    experts = counted(spec.experts, f"routed {_GATES[spec.activation]} expert")
    shared = "gated shared" if spec.shared_gate else "shared"
    return phrases(
        f"{experts} of width {spec.width:,}",
        f"{spec.chosen} per token",
        spec.groups > 1 and f"from the best {spec.chosen_groups} of {spec.groups} groups",
        spec.sigmoid and "sigmoid weights",
        spec.score_bias and "a bias on the choice",
        spec.scale != 1 and f"scaled by {spec.scale:g}",
        spec.shared and f"a {shared} expert of width {spec.shared.width:,}",
    )
