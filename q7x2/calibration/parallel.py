"""Spreading calibration's tasks over cores or devices, within a bound on their memory."""

import math
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing
from typing import Any, TypeVar

from jax.sharding import Mesh

from q7x2.io.names import layer_of
from q7x2.io.tensor import Tensor
from q7x2.quants.quantizers.workers import core_count, in_threads

T = TypeVar("T")

HELD_VALUES = 1 << 26  # tasks run side by side while their largest arrays are this small together


def side_by_side(
    task: Callable[[Any], T],
    items: Sequence[Any],
    values: int,
    mesh: Mesh | None = None,
    *,
    splits: bool = False,
) -> closing[Generator[T, None, None]]:
    """A context that gives the tasks' results in order, and stops those that are left at its end.

    Args:
        values: The size of a task's largest array.
        splits: A task alone uses every core. So unless each core can have one, they take turns.
    """
    if mesh is not None and mesh.size > 1:
        return closing(in_threads(task, items, mesh.local_devices))
    count = min(cores := core_count(), HELD_VALUES // max(values, 1))
    return closing(in_threads(task, items, [None] * (1 if splits and count < cores else count)))


def largest_in_layers(tensors: Mapping[str, Tensor]) -> int:
    """The most weights that reading some rows may hold: a rebalanced tensor is made whole."""
    return max(math.prod(x.shape) for name, x in tensors.items() if layer_of(name) is not None)
