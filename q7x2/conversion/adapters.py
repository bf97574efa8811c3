"""A source's contents with an adapter merged in. Each sum is computed when its tensor is read.

Writing a PEFT adapter as a GGUF adapter, which llama.cpp takes with `--lora`.

The model and the adapter that a command runs for `SOURCE --lora ADAPTER`.
"""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np

from q7x2 import tokenizer
from q7x2.conversion.contents import (
    Contents,
    as_checkpoint,
    in_newer_layout,
    read_contents,
    source_files,
)
from q7x2.conversion.metadata import (
    BASE_MODEL_KEYS,
    COMMIT_KEY,
    base_model_keys,
    name_of,
    origin_keys,
)
from q7x2.conversion.options import Options
from q7x2.errors import ArgumentError, SourceError, warn
from q7x2.io.checkpoint import Checkpoint, open_checkpoint
from q7x2.io.gguf.reader import plain_value
from q7x2.io.gguf.rebalanced import mark_of
from q7x2.io.hub import origin_of
from q7x2.io.names import EMBEDDING, HEAD
from q7x2.io.paths import StrPath
from q7x2.io.recognising import PEFT_CONFIG
from q7x2.io.stored import Container
from q7x2.io.tensor import FLOAT_FORMATS, Tensor
from q7x2.lora.adapter import Changes, LowRank, merged
from q7x2.lora.factors import Lora
from q7x2.lora.gguf_file import SUFFIXES, adapter_keys, as_stored, check_adapter_mark
from q7x2.lora.reading import (
    as_fields,
    gguf_changes,
    needs_merging,
    only_factors,
    open_adapter,
    open_base,
    peft_changes,
    scaled,
    warn_of_towers,
)
from q7x2.models.mapping.bindings import bind
from q7x2.models.mapping.previewing import check_before_download
from q7x2.models.mapping.translation import layer_spec_of
from q7x2.models.recipes import Choice
from q7x2.models.spec import LatentAttention, ModelSpec

_LICENSE_KEYS = "general.license"  # a prefix


def changes_of(adapter: Container, base: Checkpoint) -> Changes:
    check_adapter_mark(mark_of(adapter.metadata), mark_of(base.metadata))
    if adapter.kind == "gguf":
        return gguf_changes(adapter)
    with warnings.catch_warnings(action="ignore"):  # reading the contents has shown them
        bindings = bind(base)
    bindings.check_complete()
    is_at_hand = not (adapter.remote_bytes or base.container.remote_bytes)
    return peft_changes(adapter, bindings, compare=is_at_hand)


def with_adapter(
    contents: Contents, base: Checkpoint, adapter: Container, changes: Changes
) -> tuple[Contents, Checkpoint]:
    """The merged contents, and the same as a checkpoint, for whatever runs the model."""
    architecture = contents.metadata.get("general.architecture")
    if changes.architecture != architecture:
        raise changes.for_another_model(f"it is a {changes.architecture:.60}, not a {architecture}")
    warn_of_towers(changes)
    contents = in_newer_layout(contents, base, {*changes.factors, *changes.whole} - {HEAD})
    tensors = contents.tensors
    is_decoder = contents.settings.get(f"{architecture}.attention.causal", True)
    new = merged(tensors, changes, is_decoder and EMBEDDING in tensors and HEAD not in tensors)
    tokenizer_folder = _tokenizer_folder(adapter)
    keys = _vocabulary_keys(contents, tensors | new, changes, tokenizer_folder)
    contents = replace(
        contents,
        metadata=_with_origin(contents.metadata, base, adapter) | keys,
        tensors=tensors | new,
        inputs=(*contents.inputs, *source_files(adapter)),
        unmerged={name: tensors.get(name) or tensors[EMBEDDING] for name in new},
    )
    return contents, as_checkpoint(contents, base, tokenizer_folder)


