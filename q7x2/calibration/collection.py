"""Running a model over chunks to fill an importance matrix."""

import copy
import math
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping

import jax
import numpy as np

from q7x2 import xla
from q7x2.calibration.imatrix import MARK, Imatrix, check_imatrix_mark, sum_squares
from q7x2.errors import ArgumentError, UnsupportedError, warn
from q7x2.inference.batches import Batch, Chunks, padded_chunks
from q7x2.inference.drafts import StreamedDraft, draft_batches
from q7x2.inference.parts import ALL_EXPERTS, Activations, Part
from q7x2.inference.runner import Runner
from q7x2.inference.streaming import (
    LayerwiseModel,
    ResidentModel,
)
from q7x2.io.gguf import rotations
from q7x2.io.interrupts import keeping_interrupts
from q7x2.io.names import EXPERTS_SUFFIX, HEAD, in_draft_layers, layer_of
from q7x2.io.paths import without_folder
from q7x2.io.progress import progress_bar
from q7x2.io.resume import CannotResumeError, fingerprint
from q7x2.meshes import on_auto_axes
from q7x2.models.expected import expected_tensors
from q7x2.models.model import Model, stacks_of
from q7x2.models.spec import ModelSpec
from q7x2.models.taps import Site
from q7x2.quants.array import rotation_of

Sums = dict[str, tuple[np.ndarray, np.ndarray]]  # each weight's sums and counts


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
        An importance matrix with an entry for each projection's weight. A loaded model has no
        draft layer: `q7x2 imatrix` collects that too.

    Example:
        ```python
        chunks = q7x2.text_chunks(tokenizer, "wiki.train.txt", ctx=512, count=32)
        imatrix = q7x2.collect_imatrix(model, chunks, datasets="wiki.train.txt")
        imatrix.save("imatrix.gguf")
        ```
    """
    resident = ResidentModel.of(model)
    banks = (bank for stack in stacks_of(model) for bank in stack.banks)
    if any(rotation_of(weight) for bank in banks for weight in bank.variants):
        raise UnsupportedError(
            "An imatrix needs plain weights, but this model's are stored rotated, as its file's "
            f"{rotations.PREFIX}* keys say. {rotations.UNDO_FIRST}"
        )
    collector = Collector(resident, chunks, datasets, process_output, resume)
    return collector.run(after_chunk, progress=progress)


class Collector:
    """`collect_imatrix` for a model that is resident or streamed. Making one checks the request."""

    def __init__(
        self,
        model: LayerwiseModel,
        chunks: Chunks,
        datasets: str | Iterable[str] = (),
        process_output: bool = False,
        resume: Imatrix | None = None,
    ) -> None:
        spec, (ids, lengths) = model.spec, padded_chunks(model.weightless, chunks)
        if process_output and spec.tied:
            warn("This model's head is its embedding, which gets no entry.")
        elif process_output and spec.encoder is not None:
            raise ArgumentError("An encoder has no head, so it has no output.weight to collect.")
        self._shapes = _entry_shapes(spec, process_output and not spec.tied)
        start = Imatrix(datasets, chunk_size=ids.shape[1])
        if resume is not None:
            start = _resumed(start, resume, self._shapes, ids, lengths)
        if len(start):
            check_imatrix_mark(start, spec.rebalancing)
        elif spec.rebalancing:
            start.fingerprints[MARK] = spec.rebalancing
        self._model, self._start = model, start
        self._left = ids[start.chunk_count :], lengths[start.chunk_count :]

    def run(
        self,
        after_round: Callable[[Imatrix], object] | None = None,
        round_size: int = 1,
        *,
        progress: bool = False,
    ) -> Imatrix:
        """A streamed model is read once for every `round_size` chunks."""
        model, imatrix = self._model, self._start
        rounds = model.rounds(*self._left, round_size)
        steps = len(rounds) * len(model.spec.layers)
        with keeping_interrupts(), progress_bar("Calibrating", steps, "layers", progress) as bar:
            for batches in rounds:
                imatrix = copy.copy(imatrix)  # the one that `after_round` has seen stays whole
                self._add(imatrix, batches, bar.update)
                if after_round is not None:
                    after_round(imatrix)
        return imatrix

    def _add(self, imatrix: Imatrix, batches: list[Batch], after_layer: Callable) -> None:
        runner = Runner(self._model, batches)
        for sums in _sums_by_layer(runner, self._shapes, after_layer):
            imatrix.add_sums(sums)
        if (draft := StreamedDraft.of(self._model)) is not None:
            shapes = _entry_shapes(draft.spec, has_head=HEAD in draft.own_names)
            for sums in _sums_by_layer(Runner(draft, draft_batches(runner)), shapes):
                imatrix.add_sums({draft.own_names[name]: each for name, each in sums.items()})
        for ids, lengths, *_ in batches:
            count, before = int(np.count_nonzero(lengths)), imatrix.fingerprints.get("tokens", "")
            imatrix.fingerprints["tokens"] = _tokens_fingerprint(
                ids[:count], lengths[:count], before
            )
            imatrix.chunk_count += count


def _sums_by_layer(
    runner: Runner, shapes: Mapping[str, tuple[int, int]], after_layer: Callable = lambda: None
) -> Iterator[Sums]:
    """Run a model to its end. The head's sums come last, if `shapes` has it."""
    for weights in runner.model.layers(after_layer):
        experts = weights.spec.routed.experts if weights.spec.routed else 0
        yield _sums(runner.advancing(weights), shapes, experts)
    if HEAD in shapes:
        yield _sums(runner.head_inputs(), shapes, 0)


