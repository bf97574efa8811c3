"""All that a conversion reads, checked against one another from their headers."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from q7x2.calibration.imatrix import Imatrix, check_imatrix_mark
from q7x2.calibration.rebalancing import Rebalancing
from q7x2.conversion.contents import (
    Contents,
    adapter_contents,
    as_source,
    in_newer_layout,
    read_contents,
    with_merged_adapter,
)
from q7x2.conversion.metadata import Value, overridden, without_local_paths
from q7x2.conversion.options import Options
from q7x2.errors import ArgumentError, Notes
from q7x2.io.container import Container
from q7x2.io.gguf import rotations
from q7x2.io.gguf.rebalanced import mark_of
from q7x2.io.paths import StrPath
from q7x2.io.sources import is_mmproj, is_peft
from q7x2.io.tensor import FLOAT_FORMATS
from q7x2.models.mapping.bindings import Bindings
from q7x2.models.recipes import get_recipe
from q7x2.models.vision.spec import TowerSpec
from q7x2.reports.checks import chat_faults, header_faults
from q7x2.source import Source


@dataclass(frozen=True)
class Inputs:
    """A conversion's inputs. No weight has been read.

    Attributes:
        options: With the recipe `COPY` in place of the default, where that suits the source.
        tower: The one that is to be written as an mmproj.
        files: Every file that is read, and that no output may replace.
        rebalancing: What is to be changed before rounding, if that was asked for.
    """

    source: Source
    contents: Contents
    options: Options
    imatrix: Imatrix | None
    tower: Bindings[TowerSpec] | None
    files: list[StrPath]
    rebalancing: Rebalancing | None


def read_inputs(
    source: Source, options: Options, imatrix: Imatrix | None, *, download: bool
) -> Inputs:
    """Raises if they do not fit together. `download` is for the base model of a PEFT source."""
    container, tower, files = source.container, None, [*source.files, *options.input_files()]
    if is_peft(container):
        format = _adapter_format(container, options)
        contents, of_base = adapter_contents(container, options.base, format, download=download)
        files += of_base
    elif options.base is not None:
        raise ArgumentError(
            f"base names the model of a PEFT adapter, but {container.origin} is not one. "
            "To merge an adapter, give the model as the source, and the adapter as --lora."
        )
    else:
        tower = None if options.mmproj is None else _tower(source)
        contents = read_contents(source, tower.stored.own_names.values() if tower else ())
    if options.quant != "COPY" or source.lora:  # a copy is exact
        contents = replace(contents, metadata=without_local_paths(contents.metadata))
    if options.is_calibrated or imatrix is not None:
        rotations.check_unrotated(container, "Calibration" if imatrix is None else "An imatrix")
        contents = in_newer_layout(contents, source, imatrix and list(imatrix))
    contents = with_merged_adapter(contents, source)
    if source.adapter and source.adapter.beside and tower is None:
        contents.notes.append(
            f"{source.adapter.origin} changes the vision tower too, so the base's mmproj does not "
            "fit the result. Convert the base's folder with --lora and --mmproj for one that does."
        )
    contents.check_for_llama_cpp(options.q7x2_only)
    if options.edits:
        contents.notes.extend(_check_edits(contents, source, options.edits))
    if imatrix is not None:
        check_imatrix_mark(imatrix, mark_of(container.metadata))
    rebalancing = _rebalancing(source, contents, options) if options.rebalance else None
    if is_peft(container) or (container.kind == "gguf" and options.edits_only):
        options = replace(options, quant="COPY", override_kv=options.edits, chat_template=None)
    return Inputs(source, contents, options, imatrix, tower, files, rebalancing)


def _adapter_format(adapter: Container, options: Options) -> str:
    """The format of the factors. Raises for an option that applies only to a model."""
    format = get_recipe(options.quant or "F32").base or "F32"
    has_extras = any((options.mmproj, options.chat_template, options.save_plan, options.is_split))
    if has_extras or options.shapes_tensors or format not in FLOAT_FORMATS:
        raise ArgumentError(
            f"{adapter.origin} is a PEFT adapter, which is written whole, in F32, F16 or BF16. To "
            "merge it and quantize the result, give its base model as the source, and it as --lora."
        )
    return format


def _rebalancing(source: Source, contents: Contents, options: Options) -> Rebalancing:
    if is_mmproj(source.container):
        raise ArgumentError(
            f"--rebalance changes a whole model, and {source.container.origin} is not one. Give "
            "the model as the source, with --lora for an adapter or --mmproj for a tower."
        )
    rebalancing = Rebalancing(source.spec, contents.tensors)
    tensors = contents.tensors | contents.unmerged
    rebalancing.check(tensors, mark_of(contents.metadata), options.allow_requantize)
    return rebalancing


def _tower(source: Source) -> Bindings[TowerSpec]:
    if source.container.folder is None:
        raise ArgumentError(
            f"--mmproj writes the tower of a safetensors model, but {source.container.origin} is a "
            "GGUF. To quantize an existing mmproj, convert that file by itself."
        )
    return source.tower.complete()


def _check_edits(contents: Contents, source: Source, edits: Mapping[str, Value]) -> Notes:
    """Raise if the edits cause a fault. One that the source has already may stay."""
    if rotations.is_rotated(edits):
        raise ArgumentError(
            f"The {rotations.PREFIX}* keys say how the weights are stored, and cannot be set."
        )
    edited = as_source(replace(contents, metadata=overridden(contents.metadata, edits, [])), source)
    if faults := header_faults(edited):
        before = header_faults(as_source(contents, source))
        # A template that is given must render, even if the source's failed in the same way.
        faults = [f for f in faults if f not in before or f.partition(" ")[0] in edits]
    if faults:
        raise ArgumentError(f"The changed metadata would spoil the file. {' '.join(faults[:3])}")
    changes_tokenizer = any(key.startswith("tokenizer.") for key in edits)
    return list(chat_faults(edited.container.metadata)) if changes_tokenizer else []
