"""Choosing a scale for each channel of a link.

Multiplying a column by `s`, and its input by `1 / s`, divides the cost of that column's rounding
errors by `s**2`. But its weights grow, and with them the step that their whole block is rounded to.
With `cost` for a column's squared error and `size` for its mean squared weight, a block's error is
about `sum(cost / s**2) * sum(size * s**2)`, which is least at `s = (cost / size) ** 0.25`. The step
really follows the block's largest weights, so the scales are then refined for those.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from q7x2 import xla
from q7x2.calibration.backward import backward, check_gradient
from q7x2.calibration.hessians import sum_hessians
from q7x2.calibration.rebalancing import changed
from q7x2.calibration.sensitivity import Fisher, adding_fisher, read_rows
from q7x2.inference.batches import Batch
from q7x2.inference.streaming import StreamedModel
from q7x2.io.names import EXPERTS_SUFFIX, in_indexer, split_layer
from q7x2.io.tensor import Tensor
from q7x2.models.weights.tensor_spec import Link
from q7x2.quants.quantizers.hessian import PANEL, RIDGE, cholesky

SHRINKAGE = 0.1  # of a Hessian toward its diagonal, as error feedback typically has it
# What a sample leaves idle may matter on other text, so this share of the mean is added to the
# statistics. An expert's hidden channels need far more, since few tokens reach them.
FLOOR, EXPERT_FLOOR = 0.1, 3.0
LARGEST = 8.0  # no scale is further from 1, which also keeps activations within float16's range
SAMPLE_ROWS = 2048  # draws from each matrix
BLOCK, REFINEMENTS, STEP = 32, 8, 0.1
_TINY = np.float32(1e-30)


def measure_scales(
    model: StreamedModel,
    links: Sequence[Link],
    batches: Sequence[Batch],
    seed: int,
    *,
    progress: bool = False,
) -> Iterator[tuple[Link, np.ndarray]]:
    """Each link, with the scales `[experts or 1, channels]` for its readers' columns."""
    left, random = list(links), np.random.default_rng(seed)
    readers = {split_layer(reader)[1]: 1 for link in links for reader in link.readers}
    for prefix, parts in backward(model, batches, seed, "Rebalancing", progress):
        fishers: dict[str, Fisher] = {}
        costs: dict[str, np.ndarray] = {}
        for part in parts:
            # The head's tiles all have the same input, and an expert has too few tokens.
            wanted = {} if costs or part.expert is not None else readers
            hessians = sum_hessians(adding_fisher(fishers, model, part), wanted)
            for names, (hessian,) in hessians.items():
                cost = np.asarray(_after_feedback(hessian))
                costs |= {prefix + name: cost for name in names}
        for link in [link for link in left if f"{link.readers[0]}.weight" in fishers]:
            left.remove(link)
            yield link, _link_scales(link, model.tensors, fishers, costs, random)


def with_scales(
    tensors: Mapping[str, Tensor], links: Sequence[Link], scales: Sequence[np.ndarray]
) -> dict[str, Tensor]:
    """The tensors, with each link's readers multiplied and its source divided by its scales."""
    result = dict(tensors)
    for link, own in zip(links, scales, strict=True):
        heads, copies, size = link.shape
        by_column = np.repeat(own.reshape(-1, heads, 1, size), copies, 2).reshape(len(own), -1)
        result |= changed(result, link, partial(_times, 1 / own), partial(_times, by_column))
    return result


def _times(scales: np.ndarray, values: np.ndarray, experts: Any) -> np.ndarray:
    return values * (scales[0] if len(scales) == 1 else scales[experts][..., None, :])


def _link_scales(
    link: Link,
    tensors: Mapping[str, Tensor],
    fishers: Mapping[str, Fisher],
    costs: Mapping[str, np.ndarray],
    random: np.random.Generator,
) -> np.ndarray:
    # A router is never quantized, and nothing tells what an indexer's errors cost.
    names = [f"{reader}.weight" for reader in link.readers if "ffn_gate_inp" not in reader]
    names = [name for name in names if not in_indexer(name)]
    for name in names:
        check_gradient(link.readers[0], fishers[name].rows)

    def sample(name: str, shares: np.ndarray, first: int = 0) -> tuple[np.ndarray, np.ndarray]:
        """Rows that are drawn by their `shares` of the cost, and what each then stands for."""
        shares = _floored(shares.astype(np.float64))
        counts = random.multinomial(SAMPLE_ROWS, shares / shares.sum())
        rows = np.flatnonzero(counts)
        return read_rows(tensors[name], first + rows), counts[rows] * shares.sum()

    rows, columns = fishers[names[0]]
    if link.readers[0].endswith(f"ffn_down{EXPERTS_SUFFIX}"):  # each expert has its own channels
        samples = (sample(names[0], own, number * len(own)) for number, own in enumerate(rows))
        pairs = zip((_floored(cost, EXPERT_FLOOR) for cost in columns), samples, strict=True)
        return np.stack([best_scales(link.shape, cost, *drawn) for cost, drawn in pairs])
    cost = next((costs[name] for name in link.readers if name in costs), _floored(columns.sum(0)))
    drawn = zip(*(sample(name, fishers[name].rows.ravel()) for name in names), strict=True)
    return best_scales(link.shape, cost, *map(np.concatenate, drawn))[None]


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


@xla.repeatable_jit()
def _after_feedback(hessian: Array) -> Array:
    """What is left of each channel's power once error feedback has used the others.

    A column's error is cancelled by those that are rounded after it. The order is not known yet, so
    this is the geometric mean for two opposite orders.
    """
    size, power = len(hessian), jnp.diagonal(hessian)
    spread = jnp.sqrt(power + RIDGE * jnp.median(power) + jnp.finfo(power.dtype).tiny)
    correlation = (1 - SHRINKAGE) * hessian / spread[:, None] / spread[None]
    correlation = jnp.pad(correlation, (0, -size % PANEL))
    correlation = jnp.where(jnp.eye(len(correlation), dtype=bool), 1, correlation)
    forward = jnp.diagonal(cholesky(correlation))
    backward = jnp.diagonal(cholesky(correlation[::-1, ::-1]))[::-1]
    return (forward * backward)[:size] * spread**2
