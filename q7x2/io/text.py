"""Text and JSON files as people save them."""

import codecs
import json
import os
from pathlib import Path
from typing import Any

from q7x2.errors import SourceError
from q7x2.io.paths import StrPath, expand_home, failed_download, unreadable

MAX_JSON_BYTES = 256 << 20  # the largest tokenizer.json files are near 40 MB
MAX_JSON_DEPTH = 64

_SNIFF_BYTES = 1 << 16


def read_text(path: StrPath) -> str:
    """The text of a UTF-8 or UTF-16 file, without its BOM and with LF line ends."""
    file = expand_home(path)
    return _decode(_read_bytes(file), file)


def read_json(path: StrPath) -> dict[str, Any]:
    """The JSON object in a file, decoded as `read_text` does."""
    file = expand_home(path)
    data = _read_bytes(file, limit=MAX_JSON_BYTES)
    if (problem := failed_download(data)) is not None:
        raise SourceError(f"{file} {problem}")
    return parse_json(_decode(data, file), str(file))


def parse_json(text: str, origin: str) -> dict[str, Any]:
    """The JSON object in `text`; `origin` names it in errors."""
    too_deep = f"{origin} is nested deeper than the limit of {MAX_JSON_DEPTH} levels."
    try:
        value = json.loads(text)
    except json.JSONDecodeError as error:
        raise SourceError(
            f"{origin} is not valid JSON at line {error.lineno}, column {error.colno}: "
            f"{error.msg}. Correct it or download it again."
        ) from None
    except RecursionError:
        raise SourceError(too_deep) from None
    except ValueError:  # Python's own limit on the digits of an integer
        raise SourceError(f"{origin} holds a number with thousands of digits.") from None
    if not isinstance(value, dict):
        raise SourceError(f"{origin} must hold a JSON object, not {type(value).__name__}.")
    level: list[Any] = [value]
    for _ in range(MAX_JSON_DEPTH):
        level = [
            child
            for node in level
            for child in (node.values() if type(node) is dict else node)
            if type(child) in (dict, list)
        ]
    if level:
        raise SourceError(too_deep)
    return value


def _read_bytes(path: Path, limit: int | None = None) -> bytes:
    try:
        with path.open("rb") as stream:
            if limit is None:
                return stream.read()
            # A pipe or a device reports no size, so the read is bounded as well.
            size = os.fstat(stream.fileno()).st_size
            if size <= limit and len(data := stream.read((size or limit) + 1)) <= limit:
                return data
    except (OSError, ValueError) as error:
        raise unreadable(path, error) from None
    raise SourceError(f"{path} is larger than the limit of {limit >> 20} MiB for a JSON file.")


def _encoding(data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    head = data[:_SNIFF_BYTES]
    if b"\0" not in head:
        return "utf-8-sig"
    # Without a BOM, UTF-16 shows by being ASCII, or by its spaces and line ends. A stray zero in
    # ordinary text can fake one of those, but not one for every few dozen space bytes.
    texts = {name: head.decode(name, "replace") for name in ("utf-16-le", "utf-16-be")}
    breaks = {name: sum(map(text.count, " \r\n")) for name, text in texts.items()}
    best = max(texts, key=lambda name: (breaks[name], texts[name].isascii()))
    return best if texts[best].isascii() or 32 * breaks[best] > head.count(b" ") else "utf-8-sig"


def _decode(data: bytes, path: Path) -> str:
    encoding = _encoding(data)
    if encoding == "utf-32":
        raise SourceError(f"{path} is UTF-32 text. Save it as UTF-8.")
    binary = SourceError(f"{path} is a binary file, not text. Give a UTF-8 text file.")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        if b"\0" in data and encoding != "utf-16":
            raise binary from None
        line = error.object[: error.start].decode(encoding, "replace").count("\n") + 1
        raise SourceError(
            f"{path} is neither UTF-8 nor UTF-16 (see line {line}). "
            "Save it as UTF-8, for example with `iconv -f ENCODING -t UTF-8`."
        ) from None
    if "\0" in text:
        raise binary
    return text.replace("\r\n", "\n").replace("\r", "\n")
