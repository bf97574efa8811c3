"""FP4 and FP8 weights, and the schemes of gpt-oss, ModelOpt and `fp8` that consist of them."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from q7x2 import quants
from q7x2.io.schemes.module import Module, Shape, as_bytes, group_count, grouped, joined
from q7x2.io.settings import Settings
from q7x2.io.tensor import FLOAT_FORMATS, Tensor, Values

EXPONENTS = ("U8", "F8_E8M0")  # the types of scales that are stored as a power of two
_EXPONENT_BIAS = 127
_MODELOPT_FP8_BLOCK = (128, 128)
_MODELOPT_FP4 = ("nvfp4", "w4a16_nvfp4")
_MODELOPT_FP8 = ("fp8", "fp8_per_channel_per_token", "fp8_pb_wo")


def read_blocks(module: Module, config: Settings) -> Tensor:
    """gpt-oss's MXFP4, with codes `[..., N, K / 32, 16]`."""
    if module.leaf != "blocks":
        raise module.unsupported("MXFP4 that is not stored as blocks and scales")
    shape = module.need("blocks", ["U8"]).shape
    if len(shape) < 3 or shape[-1] != 16:
        raise module.damaged(f"has shape {shape}, but MXFP4 blocks are [..., rows, groups, 16]")
    return mxfp4(module, (*shape[:-2], 32 * shape[-2]), "scales")


def read_fp8(module: Module, config: Settings) -> Tensor:
    scale = f"{module.leaf}_scale"
    if module.has("scale"):  # DeepSeek V4's name. Its experts may be FP4, in pairs stored as int8
        scale = "scale"
        if module.codes.format == "I8":
            return mxfp4(module, module.unpacked_shape(4), scale)
    scale = scale if module.has(scale) else f"{scale}_inv"
    return fp8(module, scale, block_shape(config, "weight_block_size"))


def read_modelopt(module: Module, config: Settings) -> Tensor:
    own = config.section("quantized_layers").section(module.prefix[:-1])
    algorithm = own.text("quant_algo", config.text("quant_algo", "mixed_precision"))
    if algorithm == "mixed_precision":  # the config lists only a parent module; go by the type
        algorithm = "nvfp4" if module.codes.format == "U8" else "fp8"
    if algorithm in _MODELOPT_FP8:
        return fp8(module, "weight_scale", _MODELOPT_FP8_BLOCK)
    if algorithm not in _MODELOPT_FP4:
        raise module.unsupported(f"ModelOpt's {algorithm.upper()!r:.60}")
    module.need("weight", ["U8"])
    gain = matrix_scale(module, "weight_scale_2")
    return scaled(nvfp4(module, module.unpacked_shape(4), "weight_scale"), gain)


def mxfp4(module: Module, shape: Shape, scale: str) -> Tensor:
    """FP4 codes with a power-of-two scale for each 32, as GGUF's MXFP4 blocks."""
    scales = module.need(scale, EXPONENTS, _per_group(module, shape, 32))

    def read() -> np.ndarray:
        codes = as_bytes(module.codes.read()).reshape(-1, 16)
        parts = [scales.read(), quants.formats.foreign.striped_nibbles(codes)]
        return joined(parts, scales.shape[-1])

    return Tensor.from_blocks("MXFP4", shape, read, module.sources())


