"""Perplexity, and how far a model's predictions are from a reference's."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial

import jax
import numpy as np
from jax import Array

from q7x2.errors import ArgumentError
from q7x2.inference.batches import Chunks, batches, padded_batches, padded_chunks
from q7x2.inference.divergence import Scores, Tile, score_positions, tiles_of
from q7x2.inference.layered import StreamedModel, as_model
from q7x2.inference.runner import run_layers
from q7x2.io.names import in_layer
from q7x2.io.progress import progress_bar
from q7x2.meshes import constrained
from q7x2.models.checks import check_context, check_decoder
from q7x2.models.forward import forward, logits_of
from q7x2.models.model import Model, mesh_of
from q7x2.models.taps import tap
from q7x2.tokenizer import Tokenizer

ROUND_TOKENS = 1 << 16  # for each reading of a streamed model; this bounds the temporary files


@dataclass(frozen=True)
class Evaluation:
    """What `evaluate` measured. Each field `X_error` is the standard error of `X`.

    Without a reference, the fields from `reference_perplexity` on are None.

    Attributes:
        chunks: How many chunks were run.
        tokens: How many tokens were scored.
        perplexity: `exp` of the mean negative log-probability of those tokens.
        reference_perplexity: The same for the reference.
        perplexity_ratio: `perplexity / reference_perplexity`. Both models see the same tokens, so
            this is more precise than either.
        kl_divergence: The mean over positions of KL(reference || model), in nats. Its median, 99th
            percentile and maximum follow it.
        top_agreement: The share of positions at which both have the same likeliest token.
    """

    chunks: int
    tokens: int
    perplexity: float
    perplexity_error: float
    reference_perplexity: float | None = None
    reference_perplexity_error: float | None = None
    perplexity_ratio: float | None = None
    perplexity_ratio_error: float | None = None
    kl_divergence: float | None = None
    kl_divergence_error: float | None = None
    kl_divergence_median: float | None = None
    kl_divergence_p99: float | None = None
    kl_divergence_max: float | None = None
    top_agreement: float | None = None
    top_agreement_error: float | None = None


def evaluate(
    model: Model, chunks: Chunks, reference: Model | None = None, *, progress: bool = False
) -> Evaluation:
    """Score the second half of each chunk, given the first, as llama-perplexity does.

    Args:
        model: The model to score.
        chunks: Token ids `[n, T]`, or lists of ids of any lengths. Each runs from an empty cache.
        reference: A model with the same vocabulary, usually the unquantized one.
        progress: Show a progress bar on standard error.

    Returns:
        The perplexity and, with a reference, how far the model's predictions are from its.

    Example:
        ```python
        chunks = q7x2.text_chunks(tokenizer, "wiki.test.txt", count=8)
        result = q7x2.evaluate(q7x2.load("Q4_K_M.gguf"), chunks, q7x2.load("BF16.gguf"))
        print(result.perplexity, result.kl_divergence)
        ```
    """
    ids, lengths = _checked_chunks([model], chunks, reference)
    if reference is not None and mesh_of(reference) != mesh_of(model):
        raise ArgumentError("Load the model and its reference with the same mesh.")
    models = [model] if reference is None else [model, reference]
    heads = [[(slice(0, model.spec.vocab_size), partial(_logits, each))] for each in models]
    totals = _Totals(1, reference is not None)
    with progress_bar("Evaluating", len(ids), "chunks", progress) as bar:
        for batch, batch_lengths in batches(model, ids, lengths):
            states = [np.asarray(_last_states(each, batch, batch_lengths)) for each in models]
            totals.add(heads, states, batch, batch_lengths)
            bar.update(np.count_nonzero(batch_lengths))
    return totals.evaluations()[0]


def evaluate_streamed(
    models: Sequence[StreamedModel],
    chunks: Chunks,
    reference: StreamedModel | None = None,
    *,
    progress: bool = False,
) -> list[Evaluation]:
    """`evaluate` for each of some models from `open_streamed`. The reference runs once for all.

    One layer of one model is in memory at a time, so they may be of any size.
    """
    checked = None if reference is None else as_model(reference)
    ids, lengths = _checked_chunks(list(map(as_model, models)), chunks, checked)
    everyone = [*models] if reference is None else [*models, reference]
    size = max(1, ROUND_TOKENS // ids.shape[1])
    rounds = [slice(start, start + size) for start in range(0, len(ids), size)]
    totals = _Totals(len(models), reference is not None)
    steps = len(rounds) * sum(len(model.spec.layers) for model in everyone)
    with progress_bar("Evaluating", steps, "layers", progress) as bar:
        for own in rounds:
            inputs = padded_batches(ids[own], lengths[own])
            states = [run_layers(model, inputs, bar.update).states.rows for model in everyone]
            totals.add(list(map(tiles_of, everyone)), states, ids[own], lengths[own])
    return totals.evaluations()


def _checked_chunks(
    models: Sequence[Model], chunks: Chunks, reference: Model | None
) -> tuple[np.ndarray, np.ndarray]:
    """The chunks' ids and lengths, if every model can score them."""
    first, *others = models if reference is None else [*models, reference]
    check_decoder(first)
    ids, lengths = padded_chunks(first, chunks)
    if lengths.min() < 3:
        raise ArgumentError(f"A chunk needs 3 tokens to score one, but one has {lengths.min()}.")
    for other in others:
        check_decoder(other)
        if other is reference:
            _check_sizes(first.spec.vocab_size, other.spec.vocab_size)
        elif other.spec.vocab_size != first.spec.vocab_size:
            raise ArgumentError(
                f"The models have vocabularies of {first.spec.vocab_size} and of "
                f"{other.spec.vocab_size} tokens. Evaluate them one at a time."
            )
        check_context(other, ids.shape[1])
    return ids, lengths


