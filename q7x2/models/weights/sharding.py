"""Sharding packed weights over a mesh of devices, and multiplying by them there.

The mesh's axis `data` splits tokens, and its axis `expert` splits experts. Every other axis splits
a matrix's rows, and so does `expert` for a matrix without experts. Blocks run along rows, so no
block is ever cut. The axes other than `data` also split attention and its cache, by KV heads.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import combinations
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from q7x2.errors import ArgumentError
from q7x2.quants.array import QuantizedArray, look_up

DATA, EXPERT = "data", "expert"


class Share(NamedTuple):
    """A device's part of a weight. Rows past the weight's end are padding."""

    experts: range | None
    rows: range


def checked_mesh(mesh: Any) -> Mesh | None:
    """The same mesh with `Auto` axes, so that no code but the products has to state shardings."""
    if mesh is None:
        return None
    if not isinstance(mesh, Mesh):
        raise ArgumentError(f"mesh must come from jax.make_mesh, not be a {type(mesh).__name__}.")
    return Mesh(mesh.devices, mesh.axis_names, (jax.sharding.AxisType.Auto,) * mesh.devices.ndim)


def platform_of(mesh: Mesh | None) -> str:
    """Where weights are loaded to, by the name that `lax.platform_dependent` has for it."""
    device = jax.local_devices()[0] if mesh is None else mesh.local_devices[0]
    return "cuda" if "cuda" in device.client.platform_version.lower() else device.platform


def data_size(mesh: Mesh | None) -> int:
    """The size of the mesh's `data` axis, or 1."""
    return 1 if mesh is None else mesh.shape.get(DATA, 1)


def batch_axes(mesh: Mesh, size: int) -> tuple[str, ...]:
    """The `data` axis, if it divides a batch of this size."""
    return (DATA,) if DATA in mesh.shape and size % mesh.shape[DATA] == 0 else ()


def head_axes(mesh: Mesh, kv_heads: int) -> tuple[str, ...]:
    """The axes other than `data` that divide these heads among the most devices."""
    names = [name for name in mesh.axis_names if name != DATA]
    subsets = (axes for count in range(len(names) + 1) for axes in combinations(names, count))
    sizes = {axes: math.prod(mesh.shape[name] for name in axes) for axes in subsets}
    return max((axes for axes in sizes if kv_heads % sizes[axes] == 0), key=sizes.__getitem__)


def per_device(function: Callable[..., Any], mesh: Mesh, inputs: Any, output: Any) -> Any:
    """`jax.shard_map` with every axis manual, as a Pallas kernel needs."""
    return jax.shard_map(function, mesh=mesh, in_specs=inputs, out_specs=output, check_vma=False)


def placed(array: np.ndarray, mesh: Mesh | None) -> Array:
    """The array, replicated over the mesh, or on the default device."""
    if mesh is None:
        return jax.device_put(array)
    return jax.make_array_from_callback(array.shape, NamedSharding(mesh, P()), array.__getitem__)


