"""GGUF's 1- to 3-bit formats, whose indices pick four or eight weights at once from a grid."""

from functools import cache, partial

import gguf
import jax.numpy as jnp
import numpy as np
from jax import Array

from q7x2.quants.bits import Table, stream
from q7x2.quants.format import Fields, Format, Formula, half, number
from q7x2.quants.formats.scalar import f16


@cache
def grid(name: str) -> np.ndarray:
    """A format's codebook, int8 `[points, 4 or 8]`."""
    codec = getattr(gguf.quants, name)
    codec.init_grid()
    return codec.grid.reshape(codec.grid_shape).astype(np.int8)


def _grid_value(name: str, f: Fields) -> Array:
    """Look-ups cost more than all the rest, so one word holds a whole point."""
    points = grid(name)
    if points.shape[1] == 4:
        return number(_digit(points, 8, f))
    # Points of eight have three levels. A digit says where its level lies in one constant.
    levels, ranks = np.unique(points, return_inverse=True)
    lowest = min(int(levels[0]), 0)
    packed = sum(int(level - lowest) << 6 * rank for rank, level in enumerate(levels))
    value = number(np.uint32(packed) >> _digit(6 * ranks.reshape(points.shape), 4, f) & 63)
    return value + lowest if lowest else value


def _digit(table: np.ndarray, bits: int, f: Fields) -> Array:
    """A weight's entry in the row of `table` that its index picks. A row fills 32 bits."""
    shifts = np.arange(0, 32, bits, dtype=np.uint32)
    words = (table.astype(np.uint32) << shifts).sum(1, dtype=np.uint32)
    word = jnp.asarray(words).at[f.index].get(mode="promise_in_bounds")
    return word >> shifts[f.position % len(shifts)] & np.uint32(2**bits - 1)


def iq1_shift(f: Fields) -> Array:
    return 0.125 - 0.25 * number(f.shift)


def _shifted_point(f: Fields) -> Array:
    return _grid_value("IQ1_S", f) + iq1_shift(f)


def _odd_scale(unit: float) -> tuple[Formula]:
    return (lambda f: half(f.d) * (unit * (2 * number(f.scales) + 1)),)


def _within(words: Table, count: int, width: int) -> Table:
    """`count` elements from the low bits of each of `words`."""
    return words[:, : count * width].reshape(-1, width)


_XXS_POINTS, _XXS_EXTRAS = stream(2, 8, 32, step=64), stream(6, 8, 32, step=64)
IQ2_XXS = Format(
    "IQ2_XXS",
    256,
    {
        "d": f16(0),
        "index": _within(_XXS_POINTS, 4, 8),
        "signs": _within(_XXS_EXTRAS, 4, 7),
        "scales": _XXS_EXTRAS[:, 28:],
    },
    _odd_scale(1 / 8),
    level=partial(_grid_value, "IQ2_XXS"),
)
IQ2_XS = Format(
    "IQ2_XS",
    256,
    {
        "d": f16(0),
        "index": stream(2, 32, 9, step=16),
        "signs": stream(2, 32, 7, bit=9, step=16),
        "scales": stream(66, 16, 4),
    },
    _odd_scale(1 / 8),
    level=partial(_grid_value, "IQ2_XS"),
    sub_block=16,
)
IQ2_S = Format(
    "IQ2_S",
    256,
    {
        "d": f16(0),
        "index": np.hstack([stream(2, 32, 8), stream(66, 32, 2)]),
        "signs": stream(34, 32, 8),
        "scales": stream(74, 16, 4),
    },
    _odd_scale(1 / 8),
    level=partial(_grid_value, "IQ2_S"),
    sub_block=16,
)
IQ3_XXS = Format(
    "IQ3_XXS",
    256,
    {
        "d": f16(0),
        "index": stream(2, 64, 8),
        "signs": _within(stream(66, 8, 32), 4, 7),
        "scales": stream(66, 8, 32)[:, 28:],
    },
    _odd_scale(1 / 4),
    level=partial(_grid_value, "IQ3_XXS"),
)
IQ3_S = Format(
    "IQ3_S",
    256,
    {
        "d": f16(0),
        "index": np.hstack([stream(2, 64, 8), stream(66, 64, 1)]),
        "signs": stream(74, 32, 8),
        "scales": stream(106, 8, 4),
    },
    _odd_scale(1),
    level=partial(_grid_value, "IQ3_S"),
)

_S_EXTRAS = stream(34, 8, 16)
IQ1_S = Format(
    "IQ1_S",
    256,
    {
        "d": f16(0),
        "index": np.hstack([stream(2, 32, 8), _within(_S_EXTRAS, 4, 3)]),
        "scales": _S_EXTRAS[:, 12:15],
        "shift": _S_EXTRAS[:, 15:],
    },
    _odd_scale(1),
    level=_shifted_point,
)

_M_EXTRAS, _M_SCALES = stream(32, 32, 4), stream(48, 4, 16)
IQ1_M = Format(
    "IQ1_M",
    256,
    {
        "index": np.hstack([stream(0, 32, 8), _M_EXTRAS[:, :3]]),
        "shift": _M_EXTRAS[:, 3:],
        "scales": _within(_M_SCALES, 4, 3),
        "d": _M_SCALES[:, 12:].reshape(1, 16),
    },
    _odd_scale(1),
    level=_shifted_point,
    sub_block=16,
)

FORMATS = (IQ1_S, IQ1_M, IQ2_XXS, IQ2_XS, IQ2_S, IQ3_XXS, IQ3_S)
