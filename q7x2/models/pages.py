"""The paged KV cache's pools, and reading and writing them inside the graph.

A pool is `[layers, kv_heads, slots, stored head]`, where a slot holds one token, and a page is a
run of slots. Float keys have the last two axes swapped, so that both of attention's products read
along their operand's last axis.

A row's block table lists its pages. Position `p` lives at place `p % capacity` among them, so a
windowed layer's short table is a ring buffer.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P
from jax.tree import static

from q7x2 import xla
from q7x2.quants.codec import decode
from q7x2.quants.formats import get_format
from q7x2.quants.formats.table import byte_count
from q7x2.quants.products.floats import Banded
from q7x2.quants.products.matrix import Index
from q7x2.quants.quantizers.tiles import encode_traced

FLOAT_STORAGE = ("float32", "bfloat16", "float16")
PACKED_STORAGE = ("Q8_0", "Q4_0")
LARGE_PAGE = 128  # attention reads pages of a multiple of this in place, and gathers smaller ones
_LARGEST_PACKED = 8 * 65504  # Q4_0's lowest level times the largest float16 scale

Store = dict[str, Array]  # a mixer's part of a cache: here the pools "k" and "v"


class Paging:
    """What a mixer may read of a `Cache`, which derives from this."""

    block_table: Array
    lengths: Array
    pages: int
    page_size: int
    dtype: str
    _is_contiguous: bool
    _most_tokens: int | None
    _most_pages: int
    _rows: Array | None
    _mesh: Mesh | None


class Keys(NamedTuple):
    """Some tokens that queries may attend to."""

    keys: Banded  # [B, kv_heads, D, S]
    values: Banded  # [B, kv_heads, S, D]
    positions: Array  # [B, S], negative where there is no token


def token_axis(name: str, storage: str) -> int:
    """The axis of a pool that runs over its slots."""
    return 3 if name == "k" and storage in FLOAT_STORAGE else 2


def empty_pool(name: str, storage: str, layers: int, heads: int, dim: int, slots: int) -> Array:
    if storage in FLOAT_STORAGE:
        shape, dtype = [layers, heads, dim], xla.carrier(storage)
    else:
        shape, dtype = [layers, heads, byte_count(name, storage, (dim,))], np.dtype(np.uint8)
    shape.insert(token_axis(name, storage), slots)
    return jnp.zeros(shape, dtype)


def by_page(name: str, layer_pool: np.ndarray, storage: str, page_size: int) -> np.ndarray:
    """One layer of a pool as `[kv_heads, pages, page_size, stored head]`, in its true type."""
    if storage in FLOAT_STORAGE:
        layer_pool = layer_pool.view(jnp.dtype(storage))
    by_slot = np.moveaxis(layer_pool, token_axis(name, storage) - 1, 1)
    return by_slot.reshape(len(by_slot), -1, page_size, by_slot.shape[-1])


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PagedKV:
    """The keys and values that one layer has cached for each row."""

    pools: Store
    layer_index: Index
    table: Any  # [B, pages of a row]
    lengths: Array  # [B]: how many tokens each row has seen
    storage: str = static()
    page_size: int = static()
    is_contiguous: bool = static()  # the table is an `arange`, so a row's slots are one slice
    most_tokens: int | None = static()  # no row has seen more, if that is known
    capacity: int = static()  # the places in a row's pages
    span: int = static()  # the most tokens that a row can see; a ring's capacity is less
    first_row: Array | None = None  # in the pools, if a mesh's `data` axis leaves it only some rows

    def partition_specs(self, rows: tuple[str, ...], heads: tuple[str, ...]) -> Any:
        """For `jax.shard_map`, given the axes that split each. The pools keep all their rows."""
        specs: Any = {"pools": P(None, heads), "layer_index": P(), "lengths": P(rows)}
        return replace(self, **specs, table=P(rows))

    @property
    def most_used(self) -> int:
        """A static bound on the places in use."""
        return min(self.capacity, self.most_tokens or self.capacity)

    @property
    def has_large_pages(self) -> bool:
        return self.page_size % LARGE_PAGE == 0

    def used(self) -> Array:
        """The places in use in the longest row."""
        return jnp.minimum(self.lengths.max(), self.capacity)

    def whole_pages(self, places: int) -> int:
        """`places`, rounded up to a size that `tile` accepts."""
        return min(-(-places // self.page_size) * self.page_size, self.capacity)

    def tile(self, index: Index, size: int) -> Keys:
        """Tile `index` of each row's places. Float keys and values keep their stored type."""
        start = jnp.minimum(index * size, self.capacity - size)  # the last tile may overlap
        places, last = start + jnp.arange(size)[None], self.lengths[:, None] - 1
        positions = jnp.where(places >= index * size, last - (last - places) % self.capacity, -1)
        if self.storage in PACKED_STORAGE:
            keys, values = (decode(self._read(name, start, size), self.storage) for name in "kv")
            return Keys(Banded.of(keys.mT), Banded.of(values), positions)
        if not (self.is_contiguous or self._is_one_page(size)):
            keys, values = (self._read(name, start, size).view(self.storage) for name in "kv")
            return Keys(Banded.of(keys), Banded.of(values), positions)

        def key_band(first: int, count: int) -> Array:
            return self._read("k", start, size, range(first, first + count)).view(self.storage)

        def value_band(first: int, count: int) -> Array:
            return self._read("v", start + first, count).view(self.storage)

        return Keys(Banded(key_band), Banded(value_band), positions)

    def rounded(self, x: Array) -> Array:
        """New keys or values, as the cache will give them back."""
        return rounded(x, self.storage)

    def appended(self, fresh: Store, counts: Array) -> Store:
        """The pools with each row's first `counts` of `fresh` `[layers, B, T, H, D]` added."""
        offsets = jnp.arange(fresh["k"].shape[2])[None]
        page, within = divmod((self.lengths[:, None] + offsets) % self.capacity, self.page_size)
        slots = jnp.take_along_axis(self.table, page, axis=1) * self.page_size + within
        is_kept = (offsets < counts[:, None]) & (offsets >= counts[:, None] - self.capacity)
        slots = jnp.where(is_kept, slots, -1).ravel()
        fresh = _with_finite_values(fresh["k"], fresh["v"], self.storage)
        return {name: self._written(name, fresh[name], slots) for name in self.pools}

    def _written(self, name: str, new: Array, slots: Array) -> Array:
        """A pool with `new` `[layers, B, T, H, D]` at `slots` `[B * T]`, skipping any -1."""
        by_token = lax.collapse(packed(new, self.storage), 1, 3).swapaxes(0, 1)
        return xla.scattered(self.pools[name], token_axis(name, self.storage), slots, by_token)

    def _is_one_page(self, size: int) -> bool:
        """Whether `size` places of every row are a single slice of the pool."""
        return len(self.lengths) == 1 and size <= self.page_size

    def _read(self, name: str, start: Array, size: int, dims: range | None = None) -> Array:
        """`size` places of each row, as stored: `[B, kv_heads, the pool's last two axes]`.

        `dims` picks a part of each float key.
        """
        pool, axis, batch = self.pools[name], token_axis(name, self.storage), len(self.lengths)

        def part(pool: Array, axis: int, start: Array, size: int) -> Array:
            starts, sizes = [self.layer_index, *[0] * (pool.ndim - 1)], [1, *pool.shape[1:]]
            starts[axis], sizes[axis] = start, size
            if self.is_contiguous and self.first_row is not None:
                starts[axis - 1], sizes[axis - 1] = self.first_row, batch
            if dims is not None:
                starts[2], sizes[2] = dims.start, len(dims)
            indices = list(map(jnp.int32, starts))
            return lax.dynamic_slice(pool, indices, sizes, allow_negative_indices=False)[0]

        if self.is_contiguous:
            by_row = pool.reshape(*pool.shape[:axis], -1, self.capacity, *pool.shape[axis + 1 :])
            return jnp.moveaxis(part(by_row, axis + 1, start, size), axis - 1, 0)

        if self._is_one_page(size):
            page, within = divmod(start, self.page_size)
            return part(pool, axis, self.table[0, page] * self.page_size + within, size)[None]

        def one_row(pages: Array) -> Array:
            def one_page(page: Array) -> Array:
                return part(pool, axis, page * self.page_size, self.page_size)

            return lax.collapse(jax.vmap(one_page, out_axes=axis - 1)(pages), axis - 1, axis + 1)

        first, count = start // self.page_size, size // self.page_size
        return jax.vmap(one_row)(lax.dynamic_slice_in_dim(self.table, first, count, axis=1))


