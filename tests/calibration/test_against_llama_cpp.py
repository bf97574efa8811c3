"""llama-imatrix, llama-quantize and llama-perplexity on the same float files."""

import json
import shutil

import numpy as np
import pytest

import q7x2
from q7x2.cli import main
from tests.support.calibration import (
    CTX,
    EXACT_ATTENTION,
    llama_perplexity,
    read_with_gguf,
    run_llama,
    run_on_text,
)
from tests.support.families import write_case


def as_f32(source, folder):
    q7x2.convert(source, folder / "f32.gguf", quant="F32")
    return folder / "f32.gguf"


@pytest.fixture(scope="module")
def routed_file(tiny_routed, tmp_path_factory):
    return as_f32(tiny_routed, tmp_path_factory.mktemp("routed-f32"))


@pytest.fixture(scope="module")
def hybrid_file(tmp_path_factory):
    """A delta rule, gated attention, and routed experts beside a gated shared one."""
    folder = tmp_path_factory.mktemp("hybrid")
    return as_f32(write_case(folder / "model", "qwen3_next"), folder)


@pytest.fixture
def mamba_file(tmp_path):
    return as_f32(write_case(tmp_path / "model", "granite4"), tmp_path)


@pytest.fixture
def nemotron_file(tmp_path):
    return as_f32(write_case(tmp_path / "model", "nemotron_moe"), tmp_path)


@pytest.fixture
def convolution_file(tmp_path):
    return as_f32(write_case(tmp_path / "model", "lfm2"), tmp_path)


@pytest.fixture(scope="module")
def latent_file(tmp_path_factory):
    """Latent attention, with a matrix for each head."""
    folder = tmp_path_factory.mktemp("latent")
    return as_f32(write_case(folder / "model", "deepseek_v3"), folder)


@pytest.fixture(scope="module")
def smol_file(smol, tmp_path_factory):
    yield (path := as_f32(smol, tmp_path_factory.mktemp("smol-f32")))
    path.unlink()


@pytest.fixture(scope="module")
def bos_file(tiny_llama, tmp_path_factory):
    """A dense model with its own head, whose tokenizer adds BOS."""
    from tokenizers import Tokenizer, processors

    folder = shutil.copytree(tiny_llama, tmp_path_factory.mktemp("bos") / "model")
    backend = Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.post_processor = processors.TemplateProcessing(
        single="<|endoftext|> $A", special_tokens=[("<|endoftext|>", 0)]
    )
    backend.save(str(folder / "tokenizer.json"))
    path = as_f32(folder, folder.parent)
    assert q7x2.load_tokenizer(path).add_bos
    return path


@pytest.fixture
def here(prose, monkeypatch):
    """llama-imatrix records the text's path as it is given."""
    monkeypatch.chdir(prose.parent)
    return prose.name


def run_q7x2(command, model, text, *arguments):
    sizes = ("--ctx", CTX, "--chunks", 2)
    assert main(list(map(str, (command, model, "-f", text, *sizes, *arguments)))) == 0


@pytest.mark.parametrize(
    ("model", "flags", "llama_flags"),
    [
        pytest.param("smol_file", (), (), marks=pytest.mark.slow),
        ("routed_file", (), EXACT_ATTENTION),
        ("hybrid_file", (), EXACT_ATTENTION),
        pytest.param("mamba_file", (), EXACT_ATTENTION, marks=pytest.mark.slow),
        pytest.param("nemotron_file", (), EXACT_ATTENTION, marks=pytest.mark.slow),
        pytest.param("convolution_file", (), EXACT_ATTENTION, marks=pytest.mark.slow),
        pytest.param("latent_file", (), EXACT_ATTENTION, marks=pytest.mark.slow),
        ("bos_file", ("--process-output",), ()),
    ],
)
def test_imatrix_matches(model, flags, llama_flags, request, here, tmp_path):
    model, ours, theirs = request.getfixturevalue(model), tmp_path / "a.gguf", tmp_path / "b.gguf"
    run_on_text("llama-imatrix", model, here, "-o", theirs, *flags, *llama_flags)
    run_q7x2("imatrix", model, here, "-o", ours, *flags)

    (keys, tensors), (expected_keys, expected) = read_with_gguf(ours), read_with_gguf(theirs)
    *keys, weights, tokens = (key for key in keys if key[0] != "GGUF.kv_count")
    assert keys == [key for key in expected_keys if key[0] != "GGUF.kv_count"]
    assert (weights[0], tokens[0]) == ("q7x2.imatrix.model", "q7x2.imatrix.tokens")
    assert list(tensors) == list(expected)
    assert ("output.weight.counts" in tensors) == bool(flags)
    print(
        "largest difference",
        max(np.abs(tensors[name] / expected[name] - 1).max() for name in expected),
    )
    for name, values in expected.items():
        tolerance = 0 if name.endswith(".counts") else 0.01
        np.testing.assert_allclose(tensors[name], values, tolerance, err_msg=name, strict=True)


@pytest.mark.slow
def test_perplexity_matches(smol_file, prose, capsys):
    expected = llama_perplexity(smol_file, prose)
    run_q7x2("eval", smol_file, prose, "--json")
    found = json.loads(capsys.readouterr().out)
    assert (found["perplexity"], found["perplexity_error"]) == pytest.approx(expected, rel=0.005)


def test_both_of_their_formats_are_read_by_content(routed_file, prose, tmp_path):
    new, old = tmp_path / "new.dat", tmp_path / "old.gguf"
    run_on_text("llama-imatrix", routed_file, prose, "-o", new, "--output-format", "gguf")
    run_on_text("llama-imatrix", routed_file, prose, "-o", old, "--output-format", "dat")
    assert new.read_bytes()[:4] == b"GGUF" != old.read_bytes()[:4]

    model, tensors = q7x2.load(routed_file), read_with_gguf(new)[1]
    first, second = q7x2.Imatrix.load(new), q7x2.Imatrix.load(old)
    for imatrix in (first, second):
        assert (imatrix.chunk_count, imatrix.datasets) == (2, (str(prose),))
    for imatrix in (first, second, first.merge(second), second.merge(first)):
        assert len(imatrix) == len(tensors) // 2 == 16
        for name in imatrix:
            expected = tensors[f"{name}.in_sum2"] / tensors[f"{name}.counts"]
            found = imatrix.importance(name, model.tensor(name).shape)
            np.testing.assert_allclose(found, expected, rtol=1e-5, strict=True)


def test_llama_quantize_uses_ours(routed_file, chunks, tmp_path):
    def quantized(*flags):
        run_llama("llama-quantize", *flags, routed_file, tmp_path / "out.gguf", "Q4_0", 1)
        return read_with_gguf(tmp_path / "out.gguf")

    imatrix = q7x2.collect_imatrix(q7x2.load(routed_file), chunks)  # with no dataset's name
    imatrix.save(tmp_path / "imatrix.gguf")
    keys, weighted = quantized("--imatrix", tmp_path / "imatrix.gguf")
    values = {name: value for name, _, value in keys}
    assert values["quantize.imatrix.entries_count"] == 16
    assert values["quantize.imatrix.chunks_count"] == 4
    _, plain = quantized()
    changed = {name for name in plain if not np.array_equal(plain[name], weighted[name])}
    assert changed == {name for name in imatrix if "ffn_gate_inp" not in name}
