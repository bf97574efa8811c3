"""The tensors of a source or a loaded model, and their totals by format."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import q7x2
from q7x2.deferred import deferred
from q7x2.io.container import Container
from q7x2.io.tensor import Tensor


class Item(NamedTuple):
    """A tensor, and the bytes that it takes in its file or in memory."""

    name: str
    tensor: Tensor
    nbytes: int

    @property
    def size(self) -> int:
        return math.prod(self.tensor.shape)


@dataclass(frozen=True)
class Total:
    """All tensors of one format. Their bytes include any scales that are stored apart."""

    tensors: int
    weights: int
    bytes: int
    bits_per_weight: float


def total(items: list[Item]) -> Total:
    weights, nbytes = sum(item.size for item in items), sum(item.nbytes for item in items)
    return Total(len(items), weights, nbytes, 8 * nbytes / weights if weights else 0.0)


def totals_by_format(items: Iterable[Item]) -> dict[str, Total]:
    """The format with the most bytes comes first."""
    alike: dict[str, list[Item]] = {}
    for item in items:
        alike.setdefault(item.tensor.format, []).append(item)
    totals = ((format, total(members)) for format, members in alike.items())
    return dict(sorted(totals, key=lambda pair: -pair[1].bytes))


def stored_items(container: Container, logical: Mapping[str, Tensor]) -> list[Item]:
    """The tensors of a model's files, with every stored byte counted once.

    A quantized weight in `logical` gets the bytes of all its parts, such as codes and scales. A
    stored tensor that is part of no such weight is an item of its own.
    """
    left, items = dict(container.tensors), []
    for name, tensor in logical.items():
        nbytes = sum(left.pop(source).nbytes for source in tensor.sources if source in left)
        items.append(Item(name, tensor, nbytes))
    return items + [Item(name, Tensor.stored(each), each.nbytes) for name, each in left.items()]


def loaded_items(model: "q7x2.Model") -> list[Item]:
    """The tensors of a loaded model under their GGUF names, with their bytes in memory."""
    read: Callable[[str], Any] = model.tensor
    summaries = deferred("q7x2.models.model").tensor_summaries(model)
    return [
        Item(name, Tensor(format, shape, partial(read, name), (name,)), nbytes)
        for name, format, shape, nbytes in summaries
    ]
