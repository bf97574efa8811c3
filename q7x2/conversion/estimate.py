"""Estimating the memory and disk that a conversion takes, and stopping one that lacks the room.

Memory is what the process allocates on a CPU. Mapped files do not count: the system drops their
pages when it needs room. `benchmarks/needs.py` and `any_size.py` compare estimates with runs.
"""

import math
import os
import shutil
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from q7x2.calibration.correction import corrected_matrices
from q7x2.calibration.hessians import packed_size
from q7x2.calibration.parallel import HELD_VALUES
from q7x2.calibration.rebalancing import SLAB_WEIGHTS
from q7x2.calibration.self_text import (
    check_can_write,
    sample_length,
    sampling_bytes,
)
from q7x2.conversion.calibrate import may_lose_sinks, survey_folder
from q7x2.conversion.formats import candidates
from q7x2.conversion.inputs import Inputs
from q7x2.conversion.plan import Plan
from q7x2.conversion.sample import CHUNK_TOKENS, SampleText, gradient_chunks
from q7x2.conversion.write import Conversion
from q7x2.errors import OutputError, warn
from q7x2.io.atomic import reported
from q7x2.io.container import StoredTensor
from q7x2.io.display import in_units
from q7x2.io.hub import cache_folder
from q7x2.io.names import EXPERTS_SUFFIX
from q7x2.io.paths import StrPath, expand_home
from q7x2.io.resume import saved_bytes
from q7x2.io.sources import is_mmproj
from q7x2.io.tensor import STREAMED_WEIGHTS, Slabs, Tensor
from q7x2.models.expected import expected_in_layer, expected_tensors, matrices_by_input
from q7x2.models.spec import LayerSpec, ModelSpec
from q7x2.quants.formats import get_format
from q7x2.quants.formats.table import BLOCKS, byte_count
from q7x2.quants.quantizers.catalog import get_quantizer
from q7x2.quants.quantizers.feedback import row_panels

_PYTHON_AND_JAX = 85e6
# Compiling quantizers: any at all, the first that searches, and each further one that does.
_COMPILER, _FIRST_SEARCH, _FURTHER_SEARCH = 25e6, 145e6, 15e6
# For each token and merge of a vocabulary: one that is read from a GGUF, or converted.
_READ_STRING, _CONVERTED_STRING = 200, 700
_FLOAT = 4  # bytes
_BASE, _SAMPLING = 450e6, 50e6  # Python, JAX and the programs of rounding; those of sampling
_RUNNING = 150e6  # the programs and activations of the search for attention sinks
_PER_FORMAT = 40e6  # the programs for each format that a size is chosen among
_PER_TOKEN = 1000  # of the vocabulary: the source's keys, and the tokenizer
_FACTOR_COPIES = 8  # of a Hessian, while it is factored
_CORRECTED_COPIES = 12  # of a matrix, while it is corrected; fitted to peaks
_PER_WIDTH = 300e3  # for the passes through the model; fitted to peaks, as the programs' sizes are


class Needs(NamedTuple):
    memory: int
    disk: int  # for temporary files and saved progress


def estimate(inputs: Inputs, plan: Plan) -> Needs:
    options, sources = inputs.options, inputs.contents.tensors
    strings = sum(len(value) for value in plan.metadata.values() if isinstance(value, list))
    vocabulary = strings * (_CONVERTED_STRING if inputs.contents.is_folder else _READ_STRING)
    held = max(_held(name, sources.get(name, new), new) for name, new in plan.tensors.items())
    memory = int(_PYTHON_AND_JAX + _compiling(inputs, plan) + vocabulary + held)

    rounded = sum(byte_count(name, new.format, new.shape) for name, new in plan.tensors.items())
    saved = rounded * options.is_calibrated
    if not (options.is_calibrated or options.size) or is_mmproj(inputs.source.container):
        if inputs.imatrix is not None and may_lose_sinks(inputs.source):
            memory += int(
                _RUNNING + _FLOAT * max(map(_resident_weights, inputs.source.spec.layers))
            )
        return Needs(memory, saved)
    text = SampleText(inputs.source, options)
    formats = {name: tensor.format for name, tensor in plan.tensors.items()}
    running = calibration_needs(
        _with_draft(inputs),
        text.count,
        own_chunks=text.least_own,
        has_hessians=options.is_calibrated,
        chooses_formats=options.size is not None,
        is_corrected=options.is_calibrated
        and bool(corrected_matrices(inputs.source.spec, formats)),
    )
    return Needs(max(memory, running.memory), running.disk + saved)


