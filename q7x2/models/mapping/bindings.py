"""Binding: matching a source's tensors to the tensors that its model needs.

The result is the model's spec, and its tensors under GGUF's names and in GGUF's orders. Loading,
converting and inspecting all start here. Only headers are read, except to see whether a head that
is said to be tied is a copy of the embedding.
"""

import re
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import Any

from q7x2 import tokenizer
from q7x2.errors import SourceError, warn
from q7x2.io.checkpoint import Checkpoint
from q7x2.io.container import Container
from q7x2.io.gguf.rebalanced import mark_of
from q7x2.io.names import layer_of
from q7x2.io.settings import Settings
from q7x2.io.sources import check_is_model
from q7x2.io.spellings import Standard, standardized
from q7x2.io.tensor import MisshapenError, Tensor
from q7x2.models.expected import expected_tensors, spare_names
from q7x2.models.families import family_of_config, family_of_gguf
from q7x2.models.mapping import drafts, heads, pooling
from q7x2.models.mapping.common import EXPERT_STACKS
from q7x2.models.mapping.family import Family, Has
from q7x2.models.mapping.translation import Translator
from q7x2.models.spec import ModelSpec
from q7x2.models.weights.tensor_spec import TensorSpec

# Buffers that tools save inside the text model: tables that follow from the settings, and the
# scales of other runtimes' FP8 caches.
_TABLES = re.compile(r".*\brotary_emb\..*|.*\bembeddings\.(position|token_type)_ids")
_CACHE_SCALES = re.compile(r".*\.self_attn\.(\w+\.)?(q|k|v|kv)_(scale|zero_point)")
_ADAPTER_FACTOR = re.compile(r"\.lora_(embedding_)?[AB]\b|\.lora_magnitude_vector")
_ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors", "adapter_model.bin")
_FAULTS_SHOWN = 3


