"""What an adapter does to a model's tensors, and merging that into them one tensor at a time."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from q7x2.errors import ArgumentError, UnsupportedError
from q7x2.io.names import EMBEDDING, HEAD
from q7x2.io.tensor import Sliceable, SliceReader, Tensor, slice_reader

_ROWS_AT_ONCE = 1024  # so that no product is as large as its matrix


@dataclass(frozen=True, eq=False)
class LowRank:
    """A change of `scale * b @ a` to a matrix of `shape`, which is `[..., N, K]`.

    `read` gives `a` `[..., rank, K]` and `b` `[..., N, rank]`, in float32.
    """

    shape: tuple[int, ...]
    rank: int
    scale: float
    read: Callable[[], tuple[np.ndarray, np.ndarray]]


@dataclass(frozen=True)
class Changes:
    """An adapter, by the GGUF names of the tensors that it changes.

    Under a tied head, a change to the embedding leaves the head as it was. The head follows only
    if it is listed too, with the very same object.

    Attributes:
        origin: The adapter's file or folder.
        alpha: The one that it states. Each `LowRank` has its own scale.
        whole: Tensors that replace the model's. Any factors are added to these.
        beside: The adapter's names for changes outside the text model, such as to a vision tower.
    """

    origin: Path
    architecture: str
    alpha: float
    factors: dict[str, LowRank]
    whole: dict[str, Tensor] = field(default_factory=dict)
    beside: list[str] = field(default_factory=list)

    def for_another_model(self, evidence: str) -> ArgumentError:
        return for_another_model(self.origin, evidence)


def for_another_model(adapter: Path, evidence: str) -> ArgumentError:
    return ArgumentError(
        f"The adapter {adapter} is for another model: {evidence}. "
        "Use the model that it was trained on."
    )


def merged(tensors: Mapping[str, Tensor], changes: Changes, is_tied: bool) -> dict[str, Tensor]:
    """The tensors that `changes` alters. A sum is float32, and is computed when it is read.

    A tied head that comes to differ from the embedding is among them, as a tensor of its own.
    """
    start, factors = dict(changes.whole), dict(changes.factors)
    if is_tied:
        if all(each.get(HEAD) is each.get(EMBEDDING) for each in (start, factors)):
            start.pop(HEAD, None)
            factors.pop(HEAD, None)
        else:
            start.setdefault(HEAD, tensors[EMBEDDING])
    result = dict(start)
    for name, change in factors.items():
        if (tensor := start.get(name) or tensors.get(name)) is None:
            raise changes.for_another_model(f"it changes {name!r:.200}, which the model lacks")
        if tensor.shape != change.shape:
            raise changes.for_another_model(
                f"its {name!r:.200} has shape {change.shape}, and the model's {tensor.shape}"
            )
        if tensor.format == "NVFP4" and name.removesuffix("weight") + "scale" in tensors:
            raise UnsupportedError(
                f"Tensor {name!r} is NVFP4 with a multiplier beside it, so an adapter cannot be "
                "merged into it. Start from the model's folder."
            )
        result[name] = _sum(tensor, change)
    return result


def _sum(tensor: Tensor, change: LowRank) -> Tensor:
    def read() -> np.ndarray:
        values, (a, b) = tensor.floats().astype(np.float32, order="C"), change.read()
        for start in range(0, values.shape[-2], _ROWS_AT_ONCE):
            rows = slice(start, start + _ROWS_AT_ONCE)
            values[..., rows, :] += (change.scale * b[..., rows, :]) @ a
        return values

    def open_reader() -> SliceReader:
        """Calibration reads one expert, or some rows, at a time."""
        base, (a, b) = slice_reader(tensor), change.read()
        return lambda i: base(i) + (change.scale * b[i]) @ (a[i] if a.ndim > 2 else a)

    return Tensor("F32", tensor.shape, Sliceable(read, open_reader), tensor.sources)
