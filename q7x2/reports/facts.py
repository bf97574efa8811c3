"""The facts in a model's report: its dimensions, its layers in words, and its KV cache's size.

They come from its spec. For a model that q7x2 cannot run, they are guessed from customary names.
"""

import re
import sys
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from itertools import groupby
from typing import Any

from q7x2.errors import ArgumentError
from q7x2.io.container import Container
from q7x2.io.display import counted, phrases
from q7x2.io.names import layer_of
from q7x2.models.spec import Dense, LayerSpec, ModelSpec, Routed, describe_pooling

_CACHE_DTYPES = ("float32", "bfloat16", "Q8_0", "Q4_0")
_GATES = {
    "silu": "SwiGLU",
    "gelu": "gated GELU",
    "exact_gelu": "gated exact GELU",
    "quick_gelu": "gated quick GELU",
    "clamped_silu": "clamped SwiGLU",
    "squared_relu": "gated squared ReLU",
}
# A report's field, its GGUF key, and its spellings in config.json.
_DIMENSIONS = (
    ("vocab_size", "vocab_size", ("vocab_size",)),
    ("context_length", "context_length", ("max_position_embeddings", "n_positions")),
    ("width", "embedding_length", ("hidden_size", "n_embd", "d_model")),
    ("layer_count", "block_count", ("num_hidden_layers", "n_layer", "num_layers")),
    ("head_count", "attention.head_count", ("num_attention_heads", "n_head", "num_heads")),
    ("kv_head_count", "attention.head_count_kv", ("num_key_value_heads",)),
    ("expert_count", "expert_count", ("num_local_experts", "num_experts", "n_routed_experts")),
    ("experts_per_token", "expert_used_count", ("num_experts_per_tok",)),
)
_ROLES = {
    "embedding": r"(.*\.)?(token_embd|embed_tokens|word_embeddings|wte|embed_in)\.weight",
    "final_norm": r"((.*\.)?(output_norm|ln_f|(language_)?model\.norm)|norm)\.weight",
    "head": r"((.*\.)?(lm_head|embed_out)|output)\.weight",
}
_FOREIGN_LAYER = re.compile(r"(?:^|\.)(?:layers?|h|blocks?)\.(\d{1,6})\.")


def spec_facts(spec: ModelSpec) -> dict[str, Any]:
    """The fields of a report that follow from the spec alone."""
    mixers = [layer.cached for layer in spec.layers]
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
        "attention": _by_layers(spec, _mixer),
        "feed_forward": _by_layers(spec, _feed_forward),
        "pooling": spec.pooling and describe_pooling(spec.pooling),
    }
    if spec.encoder is not None:
        encoder = phrases(
            spec.encoder.learned_positions and "learned positions",
            spec.encoder.token_types and counted(spec.encoder.token_types, "token type"),
            _encoder_norms(spec),
        )
        return facts | {"output_tied": None, "encoder": encoder}
    return facts | {
        "cache_bytes_per_token": _next_token_bytes(spec, 0),
        "cache_bytes_per_token_past_window": _next_token_bytes(spec, sys.maxsize),
        "state_bytes_per_sequence": cache_bytes(spec, 0, "float32"),
    }


def cache_bytes(spec: ModelSpec, tokens: int, storage: str) -> int:
    """The KV cache and the recurrent state of one sequence of `tokens`."""
    return sum(layer.cached.cache_bytes(tokens, storage) for layer in spec.layers)


def _encoder_norms(spec: ModelSpec) -> str:
    assert spec.encoder is not None
    layer = spec.layers[-1]
    kind = "LayerNorm" if layer.norm == "layer" else "RMS norm"
    side = "after" if layer.norms_after else "around" if layer.post_norms else "before"
    return f"{kind} {'after the embeddings and ' * spec.encoder.input_norm}{side} each branch"


def _next_token_bytes(spec: ModelSpec, held: int) -> dict[str, int]:
    """What one more token adds to a cache that has `held`, in each dtype that the model can use."""
    sizes = {}
    for storage in _CACHE_DTYPES:
        with suppress(ArgumentError):
            sizes[storage] = cache_bytes(spec, held + 1, storage) - cache_bytes(spec, held, storage)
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


