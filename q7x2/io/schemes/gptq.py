"""GPTQ and AWQ, which store the transposed matrix with a zero point for each group."""

import numpy as np

from q7x2.io.container import StoredTensor
from q7x2.io.schemes.module import Module, from_stream, group_count, group_size, grouped, to_stream
from q7x2.io.settings import Settings
from q7x2.io.tensor import FLOAT_FORMATS, Tensor

_GPTQ_KINDS = {"gptq": "GPTQ", "gptq_v2": "UINT"}
_DEFAULT_GROUP = 128
_AWQ_NIBBLE = np.argsort([0, 2, 4, 6, 1, 3, 5, 7])  # the nibble that holds each of 8 columns


def read_gptq(module: Module, config: Settings) -> Tensor:
    version = config.text("checkpoint_format", config.text("format", "gptq"))
    if version not in _GPTQ_KINDS:
        raise module.unsupported(f"GPTQ's {version!r:.60} layout")
    words, rows = _matrix(module, "qweight").shape
    bits = config.count("bits")
    # With `dynamic`, modules differ in bits and group size, and their shapes tell which they have.
    is_mixed = bool(config.values.get("dynamic"))
    if is_mixed:
        bits = 32 * _matrix(module, "qzeros").shape[1] // rows
    columns = module.code_count(words, bits)
    group = group_size(config, columns, _DEFAULT_GROUP)
    if is_mixed:
        stored_groups = _matrix(module, "qzeros").shape[0]
        if stored_groups != group_count(columns, group):
            group = group_count(columns, stored_groups)
    scales, zeros = _scales_and_zeros(module, rows, group_count(columns, group), bits)
    index = module.need("g_idx", ["I32", "I64"], (columns,)) if module.has("g_idx") else None
    has_order = group < columns and config.flag("desc_act", index is not None)
    if has_order:
        module.need("g_idx", ["I32", "I64"])

    def read() -> tuple[np.ndarray, ...]:
        stored = zeros.read()
        points = _plus_one(stored, bits) if version == "gptq" else from_stream(stored, bits)
        return module.codes.read().T, scales.read().T, points.T[:rows]

    kind, shape = _GPTQ_KINDS[version], (rows, columns)
    return grouped(
        module, kind, bits, shape, group, scales.format, read, index, has_order=has_order
    )


def read_awq(module: Module, config: Settings) -> Tensor:
    version = config.text("version", config.text("format", "gemm"))
    bits = config.count("bits", config.count("w_bit", 4))
    if version != "gemm" or bits != 4 or not config.flag("zero_point", True):
        raise module.unsupported(f"AWQ other than 4-bit GEMM with zero points ({version!r:.60})")
    columns, words = _matrix(module, "qweight").shape
    key = "q_group_size" if "q_group_size" in config else "group_size"
    group = group_size(config, columns, _DEFAULT_GROUP, key)
    scales, zeros = _scales_and_zeros(module, 8 * words, group_count(columns, group), 4)

    def unpacked(tensor: StoredTensor) -> np.ndarray:
        nibbles = from_stream(tensor.read(), 4).reshape(-1, words, 8)
        return nibbles.take(_AWQ_NIBBLE, -1).reshape(-1, 8 * words).T

    def read() -> tuple[np.ndarray, ...]:
        return to_stream(unpacked(module.codes), 4), scales.read().T, unpacked(zeros)

    return grouped(module, "AWQ", 4, (8 * words, columns), group, scales.format, read)


def _plus_one(words: np.ndarray, bits: int) -> np.ndarray:
    """The zero points of GPTQ's first format, which stores each minus one.

    GPTQModel subtracts the ones from a whole word at once, so a zero point of 0 borrows from its
    neighbour. Adding them in the same way gives it back. 3-bit codes straddle words, and are
    shifted one by one.
    """
    if 32 % bits:
        return (from_stream(words, bits) + 1) & (1 << bits) - 1
    ones = np.uint32(0xFFFFFFFF // ((1 << bits) - 1))  # 0x11111111 for 4 bits
    return from_stream(words.view(np.uint32) + ones, bits)


def _matrix(module: Module, leaf: str) -> StoredTensor:
    tensor = module.need(leaf, ["I32"])
    if len(tensor.shape) != 2:
        raise module.damaged(f"needs {tensor.name!r} as a matrix, not of shape {tensor.shape}")
    return tensor


def _scales_and_zeros(
    module: Module, rows: int, groups: int, bits: int
) -> tuple[StoredTensor, StoredTensor]:
    scales = module.need("scales", FLOAT_FORMATS, (groups, rows))
    return scales, module.need("qzeros", ["I32"], (groups, group_count(rows * bits, 32)))
