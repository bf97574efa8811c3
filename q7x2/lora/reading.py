"""Opening an adapter of either kind, and finding the model that it belongs to.

A PEFT adapter as factors alone, which is all that a `Lora` or a GGUF adapter can hold.
"""

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from q7x2.errors import ArgumentError, Error, SourceError, UnsupportedError, naming_place, warn
from q7x2.io.checkpoint import Checkpoint
from q7x2.io.container import Container, StoredTensor
from q7x2.io.gguf.rebalanced import mark_of
from q7x2.io.names import EMBEDDING, HEAD, layer_of
from q7x2.io.paths import StrPath, expand_home
from q7x2.io.sources import (
    PEFT_CONFIG,
    PEFT_WEIGHTS,
    hub_id_of,
    is_peft,
    open_container,
    open_headers,
)
from q7x2.io.tensor import Tensor
from q7x2.io.text import read_json
from q7x2.lora.adapter import Changes, LowRank, for_another_model, merged
from q7x2.lora.gguf_file import stored_factors
from q7x2.lora.peft import Peft, read_peft
from q7x2.lora.peft_mapping import translated
from q7x2.models.expected import expected_tensors
from q7x2.models.families import family_of_config
from q7x2.models.mapping.bindings import Bindings, bind

_ROWS_AT_ONCE = 1024
# A copy of the base's embedding may have passed through bfloat16 or float16 in training.
_RELATIVE, _ABSOLUTE = 2**-7, 2**-24


def open_adapter(
    source: StrPath, opener: Callable[[StrPath], Container] = open_container
) -> Container:
    """Open a GGUF adapter, a PEFT folder or either of its two files, or a Hub id of one."""
    if isinstance(source, str | os.PathLike) and hub_id_of(source) is None:
        path = expand_home(source)
        folder = path.parent if path.name == PEFT_CONFIG else path
        if os.path.lexists(folder / PEFT_WEIGHTS):  # the folder may hold a model too
            source = folder / PEFT_WEIGHTS
    container = opener(source)
    if container.kind == "safetensors" and not is_peft(container):
        raise SourceError(
            f"{container.origin} is not a LoRA adapter. Give a GGUF adapter, or a folder with "
            f"PEFT's {PEFT_CONFIG} and {PEFT_WEIGHTS}."
        )
    return container


def adapter_files(source: StrPath) -> list[Path]:
    """The files that decide what an adapter does."""
    with open_adapter(source) as adapter:
        return [*adapter.files, *([adapter.folder / PEFT_CONFIG] if adapter.folder else [])]


def gguf_changes(adapter: Container) -> Changes:
    stored, alpha, architecture = stored_factors(adapter)

    def low_rank(name: str, first: StoredTensor, second: StoredTensor) -> LowRank:
        def read() -> tuple[np.ndarray, np.ndarray]:
            a, b = (Tensor.stored(each).floats().astype(np.float32) for each in (first, second))
            return (b.T, a) if name == EMBEDDING else (a, b)

        rank, shape = second.shape[-1], (*second.shape[:-1], first.shape[-1])
        shape = (first.shape[0], second.shape[0]) if name == EMBEDDING else shape
        return LowRank(shape, rank, alpha / rank or 1.0, read)

    factors = {name: low_rank(name, *pair) for name, pair in stored.items()}
    return Changes(adapter.files[0], architecture, alpha, factors)


def peft_changes(adapter: Container, base: Bindings, *, compare: bool = True) -> Changes:
    """A PEFT adapter's changes to `base`.

    With `compare`, saved copies of the base's own tensors are dropped, which means reading both.
    """
    peft = read_peft(adapter)
    _check_family(peft, base)
    changes = translated(peft, base)

    def is_copy(name: str, tensor: Tensor) -> bool:
        original = base.tensors.get(name) or base.tensors[EMBEDDING]  # a tied head is that
        may_be = tensor.shape == original.shape and not peft.was_trained(tensor.sources[0])
        return compare and may_be and len(tensor.shape) == 2 and _are_close(tensor, original)

    whole = {name: tensor for name, tensor in changes.whole.items() if not is_copy(name, tensor)}
    return replace(changes, whole=whole)


def base_of(peft: Peft) -> StrPath:
    """The source that the adapter names as its base model."""
    remedy = "Give the model that it was trained on with --base (base= in Python)."
    if peft.base is None:
        raise ArgumentError(f"{peft.config.origin} does not name its base model. {remedy}")
    if hub_id_of(peft.base) is not None:
        revision = peft.config.values.get("revision")
        return f"{peft.base}@{revision}" if revision else peft.base
    if not os.path.exists(expand_home(peft.base)):  # noqa: PTH110 (Path.exists can raise)
        raise SourceError(
            f"{peft.config.origin} names the base model {peft.base!r:.200}, which is not on this "
            f"machine. {remedy}"
        )
    return peft.base


