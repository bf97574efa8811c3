"""Rounding a model with error feedback, each layer on what the rounded layers before it produce.

A Hessian from a small sample is noisy, and feedback would fit the noise. So it is first shrunk
toward its diagonal. A shrinkage of 0 keeps it as it is, and one of 1 turns feedback off.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from q7x2.calibration.hessians import has_row_feedback, measure_row_hessians, sum_hessians
from q7x2.calibration.text import evenly_spaced
from q7x2.errors import ArgumentError, naming_place
from q7x2.inference.batches import Batch, scratch_array
from q7x2.inference.drafts import StreamedDraft, draft_batches
from q7x2.inference.parts import ALL_EXPERTS, Names, Part
from q7x2.inference.runner import Runner
from q7x2.inference.streaming import StreamedModel
from q7x2.io.names import EXPERTS_SUFFIX, in_indexer, layer_of, split_layer
from q7x2.io.progress import progress_bar
from q7x2.io.resume import SavedSteps
from q7x2.io.tensor import SLAB_WEIGHTS, Tensor, slice_reader
from q7x2.quants.formats.table import BLOCKS, byte_count
from q7x2.quants.products.floats import matmul
from q7x2.quants.quantizers import encode
from q7x2.quants.quantizers.feedback import (
    FEEDBACK_FORMATS,
    ROWS,
    encode_factored,
    encode_rows,
    factor,
    grouping,
    row_panels,
)
from q7x2.quants.quantizers.hessian import Factor
from q7x2.quants.quantizers.tiles import run_all

# One token in this many also runs as a text of its own. The number is odd, so that it does not
# pick the same positions in every chunk.
FIRST_TOKEN_EVERY = 7


SHRINKAGES = (0.04, 0.1, 0.2, 0.35, 0.6, 0.9)  # those that are tried, weakest first
# Held-out tokens resemble the calibration text more than users' text will. So of the shrinkages
# whose error on them is within this factor of the least, the strongest is taken.
TOLERANCE = 1.02
# An expert meets only part of its work in the calibration text, and a channel that was idle there
# may be busy elsewhere. So this multiple of the median channel's power is added to every channel's.
# An expert's hidden channels, which its down projection reads, vary the most between texts.
EXPERT_INPUT_RIDGE, EXPERT_HIDDEN_RIDGE = 0.5, 2.0
HESSIAN_VALUES = 1 << 26  # threads work side by side while their Hessians are this small together
_DOWN = f"ffn_down{EXPERTS_SUFFIX}"


class Target:
    """A tensor that is being rounded: one matrix `[N, K]`, or one for each expert or head.

    Attributes:
        count: How many matrices it has.
        blocks: Their GGUF blocks, `[..., N, row bytes]`, which `round` fills in.
        row_hessians: If given, one for each of `row_panels`, for feedback between rows too.
    """

    def __init__(
        self,
        name: str,
        tensor: Tensor,
        format: str,
        scratch: Path | None = None,
        row_hessians: np.ndarray | None = None,
    ) -> None:
        self.row_hessians = row_hessians
        *leading, self.rows, self.columns = tensor.shape
        self.format, self.count, self._label = format, math.prod(leading), f"tensor {name!r}"
        self._read, self._is_stacked = slice_reader(tensor), bool(leading)
        row_bytes = byte_count(name, format, (self.columns,))
        self.blocks = scratch_array((*leading, self.rows, row_bytes), np.uint8, scratch)

    @property
    def has_feedback(self) -> bool:
        return self.format in FEEDBACK_FORMATS

    def factor(self, hessian: Array, shrinkage: float) -> Factor:
        return factor(hessian, self.format, shrinkage, name=self._label)

    def round(self, index: int, guide: Factor | np.ndarray | None) -> None:
        """Round a matrix with feedback from a factor, or else plainly, with any importance."""
        read = self._rows_of(index)
        blocks = self.blocks[index] if self._is_stacked else self.blocks
        if isinstance(guide, Factor) and (row_hessians := self.row_hessians) is not None:

            def round_panel(panel: tuple[slice, np.ndarray]) -> None:
                rows, hessian = panel
                blocks[rows] = encode_rows(read(rows), self.format, guide, hessian, self._label)

            run_all(round_panel, list(zip(row_panels(self.rows), row_hessians, strict=True)))
            return
        step = max(1, SLAB_WEIGHTS // (self.columns * ROWS)) * ROWS
        for rows in (slice(start, start + step) for start in range(0, self.rows, step)):
            if isinstance(guide, Factor):
                blocks[rows] = encode_factored(
                    read(rows), self.format, guide, name=self._label
                ).blocks
            else:
                blocks[rows] = encode(read(rows), self.format, guide, name=self._label)

    def best_shrinkage(self, index: int, hessian: Array, held_out: Array) -> float:
        """Try `SHRINKAGES` on one tile of a matrix's rows, against the held-out tokens' Hessian."""
        stride = math.ceil(self.rows / ROWS)
        sample = self._rows_of(index)(slice(None, None, stride)).astype(np.float32)

        def error(shrinkage: float) -> float:
            factored = self.factor(hessian, shrinkage)
            rounded = encode_factored(sample, self.format, factored, name=self._label).values
            return np.asarray(_output_errors(rounded - sample, held_out)).sum(dtype=np.float64)

        errors = np.array(_side_by_side(error, SHRINKAGES, self.columns))
        return SHRINKAGES[np.flatnonzero(errors <= TOLERANCE * errors.min())[-1]]

    def _rows_of(self, index: int) -> Callable[[slice], np.ndarray]:
        return self._read(index).__getitem__ if self._is_stacked else self._read


def round_parts(
    targets: Mapping[str, Target], training: Iterator[Part], held_out: Iterator[Part]
) -> None:
    """Round the `targets`, which are given by their projections' names, such as `attn_q`.

    The parts are those of `Runner.inputs`: on the tokens to learn from, and on those that choose
    the shrinkages.
    """
    experts = {name: each for name, each in targets.items() if name.endswith(EXPERTS_SUFFIX)}
    heads = {name: each.count for name, each in targets.items() if name not in experts}
    has_pool = bool(experts.keys() - {_DOWN})
    whole = next(training)
    hessians = sum_hessians(whole.batches, heads | dict.fromkeys(ALL_EXPERTS * has_pool, 1))
    (pooled,) = hessians.pop(ALL_EXPERTS) if has_pool else (None,)
    tests = sum_hessians(next(held_out).batches, heads)
    assert heads.keys() == {name for names in hessians for name in names}, "an input is not tapped"

    def round_dense(names: Names) -> None:  # each Hessian is freed once it has served
        _round_dense([targets[name] for name in names], hessians.pop(names), tests.pop(names))

    _side_by_side(round_dense, list(hessians), max(each.columns for each in targets.values()))
    if experts:
        _round_experts(experts, list(training), list(held_out), pooled)


def _round_dense(targets: Sequence[Target], hessians: list[Array], held_out: list[Array]) -> None:
    """Matrices that share an input. If each head has its own, the middle head chooses for all."""
    middle, shrinkage = len(hessians) // 2, 1.0
    if chooser := _chooser(targets):
        shrinkage = chooser.best_shrinkage(middle, hessians[middle], held_out[middle])
    held_out.clear()

    def round_head(head: int) -> None:
        _round_sharing(targets, head, hessians[head], shrinkage)

    _side_by_side(round_head, range(len(hessians)), targets[0].columns)


def _round_experts(
    targets: Mapping[str, Target], parts: list[Part], held_out: list[Part], pooled: Array | None
) -> None:
    """Each expert's Hessians are summed, used and freed in turn.

    Few tokens may have reached an expert. So where all experts read the same input, as in the gate
    and up projections, the mean over all tokens is added, with the weight of K tokens.
    """
    heads, loads = dict.fromkeys(targets, 1), np.array([part.tokens for part in parts])
    groups = [tuple(name for name in targets if (name == _DOWN) == is_down) for is_down in (0, 1)]
    sharing = {names: [targets[name] for name in names] for names in groups if names}
    added = {names: 0 if _DOWN in names else each[0].columns for names, each in sharing.items()}

    def summed(part: Part) -> dict[Names, Array]:
        found = {_DOWN in names: each for names, each in sum_hessians(part.batches, heads).items()}
        return {
            names: found[_DOWN in names][0] if found else jnp.zeros((each[0].columns,) * 2, "f4")
            for names, each in sharing.items()
        }

    def hessians_of(expert: int) -> dict[Names, Array]:
        hessians = summed(parts[expert])
        for names in (names for names in sharing if added[names] and pooled is not None):
            hessians[names] = _plus_share(hessians[names], pooled, added[names] / int(loads.sum()))
        return {
            names: _plus_ridge(each, EXPERT_HIDDEN_RIDGE if _DOWN in names else EXPERT_INPUT_RIDGE)
            for names, each in hessians.items()
        }

    def round_expert(expert: int, hessians: Mapping[Names, Array] | None = None) -> None:
        for names, hessian in (hessians or hessians_of(expert)).items():
            _round_sharing(sharing[names], expert, hessian, shrinkages[names][expert])

    shrinkages = dict.fromkeys(sharing, np.ones(len(parts)))
    testable = [e for e in np.argsort(loads, kind="stable") if loads[e] and held_out[e].tokens]
    typical = int(testable[len(testable) // 2]) if testable else None
    if typical is not None:
        hessians, tests = hessians_of(typical), summed(held_out[typical])
        for names, each in sharing.items():
            if chooser := _chooser(each):
                chosen = chooser.best_shrinkage(typical, hessians[names], tests[names])
                shrinkages[names] = shrinkages_by_tokens(loads + added[names], typical, chosen)
        round_expert(typical, hessians)
        del hessians, tests
    others = [expert for expert in range(len(parts)) if expert != typical]
    _side_by_side(round_expert, others, max(each.columns for each in targets.values()))


def shrinkages_by_tokens(tokens: np.ndarray, typical: int, chosen: float) -> np.ndarray:
    """Each expert's shrinkage, given that of a typical one: the fewer its tokens, the stronger."""
    prior = tokens[typical] * chosen / (1 - chosen)  # like adding this many uncorrelated tokens
    return prior / (prior + tokens)


