"""`QuantizedArray`, a packed weight as a pytree, and the operations on it.

No product or look-up holds a float copy of a large weight.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from types import EllipsisType
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import NamedSharding
from jax.typing import ArrayLike, DTypeLike

from q7x2.errors import ArgumentError, UnsupportedError
from q7x2.exporting import exportable
from q7x2.meshes import leading_axes, with_auto_axes
from q7x2.quants.codec import checked_blocks, checked_dtype
from q7x2.quants.format import Format
from q7x2.quants.formats import GGUF_FORMATS, foreign, get_format
from q7x2.quants.hadamard import Hadamard
from q7x2.quants.layout import (
    FLOATS,
    GAIN,
    PackedWeight,
    file_layout,
    layout_for,
    stored_values,
    to_planes,
)
from q7x2.quants.products.dense import product
from q7x2.quants.products.experts import expert_product
from q7x2.quants.products.matrix import Matrix

PLAIN_FORMATS = {"float32": "F32", "float16": "F16", "bfloat16": "BF16"}


@exportable
@jax.tree_util.register_pytree_with_keys_class
@dataclass(frozen=True, eq=False, repr=False)
class QuantizedArray(PackedWeight):
    """A weight `[..., N, K]` that stays packed, with blocks along K.

    Make one with `from_bytes` or `q7x2.quantize`. Its leaves hold the file's bits, rearranged
    for products, and share the weight's leading axes: `vmap`, `scan` and `w[i]` work on those.
    `x @ w.T` and `w @ x` multiply without unpacking it, and `np.asarray(w)` decodes it.

    Attributes:
        format: The format's name, such as `Q4_K`.

    Example:
        ```python
        w = q7x2.quantize(np.ones((128, 256), np.float32), "Q4_K")
        same = q7x2.QuantizedArray.from_bytes(w.to_bytes(), w.format)
        ```
    """

    __array_priority__ = 100  # so that NumPy leaves `x @ w.T` to this class

    def __post_init__(self) -> None:
        # `jax.tree.map` may put anything in the leaves, such as their norms or shardings.
        for key, plane in self._planes.items() if isinstance(self._planes, dict) else ():
            is_array = isinstance(plane, Array | np.ndarray) and plane.ndim >= 2
            if is_array and key not in (GAIN, FLOATS) and jnp.issubdtype(plane.dtype, jnp.floating):
                raise self._cast_error(plane.dtype)

    def tree_flatten(self) -> tuple[tuple[Any, Any], tuple[Any, ...]]:
        """The leaves, and the static fields."""
        static = self.format, self._columns, self._has_rows, self._is_fast, self._is_narrow
        return (self._planes, self._order), (*static, self._rotation)

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], tuple[Any, ...]]:
        """Key paths name the format. Checkpoints go by those, and two formats' shapes can agree."""
        children, static = self.tree_flatten()
        layout = "_narrow" * self._is_narrow + "_rotated" * bool(self._rotation)
        names = self.format + layout, "_order"
        return list(zip(map(jax.tree_util.GetAttrKey, names), children, strict=True)), static

    @classmethod
    def tree_unflatten(cls, static: tuple[Any, ...], children: tuple[Any, Any]) -> Self:
        """The inverse of `tree_flatten`."""
        return cls(*children, *static)

    @classmethod
    def from_bytes(cls, blocks: ArrayLike, format: str) -> "QuantizedArray":
        """Wrap GGUF blocks, uint8 `[..., row bytes]`."""
        found = get_format(format)
        data = checked_blocks(blocks, found)
        if data.size == 0:
            raise ArgumentError(f"Cannot pack an empty array of shape {data.shape}.")
        return pack_blocks(data, found)

    def to_bytes(self) -> np.ndarray:
        """The GGUF blocks, bit for bit: uint8 `[..., row bytes]`.

        Symmetric 4-bit integers from safetensors give Q4_0 blocks of the same values.
        """
        blocks = None
        is_in_order = self._order is None or (np.diff(self._order) == 1).all()
        if is_in_order and GAIN not in self._planes and self._rotation is None:
            blocks = np.asarray(_to_bytes(self)).reshape(*self.shape[:-1], -1)
            if self.format not in GGUF_FORMATS:
                blocks = foreign.as_q4_0(blocks, self._layout.format)
        if blocks is None:
            raise UnsupportedError(
                f"This {self.format} array has no exact GGUF bytes. "
                "Use q7x2.dequantize, or q7x2.quantize to a GGUF format."
            )
        return blocks

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of weights."""
        return math.prod(self.shape)

    @property
    def dtype(self) -> np.dtype:
        """Float32, which holds every decoded value exactly."""
        return np.dtype(np.float32)

    @property
    def T(self) -> "Transposed":
        """The transpose of a matrix, for `x @ w.T`, which is `linear(x, w)`."""
        if self.ndim > 2:
            raise ArgumentError(f"Only a matrix has a transpose here, not {self}. Use q7x2.linear.")
        return Transposed(self)

    @property
    def nbytes(self) -> int:
        """Bytes in memory: the file's, plus at most 5% of padding."""
        return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(self))

    def __getitem__(self, index: Any) -> Any:
        """Index the leading axes, such as experts. `w[...]` is dense: Flax reads a kernel so."""
        if index is Ellipsis:
            return dequantize(self)
        axes = index if isinstance(index, tuple) else (index,)
        leading = self._any_plane.shape[:-2]
        if len(axes) > len(leading) or any(axis is Ellipsis for axis in axes):
            raise ArgumentError(f"Only the leading axes of {self} can be indexed; see q7x2.embed.")
        for axis, size in zip(axes, leading, strict=False):
            if isinstance(axis, int | np.integer) and not -size <= axis < size:
                raise IndexError(f"Index {axis} is out of range for {self}.")
        return jax.tree.map(lambda leaf: leaf[index], self)

    def __matmul__(self, x: ArrayLike) -> Array:
        """`w @ x`, for `x` `[K]` or `[..., K, M]`."""
        x = jnp.asarray(x)
        y = Transposed(self).__rmatmul__(x.mT if x.ndim > 1 else x)
        return y.mT if min(x.ndim, self.ndim) > 1 else y

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ArgumentError(f"{self} is packed, so its values cannot be had without a copy.")
        return np.array(dequantize(self), dtype)

    def __repr__(self) -> str:
        if not hasattr(self._any_plane, "shape") or len(self._any_plane.shape) < 2:
            return f"QuantizedArray({self.format})"  # tree.map may put anything in the leaves
        bits = 8 * self.nbytes / self.size
        return f"QuantizedArray({self.format}, shape={self.shape}, {bits:.3g} bits/weight)"


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Transposed:
    """What `w.T` gives. It stays packed, and `T` is the weight again."""

    T: QuantizedArray

    __array_priority__ = QuantizedArray.__array_priority__

    @property
    def shape(self) -> tuple[int, ...]:
        return self.T.shape[::-1]

    @property
    def dtype(self) -> np.dtype:
        return self.T.dtype

    def __getitem__(self, index: EllipsisType) -> Array:
        if index is not Ellipsis:
            raise ArgumentError(f"The transpose of {self.T} takes no index but `...`.")
        return dequantize(self.T).T

    def __rmatmul__(self, x: ArrayLike) -> Array:
        return linear(x, self.T)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return self.T.__array__(dtype, copy).T


