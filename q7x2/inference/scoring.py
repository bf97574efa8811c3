"""The log-probability that a model gives to continuations of contexts."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from q7x2 import xla
from q7x2.errors import ArgumentError, SourceError, naming_place
from q7x2.inference.completion import not_finite
from q7x2.io.progress import progress_bar
from q7x2.meshes import on_auto_axes
from q7x2.models.cache import Cache, init_cache, with_reserved
from q7x2.models.checks import check_context, check_decoder, checked_prompt
from q7x2.models.forward import request_for_steps, run_model
from q7x2.models.model import Model
from q7x2.models.slots import power_of_two
from q7x2.models.taps import EditFunctions, Request, checked_edit, editable

MOST_ROWS = 8
CHUNK_TOKENS = 512  # in all rows: their logits are in memory at once
LEAST_CAPACITY, MOST_CACHED = 32, 16384  # tokens in a row, and in all rows of a batch


class Scores(NamedTuple):
    """For each pair, `[n]`."""

    totals: np.ndarray
    is_greedy: np.ndarray  # every token of the continuation is the likeliest one


@editable
def score(
    model: Model,
    contexts: Iterable[Sequence[int]],
    continuations: Iterable[Sequence[int]],
    *,
    edit: EditFunctions | None = None,
    progress: bool = False,
) -> np.ndarray:
    """Sum the log-probabilities of each continuation's tokens, given its context.

    Pairs of like length run together, so it is faster to give many at once.

    Args:
        model: A model from `load`.
        contexts: For each pair, a list of at least one token id.
        continuations: As many lists of ids. An empty one scores 0.
        edit: As for `tap`. The functions see padded chunks of a batch of pairs.
        progress: Show a progress bar on standard error.

    Returns:
        Float32 `[n]`, in nats.

    Example:
        ```python
        context = tokenizer.encode("The capital of France is")
        answers = [tokenizer.encode(text, add_special=False) for text in (" Paris", " Rome")]
        best = q7x2.score(model, [context] * 2, answers).argmax()
        ```
    """
    return score_pairs(model, contexts, continuations, edit, progress).totals


def score_pairs(
    model: Model,
    contexts: Iterable[Sequence[int]],
    continuations: Iterable[Sequence[int]],
    edit: EditFunctions | None = None,
    progress: bool = False,
) -> Scores:
    """`score`, which also tells whether each continuation is the greedy one."""
    check_decoder(model)
    functions = checked_edit(edit)
    sequences, starts = _joined(model, contexts, continuations)
    scores = Scores(np.zeros(len(starts), np.float32), np.ones(len(starts), bool))
    lengths = {i: len(ids) for i, ids in enumerate(sequences) if len(ids) > starts[i]}
    with progress_bar("Scoring", len(lengths), "pairs", progress) as bar:
        for members, rows, capacity in _batches(lengths):
            batch = [sequences[i] for i in members]
            logs, is_top = _by_token(model, batch, rows, capacity, functions)
            for row, i in enumerate(members):
                own = row, slice(starts[i] - 1, lengths[i] - 1)
                scores.totals[i] = logs[own].sum(dtype=np.float64)
                scores.is_greedy[i] = is_top[own].all()
            bar.update(len(members))
    if np.isnan(scores.totals).any():
        raise SourceError(not_finite(model.dtype, is_edited=bool(functions)))
    return scores


def _joined(
    model: Model, contexts: Iterable[Sequence[int]], continuations: Iterable[Sequence[int]]
) -> tuple[list[np.ndarray], list[int]]:
    """Each pair's checked ids, and where its continuation starts among them."""
    if not all(isinstance(each, Iterable) for each in (contexts, continuations)):
        raise ArgumentError("score takes a list of contexts and a list of continuations.")
    contexts, continuations = list(contexts), list(continuations)
    if len(contexts) != len(continuations):
        raise ArgumentError(
            f"There are {len(contexts)} contexts but {len(continuations)} continuations."
        )
    sequences = []
    for number, pair in enumerate(zip(contexts, continuations, strict=True)):
        with naming_place(f"Pair {number}"):
            if not all(isinstance(part, str) or np.ndim(part) == 1 for part in pair):
                raise ArgumentError("a context and a continuation are each a flat list of ids.")
            if not len(pair[0]):
                raise ArgumentError("the context is empty. Give it a token, such as BOS.")
            ids = np.concatenate([checked_prompt(model, part) for part in pair if len(part)])
            check_context(model, len(ids) - 1)  # the last token is only predicted
        sequences.append(ids)
    return sequences, list(map(len, contexts))


def _batches(lengths: dict[int, int]) -> Iterator[tuple[list[int], int, int]]:
    """The pairs of each batch, its rows and each row's capacity. Few shapes mean few programs."""
    waiting = sorted(lengths, key=lambda i: -lengths[i])
    while waiting:
        capacity = power_of_two(max(lengths[waiting[0]] - 1, LEAST_CAPACITY))
        rows = min(MOST_ROWS, power_of_two(len(lengths)), max(MOST_CACHED // capacity, 1))
        yield waiting[:rows], rows, capacity
        del waiting[:rows]


def _by_token(
    model: Model, sequences: list[np.ndarray], rows: int, capacity: int, functions: EditFunctions
) -> tuple[np.ndarray, np.ndarray]:
    """For each token but the first, `[rows, T]`: its log-probability, and if it is the top one."""
    ids, lengths = np.zeros((rows, capacity + 1), np.int32), np.zeros(rows, np.int32)
    for row, sequence in enumerate(sequences):
        ids[row, : len(sequence)], lengths[row] = sequence, len(sequence) - 1
    size = min(capacity, CHUNK_TOKENS // rows)
    new_cache = partial(init_cache, model, rows, capacity)
    request = request_for_steps(model, functions, new_cache, size, last_only=False)
    cache, found = with_reserved(new_cache(), lengths), []
    for start in range(0, lengths.max(), size):
        chunk, counts = ids[:, start : start + size + 1], (lengths - start).clip(0, size)
        cache, *scores = _score_chunk(model, request, cache, chunk, counts)
        found.append(scores)
    logs, is_top = (np.hstack(parts) for parts in zip(*jax.device_get(found), strict=True))
    return logs, is_top


@partial(jax.jit, donate_argnums=2, compiler_options=xla.ENGINE_OPTIONS)
@on_auto_axes
def _score_chunk(
    model: Model, request: Request, cache: Cache, ids: Array, counts: Array
) -> tuple[Cache, Array, Array]:
    """Prefill all of `ids` but the last, and score all but the first."""
    logits, cache, _ = run_model(model, ids[:, :-1], counts, cache, request, False)
    chosen = jnp.take_along_axis(logits, ids[:, 1:, None], axis=-1)[..., 0]
    return cache, chosen - jax.nn.logsumexp(logits, -1), chosen == logits.max(-1)