def _chooser(targets: Iterable[Target]) -> Target | None:
    """Matrices with one Hessian get one shrinkage, which the first that has feedback chooses."""
    return next((target for target in targets if target.has_feedback), None)


def _round_sharing(targets: Iterable[Target], index: int, hessian: Array, shrinkage: float) -> None:
    """A format that has no error feedback uses the Hessian's diagonal as its importance."""
    factors: dict[tuple[int, int], Factor] = {}
    for target in targets:
        if target.has_feedback:
            if (key := grouping(target.format)) not in factors:
                factors = {key: target.factor(hessian, shrinkage)}
            target.round(index, factors[key])
        else:
            importance = np.asarray(jnp.diagonal(hessian))
            target.round(index, importance if importance.any() else None)


def _side_by_side(task: Callable, items: Sequence, columns: int) -> list:
    """`run_all`, for tasks that each work on a Hessian with this many columns."""
    size = max(1, HESSIAN_VALUES // columns**2)
    groups = (items[start : start + size] for start in range(0, len(items), size))
    return [result for results in map(partial(run_all, task), groups) for result in results]


@jax.jit
def _output_errors(errors: Array, hessian: Array) -> Array:
    """Terms whose sum is the squared error that weight `errors` `[N, K]` cause in the outputs."""
    return matmul(errors, hessian) * errors


@jax.jit
def _plus_share(hessian: Array, pooled: Array, share: Array) -> Array:
    return hessian + share * pooled


@jax.jit
def _plus_ridge(hessian: Array, ridge: Array) -> Array:
    power = jnp.diagonal(hessian)
    return jnp.fill_diagonal(hessian, power + ridge * jnp.median(power), inplace=False)


def first_tokens(chunks: np.ndarray) -> np.ndarray:
    """A sample of the tokens, as texts of their own, `[n, 1]`.

    Attention heads park the attention that they do not need on a text's first token, the "sink".
    In a model without a BOS token, any token can come first and must then act as the sink. That
    uses weights in the early layers which other tokens barely use, so ordinary chunks, with one
    first token each, would let those weights be rounded badly.
    """
    return chunks.ravel()[::FIRST_TOKEN_EVERY, None]


def quantize_layers(
    source: StreamedModel,
    plain: Mapping[str, Tensor],
    training: Sequence[Batch],
    held_out: Sequence[Batch],
    saved: SavedSteps,
    *,
    for_gradients: Sequence[Batch] = (),
    seed: int = 0,
    progress: bool = False,
) -> dict[str, Tensor]:
    """Round with error feedback every matrix that `plain` quantizes, into the same format.

    Args:
        source: The model in floats. Any draft layer is rounded last, on the rounded model's states.
        plain: Its tensors as a conversion without calibration would write them.
        training: The tokens to learn from.
        held_out: Those on which the strength of the feedback is chosen.
        saved: Keeps finished matrices on disk. A rerun only replays the layers that it has.
        for_gradients: The tokens for feedback between rows, if any. `seed` draws their targets.

    Returns:
        The rounded matrices, which lie in `saved`.
    """
    floats, heads = source.tensors, source.head_matrices
    wanted = [
        name
        for name in source.matrices
        if plain[name].format in BLOCKS and plain[name].kind != floats[name].kind
    ]
    by_rows = {
        name: f"gradients of {name}"
        for name in wanted
        if for_gradients
        and layer_of(name) is not None
        and not in_indexer(name)
        and plain[name].format in FEEDBACK_FORMATS
        and has_row_feedback(floats[name].shape)
    }
    if not all(map(saved.has, by_rows.values())):
        found = measure_row_hessians(source, by_rows, for_gradients, seed, progress=progress)
        for name, hessians in found:
            saved.save_array(by_rows[name], hessians)

    # A tied embedding is rounded last, as the head, so the layers see it unrounded.
    current = {**floats, **{name: plain[name] for name in wanted if name not in heads.values()}}
    rounded = replace(source, tensors=current)
    runners = Runner(rounded, training), Runner(rounded, held_out)
    result = {}

    def round_tensors(
        projections: Mapping[str, str], parts_of: Callable[[Runner], Iterator[Part]]
    ) -> None:
        """`projections` maps a name in the taps, such as `attn_q`, to its tensor's name."""
        targets = {
            projection: Target(
                name,
                floats[name],
                plain[name].format,
                source.scratch,
                saved.load_array(by_rows[name]) if name in by_rows else None,
            )
            for projection, name in projections.items()
            if not saved.has(name)
        }
        if targets:
            round_parts(targets, *map(parts_of, runners))
        for projection, name in projections.items():
            if projection in targets:
                saved.save_array(name, targets[projection].blocks)
            like, read = plain[name], partial(saved.load_array, name)
            result[name] = Tensor.from_blocks(like.format, like.shape, read, like.sources)
            current[name] = result[name]

    with progress_bar("Quantizing", len(source.spec.layers) + 1, "layers", progress) as bar:
        for weights in source.layers(bar.update):
            names = [name for name in wanted if layer_of(name) == weights.number]
            own = {split_layer(name)[1].removesuffix(".weight"): name for name in names}
            with naming_place(f"In layer {weights.number}", ArgumentError):
                round_tensors(own, partial(Runner.inputs, weights=weights))
                weights = rounded.layer(weights.number)
                for runner in runners:
                    runner.advance(weights)
        del weights
        round_tensors({k: name for k, name in heads.items() if name in wanted}, Runner.head_inputs)
        bar.update()
    if (draft := StreamedDraft.of(rounded)) is not None:
        result |= _quantize_draft(draft, plain, runners, saved, len(for_gradients), seed, progress)
    return result


def _quantize_draft(
    draft: StreamedDraft,
    plain: Mapping[str, Tensor],
    runners: Sequence[Runner],
    saved: SavedSteps,
    gradient_batches: int,
    seed: int,
    progress: bool,
) -> dict[str, Tensor]:
    """`runners` are the main model's, finished. What the draft shares with it is rounded by now."""
    own = {name: plain[stored] for name, stored in draft.own_names.items() if stored in plain}
    # Texts of one token leave a draft nothing to read.
    training, held_out = ([b for b in draft_batches(each) if b.tokens] for each in runners)
    spread = evenly_spaced(np.arange(len(training)), gradient_batches)
    with naming_place("In the draft model", ArgumentError):
        found = quantize_layers(
            draft,
            {**draft.tensors, **own},
            training,
            held_out,
            saved.within("draft"),
            for_gradients=[training[number] for number in spread],
            seed=seed,
            progress=progress,
        )
    return {draft.own_names[name]: tensor for name, tensor in found.items()}
