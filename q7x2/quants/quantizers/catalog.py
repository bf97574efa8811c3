"""The table of quantizers: for each format, its method, its weighting of errors and its range.

The numbers that steer each search are tuned for low error in few trials.
`python -m benchmarks.quantizers` measures both against ggml.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import Array

from q7x2.errors import UnsupportedError
from q7x2.quants.format import Format
from q7x2.quants.formats import ggml
from q7x2.quants.quantizers import rules
from q7x2.quants.quantizers.base import HALF_MAX, Bits, Search, materialize, total
from q7x2.quants.quantizers.lattice import Lattice, Points
from q7x2.quants.quantizers.scalar import Affine, Codebook, Symmetric, Uniform

# Gives the weight of each squared error, from the values `x` and the mean square of their row.
# Most give large values more weight, as ggml's do. Below, "power" is a mean square: the block's,
# unless it says the row's. Adding it keeps small values from getting no weight at all.
Weighting = Callable[[Array, Array], Array]


@dataclass(frozen=True, eq=False)
class Quantizer:
    """How one format is written.

    Attributes:
        limit: The largest magnitude that the format can hold.
        rule: A fixed formula, used where the weighting that applies is None.
        search: A search for the least weighted error, used otherwise.
        plain: The weighting without an importance matrix.
        informed: The weighting with one. It is multiplied by the importance.
    """

    format: Format
    limit: float
    rule: Callable[[Array], Bits] | None = None
    search: Search | None = None
    plain: Weighting | None = None
    informed: Weighting | None = None


def _block_power(x: Array) -> Array:
    """The mean square of each block."""
    return materialize(total(materialize(total(x * x))))[None, None] / (x.shape[0] * x.shape[1])


def _uniform(x: Array, row_power: Array) -> Array:
    return jnp.ones_like(x)


def _magnitude_plus_rms(x: Array, row_power: Array) -> Array:
    return materialize(jnp.sqrt(total(x * x) / len(x)))[None] + jnp.abs(x)


def _square_plus_power(floor: float) -> Weighting:
    return lambda x, row_power: floor * _block_power(x) + x * x


def _root_with_row_power(x: Array, row_power: Array) -> Array:
    return jnp.sqrt(row_power + x * x)


def _root_with_power(floor: float) -> Weighting:
    return lambda x, row_power: jnp.sqrt(floor * _block_power(x) + x * x)


def _reaches(*spans: tuple[float, float, int]) -> np.ndarray:
    """Trials for `Symmetric`: the levels to map a sub-block's peak to, as (first, last, count)."""
    return np.concatenate([np.linspace(*span) for span in spans])


def _rounds(count: int, *spans: tuple[float, float]) -> np.ndarray:
    """Trials for `Affine`: a round of `count` for each span, `[round, 2, count]`.

    A trial shifts the lowest and the highest level by two amounts within the span. The first
    shifts neither, and the rest cover the square of pairs evenly, as a golden-ratio sequence.
    """
    steps = np.arange(count - 1)
    square = np.stack([(steps + 0.5) / (count - 1), (0.5 + steps * (5**0.5 - 1) / 2) % 1])
    rounds = np.stack([low + (high - low) * square for low, high in spans])
    return np.pad(rounds, [(0, 0), (0, 0), (1, 0)])  # adds the first trial


def _centred(half: int) -> Uniform:
    """The levels from `-half` to `half - 1`, stored as codes from 0."""
    return Uniform(-half, half - 1, half)


def _legacy(search: Search, top: int, rule: Callable[[Array], Bits]) -> Quantizer:
    """A format that follows ggml's rule, and searches only when it has an importance matrix.

    Its range is `top` times the largest float16 scale.
    """
    return Quantizer(search.format, HALF_MAX * top, rule, search, informed=_root_with_row_power)


def _searched(search: Search, top: float, plain: Weighting, informed: Weighting) -> Quantizer:
    """A format that always searches. Its range is `top` times the largest float16 scale."""
    return Quantizer(search.format, HALF_MAX * top, None, search, plain, informed)


_ROOT_1, _ROOT_2 = _root_with_power(1), _root_with_power(2)
_IQ4 = Codebook(ggml.IQ4_LEVELS)
_IQ4_REACHES = _reaches((-145, -100, 12), (95, 130, 8))

# Each takes a format, the levels of its weights, the trials, and any levels of its integer scales.
_Q4_0 = Symmetric(ggml.Q4_0, _centred(8), _reaches((-9.2, -6.6, 20), (6.6, 7.6, 4)))
_Q5_0 = Symmetric(ggml.Q5_0, _centred(16), _reaches((-17, -13.5, 24)))
_Q8_0 = Symmetric(ggml.Q8_0, Uniform(-127, 127), _reaches((124, 127, 4)))
_Q4_1 = Affine(ggml.Q4_1, Uniform(0, 15), _rounds(16, (-0.9, 0.9), (-0.4, 0.4)))
_Q5_1 = Affine(ggml.Q5_1, Uniform(0, 31), _rounds(16, (-1.2, 0.8), (-0.4, 0.4)))
_Q2_K = Affine(ggml.Q2_K, Uniform(0, 3), _rounds(12, (-0.4, 0.9), (-0.3, 0.3)), Uniform(0, 15))
_Q3_K = Symmetric(ggml.Q3_K, _centred(4), _reaches((-5, -3, 14), (2.6, 3.6, 4)), _centred(32))
_Q4_K = Affine(ggml.Q4_K, Uniform(0, 15), _rounds(14, (-0.7, 0.7)), Uniform(0, 63))
_Q5_K = Affine(ggml.Q5_K, Uniform(0, 31), _rounds(24, (-1.0, 0.6)), Uniform(0, 63))
_Q6_K = Symmetric(ggml.Q6_K, _centred(32), _reaches((-32.5, -28, 16)), Uniform(-128, 127))
_IQ4_NL = Symmetric(ggml.IQ4_NL, _IQ4, _IQ4_REACHES)
_IQ4_XS = Symmetric(ggml.IQ4_XS, _IQ4, _IQ4_REACHES, _centred(32))

