"""Perplexity, and how far a model's outputs are from a reference's.

A softmax needs only a few sums over each tile of the vocabulary, so logits are never held whole.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from q7x2 import xla
from q7x2.errors import ArgumentError, warn
from q7x2.inference.batches import Batch, Chunks, padded_chunks
from q7x2.inference.drafts import StreamedDraft, draft_batches
from q7x2.inference.runner import Runner
from q7x2.inference.streaming import LayerwiseModel, ResidentModel
from q7x2.io.progress import progress_bar
from q7x2.meshes import constrained, on_auto_axes
from q7x2.models.checks import check_context, check_decoder
from q7x2.models.layers.head import head
from q7x2.models.model import Model
from q7x2.models.spec import ModelSpec
from q7x2.models.taps import Request
from q7x2.models.weights.banks import Stack
from q7x2.tokenizer import Tokenizer

ROUND_TOKENS = 1 << 16  # for each reading of a streamed model; this bounds the temporary files

MOST_POSITIONS, MOST_LOGITS = 256, 1 << 24  # at once


@dataclass(frozen=True)
class Evaluation:
    """What `evaluate` measured. Each field `X_error` is the standard error of `X`.

    Without a reference, the fields from `reference_perplexity` to `top_agreement` are None.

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
        draft_agreement: The share at which the model's draft layer guesses the model's own
            likeliest token. Only `q7x2 eval` runs draft layers: a loaded model has none.
        reference_draft_agreement: The same for the reference and its draft layer.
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
    draft_agreement: float | None = None
    draft_agreement_error: float | None = None
    reference_draft_agreement: float | None = None
    reference_draft_agreement_error: float | None = None


class Scores(NamedTuple):
    """A model's scores at each position, in float64."""

    losses: np.ndarray
    divergences: np.ndarray  # KL(reference || model), in nats
    best: np.ndarray  # its likeliest token


