"""Rounding a model's matrices with error feedback, from the Hessians of a `Survey`.

No matrix waits for another, so they are spread over threads, or over the devices of a mesh. Only
those that are corrected go last, and in the order of their layers.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

import jax.numpy as jnp
import numpy as np
from jax import Array

from q7x2.calibration.correction import correct, corrected_matrices
from q7x2.calibration.hessians import SHRINKAGE, Hessians
from q7x2.calibration.parallel import side_by_side
from q7x2.calibration.scales import Gains
from q7x2.calibration.sinks import SinkInputs, guarded
from q7x2.calibration.survey import Survey
from q7x2.inference.batches import Batch, scratch_array
from q7x2.inference.parts import Names, finish
from q7x2.inference.streaming import StreamedModel
from q7x2.io.names import layer_of
from q7x2.io.progress import progress_bar
from q7x2.io.resume import fingerprint
from q7x2.io.tensor import SLAB_WEIGHTS, Tensor, slice_reader
from q7x2.quants.formats.table import BLOCKS, byte_count
from q7x2.quants.quantizers import encode
from q7x2.quants.quantizers.catalog import uses_importance
from q7x2.quants.quantizers.feedback import (
    FEEDBACK_FORMATS,
    ROWS,
    encode_factored,
    encode_rows,
    factor,
    grouping,
    panel_sets,
)
from q7x2.quants.quantizers.hessian import Factor
from q7x2.quants.quantizers.workers import run_all

QUANTIZING = "Quantizing"  # the progress bar's label


class Target:
    """A tensor that is being rounded: one matrix `[N, K]`, or one for each expert or head.

    Attributes:
        count: How many matrices it has.
        blocks: Their GGUF blocks, `[..., N, row bytes]`, which `round` fills in.
        row_hessian: If given, it has one for each of `row_panels`, for feedback between rows too.
    """

    def __init__(
        self,
        name: str,
        tensor: Tensor,
        format: str,
        scratch: Path | None = None,
        row_hessian: Callable[[int], Array] | None = None,
    ) -> None:
        *leading, self.rows, self.columns = tensor.shape
        self.count = math.prod(leading)
        self.name, self.format, self.row_hessian = name, format, row_hessian
        self._read, self._is_stacked = slice_reader(tensor), bool(leading)
        self.label, row_bytes = f"tensor {name!r}", byte_count(name, format, (self.columns,))
        self.blocks = scratch_array((*leading, self.rows, row_bytes), np.uint8, scratch)

    def round(self, index: int, guide: Factor | np.ndarray | None) -> None:
        """Round a matrix with feedback from a factor, or else plainly, with any importance."""
        read = self._read(index).__getitem__ if self._is_stacked else self._read
        blocks, format = self.blocks[index] if self._is_stacked else self.blocks, self.format
        if isinstance(guide, Factor) and (row_hessian := self.row_hessian) is not None:

            def round_panels(panels: tuple[slice, range]) -> None:
                rows, hessians = panels[0], list(map(row_hessian, panels[1]))
                blocks[rows] = encode_rows(read(rows), format, guide, hessians, self.label)

            run_all(round_panels, panel_sets(self.rows))
            return
        step = max(1, SLAB_WEIGHTS // (self.columns * ROWS)) * ROWS
        for rows in (slice(start, start + step) for start in range(0, self.rows, step)):
            if isinstance(guide, Factor):
                blocks[rows] = encode_factored(read(rows), format, guide, name=self.label).blocks
            else:
                blocks[rows] = encode(read(rows), format, guide, name=self.label)


def round_model(
    model: StreamedModel,
    plain: Mapping[str, Tensor],
    survey: Survey,
    gains: Gains,
    sinks: Callable[[], SinkInputs] = dict,
    batches: Sequence[Batch] = (),
    *,
    progress: bool = False,
) -> dict[str, Tensor]:
    """Round with error feedback each surveyed matrix that `plain` quantizes, into the same format.

    Args:
        model: In floats, after any rebalancing. `gains` are those of its scales.
        plain: Its tensors as a conversion without calibration would write them.
        sinks: Is called if any matrix is left to round.
        batches: If given, a file of few bits is corrected toward the float model on them.

    Returns:
        The rounded matrices, which lie among the survey's steps. Those that were there already are
        not rounded again.
    """
    floats, saved = model.tensors, survey.steps
    steps = {
        name: f"{name} in {plain[name].format}"
        for group in survey.groups
        for name in group
        if plain[name].format in BLOCKS and plain[name].format != floats[name].format
    }
    formats = {name: tensor.format for name, tensor in plain.items()}
    last = steps.keys() & corrected_matrices(model.spec, formats) if batches else set()
    steps |= {name: f"{name}, corrected for {fingerprint(formats)}" for name in last}
    left = {name for name, step in steps.items() if not saved.has(step)}
    guards = sinks() if left else {}
    left, unfinished = left - last, left & last
    rounded = {name: _like(plain[name], partial(saved.load_array, x)) for name, x in steps.items()}

    def target(name: str, tensor: Tensor | None = None) -> Target:
        rows = survey.gradients(name)
        row_hessian = rows and partial(_row_hessian, rows, gains.of_gradients.get(name))
        return Target(name, tensor or floats[name], plain[name].format, model.scratch, row_hessian)

    def round_group(group: Names) -> list[Target]:
        hessians, targets = survey.inputs(group), [target(x) for x in group if x in left]
        own, (count, columns) = gains.of_inputs.get(group[0]), hessians.power.shape

        def round_matrices(index: int) -> None:
            gain = None if own is None else own[index % len(own)]
            power = hessians.power[index] * (1 if gain is None else gain * gain)
            guard = guards.get(group[0], {}).get(index)
            _round_sharing(
                targets, index, lambda: guarded(hessians.whole(index, gain), guard), power
            )

        with side_by_side(
            round_matrices, range(count), columns**2, model.mesh, splits=True
        ) as done:
            finish(done)
        return targets

    def round_corrected(name: str, matrix: np.ndarray, hessian: Array) -> Tensor:
        own = target(name, Tensor.held(matrix, name))
        _round_sharing([own], 0, lambda: hessian, np.asarray(jnp.diagonal(hessian)))
        saved.save_array(steps[name], own.blocks)
        return rounded[name]

    sizes = {name: math.prod(floats[name].shape) for name in left}
    with progress_bar(QUANTIZING, sum(sizes.values()), "weights", progress) as bar:
        for groups, values in _runs(filter(left.intersection, survey.groups), floats):
            with side_by_side(round_group, groups, values, model.mesh, splits=True) as finished:
                for targets in finished:
                    while targets:  # which frees them before the next are made
                        saved.save_array(steps[name := targets[-1].name], targets.pop().blocks)
                        bar.update(sizes[name])
    if unfinished:
        # In `plain`, a gain has moved to a tensor that the model does not have.
        others = (name for name in model.matrices if not floats[name].has_gain)
        done = {name: plain[name].reshaped(floats[name].shape) for name in others} | rounded
        done = {name: tensor for name, tensor in done.items() if name not in unfinished}
        correct(model, done, last, batches, guards, round_corrected, progress=progress)
    return rounded


def _runs(
    groups: Iterable[Names], tensors: Mapping[str, Tensor]
) -> Iterator[tuple[list[Names], int]]:
    """Groups that may go side by side, with the size of the largest array in the work on each.

    The head goes alone, as it would outlast the others. So do tensors of several matrices, which
    go side by side themselves.
    """
    by_size = defaultdict(list)
    for group in groups:
        shapes = [tensors[name].shape for name in group]
        if layer_of(group[0]) is None or len(shapes[0]) > 2:
            yield [group], 0
        else:
            by_size[max(shapes[0][-1] ** 2, sum(map(math.prod, shapes)))].append(group)
    yield from ((alike, size) for size, alike in by_size.items())


def with_guarded_sinks(
    model: StreamedModel,
    plain: Mapping[str, Tensor],
    importance: Mapping[str, np.ndarray],
    sinks: SinkInputs,
) -> dict[str, Tensor]:
    """The matrices that make the sinks, for a conversion that has an imatrix and no survey.

    Their Hessians are the `importance`, `guarded`. Each is rounded when it is read.
    """

    def blocks_of(name: str) -> np.ndarray:
        target = Target(name, model.tensors[name], plain[name].format, model.scratch)
        powers = np.broadcast_to(importance[name], (target.count, target.columns))

        def round_matrix(index: int) -> None:
            power, guard = powers[index], sinks[name].get(index)
            if guard is None:
                target.round(index, power)
            else:
                _round_sharing([target], index, lambda: guarded(jnp.diag(power), guard), power)

        with side_by_side(
            round_matrix, range(target.count), target.columns**2, splits=True
        ) as done:
            finish(done)
        return target.blocks

    return {
        name: _like(plain[name], partial(blocks_of, name))
        for name in sinks.keys() & importance.keys()
        if uses_importance(plain[name].format) and plain[name].format != model.tensors[name].format
    }


def _like(plain: Tensor, read_blocks: Callable[[], np.ndarray]) -> Tensor:
    return Tensor.from_blocks(plain.format, plain.shape, read_blocks, plain.sources)


def _row_hessian(hessians: Hessians, gains: np.ndarray | None, panel: int) -> Array:
    size = hessians.power.shape[-1]
    own = None if gains is None else np.resize(gains[panel * size : (panel + 1) * size], size)
    return hessians.whole(panel, own)


def _round_sharing(
    targets: Sequence[Target], index: int, hessian: Callable[[], Array], power: np.ndarray
) -> None:
    """Matrices with one input. A format without error feedback uses its `power` as importance."""
    by_grouping = defaultdict(list)
    for target in targets:
        if target.format in FEEDBACK_FORMATS:
            by_grouping[grouping(target.format)].append(target)
        else:
            target.round(index, power if power.any() else None)
    for alike in by_grouping.values():
        factored = factor(hessian(), alike[0].format, SHRINKAGE, name=alike[0].label)
        for target in alike:
            target.round(index, factored)
        del factored
