"""What a release offered and wrote keeps working. Never edit a folder of fixtures: add one."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import q7x2
from q7x2.cli import main

FIXTURES = Path(__file__).parent / "fixtures"
TOKENS = np.array([[5, 80, 261, 33]])


@pytest.fixture
def stored(tmp_path):
    """Files that the first release wrote, for a one-layer model of random numbers."""
    return shutil.copytree(FIXTURES / "release-1", tmp_path / "stored")


def last_logits(model):
    return q7x2.forward(model, TOKENS)[0, -1, :3]


def test_a_model_and_its_adapter(stored):
    model = q7x2.load(stored / "model.gguf", dtype="float32")
    adapted = q7x2.Lora.load(stored / "adapter.gguf").apply(model)
    np.testing.assert_allclose(last_logits(model), [-1.91915, 0.52327, 0.76134], atol=1e-4)
    np.testing.assert_allclose(last_logits(adapted), [-1.91676, 0.46957, 0.68366], atol=1e-4)
    ids = q7x2.load_tokenizer(stored / "model.gguf").encode("the café")
    assert ids == [261, 223, 69, 67, 72, 130, 105]


def test_a_models_spec(stored):
    spec = q7x2.load(stored / "model.gguf").spec
    assert spec.attentions == [spec.layers[0].mixer]
    assert spec.ropes == {q7x2.Rope(16, adjacent=True)}


def test_an_imatrix(stored):
    imatrix = q7x2.Imatrix.load(stored / "imatrix.gguf")
    assert (imatrix.datasets, imatrix.chunk_count, len(imatrix)) == (("sample.txt",), 1, 7)
    importance = imatrix.importance("blk.0.ffn_down.weight", (32, 32))
    np.testing.assert_allclose(importance[:3], [0.0220767, 0.8806453, 0.0126867], rtol=1e-5)


def test_a_plan(stored):
    result = q7x2.convert(stored / "model.gguf", stored / "new.gguf", plan=stored / "plan.json")
    assert result.formats["token_embd.weight"] == "Q8_0"
    assert result.formats["blk.0.ffn_up.weight"] == "Q4_0"


def test_a_dump(stored):
    model = q7x2.load(stored / "model.gguf", dtype="float32")
    q7x2.dump(model, TOKENS[0].tolist(), stored / "new", taps="blk.0.output", steps=0)
    comparison = q7x2.diff(stored / "dump", stored / "new")
    assert comparison.first is None
    assert "blk.0.output" in json.dumps(comparison.to_dict())


def test_a_batch_knows_its_own_files_and_keeps_its_manifest(stored):
    def jobs():
        (job,) = json.loads((stored / "jobs.manifest.json").read_text())["jobs"]
        return {key: job[key] for key in job.keys() - {"seconds", "q7x2_version"}}

    before = jobs()
    assert main(["batch", str(stored / "jobs.toml")]) == 0
    assert before.items() <= jobs().items()


def test_a_batch_skips_what_the_first_release_made(stored):
    # Git keeps no times. This is the fingerprint that release wrote for a source of this time.
    fingerprint = "3c17be2d9a4ddaa04e2a3b65d306ca924d9f6d26197f80caa2cc0ba666b45e29"
    os.utime(stored / "model.gguf", (0, 1_000_000_000))
    record = stored / "made/.q7x2/model-COPY.gguf.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"fingerprint": fingerprint}))
    before = (made := stored / "made/model-COPY.gguf").stat()
    assert main(["batch", str(stored / "jobs.toml")]) == 0
    os.utime(stored / "model.gguf")  # from now on, only the content counts
    assert main(["batch", str(stored / "jobs.toml")]) == 0
    assert made.stat().st_ctime_ns == before.st_ctime_ns


def test_a_plan_with_its_version_in_quotes_says_so(stored):
    plan = json.loads((path := stored / "plan.json").read_text())
    path.write_text(json.dumps(plan | {"format_version": "1"}))
    with pytest.raises(q7x2.SourceError, match="\"format_version\": 1, a whole number, not '1'"):
        q7x2.convert(stored / "model.gguf", stored / "new.gguf", plan=path)


@pytest.fixture
def second(tmp_path):
    """Files that the second release wrote. The tests' values are what it read from them."""
    return shutil.copytree(FIXTURES / "release-2", tmp_path / "second")


def load(path):
    return q7x2.load(path, dtype="float32")


