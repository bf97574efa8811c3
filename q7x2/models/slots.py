"""The KV cache of continuous batching, whose rows are slots that sequences take turns in.

Its block table stays on the host, so taking and freeing pages never waits for the device. Each
program gets the stores, and the few rows of the table that it runs.
"""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from q7x2.meshes import constrained, on_auto_axes
from q7x2.models.cache import Cache, cache_layout, with_empty_stores, with_row_copied
from q7x2.models.model import Model
from q7x2.models.pages import LARGE_PAGE, Store

PAGE = LARGE_PAGE


class Room(NamedTuple):
    """The size of a cache."""

    slots: int
    reach: int  # the most tokens that a slot may ever hold
    row_pages: int  # the width of the block table
    pages: int  # in the pool


class Bookmark(NamedTuple):
    """A copy of the stores that later tokens overwrite, when the slot held `length` tokens."""

    length: int
    stores: dict[int, Store]  # by stack


class Slots:
    """A cache that changes in place. Its pool and its block table double when they are full.

    Args:
        most_pages: The pool grows beyond this only for a sequence that has it to itself.
    """

    def __init__(self, model: Model, room: Room, dtype: Any, most_pages: float = math.inf) -> None:
        self._model, self._dtype, self._most_pages = model, dtype, most_pages
        self.room, self.cache = room, with_empty_stores(_layout(model, room, dtype))

    @property
    def capacity(self) -> int:
        """The most tokens that a slot can hold before the block table is widened."""
        return self.room.row_pages * PAGE

    def batch(
        self, slots: np.ndarray | None, lengths: np.ndarray, reserved: np.ndarray, most: int | None
    ) -> Cache:
        """The cache for a step of `slots` `[B]`, which -1 pads, or else of all of them.

        An accelerator reads at most `most` tokens of each. Each value of that compiles anew.
        """
        table = self.cache.block_table if slots is None else self.cache.block_table[slots]
        rows: dict[str, Any] = {"block_table": table, "lengths": lengths, "reserved": reserved}
        return replace(self.cache, **rows, _rows=slots, _most_tokens=most)  # type: ignore[arg-type]

    def update(self, batch: Cache) -> None:
        """Take the stores of a `batch` that a program has returned."""
        self.cache = replace(self.cache, _stores=batch._stores)

    def reserve(self, slot: int, tokens: int, *, is_alone: bool = False) -> bool:
        """Give a slot pages for `tokens` in all, and say whether memory allowed that."""
        needed, held = pages_for(tokens), pages_for(int(self.cache.reserved[slot]))
        if needed <= held:
            return True
        if not self._make_room(needed, needed - held, is_alone):
            return False
        self.cache = self.cache.reserve(slot, needed * PAGE)
        return True

    def release(self, slot: int) -> None:
        self.cache = self.cache.release(slot)

    def fork(self, source: int, length: int, target: int) -> bool:
        """Start `target` with the `length` tokens that `source` holds, if there is a free page."""
        if not self._make_room(0, 1, False):
            return False
        lengths = np.where(np.arange(self.room.slots) == source, length, 0).astype(np.int32)
        self.cache, *copies = self.cache._with(lengths=lengths)._sharing_pages(source, target)
        self.update(_copy_row(self.cache, *copies))
        return True

    def _make_room(self, row_pages: int, free_pages: int, is_alone: bool) -> bool:
        room = self.room._replace(row_pages=max(self.room.row_pages, power_of_two(row_pages)))
        if (lacking := free_pages - self.cache.free_pages) > 0:
            if (needed := room.pages + lacking) > self._most_pages and not is_alone:
                return False
            doubled = int(min(power_of_two(needed), self._most_pages))
            room = room._replace(pages=doubled if doubled >= needed else needed * 5 // 4)
        if room != self.room:
            self._grow(room)
        return True

    def _grow(self, room: Room) -> None:
        old, new = self.cache, _layout(self._model, room, self._dtype)
        table = np.array(new.block_table)
        table[:, : self.room.row_pages] = old.block_table
        new = new._with(block_table=table, reserved=np.array(old.reserved))
        if room.pages == self.room.pages:
            stores = old._stores
        else:
            stores = _copied(with_empty_stores(new), old._stores)._stores
        self.room, self.cache = room, replace(new, _stores=stores)

    # A cache of one slot can go back, to carry over to a text that begins in the same way.

    def can_truncate(self, length: int) -> bool:
        """Whether a slot of this length could be truncated to any other."""
        return length <= min(self.cache._truncation_limits())

    def bookmark(self, length: int) -> Bookmark:
        """What `rewind` needs to come back to the cache as it is now, with `length` tokens."""
        limits = self.cache._truncation_limits()
        limited = {
            at: self.cache._mixer(at).overwritten(own)
            for at, own in enumerate(self.cache._stores)
            if limits[at] < math.inf
        }
        return Bookmark(length, jax.tree.map(jnp.copy, limited))

    def rewind(self, held: int, most: int, bookmark: Bookmark | None) -> int:
        """Of the `held` tokens, keep as many as it can up to `most`, and return their count."""
        if most >= held or self.can_truncate(held):
            return min(most, held)
        if bookmark is None or bookmark.length > most:
            return 0
        saved = jax.tree.map(jnp.copy, bookmark.stores)
        stores = tuple(own | saved.get(stack, {}) for stack, own in enumerate(self.cache._stores))
        self.cache = replace(self.cache, _stores=stores)
        return bookmark.length


def cache_bytes(model: Model, room: Room, dtype: Any) -> int:
    return jax.eval_shape(with_empty_stores, _layout(model, room, dtype)).nbytes


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


def power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()


def _layout(model: Model, room: Room, dtype: Any) -> Cache:
    """A single slot takes its pages in order, so it is read as one slice of the pool."""
    cache = jax.device_get(cache_layout(model, room.slots, 1, dtype, PAGE, room.pages))
    return replace(
        cache,
        block_table=np.tile(cache.block_table, room.row_pages),
        _most_pages=pages_for(room.reach),
        _is_contiguous=room.slots == 1 and room.pages == room.row_pages,
    )


_copy_row = jax.jit(with_row_copied, donate_argnums=0)


@jax.jit(donate_argnums=0)
@on_auto_axes
def _copied(larger: Cache, stores: tuple[Store, ...]) -> Cache:
    """Pages keep their numbers, so the old ones lie at the start of each pool."""
    stores = jax.tree.map(
        lambda new, old: lax.dynamic_update_slice(new, old, [0] * new.ndim), larger._stores, stores
    )
    return constrained(replace(larger, _stores=stores), larger._mesh)
