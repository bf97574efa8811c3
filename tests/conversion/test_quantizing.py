"""Recipes, importance and unusual weights, beside llama-quantize."""

import gguf
import numpy as np
import pytest

import q7x2
from q7x2.cli import main
from q7x2.conversion.plan import encoded_tensors
from q7x2.io.tensor import Tensor
from tests.support import ggml
from tests.support.containers import reference_gguf
from tests.support.conversion import (
    TOKENS,
    formats_of,
    keys_of,
    random_imatrix,
    run_tool,
    tensors_of,
)
from tests.support.ggml import llama_cpp_logits
from tests.support.numeric import relative_error

UP = "blk.0.ffn_up.weight"


def decoded(path, name):
    format, (columns, *_), data = tensors_of(path)[name]
    values = gguf.dequantize(np.frombuffer(data, np.uint8), gguf.GGMLQuantizationType[format])
    return values.reshape(-1, columns)


@pytest.fixture(scope="module")
def imatrix(wide_gguf):
    random_imatrix(wide_gguf).save(path := wide_gguf.with_name("imatrix.gguf"))
    return path


@pytest.mark.parametrize(
    "arguments",
    [
        "Q8_0",
        "Q4_K_M",
        "--imatrix imatrix.gguf Q4_K_M",
        "--imatrix imatrix.gguf IQ4_XS",
        "--pure Q4_K_M",
        "--tensor-type ffn_(up|gate)=q8_0 --tensor-type ffn=q4_k Q6_K",
        "--output-tensor-type f16 --token-embedding-type q8_0 Q4_K_M",
    ],
)
@pytest.mark.slow
def test_llama_quantizes_types_and_keys(arguments, wide, wide_gguf, imatrix, out, monkeypatch):
    monkeypatch.chdir(imatrix.parent)
    *flags, recipe = arguments.split()
    theirs = out.with_name("theirs.gguf")
    run_tool("llama-quantize", *flags, wide_gguf, theirs, recipe, 1)
    assert main(["convert", str(wide), "-o", str(out), "--quant", recipe, *flags]) == 0
    assert list(formats_of(out).items()) == list(formats_of(theirs).items())
    assert keys_of(out) == keys_of(theirs)
    assert out.stat().st_size == theirs.stat().st_size

    exact = llama_cpp_logits(wide_gguf, TOKENS)
    errors = [np.linalg.norm(llama_cpp_logits(path, TOKENS) - exact) for path in (out, theirs)]
    assert errors[0] < 1.25 * errors[1]  # eight tokens of a random model are a noisy measure


def test_importance_reaches_the_quantizer(wide_gguf, imatrix, out):
    matrix, exact = q7x2.Imatrix.load(imatrix), decoded(wide_gguf, UP)

    def error(given):
        q7x2.convert(wide_gguf, out, "Q4_K_M", given, overwrite=True)
        return ((decoded(out, UP) - exact) ** 2 * matrix.importance(UP, exact.shape)).sum()

    assert error(imatrix) == error(matrix) < 0.8 * error(None)


def test_an_imatrix_of_another_model(wide_gguf, imatrix, tiny_llama, out):
    with pytest.raises(q7x2.Error, match=r"does not fit 'blk\.0\.attn_k\.weight'"):
        q7x2.convert(tiny_llama, out, "Q8_0", imatrix)
    deeper = q7x2.Imatrix.load(imatrix)
    deeper.add("blk.2.ffn_up.weight", np.ones((16, 256)))
    with pytest.raises(q7x2.Error, match=r"'blk\.2\.ffn_up\.weight', but the model has no"):
        q7x2.convert(wide_gguf, out, "Q8_0", deeper)
    assert not out.exists()


def test_formats_that_need_an_imatrix(wide_gguf, out):
    with pytest.raises(q7x2.ArgumentError, match=r"IQ2_XS, which needs an imatrix.*--imatrix"):
        q7x2.convert(wide_gguf, out, "IQ2_XS")
    with pytest.warns(UserWarning, match="needs an imatrix"):
        q7x2.convert(wide_gguf, out, "IQ2_XS", dry_run=True)
    partial = random_imatrix(wide_gguf, without=[UP])
    with pytest.raises(q7x2.ArgumentError, match=f"{UP}.*has no entry"):
        q7x2.convert(wide_gguf, out, "IQ2_XS", partial)
    with pytest.warns(UserWarning, match=f"no entry for 1 tensors, first '{UP}'"):
        q7x2.convert(wide_gguf, out, "Q4_K_M", partial, dry_run=True)
    assert not out.exists()