def _with_finite_values(keys: Array, values: Array, storage: str) -> Store:
    """Move any NaN or infinity from a value to its key, where it still corrupts its own sequence.

    A slot outlives its sequence. Attention masks the key there, but only multiplies the value by
    zero, which would pass a NaN on to the next sequence.
    """
    largest = jnp.finfo(storage).max if storage in FLOAT_STORAGE else _LARGEST_PACKED
    is_finite = (jnp.abs(values.astype(jnp.float32)) <= float(largest)).all(-1, keepdims=True)
    return {"k": jnp.where(is_finite, keys, jnp.nan), "v": jnp.where(is_finite, values, 0)}


def rounded(x: Array, storage: str) -> Array:
    """`x`, as a pool of this storage will give it back."""
    return x.astype(storage).astype(x.dtype) if storage in FLOAT_STORAGE else _quantized(x, storage)


@partial(jax.custom_jvp, nondiff_argnums=(1,))
def _quantized(x: Array, storage: str) -> Array:
    """`x` as packed storage gives it back. Its gradient is straight-through, as a cast's is."""
    return decode(packed(x, storage), storage, x.dtype)


_quantized.defjvp(lambda storage, at, change: (_quantized(at[0], storage), change[0]))


def packed(x: Array, storage: str) -> Array:
    if storage in FLOAT_STORAGE:
        return x.astype(storage).view(xla.carrier(storage))
    return encode_traced(x, get_format(storage), None)
