"""Drawing a release's KL divergence against the size of its files."""

from collections.abc import Sequence
from typing import BinaryIO

from q7x2.conversion.batch.entries import ROUNDINGS, Entry, baseline, recommended
from q7x2.io.display import one_line
from q7x2.io.figures import Figure

_MARKERS = dict(zip(ROUNDINGS, "os*", strict=True))
_FLOOR = 1e-6  # a lossless file has no place on a logarithmic axis, so it is drawn here


def draw(entries: Sequence[Entry], stream: BinaryIO) -> None:
    """Write a PNG with a labelled point for each file, and a line through the plain recipes."""
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()

    def plot(some: Sequence[Entry], style: str, label: str, color: str, size: int = 8) -> None:
        if some:
            sizes, divergences = zip(*map(_point, some), strict=True)
            fill = "none" if size > 8 else "full"
            axes.plot(sizes, divergences, style, label=label, color=color, ms=size, fillstyle=fill)

    plot(baseline(entries), "-", "llama.cpp's recipes", "gray")
    for number, (rounding, marker) in enumerate(_MARKERS.items()):
        plot(
            [entry for entry in entries if entry.rounding == rounding],
            marker,
            rounding,
            f"C{number}",
        )
    plot([recommended(entries)[0]], "o", "recommended", "C3", 15)
    for entry in entries:
        # Calibrated files lie under the line, so their labels go on that side.
        is_under = entry.rounding == "calibrated"
        axes.annotate(
            one_line(entry.label),
            _point(entry),
            (-7, -13) if is_under else (9, 4),
            textcoords="offset points",
            horizontalalignment="right" if is_under else "left",
            parse_math=False,
        )
    axes.set(xlabel="Size (MB)", ylabel="KL divergence (lower is better)", yscale="log")
    axes.margins(0.15)
    axes.grid(alpha=0.2)
    axes.legend()
    figure.savefig(stream, format="png", dpi=150)


def _point(entry: Entry) -> tuple[float, float]:
    assert entry.scores is not None
    return entry.size / 1e6, max(entry.scores["kl_divergence"], _FLOOR)
