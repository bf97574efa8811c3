"""The search for IQ1, IQ2 and IQ3, which round four or eight weights together to a grid point.

A sub-block's scale is a small odd integer times the block's float16 `d`. Each sub-block tries the
integers near an estimate of its scale. A least-squares fit to its best points gives the next
estimate, and the largest estimate in the block sets `d`.
"""

from dataclasses import dataclass
from functools import cached_property, reduce
from itertools import pairwise
from operator import xor
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from q7x2.quants.format import half, negated, number, single
from q7x2.quants.formats.ggml import grid
from q7x2.quants.quantizers.base import (
    TINY,
    Bits,
    Search,
    bits_of,
    half_bits,
    integer,
    join,
    largest,
    materialize,
    ratio,
    scale_and_offset,
    total,
)

SHIFT = 0.125  # IQ1 moves its points up or down by this much
# For each round, the largest scale that `d` allows, as a multiple of the largest estimate. The
# first estimates are rough, so the first round leaves room above them.
HEADROOMS = (1.1, 1.0)
FEEDBACK_HEADROOMS = (1.05,)  # feedback then moves the weights, so a second round gains under 1%
# How fast the gain rises with the share of the weights' energy that a fit misses. An exact fit has
# not made the weights smaller, so it gets no gain.
GAIN_SLOPE = 4