class _Totals:
    """The scores so far, for some models and then for any reference."""

    def __init__(self, models: int, has_reference: bool) -> None:
        self._models, self._has_reference, self._chunks = models, has_reference, 0
        self._scores: list[list[Scores]] = []

    def add(
        self,
        heads: Sequence[Iterable[Tile]],
        states: Sequence[np.ndarray],
        ids: np.ndarray,
        lengths: np.ndarray,
    ) -> None:
        """Score each chunk from its middle on, without its last token, which nothing follows."""
        offsets, ends = np.arange(ids.shape[1]), lengths[:, None]
        positions = np.flatnonzero((offsets >= ends // 2) & (offsets < ends - 1))
        self._scores.append(score_positions(heads, states, positions, ids.ravel()[positions + 1]))
        for number, scores in enumerate(self._scores[-1]):
            if len(spoilt := positions[~np.isfinite(scores.losses)]):
                raise ArgumentError(
                    f"{self._role(number)}'s logits are NaN or infinite in chunk "
                    f"{self._chunks + spoilt[0] // ids.shape[1] + 1}. "
                    "Check its weights; if activations are float16, use float32."
                )
        self._chunks += int(np.count_nonzero(lengths))

    def evaluations(self) -> list[Evaluation]:
        scores = [Scores(*np.concatenate(own, axis=1)) for own in zip(*self._scores, strict=True)]
        reference = scores.pop() if self._has_reference else None
        return [_summary(self._chunks, own, reference) for own in scores]

    def _role(self, number: int) -> str:
        if number == self._models:
            return "The reference"
        return "The model" if self._models == 1 else f"Model {number + 1}"


def check_same_tokens(tokenizer: Tokenizer, reference: Tokenizer, chunks: np.ndarray) -> None:
    """Refuse a reference in whose vocabulary an id in `chunks` is another token."""
    # A folder may list added tokens past its embedding, which its GGUF leaves out.
    if chunks.max() >= reference.vocab_size:
        _check_sizes(tokenizer.vocab_size, reference.vocab_size)
    for token in np.unique(chunks):
        ours, theirs = tokenizer.decode([token]), reference.decode([token])
        if ours != theirs:
            raise _other_vocabulary(f"token {token} is {theirs!r:.40}, not {ours!r:.40}")


def _check_sizes(ours: int, theirs: int) -> None:
    if ours != theirs:
        raise _other_vocabulary(f"it has {theirs} tokens, not {ours}")


def _other_vocabulary(evidence: str) -> ArgumentError:
    return ArgumentError(
        f"The reference has another vocabulary: {evidence}. "
        "Use the model that this one was made from."
    )


@jax.jit
def _last_states(model: Model, ids: Array, lengths: Array) -> Array:
    """The last layer's output `[B * T, width]`. The logits are dropped, so are not computed."""
    name = in_layer(len(model.spec.layers) - 1, "output")
    states = tap(forward, name)(model, ids, lengths=lengths)[1][name]
    return states.reshape(ids.size, -1)


@jax.jit
def _logits(model: Model, x: Array) -> Array:
    return constrained(logits_of(model, x), mesh_of(model))


def _summary(chunks: int, scores: Scores, reference: Scores | None) -> Evaluation:
    losses, divergences, agreements = scores
    figures = _geometric_mean("perplexity", losses)
    if reference is not None:
        figures |= _geometric_mean("reference_perplexity", reference.losses)
        figures |= _geometric_mean("perplexity_ratio", losses - reference.losses)
        figures |= _mean("kl_divergence", divergences) | _mean("top_agreement", agreements)
        for name, percent in {"median": 50, "p99": 99, "max": 100}.items():
            figures[f"kl_divergence_{name}"] = float(np.percentile(divergences, percent))
    return Evaluation(chunks, len(losses), **figures)


def _mean(name: str, values: np.ndarray) -> dict[str, float]:
    error = math.sqrt(values.var() / max(len(values) - 1, 1))
    return {name: float(values.mean()), f"{name}_error": error}


def _geometric_mean(name: str, logs: np.ndarray) -> dict[str, float]:
    mean, error = _mean(name, logs).values()
    with np.errstate(over="ignore"):  # a ruined model's perplexity is infinite
        value = float(np.exp(mean))
    return {name: value, f"{name}_error": value * error}