@dataclass
class Bindings:
    """A source's model. Each of its tensors is accounted for in `tensors`, `skipped` or `problems`.

    Attributes:
        metadata: GGUF keys: the file's own, or those that config.json translates to.
        tensors: By GGUF name.
        missing: The source's names for required tensors that it lacks.
        skipped: Tensors that are no part of the text model.
        redundant: Those of `skipped` that nobody would miss, such as a copy of the tied head.
        problems: A sentence for each tensor that is misshapen or unexpected.
        unexpected: The names of the tensors that have no place in the model.
    """

    origin: str
    family: Family
    metadata: dict[str, Any]
    spec: ModelSpec
    tensors: dict[str, Tensor] = field(default_factory=dict)
    missing: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    redundant: set[str] = field(default_factory=set)
    problems: list[str] = field(default_factory=list)
    unexpected: list[str] = field(default_factory=list)

    @property
    def settings(self) -> Settings:
        return self.family.settings(self.metadata, self.origin)

    def check_complete(self) -> None:
        """Raise if any tensor is missing, misshapen or unexpected."""
        missing = [f"Tensor {name!r} is missing." for name in self.missing]
        if not (faults := [*missing[:2], *self.problems, *missing[2:]]):
            return
        hidden = len(faults) - _FAULTS_SHOWN
        more = f" There are {hidden} more such faults." if hidden > 0 else ""
        raise SourceError(
            f"{self.origin} does not hold the model that it describes. "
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

    def warn_of_skipped(self, kept: Collection[str] = (), remedy: str = "") -> None:
        """`kept` are the source's names for a tower's tensors, if those are converted too."""
        ignored = self.redundant.union(kept)
        if skipped := [name for name in self.skipped if name not in ignored]:
            converted = "text model and the vision tower are" if kept else "text model is"
            parts = sorted({_outermost_part(name) for name in skipped})
            warn(
                f"Only the {converted} converted. Left out: {len(skipped)} tensors of "
                f"{', '.join(map(repr, parts)):.300}.{remedy}"
            )

    def add_translated(self, name: str, tensor_spec: TensorSpec, translator: Translator) -> None:
        """Bind the GGUF tensor `name` through `translator`, or record why that fails."""
        try:
            tensor, missing = translator.translate(name, tensor_spec, self.spec)
        except MisshapenError as error:
            self.problems.append(str(error))
            return
        if tensor is not None:
            self.tensors[name] = tensor
        elif tensor_spec.required:
            self.missing += [source for source in missing if source not in self.missing[-2:]]

    def add_unused(self, name: str, *, skipped: bool = False, redundant: bool = False) -> None:
        """Record a tensor that the model does not use. Without a reason, that is a problem."""
        if redundant or _TABLES.fullmatch(name):
            self.skipped.append(name)
            self.redundant.add(name)
        elif skipped or _CACHE_SCALES.fullmatch(name):
            self.skipped.append(name)
        else:
            self.unexpected.append(name)
            self.problems.append(
                f"Tensor {name!r} has no place in a {self.spec.architecture} model."
            )


def bind(checkpoint: Checkpoint) -> Bindings:
    """Bind a checkpoint. Wrong settings raise here, but wrong tensors only in `check_complete`."""
    check_is_model(checkpoint.container)
    container = checkpoint.container
    source = standardized(container, checkpoint.tensors)
    bindings = (_bind_gguf if container.kind == "gguf" else _bind_folder)(container, source)
    bindings.spec = _with_suppressed_tokens(bindings.spec, container)
    bindings.skipped += source.beside
    has_adapter = _warn_of_adapter(container)
    for name in source.strays:
        bindings.add_unused(name, skipped=has_adapter and bool(_ADAPTER_FACTOR.search(name)))
    return bindings


def _bind_gguf(container: Container, source: Standard) -> Bindings:
    origin, metadata, stored = container.origin, source.metadata, source.tensors
    family = family_of_gguf(metadata, origin)
    gguf = family.settings(metadata, origin)
    tokens, embedding = metadata.get("tokenizer.ggml.tokens"), stored.get("token_embd.weight")
    rows = embedding.shape[0] if embedding and embedding.shape else 1
    gguf = gguf.over(
        {gguf.full_name("vocab_size"): len(tokens) if isinstance(tokens, list) else rows}
    )
    bindings = Bindings(origin, family, metadata, _spec(family, gguf, stored.__contains__))
    bindings.spec = replace(bindings.spec, rebalancing=mark_of(metadata))
    _warn_of_lost_pooler(bindings)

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


def _bind_folder(container: Container, source: Standard) -> Bindings:
    origin = container.origin
    if not source.metadata:
        raise SourceError(f"{origin} has no config.json, which says what model its tensors form.")
    family, config = family_of_config(source.metadata, f"{origin}/config.json")
    metadata = family.metadata(config)
    pooling_keys = pooling.keys(container.folder, family.settings(metadata, config.origin))
    metadata |= pooling_keys
    is_tied = heads.is_tied(config, source.tensors, container, needs_head=not pooling_keys)
    rules = (*family.rules, *EXPERT_STACKS, *([heads.HEAD_AS_EMBEDDING] if is_tied else []))
    translator = Translator(rules, source.tensors, family.generated(config))
    promises = family.promised(config)

    def is_promised(name: str) -> bool:
        return any(fnmatchcase(name, pattern) for pattern in promises)

    def has(name: str) -> bool:
        return not is_tied if name == "output.weight" else translator.has(name) or is_promised(name)

    gguf = family.settings(metadata, config.origin)
    bindings = Bindings(origin, family, metadata, _spec(family, gguf, has))
    for name, tensor_spec in expected_tensors(bindings.spec).items():
        bindings.add_translated(
            name,
            tensor_spec._replace(required=tensor_spec.required or is_promised(name)),
            translator,
        )
    unused_head = ["output.weight"] if is_tied else []
    spare = translator.sources_of(spare_names(bindings.spec) + unused_head)
    in_drafts = set(drafts.trailing(source.tensors, len(bindings.spec.layers)))
    for name in translator.unused():
        own_name = source.own_names[name]
        bindings.add_unused(own_name, skipped=name in in_drafts, redundant=name in spare)
    return bindings


def _spec(family: Family, gguf: Settings, has: Has) -> ModelSpec:
    return replace(family.spec(gguf, has), pooling=pooling.spec(gguf, has, family.is_encoder))


def _warn_of_lost_pooler(bindings: Bindings) -> None:
    head = bindings.spec.pooling
    if head is not None and head.labels and not head.has_pooler:
        warn(
            f"{bindings.origin} has a classifier but no pooler, which llama.cpp's converter drops "
            "from BERT rerankers. Its scores are not the model's. Convert the model's folder."
        )


def _with_suppressed_tokens(spec: ModelSpec, container: Container) -> ModelSpec:
    if container.folder is None:
        listed = tokenizer.suppressed_tokens_from_gguf(container.metadata)
    else:
        listed = tokenizer.suppressed_tokens_from_folder(container.folder)
    return replace(spec, suppressed_tokens=tuple(i for i in listed if i < spec.vocab_size))


def _warn_of_adapter(container: Container) -> bool:
    """Warn if a PEFT adapter lies beside the weights, which transformers would apply."""
    folder = container.folder
    if folder is None or not any((folder / name).is_file() for name in _ADAPTER_FILES):
        return False
    warn(
        f"{folder} also holds a PEFT adapter, which is not applied unless the folder is given "
        "with --lora too."
    )
    return True


def _outermost_part(name: str) -> str:
    """`vision_tower` for `model.vision_tower.encoder...`. A layer keeps its number."""
    first, *rest = re.sub(r"^((language_)?model\.)+", "", name).split(".")
    return ".".join([first, *rest[:1]]) if first == "layers" else first