@contextmanager
def open_merged(source: StrPath, lora: StrPath | None) -> Iterator[Checkpoint]:
    """The model that `convert` would quantize: the source, with any adapter merged in."""
    with open_checkpoint(source) as base:
        if lora is None:
            yield base
            return
        with open_adapter(lora) as adapter:
            with warnings.catch_warnings(action="ignore"):  # they are about the file, if written
                contents, changes = read_contents(base), changes_of(adapter, base)
                _, model = with_adapter(contents, base, adapter, changes)
            yield model


def restoring_formats(
    choices: Mapping[str, Choice], unmerged: Mapping[str, Tensor], allow_requantize: bool
) -> dict[str, Choice]:
    """The choices, where a tensor that is to be kept as it is gets its format from before merging.

    Raises for a tensor that was quantized and would be so again, unless that is allowed.
    """
    result = dict(choices)
    for name, old in unmerged.items():
        if not choices[name].quantizable and old.has_blocks:
            result[name] = Choice(old.format, old.format, needs_imatrix=False, quantizable=True)
        if old.is_quantized and not (result[name].format in FLOAT_FORMATS or allow_requantize):
            raise ArgumentError(
                f"Tensor {name!r} is {old.format} already, and quantizing it again after merging "
                "the adapter would add to its error. Start from the float model, or pass "
                "--allow-requantize (allow_requantize=True)."
            )
    return result


def _tokenizer_folder(adapter: Container) -> Path | None:
    """The adapter's folder, if the tokenizer that it was trained with is saved there."""
    folder = adapter.folder
    return folder if folder is not None and tokenizer.vocabulary_file(folder) else None


def _vocabulary_keys(
    old: Contents, tensors: Mapping[str, Tensor], changes: Changes, folder: Path | None
) -> dict[str, Any]:
    """The keys that change with the adapter's own tokenizer, and with a resized embedding."""
    if EMBEDDING not in tensors:
        return {}
    rows, keys = tensors[EMBEDDING].shape[0], {}
    if rows != old.tensors[EMBEDDING].shape[0]:
        resized = f"{changes.origin} resizes the embedding to {rows} tokens"
        if folder is None:
            raise SourceError(f"{resized}, but has no tokenizer. Save its tokenizer there too.")
        if HEAD in tensors and tensors[HEAD].shape[0] != rows:
            raise SourceError(f"{resized}, but has no head of that size. Save lm_head in it too.")
        keys[f"{changes.architecture}.vocab_size"] = rows
    if folder is None:
        return keys
    with warnings.catch_warnings(action="ignore"):  # the base's tokenizer has drawn the same
        own = tokenizer.to_gguf(folder, rows, [])
    differing = [k for k, x in own.items() if plain_value(x) != plain_value(old.metadata.get(k))]
    if differing:
        warn(
            f"The tokenizer in {folder} is used, which differs from the base model's in "
            f"{', '.join(differing)}."
        )
    return keys | {key: own[key] for key in differing}


def _with_origin(metadata: dict[str, Any], base: Checkpoint, adapter: Container) -> dict[str, Any]:
    """The keys, with the source as the base model, and the adapter's name, commit and licence."""
    own = adapter.metadata if adapter.folder is None else origin_keys(adapter.folder, PEFT_CONFIG)
    keys = {key: value for key, value in own.items() if key.startswith(_LICENSE_KEYS)}
    outdated = [_LICENSE_KEYS] if keys else []
    keys["general.finetune"] = name_of(adapter.folder) if adapter.folder else adapter.files[0].stem
    if COMMIT_KEY in own:
        keys["q7x2.adapter.commit"] = own[COMMIT_KEY]
    if base.container.folder and (source := origin_of(base.container.folder)):
        keys |= base_model_keys([source.repo])
        outdated.append(BASE_MODEL_KEYS)
    return {key: x for key, x in metadata.items() if not key.startswith(tuple(outdated))} | keys


