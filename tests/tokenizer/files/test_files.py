"""Folders whose tokenizer is more than its tokenizer.json, or that have none."""

import base64
import io
import json
from itertools import pairwise

import pytest
import sentencepiece
from tokenizers import AddedToken
from transformers import AutoTokenizer
from transformers.integrations.mistral.tokenizer import MistralConverter

from q7x2.errors import SourceError, UnsupportedError
from q7x2.tokenizer.spelling import byte_level_bytes
from tests.support.vocabularies import (
    PATTERNS,
    TEXTS,
    LlamaCpp,
    edit,
    from_folder,
    from_gguf,
    save,
    spec_of,
    stop_tokens_from_folder,
    texts,
    to_gguf,
)

ROWS = 700
G = "tokenizer.ggml."
PLAIN = {"tokenizer_class": "PreTrainedTokenizerFast"}
WITHOUT_TOKENS = [text for text in texts() if "<" not in text]
pytestmark = pytest.mark.filterwarnings("error::UserWarning:q7x2")


def all_three(folder):
    """q7x2 on the folder, and q7x2 and llama.cpp on its conversion."""
    metadata = to_gguf(folder, ROWS)
    return from_folder(folder), from_gguf(metadata), LlamaCpp(metadata, folder)


@pytest.mark.parametrize("place", ["decoder", "added_tokens", "list", "role", "map"])
def test_tokens_that_only_the_settings_add(place, tmp_path):
    first = save("qwen2", tmp_path, **PLAIN).get_vocab_size()
    config = tmp_path / "tokenizer_config.json"
    if place == "decoder":
        edit(config, added_tokens_decoder={first: {"content": "<new>", "normalized": False}})
    elif place == "added_tokens":
        edit(tmp_path / "added_tokens.json", **{"<new>": first})
    elif place == "list":
        edit(config, additional_special_tokens=["<new>"])
    else:
        edit(config if place == "role" else tmp_path / "special_tokens_map.json", pad_token="<new>")
    oracle, text = AutoTokenizer.from_pretrained(tmp_path), "Hello<new> world"
    ids = oracle.encode(text)
    assert first in ids
    tokenizers = all_three(tmp_path)
    assert [tokenizer.encode(text) for tokenizer in tokenizers] == [ids] * 3
    for tokenizer in tokenizers[:2]:
        assert tokenizer.decode(ids, skip_special=True) == oracle.decode(ids, True)


def test_a_token_that_the_settings_describe_anew(tmp_path):
    think = save("qwen2", tmp_path).token_to_id("<think>")
    described = {think: {"content": "<think>", "special": True, "normalized": False}}
    save("qwen2", tmp_path, added_tokens_decoder=described, **PLAIN)
    assert AutoTokenizer.from_pretrained(tmp_path).decode([think], True) == ""
    assert from_folder(tmp_path).decode([think], skip_special=True) == ""
    assert to_gguf(tmp_path, ROWS)[G + "token_type"][think] == 3


def test_a_listed_id_that_does_not_fit_is_named(tmp_path):
    save("qwen2", tmp_path, added_tokens_decoder={690: {"content": "<new>"}}, **PLAIN)
    with pytest.warns(UserWarning, match="'<new>' with the id 690"):
        found = from_folder(tmp_path).encode("<new>")
    assert found == AutoTokenizer.from_pretrained(tmp_path).encode("<new>")


def test_an_access_token_is_no_token(tmp_path):
    save("qwen2", tmp_path, use_auth_token="hf_secret")
    assert "hf_secret" not in to_gguf(tmp_path, ROWS)[G + "tokens"]


def test_added_tokens_that_swallow_spaces(tmp_path):
    original = save("qwen2", tmp_path)
    original.add_special_tokens([AddedToken("<l>", lstrip=True), AddedToken("<r>", rstrip=True)])
    original.save(str(tmp_path / "tokenizer.json"))
    with pytest.warns(UserWarning, match="swallow the white space"):
        tokenizer = from_gguf(to_gguf(tmp_path, ROWS))
    text = "a \n<l> b <r>\u2003\n c <l> <r> "
    assert tokenizer.encode(text) == original.encode(text).ids


def test_added_tokens_past_the_embedding_are_left_out(tmp_path):
    size = save("gemma3", tmp_path).get_vocab_size()
    with pytest.warns(UserWarning, match=r"left out: '<\|tool\|>'"):
        assert len(to_gguf(tmp_path, size - 1)[G + "tokens"]) == size - 1
    with pytest.raises(SourceError, match="embedding rows"):
        to_gguf(tmp_path, size - 3)


@pytest.mark.parametrize(("key", "expected"), [("add_bos_token", [1]), ("add_eos_token", [2])])
def test_bos_and_eos_that_only_the_settings_add(key, expected, tmp_path):
    save("qwen2", tmp_path, **{key: True})
    assert [tokenizer.encode("") for tokenizer in all_three(tmp_path)] == [expected] * 3


