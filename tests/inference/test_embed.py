import json
import shutil
import warnings

import numpy as np
import pytest

import q7x2
from q7x2.cli import main
from q7x2.conversion.dequantize import write_folder
from q7x2.inference.embed import batches_by_length
from tests.support.calibration import PROSE
from tests.support.conversion import open_in_llama_cpp, tensors_of
from tests.support.encoders import (
    add_pooling,
    reference_scores,
    reference_states,
    write_encoder,
    write_reranker,
)
from tests.support.families import assert_same_model, rewritten
from tests.support.tiny import write_tiny_model

# All of a test's texts pad to one shape, since each shape is compiled.
TEXTS = ["a cat", "", "the dog naps, too.", "why?"]
QUERY, DOCUMENTS = "who?", ["ann did", "it is rain."]


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    folder = write_encoder(tmp_path_factory.mktemp("embedder"), "bert")
    return add_pooling(folder, "mean_tokens", "Normalize")


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    return write_reranker(tmp_path_factory.mktemp("reranker"), "bert")


def opened(source):
    return q7x2.load(source), q7x2.load_tokenizer(source)


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def means(folder, texts, **options):
    return np.array([states.mean(0) for states in reference_states(folder, texts, **options)])


def converted(folder, path, *expected_warnings, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        q7x2.convert(folder, path, "F32", **options)
    for text, warning in zip(expected_warnings, caught, strict=True):
        assert text in str(warning.message)
    return path


def assert_close(found, expected, tolerance=1e-4):
    assert (found.dtype, found.shape) == (np.float32, expected.shape)
    assert np.abs(found - expected).max() <= tolerance * np.abs(expected).max()


def test_an_embedder_matches_transformers_from_its_folder_and_its_gguf(embedder, tmp_path):
    expected, path = unit(means(embedder, TEXTS)), converted(embedder, tmp_path / "a.gguf")
    for source in (embedder, path):
        assert_close(q7x2.embed_texts(*opened(source), TEXTS), expected)
    with open_in_llama_cpp(path, embedding=True) as peer:
        assert_close(np.float32(peer.embed(TEXTS, normalize=True)), expected, 1e-2)

    write_folder(path, tmp_path / "again", "float32")
    assert_same_model(tmp_path / "again", embedder)
    assert_close(unit(means(tmp_path / "again", TEXTS)), expected)


def test_a_reranker_keeps_its_pooler_and_token_types(reranker, tmp_path):
    expected = reference_scores(reranker, QUERY, DOCUMENTS)
    path = converted(reranker, tmp_path / "a.gguf", "first token type")
    for source in (reranker, path):
        assert_close(q7x2.rerank(*opened(source), QUERY, DOCUMENTS), expected)
    write_folder(path, tmp_path / "again", "float32")
    assert_close(reference_scores(tmp_path / "again", QUERY, DOCUMENTS), expected)

    # With one text, every token has the first type, so llama.cpp's score is the model's.
    with open_in_llama_cpp(path, embedding=True) as peer:
        score = np.float32(peer.embed(QUERY)[:1])
    assert_close(score, reference_scores(reranker, QUERY, [None]), 1e-2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("xlm-roberta", {"type_vocab_size": 1}),
        ("gte", {"type_vocab_size": 0, "num_labels": 3}),
    ],
)
def test_other_rerankers(model_type, settings, tmp_path):
    folder = write_reranker(tmp_path / "model", model_type, **settings)
    expected = reference_scores(folder, QUERY, DOCUMENTS)
    path = converted(folder, tmp_path / "a.gguf", q7x2_only=model_type == "gte")
    for source in (folder, path):
        assert_close(q7x2.rerank(*opened(source), QUERY, DOCUMENTS), expected)
    write_folder(path, tmp_path / "again", "float32")
    assert_close(reference_scores(tmp_path / "again", QUERY, DOCUMENTS), expected)


def test_gte_in_its_published_spelling(tmp_path):
    """gte-multilingual-reranker-base's settings. transformers knows its `ntk` only as these."""
    rope = {"rope_type": "linear", "rope_theta": 160000.0, "factor": 8 ** (2 / 32)}
    folder = write_reranker(tmp_path / "gte", "gte", rope_parameters=rope)
    published = {
        "model_type": "new",
        "architectures": ["NewForSequenceClassification"],
        "layer_norm_type": "layer_norm",
        "logn_attention_scale": False,
        "pack_qkv": True,
        "position_embedding_type": "rope",
        "rope_parameters": None,
        "rope_scaling": {"factor": 8.0, "type": "ntk"},
        "rope_theta": 20000,
    }
    new = rewritten(
        folder,
        tmp_path / "new",
        lambda config: config | published,
        lambda tensors: {name.replace("gte.", "new."): each for name, each in tensors.items()},
    )
    expected = reference_scores(folder, QUERY, DOCUMENTS)
    assert_close(q7x2.rerank(*opened(new), QUERY, DOCUMENTS), expected)


