"""Every kind of tower, with its decoder, against transformers."""

import functools

import numpy as np
import pytest
import torch

import q7x2
from tests.support.marks import slow_but_for
from tests.support.numeric import relative_error
from tests.support.vision import TOWERS, noise, reference_inputs, reference_model

IMAGES = [noise(75, 50), noise(50, 75)]
MESSAGES = [
    {
        "role": "user",
        "content": [
            {"type": "image"},
            {"type": "text", "text": "Is the fox"},
            {"type": "image"},
            {"type": "text", "text": " in Paris?"},
        ],
    }
]
NEW_TOKENS = 6
CASES = slow_but_for(["smolvlm"], TOWERS)


@functools.cache
def loaded(folder):
    """The model, and its prompt of `MESSAGES`."""
    model, tower, tokenizer = (
        q7x2.load(folder),
        q7x2.load_tower(folder),
        q7x2.load_tokenizer(folder),
    )
    return model, q7x2.image_prompt(model, tower, tokenizer, MESSAGES, IMAGES)


@pytest.mark.parametrize("name", CASES)
def test_logits_on_two_images_match_transformers(name, vision_folder):
    folder = vision_folder(name)
    model, prompt = loaded(folder)
    with torch.no_grad():
        inputs = reference_inputs(name, folder, MESSAGES, IMAGES)
        expected = reference_model(folder)(**inputs).logits
    assert relative_error(q7x2.forward(model, **prompt.arguments()), expected) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen35", "gemma4_large"])
def test_generation_goes_on_as_in_transformers_beside_a_prompt_of_text(name, vision_folder):
    """Qwen's positions no longer count tokens, and Gemma's images cross the prefill's chunks."""
    folder, text = vision_folder(name), [5, 80, 271, 33]
    model, prompt = loaded(folder)
    expected = []
    for inputs in (
        reference_inputs(name, folder, MESSAGES, IMAGES),
        {"input_ids": torch.tensor([text])},
    ):
        reference = reference_model(folder)
        reference.model.rope_deltas = None
        ids = reference.generate(**inputs, max_new_tokens=NEW_TOKENS, eos_token_id=None)
        expected.append(ids[0, -NEW_TOKENS:].tolist())
    assert len(set(expected[0])) > 2
    assert q7x2.generate(model, [prompt, text], NEW_TOKENS, stop_tokens=()) == expected


@pytest.mark.parametrize("name", CASES)
def test_our_files_give_the_folders_prompt(name, vision_folder, tmp_path):
    folder, path, mmproj = vision_folder(name), tmp_path / "model.gguf", tmp_path / "mmproj.gguf"
    q7x2.convert(folder, path, "F32", mmproj=mmproj)
    model, tower, tokenizer = q7x2.load(path), q7x2.load_tower(mmproj), q7x2.load_tokenizer(path)
    found = q7x2.image_prompt(model, tower, tokenizer, MESSAGES, IMAGES).arguments()
    original, prompt = loaded(folder)
    assert model.spec == original.spec
    np.testing.assert_equal(found, prompt.arguments())
