"""What a GGUF of a source holds: keys and unread tensors, with any adapter merged in."""

import re
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from q7x2 import tokenizer
from q7x2.conversion.llama_cpp import deviations, for_llama_cpp, head_faults
from q7x2.conversion.metadata import general_keys, name_of, origin_keys, with_adapters_origin
from q7x2.errors import Error, Notes, SourceError, UnsupportedError
from q7x2.io import ollama
from q7x2.io.container import Container
from q7x2.io.gguf import rotations
from q7x2.io.gguf.imatrix_file import is_imatrix
from q7x2.io.gguf.reader import plain_value
from q7x2.io.names import EMBEDDING, GGML, HEAD
from q7x2.io.paths import StrPath
from q7x2.io.sources import PEFT_CONFIG
from q7x2.io.spellings import gguf_tensors, is_beside
from q7x2.io.tensor import Tensor
from q7x2.lora.adapter import merged
from q7x2.lora.files import peft_factors
from q7x2.lora.gguf_file import adapter_keys, adapter_tensors, misread_factors
from q7x2.models.mapping import pooling
from q7x2.models.mapping.bindings import Bindings
from q7x2.models.vision.bindings import has_tower
from q7x2.source import Source, files_of
from q7x2.tokenizer.settings import read_templates
from q7x2.tokenizer.vocabulary import EXTRA_STOPS_KEY, SUPPRESSED_KEY, with_templates

# llama.cpp refuses a model with "phi3" or "phi-3" in its name unless it has these tokens.
_PHI3_TOKENS = frozenset({"<unk>", "<s>", "</s>", "<|endoftext|>"})
_KEEP_TOWER = " To write the vision tower too, pass --mmproj OUT (mmproj= in Python)."


@dataclass(frozen=True)
class Contents:
    """The keys and the tensors, before any changes of format.

    Attributes:
        metadata: With GGUF's types, ready to be written.
        settings: The model's keys as plain Python values, for choosing formats.
        is_folder: The source is a Hugging Face folder, not a GGUF.
        notes: What the user should know, if these are written.
        unmerged: The tensors that an adapter has changed, as they were before.
        misread: A sentence for each thing from which llama.cpp would compute something else.
    """

    metadata: dict[str, Any]
    settings: dict[str, Any]
    tensors: dict[str, Tensor]
    is_folder: bool
    notes: Notes
    unmerged: dict[str, Tensor] = field(default_factory=dict)
    misread: list[str] = field(default_factory=list)

    def check_for_llama_cpp(self, q7x2_only: bool) -> None:
        if self.misread and not q7x2_only:
            raise UnsupportedError(
                f"{' '.join(dict.fromkeys(self.misread))} To write a file for q7x2 alone, pass "
                "--q7x2-only (q7x2_only=True)."
            )


def read_contents(source: Source, in_mmproj: Collection[str] = ()) -> Contents:
    """A GGUF may be of any architecture. A folder is translated to GGUF's names.

    `in_mmproj` names the source's tensors that go into that file, and so are not lost.
    """
    folder = source.container.folder
    contents = _of_gguf(source) if folder is None else _of_folder(source, folder, in_mmproj)
    return _with_pooling_checked(contents, source)


def _with_pooling_checked(contents: Contents, source: Source) -> Contents:
    """The contents, with what llama.cpp would do otherwise in embedding or reranking."""
    contents.misread.extend(pooling.misread(contents.settings, contents.is_folder))
    if contents.is_folder:
        contents.notes.extend(pooling.left_to_caller(source.bindings.spec))
    return contents


def in_newer_layout(contents: Contents, source: Source, wanted: Collection[str] | None) -> Contents:
    """An older GGUF's contents, with its joined matrices split as they are when q7x2 runs it.

    Calibration and q7x2's importance matrices know them only by those names. With `wanted`, the
    contents change only if that gives them one of these tensors.
    """
    if contents.is_folder or (wanted is not None and set(wanted) <= contents.tensors.keys()):
        return contents
    try:
        bindings = source.bindings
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


def as_source(contents: Contents, source: Source) -> Source:
    """The contents as a GGUF that is not written, but can be checked like one that is."""
    typed = contents.metadata
    keys = {key: plain_value(value) for key, value in typed.items()}
    container = replace(
        source.container, kind="gguf", metadata=keys, typed_metadata=typed, folder=None
    )
    unwritten = Source(container, is_quiet=True)
    unwritten.checkpoint.tensors = contents.tensors
    return unwritten


def adapter_contents(
    container: Container, base: StrPath | None, format: str, *, download: bool
) -> tuple[Contents, list[Path]]:
    """A PEFT folder as a GGUF adapter in a float `format`, and the files of its `base`."""
    assert container.folder is not None
    adapter, bindings, stored = peft_factors(container, base, download=download)
    spec, notes = bindings.spec, list(adapter.notes)
    # llama.cpp applies the embedding's factors to a tied head too, and aborts on their shapes.
    if spec.tied and EMBEDDING in adapter.factors:
        raise adapter.needs_merging("changes an embedding that is also the model's head")
    own = {} if stored.remote_bytes else read_templates(container.folder)  # else they are unknown
    if own and stored.folder and own != read_templates(stored.folder):
        notes.append(
            f"{container.folder} has a chat template of its own, which a GGUF adapter cannot "
            "hold. Give it to llama.cpp with --chat-template-file, or merge the adapter."
        )
    tensors = {name: x.encoded(format, name) for name, x in adapter_tensors(adapter).items()}
    keys = adapter_keys(adapter) | {"general.name": name_of(container.folder)}
    keys |= origin_keys(container.folder, notes, PEFT_CONFIG)
    return Contents(keys, keys, tensors, False, notes, misread=misread_factors(adapter)), files_of(
        stored
    )


