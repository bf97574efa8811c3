import contextlib
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from q7x2.errors import SourceError
from q7x2.io import text
from q7x2.io.terminal import printable
from q7x2.io.text import BLOCK_BYTES, read_json, read_text, text_blocks
from tests.support.containers import seeded


@pytest.fixture
def saved(tmp_path):
    def save(data):
        (tmp_path / "file").write_bytes(data)
        return tmp_path / "file"

    return save


@pytest.mark.parametrize(
    "clean",
    [
        "Zoë\nsaid 😀\n",
        "一个人\n一二三。\n",
        "Привет мир\n",
        "中国古代的科学技术在很长一段时间里居于世界领先地位。\n" * 3000,
        "ประเทศไทยมีประวัติศาสตร์ยาวนานและมีวัฒนธรรมที่หลากหลาย\n" * 2,
        "ab",
        "",
    ],
    ids=range(7),
)
@pytest.mark.parametrize(
    ("bom", "encoding"),
    [("", "utf-8"), ("\ufeff", "utf-8"), ("\ufeff", "utf-16-le"), ("\ufeff", "utf-16-be")],
)
def test_encodings_and_line_ends_give_the_clean_text(saved, clean, encoding, bom):
    for line_end in ("\n", "\r\n", "\r"):
        assert read_text(saved((bom + clean.replace("\n", line_end)).encode(encoding))) == clean


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("one\ncafé au lait".encode("cp1252"), "neither UTF-8 nor UTF-16 .*line 2.*Windows-1252"),
        ("one\ntwo".encode("utf-16-le"), "UTF-16 that .* has no byte order mark"),
        ("一个人\n".encode("utf-16-le"), "UTF-16 that .* has no byte order mark"),
        ("中国古代的科学".encode("utf-16-be"), "nor UTF-16 with a byte order mark"),
        ("one\ntwo".encode("utf-16")[:-1], "line 2"),
        ("text".encode("utf-32"), "UTF-32"),
        pytest.param(b"some words" * 50 + b"\n\0", "binary", id="stray zero"),
        (b"The cat sat.\n\0", "line 2: it has a null character"),
        (b"hello world!\0 ", "binary"),
        (b"a\0bc d", "binary"),
        ("Привет мир\n".encode("shift_jis"), "neither UTF-8 nor UTF-16"),
        pytest.param(b"line\n" * 30_000 + b"caf\xe9\n", "line 30001", id="late"),
        (b"GGUF\3\0\0\0\0\0\0\0", "binary"),
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "binary"),
    ],
)
def test_other_contents_are_named(saved, data, message):
    with pytest.raises(SourceError, match=message):
        read_text(saved(data))


@pytest.mark.parametrize("start", ["", "a", "ab"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_long_text_wherever_its_characters_fall(saved, start, encoding):
    clean = start + "模型" * 100_000
    assert read_text(saved(clean.encode(encoding))) == clean


def test_a_pipe_is_read_only_as_far_as_needed():
    reader, writer = os.pipe()
    with os.fdopen(reader, "rb"), os.fdopen(writer, "wb", buffering=0) as stream:
        stream.write(b"a" * BLOCK_BYTES)
        assert next(text_blocks(f"/dev/fd/{reader}")) == "a" * BLOCK_BYTES


def test_missing_file_and_folder(tmp_path):
    with pytest.raises(SourceError, match="absent does not exist"):
        read_text(tmp_path / "absent")
    with pytest.raises(SourceError, match="is a folder"):
        read_text(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_is_decoded_like_text(saved, encoding):
    assert read_json(saved('{\r\n"é": [null]\r\n}'.encode(encoding))) == {"é": [None]}


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b'{\n"a": 1,\n?}', "file is not valid JSON at line 3"),
        (b"[1]", "JSON object"),
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (b'{"a":' * 65 + b"1" + b"}" * 65, "nested deeper"),
        (b"[" * 100_000, "nested deeper"),
        (b'{"a":' + b"1" * 5000 + b"}", "digits"),
    ],
    ids=range(7),
)
def test_bad_json_is_explained(saved, data, message):
    with pytest.raises(SourceError, match=message):
        read_json(saved(data))


def test_json_limits_are_inclusive(saved, monkeypatch):
    data = b'{"a":' * 64 + b"1" + b"}" * 64
    monkeypatch.setattr(text, "MAX_JSON_BYTES", len(data))
    assert "a" in read_json(saved(data))
    with pytest.raises(SourceError, match="larger than the limit"):
        read_json(saved(data + b" "))


@seeded
@given(data=st.binary())
def test_any_bytes_give_text_or_an_error(saved, data):
    with contextlib.suppress(SourceError):
        assert "\r" not in read_text(saved(data))


def test_printable_escapes_only_what_a_terminal_would_obey():
    assert printable("\x1b[2J\r\x9b\udcff\u202e") == r"\x1b[2J\r\x9b\udcff\u202e"
    assert printable("é\t😀\\\n") == "é\t😀\\\n"