def linear(x: ArrayLike, w: QuantizedArray | ArrayLike) -> Array:
    """Compute `x @ w.T` without unpacking `w`. The result is differentiable in `x`.

    Args:
        x: Activations `[..., K]`.
        w: A packed or dense weight `[N, K]`. Any leading axes broadcast as in `matmul`, so that
            `[E, M, K]` and `[E, N, K]` give `[E, M, N]`.

    Returns:
        `[..., N]`, in the dtype of `x`.

    Example:
        ```python
        w = q7x2.quantize(np.ones((128, 256), np.float32), "Q4_K")
        y = q7x2.linear(np.ones((3, 256), np.float32), w)
        ```
    """
    x = _activations(x, np.shape(w))
    if not isinstance(w, QuantizedArray):
        dense = jnp.asarray(w).astype(x.dtype)
        return jnp.matmul(x, dense.mT if dense.ndim > 1 else dense, precision="highest")
    if not w._has_rows:
        return linear(x, replace(w, _has_rows=True))[..., 0]
    multiply = _stacked_linear if w.ndim > 2 else _linear
    return _sharded_like(x, x.ndim - 1 if x.ndim >= w.ndim else 0, multiply, x, w)


def expert_linear(x: ArrayLike, w: QuantizedArray, experts: ArrayLike) -> Array:
    """Multiply by the chosen matrices of `w` `[E, N, K]` alone.

    Args:
        x: Activations `[..., K]`, or `[..., k, K]` with an input for each choice.
        w: The experts' matrices.
        experts: Integer choices `[..., k]`. A traced one outside `[0, E)` gives zeros.

    Returns:
        `[..., k, N]`, in the dtype of `x`.

    Example:
        ```python
        w = q7x2.quantize(np.ones((8, 128, 256), np.float32), "Q4_K")
        y = q7x2.expert_linear(np.ones((1, 256), np.float32), w, [[2, 5]])
        ```
    """
    if not isinstance(w, QuantizedArray) or w.ndim != 3:
        raise ArgumentError(f"Experts must be a QuantizedArray [E, N, K], not {np.shape(w)}.")
    x, chosen = _activations(x, w.shape), checked_ids(experts, w.shape[0], "Expert")
    if chosen.ndim == 0 or x.shape[:-1] not in (chosen.shape, chosen.shape[:-1]):
        raise ArgumentError(f"Inputs {x.shape} do not fit the choices {chosen.shape}.")
    return _sharded_like(x, chosen.ndim - 1, _expert_linear, x, w, chosen)


