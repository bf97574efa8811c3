"""Losses and divergences from the last layer's activations, one tile of the vocabulary at a time.

A softmax needs only a few sums over each tile, so no position's logits are ever held whole.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from q7x2 import xla
from q7x2.inference.batches import Batch
from q7x2.inference.runner import Runner
from q7x2.inference.streaming import LayerwiseModel
from q7x2.io.progress import progress_bar
from q7x2.meshes import constrained, on_auto_axes
from q7x2.models.layers.head import head
from q7x2.models.spec import ModelSpec
from q7x2.models.taps import Request
from q7x2.models.weights.banks import Stack

MOST_POSITIONS, MOST_LOGITS = 256, 1 << 24  # at once


class Scores(NamedTuple):
    """A model's scores at each position, in float64. The last two compare it with a reference."""

    losses: np.ndarray
    divergences: np.ndarray  # KL(reference || model), in nats
    agreements: np.ndarray  # 1 where both have the same likeliest token


class _Sums(NamedTuple):
    """For each position, over some of the vocabulary."""

    peak: Any  # the largest logit
    best: Any  # the first token that has it
    total: Any  # of `exp(logit - peak)`
    target: Any  # the target's logit, or 0 if it lies elsewhere
    gap: Any  # the sum of `(reference's logit - logit) * exp(reference's logit - its peak)`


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
    return list(map(Scores, losses, divergences, (sums.best == sums.best[-1]).astype(float)))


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
