"""Deciding all that a conversion will write: keys, formats, files and their sizes."""

import math
import operator
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import gguf
import numpy as np

from q7x2.calibration.imatrix import Imatrix
from q7x2.conversion import repack
from q7x2.conversion.calibrate import CALIBRATION_KEYS, Calibration, calibration_keys
from q7x2.conversion.formats import (
    IMATRIX_KEYS,
    check_importance,
    choose,
    fitted_importance,
    imatrix_keys,
    is_storable,
    sparing_drafts,
    storable_formats,
)
from q7x2.conversion.inputs import Inputs
from q7x2.conversion.metadata import overridden
from q7x2.conversion.options import Options
from q7x2.conversion.repack import GRID_FORMAT, grid_notes, trained_grids
from q7x2.conversion.write import plan_files, summarize
from q7x2.errors import ArgumentError, Notes
from q7x2.inference.drafts import StreamedDraft, with_draft
from q7x2.inference.streaming import StreamedModel
from q7x2.io.gguf import rebalanced
from q7x2.io.gguf.writer import Shard
from q7x2.io.names import in_draft_layers
from q7x2.io.tensor import FLOAT_FORMATS, Tensor
from q7x2.lora.rounding import Rounding
from q7x2.models.recipes import RECIPES, Recipe
from q7x2.quants.formats.table import byte_count
from q7x2.quants.quantizers.catalog import uses_importance

_FILE_TYPE = "general.file_type"
# How the keys start that say how a file's tensors were made.
MAKING_KEYS = (
    "general.quantization_version",
    _FILE_TYPE,
    IMATRIX_KEYS,
    CALIBRATION_KEYS,
    rebalanced.KEY,
)


@dataclass(frozen=True)
class Plan:
    """A conversion that is ready to be written.

    Attributes:
        metadata: The keys of the GGUF.
        tensors: In their new formats. Each is quantized only when it is read.
        fallbacks: The format that was wanted for each tensor whose rows do not fit it.
        on_grid: The tensors that keep a trained grid or an adapter's change, and so are not to be
            rounded again.
        rounding: Of the tensors that an adapter changes.
        importance: For the tensors that an imatrix helps to round, other than those `on_grid`.
    """

    options: Options
    metadata: dict[str, Any]
    tensors: dict[str, Tensor]
    fallbacks: dict[str, str]
    on_grid: tuple[str, ...] = ()
    notes: Sequence[str] = ()
    rounding: Rounding = field(default_factory=Rounding)
    importance: Mapping[str, np.ndarray] = field(default_factory=dict)

    def shards(self) -> list[Shard]:
        limits = {
            "max_tensors": self.options.split_max_tensors,
            "max_bytes": self.options.split_max_size,
        }
        return plan_files(self.options.output, self.metadata, self.tensors, **limits)


def make_plan(inputs: Inputs, calibration: Calibration | None, *, read: bool = True) -> Plan:
    """Choose the formats and check them.

    `calibration` runs the model only to meet a size, and weights are `read` only to see whether
    they repack or lie on a grid. A plan that is made without these is a forecast, and must not be
    written.
    """
    contents, options, imatrix, notes = inputs.contents, inputs.options, inputs.imatrix, Notes()
    only = options.recipe.base if options.recipe else None
    tensors = repack.gguf_equivalents(contents.tensors, only, read=read)
    metadata = overridden(_metadata(inputs, imatrix), options.edits, notes)
    importance = None if imatrix is None else fitted_importance(imatrix, tensors)
    is_guess = options.size is not None and calibration is None
    seeks_grids = read and not is_guess and only not in (*FLOAT_FORMATS, "Q8_0")
    grids = trained_grids(tensors | contents.unmerged) if seeks_grids else {}
    usable = {} if options.rebalance else grids
    choices = choose(tensors, inputs, metadata, calibration, usable, notes)
    choices = sparing_drafts(tensors, choices, importance or _to_be_measured(inputs))
    if not options.is_calibrated:
        notes += check_importance(tensors, choices, importance, dry_run=options.dry_run)
    formats = storable_formats(tensors, choices)
    converted = encoded_tensors(tensors, formats, notes, importance, options.allow_requantize)
    on_grid = {name: each for name, each in usable.items() if formats[name] == GRID_FORMAT}
    rounding = Rounding()
    merges = _rounded_merges(inputs, formats, on_grid, importance or {}, rounding)
    on_grid = {name: x for name, x in on_grid.items() if name not in contents.unmerged} | merges
    converted |= on_grid
    rounded = {x for x in formats if formats[x] != tensors[x].format and x not in on_grid}
    informed = {name: x for name, x in (importance or {}).items() if uses_importance(formats[name])}
    if not (options.is_calibrated or (rounded | merges.keys()) & informed.keys()):
        keys = _metadata(inputs, None)
        is_rounded_anew = any(formats[name] not in FLOAT_FORMATS for name in rounded)
        if imatrix or is_rounded_anew:
            metadata = overridden(
                _without_origin(keys) if is_rounded_anew else keys, options.edits, []
            )
    informed = {name: x for name, x in informed.items() if name in rounded}
    notes += grid_notes(grids, formats, options.rebalance)
    if contents.is_folder:
        notes += repack.other_changes(tensors, formats)
        notes += repack.needs_of_llama_cpp(metadata["general.architecture"], formats)
    if options.recipe is None and _FILE_TYPE not in options.edits:
        metadata[_FILE_TYPE] = file_type(converted)
    fallbacks = {name: each.wanted for name, each in choices.items() if each.wanted != each.format}
    plan = Plan(options, metadata, converted, fallbacks, tuple(on_grid), notes, rounding, informed)
    if changes := Counter((wanted, formats[name]) for name, wanted in fallbacks.items()):
        listed = ", ".join(f"{n} from {old} to {new}" for (old, new), n in changes.most_common())
        notes.append(
            "Tensors whose rows are no multiple of the block fall back: "
            f"{listed}. The model takes {summarize(plan.shards(), {}).bits_per_weight:.2f} "
            "bits per weight."
        )
    return plan


