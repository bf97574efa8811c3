"""Binding: matching a source's tensors to the tensors that its model needs.

The result is the model's spec, and its tensors under GGUF's names and in GGUF's orders. Only
headers are read, except to see whether a head that is said to be tied is a copy of the embedding.
"""

import re
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Generic, Self

import numpy as np

from q7x2 import tokenizer
from q7x2.errors import Notes, SourceError
from q7x2.io.checkpoint import Checkpoint
from q7x2.io.container import Container, StoredTensor
from q7x2.io.gguf.rebalanced import mark_of
from q7x2.io.names import DENSE, EMBEDDING, layer_of
from q7x2.io.settings import Settings
from q7x2.io.sources import PEFT_WEIGHTS, check_is_model
from q7x2.io.spellings import Standard, standardized
from q7x2.io.tensor import MisshapenError, Tensor
from q7x2.models.expected import expected_tensors, spare_names
from q7x2.models.families import family_of_config, family_of_gguf
from q7x2.models.mapping import drafts, ngrams, pooling, pooling_reader
from q7x2.models.mapping.common import EXPERT_STACKS
from q7x2.models.mapping.family import Family, Has, Rule, Spec
from q7x2.models.mapping.translation import Translator, candidates
from q7x2.models.spec import ModelSpec
from q7x2.models.weights.tensor_spec import TensorSpec

# Buffers that tools save inside the text model: tables that follow from the settings, and the
# scales of other runtimes' FP8 caches.
_TABLES = re.compile(r".*\brotary_emb\..*|.*\bembeddings\.(position|token_type)_ids")
_CACHE_SCALES = re.compile(r".*\.self_attn\.(\w+\.)?(q|k|v|kv)_(scale|zero_point)")
_ADAPTER_FACTOR = re.compile(r"\.lora_(embedding_)?[AB]\b|\.lora_magnitude_vector")
_FAULTS_SHOWN = 3
_HEAD = "lm_head.weight"
_VALUES_AT_A_TIME = 1 << 20

# Safetensors stores a tied matrix once, and some tools keep the head's name for it.
_HEAD_AS_EMBEDDING = Rule("token_embd.weight", _HEAD)


