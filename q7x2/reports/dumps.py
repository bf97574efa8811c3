"""Dumps of activations on disk, and comparing two of them tap by tap.

A dump has a file of raw values for each array, and a JSON sidecar that describes it.
"""

import json
import math
import os
import re
import tempfile
from collections.abc import Iterable
from dataclasses import asdict, dataclass, fields
from functools import partial
from pathlib import Path
from typing import Any, get_origin

import numpy as np

from q7x2 import quants
from q7x2.arguments import checked_number
from q7x2.errors import ArgumentError, OutputError, SourceError, UnsupportedError
from q7x2.io.atomic import atomic_write, reported
from q7x2.io.display import Displayed, Row, Table, counted, listed
from q7x2.io.names import layer_of, split_layer
from q7x2.io.paths import StrPath, expand_home, reading
from q7x2.io.terminal import printable
from q7x2.io.text import read_json
from q7x2.quants.formats.table import MAX_AXES

VERSION = 1
FOLDER_VARIABLE = "Q7X2_DUMP_DIR"
TOLERANCE = 1e-4  # well above float32's rounding, and well below any quantization's error

_SHOWN_UNPAIRED = 5  # taps that only one dump has; the printed report names this many
_NOISE = 1e-7  # float32's rounding; a plot's axis is linear below it, so that zero has a place
_NAMED_STEPS = 5  # a longer legend would cover the plot
_DTYPES: dict[str, np.dtype] = {"float32": np.dtype("<f4"), "uint8": np.dtype("u1")}
_FILE = re.compile(r"q7x2_.+_pos\d+(\.u8)?\.(bin|json)")


@dataclass(frozen=True)
class Entry:
    """One tap at one step, as its sidecar describes it."""

    tap: str
    position: int  # the index in the sequence of the step's first token
    tokens: list[int]  # the ids that the step was fed
    shape: list[int]
    dtype: str  # in the file: float32, or uint8 for the blocks of a quantized cache
    source_dtype: str  # in the model, or the format of the blocks

    @property
    def layer(self) -> int | None:
        return layer_of(self.tap)

    @property
    def file_name(self) -> str:
        layer, name = split_layer(self.tap)
        if layer is not None:
            name = f"{name}_layer{layer:02}"
        suffix = ".u8.bin" if self.dtype == "uint8" else ".bin"
        return f"q7x2_{name}_pos{self.position}{suffix}"


def checked_folder(folder: StrPath | None, overwrite: bool) -> Path:
    """The folder for a dump: `folder`, or else `$Q7X2_DUMP_DIR`. Raises if it cannot be used."""
    if not (given := folder or os.environ.get(FOLDER_VARIABLE)):
        raise ArgumentError(f"A dump needs a folder. Name one (-o DIR), or set {FOLDER_VARIABLE}.")
    path = expand_home(given)
    with reported(path):
        if path.exists() and not path.is_dir():
            raise OutputError(f"{path} exists and is not a folder. Choose another path.")
        if path.exists() and _dump_files(path) and not overwrite:
            raise OutputError(
                f"{path} holds a dump already. Choose another folder, or replace it with "
                "--overwrite (overwrite=True in Python)."
            )
    return path


def write_dump(folder: Path, arrays: Iterable[tuple[Entry, np.ndarray]]) -> list[Entry]:
    """Write a dump, replacing the folder's old one once the new one is whole.

    Other files in the folder are left alone. The old dump is deleted before the new files are moved
    in, and every sidecar records the number of entries. So a kill can leave an incomplete dump,
    which `read_dump` detects, but never a mixture of old and new.
    """
    with reported(folder):
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(".partial", ".q7x2.", folder) as hidden:
            draft, entries = Path(hidden), []
            for entry, array in arrays:
                data = np.ascontiguousarray(array, _DTYPES[entry.dtype])
                (draft / entry.file_name).write_bytes(data.data)
                entries.append(entry)
            for order, entry in enumerate(entries):
                place = {"layer": entry.layer, "order": order, "count": len(entries)}
                sidecar = json.dumps({"version": VERSION} | place | vars(entry))
                (draft / entry.file_name).with_suffix(".json").write_text(sidecar + "\n")
            for stale in _dump_files(folder):
                stale.unlink()
            for file in _dump_files(draft):
                file.rename(folder / file.name)
    return entries


