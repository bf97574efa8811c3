"""Keeping the grid of a model that was trained for Q4_0, and is published in floats."""

from collections.abc import Collection, Mapping
from functools import partial

import numpy as np

from q7x2.conversion.plan_file import matrices
from q7x2.errors import Notes
from q7x2.io.tensor import FLOAT_FORMATS, Tensor, slice_reader
from q7x2.quants.quantizers.grids import BLOCK, encode_on_grid, is_on_grid

GRID_FORMAT = "Q4_0"
SAMPLE_WEIGHTS = 1 << 14


def trained_grids(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The float matrices that lie on a Q4_0 grid, in Q4_0.

    Few models have any. So the others are read only if the first `ffn_down` is one.
    """
    floats = {
        name: tensor
        for name in matrices(tensors)
        if (tensor := tensors[name]).format in FLOAT_FORMATS and tensor.shape[-1] % BLOCK == 0
    }
    witness = next((tensor for name, tensor in floats.items() if ".ffn_down" in name), None)
    if witness is None or not _is_on_grid(witness):
        return {}
    return {
        name: Tensor.from_blocks(
            GRID_FORMAT, each.shape, partial(_blocks, name, each), each.sources
        )
        for name, each in floats.items()
        if _is_on_grid(each)
    }


def grid_notes(found: Collection[str], formats: Mapping[str, str], is_rebalanced: bool) -> Notes:
    """Which of the tensors that were `found` on a grid keep it."""
    kept = [name for name in found if formats[name] == GRID_FORMAT and not is_rebalanced]
    lost = [name for name in found if name not in kept and formats[name] not in FLOAT_FORMATS]
    if not kept and not lost:
        return []
    message = (
        f"{len(found)} matrices lie on a Q4_0 grid, as quantization-aware training leaves them."
    )
    if kept:
        message += f" {len(kept)} are written with their trained scales and codes."
    if lost:
        message += f" {len(lost)} are rounded again. The recipe Q4_0 keeps them nearly exact"
        message += ", without --rebalance." if is_rebalanced else "."
    return [message]


def _is_on_grid(tensor: Tensor) -> bool:
    """Judged by the first rows of the first matrix."""
    read, rows = slice_reader(tensor), slice(max(1, SAMPLE_WEIGHTS // tensor.shape[-1]))
    return is_on_grid(read(rows) if len(tensor.shape) == 2 else read(0)[rows])


def _blocks(name: str, tensor: Tensor) -> np.ndarray:
    return encode_on_grid(tensor.floats(), name=f"tensor {name!r}")
