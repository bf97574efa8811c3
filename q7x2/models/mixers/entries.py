"""The cache of sparse attention: pools with an entry for each token, or for each block of tokens.

A pool is `[layers, 1, slots, stored entry]`, so that an entry is gathered in one piece. A block's
entry lies in the page of the block's last token. It depends on no later token, so rows that share
that page share the entry too. What a block needs of earlier steps is a state of its row.
"""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from q7x2 import xla
from q7x2.models.mixers.base import copy_block
from q7x2.models.mixers.recurrent import RecurrentMixer
from q7x2.models.pages import FLOAT_STORAGE, Paging, Store, by_page, empty_pool, packed, rounded
from q7x2.quants.codec import decode
from q7x2.quants.products.matrix import Index


class SparsePast(NamedTuple):
    """What one layer has cached of each row."""

    states: Store
    pools: Store
    layer_index: Index
    cache: Paging

    @property
    def lengths(self) -> Array:
        return self.cache.lengths


class Entries(NamedTuple):
    """A pool's entries and a step's new ones, numbered from the start of each row's sequence."""

    name: str
    block: int  # the tokens for each entry
    new: Array  # [B, n, D]: those that the step's tokens complete, and then any values
    mask: Array  # [B, T], true at the step's real tokens
    past: SparsePast | None

    @property
    def most(self) -> int:
        """A static bound on the entries of a row."""
        return max(most_tokens(self.mask.shape[1], self.past) // self.block, 1)

    def at(self, numbers: Array) -> Array:
        """`[B, n] -> [B, n, D]`. An entry that a row lacks is zeros, whatever its slot holds."""
        starts = first_positions(self.mask, self.past)
        offsets, new = numbers - starts // self.block, self.new
        if self.past is not None:  # so that results do not depend on chunking
            new = rounded(new, self.past.cache.dtype)
        found = jnp.take_along_axis(new, offsets.clip(0)[..., None], axis=1, mode="clip")
        if self.past is not None:
            _, pools, layer_index, cache = self.past
            stored = pools[self.name][layer_index, 0, _slots(numbers, self.block, cache)]
            old = stored.view(cache.dtype) if cache.dtype in FLOAT_STORAGE else None
            old = decode(stored, cache.dtype) if old is None else old
            found = jnp.where(offsets[..., None] < 0, old.astype(new.dtype), found)
        counts = (starts + self.mask.sum(1, keepdims=True)) // self.block
        return jnp.where(((numbers >= 0) & (numbers < counts))[..., None], found, 0)

    def all(self) -> Array:
        """`[B, most, D]`"""
        return self.at(jnp.broadcast_to(jnp.arange(self.most), (len(self.mask), self.most)))


def first_positions(mask: Array, past: SparsePast | None) -> Array:
    """`[B, 1]`: where each row's new tokens start."""
    return jnp.zeros((len(mask), 1), jnp.int32) if past is None else past.lengths[:, None]


def most_tokens(length: int, past: SparsePast | None) -> int:
    """A static bound on the tokens of a row, after a step of this length."""
    if past is None:
        return length
    span = past.cache.block_table.shape[1] * past.cache.page_size
    return min(span, (past.cache._most_tokens or span) + length)


class SparseMixer(RecurrentMixer):
    """A mixer whose store has the pools of `spec.entry_shapes`, beside the states of its rows."""

    spec: Any

    @property
    def stored(self) -> Any:
        """The spec that names the store's arrays."""
        return self.spec

    def state(self, past: SparsePast | None, name: str, batch: int) -> Array:
        if past is None:
            return jnp.zeros((batch, *self.stored.state_shapes()[name]), jnp.float32)
        return past.states[name]

    def empty_store(self, layers: int, cache: Paging) -> Store:
        self.stored.cache_bytes(0, cache.dtype)  # raises if that storage does not suit it
        shapes, rows = self.stored.state_shapes(), len(cache.lengths)
        states = {name: jnp.zeros((layers, rows, *shapes[name]), jnp.float32) for name in shapes}
        return states | {
            name: empty_pool(
                name, cache.dtype, layers, 1, dim, cache.pages * _per_page(block, cache)
            )
            for name, (block, dim) in self.stored.entry_shapes().items()
        }

    def store_spec(self, mesh: Mesh) -> P:
        return P()

    def view(self, store: Store, layer_index: Index, cache: Paging) -> Any:
        states = RecurrentMixer.view(self, self.overwritten(store), layer_index, cache)
        return SparsePast(states, store, layer_index, cache)

    def updated(self, store: Store, entries: Store, counts: Array, cache: Paging) -> Store:
        result = RecurrentMixer.updated(self, self.overwritten(store), entries, counts, cache)
        for name, (block, _) in self.stored.entry_shapes().items():
            numbers = cache.lengths[:, None] // block + jnp.arange(entries[name].shape[2])[None]
            is_whole = numbers < ((cache.lengths + counts) // block)[:, None]
            slots = jnp.where(is_whole, _slots(numbers, block, cache), -1).ravel()
            by_slot = lax.collapse(packed(entries[name], cache.dtype), 1, 3).swapaxes(0, 1)
            result[name] = xla.scattered(store[name], 2, slots, by_slot[:, :, None])
        return result

    def forked(self, store: Store, rows: Array, last_pages: Array, cache: Paging) -> Store:
        return RecurrentMixer.forked(self, self.overwritten(store), rows, last_pages, cache) | {
            name: copy_block(store[name], last_pages, 2, _per_page(block, cache))
            for name, (block, _) in self.stored.entry_shapes().items()
        }

    def truncation_limit(self, cache: Paging) -> float:
        return 0 if self.stored.state_shapes() else math.inf

    def overwritten(self, store: Store) -> Store:
        return {name: store[name] for name in self.stored.state_shapes()}

    def written(self, key: str, array: np.ndarray, at: np.ndarray, cache: Paging) -> np.ndarray:
        """A state, or whole pages: `[1, pages, entries of a page, stored entry]`."""
        if key in self.stored.state_shapes():
            return array[0]
        block, _ = self.stored.entry_shapes()[key]
        wanted = np.asarray(cache.block_table)[0, np.unique(at // cache.page_size)]
        return by_page(key, array, cache.dtype, _per_page(block, cache))[:, wanted]


def _per_page(block: int, cache: Paging) -> int:
    return -(-cache.page_size // block)


def _slots(numbers: Array, block: int, cache: Paging) -> Array:
    """Where the entries `numbers` `[B, n]` lie in a pool. Those without a page get any slot."""
    page, within = divmod(numbers.clip(0) * block + block - 1, cache.page_size)
    pages = jnp.take_along_axis(jnp.asarray(cache.block_table), page, axis=1, mode="clip")
    return pages.clip(0) * _per_page(block, cache) + within // block
