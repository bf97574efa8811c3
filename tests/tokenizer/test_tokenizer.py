import json

import numpy as np
import pytest
import tokenizers

from q7x2.errors import ArgumentError, SourceError, UnsupportedError
from q7x2.tokenizer import stop_tokens_from_gguf
from q7x2.tokenizer.splitters import SPLITTERS
from tests.support.vocabularies import (
    KINDS,
    MARKS,
    TEXTS,
    LlamaCpp,
    edit,
    from_folder,
    from_gguf,
    save,
    texts,
    to_gguf,
)

ROWS = 640
G = "tokenizer.ggml."


def converted(kind, folder):
    save(kind, folder)
    return to_gguf(folder, ROWS)


@pytest.fixture(params=["folder", "gguf"])
def load(request, tmp_path):
    def load(kind):
        metadata = converted(kind, tmp_path)
        edit(tmp_path / "config.json", text_config={"vocab_size": ROWS})
        return from_folder(tmp_path) if request.param == "folder" else from_gguf(metadata)

    return load


@pytest.mark.parametrize("kind", KINDS)
def test_ids_equal_tokenizer_json(kind, load, tmp_path):
    tokenizer, oracle = load(kind), save(kind, tmp_path)
    for text in [*texts(), MARKS]:
        assert tokenizer.encode(text) == oracle.encode(text).ids, text
    assert tokenizer.add_bos == (oracle.encode("").ids == [1])


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        *((kind, {}) for kind in KINDS),
        *(("gpt-2", {G + "pre": name}) for name in ["default", "refact", "dbrx", "glm4", "olmo"]),
        ("llama2", {G + "scores": [-1000.0] * ROWS}),
        ("llama2", {G + "scores": [float(i % 3) for i in range(ROWS)]}),
        ("llama2", {G + "add_bos_token": False, G + "add_eos_token": True}),
        ("gemma4", {G + "add_bos_token": False}),
    ],
)
def test_ids_equal_llama_cpp(kind, changes, tmp_path):
    metadata = converted(kind, tmp_path) | changes
    tokenizer, oracle = from_gguf(metadata), LlamaCpp(metadata, tmp_path)
    for text in texts():
        for flag in (True, False):
            ids = tokenizer.encode(text, add_special=flag, parse_special=flag)
            assert ids == oracle.encode(text, flag, flag), text


@pytest.mark.parametrize("name", {splitter: name for name, splitter in SPLITTERS.items()}.values())
def test_each_splitter_cuts_as_llama_cpp_does(name, tmp_path):
    metadata = converted("gpt-2", tmp_path) | {G + "pre": name}
    tokenizer, oracle = from_gguf(metadata), LlamaCpp(metadata, tmp_path)
    # Unlike Kimi's own pattern, llama.cpp's does not cut before a capital.
    for text in map(str.lower, texts()) if name == "kimi-k2" else texts():
        assert tokenizer.encode(text) == oracle.encode(text), text


def test_phi3_drops_space_after_added_tokens_as_llama_cpp_does(tmp_path):
    metadata = converted("llama2", tmp_path) | {"general.name": "Phi-3 mini"}
    metadata[G + "tokens"][-1], metadata[G + "token_type"][-1] = "<|endoftext|>", 3
    text = "<|tool|>\n Hello<s> world</s>  one"
    assert from_gguf(metadata).encode(text) == LlamaCpp(metadata, tmp_path).encode(text)


def test_missing_pre_warns_and_splits_as_llama_cpp_does(tmp_path):
    metadata = converted("gpt-2", tmp_path)
    del metadata[G + "pre"]
    with pytest.warns(UserWarning, match="generic pre-tokenizer"):
        tokenizer = from_gguf(metadata)
    assert tokenizer.encode(TEXTS[5]) == LlamaCpp(metadata, tmp_path).encode(TEXTS[5])


@pytest.mark.parametrize(
    "names",
    [
        ["<|im_end|>", "<|end|>", "<fim_pad>", "<reponame>", "<|im_start|>"],
        ["<|end|>", "<|call|>", "<|return|>"],
        ["<eos>", "<turn|>", "<|tool_response>"],
    ],
)
def test_stop_tokens_equal_llama_cpp(names, tmp_path):
    metadata = converted("gpt-2", tmp_path) | {G + "eos_token_id": 1}
    metadata[G + "tokens"][-len(names) :] = names
    assert stop_tokens_from_gguf(metadata) == LlamaCpp(metadata, tmp_path).stop_tokens()
    assert stop_tokens_from_gguf({}) == ()


