"""What a model's `precision` does to its weights."""

from collections.abc import Callable

import jax
from jax.sharding import Mesh

from q7x2.errors import ArgumentError
from q7x2.quants.array import QuantizedArray
from q7x2.quants.fast import marked, prepared, unprepared
from q7x2.quants.formats.expanded import EXPANSIONS

PRECISIONS = ("exact", "fast")

Prepare = Callable[[QuantizedArray], QuantizedArray]  # is given each matrix as it is loaded


def unchanged(w: QuantizedArray) -> QuantizedArray:
    return w


def preparation(precision: str, mesh: Mesh | None) -> Prepare:
    """An accelerator multiplies in 16 bits already, so only a CPU's weights are prepared."""
    if not (isinstance(precision, str) and precision in PRECISIONS):
        raise ArgumentError(
            f"Unknown precision {precision!r}. Choose from {', '.join(PRECISIONS)}."
        )
    return prepared if (precision, platform_of(mesh)) == ("fast", "cpu") else unchanged


def platform_of(mesh: Mesh | None) -> str:
    """Where weights are loaded to, by the name that `lax.platform_dependent` has for it."""
    device = jax.local_devices()[0] if mesh is None else mesh.local_devices[0]
    return "cuda" if "cuda" in device.client.platform_version.lower() else device.platform


def replacement(w: QuantizedArray, precision: str, mesh: Mesh | None) -> QuantizedArray:
    """A matrix from anywhere, as a model holds it. It is not expanded, so that it can be saved."""
    if preparation(precision, mesh) is unchanged:
        return unprepared(w)
    return marked(w) if w.format in EXPANSIONS else prepared(w)
