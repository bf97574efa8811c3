"""Scanning tensors for NaNs and infinities, and for nothing but zeros."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from q7x2 import quants
from q7x2.errors import ArgumentError, UnsupportedError
from q7x2.io.display import Row, counted, first_few, listed
from q7x2.io.progress import progress_bar
from q7x2.io.tensor import MisshapenError, Tensor
from q7x2.quants.formats.table import BLOCKS
from q7x2.reports.inventory import Item

_MAY_BE_ZERO = re.compile(r"token_type|\.lora_")  # RoBERTa has one type; `b` starts at zero
_PIECE_SIZE = 1 << 22  # values checked at once: 16 MiB of float32, however large the tensor


@dataclass
class Scan:
    """The result of a check.

    Attributes:
        non_finite: How many NaNs and infinities each tensor has, if it has any.
        unread: Tensors that could not be read, because they are misshapen or of an unknown format.
        all_zero: Matrices and norms that hold nothing but zeros, as an unfinished download does.
        faults: A sentence for each fault in the header: its keys, tokenizer and list of tensors.
    """

    tensors_read: int = 0
    values_read: int = 0
    non_finite: dict[str, int] = field(default_factory=dict)
    unread: list[str] = field(default_factory=list)
    all_zero: list[str] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)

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