@pytest.mark.parametrize("kind", ["qwen2", "llama2", "gemma4"])
def test_text_survives_decoding_whole_and_streamed(kind, load):
    tokenizer = load(kind)
    for text in TEXTS[:-1]:
        ids = tokenizer.encode(text, add_special=False)
        assert tokenizer.decode(np.array(ids, np.int32)) == text
        assert "".join(tokenizer.decode_stream(iter(ids))) == text
        assert tokenizer.decode([1, *ids, 2, ROWS - 1], skip_special=True) == text


@pytest.mark.parametrize("kind", ["qwen2", "gemma3"])
def test_a_character_streams_whole_and_on_time(kind, load):
    tokenizer = load(kind)
    ids = tokenizer.encode("𝄞a", add_special=False)
    source = iter(ids)
    assert len(ids) == 5
    assert next(tokenizer.decode_stream(source)) == "𝄞"
    assert list(source) == ids[4:]
    assert list(tokenizer.decode_stream(ids[:2])) == ["\ufffd"]


def test_special_tokens(load):
    tokenizer = load("qwen2")
    (think,) = tokenizer.encode("<think>")
    assert tokenizer.encode("</s><think>") == [2, think]
    assert tokenizer.encode("<think>", parse_special=False) == [think]
    assert 2 not in tokenizer.encode("</s>", parse_special=False)
    assert tokenizer.decode([2, think]) == "</s><think>"
    assert tokenizer.decode([2, think], skip_special=True) == "<think>"
    assert repr(tokenizer) == "Tokenizer(vocab_size=640, bos_id=1, eos_id=2)"


def test_bad_arguments(load):
    tokenizer = load("qwen2")
    for ids in ([ROWS], [-1], [1.0], np.zeros((1, 2), int), 3, "text"):
        with pytest.raises(ArgumentError, match="Token id"):
            tokenizer.decode(ids)
    with pytest.raises(ArgumentError, match="surrogate at index 1"):
        tokenizer.encode("a\ud800")
    with pytest.raises(ArgumentError, match="not bytes"):
        tokenizer.encode(b"a")


def test_tokens_that_are_empty_or_not_utf8(tmp_path):
    metadata = converted("gpt-2", tmp_path)
    metadata[G + "tokens"][-4:] = ["", "", "\udcc3", "\udca9"]
    metadata[G + "token_type"][-4:] = 1
    assert from_gguf(metadata).decode(range(ROWS - 4, ROWS)) == "é"


@pytest.mark.parametrize(
    ("key", "value", "error", "cause"),
    [
        ("model", "none", SourceError, "no tokenizer"),
        ("model", "rwkv", UnsupportedError, "rwkv"),
        ("pre", "novel", UnsupportedError, "novel"),
        ("tokens", [1, 2], SourceError, "array of str"),
        ("tokens", ["a", "b", "a"], SourceError, "duplicate: 'a'"),
        ("token_type", [1], SourceError, "1 entries for 640"),
        ("scores", [float("nan")] * ROWS, SourceError, "NaN"),
        ("merges", ["ab"], SourceError, "merge 'ab'"),
        ("merges", ["q q"], SourceError, "merge 'q q'"),
        ("bos_token_id", "1", SourceError, "bos_token_id"),
    ],
)
def test_bad_metadata(key, value, error, cause, tmp_path):
    with pytest.raises(error, match=cause):
        from_gguf(converted("gpt-2", tmp_path) | {G + key: value})


def test_bad_folders(tmp_path):
    with pytest.raises(SourceError, match=r"has no tokenizer\.json"):
        from_folder(tmp_path)
    bad_merge = {"model": {"type": "BPE", "vocab": {"a": 0}, "merges": ["a a"]}}
    for text in ("{", "{}", json.dumps(bad_merge)):
        (tmp_path / "tokenizer.json").write_text(text)
        with pytest.raises(SourceError, match=r"tokenizer\.json"):
            from_folder(tmp_path)


def test_folder_in_utf16_with_leftover_truncation(tmp_path):
    oracle = save("qwen2", tmp_path)
    expected = oracle.encode(TEXTS[7]).ids
    oracle.enable_truncation(4)
    (tmp_path / "tokenizer.json").write_text(oracle.to_str(), encoding="utf-16")
    assert from_folder(tmp_path).encode(TEXTS[7]) == expected


def test_folder_with_a_word_level_tokenizer(tmp_path):
    oracle = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "up": 1, "down": 2}, "?"))
    oracle.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    oracle.save(str(tmp_path / "tokenizer.json"))
    tokenizer = from_folder(tmp_path)
    assert tokenizer.encode("down up") == [2, 1]
    assert tokenizer.decode([2, 1]) == "down up"
    with pytest.raises(UnsupportedError, match="WordLevel"):
        to_gguf(tmp_path, 3)
