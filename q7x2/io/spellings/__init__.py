"""Other tools' spellings of a model, translated before the family tables see them.

The tables know one spelling of each kind of source: llama.cpp's for a GGUF, and that of
transformers' `...ForCausalLM` classes for a folder. `prefixes` finds the text model in a folder,
`encoders` does the same for BERT's relatives, `mlx` undoes the layout that MLX saves, and `ollama`
translates Ollama's GGUF files.
"""

from dataclasses import dataclass
from typing import Any

from q7x2.io.settings import Settings
from q7x2.io.spellings import encoders, mlx, ollama, prefixes
from q7x2.io.stored import Container
from q7x2.io.tensor import Tensor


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
    if container.kind == "gguf":
        respelled = ollama.tensors(container.metadata, tensors)
        beside = [name for name in respelled if prefixes.is_beside(name)]
        for name in beside:
            del respelled[name]
        own_names = {name: tensor.sources[0] for name, tensor in respelled.items()}
        return Standard(ollama.keys(container.metadata, tensors), respelled, own_names, beside, [])

    if (prefix := encoders.prefix_of(tensors)) is not None:
        config = Settings(container.metadata, f"{container.origin}/config.json")
        own_names, other_heads = encoders.split_names(tensors, prefix, config)
        renamed = {new: tensors[old] for new, old in own_names.items()}
        text = encoders.with_standard_positions(renamed, config)
        return Standard(container.metadata, text, own_names, other_heads, [])

    names = prefixes.text_model_names(tensors)
    own_names = mlx.with_standard_experts(names)
    text = mlx.with_standard_norms({new: tensors[old] for new, old in own_names.items()}, container)
    taken = set(own_names.values())
    others = [name for name in tensors if name not in taken]
    # Whatever a multimodal checkpoint holds outside its text model is a tower or a projector.
    is_multimodal = container.metadata.get("text_config") is not None
    beside = [name for name in others if is_multimodal or prefixes.is_beside(name)]
    strays = [name for name in others if not (is_multimodal or prefixes.is_beside(name))]
    return Standard(container.metadata, text, own_names, beside, strays)