def embed(w: QuantizedArray, ids: ArrayLike, dtype: DTypeLike = "float32") -> Array:
    """Look up rows of a packed table, and decode only those.

    Args:
        w: The table `[N, K]`.
        ids: Integer rows, of any shape. A traced id out of range gives NaNs.
        dtype: The result's type.

    Returns:
        `[*ids.shape, K]`.

    Example:
        ```python
        vectors = q7x2.embed(q7x2.quantize(np.ones((128, 256), np.float32), "Q6_K"), [3, 7])
        ```
    """
    if not isinstance(w, QuantizedArray) or w.ndim != 2:
        raise ArgumentError(f"A table must be a QuantizedArray [N, K], not {np.shape(w)}.")
    rows = checked_ids(ids, w.shape[0], "Token id")
    return _sharded_like(rows, rows.ndim, look_up, w, rows).astype(checked_dtype(dtype))


def dequantize(w: QuantizedArray | ArrayLike, dtype: DTypeLike = "float32") -> Array:
    """Decode a packed weight.

    Args:
        w: The weight `[..., N, K]`. An array that is dense already is only cast.
        dtype: The result's type. Values are exact in float32, and then rounded to it.

    Returns:
        A dense array of the same shape.

    Example:
        ```python
        weights = q7x2.dequantize(model.tensor("blk.0.ffn_down.weight"), "bfloat16")
        ```
    """
    if isinstance(w, QuantizedArray):
        return _dequantize(w, checked_dtype(dtype))
    return jnp.asarray(w).astype(checked_dtype(dtype))


@partial(jax.jit, static_argnums=1)
def _dequantize(w: QuantizedArray, dtype: np.dtype) -> Array:
    values = stored_values(w._layout, w._planes, w._columns).swapaxes(-1, -2)
    values = (values if w._rotation is None else w._rotation.undo(values)).astype(dtype)
    if w._order is not None:
        values = jnp.take_along_axis(values, jnp.argsort(w._order)[..., None, :], axis=-1)
    return values.reshape(w.shape)