def test_a_setting_that_turns_bos_off_is_followed_and_named(tmp_path):
    save("llama2", tmp_path, add_bos_token=False)
    with pytest.warns(UserWarning, match="add_bos_token"):
        assert [tokenizer.encode("") for tokenizer in all_three(tmp_path)] == [[]] * 3
    save("llama2", tmp_path, add_bos_token="no")
    with pytest.raises(SourceError, match=r"add_bos_token.*true or false"):
        from_folder(tmp_path)


def test_gemma4_always_starts_with_bos(tmp_path):
    save("gemma4", tmp_path, add_bos_token=False)
    edit(tmp_path / "tokenizer.json", post_processor=None)
    assert [tokenizer.encode("") for tokenizer in all_three(tmp_path)] == [[1]] * 3


def test_add_prefix_space_overrules_tokenizer_json_in_llamas_class(tmp_path):
    save("llama2", tmp_path, tokenizer_class="LlamaTokenizer", add_prefix_space=False)
    expected = AutoTokenizer.from_pretrained(tmp_path).encode("Hello world")
    assert [tokenizer.encode("Hello world") for tokenizer in all_three(tmp_path)] == [expected] * 3


def save_sentencepiece(folder, **options):
    usual = {"model_type": "bpe", "normalization_rule_name": "identity", "byte_fallback": True}
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TEXTS[:-1]),
        model_writer=model,
        vocab_size=480,
        hard_vocab_limit=False,
        remove_extra_whitespaces=False,
        minloglevel=2,
        **usual | options,
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


@pytest.mark.parametrize(
    "options", [{}, {"add_dummy_prefix": False, "user_defined_symbols": ["▁▁", "\n\n", "late"]}]
)
def test_tokenizer_model_alone(options, tmp_path):
    oracle = save_sentencepiece(tmp_path, **options)
    assert stop_tokens_from_folder(tmp_path) == (2,)
    for tokenizer in all_three(tmp_path):
        for text in WITHOUT_TOKENS:
            assert tokenizer.encode(text) == oracle.encode(text, add_bos=True), text
    assert from_folder(tmp_path).decode(oracle.encode(TEXTS[9])) == TEXTS[9]


def test_tokenizer_model_that_is_not_legacy_puts_no_space_after_an_added_token(tmp_path):
    save_sentencepiece(tmp_path)
    edit(tmp_path / "tokenizer_config.json", tokenizer_class="LlamaTokenizer", legacy=False)
    text = "Hello</s>world"
    expected = AutoTokenizer.from_pretrained(tmp_path).encode(text, add_special_tokens=False)
    tokenizer = from_folder(tmp_path)
    assert tokenizer.encode(text, add_special=False) == expected
    assert tokenizer.decode(expected) == text


def test_tokenizer_model_with_added_and_renamed_tokens(tmp_path):
    size = save_sentencepiece(tmp_path, control_symbols=["<unused>"]).vocab_size()
    listed = {3: "<|user|>", size + 2: "<|end|>"}
    decoder = {i: {"content": name, "special": True} for i, name in listed.items()}
    edit(tmp_path / "tokenizer_config.json", added_tokens_decoder=decoder, add_bos_token=False)
    for tokenizer in all_three(tmp_path):
        assert tokenizer.encode("<|user|><|end|>") == list(listed)


def test_a_tokenizer_model_that_llama_cpp_only_approximates_is_named(tmp_path):
    save_sentencepiece(tmp_path, model_type="unigram", normalization_rule_name="nfkc")
    with pytest.warns(UserWarning, match="no BPE model, and it normalizes text by 'nfkc'"):
        to_gguf(tmp_path, ROWS)


