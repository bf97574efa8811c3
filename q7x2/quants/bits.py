"""Moving bits between packings.

A *table* is an integer array `[count, width]`: entry `[i, j]` says where bit `j` of element `i`
lies in a run of little-endian words, or is -1 for a bit that is always zero. Unpacking a field,
packing it, and changing layout are all `gather_bits` with a different table.

Words lie along axis -2. Axis -1 holds independent lanes, so every operation vectorises over it.
"""

from collections.abc import Callable
from functools import reduce
from operator import or_
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

Table = np.ndarray


def stream(byte: int, count: int, width: int, *, bit: int = 0, step: int | None = None) -> Table:
    """Elements that start at `byte` and `bit`, and follow one another every `step` bits."""
    starts = 8 * byte + bit + (step or width) * np.arange(count)
    return starts[:, None] + np.arange(width)


def striped(byte: int, count: int, width: int, stripe: int) -> Table:
    """Elements that fill the low bits of `stripe` bytes, then their next bits, and so on."""
    chunk, rest = np.divmod(np.arange(count), stripe * 8 // width)
    layer, column = np.divmod(rest, stripe)
    starts = 8 * (byte + chunk * stripe + column) + layer * width
    return starts[:, None] + np.arange(width)


def inverse(table: Table, words: int, word_bits: int) -> Table:
    """The table that puts 32-bit elements back where `table` found them."""
    result = np.full(words * word_bits, -1)
    result[table] = 32 * np.arange(len(table))[:, None] + np.arange(table.shape[1])
    return result.reshape(words, word_bits)


class Run(NamedTuple):
    """`length` adjacent bits at `shift` in `word`, which belong at `place` in their element."""

    word: int
    shift: int
    length: int
    place: int


def runs(positions: np.ndarray, word_bits: int) -> list[Run]:
    """One element's bits, as the fewest runs."""
    found: list[Run] = []
    for place, position in enumerate(positions.tolist()):
        if position < 0:
            continue
        word, shift = divmod(position, word_bits)
        if (
            found
            and (last := found[-1]).word == word
            and (shift - last.shift == place - last.place == last.length)
        ):
            found[-1] = last._replace(length=last.length + 1)
        else:
            found.append(Run(word, shift, 1, place))
    return found


def gather_bits(words: Array, table: Table) -> Array:
    """Unsigned `[..., words, lanes]` -> uint32 `[..., count, lanes]`."""
    found = [runs(positions, 8 * words.dtype.itemsize) for positions in table]
    rounds = max(1, *map(len, found))
    padded = np.array([element + [Run(0, 0, 0, 0)] * (rounds - len(element)) for element in found])
    parts = []
    for word, shift, length, place in padded.transpose(1, 2, 0):
        part = _pick(words, word).astype(jnp.uint32) >> _column(shift, words.ndim)
        parts.append((part & _column(2**length - 1, words.ndim)) << _column(place, words.ndim))
    return reduce(or_, parts)


def element(word: Callable[[int], Array], word_bits: int, positions: np.ndarray) -> Array:
    """One row of `gather_bits`, from a function that fetches each word as uint32."""
    parts = []
    for index, shift, length, place in runs(positions, word_bits):
        bits, distance = word(index), np.uint32(abs(shift - place))
        if distance:  # XLA keeps even a shift by zero
            bits = bits >> distance if shift > place else bits << distance
        parts.append(bits & np.uint32((2**length - 1) << place))
    return reduce(or_, parts)


def _pick(words: Array, index: np.ndarray) -> Array:
    """`words[..., index, :]`, as a slice and a broadcast where the index is that regular."""
    first, last = int(index[0]), int(index[-1])
    if last >= first:
        repeats = len(index) // (last - first + 1)
        if np.array_equal(index, np.arange(first, last + 1).repeat(repeats)):
            return jnp.repeat(words[..., first : last + 1, :], repeats, axis=-2)
    return words.at[..., index.astype(np.int32), :].get(mode="promise_in_bounds")


def _column(values: np.ndarray, ndim: int) -> np.ndarray:
    if (values == values[0]).all():
        return np.asarray(values[0], np.uint32)
    return values.astype(np.uint32).reshape((1,) * (ndim - 2) + (-1, 1))
