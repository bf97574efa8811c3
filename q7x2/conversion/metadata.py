"""The keys that describe a model, such as its name and origin, and a user's overrides."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import yaml
from gguf import GGUFValueType

from q7x2.arguments import as_list, suggestion
from q7x2.errors import ArgumentError, Notes, SourceError
from q7x2.io import sampling
from q7x2.io.gguf import rebalanced
from q7x2.io.gguf.layout import VALUE_DTYPES
from q7x2.io.gguf.writer import value_types
from q7x2.io.hub import CARD, HubId, origin_of
from q7x2.io.paths import has_local_path, without_folder
from q7x2.io.sources import PEFT_CONFIG
from q7x2.io.tensor import Tensor
from q7x2.io.text import read_text
from q7x2.reports.checks import usual_type
from q7x2.source import Source

HUB = "https://huggingface.co/"
BASE_MODEL_KEYS = "general.base_model."  # a prefix
_LICENSE_KEYS = "general.license"  # a prefix
COMMIT_KEY = "q7x2.source.commit"
_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.{0,100000}?)\n---", re.DOTALL)
# Fields of the model card, and their GGUF keys.
_CARD_TEXTS = {"license": "license", "license_name": "license.name", "license_link": "license.link"}
_CARD_LISTS = {"tags": "tags", "language": "languages"}
_TAGS = "general.tags"
_MAY_BE_PATHS = ("general.name", "quantize.imatrix.file", "quantize.imatrix.dataset")
# `hf download --local-dir` notes each file's commit on the first line of a file like this.
_DOWNLOAD_NOTE = ".cache/huggingface/download/{}.metadata"
Value = bool | int | float | str
Overrides = Mapping[str, Value] | Iterable[str]
_SPELLED = re.compile(r"\s*([^=]*?)\s*=\s*(int|float|bool|str):(.*)", re.DOTALL)
_KEY = re.compile(r"[!-~]{1,1000}")  # ASCII without spaces
_FIXED = ("general.architecture", "general.alignment", "split.", "q7x2.quantize.", rebalanced.KEY)


def general_keys(folder: Path, tensors: Mapping[str, Tensor], notes: Notes) -> dict[str, Any]:
    keys = {"type": "model", "name": name_of(folder), "size_label": _size_label(tensors)}
    named = {f"general.{key}": value for key, value in keys.items()}
    return named | sampling.to_gguf(folder, notes) | origin_keys(folder, notes)


def _size_label(tensors: Mapping[str, Tensor]) -> str:
    """`135M`, or `8x7B` for experts, by GGUF's naming convention."""
    total = sum(math.prod(tensor.shape) for tensor in tensors.values())
    stacks = [tensor.shape for name, tensor in tensors.items() if name.endswith("_exps.weight")]
    experts = stacks[0][0] if stacks else 0
    in_experts = sum(math.prod(shape) for shape in stacks)
    return gguf.size_label(total, total - in_experts, in_experts // (experts or 1), experts)


def origin_keys(folder: Path, notes: Notes, config: str = "config.json") -> dict[str, Any]:
    """What the folder's model card says, and the repository and commit that it was fetched from.

    A model from the Hub whose card names no base model is its own.
    """
    card, source = _front_matter(folder / CARD, notes), origin_of(folder)
    texts = {key: ",".join(_texts(card, field)) for field, key in _CARD_TEXTS.items()}
    lists = {key: _texts(card, field) for field, key in _CARD_LISTS.items()}
    keys: dict[str, Any] = {f"general.{key}": x for key, x in (texts | lists).items() if x}
    bases = [hub_id.repo for hub_id in map(HubId.parse, _texts(card, "base_model")) if hub_id]
    keys |= base_model_keys(bases or ([source.repo] if source else []))
    if source is not None:
        keys["general.source.repo_url"] = HUB + source.repo
        keys["general.source.url"] = f"{HUB}{source.repo}/tree/{source.revision}"
        keys[COMMIT_KEY] = source.revision
    elif (note := folder / _DOWNLOAD_NOTE.format(config)).is_file():
        keys[COMMIT_KEY] = read_text(note).partition("\n")[0]
    return keys


def stated_tasks(source: Source) -> list[str]:
    """The `pipeline_tag` of a source's card. A GGUF has it, if at all, late among its tags."""
    if (folder := source.container.folder) is not None:
        return _texts(_front_matter(folder / CARD, []), "pipeline_tag")
    return _texts(source.container.metadata, _TAGS)[::-1]


def with_adapters_origin(
    metadata: Mapping[str, Any], source: Source, notes: Notes
) -> dict[str, Any]:
    """The keys, with the source as the base model, and the adapter's name, commit and licence."""
    lora, base = source.lora, source.container.folder
    assert lora is not None
    own = lora.metadata if lora.folder is None else origin_keys(lora.folder, notes, PEFT_CONFIG)
    keys = {key: value for key, value in own.items() if key.startswith(_LICENSE_KEYS)}
    outdated = [_LICENSE_KEYS] if keys else []
    keys["general.finetune"] = name_of(lora.folder) if lora.folder else lora.files[0].stem
    if COMMIT_KEY in own:
        keys["q7x2.adapter.commit"] = own[COMMIT_KEY]
    if base and (on_hub := origin_of(base)):
        keys |= base_model_keys([on_hub.repo])
        outdated.append(BASE_MODEL_KEYS)
    if lora.folder and sampling.from_folder(lora.folder):
        keys |= sampling.to_gguf(lora.folder, notes)
        outdated.append(sampling.PREFIX)
    return {key: x for key, x in metadata.items() if not key.startswith(tuple(outdated))} | keys


def base_model_keys(repos: Sequence[str]) -> dict[str, Any]:
    keys: dict[str, Any] = {"count": len(repos)} if repos else {}
    for number, repo in enumerate(repos):
        owner, _, name = repo.partition("/")
        fields = {"name": name, "organization": owner, "repo_url": HUB + repo}
        keys |= {f"{number}.{field}": value for field, value in fields.items()}
    return {BASE_MODEL_KEYS + key: value for key, value in keys.items()}


def name_of(path: Path) -> str:
    """What a model or an adapter is called. In the Hub's cache, a folder has its commit's name."""
    source = origin_of(path)
    return source.repo.partition("/")[2] if source else path.resolve().name


def _front_matter(path: Path, notes: Notes) -> Mapping[str, Any]:
    """The YAML at the top of a model card."""
    try:
        match = _FRONT_MATTER.match(read_text(path)) if path.is_file() else None
        # The base loader gives only strings, so the language `no` stays Norwegian.
        card = yaml.load(match[1], yaml.BaseLoader) if match else None
    except (SourceError, yaml.YAMLError, RecursionError):
        notes.append(f"{path} is unreadable, so its licence and tags are left out.")
        return {}
    return card if isinstance(card, dict) else {}


def _texts(card: Mapping[str, Any], field: str) -> list[str]:
    values = card[field] if isinstance(card.get(field), list) else [card.get(field)]
    texts = (value for value in values if value and isinstance(value, str))
    return list(dict.fromkeys(filter(is_public, texts)))


def is_public(text: str) -> bool:
    """Whether a card's value may be published. Trainers put the paths that they were given there.

    PEFT's tag `base_model:adapter:NAME` has a Hub id, or else a path.
    """
    is_path = text.startswith("base_model:") and not HubId.parse(text.rpartition(":")[2])
    return not (is_path or has_local_path(text))


def without_local_paths(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """A GGUF's keys without the paths that other tools, such as llama-quantize, leave in them."""
    keys = dict(metadata)
    for key in _MAY_BE_PATHS:
        if isinstance(value := keys.get(key), str):
            keys[key] = without_folder(value)
    if isinstance(tags := keys.get(_TAGS), list) and not all(map(is_public, map(str, tags))):
        keys[_TAGS] = [tag for tag in tags if is_public(str(tag))]
        if not keys[_TAGS]:
            del keys[_TAGS]
    return keys


def parse_overrides(overrides: Overrides) -> dict[str, Value]:
    """Values by key, from a mapping or from texts such as `general.name=str:My model`."""
    pairs = overrides.items() if isinstance(overrides, Mapping) else map(_pair, as_list(overrides))
    values: dict[str, Value] = {}
    for key, given in pairs:
        value = given.item() if isinstance(given, np.generic) else given
        if not (isinstance(key, str) and _KEY.fullmatch(key)):
            raise ArgumentError(f"{key!r:.80} is not a key. Keys are like general.name.")
        if key.startswith(_FIXED):
            raise ArgumentError(f"{key} says how the file is made, so it cannot be overridden.")
        if not isinstance(value, Value) or (isinstance(value, float) and not math.isfinite(value)):
            raise ArgumentError(f"{key} needs an int, a float, a bool or a str, not {value!r:.60}.")
        if values.setdefault(key, value) != value:
            raise ArgumentError(f"{key} is given two values. Remove one.")
    return values


def overridden(
    metadata: Mapping[str, Any], values: Mapping[str, Value], notes: Notes
) -> dict[str, Any]:
    """`metadata` with `values`, each in the type that llama.cpp reads, or else that the key had."""
    result = dict(metadata)
    for key, value in values.items():
        wanted = usual_type(key, str(metadata.get("general.architecture")))
        if key in metadata:
            wanted = wanted or value_types(metadata[key])[0]
        elif wanted is None and (hint := suggestion(key, metadata)):
            notes.append(f"The model has no key {key}, so it is added.{hint}")
        result[key] = value if wanted is None else _typed(key, value, wanted)
    return result


def _pair(text: object) -> tuple[str, Value]:
    if not isinstance(text, str) or not (match := _SPELLED.fullmatch(text)):
        raise ArgumentError(
            f"{text!r:.80} is not KEY=TYPE:VALUE with the type int, float, bool or str, such as "
            "tokenizer.ggml.eos_token_id=int:2."
        )
    key, kind, value = match.groups()
    try:
        if kind == "bool":
            return key, {"true": True, "false": False}[value.strip().lower()]
        return key, int(value) if kind == "int" else float(value) if kind == "float" else value
    except (KeyError, ValueError):
        raise ArgumentError(f"{key:.100} is given {value!r:.60}, which is no {kind}.") from None


def _typed(key: str, value: Value, wanted: str) -> Any:
    if wanted == "ARRAY":
        raise ArgumentError(f"{key} is an array, and only single values can be overridden.")
    dtype = VALUE_DTYPES.get(GGUFValueType[wanted])
    kind = str if dtype is None else type(dtype.type().item())
    if type(value) is not kind:
        raise ArgumentError(
            f"{key} has the type {kind.__name__} ({wanted}), but is given the "
            f"{type(value).__name__} {value!r:.60}. Write it as {key}={kind.__name__}:VALUE."
        )
    try:
        with np.errstate(over="raise"):
            return value if dtype is None else dtype.type(value)
    except (OverflowError, FloatingPointError):
        raise ArgumentError(f"{key} is {wanted}, which cannot hold {value!r:.60}.") from None
