"""Atomic writes of files, sets of files and folders.

Data goes to a temporary file beside the target, which is renamed once it is on disk. On Linux
(`O_TMPFILE`) that file has no name until then, so even a killed process leaves nothing behind.
"""

import errno
import io
import os
import secrets
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO

from q7x2.errors import OutputError
from q7x2.io.interrupts import cleaning_up, uninterrupted
from q7x2.io.paths import StrPath, expand_home

_OWN_FILES = Path("/proc/self/fd")
_REMEDIES = {
    errno.ENOSPC: "Free some space or choose another disk.",
    errno.EDQUOT: "Free some space or choose another disk.",
    errno.EMFILE: "Write fewer files, or raise `ulimit -n`.",
}
_CONFIGS = ("config.json", "adapter_config.json")  # what makes a folder a model's or an adapter's
# The suffixes of formats for weights, each with how to get such a file.
_WRITERS = {
    ".gguf": " A model's GGUF is written by `q7x2 convert`.",
    ".safetensors": " A model's safetensors are written by `q7x2 dequantize`.",
    **dict.fromkeys((".pt", ".pth", ".ckpt", ".onnx", ".npz", ".npy"), ""),
}


def check_target(
    path: StrPath,
    *,
    overwrite: bool = False,
    inputs: Iterable[StrPath] = (),
    others: Iterable[StrPath] = (),
    folder: bool = False,
    suffix: str | None = None,
) -> Path:
    """Check before any work that a file (or a `folder`) can be written, and return its real path.

    Args:
        inputs: What is never overwritten, even through a link. A folder among them, or a model's
            config, protects all in that folder but GGUF files, which are no part of its model.
        others: The job's other outputs.
        suffix: That of the format to be written. A name that promises another is refused.
    """
    with reported(path):
        given = expand_home(path)
        target = Path(os.path.realpath(given))
        if str(target).casefold() in (os.path.realpath(expand_home(x)).casefold() for x in others):
            raise OutputError(f"{path} is given for two outputs. Choose another for one.")
        if not target.parent.is_dir():
            raise OutputError(f"Cannot write {path}: create the folder {target.parent} first.")
        if not os.access(target.parent, os.W_OK | os.X_OK):
            raise OutputError(f"Cannot write {path}: {target.parent} is read-only. Choose another.")
        if target.exists() and not (target.is_dir() if folder else target.is_file()):
            kind = "folder" if folder else "regular file"
            raise OutputError(f"{path} exists and is not a {kind}. Choose another path.")
        contents = list(target.iterdir()) if target.is_dir() else [target] * target.exists()
        if contents and _is_input(given, contents, list(map(expand_home, inputs))):
            raise OutputError(
                f"{path} {'holds' if folder else 'is'} an input or a file of a model's folder, "
                "which is never overwritten. Choose another path."
            )
        if not folder:
            _check_name(os.fspath(path), suffix)
        elif target == Path.cwd() or any(entry.is_dir() for entry in contents):
            # One mistyped argument must not be able to delete a tree.
            raise OutputError(
                f"{path} is the working folder or holds other folders, so it is never replaced. "
                "Choose a new folder."
            )
        if contents and not overwrite:
            raise OutputError(
                f"{path} already exists. Choose another path, or replace it with --overwrite "
                "(overwrite=True in Python)."
            )
        return target


def _is_input(path: Path, contents: Sequence[Path], inputs: Sequence[Path]) -> bool:
    """Whether replacing `path`, and with it the files `contents`, would destroy an input."""
    folders = [each.parent if each.name in _CONFIGS else each for each in inputs]
    folders = list(filter(os.path.isdir, dict.fromkeys(folders)))
    # A folder's files may be links, as in the Hub's cache.
    inside = [file for each in folders for file in each.glob("*") if not _is_gguf(file)]
    above = [] if _is_gguf(path) else [*Path(os.path.normpath(path.absolute())).parents]
    above += [] if _is_gguf(real := path.resolve()) else real.parents
    return not _identities([*contents, *above]).isdisjoint(
        _identities([*inputs, *folders, *filter(os.path.isfile, inside)])
    )


def _is_gguf(path: Path) -> bool:
    return path.suffix.lower() == ".gguf"


def _check_name(name: str, suffix: str | None) -> None:
    """Refuse a file's name that stands for a folder, or for another format than `suffix`."""
    if name.endswith(("/", os.sep)):
        raise OutputError(
            f"{name} names a folder, but this writes one file. Add the file's name. "
            "A Hugging Face folder is written by `q7x2 dequantize --hf`."
        )
    if suffix and (found := Path(name).suffix.lower()) in _WRITERS.keys() - {suffix}:
        raise OutputError(
            f"{name} is named as a {found} file, but this writes {suffix}. End the name in "
            f"{suffix}.{_WRITERS[found]}"
        )


@contextmanager
def atomic_write(
    path: StrPath, *, overwrite: bool = False, inputs: Iterable[StrPath] = ()
) -> Iterator[BinaryIO]:
    """A stream whose bytes appear at `path` when the block ends without an exception."""
    with atomic_files([path], overwrite=overwrite, inputs=inputs) as (stream,):
        yield stream


