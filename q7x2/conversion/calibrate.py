"""The stages of calibration, in a conversion. They save their results, so a rerun continues."""

import hashlib
import math
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import jax
import numpy as np

import q7x2
from q7x2.calibration.feedback import first_tokens, quantize_layers
from q7x2.calibration.images import image_batches
from q7x2.calibration.scales import measure_scales, with_scales
from q7x2.calibration.self_text import DEFAULT_CHUNKS, SELF, own_chunks
from q7x2.calibration.sensitivity import measure_fisher, predicted_divergence
from q7x2.calibration.text import as_whole_texts, evenly_spaced, spread_chunks
from q7x2.conversion.inputs import Inputs
from q7x2.conversion.options import MIN_CHUNKS, Sample
from q7x2.errors import ArgumentError, warn
from q7x2.inference.batches import Batch, in_batches
from q7x2.inference.drafts import with_draft
from q7x2.inference.evaluation import mean_divergence
from q7x2.inference.load import open_streamed
from q7x2.inference.streaming import StreamedModel, StreamedTower
from q7x2.io.gguf import rebalanced
from q7x2.io.names import EXPERTS_SUFFIX
from q7x2.io.paths import expand_home
from q7x2.io.resume import SavedSteps, digest
from q7x2.io.sources import is_mmproj
from q7x2.io.tensor import Tensor
from q7x2.models.expected import expected_in_layer
from q7x2.models.spec import LayerSpec, ModelSpec
from q7x2.models.vision.spec import in_blocks_names
from q7x2.source import only_describes, open_source

