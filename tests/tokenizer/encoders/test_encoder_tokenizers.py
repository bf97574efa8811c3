import json

import pytest
from tokenizers import Regex, Tokenizer, normalizers, pre_tokenizers, processors
from transformers import AutoTokenizer

import q7x2.tokenizer
from q7x2.errors import ArgumentError, SourceError, UnsupportedError
from q7x2.tokenizer.interface import encode_inputs
from tests.support.encoder_vocabularies import COMMON, assert_encodes_as, save_bare, save_whole
from tests.support.marks import slow_but_for
from tests.support.vocabularies import (
    TEXTS,
    LlamaCpp,
    edit,
    from_folder,
    from_gguf,
    save,
    to_gguf,
    write_folder,
)

ROWS = 640
G = "tokenizer.ggml."
KINDS = ["bert", "roberta", "xlm-roberta"]


def assert_all_forms_agree(folder, warning=None):
    """The folder, its GGUF keys and the folder written from those encode as transformers does."""
    oracle = AutoTokenizer.from_pretrained(folder)
    metadata = q7x2.tokenizer.to_gguf(folder, ROWS, notes := [])
    said = " ".join(notes)
    assert warning in said if warning else not said
    write_folder(metadata, folder / "out")
    for tokenizer in (from_folder(folder), from_gguf(metadata)):
        assert_encodes_as(tokenizer, oracle, [None, 12])
    assert_encodes_as(from_folder(folder), AutoTokenizer.from_pretrained(folder / "out"), [12])
    return metadata


def change_pipeline(folder, **stages):
    pipeline = Tokenizer.from_file(str(folder / "tokenizer.json"))
    for stage, step in stages.items():
        setattr(pipeline, stage, step)
    pipeline.save(str(folder / "tokenizer.json"))


@pytest.mark.parametrize("write", slow_but_for([save_bare], [save_bare, save_whole]))
@pytest.mark.parametrize("kind", KINDS)
def test_every_form_encodes_as_transformers_does(kind, write, tmp_path):
    write(kind, tmp_path)
    assert_all_forms_agree(tmp_path)


@pytest.mark.parametrize("kind", KINDS)
def test_llama_cpp_encodes_a_conversion_as_transformers_does(kind, tmp_path):
    save_bare(kind, tmp_path)
    llama = LlamaCpp(to_gguf(tmp_path, ROWS), tmp_path)
    oracle = AutoTokenizer.from_pretrained(tmp_path)
    for text in COMMON:
        assert llama.encode(text) == oracle.encode(text), text


@pytest.mark.parametrize(
    ("settings", "warning"),
    [
        ({"do_lower_case": False}, "keeps capitals or accents"),
        ({"do_lower_case": False, "strip_accents": True}, "keeps capitals or accents"),
        ({"strip_accents": False}, "keeps capitals or accents"),
        ({"tokenize_chinese_chars": False}, "q7x2.tokenizer.stages"),
        ({"truncation_side": "left"}, None),
        ({"tokenizer_class": "PreTrainedTokenizerFast"}, None),
        ({"tokenizer_class": "DistilBertTokenizer"}, None),
    ],
)
def test_berts_settings_overrule_tokenizer_json(settings, warning, tmp_path):
    save_whole("bert", tmp_path)
    edit(tmp_path / "tokenizer_config.json", **settings)
    assert_all_forms_agree(tmp_path, warning)


@pytest.mark.parametrize("kind", slow_but_for(["bert"], ["bert", "xlm-roberta"]))
def test_added_tokens(kind, tmp_path):
    save_bare(kind, tmp_path)
    original = AutoTokenizer.from_pretrained(tmp_path)
    original.add_tokens(["ing", "camelcase", "<think>", "world"])
    original.add_special_tokens({"extra_special_tokens": ["<|tool|>"]})
    original.save_pretrained(tmp_path)
    assert_all_forms_agree(tmp_path, "before it normalizes")


@pytest.mark.parametrize(
    ("name", "warning"),
    [("XLMRobertaTokenizer", None), ("PreTrainedTokenizerFast", "q7x2.tokenizer.stages")],
)
def test_unigram_that_joins_spaces_in_its_normalizer(name, warning, tmp_path):
    save_whole("xlm-roberta", tmp_path)
    table = Tokenizer.from_file(str(tmp_path / "tokenizer.json")).normalizer
    normalizer = normalizers.Sequence([table, normalizers.Replace(Regex(" {2,}"), " ")])
    change_pipeline(tmp_path, normalizer=normalizer, pre_tokenizer=pre_tokenizers.Metaspace())
    edit(tmp_path / "tokenizer_config.json", tokenizer_class=name)
    assert assert_all_forms_agree(tmp_path, warning)[G + "remove_extra_whitespaces"]


@pytest.mark.parametrize(
    ("kind", "decoded"),
    [("bert", "[CLS] hello, leading [SEP]"), ("xlm-roberta", "<s> Hello, leading</s>")],
)
def test_decoding_and_untrusted_text(kind, decoded, tmp_path):
    save_bare(kind, tmp_path)
    for tokenizer in (from_folder(tmp_path), from_gguf(to_gguf(tmp_path, ROWS))):
        ids = tokenizer.encode("Hello, leading")
        assert (tokenizer.bos_id, tokenizer.eos_id) == (ids[0], ids[-1])
        assert tokenizer.decode(ids) == decoded
        assert tokenizer.decode(ids, skip_special=True).lower() == "hello, leading"
        assert tokenizer.encode("a</s>[SEP]").count(tokenizer.eos_id) == 2
        assert tokenizer.encode("a</s>[SEP]", parse_special=False).count(tokenizer.eos_id) == 1
        assert tokenizer.encode("Hello, leading", parse_special=False) == ids


