"""The interface through which a layer runs a mixer, and a cache holds its state."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np
from jax import Array, lax
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from q7x2.models.layers.rope import Rotation
from q7x2.models.layers.scope import Scope
from q7x2.models.pages import Paging, Store
from q7x2.quants.products.matrix import Index

PICKS = "picks"  # among a mixer's new entries: its indexer's, for later layers and not the cache


class MixerInputs(NamedTuple):
    """What a mixer gets beside the tokens' vectors. Each is None where it does not apply."""

    rotation: Rotation | None  # the tables for the mixer's `rope`
    past: Any  # the mixer's `view` of the cache
    shared_kv: Store | None  # the new cache entries of the layer that it `borrows` from
    group_ends: Array | None  # [B, T]: the index of the last token in each token's group
    index_rotation: Rotation | None = None  # the tables for its indexer's `rope`
    picks: Array | None = None  # [B, T, chosen]: those of the last indexer that `lends` them


class Mixer(ABC):
    """The computation of a `MixerSpec`.

    A *store* is the mixer's part of a cache: a dict of arrays, each with a leading axis over the
    layers of one stack. Layers only read it, through `view`. After the last layer, `updated`
    writes the new entries of all of them at once. A batch may be only some of the store's rows,
    which `cache._rows` then lists.
    """

    def __init__(self, spec: Any) -> None:
        self.spec = spec

    @abstractmethod
    def mix(self, scope: Scope, x: Array, inputs: MixerInputs) -> tuple[Array, Store]:
        """Map `[B, T, width]` to the same shape. Also returns the new entries for the cache."""

    @abstractmethod
    def empty_store(self, layers: int, cache: Paging) -> Store:
        """A store of zeros that suits the rows, pages and dtype of `cache`."""

    def store_spec(self, mesh: Mesh) -> P:
        """How each array of its store is split over a mesh. By default it is replicated."""
        return P()

    @abstractmethod
    def view(self, store: Store, layer_index: Index, cache: Paging) -> Any:
        """What one layer has cached of each row. `mix` gets it as `inputs.past`."""

    @abstractmethod
    def updated(self, store: Store, entries: Store, counts: Array, cache: Paging) -> Store:
        """The store after `counts` `[B]` more tokens. `entries` is from `mix`, stacked by layer."""

    @abstractmethod
    def forked(self, store: Store, rows: Array, last_pages: Array, cache: Paging) -> Store:
        """The store with whatever two rows cannot share copied from one to the other.

        `rows` and `last_pages` are each a pair: the source's, then the target's.
        """

    def truncation_limit(self, cache: Paging) -> float:
        """The most tokens that a row may hold and still be truncated to any length."""
        return 0

    def overwritten(self, store: Store) -> Store:
        """The arrays of a store that a `truncation_limit` is due to."""
        return store

    @abstractmethod
    def written(self, key: str, array: np.ndarray, at: np.ndarray, cache: Paging) -> np.ndarray:
        """For dumps: the part of a layer's `store[key]` with the first row's positions `at`."""


def copy_block(array: Array, blocks: Array, axis: int, size: int = 1) -> Array:
    """With `axis` cut into blocks of `size`, copy block `blocks[0]` over block `blocks[1]`."""
    part = lax.dynamic_slice_in_dim(array, blocks[0] * size, size, axis)
    return lax.dynamic_update_slice_in_dim(array, part, blocks[1] * size, axis)