def survey_bytes(inputs: Inputs) -> int:
    """What calibration saves whatever the formats are."""
    has_hessians = inputs.options.is_calibrated and not is_mmproj(inputs.source.container)
    return sum(map(_hessian_bytes, _with_draft(inputs).layers)) if has_hessians else 0


def kept_bytes(inputs: Inputs, folder: Path | None) -> int:
    """How much of that a batch has in this folder already."""
    own = 0 if folder is None else saved_bytes(survey_folder(folder, inputs.options))
    return min(own, survey_bytes(inputs)) if own else 0


def _with_draft(inputs: Inputs) -> ModelSpec:
    spec, draft = inputs.source.spec, inputs.source.drafts.layer
    return spec if draft is None else replace(spec, layers=(*spec.layers, draft))


def _compiling(inputs: Inputs, plan: Plan) -> float:
    sources, has_imatrix = inputs.contents.tensors, inputs.options.imatrix is not None
    changed = {
        t.format for name, t in plan.tensors.items() if t.format != sources.get(name, t).format
    }
    quantizers = [get_quantizer(get_format(format)) for format in changed & BLOCKS.keys()]
    searches = sum(
        (each.informed if has_imatrix else each.plain) is not None for each in quantizers
    )
    searching = _FIRST_SEARCH + _FURTHER_SEARCH * (searches - 1) if searches else 0
    return _COMPILER + searching if quantizers else 0


def _held(name: str, source: Tensor, new: Tensor) -> int:
    """The bytes in memory while one tensor is written: before its change of format, and after."""
    if isinstance(new.read_blocks, Slabs):
        return 2 * _FLOAT * STREAMED_WEIGHTS
    after = byte_count(name, new.format, new.shape)
    is_mapped = isinstance(
        getattr(source.read_blocks or source.read, "__self__", None), StoredTensor
    )
    if source.format == new.format:
        return 0 if is_mapped else after
    if source.is_quantized:  # it changes format by way of float32
        return after + 4 * math.prod(source.shape)
    return after + (0 if is_mapped else byte_count(name, source.format, source.shape))


def calibration_needs(
    spec: ModelSpec,
    chunks: int,
    *,
    own_chunks: int,
    has_hessians: bool = True,
    chooses_formats: bool,
    is_corrected: bool = False,
) -> Needs:
    """The peaks of running the model. The rounded matrices take as much disk again as the output.

    Args:
        own_chunks: How many of the chunks the model writes.
        has_hessians: It rounds with error feedback.
        chooses_formats: The conversion has a `--size`.
        is_corrected: It has `corrected_matrices`.
    """
    head = 2 * _FLOAT * min(spec.vocab_size * spec.width, SLAB_WEIGHTS)  # a slab, and its rounding
    memory = max(head + _PER_WIDTH * spec.width, *map(_rounding_bytes, set(spec.layers)))
    state = CHUNK_TOKENS * spec.layers[0].stream_width * _FLOAT
    is_routed = any(layer.routed for layer in spec.layers)
    per_layer_inputs = CHUNK_TOKENS * len(spec.layers) * spec.side_width * _FLOAT
    disk = chunks * ((3 if is_routed else 1) * state + per_layer_inputs)
    disk += chunks * 2 * state * spec.layers[-1].is_draft  # its inputs, beside the model's states
    disk += gradient_chunks(chunks) * len(spec.layers) * state  # for the backward pass
    if is_corrected:  # two models' states, and a matrix's inputs in 16 bits
        hidden = max(layer.dense.width for layer in spec.layers if layer.dense)
        disk = max(disk, chunks * 2 * (state + CHUNK_TOKENS * hidden))
        memory += _CORRECTED_COPIES * _FLOAT * hidden * spec.width
    if has_hessians:  # one layer's are in a temporary file too
        disk += sum(sizes := list(map(_hessian_bytes, spec.layers))) + max(sizes)
    if own_chunks:
        check_can_write(spec)
        length = sample_length(spec, tokens := own_chunks * CHUNK_TOKENS)
        disk = max(disk, sampling_bytes(spec, math.ceil(tokens / length), length))
    if chooses_formats:
        matrices = (each for each in expected_tensors(spec).values() if each.is_matrix)
        formats = {format for each in matrices for format in candidates(each.shape[-1])}
        memory += _PER_FORMAT * len(formats)
    return Needs(
        int(_BASE + _SAMPLING * bool(own_chunks) + _PER_TOKEN * spec.vocab_size + memory), disk
    )


