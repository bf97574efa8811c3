import json
from pathlib import Path

import numpy as np
import pytest
import tokenizers
from huggingface_hub import snapshot_download
from tokenizers import Regex, normalizers, pre_tokenizers
from transformers import AutoTokenizer

import q7x2.tokenizer
from q7x2.errors import SourceError, UnsupportedError
from q7x2.tokenizer import stop_tokens_from_gguf
from tests.support.tokenizer import CHAT_TEMPLATE, write_tiny_tokenizer
from tests.support.vocabularies import (
    BYTE_LEVEL,
    KINDS,
    MARKS,
    LlamaCpp,
    edit,
    from_folder,
    from_gguf,
    save,
    stop_tokens_from_folder,
    texts,
    to_gguf,
    write_folder,
)

ROWS = 640
G = "tokenizer.ggml."
CHAT = [{"role": "user", "content": "Héllo <b>"}, {"role": "assistant", "content": " Hi\n\n0"}]


@pytest.mark.parametrize("kind", KINDS)
def test_llama_cpp_tokenizes_a_conversion_as_tokenizer_json_does(kind, tmp_path):
    original = save(kind, tmp_path)
    metadata = to_gguf(tmp_path, ROWS)
    if kind in BYTE_LEVEL:
        assert metadata[G + "pre"] == kind
    else:
        assert metadata[G + "model"] == ("gemma4" if kind == "gemma4" else "llama")
    llama = LlamaCpp(metadata, tmp_path)
    for text in texts():
        assert llama.encode(text) == original.encode(text).ids, text


@pytest.mark.parametrize("kind", KINDS)
def test_transformers_loads_a_written_folder(kind, tmp_path):
    original = save(kind, tmp_path, chat_template=CHAT_TEMPLATE)
    metadata = to_gguf(tmp_path, ROWS)
    write_folder(metadata, tmp_path / "out")
    written = AutoTokenizer.from_pretrained(tmp_path / "out")
    for text in texts():
        assert written.encode(text) == original.encode(text).ids, text
    assert (written.chat_template, written.eos_token_id) == (CHAT_TEMPLATE, 2)
    assert written.decode(written.encode("a 🙂"), skip_special_tokens=True) == "a 🙂"
    assert to_gguf(tmp_path / "out", ROWS)[G + "tokens"] == metadata[G + "tokens"]


@pytest.mark.parametrize(
    ("repository", "pre"),
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "smollm"),
        pytest.param(
            "ibm-granite/granite-3.1-1b-a400m-instruct", "gpt-2", marks=pytest.mark.granite
        ),
    ],
)
def test_real_models(repository, pre, tmp_path):
    folder = Path(snapshot_download(repository, allow_patterns=["*.json", "*.jinja"]))
    oracle = AutoTokenizer.from_pretrained(folder)
    metadata = to_gguf(folder, len(oracle))
    assert metadata[G + "pre"] == pre
    prompt = oracle.apply_chat_template(CHAT, add_generation_prompt=True, tokenize=False)
    ours = [from_folder(folder), from_gguf(metadata)]
    assert [tokenizer.render_chat(CHAT) for tokenizer in ours] == [prompt, prompt]
    original = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    for tokenizer in [*ours, LlamaCpp(metadata, tmp_path)]:
        for text in [prompt, *texts()]:
            assert tokenizer.encode(text) == original.encode(text).ids, text


@pytest.mark.parametrize("size", [260, 320, 1000])
def test_the_tiny_tokenizer_suits_llama_cpp(size, tmp_path):
    write_tiny_tokenizer(tmp_path, size)
    metadata = to_gguf(tmp_path, size)
    assert from_folder(tmp_path).vocab_size == size
    assert LlamaCpp(metadata, tmp_path).encode("the fox") == from_folder(tmp_path).encode("the fox")


def test_token_types_and_padding(tmp_path):
    original = save("llama2", tmp_path)
    original.add_tokens(["▁▁▁▁▁▁▁"])
    original.save(str(tmp_path / "tokenizer.json"))
    metadata = to_gguf(tmp_path, ROWS)
    types = dict(zip(metadata[G + "tokens"], metadata[G + "token_type"], strict=True))
    names = ["a", "<unk>", "<s>", "<|tool|>", "<think>", " " * 7, "[PAD639]", "<0x0A>"]
    assert [types[name] for name in names] == [1, 2, 3, 3, 4, 4, 5, 6]
    assert (metadata[G + "token_type"].dtype, metadata[G + "scores"].dtype) == (
        np.int32,
        np.float32,
    )
    with pytest.raises(SourceError, match="only 300 embedding rows"):
        to_gguf(tmp_path, 300)


@pytest.mark.parametrize(
    ("scheme", "prefix"), [("first", True), ("always", True), ("never", False)]
)
def test_metaspace(scheme, prefix, tmp_path):
    original = save("llama2", tmp_path)
    original.normalizer = None
    original.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    original.save(str(tmp_path / "tokenizer.json"))
    metadata = to_gguf(tmp_path, ROWS)
    assert metadata[G + "add_space_prefix"] is prefix
    assert from_gguf(metadata).encode("Hello  world") == original.encode("Hello  world").ids