def _to_be_measured(inputs: Inputs) -> list[str]:
    """The draft's matrices, if calibration will run them, or a batch that has no imatrix yet."""
    will_run = inputs.options.is_calibrated or (inputs.imatrix is not None and not inputs.imatrix)
    if not (will_run and in_draft_layers(inputs.contents.tensors)):
        return []
    spec, tensors = inputs.source.model
    draft = StreamedDraft.of(with_draft(StreamedModel(spec, "float32", tensors), inputs.source))
    return [] if draft is None else draft.measured


def _rounded_merges(
    inputs: Inputs,
    formats: Mapping[str, str],
    on_grid: Mapping[str, Tensor],
    importance: Mapping[str, np.ndarray],
    rounding: Rounding,
) -> dict[str, Tensor]:
    """The matrices that an adapter changes, rounded so that the change survives.

    Calibration rounds those that it takes off their old grid, where any rounding is unbiased: by
    rebalancing, or into a quantized format of fewer bits.
    """
    options, result = inputs.options, {}
    for name, before in ({} if options.rebalance else inputs.contents.unmerged).items():
        after, format, weights = inputs.contents.tensors[name], formats[name], importance.get(name)
        if format in ("F32", after.format) or len(after.shape) < 2:
            continue
        if options.is_calibrated and name not in on_grid and format not in FLOAT_FORMATS:
            sizes = (byte_count(name, x, before.shape) for x in (format, before.format))
            if not before.has_blocks or operator.lt(*sizes):
                continue
        unchanged = on_grid.get(name) or before.encoded(format, name, weights)
        result[name] = rounding.rounded(name, before, after, unchanged, weights)
    return result


def _metadata(inputs: Inputs, imatrix: Imatrix | None) -> dict[str, Any]:
    """The source's keys, and those that say how the new file is made.

    Meeting a size needs the header's exact length. So a key whose value is known only later gets
    a placeholder of the same type.
    """
    options = inputs.options
    metadata = inputs.contents.metadata | {"general.quantization_version": gguf.GGML_QUANT_VERSION}
    if (recipe := options.recipe) is None:
        metadata[_FILE_TYPE] = 0
    elif recipe.file_type is not None:
        metadata[_FILE_TYPE] = recipe.file_type

    if imatrix is not None:
        origin = imatrix_keys(imatrix, options.imatrix_path)
    elif options.is_calibrated:
        origin = calibration_keys(inputs, tokens=0)
        origin |= rebalanced.mark_keys("0" * rebalanced.DIGITS if options.rebalance else "")
    else:
        return metadata
    return _without_origin(metadata) | origin


def _without_origin(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """Without the keys that say how the source was rounded."""
    outdated = IMATRIX_KEYS, CALIBRATION_KEYS
    return {key: value for key, value in metadata.items() if not key.startswith(outdated)}


def file_type(tensors: Mapping[str, Tensor], recipe: Recipe | None = None) -> int:
    """`general.file_type` has no value for a free mix, so there it names the commonest format."""
    weights: Counter[str] = Counter()
    for tensor in tensors.values():
        weights[tensor.format] += math.prod(tensor.shape)
    alike = (x for format, _ in weights.most_common() for x in RECIPES.values() if x.base == format)
    types = (each.file_type for each in (recipe, *alike) if each is not None)
    return next((each for each in types if each is not None), gguf.LlamaFileType.ALL_F32.value)


def encoded_tensors(
    tensors: Mapping[str, Tensor],
    formats: Mapping[str, str],
    notes: Notes,
    importance: Mapping[str, np.ndarray] | None = None,
    allow_requantize: bool = False,
) -> dict[str, Tensor]:
    """The tensors in `formats`, in its order. One that has its format already keeps its bits."""
    result, inexact = {}, []
    for name, format in formats.items():
        tensor = tensors[name]
        if format == tensor.format and is_storable(tensor):
            result[name] = tensor
            continue
        if tensor.is_quantized and not tensor.has_blocks:
            if not (format in FLOAT_FORMATS or allow_requantize):
                raise ArgumentError(
                    f"Tensor {name!r} is {tensor.format} with no exact GGUF form in {format}, so "
                    "this is not lossless. Start from the float model, keep the values with the "
                    "recipe COPY, or pass --allow-requantize (allow_requantize=True)."
                )
            if format != "F32":
                inexact.append(name)
        tensor.check_requantizing(format, name, allow_requantize)
        result[name] = tensor.encoded(format, name, (importance or {}).get(name))
    if inexact:
        notes.append(
            f"This conversion is not lossless: {len(inexact)} tensors, such as {inexact[0]!r} "
            f"({tensors[inexact[0]].format}), have no exact GGUF form and are rounded again."
        )
    return result