@dataclass(frozen=True)
class Split:
    """How a stack of matrices lies on a mesh. `experts` is None for dense ones."""

    mesh: Mesh
    experts: int | None

    def __post_init__(self) -> None:
        if self.experts is not None and self.experts % (size := self.mesh.shape.get(EXPERT, 1)):
            raise ArgumentError(
                f"The mesh's {EXPERT!r} axis has {size} devices, which cannot share "
                f"{self.experts} experts evenly. Under another name, the axis splits rows instead."
            )

    def shares(self, rows: int) -> dict[jax.Device, Share]:
        """What each of this process's devices holds."""
        shape = self.experts or 1, rows + -rows % self._size(self._row_axes)
        sharding = NamedSharding(self.mesh, P(self._expert_axes, self._row_axes))
        experts, padded = map(range, shape)
        return {
            device: Share(experts[at[0]] if self.experts else None, padded[at[1]])
            for device, at in sharding.addressable_devices_indices_map(shape).items()
            if at is not None
        }

    def assembled(self, parts: Mapping[jax.Device, QuantizedArray]) -> QuantizedArray:
        """One sharded array, from the shares that this process's devices hold."""

        def whole(spec: P, *leaves: np.ndarray) -> Array:
            shape = [n * self._size(axes) for n, axes in zip(leaves[0].shape, spec, strict=True)]
            shards = jax.device_put(list(leaves), list(parts), may_alias=True)
            sharding = NamedSharding(self.mesh, spec)
            return jax.make_array_from_single_device_arrays(tuple(shape), sharding, shards)

        return jax.tree.map(whole, self._specs(next(iter(parts.values()))), *parts.values())

    def spread(self, weight: QuantizedArray) -> QuantizedArray:
        """A traced stack of whole matrices, padded and sharded as `assembled` gives it."""
        missing = -weight.shape[-2] % self._size(self._row_axes)
        padding = [(0, 0)] * (weight.ndim - 1) + [(0, missing)]
        planes = {key: jnp.pad(plane, padding) for key, plane in weight._planes.items()}
        padded = replace(weight, _planes=planes)
        shardings = jax.tree.map(partial(NamedSharding, self.mesh), self._specs(padded))
        return lax.with_sharding_constraint(padded, shardings)

    def placed(self, planes: np.ndarray) -> Array:
        """Dense matrices `[..., K, N]` on the host, padded and sharded as packed planes are."""
        if missing := -planes.shape[-1] % self._size(self._row_axes):
            planes = np.pad(planes, [(0, 0)] * (planes.ndim - 1) + [(0, missing)])
        sharding = NamedSharding(self.mesh, self._specs(planes))
        return jax.make_array_from_callback(planes.shape, sharding, planes.__getitem__)

    def multiply(
        self,
        product: Callable[..., Array],
        weights: Any,
        layer_index: Any,
        x: Array,
        chosen: Array | None,
    ) -> Array:
        """Run `product(weights, layer_index, x, chosen)` on each device, and join the results."""

        def on_device(weights: Any, layer_index: Array, x: Array, chosen: Array | None) -> Array:
            if chosen is not None and self._expert_axes:
                # Experts on other devices fall out of range here, and give zeros.
                chosen -= lax.axis_index(EXPERT) * weights[0].shape[1]
            y = lax.psum(product(weights, layer_index, x, chosen), self._expert_axes)
            return lax.all_gather(y, self._row_axes, axis=y.ndim - 1, tiled=True)

        tokens = P(batch_axes(self.mesh, len(x)))
        specs = tuple(map(self._specs, weights)), P(), tokens, tokens
        mapped = per_device(on_device, self.mesh, specs, tokens)
        return mapped(weights, jnp.int32(layer_index), x, chosen)

    def look_up(self, table: QuantizedArray, ids: Array) -> Array:
        """Rows of a table: each device gives those that it holds, and zeros for the others."""

        def on_device(table: QuantizedArray, ids: Array) -> Array:
            if self._row_axes:
                ids -= lax.axis_index(self._row_axes) * table.shape[-2]
            is_here = (ids >= 0) & (ids < table.shape[-2])
            rows = jnp.where(is_here[..., None], look_up(table, ids, (0,)), 0)
            return lax.psum(rows, self._row_axes)

        tokens = P(batch_axes(self.mesh, len(ids)))
        return per_device(on_device, self.mesh, (self._specs(table), tokens), tokens)(table, ids)

    @property
    def _expert_axes(self) -> tuple[str, ...]:
        return (EXPERT,) if self.experts and EXPERT in self.mesh.shape else ()

    @property
    def _row_axes(self) -> tuple[str, ...]:
        return tuple(a for a in self.mesh.axis_names if a not in (DATA, *self._expert_axes))

    def _size(self, axes: tuple[str, ...] | str | None) -> int:
        names = (axes,) if isinstance(axes, str) else axes or ()
        return math.prod(self.mesh.shape[name] for name in names)

    def _specs(self, weight: QuantizedArray | Array | np.ndarray) -> Any:
        """A partition spec for each leaf: packed planes are split, and a column order is not."""
        if not isinstance(weight, QuantizedArray):  # floats, as `placed` takes them
            return P(*[None] * (weight.ndim - 1), self._row_axes)
        leading = (None, self._expert_axes) if self.experts else (None,)
        planes, order = P(*leading, None, self._row_axes), P(*leading, None)
        return jax.tree.map(lambda leaf: planes if leaf.ndim == len(planes) else order, weight)
