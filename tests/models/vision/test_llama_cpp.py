"""Our mmproj files in llama.cpp, and its converter's here, on tiny models."""

import json
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest

import q7x2
from q7x2.models.vision.bindings import bind_tower
from tests.support.conversion import keys_of, run_tool, tensors_of
from tests.support.families import rewritten
from tests.support.numeric import relative_error
from tests.support.vision import TOWERS, noise

pytestmark = pytest.mark.slow

# The converter starts slowly, so one process serves all. It needs Gemma 4's config.json as it is
# published, which transformers now rewrites.
CONVERT_TOWERS = """
import json, runpy, sys
converter = runpy.run_path(sys.argv[1])
converter["ModelBase"].load_hparams = staticmethod(
    lambda folder, is_mistral_format: json.loads((folder / "config.json").read_text())
)
for folder, path in json.loads(sys.argv[2]):
    sys.argv = ["convert", folder, "--mmproj", "--outfile", path, "--outtype", "f32"]
    converter["main"]()
"""


def _tied(config):
    """The converter takes a Gemma 4 only without a head of its own, as the published ones are."""
    config["tie_word_embeddings"] = config["text_config"]["tie_word_embeddings"] = True
    return config


def _headless(tensors):
    return {name: values for name, values in tensors.items() if name != "lm_head.weight"}


def _with_equal_input_limits(tensors):
    """llama.cpp differs from transformers where matrices clamp one input to different limits."""
    limited = [name for name in tensors if name.endswith(("input_min", "input_max"))]
    return tensors | {name: np.sign(tensors[name]) * np.float32(1.5) for name in limited}


def converted(folder, target):
    q7x2.convert(
        folder, target / "model.gguf", "F32", mmproj=target / "mmproj.gguf", overwrite=True
    )
    return target / "model.gguf", target / "mmproj.gguf"


def test_the_reference_converter_writes_the_same_towers(vision_folder, tmp_path):
    if (program := shutil.which("convert_hf_to_gguf.py")) is None:
        pytest.skip("convert_hf_to_gguf.py is not on the PATH")
    folders = [rewritten(vision_folder(name), tmp_path / name, _tied, _headless) for name in TOWERS]
    jobs = [(str(folder), str(folder / "mmproj-theirs.gguf")) for folder in folders]
    command = [sys.executable, "-c", CONVERT_TOWERS, program, json.dumps(jobs)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    for folder, theirs in jobs:
        _, ours = converted(folder, tmp_path)
        assert tensors_of(ours) == tensors_of(theirs)
        our_keys, their_keys = keys_of(ours), keys_of(theirs)
        for key in filter(re.compile(r"clip\.").match, our_keys.keys() & their_keys.keys()):
            assert our_keys[key] == their_keys[key], key
        bind_tower(q7x2.open_checkpoint(theirs)).complete()


# For each tower, a size that neither program changes, and the tokens that it gives.
@pytest.mark.parametrize(
    ("name", "size", "tokens"),
    [("qwen35", (72, 48), 54), ("gemma4", (120, 72), 60), ("gemma4_large", (120, 72), 60)],
)
def test_llama_cpp_embeds_an_image_as_we_do(
    name, size, tokens, vision_folder, tmp_path, monkeypatch
):
    folder = rewritten(vision_folder(name), tmp_path / "folder", tensors=_with_equal_input_limits)
    model, mmproj = converted(folder, tmp_path)
    noise(*size).save(image := tmp_path / "image.png")
    monkeypatch.setenv("MTMD_DEBUG_EMBEDDINGS", "1")
    done = run_tool(
        *("llama-mtmd-cli", "-m", model, "--mmproj", mmproj, "--image", image, "-p", "Is it"),
        *("-n", 4, "-t", 1, "-v", "--jinja", "--no-warmup", "--flash-attn", "off"),
        *("--image-min-tokens", 1, "--image-max-tokens", 100),
    )
    ours = np.asarray(q7x2.embed_image(q7x2.load_tower(mmproj), image, max_tokens=tokens))
    assert f"Shape: [64, {tokens}]" in done.stderr
    if name != "qwen35":  # b9222 norms after Gemma's projection, and transformers before it
        ours = ours / np.sqrt(np.square(ours).mean(-1, keepdims=True))
    # It prints both ends of the first token, and statistics of all, between timestamps.
    ends = " ".join(re.findall(r"Token 0 \(.*", done.stderr))
    statistics = re.search(r"mean=(\S+), std=(\S+), min=(\S+), max=(\S+),", done.stderr).groups()
    theirs = np.array([*re.findall(r" (-?\d+\.\d{6})\b", ends), *statistics], float)
    expected = np.r_[ours[0, :16], ours[0, -16:], ours.mean(), ours.std(), ours.min(), ours.max()]
    assert relative_error(theirs, expected) < 1e-2
