"""GGUF's names, and how a layer's number is written in them: `blk.3.ffn_up.weight`."""

import re
from collections.abc import Collection

EMBEDDING, HEAD = "token_embd.weight", "output.weight"
DENSE, FIRST_DENSE = "dense_", 2  # sentence-transformers' Dense modules are `dense_2`, `dense_3`
EXPERTS_SUFFIX = "_exps"
NGRAM_TABLE = "per_layer_token_embd.weight"  # in a model with `Ngrams`
BY_GROUP = "attn_output_a.weight"  # in a layer: a matrix for each group of heads
ROUTES = "ffn_gate_tid2eid.weight"  # in a layer: the experts of each token id
GGML = "tokenizer.ggml."  # the prefix of a vocabulary's keys
_IN_LAYER = re.compile(r"blk\.([0-9]{1,9})\.(.*)", re.DOTALL)


def in_layer(layer: int | str, name: str = "") -> str:
    """The full name of a layer's tensor or tap. Without `name`, the prefix `blk.N.`.

    `layer` may also be a placeholder, such as the `*` of a pattern.
    """
    return f"blk.{layer}.{name}"


def split_layer(name: str) -> tuple[int | None, str]:
    """The inverse of `in_layer`. A name outside the layers gives `(None, name)`."""
    match = _IN_LAYER.fullmatch(name)
    return (int(match[1]), match[2]) if match else (None, name)


def layer_of(name: str) -> int | None:
    """The number of the layer that `name` belongs to, or None."""
    return split_layer(name)[0]


def in_indexer(name: str) -> bool:
    """Whether a tensor is an indexer's. Its picks are discrete, so no gradient reaches it."""
    return split_layer(name)[1].startswith("indexer")


def in_draft_layers(names: Collection[str]) -> set[str]:
    """Those of `names` that are in a draft layer, which is known by its tensors under `nextn.`."""
    layers = {layer_of(name) for name in names if ".nextn." in name} - {None}
    return {name for name in names if layer_of(name) in layers}


def scale_name(weight: str) -> str:
    """The name of the tensor that multiplies a matrix's outputs."""
    return weight.removesuffix(".weight") + ".scale"