def _of_gguf(source: Source) -> Contents:
    """Every key and tensor, with those that Ollama spells in its own way as llama.cpp does."""
    container, notes = source.container, []
    if is_imatrix(container.metadata) or not container.tensors:
        raise SourceError(f"{container.origin} holds no weights. Give a model as the source.")
    metadata = ollama.keys(container.typed_metadata, container.tensors)
    tensors = gguf_tensors(container.metadata, source.checkpoint.tensors)
    if EMBEDDING in tensors and (beside := list(filter(is_beside, tensors))):
        notes.append(
            f"{len(beside)} tensors, such as {beside[0]!r}, belong to a tower or a draft model. "
            "They are kept: Ollama loads such a file, but llama.cpp does not."
        )
    return Contents(metadata, source.gguf_keys, tensors, False, notes)


def _of_folder(source: Source, folder: Path, in_mmproj: Collection[str]) -> Contents:
    bindings, notes, misread = source.bindings.complete(), Notes(), Notes()
    bindings = for_llama_cpp(_with_drafts(bindings, source, notes), notes, misread)
    tensors = bindings.tensors
    metadata = (
        {"general.architecture": bindings.family.architecture}
        | general_keys(folder, tensors, notes)
        | bindings.metadata
        | tokenizer.to_gguf(folder, bindings.spec.vocab_size, notes, misread)
    )
    if in_mmproj:
        misread += deviations(source.tower, source.tower.family.misread)
    if not _PHI3_TOKENS.issubset(metadata["tokenizer.ggml.tokens"]):
        metadata["general.name"] = re.sub("(?i)(phi)-?3", r"\1 3", metadata["general.name"])
    remedy = _KEEP_TOWER if has_tower(source.container) and not in_mmproj else ""
    notes += bindings.left_out(in_mmproj, remedy)
    return Contents(metadata, bindings.metadata, tensors, True, notes, misread=misread)


def with_merged_adapter(contents: Contents, source: Source) -> Contents:
    """The contents with the source's adapter, if any. A sum is computed when it is read."""
    if (adapter := source.adapter) is None:
        return contents
    contents = in_newer_layout(contents, source, {*adapter.factors, *adapter.whole} - {HEAD})
    old, notes = contents.tensors, list(contents.notes)
    is_decoder = contents.settings.get(f"{adapter.architecture}.attention.causal", True)
    is_tied = is_decoder and EMBEDDING in old and HEAD not in old
    new = merged(rotations.as_meant(source.container, old), adapter, is_tied)
    new = rotations.as_stored(source.container, new)
    keys = with_adapters_origin(contents.metadata, source, notes)
    if (folder := source.adapters_tokenizer) is not None:
        if (rows := (old | new)[EMBEDDING].shape[0]) != old[EMBEDDING].shape[0]:
            keys[f"{adapter.architecture}.vocab_size"] = rows
        own = tokenizer.to_gguf(folder, rows, [], contents.misread)  # the base's gave the notes
        if changed := {k: x for k, x in own.items() if plain_value(x) != plain_value(keys.get(k))}:
            notes.append(
                f"The tokenizer in {folder} is used, which differs from the base model's in "
                f"{', '.join(changed)}."
            )
        keys |= changed
    keys, misread = _with_adapters_settings(keys, source)
    if HEAD in new and HEAD not in old:
        misread += head_faults(adapter.architecture, is_tied=False)
    contents = replace(contents, misread=contents.misread + misread)
    unmerged = {name: old.get(name) or old[EMBEDDING] for name in new}
    return replace(contents, metadata=keys, tensors=old | new, notes=notes, unmerged=unmerged)


def _with_adapters_settings(
    keys: dict[str, Any], source: Source
) -> tuple[dict[str, Any], list[str]]:
    """The keys with the templates, pooling, and stop and suppressed tokens of the adapter.

    The list has a sentence if llama.cpp would miss a stop token.
    """
    if source.adapters_folder is None:
        return keys, []
    keys = with_templates(keys, source.adapters_templates)
    if source.adapters_pooling and source.container.folder is None:  # a folder's keys have it
        bound = source.bindings.settings
        kept = pooling.without_keys(bound)
        keys = {
            key: value for key, value in keys.items() if key in kept or key not in source.gguf_keys
        }
        keys |= {key: value for key, value in bound.values.items() if key not in kept}
    if suppressed := source.bindings.spec.suppressed_tokens:
        keys[SUPPRESSED_KEY] = np.array(suppressed, np.int32)
    plain = {key: plain_value(value) for key, value in keys.items()}
    known, rows = tokenizer.stop_tokens_from_gguf(plain), len(plain.get(GGML + "tokens", ()))
    missed = [i for i in source.stop_tokens if i not in known and i < rows]
    if not missed or source.bindings.spec.pooling:
        return keys, []
    for key in (GGML + "eot_token_id", GGML + "eom_token_id"):
        if missed and key not in keys:
            keys[key] = missed.pop(0)
    if not missed:
        return keys, []
    keys[EXTRA_STOPS_KEY] = np.array([*plain.get(EXTRA_STOPS_KEY, ()), *missed], np.int32)
    return keys, [f"GGUF has no key left for the stop tokens {missed}, which llama.cpp would miss."]


def _with_drafts(bindings: Bindings, source: Source, notes: Notes) -> Bindings:
    """A folder's bindings with its draft layers, if GGUF has them in this architecture."""
    found = source.drafts
    notes += found.notes
    return replace(
        bindings,
        metadata=bindings.metadata | found.metadata,
        tensors=bindings.tensors | found.tensors,
        skipped=[name for name in bindings.skipped if name not in found.taken],
    )