def own_keys(path):
    with q7x2.open_checkpoint(path) as checkpoint:
        return {key: x for key, x in checkpoint.metadata.items() if key.startswith("q7x2.")}


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, atol=1e-4)


@pytest.mark.parametrize(
    ("prefix", "name", "plain", "adapted"),
    [
        ("", "model", [-2.41138, 0.62084, 0.24178], [-2.70277, 0.85303, 0.56466]),
        ("rebalanced-", "rebalanced", [-2.6507, 0.83971, 0.62576], [-1.75038, 0.73944, 0.50122]),
    ],
    ids=["plain", "rebalanced"],
)
def test_later_models_and_their_adapters(second, prefix, name, plain, adapted):
    model = load(second / f"{name}.gguf")
    assert_close(last_logits(model), plain)
    assert_close(
        last_logits(q7x2.Lora.load(second / f"{prefix}adapter.gguf").apply(model)), adapted
    )


def test_tokens_that_swallow_white_space(second):
    ids = q7x2.load_tokenizer(second / "model.gguf").encode("a <|im_start|> a <|im_end|> a")
    assert ids == [67, 1, 223, 67, 223, 2, 67]


def test_a_copy_keeps_the_keys_of_origin_and_calibration(second):
    q7x2.convert(second / "rebalanced.gguf", second / "new.gguf", "COPY")
    assert own_keys(second / "new.gguf") == {
        "q7x2.source.commit": "a" * 40,
        "q7x2.adapter.commit": "b" * 40,
        "q7x2.tokenizer.lstrip_ids": [1],
        "q7x2.tokenizer.rstrip_ids": [2],
        "q7x2.quantize.version": "0.1.0",
        "q7x2.quantize.texts": ["sample.txt"],
        "q7x2.quantize.seed": 0,
        "q7x2.quantize.tokens": 512,
        "q7x2.rebalanced": "18350b137bc12e65",
    }


def test_rebalanced_files_fit_only_one_another(second):
    def requantize(imatrix):
        options = {"pure": True, "allow_requantize": True, "dry_run": True}
        q7x2.convert(second / "rebalanced.gguf", None, "Q4_0", second / imatrix, **options)

    requantize("rebalanced-imatrix.gguf")
    with pytest.raises(q7x2.ArgumentError, match="converted with --rebalance"):
        requantize("imatrix.gguf")
    with pytest.raises(q7x2.ArgumentError, match="converted with --rebalance"):
        q7x2.Lora.load(second / "adapter.gguf").apply(load(second / "rebalanced.gguf"))
    with pytest.raises(q7x2.ArgumentError, match="made for a rebalanced model"):
        q7x2.Lora.load(second / "rebalanced-adapter.gguf").apply(load(second / "model.gguf"))
    model, tokenizer = load(second / "smolvlm"), q7x2.load_tokenizer(second / "smolvlm")
    tower = q7x2.load_tower(second / "made/mmproj-smolvlm-Q4_0.gguf")
    with pytest.raises(q7x2.ArgumentError, match="made for a rebalanced model"):
        q7x2.image_prompt(model, tower, tokenizer, "the", [second / "image.png"])


@pytest.mark.parametrize(
    ("name", "dataset", "count", "layer", "expected"),
    [
        ("imatrix", "sample.txt", 7, "blk.0", [0.4950907, 0.0805057, 2.2793393]),
        ("rebalanced-imatrix", "sample.txt", 7, "blk.0", [0.7507998, 0.1159098, 1.1520034]),
        ("image-imatrix", "image.png", 6, "v.blk.0", [0.1240674, 1.8169316, 0.3072349]),
    ],
    ids=["plain", "rebalanced", "image"],
)
def test_later_imatrices(second, name, dataset, count, layer, expected):
    imatrix = q7x2.Imatrix.load(second / f"{name}.gguf")
    assert (imatrix.datasets, imatrix.chunk_count, len(imatrix)) == ((dataset,), 1, count)
    importance = imatrix.importance(f"{layer}.ffn_down.weight", (32, 32))
    np.testing.assert_allclose(importance[:3], expected, rtol=1e-5)


