"""The tokens that a conversion calibrates on: how many, from where, and in which batches."""

import math
from collections.abc import Callable, Iterable
from functools import cached_property

import jax
import numpy as np

from q7x2.calibration.self_text import DEFAULT_CHUNKS, SELF
from q7x2.calibration.sinks import first_tokens
from q7x2.calibration.survey import Tokens
from q7x2.calibration.text import as_whole_texts, evenly_spaced, spread_chunks
from q7x2.conversion.options import MIN_CHUNKS, Options
from q7x2.errors import ArgumentError
from q7x2.inference.batches import Batch, in_batches
from q7x2.io.names import EXPERTS_SUFFIX
from q7x2.models.expected import expected_in_layer
from q7x2.models.spec import LayerSpec, ModelSpec
from q7x2.source import Source

CHUNK_TOKENS = 512  # as in llama-imatrix
# By default, the tokens for each column of the widest Hessian, and the most chunks.
_ON_CPU, _ON_ACCELERATOR = (12, 48), (64, 1024)
FISHER_CHUNKS = 12  # by default, where formats are chosen but no Hessian is needed
HOLD_OUT_EVERY = 16  # one chunk in this many is not learned from, but scores the file
# Statistics from one kind of text fit only that kind. So beside a user's text, the model writes one
# chunk in this many.
OWN_EVERY = 3
EMBEDDED_TOKENS = 32, 128  # the lengths of an embedder's texts: sentences, and passages


def default_chunks(spec: ModelSpec) -> int:
    """Enough text for the Hessian that needs the most, within what the device does in good time.

    A wider input needs more tokens, and an expert sees only its share of them.
    """
    per_column, most = _ON_CPU if jax.default_backend() == "cpu" else _ON_ACCELERATOR
    tokens = per_column * max(map(_hardest_input, set(spec.layers)))
    return min(max(math.ceil(tokens / CHUNK_TOKENS), DEFAULT_CHUNKS), most)


def _hardest_input(layer: LayerSpec) -> float:
    """The most columns of a matrix, each divided by the share of the tokens that it sees."""
    tokens_per_visit = layer.routed.experts / layer.routed.chosen if layer.routed else 1
    return max(
        tensor.shape[-1] * (tokens_per_visit if EXPERTS_SUFFIX in name else 1)
        for name, tensor in expected_in_layer(layer).items()
        if tensor.is_matrix
    )


def gradient_chunks(chunks: int) -> int:
    """How many chunks pass backward too. Each keeps every layer's input on disk."""
    return min(chunks, max(12, chunks // 4), 64)


def held_out_chunks(chunks: int) -> int:
    return math.ceil(chunks / HOLD_OUT_EVERY)


class SampleText:
    """A conversion's chunks. Nothing is read until a method needs it.

    Attributes:
        count: How many chunks are asked for.
        has_own: Whether the model writes any of them.
    """

    def __init__(self, source: Source, options: Options) -> None:
        self._source, self._sample, spec = source, options.sample, source.spec
        self._has_hessians = options.is_calibrated
        self.count = self._sample.chunks or (
            default_chunks(spec) if self._has_hessians else FISHER_CHUNKS
        )
        self.ctx = min(CHUNK_TOKENS, spec.context_length)
        can_add = not (options.text_only or spec.pooling or spec.encoder or self.count < OWN_EVERY)
        self.has_own = can_add or not self._sample.paths
        self._devices = options.mesh.size if options.mesh else 1

    @property
    def least_own(self) -> int:
        """How many chunks the model writes, unless the user's text is short."""
        return self.count // OWN_EVERY * self.has_own if self._sample.paths else self.count

    @cached_property
    def given(self) -> np.ndarray:
        """The user's chunks `[n, T]`, which are spread over all the text."""
        if not (paths := self._sample.paths):
            return np.zeros((0, self.ctx), np.int32)
        chunks = spread_chunks(self._source.tokenizer, paths, self.ctx, self.count - self.least_own)
        if len(chunks) < MIN_CHUNKS:
            raise ArgumentError(
                f"The text has under {MIN_CHUNKS * self.ctx} tokens, but calibration needs one "
                f"chunk of {self.ctx} to learn from and one to hold out. Give more text, or "
                f"{SELF!r}."
            )
        return chunks

    def split(self, write: Callable[[int], np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """The chunks to learn from, and those held out, which are the user's if there are any.

        `write(count)` gives the model's own. They also make up for a short text.
        """
        given = self.given
        own = write(self.count - len(given)) if self.has_own else given[:0]
        chunks, scored = np.concatenate([given, own]), len(given) or len(own)
        count = min(held_out_chunks(len(chunks)), scored // 2)
        held_out = scored - 1 - np.arange(count) * (scored // count)
        return np.delete(chunks, held_out, axis=0), chunks[held_out]

    def tokens(self, training: np.ndarray) -> Tokens:
        """What the survey runs on."""
        numbers = evenly_spaced(np.arange(len(training)), gradient_chunks(self.count))
        backward = self.batches(training[numbers])
        if not self._has_hessians:
            return Tokens(backward, len(backward), self._sample.seed)
        batches = backward + self.batches(np.delete(training, numbers, axis=0))
        if not self._source.tokenizer.add_bos:
            batches += in_batches([first_tokens(training)], self._devices)
        return Tokens(batches, len(backward), self._sample.seed)

    def batches(self, chunks: np.ndarray) -> list[Batch]:
        """The chunks as they are or, for an embedder, cut into texts of two lengths in turn."""
        texts: Iterable[np.ndarray] = chunks
        if self._source.spec.pooling is not None:
            lengths = np.resize(np.minimum(EMBEDDED_TOKENS, self.ctx), len(chunks)).tolist()
            texts = (
                as_whole_texts(self._source.tokenizer, chunk[None], length)[0]
                for chunk, length in zip(chunks, lengths, strict=True)
            )
        return in_batches(texts, self._devices)
