"""Progress, on standard error: a bar in a terminal, and plain lines in a log."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import datetime, timedelta
from typing import Any, Self

from q7x2.deferred import deferred
from q7x2.io.terminal import printable

tqdm = deferred("tqdm")  # a report from headers shows no bar, and need not wait for this

_FIRST_LINE_SECONDS = 5  # shorter work leaves nothing in a log
_NEXT_LINE_SECONDS = 30
_is_silenced = ContextVar("is_silenced", default=False)


@contextmanager
def silenced(is_silent: bool = True) -> Iterator[None]:
    """Show no progress in this block, whatever the functions in it are told."""
    token = _is_silenced.set(is_silent)
    try:
        yield
    finally:
        _is_silenced.reset(token)


def progress_bar(label: str, total: int | None, unit: str, show: bool) -> Any:
    """A context whose `update(count)` reports work done. It shows once that has taken a moment."""
    show = show and not _is_silenced.get() and sys.stderr is not None
    if not (show and sys.stderr.isatty()):
        return _Lines(label, total, unit, show)
    return tqdm.tqdm(
        desc=label,
        total=total,
        unit=f" {unit}",
        unit_scale=total is None or total > 10_000,  # show 1.2M for 1200000
        leave=False,
        delay=0.3,
        miniters=0,  # or a postfix would wait for the count
    )


def announce(text: str) -> None:
    """Print one line of progress, after the time of day."""
    if not _is_silenced.get() and sys.stderr is not None:
        print(f"{datetime.now():%Y-%m-%d %H:%M:%S} {printable(text)}", file=sys.stderr, flush=True)


class _Lines:
    """Stands in for a bar where standard error is a file or a pipe."""

    def __init__(self, label: str, total: int | None, unit: str, show: bool) -> None:
        self._label, self._total, self._unit, self._show = label, total, unit, show
        self._done, self._has_printed, self._postfix = 0, False, ""
        self._start = time.monotonic()
        self._due = self._start + _FIRST_LINE_SECONDS

    def set_postfix_str(self, text: str, refresh: bool = True) -> None:
        self._postfix = f", {text}"

    def update(self, count: int = 1) -> None:
        self._done += count
        if not self._show or (now := time.monotonic()) < self._due:
            return
        self._due, self._has_printed = now + _NEXT_LINE_SECONDS, True
        if not (self._total and self._done):
            announce(f"{self._label}: {self._done:,} {self._unit}{self._postfix}")
            return
        share = self._done / self._total
        left = _duration((now - self._start) * max(1 / share - 1, 0))
        counts = f"{self._done:,} of {self._total:,} {self._unit}"
        announce(f"{self._label}: {share:.0%}, {counts}{self._postfix}, {left} left")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        if self._has_printed and failure is None:
            announce(f"{self._label}: done in {_duration(time.monotonic() - self._start)}")


def _duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))