@dataclass
class Bindings(Generic[Spec]):
    """A source's model or tower. Each tensor of it is in `tensors`, `skipped` or `problems`.

    Attributes:
        metadata: GGUF keys: the file's own, or those that config.json translates to.
        stored: Its tensors as they are stored, in the spelling that the family's rules know.
        tensors: By GGUF name.
        missing: The source's names for required tensors that it lacks.
        skipped: Tensors that are no part of the text model.
        redundant: Those of `skipped` that nobody would miss, such as a copy of the tied head.
        problems: A sentence for each tensor that is misshapen or unexpected.
        unexpected: The names of the tensors that have no place in the model.
    """

    origin: str
    family: Family[Spec]
    metadata: dict[str, Any]
    spec: Spec
    stored: Standard
    tensors: dict[str, Tensor] = field(default_factory=dict)
    missing: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    redundant: set[str] = field(default_factory=set)
    problems: list[str] = field(default_factory=list)
    unexpected: list[str] = field(default_factory=list)
    notes: Notes = field(default_factory=list)

    @property
    def settings(self) -> Settings:
        return self.family.settings(self.metadata, self.origin)

    @property
    def faults(self) -> list[str]:
        """A sentence for each tensor that is missing, misshapen or unexpected."""
        missing = [f"Tensor {name!r} is missing." for name in self.missing]
        return [*missing[:2], *self.problems, *missing[2:]]  # so that the first few show both

    @property
    def foreign_biases(self) -> list[str]:
        """Those that llama.cpp refuses in this architecture."""
        biases = (name for name in self.tensors if name.endswith(".bias"))
        foreign = (name for name in biases if name.split(".")[-2] not in self.family.biases)
        return [name for name in foreign if not name.startswith(DENSE)]

    def complete(self) -> Self:
        """These bindings, unless they have faults."""
        if not (faults := self.faults):
            return self
        hidden = len(faults) - _FAULTS_SHOWN
        more = f" There are {hidden} more such faults." if hidden > 0 else ""
        kind = "vision tower" if self.family.projector else "model"
        raise SourceError(
            f"{self.origin} does not hold the {kind} that it describes. "
            f"{' '.join(faults[:_FAULTS_SHOWN])}{more} {self._likely_cause()}"
        )

    def _likely_cause(self) -> str:
        if any(map(_ADAPTER_FACTOR.search, self.unexpected)):
            return "It holds a LoRA adapter that is not merged. Save PEFT's merge_and_unload()."
        if self.unexpected:
            return "It is a variant of the architecture, or a layout, that q7x2 does not know."
        if self.problems:
            return "Its settings and its weights do not belong together."
        if self.missing == ["lm_head.weight"]:
            return "It was saved without its head, as AutoModel saves, so it cannot give logits."
        return "Some of its weights were not saved, or some of its files are absent."

    def left_out(self, kept: Collection[str] = (), remedy: str = "") -> Notes:
        """What a conversion loses. `kept` are the names of a tower that it writes too."""
        ignored = self.redundant.union(kept)
        if not (skipped := [name for name in self.skipped if name not in ignored]):
            return []
        converted = "text model and the vision tower are" if kept else "text model is"
        parts = sorted({_outermost_part(name) for name in skipped})
        return [
            f"Only the {converted} converted. Left out: {len(skipped)} tensors of "
            f"{', '.join(map(repr, parts)):.300}.{remedy}"
        ]

    def add_translated(self, name: str, tensor_spec: TensorSpec, translator: Translator) -> None:
        """Bind the GGUF tensor `name` through `translator`, or record why that fails."""
        try:
            tensor, missing = translator.translate(name, tensor_spec, self.spec)
        except MisshapenError as error:
            self.problems += {str(error)} - set(self.problems)  # tensors may share a source
            return
        if tensor is not None:
            self.tensors[name] = tensor
        elif tensor_spec.required:
            self.missing += [source for source in missing if source not in self.missing]

    def add_unused(self, name: str, *, skipped: bool = False, redundant: bool = False) -> None:
        """Record a tensor that the model does not use. Without a reason, that is a problem."""
        if redundant or _TABLES.fullmatch(name):
            self.skipped.append(name)
            self.redundant.add(name)
        elif skipped or _CACHE_SCALES.fullmatch(name):
            self.skipped.append(name)
        else:
            projector, architecture = self.family.projector, self.family.architecture
            kind = f"{projector} tower" if projector else f"{architecture} model"
            self.unexpected.append(name)
            self.problems.append(f"Tensor {name!r} has no place in a {kind}.")


def bind(checkpoint: Checkpoint, pooled_as: Path | None = None) -> Bindings[ModelSpec]:
    """Wrong settings raise here, but wrong tensors only in `Bindings.complete`.

    `pooled_as` is an adapter's folder whose sentence-transformers files replace the model's.
    """
    check_is_model(container := checkpoint.container)
    source, folder = standardized(container, checkpoint.tensors), container.folder
    if folder is None:
        bindings = _bind_gguf(container, source, pooled_as)
        listed = tokenizer.suppressed_tokens_from_gguf(container.metadata)
    else:
        bindings = _bind_folder(container, source, pooled_as)
        listed = tokenizer.suppressed_tokens_from_folder(folder)
    suppressed = tuple(token for token in listed if token < bindings.spec.vocab_size)
    bindings.spec = replace(bindings.spec, suppressed_tokens=suppressed)
    bindings.skipped += source.beside
    has_adapter = any(file.name == PEFT_WEIGHTS for file in container.files)
    for name in source.strays:
        bindings.add_unused(name, skipped=has_adapter and bool(_ADAPTER_FACTOR.search(name)))
    return bindings


