"""LoRA adapters on disk, in llama.cpp's GGUF schema."""

import math
from collections.abc import Mapping
from typing import Any, BinaryIO

import numpy as np

from q7x2.errors import SourceError, UnsupportedError, warn
from q7x2.io.container import Container, StoredTensor, TensorInfo
from q7x2.io.gguf.rebalanced import check_marks, mark_keys
from q7x2.io.gguf.writer import write_gguf
from q7x2.io.names import EMBEDDING

SUFFIXES = (".lora_a", ".lora_b")

_KIND = {"general.type": "adapter", "adapter.type": "lora"}
_ALPHA = "adapter.lora.alpha"


def stored_factors(container: Container) -> tuple[dict[str, tuple[StoredTensor, ...]], float, str]:
    """An adapter's factors `(A, B)` by weight name, its alpha, and the model's architecture."""
    path, metadata, tensors = container.origin, container.metadata, container.tensors
    if any(str(metadata.get(key)) != value for key, value in _KIND.items()):
        raise SourceError(f"{path} is not a LoRA adapter. Make one with q7x2.Lora, or with PEFT.")
    if "adapter.alora.invocation_tokens" in metadata:
        raise UnsupportedError(f"{path} is an adapter that tokens switch on, which q7x2 lacks.")
    alpha, architecture = metadata.get(_ALPHA, 0.0), metadata.get("general.architecture")
    if not (isinstance(alpha, float) and math.isfinite(alpha) and isinstance(architecture, str)):
        raise SourceError(f"{path} is damaged: its alpha or its architecture is invalid.")

    factors: dict[str, tuple[StoredTensor, ...]] = {}
    if norms := [name for name in tensors if name.endswith("_norm.weight")]:
        warn(f"{path} also holds {len(norms)} norms. As in llama.cpp, they are not applied.")
    for name in dict.fromkeys(name.rpartition(".")[0] for name in tensors if name not in norms):
        a, b = (tensors.get(name + suffix) for suffix in SUFFIXES)
        if a is None or b is None or not _are_factors(name, a.shape, b.shape):
            raise SourceError(f"{path} has no two factors of one rank for {name!r:.200}.")
        factors[name] = a, b
    return factors, alpha, architecture


def write_adapter(
    stream: BinaryIO,
    factors: Mapping[str, tuple[np.ndarray, ...]],
    alpha: float,
    architecture: str,
    mark: str,
) -> None:
    arrays = {
        name + suffix: np.asarray(factor, np.float32)
        for name, pair in factors.items()
        for suffix, factor in zip(SUFFIXES, as_stored(name, *pair), strict=True)
    }
    infos = [TensorInfo(name, "F32", values.shape) for name, values in arrays.items()]
    write_gguf(stream, adapter_keys(alpha, architecture) | mark_keys(mark), infos, arrays.values())


def check_adapter_mark(own: str, of_model: str) -> None:
    remedy = "Use the model that it was trained on, or merge it first: convert --lora --rebalance."
    check_marks("The adapter", own, of_model, remedy)


def as_stored(name: str, a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A file holds the embedding's factors `(a, b)` as `(b, a.T)`, with `rank` last in both."""
    return (b, a.T) if name == EMBEDDING else (a, b)


def adapter_keys(alpha: float, architecture: str) -> dict[str, Any]:
    return {"general.architecture": architecture, **_KIND, _ALPHA: float(alpha)}


def _are_factors(name: str, a: tuple[int, ...], b: tuple[int, ...]) -> bool:
    """Whether these are the shapes of LoRA factors: `[..., rank, K]` and `[..., N, rank]`."""
    a = a[::-1] if name == EMBEDDING else a
    return len(a) == len(b) > 1 and 0 not in a + b and a[:-1] == (*b[:-2], b[-1])
