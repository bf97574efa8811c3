"""Other tools' names and layouts for a model, translated before the family tables see them.

The tables know one spelling of each kind of source: llama.cpp's for a GGUF (see `ollama`), that of
transformers' `...ForCausalLM` classes for a decoder's folder, and `BertModel`'s for an encoder's.
"""

import re
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from q7x2.io import ollama
from q7x2.io.container import Container
from q7x2.io.gguf import rotations
from q7x2.io.names import BY_GROUP
from q7x2.io.settings import Settings
from q7x2.io.tensor import Tensor

_MODEL, _HEAD, SCORE = "model.", "lm_head.", "score."
_BARE_HEAD = "head.weight"  # DeepSeek V4's
# A path of modules with no number in it, which therefore does not lead into a layer.
_PATH = r"(?:[A-Za-z_]\w*\.)*?"
_IN_LAYERS = re.compile(rf"({_PATH})layers\.\d+\.")
_IN_HEAD = re.compile(rf"({_PATH})lm_head\.")
# Vision and audio towers, their projectors, and draft layers for speculative decoding.
_BESIDE = re.compile(
    rf"{_PATH}(vis(ion|ual)|audio|multi_?modal|embed_(vision|audio)|mm_projector|mtp)"
    r"|(v|a|mm)\."  # in a GGUF
)

ROBERTAS = ("roberta", "xlm-roberta", "camembert")
_EMBEDDING = re.compile(r"(.*)embeddings\.(word|tok)_embeddings\.weight")
_POSITIONS = "embeddings.position_embeddings.weight"
_RENAMED = {
    r"LayerNorm\.gamma$": "LayerNorm.weight",  # from TensorFlow
    r"LayerNorm\.beta$": "LayerNorm.bias",
    r"^classifier\.dense\.": "pooler.dense.",  # RoBERTa's head is a pooler and a classifier
    r"^classifier\.out_proj\.": "classifier.",
}
_CLASSIFIER = ("classifier.", "head.")  # the second is ModernBERT's pooler
_OTHER_HEADS = ("cls.", "lm_head.", "decoder.", "qa_outputs.", *_CLASSIFIER)

# MLX stacks the experts of each projection. The standard name for that is `mlp.experts.up_proj`.
_EXPERTS = re.compile(r"\b((mlp|block_sparse_moe)\.switch_mlp|experts\.switch_glu)\.")
_HYBRID_QWEN = ("qwen3_next", "qwen3_5")


@dataclass(frozen=True)
class Standard:
    """A source in the spelling that the family tables know.

    Attributes:
        metadata: A GGUF's keys, or a folder's config.json.
        tensors: Those that may belong to the text model, by their standard names.
        own_names: The source's name for each of `tensors`.
        beside: The source's names for the parts around the text model, such as a vision tower.
        strays: Its names for tensors that are neither.
    """

    metadata: dict[str, Any]
    tensors: dict[str, Tensor]
    own_names: dict[str, str]
    beside: list[str]
    strays: list[str]


def standardized(container: Container, tensors: dict[str, Tensor]) -> Standard:
    """`tensors` are the container's, with each quantized module as one. No value is read."""
    tensors = rotations.as_meant(container, tensors)
    if container.kind == "gguf":
        respelled = gguf_tensors(container.metadata, tensors)
        beside = [name for name in respelled if is_beside(name)]
        text = {name: tensor for name, tensor in respelled.items() if not is_beside(name)}
        own_names = {name: tensor.sources[0] for name, tensor in text.items()}
        return Standard(ollama.keys(container.metadata, tensors), text, own_names, beside, [])

    if (prefix := _encoder_prefix(tensors)) is not None:
        config = Settings(container.metadata, f"{container.origin}/config.json")
        own_names, other_heads = split_encoder_names(tensors, prefix, config)
        renamed = {new: tensors[old] for new, old in own_names.items()}
        text = _with_standard_positions(renamed, config)
        return Standard(container.metadata, text, own_names, other_heads, [])

    own_names = _with_standard_experts(text_model_names(tensors))
    if is_sequence_classifier(Settings(container.metadata, f"{container.origin}/config.json")):
        own_names |= {name: name for name in tensors if name.startswith(SCORE)}
    text = {new: tensors[old] for new, old in own_names.items()}
    if has_shifted_norms(text, container):
        text = _with_standard_norms(text)
    taken = set(own_names.values())
    others = [name for name in tensors if name not in taken]
    # Whatever a multimodal checkpoint holds outside its text model is a tower or a projector.
    is_multimodal = container.metadata.get("text_config") is not None
    beside = [name for name in others if is_multimodal or is_beside(name)]
    strays = [name for name in others if not (is_multimodal or is_beside(name))]
    return Standard(container.metadata, text, own_names, beside, strays)


