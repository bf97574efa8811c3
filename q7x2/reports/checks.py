"""What would stop llama.cpp from using a model's files, besides faults in their values."""

from collections.abc import Iterator, Mapping
from typing import Any

import gguf

from q7x2 import tokenizer
from q7x2.arguments import suggestion
from q7x2.errors import Error, SourceError, UnsupportedError
from q7x2.io import ollama
from q7x2.io.checkpoint import Checkpoint
from q7x2.io.container import Container, MappedFile
from q7x2.io.gguf.layout import alignment_of, padded
from q7x2.io.gguf.reader import plain_value
from q7x2.io.names import EMBEDDING, layer_of
from q7x2.io.sources import is_mmproj, is_peft
from q7x2.io.spellings import is_beside
from q7x2.lora.gguf_file import read_gguf_adapter
from q7x2.models.families import FAMILIES
from q7x2.reports.key_checks import chat_faults, rendering_faults, type_faults, vocabulary_faults
from q7x2.reports.model_report import ModelReport
from q7x2.source import Source

_MAX_NAME_BYTES, _MAX_AXES = 63, 4  # ggml's limits


def faults_of(source: Source, report: ModelReport) -> list[str]:
    """A sentence for each. A folder is judged as the GGUF that it would convert to."""
    container = source.container
    of_tensors = [*(f"Tensor {name!r} is missing." for name in report.missing), *report.problems]
    if container.kind != "gguf":
        return of_tensors + _folder_faults(container, report)
    faults = [*_layout_faults(container), *header_faults(source)]
    if is_mmproj(container):
        return faults + of_tensors
    if not any(type_faults(container.typed_metadata)):
        faults += chat_faults(container.metadata)
    return faults


def _layout_faults(container: Container) -> Iterator[str]:
    """What the format allows, and q7x2 reads, but ggml does not."""
    alignment = alignment_of(container.metadata)
    if alignment & (alignment - 1):
        yield f"general.alignment is {alignment}, but llama.cpp needs a power of two."
    if any(tensor.big_endian for tensor in container.tensors.values()):
        yield "The file is big-endian, so llama.cpp reads it only on a big-endian machine."
    ends: dict[MappedFile, int] = {}
    for name, tensor in container.tensors.items():
        if len(name.encode(errors="replace")) > _MAX_NAME_BYTES or len(tensor.shape) > _MAX_AXES:
            yield f"Tensor {name!r:.200} has a longer name, or more axes, than llama.cpp takes."
        if ends.get(tensor.file, tensor.offset) != tensor.offset:
            yield f"Tensor {name!r:.200} does not follow the one before it, as llama.cpp needs."
            return
        ends[tensor.file] = tensor.offset + padded(tensor.nbytes, alignment)


def _folder_faults(container: Container, report: ModelReport) -> list[str]:
    if container.folder is None or is_peft(container) or not (report.ready and report.vocab_size):
        return []
    try:
        typed = tokenizer.to_gguf(container.folder, report.vocab_size, [])
    except Error as error:
        return [str(error)]
    keys = {key: plain_value(value) for key, value in typed.items()}
    return [*rendering_faults(keys), *chat_faults(keys)]


_ARCHITECTURES = {
    *gguf.MODEL_ARCH_NAMES.values(),
    *(family.architecture for family in FAMILIES if family.is_in_llama_cpp),
}
_REQUIRED = ("context_length", "embedding_length", "block_count")


def header_faults(source: Source) -> list[str]:
    """What would stop llama.cpp from using a GGUF model or adapter, written or not."""
    container, keys = source.container, source.container.metadata
    if wrong_types := list(type_faults(container.typed_metadata)):
        return wrong_types  # the other checks rely on the types
    if is_mmproj(container):
        return []
    faults = list(_architecture_faults(keys))
    try:
        if keys.get("general.type") == "adapter":
            read_gguf_adapter(container)
            return faults
        embedding = source.checkpoint.tensors.get(EMBEDDING)
        rows = embedding.shape[0] if embedding and embedding.shape else None
        faults += [*vocabulary_faults(keys, rows), *rendering_faults(keys)]
        faults += _spelling_faults(source.checkpoint)
        faults += _tensor_faults(source)
    except Error as error:
        faults.append(str(error))
    return faults


def _architecture_faults(keys: Mapping[str, Any]) -> Iterator[str]:
    if (name := keys.get("general.architecture")) is None:
        yield "general.architecture is missing."
    elif name not in _ARCHITECTURES:
        hint = suggestion(name, _ARCHITECTURES)
        yield f"llama.cpp has no architecture {name!r:.60}, as far as the gguf package knows.{hint}"


def _spelling_faults(checkpoint: Checkpoint) -> Iterator[str]:
    """Ollama's own files load in q7x2, but not as they are in llama.cpp."""
    keys, tensors = checkpoint.container.metadata, checkpoint.tensors
    if ollama.keys(keys, tensors) != keys or ollama.tensors(keys, tensors).keys() != tensors.keys():
        yield "Its keys or tensors are as Ollama spells them. Convert it with the recipe COPY."
    if "token_embd.weight" in tensors and (beside := list(filter(is_beside, tensors))):
        yield f"Tensor {beside[0]!r:.200} belongs to a tower, which llama.cpp needs in an mmproj."


def _tensor_faults(source: Source) -> Iterator[str]:
    """Missing, misshapen and unexpected tensors, as far as q7x2 knows the architecture."""
    try:
        bindings = source.bindings
    except UnsupportedError:
        yield from _layer_faults(source.checkpoint)
        return
    except SourceError as error:
        yield str(error)
        return
    yield from bindings.faults
    for name in bindings.foreign_biases:
        yield f"llama.cpp refuses a {bindings.family.architecture} model that has {name!r}."


def _layer_faults(checkpoint: Checkpoint) -> Iterator[str]:
    """What shows in a model of any architecture."""
    keys = checkpoint.container.metadata
    architecture = keys.get("general.architecture")
    required = [f"{architecture}.{name}" for name in _REQUIRED]
    yield from (f"The key {key:.100} is missing." for key in required if key not in keys)
    layers = {layer for layer in map(layer_of, checkpoint.tensors) if layer is not None}
    count = keys.get(required[-1])
    if layers and isinstance(count, int) and max(layers) >= count:
        yield f"{required[-1]:.100} is {count}, but there are tensors of layer {max(layers)}."
