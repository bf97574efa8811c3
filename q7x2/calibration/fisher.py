"""The diagonal of the Fisher information, which tells how much each weight's error matters.

`F[i, j]` sums, over tokens, the squared gradient at output `i` times the squared input `j`, with
labels drawn from the model itself. `F` is as large as the matrix, so only its row sums and column
sums are measured, and their outer product stands in for it.
"""

from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from q7x2 import xla
from q7x2.inference.parts import Part, Rows
from q7x2.inference.streaming import StreamedModel
from q7x2.io.names import EMBEDDING, HEAD, NGRAM_TABLE
from q7x2.quants.products.floats import matmul

NGRAM_ROWS = 4096  # of an n-gram table stand for all, since a hash fills them alike


class Fisher(NamedTuple):
    """`F`'s row sums `[E, N]` and column sums `[E, K]`. A dense matrix has E = 1."""

    rows: np.ndarray
    columns: np.ndarray

    def times(self, by_row: ArrayLike, by_column: ArrayLike) -> "Fisher":
        """The sums once each of `F`'s rows and columns is multiplied by its own number."""
        rows, columns = self.rows * by_row, self.columns * by_column

        def growth(new: np.ndarray, old: np.ndarray) -> np.ndarray:
            return new.sum(-1, keepdims=True) / (old.sum(-1, keepdims=True) + np.float32(1e-30))

        return Fisher(rows * growth(columns, self.columns), columns * growth(rows, self.rows))


def adding_fisher(totals: dict[str, Fisher], model: StreamedModel, part: Part) -> Iterator[Rows]:
    """The batches of a backward pass's part. Each is added to `totals` as it is read."""
    for rows in part.batches:
        for projections, x in rows.inputs.items():
            for projection in rows.gradients.keys() & projections:
                name = f"{part.prefix}{projection}.weight"
                name = EMBEDDING if name == HEAD and model.spec.tied else name
                if name not in totals:
                    *leading, height, width = model.tensors[name].shape
                    shapes = ((*(leading or [1]), size) for size in (height, width))
                    totals[name] = Fisher(*(np.zeros(shape, np.float32) for shape in shapes))
                _add(totals[name], part, x, rows.gradients[projection])
        if (
            part.prefix
            and (gradient := rows.gradients.get(NGRAM_TABLE.removesuffix(".weight"))) is not None
        ):
            _add_ngrams(totals, model.tensors[NGRAM_TABLE].shape, np.asarray(gradient))
        yield rows


def _add_ngrams(totals: dict[str, Fisher], shape: tuple[int, ...], gradient: np.ndarray) -> None:
    """The table is too large for a sum for each row, so its first rows share the total evenly."""
    count, columns = min(shape[0], NGRAM_ROWS), np.square(gradient).reshape(1, -1, shape[1]).sum(1)
    rows = np.full((1, count), columns.sum() / count)
    earlier = totals.get(NGRAM_TABLE, Fisher(0 * rows, 0 * columns))
    totals[NGRAM_TABLE] = Fisher(earlier.rows + rows, earlier.columns + columns)


def _add(total: Fisher, part: Part, x: Array, gradient: Array) -> None:
    if jnp.issubdtype(x.dtype, jnp.integer):  # an embedding: each token reads one row
        squares = np.square(np.asarray(gradient))
        np.add.at(total.rows[0], np.asarray(x), squares.sum(1))
        total.columns[0] += squares.sum(0)
        return
    own = slice(None) if part.expert is None else slice(part.expert, part.expert + 1)
    rows, columns = jax.device_get(_sums(x, gradient, len(total.rows[own])))
    total.rows[own, part.tile or slice(None)] += rows
    total.columns[own] += columns


@xla.repeatable_jit(2)
def _sums(x: Array, gradient: Array, heads: int) -> tuple[Array, Array]:
    """The row and column sums for one batch, at matrices whose values lie side by side."""
    inputs, outputs = (
        jnp.square(v).reshape(len(v), heads, -1).swapaxes(0, 1) for v in (x, gradient)
    )
    rows = matmul(inputs.sum(-1)[:, None], outputs)
    columns = matmul(outputs.sum(-1)[:, None], inputs)
    return rows[:, 0], columns[:, 0]
