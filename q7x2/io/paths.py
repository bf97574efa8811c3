"""Paths as users give them, and errors that say why one cannot be read."""

import codecs
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PureWindowsPath

from q7x2.errors import SourceError

StrPath = str | os.PathLike[str]
# The start of a path from the root, a drive, a share, a home or a parent folder, on any system.
_LOCAL = re.compile(r"(?<![^\s:=])(file:/|/[^/\s]|[A-Za-z]:[\\/]|\\\\|(~\w*|\.\.)[\\/])")


def failed_download(head: bytes) -> str | None:
    """If a file that starts with `head` is the remains of a failed download, what to tell the user.

    The result continues a sentence that starts with the file's name. It is None for other files.
    """
    if not head:
        return "is empty. Download or write it again."
    if head.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer, not the file itself. Run `git lfs pull` in its repository."
    start = head[:256].removeprefix(codecs.BOM_UTF8).lstrip().lower()
    if start.startswith((b"<!doctype", b"<html", b"<head", b"<?xml")):
        return (
            "is an HTML page, probably a server's error or login page. "
            "Download the file itself (on Hugging Face, its /resolve/ address, not /blob/)."
        )
    return None


def expand_home(path: StrPath) -> Path:
    """`path` with a leading `~` expanded, where it names a home folder."""
    return Path(os.path.expanduser(path))  # noqa: PTH111 (Path.expanduser raises if it names none)


def has_local_path(text: str) -> bool:
    """Whether a text tells where something lies on its author's machine. A URL does not."""
    return _LOCAL.search(text) is not None


def without_folder(name: str) -> str:
    """A name that may be published: of a local path, only the last part."""
    return PureWindowsPath(name).name if _LOCAL.match(name) else name


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn the system's refusal to open or read `path` into a `SourceError` that says why."""
    try:
        yield
    except (OSError, ValueError) as error:  # the second, for a null character in the path
        raise unreadable(path, error) from None


def unreadable(path: Path, error: OSError | ValueError) -> SourceError:
    """The error to raise when the system refuses to open or read `path`."""
    if isinstance(error, FileNotFoundError):
        if path.is_symlink():
            return SourceError(f"{path} is a link to a missing file. Download it again.")
        return SourceError(f"{path} does not exist. Check the path.")
    if isinstance(error, IsADirectoryError):
        return SourceError(f"{path} is a folder, but a file is needed.")
    return SourceError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.")
