import json
import re
from itertools import chain

import numpy as np
import pytest
import transformers

import q7x2
from q7x2.calibration.records import read_records
from q7x2.calibration.text import spread_chunks, token_runs
from tests.support.calibration import PROSE, write_prose

CHAT = [{"role": "user", "content": "Is it cold?"}, {"role": "assistant", "content": "Very."}]
SHAREGPT = [{"from": "human", "value": "Is it cold?"}, {"from": "gpt", "value": "Very."}]


@pytest.fixture(scope="module")
def prose(tmp_path_factory):
    return write_prose(tmp_path_factory.mktemp("prose"))


@pytest.fixture(scope="module")
def tokenizer(tiny_routed):
    return q7x2.load_tokenizer(tiny_routed)


@pytest.fixture(scope="module")
def oracle(tiny_routed):
    return transformers.PreTrainedTokenizerFast.from_pretrained(tiny_routed)


@pytest.fixture
def ids_of(tokenizer, tmp_path):
    def read(data, name="text.txt", **options):
        (tmp_path / name).write_bytes(data.encode() if isinstance(data, str) else data)
        return q7x2.text_chunks(tokenizer, tmp_path / name, 1, **options).ravel().tolist()

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_text_as_people_save_it(encoding, newline, ids_of, oracle):
    assert ids_of(PROSE.replace("\n", newline).encode(encoding)) == oracle.encode(PROSE[:-1])


def test_other_encodings_get_a_message(ids_of):
    with pytest.raises(q7x2.SourceError, match="Save it as UTF-8"):
        ids_of(PROSE.encode("latin-1"))


def test_control_tokens_are_plain_text_unless_asked_for(ids_of):
    assert 2 not in ids_of("a<|im_end|>")
    assert ids_of("a<|im_end|>", parse_special=True)[-1] == 2


def test_too_little_text(tokenizer, prose, oracle):
    found = len(oracle.encode(PROSE[:-1]))
    with pytest.raises(q7x2.SourceError, match=f"Found {found} tokens .* needs 1000"):
        q7x2.text_chunks(tokenizer, prose, 1000)
    with pytest.warns(UserWarning, match=f"fills {found // 100} of 50"):
        chunks = q7x2.text_chunks(tokenizer, prose, 100, 50)
    assert (chunks.shape, chunks.dtype) == ((found // 100, 100), np.int32)


CHINESE = "中国古代的科学技术在很长一段时间里居于世界领先地位。"
LONG = [PROSE * 60, "the" * 9000, "the  \n\n" * 5000, CHINESE * 500, "1" * 9001 + " " * 9001 + "a"]


@pytest.mark.parametrize("text", LONG, ids=range(len(LONG)))
def test_a_long_text_gives_the_ids_that_it_gives_in_one_piece(text, ids_of, oracle):
    whole = oracle.encode(text.removesuffix("\n"))
    assert ids_of(text) == whole
    assert ids_of(json.dumps({"text": text}), "a.jsonl") == oracle.encode(text)
    for count in (1, 77, 1000):
        assert ids_of(text, count=count) == whole[:count]


def test_windows_are_joined_whatever_a_tokenizer_does_at_their_edges():
    def encode(text):  # puts a space in front, and takes digits in threes from the left
        return re.findall(r"\d{1,3}| ?[a-z]+|\s+", " " + text)

    text = ("to be " * 300 + "1234567" * 400) * 3
    for size in (100, 1000, 1001):
        blocks = [text[start : start + size] for start in range(0, len(text), size)]
        runs = list(token_runs(encode, blocks))
        assert len(runs) > 1
        assert list(chain.from_iterable(runs)) == encode(text)


@pytest.fixture
def tokenized(tokenizer, monkeypatch):
    """The lengths of the texts that the tokenizer is given."""
    sizes, encode = [], tokenizer.encode
    monkeypatch.setattr(
        tokenizer, "encode", lambda text, **flags: sizes.append(len(text)) or encode(text, **flags)
    )
    return sizes


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", PROSE * 1000),
        ("a.txt", CHINESE * 10_000),
        ("a.json", json.dumps([{"text": PROSE}] * 1000)),
    ],
    ids=["English", "Chinese", "array"],
)
def test_only_the_text_needed_is_read_and_tokenized(name, text, ids_of, tokenized):
    assert len(ids_of(text.encode() + b"\xff", name, count=512)) == 512
    assert sum(tokenized) < 10_000


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl"])
def test_chunks_are_spread_over_a_large_text(name, tokenizer, tokenized, tmp_path):
    lines = [f"{word} the harbour. " * 10 for word in ("A", "B", "C", "D") for _ in range(15_000)]
    lines = [json.dumps({"text": line}) for line in lines] if name == "a.jsonl" else lines
    (path := tmp_path / name).write_text("\n".join(lines))
    chunks = spread_chunks(tokenizer, [path], 64, 4)
    letters = [set(filter(str.isupper, tokenizer.decode(chunk.tolist()))) for chunk in chunks]
    assert letters == [{"A"}, {"B"}, {"C"}, {"D"}]
    assert sum(tokenized) < path.stat().st_size / 20