class _Sums(NamedTuple):
    """For each position, over some of the vocabulary."""

    peak: Any  # the largest logit
    best: Any  # the first token that has it
    total: Any  # of `exp(logit - peak)`
    target: Any  # the target's logit, or 0 if it lies elsewhere
    gap: Any  # the sum of `(reference's logit - logit) * exp(reference's logit - its peak)`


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
    guessed = []
    with progress_bar("Evaluating", steps, "layers", progress) as bar:
        for batches in rounds:
            tokens = np.concatenate([batch.ids for batch in batches])
            ends = np.concatenate([batch.lengths for batch in batches])[:, None]
            # From a chunk's middle on, without its last token, which nothing follows.
            offsets = np.arange(ids.shape[1])
            positions = np.flatnonzero((offsets >= ends // 2) & (offsets < ends - 1))
            runners = [Runner(each, batches).run(bar.update) for each in everyone]
            found.append(score_positions(runners, positions, tokens.ravel()[positions + 1]))
            guessed.append([_draft_guesses(each, positions) for each in runners])
            del runners  # or two rounds' activations would be held at once
            for role, own in zip([*roles, "The reference"], found[-1], strict=False):
                if len(spoilt := positions[~np.isfinite(own.losses)]):
                    raise ArgumentError(
                        f"{role}'s logits are NaN or infinite in chunk "
                        f"{done + spoilt[0] // ids.shape[1] + 1}. "
                        "Check its weights; if activations are float16, use float32."
                    )
            done += int(np.count_nonzero(ends))
    scores = [Scores(*np.concatenate(own, axis=1)) for own in zip(*found, strict=True)]
    drafts = zip([*roles, "The reference"], scores, zip(*guessed, strict=True), strict=False)
    accepted = [_accepted(role, own.best, np.concatenate(guesses)) for role, own, guesses in drafts]
    baseline, shared = None, {}
    if reference is not None:
        baseline, shared = scores.pop(), _mean("reference_draft_agreement", accepted.pop())
    return [
        _summary(done, own, baseline, _mean("draft_agreement", hits) | shared)
        for own, hits in zip(scores, accepted, strict=True)
    ]


def _draft_guesses(runner: Runner, positions: np.ndarray) -> np.ndarray:
    """The draft's guess at the token after each position, or NaN. Empty without a draft layer."""
    if (draft := StreamedDraft.of(runner.model)) is None:
        return np.zeros(0)
    drafting = Runner(draft, draft_batches(runner)).run()  # its texts start one token later
    (scores,) = score_positions([drafting], positions - 1, np.zeros(len(positions), np.int32))
    return np.where(np.isfinite(scores.losses), scores.best, np.nan)


def _accepted(role: str, best: np.ndarray, guesses: np.ndarray) -> np.ndarray:
    """1 for each guess that greedy decoding would accept, and 0 for the others."""
    if spoilt := np.isnan(guesses).sum():
        warn(f"{role}'s draft layer gives NaN or infinite logits at {spoilt:,} positions.")
    return (guesses == best).astype(float) if len(guesses) else guesses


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


def _summary(
    chunks: int, scores: Scores, reference: Scores | None, of_drafts: dict[str, float]
) -> Evaluation:
    losses, divergences, best = scores
    figures = _geometric_mean("perplexity", losses) | of_drafts
    if reference is not None:
        agreements = (best == reference.best).astype(float)
        figures |= _geometric_mean("reference_perplexity", reference.losses)
        figures |= _geometric_mean("perplexity_ratio", losses - reference.losses)
        figures |= _mean("kl_divergence", divergences) | _mean("top_agreement", agreements)
        for name, percent in {"median": 50, "p99": 99, "max": 100}.items():
            figures[f"kl_divergence_{name}"] = float(np.percentile(divergences, percent))
    return Evaluation(chunks, len(losses), **figures)


def _mean(name: str, values: np.ndarray) -> dict[str, float]:
    if not len(values):
        return {}
    error = math.sqrt(values.var() / max(len(values) - 1, 1))
    return {name: float(values.mean()), f"{name}_error": error}


def _geometric_mean(name: str, logs: np.ndarray) -> dict[str, float]:
    mean, error = _mean(name, logs).values()
    with np.errstate(over="ignore"):  # a ruined model's perplexity is infinite
        value = float(np.exp(mean))
    return {name: value, f"{name}_error": value * error}


def score_positions(
    runners: Sequence[Runner], positions: np.ndarray, targets: np.ndarray
) -> list[Scores]:
    """Score finished runs of the same batches. The last is the reference for all.

    `positions` count the batches' tokens in order, and `targets` are the tokens that follow them.
    """
    specs, states = [each.model.spec for each in runners], [each.states.flat() for each in runners]
    sums: _Sums | None = None
    for tiles in zip(*(each.model.head_tiles() for each in runners), strict=True):
        ids = tiles[0][0]
        size = max(1, min(MOST_POSITIONS, MOST_LOGITS // (ids.stop - ids.start)))
        steps = []
        for start in range(0, len(positions), size):
            step = np.minimum(np.arange(start, start + size), len(positions) - 1)
            logits = [
                tile_logits(spec, outer, x[positions[step]][None])
                for spec, (_, outer), x in zip(specs, tiles, states, strict=True)
            ]
            steps.append(np.asarray(_tile_sums(logits, targets[step] - ids.start), np.float64))
        new = _Sums(*np.concatenate(steps, axis=-1)[..., : len(positions)])
        new = new._replace(best=new.best + ids.start)
        sums = new if sums is None else _merged(sums, new)
    assert sums is not None
    with np.errstate(invalid="ignore"):
        log_totals = sums.peak + np.log(sums.total)
        divergences = sums.gap / sums.total[-1] + (log_totals - log_totals[-1])
        losses = log_totals - sums.target
    return list(map(Scores, losses, divergences, sums.best))


@xla.repeatable_jit()
def _tile_sums(logits: list[Array], targets: Array) -> Array:
    """The fields of `_Sums`, as `[fields, models, positions]`. Float32 holds any id exactly."""
    x = jnp.concatenate(logits)
    peak = x.max(-1, keepdims=True)
    odds, ids = jnp.exp(x - peak), lax.broadcasted_iota(jnp.float32, x.shape, 2)
    best = jnp.where(x == peak, ids, jnp.inf).min(-1)
    target = jnp.take_along_axis(
        x, targets[None, :, None], 2, mode="fill", fill_value=0, wrap_negative_indices=False
    )
    gap = (odds[-1:] * (x[-1:] - x)).sum(-1)
    return jnp.stack(_Sums(peak[..., 0], best, odds.sum(-1), target[..., 0], gap))


def _merged(old: _Sums, new: _Sums) -> _Sums:
    with np.errstate(invalid="ignore"):  # logits that are not finite give losses that are not
        peak = np.maximum(old.peak, new.peak)
        old_share, new_share = np.exp(old.peak - peak), np.exp(new.peak - peak)
        return _Sums(
            peak,
            np.where(new.peak > old.peak, new.best, old.best),
            old.total * old_share + new.total * new_share,
            old.target + new.target,
            old.gap * old_share[-1] + new.gap * new_share[-1],
        )


def mean_divergence(
    model: LayerwiseModel,
    reference: LayerwiseModel,
    batches: Sequence[Batch],
    progress: bool = False,
) -> float:
    """The quantity that calibration lowers, as a mean over positions or texts.

    For logits it is KL(reference || model), in nats. For an embedder's vectors and a reranker's
    scores it is half the squared distance, which for unit vectors is one minus their cosine. That
    is the KL divergence of two normal distributions, so the same estimates of cost hold for both.
    """
    with progress_bar("Scoring", 2 * len(model.spec.layers), "layers", progress) as bar:
        runners = [Runner(each, batches).run(bar.update) for each in (model, reference)]
    if model.spec.pooling is not None:
        found, expected = (np.asarray(compared(model.spec, pooled(each))) for each in runners)
        return float(np.square(found - expected).sum(-1).mean() / 2)
    positions = np.flatnonzero(np.concatenate([batch.mask.ravel() for batch in batches]))
    scores, _ = score_positions(runners, positions, np.zeros(len(positions), np.int32))
    return float(scores.divergences.mean())


def pooled(runner: Runner) -> np.ndarray:
    """An embedder's or a reranker's output for each text, after the last layer: `[texts, n]`."""
    model, outputs = runner.model, []
    for number, batch in enumerate(runner.batches):
        found = _pooled(model.spec, model.outer, batch.mask, runner.states[number])
        outputs.append(np.asarray(found)[batch.lengths > 0, 0])
    return np.concatenate(outputs)


def compared(spec: ModelSpec, outputs: Array | np.ndarray) -> Array:
    """What matters of pooled outputs: scores as they are, and a vector's direction."""
    if spec.pooling is not None and spec.pooling.labels:
        return jnp.asarray(outputs)
    return jnp.asarray(outputs) / jnp.linalg.norm(outputs, axis=-1, keepdims=True)


@xla.repeatable_jit(0)
@on_auto_axes
def tile_logits(spec: ModelSpec, outer: Stack, x: Array) -> Array:
    """The logits `[B, T, rows]` for one of a model's `head_tiles`."""
    logits, _ = head(spec, outer, x, jnp.ones(x.shape[:2], bool), Request())
    return constrained(logits, outer.mesh)


@xla.repeatable_jit(0)
def _pooled(spec: ModelSpec, outer: Stack, mask: Array, x: Array) -> Array:
    return head(spec, outer, x, mask, Request(), pooled=True)[0]
