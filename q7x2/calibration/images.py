"""Learning from images how to quantize a tower: an importance matrix, and error feedback."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from jax import Array

from q7x2 import xla
from q7x2.calibration.imatrix import Imatrix, sum_squares
from q7x2.calibration.rounding import Target, round_parts
from q7x2.errors import ArgumentError, naming_place
from q7x2.inference.parts import WATCHING, Inputs, Part, Rows, inputs_of
from q7x2.io.interrupts import keeping_interrupts
from q7x2.io.names import in_layer
from q7x2.io.progress import progress_bar
from q7x2.io.tensor import Tensor
from q7x2.models.layers.block import block
from q7x2.models.taps import Request, tap
from q7x2.models.vision.bindings import TowerBindings
from q7x2.models.vision.images import (
    ImageSource,
    Patches,
    as_images,
    cut_patches,
    layout_of,
    read_image,
    token_grid,
)
from q7x2.models.vision.spec import TowerSpec, stored_name, tensors_in_layer
from q7x2.models.vision.tower import (
    Tower,
    check_tower,
    embed_image,
    embed_patches,
    layer_stack,
    outer_stack,
    patch_positions,
    project_patches,
    spec_of,
)
from q7x2.models.weights.banks import Stack
from q7x2.quants.formats.table import BLOCKS

HOLD_OUT_EVERY = 8  # one image in this many is not learned from, but sets the feedback's strength
MOST_TOKENS = 1120  # of an image that would take more, which bounds the memory for its activations


def collect_image_imatrix(
    tower: Tower,
    images: ImageSource | Iterable[ImageSource],
    *,
    max_tokens: int | None = None,
    datasets: str | Iterable[str] = (),
    progress: bool = False,
) -> Imatrix:
    """Sum the squared inputs of a tower's matrices over images, for quantizing its mmproj.

    Args:
        tower: The tower to measure, usually unquantized.
        images: Files, Pillow images or arrays. Each counts as one chunk.
        max_tokens: The most tokens for each image, as for `embed_image`.
        datasets: Names for the images, to be kept in the file.
        progress: Show a progress bar on standard error.

    Returns:
        An importance matrix with the mmproj's names, such as `v.blk.0.ffn_up.weight`.

    Example:
        ```python
        imatrix = q7x2.collect_image_imatrix(tower, ["cat.jpg", "receipt.png"])
        q7x2.convert("mmproj-F16.gguf", "mmproj-Q4_0.gguf", "Q4_0", imatrix)
        ```
    """
    check_tower(tower)
    sources, imatrix = as_images(images), Imatrix(datasets)
    patterns = (in_layer("*", "*.input"), *(f"{name}.input" for name in spec_of(tower).projections))
    measure = tap(embed_image, *patterns, reduce=sum_squares)
    with keeping_interrupts(), progress_bar("Calibrating", len(sources), "images", progress) as bar:
        for source in sources:
            embeddings, taps = measure(tower, source, max_tokens=max_tokens)
            imatrix.add_sums({_weight_of(name): sums for name, sums in taps.items()})
            imatrix.chunk_count += 1
            imatrix.chunk_size = max(imatrix.chunk_size, len(embeddings))
            bar.update()
    return imatrix


class _View(NamedTuple):
    """One view on its way through the layers. `patches` has lost its pixels."""

    x: Array
    patches: Patches


def round_tower(
    bindings: TowerBindings,
    plain: Mapping[str, Tensor],
    images: Sequence[ImageSource],
    *,
    progress: bool = False,
) -> tuple[dict[str, Tensor], int]:
    """Round with error feedback every matrix that `plain` quantizes, into the same format.

    As for a decoder, each layer learns from what the rounded layers before it produce.

    Args:
        plain: The mmproj's tensors as a conversion without calibration would write them.

    Returns:
        All the tensors, and how many patches they were learned from.
    """
    if len(images) < 2:
        raise ArgumentError("A tower is calibrated on two or more images, as one is held out.")
    spec, current, result = bindings.spec, dict(bindings.tensors), dict(plain)
    outer = outer_stack(spec, current)
    training: list[_View] = []
    held_out: list[_View] = []
    for number, image in enumerate(reversed(images)):
        (training if number % HOLD_OUT_EVERY else held_out).extend(_views(spec, outer, image))

    def round_tensors(names: Mapping[str, str], inputs_of_view: Callable[[_View], Inputs]) -> None:
        """`names` maps a projection's name in the taps to its weight's name in an mmproj."""
        # An early mmproj has other names, which the new file keeps.
        stored = {name: current[name].sources[0] for name in names.values()}
        targets = {
            tapped: Target(name, current[name], plain[stored[name]].format)
            for tapped, name in names.items()
            if plain[stored[name]].format in BLOCKS.keys() - {current[name].format}
        }
        if targets:
            round_parts(
                targets, *(_as_part(views, inputs_of_view) for views in (training, held_out))
            )
        for tapped, target in targets.items():
            name, like = names[tapped], plain[stored[names[tapped]]]
            rounded = Tensor.from_blocks(like.format, like.shape, target.blocks.view, like.sources)
            current[name] = result[stored[name]] = rounded

    parts = [
        name.removesuffix(".weight") for name, t in tensors_in_layer(spec).items() if t.is_matrix
    ]
    with progress_bar("Quantizing", spec.layer_count + 1, "layers", progress) as bar:
        for layer in range(spec.layer_count):
            stack = _single_layer(spec, current, layer)
            with naming_place(f"In layer {layer}", ArgumentError):
                round_tensors(
                    {part: stored_name(in_layer(layer, f"{part}.weight")) for part in parts},
                    partial(_layer_inputs, spec, stack),
                )
            stack = _single_layer(spec, current, layer)
            for views in (training, held_out):
                views[:] = [view._replace(x=_run_layer(spec, stack, view)) for view in views]
            bar.update()
        round_tensors(
            {name: f"{name}.weight" for name in spec.projections},
            partial(_projector_inputs, spec, outer),
        )
        bar.update()
    return result, sum(map(_patch_count, training))


def _weight_of(tapped: str) -> str:
    return stored_name(tapped.removesuffix("input") + "weight")


def _views(spec: TowerSpec, outer: Stack, source: ImageSource) -> Iterator[_View]:
    image = read_image(source)
    layout = layout_of(spec, image, None)
    if layout.view_count * math.prod(token_grid(spec, layout)) > MOST_TOKENS:
        layout = layout_of(spec, image, MOST_TOKENS)
    for parts in zip(*cut_patches(spec, image, layout), strict=True):
        patches = Patches(*(part[None] for part in parts))
        x, _ = _embed(spec, outer, patches, Request(), "float32")
        yield _View(x, patches._replace(pixels=None))


def _single_layer(spec: TowerSpec, tensors: Mapping[str, Tensor], number: int) -> Stack:
    """One layer, without its number, so that all layers share a compiled program."""
    return replace(layer_stack(spec, tensors, [number]), layers=())


def _patch_count(view: _View) -> int:
    return int(view.patches.mask.sum())


def _as_part(views: list[_View], inputs_of_view: Callable[[_View], Inputs]) -> Iterator[Part]:
    batches = (Rows(inputs_of_view(view), _patch_count(view)) for view in views)
    yield Part("", sum(map(_patch_count, views)), batches)


@xla.repeatable_jit(0)
def _layer_inputs(spec: TowerSpec, stack: Stack, view: _View) -> Inputs:
    positions = patch_positions(spec, view.patches)
    return inputs_of(block(spec.layer, stack, 0, view.x, positions, WATCHING)[2])


@xla.repeatable_jit(0)
def _projector_inputs(spec: TowerSpec, outer: Stack, view: _View) -> Inputs:
    request = replace(WATCHING, patterns=tuple(f"{name}.input" for name in spec.projections))
    return inputs_of(project_patches(spec, outer, view.x, view.patches.mask, request)[1])


@xla.repeatable_jit(0)
def _run_layer(spec: TowerSpec, stack: Stack, view: _View) -> Array:
    return block(spec.layer, stack, 0, view.x, patch_positions(spec, view.patches), Request())[0]


_embed = xla.repeatable_jit(0, 3, 4)(embed_patches)
