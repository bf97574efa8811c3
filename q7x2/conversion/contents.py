"""A source as GGUF metadata and tensors. No weight is read yet."""

import re
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from q7x2 import tokenizer
from q7x2.conversion.metadata import general_keys
from q7x2.errors import Error, Notes, SourceError, UnsupportedError, warn
from q7x2.io.checkpoint import Checkpoint, gguf_keys
from q7x2.io.gguf.imatrix_file import is_imatrix
from q7x2.io.gguf.reader import plain_value
from q7x2.io.spellings import mlx, ollama, standardized
from q7x2.io.spellings.prefixes import is_beside
from q7x2.io.stored import Container
from q7x2.io.tensor import Tensor
from q7x2.models.mapping import drafts, pooling
from q7x2.models.mapping.bindings import Bindings, bind
from q7x2.models.vision.bindings import has_tower

# The endings of the files beside the weights that a conversion reads.
_SIDE_PLACES = ("*", "additional_chat_templates/*", "*_Pooling/*")
_SIDE_FILES = (".json", ".jinja", ".model", "merges.txt", "vocab.txt", "README.md")
# llama.cpp refuses a model with "phi3" or "phi-3" in its name unless it has these tokens.
_PHI3_TOKENS = frozenset({"<unk>", "<s>", "</s>", "<|endoftext|>"})
_KEEP_TOWER = " To write the vision tower too, pass --mmproj OUT (mmproj= in Python)."


@dataclass(frozen=True)
class Contents:
    """What a GGUF of the source holds. The tensors can be read while its checkpoint is open.

    Attributes:
        metadata: With GGUF's types, ready to be written.
        settings: The model's keys as plain Python values, for choosing formats.
        inputs: The source's files, which no output may replace.
        is_folder: The source is a Hugging Face folder, not a GGUF.
        unmerged: The tensors that an adapter has changed, as they were before.
    """

    metadata: dict[str, Any]
    settings: dict[str, Any]
    tensors: dict[str, Tensor]
    inputs: tuple[Path, ...]
    is_folder: bool
    unmerged: dict[str, Tensor] = field(default_factory=dict)


def read_contents(checkpoint: Checkpoint, in_mmproj: Collection[str] = ()) -> Contents:
    """A GGUF may be of any architecture. A folder is translated to GGUF's names.

    `in_mmproj` names the source's tensors that go into that file, and so are not lost.
    """
    container = checkpoint.container
    if container.folder is None:
        if is_imatrix(container.metadata) or not container.tensors:
            raise SourceError(f"{checkpoint.origin} holds no weights. Give a model as the source.")
        return _gguf_contents(checkpoint)

    bindings = bind(checkpoint)
    bindings.check_complete()
    for key, problem in bindings.family.unwritable.items():
        if key in bindings.metadata:
            raise UnsupportedError(f"{bindings.origin} {problem}. Run it from its folder.")
    bindings = _with_drafts(bindings, checkpoint)
    tensors = _without_foreign_biases(bindings)
    metadata = (
        {"general.architecture": bindings.family.architecture}
        | general_keys(container.folder, tensors)
        | bindings.metadata
        | tokenizer.to_gguf(container.folder, bindings.spec.vocab_size, notes := Notes())
    )
    warn(*notes)
    if not _PHI3_TOKENS.issubset(metadata["tokenizer.ggml.tokens"]):
        metadata["general.name"] = re.sub("(?i)(phi)-?3", r"\1 3", metadata["general.name"])
    _warn_of_losses(bindings)
    bindings.warn_of_skipped(
        in_mmproj, _KEEP_TOWER if has_tower(container) and not in_mmproj else ""
    )
    return Contents(metadata, bindings.metadata, tensors, source_files(container), is_folder=True)


def in_newer_layout(
    contents: Contents, checkpoint: Checkpoint, wanted: Collection[str] | None
) -> Contents:
    """An older GGUF's contents, with its joined matrices split as they are when q7x2 runs it.

    Calibration and q7x2's importance matrices know them only by those names. With `wanted`, the
    contents change only if that gives them one of these tensors.
    """
    if contents.is_folder or (wanted is not None and set(wanted) <= contents.tensors.keys()):
        return contents
    try:
        bindings = bind(checkpoint)
    except Error:  # a GGUF that q7x2 cannot run may still be converted
        return contents
    new = {name: each for name, each in bindings.tensors.items() if name not in contents.tensors}
    if not new or (wanted is not None and new.keys().isdisjoint(wanted)):
        return contents
    joined = {source for tensor in new.values() for source in tensor.sources}
    kept = {name: tensor for name, tensor in contents.tensors.items() if name not in joined}
    changes = bindings.family.newer_gguf_keys(bindings.spec)
    keys = {bindings.settings.full_name(key): value for key, value in changes.items()}
    metadata, settings = contents.metadata | keys, contents.settings | keys
    return replace(contents, metadata=metadata, settings=settings, tensors=kept | new)


