"""SmolVLM's published weights, on one tile, against transformers and llama.cpp."""

import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers

import q7x2
from q7x2.cli import main
from q7x2.inference.prompts import _encoded
from q7x2.io.sources import locate
from q7x2.models.vision.images import layout_of, read_image
from tests.support.conversion import keys_of, run_tool, tensors_of
from tests.support.families import assert_same_model
from tests.support.numeric import relative_error
from tests.support.vision import drawn_word

pytestmark = [pytest.mark.large, pytest.mark.optimized]

WORD, QUESTION = "PELICAN", "What word is written in the image?"
ONE_TILE = 64  # tokens


@pytest.fixture(scope="module")
def folder():
    return locate("HuggingFaceTB/SmolVLM-256M-Instruct")


@pytest.fixture(scope="module")
def picture(tmp_path_factory):
    path = tmp_path_factory.mktemp("picture") / "word.png"
    drawn_word(WORD).save(path)
    return path


def converted(folder, target, recipe):
    q7x2.convert(folder, target / "model.gguf", recipe, mmproj=target / "mmproj.gguf")
    return target / "model.gguf", target / "mmproj.gguf"


def reference_conversion(folder, path, *flags):
    if (script := shutil.which("convert_hf_to_gguf.py")) is None:
        pytest.skip("convert_hf_to_gguf.py is not on the PATH")
    command = [sys.executable, script, folder, *flags, "--outtype", "bf16", "--outfile", path]
    subprocess.run(command, check=True, capture_output=True)


def processed(folder, picture, **settings):
    processor = transformers.AutoProcessor.from_pretrained(folder)
    content = [{"type": "image"}, {"type": "text", "text": QUESTION}]
    messages = [{"role": "user", "content": content}]
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    images = [transformers.image_utils.load_image(str(picture))]
    return processor(text=text, images=images, return_tensors="pt", **settings)


def test_logits_match_transformers_from_the_folder_and_from_our_files(folder, picture, tmp_path):
    reference = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype="float32")
    with torch.no_grad():
        expected = reference(**processed(folder, picture, size={"longest_edge": 512})).logits
    del reference
    for source, mmproj in ((folder, folder), converted(folder, tmp_path, "BF16")):
        model, tower = q7x2.load(source, dtype="float32"), q7x2.load_tower(mmproj, dtype="float32")
        tokenizer = q7x2.load_tokenizer(source)
        prompt = q7x2.image_prompt(model, tower, tokenizer, QUESTION, picture, max_tokens=ONE_TILE)
        found = q7x2.forward(model, **prompt.arguments())
        assert relative_error(found, expected) < 1e-3


def test_llama_cpp_and_q7x2_read_a_word_with_our_quantized_files(folder, picture, tmp_path, capsys):
    # With these settings llama.cpp also runs few tiles.
    small = tmp_path / "small"
    small.mkdir()
    for file in folder.iterdir():
        (small / file.name).symlink_to(file)
    (small / "preprocessor_config.json").unlink()
    settings = (folder / "preprocessor_config.json").read_text()
    (small / "preprocessor_config.json").write_text(settings.replace("2048", "512"))

    model, mmproj = converted(small, tmp_path, "Q8_0")
    asked = ["--mmproj", str(mmproj), "--image", str(picture), "-p", QUESTION, "-n", "12"]
    assert main(["generate", str(model), *asked]) == 0
    ours = capsys.readouterr().out
    done = run_tool("llama-mtmd-cli", "-m", model, *asked, "--temp", 0, "-t", 1, "--no-warmup")
    assert WORD in ours.upper()
    assert WORD in done.stdout.upper()


def test_the_reference_converter_writes_the_same_tower(folder, tmp_path):
    reference_conversion(folder, theirs := tmp_path / "mmproj-theirs.gguf", "--mmproj")
    _, ours = converted(folder, tmp_path, "BF16")
    assert tensors_of(ours) == tensors_of(theirs)
    assert {k: v for k, v in keys_of(theirs).items() if k.startswith("clip.")}.items() <= keys_of(
        ours
    ).items()
    assert q7x2.load_tower(theirs)._spec == q7x2.load_tower(folder)._spec


def test_the_reference_converters_decoder_takes_the_same_prompt(folder, picture, tmp_path):
    reference_conversion(folder, path := tmp_path / "theirs.gguf")
    tower = q7x2.load_tower(folder)
    found, expected = (
        q7x2.image_prompt(
            q7x2.load(s), tower, q7x2.load_tokenizer(s), QUESTION, picture, max_tokens=ONE_TILE
        )
        for s in (path, folder)
    )
    np.testing.assert_equal(found.arguments(), expected.arguments())
    assert_same_model(path, folder)


def test_a_tiled_image_has_the_processors_tokens(folder, picture):
    spec, tokenizer = q7x2.load_tower(folder)._spec, q7x2.load_tokenizer(folder)
    layout = layout_of(spec, read_image(picture), None)
    expected = processed(folder, picture)
    assert layout.view_count == expected.pixel_values.shape[1] == 9
    assert (
        _encoded(spec, tokenizer, QUESTION, [layout], raw=False) == expected.input_ids[0].tolist()
    )
