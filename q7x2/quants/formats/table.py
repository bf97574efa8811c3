"""The names and sizes of all formats, which reading a header needs. JAX is not imported here."""

import math
import re
from collections import UserDict
from collections.abc import Mapping
from typing import Any

import gguf
import numpy as np

from q7x2.deferred import deferred
from q7x2.errors import ArgumentError

ml_dtypes = deferred("ml_dtypes")

# The plain types, with NumPy's name and the bytes of a value. GGUF and safetensors name them alike.
_PLAIN: dict[str, tuple[str, int]] = {
    **{f"F{8 * size}": (f"<f{size}", size) for size in (8, 4, 2)},
    "BF16": ("bfloat16", 2),
    "F8_E4M3": ("float8_e4m3fn", 1),
    "F8_E4M3FNUZ": ("float8_e4m3fnuz", 1),
    "F8_E5M2": ("float8_e5m2", 1),
    "F8_E5M2FNUZ": ("float8_e5m2fnuz", 1),
    "F8_E8M0": ("float8_e8m0fnu", 1),
    "C64": ("<c8", 8),
    "BOOL": ("bool", 1),
    **{f"I{8 * size}": (f"<i{size}", size) for size in (1, 2, 4, 8)},
    **{f"U{8 * size}": (f"<u{size}", size) for size in (1, 2, 4, 8)},
}


class _Dtypes(UserDict[str, Any]):
    """Each plain type's NumPy dtype, found on demand because importing ml_dtypes is slow."""

    def __getitem__(self, format: str) -> np.dtype:
        name, _ = self.data[format]
        return np.dtype(getattr(ml_dtypes, name, name))


DTYPES: Mapping[str, np.dtype] = _Dtypes(_PLAIN)

# The number that stands for each type in a GGUF file. The gguf package lacks the last two.
GGUF_TYPES = {kind.name: int(kind) for kind in gguf.GGML_QUANT_SIZES} | {"Q2_0": 42, "F8_E4M3": 43}

# The formats whose range is so narrow that a matrix has a multiplier, in a `.scale` tensor.
SCALED_FORMATS = ("NVFP4", "F8_E4M3")

# GGUF's block formats, with the weights and the bytes in one block.
BLOCKS: dict[str, tuple[int, int]] = {
    kind.name: sizes for kind, sizes in gguf.GGML_QUANT_SIZES.items() if kind.name not in DTYPES
} | {"Q2_0": (64, 18)}

# Quantized safetensors have formats that GGUF lacks, with names such as `MLX3_G64_BF16`.
_FOREIGN_NAME = re.compile(
    r"(?P<kind>(?:MLX|INT|UINT|GPTQ|AWQ)(?=[2-8])|FP(?=[48]))(?P<bits>\d)"
    r"_G(?P<group>[1-9]\d{0,5})_(?P<scale>F32|F16|BF16|E4M3|E8M0)"
)

# Limits that keep a damaged header from causing huge allocations.
MAX_AXES = 8
MAX_TENSORS = 1 << 20
_MAX_ELEMENTS = 1 << 56  # NumPy refuses a shape that overflows, even one with an empty axis


def match_name(name: str) -> re.Match[str] | None:
    """The `kind`, `bits`, `group` and `scale` of a format that GGUF lacks.

    None if `name` is no such format, or if a group's codes would not fill whole bytes.
    """
    match = _FOREIGN_NAME.fullmatch(name)
    return match if match and int(match["group"]) * int(match["bits"]) % 8 == 0 else None


def is_known(format: str) -> bool:
    """Whether this is a plain type or a GGUF block format, so that its size is known."""
    return format in DTYPES or format in BLOCKS


def storage(name: str, format: str, shape: tuple[int, ...]) -> tuple[np.dtype, tuple[int, ...]]:
    """The dtype and shape of a tensor's bytes: its own, or uint8 `[..., row bytes]` for blocks."""
    return DTYPES.get(format, np.dtype(np.uint8)), _stored_shape(name, format, shape)


def byte_count(name: str, format: str, shape: tuple[int, ...]) -> int:
    """The bytes that a tensor takes in a file. `name` is for error messages."""
    item_size = _PLAIN[format][1] if format in _PLAIN else 1
    return item_size * math.prod(_stored_shape(name, format, shape))


def _stored_shape(name: str, format: str, shape: tuple[int, ...]) -> tuple[int, ...]:
    if (
        len(shape) > MAX_AXES
        or any(size < 0 for size in shape)
        or math.prod(size or 1 for size in shape) > _MAX_ELEMENTS
    ):
        raise ArgumentError(f"Tensor {name!r} has the impossible shape {shape}.")
    if format in DTYPES:
        return shape
    if format not in BLOCKS:
        raise ArgumentError(f"Tensor {name!r} has the unknown format {format!r}.")
    weights, size = BLOCKS[format]
    if not shape or shape[-1] % weights:
        raise ArgumentError(
            f"Tensor {name!r} has shape {shape}, but {format} needs rows that are "
            f"a multiple of {weights}."
        )
    return (*shape[:-1], shape[-1] // weights * size)
