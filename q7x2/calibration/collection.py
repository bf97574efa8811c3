"""Running a model over chunks to fill an importance matrix."""

import math
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping

import jax
import numpy as np
from jax import Array

from q7x2 import xla
from q7x2.calibration.imatrix import MARK, Imatrix, check_imatrix_mark, sum_squares
from q7x2.errors import ArgumentError, warn
from q7x2.inference.batches import Chunks, batches, padded_batches, padded_chunks
from q7x2.inference.head import head_inputs
from q7x2.inference.layered import LayerWeights, StreamedModel, as_model
from q7x2.inference.parts import ALL_EXPERTS, Inputs, Part
from q7x2.inference.runner import Stream
from q7x2.io.interrupts import keeping_interrupts
from q7x2.io.names import EXPERTS_SUFFIX, HEAD, in_layer, layer_of
from q7x2.io.progress import progress_bar
from q7x2.io.resume import CannotResumeError, fingerprint
from q7x2.models.expected import expected_tensors
from q7x2.models.forward import forward
from q7x2.models.model import Model
from q7x2.models.spec import ModelSpec
from q7x2.models.taps import tap


def collect_imatrix(
    model: Model,
    chunks: Chunks,
    *,
    datasets: str | Iterable[str] = (),
    process_output: bool = False,
    resume: Imatrix | None = None,
    after_chunk: Callable[[Imatrix], object] | None = None,
    progress: bool = False,
) -> Imatrix:
    """Sum the squared inputs of every projection in the layers, as llama-imatrix does.

    Args:
        model: The model to measure, usually unquantized.
        chunks: Token ids `[n, T]`, or lists of ids of any lengths. Each runs from an empty cache.
        datasets: The names of the texts, to be kept in the file.
        process_output: Collect `output.weight` too, unless the head shares the embedding's weights.
        resume: The result of an earlier run that stopped partway through these same chunks. Those
            that it holds are skipped, and it is not changed. Other tokens are refused, but other
            weights go unnoticed. To add other text to a matrix, use `Imatrix.merge`.
        after_chunk: Called with the totals so far, for example to save them.
        progress: Show a progress bar on standard error.

    Returns:
        An importance matrix with an entry for each projection's weight.

    Example:
        ```python
        chunks = q7x2.text_chunks(tokenizer, "wiki.train.txt", ctx=512, count=32)
        imatrix = q7x2.collect_imatrix(model, chunks, datasets="wiki.train.txt")
        imatrix.save("imatrix.gguf")
        ```
    """
    run = _Run(model, chunks, datasets, process_output, resume)
    patterns = (in_layer("*", "*.input"), *(["output.input"] if run.has_head else []))
    with (
        keeping_interrupts(),
        progress_bar("Calibrating", len(run.ids), "chunks", progress) as bar,
    ):
        for ids, lengths in batches(model, run.ids, run.lengths):
            run.imatrix.add_sums(_chunk_sums(model, ids, lengths, patterns))
            run.count(ids, lengths, after_chunk)
            bar.update(np.count_nonzero(lengths))
    return run.imatrix


def collect_streamed(
    model: StreamedModel,
    chunks: Chunks,
    round_size: int,
    *,
    datasets: str | Iterable[str] = (),
    process_output: bool = False,
    resume: Imatrix | None = None,
    after_round: Callable[[Imatrix], object] | None = None,
    progress: bool = False,
) -> Imatrix:
    """`collect_imatrix` for a model from `open_streamed`, with one layer in memory at a time.

    The model is read once for each round of `round_size` chunks.
    """
    run = _Run(as_model(model), chunks, datasets, process_output, resume)
    rounds = [slice(start, start + round_size) for start in range(0, len(run.ids), round_size)]
    layers = range(len(model.spec.layers))
    with (
        keeping_interrupts(),
        progress_bar("Calibrating", len(rounds) * len(layers), "layers", progress) as bar,
    ):
        for own in rounds:
            stream = Stream(model, padded_batches(run.ids[own], run.lengths[own]))
            for layer in layers:
                run.add_parts(stream.advancing(LayerWeights(model, layer)))
                bar.update()
            if run.has_head:
                run.add_parts(head_inputs(stream))
            run.count(run.ids[own], run.lengths[own], after_round)
    return run.imatrix


