"""Reading a part of a tensor, such as one expert or some rows, without holding all of it."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from q7x2 import quants
from q7x2.quants.formats.table import DTYPES, byte_count

if TYPE_CHECKING:
    from q7x2.io.tensor import Tensor, Values

SLAB_WEIGHTS = 1 << 25  # the most of a large matrix that is held in float32 at once

# Takes an index along the first axis: a number, a slice or, for a matrix, an array of numbers.
SliceReader = Callable[[int | slice | np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Sliceable:
    """A `Tensor.read` for values that are put together as they are read, and not mapped.

    It also knows how to make only a slice. A transformation that replaces `read` drops that too.
    """

    read_whole: Callable[[], Values]
    open_reader: Callable[[], SliceReader]

    def __call__(self) -> Values:
        return self.read_whole()


def slice_reader(tensor: Tensor) -> SliceReader:
    """A function that gives `tensor.floats()[index]`.

    A tensor that lies in a file stays there. One that is computed is computed once, and held for
    as long as the function is, unless it is `Sliceable`.
    """
    if isinstance(tensor.read, Sliceable):
        return tensor.read.open_reader()
    if tensor.is_quantized and tensor.read_blocks is not None:
        blocks = tensor.read_blocks()
        return lambda index: quants.codec.decode_in_pieces(blocks[index], tensor.format)
    values = tensor.read()
    if isinstance(values, np.ndarray):
        return values.__getitem__

    def read_packed(index: int | slice | np.ndarray) -> np.ndarray:
        if values.ndim > 2:
            return np.asarray(quants.array.dequantize(values[index]))
        rows = np.arange(values.shape[0])[index]
        picked = quants.array.take_rows(values, rows.ravel())
        return np.asarray(quants.array.dequantize(picked)).reshape(*rows.shape, -1)

    return read_packed


@dataclass(frozen=True)
class Encoding:
    """A tensor in another GGUF format. Rows are quantized apart, so a slice needs only its own."""

    source: Tensor
    format: str
    name: str
    importance: np.ndarray | None

    def blocks(self) -> np.ndarray:
        """All its bytes. A source that must be decoded or put together is taken in slabs."""
        source, shape = self.source, self.source.shape
        is_made = source.is_quantized or isinstance(source.read, Sliceable)
        if not is_made or len(shape) < 2 or math.prod(shape) <= SLAB_WEIGHTS:
            return self._encode(source.floats(), slice(None))
        read, step = slice_reader(source), max(1, SLAB_WEIGHTS // math.prod(shape[1:]))
        blocks = np.empty((*shape[:-1], byte_count(self.name, self.format, shape[-1:])), np.uint8)
        for slab in (slice(start, start + step) for start in range(0, shape[0], step)):
            blocks[slab] = self._encode(read(slab), slab)
        return blocks

    def open_reader(self) -> SliceReader:
        read = slice_reader(self.source)

        def read_rounded(index: int | slice | np.ndarray) -> np.ndarray:
            blocks = self._encode(read(index), index)
            if self.format in DTYPES:
                return blocks.view(DTYPES[self.format])
            return quants.codec.decode_in_pieces(blocks, self.format)

        return read_rounded

    def _encode(self, values: np.ndarray, index: int | slice | np.ndarray) -> np.ndarray:
        importance, leading = self.importance, self.source.shape[:-2]
        if importance is not None and leading and importance.shape[:-1] == leading:
            importance = importance[index]
        label = f"tensor {self.name!r}"
        return quants.quantizers.encode(values, self.format, importance, name=label)
