"""The encoders with rotary positions, against transformers, sentence-transformers and llama.cpp."""

import functools

import numpy as np
import pytest
import transformers
from safetensors.numpy import load_file

import q7x2
from q7x2.conversion.dequantize import write_folder
from tests.support.conversion import open_in_llama_cpp
from tests.support.encoders import (
    add_pooling,
    reference_scores,
    reference_states,
    write_encoder,
    write_reranker,
)
from tests.support.families import assert_same_model, rewritten
from tests.support.marks import slow_but_for
from tests.support.numeric import relative_error
from tests.support.rebalancing import randomly_rebalanced

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:q7x2")
# The first spans two tiles. The second's padding lies further from it than a window reaches.
TEXTS = ["the quick brown fox jumps. " * 6, "why?"]
QUERY, DOCUMENTS = "who?", ["ann did", "it is rain."]
_IDS = dict.fromkeys(("bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"))
CASES = {
    "modernbert": _IDS | {"num_hidden_layers": 4, "local_attention": 16},
    "nomic_bert": {},
    "gemma3_text": {
        "use_bidirectional_attention": True,
        "sliding_window": 16,
        "layer_types": ["sliding_attention", "full_attention"],
        "num_key_value_heads": 1,
        "head_dim": 32,
        "query_pre_attn_scalar": 32,
    },
}


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    def write(name):
        folder = write_encoder(tmp_path_factory.mktemp(name), name, **CASES[name])
        return add_pooling(folder, "mean_tokens", "Normalize")

    return functools.cache(write)


def converted(folder, tmp_path, **options):
    return q7x2.convert(folder, tmp_path / "model.gguf", "F32", **options).files[0]


def opened(source):
    return q7x2.load(source, dtype="float32"), q7x2.load_tokenizer(source)


def states_error(source, expected):
    model, tokenizer = opened(source)
    rows = [tokenizer.encode(text) for text in TEXTS]
    tokens = np.array([np.pad(row, (0, len(rows[0]) - len(row))) for row in rows])
    states = q7x2.forward(model, tokens, lengths=list(map(len, rows)))
    errors = [relative_error(a[: len(b)], b) for a, b in zip(states, expected, strict=True)]
    return np.max(errors)


@pytest.mark.parametrize("name", slow_but_for(["modernbert"], CASES))
def test_states_match_transformers(name, folder_of, tmp_path):
    expected, path = reference_states(folder_of(name), TEXTS), converted(folder_of(name), tmp_path)
    for source in (folder_of(name), path, randomly_rebalanced(path, tmp_path / "other.gguf")):
        assert states_error(source, expected) < 1e-4


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        *((name, {}) for name in CASES),
        ("modernbert", {"hidden_activation": "silu", "global_attn_every_n_layers": 2}),
        ("gemma3_text", {"query_pre_attn_scalar": 12, "sliding_window": 15}),
    ],
)
def test_llama_cpp_runs_our_file(name, changes, tmp_path):
    folder = write_encoder(tmp_path / "folder", name, **CASES[name] | changes)
    with open_in_llama_cpp(
        converted(folder, tmp_path), 160, embedding=True, pooling_type=0
    ) as peer:
        for text, expected in zip(TEXTS, reference_states(folder, TEXTS), strict=True):
            assert relative_error(np.float32(peer.embed(text)), expected) < 1e-2


@pytest.mark.parametrize("name", CASES)
def test_a_gguf_becomes_the_folder_that_it_came_from(name, folder_of, tmp_path):
    write_folder(converted(folder := folder_of(name), tmp_path), tmp_path / "back", "float32")
    ours, theirs = (load_file(each / "model.safetensors") for each in (tmp_path / "back", folder))
    assert ours.keys() == theirs.keys()
    found, expected = (reference_states(each, TEXTS)[0] for each in (tmp_path / "back", folder))
    assert relative_error(found, expected) < 1e-4


def test_a_dump_holds_one_pass(folder_of, tmp_path):
    model, tokenizer = opened(folder := folder_of("nomic_bert"))
    ids = tokenizer.encode(QUERY)
    (path,) = q7x2.dump(model, ids, tmp_path / "a", taps="blk.1.output", quiet=True)
    (expected,) = reference_states(folder, [QUERY])
    assert relative_error(np.fromfile(path, np.float32), expected.ravel()) < 1e-4
    with pytest.raises(q7x2.ArgumentError, match="no cache"):
        q7x2.dump(model, ids, tmp_path / "b", steps=1)


