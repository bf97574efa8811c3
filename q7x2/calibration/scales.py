"""Choosing a scale for each channel of a link.

Multiplying a column by `s`, and its input by `1 / s`, divides the cost of that column's rounding
errors by `s**2`. But its weights grow, and with them the step that their whole block is rounded to.
With `cost` for a column's squared error and `size` for its mean squared weight, a block's error is
about `sum(cost / s**2) * sum(size * s**2)`, which is least at `s = (cost / size) ** 0.25`. The step
really follows the block's largest weights, so the scales are then refined for those.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from q7x2.calibration.fisher import Fisher
from q7x2.calibration.rebalancing import changed, is_vector
from q7x2.calibration.sensitivity import Left, read_rows
from q7x2.calibration.survey import Survey
from q7x2.io.names import EXPERTS_SUFFIX, in_indexer
from q7x2.io.tensor import Tensor
from q7x2.models.weights.tensor_spec import Link

# What a sample leaves idle may matter on other text, so this share of the mean is added to the
# statistics. An expert's hidden channels need far more, since few tokens reach them.
FLOOR, EXPERT_FLOOR = 0.1, 3.0
LARGEST = 8.0  # no scale is further from 1, which also keeps activations within float16's range
SAMPLE_ROWS = 2048  # draws from each matrix
BLOCK, REFINEMENTS, STEP = 32, 8, 0.1
_TINY = np.float32(1e-30)


@dataclass(frozen=True)
class Gains:
    """What scales multiply a matrix's inputs and its gradients by, so that a survey still serves.

    They go by the tensor's name: `[experts or 1, K]`, and `[..., N]`. Those left out are ones.
    """

    of_inputs: dict[str, np.ndarray] = field(default_factory=dict)
    of_gradients: dict[str, np.ndarray] = field(default_factory=dict)

    @classmethod
    def of(
        cls, tensors: Mapping[str, Tensor], links: Sequence[Link], scales: Sequence[np.ndarray]
    ) -> "Gains":
        gains = cls()
        for link, own in zip(links, scales, strict=True):
            for name in (f"{reader}.weight" for reader in link.readers):
                gains.of_inputs[name] = gains.of_inputs.get(name, 1) / _by_column(link, own)
            source = tensors.get(name := f"{link.source}.weight")
            if source is not None and not is_vector(name):
                rows = gains.of_gradients.setdefault(name, np.ones(source.shape[:-1], "f4"))
                rows = rows if f"{EXPERTS_SUFFIX}." in name else rows.reshape(1, -1)
                rows[:, link.first_row : link.first_row + own.shape[-1]] *= own
        return gains

    def fisher(self, name: str, before: Fisher) -> Fisher:
        one = np.float32(1)
        return before.times(
            self.of_gradients.get(name, one) ** 2, self.of_inputs.get(name, one) ** 2
        )


def link_scales(
    tensors: Mapping[str, Tensor], survey: Survey, left: Mapping[str, Left], seed: int, link: Link
) -> np.ndarray:
    """The scales `[experts or 1, channels]` for the columns of a link's readers."""
    # A router is never quantized, and nothing tells what an indexer's errors cost.
    names = [f"{reader}.weight" for reader in link.readers if "ffn_gate_inp" not in reader]
    found = {x: survey.fisher(x, tensors[x].shape[-1]) for x in names if not in_indexer(x)}
    fishers = {name: fisher for name, fisher in found.items() if fisher is not None}
    random, first = np.random.default_rng(seed), next(iter(fishers))

    def sample(name: str, shares: np.ndarray, start: int = 0) -> tuple[np.ndarray, np.ndarray]:
        """Rows that are drawn by their `shares` of the cost, and what each then stands for."""
        shares = _floored(shares.astype(np.float64))
        counts = random.multinomial(SAMPLE_ROWS, shares / shares.sum())
        rows = np.flatnonzero(counts)
        return read_rows(tensors[name], start + rows), counts[rows] * shares.sum()

    def left_in_rows(name: str) -> np.ndarray:
        fisher, own = fishers[name], left.get(name)
        return (fisher if own is None else fisher.times(own.by_row, own.by_column)).rows.ravel()

    rows, columns = fishers[first]
    if link.readers[0].endswith(f"ffn_down{EXPERTS_SUFFIX}"):  # each expert has its own channels
        samples = (sample(first, own, number * len(own)) for number, own in enumerate(rows))
        pairs = zip((_floored(cost, EXPERT_FLOOR) for cost in columns), samples, strict=True)
        return np.stack([best_scales(link.shape, cost, *drawn) for cost, drawn in pairs])
    cost = left[first].power if first in left else _floored(columns.sum(0))
    drawn = zip(*(sample(name, left_in_rows(name)) for name in fishers), strict=True)
    return best_scales(link.shape, cost, *map(np.concatenate, drawn))[None]


