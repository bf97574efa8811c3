"""The KV cache, and the calls on the host that allocate its pages.

The block table is the allocator's whole state: a page is free when no row lists it. What a layer
caches, and how it reads and writes that, is up to its mixer.
"""

from dataclasses import dataclass, replace
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P
from jax.tree import static

from q7x2.arguments import checked_count
from q7x2.errors import ArgumentError, CapacityError, UnsupportedError
from q7x2.exporting import exportable
from q7x2.io.names import in_layer
from q7x2.meshes import constrained, on_auto_axes, put
from q7x2.models.mixers import mixer_for
from q7x2.models.mixers.base import Mixer
from q7x2.models.model import Layer, Model, locate_layer, mesh_of
from q7x2.models.pages import FLOAT_STORAGE, PACKED_STORAGE, Paging, Store
from q7x2.models.spec import LayerSpec
from q7x2.models.weights.banks import tree_bytes
from q7x2.quants.products.matrix import Index

_NO_PAGE = -1


@exportable
@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class Cache(Paging):
    """A batch's KV cache and recurrent states, as a pytree. Make one with `init_cache`.

    Each sequence is a row. Keys and values lie in pages of a few tokens, which rows take from one
    pool. The methods return a new cache and leave this one as it is. Call them outside `jax.jit`.
    On a mesh, each device holds the keys and values of its own heads.

    Attributes:
        block_table: `[B, pages of a row]`: the pool's pages that each row uses, or -1.
        lengths: `[B]`: the tokens that each row holds.
        reserved: `[B]`: the tokens that each row may hold.
        overflowed: Whether a jitted step has tried to go past a reservation.
        pages: The number of pages in the pool.
        page_size: The number of tokens in a page.
        dtype: How keys and values are stored, such as `bfloat16` or `Q8_0`.

    Example:
        ```python
        cache = q7x2.init_cache(model, batch=2, max_tokens=512, pages=48).reserve(0, 100)
        _, cache = q7x2.step(model, tokens, cache, lengths=np.array([100, 0]))
        cache = cache.fork(0, 1).reserve(0, 200).reserve(1, 200)  # two continuations of a prompt
        ```
    """

    _stores: tuple[Store, ...]  # one for each stack of layers
    block_table: Array
    lengths: Array
    reserved: Array
    overflowed: Array
    _rows: Array | None  # [B], if the batch is only some of the stores' rows; -1 pads it
    pages: int = static()
    page_size: int = static()
    dtype: str = static()
    _kinds: tuple[tuple[LayerSpec, int], ...] = static()  # each stack's spec and layer count
    _is_contiguous: bool = static()  # every row has only ever used its own stretch of the pool
    _most_tokens: int | None = static()  # an accelerator reads no more of a row than this
    _most_pages: int = static()  # that a row may ever have; a shorter window is a ring buffer
    _mesh: Mesh | None = static()

    @property
    def nbytes(self) -> int:
        """The bytes that the cache takes in memory, however few tokens it holds. Shards add up."""
        return tree_bytes(self)

    @property
    def free_pages(self) -> int:
        """The number of pages that no row uses."""
        return len(self._free(np.asarray(self.block_table)))

    def reserve(self, row: int, tokens: int) -> Self:
        """Give a row enough pages for `tokens` in all. A reservation never shrinks.

        Args:
            row: The row's index.
            tokens: How many tokens it may then hold, counting those that it has.

        Returns:
            The cache with that reservation.

        Raises:
            CapacityError: If too few pages are free, or `tokens` is beyond the most for a row.
        """
        table, reserved = np.array(self.block_table), np.array(self.reserved)
        row, needed = self._row(row), -(-checked_count("tokens", tokens, 0) // self.page_size)
        if needed > table.shape[1]:
            raise CapacityError(
                f"A row of this cache holds at most {table.shape[1] * self.page_size} tokens, "
                f"not {tokens}. Make it with a larger max_tokens."
            )
        wanted, free = np.flatnonzero(table[row, :needed] == _NO_PAGE), self._free(table)
        if len(wanted) > len(free):
            raise CapacityError(
                f"Out of pages: row {row} needs {len(wanted)} more for {tokens} tokens, and "
                f"{len(free)} of {self.pages} are free. Release a row, or make a larger cache."
            )
        table[row, wanted], reserved[row] = free[: len(wanted)], max(reserved[row], tokens)
        return self._with(block_table=table, reserved=reserved)

    def release(self, row: int) -> Self:
        """Empty a row, and free those of its pages that no other row shares.

        Args:
            row: The row's index.

        Returns:
            The cache, in which that row holds nothing and has nothing reserved.
        """
        table, lengths, reserved = map(np.array, (self.block_table, self.lengths, self.reserved))
        row = self._row(row)
        table[row], lengths[row], reserved[row] = _NO_PAGE, 0, 0
        return self._with(block_table=table, lengths=lengths, reserved=reserved)

    def fork(self, source: int, target: int) -> Self:
        """Make one row a copy of another. They share the pages that are full.

        Args:
            source: The row to copy.
            target: The row to replace. It is left with no room to grow, so `reserve` more.

        Returns:
            The cache, in which the two rows can go on independently.

        Raises:
            CapacityError: If no page is free for the copy of a partly filled one.
        """
        return _copy_row(*self._sharing_pages(source, target))

    def _sharing_pages(self, source: int, target: int) -> tuple[Self, np.ndarray, np.ndarray]:
        """A fork's block table, and the pairs of rows and of pages that are yet to be copied."""
        source, target = self._row(source), self._row(target)
        if source == target:
            raise ArgumentError(f"Row {source} cannot be forked into itself.")
        cache = self.release(target)
        table, lengths = np.array(cache.block_table), np.array(cache.lengths)
        lengths[target] = length = int(lengths[source])
        shared = length // self.page_size
        table[target, :shared] = table[source, :shared]
        cache = cache._with(block_table=table, lengths=lengths).reserve(target, length)
        last = max(length - 1, 0) // self.page_size
        last_pages = np.maximum(np.asarray(cache.block_table)[[source, target], last], 0)
        return cache, np.array([source, target]), last_pages

    def truncate(self, row: int, tokens: int) -> Self:
        """Drop all of a row but its first `tokens`. It keeps its reservation.

        Args:
            row: The row's index.
            tokens: How many it keeps, at most as many as it holds.

        Returns:
            The cache, in which the row goes on from there. Rows that it shared pages with are
            not affected.

        Raises:
            UnsupportedError: If a layer has overwritten what it would go back to: a recurrent
                one, or a windowed one whose row is longer than the window. Going back to 0 always
                works, and so does a `fork` that was made beforehand.
            CapacityError: If too few pages are free to replace those that it shares.

        Example:
            ```python
            cache = cache.truncate(0, len(prompt))  # to try another reply
            ```
        """
        row, tokens = self._row(row), checked_count("tokens", tokens, 0)
        table, lengths = np.array(self.block_table), np.array(self.lengths)
        if tokens > lengths[row]:
            raise ArgumentError(
                f"Row {row} holds {lengths[row]} tokens, so it cannot keep {tokens}."
            )
        if 0 < tokens < lengths[row] and lengths[row] > min(self._truncation_limits()):
            raise UnsupportedError(
                f"Row {row} cannot go back from {lengths[row]} tokens to {tokens}, because this "
                "model's recurrent or windowed layers have overwritten that state. Fork the row "
                "before it goes on, or truncate it to 0 and take the tokens in again."
            )
        lengths[row] = tokens
        # The row will write to its later pages again, so it needs its own.
        first, old = tokens // self.page_size, table[row].copy()
        is_shared = np.isin(old, np.delete(table, row, axis=0)) & (np.arange(len(old)) >= first)
        table[row, is_shared] = _NO_PAGE
        cache = self._with(block_table=table, lengths=lengths).reserve(row, int(self.reserved[row]))
        if tokens % self.page_size and is_shared[first]:
            pages = np.array([old[first], np.asarray(cache.block_table)[row, first]])
            cache = _copy_row(cache, np.array([row, row]), pages)
        return cache

    def _truncation_limits(self) -> list[float]:
        return [mixer_for(spec.cached).truncation_limit(self) for spec, _ in self._kinds]

    def _mixer(self, stack: int) -> Mixer:
        return mixer_for(self._kinds[stack][0].cached)

    def _partition_specs(self) -> Self:
        """With this it is `Partitioned`, so its stores stay split in a program's results."""
        specs = jax.tree.map(lambda _: P(), self)
        if self._mesh is None:
            return specs
        stores = tuple(mixer_for(spec.cached).store_spec(self._mesh) for spec, _ in self._kinds)
        return replace(specs, _stores=stores)

    def _view(self, stack: int, layer_index: Index) -> Any:
        """What one layer has cached, in the form that its mixer takes."""
        return self._mixer(stack).view(self._stores[stack], layer_index, self)

    def _advanced(self, entries: list[Store], counts: Array) -> Self:
        """The cache after each row's `counts` new tokens, given each stack's new entries."""
        fits = self.lengths + counts <= self.reserved
        counts = jnp.where(fits, counts, 0)
        stores = tuple(
            self._mixer(stack).updated(store, entries[stack], counts, self)
            for stack, store in enumerate(self._stores)
        )
        overflowed = self.overflowed | ~fits.all()
        return replace(self, _stores=stores, lengths=self.lengths + counts, overflowed=overflowed)

    def _with(self, **arrays: np.ndarray) -> Self:
        """The arrays go to the device, unless the bookkeeping is on the host, as in `Slots`."""
        changes: dict[str, Any] = put(arrays) if isinstance(self.lengths, Array) else dict(arrays)
        if self._is_contiguous and (table := arrays.get("block_table")) is not None:
            is_at_home = table.ravel() == np.arange(table.size)
            changes["_is_contiguous"] = bool((is_at_home | (table.ravel() == _NO_PAGE)).all())
        return replace(self, **changes)

    def _free(self, table: np.ndarray) -> np.ndarray:
        return np.flatnonzero(np.bincount(table[table != _NO_PAGE], minlength=self.pages) == 0)

    def _row(self, row: int) -> int:
        if checked_count("A row", row, 0) >= len(self.lengths):
            raise ArgumentError(f"Row {row} is out of range: the cache has {len(self.lengths)}.")
        return int(row)

    def __repr__(self) -> str:
        return f"Cache({self.pages} pages of {self.page_size} tokens, {self.dtype})"


def init_cache(
    model: Model | Layer,
    batch: int = 1,
    max_tokens: int = 4096,
    *,
    dtype: Any = None,
    page_size: int = 16,
    pages: int | None = None,
) -> Cache:
    """Make an empty cache for `step` or `run_layer`.

    Args:
        model: A `Model`, or a `Layer`. If it is on a mesh, the cache is split there by KV heads.
        batch: The number of rows, one for each sequence.
        max_tokens: The most that a row can hold. The model's context limits it too.
        dtype: How keys and values are stored: float32, bfloat16, float16, Q8_0 or Q4_0. By default,
            the type of the activations, but 16 bits for a model with `precision="fast"`.
        page_size: The number of tokens in a page.
        pages: The size of a pool for the rows to share. Rows then start with nothing reserved, and
            take pages through `Cache.reserve`.

    Returns:
        The cache. Without `pages`, every row has `max_tokens` reserved.

    Example:
        ```python
        cache = q7x2.init_cache(model, batch=4, max_tokens=1024, dtype="Q8_0")
        ```
    """
    return with_empty_stores(cache_layout(model, batch, max_tokens, dtype, page_size, pages))


def cache_layout(
    model: Model | Layer, batch: int, max_tokens: int, dtype: Any, page_size: int, pages: int | None
) -> Cache:
    """`init_cache`'s result without its stores, which take the memory."""
    batch, page_size = checked_count("batch", batch), checked_count("page_size", page_size)
    max_tokens, usual = checked_count("max_tokens", max_tokens), model.dtype
    if isinstance(model, Model):
        max_tokens = min(max_tokens, model.spec.context_length)
        usual = "bfloat16" if (model.precision, usual) == ("fast", "float32") else usual
    row_pages, storage = -(-max_tokens // page_size), checked_storage(dtype or usual)
    is_contiguous = pages is None
    if pages is None:
        pages, table = batch * row_pages, np.arange(batch * row_pages).reshape(batch, row_pages)
    else:
        pages, max_tokens = checked_count("pages", pages), 0
        table = np.full((batch, row_pages), _NO_PAGE)
    return Cache(
        _stores=(),
        block_table=put(table.astype(np.int32)),
        lengths=put(np.zeros(batch, np.int32)),
        reserved=put(np.full(batch, max_tokens, np.int32)),
        overflowed=put(np.False_),
        pages=pages,
        page_size=page_size,
        dtype=storage,
        _kinds=model._kinds(),
        _is_contiguous=is_contiguous,
        _most_tokens=None,
        _most_pages=row_pages,
        _rows=None,
        _mesh=mesh_of(model),
    )


def with_empty_stores(cache: Cache) -> Cache:
    # Only the stores go on the mesh, so that the counts suit a mesh with either kind of axis.
    return replace(cache, _stores=_allocated(cache)._stores)


def with_reserved(cache: Cache, tokens: np.ndarray) -> Cache:
    """The cache with each row's reservation lowered to `tokens`, `[B]`. It keeps its pages."""
    return cache._with(reserved=tokens)


def cached_names(model: Model, cache: Cache) -> dict[str, tuple[int, str]]:
    """For each cached array, by a name such as `blk.3.cache.k`, its layer and its key there."""
    return {
        in_layer(layer, f"cache.{key}"): (layer, key)
        for layer in range(len(model.spec.layers))
        for key in cache._stores[locate_layer(model, layer)[0]]
    }


def read_cached(
    model: Model, cache: Cache, layer: int, key: str, positions: np.ndarray
) -> np.ndarray:
    """The part of a cached array that the first row's tokens at `positions` were written to."""
    stack, layer_index = locate_layer(model, layer)
    array = np.asarray(_gathered(cache._stores[stack][key], layer_index, cache._mesh))
    return cache._mixer(stack).written(key, array, positions, cache)


@jax.jit(static_argnums=2)
@on_auto_axes
def _gathered(stacked: Array, layer_index: Index, mesh: Mesh | None) -> Array:
    """One layer of a store's array, with all its heads, on every host."""
    return constrained(stacked[layer_index], mesh)


@jax.jit
@on_auto_axes
def _allocated(cache: Cache) -> Cache:
    """On a mesh, each device allocates only its own shard."""
    stores = tuple(mixer_for(spec.cached).empty_store(count, cache) for spec, count in cache._kinds)
    return constrained(replace(cache, _stores=stores), cache._mesh)


@on_auto_axes
def with_row_copied(cache: Cache, rows: Array, last_pages: Array) -> Cache:
    stores = tuple(
        cache._mixer(stack).forked(store, rows, last_pages, cache)
        for stack, store in enumerate(cache._stores)
    )
    return constrained(replace(cache, _stores=stores), cache._mesh)


_copy_row = jax.jit(with_row_copied)


def checked_storage(dtype: Any) -> str:
    """The usual spelling of a cache's dtype."""
    name = dtype if isinstance(dtype, str) else getattr(dtype, "__name__", str(dtype))
    known = {each.lower(): each for each in (*FLOAT_STORAGE, *PACKED_STORAGE)}
    if name.lower() not in known:
        choices = ", ".join(known.values())
        raise ArgumentError(f"A cache cannot be stored as {name}. Choose from {choices}.")
    return known[name.lower()]