def pack_blocks(data: Any, format: Format) -> QuantizedArray:
    """`from_bytes` for the blocks of any format, unchecked."""
    columns = data.shape[-1] // format.block_bytes * format.block_size
    matrix = data if data.ndim > 1 else data[None]
    planes = to_planes(matrix, layout_for(format, columns))
    return QuantizedArray(planes, None, format.name, columns, data.ndim > 1)


def from_dense(matrix: Any) -> QuantizedArray:
    """A float array in the compute layout, with its values unchanged."""
    format = PLAIN_FORMATS.get(matrix.dtype.name)
    if format is None:
        raise ArgumentError(f"A weight must be float32, float16 or bfloat16, not {matrix.dtype}.")
    if isinstance(matrix, np.ndarray):
        return QuantizedArray.from_bytes(np.ascontiguousarray(matrix).view(np.uint8), format)
    return QuantizedArray.from_bytes(matrix.view(jnp.uint8), format)


def as_floats(matrix: Array) -> QuantizedArray:
    """A float matrix `[..., N, K]` for a model to hold, whose one leaf stays a float array.

    Unlike those of `from_dense`, its products are differentiable in the weight.
    """
    return QuantizedArray({FLOATS: matrix.astype(jnp.float32).mT}, None, "F32", matrix.shape[-1])


def with_gain(w: QuantizedArray, gain: ArrayLike) -> QuantizedArray:
    """`w` with a multiplier for each row; `gain` broadcasts to `[..., N]`."""
    rows = jnp.broadcast_to(jnp.asarray(gain, jnp.float32), w.shape[:-1])
    return replace(w, _planes={**w._planes, GAIN: rows[..., None, :] * w._planes.get(GAIN, 1)})


def has_gain(w: QuantizedArray) -> bool:
    """Whether each row has a multiplier, as `with_gain` gives it."""
    return GAIN in w._planes


def has_order(w: QuantizedArray) -> bool:
    """Whether the columns are stored in another order, as `take_columns` leaves them."""
    return w._order is not None


def rotation_of(w: QuantizedArray) -> Hadamard | None:
    """The rotation that the rows are stored in, if any."""
    return w._rotation


def with_rotation(w: QuantizedArray, rotation: Hadamard | None) -> QuantizedArray:
    """The same bits, taken as rows in this rotation. Products rotate their input to match."""
    return replace(w, _rotation=rotation)


def split_gain(w: QuantizedArray) -> tuple[QuantizedArray, Array | None]:
    """The inverse of `with_gain`: `w` without its multipliers, and those, `[..., N]`, if any."""
    planes = dict(w._planes)
    gain = planes.pop(GAIN, None)
    return replace(w, _planes=planes), None if gain is None else gain[..., 0, :]


@jax.jit
def take_rows(w: QuantizedArray, rows: Array) -> QuantizedArray:
    """`w[..., rows, :]`, still packed, for a vector of rows that are in range."""
    planes = {key: plane.at[..., rows].get(mode="clip") for key, plane in w._planes.items()}
    return replace(w, _planes=planes)


def take_columns(w: QuantizedArray, columns: np.ndarray) -> QuantizedArray:
    """`w[..., columns]` for a permutation. No bit moves: products reorder their input instead."""
    new_place = jnp.asarray(np.argsort(columns), jnp.int32)
    if w._order is None:
        return replace(w, _order=jnp.broadcast_to(new_place, (*w.shape[:-2], len(columns))))
    return replace(w, _order=new_place[w._order])


@jax.jit
def join_rows(parts: Sequence[QuantizedArray]) -> QuantizedArray:
    """Arrays of one format and column order, one below the other."""
    planes = jax.tree.map(lambda *same: jnp.concatenate(same, -1), *(w._planes for w in parts))
    return replace(parts[0], _planes=planes)


@jax.jit
def _to_bytes(w: QuantizedArray) -> Array:
    layout = w._layout
    planes = layout.repack(layout.by_block(w._planes, w._columns), file_layout(layout.format))
    return jnp.moveaxis(planes["bytes"], -1, -3)


