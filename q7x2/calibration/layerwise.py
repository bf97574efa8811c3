"""Quantizing a model layer by layer, each on what the quantized layers before it produce."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from q7x2.calibration.hessians import has_row_feedback, measure_row_hessians
from q7x2.calibration.rounding import Target, round_parts
from q7x2.errors import ArgumentError, naming_place
from q7x2.inference.batches import Batch
from q7x2.inference.parts import Part
from q7x2.inference.runner import Runner
from q7x2.inference.streaming import StreamedModel
from q7x2.io.names import layer_of, split_layer
from q7x2.io.progress import progress_bar
from q7x2.io.resume import SavedSteps
from q7x2.io.tensor import Tensor
from q7x2.quants.formats.table import BLOCKS
from q7x2.quants.quantizers.feedback import FEEDBACK_FORMATS

# One token in this many also runs as a text of its own. The number is odd, so that it does not
# pick the same positions in every chunk.
FIRST_TOKEN_EVERY = 7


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
        source: The model in floats.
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
    return result
