"""Building stacks, from a source's tensors or from another stack with some tensors replaced.

Tensors are read one by one, so that the model is never in memory twice. Replacing works under `jit`
and `grad`, as formats are static.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from q7x2.errors import ArgumentError, UnsupportedError
from q7x2.io.tensor import FLOAT_FORMATS, Tensor
from q7x2.meshes import with_auto_axes
from q7x2.models.weights.banks import ADAPTER_FACTORS, Bank, Stack
from q7x2.models.weights.sharding import Share, Split, placed, platform_of
from q7x2.models.weights.tensor_spec import TensorSpecs
from q7x2.quants.array import QuantizedArray, join_rows, take_rows
from q7x2.quants.fast import marked, prepared, unprepared
from q7x2.quants.formats import GGUF_FORMATS
from q7x2.quants.formats.expanded import EXPANSIONS
from q7x2.quants.layout import ROW_MULTIPLE

Prepare = Callable[[QuantizedArray], QuantizedArray]  # is given each matrix as it is loaded
ByLayer = dict[int, Any]  # new values of one tensor, by the layer's index in its stack
LayerTensors = Mapping[str, Tensor]  # by name without the layer's prefix
Progress = Callable[[int], object]  # is told how many more weights are done

_ALIGNMENT = 64  # XLA's CPU client adopts a buffer aligned like this, and copies any other


def unchanged(w: QuantizedArray) -> QuantizedArray:
    return w


def preparation(precision: str, mesh: Mesh | None) -> Prepare:
    """An accelerator multiplies in 16 bits already, so only a CPU's weights are prepared."""
    if not (isinstance(precision, str) and precision in ("exact", "fast")):
        raise ArgumentError(f"Unknown precision {precision!r}. Choose from exact, fast.")
    return prepared if (precision, platform_of(mesh)) == ("fast", "cpu") else unchanged


def replacement(w: QuantizedArray, precision: str, mesh: Mesh | None) -> QuantizedArray:
    """A matrix from anywhere, as a model holds it. It is not expanded, so that it can be saved."""
    if preparation(precision, mesh) is unchanged:
        return unprepared(w)
    return marked(w) if w.format in EXPANSIONS else prepared(w)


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
        _bank(names, members, progress, mesh, prepare) for names in _fusable(members, expected)
    )
    return Stack(banks, arrays, numbers)


def _fusable(layers: Sequence[LayerTensors], expected: TensorSpecs) -> list[tuple[str, ...]]:
    """The matrices in groups that can be one product: neighbours with the same input and format."""

    def formats(name: str) -> object:
        tensors = [layer[f"{name}.weight"] for layer in layers]
        # A matrix with its own order of columns can be fused with no other.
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
    """The named matrices of each layer, fused by rows and stacked by format."""
    by_layer = [[layer[f"{name}.weight"] for name in names] for layer in layers]
    groups, places = _grouped(by_layer, lambda parts: parts[0].kind)
    rows = tuple((name, part.shape[-2]) for name, part in zip(names, by_layer[0], strict=True))
    total, experts = sum(count for _, count in rows), by_layer[0][0].shape[:-2]
    if platform_of(mesh) == "cuda":  # or the kernel would pad a copy at every step
        total += -total % (ROW_MULTIPLE * (1 if mesh is None else mesh.size))
    split = None if mesh is None else Split(mesh, experts[0] if experts else None)

    def variant(members: list[list[Tensor]]) -> QuantizedArray:
        if split is None:
            (whole,) = _stacked(members, {Share(None, range(total))}, progress, prepare).values()
            return jax.device_put(whole, may_alias=True)
        shares = split.shares(total)
        stacked = _stacked(members, set(shares.values()), progress, prepare)
        return split.assembled({device: stacked[share] for device, share in shares.items()})

    return Bank(tuple(map(variant, groups)), rows, places, split)


def _grouped(layers: list, kind_of: Callable) -> tuple[list[list], tuple[tuple[int, int], ...]]:
    """The layers' matrices in a group for each variant, and the bank's `places`."""
    groups: dict[object, list] = {}
    places = []
    for matrix in layers:
        members = groups.setdefault(kind := kind_of(matrix), [])
        places.append((list(groups).index(kind), len(members)))
        members.append(matrix)
    return list(groups.values()), tuple(places)