def test_an_unknown_architecture_keeps_its_keys_and_tensors(tmp_path, out):
    def setup(writer):
        writer.add_string("general.architecture", "novel")
        writer.add_uint32("novel.block_count", 1)
        writer.add_array("novel.attention.head_count", [8, 4])
        writer.add_int8("novel.small", -3)
        writer.add_float64("novel.exact", 0.1)

    weights = np.random.default_rng(0).normal(size=(4, 64)).astype(np.float32)
    kept = {"ids.weight": np.arange(64, dtype=np.int32).reshape(2, 32), "odd": np.ones(3)}
    source = reference_gguf(tmp_path / "in.gguf", {"blk.0.mix.weight": weights} | kept, setup=setup)
    q7x2.convert(source, out, "Q8_0")
    added = {"general.file_type", "general.quantization_version"}
    assert {key: v for key, v in keys_of(out).items() if key not in added} == keys_of(source)
    blocks = gguf.quantize(weights, gguf.GGMLQuantizationType.Q8_0).tobytes()
    assert tensors_of(out) == tensors_of(source) | {"blk.0.mix.weight": ("Q8_0", [64, 4], blocks)}


@pytest.mark.parametrize("recipe", ["Q8_0", "Q4_K", "Q6_K", "IQ4_XS"])
def test_degenerate_weights_and_importance(recipe, tmp_path, out):
    weights = np.array([0, 0.25, 1e-20, -1e-20], np.float32)[:, None].repeat(256, 1)
    imatrix = q7x2.Imatrix()
    imatrix.add(UP, np.zeros((16, 256)))
    q7x2.convert(reference_gguf(tmp_path / "in.gguf", {UP: weights}), out, recipe, imatrix)
    format, _, data = tensors_of(out)[UP]
    assert ggml.is_valid(np.frombuffer(data, np.uint8), format)
    np.testing.assert_allclose(decoded(out, UP), weights, atol=1e-3)


@pytest.mark.parametrize(
    ("name", "value", "recipe", "cause"),
    [
        (UP, np.nan, "Q8_0", "NaN"),
        (UP, -np.inf, "F32", "infinite"),
        ("output_norm.weight", np.nan, "Q8_0", "NaN"),
        (UP, 1e5, "F16", "magnitude"),
        (UP, 1e30, "Q8_0", "magnitude"),
    ],
)
def test_bad_weights_stop_and_are_named(name, value, recipe, cause, tmp_path, out):
    weights = np.ones((4, 32), np.float32)
    weights[3, 5] = value
    with pytest.raises(q7x2.Error, match=f"{name}.*{cause}"):
        q7x2.convert(reference_gguf(tmp_path / "in.gguf", {name: weights}), out, recipe)
    assert not list(out.parent.iterdir())


def test_fallbacks_are_announced_before_any_work(tiny_llama, out, monkeypatch):
    source, theirs = out.with_name("float.gguf"), out.with_name("theirs.gguf")
    q7x2.convert(tiny_llama, source, "F32")
    run_tool("llama-quantize", source, theirs, "Q4_K_M", 1)
    tensors = gguf.GGUFReader(theirs).tensors
    bits = 8 * sum(t.n_bytes for t in tensors) / sum(t.n_elements for t in tensors)

    monkeypatch.setattr(Tensor, "blocks", lambda tensor: 1 / 0)
    message = f"13 from Q4_K to Q5_0, 2 from Q6_K to Q8_0.* {bits:.2f} bits per weight"
    with pytest.warns(UserWarning, match=message), pytest.raises(ZeroDivisionError):
        q7x2.convert(tiny_llama, out, "Q4_K_M")
    with pytest.warns(UserWarning, match=message):
        result = q7x2.convert(tiny_llama, out, "Q4_K_M", dry_run=True)
    assert (result.formats, result.fallbacks[UP]) == (formats_of(theirs), "Q4_K")


def test_a_quantized_source(wide_gguf, out):
    source = out.with_name("theirs.gguf")
    run_tool("llama-quantize", wide_gguf, source, "Q4_K_M", 1)
    for recipe in ("Q4_K_M", "COPY"):
        q7x2.convert(source, out, recipe, overwrite=True)
        assert (tensors_of(out), keys_of(out)) == (tensors_of(source), keys_of(source))
    q7x2.convert(source, out, "F32", overwrite=True)
    np.testing.assert_allclose(decoded(out, UP), decoded(source, UP), atol=1e-7)

    with pytest.raises(q7x2.ArgumentError, match="--allow-requantize"):
        q7x2.convert(source, out, "Q8_0", overwrite=True)
    q7x2.convert(source, out, "Q6_K", overwrite=True, allow_requantize=True)
    assert formats_of(out)[UP] == "Q6_K"
    assert tensors_of(out)["output.weight"] == tensors_of(source)["output.weight"]


