"""`describe`: the report on a source's headers, a loaded model or an importance matrix."""

import os
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import q7x2
from q7x2.errors import ArgumentError, Error, SourceError, UnsupportedError
from q7x2.io.checkpoint import Checkpoint
from q7x2.io.container import Container
from q7x2.io.display import counted
from q7x2.io.gguf.imatrix_file import is_imatrix, read_imatrix
from q7x2.io.paths import StrPath
from q7x2.io.sources import hub_id_of, locate, open_headers
from q7x2.io.tensor import FLOAT_FORMATS, Tensor
from q7x2.models.expected import expected_tensors
from q7x2.models.mapping.bindings import Bindings
from q7x2.models.mapping.drafts import Drafts
from q7x2.models.spec import ModelSpec
from q7x2.models.vision.bindings import has_tower
from q7x2.quants.formats.table import is_known
from q7x2.reports.checks import faults_of
from q7x2.reports.facts import guessed_facts, guessed_roles, spec_facts
from q7x2.reports.imatrix_report import ImatrixReport, report_of_imatrix
from q7x2.reports.inventory import Item, loaded_items, scan, stored_items, total, totals_by_format
from q7x2.reports.model_report import ModelReport
from q7x2.reports.towers import TowerReport, report_of_tower
from q7x2.source import Source, open_source
from q7x2.tokenizer.files import VOCABULARY_FILES, vocabulary_file

_ACTIVATION_FORMATS = ("Q8_1", "Q8_K")  # ggml uses these for activations, never for weights
# Parts of a checkpoint besides the text model, and patterns of their tensors' names.
_TOWERS = {
    "vision tower": re.compile(r"vis(ion|ual)|^v\."),
    "audio tower": re.compile(r"audio|^a\."),
    "draft model": re.compile(r"\bmtp\.|\.nextn\.|\.eh_proj\."),
}


def describe(
    source_or_model: "StrPath | Checkpoint | q7x2.Model | q7x2.Imatrix",
    *,
    check: bool = False,
    progress: bool = False,
) -> ModelReport | ImatrixReport:
    """Report what is inside a model or an importance matrix.

    Of a model's files only the headers are read, on the Hub too, unless `check` is set. A model
    that q7x2 cannot run is still described, and the report says what is wrong with it.

    Args:
        source_or_model: A GGUF file, a safetensors file or folder, a Hub id or an imatrix file; or
            a `Checkpoint`, a `Model` or an `Imatrix`.
        check: Also read every value, and look for whatever would stop llama.cpp or make its output
            useless.
        progress: Show a progress bar on standard error while checking.

    Returns:
        A `ModelReport`, or for an importance matrix a report of its entries. Both print as text,
        show as tables in a notebook, and have `to_dict()`.

    Example:
        ```python
        report = q7x2.describe("model.gguf")
        print(report)
        print(report.bits_per_weight, report.ready)
        ```
    """
    subject = source_or_model
    if isinstance(subject, str | os.PathLike):
        if not check and hub_id_of(subject) is not None:
            container = open_headers(subject, tokenizer=False)
            if not is_imatrix(container.metadata):
                return report_of_source(Source(container), check, progress)
        return _describe_file(locate(subject), check, progress)
    if isinstance(subject, Checkpoint):
        return report_of_source(Source(subject.container), check, progress)

    if isinstance(subject, q7x2.Model):
        return report_of_model(subject, check, progress)
    if isinstance(subject, q7x2.Imatrix):
        return report_of_imatrix(subject, None, check)
    raise ArgumentError(
        "describe takes a path, a Hub id, a Checkpoint, a Model or an Imatrix, "
        f"not {type(subject).__name__}."
    )


def _describe_file(path: Path, check: bool, progress: bool) -> ModelReport | ImatrixReport:
    try:
        source = open_source(path)
    except Error:
        if not _is_legacy_imatrix(path):
            raise
    else:
        if not is_imatrix(source.container.metadata):
            return report_of_source(source, check, progress)

    return report_of_imatrix(q7x2.Imatrix.load(path), str(path), check)


def _is_legacy_imatrix(path: Path) -> bool:
    """Whether `path` is in llama.cpp's old `.dat` format, which has no magic number.

    A damaged file is recognised by its suffix, so that its error speaks of an imatrix.
    """
    try:
        return bool(read_imatrix(path).entries)
    except SourceError:
        return path.suffix.lower() in (".dat", ".imatrix")


def report_of_model(model: "q7x2.Model", check: bool, progress: bool) -> ModelReport:
    items = loaded_items(model)
    facts = spec_facts(model.spec) | _tensor_facts(model.spec, {i.name: i.tensor for i in items})
    facts |= {"container": "memory", "tensor_count": len(items), "ready": True}
    return _report(facts, items, check, progress)


def report_of_source(source: Source, check: bool, progress: bool) -> ModelReport:
    """The report on a model's files. Faults in the model go into the report, and do not raise."""
    container, tower, in_tower = source.container, None, set[str]()
    tensors = {name: Tensor.stored(stored) for name, stored in container.tensors.items()}
    try:
        tensors = source.checkpoint.tensors
        if has_tower(container):
            tower, in_tower = report_of_tower(source)
        if tower and container.kind == "gguf":
            facts = _mmproj_facts(tower, in_tower, tensors, container)
        else:
            skipped = [name for name in source.bindings.skipped if name not in in_tower]
            bindings = replace(source.bindings, skipped=skipped)
            facts = _bound_facts(bindings, source.drafts, tensors, container)
    except Error as error:
        facts = guessed_facts(container, {name: tensor.shape for name, tensor in tensors.items()})
        facts["unsupported" if isinstance(error, UnsupportedError) else "problems"] = [str(error)]
        facts |= {"biased_projections": _biased_projections(tensors), "ready": False}
    facts |= _file_facts(container) | {"tower": tower}
    report = _report(facts, stored_items(container, tensors), check, progress)
    if report.check is not None:
        report.check.faults += faults_of(source, report)
    return report


