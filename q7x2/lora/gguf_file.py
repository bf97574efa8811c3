"""LoRA adapters on disk, in llama.cpp's GGUF schema."""

import math
import re
from functools import partial
from typing import Any

import numpy as np

from q7x2.errors import SourceError, UnsupportedError
from q7x2.io.container import Container
from q7x2.io.gguf.rebalanced import mark_keys, mark_of
from q7x2.io.names import EMBEDDING
from q7x2.io.tensor import Tensor
from q7x2.lora.adapter import Adapter, LowRank

SUFFIXES = (".lora_a", ".lora_b")

_KIND = {"general.type": "adapter", "adapter.type": "lora"}
_ALPHA = "adapter.lora.alpha"
# By architecture, the matrices whose factors llama.cpp ignores, or aborts on.
_MISREAD = {
    "deepseek2": re.compile(r"output\.weight|.*\.attn_(?!output).*"),
    "nemotron_h_moe": re.compile(r".*\.ffn_latent_.*"),
    "glm4moe": re.compile(r".*\.(attn_output|ffn_down|ffn_down_shexp)\.weight"),
}


def read_gguf_adapter(container: Container) -> Adapter:
    path, metadata, tensors = container.origin, container.metadata, container.tensors
    if any(str(metadata.get(key)) != value for key, value in _KIND.items()):
        raise SourceError(f"{path} is not a LoRA adapter. Make one with q7x2.Lora, or with PEFT.")
    if "adapter.alora.invocation_tokens" in metadata:
        raise UnsupportedError(f"{path} is an adapter that tokens switch on, which q7x2 lacks.")
    alpha, architecture = metadata.get(_ALPHA, 0.0), metadata.get("general.architecture")
    if not (isinstance(alpha, float) and math.isfinite(alpha) and isinstance(architecture, str)):
        raise SourceError(f"{path} is damaged: its alpha or its architecture is invalid.")

    factors, notes = {}, []
    if norms := [name for name in tensors if name.endswith("_norm.weight")]:
        notes.append(
            f"{path} also holds {len(norms)} norms. As in llama.cpp, they are not applied."
        )
    for name in dict.fromkeys(name.rpartition(".")[0] for name in tensors if name not in norms):
        a, b = (tensors.get(name + suffix) for suffix in SUFFIXES)
        if a is None or b is None or not _are_factors(name, a.shape, b.shape):
            raise SourceError(f"{path} has no two factors of one rank for {name!r:.200}.")
        factors[name] = _low_rank(name, Tensor.stored(a), Tensor.stored(b), alpha)
    mark = mark_of(metadata)
    return Adapter(container.files[0], architecture, alpha, factors, mark=mark, notes=notes)


def misread_factors(adapter: Adapter) -> list[str]:
    """A sentence if llama.cpp would not apply all of the adapter's factors."""
    pattern = _MISREAD.get(adapter.architecture)
    return [
        f"In a {adapter.architecture} model, llama.cpp ignores or aborts on an adapter's factors "
        f"for {name!r}. For llama.cpp, merge the adapter with convert --lora."
        for name in adapter.factors
        if pattern and pattern.fullmatch(name)
    ][:1]


def adapter_keys(adapter: Adapter) -> dict[str, Any]:
    keys = {"general.architecture": adapter.architecture, **_KIND, _ALPHA: float(adapter.alpha)}
    return keys | mark_keys(adapter.mark)


def adapter_tensors(adapter: Adapter) -> dict[str, Tensor]:
    """The file's tensors, in float32. It holds the embedding's factors `(a, b)` as `(b, a.T)`."""

    def read(name: str, which: int) -> np.ndarray:
        a, b = adapter.factors[name].factors(adapter.alpha)
        return np.ascontiguousarray(((b, a.T) if name == EMBEDDING else (a, b))[which])

    tensors = {}
    for name, change in adapter.factors.items():
        *outer, rows, columns = change.shape
        shapes = [(*outer, change.rank, columns), (*outer, rows, change.rank)]
        if name == EMBEDDING:
            shapes = [(rows, change.rank), (columns, change.rank)]
        for which, key in enumerate(name + suffix for suffix in SUFFIXES):
            tensors[key] = Tensor("F32", shapes[which], partial(read, name, which), (key,))
    return tensors


def _low_rank(name: str, first: Tensor, second: Tensor, alpha: float) -> LowRank:
    def read() -> tuple[np.ndarray, np.ndarray]:
        a, b = (each.floats().astype(np.float32) for each in (first, second))
        return (b.T, a) if name == EMBEDDING else (a, b)

    rank, shape = second.shape[-1], (*second.shape[:-1], first.shape[-1])
    shape = (first.shape[0], second.shape[0]) if name == EMBEDDING else shape
    return LowRank(shape, rank, alpha / rank or 1.0, read)


def _are_factors(name: str, a: tuple[int, ...], b: tuple[int, ...]) -> bool:
    """Whether these are the shapes of LoRA factors: `[..., rank, K]` and `[..., N, rank]`."""
    a = a[::-1] if name == EMBEDDING else a
    return len(a) == len(b) > 1 and 0 not in a + b and a[:-1] == (*b[:-2], b[-1])