def with_scales(
    tensors: Mapping[str, Tensor], links: Sequence[Link], scales: Sequence[np.ndarray]
) -> dict[str, Tensor]:
    """The tensors, with each link's readers multiplied and its source divided by its scales."""
    result = dict(tensors)
    for link, own in zip(links, scales, strict=True):
        at_source, at_readers = partial(_times, 1 / own), partial(_times, _by_column(link, own))
        result |= changed(result, link, at_source, at_readers)
    return result


def _by_column(link: Link, scales: np.ndarray) -> np.ndarray:
    heads, copies, size = link.shape
    return np.repeat(scales.reshape(-1, heads, 1, size), copies, 2).reshape(len(scales), -1)


def _times(scales: np.ndarray, values: np.ndarray, experts: Any) -> np.ndarray:
    return values * (scales[0] if len(scales) == 1 else scales[experts][..., None, :])


def best_scales(
    shape: tuple[int, int, int], costs: np.ndarray, rows: np.ndarray, shares: np.ndarray
) -> np.ndarray:
    """Scales for the channels of a link with this `shape`, with a geometric mean near 1.

    Args:
        costs: Of a squared error in each column, `[K]`.
        rows: Some of the readers' rows, `[n, K]`.
        shares: How much each row's errors count, `[n]`.
    """
    costs, squares, shares = map(_relative, (costs, np.square(rows), shares))

    def better(scales: np.ndarray, gain: np.ndarray, loss: np.ndarray, power: float) -> np.ndarray:
        """Each scale moves toward a balance. The copies of a channel move together."""
        gain, loss = (_relative(each.reshape(shape).sum(1, keepdims=True)) for each in (gain, loss))
        logs = np.log(scales.reshape(shape)) + power * np.log((gain + 1e-6) / (loss + 1e-6))
        return np.exp(logs - logs.mean()).clip(1 / LARGEST, LARGEST).ravel()

    scales = better(np.ones_like(costs), costs, np.einsum("n,nk->k", shares, squares), 1 / 4)
    for _ in range(REFINEMENTS if len(costs) % BLOCK == 0 else 0):
        # A block's squared step is taken to be the 3-norm of its squared weights. `gain` and `loss`
        # are how fast the error falls and rises as a column's scale grows.
        scaled = (squares * scales**2).reshape(len(rows), -1, BLOCK)
        cubes, own_costs = scaled * scaled * scaled, (costs / scales**2).reshape(-1, BLOCK)
        sums = cubes.sum(-1) + _TINY
        steps = np.cbrt(sums) * shares[:, None]
        loss = np.einsum("nb,nbk->bk", steps / sums, cubes) * own_costs.sum(-1, keepdims=True)
        scales = better(scales, steps.sum(0)[:, None] * own_costs, loss, STEP)
    return scales.reshape(shape)[:, 0].ravel()


def _floored(values: np.ndarray, floor: float = FLOOR) -> np.ndarray:
    return values + floor * values.mean() + _TINY


def _relative(values: np.ndarray) -> np.ndarray:
    """The values over their mean, in float32."""
    return (values / (values.mean(dtype=np.float64) or 1)).astype(np.float32)
