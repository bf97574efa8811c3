"""The errors that input can cause. Each message names the cause and any remedy."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

Notes = list[str]  # what the user should know. Code that finds it appends, and the job says it


class Error(Exception):
    """Base of every failure caused by input."""


class SourceError(Error):
    """A file, folder or Hub repository is missing, unreadable or damaged."""


class UnsupportedError(Error):
    """The input is well formed, but uses an architecture, format or setting that q7x2 lacks."""


class ArgumentError(Error, ValueError):
    """An argument has the wrong value, shape or type."""


class CapacityError(Error):
    """Tokens do not fit the model's context or the cache's pages."""


class OutputError(Error):
    """A result cannot be written."""


@contextmanager
def naming_place(place: object, kind: type[Exception] = Error) -> Iterator[None]:
    """Start the message of any error of this `kind` in the block with the `place` it arose in."""
    try:
        yield
    except kind as error:
        raise type(error)(f"{place}: {error}") from None


def warn(*notes: str) -> None:
    """Give each note as a `UserWarning`. Unlike `warnings.warn`, a later job repeats it."""
    for note in dict.fromkeys(notes):
        warnings.warn_explicit(note, UserWarning, "q7x2", 0)
