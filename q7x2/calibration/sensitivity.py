"""Predicting what each format would cost each tensor, in KL divergence.

Small independent errors `e` in a matrix cost `sum(F * e**2) / 2`, where `F` is the diagonal of the
Fisher information. Error feedback cancels some of that: from a tenth to four fifths, by the matrix.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from q7x2.calibration.fisher import Fisher
from q7x2.calibration.hessians import SHRINKAGE
from q7x2.calibration.parallel import largest_in_layers, side_by_side
from q7x2.calibration.survey import Survey
from q7x2.calibration.text import evenly_spaced
from q7x2.inference.parts import Names
from q7x2.inference.streaming import StreamedModel
from q7x2.io.progress import progress_bar
from q7x2.io.tensor import Tensor, slice_reader
from q7x2.quants.codec import decode_in_pieces
from q7x2.quants.quantizers import encode
from q7x2.quants.quantizers.feedback import left_of_columns, left_of_rows

FACTORING, TRYING = "Factoring Hessians", "Trying formats"  # the progress bars' labels
# Each format is tried on a sample of each tensor, as quantizing all of it that often is slow.
TRIAL_WEIGHTS = 1 << 15
LEAST_TRIAL_ROWS = 16  # so that a very wide matrix is not judged by a row or two
TRIAL_MATRICES = 6  # of a tensor's experts or heads stand for all, in what feedback leaves


class Left(NamedTuple):
    """What error feedback leaves of a squared error in one tensor.

    Attributes:
        power: What is left of each input channel's power, `[K]`.
        by_column: The same as a share of that power.
        by_row: The share that feedback between rows leaves, `[N]`.
    """

    power: np.ndarray
    by_column: np.ndarray
    by_row: np.ndarray


def left_by_feedback(
    model: StreamedModel, survey: Survey, *, progress: bool = False
) -> dict[str, Left]:
    """For each matrix that has a Hessian. The results are kept among the survey's steps."""

    def measure(group: Names) -> dict[str, np.ndarray]:
        hessians = survey.inputs(group)
        some = evenly_spaced(np.arange(len(hessians.power)), TRIAL_MATRICES)
        shares = np.stack([left_of_columns(hessians.whole(each), SHRINKAGE) for each in some])
        left, power = (shares * hessians.power[some]).sum(0), hessians.power[some].sum(0)
        by_column = np.divide(left, power, np.ones_like(left), where=power > 0)
        return {name: np.concatenate([left, by_column, of_rows(name)]) for name in group}

    def of_rows(name: str) -> np.ndarray:
        rows = model.tensors[name].shape[-2]
        if (hessians := survey.gradients(name)) is None:
            return np.ones(rows, np.float32)
        panels = map(hessians.whole, range(len(hessians.power)))
        return np.concatenate(list(map(left_of_rows, panels)))[:rows]

    steps = {name: f"left of {name}" for group in survey.groups for name in group}
    columns, by_width = {name: model.tensors[name].shape[-1] for name in steps}, defaultdict(list)
    for group in survey.groups:
        if not all(survey.steps.has(steps[name]) for name in group):
            by_width[columns[group[0]]].append(group)
    total = sum(width**2 * len(groups) for width, groups in by_width.items())
    with progress_bar(FACTORING, total, "values", progress) as bar:
        for width, groups in by_width.items():
            with side_by_side(measure, groups, width**2, model.mesh) as results:
                for found in results:
                    for name, values in found.items():
                        survey.steps.save_array(steps[name], values)
                    bar.update(width**2)
    return {
        name: Left(
            *np.split(np.array(survey.steps.load_array(step)), [columns[name], 2 * columns[name]])
        )
        for name, step in steps.items()
    }


def predicted_costs(
    model: StreamedModel,
    fisher_of: Callable[[str], Fisher | None],
    formats: Mapping[str, Sequence[str]],
    seed: int,
    *,
    progress: bool = False,
) -> np.ndarray:
    """The KL divergence for each tensor in each of its `formats`, in their order.

    A tensor costs nothing if it has only one, or if `fisher_of(name)` is None.
    """

    def costs_of(name: str) -> list[float]:
        if len(formats[name]) < 2 or (fisher := fisher_of(name)) is None:
            return [0.0] * len(formats[name])
        found = predicted_divergence(name, model.tensors[name], fisher, formats[name], seed)
        return list(found.values())

    costs, held = [], largest_in_layers(model.tensors)
    with (
        progress_bar(TRYING, len(formats), "tensors", progress) as bar,
        side_by_side(costs_of, list(formats), held, model.mesh) as results,
    ):
        for own in results:
            costs += own
            bar.update()
    return np.array(costs)


def predicted_divergence(
    name: str, tensor: Tensor, fisher: Fisher, formats: Sequence[str], seed: int
) -> dict[str, float]:
    """The KL divergence that quantizing one tensor would add, for each of `formats`.

    It is estimated from a sample of rows, drawn in proportion to their sums in `fisher`.
    """
    shares = np.asarray(fisher.rows, np.float64).ravel()
    if not shares.sum() > 0:
        return dict.fromkeys(formats, 0.0)
    count = max(LEAST_TRIAL_ROWS, TRIAL_WEIGHTS // tensor.shape[-1])
    rows = np.random.default_rng(seed).choice(len(shares), count, p=shares / shares.sum())
    weights = read_rows(tensor, rows)[:, None]
    importance = fisher.columns[rows // tensor.shape[-2]]
    importance /= importance.sum(-1, keepdims=True) + np.float32(1e-30)

    def cost(format: str) -> float:
        blocks = encode(weights, format, importance, name=f"tensor {name!r}")
        errors = (decode_in_pieces(blocks, format) - weights)[:, 0]
        return float(shares.sum() * (importance * errors**2).sum(-1).mean() / 2)

    return {format: cost(format) for format in formats}


def read_rows(tensor: Tensor, rows: np.ndarray) -> np.ndarray:
    """Rows in float32. Those of several matrices are numbered as if they were one."""
    read = slice_reader(tensor)
    if len(tensor.shape) == 2:
        return read(rows).astype(np.float32)
    matrices, own_rows = np.divmod(rows, tensor.shape[1])
    found = np.empty((len(rows), tensor.shape[2]), np.float32)
    for matrix in np.unique(matrices).tolist():
        found[matrices == matrix] = read(matrix)[own_rows[matrices == matrix]]
    return found