def read_dump(folder: StrPath) -> dict[tuple[int, str], tuple[Entry, Path]]:
    """Each entry and its file, by position and tap, in the order of computation."""
    path = expand_home(folder)
    with reading(path):
        sidecars = [file for file in _dump_files(path) if file.suffix == ".json"]
    if not sidecars:
        raise SourceError(f"{path} holds no dump. Make one with `q7x2 dump`.")
    found = sorted(map(_read_sidecar, sidecars), key=lambda item: item[0])
    if [place for place, *_ in found] != [(order, len(found)) for order in range(len(found))]:
        raise SourceError(f"{path} holds part of a dump, or parts of several. Dump again.")
    return {(entry.position, entry.tap): (entry, file) for _, entry, file in found}


def read_values(entry: Entry, file: Path) -> np.ndarray:
    """An entry's array in float32, dequantized if it was stored as blocks."""
    dtype = _DTYPES[entry.dtype]
    with reading(file):
        size, needed = file.stat().st_size, math.prod(entry.shape) * dtype.itemsize
        if size != needed:
            raise SourceError(f"{file} has {size:,} bytes where {needed:,} are due. Dump again.")
        values = np.fromfile(file, dtype).reshape(entry.shape)
    if entry.dtype == "float32":
        return values
    return np.asarray(quants.decode(values, entry.source_dtype))


def _dump_files(folder: Path) -> list[Path]:
    return sorted(file for file in folder.iterdir() if _FILE.fullmatch(file.name))


def _read_sidecar(path: Path) -> tuple[tuple[int, int], Entry, Path]:
    """The entry's `(order, count)` in its dump, the entry, and the file of its values.

    That file's path is made from the sidecar's own, so a sidecar cannot point outside the folder.
    """
    values = read_json(path)
    if values.get("version", VERSION) != VERSION:
        raise UnsupportedError(
            f"{path} has version {values['version']!r:.20}, not {VERSION}. Upgrade q7x2."
        )
    kinds = {field.name: get_origin(field.type) or field.type for field in fields(Entry)}
    numbers = dict.fromkeys(("version", "order", "count"), int)
    if not (
        all(type(values.get(key)) is kind for key, kind in (kinds | numbers).items())
        and values["dtype"] in _DTYPES
        and len(values["shape"]) <= MAX_AXES
        and all(type(size) is int and size > 0 for size in values["shape"])
    ):
        raise SourceError(f"{path} is not the sidecar of a dumped tap. Dump again.")
    entry = Entry(**{key: values[key] for key in kinds})
    return (values["order"], values["count"]), entry, path.with_suffix(".bin")


@dataclass(frozen=True)
class Difference:
    """How one tap differs at one step. An error is None if the values cannot be compared."""

    tap: str
    layer: int | None  # None for a tap outside the layers
    position: int  # the index in the sequence of the step's first token
    error: float | None = None  # |a - b| / |a|, or the fraction that differ of integers such as ids
    max_error: float | None = None  # the largest absolute difference
    reason: str | None = None  # why the tap counts as diverging, if it does
    non_finite: int = 0  # how many NaNs and infinities both dumps have in the same places

    @property
    def label(self) -> str:
        return _label(self.position, self.tap)