def gguf_tensors(metadata: Mapping[str, Any], tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """A GGUF's tensors under llama.cpp's names, and in the shapes that it multiplies by.

    A file holds DeepSeek V4's matrices for the groups of heads as one, which the writer restores.
    """
    groups = metadata.get(f"{metadata.get('general.architecture')}.attention.output_group_count")

    def by_group(name: str, tensor: Tensor) -> Tensor:
        is_joined = name.endswith(BY_GROUP) and len(tensor.shape) == 2
        if not (is_joined and isinstance(groups, int) and groups > 0) or tensor.shape[0] % groups:
            return tensor
        rows = groups, tensor.shape[0] // groups
        shape = *rows, tensor.shape[1]
        return Tensor.from_blocks(
            tensor.format, shape, lambda: tensor.blocks().reshape(*rows, -1), tensor.sources
        )

    return {name: by_group(name, each) for name, each in ollama.tensors(metadata, tensors).items()}


def is_beside(name: str) -> bool:
    """Whether the tensor belongs to a tower or a draft model."""
    return bool(_BESIDE.match(name))


def text_model_names(names: Collection[str]) -> dict[str, str]:
    """The checkpoint's name for each tensor of the text model, by its standard name.

    transformers names a tensor by its path through the class that saved it. So the first layer may
    be `model.layers.0`, `layers.0`, `model.text_model.layers.0` or `language_model.model.layers.0`.
    """
    candidates = [name for name in names if not is_beside(name)]
    model = _commonest(_IN_LAYERS, candidates, _MODEL)
    head = _commonest(_IN_HEAD, candidates, "") + _HEAD
    found = {}
    for name in candidates:
        if name.startswith(head):
            found[_HEAD + name.removeprefix(head)] = name
        elif name == _BARE_HEAD:
            found[f"{_HEAD}weight"] = name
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


def _encoder_prefix(names: Collection[str]) -> str | None:
    """What comes before the encoder's names, such as `bert.`. None if there is no encoder."""
    if any("embed_tokens." in name for name in names):  # a decoder, with an encoder in a tower
        return None
    found = (match[1] for match in map(_EMBEDDING.fullmatch, names) if match)
    return min(found, key=len, default=None)


def is_sequence_classifier(config: Settings) -> bool:
    """Whether the model classifies whole sequences, as a reranker does, and not tokens."""
    classes = config.items("architectures", [])
    return any(str(name).endswith("ForSequenceClassification") for name in classes)


def split_encoder_names(
    names: Collection[str], prefix: str, config: Settings
) -> tuple[dict[str, str], list[str]]:
    """An encoder's names by `BertModel`'s, and the names of its heads for other tasks.

    The head of a sequence classifier becomes `pooler.dense` and `classifier`.
    """
    own_names, other_heads = {}, []
    for name in names:
        is_classifier = name.startswith(_CLASSIFIER) and is_sequence_classifier(config)
        if name.startswith(_OTHER_HEADS) and not is_classifier:
            other_heads.append(name)
            continue
        standard = name.removeprefix(prefix)
        for pattern, replacement in _RENAMED.items():
            standard = re.sub(pattern, replacement, standard)
        own_names[name if standard in own_names else standard] = name
    return own_names, other_heads


def first_position(config: Settings) -> int:
    """The row of the first token's position embedding. RoBERTa's follows its padding."""
    is_roberta = config.text("model_type", "") in ROBERTAS
    return config.count("pad_token_id", 1, least=0) + 1 if is_roberta else 0


def _with_standard_positions(tensors: dict[str, Tensor], config: Settings) -> dict[str, Tensor]:
    """The tensors, with position embeddings that start at the first token's, as in GGUF."""
    table, first = tensors.get(_POSITIONS), first_position(config)
    if table is None or not table.shape or not first:
        return tensors
    shape = (table.shape[0] - first, *table.shape[1:])
    rest = Tensor("F32", shape, lambda: table.floats()[first:].astype("float32"), table.sources)
    return tensors | {_POSITIONS: rest}


def _with_standard_experts(names: Mapping[str, str]) -> dict[str, str]:
    """`names` with the keys of MLX's experts renamed, unless the new name is taken."""
    renamed = {name: _EXPERTS.sub("mlp.experts.", name) for name in names}
    return {old if new in names else new: names[old] for old, new in renamed.items()}


def has_shifted_norms(tensors: Mapping[str, Tensor], container: Container) -> bool:
    """MLX shifts the norms when it turns the convolution from `[C, 1, K]` to `[C, K, 1]`.

    The header's `format` counts only where there is no such shape, as scripts lose or keep it.
    """
    for name, tensor in tensors.items():
        if name.endswith("linear_attn.conv1d.weight") and len(tensor.shape) == 3:
            return tensor.shape[1] > 1
    is_hybrid = str(container.metadata.get("model_type")).startswith(_HYBRID_QWEN)
    return is_hybrid and container.file_metadata.get("format") == "mlx"


def _with_standard_norms(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """The norms of Qwen3-Next and Qwen3.5 as offsets from one, which MLX has added to them."""

    def minus_one(norm: Tensor) -> Tensor:
        return Tensor("F32", norm.shape, lambda: norm.floats().astype("float32") - 1, norm.sources)

    norms = (n for n in tensors if n.endswith("norm.weight") and ".linear_attn." not in n)
    return tensors | {name: minus_one(tensors[name]) for name in norms}
