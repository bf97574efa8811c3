"""The importance matrix: the mean squared input at each column of each weight.

An error in a column with large inputs changes the output more, so quantizers round it better.
"""

import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any, BinaryIO, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from q7x2.arguments import checked_count
from q7x2.errors import ArgumentError, OutputError
from q7x2.io.atomic import atomic_write
from q7x2.io.gguf.imatrix_file import Contents, Entry, read_imatrix, write_imatrix
from q7x2.io.gguf.rebalanced import check_marks
from q7x2.io.paths import StrPath
from q7x2.models.taps import Site

MARK = "rebalanced"  # among the fingerprints, the mark of a rebalanced model


class TensorStatistics(NamedTuple):
    """A summary of one weight's entry. A dense weight counts as one expert.

    Attributes:
        experts_reached: How many of the experts received at least one input.
        inputs: How many input vectors were summed, over all experts.
        fewest_inputs: How many the least used expert received.
        mean: The mean squared input, averaged over the columns of the reached experts.
        minimum: The least mean squared input of those columns.
        maximum: The greatest.
        active: The share of those columns whose input was ever nonzero.
    """

    name: str
    columns: int
    experts: int
    experts_reached: int
    inputs: int
    fewest_inputs: int
    mean: float
    minimum: float
    maximum: float
    active: float