def _check_family(peft: Peft, base: Bindings) -> None:
    """Two families can have the same names and shapes. A base that is at hand tells them apart."""
    named = base.spec.architecture
    with suppress(Error):  # the base is usually on the Hub, or on another machine
        config = expand_home(peft.base or peft.folder) / "config.json"
        named = family_of_config(read_json(config), str(config))[0].architecture
    if named != base.spec.architecture:
        evidence = f"it was trained on a {named} model, not on a {base.spec.architecture} one"
        raise for_another_model(Path(peft.folder), evidence)


def _are_close(first: Tensor, second: Tensor) -> bool:
    left, right = first.floats(), second.floats()
    pieces = (slice(start, start + _ROWS_AT_ONCE) for start in range(0, len(left), _ROWS_AT_ONCE))
    return all(
        np.allclose(left[rows].astype("f4"), right[rows].astype("f4"), _RELATIVE, _ABSOLUTE)
        for rows in pieces
    )


Arrays = dict[str, tuple[np.ndarray, np.ndarray]]


def read_factors(source: StrPath, base: StrPath | None) -> tuple[Arrays, float, str, str]:
    """An adapter of either kind as a `Lora`'s fields: factors, alpha, architecture and mark."""
    with open_adapter(source) as adapter:
        if adapter.kind == "gguf":
            return *as_fields(gguf_changes(adapter)), mark_of(adapter.metadata)
        with open_base(adapter, base) as checkpoint:
            return *as_fields(only_factors(adapter, checkpoint, bind(checkpoint))), ""


def as_fields(changes: Changes) -> tuple[Arrays, float, str]:
    factors = {name: scaled(change, changes.alpha) for name, change in changes.factors.items()}
    return factors, changes.alpha, changes.architecture


def scaled(change: LowRank, alpha: float) -> tuple[np.ndarray, np.ndarray]:
    """Factors that have the change's effect under a scale of `alpha / rank`, where 0 means 1."""
    a, b = change.read()
    return a, b * np.float32(change.scale / (alpha / change.rank or 1))


def open_base(adapter: Container, base: StrPath | None, *, download: bool = True) -> Checkpoint:
    """A PEFT adapter's base model. Its weights are fetched only to compare whole tensors with."""
    peft = read_peft(adapter)
    opener = open_container if peft.whole and download else partial(open_headers, tokenizer=False)
    if base is not None:
        return Checkpoint(opener(base))
    named = base_of(peft)
    with naming_place(f"The base model of {peft.folder} (name another with --base, or base=)"):
        return Checkpoint(opener(named))


def only_factors(adapter: Container, checkpoint: Checkpoint, base: Bindings) -> Changes:
    """A PEFT adapter's changes, with each matrix that it saves whole as factors of full rank.

    `base` is the bound `checkpoint`.
    """
    base.check_complete()
    is_at_hand = not (adapter.remote_bytes or checkpoint.container.remote_bytes)
    changes = peft_changes(adapter, base, compare=is_at_hand)
    if not is_at_hand:  # a dry run takes whatever was not trained for a copy
        peft = read_peft(adapter)
        trained = {n: t for n, t in changes.whole.items() if peft.was_trained(t.sources[0])}
        changes = replace(changes, whole=trained)
    matrices = {name for name, each in expected_tensors(base.spec).items() if each.is_matrix}
    for name in (*changes.factors, *changes.whole):
        if problem := _obstacle(name, name in matrices, changes, base):
            raise needs_merging(changes, problem)
    warn_of_towers(changes)
    sums = merged(base.tensors, changes, base.spec.tied)
    exact = {name: _difference(sums[name], base.tensors[name]) for name in changes.whole}
    return replace(changes, factors=changes.factors | exact, whole={})


def warn_of_towers(changes: Changes) -> None:
    if changes.beside:
        warn(
            f"Only the adapter's changes to the text model are applied. Left out: "
            f"{len(changes.beside)} tensors, such as {changes.beside[0]!r:.200}."
        )


def _obstacle(name: str, is_matrix: bool, changes: Changes, base: Bindings) -> str | None:
    """Why factors cannot express the change to the tensor `name`, if they cannot."""
    if name not in base.tensors:
        return "changes a head that is tied to the embedding"
    if name in changes.whole and changes.whole[name].shape != base.tensors[name].shape:
        return "resizes the vocabulary"
    is_adaptable = layer_of(name) is not None or name in (EMBEDDING, HEAD)
    if not (is_adaptable and is_matrix):
        return f"changes {name!r}, which is not a projection"
    return None


def needs_merging(changes: Changes, problem: str) -> Error:
    return UnsupportedError(
        f"{changes.origin} {problem}, and low-rank factors cannot express that. "
        f"Merge it instead: q7x2 convert BASE --lora {changes.origin}"
    )


def _difference(new: Tensor, old: Tensor) -> LowRank:
    """`new - old`, as itself times the identity."""
    *outer, rows, columns = new.shape
    rank = min(rows, columns)

    def read() -> tuple[np.ndarray, np.ndarray]:
        difference = new.floats().astype(np.float32) - old.floats().astype(np.float32)
        identity = np.broadcast_to(np.eye(rank, dtype=np.float32), (*outer, rank, rank))
        return (identity, difference) if rank == columns else (difference, identity)

    return LowRank(new.shape, rank, 1.0, read)
