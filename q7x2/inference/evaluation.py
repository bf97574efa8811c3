"""Perplexity, and how far a model's predictions are from a reference's."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from q7x2.errors import ArgumentError
from q7x2.inference.batches import Chunks, padded_chunks
from q7x2.inference.divergence import Scores, score_positions
from q7x2.inference.runner import Runner
from q7x2.inference.streaming import LayerwiseModel, ResidentModel
from q7x2.io.progress import progress_bar
from q7x2.models.checks import check_context, check_decoder
from q7x2.models.model import Model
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
    ours, theirs = (
        ResidentModel.of(model),
        None if reference is None else ResidentModel.of(reference),
    )
    if theirs is not None and theirs.outer.mesh != ours.outer.mesh:
        raise ArgumentError("Load the model and its reference with the same mesh.")
    return evaluate_all([ours], chunks, theirs, progress=progress)[0]


def evaluate_all(
    models: Sequence[LayerwiseModel],
    chunks: Chunks,
    reference: LayerwiseModel | None = None,
    *,
    progress: bool = False,
) -> list[Evaluation]:
    """`evaluate` for each of some models, all resident or all streamed. The reference runs once."""
    everyone = [*models] if reference is None else [*models, reference]
    ids, lengths = _checked_chunks(everyone, chunks, reference)
    roles = [f"Model {n + 1}" for n in range(len(models))] if models[1:] else ["The model"]
    rounds = models[0].rounds(ids, lengths, max(1, ROUND_TOKENS // ids.shape[1]))
    steps, done, found = len(rounds) * sum(len(each.spec.layers) for each in everyone), 0, []
    with progress_bar("Evaluating", steps, "layers", progress) as bar:
        for batches in rounds:
            tokens = np.concatenate([batch.ids for batch in batches])
            ends = np.concatenate([batch.lengths for batch in batches])[:, None]
            # From a chunk's middle on, without its last token, which nothing follows.
            offsets = np.arange(ids.shape[1])
            positions = np.flatnonzero((offsets >= ends // 2) & (offsets < ends - 1))
            runners = [Runner(each, batches).run(bar.update) for each in everyone]
            found.append(score_positions(runners, positions, tokens.ravel()[positions + 1]))
            for role, own in zip([*roles, "The reference"], found[-1], strict=False):
                if len(spoilt := positions[~np.isfinite(own.losses)]):
                    raise ArgumentError(
                        f"{role}'s logits are NaN or infinite in chunk "
                        f"{done + spoilt[0] // ids.shape[1] + 1}. "
                        "Check its weights; if activations are float16, use float32."
                    )
            done += int(np.count_nonzero(ends))
    scores = [Scores(*np.concatenate(own, axis=1)) for own in zip(*found, strict=True)]
    baseline = None if reference is None else scores.pop()
    return [_summary(done, own, baseline) for own in scores]


def _checked_chunks(
    models: Sequence[LayerwiseModel], chunks: Chunks, reference: LayerwiseModel | None
) -> tuple[np.ndarray, np.ndarray]:
    """The chunks' ids and lengths, if every model can score them."""
    first = models[0].weightless
    check_decoder(first)
    ids, lengths = padded_chunks(first, chunks)
    if lengths.min() < 3:
        raise ArgumentError(f"A chunk needs 3 tokens to score one, but one has {lengths.min()}.")
    for other in models[1:]:
        check_decoder(other.weightless)
        if other is reference:
            _check_sizes(first.spec.vocab_size, other.spec.vocab_size)
        elif other.spec.vocab_size != first.spec.vocab_size:
            raise ArgumentError(
                f"The models have vocabularies of {first.spec.vocab_size} and of "
                f"{other.spec.vocab_size} tokens. Evaluate them one at a time."
            )
        check_context(other.weightless, ids.shape[1])
    return ids, lengths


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
