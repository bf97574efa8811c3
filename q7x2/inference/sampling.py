"""Sampling the next token, on the device."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from q7x2.arguments import checked_count, checked_number

BROKEN = -2  # in place of a token, if the logits were not finite


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Sampler:
    """Settings that are off are None and cost nothing; changing the others compiles nothing."""

    temperature: Any
    top_p: Any
    min_p: Any
    top_k: int | None = field(metadata={"static": True})

    @classmethod
    def of(cls, temperature: float, top_k: int | None, top_p: float, min_p: float) -> "Sampler":
        temperature = checked_number("temperature", temperature, 0)
        top_p, min_p = checked_number("top_p", top_p, 0, 1), checked_number("min_p", min_p, 0, 1)
        top_k = top_k and checked_count("top_k", top_k)
        if temperature < 1e-6:
            return cls(None, None, None, None)
        values = [temperature, top_p if top_p < 1 else None, min_p or None]
        heat, share, floor = jax.tree.map(np.float32, values)
        return cls(heat, share, floor, top_k or None)

    @classmethod
    def stacked(cls, rows: Sequence["Sampler"]) -> "Sampler":
        """A setting for each row. Those that sample must agree on `top_k`."""

        def column(name: str, neutral: float) -> np.ndarray | None:
            values = [getattr(row, name) for row in rows]
            if all(value is None for value in values):
                return None
            return np.array([neutral if value is None else value for value in values], np.float32)

        top_k = next((row.top_k for row in rows if row.top_k), None)
        return cls(column("temperature", 0), column("top_p", 1), column("min_p", 0), top_k)

    def draw(self, logits: Array, seeds: Array, positions: Array) -> Array:
        """An id for each row of `[B, V]`, or BROKEN, from a `stacked` sampler.

        A row's draw follows from its own seed `[B, 2]` and position `[B]` alone.
        """

        def one_row(sampler: Sampler, logits: Array, seed: Array, position: Array) -> Array:
            key = jax.random.fold_in(jax.random.wrap_key_data(seed, impl="threefry2x32"), position)
            return jnp.where(jnp.isfinite(logits.max()), sampler(logits, key), BROKEN)

        return jax.vmap(one_row)(self, logits, seeds, positions)

    def __call__(self, logits: Array, key: Array) -> Array:
        """One id from float32 `[V]`. Temperature comes first, then top-k, top-p and min-p."""
        if self.temperature is None:
            return _first_highest(logits)
        ids = jnp.arange(len(logits), dtype=jnp.int32)
        if self.top_k is not None and self.top_k < len(logits):
            logits, ids = lax.top_k(logits, self.top_k)
        below_best = logits - logits.max()
        logits = jnp.where(below_best == 0, 0, below_best / self.temperature)  # which may be 0
        odds = jnp.exp(logits)
        floor = jnp.float32(0) if self.top_p is None else _nucleus_floor(odds, self.top_p)
        if self.min_p is not None:
            floor = jnp.maximum(floor, self.min_p)
        noisy = logits + (self.temperature > 0) * jax.random.gumbel(key, logits.shape, logits.dtype)
        return ids[_first_highest(jnp.where(odds >= floor, noisy, -jnp.inf))]


def without(logits: Array, tokens: Sequence[int]) -> Array:
    """Logits `[B, V]` by which these tokens are never chosen."""
    return logits.at[:, np.array(tokens)].set(-jnp.inf) if tokens else logits


def masked(logits: Array, bitmask: Array) -> Array:
    """Logits `[B, V]` that allow only the tokens whose bits are set in uint8 `[B, V / 8]`."""
    is_allowed = jnp.unpackbits(bitmask, axis=1, count=logits.shape[1], bitorder="little")
    return jnp.where(is_allowed, logits, -jnp.inf)


def penalized(logits: Array, history: Any, penalty: Array) -> Array:
    """Logits `[B, V]`, made less likely at the ids in `history` `[B, S]`, which -1 pads."""
    rows, is_seen = jnp.arange(len(logits))[:, None], jnp.zeros(logits.shape, bool)
    is_seen = is_seen.at[rows, history].set(True, mode="drop", wrap_negative_indices=False)
    return jnp.where(is_seen, jnp.where(logits > 0, logits / penalty, logits * penalty), logits)


def _first_highest(scores: Array) -> Array:
    """`argmax`, which a CPU would take one value at a time. Float32 holds any id exactly."""
    ids = jnp.arange(len(scores), dtype=jnp.float32)
    return jnp.where(scores == scores.max(), ids, ids[-1]).min().astype(jnp.int32)


def _nucleus_floor(odds: Array, share: Array) -> Array:
    """The largest value such that the `odds` that reach it hold `share` of the total.

    Positive floats sort as their bits do, so it is found a bit at a time. That is several times
    faster than sorting a vocabulary.
    """
    needed = share * odds.sum()

    def try_bit(index: Array, floor: Array) -> Array:
        trial = floor | (1 << (29 - index))
        kept = jnp.where(odds >= lax.bitcast_convert_type(trial, jnp.float32), odds, 0).sum()
        return jnp.where((kept >= needed) & (kept > 0), trial, floor)

    bits = lax.fori_loop(jnp.int32(0), jnp.int32(30), try_bit, jnp.int32(0))
    return jnp.where(share < 1, lax.bitcast_convert_type(bits, jnp.float32), 0)