CALIBRATION_KEYS = "q7x2.quantize."  # the prefix of the keys that record a calibration
CHUNK_TOKENS = 512  # as in llama-imatrix
# A backward pass costs several forward ones, so each takes few chunks.
SENSITIVITY_CHUNKS, SCALING_CHUNKS = 6, 8  # to choose formats, and to rebalance
# By default, the tokens for each column of the widest Hessian, and the most chunks.
_ON_CPU, _ON_ACCELERATOR = (12, 48), (64, 1024)
HOLD_OUT_EVERY = 8  # one chunk or image in this many is not learned from, but tests the results
_FORMAT_OPTIONS = ("quant", "size", "pure", "tensor_types", "output_type", "embedding_type")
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
    """How many chunks serve feedback between rows. Each keeps every layer's input on disk."""
    return min(chunks, max(16, chunks // 3), 64)


class Calibration(ExitStack):
    """Runs a source's model on the sample text, for one conversion.

    Use it in a `with` block. Nothing is read, run or saved until a method needs it, so it costs
    nothing in a plain conversion. If the block fails, the saved progress stays for a rerun with
    the same options, the same tokens and the same content in the files that it reads.
    """

    def __init__(self, inputs: Inputs) -> None:
        super().__init__()
        self._inputs, self._options, self._sample = inputs, inputs.options, inputs.options.sample
        self._source, self._show_bars = inputs.source, inputs.options.progress
        self._is_tower = is_mmproj(inputs.source.container)

    def costs(self, formats: Mapping[str, Sequence[str]]) -> dict[tuple[str, str], float]:
        """The KL divergence that each tensor is predicted to cause in each of its `formats`."""
        costs = self._saved.cached_array("costs", lambda: self._measure_costs(formats))
        pairs = [(name, format) for name in formats for format in formats[name]]
        return dict(zip(pairs, costs.tolist(), strict=True))

    def round_with_feedback(
        self, plain: Mapping[str, Tensor], finished: Collection[str]
    ) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """Round the tensors with error feedback, into the formats that they have in `plain`.

        Those that are `finished` stay as they are. Returns all the tensors, and the keys that
        record the calibration.
        """
        if self._is_tower:
            return self._round_tower(plain)
        (training, held_out), (model, mark) = self._chunks, self._rebalanced
        plain = dict(plain) | {
            name: tensor.encoded(plain[name].format, name)
            for name, tensor in model.tensors.items()
            if tensor is not self._model.tensors[name]
        }
        tensors = {**model.tensors, **{name: plain[name] for name in finished}}
        texts = [self._as_inputs(chunk[None], turn)[0] for turn, chunk in enumerate(training)]
        rounded = quantize_layers(
            replace(model, tensors=tensors),
            plain,
            in_batches(
                texts if self._source.tokenizer.add_bos else [*texts, first_tokens(training)]
            ),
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
        if self._is_tower:
            return {}
        held_out = in_batches(self._as_inputs(self._chunks[1]))
        model = open_streamed(open_source(path, quiet=True), None, "f4", scratch=self._saved.folder)
        found = mean_divergence(model, self._model, held_out, self._show_bars)
        return {"kl_divergence" if model.spec.pooling is None else "output_error": found}

    def _round_tower(self, plain: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """The same for a source that is an mmproj, whose sample is images."""
        sample, bound = self._sample, self._source.tower.complete()
        if not sample.paths or sample.chunks is not None:
            raise ArgumentError("A tower is calibrated on image files, without 'self' or chunks.")
        if len(sample.paths) < MIN_CHUNKS:
            raise ArgumentError("A tower is calibrated on two or more images, as one is held out.")
        training, held_out = list[Batch](), list[Batch]()
        for number, image in enumerate(reversed(sample.paths)):
            (training if number % HOLD_OUT_EVERY else held_out).extend(
                image_batches(bound.spec, image)
            )
        floats = in_blocks_names(bound.spec, bound.tensors)
        # An early mmproj has other names, which the new file keeps.
        stored = {name: tensor.sources[0] for name, tensor in floats.items()}
        tower = StreamedTower(bound.spec, "float32", floats, scratch=self._saved.folder)
        own = {name: plain[stored[name]] for name in floats}
        found = quantize_layers(
            tower, own, training, held_out, self._saved, progress=self._show_bars
        )
        keys = calibration_keys(sample, sum(batch.tokens for batch in training))
        return {**plain, **{stored[name]: tensor for name, tensor in found.items()}}, keys

    @cached_property
    def _rebalanced(self) -> tuple[StreamedModel, str]:
        """The model that is to be rounded, and its mark if that is not the source itself."""
        model = replace(self._model, precision="fast")  # its noise is far below a Hessian's own
        if (rebalancing := self._inputs.rebalancing) is None:
            return model, ""
        model = replace(model, tensors=rebalancing.rotated(model.tensors))
        links = rebalancing.links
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
        if self._source.spec.pooling is None:
            return chunks
        length = EMBEDDED_TOKENS[turn % len(EMBEDDED_TOKENS)]
        return as_whole_texts(self._source.tokenizer, chunks, min(length, self._ctx))

    @cached_property
    def _model(self) -> StreamedModel:
        """Its temporary files go beside the output, since the system's folder may be in memory."""
        spec, tensors = self._source.model
        model = StreamedModel(spec, "float32", tensors, scratch=self._saved.folder)
        return with_draft(model, self._source)

    @cached_property
    def _saved(self) -> SavedSteps:
        """Files count by their content, but for cards and templates, which may change meanwhile."""
        options, sample = self._options, self._sample
        files = {path: expand_home(path) for path in self._inputs.files}
        ignored = {files.get(options.chat_template or ""), *filter(only_describes, files.values())}
        request = [options.rebalance, sample.seed, *(getattr(options, x) for x in _FORMAT_OPTIONS)]
        if not self._is_tower:  # texts count by their tokens, since a pipe can be read only once
            request += [self._chunk_count, self._text_chunks.tolist() if sample.paths else SELF]
            ignored.update(sample.paths)
        hashes = [digest(file) for file in files.values() if file not in ignored]
        inputs = [q7x2.__version__, request, hashes]
        saved = SavedSteps(expand_home(options.output), inputs, is_dry=options.dry_run)
        warn(*self.enter_context(saved).progress())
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
            self._model,
            self._source.tokenizer,
            self._chunk_count,
            self._ctx,
            sample.seed,
            progress=self._show_bars,
        )

    @property
    def _chunk_count(self) -> int:
        return self._sample.chunks or default_chunks(self._source.spec)

    @property
    def _ctx(self) -> int:
        return min(CHUNK_TOKENS, self._source.spec.context_length)

    @cached_property
    def _text_chunks(self) -> np.ndarray:
        """Chunks from files are spread over all the text. A short text gives fewer than asked."""
        sample, ctx = self._sample, self._ctx
        chunks = spread_chunks(self._source.tokenizer, sample.paths, ctx, self._chunk_count)
        if len(chunks) < MIN_CHUNKS:
            raise ArgumentError(
                f"The text has under {MIN_CHUNKS * ctx} tokens, but calibration needs one chunk of "
                f"{ctx} to learn from and one to hold out. Give more text, or {SELF!r}."
            )
        return chunks

    def _measure_costs(self, formats: Mapping[str, Sequence[str]]) -> np.ndarray:
        """A tensor costs nothing if its format is pinned, as a draft layer's is."""
        source, seed = self._rebalanced[0], self._sample.seed
        batches = self._some_batches(SENSITIVITY_CHUNKS)
        costs = {name: dict.fromkeys(own, 0.0) for name, own in formats.items()}
        for name, fisher in measure_fisher(source, batches, seed, progress=self._show_bars):
            if len(own := formats.get(name, ())) > 1:
                costs[name] = predicted_divergence(name, source.tensors[name], fisher, own, seed)
        return np.array([cost for own in costs.values() for cost in own.values()])
