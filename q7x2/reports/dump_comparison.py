"""Comparing two dumps tap by tap."""

from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from q7x2.arguments import checked_number
from q7x2.errors import ArgumentError
from q7x2.io.display import Displayed, Row, Table, counted, listed
from q7x2.io.paths import StrPath
from q7x2.reports.dump_difference import Difference, compare_tap, tap_label
from q7x2.reports.dump_files import read_dump

TOLERANCE = 1e-4  # well above float32's rounding, and well below any quantization's error
_SHOWN_UNPAIRED = 5  # taps that only one dump has; the printed report names this many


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
        from q7x2.reports.dump_plotting import error_by_layer, save

        figure = error_by_layer(self.taps, self.tolerance, self.first)
        if path is not None:
            save(figure, path, overwrite)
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
        [compare_tap(*ours[key], *theirs[key], tolerance) for key in ours if key in theirs],
        [tap_label(*key) for key in ours if key not in theirs],
        [tap_label(*key) for key in theirs if key not in ours],
    )


def _depth(tap: Difference) -> float:
    """A sort key: the embedding's taps, then the layers' in order, then the head's."""
    if tap.layer is not None:
        return tap.layer
    return np.inf if tap.tap.startswith("output.") else -1