class _Run:
    """A checked request, and its totals so far.

    Attributes:
        ids: The chunks that are left to run, `[n, T]`, with their `lengths`.
        has_head: Whether `output.weight` is collected.
    """

    def __init__(
        self,
        model: Model,
        chunks: Chunks,
        datasets: str | Iterable[str],
        process_output: bool,
        resume: Imatrix | None,
    ) -> None:
        ids, lengths = padded_chunks(model, chunks)
        if process_output and model.spec.tied:
            warn("This model's head is its embedding, which gets no entry.")
        elif process_output and model.spec.encoder is not None:
            raise ArgumentError("An encoder has no head, so it has no output.weight to collect.")
        self.has_head = process_output and not model.spec.tied
        self._shapes = _entry_shapes(model.spec, self.has_head)
        self.imatrix = Imatrix(datasets, chunk_size=ids.shape[1])
        if resume is not None:
            self.imatrix = _resumed(self.imatrix, resume, self._shapes, ids, lengths)
        if len(self.imatrix):
            check_imatrix_mark(self.imatrix, model.spec.rebalancing)
        elif model.spec.rebalancing:
            self.imatrix.fingerprints[MARK] = model.spec.rebalancing
        done = self.imatrix.chunk_count
        self._seen = _tokens_fingerprint(ids[:done], lengths[:done])
        self.ids, self.lengths = ids[done:], lengths[done:]

    def add_parts(self, parts: Iterable[Part]) -> None:
        """Add the inputs that one layer of a stream shows."""
        totals: dict[str, tuple[np.ndarray, np.ndarray]] = {}
        for part in parts:
            for rows in part.batches:
                rows.inputs.pop(ALL_EXPERTS, None)
                for projections, squares in jax.device_get(_column_squares(rows.inputs)).items():
                    for name in (f"{part.prefix}{each}.weight" for each in projections):
                        if name not in totals:
                            shape = self._shapes[name]
                            totals[name] = np.zeros(shape), np.zeros(shape[0])
                        sums, counts = totals[name]
                        sums[part.expert or 0] += squares
                        counts[part.expert or 0] += rows.tokens
        self.imatrix.add_sums(totals)

    def count(
        self, ids: np.ndarray, lengths: np.ndarray, then: Callable[[Imatrix], object] | None
    ) -> None:
        """Record that these chunks' inputs have been added."""
        added = int(np.count_nonzero(lengths))
        self.imatrix.chunk_count += added
        self._seen = _tokens_fingerprint(ids[:added], lengths[:added], self._seen)
        self.imatrix.fingerprints["tokens"] = self._seen
        if then is not None:
            then(self.imatrix)


def _entry_shapes(spec: ModelSpec, has_head: bool) -> dict[str, tuple[int, int]]:
    """The `[E, K]` of each weight's sums. Where each head has a matrix, they lie side by side."""
    shapes = {}
    for name, tensor in expected_tensors(spec).items():
        if name.endswith("ffn_gate_inp_shexp.weight") or (has_head and name == HEAD):
            shapes[name] = 1, spec.width
        elif tensor.is_matrix and layer_of(name) is not None:
            count, columns = math.prod(tensor.shape[:-2]), tensor.shape[-1]
            shapes[name] = (count, columns) if EXPERTS_SUFFIX in name else (1, count * columns)
    return shapes


@xla.repeatable_jit()
def _column_squares(inputs: Inputs) -> Inputs:
    return jax.tree.map(lambda x: (x * x).sum(0), inputs)


@jax.jit(static_argnums=3)
def _chunk_sums(
    model: Model, ids: Array, lengths: Array, patterns: tuple[str, ...]
) -> OrderedDict[str, tuple[Array, Array]]:
    """`sum_squares` for each weight. The logits are not returned, so they are never computed.

    `jit` would sort a plain dict. An ordered one keeps the order of computation, so that an error
    about NaN names the first weight that met it.
    """
    _, taps = tap(forward, *patterns, reduce=sum_squares)(model, ids, lengths=lengths)
    return OrderedDict((name.removesuffix("input") + "weight", sums) for name, sums in taps.items())


def _tokens_fingerprint(ids: np.ndarray, lengths: np.ndarray, before: str = "") -> str:
    """A hash of chunks in their order, which continues the hash of the chunks `before` them."""
    for row, length in zip(ids, lengths, strict=True):
        before = fingerprint([before, row[:length].tolist()])
    return before


def _resumed(
    fresh: Imatrix,
    earlier: Imatrix,
    shapes: Mapping[str, tuple[int, int]],
    ids: np.ndarray,
    lengths: np.ndarray,
) -> Imatrix:
    """A copy of `earlier`, if all that it records agrees with the start of this run.

    `fresh` is this run's empty matrix, and `shapes` are its `_entry_shapes`.
    """
    merged = fresh.merge(earlier)
    done = earlier.chunk_count
    recorded_tokens = {entry.inputs for entry in earlier.statistics() if entry.experts == 1}
    tokens = int(lengths[:done].sum())
    merged.fingerprints["tokens"] = seen = _tokens_fingerprint(ids[:done], lengths[:done])
    if fresh.datasets and tuple(dict.fromkeys(earlier.datasets)) != fresh.merge().datasets:
        reason = f"it was collected from {', '.join(earlier.datasets) or 'unnamed text'}"
    elif done > len(lengths):
        reason = f"it holds {done} chunks already, and this run has {len(lengths)}"
    elif (done or len(earlier)) and (unmatched := set(earlier) ^ set(shapes)):
        reason = f"only one of it and this run has an entry for {min(unmatched)!r}"
    elif recorded_tokens - {tokens, int(np.float32(tokens))}:  # a file holds counts as float32
        reason = f"its chunks have another length (up to {earlier.chunk_size} tokens)"
    elif earlier.fingerprints.get("tokens", seen) != seen:
        reason = f"its {done} chunks are not the first of this text"
    else:
        for name, (experts, columns) in shapes.items():
            earlier.importance(name, (experts, 1, columns))  # raises if it differs
        return merged
    raise CannotResumeError(
        f"Cannot resume from this importance matrix: {reason}. "
        "Repeat its model, text and settings, or start anew and merge the two."
    )