_IQ1_POINTS = Points("IQ1_S", 32)
_IQ1_S = Lattice(ggml.IQ1_S, _IQ1_POINTS, window=3, reach=0.45, gain=1.125)
_IQ1_M = Lattice(ggml.IQ1_M, _IQ1_POINTS, window=3, reach=0.45, gain=1.1125)
# ggml searches IQ2 with levels that are 5% smaller than those it decodes, which acts as a gain.
_IQ2_XXS = Lattice(ggml.IQ2_XXS, Points("IQ2_XXS", 32), window=5, reach=0.85, gain=1.05)
_IQ2_XS = Lattice(ggml.IQ2_XS, Points("IQ2_XS", 32), window=5, reach=0.85, gain=1.05)
_IQ2_S = Lattice(ggml.IQ2_S, Points("IQ2_S", 16), window=5, reach=0.85, gain=1.04)
_IQ3_XXS = Lattice(ggml.IQ3_XXS, Points("IQ3_XXS", 16), window=8, reach=1.0, gain=1.0125)
_IQ3_S = Lattice(ggml.IQ3_S, Points("IQ3_S", 16), window=8, reach=1.0, gain=1.033)

# The number after a search is the format's range, in units of its float16 scale.
QUANTIZERS = {
    quantizer.format.name: quantizer
    for quantizer in (
        _legacy(_Q4_0, 8, partial(rules.centred, zero=8)),
        _legacy(_Q5_0, 16, partial(rules.centred, zero=16)),
        _legacy(_Q4_1, 1, partial(rules.spanning, top=15)),
        _legacy(_Q5_1, 1, partial(rules.spanning, top=31)),
        Quantizer(ggml.Q8_0, HALF_MAX * 127, rules.q8_0, _Q8_0),  # only feedback searches it
        Quantizer(ggml.Q1_0, HALF_MAX, rules.q1_0),
        Quantizer(ggml.Q2_0, HALF_MAX, rules.tq2_0),  # the same rule, in smaller blocks
        Quantizer(ggml.TQ1_0, HALF_MAX, rules.tq1_0),
        Quantizer(ggml.TQ2_0, HALF_MAX, rules.tq2_0),
        Quantizer(ggml.MXFP4, float(np.finfo(np.float32).max), rules.mxfp4),
        Quantizer(ggml.NVFP4, 448 * 6, rules.nvfp4),
        _searched(_Q2_K, 15, _magnitude_plus_rms, _ROOT_1),
        _searched(_Q3_K, 32 * 4, _square_plus_power(0.5), _ROOT_2),
        _searched(_Q4_K, 63, _magnitude_plus_rms, _ROOT_2),
        _searched(_Q5_K, 63, _magnitude_plus_rms, _ROOT_2),
        _searched(_Q6_K, 128 * 32, _square_plus_power(0.5), _uniform),
        _searched(_IQ4_NL, 127, _square_plus_power(0.5), _ROOT_2),
        _searched(_IQ4_XS, 32 * 127, _square_plus_power(0.5), _ROOT_2),
        _searched(_IQ1_S, 15, _ROOT_2, _ROOT_2),
        _searched(_IQ1_M, 15, _ROOT_2, _ROOT_2),
        _searched(_IQ2_XXS, 31 * 43 / 8, _ROOT_1, _ROOT_1),
        _searched(_IQ2_XS, 31 * 43 / 8, _ROOT_1, _ROOT_1),
        _searched(_IQ2_S, 31 * 43 / 8, _square_plus_power(1), _ROOT_2),
        _searched(_IQ3_XXS, 31 * 62 / 4, _square_plus_power(0.25), _ROOT_2),
        _searched(_IQ3_S, 31 * 15, _square_plus_power(0.25), _ROOT_2),
    )
}


def uses_importance(format: str) -> bool:
    """Whether an imatrix changes how this format is rounded. Floats and fixed rules ignore it."""
    return format in QUANTIZERS and QUANTIZERS[format].informed is not None


def get_quantizer(format: Format) -> Quantizer:
    if format.name not in QUANTIZERS:
        choices = ", ".join(["F32", "F16", "BF16", *QUANTIZERS])
        raise UnsupportedError(
            f"Weights cannot be encoded as {format.name}. Choose from {choices}."
        )
    return QUANTIZERS[format.name]
