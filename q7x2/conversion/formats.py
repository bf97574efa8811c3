"""Choosing each tensor's format, by a recipe, a plan or a size, and fitting an imatrix to them."""

import math
import re
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from q7x2.calibration.imatrix import Imatrix
from q7x2.conversion.calibrate import Calibration
from q7x2.conversion.inputs import Inputs
from q7x2.conversion.options import Options
from q7x2.conversion.plan_file import checked_format, matrices, read_plan
from q7x2.conversion.repack import GRID_FORMAT
from q7x2.conversion.sizes import byte_budget
from q7x2.conversion.write import exact_size
from q7x2.errors import ArgumentError, Notes
from q7x2.io.gguf.layout import alignment_of, padded
from q7x2.io.names import in_draft_layers, in_indexer, layer_of
from q7x2.io.paths import without_folder
from q7x2.io.tensor import FLOAT_FORMATS, Tensor
from q7x2.models.recipes import (
    Choice,
    choose_formats,
    fallback,
    name_pattern,
    needs_imatrix,
    writing_order,
)
from q7x2.quants.formats.table import BLOCKS, DTYPES, GGUF_TYPES, byte_count

# The budget is counted in at most this many steps, which bounds the time and memory. Sizes are
# rounded up to whole steps, so on average each tensor wastes half a step.
BUDGET_STEPS = 1 << 16
# The format with the least error at each size, smallest first: those with blocks of 256 weights,
# and for rows that do not fit them, those with blocks of 32.
_BLOCKS_OF_256 = "IQ2_XXS IQ2_XS IQ2_S Q2_K IQ3_XXS IQ3_S IQ4_XS Q4_K Q5_K Q6_K"
_BLOCKS_OF_32 = "IQ4_NL Q4_1 Q5_0 Q5_1"
IMATRIX_KEYS = "quantize.imatrix."  # the prefix of the keys that record an imatrix
# What a model may lack, though it ran: a tied head, vision and audio towers, and draft layers.
_LEFT_OUT = re.compile(r"output\.weight$|(v|a|mm|mtp|nextn)\.")
DRAFT_FORMAT = "Q4_K"  # for a draft layer under a size, or where it lacks the importance it needs
_MAX_TEXT_BYTES = 127  # llama-quantize cuts these keys' text to this length


def choose(
    tensors: Mapping[str, Tensor],
    inputs: Inputs,
    metadata: Mapping[str, Any],
    calibration: Calibration | None,
    on_grid: Collection[str],
    notes: Notes,
) -> dict[str, Choice]:
    """The choice for every tensor, in writing order. `metadata` is that of the new file.

    Without `calibration`, the formats for a size are a guess. The tensors `on_grid` lose
    nothing in Q4_0, so neither its recipe nor a size gives them more bits.
    """
    contents, options = inputs.contents, inputs.options
    for pattern, _ in options.tensor_types:
        if not any(map(name_pattern(pattern).search, matrices(tensors))):
            notes.append(
                f"The tensor pattern {pattern!r} matches no matrix that can be quantized, so it "
                "has no effect. A dry run lists the tensors' names."
            )
    if (recipe := options.recipe) is not None:
        choices = choose_formats(
            tensors,
            contents.settings,
            recipe,
            has_imatrix=options.imatrix is not None or options.is_calibrated,
            pure=options.pure,
            tensor_types=options.tensor_types,
            output_type=options.output_type,
            embedding_type=options.embedding_type,
            notes=notes,
        )
        if recipe.base == GRID_FORMAT and not options.has_pins:
            choices |= dict.fromkeys(on_grid, _fixed(GRID_FORMAT))
        if contents.is_folder and recipe.base in BLOCKS and not options.has_pins:
            # More bits could not bring back what a repacked tensor has lost.
            kept = [name for name in choices if tensors[name].format == recipe.base]
            choices |= dict.fromkeys(kept, _fixed(recipe.base))
    else:
        choices = choose_formats(tensors, contents.settings, "COPY")
        if options.plan is not None:
            formats = read_plan(options.plan, tensors) | _pinned_formats(tensors, options)
        else:
            if calibration is not None:  # now, as measuring takes long
                inputs.source.note(*notes)
            others = storable_formats(tensors, choices)
            formats = _formats_for_size(tensors, metadata, others, options, calibration, on_grid)
        for name, format in formats.items():
            is_needed = format != tensors[name].format and needs_imatrix(name, format)
            choices[name] = _fixed(format, is_needed)
    return _restoring_formats(choices, contents.unmerged, options.allow_requantize)


def _fixed(format: str, needs_imatrix: bool = False) -> Choice:
    return Choice(format, format, needs_imatrix=needs_imatrix, quantizable=True)


