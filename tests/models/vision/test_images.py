"""Reading and preparing images, against transformers' processors. Nothing here is compiled."""

import io
import struct
import sys
import zlib

import numpy as np
import pytest
from PIL import Image
from transformers.image_utils import load_image

import q7x2
from q7x2.models.vision.bindings import bind_tower
from q7x2.models.vision.images import cut_patches, layout_of, read_image, token_grid
from tests.support.vision import image_processor, noise

KINDS = ["smolvlm", "qwen35", "gemma4"]
SIZES = [(1, 1), (7, 5), (16, 16), (75, 50), (33, 100), (20, 28), (400, 3), (2, 300), (301, 299)]


def spec_of(folder):
    with q7x2.open_checkpoint(folder) as checkpoint:
        return bind_tower(checkpoint).spec


def their_patches(name, image, **settings):
    """The processor's pixels as `[views, rows, columns, channel, row, column]`."""
    found = image_processor(name, **settings)([image], return_tensors="np")
    pixels = found["pixel_values"]
    if name == "smolvlm":
        return pixels.reshape(-1, 3, 4, 4, 4, 4).transpose(0, 2, 4, 1, 3, 5)
    if name == "qwen35":
        _, rows, columns = found["image_grid_thw"][0]
        pixels = pixels.reshape(rows // 2, columns // 2, 2, 2, 3, 2, 4, 4)[..., 0, :, :]
        return pixels.swapaxes(1, 2).reshape(1, rows, columns, 3, 4, 4)
    columns, rows = found["image_position_ids"][0].max(0) + 1
    pixels = pixels[0, : rows * columns].reshape(1, rows, columns, 4, 4, 3)
    return 2 * pixels.transpose(0, 1, 2, 5, 3, 4) - 1  # as its tower does first


def our_patches(spec, image, max_tokens=None):
    pixels, places, mask = cut_patches(spec, image, layout_of(spec, image, max_tokens))
    rows, columns = places[0, mask[0]].T
    grid = np.zeros((len(pixels), rows.max() + 1, columns.max() + 1, 3, 4, 4), np.float32)
    grid[:, rows, columns] = pixels[:, mask[0]].reshape(len(pixels), -1, 3, 4, 4)
    return grid


@pytest.mark.parametrize("name", KINDS)
def test_pixels_are_the_processors_at_any_size(name, vision_folder):
    spec = spec_of(vision_folder(name))
    for size in SIZES:
        image = noise(*size)
        expected = their_patches(name, image)
        np.testing.assert_allclose(our_patches(spec, image), expected, atol=1e-6, err_msg=str(size))


@pytest.mark.parametrize(
    ("name", "max_tokens", "settings"),
    [
        ("smolvlm", 20, {"size": {"longest_edge": 32}}),
        ("smolvlm", 4, {"size": {"longest_edge": 16}}),
        ("qwen35", 16, {"size": {"shortest_edge": 512, "longest_edge": 1024}}),
        ("gemma4", 140, {"max_soft_tokens": 140}),
    ],
)
def test_max_tokens_replaces_the_processors_limit(name, max_tokens, settings, vision_folder):
    spec, image = spec_of(vision_folder(name)), noise(75, 50)
    expected = their_patches(name, image, **settings)
    np.testing.assert_allclose(our_patches(spec, image, max_tokens), expected, atol=1e-6)
    for size in SIZES:
        layout = layout_of(spec, noise(*size), max_tokens)
        assert 0 < layout.view_count * np.prod(token_grid(spec, layout)) <= max_tokens


def _rotated(path):
    exif = Image.Exif()
    exif[0x0112] = 6  # the phone was held upright
    noise(30, 20).save(path, "JPEG", exif=exif)


QUIRKS = {
    "rotated": _rotated,
    "palette": lambda path: noise(30, 20).quantize(16).save(path, "GIF"),
    "clear palette": lambda path: noise(30, 20, 4).quantize(16).save(path, "PNG"),
    "grey": lambda path: noise(30, 20).convert("L").save(path, "PNG"),
    "clear grey": lambda path: noise(30, 20, 4).convert("LA").save(path, "PNG"),
    "transparent": lambda path: noise(30, 20, 4).save(path, "PNG"),
    "cmyk": lambda path: noise(30, 20).convert("CMYK").save(path, "JPEG"),
}


@pytest.mark.filterwarnings("ignore:Palette images")
@pytest.mark.parametrize("quirk", QUIRKS)
def test_an_odd_image_gives_what_transformers_gives(quirk, vision_folder, tmp_path):
    QUIRKS[quirk](path := tmp_path / "image")
    assert read_image(path).size == ((20, 30) if quirk == "rotated" else (30, 20))
    for name in KINDS:
        spec = spec_of(vision_folder(name))
        # Only `load_image` turns an image; a processor does not.
        opened = load_image(Image.open(path)) if quirk == "rotated" else Image.open(path)
        for ours in (path, Image.open(path)):
            found = our_patches(spec, read_image(ours))
            np.testing.assert_allclose(found, their_patches(name, opened), atol=1e-6, err_msg=name)


def test_a_transparent_file_is_laid_on_white(tmp_path):
    pixels = np.array([[[0, 0, 0, 0], [0, 0, 0, 255], [255, 0, 0, 51]]], np.uint8)
    Image.fromarray(pixels).save(path := tmp_path / "logo.png")
    assert np.asarray(read_image(path)).tolist() == [[[255] * 3, [0] * 3, [255, 204, 204]]]


@pytest.mark.parametrize("suffix", ["png", "tiff", "pgm"])
def test_16_bits_give_the_picture_that_8_give(suffix, tmp_path):
    grey = np.arange(256, dtype=np.uint16).reshape(16, 16)
    Image.fromarray(grey * 257).save(path := tmp_path / f"scan.{suffix}")
    for source in (path, Image.open(path)):
        np.testing.assert_array_equal(read_image(source), np.dstack([grey] * 3))


def test_16_bits_with_a_transparent_value_and_floats(tmp_path):
    image = Image.fromarray(np.array([[0, 1, 25700]], np.uint16))
    image.save(path := tmp_path / "scan.png", transparency=0)
    assert np.asarray(read_image(path))[0, :, 0].tolist() == [255, 0, 100]
    Image.fromarray(np.ones((2, 2), np.float32)).save(path := tmp_path / "scan.tiff")
    with pytest.raises(q7x2.UnsupportedError, match=r"scan\.tiff has .* float pixels"):
        read_image(path)


def _encoded(format):
    noise(64, 64).save(stream := io.BytesIO(), format)
    return stream.getvalue()


def _claiming_size(side):
    """A PNG whose header gives this size."""
    data = _encoded("PNG")
    header = b"IHDR" + struct.pack(">II", side, side) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "does not exist"),
        (b"", "is empty"),
        (b"<!DOCTYPE html>", "is an HTML page"),
        (b"some text", "is not an image"),
        (_encoded("PNG")[:2000], "is damaged"),
        (_encoded("JPEG")[:1000], "is damaged"),
        (_claiming_size(60_000), "too many to decode"),
    ],
    ids=range(7),
)
def test_a_bad_file_is_named(content, message, tmp_path):
    path = tmp_path / "photo.png"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(q7x2.SourceError, match=rf"photo\.png.*{message}"):
        read_image(path)


def test_arrays_are_images_if_they_hold_bytes():
    image = noise(7, 5)
    assert read_image(np.asarray(image)) == image
    for wrong in (
        np.zeros((5, 7, 3)),
        np.zeros((3, 5, 7), np.uint8),
        np.zeros((0, 7), np.uint8),
        7,
    ):
        with pytest.raises(q7x2.ArgumentError, match="mage"):
            read_image(wrong)


def test_without_pillow_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "PIL", None)
    with pytest.raises(q7x2.UnsupportedError, match=r"q7x2\[vision\]"):
        read_image("cat.jpg")
