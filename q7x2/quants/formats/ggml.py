"""GGUF's formats, as ggml defines them."""

from functools import cache, partial
from typing import Any

import gguf
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from q7x2.quants.bits import Table, stream, striped
from q7x2.quants.format import (
    Fields,
    Format,
    Formula,
    bfloat,
    half,
    negated,
    number,
    signed,
    signed_as,
    single,
)


def f16(byte: int) -> Table:
    return stream(byte, 1, 16)


def block_scale(f: Fields) -> Array:
    return half(f.d)


def _super_block(name: str, fields: dict[str, Table], scale: Formula, **options: Any) -> Format:
    """A format of 256 weights, with a sub-block for each element of the field `scales`."""
    return Format(name, 256, fields, (scale,), sub_block=256 // len(fields["scales"]), **options)


def _nibbles(byte: int) -> Table:
    """A block's 32 codes of four bits: the low nibbles of 16 bytes, then the high ones."""
    return striped(byte, 32, 4, stripe=16)


# Evenly spaced levels: the legacy types, K-quants, ternary and binary.


def _legacy_offset(f: Fields) -> Array:
    return -half(f.m)


def _k_scale(f: Fields) -> Array:
    return half(f.d) * number(f.scales)


def _centred_k_scale(f: Fields) -> Array:
    return half(f.d) * (number(f.scales) - 32)


def _k_offset(f: Fields) -> Array:
    return half(f.dmin) * number(f.mins)


def _five_bits(byte: int) -> Table:
    return np.hstack([_nibbles(byte + 4), stream(byte, 32, 1)])


def _six_bit_scales(half_index: int) -> Table:
    """Q4_K's scales (0) or mins (1). The last four borrow the top bits of the first four."""
    byte = 4 + 4 * half_index
    low, high = stream(12, 4, 4, bit=4 * half_index, step=8), stream(byte, 4, 2, bit=6, step=8)
    return np.vstack([stream(byte, 4, 6, step=8), np.hstack([low, high])])


_D_AND_M = {"d": f16(0), "m": f16(2)}
_K_HEADER = {"d": f16(0), "dmin": f16(2), "scales": _six_bit_scales(0), "mins": _six_bit_scales(1)}

Q4_0 = Format("Q4_0", 32, {"d": f16(0), "codes": _nibbles(2)}, (block_scale,), zero=8)
Q5_0 = Format("Q5_0", 32, {"d": f16(0), "codes": _five_bits(2)}, (block_scale,), zero=16)
Q8_0 = Format("Q8_0", 32, {"d": f16(0), "codes": stream(2, 32, 8)}, (block_scale,), signed=True)
Q2_0 = Format("Q2_0", 64, {"d": f16(0), "codes": stream(2, 64, 2)}, (block_scale,), zero=1)
Q1_0 = Format(
    "Q1_0",
    128,
    {"d": f16(0), "codes": stream(2, 128, 1)},
    (lambda f: 2 * half(f.d),),
    offset=block_scale,
)
Q4_1 = Format("Q4_1", 32, {**_D_AND_M, "codes": _nibbles(4)}, (block_scale,), _legacy_offset)
Q5_1 = Format("Q5_1", 32, {**_D_AND_M, "codes": _five_bits(4)}, (block_scale,), _legacy_offset)

_Q2_K_FIELDS = {
    "scales": stream(0, 16, 4, step=8),
    "mins": stream(0, 16, 4, bit=4, step=8),
    "codes": striped(16, 256, 2, stripe=32),
    "d": f16(80),
    "dmin": f16(82),
}
Q2_K = _super_block("Q2_K", _Q2_K_FIELDS, _k_scale, offset=_k_offset)

_Q3_K_FIELDS = {
    "codes": np.hstack([striped(32, 256, 2, stripe=32), striped(0, 256, 1, stripe=32)]),
    "scales": np.hstack([striped(96, 16, 4, stripe=8), striped(104, 16, 2, stripe=4)]),
    "d": f16(108),
}
Q3_K = _super_block("Q3_K", _Q3_K_FIELDS, _centred_k_scale, zero=4)

_Q4_K_CODES = striped(16, 256, 4, stripe=32)
Q4_K = _super_block("Q4_K", {**_K_HEADER, "codes": _Q4_K_CODES}, _k_scale, offset=_k_offset)

_Q5_K_CODES = np.hstack([striped(48, 256, 4, stripe=32), striped(16, 256, 1, stripe=32)])
Q5_K = _super_block("Q5_K", {**_K_HEADER, "codes": _Q5_K_CODES}, _k_scale, offset=_k_offset)

_Q6_K_FIELDS = {
    "codes": np.hstack([striped(0, 256, 4, stripe=64), striped(128, 256, 2, stripe=32)]),
    "scales": stream(192, 16, 8),
    "d": f16(208),
}
Q6_K = _super_block("Q6_K", _Q6_K_FIELDS, lambda f: half(f.d) * signed(f.scales, 8), zero=32)

TQ2_0 = Format(
    "TQ2_0", 256, {"codes": striped(0, 256, 2, stripe=32), "d": f16(64)}, (block_scale,), zero=1
)

# A TQ1_0 byte is a base-3 fraction of up to five digits. Each stretch of bytes gives its first
# digits to adjacent weights, then its second digits, and so on.
_STRETCHES = [(range(32), 5), (range(32, 48), 5), (range(48, 52), 4)]
TRIT_BYTE, TRIT_DIGIT = np.array(
    [(byte, digit) for span, digits in _STRETCHES for digit in range(digits) for byte in span]
).T


def _trit(f: Fields) -> Array:
    fraction = (f.trits * (3 ** TRIT_DIGIT[f.position]).astype(np.uint32)) & 255
    return number((fraction * 3) >> 8) - 1


TQ1_0 = Format(
    "TQ1_0",
    256,
    {"trits": stream(0, 52, 8), "d": f16(52)},
    (block_scale,),
    level=_trit,
    owners={"trits": TRIT_BYTE},
)


# Four bits, with unevenly spaced levels.

IQ4_LEVELS = np.array(gguf.quants.IQ4_NL.kvalues, np.float32)
# This quartic lies within 0.44 of each level, and unlike a table it runs on whole vectors.
_IQ4_CURVE = np.array([0.001586043, 0.03108644, -1.371927, 24.17383, -126.567], np.float32)


def _iq4_level(f: Fields) -> Array:
    code, level = number(f.codes), _IQ4_CURVE[0]
    for coefficient in _IQ4_CURVE[1:]:
        level = level * code + coefficient
    return lax.round(level, lax.RoundingMethod.TO_NEAREST_EVEN)


def doubled_e2m1(f: Fields) -> Array:
    """Twice the FP4 value. The eight magnitudes are the hex digits of one constant."""
    copies = f.codes * np.uint32(1 << 28 | 1 << 2)  # one for the sign, and one to pick a digit
    return signed_as(number(np.uint32(0xC8643210) >> (copies & 28) & 15), copies)


def e4m3(bits: Array) -> Array:
    """An FP8 E4M3 value: its bits, moved up, are a float16 that is 256 times too small."""
    return 256 * half((bits & 127) << 7 | (bits & 128) << 8)


IQ4_NL = Format("IQ4_NL", 32, {"d": f16(0), "codes": _nibbles(2)}, (block_scale,), level=_iq4_level)

_IQ4_XS_FIELDS = {
    "d": f16(0),
    "scales": np.hstack([stream(4, 8, 4), stream(2, 8, 2)]),
    "codes": striped(8, 256, 4, stripe=16),
}
IQ4_XS = _super_block("IQ4_XS", _IQ4_XS_FIELDS, _centred_k_scale, level=_iq4_level)

MXFP4 = Format(
    "MXFP4",
    32,
    {"exponent": stream(0, 1, 8), "codes": _nibbles(1)},
    # 2 ** (exponent - 128) in two factors, because XLA reads a subnormal factor as zero.
    (
        lambda f: single((jnp.minimum(f.exponent, 2) + 125) << 23),
        lambda f: single((jnp.maximum(f.exponent, 2) - 1) << 23),
    ),
    level=doubled_e2m1,
)
NVFP4 = Format(
    "NVFP4",
    64,
    {"scales": stream(0, 4, 8), "codes": striped(4, 64, 4, stripe=8)},
    (lambda f: jnp.where(f.scales == 0x7F, 0, e4m3(f.scales & 127) / 2),),
    level=doubled_e2m1,
    sub_block=16,
)


# One to three bits: an index picks four or eight weights at once from a grid.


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


def _lattice(name: str, unit: float, **fields: Table) -> Format:
    """A format whose sub-blocks' scales are odd multiples of `d * unit`."""

    def scale(f: Fields) -> Array:
        return half(f.d) * (unit * (2 * number(f.scales) + 1))

    level = _shifted_point if "shift" in fields else partial(_grid_value, name)
    return _super_block(name, fields, scale, level=level)


def _within(words: Table, count: int, width: int) -> Table:
    """`count` elements from the low bits of each of `words`."""
    return words[:, : count * width].reshape(-1, width)


_XXS_POINTS, _XXS_EXTRAS = stream(2, 8, 32, step=64), stream(6, 8, 32, step=64)
IQ2_XXS = _lattice(
    "IQ2_XXS",
    unit=1 / 8,
    d=f16(0),
    index=_within(_XXS_POINTS, 4, 8),
    signs=_within(_XXS_EXTRAS, 4, 7),
    scales=_XXS_EXTRAS[:, 28:],
)
IQ2_XS = _lattice(
    "IQ2_XS",
    unit=1 / 8,
    d=f16(0),
    index=stream(2, 32, 9, step=16),
    signs=stream(2, 32, 7, bit=9, step=16),
    scales=stream(66, 16, 4),
)
IQ2_S = _lattice(
    "IQ2_S",
    unit=1 / 8,
    d=f16(0),
    index=np.hstack([stream(2, 32, 8), stream(66, 32, 2)]),
    signs=stream(34, 32, 8),
    scales=stream(74, 16, 4),
)
IQ3_XXS = _lattice(
    "IQ3_XXS",
    unit=1 / 4,
    d=f16(0),
    index=stream(2, 64, 8),
    signs=_within(stream(66, 8, 32), 4, 7),
    scales=stream(66, 8, 32)[:, 28:],
)
IQ3_S = _lattice(
    "IQ3_S",
    unit=1,
    d=f16(0),
    index=np.hstack([stream(2, 64, 8), stream(66, 64, 1)]),
    signs=stream(74, 32, 8),
    scales=stream(106, 8, 4),
)

_S_EXTRAS = stream(34, 8, 16)
IQ1_S = _lattice(
    "IQ1_S",
    unit=1,
    d=f16(0),
    index=np.hstack([stream(2, 32, 8), _within(_S_EXTRAS, 4, 3)]),
    scales=_S_EXTRAS[:, 12:15],
    shift=_S_EXTRAS[:, 15:],
)

_M_EXTRAS, _M_SCALES = stream(32, 32, 4), stream(48, 4, 16)
IQ1_M = _lattice(
    "IQ1_M",
    unit=1,
    index=np.hstack([stream(0, 32, 8), _M_EXTRAS[:, :3]]),
    shift=_M_EXTRAS[:, 3:],
    scales=_within(_M_SCALES, 4, 3),
    d=_M_SCALES[:, 12:].reshape(1, 16),
)


# Floats and integers, as formats with one weight a block.

# The 64-bit types are read as two words, because JAX has no 64-bit arrays by default.
_HALVES = {"low": stream(0, 1, 32), "high": stream(4, 1, 32)}


def _plain(name: str, width: int, level: Formula) -> Format:
    return Format(name, 1, {"codes": stream(0, 1, width)}, level=level)


def _double(f: Fields) -> Array:
    """The nearest float32. A carry out of the mantissa raises the exponent, as it should."""
    exponent = (f.high >> 20) & 0x7FF
    kept = (exponent - 896) << 23 | (f.high & 0xFFFFF) << 3 | f.low >> 29
    rounded = single(kept + (((f.low & 0x1FFFFFFF) + 0x0FFFFFFF + (kept & 1)) >> 29))
    is_nan = (exponent == 0x7FF) & ((f.high << 12 | f.low) != 0)
    value = jnp.select([is_nan, exponent > 1150, exponent > 896], [jnp.nan, jnp.inf, rounded], 0)
    return negated(value.astype(jnp.float32), f.high >> 31)


def _long(f: Fields) -> Array:
    """The nearest float32, from the magnitude's top 31 bits and a sticky bit for the rest."""
    sign = f.high >> 31
    low = jnp.where(sign == 1, -f.low, f.low)
    high = jnp.where(sign == 1, ~f.high + (low == 0).astype(jnp.uint32), f.high)
    dropped = 33 - lax.clz(high)  # shifts by 32 or more give zero
    top = high << (32 - dropped) | high >> (dropped - 32) | low >> dropped
    sticky = (low >> dropped << dropped != low).astype(jnp.uint32)
    large = number(top | sticky) * single((127 + dropped) << 23)
    return negated(jnp.where(high == 0, low.astype(jnp.float32), large), sign)


F8_E4M3 = _plain("F8_E4M3", 8, lambda f: jnp.where(f.codes & 127 == 127, jnp.nan, e4m3(f.codes)))

_PLAIN = (
    _plain("F32", 32, lambda f: single(f.codes)),
    _plain("F16", 16, lambda f: half(f.codes)),
    _plain("BF16", 16, lambda f: bfloat(f.codes)),
    F8_E4M3,
    _plain("I8", 8, lambda f: signed(f.codes, 8)),
    _plain("I16", 16, lambda f: signed(f.codes, 16)),
    _plain("I32", 32, lambda f: number(f.codes)),
    Format("F64", 1, _HALVES, level=_double),
    Format("I64", 1, _HALVES, level=_long),
)
_UNIFORM = Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q1_0, Q2_0, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, TQ1_0, TQ2_0
_NONLINEAR = IQ4_NL, IQ4_XS, MXFP4, NVFP4
_LATTICE = IQ1_S, IQ1_M, IQ2_XXS, IQ2_XS, IQ2_S, IQ3_XXS, IQ3_S

GGUF_FORMATS = {format.name: format for format in (*_UNIFORM, *_NONLINEAR, *_LATTICE, *_PLAIN)}
