"""Progress, on standard error: a bar in a terminal, and plain lines in a log."""

import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import datetime, timedelta
from functools import partial
from types import SimpleNamespace
from typing import Any, Self

from q7x2.deferred import deferred
from q7x2.io.terminal import printable

tqdm = deferred("tqdm")  # a report from headers shows no bar, and need not wait for this

_FIRST_LINE_SECONDS = 5  # shorter work leaves nothing in a log
_NEXT_LINE_SECONDS = 30
_TRUSTED_SECONDS = 60  # a job's estimate counts as much as this long a measurement of its pace
_is_silenced = ContextVar("is_silenced", default=False)
_job: ContextVar["_Job | None"] = ContextVar("job", default=None)


@contextmanager
def silenced(is_silent: bool = True) -> Iterator[None]:
    """Show no progress in this block, whatever the functions in it are told."""
    token = _is_silenced.set(is_silent)
    try:
        yield
    finally:
        _is_silenced.reset(token)


@contextmanager
def whole_job(stages: Mapping[str, float]) -> Iterator[None]:
    """In this block, bars also show the time left for all `stages`: estimated seconds, by label."""
    token = _job.set(_Job(stages))
    try:
        yield
    finally:
        _job.reset(token)


def progress_bar(label: str, total: int | None, unit: str, show: bool) -> Any:
    """A context whose `update(count)` reports work done. It shows once that has taken a moment."""
    show = show and not _is_silenced.get() and sys.stderr is not None
    if show and sys.stderr.isatty():
        bar = tqdm.tqdm(
            desc=label,
            total=total,
            unit=f" {unit}",
            unit_scale=total is None or total > 10_000,  # show 1.2M for 1200000
            leave=False,
            delay=0.3,
            miniters=0,  # or a postfix would wait for the count
        )
        tell: Callable[[str], object] = partial(bar.set_postfix_str, refresh=False)
    else:
        bar = _Lines(label, total, unit, show)
        tell = bar.set_ending
    job = _job.get()
    return job.stage(label, total, bar, tell) if job and total and label in job.waiting else bar


class _Job:
    """Scales the estimates of the stages to come by how those so far compare with theirs."""

    def __init__(self, stages: Mapping[str, float]) -> None:
        self.waiting, self._done, self._start = dict(stages), 0.0, time.monotonic()

    @contextmanager
    def stage(
        self, label: str, total: int, bar: Any, tell: Callable[[str], object]
    ) -> Iterator[SimpleNamespace]:
        labels = list(self.waiting)
        for skipped in labels[: labels.index(label)]:  # their results were saved
            del self.waiting[skipped]
        seconds = self.waiting.pop(label)
        end = self._done + seconds + sum(self.waiting.values())

        def update(count: int = 1) -> None:
            self._done += seconds * count / total
            elapsed = time.monotonic() - self._start
            pace = (elapsed + _TRUSTED_SECONDS) / (self._done + _TRUSTED_SECONDS)
            tell(f"{duration(pace * max(end - self._done, 0))} for the whole job")
            bar.update(count)

        with bar:
            yield SimpleNamespace(update=update)


def announce(text: str) -> None:
    """Print one line of progress, after the time of day."""
    if not _is_silenced.get() and sys.stderr is not None:
        print(f"{datetime.now():%Y-%m-%d %H:%M:%S} {printable(text)}", file=sys.stderr, flush=True)


class _Lines:
    """Stands in for a bar where standard error is a file or a pipe."""

    def __init__(self, label: str, total: int | None, unit: str, show: bool) -> None:
        self._label, self._total, self._unit, self._show = label, total, unit, show
        self._done, self._has_printed, self._postfix, self._ending = 0, False, "", ""
        self._start = time.monotonic()
        self._due = self._start + _FIRST_LINE_SECONDS

    def set_postfix_str(self, text: str, refresh: bool = True) -> None:
        self._postfix = f", {text}"

    def set_ending(self, text: str) -> None:
        self._ending = f", {text}"

    def update(self, count: int = 1) -> None:
        self._done += count
        if not self._show or (now := time.monotonic()) < self._due:
            return
        self._due, self._has_printed = now + _NEXT_LINE_SECONDS, True
        if not (self._total and self._done):
            announce(f"{self._label}: {self._done:,} {self._unit}{self._postfix}")
            return
        share = self._done / self._total
        left = duration((now - self._start) * max(1 / share - 1, 0))
        counts = f"{self._done:,} of {self._total:,} {self._unit}"
        announce(f"{self._label}: {share:.0%}, {counts}{self._postfix}, {left} left{self._ending}")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        if self._has_printed and failure is None:
            announce(f"{self._label}: done in {duration(time.monotonic() - self._start)}")


def duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))