@dataclass(frozen=True, eq=False)
class Points:
    """Finds the point of a grid that is nearest to a group of weights, by weighted squared error.

    Scoring every point would be slow. So each coordinate is first rounded alone, which picks a
    cell. A table lists the points nearest to each cell, and only those are scored.
    """

    name: str  # of the grid
    neighbours: int  # how many points are scored for each cell

    @property
    def width(self) -> int:
        """The coordinates of a point: 4 or 8."""
        return grid(self.name).shape[1]

    def nearest(self, t: Array, w: Array) -> tuple[Array, Array]:
        """For each group of targets `t`, the nearest point's index and its error, `[group, ...]`.

        `t` is `[position, ...]`, in the grid's units, and `w` weighs its squared errors.
        """
        t, w = (
            materialize(v.reshape(-1, self.width, *v.shape[1:]).swapaxes(0, 1))
            for v in (t, jnp.broadcast_to(w, t.shape))
        )
        levels = self._levels
        digits = total(integer(t > (low + high) / 2) for low, high in pairwise(levels))
        places = (digit * len(levels) ** i for i, digit in enumerate(digits))
        cell = materialize(total(places)).ravel()

        indices, words = self._tables
        near = _look_up(words, cell).astype(jnp.uint32)
        columns = zip(t.reshape(self.width, -1, 1), w.reshape(self.width, -1, 1), strict=True)
        errors = total(
            weight * jnp.square(value - self._coordinate(near, position))
            for position, (value, weight) in enumerate(columns)
        )
        # The candidate's rank replaces its error's lowest bits, so `min` also gives the argmin.
        mask = np.uint32(2 ** (self.neighbours - 1).bit_length() - 1)
        ranks = jnp.arange(self.neighbours, dtype=jnp.uint32)[None]
        best = materialize(lax.optimization_barrier(bits_of(errors) & ~mask | ranks).min(1))
        index = _look_up(indices.ravel(), cell * self.neighbours + (best & mask))
        return materialize(integer(index)).reshape(t.shape[1:]), single(best).reshape(t.shape[1:])

    def levels(self, index: Array) -> Array:
        """The coordinates `[position, ...]` of the points with indices `[group, ...]`."""
        points = jnp.moveaxis(materialize(_look_up(grid(self.name), index)), -1, 1)
        return materialize(points.astype(jnp.float32)).reshape(-1, *index.shape[1:])

    def _coordinate(self, words: Array, position: int) -> Array:
        """One coordinate of the points that `_tables` packed into `words`.

        It is computed, not looked up: a grid's levels are evenly spaced, except that the last may
        lie further out.
        """
        bits, levels = 16 // self.width, self._levels
        digit = number(words >> bits * position & 2**bits - 1)
        step, last = levels[1] - levels[0], levels[-1] - levels[-2]
        even = levels[0] + step * digit
        if last == step:
            return even
        return largest([even, levels[-1] - last * (len(levels) - 1) + last * digit])

    @cached_property
    def _levels(self) -> np.ndarray:
        return np.unique(grid(self.name)).astype(np.float32)

    @cached_property
    def _tables(self) -> tuple[np.ndarray, np.ndarray]:
        """Each cell's nearest points, `[cell, rank]`: as indices, and as packed coordinates.

        A point's coordinates are packed into 16 bits, so that the table fits the CPU's cache.
        """
        points, levels = grid(self.name).astype(np.float32), self._levels
        cells = levels[np.indices([len(levels)] * self.width).reshape(self.width, -1)[::-1].T]
        distances = ((points * points).sum(1) - 2 * cells @ points.T).astype(np.int32)
        keys = distances * len(points) + np.arange(len(points), dtype=np.int32)  # no ties
        keys.partition(self.neighbours)
        indices = np.sort(keys[:, : self.neighbours]) % len(points)
        words = (np.searchsorted(levels, points) << np.arange(0, 16, 16 // self.width)).sum(1)
        return indices.astype(np.int16), words[indices].astype(np.uint16)


def _shift(bit: Array) -> Array:
    return SHIFT - 2 * SHIFT * number(bit)


def _look_up(table: np.ndarray, index: Array) -> Array:
    return jnp.asarray(table).at[index].get(mode="promise_in_bounds")


@dataclass(frozen=True, eq=False)
class Lattice(Search):
    """A search over the points of a grid.

    Attributes:
        window: How many sub-block scales to try in each round.
        reach: The first estimate puts the grid's top level at this share of the sub-block's
            largest magnitude, or higher.
        gain: The most by which the final scale is raised. A least-squares fit makes weights
            smaller on average, which hurts a model more than the squared error suggests.
    """

    points: Points
    window: int
    reach: float
    gain: float

    group = 8

    def __call__(self, x: Array, w: Array) -> Bits:
        signs, target = self._split_signs(x, w)
        d, choice, (xq, qq) = self._search(target, w, HEADROOMS)
        scale, _ = scale_and_offset({"d": d, **choice}, self.format)
        explained = total(scale * xq)
        correction = ratio(explained, total(scale * scale * qq))
        missed = 1 - ratio(correction * explained, total(materialize(total(w * x * x))))
        correction *= jnp.clip(1 + GAIN_SLOPE * missed, 1, self.gain)
        fields = {name: join(bits) for name, bits in {**choice, **signs}.items() if bits.ndim > 2}
        return {**choice, **fields, "d": half_bits(half(d) * correction[None])}

    def fit(self, x: Array, w: Array) -> Bits:
        d, choice, _ = self._search(self._split_signs(x, w)[1], w, FEEDBACK_HEADROOMS)
        shift = {"shift": join(choice["shift"])} if self._shares_shift else {}
        return {"d": d, "scales": choice["scales"], **shift}

    def grid(self, header: Bits) -> tuple[Array, Array]:
        scale, offset = super().grid(header)
        return scale, -scale * _shift(header["shift"]) if self._shares_shift else offset

    def round(self, x: Array, w: Array, scale: Array, offset: Array) -> tuple[Bits, Array]:
        if self._shares_shift:
            index, _ = self.points.nearest((x + offset) * ratio(1, scale), w)
            return {"index": index}, self.points.levels(index) * scale - offset
        signs, target = self._split_signs(x, w)
        _, fields = self._nearest(target * ratio(1, scale), w)
        negative = (bits_of(x) ^ bits_of(target)) >> 31
        return fields | signs, negated(self._levels(fields) * scale, negative)

    @property
    def _shares_shift(self) -> bool:
        """Whether a whole sub-block has one shift, which is then chosen with its scale."""
        return "shift" in self.format.fields and self.format.span("shift") > self.group

    def _levels(self, fields: Bits) -> Array:
        """The points that `fields` name, after any shift."""
        q = self.points.levels(fields["index"])
        if "shift" not in fields:
            return q
        shift = _shift(fields["shift"])
        return materialize(q + jnp.repeat(shift, len(q) // len(shift), axis=0))

    def _search(
        self, x: Array, w: Array, headrooms: tuple[float, ...]
    ) -> tuple[Array, Bits, tuple[Array, Array]]:
        """`d`, the sub-blocks' fields, and their sums of `w * x * level` and `w * level**2`."""
        count = 2 ** self.format.fields["scales"].shape[1]
        one = SimpleNamespace(d=half_bits(jnp.ones(())), scales=jnp.uint32(0))
        smallest = self.format.scales[0](one)  # the other scales are its odd multiples

        def refine(estimate: Array, headroom: Array) -> tuple[Array, tuple]:
            """One round: from each sub-block's estimated scale to a better one, and its fields."""
            top = materialize(largest(estimate))[None] * headroom
            d = half_bits(top / (smallest * (2 * count - 1)))
            first = jnp.round((estimate * ratio(1, smallest * half(d)) - self.window) / 2)
            choice = self._choose(x, w, d, integer(jnp.clip(first, 0, count - self.window)))
            q = self._levels(choice)
            xq, qq = materialize(total(w * q * x)), materialize(total(w * q * q))
            return jnp.maximum(xq / (qq + TINY), 0), (d, choice, (xq, qq))

        levels = grid(self.points.name).astype(np.float32)
        by_power = jnp.sqrt(total(x * x) / (len(x) * np.mean(levels * levels)))
        by_peak = largest(jnp.abs(x)) * (self.reach / levels.max())
        _, rounds = lax.scan(refine, jnp.maximum(by_power, by_peak), jnp.array(headrooms))
        return jax.tree.map(lambda results: results[-1], rounds)

    def _choose(self, x: Array, w: Array, d: Array, first: Array) -> Bits:
        """Each sub-block's best fields, among `window` sub-scales from `first`."""

        def attempt(step: Array) -> tuple[Array, Bits]:
            scale, _ = scale_and_offset({"d": d, "scales": first + step}, self.format)
            errors, fields = self._nearest(x * materialize(ratio(1, scale))[None], w)
            return total(errors) * scale * scale, {**fields, "scales": first + step}

        errors, fields = lax.map(attempt, jnp.arange(self.window, dtype=jnp.uint32))
        best = materialize(jnp.argmin(errors, axis=0))
        return {
            name: lax.select_n(jnp.broadcast_to(best, bits.shape[1:]), *bits)
            for name, bits in fields.items()
        }

    def _nearest(self, t: Array, w: Array) -> tuple[Array, Bits]:
        """Each group's error, and the fields that name its point."""
        if "shift" not in self.format.fields:
            index, errors = self.points.nearest(t, w)
            return errors, {"index": index}
        index, errors = lax.map(lambda s: self.points.nearest(t - s, w), jnp.array([SHIFT, -SHIFT]))
        sharing = self.format.span("shift") // 8
        up, down = errors.reshape(2, -1, sharing, *t.shape[1:]).sum(2)
        lowered = jnp.repeat(down < up, sharing, axis=0)
        fields = {"index": jnp.where(lowered, index[1], index[0]), "shift": integer(down < up)}
        return jnp.minimum(up, down), fields

    def _split_signs(self, x: Array, w: Array) -> tuple[Bits, Array]:
        """The sign fields, and `x` with those signs removed, since the grids hold magnitudes."""
        if "signs" not in self.format.fields:
            return {}, x
        eights, w = (v.reshape(-1, 8, *v.shape[1:]) for v in (x, w))
        place = np.arange(8, dtype=np.uint32).reshape(1, 8, *[1] * (x.ndim - 1))
        negative = integer(eights < 0)
        if self.format.has_parity:
            # Only seven signs are stored, and the eighth makes the count of minus signs even.
            # Where it is odd, the weight whose error matters least gets the wrong sign.
            # Its place replaces the cost's lowest three bits, so that `min` finds the place too.
            cost = bits_of(w * jnp.abs(eights)) & ~np.uint32(7) | place
            cheapest = materialize(reduce(lax.min, cost.swapaxes(0, 1)))[:, None] & 7
            odd = materialize(reduce(xor, negative.swapaxes(0, 1)))[:, None]
            negative ^= odd & integer(place == cheapest)
        signs = total((negative << place).swapaxes(0, 1))
        return {"signs": signs}, materialize(negated(eights, negative)).reshape(x.shape)
