"""Protecting attention sinks.

Attention heads park the attention that they do not need on a text's first token, the "sink". An
early layer marks it, by making its residual stream hundreds of times larger. In a model without a
BOS token, any token can come first and must get that mark. Some get it only weakly, and then lose
it to small errors in any layer up to there, which spoils the whole text.
"""

from collections import defaultdict
from collections.abc import Mapping
from itertools import islice

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from q7x2.inference.batches import Batch, batch_tokens, padded_batches
from q7x2.inference.runner import Runner
from q7x2.inference.streaming import StreamedModel
from q7x2.io.progress import progress_bar
from q7x2.quants.products.floats import matmul

FINDING = "Finding attention sinks"  # the progress bar's label
# One token in this many also runs as a text of its own. The number is odd, so that it does not
# pick the same positions in every chunk.
FIRST_TOKEN_EVERY = 47
TRIED_TOKENS = 4096  # the lowest ids, which in most vocabularies are the commonest tokens
PROBED_TOKENS = 1024  # of those, which tell whether the model needs a guard
JUMP = 10  # in the typical norm of the stream, at the layer that makes sinks
FRAGILE, WEAK = 0.6, 0.85  # sinks' norms, as shares of the typical one
LEAST_FRAGILE = 3  # among the probed tokens; most models have an odd one or two
MOST_GUARDED = 96  # weak sinks; each takes a little precision from all other tokens
STATE_BYTES = 64 << 20  # for a batch in one layer
GUARD = 32.0  # a guarded input weighs as much as this many typical channels

# For each matrix by name and index, the inputs `[n, K]` that the guarded tokens give it.
SinkInputs = Mapping[str, Mapping[int, np.ndarray]]


def first_tokens(chunks: np.ndarray) -> np.ndarray:
    """A sample of the tokens, as texts of their own, `[n, 1]`."""
    return chunks.ravel()[::FIRST_TOKEN_EVERY, None]


def weak_sinks(model: StreamedModel, *, progress: bool = False) -> np.ndarray:
    """How many layers make the sinks, and then the tokens to guard. Only 0, if few are fragile."""
    tokens = np.arange(min(TRIED_TOKENS, model.spec.vocab_size))
    step, searched = -(-len(tokens) // PROBED_TOKENS), len(model.spec.layers) // 2
    layers, norms = _sinks(model, tokens[step - 1 :: step], searched, progress)
    if np.count_nonzero(norms < FRAGILE) < LEAST_FRAGILE:
        return np.array([0])
    _, norms = _sinks(model, tokens, layers, progress)
    weakest = np.argsort(norms, kind="stable")[:MOST_GUARDED]
    return np.append(layers, tokens[weakest[norms[weakest] < WEAK]])


def _sinks(
    model: StreamedModel, tokens: np.ndarray, most_layers: int, progress: bool
) -> tuple[int, np.ndarray]:
    """How many layers make a sink, and each token's norm over the typical. Or else 0 and ones."""
    if most_layers > 1:  # the first layer's growth says nothing, as embeddings have any scale
        runner, before = Runner(model, _batches(model, tokens)), np.inf
        with progress_bar(FINDING, most_layers, "layers", progress) as bar:
            for weights in islice(model.layers(bar.update), most_layers):
                runner.advance(weights)
                norms = np.linalg.norm(runner.states.rows[: len(tokens)], axis=-1)
                if (typical := np.median(norms)) > JUMP * before:
                    return weights.number + 1, norms / typical
                before = typical
    return 0, np.ones(len(tokens))


def _batches(model: StreamedModel, tokens: np.ndarray) -> list[Batch]:
    """Each token is a text of its own, and in a recurrent layer it has a whole state."""
    state = max(layer.cached.cache_bytes(1, "float32") for layer in model.spec.layers)
    size = np.clip(STATE_BYTES // max(state, 1), 1, batch_tokens())
    return padded_batches(tokens[:, None], np.ones_like(tokens), int(size))


def sink_inputs(model: StreamedModel, weak: np.ndarray) -> SinkInputs:
    """What the `weak_sinks` feed the matrices that make them."""
    layers, tokens = int(weak[0]), weak[1:]
    if not len(tokens):
        return {}
    runner, matrices = Runner(model, _batches(model, tokens)), set(model.matrices)
    found: dict[str, dict[int, np.ndarray]] = defaultdict(dict)
    for weights in islice(model.layers(), layers):
        for part in runner.advancing(weights):
            batches = [(jax.device_get(rows.inputs), rows.tokens) for rows in part.batches]
            for group in batches[0][0] if batches else ():
                x = np.concatenate([inputs[group][:count] for inputs, count in batches])
                for name in matrices.intersection(f"{part.prefix}{p}.weight" for p in group):
                    heads = x.reshape(len(x), -1, model.tensors[name].shape[-1]).swapaxes(0, 1)
                    found[name].update(enumerate(heads, part.expert or 0))
    return dict(found)


def guarded(hessian: Array, inputs: np.ndarray | None) -> Array:
    """The Hessian, such that error feedback nearly cancels the errors on these inputs."""
    if inputs is None:
        return hessian
    rows = np.zeros((MOST_GUARDED, len(hessian)), np.float32)  # one shape for all experts
    rows[: len(inputs)] = inputs
    return _plus_rows(hessian, rows)


@jax.jit
def _plus_rows(hessian: Array, rows: Array) -> Array:
    norms = jnp.linalg.norm(rows, axis=-1, keepdims=True)
    directions = rows / jnp.where(norms > 0, norms, 1)
    return hessian + GUARD * jnp.diagonal(hessian).mean() * matmul(directions.T, directions)