@pytest.mark.parametrize(
    ("name", "content", "error", "cause"),
    [
        ("tokenizer.model", b"IQ== 0\nIg== 1\n", UnsupportedError, "tiktoken"),
        ("tokenizer.model", b"\xff" * 9, SourceError, "not a valid tokenizer"),
        ("tekken.json", b'{"vocab": []}', SourceError, "not a valid tokenizer"),
        ("vocab.json", b"{}", UnsupportedError, "tokenizer_class"),
    ],
)
def test_other_files_that_cannot_be_read(name, content, error, cause, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(error, match=cause):
        from_folder(tmp_path)
    with pytest.warns(UserWarning, match=cause):
        assert stop_tokens_from_folder(tmp_path) == ()


@pytest.mark.parametrize("lists_special", [True, False])
def test_tekken_json_alone(lists_special, tmp_path):
    model = json.loads(save("tekken", tmp_path).to_str())["model"]
    merged = [byte_level_bytes(left + right) for left, right in model["merges"]]
    tokens = dict.fromkeys([*(bytes([byte]) for byte in range(256)), *merged])
    vocab = [{"rank": i, "token_bytes": base64.b64encode(t).decode()} for i, t in enumerate(tokens)]
    sizes = {"default_vocab_size": 560, "default_num_special_tokens": 24}
    content = {"config": {"pattern": PATTERNS["tekken"], **sizes}, "vocab": vocab}
    special = [
        {"rank": rank, "token_str": name, "is_control": True}
        for rank, name in enumerate(["<unk>", "<s>", "</s>", "[INST]"])
    ]
    (folder := tmp_path / "tekken").mkdir()
    edit(folder / "tekken.json", **content, special_tokens=special)
    oracle = MistralConverter(str(folder / "tekken.json")).converted()
    edit(folder / "tekken.json", special_tokens=special if lists_special else None)
    assert stop_tokens_from_folder(folder) == (2,)
    for tokenizer in all_three(folder):
        for text in [*texts(), "[INST] a<SPECIAL_23>"]:
            assert tokenizer.encode(text) == [1, *oracle.encode(text).ids], text


def test_vocab_json_and_merges_alone(tmp_path):
    save("qwen2", tmp_path, tokenizer_class="Qwen2Tokenizer").model.save(str(tmp_path))
    (tmp_path / "tokenizer.json").unlink()
    oracle = AutoTokenizer.from_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="NFC"):
        tokenizers = all_three(tmp_path)
    for tokenizer in tokenizers:
        for text in texts():
            assert tokenizer.encode(text) == oracle.encode(text), text


@pytest.mark.parametrize("evidence", ["tekken.json", "fix_mistral_regex"])
def test_tekkens_pattern_overrules_tokenizer_json(evidence, tmp_path):
    """As in Mistral Small 3.1, whose tokenizer.json has Llama 3's pattern."""
    right, path = save("tekken", tmp_path), tmp_path / "tokenizer.json"
    edit(path, pre_tokenizer=json.loads(spec_of("llama-bpe"))["pre_tokenizer"])
    expected = [right.encode(text).ids for text in TEXTS]
    assert list(map(from_folder(tmp_path).encode, TEXTS)) != expected
    if evidence == "tekken.json":
        edit(tmp_path / evidence, config={"pattern": PATTERNS["tekken"]})
    else:
        edit(tmp_path / "tokenizer_config.json", fix_mistral_regex=True)
    for tokenizer in all_three(tmp_path):
        assert list(map(tokenizer.encode, TEXTS)) == expected


def test_kimis_tiktoken_file(tmp_path):
    regex = pytest.importorskip("regex")
    merged = [byte_level_bytes(a + b) for a, b in json.loads(spec_of("gpt-2"))["model"]["merges"]]
    tokens = dict.fromkeys([*(bytes([byte]) for byte in range(256)), *merged])
    ranks, end = {token: i for i, token in enumerate(tokens)}, len(tokens) + 1
    lines = [b"%s %d\n" % (base64.b64encode(token), i) for token, i in ranks.items()]
    (tmp_path / "tiktoken.model").write_bytes(b"".join(lines))
    listed = {end: {"content": "[EOS]", "special": True}, end + 9: {"content": "<think>"}}
    settings = {"tokenizer_class": "TikTokenTokenizer", "added_tokens_decoder": listed}
    edit(tmp_path / "tokenizer_config.json", eos_token="[EOS]", **settings)
    # Kimi's pattern is gpt-4o's, with Han set apart and no slash after symbols.
    pattern = r"\p{Han}+|" + PATTERNS["gpt-4o"].replace(r"\p{M}]", r"\p{M}&&[^\p{Han}]]")
    pattern = regex.compile(pattern.replace("n/]", "n]"), regex.V1)

    def by_rank(word):
        """tiktoken's definition: join the neighbours that make the lowest rank, until none do."""
        parts = [word] if word in ranks else [bytes([byte]) for byte in word]
        while joins := [
            (ranks[a + b], i) for i, (a, b) in enumerate(pairwise(parts)) if a + b in ranks
        ]:
            _, i = min(joins)
            parts[i : i + 2] = [parts[i] + parts[i + 1]]
        return [ranks[part] for part in parts]

    metadata = to_gguf(tmp_path, len(ranks) + 256)
    assert metadata[G + "pre"] == "kimi-k2"
    for tokenizer in (from_folder(tmp_path), from_gguf(metadata)):
        for text in WITHOUT_TOKENS:
            expected = [i for word in pattern.findall(text) for i in by_rank(word.encode())]
            assert tokenizer.encode(f"<think>{text}[EOS]") == [end + 9, *expected, end], text
        assert tokenizer.decode([end + 9, end], skip_special=True) == "<think>"
    assert stop_tokens_from_folder(tmp_path) == (end,)
