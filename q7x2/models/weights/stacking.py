"""Reading tensors one by one into stacks of layers, so that the model is never in memory twice."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from q7x2.errors import UnsupportedError
from q7x2.io.tensor import FLOAT_FORMATS, Tensor
from q7x2.models.weights.banks import Bank, Stack
from q7x2.models.weights.precision import Prepare, platform_of, unchanged
from q7x2.models.weights.sharding import Share, Split, placed
from q7x2.models.weights.tensor_spec import TensorSpecs
from q7x2.quants.array import QuantizedArray, join_rows, take_rows
from q7x2.quants.formats import GGUF_FORMATS
from q7x2.quants.layout import ROW_MULTIPLE

LayerTensors = Mapping[str, Tensor]  # by name without the layer's prefix
Progress = Callable[[int], object]  # is told how many more weights are done

_ALIGNMENT = 64  # XLA's CPU client adopts a buffer aligned like this, and copies any other


def build_stack(
    members: Sequence[LayerTensors],
    expected: TensorSpecs,
    numbers: tuple[int, ...] = (),
    progress: Progress = lambda done: None,
    mesh: Mesh | None = None,
    prepare: Prepare = unchanged,
) -> Stack:
    """Stack layers that have the same tensors, in whatever formats.

    `numbers` are the layers' numbers in the model, which their tensors and taps are named by.
    """
    arrays = {
        name: placed(np.stack([layer[name].floats() for layer in members]).astype("f4"), mesh)
        for name in members[0]
        if not expected[name].is_matrix
    }
    banks = tuple(
        _bank(names, members, progress, mesh, prepare) for names in _joinable(members, expected)
    )
    return Stack(banks, arrays, numbers)


def _joinable(layers: Sequence[LayerTensors], expected: TensorSpecs) -> list[tuple[str, ...]]:
    """The matrices in groups that can be one product: neighbours with the same input and format."""

    def formats(name: str) -> object:
        tensors = [layer[f"{name}.weight"] for layer in layers]
        # A matrix with its own order of columns can be joined to no other.
        return name if any(t.has_order for t in tensors) else [t.kind for t in tensors]

    sharing: dict[str, list[str]] = {}
    alone = []
    for tensor_name in layers[0]:
        name, wanted = tensor_name.removesuffix(".weight"), expected[tensor_name]
        if wanted.shared_input:
            sharing.setdefault(wanted.shared_input, []).append(name)
        elif wanted.is_matrix:
            alone.append((name,))
    return [tuple(run) for group in sharing.values() for _, run in groupby(group, formats)] + alone


def _bank(
    names: tuple[str, ...],
    layers: Sequence[LayerTensors],
    progress: Progress,
    mesh: Mesh | None,
    prepare: Prepare,
) -> Bank:
    """The named matrices of each layer, joined by rows and stacked by format."""
    by_kind: dict[object, list[list[Tensor]]] = {}
    places = []
    for layer in layers:
        parts = [layer[f"{name}.weight"] for name in names]
        members = by_kind.setdefault(parts[0].kind, [])
        places.append((list(by_kind).index(parts[0].kind), len(members)))
        members.append(parts)
    rows = tuple((name, part.shape[-2]) for name, part in zip(names, parts, strict=True))
    total, experts = sum(count for _, count in rows), parts[0].shape[:-2]
    if platform_of(mesh) == "cuda":  # or the kernel would pad a copy at every step
        total += -total % (ROW_MULTIPLE * (1 if mesh is None else mesh.size))
    split = None if mesh is None else Split(mesh, experts[0] if experts else None)

    def variant(members: list[list[Tensor]]) -> QuantizedArray:
        if split is None:
            whole = Share(None, range(total))
            return jax.device_put(
                _stacked(members, {whole}, progress, prepare)[whole], may_alias=True
            )
        shares = split.shares(total)
        stacked = _stacked(members, set(shares.values()), progress, prepare)
        return split.assembled({device: stacked[share] for device, share in shares.items()})

    return Bank(tuple(map(variant, by_kind.values())), rows, tuple(places), split)


def _stacked(
    members: list[list[Tensor]], shares: set[Share], progress: Progress, prepare: Prepare
) -> dict[Share, QuantizedArray]:
    """For each share, that part of every layer's joined matrices, stacked in host memory."""
    stacked = {}
    for index, parts in enumerate(members):
        check_format(parts[0])
        for share, piece in zip(shares, map(prepare, _pieces(parts, shares)), strict=True):
            if index == 0:
                stacked[share] = jax.tree.map(
                    lambda leaf: _aligned((len(members), *leaf.shape), leaf.dtype), piece
                )
            for buffer, leaf in zip(*map(jax.tree.leaves, (stacked[share], piece)), strict=True):
                buffer[index] = leaf
        progress(sum(math.prod(part.shape) for part in parts))
    return stacked


def check_format(tensor: Tensor) -> None:
    name, format = tensor.sources[0], tensor.format
    if not tensor.is_quantized and format not in FLOAT_FORMATS:
        raise UnsupportedError(f"Tensor {name!r} is {format}, which is no format for a weight.")
    if tensor.read_blocks is not None and format not in GGUF_FORMATS:
        raise UnsupportedError(f"Tensor {name!r} is {format}, which q7x2 lacks.")


def _pieces(parts: list[Tensor], shares: Iterable[Share]) -> Iterator[QuantizedArray]:
    """For each share, that part of one layer's joined matrices."""

    def own(array: Any, share: Share) -> Any:
        return array if share.experts is None else array[share.experts.start : share.experts.stop]

    if parts[0].has_blocks:  # if the file is memory-mapped, this reads only the shares' bytes
        blocks = [part.blocks() for part in parts]
        for share in shares:
            cut = _cut([own(part, share) for part in blocks], share.rows)
            yield QuantizedArray.from_bytes(cut, parts[0].format)
        return
    whole = join_rows([part.packed() for part in parts]) if parts[1:] else parts[0].packed()
    for share in shares:
        piece, count = own(whole, share), whole.shape[-2]
        yield (
            piece if share.rows == range(count) else take_rows(piece, np.array(share.rows) % count)
        )


def _cut(parts: list[np.ndarray], rows: range) -> np.ndarray:
    """These rows of the parts when joined one below the other. Rows past the end are zeros."""
    pieces, start, stop = [], rows.start, rows.stop
    for part in parts:
        pieces.append(part[..., max(start, 0) : max(stop, 0), :])
        start, stop = start - part.shape[-2], stop - part.shape[-2]
    if stop > 0:
        pieces.append(np.zeros((*part.shape[:-2], stop - max(start, 0), part.shape[-1]), np.uint8))
    return np.concatenate(pieces, axis=-2) if pieces[1:] else pieces[0]


def _aligned(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    size = math.prod(shape) * dtype.itemsize
    raw = np.empty(size + _ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % _ALIGNMENT
    return raw[start : start + size].view(dtype).reshape(shape)
