"""What the flash kernels of both platforms attend to, and which of it each query sees."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from q7x2.models.mixers.attention_xla import capped
from q7x2.models.spec import Attention


class Pools(NamedTuple):
    """Keys and values as a cache holds them, in pages. A contiguous row counts as one page."""

    keys: Array  # [layers, H, D, slots]
    values: Array  # [layers, H, slots, D]
    layer: Array  # [1]
    table: Array  # [B * pages of a row]: the block table, flat as scalar memory holds it
    lengths: Array  # [B]: the tokens that each sequence has put there


@dataclass(frozen=True)
class KeyMask:
    """Which places a query sees. Row `r` of the queries is new token `r // group`."""

    spec: Attention
    page_size: int  # a multiple of `LARGE_PAGE`
    most_used: int  # a bound on a sequence's places in use
    capacity: int = 0  # the places that a cached sequence reuses as a ring; 0 for the new keys

    @property
    def group(self) -> int:
        return self.spec.heads // self.spec.kv_heads

    def tiles(
        self, length: Array, first_row: Array, rows: int, size: int, has_groups: bool
    ) -> tuple[Array, Array]:
        """The range of tiles of `size` places that these rows may see."""
        start, stop = jnp.int32(0), jnp.minimum(length, self.most_used)
        if not self.capacity and self.spec.window:
            start = jnp.maximum(lax.div(first_row, self.group) - self.spec.window + 1, 0)
        if not self.capacity and self.spec.causal and not has_groups:
            stop = jnp.minimum(stop, lax.div(first_row + rows - 1, self.group) + 1)
        return lax.div(start, size), lax.div(stop + size - 1, size)

    def pool_tile(
        self, table: Any, lengths: Any, row: Array, tile: Array | int, size: int
    ) -> Array:
        """Where a row's tile of `size` places lies in the pools, counted in such tiles."""
        tiles, row_pages = self.page_size // size, table.shape[0] // lengths.shape[0]
        return table[row * row_pages + lax.div(tile, tiles)] * tiles + lax.rem(tile, tiles)

    def scores(
        self, products: Array, rows: Array, places: Array, length: Array, group_ends: Array | None
    ) -> Array:
        """Capped and masked. `group_ends` has the last new token that each row sees."""
        spec, tokens = self.spec, lax.div(rows, self.group)
        is_visible, positions = places < jnp.minimum(length, self.most_used), places
        if self.capacity:  # cached tokens have negative positions
            following = lax.rem(length, self.capacity)
            positions = places - following - jnp.where(places < following, 0, self.capacity)
        elif spec.causal:
            is_visible &= places <= (tokens if group_ends is None else group_ends)
        elif spec.window:
            is_visible &= places - tokens < spec.window
        if spec.window:
            is_visible &= tokens - positions < spec.window
        return jnp.where(is_visible, capped(spec, products), -jnp.inf)
