"""The part of a model's report that is about its vision tower."""

from dataclasses import dataclass, field

from q7x2.errors import Error, UnsupportedError
from q7x2.io.display import Row, counted, phrases
from q7x2.models.vision.spec import TowerSpec
from q7x2.quants.formats.table import is_known
from q7x2.source import Source


@dataclass(frozen=True, kw_only=True)
class TowerReport:
    """What `describe` finds of a vision tower.

    Attributes:
        projector: llama.cpp's name for its kind, or None if its settings cannot be read.
        layout: A line of words for each of its stages, by the stage's name.
        ready: Whether `load_tower` can run it.
        missing: The tensors that the source lacks.
        problems: Tensors that are misshapen or unexpected, and wrong settings.
        unsupported: What q7x2 does not run.
    """

    projector: str | None = None
    layout: dict[str, str] = field(default_factory=dict)
    ready: bool = False
    missing: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    unsupported: list[str] = field(default_factory=list)

    def rows(self) -> list[Row]:
        return [("Vision tower", self.projector or "unknown"), *self.layout.items()]


def report_of_tower(source: Source) -> tuple[TowerReport, set[str]]:
    """The report, and the names of the tower's tensors as far as known. Faults do not raise."""
    try:
        bindings = source.tower
    except UnsupportedError as error:
        return TowerReport(unsupported=[str(error)]), set()
    except Error as error:
        return TowerReport(problems=[str(error)]), set()
    formats = {t.format for t in bindings.tensors.values() if t.read_blocks is not None}
    unusable = [f"q7x2 cannot run weights in {f}." for f in sorted(formats) if not is_known(f)]
    report = TowerReport(
        projector=bindings.spec.projector,
        layout=_layout(bindings.spec),
        ready=not (bindings.faults or unusable),
        missing=bindings.missing,
        problems=bindings.problems,
        unsupported=unusable,
    )
    return report, set(bindings.stored.own_names.values())


def _layout(spec: TowerSpec) -> dict[str, str]:
    layer, side, dense = spec.layer, spec.table_side, spec.layer.dense
    assert dense is not None
    table = f"a {side} x {side} grid" if spec.table == "grid" else f"{side:,} rows and columns"
    return {
        "Image": spec.preparation.sizing.describe(spec.unit),
        "Patches": f"{spec.patch_size} x {spec.patch_size} pixels, learned positions for {table}",
        "Layers": phrases(
            f"{spec.layer_count:,} of width {spec.width:,}",
            "LayerNorm" if layer.norm == "layer" else "RMS norm",
            layer.post_norms and "before and after each branch",
            spec.clamped and "clamped projections",
        ),
        "Attention": layer.mixer.describe(),
        "Feed-forward": f"dense {'gated ' * dense.gated}GELU of width {dense.width:,}",
        "Projector": phrases(
            f"{spec.merge} x {spec.merge} patches {'averaged' if spec.pooled else 'joined'}",
            spec.standardized and "standardized",
            f"{counted(len(spec.projections), 'projection')} to width {spec.output_width:,}",
        ),
    }
