"""Finding the text model among a checkpoint's tensors, wherever it is nested.

transformers names a tensor by its path through the class that saved it. So the first layer may be
`model.layers.0`, `layers.0`, `model.text_model.layers.0` or `language_model.model.layers.0`.
"""

import re
from collections import Counter
from collections.abc import Collection

_MODEL, _HEAD = "model.", "lm_head."
# A path of modules with no number in it, which therefore does not lead into a layer.
_PATH = r"(?:[A-Za-z_]\w*\.)*?"
_IN_LAYERS = re.compile(rf"({_PATH})layers\.\d+\.")
_IN_HEAD = re.compile(rf"({_PATH})lm_head\.")
# Vision and audio towers, their projectors, and draft layers for speculative decoding.
_BESIDE = re.compile(
    rf"{_PATH}(vis(ion|ual)|audio|multi_?modal|embed_(vision|audio)|mm_projector|mtp)"
    r"|(v|a|mm)\."  # in a GGUF
)


def is_beside(name: str) -> bool:
    """Whether the tensor belongs to a tower or a draft model."""
    return bool(_BESIDE.match(name))


def text_model_names(names: Collection[str]) -> dict[str, str]:
    """The checkpoint's name for each tensor of the text model, by its standard name."""
    candidates = [name for name in names if not is_beside(name)]
    model = _commonest(_IN_LAYERS, candidates, _MODEL)
    head = _commonest(_IN_HEAD, candidates, "") + _HEAD
    found = {}
    for name in candidates:
        if name.startswith(head):
            found[_HEAD + name.removeprefix(head)] = name
        elif name.startswith(model):
            found[_MODEL + name.removeprefix(model)] = name
    return found


def _commonest(pattern: re.Pattern[str], names: list[str], usual: str) -> str:
    """The prefix that `pattern` finds before most names. `usual` wins a tie.

    A second model is passed over if it has no embedding, as a connector with layers has none.
    """
    counts = Counter(match[1] for match in map(pattern.match, names) if match)
    embedded = {name.partition("embed_tokens.")[0] for name in names if "embed_tokens." in name}
    return max(counts, key=lambda p: (p in embedded, counts[p], p == usual), default=usual)