def test_a_decoder_that_ends_texts_as_qwen3_embedding_does(tmp_path):
    original = save("qwen2", tmp_path, tokenizer_class="Qwen2Tokenizer", add_bos_token=False)
    original.add_special_tokens(["<|endoftext|>"])
    end = original.token_to_id("<|endoftext|>")
    template = processors.TemplateProcessing(
        "$A <|endoftext|>", "$A $B <|endoftext|>", [("<|endoftext|>", end)]
    )
    original.post_processor = processors.Sequence([processors.ByteLevel(), template])
    original.save(str(tmp_path / "tokenizer.json"))
    metadata = to_gguf(tmp_path, ROWS)
    assert (metadata[G + "add_eos_token"], metadata[G + "eos_token_id"]) == (True, end)
    write_folder(metadata, tmp_path / "out")
    expected = AutoTokenizer.from_pretrained(tmp_path)(TEXTS, truncation=True, max_length=8)
    assert {ids[-1] for ids in expected.input_ids} == {end}
    for tokenizer in (from_folder(tmp_path), from_gguf(metadata), from_folder(tmp_path / "out")):
        found = encode_inputs(tokenizer, TEXTS, max_length=8)
        assert [each.ids for each in found] == expected.input_ids
        with pytest.raises(ArgumentError, match="no separator"):
            encode_inputs(tokenizer, ["a"], ["b"])


def test_bad_inputs(tmp_path):
    save_bare("bert", tmp_path)
    tokenizer = from_folder(tmp_path)
    assert encode_inputs(tokenizer, []) == encode_inputs(tokenizer, [], []) == []
    for texts, seconds, length, cause in [
        ("a", None, None, "not one str"),
        (["a"], [None], None, "not NoneType"),
        (["\ud800"], None, None, "surrogate"),
        (["a"], ["b", "c"], None, "not 2 and 1"),
        (["a"], ["b"], 2, "the 3 special tokens"),
    ]:
        with pytest.raises(ArgumentError, match=cause):
            encode_inputs(tokenizer, texts, seconds, max_length=length)


def test_an_older_file_of_a_cased_bert(tmp_path):
    save_bare("bert", tmp_path, do_lower_case=False)
    with pytest.warns(UserWarning, match="keeps capitals"):
        ours = to_gguf(tmp_path, ROWS)
    kept = ("model", "tokens", "token_type", "unknown_token_id", "seperator_token_id")
    older = {G + key: ours[G + key] for key in kept} | {G + "cls_token_id": 3}
    with pytest.warns(UserWarning, match="are capitalized"):
        tokenizer = from_gguf(older)
    assert_encodes_as(tokenizer, AutoTokenizer.from_pretrained(tmp_path))


@pytest.mark.parametrize(
    ("kind", "key", "value", "cause"),
    [
        ("bert", "q7x2.tokenizer.stages", "{", "not valid JSON"),
        ("bert", "q7x2.tokenizer.stages", '{"normalizer": 1}', "not a valid tokenizer"),
        ("bert", "q7x2.tokenizer.second_type", -1, "negative"),
        ("bert", G + "unknown_token_id", ROWS - 1, "needs an unknown token"),
        ("bert", G + "tokens", ["a"], "bos_token_id"),
        ("xlm-roberta", G + "precompiled_charsmap", [1, 2, 3], "not a valid tokenizer"),
    ],
)
def test_bad_metadata(kind, key, value, cause, tmp_path):
    save_bare(kind, tmp_path)
    with pytest.raises(SourceError, match=cause):
        from_gguf(to_gguf(tmp_path, ROWS) | {key: value})


def test_bad_folders(tmp_path):
    save_bare("bert", tmp_path, tokenizer_class="BertJapaneseTokenizer")
    with pytest.raises(UnsupportedError, match="BertJapaneseTokenizer"):
        from_folder(tmp_path)
    save_bare("bert", tmp_path, tokenizer_class="BertTokenizer", sep_token="[END]")
    with pytest.raises(SourceError, match=r"vocab\.txt.*lacks '\[END\]'"):
        from_folder(tmp_path)
    save_bare("xlm-roberta", tmp_path, tokenizer_class=None)
    (tmp_path / "sentencepiece.bpe.model").write_text("cut short")
    with pytest.raises(SourceError, match=r"bpe\.model is not a valid tokenizer"):
        from_folder(tmp_path)


def test_what_gguf_cannot_express_is_refused(tmp_path):
    save_whole("bert", tmp_path)
    with pytest.raises(SourceError, match="only 20 embedding rows"):
        to_gguf(tmp_path, 20)
    model = json.loads((tmp_path / "tokenizer.json").read_bytes())["model"]
    edit(tmp_path / "tokenizer.json", post_processor=None)
    with pytest.raises(UnsupportedError, match="always puts"):
        to_gguf(tmp_path, ROWS)
    edit(tmp_path / "tokenizer.json", model=model | {"continuing_subword_prefix": "@@"})
    with pytest.raises(UnsupportedError, match="@@"):
        to_gguf(tmp_path, ROWS)
