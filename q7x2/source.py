"""A source, opened once. Every command starts here. Importing this needs no JAX."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from q7x2 import tokenizer
from q7x2.errors import ArgumentError, Notes, SourceError, warn
from q7x2.io import ollama, sampling
from q7x2.io.checkpoint import Checkpoint
from q7x2.io.container import Container
from q7x2.io.gguf.rebalanced import mark_of
from q7x2.io.hub import origin_of
from q7x2.io.names import EMBEDDING, HEAD
from q7x2.io.paths import StrPath
from q7x2.io.sources import PEFT_CONFIG, PEFT_WEIGHTS, is_gguf, locate, open_container, open_headers
from q7x2.io.tensor import Tensor
from q7x2.lora.adapter import Adapter, check_adapter_mark, for_another_model, with_adapter
from q7x2.lora.files import open_adapter, read_adapter
from q7x2.lora.peft import adapted_tower
from q7x2.lora.peft_folder import read_peft
from q7x2.models.mapping import pooling_reader
from q7x2.models.mapping.bindings import Bindings, bind
from q7x2.models.mapping.drafts import Drafts, bind_drafts
from q7x2.models.spec import ModelSpec
from q7x2.models.vision.bindings import bind_tower
from q7x2.models.vision.spec import TowerSpec
from q7x2.tokenizer import Tokenizer
from q7x2.tokenizer.folder import named_stop_tokens
from q7x2.tokenizer.settings import Settings, configured_ids, read_templates
from q7x2.tokenizer.vocabulary import templates_from_gguf, with_templates

# The files beside the weights that settings, a tokenizer or a card are read from.
_SIDE_PLACES = ("*", "additional_chat_templates/*", "*_Pooling/*", "*_LogitScore/*")
_SIDE_FILES = (".json", ".jinja", ".model", "merges.txt", "vocab.txt", "README.md")


@dataclass(eq=False)
class Source:
    """A model's files and any adapter's, and all that follows from them, each worked out once.

    Only headers are read, so weights may still be on the Hub until `fetched` is asked for.

    Attributes:
        lora: The adapter's files.
        locations: What the user called the model and the adapter.
        is_quiet: Notes are kept, but not said.
        notes: What the user should know, as far as it has been found.
    """

    container: Container
    lora: Container | None = None
    locations: tuple[Any, Any] = (None, None)
    is_quiet: bool = False
    notes: Notes = field(default_factory=list)

    def note(self, *notes: str) -> None:
        """Say those of the notes that are new."""
        new = [note for note in notes if note not in self.notes]
        self.notes += new
        if not self.is_quiet:
            warn(*new)

    @property
    def remote_bytes(self) -> int:
        """The size of the weights that are still on the Hub."""
        return self.container.remote_bytes + (self.lora.remote_bytes if self.lora else 0)

    @property
    def fetched(self) -> "Source":
        """This source with its weights on this machine."""
        return self._downloaded if self.remote_bytes else self

    @cached_property
    def _downloaded(self) -> "Source":
        model, lora = self.locations
        container = open_container(model)
        return replace(self, container=container, lora=lora and open_adapter(lora, open_container))

    @property
    def files(self) -> list[Path]:
        """Every file that may be read, and that no output may replace."""
        return [*files_of(self.container), *(files_of(self.lora) if self.lora else ())]

    def check_unchanged(self) -> None:
        """Raise if weights were rewritten in place. Call it just before an output appears."""
        for file in (*self.container.opened, *(self.lora.opened if self.lora else ())):
            file.check_unchanged()

    @cached_property
    def checkpoint(self) -> Checkpoint:
        return Checkpoint(self.container)

    @cached_property
    def gguf_keys(self) -> dict[str, Any]:
        """A GGUF's keys in llama.cpp's spelling, whichever tool wrote it."""
        return ollama.keys(self.container.metadata, self.container.tensors)

    @cached_property
    def bindings(self) -> Bindings[ModelSpec]:
        """The model as it is stored, with any faults. It has the adapter's settings only."""
        bindings = bind(self.checkpoint, self.adapters_pooling)
        self._check_choice()
        if self.adapters_folder:
            spec, own = bindings.spec, tokenizer.suppressed_tokens_from_folder(self.adapters_folder)
            suppressed = {*spec.suppressed_tokens, *(i for i in own if i < spec.vocab_size)}
            bindings.spec = replace(spec, suppressed_tokens=tuple(sorted(suppressed)))
        self.note(*bindings.notes)
        return bindings

    def _check_choice(self) -> None:
        """Refuse weights with an adapter beside them, unless the user has said which is meant."""
        folder, is_file = self.container.folder, str(self.locations[0]).endswith(".safetensors")
        if (
            folder is None
            or is_file
            or (self.adapters_folder and self.adapters_folder.samefile(folder))
        ):
            return
        # Of a repository, the adapter's weights are not downloaded.
        names = [PEFT_CONFIG] if origin_of(folder) else [PEFT_WEIGHTS, "adapter_model.bin"]
        if any((folder / name).is_file() for name in names):
            download = " Download the repository first." if origin_of(folder) else ""
            raise ArgumentError(
                f"{folder} holds both a model's weights and a PEFT adapter. To apply the adapter, "
                "as transformers does, give the folder with --lora too (lora= in convert). For the "
                "weights alone, name their file, or move the adapter_* files to another folder."
                + download
            )

    @cached_property
    def drafts(self) -> Drafts:
        """Any draft layers. Only a job that would use them says their notes."""
        own = self.bindings
        return bind_drafts(own.family, own.settings, own.spec, own.stored, self.checkpoint)

    @cached_property
    def tower(self) -> Bindings[TowerSpec]:
        """The vision tower, with any faults, or else with any adapter merged in."""
        bindings = bind_tower(self.checkpoint)
        self.note(*bindings.notes)
        if self.lora is None or self.lora.kind == "gguf" or bindings.faults:
            return bindings
        return adapted_tower(read_peft(self.lora), bindings)

    @cached_property
    def adapter(self) -> Adapter | None:
        """Raises unless it is for this model. A GGUF adapter suits any architecture."""
        if self.lora is None:
            return None
        check_adapter_mark(mark_of(self.lora.metadata), mark_of(self.container.metadata))
        adapter = read_adapter(self.lora, lambda: self.bindings, bool(self.container.remote_bytes))
        keys = self.bindings.metadata if self.container.folder else self.gguf_keys
        if adapter.architecture != (own := keys.get("general.architecture")):
            evidence = f"it is a {adapter.architecture:.60}, not a {own}"
            raise for_another_model(adapter.origin, evidence)
        if keys.get(f"{own}.classifier.output_labels") and HEAD in adapter.factors | adapter.whole:
            raise SourceError(
                f"{adapter.origin} changes the head that this reranker's scores are read from. "
                "Save PEFT's merge_and_unload(), and use that folder."
            )
        if adapter.whole:
            self._check_resizing(adapter, self.bindings.tensors)
        self.note(*adapter.notes)
        return adapter

    def _check_resizing(self, adapter: Adapter, base: Mapping[str, Tensor]) -> None:
        tensors = {**base, **adapter.whole}
        if (rows := tensors[EMBEDDING].shape[0]) == base[EMBEDDING].shape[0]:
            return
        resized = f"{adapter.origin} resizes the embedding to {rows} tokens"
        if self.adapters_tokenizer is None:
            raise SourceError(f"{resized}, but has no tokenizer. Save its tokenizer there too.")
        if HEAD in tensors and tensors[HEAD].shape[0] != rows:
            raise SourceError(f"{resized}, but has no head of that size. Save lm_head in it too.")

    @cached_property
    def model(self) -> tuple[ModelSpec, Mapping[str, Tensor]]:
        """The spec, and the unread tensors by GGUF name, with any adapter merged in."""
        base = self.bindings.complete()
        return with_adapter(base.spec, base.tensors, self.adapter)

    @property
    def spec(self) -> ModelSpec:
        return self.model[0]

    @property
    def adapters_folder(self) -> Path | None:
        return self.lora.folder if self.lora else None

    @property
    def adapters_tokenizer(self) -> Path | None:
        """The adapter's folder, if the tokenizer that it was trained with is saved there."""
        folder = self.adapters_folder
        return folder if folder and tokenizer.vocabulary_file(folder) else None

    @property
    def adapters_pooling(self) -> Path | None:
        """The adapter's folder, if sentence-transformers saved it."""
        folder = self.adapters_folder
        return folder if folder and pooling_reader.has_files(folder) else None

    @cached_property
    def adapters_templates(self) -> dict[str, str]:
        """The chat templates in the adapter's folder, which replace all of the model's."""
        return read_templates(self.adapters_folder) if self.adapters_folder else {}

    @cached_property
    def stop_tokens(self) -> tuple[int, ...]:
        """The ids that end a reply, for the model or for its adapter, in ascending order."""
        own, notes = self.container.folder, Notes()
        ids = set() if own else set(tokenizer.stop_tokens_from_gguf(self.gguf_keys))
        for folder in filter(None, (own, self.adapters_tokenizer)):
            ids.update(tokenizer.stop_tokens_from_folder(folder, notes))
        vocabulary = self.adapters_tokenizer or own
        if self.lora and vocabulary and tokenizer.vocabulary_file(vocabulary):
            ids.update(named_stop_tokens(vocabulary))  # as the merged file does
        if self.adapters_folder and not self.adapters_tokenizer:
            ids.update(self._stops_without_vocabulary(self.adapters_folder))
        self.note(*notes)
        return tuple(sorted(ids))

    def _stops_without_vocabulary(self, folder: Path) -> list[int]:
        ids = configured_ids(folder, "eos_token_id")
        if name := Settings(folder, []).roles.get("eos_token"):
            ids += (own := self.tokenizer.encode(name, add_special=False))
            is_used = "eos_token" in (self.tokenizer.chat_template or "")
            if len(own) != 1 or (is_used and own != [self.tokenizer.eos_id]):
                raise SourceError(
                    f"{folder} changes eos_token to {name!r:.60}, but has no vocabulary. Save its "
                    "whole tokenizer there."
                )
        return ids

    @cached_property
    def sampling(self) -> dict[str, Any]:
        """The generation settings of the adapter's folder if it has any, or else the model's."""
        if self.adapters_folder and (found := sampling.from_folder(self.adapters_folder)):
            return found
        folder = self.container.folder
        return sampling.from_folder(folder) if folder else sampling.from_gguf(self.gguf_keys)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        """The vocabulary and the chat templates, each the adapter's if its folder has them."""
        own, notes, templates = self.container.folder, Notes(), self.adapters_templates
        if self.adapters_tokenizer and not templates:
            templates = read_templates(own) if own else templates_from_gguf(self.gguf_keys)
        if folder := self.adapters_tokenizer or own:
            rows = self.spec.vocab_size if self.adapters_tokenizer else 0
            found = tokenizer.from_folder(folder, notes, templates, rows)
        else:
            found = tokenizer.from_gguf(with_templates(self.gguf_keys, templates), notes)
        self.note(*notes)
        return found