@dataclass(frozen=True, repr=False)
class Comparison(Displayed):
    """The differences between two dumps, as `diff` returns them.

    It prints as text and shows as tables in a notebook.

    Attributes:
        dumps: The two folders.
        tolerance: The relative error above which a tap counts as diverging.
        taps: A record for each tap and step that both dumps hold, in the order of computation. It
            has `tap`, `layer`, `position`, `error` (relative), `max_error` (absolute) and `reason`,
            which is None unless the tap diverges.
        only_in_first: The taps that the second dump lacks.
        only_in_second: The taps that the first dump lacks.

    Example:
        ```python
        comparison = q7x2.diff("dump-float", "dump-q4", tolerance=0.05)
        errors = {tap.label: tap.error for tap in comparison.taps}
        ```
    """

    dumps: list[str]
    tolerance: float
    taps: list[Difference]
    only_in_first: list[str]
    only_in_second: list[str]

    @property
    def first(self) -> Difference | None:
        """The first tap that diverges, or None if all agree."""
        return next((tap for tap in self.taps if tap.reason), None)

    def to_dict(self) -> dict[str, Any]:
        """The fields and `first` as plain values, ready for `json.dumps`."""
        return {"first": self.first and asdict(self.first)} | asdict(self)

    def plot(self, path: StrPath | None = None, *, overwrite: bool = False) -> Any:
        """Draw the error by layer. This needs matplotlib, which the extra `plot` installs.

        Args:
            path: A .png, .svg or .pdf file to save the figure to.
            overwrite: Replace the file if it exists.

        Returns:
            The matplotlib figure.
        """
        figure = _error_by_layer(self)
        if path is not None:
            if (kind := Path(path).suffix.removeprefix(".").lower()) not in ("png", "svg", "pdf"):
                raise ArgumentError(f"Cannot draw into {path}. End its name in .png, .svg or .pdf.")
            with atomic_write(path, overwrite=overwrite) as stream:
                figure.savefig(stream, format=kind, dpi=150)
        return figure

    def _title(self) -> str:
        if self.first is None:
            return f"No tap diverges beyond {self.tolerance:g}."
        return f"First divergence: {self.first.label}: {self.first.reason}."

    def _tables(self) -> list[Table]:
        diverging = sum(tap.reason is not None for tap in self.taps)
        summary: list[Row] = [
            ("Compared", f"{counted(len(self.taps), 'tap')}; {diverging:,} diverge")
        ]
        if broken := next((tap for tap in self.taps if tap.non_finite), None):
            summary.append(("Not finite in both", f"first in {broken.label}"))
        for side, labels in (("first", self.only_in_first), ("second", self.only_in_second)):
            shown = labels[:_SHOWN_UNPAIRED]
            if len(labels) > len(shown):
                shown.append(f"and {len(labels) - len(shown):,} more")
            summary += listed(f"Only in the {side}", shown)

        worst: dict[int | str, Difference] = {}
        for tap in self.taps:
            place = tap.tap if tap.layer is None else tap.layer
            if tap.error and (place not in worst or tap.error > (worst[place].error or 0)):
                worst[place] = tap
        rows: list[Row] = [
            (tap.tap, str(tap.position), f"{tap.error:.2e}", f"{tap.max_error:.2e}")
            for _, tap in sorted(worst.items(), key=lambda pair: _depth(pair[1]))
        ]
        header = ("Worst tap of each layer", "Position", "Relative error", "Largest difference")
        return [Table(summary), Table(rows, header, align="<>")]


def diff(first: StrPath, second: StrPath, *, tolerance: float = TOLERANCE) -> Comparison:
    """Compare two dumps tap by tap, to find where two forward passes start to differ.

    A tap diverges if its error, relative to the first dump, is above `tolerance`, or if its shape,
    its tokens or the places of its NaNs and infinities differ.

    Args:
        first: A folder that `dump` wrote. Errors are relative to its values.
        second: Another such folder.
        tolerance: The largest relative error that counts as agreeing.

    Returns:
        A `Comparison`, whose `first` is the first tap that diverges, or None.

    Example:
        ```python
        comparison = q7x2.diff("dump-float", "dump-q4", tolerance=0.05)
        if comparison.first is not None:
            print(comparison.first.tap, comparison.first.error)
        ```
    """
    tolerance = checked_number("tolerance", tolerance, 0)
    ours, theirs = read_dump(first), read_dump(second)
    if ours.keys().isdisjoint(theirs):
        raise ArgumentError(f"{first} and {second} have no tap in common. Dump the same taps.")
    return Comparison(
        [str(first), str(second)],
        tolerance,
        [_compare(*ours[key], *theirs[key], tolerance) for key in ours if key in theirs],
        [_label(*key) for key in ours if key not in theirs],
        [_label(*key) for key in theirs if key not in ours],
    )


