"""What follows the layers: logits in tiles of the vocabulary, or an embedder's outputs."""

from collections.abc import Iterator
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from q7x2 import xla
from q7x2.inference.layered import StreamedModel, float_bank, outer_weights
from q7x2.inference.parts import WATCHING, Inputs, Part, Rows, inputs_of
from q7x2.inference.runner import Stream
from q7x2.io.tensor import slice_reader
from q7x2.models.layers.head import head
from q7x2.models.spec import ModelSpec
from q7x2.models.taps import Request, Taps
from q7x2.models.weights.banks import Stack

TILE_ROWS = 4096  # at most


def vocabulary_tiles(size: int) -> list[slice]:
    """Runs of token ids, of equal length as far as that is possible."""
    rows = -(-size // -(-size // TILE_ROWS))
    return [slice(start, min(start + rows, size)) for start in range(0, size, rows)]


def head_tiles(model: StreamedModel) -> Iterator[tuple[slice, Stack]]:
    """Each of the `vocabulary_tiles`, and the weights with which `run_head` gives its logits."""
    outer, read = outer_weights(model), slice_reader(model.head)
    for tile in vocabulary_tiles(model.spec.vocab_size):
        bank = float_bank(model, "token_embd" if model.spec.tied else "output", read(tile))
        arrays = dict(outer.arrays)
        if "output.bias" in arrays:
            arrays["output.bias"] = jax.device_put(np.asarray(arrays["output.bias"])[:, tile])
        yield tile, replace(outer, banks=(bank,), arrays=arrays)


def run_head(
    spec: ModelSpec, outer: Stack, mask: Array, request: Request, x: Array
) -> tuple[Array, Taps]:
    """A tile's logits `[B, T, rows]`, or the pooled outputs `[B, 1, n]` if the model has any."""
    return head(spec, outer, x, mask, request, spec.pooling is not None)


@xla.repeatable_jit(0)
def tile_logits(spec: ModelSpec, outer: Stack, x: Array) -> Array:
    """The logits `[B, T, rows]` for one of the `head_tiles`."""
    return head(spec, outer, x, jnp.ones(x.shape[:2], bool), Request())[0]


def pooled_outputs(stream: Stream) -> np.ndarray:
    """An embedder's or a reranker's output for each text, after the last layer: `[texts, n]`."""
    outputs = []
    for number, batch in enumerate(stream.batches):
        found = _pooled(stream.model.spec, stream.outer, batch.mask, stream.states[number])
        outputs.append(np.asarray(found)[batch.lengths > 0, 0])
    return np.concatenate(outputs)


def compared(spec: ModelSpec, pooled: Array | np.ndarray) -> Array:
    """What matters of pooled outputs: scores as they are, and a vector's direction."""
    if spec.pooling is not None and spec.pooling.labels:
        return jnp.asarray(pooled)
    return jnp.asarray(pooled) / jnp.linalg.norm(pooled, axis=-1, keepdims=True)


def head_inputs(stream: Stream) -> Iterator[Part]:
    """What a decoder's head gets after the last layer, as one part."""
    _, outer = next(head_tiles(stream.model))

    def batches() -> Iterator[Rows]:
        for number, batch in enumerate(stream.batches):
            inputs = _inputs(stream.model.spec, outer, batch.mask, stream.states[number])
            yield Rows(inputs, int(batch.lengths.sum()))

    yield Part("", stream.tokens, batches())


@xla.repeatable_jit(0)
def _pooled(spec: ModelSpec, outer: Stack, mask: Array, x: Array) -> Array:
    return run_head(spec, outer, mask, Request(), x)[0]


@xla.repeatable_jit(0)
def _inputs(spec: ModelSpec, outer: Stack, mask: Array, x: Array) -> Inputs:
    return inputs_of(head(spec, outer, x, mask, WATCHING)[1])