def test_an_imatrix_knows_its_weights_and_text(second, monkeypatch, capsys):
    def resume(*more):
        sizes = ["--ctx", "16", "--chunks", "2", "--dtype", "float32"]
        files = ["model.gguf", "-f", "sample.txt", "-o", "imatrix.gguf"]
        return main(["imatrix", *files, *sizes, "--resume", *more])

    monkeypatch.chdir(second)
    assert resume("--lora", "adapter.gguf") == 1
    assert "other weights" in capsys.readouterr().err
    text = (sample := second / "sample.txt").read_bytes()
    sample.write_bytes(b"Once. " + text)
    assert resume() == 1
    sample.write_bytes(text)
    assert resume() == 0
    assert q7x2.Imatrix.load("imatrix.gguf").chunk_count == 2


def test_an_embedder(second):
    model, tokenizer = load(path := second / "embedder.gguf"), q7x2.load_tokenizer(path)
    pooling = q7x2.Pooling(mode="first", max_length=12, prompt="q. ", lowercase=True)
    assert model.spec.pooling == pooling
    assert tokenizer.encode("a A a語b [MASK]") == [0, 5, 3, 3, 4, 2]
    with pytest.warns(UserWarning, match="limit of 12 tokens"):
        vectors = q7x2.embed_texts(model, tokenizer, ["A Cat", "a text that is too long"])
    assert_close(vectors[:, :3], [[-1.36225, 0.0231, -0.84693], [-1.44703, -0.1067, -1.42418]])


def test_an_embedder_whose_pooling_was_unsupported(second):
    model, tokenizer = load(path := second / "unsupported-pooling.gguf"), q7x2.load_tokenizer(path)
    with pytest.raises(q7x2.UnsupportedError, match="a Dense module"):
        q7x2.embed_texts(model, tokenizer, ["a"])


def test_a_reranker(second):
    model, tokenizer = load(path := second / "reranker.gguf"), q7x2.load_tokenizer(path)
    assert_close(q7x2.rerank(model, tokenizer, "cat?", ["a cat", "dogs"]), [-0.66853, -0.66103])


@pytest.mark.parametrize(
    ("name", "length", "expected"),
    [
        ("qwen35.gguf", 24, [-0.11307, 0.07694, -0.80048]),
        ("gemma4.gguf", 71, [-0.57329, 1.49785, 2.12348]),
        ("made/smolvlm-Q4_0.gguf", 18, [0.86892, -1.1858, 0.28483]),
    ],
    ids=["qwen35", "gemma4", "smolvlm"],
)
def test_a_model_and_its_mmproj(second, name, length, expected):
    model, tokenizer = load(path := second / name), q7x2.load_tokenizer(path)
    tower = q7x2.load_tower(path.with_name(f"mmproj-{path.name}"), dtype="float32")
    prompt = q7x2.image_prompt(model, tower, tokenizer, "the", [second / "image.png"])
    assert len(prompt.tokens) == length
    assert_close(q7x2.forward(model, **prompt.arguments())[0, -1, :3], expected)


def test_a_draft_layer_is_kept_but_not_run(second):
    assert len(load(second / "qwen35.gguf").spec.layers) == 2
    result = q7x2.convert(second / "qwen35.gguf", second / "new.gguf", "COPY")
    assert result.formats["blk.2.nextn.eh_proj.weight"] == "Q4_0"


def test_a_plan_that_a_size_chose(second):
    plan = second / "plan.json"
    result = q7x2.convert(second / "model.gguf", plan=plan, allow_requantize=True, dry_run=True)
    assert json.loads(plan.read_text())["formats"].items() <= result.formats.items()


def test_a_dump_with_a_decode_step(second):
    model = load(second / "model.gguf")
    q7x2.dump(model, TOKENS[0].tolist(), second / "new", taps="blk.0.output", steps=1)
    comparison = q7x2.diff(second / "dump", second / "new")
    assert comparison.first is None
    assert len(comparison.taps) == 2


@pytest.mark.parametrize("jobs", ["jobs.toml", "planned.toml"])
def test_a_batch_skips_what_the_second_release_made(second, jobs):
    def made():
        return {file.name: file.stat().st_ctime_ns for file in second.glob("made/*.gguf")}

    before, manifest = made(), json.loads((path := second / "jobs.manifest.json").read_text())
    assert main(["batch", str(second / jobs)]) == 0
    assert made() == before
    card = (second / "made/README.md").read_text(encoding="utf-8")
    assert ("(recommended) | imatrix |" in card) == (jobs == "jobs.toml")  # it is the batch's own
    for old, new in zip(manifest["jobs"], json.loads(path.read_text())["jobs"], strict=True):
        assert old.items() <= new.items()
