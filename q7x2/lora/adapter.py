"""An adapter as changes to a model's tensors, whichever file it came from, and the one merge."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from q7x2.errors import ArgumentError, Notes, UnsupportedError
from q7x2.io.gguf.rebalanced import check_marks
from q7x2.io.names import EMBEDDING, HEAD, layer_of
from q7x2.io.tensor import Sliceable, SliceReader, Tensor, slice_reader
from q7x2.models.expected import expected_tensors
from q7x2.models.mapping.bindings import Bindings
from q7x2.models.spec import ModelSpec
from q7x2.quants.formats.table import SCALED_FORMATS

_ROWS_AT_ONCE = 1024  # so that no product is as large as its matrix
_SCALED_IN_GEMMA4 = ("ffn_gate_inp.weight", "ffn_down_exps.weight")


@dataclass(frozen=True, eq=False)
class LowRank:
    """A change of `scale * b @ a` to a matrix of `shape`, which is `[..., N, K]`.

    `read` gives `a` `[..., rank, K]` and `b` `[..., N, rank]`, in float32. DoRA's `magnitude`
    gives the norms that the sum's rows `[..., N, 1]` or columns `[..., 1, K]` are scaled to. An
    `Adapter` holds such a result as a whole tensor.
    """

    shape: tuple[int, ...]
    rank: int
    scale: float
    read: Callable[[], tuple[np.ndarray, np.ndarray]]
    magnitude: Callable[[], np.ndarray] | None = None

    def factors(self, alpha: float) -> tuple[np.ndarray, np.ndarray]:
        """Factors that have this effect under a scale of `alpha / rank`, where 0 means 1."""
        a, b = self.read()
        return a, b * np.float32(self.scale / (alpha / self.rank or 1))


@dataclass(frozen=True)
class Adapter:
    """An adapter, by the GGUF names of the tensors that it changes.

    Under a tied head, a change to the embedding leaves the head as it was. The head follows only
    if it is listed too, with the very same object.

    Attributes:
        origin: The adapter's file or folder.
        alpha: The one that it states. Each `LowRank` has its own scale.
        whole: Tensors that replace the model's. Any factors are added to these.
        beside: The adapter's names for its changes to a vision tower.
        mark: That of the rebalanced model that it was made for.
    """

    origin: Path
    architecture: str
    alpha: float
    factors: dict[str, LowRank]
    whole: dict[str, Tensor] = field(default_factory=dict)
    beside: list[str] = field(default_factory=list)
    mark: str = ""
    notes: Notes = field(default_factory=list)

    def split(self, tensors: Mapping[str, Tensor]) -> tuple["Adapter", "Adapter"]:
        """What must be merged into `tensors`, and the factors that can then run beside them."""
        whole = dict(self.whole)
        if HEAD in self.factors and HEAD not in tensors:  # another object unties it
            whole[HEAD] = replace(whole.get(HEAD) or tensors[EMBEDDING])
        return replace(self, factors={}, whole=whole), replace(self, whole={})

    def needs_merging(self, problem: str) -> UnsupportedError:
        return UnsupportedError(
            f"{self.origin} {problem}, and low-rank factors cannot express that. "
            f"Merge it instead: q7x2 convert BASE --lora {self.origin}"
        )


def for_another_model(adapter: Path, evidence: str) -> ArgumentError:
    return ArgumentError(
        f"The adapter {adapter} is for another model: {evidence}. "
        "Use the model that it was trained on."
    )


def merged(tensors: Mapping[str, Tensor], adapter: Adapter, is_tied: bool) -> dict[str, Tensor]:
    """The tensors that `adapter` alters. A sum is float32, and is computed when it is read.

    A tied head that comes to differ from the embedding is among them, as a tensor of its own.
    """
    start, factors = dict(adapter.whole), dict(adapter.factors)
    if is_tied:
        if all(each.get(HEAD) is each.get(EMBEDDING) for each in (start, factors)):
            start.pop(HEAD, None)
            factors.pop(HEAD, None)
        else:
            start.setdefault(HEAD, tensors[EMBEDDING])
    result = dict(start)
    for name, change in factors.items():
        if (tensor := start.get(name) or tensors.get(name)) is None:
            raise for_another_model(
                adapter.origin, f"it changes {name!r:.200}, which the model lacks"
            )
        if tensor.shape != change.shape:
            raise for_another_model(
                adapter.origin,
                f"its {name!r:.200} has shape {change.shape}, and the model's {tensor.shape}",
            )
        result[name] = _sum(tensor, change)
    for name in filter(tensors.__contains__, result):
        if multiplier_of(name, format := tensors[name].format) in tensors:
            raise UnsupportedError(
                f"Tensor {name!r} is {format} with a multiplier beside it, so an adapter cannot be "
                "merged into it. Start from the model's folder."
            )
    return result


def multiplier_of(name: str, format: str) -> str | None:
    """The name of any `.scale` tensor that is part of this matrix, and must not scale a change.

    Gemma 4 has weights of its own under such names, and those do apply to an adapter's change.
    """
    is_models_own = name.endswith(_SCALED_IN_GEMMA4) and format not in SCALED_FORMATS
    return None if is_models_own else name.removesuffix("weight") + "scale"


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


def with_adapter(
    spec: ModelSpec, tensors: Mapping[str, Tensor], adapter: Adapter | None
) -> tuple[ModelSpec, Mapping[str, Tensor]]:
    """A model's spec and all its tensors, with any adapter merged in."""
    if adapter is None:
        return spec, tensors
    tensors = {**tensors, **merged(tensors, adapter, spec.tied)}
    is_tied, rows = spec.tied and HEAD not in tensors, tensors[EMBEDDING].shape[0]
    return replace(spec, tied=is_tied, vocab_size=rows), tensors


