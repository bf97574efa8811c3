"""The tensors of a source or a loaded model: totals by format, and a scan of their values."""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import q7x2
from q7x2 import quants
from q7x2.errors import ArgumentError, UnsupportedError
from q7x2.io.container import Container
from q7x2.io.display import Row, counted, first_few, listed
from q7x2.io.progress import progress_bar
from q7x2.io.tensor import MisshapenError, Tensor
from q7x2.quants.formats.table import BLOCKS

_MAY_BE_ZERO = re.compile(r"token_type|\.lora_")  # RoBERTa has one type; `b` starts at zero
_PIECE_SIZE = 1 << 22  # values checked at once: 16 MiB of float32, however large the tensor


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
    from q7x2.models.model import tensor_summaries  # which imports JAX

    read: Callable[[str], Any] = model.tensor
    return [
        Item(name, Tensor(format, shape, partial(read, name), (name,)), nbytes)
        for name, format, shape, nbytes in tensor_summaries(model)
    ]


@dataclass
class Scan:
    """The result of a check, which `ModelReport` describes."""

    tensors_read: int = 0
    values_read: int = 0
    non_finite: dict[str, int] = field(default_factory=dict)
    unread: list[str] = field(default_factory=list)  # misshapen, or of an unknown format
    all_zero: list[str] = field(default_factory=list)  # as an unfinished download leaves them
    faults: list[str] = field(default_factory=list)  # in the keys, tokenizer or list of tensors

    @property
    def failures(self) -> list[str]:
        """Every reason for which the check fails, as sentences."""
        kinds = {
            "Some values are not finite": list(self.non_finite),
            "Some weights are all zeros": self.all_zero,
            "Some weights cannot be read": self.unread,
        }
        return self.faults + [
            f"{kind}: {counted(len(names), 'tensor')}, such as {names[0]!r:.200}."
            for kind, names in kinds.items()
            if names
        ]

    def add(self, name: str, size: int, non_finite: int) -> None:
        self.tensors_read += 1
        self.values_read += size
        if non_finite:
            self.non_finite[name] = non_finite

    def rows(self) -> list[Row]:
        read = f"read {counted(self.values_read, 'value')} in "
        read += counted(self.tensors_read, "tensor")
        found = f"{sum(self.non_finite.values()):,} not finite" if self.non_finite else "all finite"
        faults = [f"{name}: {count:,}" for name, count in self.non_finite.items()]
        return [
            ("Check", f"{read}: {found}"),
            *listed("Not finite", faults),
            *listed("Not read", self.unread),
            *listed("All zeros", first_few(self.all_zero)),
            *listed("Faults", first_few(self.faults)),
            ("Check passed", "no" if self.failures else "yes"),
        ]


def scan(items: list[Item], progress: bool, *, has_gguf_names: bool = True) -> Scan:
    """Check every value. Packed tensors are dequantized, since finite scales can still overflow."""
    found = Scan()
    with progress_bar("Checking", sum(item.size for item in items), "weights", progress) as bar:
        for item in items:
            faults, is_zero = 0, True
            try:
                for piece in _pieces(item.tensor):
                    faults += count_non_finite(piece)
                    is_zero = is_zero and not piece.any()
            except (ArgumentError, MisshapenError, UnsupportedError):
                found.unread.append(item.name)
            else:
                found.add(item.name, item.size, faults)
                if is_zero and _cannot_be_zero(item, has_gguf_names):
                    found.all_zero.append(item.name)
            bar.update(item.size)
    return found


def _cannot_be_zero(item: Item, has_gguf_names: bool) -> bool:
    """Biases may be zero. So may a folder's norms, which some families store as offsets from 1."""
    if not (item.size and item.name.endswith("weight")) or _MAY_BE_ZERO.search(item.name):
        return False
    return len(item.tensor.shape) > 1 or (has_gguf_names and item.name.endswith("_norm.weight"))


def count_non_finite(values: np.ndarray) -> int:
    with np.errstate(invalid="ignore"):  # a signalling NaN
        return values.size - int(np.count_nonzero(np.isfinite(values)))


def _pieces(tensor: Tensor) -> Iterator[np.ndarray]:
    """The tensor's values, flattened, a bounded number at a time."""
    if tensor.format in BLOCKS and tensor.read_blocks is not None:
        weights, size = BLOCKS[tensor.format]
        for blocks in _cut(tensor.read_blocks(), _PIECE_SIZE // weights * size):
            yield quants.codec.decode_in_pieces(blocks, tensor.format)
    else:
        yield from _cut(np.asarray(tensor.floats()), _PIECE_SIZE)


def _cut(array: np.ndarray, size: int) -> Iterator[np.ndarray]:
    flat = array.reshape(-1)
    return (flat[start : start + size] for start in range(0, len(flat), size))
