"""The formats of quantized safetensors that GGUF lacks, with their parameters in their names.

`MLX3_G64_BF16` has 3-bit codes of MLX's kind, and a bfloat16 scale for every 64. A block holds its
codes as one stream, low bits first, then its scale, then its bias or zero point if it has one.
"""

from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from q7x2.quants.bits import stream
from q7x2.quants.format import Format, bfloat, half, number, single
from q7x2.quants.formats.ggml import F8_E4M3, doubled_e2m1, e4m3
from q7x2.quants.formats.table import match_name

_SCALES = {
    "F32": (32, single),
    "F16": (16, half),
    "BF16": (16, bfloat),
    "E4M3": (8, e4m3),
    "E8M0": (8, lambda bits: single(bits << 23)),
}
_FLOAT_SCALES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}

FP8 = replace(F8_E4M3, name="FP8")  # as safetensors have it, with a multiplier for each row


@cache
def parse(name: str) -> Format | None:
    """The format that an upper-case name describes, if it describes one."""
    if not (match := match_name(name)):
        return FP8 if name == FP8.name else None
    kind, bits, group = match["kind"], int(match["bits"]), int(match["group"])
    width, value = _SCALES[match["scale"]]
    start = group * bits // 8
    fields = {"codes": stream(0, group, bits), "scale": stream(start, 1, width)}
    formulas: dict[str, Any] = {}
    if kind == "FP":
        formulas["level"] = F8_E4M3.level if bits == 8 else lambda f: doubled_e2m1(f) / 2
    elif kind == "INT":
        formulas["zero"] = 1 << bits - 1
    elif kind == "MLX":
        fields["bias"] = stream(start + width // 8, 1, width)
        formulas["offset"] = lambda f: -value(f.bias)
    else:
        fields["zero"] = stream(start + width // 8, 1, 8)
        formulas["offset"] = lambda f: value(f.scale) * number(f.zero)
    return Format(name, group, fields, (lambda f: value(f.scale),), **formulas)


def may_be_q4_0(name: str) -> bool:
    """Whether some arrays of a format are Q4_0 in disguise."""
    match = match_name(name)
    is_integer = match and match["kind"] != "FP" and match["scale"] in _FLOAT_SCALES
    return bool(match and is_integer and match["bits"] == "4" and int(match["group"]) % 32 == 0)


def as_q4_0(blocks: np.ndarray, format: Format) -> np.ndarray | None:
    """Q4_0 blocks of the same values, if the zero is 8 and float16 holds every scale exactly."""
    if not (may_be_q4_0(format.name) and (match := match_name(format.name))):
        return None
    kind, dtype = match["kind"], np.dtype(_FLOAT_SCALES[match["scale"]])
    size = format.block_size // 2
    by_block = blocks.reshape(-1, format.block_bytes)
    codes, scales, rest = np.split(by_block, [size, size + dtype.itemsize], axis=1)
    scales = scales.copy().view(dtype).astype(np.float32)
    if kind == "MLX":
        is_symmetric = rest.copy().view(dtype).astype(np.float32) == -8 * scales
    else:
        is_symmetric = rest == 8
    with np.errstate(over="ignore"):
        halves = scales.astype("<f2")
    if not (is_symmetric.all() and (halves == scales).all()):
        return None
    parts = halves.repeat(size // 16, 0).view(np.uint8), striped_nibbles(codes.reshape(-1, 16))
    return np.hstack(parts).reshape(*blocks.shape[:-1], -1)


def striped_nibbles(codes: np.ndarray) -> np.ndarray:
    """Bytes of adjacent 4-bit codes -> GGUF's, which pair the two halves of the last axis."""
    low, high = np.split(codes, 2, axis=-1)
    return np.stack([low & 15 | high << 4, low >> 4 | high & 240], -1).reshape(codes.shape)