def _restoring_formats(
    choices: Mapping[str, Choice], unmerged: Mapping[str, Tensor], allow_requantize: bool
) -> dict[str, Choice]:
    """The choices, where a tensor that is to be kept as it is gets its format from before merging.

    Raises for a tensor that was quantized and would be so again, unless that is allowed.
    """
    result = dict(choices)
    for name, old in unmerged.items():
        if not choices[name].quantizable and old.has_blocks:
            result[name] = _fixed(old.format)
        if old.is_quantized and not (result[name].format in FLOAT_FORMATS or allow_requantize):
            raise ArgumentError(
                f"Tensor {name!r} is {old.format} already, and quantizing it again after merging "
                "the adapter would add to its error. Start from the float model, or pass "
                "--allow-requantize (allow_requantize=True)."
            )
    return result


def storable_formats(
    tensors: Mapping[str, Tensor], choices: Mapping[str, Choice]
) -> dict[str, str]:
    """The chosen formats, with F32 for a tensor that is kept but that GGUF cannot hold as it is."""
    return {
        name: choice.format if choice.quantizable or is_storable(tensors[name]) else "F32"
        for name, choice in choices.items()
    }


def is_storable(tensor: Tensor) -> bool:
    """Whether GGUF can hold the tensor's bytes as they are."""
    is_raw = tensor.format in DTYPES or tensor.read_blocks is not None
    return tensor.has_blocks or (tensor.format in GGUF_TYPES and is_raw)


def _pinned_formats(tensors: Mapping[str, Tensor], options: Options) -> dict[str, str]:
    """The formats that the user fixed by name, which override a plan or a size."""
    head = r"^output\." if "output.weight" in tensors else r"^token_embd\."
    pins = [
        (r"token_embd\.weight$", options.embedding_type),
        (head, options.output_type),
        *options.tensor_types,
    ]
    formats = {}
    for pattern, format in reversed(pins):  # so that the first match wins
        if format:
            for name in filter(name_pattern(pattern).search, matrices(tensors)):
                formats[name] = checked_format(name, tensors[name], format)
    return formats


def _formats_for_size(
    tensors: Mapping[str, Tensor],
    metadata: Mapping[str, Any],
    unchanged: dict[str, str],
    options: Options,
    calibration: Calibration | None,
    on_grid: Collection[str],
) -> dict[str, str]:
    """The matrices' formats with the least predicted KL divergence within the requested size.

    `unchanged` gives the formats of the other tensors, which count toward the size too.
    """
    allowed = {name: candidates(tensors[name].shape[-1]) for name in matrices(tensors)}
    for name in on_grid:
        row_bytes = partial(byte_count, name, shape=tensors[name].shape[-1:])
        smaller = [each for each in allowed[name] if row_bytes(each) < row_bytes(GRID_FORMAT)]
        allowed[name] = (*smaller, GRID_FORMAT)
    for name in in_draft_layers(allowed):  # their errors cost speed, which KL divergence misses
        allowed[name] = (fallback(DRAFT_FORMAT, tensors[name].shape[-1]),)
    for name in filter(in_indexer, allowed):  # nor does a gradient reach these
        allowed[name] = allowed[name][-1:]
    for name, format in _pinned_formats(tensors, options).items():
        allowed[name] = (format,)
    smallest = {name: formats[0] for name, formats in allowed.items()}
    for name, format in smallest.items():
        tensors[name].check_requantizing(format, name, options.allow_requantize)

    assert options.size is not None
    weights = sum(math.prod(tensor.shape) for tensor in tensors.values())
    budget = byte_budget(options.size, weights)
    least = exact_size(metadata, tensors, unchanged | smallest)
    if budget < least:
        raise ArgumentError(
            f"No file of this model fits {budget} bytes. The smallest possible size is "
            f"{least} bytes ({least / 1e6:,.1f} MB, {8 * least / weights:.2f}bpw)."
        )

    costs = calibration.costs(allowed) if calibration else _guessed_costs(tensors, allowed)
    costs |= {(name, GRID_FORMAT): 0.0 for name in on_grid if GRID_FORMAT in allowed[name]}
    alignment = alignment_of(metadata)
    prices: dict[str, dict[str, Price]] = {name: {} for name in allowed}
    for (name, format), cost in costs.items():
        size = padded(byte_count(name, format, tensors[name].shape), alignment)
        prices[name][format] = Price(size, cost)
    return allocate(prices, spare=budget - least)


def _guessed_costs(
    tensors: Mapping[str, Tensor], allowed: Mapping[str, Sequence[str]]
) -> dict[tuple[str, str], float]:
    """As if all weights mattered alike: each further bit quarters a weight's squared error."""
    costs = {}
    for name, formats in allowed.items():
        weights = max(math.prod(shape := tensors[name].shape), 1)
        for format in formats:
            costs[name, format] = weights * 4 ** (-8 * byte_count(name, format, shape) / weights)
    return costs


class Price(NamedTuple):
    """What a tensor takes in one format: its `size` in bytes, and its `cost` in quality."""

    size: int
    cost: float


