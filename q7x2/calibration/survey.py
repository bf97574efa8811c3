"""The shared pass of calibration: the float model runs forward and back, and statistics are saved.

They do not depend on the formats. So rebalancing, the choice of formats and rounding all read them,
for any number of files.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from q7x2.calibration.backward import Tape, check_gradient
from q7x2.calibration.fisher import Fisher, adding_fisher
from q7x2.calibration.hessians import Hessians, HessianSum, packed_size
from q7x2.errors import ArgumentError, naming_place
from q7x2.inference.batches import Batch, scratch_array
from q7x2.inference.drafts import StreamedDraft, draft_batches
from q7x2.inference.parts import ALL_EXPERTS, Names, Part, Rows, finish
from q7x2.inference.streaming import StreamedModel
from q7x2.io.names import EXPERTS_SUFFIX, NGRAM_TABLE, in_indexer, in_layer, layer_of
from q7x2.io.progress import progress_bar
from q7x2.io.resume import Steps
from q7x2.quants.quantizers.feedback import row_panels
from q7x2.quants.quantizers.hessian import PANEL

FORWARD, BACKWARD = "Measuring inputs", "Measuring gradients"  # the progress bars' labels
# The `cap` of a Hessian's sum. Gradients' norms vary so much that only their directions count.
INPUT_CAP, GRADIENT_CAP = 32.0, 0.25
# A Hessian of K columns from n tokens is noisy, and feedback would fit the noise. So its ridge is
# this multiple of K / n, as it is in the best estimate of a regression on K inputs.
INPUT_RIDGE, GRADIENT_RIDGE = 4.0, 8.0
# Other text differs from the sample, however large that is. So the ridge is at least this. Which of
# an expert's hidden channels are busy varies the most between texts.
LEAST_RIDGE, LEAST_HIDDEN_RIDGE = 0.05, 1.5
_DOWN = f"ffn_down{EXPERTS_SUFFIX}"


class Tokens(NamedTuple):
    """What a survey runs on. The first `backward` batches pass backward too."""

    batches: Sequence[Batch]
    backward: int = 0
    seed: int = 0  # of the backward pass's targets


@dataclass(frozen=True)
class Survey:
    """A model's statistics, by its matrices' names in the file. `take_survey` saves them."""

    steps: Steps

    @property
    def is_taken(self) -> bool:
        return self.steps.has("groups")

    @cached_property
    def groups(self) -> list[Names]:
        """The matrices that have a Hessian between their columns. Those of a group share one."""
        return [tuple(names.split()) for names in self.steps.load_array("groups").tolist()]

    def inputs(self, group: Names) -> Hessians:
        """The Hessians between columns: one, or one for each head or expert."""
        return self._hessians(f"inputs of {group[0]}")

    def gradients(self, name: str) -> Hessians | None:
        """The Hessians between rows, one for each of `row_panels`."""
        step = f"gradients of {name}"
        return self._hessians(step) if self.steps.has(f"{step}: power") else None

    def fisher(self, name: str, columns: int) -> Fisher | None:
        if not self.steps.has(step := f"Fisher of {name}"):
            return None
        return Fisher(*np.split(self.steps.load_array(step), [-columns], axis=1))

    def _hessians(self, step: str) -> Hessians:
        return Hessians(*(self.steps.load_array(f"{step}: {part}") for part in Hessians._fields))


def take_survey(
    model: StreamedModel,
    tokens: Tokens,
    steps: Steps,
    *,
    hessians: bool = True,
    progress: bool = False,
) -> Survey:
    """Run the model and any draft layer, unless `steps` has the result.

    A rerun only replays the layers whose Hessians it finds. Without `hessians`, only the Fisher
    information is measured.
    """
    if not (survey := Survey(steps)).is_taken:
        names = {name: name for name in (*model.matrices, NGRAM_TABLE)}
        groups = _Pass(model, names, steps, hessians, progress).run(tokens)
        steps.save_array("groups", np.array(groups, str))
    return survey


def has_row_feedback(name: str, shape: Sequence[int]) -> bool:
    """Only a layer's plain matrices do, if gradients reach them.

    Too few tokens reach an expert for a covariance of its own, and one that all experts share
    makes their errors on other text larger.
    """
    return len(shape) == 2 and layer_of(name) is not None and not in_indexer(name)


@dataclass
class _Pass:
    """`stored` gives the file's name for each of the model's matrices that is to be measured."""

    model: StreamedModel
    stored: Mapping[str, str]
    steps: Steps
    has_hessians: bool
    progress: bool

    def run(self, tokens: Tokens) -> list[str]:
        """Returns the groups, each as its names with spaces between them."""
        model, tape = self.model, Tape(self.model, tokens.batches, tokens.backward)
        groups: list[str] = []
        with progress_bar(FORWARD, len(model.spec.layers), "layers", self.progress) as bar:
            for weights in model.layers(bar.update):
                with naming_place(f"In layer {weights.number}", ArgumentError):
                    groups += self._inputs(
                        in_layer(weights.number), parts := tape.advancing(weights)
                    )
                    finish(parts)
            del weights, parts
            groups += self._inputs("", tape.runner.head_inputs())
        if tokens.backward:
            with progress_bar(BACKWARD, len(model.spec.layers), "layers", self.progress) as bar:
                self._gradients(tape.backward(tokens.seed, bar.update), tape.tokens)
        if self.has_hessians and (draft := StreamedDraft.of(model)) is not None:
            # Texts of one token leave a draft nothing to read.
            batches = [batch for batch in draft_batches(tape.runner) if batch.tokens]
            own = _Pass(draft, draft.own_names, self.steps, True, False)
            with naming_place("In the draft model", ArgumentError):
                groups += own.run(tokens._replace(batches=batches))
        return groups

    @cached_property
    def _wanted(self) -> dict[str, int]:
        """The matrices that need Hessians, with their columns. No block fits other widths."""
        names = filter(self.stored.__contains__, self.model.matrices if self.has_hessians else ())
        columns = {name: self.model.tensors[name].shape[-1] for name in names}
        return {name: count for name, count in columns.items() if not count % PANEL}

    def _inputs(self, prefix: str, parts: Iterator[Part]) -> list[str]:
        """Save the Hessians of a layer, or else of the head, and return their groups."""
        if prefix:
            own = (name for name in self._wanted if name.startswith(prefix))
            names = {name.removeprefix(prefix).removesuffix(".weight"): name for name in own}
        else:
            names = {key: x for key, x in self.model.head_matrices.items() if x in self._wanted}
        if not names:
            return []
        step = f"groups with {self.stored[min(names.values())]}"
        return self.steps.cached_array(step, partial(self._save_inputs, names, parts)).tolist()

    def _save_inputs(self, names: Mapping[str, str], parts: Iterator[Part]) -> np.ndarray:
        """`names` maps a projection in the taps, such as `attn_q`, to its tensor's name."""
        experts = [key for key in names if key.endswith(EXPERTS_SUFFIX)]
        shapes = {key: self.model.tensors[name].shape for key, name in names.items()}
        heads = {key: math.prod(shapes[key][:-2]) for key in names if key not in experts}
        pool = dict.fromkeys(ALL_EXPERTS if set(experts) - {_DOWN} else (), 1)
        sums = _input_sums(next(parts).batches, heads | pool)
        pooled, groups = sums.pop(ALL_EXPERTS, None), []
        assert heads.keys() == set(chain(*sums)), "an input is not tapped"

        def packed() -> Iterator[tuple[Names, Hessians]]:
            while sums:  # each is freed once it has served
                keys, total = sums.popitem()
                yield keys, total.packed(ridge_for(INPUT_RIDGE, shapes[keys[0]][-1], total.tokens))
            if experts:
                own = {key: shapes[key] for key in experts}
                yield from _of_experts(own, parts, pooled, self.model.scratch).items()

        for keys, hessians in packed():
            if not np.isfinite(hessians.power).all():
                raise ArgumentError(f"There are NaN or infinite activations at {keys[0]}.input.")
            groups.append([self.stored[names[key]] for key in keys])
            self._save(f"inputs of {groups[-1][0]}", hessians)
        return np.array(list(map(" ".join, groups)))

    def _save(self, step: str, hessians: Hessians) -> None:
        for part, values in hessians._asdict().items():
            self.steps.save_array(f"{step}: {part}", values)

    def _gradients(self, groups: Iterator[tuple[str, Iterator[Part]]], tokens: int) -> None:
        outside: dict[str, Fisher] = {}  # a tied embedding is met at both ends of the pass
        for prefix, parts in groups:
            fishers, sums = {} if prefix else outside, dict[str, HessianSum]()
            for rows in (x for part in parts for x in adding_fisher(fishers, self.model, part)):
                for projection, gradient in rows.gradients.items():
                    self._add_rows(sums, f"{prefix}{projection}.weight", gradient, rows.tokens)
            if prefix:
                self._save_fishers(fishers, tokens)
            for name, total in sums.items():
                size = row_panels(self.model.tensors[name].shape[0])[0].stop
                packed = total.packed(ridge_for(GRADIENT_RIDGE, size, total.tokens))
                self._save(f"gradients of {self.stored[name]}", packed)
        self._save_fishers(outside, tokens)

    def _add_rows(
        self, sums: dict[str, HessianSum], name: str, gradient: Array, tokens: int
    ) -> None:
        if name in self._wanted and has_row_feedback(name, self.model.tensors[name].shape):
            panels = row_panels(gradient.shape[1])
            if name not in sums:
                sums[name] = HessianSum(len(panels), panels[0].stop, GRADIENT_CAP)
            if missing := panels[-1].stop - gradient.shape[1]:
                gradient = jnp.pad(gradient, ((0, 0), (0, missing)))
            sums[name].add(gradient, tokens)

    def _save_fishers(self, fishers: Mapping[str, Fisher], tokens: int) -> None:
        for name, fisher in fishers.items():
            check_gradient(name, fisher.rows)
            if stored := self.stored.get(name):
                self.steps.save_array(f"Fisher of {stored}", np.hstack(fisher) / np.float32(tokens))