def _mixer(layer: LayerSpec) -> str:
    return phrases(
        layer.mixer.describe(),
        layer.streams and f"on {layer.streams.describe()}",
        layer.ngrams and f"after {layer.ngrams.describe()}",
    )


def _feed_forward(layer: LayerSpec) -> str:
    parts = (layer.dense and _dense(layer.dense), layer.routed and _routed(layer.routed))
    return phrases(
        " beside ".join(part for part in parts if part) or "none",
        layer.side_width and f"then a per-layer input of width {layer.side_width:,}",
    )


def _kind(spec: Dense | Routed) -> str:
    kind = "clamped " * bool(spec.limit) + _GATES[spec.activation]
    return kind if spec.gated else kind.removeprefix("gated ").replace("SwiGLU", "SiLU")


def _dense(spec: Dense) -> str:
    return f"dense {_kind(spec)} of width {spec.width:,}"


def _routed(spec: Routed) -> str:
    experts = counted(spec.experts, f"routed {_kind(spec)} expert")
    shared = "gated shared" if spec.shared_gate else "shared"
    return phrases(
        f"{experts} of width {spec.width:,}",
        spec.latent_width and f"in a latent of {spec.latent_width:,}",
        f"{spec.chosen} per token",
        spec.groups > 1 and f"from the best {spec.chosen_groups} of {spec.groups} groups",
        spec.hashed_ids and "chosen by token id",
        spec.sigmoid and "sigmoid weights",
        spec.softplus and "weights by the root of a softplus",
        spec.score_bias and "a bias on the choice",
        spec.scale != 1 and f"scaled by {spec.scale:g}",
        spec.shared and f"a {shared} expert of width {spec.shared.width:,}",
    )


def guessed_facts(container: Container, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Any]:
    """The fields of a `ModelReport` that the settings or the tensors' names reveal."""
    metadata, roles = container.metadata, guessed_roles(shapes)
    embedding_shape = shapes.get(roles["embedding"] or "", ())
    layers = set(map(_layer_number, shapes)) - {None}
    facts: dict[str, Any] = dict(zip(("vocab_size", "width"), embedding_shape, strict=False))
    facts["layer_count"] = len(layers) or None
    if container.kind == "gguf":
        architecture = _first(metadata, str, "general.architecture")
        stated = {
            field: _first(metadata, int, f"{architecture}.{key}") for field, key, _ in _DIMENSIONS
        }
    else:
        architecture = _first(metadata, str, "model_type")
        metadata = metadata | (_first(metadata, dict, "text_config") or {})
        stated = {field: _first(metadata, int, *keys) for field, _, keys in _DIMENSIONS}
    facts |= {field: value for field, value in stated.items() if value is not None}
    tied = _first(metadata, bool, "tie_word_embeddings")
    if tied is None and roles["head"]:
        tied = False
    elif not (roles["head"] or roles["final_norm"]):  # an encoder has no head to tie
        tied = None
    return facts | roles | {"architecture": architecture, "output_tied": tied}


def guessed_roles(names: Collection[str]) -> dict[str, str | None]:
    """The names of the embedding, the final norm and the head, or None for each that is absent.

    Where several names match, the shortest is taken: a vision or audio tower's has a prefix.
    """
    return {
        role: min(filter(re.compile(pattern).fullmatch, names), key=len, default=None)
        for role, pattern in _ROLES.items()
    }


def _layer_number(name: str) -> int | None:
    """The layer in a GGUF name, a tower's (such as `v.` and then a layer) or a Hugging Face one."""
    if match := _FOREIGN_LAYER.search(name):
        return int(match[1])
    layer = layer_of(name)
    return layer_of(name.partition(".")[2]) if layer is None else layer


def _first(metadata: Mapping[str, Any], kind: type, *keys: str) -> Any:
    """The value of the first of `keys` that holds a `kind`, or None."""
    return next((metadata[key] for key in keys if type(metadata.get(key)) is kind), None)
