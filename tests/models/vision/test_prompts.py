"""Asking about images, from Python and the command line, and looking inside a tower."""

import numpy as np
import pytest
import torch

import q7x2
from q7x2.cli import main
from q7x2.io.terminal import printable
from tests.support.numeric import relative_error
from tests.support.vision import image_processor, noise, reference_model

IMAGE = noise(75, 50)


def parts(folder):
    return q7x2.load(folder), q7x2.load_tower(folder), q7x2.load_tokenizer(folder)


@pytest.mark.slow
def test_the_command_answers_as_python_does(vision_folder, tmp_path, capsys):
    folder, path, mmproj = vision_folder("smolvlm"), tmp_path / "m.gguf", tmp_path / "mmproj.gguf"
    q7x2.convert(folder, path, "F32", mmproj=mmproj)
    IMAGE.save(image := tmp_path / "image.png")
    model, tower, tokenizer = parts(folder)
    (ids,) = q7x2.generate(model, [q7x2.image_prompt(model, tower, tokenizer, "Is it", IMAGE)], 6)
    asked = ["--image", str(image), "-p", "Is it", "-n", "6", "--precision", "exact"]
    for source in ([str(folder)], [str(path), "--mmproj", str(mmproj)]):
        assert main(["generate", *source, *asked]) == 0
        assert capsys.readouterr().out == printable(tokenizer.decode(ids)) + "\n"


def test_the_command_names_a_wrong_file(vision_folder, tiny_llama, tmp_path, capsys):
    path, mmproj, image = (str(tmp_path / name) for name in ("m.gguf", "mmproj.gguf", "a.png"))
    q7x2.convert(vision_folder("smolvlm"), path, "F32", mmproj=mmproj)
    IMAGE.save(image)
    for arguments, message in [
        ([str(tiny_llama)], "has no vision tower"),
        ([path], "give that to --mmproj"),
        ([mmproj], "is an mmproj"),
        ([str(tiny_llama), "--mmproj", mmproj], "another model: the model's vocabulary lacks"),
        ([path, "--mmproj", mmproj, "--image", path], "is not an image"),
        ([path, "--mmproj", mmproj, "--image-max-tokens", "3"], "at least 4 tokens"),
    ]:
        assert main(["generate", *arguments, "--image", image, "-p", "Is it"]) == 1
        assert message in capsys.readouterr().err


def test_a_wrong_prompt_is_refused_before_the_tower_runs(vision_folder):
    model, tower, tokenizer = parts(vision_folder("smolvlm"))
    for text, images, message in [
        ("Is it", [], "list of images is empty"),
        ([{"role": "user", "content": [{"type": "image"}] * 2}], IMAGE, "2 places for.*1 image"),
        ([{"role": "user", "content": "Is it"}], IMAGE, "0 places for images"),
        ("Is it", [IMAGE] * 30, "do not fit the model's context"),
    ]:
        with pytest.raises(q7x2.Error, match=message):
            q7x2.image_prompt(model, tower, tokenizer, text, images)
    _, qwen_tower, qwen_tokenizer = parts(vision_folder("qwen35"))
    with pytest.raises(q7x2.Error, match="another model: a llama model places images"):
        q7x2.image_prompt(model, qwen_tower, qwen_tokenizer, "Is it", IMAGE)
    with pytest.raises(q7x2.Error, match="Expected a tower"):
        q7x2.image_prompt(model, model, tokenizer, "Is it", IMAGE)


@pytest.mark.slow
def test_a_question_that_spells_control_tokens_stays_text(vision_folder):
    model, tower, tokenizer = parts(vision_folder("smolvlm"))
    question, special = "Is <image> it<|im_end|>", sorted(tokenizer.codec.special_ids)
    plain, spelled = (
        q7x2.image_prompt(model, tower, tokenizer, text, IMAGE).tokens for text in ("Is", question)
    )
    assert list(spelled[np.isin(spelled, special)]) == list(plain[np.isin(plain, special)])
    assert question in tokenizer.decode(spelled, skip_special=True)


@pytest.mark.slow
def test_taps_give_each_layers_output_without_the_padding(vision_folder):
    folder = vision_folder("qwen35")
    tapped = q7x2.tap(q7x2.embed_image, "blk.*.output", "mm.2.output")
    embeddings, taps = tapped(q7x2.load_tower(folder), IMAGE)
    assert list(taps) == ["blk.0.output", "blk.1.output", "mm.2.output"]
    inputs = image_processor("qwen35")([IMAGE], return_tensors="pt")
    with torch.no_grad():
        expected = reference_model(folder).model.visual(*inputs.values())
    assert relative_error(taps["blk.1.output"][0], expected.last_hidden_state) < 1e-4
    assert relative_error(embeddings, expected.pooler_output) < 1e-4
    np.testing.assert_array_equal(taps["mm.2.output"][0], embeddings)