def only_factors(adapter: Adapter, base: Bindings[ModelSpec]) -> Adapter:
    """The adapter with each whole matrix as factors of full rank, for a `Lora` or a GGUF."""
    expected = expected_tensors(base.spec)
    if adapter.beside:
        raise UnsupportedError(
            f"{adapter.origin} changes the vision tower, as in {adapter.beside[0]!r:.200}, and a "
            "Lora or a GGUF adapter holds only the text model's factors. Merge it instead: "
            f"q7x2 convert BASE --lora {adapter.origin} --mmproj OUT"
        )
    for name in (*adapter.factors, *adapter.whole):
        if name not in base.tensors:
            raise adapter.needs_merging("changes a head that is tied to the embedding")
        if name in adapter.whole and adapter.whole[name].shape != base.tensors[name].shape:
            raise adapter.needs_merging("resizes the vocabulary")
        is_adaptable = layer_of(name) is not None or name in (EMBEDDING, HEAD)
        if not (is_adaptable and expected[name].is_matrix):
            raise adapter.needs_merging(f"changes {name!r}, which is not a projection")
    sums = merged(base.tensors, adapter, base.spec.tied)
    exact = {name: _difference(sums[name], base.tensors[name]) for name in adapter.whole}
    return replace(adapter, factors=adapter.factors | exact, whole={})


def check_adapter_mark(own: str, of_model: str) -> None:
    remedy = "Use the model that it was trained on, or merge it first: convert --lora --rebalance."
    check_marks("The adapter", own, of_model, remedy)


def _difference(new: Tensor, old: Tensor) -> LowRank:
    """`new - old`, as itself times the identity."""
    *outer, rows, columns = new.shape
    rank = min(rows, columns)

    def read() -> tuple[np.ndarray, np.ndarray]:
        difference = new.floats().astype(np.float32) - old.floats().astype(np.float32)
        identity = np.broadcast_to(np.eye(rank, dtype=np.float32), (*outer, rank, rank))
        return (identity, difference) if rank == columns else (difference, identity)

    return LowRank(new.shape, rank, 1.0, read)
