"""Deciding all that a conversion will write: keys, formats, files and their sizes.

From chosen formats to tensors that are quantized when they are read.
"""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import gguf
import numpy as np

from q7x2.calibration.imatrix import Imatrix
from q7x2.conversion import repack
from q7x2.conversion.adapters import restoring_formats
from q7x2.conversion.calibrate import CALIBRATION_KEYS, Calibration, calibration_keys
from q7x2.conversion.contents import Contents
from q7x2.conversion.formats import choose
from q7x2.conversion.grids import GRID_FORMAT, tell_of_grids, trained_grids
from q7x2.conversion.importance import (
    IMATRIX_KEYS,
    check_importance,
    fitted_importance,
    imatrix_keys,
    sparing_drafts,
)
from q7x2.conversion.options import Options, parse_size
from q7x2.conversion.overrides import overridden
from q7x2.conversion.write import Conversion, plan_files, summarize
from q7x2.errors import ArgumentError, warn
from q7x2.io.gguf import rebalanced
from q7x2.io.gguf.writer import Shard
from q7x2.io.tensor import FLOAT_FORMATS, Tensor
from q7x2.models.recipes import RECIPES, Choice
from q7x2.quants.formats.table import DTYPES, GGUF_TYPES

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
        on_grid: The tensors that keep a trained grid, and so are not to be rounded again.
    """

    options: Options
    metadata: dict[str, Any]
    tensors: dict[str, Tensor]
    fallbacks: dict[str, str]
    on_grid: tuple[str, ...] = ()

    def shards(self) -> list[Shard]:
        count, size = self.options.split_max_tensors, self.options.split_max_size
        limits = {"max_tensors": count, "max_bytes": None if size is None else parse_size(size)}
        return plan_files(self.options.path, self.metadata, self.tensors, **limits)


def make_plan(
    contents: Contents,
    options: Options,
    imatrix: Imatrix | None,
    calibration: Calibration | None,
    *,
    read: bool = True,
) -> Plan:
    """Choose the formats and check them.

    `calibration` runs the model only to meet a size, and weights are `read` only to see whether
    they repack or lie on a grid. A plan that is made without these is a forecast, and must not be
    written.
    """
    recipe = options.formats.recipe
    only = recipe.base if recipe else None
    tensors = repack.gguf_equivalents(contents.tensors, only, read=read)
    metadata = overridden(_metadata(contents, options, imatrix), options.edits)
    importance = None if imatrix is None else fitted_importance(imatrix, tensors)

    is_guess = options.formats.size is not None and calibration is None
    seeks_grids = read and not is_guess and only not in (*FLOAT_FORMATS, "Q8_0")
    grids = trained_grids(tensors) if seeks_grids else {}
    usable = {} if options.rebalance else grids
    choices = choose(tensors, contents, metadata, options, calibration, usable)
    choices = restoring_formats(choices, contents.unmerged, options.allow_requantize)
    choices = sparing_drafts(tensors, choices, importance)
    if not options.is_calibrated:
        check_importance(tensors, choices, importance, dry_run=options.dry_run)
    formats = storable_formats(tensors, choices)
    converted = encoded_tensors(
        tensors, formats, importance, allow_requantize=options.allow_requantize
    )
    on_grid = {name: each for name, each in usable.items() if formats[name] == GRID_FORMAT}
    converted |= on_grid
    tell_of_grids(grids, formats, options.rebalance)
    if contents.is_folder:
        repack.warn_of_changes(tensors, formats)
        repack.warn_of_old_builds(metadata["general.architecture"], formats)
    if recipe is None and _FILE_TYPE not in options.edits:
        metadata[_FILE_TYPE] = _commonest_file_type(converted)
    fallbacks = {
        name: choice.wanted for name, choice in choices.items() if choice.wanted != choice.format
    }
    return Plan(options, metadata, converted, fallbacks, tuple(on_grid))


def report(plan: Plan) -> Conversion:
    """What the plan will write. Warns if some tensors cannot have the format that was wanted."""
    result = summarize(plan.shards(), plan.fallbacks)
    changes = Counter((wanted, result.formats[name]) for name, wanted in plan.fallbacks.items())
    if changes:
        listed = ", ".join(f"{n} from {old} to {new}" for (old, new), n in changes.most_common())
        warn(
            f"{changes.total()} tensors fall back, as their rows are no multiple of the block: "
            f"{listed}. The model takes {result.bits_per_weight:.2f} bits per weight."
        )
    return result


def _metadata(contents: Contents, options: Options, imatrix: Imatrix | None) -> dict[str, Any]:
    """The source's keys, and those that say how the new file is made.

    Meeting a size needs the header's exact length. So a key whose value is known only later gets
    a placeholder of the same type.
    """
    metadata = contents.metadata | {"general.quantization_version": gguf.GGML_QUANT_VERSION}
    recipe = options.formats.recipe
    if recipe is None:
        metadata[_FILE_TYPE] = 0
    elif recipe.file_type is not None:
        metadata[_FILE_TYPE] = recipe.file_type

    if imatrix is not None:
        origin = imatrix_keys(imatrix, options.imatrix_path)
    elif options.is_calibrated:
        origin = calibration_keys(options.sample, tokens=0)
        origin |= rebalanced.mark_keys("0" * rebalanced.DIGITS if options.rebalance else "")
    else:
        return metadata
    outdated = (IMATRIX_KEYS, CALIBRATION_KEYS)  # they say how the source was made
    return {key: value for key, value in metadata.items() if not key.startswith(outdated)} | origin


def _commonest_file_type(tensors: Mapping[str, Tensor]) -> int:
    """`general.file_type` has no value for a free mix, so it names the commonest format."""
    weights: Counter[str] = Counter()
    for tensor in tensors.values():
        weights[tensor.format] += math.prod(tensor.shape)
    for format, _ in weights.most_common():
        for recipe in RECIPES.values():
            if recipe.base == format and recipe.file_type is not None:
                return recipe.file_type
    return gguf.LlamaFileType.ALL_F32.value


def storable_formats(
    tensors: Mapping[str, Tensor], choices: Mapping[str, Choice]
) -> dict[str, str]:
    """The chosen formats, with F32 for a tensor that is kept but that GGUF cannot hold as it is."""
    return {
        name: choice.format if choice.quantizable or _is_storable(tensors[name]) else "F32"
        for name, choice in choices.items()
    }


def encoded_tensors(
    tensors: Mapping[str, Tensor],
    formats: Mapping[str, str],
    importance: Mapping[str, np.ndarray] | None = None,
    *,
    allow_requantize: bool = False,
) -> dict[str, Tensor]:
    """The tensors in `formats`, in its order. One that has its format already keeps its bits."""
    result, inexact = {}, []
    for name, format in formats.items():
        tensor = tensors[name]
        if format == tensor.format and _is_storable(tensor):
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
        warn(
            f"This conversion is not lossless: {len(inexact)} tensors, such as {inexact[0]!r} "
            f"({tensors[inexact[0]].format}), have no exact GGUF form and are rounded again."
        )
    return result


def _is_storable(tensor: Tensor) -> bool:
    """Whether GGUF can hold the tensor's bytes as they are."""
    is_raw = tensor.format in DTYPES or tensor.read_blocks is not None
    return tensor.has_blocks or (tensor.format in GGUF_TYPES and is_raw)
