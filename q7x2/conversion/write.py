"""The files of a conversion: their exact sizes, and writing them."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from q7x2.errors import ArgumentError
from q7x2.io.container import TensorData, TensorInfo
from q7x2.io.gguf.writer import Shard, gguf_size, plan_shards, save_gguf
from q7x2.io.paths import StrPath
from q7x2.io.progress import progress_bar
from q7x2.io.tensor import FLOAT_FORMATS, Slabs, Tensor
from q7x2.models.recipes import writing_order
from q7x2.quants.formats.table import DTYPES
from q7x2.source import Source

_CHECKED_AT_ONCE = 1 << 18  # values; few enough that the temporary array stays in cache


@dataclass(frozen=True)
class Conversion:
    """What `convert` wrote, or in a dry run would write.

    Attributes:
        files: One file, or the shards in order. Empty in a dry run without a path.
        size: The bytes of all the files.
        bits_per_weight: Over all tensors and without the header, as llama.cpp counts.
        formats: Each tensor's format, in the order of the file.
        fallbacks: The format that was wanted for each tensor whose rows do not fit it.
        kl_divergence: After calibrating, the file's KL divergence from the source, on tokens
            that calibration did not learn from. Otherwise None.
        output_error: The same for an embedder, as one minus the cosine of its vectors, and for a
            reranker, as half the squared error of its scores.
        shapes: Each tensor's shape.
        mmproj: The same facts about the vision tower's file, if one was asked for. The other
            fields leave that file out.
        peak_memory: In a dry run, an estimate of the most bytes that the real run would allocate.
            Otherwise None, as are the next two.
        disk_space: The bytes that it needs beside the output, for all files and saved progress.
        download: The bytes of weights that it would download.
        change_kept: After merging an adapter, the share of its change that survived rounding: the
            stored change's projection on the adapter's. It leaves out matrices that are in F32 or
            that calibration rounds, and is None if there are no others.
        seconds: In a dry run, an estimate of the real run's time on this machine, without the
            download. Otherwise None.
    """

    files: tuple[Path, ...]
    size: int
    bits_per_weight: float
    formats: dict[str, str] = field(repr=False)
    fallbacks: dict[str, str] = field(repr=False)
    kl_divergence: float | None = None
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict, repr=False)
    output_error: float | None = None
    mmproj: "Conversion | None" = field(default=None, repr=False)
    peak_memory: int | None = None
    disk_space: int | None = None
    download: int | None = None
    change_kept: float | None = None
    seconds: float | None = None

    def to_dict(self) -> dict[str, Any]:
        """The fields, other than `shapes`, as plain values that `json.dumps` takes."""
        values = {name: value for name, value in vars(self).items() if name != "shapes"}
        tower = self.mmproj and self.mmproj.to_dict()
        return values | {"files": [str(file) for file in self.files], "mmproj": tower}


def exact_size(
    metadata: Mapping[str, Any], tensors: Mapping[str, Tensor], formats: Mapping[str, str]
) -> int:
    """The bytes of one file that holds the tensors in `formats`, and the others as they are."""
    return gguf_size(metadata, _infos(tensors, formats))


def plan_files(
    path: StrPath, metadata: Mapping[str, Any], tensors: Mapping[str, Tensor], **limits: int | None
) -> list[Shard]:
    """The files that hold `metadata` and the tensors as they are, within `plan_shards`' limits."""
    return plan_shards(path, metadata, _infos(tensors, {}), **limits)


def summarize(shards: Sequence[Shard], fallbacks: Mapping[str, str]) -> Conversion:
    infos = tuple(info for shard in shards for info in shard.infos)
    return Conversion(
        files=tuple(shard.path for shard in shards),
        size=sum(shard.size for shard in shards),
        bits_per_weight=8 * sum(info.nbytes for info in infos) / max(_weight_count(infos), 1),
        formats={info.name: info.format for info in infos},
        fallbacks=dict(fallbacks),
        shapes={info.name: info.shape for info in infos},
    )


def write_files(
    shards: Sequence[Shard],
    tensors: Mapping[str, Tensor],
    overwrite: bool = False,
    inputs: Iterable[StrPath] = (),
    progress: bool = False,
    source: Source | None = None,
) -> None:
    """Write the planned files atomically, with one tensor in memory at a time.

    They appear only if `source` is still as it was opened when its last tensor has been written.
    """
    infos = [info for shard in shards for info in shard.infos]
    with progress_bar("Converting", _weight_count(infos), "weights", progress) as bar:

        def checked(info: TensorInfo, blocks: np.ndarray) -> np.ndarray:
            if info.format in FLOAT_FORMATS:
                _check_finite(blocks, info)
            bar.update(math.prod(info.shape) * blocks.nbytes // max(info.nbytes, 1))
            return blocks

        def read(info: TensorInfo) -> TensorData:
            if isinstance(slabs := tensors[info.name].read_blocks, Slabs):
                return map(partial(checked, info), slabs.in_turn())
            return checked(info, tensors[info.name].blocks())

        def arrays() -> Iterator[TensorData]:
            yield from map(read, infos)
            if source is not None:
                source.check_unchanged()

        save_gguf(shards, arrays(), overwrite=overwrite, inputs=inputs)


def _infos(tensors: Mapping[str, Tensor], formats: Mapping[str, str]) -> list[TensorInfo]:
    return [
        TensorInfo(name, formats.get(name, tensors[name].format), tensors[name].shape)
        for name in writing_order(tensors)
    ]


def _weight_count(infos: Iterable[TensorInfo]) -> int:
    return sum(math.prod(info.shape) for info in infos)


def _check_finite(blocks: np.ndarray, info: TensorInfo) -> None:
    """Refuse NaN and infinity in floats that are only copied, which no quantizer has checked.

    NumPy is slow on 16-bit floats, so this compares their bits as integers: without the sign, the
    bits of NaN and infinity are larger than those of any finite value.
    """
    dtype = DTYPES[info.format]
    bits = blocks.reshape(-1).view(f"u{dtype.itemsize}")
    infinity = np.array(np.inf, dtype).view(bits.dtype)
    without_sign = np.iinfo(bits.dtype).max >> 1
    for start in range(0, len(bits), _CHECKED_AT_ONCE):
        if (bits[start : start + _CHECKED_AT_ONCE] & without_sign).max() >= infinity:
            raise ArgumentError(
                f"Cannot write tensor {info.name!r}: it holds NaN or infinite values. "
                "Download or train the model again."
            )
