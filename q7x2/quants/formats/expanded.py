"""Wider forms of the formats that need a look-up, for the fast path on a CPU.

XLA has no vector instruction for a small table, so these store each weight's own level. They hold
the same values exactly, in under 1.4 times the bytes, and exist only in memory.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from q7x2.quants.bits import stream
from q7x2.quants.format import Fields, Format, number
from q7x2.quants.formats import ggml

POINT = 8  # weights that share a fraction, or a byte of signs
FRACTION_BITS = 13  # the fewest that tell 3^8 fractions apart


class Expansion(NamedTuple):
    """`encode` maps the source's levels, `[..., weights, lanes]`, to the fields that it lacks."""

    format: Format
    encode: Callable[[Array], dict[str, Array]]


def _with_fields(source: Format, new: dict[str, tuple[int, int]], **changes: Any) -> Format:
    """`source`, with fields of these counts and widths in place of those that give its levels."""
    kept = source.fields.keys() - {"codes", "index", "signs"}
    shapes = new | {name: source.fields[name].shape for name in sorted(kept)}
    fields, start = {}, 0
    for name, (count, width) in shapes.items():
        fields[name] = stream(0, count, width, bit=start)
        start += count * width
    return replace(source, name=f"{source.name}_EXPANDED", fields=fields, **changes)


def _uniform(source: Format, bits: int, step: int, zero: float) -> Expansion:
    """For levels that are all among `step * (code - zero)`. The integer product takes these."""
    scales = source.scales if step == 1 else (lambda f: np.float32(step), *source.scales)
    format = _with_fields(
        source, {"codes": (source.block_size, bits)}, level=None, zero=zero, scales=scales
    )
    return Expansion(format, lambda levels: {"codes": levels / step + zero})


def _by_point(values: Array, weights: np.ndarray) -> Array:
    """Each point's weighted sum: `[..., weights, lanes] -> [..., points, lanes]`."""
    values = values.astype(jnp.uint32)
    parts = [values[..., i::POINT, :] * np.uint32(weight) for i, weight in enumerate(weights)]
    return sum(parts[1:], parts[0])


def _fractions(trits: Array) -> Array:
    """A point's base-3 digits as one fraction between -1/2 and 1/2, in two's complement.

    It is rounded up, so that no digit changes.
    """
    whole = _by_point(trits, 3 ** np.arange(POINT)[::-1])
    return ((whole << FRACTION_BITS) + 3**POINT - 1) // 3**POINT ^ 1 << FRACTION_BITS - 1


def _by_trit(f: Fields, low: float, middle: float, high: float) -> Array:
    """One of three values. Multiplying by 3 drops a digit, and the next is the third it lies in."""
    factor = np.uint32(3 ** (f.position % POINT) << 32 - FRACTION_BITS & 0xFFFFFFFF)
    fraction, sixth = lax.bitcast_convert_type(f.trits * factor, jnp.int32), 2**32 // 6
    rest = jnp.where(fraction > sixth, np.float32(high), np.float32(middle))
    return jnp.where(fraction < -sixth, np.float32(low), rest)


def _signs(levels: Array) -> Array:
    return _by_point(levels < 0, 2 ** np.arange(POINT))


def _iq3_xxs() -> Expansion:
    def level(f: Fields) -> Array:
        """4, 12, ..., 52 and then 62. As in the file, the eighth sign follows from the others."""
        return jnp.where(f.ranks == 7, np.float32(62), 8 * number(f.ranks) + 4)

    format = _with_fields(ggml.IQ3_XXS, {"ranks": (256, 3), "signs": (32, 7)}, level=level)
    return Expansion(format, lambda x: {"ranks": jnp.abs(x) // 8, "signs": _signs(x)})


def _iq2(source: Format) -> Expansion:
    def level(f: Fields) -> Array:
        return _by_trit(f, 8, 25, 43)

    def encode(levels: Array) -> dict[str, Array]:
        return {"trits": _fractions(jnp.abs(levels) // 17), "signs": _signs(levels)}

    fields = {"signs": (32, POINT), "trits": (32, FRACTION_BITS)}
    return Expansion(_with_fields(source, fields, level=level), encode)


def _iq1(source: Format) -> Expansion:
    def level(f: Fields) -> Array:
        return _by_trit(f, -1, 0, 1) + ggml.iq1_shift(f)

    format = _with_fields(source, {"trits": (32, FRACTION_BITS)}, level=level)
    return Expansion(format, lambda levels: {"trits": _fractions(jnp.round(levels) + 1)})


# By the name of the format that each stands in for.
EXPANSIONS = {
    "MXFP4": _uniform(ggml.MXFP4, bits=5, step=1, zero=16),
    "NVFP4": _uniform(ggml.NVFP4, bits=5, step=1, zero=16),
    "IQ3_S": _uniform(ggml.IQ3_S, bits=4, step=2, zero=7.5),
    "IQ3_XXS": _iq3_xxs(),
    **{format.name: _iq2(format) for format in (ggml.IQ2_XXS, ggml.IQ2_XS, ggml.IQ2_S)},
    **{format.name: _iq1(format) for format in (ggml.IQ1_S, ggml.IQ1_M)},
}
