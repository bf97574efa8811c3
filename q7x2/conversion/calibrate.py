"""The stages of calibration, in a conversion. They save their results, so a rerun continues."""

import hashlib
from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import q7x2
from q7x2.calibration.fisher import Fisher
from q7x2.calibration.images import image_batches
from q7x2.calibration.parallel import largest_in_layers, side_by_side
from q7x2.calibration.rounding import round_model, with_guarded_sinks
from q7x2.calibration.scales import Gains, link_scales, with_scales
from q7x2.calibration.self_text import SELF, own_chunks
from q7x2.calibration.sensitivity import Left, left_by_feedback, predicted_costs
from q7x2.calibration.sinks import SinkInputs, sink_inputs, weak_sinks
from q7x2.calibration.survey import Survey, Tokens, take_survey
from q7x2.conversion.inputs import Inputs
from q7x2.conversion.options import Options
from q7x2.conversion.repack import with_gains_folded
from q7x2.conversion.sample import SampleText
from q7x2.errors import ArgumentError, Error, warn
from q7x2.inference.drafts import with_draft
from q7x2.inference.evaluation import mean_divergence
from q7x2.inference.load import open_streamed
from q7x2.inference.streaming import ROUGH, StreamedModel, StreamedTower
from q7x2.io.gguf import rebalanced
from q7x2.io.paths import expand_home
from q7x2.io.progress import progress_bar
from q7x2.io.resume import SavedSteps, Steps, digest, fingerprint
from q7x2.io.sources import is_mmproj
from q7x2.io.tensor import Tensor
from q7x2.models.vision.spec import in_blocks_names
from q7x2.source import Source, only_describes, open_source

CALIBRATION_KEYS = "q7x2.quantize."  # the prefix of the keys that record a calibration
_STEPS_VERSION = 2  # rises whenever a saved step would get another value
REBALANCING = "Rebalancing"  # the progress bar's label


def calibration_keys(inputs: Inputs, tokens: int) -> dict[str, Any]:
    """The GGUF keys that record how a file was calibrated, and on how many tokens."""
    sample, is_tower = inputs.options.sample, is_mmproj(inputs.source.container)
    has_own = not is_tower and SampleText(inputs.source, inputs.options).has_own
    values = {
        "version": q7x2.__version__,
        "texts": [path.name for path in sample.paths] + [SELF] * has_own,
        "seed": np.uint64(sample.seed),
        "tokens": tokens,
    }
    return {CALIBRATION_KEYS + name: value for name, value in values.items()}


def may_lose_sinks(source: Source) -> bool:
    """Whether it is a decoder that q7x2 runs, and in whose texts any token may come first."""
    try:
        return source.model[0].encoder is None and not source.tokenizer.add_bos
    except Error:
        return False


def survey_folder(steps: Path, options: Options) -> Path:
    """Within the folder of a text's steps. Rotations change the Hessians, so there may be two."""
    return steps / ("rebalanced" if options.rebalance else "plain")


class _Rebalanced(NamedTuple):
    model: StreamedModel  # that is to be rounded
    gains: Gains
    mark: str  # empty if it is the source itself


