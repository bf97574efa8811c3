"""Carrying a cache of one row from one text to another that begins in the same way."""

from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from q7x2.meshes import constrained, on_auto_axes
from q7x2.models.cache import Cache
from q7x2.models.pages import Store


class Bookmark(NamedTuple):
    """A copy of the stores that later tokens overwrite, when the row held `length` tokens."""

    length: int
    stores: dict[int, Store]  # by stack


def can_truncate(cache: Cache, length: int) -> bool:
    """Whether a row of this length could be truncated to any other."""
    return length <= cache._undoable()


def bookmarked(cache: Cache, length: int) -> Bookmark:
    """What `rewound` needs to come back to the cache as it is now, with `length` tokens."""
    stores = enumerate(cache._stores)
    limited = {stack: own for stack, own in stores if cache._mixer(stack).undoable(cache) < np.inf}
    return Bookmark(length, jax.tree.map(jnp.copy, limited))


def rewound(cache: Cache, most: int, bookmark: Bookmark | None) -> tuple[Cache, int]:
    """The cache with as many of its first `most` tokens as it can go back to, and their count."""
    held = int(np.asarray(cache.lengths)[0])
    length = min(most, held)
    if length < held and not can_truncate(cache, held):
        length = 0
        if bookmark is not None and bookmark.length <= most:
            length, saved = bookmark.length, jax.tree.map(jnp.copy, bookmark.stores)
            stores = tuple(saved.get(stack, own) for stack, own in enumerate(cache._stores))
            cache = replace(cache, _stores=stores)
    return cache._with(lengths=np.array([length], np.int32)), length


def moved_into(larger: Cache, cache: Cache) -> Cache:
    """The empty cache `larger`, with the tokens of `cache`. Both are from a plain `init_cache`."""
    return replace(_copied(larger, cache._stores), lengths=cache.lengths)


@jax.jit(donate_argnums=0)
@on_auto_axes
def _copied(larger: Cache, stores: tuple[Store, ...]) -> Cache:
    """A single row's tokens lie at the start of each pool, whatever its size."""
    stores = jax.tree.map(
        lambda new, old: lax.dynamic_update_slice(new, old, [0] * new.ndim), larger._stores, stores
    )
    return constrained(replace(larger, _stores=stores), larger._mesh)
