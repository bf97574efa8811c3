"""Files with `prism.hadamard.*` keys, against the plain file that they were made from."""

from functools import cache

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

import q7x2
from q7x2.cli import main
from q7x2.inference.evaluation import evaluate_all
from q7x2.inference.load import open_streamed
from tests.support.conversion import TOKENS, keys_of, random_imatrix, tensors_of
from tests.support.families import write_case
from tests.support.ggml import llama_cpp_logits
from tests.support.marks import slow_but_for
from tests.support.numeric import relative_error
from tests.support.rewriting import rewritten_gguf
from tests.support.rotations import EMBEDDING, KEY, rotate

CASES = {
    "tied": ("qwen3", {"tie_word_embeddings": True}),
    "hybrid with experts": ("qwen35_moe", {}),
    "no signs": ("qwen3_next", {}),
    "llama": ("llama3", {"tie_word_embeddings": False}),
}


@pytest.fixture(scope="module")
def files_of(tmp_path_factory):
    """Gives a case's plain file and its rotated one."""

    @cache
    def files_of(case):
        folder, (name, changes) = tmp_path_factory.mktemp("rotated"), CASES[case]
        q7x2.convert(write_case(folder, name, **changes), plain := folder / "plain.gguf", "F32")
        has_signs = case != "no signs"
        return plain, rewritten_gguf(plain, folder / "m.gguf", lambda *x: rotate(*x, has_signs))

    return files_of


@pytest.fixture(scope="module")
def plain(files_of):
    return files_of("tied")[0]


@pytest.fixture(scope="module")
def rotated(files_of):
    return files_of("tied")[1]


def logits(source):
    return q7x2.forward(source if isinstance(source, q7x2.Model) else q7x2.load(source), TOKENS)


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-4)


def random_adapter(model):
    random, adapter = np.random.default_rng(1), q7x2.Lora.init(model, 2, ["attn_v", "ffn_down"])
    return jax.tree.map(lambda leaf: 0.1 * random.standard_normal(leaf.shape, "f4"), adapter)


@pytest.mark.parametrize("case", slow_but_for(["tied"], list(CASES)[:2]))
def test_it_gives_the_plain_files_logits_resident_and_streamed(case, files_of):
    plain, rotated = files_of(case)
    assert_close(logits(rotated), logits(plain))
    chunks = np.random.default_rng(0).integers(320, size=(2, 16))
    (result,) = evaluate_all([open_streamed(rotated)], chunks, open_streamed(plain))
    assert abs(result.kl_divergence) < 1e-6


@pytest.mark.parametrize("case", CASES)
def test_llama_cpp_agrees_and_dequantize_undoes_it(case, files_of, tmp_path):
    found = {}
    for path in files_of(case):
        file, folder = tmp_path / f"{path.stem}.safetensors", tmp_path / path.stem
        for output in ([str(file)], [str(folder), "--hf"]):
            assert main(["dequantize", str(path), "--dtype", "float32", "-o", *output]) == 0
        found[path] = load_file(file) | load_file(folder / "model.safetensors")
    jax.tree.map(assert_close, *found.values())
    assert_close(*(llama_cpp_logits(path, TOKENS) for path in found))


def test_converting_keeps_the_keys_and_rounds_the_stored_rows(plain, rotated, tmp_path):
    q7x2.convert(rotated, copy := tmp_path / "copy.gguf", "COPY")
    q7x2.convert(rotated, packed := tmp_path / "packed.gguf", "Q8_0")
    assert tensors_of(copy) == tensors_of(rotated)
    own = {key: value for key, value in keys_of(rotated).items() if key.startswith(KEY)}
    assert all(keys_of(path)[key] == own[key] for path in (copy, packed) for key in own)
    assert "blocks of 32" in q7x2.describe(packed, check=True).rotation
    np.testing.assert_array_equal(logits(packed), logits(q7x2.load(rotated, "Q8_0")))
    assert relative_error(logits(packed), logits(plain)) < 0.05


