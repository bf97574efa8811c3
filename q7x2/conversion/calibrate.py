"""The parts of a conversion that run the model. They save their results, so a rerun continues."""

import hashlib
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

import q7x2
from q7x2.calibration.layerwise import first_tokens, quantize_layers
from q7x2.calibration.scales import measure_scales, with_scales
from q7x2.calibration.self_text import SELF, own_chunks
from q7x2.calibration.sensitivity import measure_fisher, predicted_divergence
from q7x2.calibration.text import as_whole_texts, evenly_spaced, spread_chunks
from q7x2.conversion.estimate import (
    CHUNK_TOKENS,
    SCALING_CHUNKS,
    SENSITIVITY_CHUNKS,
    default_chunks,
    gradient_chunks,
)
from q7x2.conversion.inputs import Opened
from q7x2.conversion.options import MIN_CHUNKS, Sample
from q7x2.errors import ArgumentError, warn
from q7x2.inference.batches import Batch, in_batches
from q7x2.inference.divergence import mean_divergence
from q7x2.inference.layered import StreamedModel, open_streamed
from q7x2.io.checkpoint import load_tokenizer
from q7x2.io.gguf import rebalanced
from q7x2.io.paths import StrPath, expand_home
from q7x2.io.resume import SavedSteps, digest, fingerprint
from q7x2.io.tensor import Tensor
from q7x2.models.mapping.bindings import Bindings, bind
from q7x2.tokenizer import Tokenizer

CALIBRATION_KEYS = "q7x2.quantize."  # the prefix of the keys that record a calibration
HOLD_OUT_EVERY = 8  # one chunk in this many is not learned from, so that results can be tested
EMBEDDED_TOKENS = 32, 128  # the lengths of an embedder's texts: sentences, and passages


def calibration_keys(sample: Sample, tokens: int) -> dict[str, Any]:
    """The GGUF keys that record how a file was calibrated, and on how many tokens."""
    values = {
        "version": q7x2.__version__,
        "texts": [path.name for path in sample.paths] or [SELF],
        "seed": np.uint64(sample.seed),
        "tokens": tokens,
    }
    return {CALIBRATION_KEYS + name: value for name, value in values.items()}


