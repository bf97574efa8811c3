import dataclasses
import json
import shutil

import jax
import numpy as np
import pytest
import safetensors.numpy

import q7x2
from q7x2.cli import main
from q7x2.inference.evaluation import check_same_tokens
from tests.support.calibration import CTX, write_prose
from tests.support.tiny import reference_logits

TOKENS = np.random.default_rng(0).integers(320, size=(2, 600))


@pytest.fixture(scope="module")
def noisy(tiny_llama, tmp_path_factory):
    folder = shutil.copytree(tiny_llama, tmp_path_factory.mktemp("noisy") / "model")
    random = np.random.default_rng(1)
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    for name, values in tensors.items():
        tensors[name] = values * random.normal(1, 0.1, values.shape).astype(np.float32)
    safetensors.numpy.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def expected_figures(folder, reference, rows):
    def logs(source):
        parts = [reference_logits(source, [row])[0, len(row) // 2 : -1] for row in rows]
        logits = np.concatenate(parts).astype(np.float64)
        return logits - np.log(np.exp(logits).sum(-1, keepdims=True))

    q, p = logs(folder), logs(reference)
    targets = np.concatenate([row[len(row) // 2 + 1 :] for row in rows])
    ours, theirs = (-log[np.arange(len(targets)), targets] for log in (q, p))
    divergence = (np.exp(p) * (p - q)).sum(-1)
    figures = {"chunks": len(rows), "tokens": len(targets), "kl_divergence_max": divergence.max()}
    figures["kl_divergence_median"] = np.median(divergence)
    figures["kl_divergence_p99"] = np.quantile(divergence, 0.99)
    for name, values in {
        "perplexity": ours,
        "reference_perplexity": theirs,
        "perplexity_ratio": ours - theirs,
        "kl_divergence": divergence,
        "top_agreement": p.argmax(-1) == q.argmax(-1),
    }.items():
        mean, error = values.mean(), values.std(ddof=1) / len(values) ** 0.5
        if "perplexity" in name:
            mean, error = np.exp(mean), np.exp(mean) * error
        figures |= {name: mean, f"{name}_error": error}
    return figures


def test_figures_match_transformers(noisy, tiny_llama):
    rows = [TOKENS[0], TOKENS[1, :41], TOKENS[1, :3]]  # the first takes two blocks of positions
    found = dataclasses.asdict(q7x2.evaluate(q7x2.load(noisy), rows, q7x2.load(tiny_llama)))
    expected = expected_figures(noisy, tiny_llama, rows)
    assert {k: x for k, x in found.items() if x is not None} == pytest.approx(expected, rel=1e-4)
    assert 0.1 < found["top_agreement"] < 0.9


def test_a_model_equals_itself(tiny_llama):
    model = q7x2.load(tiny_llama)
    result = q7x2.evaluate(model, TOKENS, model)
    assert (result.kl_divergence, result.top_agreement, result.perplexity_ratio) == (0, 1, 1)


def test_refusals(tiny_llama):
    model = q7x2.load(tiny_llama)
    wider = dataclasses.replace(model, spec=dataclasses.replace(model.spec, vocab_size=321))
    with pytest.raises(q7x2.ArgumentError, match="321 tokens, not 320"):
        q7x2.evaluate(model, TOKENS, wider)
    with pytest.raises(q7x2.ArgumentError, match="needs 3 tokens"):
        q7x2.evaluate(model, [[1, 2]])
    with pytest.raises(q7x2.CapacityError, match="context of 1024"):
        q7x2.evaluate(model, TOKENS.reshape(1, -1))

    def spoil(path, leaf):
        return leaf * np.nan if "output_norm" in jax.tree_util.keystr(path) else leaf

    with pytest.raises(q7x2.ArgumentError, match="reference's logits are NaN"):
        q7x2.evaluate(model, TOKENS, jax.tree.map_with_path(spoil, model))


def test_a_folder_with_a_token_past_its_embedding_matches_its_gguf(tiny_llama, tmp_path):
    folder = shutil.copytree(tiny_llama, tmp_path / "model")
    (folder / "added_tokens.json").write_text('{"<image>": 320}')
    with pytest.warns(UserWarning, match="left out: '<image>'"):
        q7x2.convert(folder, path := tmp_path / "model.gguf", "F32")
    tokenizers = q7x2.load_tokenizer(folder), q7x2.load_tokenizer(path)
    check_same_tokens(*tokenizers, TOKENS)
    with pytest.raises(q7x2.ArgumentError, match="320 tokens, not 321"):
        check_same_tokens(*tokenizers, np.array([[320]]))


def test_the_command(noisy, tiny_llama, tmp_path, capsys):
    prose = write_prose(tmp_path)
    arguments = ["eval", str(noisy), "-f", str(prose), "--ctx", str(CTX), "--chunks", "1"]
    chunks = q7x2.text_chunks(q7x2.load_tokenizer(noisy), prose, CTX, 1)
    expected = expected_figures(noisy, tiny_llama, chunks)
    assert main([*arguments, "--reference", str(tiny_llama), "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == pytest.approx(expected, rel=1e-4)
    assert main([*arguments, "--reference", str(tiny_llama)]) == 0
    shown = capsys.readouterr().out
    assert f"{expected['top_agreement']:.2%} +/- " in shown
    assert f"scored in 1 chunk of {CTX}" in shown

    swapped = shutil.copytree(tiny_llama, tmp_path / "swapped")
    spec = json.loads((swapped / "tokenizer.json").read_text())
    ids = spec["model"]["vocab"]
    ids["a"], ids["z"] = ids["z"], ids["a"]
    (swapped / "tokenizer.json").write_text(json.dumps(spec))
    assert main([*arguments, "--reference", str(swapped)]) == 1
    assert "is 'z', not 'a'" in capsys.readouterr().err