@contextmanager
def atomic_files(
    paths: Sequence[StrPath], *, overwrite: bool = False, inputs: Iterable[StrPath] = ()
) -> Iterator[list[BinaryIO]]:
    """Like `atomic_write`, with one stream for each path. No file appears until all are on disk.

    Several files cannot be renamed at once. So the old files are deleted first, and the first path
    appears last. A kill in that instant leaves an incomplete set, but never one that mixes old and
    new files.
    """
    inputs = tuple(inputs)
    targets = [check_target(path, overwrite=overwrite, inputs=inputs) for path in paths]
    with reported(", ".join(map(str, paths[:3]))), ExitStack() as cleanup:
        temporaries = [_TemporaryFile(target, cleanup) for target in targets]
        yield [temporary.stream for temporary in temporaries]
        for temporary in temporaries:
            temporary.stream.close()
            os.fsync(temporary.file)
        with uninterrupted, ExitStack() as undo:
            if overwrite and len(targets) > 1:
                for target in targets:
                    target.unlink(missing_ok=True)
            for temporary in reversed(temporaries):
                temporary.publish(overwrite)
                undo.callback(temporary.target.unlink)
            undo.pop_all()
        for parent in {target.parent for target in targets}:
            _sync_folder(parent)


def move_files(files: Sequence[Path], paths: Sequence[Path]) -> None:
    """Rename finished files to `paths` on the same disk, in the order that `atomic_files` uses."""
    targets = [check_target(path, overwrite=True) for path in paths]
    with uninterrupted, reported(paths[0]):
        if len(targets) > 1:
            for target in targets:
                target.unlink(missing_ok=True)
        for file, target in reversed(list(zip(files, targets, strict=True))):
            file.replace(target)
        _sync_folder(targets[0].parent)


@contextmanager
def atomic_folder(
    path: StrPath, *, overwrite: bool = False, inputs: Iterable[StrPath] = ()
) -> Iterator[Path]:
    """An empty folder to fill, which takes the place of `path` when the block ends."""
    inputs = tuple(inputs)
    target = check_target(path, overwrite=overwrite, inputs=inputs, folder=True)
    temporary, old = _hidden_beside(target), _hidden_beside(target)

    def clean_up() -> None:
        if old.exists() and not target.exists():
            old.rename(target)
        shutil.rmtree(temporary, ignore_errors=True)
        shutil.rmtree(old, ignore_errors=True)

    with reported(path), cleaning_up(clean_up):
        temporary.mkdir()
        yield temporary
        for entry in temporary.rglob("*"):
            if entry.is_file():
                with entry.open("r+b") as stream:
                    os.fsync(stream.fileno())
        _sync_folder(temporary)
        with uninterrupted:
            if check_target(path, overwrite=overwrite, inputs=inputs, folder=True).exists():
                target.rename(old)
            temporary.rename(target)
        _sync_folder(target.parent)


class _TemporaryFile:
    """A file that is being written beside `target`. `cleanup` removes it unless it is published."""

    def __init__(self, target: Path, cleanup: ExitStack) -> None:
        self.target, self.hidden = target, _hidden_beside(target)
        cleanup.enter_context(cleaning_up(partial(self.hidden.unlink, missing_ok=True)))
        descriptor = _open_nameless(target.parent)
        self.nameless = descriptor is not None
        self.file = io.FileIO(self.hidden if descriptor is None else descriptor, "x")
        # The file outlives the stream, which a caller or its wrapper may close.
        self.stream: BinaryIO = os.fdopen(self.file.fileno(), "wb", closefd=False)
        cleanup.callback(self.close)

    def close(self) -> None:
        with suppress(OSError):  # closing flushes, which fails again on a full disk
            self.stream.close()
        self.file.close()

    def publish(self, overwrite: bool) -> None:
        """Give the file the target's name."""
        if self.nameless:
            # A nameless file gets its name by a hard link from /proc. Passing any `src_dir_fd`
            # makes Python call linkat, which can do that. A link cannot replace a file, so to
            # overwrite we link to a hidden name and then rename.
            name = self.hidden if overwrite else self.target
            os.link(_OWN_FILES / str(self.file.fileno()), name, src_dir_fd=self.file.fileno())
            if not overwrite:
                return
        self.file.close()  # Windows renames only closed files
        if not overwrite and self.target.exists():
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST))
        self.hidden.replace(self.target)


def _open_nameless(folder: Path) -> int | None:
    """A descriptor of a new file without a name in `folder`, or None if the system cannot."""
    if hasattr(os, "O_TMPFILE") and _OWN_FILES.is_dir():
        with suppress(OSError):  # not every file system has it
            return os.open(folder, os.O_TMPFILE | os.O_RDWR, 0o666)
    return None


def _hidden_beside(target: Path) -> Path:
    """A fresh hidden name next to `target`. It is shortened to fit the limit on names."""
    return target.with_name(f".{target.name[:50]}.{secrets.token_hex(4)}.partial")


def _identities(paths: Iterable[Path]) -> set[tuple[int, int]]:
    """The device and inode of each path that exists."""
    identities = set()
    for path in paths:
        with suppress(OSError, ValueError):  # an input may be a Hub id
            status = path.stat()
            identities.add((status.st_dev, status.st_ino))
    return identities


def _sync_folder(folder: Path) -> None:
    """Flush a folder's list of files to disk, so that a rename survives a power cut."""
    with suppress(OSError):  # Windows and some network file systems cannot do this
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def reported(path: StrPath) -> Iterator[None]:
    """Turn an `OSError` into an `OutputError` that names `path` and a remedy."""
    if "\0" in str(path):
        raise OutputError(f"Cannot write {path!r}: a path cannot hold a null character.")
    try:
        yield
    except OSError as error:
        remedy = _REMEDIES.get(error.errno or 0, "Check the path, or choose another.")
        raise OutputError(f"Cannot write {path}: {error.strerror or error}. {remedy}") from error