class Imatrix:
    """Sums of squared inputs for each weight, by GGUF name, such as `blk.0.ffn_up.weight`.

    `collect_imatrix` fills one from a q7x2 model; `add` and `add_experts` do so from any other.
    Totals are kept on the host in float64.

    Attributes:
        datasets: The names of the calibration texts.
        chunk_count: How many chunks were run.
        chunk_size: The tokens in a chunk.

    Example:
        ```python
        imatrix = q7x2.Imatrix(datasets="my text")
        imatrix.add("blk.0.ffn_up.weight", np.ones((100, 256)))  # the inputs of 100 tokens
        importance = imatrix.importance("blk.0.ffn_up.weight", (64, 256))  # [256]
        w = q7x2.quantize(np.ones((64, 256), np.float32), "Q4_K", importance)
        ```
    """

    def __init__(
        self, datasets: str | Iterable[str] = (), chunk_count: int = 0, chunk_size: int = 0
    ) -> None:
        names = [datasets] if isinstance(datasets, str | os.PathLike) else datasets
        self.datasets = tuple(map(str, names))
        self.chunk_count = checked_count("chunk_count", chunk_count, 0)
        self.chunk_size = checked_count("chunk_size", chunk_size, 0)
        self._entries: dict[str, Entry] = {}
        # Hashes of the "tokens" and the "model" that it came from, where known, for resuming.
        # This attribute is for q7x2's own use, and may change in any release.
        self.fingerprints: dict[str, str] = {}

    def __len__(self) -> int:
        return len(self._entries)

    def __contains__(self, name: object) -> bool:
        return name in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(sorted(self._entries))

    def __copy__(self) -> "Imatrix":
        copied = Imatrix(self.datasets, self.chunk_count, self.chunk_size)
        copied._add_entries(self._entries)
        copied.fingerprints = dict(self.fingerprints)
        return copied

    def __repr__(self) -> str:
        return f"Imatrix({len(self)} tensors, {self.chunk_count} chunks of {self.chunk_size})"

    @property
    def entries(self) -> Mapping[str, Entry]:
        """For each weight, float64 `sums` of squared inputs `[E, K]` and their `counts` `[E]`.

        E is the number of experts, or 1 for a dense weight. Do not change the arrays.
        """
        return MappingProxyType(self._entries)

    @classmethod
    def load(cls, path: StrPath) -> "Imatrix":
        """Read a GGUF or legacy `.dat` importance matrix. The content decides which."""
        contents = read_imatrix(path)
        imatrix = cls(contents.datasets, contents.chunk_count, contents.chunk_size)
        imatrix._add_entries(contents.entries)
        imatrix.fingerprints = contents.fingerprints
        return imatrix

    def save(self, target: StrPath | BinaryIO, *, overwrite: bool = True) -> None:
        """Write llama-imatrix's GGUF format to a binary stream, or atomically to a path.

        With `overwrite` off, a path that exists is an error.
        """
        contents = Contents(
            self._entries, self.datasets, self.chunk_count, self.chunk_size, self.fingerprints
        )
        if isinstance(target, str | os.PathLike):
            with atomic_write(target, overwrite=overwrite) as stream:
                write_imatrix(stream, contents)
        elif not hasattr(target, "write") or hasattr(target, "encoding"):
            raise ArgumentError(f"Save to a path or a binary stream, not {type(target).__name__}.")
        else:
            try:
                write_imatrix(target, contents)
            except OSError as error:
                raise OutputError(f"Cannot write to the stream: {error}.") from error

    def add(self, name: str, rows: ArrayLike, mask: ArrayLike | None = None) -> None:
        """Add inputs of a dense weight.

        Args:
            name: The weight's GGUF name.
            rows: Its inputs, `[..., K]`.
            mask: `[...]`, false at the rows to leave out, such as padding.
        """
        values = _checked_array(name, rows, min_axes=1)
        self._add_site(name, values, _checked_mask(name, mask, values.shape[:-1]), None, 0)

    def add_experts(
        self,
        name: str,
        rows: ArrayLike,
        experts: ArrayLike,
        expert_count: int,
        mask: ArrayLike | None = None,
    ) -> None:
        """Add inputs of a stack of `expert_count` weights, each to the expert that received it.

        Args:
            name: The GGUF name of the stacked weights, such as `blk.0.ffn_up_exps.weight`.
            rows: `[..., K]` if a token's experts share its input, else `[..., k, K]`.
            experts: Ids `[..., k]`: each token's k choices. With rows `[N, K]` they may be `[N]`.
            expert_count: How many experts there are to choose from.
            mask: False at what to leave out: tokens `[...]`, or single choices `[..., k]`.
        """
        values = _checked_array(name, rows, min_axes=1)
        ids = np.asarray(_checked_array(name, experts, min_axes=0))
        count = checked_count("expert_count", expert_count)
        if values.shape[:-1] not in (ids.shape, ids.shape[:-1], (*ids.shape[:-1], 1)):
            raise ArgumentError(
                f"Expert ids {ids.shape} do not match the rows {values.shape} of {name!r}. "
                "Give ids [..., k], and rows [..., K] or [..., k, K]."
            )
        if mask is not None and np.ndim(mask) < ids.ndim:  # one flag for all of a token's choices
            real = np.broadcast_to(_checked_mask(name, mask, ids.shape[:-1])[..., None], ids.shape)
        else:
            real = _checked_mask(name, mask, ids.shape)
        if ids.dtype.kind not in "iu" or ((ids < 0) | (ids >= count))[real].any():
            raise ArgumentError(f"Expert ids of {name!r} must be integers from 0 to {count - 1}.")
        ids = np.where(real, ids.astype(np.int32), count)  # an id past the end is dropped
        is_shared = values.shape[:-1] != ids.shape
        self._add_site(name, values, real.any(-1) if is_shared else real, ids, count)

    def add_sums(self, sums: Mapping[str, tuple[ArrayLike, ArrayLike]]) -> None:
        """Add inputs that are squared and summed already, for example inside `jit`.

        Args:
            sums: For each weight's name, sums `[E, K]` and counts `[E]`, as in `entries`.
        """
        entries = {}
        for name, parts in zip(sums, jax.device_get(list(sums.values())), strict=True):
            entries[name] = entry = Entry(*(np.asarray(part, np.float64) for part in parts))
            if entry.sums.ndim != 2 or entry.counts.shape != entry.sums.shape[:1]:
                raise ArgumentError(f"Give sums [E, K] and counts [E] for {name!r}.")
            if problem := entry.problem():
                raise ArgumentError(
                    f"The inputs of {name!r} have {problem}. Check the weights that come before "
                    "it; if activations are float16, use float32."
                )
        self._add_entries(entries)

    def merge(self, *others: "Imatrix") -> "Imatrix":
        """A new matrix with the sums, counts and datasets of this one and `others`.

        Where chunk sizes differ, `chunk_size` is the largest. Every token weighs the same.
        """
        merged, marks = Imatrix(), set()
        for part in (self, *others):
            if not isinstance(part, Imatrix):
                raise ArgumentError(f"Expected an Imatrix, not {type(part).__name__}.")
            merged._add_entries(part.entries)
            if len(part):
                mark = part.fingerprints.get(MARK, "")
                marks.add(mark)
                merged.fingerprints |= {MARK: mark} if mark else {}
            merged.datasets = tuple(dict.fromkeys((*merged.datasets, *part.datasets)))
            merged.chunk_count += part.chunk_count
            merged.chunk_size = max(merged.chunk_size, part.chunk_size)
        if len(marks) > 1:
            raise ArgumentError(
                "These importance matrices cannot be merged: one is from a rebalanced model, "
                "whose channels mean something else than the other's."
            )
        return merged

    def importance(self, name: str, shape: Sequence[int]) -> np.ndarray | None:
        """The mean squared input of each column of a weight, as `q7x2.quantize` takes it.

        Args:
            name: The weight's GGUF name.
            shape: The weight's shape: `[N, K]`, or `[E, N, K]` for E experts.

        Returns:
            Float32 `[K]` or `[E, K]`, or None if the weight has no entry. An expert that no token
            reached gets ones, as in llama-quantize.
        """
        if name not in self._entries:
            return None
        experts, columns = shape[:-2], shape[-1]
        sums, counts = _fitted(name, self._entries[name], (math.prod(experts), columns))
        means = np.divide(sums, counts[:, None], np.ones_like(sums), where=counts[:, None] > 0)
        if means.max() > np.finfo(np.float32).max:
            raise ArgumentError(f"The importance of {name!r} is beyond float32. Collect it again.")
        return means.astype(np.float32).reshape(*experts, columns)

    def statistics(self) -> list[TensorStatistics]:
        """A summary of each weight's entry, sorted by name."""
        return [_statistics(name, self._entries[name]) for name in self]

    def _add_site(self, name: str, values: Any, mask: Any, experts: Any, count: int) -> None:
        if not isinstance(name, str) or not name:
            raise ArgumentError(f"A tensor's name must be a string, not {name!r:.40}.")
        if values.size and mask.any():
            self.add_sums({name: _site_sums(values, mask, experts, count)})

    def _add_entries(self, entries: Mapping[str, Entry]) -> None:
        """Add every entry, or none if one does not fit.

        Arrays are never changed in place, so matrices can share them.
        """
        totals = {}
        for name, new in entries.items():
            if (old := self._entries.get(name)) is not None:
                shape = max(new.sums.shape, old.sums.shape, key=lambda shape: shape[0])
                old, new = _fitted(name, old, shape), _fitted(name, new, shape)
                totals[name] = Entry(old.sums + new.sums, old.counts + new.counts)
            elif new.counts.any():
                totals[name] = new
        self._entries |= totals


