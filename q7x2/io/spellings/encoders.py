"""BERT and its relatives, which transformers saves under other names for each task.

The standard names are those of `BertModel`, such as `encoder.layer.0.output.dense.weight`, with
`pooler.dense` and `classifier` for a model that scores whole texts.
"""

import re
from collections.abc import Collection

from q7x2.io.settings import Settings
from q7x2.io.tensor import Tensor

_EMBEDDING = "embeddings.word_embeddings.weight"
_POSITIONS = "embeddings.position_embeddings.weight"
_RENAMED = {
    r"LayerNorm\.gamma$": "LayerNorm.weight",  # from TensorFlow
    r"LayerNorm\.beta$": "LayerNorm.bias",
    r"^classifier\.dense\.": "pooler.dense.",  # RoBERTa's head is a pooler and a classifier
    r"^classifier\.out_proj\.": "classifier.",
}
_OTHER_HEADS = ("cls.", "lm_head.", "qa_outputs.", "classifier.")
ROBERTAS = ("roberta", "xlm-roberta", "camembert")


def prefix_of(names: Collection[str]) -> str | None:
    """What comes before the encoder's names, such as `bert.`. None if there is no encoder."""
    if any("embed_tokens." in name for name in names):  # a decoder, with an encoder in a tower
        return None
    found = (name.removesuffix(_EMBEDDING) for name in names if name.endswith(_EMBEDDING))
    return min(found, key=len, default=None)


def scores_texts(config: Settings) -> bool:
    """Whether the model's classifier takes whole texts, as a reranker's does, and not tokens."""
    classes = config.items("architectures", [])
    return any(str(name).endswith("ForSequenceClassification") for name in classes)


def split_names(
    names: Collection[str], prefix: str, config: Settings
) -> tuple[dict[str, str], list[str]]:
    """The checkpoint's names by their standard ones, and those of heads for other tasks."""
    own_names, other_heads = {}, []
    for name in names:
        is_classifier = name.startswith("classifier.") and scores_texts(config)
        if name.startswith(_OTHER_HEADS) and not is_classifier:
            other_heads.append(name)
            continue
        standard = name.removeprefix(prefix)
        for pattern, replacement in _RENAMED.items():
            standard = re.sub(pattern, replacement, standard)
        own_names[name if standard in own_names else standard] = name
    return own_names, other_heads


def first_position(config: Settings) -> int:
    """The row of a text's first token in the table of positions. RoBERTa's follows its padding."""
    is_roberta = config.text("model_type", "") in ROBERTAS
    return config.count("pad_token_id", 1, least=0) + 1 if is_roberta else 0


def with_standard_positions(tensors: dict[str, Tensor], config: Settings) -> dict[str, Tensor]:
    """The tensors, with a table of positions that starts at the first token's, as in GGUF."""
    table, first = tensors.get(_POSITIONS), first_position(config)
    if table is None or not table.shape or not first:
        return tensors
    shape = (table.shape[0] - first, *table.shape[1:])
    rest = Tensor("F32", shape, lambda: table.floats()[first:].astype("float32"), table.sources)
    return tensors | {_POSITIONS: rest}
