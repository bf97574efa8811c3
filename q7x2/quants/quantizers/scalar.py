"""Searches for the formats that round each weight alone: Q4_0 to Q8_0, K-quants and IQ4.

Each trial guesses a sub-block's scale, rounds the weights with it, and then fits the scale to the
rounded levels by least squares. The trial with the least error wins.

In K-quants and IQ4_XS, a sub-block's scale is a small integer times the block's float16 `d`. The
best real scales are then quantized like weights, which gives `d`. Last, each sub-block tries the
neighbouring integers and takes the one with the least error.
"""

from collections.abc import Callable
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from q7x2.quants.format import half
from q7x2.quants.quantizers.base import (
    TINY,
    Bits,
    Search,
    bits_of,
    dot,
    half_bits,
    integer,
    join,
    largest,
    materialize,
    peak,
    ratio,
    scale_and_offset,
    total,
)

_NUDGES = np.array([0, -1, 1])  # added to a sub-block's rounded scale
# Pairs that are added to a rounded scale and offset. A larger scale with a smaller offset would
# move every level up, so it is not tried.
_PAIRED_NUDGES = np.array([[0, 1, -1, 0, 0, 1, -1], [0, 0, 0, 1, -1, 1, -1]])
# The trials for `d`: how far below the last integer the largest sub-block scale is put. Giving up
# a little range often lets the other scales round better.
_UNIT_SLACKS = np.linspace(-0.4, 3.6, 17)
# Float16's subnormals are coarse. If rounding leaves `d` below this share of what was wanted, the
# next value up is taken, or the largest scale would be clipped badly.
_LEAST_UNIT_SHARE = 0.995
_LEAST_VARIANCE = 1e-12  # avoids dividing by zero where all weights round to one level


def _round_to_even(t: Array) -> Array:
    return lax.round(t, lax.RoundingMethod.TO_NEAREST_EVEN)


@dataclass(frozen=True)
class Uniform:
    """The integers from `low` to `high`. The code of level 0 is `zero`."""

    low: int
    high: int
    zero: int = 0

    def nearest(self, t: Array) -> Array:
        return _round_to_even(lax.clamp(np.float32(self.low), t, np.float32(self.high)))

    def unrolled(self, x: Array, place: Callable[[Array], Array]) -> list[Array]:
        """`nearest(place(x))` as a list over positions, which XLA fuses into sums over them."""
        return [self.nearest(place(row)) for row in x]

    def code(self, level: Array) -> Array:
        return integer(level + self.zero)


@dataclass(frozen=True, eq=False)
class Codebook:
    """Levels in ascending order, at any spacing. The code of a level is its index."""

    values: np.ndarray

    def nearest(self, t: Array) -> Array:
        level = jnp.full_like(t, self.values[0])
        for below, value in zip(self.values, self.values[1:], strict=False):
            level = jnp.where(t > (below + value) / 2, value, level)
        return level

    def unrolled(self, x: Array, place: Callable[[Array], Array]) -> list[Array]:
        # A copy of this many comparisons for each position would take seconds to compile.
        return list(self.nearest(place(x)))

    def code(self, level: Array) -> Array:
        return total(integer(level >= value) for value in self.values[1:])


Levels = Uniform | Codebook


@dataclass(frozen=True, eq=False)
class _Scalar(Search):
    """Rounds to `levels`. `sub_scales` is the range of any integer scales."""

    levels: Levels
    trials: np.ndarray
    sub_scales: Uniform | None = None

    def __call__(self, x: Array, w: Array) -> Bits:
        fields = self.fit(x, w)
        rounded, _ = self.round(x, w, *scale_and_offset(fields, self.format))
        return {**fields, "codes": join(rounded["codes"])}

    def round(self, x: Array, w: Array, scale: Array, offset: Array) -> tuple[Bits, Array]:
        level = self.levels.nearest((x + offset) * materialize(ratio(1, scale)))
        return {"codes": self.levels.code(level)}, level * scale - offset


class Symmetric(_Scalar):
    """Weights are `scale * level`. `trials` are the `reaches` of `_best_scale`."""

    def fit(self, x: Array, w: Array) -> Bits:
        scale = _best_scale(x, w, self.levels, self.trials)
        if (integers := self.sub_scales) is None:
            return {"d": half_bits(scale)}
        d, scales = _in_units(scale, w, integers)

        def error(nudge: Array) -> Array:
            return _error(x, w, self.levels, half(d) * integers.nearest(scales + nudge))

        (nudge,) = _argmin(error, scale.shape, _NUDGES)
        return {"d": d, "scales": integers.code(integers.nearest(scales + nudge))}


class Affine(_Scalar):
    """Weights are `scale * level - offset`. `trials` are the `rounds` of `_best_affine`."""

    levels: Uniform

    def fit(self, x: Array, w: Array) -> Bits:
        scale, offset = _best_affine(x, w, self.levels, self.trials)
        if (integers := self.sub_scales) is None:
            return {"d": half_bits(scale), "m": half_bits(-offset)}
        (d, dmin), (scales, mins) = lax.map(
            lambda values: _in_units(values, w, integers), jnp.stack([scale, offset])
        )

        def nudged(first: Array, second: Array) -> tuple[Array, Array]:
            return integers.nearest(scales + first), integers.nearest(mins + second)

        def error(*nudges: Array) -> Array:
            scales, mins = nudged(*nudges)
            return _error(x, w, self.levels, half(d) * scales, half(dmin) * mins)

        best = _argmin(error, scale.shape, *_PAIRED_NUDGES)
        scales, mins = map(integers.code, nudged(*best))
        return {"d": d, "dmin": dmin, "scales": scales, "mins": mins}


