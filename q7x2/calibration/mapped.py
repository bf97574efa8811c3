"""A model's weights in mapped files, packed in the layout that products read.

Sampling needs these. Each new token must pass every layer before the next can be chosen, so a layer
is read hundreds of times, for few tokens each time. Decoding it each time would be too slow.
On a CPU, plain matrices are in int8 for rough products. All others are in `FORMAT`.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from operator import itemgetter
from pathlib import Path
from typing import Any

import jax
import numpy as np

from q7x2.inference.batches import scratch_array
from q7x2.inference.streaming import StreamedModel
from q7x2.io.progress import progress_bar
from q7x2.io.tensor import Tensor, slice_reader
from q7x2.models.assemble import alike_layers, outer_tensors, weight_count, with_host_table
from q7x2.models.expected import expected_in_layer, expected_outside_layers
from q7x2.models.recipes import is_quantizable
from q7x2.models.spec import ModelSpec
from q7x2.models.weights.banks import Bank, Stack
from q7x2.models.weights.decoded import Int8Bank
from q7x2.models.weights.tensor_spec import TensorSpecs
from q7x2.quants.array import QuantizedArray
from q7x2.quants.fast import marked
from q7x2.quants.formats.table import BLOCKS
from q7x2.quants.products.int8 import to_int8
from q7x2.quants.quantizers import encode

FORMAT = "Q8_0"  # half the size of 16-bit floats, and close enough to write the same kind of text
BLOCK_WEIGHTS, BLOCK_BYTES = BLOCKS[FORMAT]
PIECE_WEIGHTS = 1 << 23  # encoded at once


def mapped_bytes(spec: ModelSpec) -> int:
    """About the size of `mapped_weights`."""
    return weight_count(spec) * BLOCK_BYTES // BLOCK_WEIGHTS


def mapped_weights(model: StreamedModel, *, progress: bool = False) -> tuple[Stack, list[Stack]]:
    """The tensors outside the layers, and each layer's: NumPy arrays, marked for the fast path."""
    spec = model.spec
    layers: dict[int, Stack] = {}
    with progress_bar("Loading", weight_count(spec), "weights", progress) as bar:
        writer = _Writer(model.scratch, bar.update)
        (outer,) = writer.stacks(
            [outer_tensors(spec, model.tensors)], expected_outside_layers(spec)
        )
        for layer, members in alike_layers(spec, model.tensors):
            stacks = writer.stacks(list(members.values()), expected_in_layer(layer))
            layers |= dict(zip(members, stacks, strict=True))
    outer = with_host_table(outer, spec, model.tensors)
    return outer, [layers[number] for number in sorted(layers)]


class _Writer:
    """Writes layers that are alike into scratch files, a piece of one matrix at a time."""

    def __init__(self, folder: Path | None, progress: Callable[[int], object]) -> None:
        self._folder, self._progress = folder, progress

    def stacks(self, layers: Sequence[Mapping[str, Tensor]], expected: TensorSpecs) -> list[Stack]:
        """A stack for each layer. They share their files, since a process may open only so many."""
        arrays: dict[str, Any] = {}
        joined: dict[str, list[str]] = {}
        for name in layers[0]:
            if expected[name].is_matrix:
                joined.setdefault(expected[name].shared_input or name, []).append(name)
            else:
                values = np.stack([layer[name].floats() for layer in layers])
                arrays[name] = values.astype(np.float32)
        whole = Stack(tuple(self._bank(layers, names) for names in joined.values()), arrays, ())
        return [jax.tree.map(itemgetter(slice(i, i + 1)), whole) for i in range(len(layers))]

    def _bank(self, layers: Sequence[Mapping[str, Tensor]], names: list[str]) -> Bank:
        """The named matrices, joined by rows."""
        shape = layers[0][names[0]].shape
        is_rough = Int8Bank.suits(names[0], shape)
        heights = {name: layers[0][name].shape[-2] for name in names}
        whole: Any = None
        for index, layer in enumerate(layers):
            first = 0
            for name, height in heights.items():
                for matrix, start, values in _pieces(layer[name]):
                    piece = to_int8(values) if is_rough else _packed(name, layer[name], values)
                    if whole is None:
                        whole = self._like(piece, (len(layers), *shape[:-2]), sum(heights.values()))
                    rows = slice(first + start, first + start + len(values))
                    for plane, new in zip(*map(jax.tree.leaves, (whole, piece)), strict=True):
                        plane[index, *matrix, :, rows] = new
                    self._progress(values.size)
                first += height
        parts = tuple((name.removesuffix(".weight"), height) for name, height in heights.items())
        return (
            Int8Bank.of(parts, whole)
            if is_rough
            else Bank((marked(whole),), parts, ((0, 0),), None)
        )

    def _like(self, piece: Any, leading: tuple[int, ...], rows: int) -> Any:
        """Room for matrices of `piece`'s format and width. Each leaf is `[..., words, rows]`."""
        return jax.tree.map(
            lambda plane: scratch_array((*leading, len(plane), rows), plane.dtype, self._folder),
            piece,
        )


def _packed(name: str, tensor: Tensor, values: np.ndarray) -> QuantizedArray:
    """Some of a tensor's rows."""
    fits = is_quantizable(name, tensor.shape) and not tensor.shape[-1] % BLOCK_WEIGHTS
    format = FORMAT if fits else "F32"
    blocks = encode(values, format, name=f"tensor {tensor.sources[0]!r}")
    return QuantizedArray.from_bytes(blocks, format)


def _pieces(tensor: Tensor) -> Iterator[tuple[tuple[int, ...], int, np.ndarray]]:
    """Runs of rows, each with the index of its matrix and the number of its first row."""
    read, (*leading, rows, columns) = slice_reader(tensor), tensor.shape
    if leading:
        yield from (((matrix,), 0, read(matrix)) for matrix in range(leading[0]))
        return
    step = max(1, PIECE_WEIGHTS // columns)
    yield from (((), start, read(slice(start, start + step))) for start in range(0, rows, step))
