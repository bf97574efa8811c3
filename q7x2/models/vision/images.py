"""Reading an image, and cutting it into the patches that a tower takes."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple, Union

import numpy as np

from q7x2.arguments import as_list, checked_count
from q7x2.errors import ArgumentError, SourceError, UnsupportedError
from q7x2.io.paths import StrPath, expand_home, failed_download, reading
from q7x2.models.vision.sizing import Layout, Size
from q7x2.models.vision.spec import CHANNELS, TowerSpec

if TYPE_CHECKING:
    from PIL.Image import Image

ImageSource = Union[StrPath, "Image", np.ndarray]

_SIZE_BITS = 3  # a padded count of tokens has this many significant bits, which adds under 25%


def pillow() -> ModuleType:
    """The module `PIL.Image`, which is an optional dependency."""
    try:
        from PIL import Image
    except ImportError:
        raise UnsupportedError('Reading images needs Pillow: pip install "q7x2[vision]".') from None
    return Image


def as_images(images: object) -> list[ImageSource]:
    """An argument that is one image or several, as a list that is not empty."""
    is_one = isinstance(images, np.ndarray) and images.ndim < 4
    found: list[Any] = [images] if is_one else as_list(images)
    if not found:
        raise ArgumentError("The list of images is empty.")
    return found


def read_image(source: ImageSource) -> Image:
    """An image in RGB as a viewer shows it: upright as its EXIF data says, and laid on white."""
    module = pillow()
    if isinstance(source, module.Image):
        return _on_white(_decoded(lambda: source, "The image"))
    if isinstance(source, str | os.PathLike):
        path = expand_home(source)
        with reading(path):
            stream = path.open("rb")
        with stream:
            if problem := failed_download(stream.peek()):
                raise SourceError(f"{path} {problem}")
            return _on_white(_decoded(lambda: module.open(stream), str(path)))
    if not hasattr(source, "__array__"):
        raise ArgumentError(
            f"An image is a path, a Pillow image or an array, not {type(source).__name__}."
        )
    array = np.asarray(source)
    if array.dtype != np.uint8 or array.ndim < 2 or array.shape[2:] not in ((), (3,), (4,)):
        raise ArgumentError(
            "An image's array is uint8 [height, width], [height, width, 3] or [height, width, 4], "
            f"not {array.dtype}{list(array.shape)}."
        )
    return _on_white(_decoded(lambda: module.fromarray(array), "The image"))


def _on_white(image: Image) -> Image:
    if image.mode == "RGB":
        return image
    module = pillow()
    return module.alpha_composite(module.new("RGBA", image.size, "white"), image).convert("RGB")


def _in_8_bits(image: Image, format: str | None, name: str) -> Image:
    """Pillow's `convert` clips deep greyscale at 255, where viewers and llama.cpp scale it."""
    if image.mode.startswith("I;16") or (image.mode == "I" and format in ("PNG", "PPM")):
        grey = np.asarray(image)
        alpha = np.where(grey == image.info.get("transparency", -1), 0, 255)
        return pillow().fromarray(np.dstack([grey >> 8, alpha]).astype(np.uint8))
    if image.mode in ("I", "F"):
        raise UnsupportedError(
            f"{name} has signed, 32-bit or float pixels, which do not say what value is white. "
            "Scale it to 8 or 16 bits."
        )
    return image


def _decoded(opened: Callable[[], Image], name: str) -> Image:
    """The upright image in RGB, or in RGBA if it can be transparent."""
    from PIL import Image, ImageOps

    try:
        stored = opened()
        image = _in_8_bits(ImageOps.exif_transpose(stored), stored.format, name)
        image = image.convert("RGBA" if image.has_transparency_data else "RGB")
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        # Pillow warns from half of the size that it refuses, and a warning may be set to raise.
        most = (Image.MAX_IMAGE_PIXELS or 0) * (1 if isinstance(error, Warning) else 2)
        raise SourceError(
            f"{name} has more than {most:,} pixels, which is too many to decode safely. "
            "Scale it down first."
        ) from None
    except UnsupportedError:
        raise
    except Image.UnidentifiedImageError:
        raise SourceError(
            f"{name} is not an image in a format that Pillow reads, such as JPEG, PNG or WebP."
        ) from None
    except Exception as error:  # each of Pillow's decoders has errors of its own
        raise SourceError(f"{name} is damaged and cannot be decoded: {error!r:.200}.") from None
    if not min(image.size):
        raise ArgumentError(f"{name} has no pixels.")
    return image


if TYPE_CHECKING:
    from PIL.Image import Image


class Patches(NamedTuple):
    """An image's views, as a batch. The patches that merge into one token lie together.

    Attributes:
        pixels: Float32 `[views, T, 3 * patch_size**2]`, by channel, then row, then column.
        places: `[views, T, 2]`: each patch's row and column in its view.
        mask: `[views, T]`, false at the padding that follows the real patches.
    """

    pixels: Any
    places: Any
    mask: Any


def layout_of(spec: TowerSpec, image: Image, max_tokens: int | None) -> Layout:
    if max_tokens is not None:
        max_tokens = checked_count("max_tokens", max_tokens)
    layout = spec.preparation.sizing.layout(Size(*image.size), spec.unit, max_tokens)
    if spec.table == "axes" and (side := max(layout.view) // spec.patch_size) > spec.table_side:
        raise ArgumentError(
            f"The image would be {side:,} patches long, and the tower has positions for "
            f"{spec.table_side:,}. Crop it, or allow it fewer tokens."
        )
    return layout


def token_grid(spec: TowerSpec, layout: Layout) -> tuple[int, int]:
    """The rows and columns of tokens that one view gives."""
    return layout.view.height // spec.unit, layout.view.width // spec.unit


def cut_patches(spec: TowerSpec, image: Image, layout: Layout) -> Patches:
    """The patches of each view. They are padded, so that images of many sizes compile few times."""
    (rows, columns), merge, side = token_grid(spec, layout), spec.merge, spec.patch_size
    mean, deviation = np.array([spec.preparation.mean, spec.preparation.deviation], np.float32)
    views = np.stack([np.asarray(view) for view in _views(spec, image, layout)])
    views = views[:, : rows * spec.unit, : columns * spec.unit]  # a tile may have pixels left over
    views = (views.astype(np.float32) / 255 - mean) / deviation

    pixels = views.reshape(len(views), rows, merge, side, columns, merge, side, CHANNELS)
    pixels = pixels.transpose(0, 1, 4, 2, 5, 7, 3, 6).reshape(len(views), -1, CHANNELS * side**2)
    row, column, inner_row, inner_column = np.indices((rows, columns, merge, merge), np.int32)
    places = np.stack([row * merge + inner_row, column * merge + inner_column], -1).reshape(-1, 2)
    places = np.broadcast_to(places, (len(views), *places.shape))

    tokens = rows * columns
    step = 1 << max(tokens.bit_length() - _SIZE_BITS, 0)
    padding = ((0, 0), (0, -tokens % step * merge**2), (0, 0))
    mask = np.pad(np.ones(places.shape[:2], bool), padding[:2])
    return Patches(np.pad(pixels, padding), np.pad(places, padding), mask)


def _views(spec: TowerSpec, image: Image, layout: Layout) -> Iterator[Image]:
    resample, (width, height) = spec.preparation.resample, layout.view
    for size in layout.resizes:
        image = image.resize(size, resample)
    for row, column in np.ndindex(layout.tiles.height, layout.tiles.width):
        yield image.crop((column * width, row * height, (column + 1) * width, (row + 1) * height))
    yield image.resize(layout.view, resample)