def _in_units(values: Array, w: Array, integers: Uniform) -> tuple[Array, Array]:
    """Quantize sub-block scales: the block's float16 unit, and `values` divided by it.

    Sub-blocks with more error weight have more say in the unit.
    """
    end = integers.low or integers.high
    reaches = end - np.sign(end) * _UNIT_SLACKS
    wanted = _best_scale(materialize(values), materialize(total(w)), integers, reaches)[None]
    unit = half_bits(wanted)
    is_too_small = jnp.abs(half(unit)) < _LEAST_UNIT_SHARE * jnp.abs(wanted)
    unit += is_too_small & (jnp.abs(wanted) < 1)  # a larger one may be float16's last finite value
    return unit, values * materialize(ratio(1, half(unit)))


def _argmin(cost: Callable[..., Array], shape: tuple[int, ...], *trials: ArrayLike) -> list[Array]:
    """For each element of `shape`, the arguments among `trials` with the least `cost`.

    The cost must not be negative. The trial's number replaces the lowest bits of its cost, so one
    minimum tracks both. That leaves the loop a single output, and XLA fuses only such loops.
    """
    tables = [jnp.asarray(values, jnp.float32) for values in trials]
    count = len(tables[0])
    mask = np.uint32(2 ** (count - 1).bit_length() - 1)

    def attempt(best: Array, trial: tuple[Array, ...]) -> tuple[Array, None]:
        number, *arguments = trial
        return jnp.minimum(best, bits_of(jnp.abs(cost(*arguments))) & ~mask | number), None

    numbers = jnp.arange(count, dtype=jnp.uint32)
    best, _ = lax.scan(attempt, jnp.full(shape, ~mask), (numbers, *tables))
    return [materialize(table.at[best & mask].get(mode="promise_in_bounds")) for table in tables]


def _error(x: Array, w: Array, levels: Levels, scale: Array, offset: Array | None = None) -> Array:
    """The error of rounding to `scale * level - offset`."""
    inverse = materialize(ratio(1, scale))
    shifted = (lambda v: v) if offset is None else (lambda v: v + offset)
    q = levels.unrolled(x, lambda v: shifted(v) * inverse)
    misses = (shifted(v) - scale * level for v, level in zip(x, q, strict=True))
    return dot(w, map(lax.square, misses))


def _best_scale(x: Array, w: Array, levels: Levels, reaches: np.ndarray) -> Array:
    """The best scale. Each trial maps the weight of largest magnitude to one of `reaches`."""
    unit, energy = ratio(1, peak(x)), total(w * x * x)

    def solve(reach: Array) -> tuple[Array, Array]:
        """The least-squares scale for the levels `q` that this trial rounds to, and its error."""
        inverse = reach * unit
        q = levels.unrolled(x, lambda v: v * inverse)
        wq = list(map(lax.mul, w, q))
        xq = dot(wq, x)
        scale = xq / (dot(wq, q) + TINY)
        return scale, energy - scale * xq

    return solve(*_argmin(lambda reach: solve(reach)[1], unit.shape, reaches))[0]


def _best_affine(x: Array, w: Array, levels: Uniform, rounds: np.ndarray) -> tuple[Array, Array]:
    """The best scale, and offset of at least zero.

    `rounds` is `[round, 2, trial]`: how many steps each trial moves the lowest and the highest
    level. The first round starts from the sub-block's range, and the others from the best so far.
    """
    # Sums are taken about the weighted mean. Otherwise, where one error weight dominates, they
    # would cancel and leave only float32's rounding noise.
    w = materialize(w * materialize(1 / total(w))[None])
    mean = materialize(dot(w, x))
    offset = jnp.maximum(largest(-x), 0)
    span = (largest(x) + offset) / levels.high, offset
    x = materialize(x - mean[None])
    variance = total(w * x * x)

    def sums(inverse: Array, offset: Array, down: Array, up: Array) -> tuple[Array, ...]:
        """Round to levels `q`, counted from the mean's level, `centre`, which is returned first.

        The weighted sums of `q`, `q * q` and `q * x` follow it.
        """
        inverse *= 1 + (down + up) / levels.high
        origin = (mean + offset) * inverse - down
        centre = levels.nearest(origin)
        origin, low, high = origin - centre, -centre, levels.high - centre
        q = [_round_to_even(lax.clamp(low, v * inverse + origin, high)) for v in x]
        wq = list(map(lax.mul, w, q))
        return centre, total(wq), dot(wq, q), dot(wq, x)

    def moments(centre: Array, q1: Array, q2: Array, xq: Array) -> tuple[Array, Array, Array]:
        """The levels' mean and variance, and their covariance with the weights."""
        return centre + q1, q2 - q1 * q1 + _LEAST_VARIANCE, xq

    def improve(fit: tuple[Array, Array], moves: Array) -> tuple[tuple[Array, Array], None]:
        """One round of trials around `fit`, a scale and an offset."""
        start = materialize(ratio(1, fit[0])), fit[1]

        def error(*move: Array) -> Array:
            # One division, at the end: XLA splits a loop at any quotient that is used twice.
            # `deficit` is nonzero where the best offset is negative and must be raised to zero.
            level, spread, cov = moments(*sums(*start, *move))
            power, deficit = spread + level * level, jnp.minimum(cov * level - mean * spread, 0)
            return variance - (cov * cov * power - deficit * deficit) / (spread * power)

        best = _argmin(error, mean.shape, *moves)
        level, spread, cov = moments(*map(materialize, sums(*start, *best)))
        offset = cov / spread * level - mean
        through_zero = (cov + mean * level) / (spread + level * level)
        return (jnp.where(offset < 0, through_zero, cov / spread), jnp.maximum(offset, 0)), None

    return lax.scan(improve, span, jnp.asarray(rounds, jnp.float32))[0]
