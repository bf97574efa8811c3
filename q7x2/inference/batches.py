"""Tokens in batches of few shapes, and the activations that are kept for them between layers."""

import copy
import math
import mmap
import os
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.typing import ArrayLike
from numpy.typing import DTypeLike

from q7x2.errors import ArgumentError, OutputError
from q7x2.models.checks import check_context
from q7x2.models.model import Model
from q7x2.quants.array import checked_ids

LEAST_MAPPED_BYTES = 1 << 20  # a smaller array is not worth a file

CPU_TOKENS, ACCELERATOR_TOKENS = 512, 4096  # in a batch, unless one text is longer
Chunks = ArrayLike | Iterable[Sequence[int] | ArrayLike]


def scratch_array(shape: tuple[int, ...], dtype: DTypeLike, folder: Path | None) -> np.ndarray:
    """Zeros, in a file in `folder` or else in the system's folder for temporary files.

    The file has no name, so its space is freed with the array, even if the process is killed.
    """
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if size < LEAST_MAPPED_BYTES:
        return np.zeros(shape, dtype)
    try:
        with tempfile.TemporaryFile(dir=folder) as file:
            file.truncate(size)
            if hasattr(os, "posix_fallocate"):  # or a full disk would crash a later write
                os.posix_fallocate(file.fileno(), 0, size)
            mapping = mmap.mmap(file.fileno(), size)
    except OSError as error:
        remedy = "Free some space there" + ("" if folder else ", or set TMPDIR to another folder")
        raise OutputError(
            f"Cannot make a temporary file of {size / 1e6:,.0f} MB in "
            f"{folder or tempfile.gettempdir()}: {error.strerror}. {remedy}."
        ) from None
    return np.frombuffer(mapping, np.uint8).view(dtype).reshape(shape)


class Batch(NamedTuple):
    """Texts that run together. A text of length 0 fills up the last batch."""

    ids: np.ndarray  # [B, T]
    lengths: np.ndarray  # [B]
    patches: Any = None  # for a tower, the `Patches` that stand in for tokens
    states: Any = None  # for a draft, the main model's final state before each token

    @property
    def tokens(self) -> int:
        return int(self.lengths.sum())

    @property
    def mask(self) -> np.ndarray:
        """`[B, T]`, true at real tokens."""
        return np.arange(self.ids.shape[1]) < self.lengths[:, None]


def batch_tokens() -> int:
    return CPU_TOKENS if jax.default_backend() == "cpu" else ACCELERATOR_TOKENS


def padded_batches(ids: np.ndarray, lengths: np.ndarray, size: int | None = None) -> list[Batch]:
    """Texts `[n, T]` with their lengths `[n]`, in order, as batches of one shape."""
    size = size or max(1, batch_tokens() // ids.shape[1])
    missing = -len(ids) % size
    ids = np.pad(ids.astype(np.int32), ((0, missing), (0, 0))).reshape(-1, size, ids.shape[1])
    lengths = np.pad(lengths.astype(np.int32), (0, missing)).reshape(-1, size)
    return list(map(Batch, ids, lengths))


def in_batches(texts: Iterable[np.ndarray], devices: int = 1) -> list[Batch]:
    """Texts without padding, each `[T]` or `[n, T]`. Those of equal length keep their order.

    A batch has an equal share for each of the `devices`.
    """
    by_length: dict[int, list[np.ndarray]] = defaultdict(list)
    for text in texts:
        by_length[text.shape[-1]].append(text)
    batches = []
    for length, alike in by_length.items():
        ids, size = np.vstack(alike), devices * max(1, batch_tokens() // length)
        batches += padded_batches(ids, np.full(len(ids), length), size)
    return batches


class TokenValues:
    """A pytree of arrays `[B, T, ...]` for each of some batches, in scratch files.

    Attributes:
        rows: The pytree with all the batches' tokens along one axis, `[tokens, ...]`. It is None
            until a batch has been stored.
    """

    def __init__(self, batches: Sequence[Batch], folder: Path | None) -> None:
        self._batches, self._folder = batches, folder
        self._starts = np.cumsum([0, *(batch.ids.size for batch in batches)]).tolist()
        self.rows: Any = None

    def allocate(self, like: Any) -> None:
        """Fill every batch with zeros, in the form of one batch's values `like`."""
        self.rows = jax.tree.map(
            lambda leaf: scratch_array(
                (self._starts[-1], *leaf.shape[2:]), leaf.dtype, self._folder
            ),
            like,
        )

    def flat(self) -> np.ndarray:
        return self.rows

    def view(self, number: int) -> Any:
        """A batch's values, to be changed in place."""
        span, shape = slice(*self._starts[number : number + 2]), self._batches[number].ids.shape
        return jax.tree.map(lambda rows: rows[span].reshape(*shape, *rows.shape[1:]), self.rows)

    def __getitem__(self, number: int) -> Any:
        """A copy, since a CPU's program may return the very memory that it was given."""
        return jax.tree.map(np.array, self.view(number))

    def __setitem__(self, number: int, values: Any) -> None:
        if self.rows is None:
            self.allocate(values)
        jax.tree.map(np.copyto, self.view(number), jax.device_get(values))

    def add(self, number: int, values: Any) -> None:
        if self.rows is None:
            self.allocate(values)
        self[number] = jax.tree.map(np.add, self.view(number), jax.device_get(values))

    def first(self, count: int) -> "TokenValues":
        """A view of the first batches' values."""
        view = TokenValues(self._batches[:count], self._folder)
        view.rows = jax.tree.map(
            lambda rows: rows[: self._starts[min(count, len(self._batches))]], self.rows
        )
        return view

    def cleared(self) -> "TokenValues":
        """Zeros of the same form."""
        zeros = copy.copy(self)
        zeros.allocate(self.view(0))
        return zeros


class DeviceValues(TokenValues):
    """The same, on the device, for a model that is resident there. They have no `rows`."""

    def __init__(self) -> None:
        self._values: dict[int, Any] = {}

    def flat(self) -> np.ndarray:
        return np.concatenate([np.vstack(each) for each in jax.device_get(self._values).values()])

    def view(self, number: int) -> Any:
        return self._values[number]

    __getitem__ = view

    def __setitem__(self, number: int, values: Any) -> None:
        self._values[number] = values


def padded_chunks(model: Model, chunks: Chunks) -> tuple[np.ndarray, np.ndarray]:
    """Checked ids `[n, T]`, padded to the longest chunk, and each chunk's length `[n]`."""
    wrong = ArgumentError(
        "Chunks must be an integer array [chunks, tokens] or a list of id lists, none of them "
        "empty. q7x2.text_chunks makes them from text."
    )
    try:
        # A device array is copied whole, which is faster than row by row.
        on_host: Any = np.asarray(chunks) if hasattr(chunks, "shape") else chunks
        rows = [np.asarray(row) for row in on_host]
    except (TypeError, ValueError):
        raise wrong from None
    if not rows or any(row.ndim != 1 or not row.size or row.dtype.kind not in "iu" for row in rows):
        raise wrong
    lengths = np.array([len(row) for row in rows], np.int32)
    check_context(model, int(lengths.max()))
    ids = np.zeros((len(rows), lengths.max()), np.int64)
    for padded, row in zip(ids, rows, strict=True):
        padded[: len(row)] = row
    checked_ids(ids, model.spec.vocab_size, "Token id")
    return ids.astype(np.int32), lengths
