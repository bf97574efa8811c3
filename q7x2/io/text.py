"""Text and JSON files as people save them.

Text is UTF-8, or UTF-16 if its byte order mark says so. No encoding is guessed: nothing in a file
tells Windows-1252 from other code pages, and a wrong guess would silently give wrong text.
"""

import io
import json
import os
from collections.abc import Iterator
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import webencodings

from q7x2.errors import SourceError
from q7x2.io.paths import StrPath, expand_home, failed_download, reading

MAX_JSON_BYTES = 256 << 20  # the largest tokenizer.json files are near 40 MB
MAX_JSON_DEPTH = 64
MAX_CHARACTERS = 256 << 20  # of a text that is read whole
BLOCK_BYTES = 4096


def read_text(path: StrPath, limit: int = MAX_CHARACTERS) -> str:
    """The text of a UTF-8 or UTF-16 file, without its byte order mark and with LF line ends."""
    text = io.StringIO()
    for block in text_blocks(path):
        text.write(block)
        if text.tell() > limit:
            raise SourceError(f"{path} is longer than the limit of {limit:,} characters.")
    return text.getvalue()


def text_lines(path: StrPath, limit: int, *, strict: bool = True) -> Iterator[str]:
    """The lines of `text_blocks`, without their ends. One over `limit` is cut soon after it."""
    line = io.StringIO()
    for block in text_blocks(path, strict=strict):
        for number, part in enumerate(block.split("\n")):
            if number:
                yield line.getvalue()
                line = io.StringIO()
            if line.tell() <= limit:
                line.write(part)
    if line.tell():
        yield line.getvalue()


def text_blocks(path: StrPath, *, strict: bool = True) -> Iterator[str]:
    """`read_text` in parts of about `BLOCK_BYTES`, none empty, read as they are needed.

    Unless it is `strict`, bytes that are not UTF-8 become lone surrogates, and after the first line
    null characters pass, for a caller that refuses only their lines.
    """
    file, line = expand_home(path), 1
    characters = webencodings.IncrementalDecoder("utf-8", "strict" if strict else "surrogateescape")
    decoder = io.IncrementalNewlineDecoder(characters, translate=True)
    with reading(file), file.open("rb") as stream:
        for data in chain(iter(partial(stream.read, BLOCK_BYTES), b""), [b""]):
            try:
                text = decoder.decode(data, final=not data)
            except UnicodeDecodeError as error:
                raise _undecodable(str(file), error, line) from None
            line += text.partition("\0")[0].count("\n")
            if "\0" in text and (strict or line == 1):
                raise _not_text(str(file), line)
            if text:
                yield text


def read_json(path: StrPath) -> dict[str, Any]:
    """The JSON object in a UTF-8 or UTF-16 file."""
    file = expand_home(path)
    with reading(file), file.open("rb") as stream:
        # A pipe or a device reports no size, so the read is bounded as well.
        size, limit = os.fstat(stream.fileno()).st_size, MAX_JSON_BYTES
        if size > limit or len(data := stream.read((size or limit) + 1)) > limit:
            raise SourceError(
                f"{file} is larger than the limit of {limit >> 20} MiB for a JSON file."
            )
    if (problem := failed_download(data)) is not None:
        raise SourceError(f"{file} {problem}")
    return parse_json(data, str(file))


def optional_json(path: Path) -> dict[str, Any]:
    """The same for a file that a folder may lack."""
    return read_json(path) if path.is_file() else {}


def json_bytes(value: object, *, sort_keys: bool = False) -> bytes:
    """The content of an indented JSON file that holds `value`."""
    return json.dumps(value, indent=2, sort_keys=sort_keys).encode() + b"\n"


def parse_json(text: str | bytes, origin: str, kind: type = dict) -> Any:
    """The JSON object in `text`, or the array if `kind` is `list`. Errors call it `origin`."""
    too_deep = f"{origin} is nested deeper than the limit of {MAX_JSON_DEPTH} levels."
    try:
        value = json.loads(text)
    except json.JSONDecodeError as error:
        raise SourceError(
            f"{origin} is not valid JSON at line {error.lineno}, column {error.colno}: "
            f"{error.msg}. Correct it or download it again."
        ) from None
    except UnicodeDecodeError as error:
        raise _undecodable(origin, error) from None
    except RecursionError:
        raise SourceError(too_deep) from None
    except ValueError:  # Python's own limit on the digits of an integer
        raise SourceError(f"{origin} holds a number with thousands of digits.") from None
    if not isinstance(value, kind):
        wanted = "object" if kind is dict else "array"
        raise SourceError(f"{origin} must hold a JSON {wanted}, not {type(value).__name__}.")
    level: list[Any] = [value]  # the lists and objects at one depth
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


def _undecodable(origin: str, error: UnicodeDecodeError, line: int = 1) -> SourceError:
    """The error to report, where the bytes that `error` holds start at `line`."""
    line += error.object[: error.start].decode(error.encoding, "replace").count("\n")
    if b"\0" in error.object:
        return _not_text(origin, line)
    return SourceError(
        f"{origin} is neither UTF-8 nor UTF-16 with a byte order mark (see line {line}). It may be "
        "in a code page such as Windows-1252. Save it as UTF-8, for example with "
        "`iconv -f ENCODING -t UTF-8`."
    )


def _not_text(origin: str, line: int) -> SourceError:
    return SourceError(
        f"{origin} stops being text at line {line}: it has a null character, or is a binary file, "
        "or UTF-32, or UTF-16 that is damaged or has no byte order mark. Give UTF-8 text."
    )