def _stacked(
    members: list[list[Tensor]], shares: set[Share], progress: Progress, prepare: Prepare
) -> dict[Share, QuantizedArray]:
    """For each share, that part of every layer's fused matrices, stacked in host memory."""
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
    """For each share, that part of one layer's fused matrices."""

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
        piece, rows, count = own(whole, share), share.rows, whole.shape[-2]
        yield piece if rows == range(count) else take_rows(piece, np.array(rows) % count)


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


def with_tensors(stack: Stack, changes: Mapping[str, ByLayer]) -> Stack:
    """The stack with these tensors, by name without the layer's prefix. The rest is shared.

    A matrix is a `QuantizedArray`, and any other tensor is a float32 array.
    """
    arrays = {
        name: _with_layers(old, changes[name]) if name in changes else old
        for name, old in stack.arrays.items()
    }
    banks: list[Bank] = []
    for bank in stack.banks:
        own = {part: new for part, _ in bank.parts if (new := changes.get(f"{part}.weight"))}
        banks += _with_matrices(bank, own) if own else [bank]
    return replace(stack, banks=tuple(banks), arrays=arrays)


def keeping_adapted(stack: Stack, adapted: tuple[str, ...]) -> Stack:
    """The stack with adapters' factors only for the matrices that `adapted` names in full."""
    arrays = {}
    for name, array in stack.arrays.items():
        matrix = f"{name.rpartition('.')[0]}.weight"
        is_kept = [prefix + matrix in adapted for prefix in stack.prefixes]
        if all(is_kept) or not name.endswith(ADAPTER_FACTORS):
            arrays[name] = array
        elif any(is_kept):
            arrays[name] = array * np.reshape(is_kept, (-1, *[1] * (array.ndim - 1)))
    return replace(stack, arrays=arrays)


@jax.jit
def _with_layers(stacked: Array, new: ByLayer) -> Array:
    def written(stacked: Array, values: list[Array]) -> Array:
        return stacked.at[np.array(list(new))].set(jnp.stack(values))

    return with_auto_axes(written, None, stacked, list(new.values()))


@jax.jit
def _with_matrices(bank: Bank, new: Mapping[str, ByLayer]) -> list[Bank]:
    """One bank if every matrix keeps its format. Otherwise its parts can no longer be fused."""
    return with_auto_axes(_rebuilt, None, bank, new)


def _rebuilt(bank: Bank, new: Mapping[str, ByLayer]) -> list[Bank]:
    keeps_formats = all(
        _kind(matrix) == _kind(bank.variants[bank.places[index][0]])
        for by_layer in new.values()
        for index, matrix in by_layer.items()
    )
    if keeps_formats:
        banks = [_overwritten(bank, new)]
    else:
        banks = [_part(bank, name, rows, new.get(name, {})) for name, rows in bank.spans()]
    if bank.split is None:
        return banks
    return [replace(each, variants=tuple(map(bank.split.spread, each.variants))) for each in banks]


def _kind(w: QuantizedArray) -> Any:
    """Equal for matrices that can be stacked."""
    return jax.tree.structure(w)


def _overwritten(bank: Bank, new: Mapping[str, ByLayer]) -> Bank:
    variants = list(bank.variants)
    for name, rows in bank.spans():
        for layer_index, matrix in new.get(name, {}).items():
            variant, index = bank.places[layer_index]
            old = variants[variant]
            planes = {
                key: plane.at[index, ..., rows].set(matrix._planes[key])
                for key, plane in old._planes.items()
            }
            order = None if old._order is None else old._order.at[index].set(matrix._order)
            variants[variant] = replace(old, _planes=planes, _order=order)
    return replace(bank, variants=tuple(variants))


def _part(bank: Bank, name: str, rows: slice, new: ByLayer) -> Bank:
    """A bank for one part of `bank`, with the `new` matrices, stacked by format."""
    matrices = []
    for layer_index, (variant, index) in enumerate(bank.places):
        if (matrix := new.get(layer_index)) is None:
            joined = bank.variants[variant][index]
            planes = {key: plane[..., rows] for key, plane in joined._planes.items()}
            matrix = replace(joined, _planes=planes)
        matrices.append(matrix)
    groups, places = _grouped(matrices, _kind)
    variants = (jax.tree.map(lambda *same: jnp.stack(same), *each) for each in groups)
    return Bank(tuple(variants), ((name, rows.stop - rows.start),), places, bank.split)
