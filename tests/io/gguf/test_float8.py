"""GGUF files in F8_E4M3, against the float file that has the same weights."""

import re

import jax
import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file

import q7x2
from q7x2.cli import main
from tests.support.conversion import TOKENS
from tests.support.families import folder_of as folder_of
from tests.support.families import rewritten
from tests.support.ggml import llama_cpp_logits
from tests.support.numeric import relative_error
from tests.support.rewriting import rewritten_gguf

SCALED = re.compile(r"blk\.\d\.(attn_(q|k|v|output)|ffn_(gate|up|down)_exps)\.weight")


@pytest.fixture(scope="module")
def files(folder_of, tmp_path_factory):
    """A model with a scale for each matrix and expert, and one with those multiplied in."""
    folder, products = tmp_path_factory.mktemp("float8"), {}

    def narrow(_, arrays):
        for name in list(filter(SCALED.fullmatch, arrays)):
            scale = np.abs(arrays[name]).max((-2, -1), keepdims=True) / 448
            arrays[name] = (arrays[name] / scale).astype(ml_dtypes.float8_e4m3fn)
            arrays[name.replace("weight", "scale")] = scale.ravel()
            products[name] = arrays[name].astype(np.float32) * scale

    q7x2.convert(folder_of("qwen3_moe"), source := folder / "source.gguf", "F32")
    narrowed = rewritten_gguf(source, folder / "f8.gguf", narrow)
    return narrowed, rewritten_gguf(source, folder / "f32.gguf", lambda _, x: x.update(products))


def logits(model):
    return q7x2.forward(model, TOKENS)


def test_its_scales_apply_as_in_llama_cpp(files):
    found, expected = (logits(q7x2.load(path)) for path in files)
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-4)
    np.testing.assert_allclose(found, llama_cpp_logits(files[0], TOKENS), rtol=0, atol=1e-2)


def test_it_is_copied_dequantized_and_requantized_only_if_allowed(files, tmp_path):
    report = q7x2.describe(files[0], check=True)
    assert (report.ready, report.formats["F8_E4M3"].bits_per_weight) == (True, 8)
    assert not report.check.failures
    q7x2.convert(files[0], copy := tmp_path / "copy.gguf", "COPY")
    assert q7x2.describe(copy).formats == report.formats
    outputs = tmp_path / "copy.safetensors", tmp_path / "floats.safetensors"
    for path, output in zip((copy, files[1]), outputs, strict=True):
        assert main(["dequantize", str(path), "--dtype", "float32", "-o", str(output)]) == 0
    jax.tree.map(np.testing.assert_array_equal, *map(load_file, outputs))
    with pytest.raises(q7x2.ArgumentError, match="is F8_E4M3 already"):
        q7x2.convert(copy, tmp_path / "out.gguf", "Q8_0")


def test_a_folders_bare_float8_weights_are_written_as_floats(tiny_llama, tmp_path):
    def narrow(tensors):
        return {name: x.astype(ml_dtypes.float8_e4m3fn) for name, x in tensors.items()}

    folder = rewritten(tiny_llama, tmp_path / "narrow", tensors=narrow)
    assert set(q7x2.convert(folder, tmp_path / "m.gguf", "COPY").formats.values()) == {"F32"}


@pytest.mark.slow
def test_its_scales_leave_an_adapters_change_alone(files, tmp_path):
    random, models = np.random.default_rng(1), list(map(q7x2.load, files))
    adapter = q7x2.Lora.init(models[1], 2, ["attn_v", "ffn_down_exps"])
    adapter = jax.tree.map(lambda leaf: 0.1 * random.standard_normal(leaf.shape, "f4"), adapter)
    assert relative_error(*(logits(adapter.apply(model)) for model in models)) < 1e-4
    adapter.save(file := tmp_path / "adapter.gguf")
    with pytest.raises(q7x2.UnsupportedError, match="F8_E4M3 with a multiplier"):
        q7x2.convert(files[0], tmp_path / "out.gguf", "F16", lora=file)