def open_source(
    location: StrPath | Source, lora: StrPath | None = None, *, quiet: bool = False
) -> Source:
    """Open the headers of a model and of any adapter. A source that is open is returned."""
    if isinstance(location, Source):
        return location
    container = open_headers(location)
    adapter = None if lora is None else open_adapter(lora, open_headers)
    return Source(container, adapter, (location, lora), quiet)


def files_of(container: Container) -> list[Path]:
    """The weights, and the settings, tokenizer and model card beside them."""
    folder = container.folder
    beside = [path for place in _SIDE_PLACES for path in folder.glob(place)] if folder else []
    settings = sorted(path for path in beside if path.name.endswith(_SIDE_FILES))
    return [*container.files, *settings, *sorted(folder.glob("*_Dense/*") if folder else ())]


def load_tokenizer(source: StrPath) -> Tokenizer:
    """Load a model's tokenizer and chat template.

    Args:
        source: A GGUF file, a safetensors file or folder, or a Hub id. The weights of a
            safetensors model are neither needed nor downloaded.

    Returns:
        The tokenizer, which behaves alike whichever kind of source it came from.

    Example:
        ```python
        tokenizer = q7x2.load_tokenizer("model.gguf")
        ids = tokenizer.encode("Hello")
        ```
    """
    path, notes = locate(source, weights=False), Notes()
    if is_gguf(path):
        return open_source(path).tokenizer
    found = tokenizer.from_folder(path if path.is_dir() else path.parent, notes)
    warn(*notes)
    return found


def only_describes(path: Path) -> bool:
    """Whether one of a source's files is a card, a template or sampling defaults."""
    descriptions = ("README.md", "chat_template.json", "generation_config.json")
    return path.suffix == ".jinja" or path.name in descriptions