def _report(facts: dict[str, Any], items: list[Item], check: bool, progress: bool) -> ModelReport:
    if facts["output_tied"]:
        facts["head"] = facts["embedding"]
    whole = total(items)
    return ModelReport(
        **facts,
        tensor_bytes=whole.bytes,
        weight_count=whole.weights,
        bits_per_weight=whole.bits_per_weight,
        formats=totals_by_format(items),
        check=scan(items, progress, has_gguf_names=facts["container"] != "safetensors")
        if check
        else None,
    )


def _bound_facts(
    bindings: Bindings, drafts: Drafts, tensors: Mapping[str, Tensor], container: Container
) -> dict[str, Any]:
    """The fields of a report on a model whose family is known."""
    facts = spec_facts(bindings.spec) | _tensor_facts(bindings.spec, bindings.tensors)
    if bindings.problems:  # misshapen tensors are not in the bindings, so find them by name
        facts |= {role: facts[role] or name for role, name in guessed_roles(tensors).items()}
    unusable = _unusable_formats(bindings, container)
    towers = [
        "The draft model is calibrated and evaluated, but not used for decoding."
        if tower == "draft model" and drafts.layer is not None
        else f"The {tower} is not run, only the text model."
        for tower, pattern in _TOWERS.items()
        if any(map(pattern.search, bindings.skipped))
    ]
    if bindings.spec.pooling and (step := bindings.spec.pooling.unsupported):
        towers.append(f"It gives no vectors or scores: they need {step}.")
    if rotations := [each.rotation for each in bindings.tensors.values() if each.rotation]:
        tensors_rotated = counted(len(rotations), "tensor")
        facts["rotation"] = f"{tensors_rotated}, in Hadamard blocks of {rotations[0].block_size:,}"
    return facts | {
        "ready": not (bindings.faults or unusable),
        "missing": bindings.missing,
        "problems": bindings.problems,
        "unsupported": unusable + towers,
        "skipped": bindings.skipped,
    }


def _mmproj_facts(
    tower: TowerReport, in_tower: set[str], tensors: Mapping[str, Tensor], container: Container
) -> dict[str, Any]:
    """The fields of a report on a file that holds a vision tower and no text model."""
    facts = guessed_facts(container, {name: tensor.shape for name, tensor in tensors.items()})
    others = [name for name in tensors if name not in in_tower] if in_tower else []
    return facts | {
        "biased_projections": _biased_projections(tensors),
        "ready": tower.ready,
        "missing": tower.missing,
        "problems": tower.problems,
        "unsupported": tower.unsupported + ["The audio tower is not run."] * bool(others),
        "skipped": others,
    }


def _tensor_facts(spec: ModelSpec, tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    """The fields that say which tensors a model has. `tensors` is keyed by GGUF names."""
    names = {"embedding": "token_embd", "final_norm": spec.final_norm, "head": "output"}
    found = {role: tensors.get(f"{name}.weight") for role, name in names.items()}
    roles = {role: tensor and tensor.sources[0] for role, tensor in found.items()}
    return {**roles, "biased_projections": _biased_projections(tensors)}


def _biased_projections(tensors: Mapping[str, Tensor]) -> int:
    return sum(
        len(tensor.shape) > 1 and f"{name.removesuffix('.weight')}.bias" in tensors
        for name, tensor in tensors.items()
    )


def _unusable_formats(bindings: Bindings, container: Container) -> list[str]:
    """A sentence for each format among the model's weights that q7x2 cannot compute with."""
    expected = expected_tensors(bindings.spec)
    names: dict[str, list[str]] = {}
    for name, tensor in bindings.tensors.items():
        is_not_float = not tensor.is_quantized and tensor.format not in FLOAT_FORMATS
        is_unknown = container.kind == "gguf" and not is_known(tensor.format)
        is_unknown |= tensor.format in _ACTIVATION_FORMATS
        if is_unknown or (is_not_float and expected[name].is_matrix):
            names.setdefault(tensor.format, []).append(tensor.sources[0])
    return [
        f"q7x2 cannot run weights in {format}: {counted(len(found), 'tensor')}, "
        f"such as {found[0]!r}."
        for format, found in names.items()
    ]


def _file_facts(container: Container) -> dict[str, Any]:
    if container.folder is None:
        has_tokenizer = "tokenizer.ggml.tokens" in container.metadata
    else:
        has_tokenizer = vocabulary_file(container.folder) is not None
        has_tokenizer |= any(name in VOCABULARY_FILES for name in container.unfetched)
    return {
        "source": container.origin,
        "container": container.kind,
        "tensor_count": len(container.tensors),
        "file_count": len(container.files),
        "file_bytes": sum(file.size for file in container.opened),
        "has_index": container.has_index,
        "has_tokenizer": has_tokenizer,
    }
