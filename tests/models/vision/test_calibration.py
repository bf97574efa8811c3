"""Quantizing an mmproj with what images show."""

import numpy as np
import pytest
import torch
from PIL import Image

import q7x2
from q7x2.cli import main
from tests.support.conversion import formats_of, keys_of
from tests.support.numeric import relative_error
from tests.support.vision import image_processor, noise, reference_model

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*fall back")]


@pytest.fixture
def mmproj(vision_folder, tmp_path):
    path = tmp_path / "mmproj.gguf"
    q7x2.convert(vision_folder("smolvlm"), tmp_path / "model.gguf", "F32", mmproj=path)
    return path


@pytest.fixture
def images(tmp_path):
    """Smooth, as photographs are, so that the tower's inputs are correlated."""
    paths = [tmp_path / f"{number}.png" for number in range(7)]
    for number, path in enumerate(paths):
        noise(3 + number, 3).resize((75, 50), Image.Resampling.BICUBIC).save(path)
    return paths


def test_the_imatrix_sums_what_transformers_feeds_a_matrix(vision_folder, mmproj, images, tmp_path):
    path = tmp_path / "imatrix.gguf"
    assert (
        main(["imatrix", str(mmproj), *(f"--image={i}" for i in images[:2]), "-o", str(path)]) == 0
    )
    imatrix = q7x2.Imatrix.load(path)
    assert (len(imatrix), imatrix.chunk_count) == (2 * 6 + 1, 2)

    tower, seen = reference_model(vision_folder("smolvlm")).model.vision_model, []
    pixels = image_processor("smolvlm")([*map(Image.open, images[:2])], return_tensors="pt")
    matrix = tower.encoder.layers[1].self_attn.out_proj
    with matrix.register_forward_pre_hook(lambda _, x: seen.extend(x)), torch.no_grad():
        tower(pixels["pixel_values"][0])
    found = imatrix.entries["v.blk.1.attn_out.weight"].sums[0]
    assert relative_error(found, seen[0].square().sum((0, 1))) < 1e-4
    q7x2.convert(mmproj, tmp_path / "small.gguf", "Q4_0", path)
    assert keys_of(tmp_path / "small.gguf")["quantize.imatrix.entries_count"][1] == len(imatrix)


def test_calibrating_lowers_the_error_on_another_image(mmproj, images, tmp_path):
    plain, calibrated = tmp_path / "plain.gguf", tmp_path / "calibrated.gguf"
    with pytest.raises(q7x2.ArgumentError, match="image files"):
        q7x2.convert(mmproj, calibrated, "Q4_0", calibrate="self")
    q7x2.convert(mmproj, plain, "Q4_0")
    q7x2.convert(mmproj, calibrated, "Q4_0", calibrate=images[1:])
    assert formats_of(calibrated) == formats_of(plain)
    exact, *rounded = (
        q7x2.embed_image(q7x2.load_tower(path), images[0]) for path in (mmproj, plain, calibrated)
    )
    plain_error, calibrated_error = (np.linalg.norm(each - exact) for each in rounded)
    assert calibrated_error < 0.8 * plain_error