def candidates(columns: int) -> tuple[str, ...]:
    """The formats worth trying for rows of this length, smallest first."""
    if columns % 32:
        return ("F16",)
    formats = _BLOCKS_OF_32 if columns % 256 else _BLOCKS_OF_256
    return (*formats.split(), "Q8_0")


def allocate(prices: Mapping[str, Mapping[str, Price]], spare: int) -> dict[str, str]:
    """A format for each tensor, with the least total cost.

    Args:
        prices: By the tensor's name, then by format.
        spare: How many bytes the result may take beyond each tensor's smallest format.
    """
    unit = max(1, -(-spare // BUDGET_STEPS))  # bytes in a step
    # Dynamic programming: `best[room]` is the least cost of the tensors so far in `room` steps.
    best = np.zeros(spare // unit + 1)
    steps, winners = {}, {}
    for name, by_format in prices.items():
        least = min(price.size for price in by_format.values())
        steps[name] = [-(-(price.size - least) // unit) for price in by_format.values()]
        costs = np.full((len(by_format), len(best)), np.inf)
        for row, taken, price in zip(costs, steps[name], by_format.values(), strict=True):
            row[taken:] = best[: max(len(best) - taken, 0)] + price.cost
        best = costs.min(0)
        winners[name] = costs.argmin(0).astype(np.uint8)

    # Walk back from the full budget, to find the formats that gave its cost.
    room, chosen = len(best) - 1, {}
    for name in reversed(list(prices)):
        winner = winners[name][room]
        chosen[name] = list(prices[name])[winner]
        room -= steps[name][winner]
    return {name: chosen[name] for name in prices}


def fitted_importance(imatrix: Imatrix, tensors: Mapping[str, Tensor]) -> dict[str, np.ndarray]:
    """The importance of each tensor that has an entry. Raises unless every entry fits."""
    drafts = in_draft_layers(list(imatrix))
    found = {}
    for name in writing_order(imatrix):
        if name in tensors:
            found[name] = imatrix.importance(name, tensors[name].shape)
        elif not (name in drafts or _LEFT_OUT.match(name)):
            raise ArgumentError(
                f"The imatrix has an entry for {name!r}, but the model has no such tensor. "
                "Use an imatrix that was collected on this model."
            )
    return {name: values for name, values in found.items() if values is not None}


def sparing_drafts(
    tensors: Mapping[str, Tensor], choices: Mapping[str, Choice], measured: Collection[str]
) -> dict[str, Choice]:
    """The choices, with more bits for a draft tensor that needs to be `measured` and is not."""
    result = dict(choices)
    for name in in_draft_layers(tensors) - set(measured):
        if choices[name].needs_imatrix:
            format = fallback(DRAFT_FORMAT, tensors[name].shape[-1])
            result[name] = Choice(format, DRAFT_FORMAT, needs_imatrix=False, quantizable=True)
    return result


def check_importance(
    tensors: Mapping[str, Tensor],
    choices: Mapping[str, Choice],
    importance: Mapping[str, np.ndarray] | None,
    *,
    dry_run: bool = False,
) -> Notes:
    """Refuse formats that are useless without importance, and note gaps in an imatrix."""
    uncovered = {name: choice for name, choice in choices.items() if name not in (importance or {})}
    for name, choice in uncovered.items():
        if choice.needs_imatrix:
            cause = "none is given" if importance is None else "the one given has no entry for it"
            message = (
                f"Tensor {name!r} would be {choice.format}, which needs an imatrix, "
                f"and {cause}. Collect one with `q7x2 imatrix` and pass it with --imatrix "
                "(imatrix= in Python), or choose a larger recipe."
            )
            if not dry_run:
                raise ArgumentError(message)
            return [message]

    drafts = in_draft_layers(tensors)
    gaps = [
        name
        for name, choice in uncovered.items()
        if layer_of(name) is not None  # an imatrix usually covers only the layers
        and name not in drafts  # which most programs leave out
        and choice.format in BLOCKS
        and choice.format != tensors[name].format
    ]
    if importance is None or not gaps:
        return []
    return [
        f"The imatrix has no entry for {len(gaps)} tensors, first {gaps[0]!r}, so they are "
        "encoded without one. Check that it was collected on this model."
    ]


def imatrix_keys(imatrix: Imatrix, path: Path | None = None) -> dict[str, Any]:
    """The keys in which llama-quantize records an imatrix. Of its path, only the name is kept."""
    keys = {
        "file": _shortened(path.name) if path else None,
        "dataset": _shortened(without_folder(imatrix.datasets[0])) if imatrix.datasets else None,
        "entries_count": len(imatrix),
        "chunks_count": imatrix.chunk_count or None,
    }
    return {IMATRIX_KEYS + key: value for key, value in keys.items() if value is not None}


def _shortened(text: str) -> str:
    return text.encode(errors="replace")[:_MAX_TEXT_BYTES].decode(errors="ignore")
