"""Predicting what each format would cost each tensor, in KL divergence.

Small independent errors `e` in a matrix cost `sum(F * e**2) / 2`, where `F` is the diagonal of the
Fisher information: `F[i, j]` sums, over tokens, the squared gradient at output `i` times the
squared input `j`, with labels drawn from the model itself. `F` is as large as the matrix, so only
its row sums and column sums are measured, and their outer product stands in for it.

One backward pass gives those sums for every matrix, a layer at a time.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from q7x2 import xla
from q7x2.calibration.backward import backward, check_gradient
from q7x2.inference.batches import Batch
from q7x2.inference.parts import Part, Rows, finish
from q7x2.inference.streaming import StreamedModel
from q7x2.io.names import EMBEDDING, HEAD, NGRAM_TABLE
from q7x2.io.tensor import Tensor, slice_reader
from q7x2.quants.codec import decode_in_pieces
from q7x2.quants.products.floats import matmul
from q7x2.quants.quantizers import encode

# Each format is tried on a sample of each tensor, as quantizing all of it that often is slow.
TRIAL_WEIGHTS = 1 << 15
LEAST_TRIAL_ROWS = 16  # so that a very wide matrix is not judged by a row or two
NGRAM_ROWS = 4096  # of an n-gram table stand for all, since a hash fills them alike


class Fisher(NamedTuple):
    """`F`'s row sums `[E, N]` and column sums `[E, K]`, per token. A dense matrix has E = 1."""

    rows: np.ndarray
    columns: np.ndarray


def measure_fisher(
    model: StreamedModel, batches: Sequence[Batch], seed: int, *, progress: bool = False
) -> Iterator[tuple[str, Fisher]]:
    """Each matrix's GGUF name and sums. A layer's come as soon as the pass has left it."""
    tokens = sum(batch.tokens for batch in batches)
    outside: dict[str, Fisher] = {}  # a tied embedding is met at both ends of the pass
    for prefix, parts in backward(model, batches, seed, "Measuring sensitivity", progress):
        totals = {} if prefix else outside
        for part in parts:
            finish(adding_fisher(totals, model, part))
        if prefix:
            yield from _per_token(totals.items(), tokens)
    yield from _per_token(outside.items(), tokens)


def predicted_divergence(
    name: str, tensor: Tensor, fisher: Fisher, formats: Sequence[str], seed: int
) -> dict[str, float]:
    """The KL divergence that quantizing one tensor would add, for each of `formats`.

    It is estimated from a sample of rows, drawn in proportion to their sums in `fisher`.
    """
    shares = np.asarray(fisher.rows, np.float64).ravel()
    if not shares.sum() > 0:
        return dict.fromkeys(formats, 0.0)
    count = max(LEAST_TRIAL_ROWS, TRIAL_WEIGHTS // tensor.shape[-1])
    rows = np.random.default_rng(seed).choice(len(shares), count, p=shares / shares.sum())
    weights = read_rows(tensor, rows)[:, None]
    importance = fisher.columns[rows // tensor.shape[-2]]
    importance /= importance.sum(-1, keepdims=True) + np.float32(1e-30)

    def cost(format: str) -> float:
        blocks = encode(weights, format, importance, name=f"tensor {name!r}")
        errors = (decode_in_pieces(blocks, format) - weights)[:, 0]
        return float(shares.sum() * (importance * errors**2).sum(-1).mean() / 2)

    return {format: cost(format) for format in formats}


def read_rows(tensor: Tensor, rows: np.ndarray) -> np.ndarray:
    """Rows in float32. Those of several matrices are numbered as if they were one."""
    read = slice_reader(tensor)
    if len(tensor.shape) == 2:
        return read(rows).astype(np.float32)
    matrices, own_rows = np.divmod(rows, tensor.shape[1])
    found = np.empty((len(rows), tensor.shape[2]), np.float32)
    for matrix in np.unique(matrices).tolist():
        found[matrices == matrix] = read(matrix)[own_rows[matrices == matrix]]
    return found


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


def _per_token(totals: Iterable[tuple[str, Fisher]], tokens: int) -> Iterator[tuple[str, Fisher]]:
    for name, (rows, columns) in totals:
        check_gradient(name, rows)
        yield name, Fisher(rows / tokens, columns / tokens)
