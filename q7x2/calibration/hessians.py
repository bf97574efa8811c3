"""The Hessians that error feedback needs, summed on the device.

Between columns it is `x.T @ x` over a projection's inputs. Between rows it is the same over the
gradients at its outputs.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from q7x2 import xla
from q7x2.calibration.backward import backward, check_gradient
from q7x2.errors import ArgumentError
from q7x2.inference.batches import Batch
from q7x2.inference.parts import Names, Rows
from q7x2.inference.streaming import StreamedModel
from q7x2.quants.products.floats import matmul
from q7x2.quants.quantizers.feedback import row_panels

# A Hessian is symmetric, so it is summed in strips that end at the diagonal.
LEAST_STRIP, MOST_STRIPS = 256, 8


def sum_hessians(batches: Iterable[Rows], heads: Mapping[str, int]) -> dict[Names, list[Array]]:
    """The Hessians of a part's projections, by the names of those that share an input.

    An expert's input is multiplied by its routing weight, as its error will be. Without batches,
    as for an expert that no token reached, the result is empty.

    Args:
        heads: For each projection that is wanted, 1, or the number of heads if each has a matrix.

    Returns:
        For each input, a Hessian `[K, K]` for each head.
    """
    strips: dict[Names, list[Array]] = {}
    for rows in batches:
        for names, x in rows.inputs.items():
            if wanted := tuple(name for name in names if name in heads):
                if wanted not in strips:
                    strips[wanted] = _zeros(heads[wanted[0]], x.shape[1] // heads[wanted[0]])
                strips[wanted] = _added(strips[wanted], x, rows.shares)
        jax.block_until_ready(strips)  # or the batches' inputs would pile up
    hessians = {}
    for names in list(strips):
        hessians[names], is_finite = _mirrored(strips.pop(names))
        if not is_finite:
            raise ArgumentError(f"There are NaN or infinite activations at {names[0]}.input.")
    return hessians


@partial(jax.jit, static_argnums=(0, 1))
def _zeros(heads: int, columns: int) -> list[Array]:
    size = max(LEAST_STRIP, -(-columns // MOST_STRIPS))
    spans = ((start, min(start + size, columns)) for start in range(0, columns, size))
    return [jnp.zeros((heads, stop - start, stop), jnp.float32) for start, stop in spans]


@partial(jax.jit, donate_argnums=0)
def _added(strips: list[Array], x: Array, shares: Array | None) -> list[Array]:
    x = x if shares is None else x * shares[:, None]
    x = x.reshape(len(x), len(strips[0]), -1).swapaxes(0, 1)
    added = []
    for strip in strips:
        _, rows, stop = strip.shape
        added.append(strip + matmul(x[..., stop - rows : stop].mT, x[..., :stop]))
    return added


@jax.jit
def _mirrored(strips: list[Array]) -> tuple[list[Array], Array]:
    """Each head's whole Hessian, and whether they are finite.

    A triangular mask would be simpler, but XLA takes minutes to fold a large one into a constant.
    """
    rows = []
    for number, strip in enumerate(strips):
        _, height, stop = strip.shape
        beyond = (later[..., stop - height : stop].mT for later in strips[number + 1 :])
        rows.append(jnp.concatenate([strip, *beyond], axis=2))
    is_finite = jnp.stack([jnp.isfinite(strip).all() for strip in strips]).all()
    return list(jnp.concatenate(rows, axis=1)), is_finite


def has_row_feedback(shape: Sequence[int]) -> bool:
    """Only a layer's plain matrices do.

    Too few tokens reach an expert for a covariance of its own, and one that all experts share
    makes their errors on other text larger.
    """
    return len(shape) == 2


def measure_row_hessians(
    model: StreamedModel,
    names: Collection[str],
    batches: Sequence[Batch],
    seed: int,
    *,
    progress: bool = False,
) -> Iterator[tuple[str, np.ndarray]]:
    """For each of the layers' matrices in `names`, `[panels, rows of a panel, rows of a panel]`."""
    for prefix, parts in backward(model, batches, seed, "Measuring gradients", progress):
        totals: dict[str, Array] = {}
        for rows in (rows for part in parts for rows in part.batches):
            for projection, gradient in rows.gradients.items():
                if (name := f"{prefix}{projection}.weight") in names:
                    zeros = None if name in totals else _row_zeros(gradient.shape[1])
                    totals[name] = _rows_added(totals.get(name, zeros), gradient)
            jax.block_until_ready(totals)  # or the batches' gradients would pile up
        for name, total in jax.device_get(totals).items():
            check_gradient(name, total)
            yield name, total


def _row_zeros(rows: int) -> np.ndarray:
    panels = row_panels(rows)
    return np.zeros((len(panels), panels[0].stop, panels[0].stop), np.float32)


@xla.repeatable_jit()
def _rows_added(total: Array, gradient: Array) -> Array:
    count, size, _ = total.shape
    padded = jnp.pad(gradient.astype(total.dtype), ((0, 0), (0, count * size - gradient.shape[1])))
    by_panel = padded.reshape(-1, count, size).swapaxes(0, 1)
    return total + matmul(by_panel.mT, by_panel)
