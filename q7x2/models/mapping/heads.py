"""Whether a folder's head is tied to its embedding.

config.json is not enough to tell: merging a fine-tune that trained its head leaves it saying tied.
"""

from collections.abc import Mapping

import numpy as np

from q7x2.io.container import Container, StoredTensor
from q7x2.io.settings import Settings
from q7x2.io.tensor import Tensor
from q7x2.models.mapping.family import Rule

_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"
_VALUES_AT_A_TIME = 1 << 20

# Safetensors stores a tied matrix once, and some tools keep the head's name for it.
HEAD_AS_EMBEDDING = Rule("token_embd.weight", _HEAD)


def is_tied(
    config: Settings, tensors: Mapping[str, Tensor], container: Container, *, needs_head: bool
) -> bool:
    """As in transformers, a stored head is used unless it equals the embedding.

    An embedder needs no head. Saved without one, it counts as tied, as it does in llama.cpp.
    """
    embedding, head = tensors.get(_EMBEDDING), tensors.get(_HEAD)
    if head is None and not needs_head:
        return True
    if not config.flag("tie_word_embeddings", head is None):
        return False
    if embedding is None or head is None:
        return True
    # A quantized matrix is several stored tensors, such as codes and scales.
    ours, theirs = ([container.tensors[name] for name in t.sources] for t in (embedding, head))
    return len(ours) == len(theirs) and all(map(_are_equal, ours, theirs))


def _are_equal(first: StoredTensor, second: StoredTensor) -> bool:
    """Compares a piece at a time, so that matrices which differ are hardly read."""
    if first.shape != second.shape:
        return False
    left, right = first.sample(), second.sample()
    for start in range(0, len(left), _VALUES_AT_A_TIME):
        pieces = [values[start : start + _VALUES_AT_A_TIME] for values in (left, right)]
        if first.format != second.format:
            pieces = [piece.astype(np.float32) for piece in pieces]
        if pieces[0].tobytes() != pieces[1].tobytes():
            return False
    return True