def test_records_that_are_mostly_other_fields_still_fill_the_chunks(tokenizer, tmp_path):
    record = json.dumps({"text": "The harbour froze.", "html": "x" * 30_000})
    (path := tmp_path / "a.jsonl").write_text(f"{record}\n" * 100)
    assert spread_chunks(tokenizer, [path], 64, 8).shape == (8, 64)


def test_files_are_joined_in_order(tokenizer, prose, tmp_path, oracle):
    (first := tmp_path / "first.txt").write_text("A fox.\n")
    chunks = q7x2.text_chunks(tokenizer, [first, prose], 8, 3)
    assert chunks.ravel().tolist() == (oracle.encode("A fox.") + oracle.encode(PROSE))[:24]
    with pytest.warns(UserWarning, match="first.txt is not used"):
        q7x2.text_chunks(tokenizer, [prose, first], 8, 3)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.jsonl", (json.dumps({"id": 1, "messages": CHAT}) + "\r\n\r\n") * 2),
        ("a.jsonl", (json.dumps(CHAT).replace("user", " User") + "\n") * 2),
        ("a.txt", (json.dumps({"messages": CHAT}) + "\n") * 2),
        ("a.json", json.dumps([{"conversations": SHAREGPT}] * 2, indent=2)),
    ],
    ids=["lines", "bare lists", "misnamed", "array"],
)
def test_chats_are_rendered_by_the_template(name, text, ids_of, oracle):
    assert ids_of(text, name) == oracle.encode(oracle.apply_chat_template(CHAT, tokenize=False)) * 2


@pytest.mark.parametrize(
    "record",
    [
        '{"messages": [',
        '{"prompt": "a"}',
        '{"messages": [1]}',
        '[{"role": "user", "content": null}]',
        "3",
        '[{"text": "A"} {"text": "B"}]',
    ],
)
def test_a_bad_record_is_named_by_line(record, ids_of):
    with pytest.raises(q7x2.SourceError, match="line 3 "):
        ids_of(f'{{"text": "A fox."}}\n\n{record}\n', "a.jsonl")


@pytest.mark.parametrize(
    "typo", ['{"text": "A fox}', '{"text": "A"', "{'text': 'A'}", '{"a": tru}']
)
def test_a_typo_is_found_without_reading_on(typo, ids_of):
    lines = typo + '\n{"text": "A fox."}' * 1000
    with pytest.raises(q7x2.SourceError, match="line 1 is not valid JSON"):
        ids_of(lines.encode() + b"\xff", "a.jsonl")  # reading as far as that byte is another error


def test_a_record_may_be_cut_into_blocks_anywhere():
    record = {"text": 'é😀"\n', "a": [True, False, None, -1.5e-30, float("-inf")]}
    text = f"{json.dumps(record)}\n\n{json.dumps(record, indent=1)}"
    for cut in range(1, len(text)):
        found = list(read_records("a", [text[:cut], text[cut:]]))
        assert found == [("a, line 1", record["text"]), ("a, line 3", record["text"])]


def test_records_and_unbroken_text_have_limits(ids_of, monkeypatch):
    record = json.dumps({"text": "A fox. " * 2000})
    monkeypatch.setattr("q7x2.calibration.records.MAX_RECORD_CHARACTERS", len(record))
    assert ids_of(f"{record}\n{record}", "a.jsonl") == ids_of(record, "a.jsonl") * 2
    for long in (record.replace("A", "An", 1).encode(), b'{"text": "' + b"a" * 99_999 + b"\xff"):
        with pytest.raises(q7x2.SourceError, match="line 1 starts a record of over 14,012"):
            ids_of(long, "a.jsonl")
    monkeypatch.setattr("q7x2.calibration.text.MAX_UNBROKEN", 10_000)
    with pytest.raises(q7x2.SourceError, match="over 10,000 characters with no place to split"):
        list(token_runs(lambda text: [len(text)], ["a" * 4000] * 4))