@pytest.mark.parametrize(
    ("kind", "stage", "step", "cause"),
    [
        ("gpt-2", "pre_tokenizer", pre_tokenizers.ByteLevel(add_prefix_space=True), "prefix_space"),
        (
            "gpt-2",
            "pre_tokenizer",
            pre_tokenizers.Sequence(
                [
                    pre_tokenizers.Split(Regex("novel"), "isolated"),
                    pre_tokenizers.ByteLevel(add_prefix_space=False),
                ]
            ),
            "novel",
        ),
        ("gpt-2", "normalizer", normalizers.Lowercase(), "Lowercase"),
        ("llama2", "pre_tokenizer", pre_tokenizers.Digits(), "Digits"),
    ],
)
def test_what_gguf_cannot_express_is_refused(kind, stage, step, cause, tmp_path):
    original = save(kind, tmp_path)
    setattr(original, stage, step)
    original.save(str(tmp_path / "tokenizer.json"))
    with pytest.raises(UnsupportedError, match=cause):
        to_gguf(tmp_path, ROWS)


@pytest.mark.parametrize(
    ("name", "patterns"),
    [
        ("deepseek-coder", ["[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[一-龥ࠀ-一가-\ud7ff]+"]),
        ("viking", [r" ?[^(\s|[.,!?…。，、।۔،])]+"]),
    ],
)
def test_splitters_of_several_steps_are_recognised(name, patterns, tmp_path):
    original = save("gpt-2", tmp_path)
    cuts = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns]
    to_letters = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    digits = pre_tokenizers.Digits(individual_digits=True)
    original.pre_tokenizer = pre_tokenizers.Sequence([*cuts, digits, to_letters])
    original.save(str(tmp_path / "tokenizer.json"))
    metadata = to_gguf(tmp_path, ROWS)
    assert metadata[G + "pre"] == name
    llama = LlamaCpp(metadata, tmp_path)
    for text in texts():
        assert llama.encode(text) == original.encode(text).ids, text


def test_nfc_is_kept_with_a_warning(tmp_path):
    original = save("qwen2", tmp_path)
    original.normalizer = normalizers.NFC()
    original.save(str(tmp_path / "tokenizer.json"))
    with pytest.warns(UserWarning, match="NFC"):
        metadata = to_gguf(tmp_path, ROWS)
    assert from_gguf(metadata).encode(MARKS) == original.encode(MARKS).ids


@pytest.mark.filterwarnings("error")
def test_notes_are_appended_and_nothing_warns(tmp_path):
    save("llama-bpe", tmp_path, add_bos_token=False)
    notes = ["earlier"]
    q7x2.tokenizer.from_folder(tmp_path, notes)
    metadata = q7x2.tokenizer.to_gguf(tmp_path, ROWS, notes)
    del metadata[G + "pre"]
    q7x2.tokenizer.from_gguf(metadata, notes)
    q7x2.tokenizer.write_folder(metadata, tmp_path / "out", notes)
    causes = ["earlier", *["add_bos_token"] * 2, *["generic pre-tokenizer"] * 2]
    assert all(cause in note for cause, note in zip(causes, notes, strict=True))


def test_lists_of_eos_ids(tmp_path):
    edit(tmp_path / "config.json", eos_token_id=[7, 8])
    assert stop_tokens_from_folder(tmp_path) == ()
    save("gpt-2", tmp_path, eos_token={"content": "</s>"})
    assert stop_tokens_from_folder(tmp_path) == (2, 7, 8)
    assert LlamaCpp(to_gguf(tmp_path, ROWS), tmp_path).stop_tokens() == (2, 7, 8)

    edit(tmp_path / "generation_config.json", eos_token_id=9)
    with pytest.warns(UserWarning, match=r"will not stop at the tokens \[9\]"):
        assert stop_tokens_from_gguf(to_gguf(tmp_path, ROWS)) == (2, 7, 8, 9)
    edit(tmp_path / "generation_config.json", eos_token_id="9")
    with pytest.raises(SourceError, match="eos_token_id"):
        stop_tokens_from_folder(tmp_path)


@pytest.mark.parametrize("place", ["config", "json", "jinja"])
def test_named_templates_are_found_and_embedded(place, tmp_path):
    save("gpt-2", tmp_path)
    listed = [{"name": "default", "template": "plain"}, {"name": "tool_use", "template": "tools"}]
    if place == "config":
        edit(tmp_path / "tokenizer_config.json", chat_template=listed)
    elif place == "json":
        (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": listed}))
    else:
        (tmp_path / "chat_template.jinja").write_text("plain", encoding="utf-8-sig")
        (tmp_path / "additional_chat_templates").mkdir()
        (tmp_path / "additional_chat_templates/tool_use.jinja").write_text("tools")
    metadata = to_gguf(tmp_path, ROWS)
    assert metadata["tokenizer.chat_template"] == "plain"
    assert metadata["tokenizer.chat_template.tool_use"] == "tools"
    assert metadata["tokenizer.chat_templates"] == ["tool_use"]
    for tokenizer in (from_folder(tmp_path), from_gguf(metadata)):
        assert tokenizer.render_chat(CHAT) == "plain"
        assert tokenizer.render_chat(CHAT, tools=[{}]) == "tools"


def test_a_template_name_cannot_choose_a_path(tmp_path):
    save("gpt-2", tmp_path)
    metadata = to_gguf(tmp_path, ROWS) | {"tokenizer.chat_template.../../x": "text"}
    write_folder(metadata, tmp_path / "out")
    assert list(tmp_path.rglob("*.jinja")) == [
        tmp_path / "out/additional_chat_templates/______x.jinja"
    ]