def _sums(parts: Iterable[Part], shapes: Mapping[str, tuple[int, int]], experts: int) -> Sums:
    """The sums and counts of one layer, in the order of computation."""
    totals: Sums = {}
    for part in parts:
        own = slice(None) if part.expert is None else part.expert
        for rows in part.batches:
            rows.inputs.pop(ALL_EXPERTS, None)
            for projections, found in jax.device_get(_squares(experts, rows.inputs)).items():
                squares, tokens = found if isinstance(found, tuple) else (found, rows.tokens)
                for name in (f"{part.prefix}{each}.weight" for each in projections):
                    if name not in totals:
                        totals[name] = np.zeros(shapes[name]), np.zeros(shapes[name][0])
                    totals[name][0][own] += squares
                    totals[name][1][own] += tokens
    return totals


@xla.repeatable_jit(0)
@on_auto_axes
def _squares(experts: int, inputs: Activations) -> Activations:
    """Each column's sum of squares, or for resident experts their `sum_squares`."""
    return OrderedDict(
        (
            names,
            sum_squares(x._replace(expert_count=experts))
            if isinstance(x, Site)
            else (x * x).sum(0),
        )
        for names, x in inputs.items()
    )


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

    `fresh` is this run's empty matrix, and `shapes` are its `_entry_shapes`. Only one of the two
    may have run a draft layer, whose entries then count just the tokens that it saw.
    """
    merged = fresh.merge(earlier)
    done = earlier.chunk_count
    names = set(earlier) - in_draft_layers(list(earlier))
    recorded_tokens = {e.inputs for e in earlier.statistics() if e.experts == 1 and e.name in names}
    tokens = int(lengths[:done].sum())
    merged.fingerprints["tokens"] = seen = _tokens_fingerprint(ids[:done], lengths[:done])
    old, new = (list(dict.fromkeys(map(without_folder, x.datasets))) for x in (earlier, fresh))
    if new and old != new:
        reason = f"it was collected from {', '.join(earlier.datasets) or 'unnamed text'}"
    elif done > len(lengths):
        reason = f"it holds {done} chunks already, and this run has {len(lengths)}"
    elif (done or len(earlier)) and (unmatched := names ^ set(shapes)):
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