@pytest.mark.parametrize("mode", slow_but_for([], ["cls", "mean"]))
def test_modernbert_reranks(mode, tmp_path):
    biases = ("attention_bias", "mlp_bias", "norm_bias", "classifier_bias") * (mode == "cls")
    settings = CASES["modernbert"] | dict.fromkeys(biases, True) | {"classifier_pooling": mode}
    folder = write_reranker(tmp_path / "folder", "modernbert", **settings)
    expected = reference_scores(folder, QUERY, DOCUMENTS)
    path = converted(folder, tmp_path, q7x2_only=bool(biases))
    assert_same_model(path, folder)
    assert relative_error(q7x2.rerank(*opened(path), QUERY, DOCUMENTS), expected) < 1e-4
    write_folder(path, tmp_path / "back", "float32")
    assert relative_error(reference_scores(tmp_path / "back", QUERY, DOCUMENTS), expected) < 1e-4


@pytest.mark.parametrize("mode", ["cls", "mean"])
def test_llama_cpp_scores_with_modernberts_head(mode, tmp_path):
    settings = CASES["modernbert"] | {"classifier_pooling": mode, "num_labels": 3}
    folder = write_reranker(tmp_path / "folder", "modernbert", **settings)
    with open_in_llama_cpp(converted(folder, tmp_path), embedding=True) as peer:
        scores = np.float32(peer.embed(QUERY)[:3])
    assert relative_error(scores, reference_scores(folder, QUERY, [None])[0]) < 1e-2


def test_modernbert_as_published_has_a_head_for_masked_tokens(tmp_path):
    kind = transformers.AutoModelForMaskedLM
    folder = write_encoder(tmp_path / "folder", "modernbert", kind, **CASES["modernbert"])
    older = {"global_rope_theta": 1.6e5, "local_rope_theta": 1e4, "global_attn_every_n_layers": 3}
    older |= {"rope_parameters": None, "layer_types": None}
    assert_same_model(rewritten(folder, tmp_path / "older", lambda config: config | older), folder)
    skipped = {"decoder.bias", "head.dense.weight", "head.norm.weight"}
    assert set(q7x2.describe(folder).skipped) == skipped


def test_nomic_in_its_makers_spelling(folder_of, tmp_path):
    def published(config):
        sizes = {"n_embd": 64, "n_inner": 96, "n_layer": 2, "n_head": 2, "n_positions": 8192}
        kept = {key: config[key] for key in ("model_type", "vocab_size", "type_vocab_size")}
        return kept | sizes | {"max_trained_positions": 160, "activation_function": "swiglu"}

    folder = rewritten(folder_of("nomic_bert"), tmp_path, published)
    assert_same_model(folder, folder_of("nomic_bert"))
    assert "encoder.layers.1.mlp.fc11.weight" in q7x2.open_checkpoint(folder).tensors
    rewritten(folder, folder, lambda config: config | {"moe_every_n_layers": 2})
    with pytest.raises(q7x2.UnsupportedError, match="moe_every_n_layers"):
        q7x2.load(folder)


@pytest.mark.slow
def test_embedding_gemma_with_its_dense_modules(tmp_path):
    library = pytest.importorskip("sentence_transformers")
    modules = pytest.importorskip("sentence_transformers.sentence_transformer.modules")
    base = write_encoder(tmp_path / "base", "gemma3_text", **CASES["gemma3_text"])
    body = library.SentenceTransformer(str(base), device="cpu")
    dense = [modules.Dense(*sizes, False, None) for sizes in ((64, 128), (128, 64))]
    model = library.SentenceTransformer(modules=[*body, *dense, modules.Normalize()], device="cpu")
    model.save(str(folder := tmp_path / "folder"))
    expected, path = model.encode(TEXTS), converted(folder, tmp_path)
    for source in (folder, path):
        assert relative_error(q7x2.embed_texts(*opened(source), TEXTS), expected) < 1e-4

    write_folder(path, back := tmp_path / "back", "float32")
    found = library.SentenceTransformer(str(back), device="cpu").encode(TEXTS)
    assert relative_error(found, expected) < 1e-4
    with open_in_llama_cpp(path, 160, embedding=True) as peer:
        assert relative_error(np.float32(peer.embed(TEXTS, normalize=True)), expected) < 1e-2