def _bind_gguf(container: Container, source: Standard, pooled_as: Path | None) -> Bindings:
    origin, metadata, stored = container.origin, source.metadata, source.tensors
    family = family_of_gguf(metadata, origin)
    if pooled_as is not None:
        metadata = pooling.without_keys(family.settings(metadata, origin))
        metadata |= pooling_reader.keys(pooled_as, family.settings(metadata, origin))
    gguf = family.settings(metadata, origin)
    tokens, embedding = metadata.get("tokenizer.ggml.tokens"), stored.get("token_embd.weight")
    rows = embedding.shape[0] if embedding and embedding.shape else 1
    gguf = gguf.over(
        {gguf.full_name("vocab_size"): len(tokens) if isinstance(tokens, list) else rows}
    )
    spec = replace(_spec(family, gguf, stored.__contains__), rebalancing=mark_of(metadata))
    bindings = Bindings(origin, family, metadata, spec, source)

    tensor_specs, spare = expected_tensors(bindings.spec), spare_names(bindings.spec)
    older = Translator(family.older_gguf_rules, stored, {})
    for name, tensor_spec in tensor_specs.items():
        if name not in stored and older.has(name):
            bindings.add_translated(name, tensor_spec, older)
        elif name not in stored and tensor_spec.required:
            bindings.missing.append(name)
    for name in older.unused():
        if name not in tensor_specs:
            is_draft = layer_of(name) in range(len(bindings.spec.layers), gguf.count("block_count"))
            is_skipped = is_draft or name.endswith(".input_scale")
            bindings.add_unused(source.own_names[name], skipped=is_skipped, redundant=name in spare)
            continue
        try:
            bindings.tensors[name] = stored[name].reshaped(tensor_specs[name].shape)
        except MisshapenError as error:
            bindings.problems.append(str(error))
    return bindings


def _bind_folder(container: Container, source: Standard, pooled_as: Path | None) -> Bindings:
    assert container.folder is not None
    origin = container.origin
    if not source.metadata:
        raise SourceError(f"{origin} has no config.json, which says what model its tensors form.")
    family, config = family_of_config(source.metadata, f"{origin}/config.json")
    metadata = family.metadata(config)
    gguf = family.settings(metadata, config.origin)  # it sees the keys that are added below
    if not family.is_encoder:
        metadata |= pooling.decoder_keys(config, gguf)
    metadata |= (pooling_keys := pooling_reader.keys(pooled_as or container.folder, gguf))
    stored_keys, tensors = ngrams.from_folder(gguf, source.tensors)
    metadata |= stored_keys
    tables = (tensors.get(name) for _, name in candidates(family.rules, EMBEDDING))
    embedding, head = next(filter(None, tables), None), tensors.get(_HEAD)
    is_tied = _is_tied(config, embedding, head, container, needs_head=not pooling_keys)
    head = head or embedding
    pooled, last_rules = pooling_reader.tensors(
        pooled_as or container.folder, gguf, source.tensors, head
    )
    rules = (*family.rules, *EXPERT_STACKS, *last_rules, *([_HEAD_AS_EMBEDDING] if is_tied else []))
    translator = Translator(rules, tensors | pooled, family.generated(config))
    promises = family.promised(config)

    def is_promised(name: str) -> bool:
        return any(fnmatchcase(name, pattern) for pattern in promises)

    def has(name: str) -> bool:
        return not is_tied if name == "output.weight" else translator.has(name) or is_promised(name)

    bindings = Bindings(origin, family, metadata, _spec(family, gguf, has), source)
    for name, tensor_spec in expected_tensors(bindings.spec).items():
        is_required = tensor_spec.required or is_promised(name)
        bindings.add_translated(name, tensor_spec._replace(required=is_required), translator)
    unused_head = ["output.weight"] if is_tied else []
    spare = translator.sources_of(spare_names(bindings.spec) + unused_head)
    in_drafts = set(drafts.trailing(source.tensors, len(bindings.spec.layers)))
    for name in translator.unused():
        own_name = source.own_names.get(name, name)
        bindings.add_unused(own_name, skipped=name in in_drafts, redundant=name in spare)
    return bindings


def _spec(family: Family, gguf: Settings, has: Has) -> ModelSpec:
    return replace(family.spec(gguf, has), pooling=pooling.spec(gguf, has, family.is_encoder))


def _outermost_part(name: str) -> str:
    """`vision_tower` for `model.vision_tower.encoder...`. A layer keeps its number."""
    first, *rest = re.sub(r"^((language_)?model\.)+", "", name).split(".")
    return ".".join([first, *rest[:1]]) if first == "layers" else first


def _is_tied(
    config: Settings,
    embedding: Tensor | None,
    head: Tensor | None,
    container: Container,
    *,
    needs_head: bool,
) -> bool:
    """As in transformers, a stored head is used unless it equals the embedding.

    config.json is not enough to tell: merging a fine-tune that trained its head leaves it saying
    tied. An embedder needs no head. Saved without one, it counts as tied, as in llama.cpp.
    """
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
