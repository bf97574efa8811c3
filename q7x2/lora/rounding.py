"""Rounding a merged matrix so that the adapter's change survives.

A quantized weight lies on its format's grid, so under half a step of change, the nearest code is
the old one. This is stochastic rounding by whole blocks instead. Each block's change is amplified
until it moves codes, and is quantized. If that holds `n` times the change, the block is used with
a probability of `1 / n`, and otherwise the old one stays. So the result is unbiased along the
change, and any format's own quantizer serves. Error diffusion picks the blocks, with no seed.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial

import numpy as np

from q7x2 import quants
from q7x2.errors import UnsupportedError
from q7x2.io.tensor import Tensor, decoded, slice_reader

REACH = 0.6  # the RMS of an amplified change, in steps; less moves too few codes, more adds noise
ENOUGH = 0.9  # if the nearest codes keep this share, they are used, as they add the least noise
LEAST = 0.75  # a format that keeps less is refused
_SLAB = 1 << 21  # weights


@dataclass(frozen=True)
class Rounding:
    """Rounds merged matrices, and records how much of its change each kept when it was read."""

    _sums: dict[str, np.ndarray] = field(default_factory=dict)

    @property
    def share(self) -> float | None:
        """The stored change's projection on the adapter's, as a share of that."""
        kept, whole = sum(self._sums.values(), np.zeros(2))
        return float(kept / whole) if whole else None

    def rounded(
        self,
        name: str,
        before: Tensor,
        after: Tensor,
        unchanged: Tensor,
        importance: np.ndarray | None = None,
    ) -> Tensor:
        """`after` in the format of `unchanged`, which is `before` as it would be written."""
        format, shape = unchanged.format, after.shape
        rows = min(shape[0], before.shape[0])
        step = 1 if shape[:-2] else max(1, _SLAB // shape[-1])  # each expert is judged alone

        def encode(slab: slice, values: np.ndarray) -> np.ndarray:
            weights = importance
            if weights is not None and shape[:-2] and weights.shape[:-1] == shape[:-2]:
                weights = weights[slab]
            return quants.quantizers.encode(values, format, weights, name=f"tensor {name!r}")

        def read_blocks() -> np.ndarray:
            old, new, start = slice_reader(before), slice_reader(after), unchanged.blocks()
            blocks, sums = np.empty((shape[0], *start.shape[1:]), np.uint8), np.zeros(4)
            for slab in (slice(at, min(at + step, rows)) for at in range(0, rows, step)):
                inputs = old(slab), new(slab), start[slab]
                blocks[slab], more = _rounded(*inputs, format, partial(encode, slab))
                sums += more
            if rows < shape[0]:  # new tokens
                blocks[rows:] = encode(slice(rows, None), new(slice(rows, None)))
            _, whole, expected, due = sums
            if expected < LEAST * due:
                raise UnsupportedError(
                    f"In {format}, tensor {name!r} would keep only {expected / whole:.0%} of the "
                    "adapter's change. Merge into a format of more bits, or run the adapter "
                    "unmerged."
                )
            self._sums[name] = sums[:2]
            return blocks

        return Tensor.from_blocks(format, shape, read_blocks, after.sources)


def _rounded(
    old: np.ndarray,
    new: np.ndarray,
    start: np.ndarray,
    format: str,
    encode: Callable[[np.ndarray], np.ndarray],
) -> tuple[np.ndarray, np.ndarray]:
    """The blocks for `new`, given those for `old`, and four inner products with the change.

    They are of the stored change, the change itself, the stored change's expectation, and what
    is due: a format of few bits shrinks all values that come from another, the change with them.
    """
    shape, size = new.shape, quants.formats.get_format(format).block_size

    def in_blocks(values: np.ndarray) -> np.ndarray:
        return np.asarray(values, np.float32).reshape(-1, size)

    def moved_to(aim: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        blocks = encode(aim.reshape(shape))
        return blocks, np.vecdot(in_blocks(decoded(blocks, format)) - stored, change)

    old, new, stored = in_blocks(old), in_blocks(new), in_blocks(decoded(start, format))
    change, power = new - old, np.vecdot(old, old).sum(dtype=float)
    energy = np.vecdot(change, change).astype(float)
    due = energy.sum() * min(np.vecdot(stored, old).sum(dtype=float) / power if power else 1, 1)

    (blocks, moved), chance = moved_to(new), (energy > 0).astype(float)
    if moved.sum(dtype=float) < ENOUGH * due:
        reach = REACH * _relative_step(format) * _peaks(old, format) * math.sqrt(size)
        gain = np.maximum(reach / np.sqrt(np.where(energy > 0, energy, np.inf)), 1)
        blocks, moved = moved_to(old + (gain[:, None] * change).astype(np.float32))
        odds = np.divide(energy, moved, np.zeros_like(energy), where=moved > 0)
        chance = np.where(gain > 1, np.minimum(odds, 1), chance)
    is_used = np.diff(np.floor(np.cumsum(chance) + 0.5), prepend=0) > 0
    mixed = np.where(is_used[:, None], *(x.reshape(len(old), -1) for x in (blocks, start)))
    sums = moved[is_used].sum(dtype=float), energy.sum(), (chance * moved).sum(), due
    return mixed.reshape(start.shape), np.array(sums)


def _peaks(blocks: np.ndarray, format: str) -> np.ndarray:
    """The mean of each block's largest magnitudes, one for each sub-block. Scales follow those."""
    width = min(quants.formats.get_format(format).sub_block, blocks.shape[1])
    return np.abs(blocks).reshape(len(blocks), -1, width).max(-1).mean(-1)


@cache
def _relative_step(format: str) -> float:
    """The step of a uniform grid that has the format's error, as a share of `_peaks`."""
    size = quants.formats.get_format(format).block_size
    sample = np.random.default_rng(0).standard_normal((32, 256), np.float32)
    errors = decoded(quants.quantizers.encode(sample, format), format).astype(np.float32) - sample
    return math.sqrt(12) * float(errors.std() / _peaks(sample.reshape(-1, size), format).mean())