@partial(jax.jit, static_argnames="index")
def look_up(w: QuantizedArray, ids: Array, index: tuple[int, ...] = ()) -> Array:
    """`embed` in float32 for the table `w[index]`, on unchecked ids."""
    w, flat = w[index], ids.ravel()
    rows = stored_values(w._layout, take_rows(w, flat)._planes, w._columns).T
    if w._rotation is not None:
        rows = w._rotation.undo(rows)
    if w._order is not None:
        rows = rows[:, jnp.argsort(w._order)]
    in_range = (flat >= 0) & (flat < w.shape[0])
    return jnp.where(in_range[:, None], rows, jnp.nan).reshape(*ids.shape, w.shape[1])


def is_traced(tree: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def checked_ids(ids: Any, count: int | None, noun: str) -> Array:
    """`ids` as int32. Those that are not traced must lie in `[0, count)`, if there is a count."""
    is_spread = isinstance(ids, Array) and not is_traced(ids) and len(ids.devices()) > 1
    try:
        is_remote = is_spread and not ids.is_fully_addressable  # this process cannot read it all
        array = jnp.asarray(ids) if is_traced(ids) or is_remote else np.asarray(ids)
    except (TypeError, ValueError):
        raise ArgumentError(f"{noun}s must form a rectangular array of integers.") from None
    if array.dtype.kind not in "iu" and array.size:
        raise ArgumentError(f"{noun}s must be integers, not {array.dtype}.")
    if count is not None and isinstance(array, np.ndarray):
        for wrong in array[(array < 0) | (array >= count)]:
            raise ArgumentError(f"{noun} {wrong} is out of range: valid ones are 0 to {count - 1}.")
    if is_spread:  # it stays where it is
        return ids.astype(np.int32)
    return jax.device_put(array.astype(np.int32))  # `asarray` would compile for each shape


def _activations(x: ArrayLike, weight_shape: tuple[int, ...]) -> Array:
    x = jnp.asarray(x)
    if x.shape[-1:] != weight_shape[-1:] or x.ndim == 0:
        raise ArgumentError(f"Inputs {x.shape} do not fit a weight {weight_shape}: K differs.")
    return x if jnp.issubdtype(x.dtype, jnp.floating) else x.astype(jnp.float32)


def _sharded_like(x: Array, axes: int, function: Callable[..., Array], *arguments: Any) -> Array:
    """`function(*arguments)`. On an explicit mesh, its first `axes` are sharded like `x`."""
    spec = leading_axes(x, axes)
    return with_auto_axes(function, lambda mesh: NamedSharding(mesh, spec), *arguments)


def _linear(x: Array, w: QuantizedArray) -> Array:
    rows = x.reshape(-1, x.shape[-1])
    result = product(rows, Matrix.of(w)) if len(rows) else jnp.zeros(0)
    return result.reshape(*x.shape[:-1], w.shape[0]).astype(x.dtype)


def _expert_linear(x: Array, w: QuantizedArray, chosen: Array) -> Array:
    flat = chosen.reshape(-1, chosen.shape[-1])
    result = expert_product(x.reshape(len(flat), -1, x.shape[-1]), Matrix.of(w), flat)
    return result.reshape(*chosen.shape, -1).astype(x.dtype)


@jax.jit
def _stacked_linear(x: Array, w: QuantizedArray) -> Array:
    if x.ndim == 1:
        return _stacked_linear(x[None], w)[..., 0, :]
    try:
        leading = np.broadcast_shapes(x.shape[:-2], w.shape[:-2])
    except ValueError:
        raise ArgumentError(f"Inputs {x.shape} do not broadcast with a weight {w.shape}.") from None
    index = tuple(np.broadcast_to(axis, leading).ravel() for axis in np.indices(w.shape[:-2]))
    inputs = jnp.broadcast_to(x, (*leading, *x.shape[-2:])).reshape(-1, *x.shape[-2:])
    results = lax.map(lambda one: product(one[0], Matrix.of(w, *one[1])), (inputs, index))
    return results.reshape(*leading, *results.shape[1:]).astype(x.dtype)