def check_imatrix_mark(imatrix: Imatrix, of_model: str) -> None:
    remedy = "Collect one on this very model, with `q7x2 imatrix`."
    check_marks("The importance matrix", imatrix.fingerprints.get(MARK, ""), of_model, remedy)


@jax.jit(static_argnums=3)
def _site_sums(values: Any, mask: Any, experts: Any, count: int) -> tuple[jax.Array, jax.Array]:
    return sum_squares(Site(values, mask, experts, count))


def _checked_array(name: str, values: Any, min_axes: int) -> Any:
    if isinstance(values, jax.core.Tracer):
        raise ArgumentError(f"Return the inputs of {name!r} from jit, and add them outside it.")
    try:
        array = values if isinstance(values, jax.Array) else np.asarray(values)
    except ValueError:
        raise ArgumentError(f"The rows of {name!r} differ in length.") from None
    is_real = any(jnp.issubdtype(array.dtype, kind) for kind in (jnp.floating, jnp.integer))
    if not is_real or array.ndim < min_axes:
        raise ArgumentError(
            f"Expected an array of real numbers for {name!r}, not {array.dtype} {array.shape}."
        )
    return array


def _checked_mask(name: str, mask: ArrayLike | None, shape: tuple[int, ...]) -> np.ndarray:
    real = np.ones(shape, bool) if mask is None else np.asarray(mask, bool)
    if real.shape != shape:
        raise ArgumentError(f"The mask for {name!r} must be {shape}, not {real.shape}.")
    return real


def _fitted(name: str, entry: Entry, shape: tuple[int, ...]) -> Entry:
    """`entry` with the `shape` `[E, K]`, or an error if it belongs to a weight of another shape.

    A legacy `.dat` file holds all experts in one row, which is split here.
    """
    if entry.sums.shape == shape:
        return entry
    if entry.sums.shape == (1, shape[0] * shape[1]):
        return Entry(entry.sums.reshape(shape), np.repeat(entry.counts, shape[0]))
    found, wanted = _in_words(*entry.sums.shape), _in_words(*shape)
    raise ArgumentError(
        f"The importance matrix does not fit {name!r:.200}: it has {found}, not {wanted}. "
        "Use one that was collected from this model."
    )


def _in_words(experts: int, columns: int) -> str:
    return f"{experts} experts of {columns} columns" if experts > 1 else f"{columns} columns"


def _statistics(name: str, entry: Entry) -> TensorStatistics:
    reached = entry.counts > 0
    means = entry.sums[reached] / entry.counts[reached, None]
    return TensorStatistics(
        name=name,
        columns=means.shape[1],
        experts=len(reached),
        experts_reached=len(means),
        inputs=round(entry.counts.sum()),
        fewest_inputs=round(entry.counts.min()),
        mean=float(means.mean()),
        minimum=float(means.min()),
        maximum=float(means.max()),
        active=float((means > 0).mean()),
    )


def sum_squares(site: Site) -> tuple[Array, Array]:
    """For each of E experts, the sum of its squared inputs `[E, K]` and their count `[E]`.

    Padding is left out. A dense projection has E = 1.
    """
    real = site.mask.reshape(-1, 1)
    values = site.value.reshape(len(real), -1, site.value.shape[-1]).astype(jnp.float32)
    squares = jnp.where(real[..., None], values * values, 0)
    # `visits` is `[tokens, E]`: how often each token goes to each expert.
    if site.experts is None:
        visits = real.astype(jnp.int32)
    else:
        # Padding gets an id past the last expert, which `one_hot` and `segment_sum` drop.
        chosen = jnp.where(real, site.experts.reshape(len(real), -1), site.expert_count)
        visits = jax.nn.one_hot(chosen, site.expert_count, dtype=jnp.int32).sum(1)
        if squares.shape[1] > 1:  # each choice has an input of its own
            rows = squares.reshape(chosen.size, -1)
            return jax.ops.segment_sum(rows, chosen.ravel(), site.expert_count), visits.sum(0)
    sums = jnp.matmul(visits.T.astype(jnp.float32), squares[:, 0], precision="highest")
    return sums, visits.sum(0)
