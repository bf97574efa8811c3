"""Drawing a release's KL divergence against the size of its files."""

from collections.abc import Sequence
from typing import BinaryIO

from q7x2.conversion.batch.card import Entry
from q7x2.io.display import one_line
from q7x2.io.figures import Figure

_MARKERS = {"plain": "o", "imatrix": "s", "calibrated": "*"}
_FLOOR = 1e-6  # a lossless file has no place on a logarithmic axis, so it is drawn here


def draw(entries: Sequence[Entry], stream: BinaryIO) -> None:
    """Write a PNG with a labelled point for each file."""
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for number, (rounding, marker) in enumerate(_MARKERS.items()):
        points = {
            entry.label: (entry.record["size"] / 1e6, max(entry.scores["kl_divergence"], _FLOOR))
            for entry in entries
            if entry.rounding == rounding and entry.scores is not None
        }
        if points:
            sizes, divergences = zip(*points.values(), strict=True)
            axes.plot(sizes, divergences, marker, color=f"C{number}", markersize=8, label=rounding)
        for label, point in points.items():
            axes.annotate(
                one_line(label), point, (7, 4), textcoords="offset points", parse_math=False
            )
    axes.set(xlabel="Size (MB)", ylabel="KL divergence (lower is better)", yscale="log")
    axes.margins(0.15)
    axes.grid(alpha=0.2)
    axes.legend(title="Rounding")
    figure.savefig(stream, format="png", dpi=150)