def test_a_tensor_with_no_gguf_form():
    values = np.linspace(-1, 1, 64, dtype=np.float32).reshape(2, 32)
    tensors = {UP: Tensor("Q8_0", values.shape, lambda: values, has_gain=True)}
    assert encoded_tensors(tensors, {UP: "F32"}, [])[UP].blocks().tobytes() == values.tobytes()
    with pytest.raises(q7x2.ArgumentError, match=r"not lossless.*--allow-requantize"):
        encoded_tensors(tensors, {UP: "Q8_0"}, [])
    notes = []
    assert encoded_tensors(tensors, {UP: "Q8_0"}, notes, allow_requantize=True)[UP].has_blocks
    assert "not lossless" in notes[0]


def test_an_imatrix_may_cover_what_the_conversion_leaves_out(wide_gguf, imatrix, out):
    q7x2.convert(wide_gguf, out, "Q4_0", imatrix)
    expected, wider = decoded(out, UP), q7x2.Imatrix.load(imatrix)
    for name in ("blk.2.nextn.eh_proj", "blk.2.ffn_up", "v.blk.0.attn_q", "mm.0"):
        wider.add(f"{name}.weight", np.ones((16, 256)))
    q7x2.convert(wide_gguf, out, "Q4_0", wider, overwrite=True)
    np.testing.assert_array_equal(decoded(out, UP), expected)


@pytest.mark.parametrize("pattern", ["attn_vv", "attn_norm"])
def test_a_pattern_that_matches_nothing_is_named(pattern, wide_gguf, out):
    types = {"attn_v": "Q8_0", pattern: "Q8_0"}
    with pytest.warns(UserWarning, match="matches no matrix") as heard:
        q7x2.convert(wide_gguf, out, "Q4_0", tensor_types=types, dry_run=True)
    assert [repr(pattern) in str(warning.message) for warning in heard] == [True]


def test_q2_0_is_what_llama_cpp_writes_and_runs(wide_gguf, out):
    llama_cpp = pytest.importorskip("llama_cpp", reason="llama.cpp comes with the `peer` extra")
    settings, theirs = llama_cpp.llama_model_quantize_default_params(), out.with_name("theirs.gguf")
    settings.ftype, settings.nthread = llama_cpp.LLAMA_FTYPE_MOSTLY_Q2_0, 1
    assert llama_cpp.llama_model_quantize(bytes(wide_gguf), bytes(theirs), settings) == 0
    result = q7x2.convert(wide_gguf, out, "Q2_0")
    with q7x2.open_checkpoint(out) as found, q7x2.open_checkpoint(theirs) as expected:
        assert result.formats == {name: tensor.format for name, tensor in expected.tensors.items()}
        assert found.metadata["general.file_type"] == expected.metadata["general.file_type"]
        assert found[UP].format == "Q2_0"
        np.testing.assert_array_equal(found[UP].to_bytes(), expected[UP].to_bytes())
    tokens = np.arange(5, 25)[None]
    logits = q7x2.forward(q7x2.load(out), tokens)
    assert relative_error(llama_cpp_logits(out, tokens), logits) < 5e-2


def test_a_pattern_that_matches_nothing_is_said_before_the_model_runs(wide, out, monkeypatch):
    monkeypatch.setattr("q7x2.conversion.calibrate.Calibration.costs", lambda *_: 1 / 0)
    with pytest.warns(UserWarning, match="matches no matrix"), pytest.raises(ZeroDivisionError):
        q7x2.convert(wide, out, size="9bpw", tensor_types={"atn_v": "Q8_0"})


def test_a_file_that_is_rounded_again_no_longer_claims_its_sources_imatrix(tiny_llama, tmp_path):
    q7x2.convert(tiny_llama, floats := tmp_path / "floats.gguf", "F32")
    q7x2.convert(floats, source := tmp_path / "source.gguf", "Q5_0", random_imatrix(floats))
    for recipe, has_keys in {"COPY": True, "F32": True, "Q4_0": False}.items():
        q7x2.convert(source, path := tmp_path / f"{recipe}.gguf", recipe, allow_requantize=True)
        assert ("quantize.imatrix.entries_count" in keys_of(path)) == has_keys