class Calibration(ExitStack):
    """Runs a checkpoint's model on the sample text, for one conversion.

    Use it in a `with` block. Nothing is read, run or saved until a method needs it, so it costs
    nothing in a plain conversion. If the block fails, the saved progress stays for a rerun with
    the same options, the same tokens and the same content in the `inputs`, which are all the files
    that the conversion reads.
    """

    def __init__(self, opened: Opened, inputs: Sequence[StrPath]) -> None:
        super().__init__()
        self._checkpoint, self._options, self._inputs = opened.checkpoint, opened.options, inputs
        self._sample, self._show_bars = opened.options.sample, opened.options.progress
        self._rebalancing = opened.rebalancing

    def costs(self, formats: Mapping[str, Sequence[str]]) -> dict[tuple[str, str], float]:
        """The KL divergence that each tensor is predicted to cause in each of its `formats`."""
        costs = self._saved.cached_array("costs", lambda: self._measure_costs(formats))
        pairs = [(name, format) for name in formats for format in formats[name]]
        return dict(zip(pairs, costs.tolist(), strict=True))

    def improve(
        self, plain: Mapping[str, Tensor], finished: Collection[str]
    ) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """Round the tensors with error feedback, into the formats that they have in `plain`.

        Those that are `finished` stay as they are. Returns all the tensors, and the keys that
        record the calibration.
        """
        (training, held_out), (model, mark) = self._chunks, self._rebalanced
        plain = dict(plain) | {
            name: tensor.encoded(plain[name].format, name)
            for name, tensor in model.tensors.items()
            if tensor is not self._source.tensors[name]
        }
        tensors = {**model.tensors, **{name: plain[name] for name in finished}}
        texts = [self._as_inputs(chunk[None], turn)[0] for turn, chunk in enumerate(training)]
        rounded = quantize_layers(
            replace(model, tensors=tensors),
            plain,
            in_batches(texts if self._tokenizer.add_bos else [*texts, first_tokens(training)]),
            in_batches(self._as_inputs(held_out)),
            self._saved,
            for_gradients=self._some_batches(gradient_chunks(self._chunk_count)),
            seed=self._sample.seed,
            progress=self._show_bars,
        )
        keys = calibration_keys(self._sample, training.size) | rebalanced.mark_keys(mark)
        return plain | rounded, keys

    def score(self, path: Path) -> dict[str, Any]:
        """A file's divergence from the source on held-out chunks, as a field of `Conversion`."""
        held_out = in_batches(self._as_inputs(self._chunks[1]))
        with open_streamed(path, dtype="float32", scratch=self._source.scratch) as model:
            found = mean_divergence(model, self._source, held_out, progress=self._show_bars)
        return {"kl_divergence" if model.spec.pooling is None else "output_error": found}

    @cached_property
    def _rebalanced(self) -> tuple[StreamedModel, str]:
        """The model that is to be rounded, and its mark if that is not the source itself."""
        model = replace(self._source, precision="fast")  # its noise is far below a Hessian's own
        if self._rebalancing is None:
            return model, ""
        model = replace(model, tensors=self._rebalancing.rotated(model.tensors))
        links = self._rebalancing.links
        steps = [f"scales of {link.source}" for link in links]
        if not all(map(self._saved.has, steps)):
            batches, seed = self._some_batches(SCALING_CHUNKS), self._sample.seed
            for link, own in measure_scales(model, links, batches, seed, progress=self._show_bars):
                self._saved.save_array(steps[links.index(link)], own)
        scales = [np.array(self._saved.load_array(step)) for step in steps]
        mark = hashlib.sha256(b"".join(map(bytes, scales))).hexdigest()[: rebalanced.DIGITS]
        return replace(model, tensors=with_scales(model.tensors, links, scales)), mark

    def _some_batches(self, chunks: int) -> list[Batch]:
        """At most this many of the chunks to learn from."""
        return in_batches(self._as_inputs(evenly_spaced(self._chunks[0], chunks)))

    def _as_inputs(self, chunks: np.ndarray, turn: int = 0) -> np.ndarray:
        """The chunks as they are or, for an embedder, cut into texts of one of two lengths."""
        if self._bindings.spec.pooling is None:
            return chunks
        length = EMBEDDED_TOKENS[turn % len(EMBEDDED_TOKENS)]
        return as_whole_texts(self._tokenizer, chunks, min(length, self._ctx))

    @cached_property
    def _bindings(self) -> Bindings:
        bindings = bind(self._checkpoint)
        bindings.check_complete()
        return bindings

    @cached_property
    def _source(self) -> StreamedModel:
        """Its temporary files go beside the output, since the system's folder may be in memory."""
        return StreamedModel(
            self._bindings.spec, self._bindings.tensors, scratch=self._saved.folder
        )

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        return load_tokenizer(Path(self._checkpoint.origin))

    @cached_property
    def _saved(self) -> SavedSteps:
        options, sample = self._options, self._sample
        # Texts count by their tokens, since a pipe can be read only once. No path counts.
        texts = fingerprint(self._text_chunks.tolist()) if sample.paths else SELF
        paths = map(expand_home, self._inputs)
        files = [digest(path) for path in paths if path not in sample.paths]
        request = [
            replace(sample, paths=(), chunks=self._chunk_count),
            replace(options.formats, plan=None),
            options.rebalance,
        ]
        saved = SavedSteps(expand_home(options.path), [q7x2.__version__, request, texts, files])
        self.enter_context(saved.locked())
        if count := saved.count():
            warn(f"Resuming from {count} steps saved in {saved.folder}.")
        elif saved.has_other_runs():
            message = f"{saved.folder} is from other inputs, so this run starts anew."
            warn(message)

        @self.push
        def delete_on_success(failure: object, *_: object) -> None:
            if failure is None and options.dry_run:
                saved.delete_added()
            elif failure is None:
                saved.delete_all()

        return saved

    @cached_property
    def _chunks(self) -> tuple[np.ndarray, np.ndarray]:
        """The chunks to learn from and those held out, each `[n, T]`. The last is held out."""
        chunks = self._saved.cached_array("chunks", self._make_chunks)
        is_held_out = np.arange(len(chunks))[::-1] % HOLD_OUT_EVERY == 0
        return chunks[~is_held_out], chunks[is_held_out]

    def _make_chunks(self) -> np.ndarray:
        sample = self._sample
        if sample.paths:
            return self._text_chunks
        return own_chunks(
            self._source,
            self._tokenizer,
            self._chunk_count,
            self._ctx,
            sample.seed,
            progress=self._show_bars,
        )

    @property
    def _chunk_count(self) -> int:
        return self._sample.chunks or default_chunks(self._bindings.spec)

    @property
    def _ctx(self) -> int:
        return min(CHUNK_TOKENS, self._bindings.spec.context_length)

    @cached_property
    def _text_chunks(self) -> np.ndarray:
        """Chunks from files are spread over all the text. A short text gives fewer than asked."""
        sample, ctx = self._sample, self._ctx
        chunks = spread_chunks(self._tokenizer, sample.paths, ctx, self._chunk_count)
        if len(chunks) < MIN_CHUNKS:
            raise ArgumentError(
                f"The text has under {MIN_CHUNKS * ctx} tokens, but calibration needs one chunk of "
                f"{ctx} to learn from and one to hold out. Give more text, or {SELF!r}."
            )
        return chunks

    def _measure_costs(self, formats: Mapping[str, Sequence[str]]) -> np.ndarray:
        """A tensor costs nothing if its format is pinned, or if it never runs, as a draft layer."""
        source, seed = self._rebalanced[0], self._sample.seed
        batches = self._some_batches(SENSITIVITY_CHUNKS)
        costs = {name: dict.fromkeys(own, 0.0) for name, own in formats.items()}
        for name, fisher in measure_fisher(source, batches, seed, progress=self._show_bars):
            if len(own := formats.get(name, ())) > 1:
                costs[name] = predicted_divergence(name, source.tensors[name], fisher, own, seed)
        return np.array([cost for own in costs.values() for cost in own.values()])
