"""Losses and KL divergences from the last layer's states, one tile of the vocabulary at a time.

A softmax needs only a few sums over each tile, so no position's logits are ever held whole.

How far a model's outputs are from another's: the quantity that calibration lowers.

For logits it is the KL divergence. For an embedder's vectors and a reranker's scores it is half
the squared distance, which for vectors of length one is one minus their cosine. That is the KL
divergence of two normal distributions around them, so the same estimates of cost hold for both.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from q7x2 import xla
from q7x2.inference.batches import Batch
from q7x2.inference.head import compared, head_tiles, pooled_outputs, tile_logits
from q7x2.inference.layered import StreamedModel
from q7x2.inference.runner import run_layers
from q7x2.io.progress import progress_bar

MOST_POSITIONS, MOST_LOGITS = 256, 1 << 24  # at once

Tile = tuple[slice, Callable[[np.ndarray], Array]]  # token ids, and `[1, T, width]` to their logits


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


def tiles_of(model: StreamedModel) -> Iterator[Tile]:
    return ((ids, partial(tile_logits, model.spec, outer)) for ids, outer in head_tiles(model))


def score_positions(
    heads: Sequence[Iterable[Tile]],
    states: Sequence[np.ndarray],
    positions: np.ndarray,
    targets: np.ndarray,
) -> list[Scores]:
    """Score some models. The last is the reference, whose logits are computed once for all.

    Args:
        heads: Each model's tiles, which must cover the same ids.
        states: Each model's output of the last layer, `[tokens, width]`.
        positions: The rows of `states` to score.
        targets: The token that follows each of those.
    """
    sums: _Sums | None = None
    for tiles in zip(*heads, strict=True):
        ids = tiles[0][0]
        size = max(1, min(MOST_POSITIONS, MOST_LOGITS // (ids.stop - ids.start)))
        steps = []
        for start in range(0, len(positions), size):
            step = np.minimum(np.arange(start, start + size), len(positions) - 1)
            logits = [f(x[positions[step]][None]) for (_, f), x in zip(tiles, states, strict=True)]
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
    model: StreamedModel,
    reference: StreamedModel,
    batches: Sequence[Batch],
    *,
    progress: bool = False,
) -> float:
    """The mean over positions or texts. For logits it is KL(reference || model), in nats."""
    spec, models = model.spec, (model, reference)
    with progress_bar("Scoring", 2 * len(spec.layers), "layers", progress) as bar:
        streams = [run_layers(each, batches, bar.update) for each in models]
    if spec.pooling is not None:
        found, expected = (np.asarray(compared(spec, pooled_outputs(each))) for each in streams)
        return float(np.square(found - expected).sum(-1).mean() / 2)
    positions = np.flatnonzero(np.concatenate([batch.mask.ravel() for batch in batches]))
    states, targets = [each.states.rows for each in streams], np.zeros(len(positions), np.int32)
    scores, _ = score_positions(list(map(tiles_of, models)), states, positions, targets)
    return float(scores.divergences.mean())
