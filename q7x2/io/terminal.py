"""Printing safely: a model's text with its control codes escaped, and a stdout that may fail."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from typing import Any, TextIO

from q7x2.errors import OutputError

# C0 and C1 controls, bidirectional overrides, surrogates.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """`text` with terminal control codes and surrogates escaped. Newline and tab are kept."""
    return _UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


@contextmanager
def checked_output() -> Iterator[None]:
    """In this block, a full or closed stdout raises `OutputError`. A broken pipe stays as it is."""
    stream: Any = _Checked(sys.stdout)
    with redirect_stdout(stream):
        try:
            yield
        finally:
            stream.flush()


class _Checked:
    """Stands in for `stream`, which is None if the program was started without standard output."""

    def __init__(self, stream: TextIO | None) -> None:
        self._stream = stream
        self.encoding = getattr(stream, "encoding", None)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def isatty(self) -> bool:
        return self._stream is not None and self._stream.isatty()

    def write(self, text: str) -> int:
        if self._stream is None:
            raise OutputError("Cannot write to standard output: it is closed.")
        with _reported(self._stream):
            return self._stream.write(text)

    def flush(self) -> None:
        if self._stream is not None:
            with _reported(self._stream):
                self._stream.flush()


@contextmanager
def _reported(stream: TextIO) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        # Python flushes once more as it exits. Send that nowhere, or it would fail again.
        with suppress(OSError):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        if isinstance(error, BrokenPipeError):
            raise
        raise OutputError(f"Cannot write to standard output: {error.strerror or error}.") from None