@pytest.mark.slow
def test_a_decoder_embeds_by_its_last_token(tmp_path):
    """As Qwen3-Embedding-8B, it is saved without a prefix or a head, though it is not tied."""
    folder = write_tiny_model(tmp_path / "model", "qwen3", tie_word_embeddings=False)
    rewritten(
        add_pooling(folder, "lasttoken", "Normalize"),
        folder,
        tensors=lambda old: {
            n.removeprefix("model."): t for n, t in old.items() if "head" not in n
        },
    )
    texts = ["a cat", "the dog"]
    expected = unit(np.array([states[-1] for states in reference_states(folder, texts)]))
    path = converted(folder, tmp_path / "a.gguf")
    for source in (folder, path):
        assert_close(q7x2.embed_texts(*opened(source), texts), expected)
    with open_in_llama_cpp(path, embedding=True) as peer:
        assert_close(np.float32(peer.embed(texts, normalize=True)), expected, 1e-2)
    # As in sentence-transformers, a text without tokens gives zeros.
    assert_close(q7x2.embed_texts(*opened(folder), ["", texts[1]]), expected * [[0], [1]])


def test_forward_gives_states_and_taps_for_padded_rows_of_several_tiles(embedder):
    model, tokenizer = opened(embedder)
    texts = ["word " * 36, "a few"]
    rows = [tokenizer.encode(text) for text in texts]
    tokens = np.array([row + [7] * (len(rows[0]) - len(row)) for row in rows])
    run = q7x2.tap(q7x2.forward, "blk.1.output")
    states, taps = run(model, tokens, lengths=list(map(len, rows)))
    for found, expected in zip(states, reference_states(embedder, texts), strict=True):
        assert_close(found[: len(expected)], expected)
    np.testing.assert_array_equal(taps["blk.1.output"], states)


def test_older_names_and_other_tasks_heads(embedder, tmp_path):
    """bert-base-uncased has TensorFlow's names and its training heads, and no pooling files."""

    def published(tensors):
        named = {
            "bert." + name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): t
            for name, t in tensors.items()
        }
        others = ("bert.embeddings.position_ids", "cls.predictions.bias", "classifier.bias")
        return named | dict.fromkeys(others, np.ones(3))

    folder = rewritten(embedder, tmp_path / "model", tensors=published)
    assert_same_model(folder, embedder)
    (folder / "modules.json").unlink()
    path = converted(folder, tmp_path / "a.gguf", "'classifier', 'cls'", "turn off the normalizing")
    assert q7x2.load(path).spec.pooling == q7x2.Pooling(mode="mean", normalize=False)


def test_sentence_transformers_settings_are_used(embedder, tmp_path):
    folder = shutil.copytree(embedder, tmp_path / "model")
    files = {
        "1_Pooling/config.json": {"pooling_mode": "cls"},
        "sentence_bert_config.json": {"max_seq_length": 12},
        "config_sentence_transformers.json": {"prompts": {"q": "q, "}, "default_prompt_name": "q"},
    }
    for name, value in files.items():
        (folder / name).write_text(json.dumps(value))
    prompted = [f"q, {text}" for text in TEXTS]
    states = reference_states(folder, prompted, truncation=True, max_length=12)
    with pytest.warns(UserWarning, match="limit of 12 tokens: 1 of 4, the first at index 2"):
        found = q7x2.embed_texts(*opened(converted(folder, tmp_path / "a.gguf", "prompt")), TEXTS)
    assert_close(found, unit(np.array([each[0] for each in states])))


@pytest.mark.parametrize(
    ("mode", "further", "named"),
    [
        ("max_tokens", [], "pooling by max_tokens"),
        ("cls_token", ["Dense"], "weights of 2_Dense in safetensors"),
        ("cls_token", ["LayerNorm"], "Pooling then LayerNorm"),
    ],
)
def test_a_pooling_that_q7x2_lacks_gives_no_vectors(mode, further, named, embedder, tmp_path):
    folder = add_pooling(shutil.copytree(embedder, tmp_path / "model"), mode, *further)
    with pytest.raises(q7x2.UnsupportedError, match=named):
        q7x2.embed_texts(*opened(folder), TEXTS)
    assert named in q7x2.describe(folder).unsupported[0]
    with pytest.raises(q7x2.UnsupportedError, match=f"{named}.*--q7x2-only"):
        q7x2.convert(folder, tmp_path / "a.gguf", "F32")
    with pytest.raises(q7x2.UnsupportedError, match=named):
        write_folder(folder, tmp_path / "again", "float32")


