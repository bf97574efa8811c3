"""The stored tensors that make one quantized weight, and their repacking into blocks, in NumPy."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NoReturn

import numpy as np

from q7x2 import quants
from q7x2.errors import Error, UnsupportedError
from q7x2.io.container import StoredTensor
from q7x2.io.settings import Settings
from q7x2.io.tensor import MisshapenError, Tensor, Values
from q7x2.quants.formats.table import match_name

Shape = tuple[int, ...]

# These only govern quantized activations, which q7x2 does not use.
_ACTIVATION_SCALES = (
    "input_scale",
    "input_global_scale",
    "input_zero_point",
    "activation_scale",
    "output_scale",
)
# The tensors that some scheme stores beside the codes, and that change the weight's values.
_COMPANIONS = (
    *("scales", "biases", "qzeros", "g_idx", "pre_quant_scale", "weight_scale", "weight_scale_2"),
    *("weight_scale_inv", "weight_global_scale", "weight_zero_point", "weight_g_idx"),
    "weight_shape",
)
_LONG_BLOCK = 128  # repeating a scale for every 128 weights adds at most a quarter bit to each
_SCALE_NAMES = {"F8_E4M3": "E4M3", "F8_E8M0": "E8M0", "U8": "E8M0"}


@dataclass
class Module:
    """One quantized weight's tensors. A scheme's reader asks for each of them with `need`.

    Attributes:
        name: The weight's name, such as `lm_head.weight`.
        prefix: What the names of its tensors start with, such as `lm_head.`. The rest of a name,
            such as `scales`, is called its leaf.
        codes: The tensor that holds the quantized values.
        stored: All the tensors of the checkpoint.
    """

    name: str
    prefix: str
    codes: StoredTensor
    stored: Mapping[str, StoredTensor]
    _claimed: list[str] = field(default_factory=list)

    @property
    def leaf(self) -> str:
        return self.codes.name.removeprefix(self.prefix)

    def has(self, leaf: str) -> bool:
        return self.prefix + leaf in self.stored

    def need(self, leaf: str, formats: Collection[str], *shapes: Shape) -> StoredTensor:
        """One of the module's tensors, which must have one of `shapes` if any are given."""
        name = self.prefix + leaf
        if (tensor := self.stored.get(name)) is None:
            raise self.damaged(f"lacks its companion {name!r}")
        self._claimed.append(name)
        if tensor.format not in formats:
            raise self.damaged(f"needs {name!r} as {' or '.join(formats)}, not {tensor.format!r}")
        if 0 in tensor.shape or (shapes and tensor.shape not in shapes):
            wanted = f"of shape {shapes[0]}" if shapes else "to hold values"
            raise self.damaged(f"needs {name!r} {wanted}, but its shape is {tensor.shape}")
        return tensor

    def unpacked_shape(self, bits: int) -> Shape:
        """`[..., N, K]`, for codes of `bits` bits that are packed along K."""
        *outer, words = self.codes.shape
        return (*outer, self.code_count(words, bits))

    def code_count(self, words: int, bits: int) -> int:
        """How many codes of `bits` bits fill `words` elements of the codes' tensor."""
        if not 2 <= bits <= 8:
            raise self.unsupported(f"{bits}-bit codes")
        count, rest = divmod(words * (32 if self.codes.format.endswith("32") else 8), bits)
        if rest or not count:
            raise self.damaged(f"has shape {self.codes.shape}, which fits no {bits}-bit codes")
        return count

    def sources(self) -> tuple[str, ...]:
        """`all_names`, after checking that the reader asked for every companion of the codes.

        One that was ignored would silently give wrong weights.
        """
        for leaf in _COMPANIONS:
            if self.has(leaf) and self.prefix + leaf not in self._claimed:
                raise self.unsupported(f"a scheme that also stores {leaf}")
        return self.all_names()

    def damaged(self, problem: str) -> MisshapenError:
        return MisshapenError(f"Quantized tensor {self.codes.name!r} {problem}.")

    def unsupported(self, what: str) -> UnsupportedError:
        return UnsupportedError(
            f"Tensor {self.codes.name!r} is quantized with {what}, which q7x2 cannot read. Use "
            "the float model, or a GGUF, MXFP4, NVFP4, MLX, FP8, GPTQ or AWQ (GEMM) version."
        )

    def all_names(self) -> tuple[str, ...]:
        """The names of the codes and then of every other tensor that belongs to the module."""
        leaves = _COMPANIONS + _ACTIVATION_SCALES
        present = [self.prefix + leaf for leaf in leaves if self.has(leaf)]
        return tuple(dict.fromkeys([self.codes.name, *self._claimed, *present]))


class Unreadable(Tensor):
    """A module that is damaged or unsupported. It raises that error only when it is used."""

    @classmethod
    def of(cls, module: Module, error: Error) -> "Unreadable":
        kind, message = type(error), str(error)

        def read() -> NoReturn:
            raise kind(message)

        sources = module.all_names()
        if module.name in module.stored and module.name not in sources:
            sources += (module.name,)
        return cls("UNREADABLE", module.codes.shape, read, sources)

    def reshaped(self, shape: Shape) -> Tensor:
        self.read()
        return self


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
