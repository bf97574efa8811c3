"""Measuring how one tap differs between two dumps."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from q7x2.reports.dump_files import Entry, read_values


@dataclass(frozen=True)
class Difference:
    """How one tap differs at one step.

    Attributes:
        tap: The tap's name.
        layer: The number of its layer, or None for a tap outside the layers.
        position: The index in the sequence of the step's first token.
        error: The norm of the difference, divided by the norm of the first dump's values. For
            integers such as expert ids, the fraction that differ. None if the shapes, the tokens
            or the NaNs differ, so that values cannot be compared.
        max_error: The largest absolute difference.
        reason: Why the tap counts as diverging, or None if it does not.
        non_finite: How many NaNs and infinities the two dumps have in the same places.
    """

    tap: str
    layer: int | None
    position: int
    error: float | None = None
    max_error: float | None = None
    reason: str | None = None
    non_finite: int = 0

    @property
    def label(self) -> str:
        return tap_label(self.position, self.tap)


def tap_label(position: int, tap: str) -> str:
    return f"{tap} at position {position}"


def compare_tap(
    entry: Entry, file: Path, other: Entry, other_file: Path, tolerance: float
) -> Difference:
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
    reason = (
        f"its relative error is {error:.2e}, above {tolerance:g}" if error > tolerance else None
    )
    return found(error, float(gaps.max(initial=0)), reason, int(either.sum()))
