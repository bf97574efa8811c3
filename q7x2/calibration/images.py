"""Images as calibration data, for a vision tower."""

import math
from collections.abc import Iterable, Iterator

import numpy as np

from q7x2.calibration.imatrix import Imatrix, sum_squares
from q7x2.inference.batches import Batch
from q7x2.io.interrupts import keeping_interrupts
from q7x2.io.names import in_layer
from q7x2.io.progress import progress_bar
from q7x2.models.taps import tap
from q7x2.models.vision.images import (
    ImageSource,
    Patches,
    as_images,
    cut_patches,
    layout_of,
    read_image,
    token_grid,
)
from q7x2.models.vision.spec import TowerSpec, stored_name
from q7x2.models.vision.tower import (
    Tower,
    check_tower,
    embed_image,
    spec_of,
)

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
            imatrix.add_sums(
                {stored_name(k.removesuffix("input") + "weight"): x for k, x in taps.items()}
            )
            imatrix.chunk_count += 1
            imatrix.chunk_size = max(imatrix.chunk_size, len(embeddings))
            bar.update()
    return imatrix


def image_batches(spec: TowerSpec, source: ImageSource) -> Iterator[Batch]:
    """A batch for each view of an image."""
    image = read_image(source)
    layout = layout_of(spec, image, None)
    if layout.view_count * math.prod(token_grid(spec, layout)) > MOST_TOKENS:
        layout = layout_of(spec, image, MOST_TOKENS)
    for parts in zip(*cut_patches(spec, image, layout), strict=True):
        patches = Patches(*(part[None] for part in parts))
        yield Batch(np.zeros(patches.mask.shape, np.int32), patches.mask.sum(1), patches)
