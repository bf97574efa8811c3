"""The interface of a mixer, and a ready-made cache for mixers with a state of fixed size."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from q7x2.deferred import jax, jnp, lax

if TYPE_CHECKING:
    from jax import Array
    from jax.sharding import Mesh, PartitionSpec

    from q7x2.models.cache import Cache
    from q7x2.models.layers.rope import Rope, Rotation
    from q7x2.models.layers.scope import Scope
    from q7x2.models.pages import Store
    from q7x2.models.weights.tensor_spec import TensorSpecs
    from q7x2.models.weights.wiring import Wiring
    from q7x2.quants.products.matrix import Index


class MixerInputs(NamedTuple):
    """What a mixer gets beside the tokens' vectors. Each is None where it does not apply."""

    rotation: Rotation | None  # the tables for the mixer's `rope`
    past: Any  # the mixer's `view` of the cache
    borrowed: Store | None  # the new cache entries of the layer that it `borrows` from
    horizons: Array | None = None  # [B, T]: the index of the last token in each token's group


class Mixer(ABC):
    """All that the rest of the package knows about a mixer.

    A *store* is the mixer's part of a cache: a dict of arrays, each with a leading axis over the
    layers of one stack. Layers only read it, through `view`. After the last layer, `updated`
    writes the new entries of all of them at once.

    Attributes:
        layer_type: Its name in the `layer_types` of a config.json.
        head_counts: The query heads and key-value heads that a model's report gives, if any.
        rope: The rotary positions that it uses. Layers with equal ones share their tables.
        lends: This layer's number, if later layers use its cache entries.
        borrows: The number of the layer whose cache entries it uses, having none of its own.
    """

    layer_type: str
    head_counts: tuple[int, int] = (0, 0)
    rope: Rope | None = None
    lends: int | None = None
    borrows: int | None = None

    def __init__(self, spec: Any) -> None:
        self.spec = spec

    @abstractmethod
    def describe(self) -> str:
        """One line of words for a model's report."""

    @abstractmethod
    def tensors(self, width: int) -> TensorSpecs:
        """Its tensors in a layer of this width, by GGUF name without the layer's prefix."""

    def spare_tensors(self, width: int) -> list[str]:
        """Tensors that checkpoints hold for this layer although it does not use them."""
        return []

    def wiring(self) -> Wiring | None:
        """How its tensors feed one another. With None, rebalancing leaves them as they are."""
        return None

    @abstractmethod
    def mix(self, scope: Scope, x: Array, inputs: MixerInputs) -> tuple[Array, Store]:
        """Map `[B, T, width]` to the same shape. Also returns the new entries for the cache."""

    @abstractmethod
    def cache_bytes(self, tokens: int, storage: str) -> int:
        """What one layer keeps for a sequence of `tokens`, in a cache of dtype `storage`.

        Raises ArgumentError if it cannot use that storage.
        """

    @abstractmethod
    def empty_store(self, layers: int, cache: Cache) -> Store:
        """A store of zeros that suits the rows, pages and dtype of `cache`."""

    def store_spec(self, mesh: Mesh) -> PartitionSpec:
        """How each array of its store is split over a mesh. By default it is replicated."""
        return jax.P()

    @abstractmethod
    def view(self, store: Store, layer_index: Index, cache: Cache) -> Any:
        """What one layer remembers of each row. `mix` gets it as `inputs.past`."""

    @abstractmethod
    def updated(self, store: Store, entries: Store, counts: Array, cache: Cache) -> Store:
        """The store after `counts` `[B]` more tokens. `entries` is from `mix`, stacked by layer."""

    @abstractmethod
    def forked(self, store: Store, rows: Array, last_pages: Array, cache: Cache) -> Store:
        """The store with whatever two rows cannot share copied from one to the other.

        `rows` and `last_pages` are each a pair: the source's, then the target's.
        """

    def undoable(self, cache: Cache) -> float:
        """The most tokens that a row may hold while it can still go back to any earlier length."""
        return 0

    @abstractmethod
    def written(
        self, key: str, array: np.ndarray, positions: np.ndarray, cache: Cache
    ) -> np.ndarray:
        """For dumps: the part of a layer's `store[key]` that holds the first row's `positions`."""


class RecurrentMixer(Mixer):
    """A mixer that keeps float32 arrays of fixed shapes for each row, and replaces them each step.

    `inputs.past` is that state, or None without a cache. `mix` returns the state after each row's
    last real token; `scope.mask` tells which tokens are real.
    """

    @abstractmethod
    def state_shapes(self) -> dict[str, tuple[int, ...]]:
        """The arrays that one layer keeps for one row."""

    def zero_state(self, *leading: int) -> Store:
        shapes = self.state_shapes()
        return {name: jnp.zeros((*leading, *shape), jnp.float32) for name, shape in shapes.items()}

    def cache_bytes(self, tokens: int, storage: str) -> int:
        return np.dtype(np.float32).itemsize * sum(map(math.prod, self.state_shapes().values()))

    def empty_store(self, layers: int, cache: Cache) -> Store:
        return self.zero_state(layers, len(cache.lengths))

    def view(self, store: Store, layer_index: Index, cache: Cache) -> Store:
        # Releasing a row does not clear its state, so an empty row must be read as zeros.
        return {
            name: jnp.where(_by_row(cache.lengths > 0, array.ndim - 1), array[layer_index], 0)
            for name, array in store.items()
        }

    def updated(self, store: Store, entries: Store, counts: Array, cache: Cache) -> Store:
        return {
            name: jnp.where(_by_row(counts > 0, old.ndim - 1)[None], entries[name], old)
            for name, old in store.items()
        }

    def forked(self, store: Store, rows: Array, last_pages: Array, cache: Cache) -> Store:
        return {name: copy_block(array, rows, axis=1) for name, array in store.items()}

    def written(
        self, key: str, array: np.ndarray, positions: np.ndarray, cache: Cache
    ) -> np.ndarray:
        return array[0]


def copy_block(array: Array, blocks: Array, axis: int, size: int = 1) -> Array:
    """With `axis` cut into blocks of `size`, copy block `blocks[0]` over block `blocks[1]`."""
    part = lax.dynamic_slice_in_dim(array, blocks[0] * size, size, axis)
    return lax.dynamic_update_slice_in_dim(array, part, blocks[1] * size, axis)


def _by_row(flags: Array, ndim: int) -> Array:
    return flags.reshape(-1, *[1] * (ndim - 1))
