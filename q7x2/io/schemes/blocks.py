"""Rearranging separate codes and scales into blocks, each with its own scale, in NumPy."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from q7x2 import quants
from q7x2.io.schemes.module import Module, Shape
from q7x2.io.settings import Settings
from q7x2.io.stored import StoredTensor
from q7x2.io.tensor import Tensor, Values
from q7x2.quants.formats.table import match_name

_LONG_BLOCK = 128  # repeating a scale for every 128 weights adds at most a quarter bit to each
_SCALE_NAMES = {"F8_E4M3": "E4M3", "F8_E8M0": "E8M0", "U8": "E8M0"}


def grouped(
    module: Module,
    kind: str,
    bits: int,
    shape: Shape,
    group: int,
    scale_type: str,
    read_fields: Callable[[], Sequence[np.ndarray]],
    group_index: StoredTensor | None = None,
    *,
    has_order: bool = False,
) -> Tensor:
    """A weight in which each `group` columns share a scale. The last group may be partial.

    Args:
        kind: The start of the format's name, such as `GPTQ` or `MLX`.
        shape: `[..., N, K]`, in weights.
        read_fields: Gives the codes as a bit stream for each row (see `from_stream`), then the
            scales `[..., N, groups]`, then any biases or zero points of that shape.
        group_index: The group of each column `[K]`, if the file stores it.
        has_order: A group's columns need not be neighbours (GPTQ's `desc_act`). They are then
            sorted by group, and products reorder their input to match.
    """
    columns = shape[-1]
    size = _block_size(columns, group)
    format = f"{kind}{bits}_G{size}_{_SCALE_NAMES.get(scale_type, scale_type)}"
    if match_name(format) is None:
        raise module.unsupported(f"groups of {group} {bits}-bit codes in rows of {columns}")

    def read() -> Values:
        codes, *per_group = read_fields()
        group_of_column = np.arange(columns) // group if group_index is None else group_index.read()
        order = np.argsort(group_of_column, kind="stable")
        if not np.array_equal(group_of_column[order], np.arange(columns) // group):
            raise module.damaged(f"has a group index that does not form groups of {group}")
        if (np.diff(order) != 1).any():
            if not has_order:
                raise module.damaged("has its groups out of order, but `desc_act` is false")
            codes = to_stream(from_stream(codes, bits).take(order, -1), bits)
        group_of_block = np.arange(0, columns, size) // group
        parts = [codes, *(values.take(group_of_block, -1) for values in per_group)]
        packed = quants.array.pack_blocks(
            joined(parts, len(group_of_block)), quants.formats.get_format(format)
        )
        return quants.array.take_columns(packed, np.argsort(order)) if has_order else packed

    return Tensor(format, shape, read, module.sources(), has_order=has_order)


def joined(parts: Sequence[np.ndarray], count: int) -> np.ndarray:
    """Make `count` blocks from each row: a block has one piece of every part, as bytes."""
    outer = parts[0].shape[:-1]
    pieces = [as_bytes(part).reshape(*outer, count, -1) for part in parts]
    return np.concatenate(pieces, -1).reshape(*outer, -1)


def as_bytes(values: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(values).view(np.uint8)


def from_stream(words: np.ndarray, bits: int) -> np.ndarray:
    """Unpack rows of `bits`-bit codes, packed with the low bits first, into one uint8 for each."""
    data = as_bytes(words)
    *outer, size = data.shape
    data = np.pad(data, [(0, 0)] * len(outer) + [(0, -size % bits)])
    # Eight codes fill `bits` bytes, which one 64-bit word holds.
    wide = np.zeros((*outer, data.shape[-1] // bits, 8), np.uint8)
    wide[..., :bits] = data.reshape(*outer, -1, bits)
    eights = wide.view("<u8")[..., 0]
    codes = np.stack([(eights >> bits * i).astype(np.uint8) for i in range(8)], -1)
    return (codes & (1 << bits) - 1).reshape(*outer, -1)[..., : 8 * size // bits]


def to_stream(codes: np.ndarray, bits: int) -> np.ndarray:
    """The inverse of `from_stream`, as bytes."""
    *outer, count = codes.shape
    codes = np.pad(codes, [(0, 0)] * len(outer) + [(0, -count % 8)]).reshape(*outer, -1, 8)
    eights = np.zeros(codes.shape[:-1], "<u8")
    for i in range(8):
        eights |= codes[..., i].astype(np.uint64) << bits * i
    data = eights[..., None].view(np.uint8)[..., :bits]
    return data.reshape(*outer, -1)[..., : count * bits // 8]


def group_size(config: Settings, columns: int, default: int = -1, key: str = "group_size") -> int:
    """How many columns share a scale. In a config, -1 means one group for the whole row."""
    size = config.count(key, default, least=-1)
    return size if size > 0 else columns


def group_count(columns: int, group: int) -> int:
    """The number of groups that cover `columns`, rounding up."""
    return -(-columns // group)


def _block_size(columns: int, group: int) -> int:
    """The number of weights in a block, which must divide the length of every group.

    A long group, such as a whole row, is cut into blocks that repeat its scale. This keeps the
    number of formats, each of which is compiled separately, small.
    """
    common = math.gcd(columns, min(group, columns))
    step = math.gcd(common, 32)
    return next((n for n in range(_LONG_BLOCK, common, step) if common % n == 0), common)
