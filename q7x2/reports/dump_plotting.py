"""Drawing the error between two dumps, layer by layer."""

from pathlib import Path

from q7x2.errors import ArgumentError
from q7x2.io.atomic import atomic_write
from q7x2.io.figures import Figure, MaxNLocator
from q7x2.io.paths import StrPath
from q7x2.io.terminal import printable
from q7x2.reports.dump_difference import Difference

_NOISE = 1e-7  # float32's rounding; the axis is linear below it, so that zero has a place
_NAMED_STEPS = 5  # a longer legend would cover the plot


def error_by_layer(taps: list[Difference], tolerance: float, first: Difference | None) -> Figure:
    """A dot for each tap, and for each step a line through the largest error of each layer."""
    steps: dict[int, dict[int, list[float]]] = {}
    for tap in taps:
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


def save(figure: Figure, path: StrPath, overwrite: bool) -> None:
    kind = Path(path).suffix.removeprefix(".").lower()
    if kind not in ("png", "svg", "pdf"):
        raise ArgumentError(f"Cannot draw into {path}. End its name in .png, .svg or .pdf.")
    with atomic_write(path, overwrite=overwrite) as stream:
        figure.savefig(stream, format=kind, dpi=150)