def nvfp4(module: Module, shape: Shape, scale: str) -> Tensor:
    """FP4 codes with an FP8 scale for each 16. The caller applies the matrix's overall scale.

    The result is GGUF's NVFP4 if rows are a multiple of 64, which its blocks need.
    """
    scales = module.need(scale, ["F8_E4M3", "U8"], _per_group(module, shape, 16))
    if shape[-1] % 64:
        return grouped(
            module, "FP", 4, shape, 16, "F8_E4M3", lambda: (module.codes.read(), scales.read())
        )

    def read() -> np.ndarray:
        scale_bytes = as_bytes(scales.read())
        # GGUF's scales have no sign. So under a negative scale, flip the sign bits of the two
        # codes in each byte (0x88), and then clear the scale's.
        is_negative = scale_bytes.reshape(-1, 1) >> 7
        codes = as_bytes(module.codes.read()).reshape(-1, 8) ^ (is_negative * 0x88)
        parts = [scale_bytes & 0x7F, quants.formats.foreign.striped_nibbles(codes)]
        return joined(parts, shape[-1] // 64)

    return Tensor.from_blocks("NVFP4", shape, read, module.sources())


def fp8(module: Module, scale: str, block: tuple[int, int] | None) -> Tensor:
    """E4M3 codes with a multiplier for the matrix, for each row, or for each `block`."""
    codes = module.codes
    if codes.format != "F8_E4M3":
        raise module.unsupported(f"{codes.format!r:.60} codes in place of F8_E4M3")
    *stack, rows, columns = module.need(module.leaf, ["F8_E4M3"]).shape
    by_row = [(*stack, rows, 1), (*stack, rows), *_one_each(stack)]
    height, width = block or (1, columns)
    down, across = group_count(rows, height), group_count(columns, width)
    by_block = [(*stack, down, across), (*stack, down, 1, across, 1)] if block else []
    scales = module.need(scale, (*FLOAT_FORMATS, *EXPONENTS), *by_block, *by_row)

    def read_fields() -> tuple[np.ndarray, np.ndarray]:
        grid = scales.read().reshape(*stack, down, across)
        return codes.read(), grid.take(np.arange(rows) // height, -2)

    def read_codes() -> Values:
        return quants.array.pack_blocks(as_bytes(codes.read()), quants.formats.foreign.FP8)

    def read_gain() -> np.ndarray:
        values = scales.read()
        values = np.exp2(values - np.float32(_EXPONENT_BIAS)) if scales.format == "U8" else values
        return values.astype(np.float32).reshape(*stack, -1) if values.size > 1 else values.ravel()

    if scales.shape in by_block:
        return grouped(module, "FP", 8, codes.shape, width, scales.format, read_fields)
    return scaled(Tensor("FP8", codes.shape, read_codes, module.sources()), read_gain)


def matrix_scale(module: Module, leaf: str) -> Callable[[], np.ndarray]:
    """A function that reads the tensor `leaf`, one float for each matrix, as `[..., 1]`."""
    stack = list(module.codes.shape[:-2])
    scale = module.need(leaf, FLOAT_FORMATS, *_one_each(stack))
    shape = (1,) if scale.shape in _one_each([]) else (*stack, 1)
    return lambda: scale.read().astype(np.float32).reshape(shape)


def scaled(tensor: Tensor, read_gain: Callable[[], np.ndarray]) -> Tensor:
    """`tensor` times a multiplier for each row or matrix, without unpacking it."""

    def read() -> Values:
        return quants.array.with_gain(tensor.packed(), read_gain())

    return replace(tensor, read=read, read_blocks=None, has_gain=True)


def block_shape(config: Settings, key: str) -> tuple[int, int] | None:
    """The setting `key` as the rows and columns that share a scale, or None if it is absent."""
    match config.items(key, None):
        case None:
            return None
        case [int(height), int(width)] if 0 < min(height, width) <= max(height, width) < 1 << 31:
            return height, width
    raise config.error(f"has a {key!r} that is not two positive whole numbers")


def _one_each(stack: list[int]) -> list[Shape]:
    """The shapes in which files store one number for each matrix of a stack, or one for all."""
    return [(*outer, *[1] * ones) for outer in (stack, []) for ones in range(3)]


def _per_group(module: Module, shape: Shape, group: int) -> Shape:
    """The shape of the scales of a weight of `shape`, with one for each `group` columns."""
    if shape[-1] % group:
        raise module.damaged(f"has rows of {shape[-1]}, which is no multiple of {group}")
    return (*shape[:-1], shape[-1] // group)