def adapter_contents(adapter: Container, options: Options, *, download: bool) -> Contents:
    """What the GGUF adapter holds. Without `download`, its base's weights stay on the Hub."""
    assert adapter.folder is not None
    format = _checked_format(adapter, options)
    base = open_base(adapter, options.base, download=download)  # the tensors read from it later
    changes = only_factors(adapter, base, bindings := bind(base))
    _check_for_llama_cpp(changes, bindings.spec)

    def factor(name: str, change: LowRank, which: int) -> np.ndarray:
        return np.ascontiguousarray(as_stored(name, *scaled(change, changes.alpha))[which])

    tensors = {}
    for name, change in changes.factors.items():
        *outer, rows, columns = change.shape
        shapes = [(*outer, change.rank, columns), (*outer, rows, change.rank)]
        if name == EMBEDDING:
            shapes = [(rows, change.rank), (columns, change.rank)]
        for which, (suffix, shape) in enumerate(zip(SUFFIXES, shapes, strict=True)):
            floats = Tensor("F32", shape, partial(factor, name, change, which), (name + suffix,))
            tensors[name + suffix] = floats.encoded(format, name + suffix)
    metadata = (
        adapter_keys(changes.alpha, changes.architecture)
        | {"general.name": name_of(adapter.folder)}
        | origin_keys(adapter.folder, PEFT_CONFIG)
    )
    inputs = (*source_files(adapter), *source_files(base.container))
    return Contents(metadata, metadata, tensors, inputs, is_folder=False)


def _check_for_llama_cpp(changes: Changes, spec: ModelSpec) -> None:
    # llama.cpp applies the embedding's factors to a tied head too, and aborts on their shapes.
    if spec.tied and EMBEDDING in changes.factors:
        raise needs_merging(changes, "changes an embedding that is also the model's head")
    for name in changes.factors:
        is_latent = isinstance(layer_spec_of(spec, name).mixer, LatentAttention)
        if is_latent and ".attn_" in name and ".attn_output." not in name:
            warn(
                f"In latent attention, llama.cpp ignores factors such as those of {name!r}. "
                "q7x2 applies them. For llama.cpp, merge the adapter with --lora."
            )
            return


def _checked_format(adapter: Container, options: Options) -> str:
    """The format of the factors. Raises for an option that applies only to a model."""
    request = options.formats
    recipe = request.recipe if request.quant is not None else None
    format = recipe.base or "F32" if recipe else "F32"
    files = options.lora, options.mmproj, options.imatrix, options.chat_template, options.save_plan
    has_extras = any(files) or options.is_split or options.is_calibrated
    is_plain = replace(request, quant=None).is_default
    if has_extras or not is_plain or format not in FLOAT_FORMATS:
        raise ArgumentError(
            f"{adapter.origin} is a PEFT adapter, which is written whole, in F32, F16 or BF16. To "
            "merge it and quantize the result, give its base model as the source, and it as --lora."
        )
    return format


def source_and_adapter(source: StrPath, lora: StrPath) -> tuple[Any, Lora]:
    """What to load, and the factors to apply to it. The weights stay packed.

    Where a PEFT adapter saves tensors whole, or changes a tied head, the first is a checkpoint that
    has those in place.
    """
    adapter = open_adapter(lora)
    if adapter.kind == "gguf":
        return source, Lora.load(adapter.files[0])
    check_before_download(source)
    base = open_checkpoint(source)
    warn_of_towers(changes := changes_of(adapter, base))
    factors, alpha, architecture = as_fields(changes)
    result = Lora(jax.device_put(factors), alpha, architecture)
    with warnings.catch_warnings(action="ignore"):  # loading gives those that are not about a file
        tensors, whole = bind(base).tensors, dict(changes.whole)
        if HEAD in factors and HEAD not in tensors:  # another object unties it
            whole[HEAD] = replace(whole.get(HEAD) or tensors[EMBEDDING])
        if not whole:
            return source, result
        if whole.get(EMBEDDING, tensors[EMBEDDING]).shape != tensors[EMBEDDING].shape:
            raise needs_merging(changes, "resizes the vocabulary")
        replacements = replace(changes, factors={}, whole=whole)
        return with_adapter(read_contents(base), base, adapter, replacements)[1], result
