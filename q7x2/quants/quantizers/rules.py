"""Quantizers that follow a fixed formula. They write the same bytes as ggml's."""

import gguf
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from q7x2.quants.format import single
from q7x2.quants.formats.ggml import TRIT_BYTE, TRIT_DIGIT, e4m3
from q7x2.quants.quantizers.base import (
    Bits,
    bits_of,
    half_bits,
    integer,
    join,
    largest,
    materialize,
    peak,
    ratio,
    total,
)

_FP4 = np.array(gguf.quants.MXFP4.kvalues[:8], np.float32)  # the magnitudes, doubled


def q8_0(x: Array) -> Bits:
    """The largest magnitude gets the code 127."""
    d = _divided(largest(jnp.abs(x)), 127)
    return {"d": half_bits(d), "codes": join(integer(lax.round(x * ratio(1, d))))}


def centred(x: Array, zero: int) -> Bits:
    """Q4_0 and Q5_0: the weight of largest magnitude gets the lowest code."""
    d = materialize(peak(x)) / -zero
    # Clipping between the product and the sum keeps them from fusing into one rounding.
    codes = jnp.minimum(x * ratio(1, d), zero - 1) + (zero + 0.5)
    return {"d": half_bits(d), "codes": join(integer(codes))}


def spanning(x: Array, top: int) -> Bits:
    """Q4_1 and Q5_1: the codes span the block's range."""
    low = -materialize(largest(-x))
    d = _divided(largest(x) - low, top)
    codes = jnp.minimum((x - low) * ratio(1, d), top) + 0.5
    return {"d": half_bits(d), "m": half_bits(low), "codes": join(integer(codes))}


def q1_0(x: Array) -> Bits:
    """A sign for each weight, and the mean magnitude of the block's 128 as the scale."""
    d = total(materialize(total(jnp.abs(x)))) / 128
    return {"d": half_bits(d)[None], "codes": join(integer(x >= 0))}


def tq2_0(x: Array) -> Bits:
    """Each weight becomes -1, 0 or 1 times the block's largest magnitude."""
    d = materialize(largest(materialize(largest(jnp.abs(x)))))[None]
    return {"d": half_bits(d), "codes": join(integer(lax.round(x * ratio(1, d)) + 1))}


def tq1_0(x: Array) -> Bits:
    """TQ2_0's codes as digits in base 3, with up to five in each of 52 bytes."""
    fields = tq2_0(x)
    weight, place = np.zeros((5, 52), np.int32), np.zeros((5, 52, 1), np.uint32)
    weight[TRIT_DIGIT, TRIT_BYTE] = np.arange(256)
    place[TRIT_DIGIT, TRIT_BYTE, 0] = 3 ** (4 - TRIT_DIGIT)
    number = total(fields["codes"][weight] * place)
    # A byte holds the number as a fraction of 3**5 = 243, in 256ths, rounded up.
    return {"d": fields["d"], "trits": (number * 256 + 242) // 243}


def mxfp4(x: Array) -> Bits:
    """The scale is a power of two that puts the largest magnitude between 4 and 8.

    A float32's exponent starts at bit 23 and has a bias of 127, so `254 - e` gives the reciprocal.
    """
    exponent = jnp.maximum(bits_of(materialize(largest(jnp.abs(x)))) >> 23, 2) - 2
    return {"exponent": exponent, "codes": _fp4_codes(x * single((254 - exponent) << 23), 0.5)}


def nvfp4(x: Array) -> Bits:
    """The scale maps the largest magnitude to 6, FP4's largest value, and is stored as E4M3."""
    wanted = _divided(largest(jnp.abs(x)), 6)
    # Keep 3 of float32's 23 mantissa bits, with halves rounded up, and change the exponent's bias
    # from 127 to 7. Below 2**-6, E4M3 counts in steps of 1/512. Its largest finite code is 0x7E.
    normal = ((bits_of(wanted) + (1 << 19)) >> 20) - (120 << 3)
    subnormal = jnp.minimum(integer(wanted * 512 + 0.5), 7)
    scales = jnp.where(wanted < 2**-6, subnormal, jnp.minimum(normal, 0x7E))
    return {"scales": scales, "codes": _fp4_codes(x, e4m3(scales) / 2)}


def _fp4_codes(x: Array, unit: Array | float) -> Array:
    """The nearest multiples of `unit`. Ties go toward zero, which has no sign."""
    magnitude = total(integer(jnp.abs(x) > unit * edge) for edge in (_FP4[1:] + _FP4[:-1]) / 2)
    codes = jnp.where((x < 0) & (magnitude > 0), magnitude + 8, magnitude)
    return join(jnp.where(unit > 0, codes, 0))


def _divided(value: Array, constant: float) -> Array:
    """`value / constant`, rounded as ggml's division is."""
    # XLA would multiply by the constant's reciprocal, and rewrite a later division by this result.
    # Both round differently.
    return materialize(value / materialize(jnp.full_like(value, constant)))