def _input_sums(batches: Iterable[Rows], heads: Mapping[str, int]) -> dict[Names, HessianSum]:
    """By the projections that share an input. `heads` has the wanted ones' counts of matrices."""
    sums: dict[Names, HessianSum] = {}
    for rows in batches:
        for projections, x in rows.inputs.items():
            if keys := tuple(key for key in projections if key in heads):
                if keys not in sums:
                    sums[keys] = HessianSum(count := heads[keys[0]], x.shape[1] // count, INPUT_CAP)
                sums[keys].add(x, rows.tokens, rows.shares)
    return sums


def _of_experts(
    shapes: Mapping[str, tuple[int, ...]],
    parts: Iterator[Part],
    pooled: HessianSum | None,
    scratch: Path | None,
) -> dict[Names, Hessians]:
    """Each expert's Hessians are summed and packed in turn.

    Few tokens may have reached an expert. So where all experts read the same input, as in the gate
    and up projections, the `pooled` mean over all tokens is added, with the weight of K tokens.
    """
    found, sharing = (
        {},
        [tuple(key for key in shapes if key != _DOWN), (_DOWN,) * (_DOWN in shapes)],
    )
    for keys in filter(None, sharing):
        count, _, columns = shapes[keys[0]]
        correlations = scratch_array((count, packed_size(columns)), np.int16, scratch)
        found[keys] = Hessians(np.zeros((count, columns), np.float32), correlations)
    for part in parts:
        sums = _input_sums(part.batches, dict.fromkeys(shapes, 1))
        by_kind = {_DOWN in keys: total for keys, total in sums.items()}
        for keys, hessians in found.items():
            columns, is_hidden = shapes[keys[0]][-1], _DOWN in keys
            total = by_kind.get(is_hidden) or HessianSum(1, columns, INPUT_CAP)
            if pooled is not None and not is_hidden:
                total.add_prior(pooled, columns)
            ridge = ridge_for(INPUT_RIDGE, columns, total.tokens)
            own = total.packed(max(ridge, LEAST_HIDDEN_RIDGE * is_hidden))
            for whole, (values,) in zip(hessians, own, strict=True):
                whole[part.expert] = values
    return found


def ridge_for(multiple: float, columns: int, tokens: int) -> float:
    return max(multiple * columns / max(tokens, 1), LEAST_RIDGE)