def as_checkpoint(
    contents: Contents, source: Checkpoint, tokenizer_folder: Path | None = None
) -> Checkpoint:
    """The contents as a GGUF that is not written, which binds and runs like one that is.

    Its origin is where its tokenizer can be loaded from: the source's, or the given folder.
    """
    keys = {key: plain_value(value) for key, value in contents.metadata.items()}
    container = replace(
        source.container, kind="gguf", metadata=keys, typed_metadata=contents.metadata, folder=None
    )
    checkpoint = Checkpoint(container)
    checkpoint.origin, checkpoint.tensors = str(tokenizer_folder or source.origin), contents.tensors
    return checkpoint


def source_files(container: Container) -> tuple[Path, ...]:
    """The weights, and the settings, tokenizer and model card beside them."""
    if container.folder is None:
        return container.files
    beside = [path for pattern in _SIDE_PLACES for path in container.folder.glob(pattern)]
    return (*container.files, *sorted(path for path in beside if path.name.endswith(_SIDE_FILES)))


def only_describes(path: Path) -> bool:
    """Whether one of `source_files` is a card, a template or sampling defaults."""
    descriptions = ("README.md", "chat_template.json", "generation_config.json")
    return path.suffix == ".jinja" or path.name in descriptions


def _gguf_contents(checkpoint: Checkpoint) -> Contents:
    """Every key and tensor, with those that Ollama spells in its own way as llama.cpp does."""
    container = checkpoint.container
    metadata = ollama.keys(container.typed_metadata, container.tensors)
    tensors = ollama.tensors(container.metadata, checkpoint.tensors)
    if "token_embd.weight" in tensors and (beside := list(filter(is_beside, tensors))):
        warn(
            f"{len(beside)} tensors, such as {beside[0]!r}, belong to a tower or a draft model. "
            "They are kept: Ollama loads such a file, but llama.cpp does not."
        )
    return Contents(metadata, gguf_keys(container), tensors, container.files, is_folder=False)


def _with_drafts(bindings: Bindings, checkpoint: Checkpoint) -> Bindings:
    """A folder's bindings with its draft layers, if GGUF has them in this architecture."""
    family, spec, container = bindings.family, bindings.spec, checkpoint.container
    if not family.draft_rules:
        return bindings
    source = standardized(container, checkpoint.tensors)
    names = drafts.standard_names(source.own_names, source.beside, len(spec.layers))
    # MLX has no draft layers, so there is no telling whether a script has shifted their norms too.
    if not names or mlx.has_shifted_norms(source.tensors, container):
        return bindings
    try:
        found = drafts.translated(family, bindings.settings, spec, names, checkpoint.tensors)
    except Error as error:
        warn(f"The draft layers cannot be converted. {error}")
        return bindings
    return replace(
        bindings,
        metadata=bindings.metadata | found.metadata,
        tensors=bindings.tensors | found.tensors,
        skipped=[name for name in bindings.skipped if name not in found.taken],
    )


def _without_foreign_biases(bindings: Bindings) -> dict[str, Tensor]:
    """The tensors without the biases that llama.cpp refuses, which must be all zero.

    AutoGPTQ gives every projection that it quantizes a bias of zeros.
    """
    family, tensors = bindings.family, dict(bindings.tensors)
    for name, tensor in bindings.tensors.items():
        if name.endswith(".bias") and name.split(".")[-2] not in family.biases:
            if tensor.floats().any():
                raise UnsupportedError(
                    f"{bindings.origin} has the bias {tensor.sources[0]!r}, and llama.cpp refuses "
                    f"a {family.architecture} model that has it. Run it from its folder."
                )
            del tensors[name]
    return tensors


def _warn_of_losses(bindings: Bindings) -> None:
    for key, value in bindings.metadata.items():
        # llama.cpp never cuts a text, so it has no use for a limit.
        if key.startswith("q7x2.") and key != pooling.MAX_LENGTH:
            warn(
                f"GGUF has no key for one of this model's settings, so it is kept as {key} = "
                f"{value}. q7x2 honours it; llama.cpp does not, and its output may differ."
            )
    spec = bindings.spec
    if not bindings.family.is_in_llama_cpp:
        warn(f"llama.cpp has no {spec.architecture} architecture, so this GGUF is for q7x2 alone.")
    elif spec.pooling and spec.pooling.labels and spec.encoder and spec.encoder.token_types > 1:
        warn(
            "llama.cpp gives both texts of a pair the first token type, so its scores for this "
            "reranker will differ from the model's. q7x2 gives each its own."
        )