def test_a_models_tensors_are_the_plain_ones_and_stay_packed(plain, rotated):
    name = "blk.0.ffn_down.weight"
    w, expected = q7x2.load(rotated).tensor(name), np.asarray(q7x2.load(plain).tensor(name))
    assert_close(q7x2.dequantize(w), expected)
    assert_close(q7x2.embed(w, [3]), expected[[3]])
    gradient = jax.grad(lambda x: q7x2.linear(x, w).sum())(np.ones(96, np.float32))
    assert_close(gradient, expected.sum(0))
    with pytest.raises(q7x2.UnsupportedError, match="no exact GGUF bytes"):
        w.to_bytes()


def test_edits_are_saved_in_the_basis_of_their_file(plain, rotated, tmp_path):
    models, name = [q7x2.load(plain), q7x2.load(rotated)], "blk.0.ffn_down.weight"
    q7x2.save(models[1], same := tmp_path / "same.gguf")
    assert tensors_of(same) == tensors_of(rotated)
    for number, model in enumerate(models):  # each gets a matrix that is stored in the other's way
        new = models[1 - number].tensor("blk.1.ffn_down.weight")
        q7x2.save(model.replace({name: new}), tmp_path / f"{number}.gguf")
    assert not any(key.startswith(KEY) for key in keys_of(tmp_path / "0.gguf"))
    expected = logits(models[0].replace({name: models[0].tensor("blk.1.ffn_down.weight")}))
    assert_close(logits(tmp_path / "0.gguf"), expected)
    assert_close(logits(tmp_path / "1.gguf"), expected)


@pytest.mark.slow
def test_an_adapter_of_the_plain_model_fits(plain, rotated, tmp_path):
    adapter, packed = random_adapter(q7x2.load(plain)), q7x2.load(rotated, "Q8_0")
    adapter.save(file := tmp_path / "adapter.gguf")
    expected = logits(adapter.apply(q7x2.load(plain)))
    assert_close(logits(adapter.apply(q7x2.load(rotated))), expected)
    q7x2.convert(rotated, merged := tmp_path / "merged.gguf", "F32", lora=file)
    assert_close(logits(merged), expected)
    result = q7x2.save(adapter.merge(packed, requantize=True), saved := tmp_path / "saved.gguf")
    assert result.formats["blk.0.ffn_down.weight"] == "Q8_0"
    assert relative_error(logits(saved), expected) < 0.05 < relative_error(logits(packed), expected)


def test_jobs_that_would_spoil_the_file_are_refused(plain, rotated, tmp_path, capsys):
    out, factors = tmp_path / "out.gguf", {EMBEDDING: (np.ones((1, 64)), np.ones((320, 1)))}
    q7x2.Lora(factors, 1.0, "qwen3").save(untying := tmp_path / "adapter.gguf")
    for source, options in [
        (rotated, {"calibrate": "self"}),
        (rotated, {"rebalance": True}),
        (rotated, {"size": "1MB"}),
        (rotated, {"imatrix": random_imatrix(plain)}),
        (rotated, {"lora": untying}),
        (plain, {"override_kv": {KEY + "version": 1}}),
    ]:
        with pytest.raises(q7x2.Error, match=KEY):
            q7x2.convert(source, out, **options)
    with pytest.raises(q7x2.UnsupportedError, match=KEY):
        q7x2.collect_imatrix(q7x2.load(rotated), TOKENS)
    assert main(["imatrix", str(rotated), "-f", "self", "-o", str(out)]) == 1
    assert KEY in capsys.readouterr().err
    assert not out.exists()


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("version", 3, "version = 3"),
        ("version", 1, "version 2 and"),
        ("transform", "paley", "transform = 'paley'"),
        ("axis", "output", "axis = 'output'"),
        ("sign_mode", "seeded", "sign_mode = 'seeded'"),
        ("block_size", 24, "no power of two"),
        ("block_size", 64, "does not divide"),
        ("sign_values", np.int32([1, -1]), "sign_values"),
        ("weight_names", ["output_norm.weight"], "'output_norm.weight' in"),
        ("weight_names", ["blk.7.attn_q.weight"], "no matrix 'blk.7"),
    ],
)
def test_unknown_or_wrong_keys_are_refused_by_name(key, value, message, rotated, tmp_path):
    path = rewritten_gguf(rotated, tmp_path / "m.gguf", lambda x, _: x.update({KEY + key: value}))
    with pytest.raises(q7x2.Error, match=message):
        q7x2.load(path)
    assert not q7x2.describe(path).ready