def _depth(tap: Difference) -> float:
    """A sort key: the embedding's taps, then the layers' in order, then the head's."""
    if tap.layer is not None:
        return tap.layer
    return np.inf if tap.tap.startswith("output.") else -1


def _label(position: int, tap: str) -> str:
    return f"{tap} at position {position}"


def _compare(entry: Entry, file: Path, other: Entry, other_file: Path, limit: float) -> Difference:
    found = partial(Difference, entry.tap, entry.layer, entry.position)
    a, b = read_values(entry, file), read_values(other, other_file)
    if entry.tokens != other.tokens:
        return found(reason="the two steps took different tokens")
    if a.shape != b.shape:
        return found(reason=f"the shapes are {a.shape} and {b.shape}")
    is_finite, is_other_finite = np.isfinite(a), np.isfinite(b)
    either = ~(is_finite & is_other_finite)
    if not np.array_equal(a[either], b[either], equal_nan=True):
        counts = f"{np.sum(~is_finite):,} in the first, {np.sum(~is_other_finite):,} in the second"
        return found(reason=f"non-finite values differ ({counts})")

    a, b = a[is_finite].astype(np.float64), b[is_finite].astype(np.float64)
    gaps = np.abs(a - b)
    if not gaps.any():
        error = 0.0
    elif entry.source_dtype.startswith("int"):
        error = float(np.mean(gaps > 0))
    else:
        error = float(np.linalg.norm(gaps) / (np.linalg.norm(a) or np.linalg.norm(b)))
    reason = f"its relative error is {error:.2e}, above {limit:g}" if error > limit else None
    return found(error, float(gaps.max(initial=0)), reason, int(either.sum()))


def _error_by_layer(comparison: Comparison) -> Any:
    """A dot for each tap, and for each step a line through the largest error of each layer."""
    from q7x2.io.figures import Figure, MaxNLocator  # matplotlib is optional

    tolerance, first = comparison.tolerance, comparison.first
    steps: dict[int, dict[int, list[float]]] = {}
    for tap in comparison.taps:
        if tap.layer is not None and tap.error is not None:
            steps.setdefault(tap.position, {}).setdefault(tap.layer, []).append(tap.error)

    figure = Figure(figsize=(8, 4.5), layout="constrained")
    axes = figure.subplots()
    axes.set_yscale("symlog", linthresh=_NOISE)
    for index, (position, layers) in enumerate(steps.items()):
        label = f"decode at {position}" if position else "prefill"
        worst = {layer: max(layers[layer]) for layer in sorted(layers)}
        (line,) = axes.plot(list(worst), list(worst.values()), marker="o", markersize=4)
        if index < _NAMED_STEPS:
            line.set_label(label)
        dots = [(layer, error) for layer, errors in layers.items() for error in errors]
        axes.plot(*zip(*dots, strict=True), ".", color=line.get_color(), alpha=0.25)
    axes.axhline(tolerance, color="gray", linestyle="--", label="tolerance")
    if first is not None and first.layer is not None:
        axes.axvline(first.layer, color="crimson", linestyle=":", label="first divergence")

    title = f"First divergence: {first.label}" if first else "No tap diverges"
    axes.set_title(printable(title), parse_math=False)
    axes.set(xlabel="Layer", ylabel="Relative error (line: worst tap)")
    axes.set_ylim(-0.3 * _NOISE, 3 * max(axes.dataLim.ymax, tolerance, _NOISE))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.grid(alpha=0.2)
    axes.legend()
    return figure