class Calibration(ExitStack):
    """Runs a source's model on the sample text, for one conversion.

    Use it in a `with` block. Nothing is read, run or saved until a method needs it, so it costs
    nothing in a plain conversion. If the block fails, the saved steps stay for a rerun with the
    same tokens and the same content in the model's files.

    A step's name holds all that it needs of the file that is being made. So given a folder `kept`,
    the steps are saved there, and stay for other conversions.
    """

    def __init__(self, inputs: Inputs, kept: Path | None = None) -> None:
        super().__init__()
        self._inputs, self._options, self._kept = inputs, inputs.options, kept
        self._source, self._show_bars = inputs.source, inputs.options.progress
        self._is_tower = is_mmproj(inputs.source.container)

    def costs(self, formats: Mapping[str, Sequence[str]]) -> dict[tuple[str, str], float]:
        """The KL divergence that each tensor is predicted to cause in each of its `formats`."""

        def measure() -> np.ndarray:
            model, seed = self._rebalanced.model, self._options.sample.seed
            fisher_of = partial(self._fisher, self._left)
            return predicted_costs(model, fisher_of, formats, seed, progress=self._show_bars)

        with self._exclusively():
            costs = self._survey.steps.cached_array(f"costs of {fingerprint(formats)}", measure)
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
        with self._exclusively():
            survey, (model, gains, mark), training = self._survey, self._rebalanced, self._chunks[0]
        changed = {
            name: tensor.encoded(plain[name].format, name)
            for name, tensor in model.tensors.items()
            if tensor is not self._model.tensors[name]
        }
        plain = with_gains_folded(plain, changed, model.tensors)
        sinks = partial(self._sinks, model, survey.steps)
        model = replace(model, tensors={**model.tensors, **{x: plain[x] for x in finished}})
        batches = self._text.tokens(training).batches
        rounded = round_model(model, plain, survey, gains, sinks, batches, progress=self._show_bars)
        keys = calibration_keys(self._inputs, training.size) | rebalanced.mark_keys(mark)
        return with_gains_folded(plain, rounded, model.tensors), keys

    def guard_sinks(
        self, plain: Mapping[str, Tensor], importance: Mapping[str, np.ndarray]
    ) -> dict[str, Tensor]:
        """With only an imatrix, all the tensors, some rounded so as to keep attention sinks."""
        if not may_lose_sinks(self._source):
            return dict(plain)
        spec, tensors = self._source.model
        model = StreamedModel(
            spec, "float32", tensors, "fast", expand_home(self._options.output).parent
        )
        guarded = with_guarded_sinks(model, plain, importance, self._sinks(model))
        return with_gains_folded(plain, guarded, tensors)

    def _sinks(self, model: StreamedModel, steps: Steps | None = None) -> SinkInputs:
        if not may_lose_sinks(self._source):
            return {}
        model = replace(model, precision="fast", mesh=None)
        search = partial(weak_sinks, model, progress=self._show_bars)
        return sink_inputs(model, steps.cached_array("weak sinks", search) if steps else search())

    def score(self, path: Path) -> dict[str, Any]:
        """A file's divergence from the source on held-out chunks, as a field of `Conversion`."""
        if self._is_tower:
            return {}
        held_out, source = self._text.batches(self._chunks[1]), self._model
        written = open_source(path, quiet=True)
        model = open_streamed(written, None, "f4", source.mesh, scratch=source.scratch)
        found = mean_divergence(model, source, held_out, self._show_bars)
        return {"kl_divergence" if model.spec.pooling is None else "output_error": found}

    def _round_tower(self, plain: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """The same for a source that is an mmproj, whose sample is images."""
        sample, bound = self._options.sample, self._source.tower.complete()
        if not sample.paths or sample.chunks is not None:
            raise ArgumentError("A tower is calibrated on image files, without 'self' or chunks.")
        batches = [batch for image in sample.paths for batch in image_batches(bound.spec, image)]
        floats = in_blocks_names(bound.spec, bound.tensors)
        # An early mmproj has other names, which the new file keeps.
        stored = {name: tensor.sources[0] for name, tensor in floats.items()}
        scratch, mesh, progress = self._saved.folder, self._options.devices, self._show_bars
        tower = StreamedTower(bound.spec, "float32", floats, scratch=scratch, mesh=mesh)
        with self._exclusively():
            survey = take_survey(tower, Tokens(batches), self._steps, progress=progress)
        own = {name: plain[stored[name]] for name in floats}
        found = round_model(tower, own, survey, Gains(), progress=progress)
        keys = calibration_keys(self._inputs, sum(batch.tokens for batch in batches))
        return {**plain, **{stored[name]: tensor for name, tensor in found.items()}}, keys

    @cached_property
    def _survey(self) -> Survey:
        tokens, hessians = self._text.tokens(self._chunks[0]), self._options.is_calibrated
        steps = Steps(survey_folder(self._steps.folder, self._options), self._identity)
        return take_survey(
            self._rotated, tokens, steps, hessians=hessians, progress=self._show_bars
        )

    @cached_property
    def _rotated(self) -> StreamedModel:
        model = replace(self._model, precision=ROUGH)
        rebalancing = self._inputs.rebalancing
        return replace(model, tensors=rebalancing.rotated(model.tensors)) if rebalancing else model

    @cached_property
    def _rebalanced(self) -> _Rebalanced:
        model, steps = self._rotated, self._survey.steps
        if (rebalancing := self._inputs.rebalancing) is None:
            return _Rebalanced(model, Gains(), "")
        links = {f"scales of {link.source}": link for link in rebalancing.links}
        if missing := [step for step in links if not steps.has(step)]:
            measure = partial(
                link_scales, model.tensors, self._survey, self._left, self._options.sample.seed
            )
            held = largest_in_layers(model.tensors)
            with (
                progress_bar(REBALANCING, len(missing), "links", self._show_bars) as bar,
                side_by_side(measure, [links[step] for step in missing], held) as found,
            ):
                for step, own in zip(missing, found, strict=True):
                    steps.save_array(step, own)
                    bar.update()
        scales = [np.array(steps.load_array(step)) for step in links]
        mark = hashlib.sha256(b"".join(map(bytes, scales))).hexdigest()[: rebalanced.DIGITS]
        changes = model.tensors, rebalancing.links, scales
        return _Rebalanced(replace(model, tensors=with_scales(*changes)), Gains.of(*changes), mark)

    @cached_property
    def _left(self) -> dict[str, Left]:
        return left_by_feedback(self._rotated, self._survey, progress=self._show_bars)

    def _fisher(self, left: Mapping[str, Left], name: str) -> Fisher | None:
        """What a matrix's squared errors cost, once it is rebalanced and feedback has served."""
        model, gains, _ = self._rebalanced
        if (fisher := self._survey.fisher(name, model.tensors[name].shape[-1])) is None:
            return None
        own = left.get(name)
        return gains.fisher(name, fisher.times(own.by_row, own.by_column) if own else fisher)

    @cached_property
    def _model(self) -> StreamedModel:
        """Its temporary files go beside the output, since the system's folder may be in memory."""
        spec, tensors = self._source.model
        scratch, mesh = self._saved.folder, self._options.devices
        model = StreamedModel(spec, "float32", tensors, scratch=scratch, mesh=mesh)
        return with_draft(model, self._source)

    @cached_property
    def _text(self) -> SampleText:
        return SampleText(self._source, self._options)

    @cached_property
    def _chunks(self) -> tuple[np.ndarray, np.ndarray]:
        """The chunks to learn from and those held out, each `[n, T]`."""

        def write(count: int) -> np.ndarray:
            cut = count, self._text.ctx, self._options.sample.seed
            sample = partial(own_chunks, self._model, self._source.tokenizer, *cut)
            return self._steps.cached_array("own chunks", partial(sample, progress=self._show_bars))

        return self._text.split(write)

    @cached_property
    def _identity(self) -> object:
        """Files count by their content, but for cards and templates, which may change meanwhile."""
        options, sample = self._options, self._options.sample
        files = [*self._source.files, *(sample.paths if self._is_tower else ())]
        hashes = [digest(file) for file in files if not only_describes(file)]
        request: list[object] = [sample.seed, options.is_calibrated]
        if not self._is_tower:  # texts count by their tokens, since a pipe can be read only once
            request += [self._text.count, self._text.has_own, self._text.given.tolist()]
        return [q7x2.__version__, _STEPS_VERSION, request, hashes]

    @cached_property
    def _saved(self) -> SavedSteps:
        options = self._options
        saved = SavedSteps(expand_home(options.output), self._identity, is_dry=options.dry_run)
        warn(*self.enter_context(saved).progress())
        return saved

    @cached_property
    def _steps(self) -> Steps:
        return self._saved if self._kept is None else Steps(self._kept, self._identity)

    def _exclusively(self) -> AbstractContextManager[None]:
        """So that of the runs which share their steps, only one measures."""
        return nullcontext() if self._kept is None else self._steps.exclusively()