def _hessian_bytes(layer: LayerSpec) -> int:
    values = 0
    for shapes in matrices_by_input(layer):
        *leading, _, columns = next(iter(shapes.values()))
        panels = (x for shape in shapes.values() if not leading for x in row_panels(shape[0]))
        values += math.prod(leading) * packed_size(columns)
        values += sum(packed_size(panel.stop - panel.start) for panel in panels)
    return 2 * values


def _resident_weights(layer: LayerSpec) -> int:
    """With one of its experts."""
    matrices = ((name, x.shape) for name, x in expected_in_layer(layer).items() if x.is_matrix)
    return sum(
        math.prod(shape[1:] if EXPERTS_SUFFIX in name else shape) for name, shape in matrices
    )


def _rounding_bytes(layer: LayerSpec) -> int:
    """The work of factoring the largest Hessian, or else of summing them all beside the weights."""
    weights = _resident_weights(layer)
    widths = [next(iter(shapes.values()))[-1] for shapes in matrices_by_input(layer)]
    factoring = _FACTOR_COPIES * max(largest := max(widths) ** 2, min(2 * largest, HELD_VALUES))
    return _FLOAT * max(factoring, 2 * (weights + sum(map(packed_size, widths))))


def disk_needs(path: StrPath, forecast: Conversion, kept: int = 0) -> list[tuple[StrPath, int]]:
    """Where a conversion to `path` will write, and how much. Steps, `kept` or not, are there."""
    saved = kept + saved_bytes(Path(f"{expand_home(path)}.resume"))
    tower = forecast.mmproj.size if forecast.mmproj else 0
    beside = max((forecast.disk_space or 0) - tower - saved, forecast.size)
    needs: list[tuple[StrPath, int]] = [(path, beside)]
    if forecast.mmproj:
        needs.append((forecast.mmproj.files[0], tower))
    return [*needs, (cache_folder(), forecast.download)] if forecast.download else needs


def check_room(needs: Iterable[tuple[StrPath, int]], *, only_warn: bool = False) -> None:
    """Each pair is a path, which need not exist yet, and the bytes that will be written there.

    The bytes of paths on one file system add up. A dry run may be meant for another machine, so
    it can `only_warn`.
    """
    totals: Counter[int] = Counter()
    folders: dict[int, list[Path]] = {}
    for path, size in needs:
        with reported(path):
            real = Path(os.path.realpath(expand_home(path)))
            folder = next(each for each in (real, *real.parents) if each.is_dir())
            device = folder.stat().st_dev
        if size > 0:
            totals[device] += size
            folders.setdefault(device, []).append(folder)
    for device, size in totals.items():
        if size > (free := shutil.disk_usage(folders[device][0]).free):
            places = " and ".join(map(str, dict.fromkeys(folders[device])))
            message = (
                f"This needs {in_units(size)} of disk space in {places}, but {in_units(free)} is "
                "free. Free some space or choose another disk. HF_HOME moves downloads."
            )
            if not only_warn:
                raise OutputError(message)
            warn(message)