def test_wrong_uses_are_named(embedder, reranker):
    (model, tokenizer), (scorer, _) = opened(embedder), opened(reranker)
    assert q7x2.embed_texts(model, tokenizer, []).shape == (0, 64)
    assert q7x2.rerank(scorer, tokenizer, QUERY, []).shape == (0,)
    for call, message in [
        (lambda: q7x2.embed_texts(model, tokenizer, "a cat"), "list of strings"),
        (lambda: q7x2.embed_texts(model, tokenizer, ["a", None]), r"texts\[1\]"),
        (lambda: q7x2.embed_texts(scorer, tokenizer, TEXTS), "Use rerank"),
        (lambda: q7x2.rerank(model, tokenizer, QUERY, DOCUMENTS), "no classifier"),
        (lambda: q7x2.generate(model, [[0, 5]]), "is an encoder"),
        (lambda: q7x2.evaluate(model, [[0, 5, 6, 2]]), "is an encoder"),
        (lambda: q7x2.init_cache(model), "no cache"),
        (lambda: q7x2.forward(model, [[0, 5]], token_types=[[0, 2]]), "Token type"),
    ]:
        with pytest.raises(q7x2.ArgumentError, match=message):
            call()


def test_generate_refuses_an_encoder_before_it_loads_or_says_more(embedder, monkeypatch, capsys):
    monkeypatch.setattr(q7x2, "load", None)
    assert main(["generate", str(embedder), "-p", "a cat"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "is an encoder" in line


def test_the_report_gives_the_layout_and_what_is_missing(reranker, tmp_path):
    lost = "bert.pooler.dense.weight"
    folder = rewritten(
        reranker, tmp_path, tensors=lambda old: {n: old[n] for n in old.keys() - {lost}}
    )
    report = q7x2.describe(folder)
    assert (report.ready, report.missing) == (False, ["pooler.dense.weight"])
    assert report.pooling == "first token, then pooler with tanh, then one score"
    assert "bidirectional" in report.attention[0]
    assert report.feed_forward == ["dense exact GELU of width 96"]
    assert "2 token types" in str(report)


def test_the_commands(embedder, reranker, tmp_path, capsys):
    """A blank line gets a vector too, so that rows and lines stay aligned."""
    (tmp_path / "texts.txt").write_bytes(f"\r\n{TEXTS[2]}\r\n{TEXTS[3]}\r\n".encode("utf-8-sig"))
    file = ["-f", str(tmp_path / "texts.txt"), "--json"]
    assert main(["embed", str(embedder), "-p", TEXTS[0], *file]) == 0
    assert_close(np.float32(json.loads(capsys.readouterr().out)), unit(means(embedder, TEXTS)))
    documents = [part for document in DOCUMENTS for part in ("-p", document)]
    assert main(["rerank", str(reranker), "--query", QUERY, *documents, "--json"]) == 0
    found = np.float32(json.loads(capsys.readouterr().out))
    assert_close(found, reference_scores(reranker, QUERY, DOCUMENTS))
    assert main(["embed", str(embedder)]) == 1
    assert "no text" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*fall back")
def test_an_encoder_gives_an_imatrix_and_calibrates(embedder, tmp_path):
    text, imatrix = tmp_path / "text.txt", tmp_path / "imatrix.gguf"
    text.write_text(PROSE * 2, encoding="utf-8")
    flags = ["-f", str(text), "--ctx", "32", "--chunks", "2", "-o", str(imatrix)]
    assert main(["imatrix", str(embedder), *flags]) == 0
    plain = q7x2.convert(embedder, tmp_path / "plain.gguf", "Q4_0", imatrix)
    matrices = {name for name, format in plain.formats.items() if format.startswith("Q4")}
    assert set(q7x2.Imatrix.load(imatrix)) == matrices

    better = q7x2.convert(embedder, tmp_path / "better.gguf", "Q4_0", calibrate=text, chunks=8)
    assert tensors_of(better.files[0]).keys() == plain.formats.keys()
    texts = [PROSE[start : start + 24] for start in range(0, 480, 24)]
    expected = unit(means(embedder, texts))
    worse_error, error = (
        1 - (q7x2.embed_texts(*opened(result.files[0]), texts) * expected).sum(-1).mean()
        for result in (plain, better)
    )
    assert error < 0.7 * worse_error
    assert (better.kl_divergence, better.output_error) == (None, pytest.approx(error, rel=0.6))


@pytest.mark.parametrize("dry_run", [False, True])
def test_an_encoder_is_refused_its_own_text(embedder, tmp_path, dry_run):
    with pytest.raises(q7x2.ArgumentError, match="cannot write its own"):
        q7x2.convert(embedder, tmp_path / "own.gguf", "Q4_0", calibrate="self", dry_run=dry_run)


def test_batches_hold_every_text_once_within_their_budget():
    lengths = np.random.default_rng(0).integers(1, 100, 300).tolist()
    batches = list(batches_by_length(lengths, 256, 100))
    assert sorted(np.concatenate([indices for indices, _ in batches])) == list(range(300))
    for indices, (rows, length) in batches:
        assert len(indices) <= rows <= 256 // length
        assert max(lengths[i] for i in indices) <= length <= 100
    assert sum(rows * length for _, (rows, length) in batches) < 1.25 * sum(lengths)
