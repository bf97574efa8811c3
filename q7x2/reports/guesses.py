"""Guessing the facts about a model that q7x2 cannot run, from customary key and tensor names."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from q7x2.io.container import Container
from q7x2.io.names import layer_of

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
