"""Saved progress, so that work which is done is not done again.

A run that will write a file keeps its `SavedSteps` in a folder beside it. They are labelled with a
`fingerprint` of their inputs, in which a file counts by its content: its `digest`.
"""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import cache, partial
from pathlib import Path
from typing import Any, BinaryIO, Self

import numpy as np
from filelock import FileLock, Timeout

from q7x2.errors import ArgumentError, Notes, OutputError
from q7x2.io.atomic import atomic_write, reported
from q7x2.io.interrupts import cleaning_up
from q7x2.io.paths import reading

Identity = dict[str, Any]  # a file's `stamp`, and its `sha256`

_ALWAYS_READ_BYTES = 32 << 20  # a smaller file could change twice within one tick of the clock
_HASH_DIGITS = 16  # of each hash in a file's name: 64 bits, which never collide by chance
# The names of saved steps. No other file is ever deleted, whatever lies in the folder.
_STEP_FILES = "{0}-{0}.q7x2.step".format("[0-9a-f]" * _HASH_DIGITS)


class CannotResumeError(ArgumentError):
    """Saved work is from other inputs than those of the run that was to continue it."""


def fingerprint(value: object, *, sort_keys: bool = False) -> str:
    """A hash of plain data. What JSON cannot hold, such as a path, counts as its `str`."""
    return hashlib.sha256(json.dumps(value, default=str, sort_keys=sort_keys).encode()).hexdigest()


def identify(path: Path, known: Iterable[Identity] = ()) -> Identity:
    """A file's stamp and the SHA-256 of its content.

    Reading a model takes long. So a large file is not read again while it has the stamp of one of
    the `known` identities, or of one that this process has made.
    """
    now = stamp(path)
    if now["size"] < _ALWAYS_READ_BYTES:
        return now | {"sha256": _sha256(path)}
    unchanged = (identity for identity in known if now.items() <= identity.items())
    return next(unchanged, None) or now | {"sha256": _cached_sha256(path, *now.values())}


def digest(path: Path) -> str:
    """The SHA-256 of a file's content."""
    return identify(path)["sha256"]


def stamp(path: Path) -> dict[str, Any]:
    """What the file system knows of a file.

    A program can set the time of modification back after writing, but not the time `changed`.
    """
    with reading(path):
        status = path.stat()
    times = {"modified": status.st_mtime_ns, "changed": status.st_ctime_ns}
    return {"name": path.name, "size": status.st_size, "inode": status.st_ino, **times}


def _sha256(path: Path) -> str:
    with reading(path), path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


@cache
def _cached_sha256(path: Path, *stamp: object) -> str:
    """The stamp is part of the cache's key, so that a file which changes is read again."""
    return _sha256(path)


@contextmanager
def locked(path: Path, *, wait: bool = True) -> Iterator[None]:
    """Hold the lock file `path`, in a folder that is created. The lock ends if its process dies."""
    lock = FileLock(path, blocking=wait)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise OutputError(f"Another run is using {path.parent}. Wait for it to end.") from None
    except (OSError, NotImplementedError) as error:  # the second, where files cannot be locked
        raise OutputError(
            f"Cannot write in {path.parent}: {error}. Choose another folder."
        ) from None
    try:
        yield
    finally:
        lock.release()


def progress_folder(output: Path) -> Path:
    """`OUTPUT.resume`, which need not exist yet."""
    if (folder := output.with_name(f"{output.name}.resume")).is_file():
        raise OutputError(
            f"{folder} is a file, but progress is saved in a folder of that name. Move it."
        )
    return folder


def saved_bytes(folder: Path) -> int:
    """The size of the steps in a folder and in those within it."""
    total = 0
    for path in folder.rglob(_STEP_FILES):
        with suppress(FileNotFoundError):  # another run has deleted it
            total += path.stat().st_size
    return total


class Steps:
    """Results that are saved in a folder. A step is a file with a name.

    A run sees only the steps that were saved with equal `inputs`, which may be any data that
    `fingerprint` takes.
    """

    def __init__(self, folder: Path, inputs: object) -> None:
        super().__init__()
        self.folder, self._run = folder, fingerprint(inputs)[:_HASH_DIGITS]

    def path(self, step: str) -> Path:
        # A step may be named after a tensor. That name comes from the model's file, so it is
        # hashed to keep it from choosing a path.
        name = fingerprint(step)[:_HASH_DIGITS]
        return self.folder / f"{self._run}-{name}.q7x2.step"

    def has(self, step: str) -> bool:
        return self.path(step).exists()

    def writing(self, step: str) -> AbstractContextManager[BinaryIO]:
        with reported(self.folder):
            self.folder.mkdir(exist_ok=True)
        return atomic_write(self.path(step), overwrite=True)

    def save_array(self, step: str, array: np.ndarray) -> None:
        with self.writing(step) as stream:
            np.save(stream, array)

    def load_array(self, step: str) -> np.ndarray:
        """A read-only view of the step's file."""
        try:
            return np.asarray(np.load(self.path(step), mmap_mode="r"))
        except (OSError, ValueError, EOFError) as error:
            raise OutputError(f"{self.folder} is damaged ({error}). Delete it.") from None

    def cached_array(self, step: str, compute: Callable[[], np.ndarray]) -> np.ndarray:
        """The saved result of `step`. It is computed and saved first if there is none."""
        if not self.has(step):
            self.save_array(step, compute())
        return self.load_array(step)

    @contextmanager
    def exclusively(self) -> Iterator[None]:
        """Wait for other runs that share the folder, and delete the steps of other inputs."""
        with locked(self.folder / "lock"):
            for path in self._steps() - self._own_steps():
                path.unlink()
            yield

    def _steps(self) -> set[Path]:
        return set(self.folder.rglob(_STEP_FILES))

    def _own_steps(self) -> set[Path]:
        return {path for path in self._steps() if path.name.startswith(self._run)}


class SavedSteps(Steps, ExitStack):
    """The finished steps of a run that will write `output`, in the folder `OUTPUT.resume`.

    The steps of runs with other inputs stay beside them. A `with` block holds the lock. If it ends
    without an error, the output is written, so all steps are deleted. A run that `is_dry` deletes
    only those that it has added.
    """

    def __init__(self, output: Path, inputs: object, *, is_dry: bool = False) -> None:
        super().__init__(progress_folder(output), inputs)
        self._is_dry = is_dry

    def __enter__(self) -> Self:
        if not self.folder.parent.is_dir():
            raise OutputError(f"To save progress, create the folder {self.folder.parent} first.")
        with ExitStack() as lock:
            lock.enter_context(locked(self.folder / "lock", wait=False))
            self.enter_context(cleaning_up(self._remove_if_empty))  # once the lock is released
            self.push(lock.pop_all())
        self.push(partial(self._delete_on_success, self._steps() if self._is_dry else set()))
        return self

    def progress(self) -> Notes:
        """What earlier runs have left, if anything."""
        if count := len(self._own_steps()):
            return [f"Resuming from {count} steps saved in {self.folder}."]
        is_foreign = bool(self._steps())
        return [f"{self.folder} is from other inputs, so this run starts anew."] * is_foreign

    def _delete_on_success(self, kept: set[Path], failure: object, *_: object) -> None:
        for path in self._steps() - kept if failure is None else ():
            path.unlink()

    def _remove_if_empty(self) -> None:
        with suppress(OSError):
            (self.folder / "lock").unlink(missing_ok=True)
            for folder in (*self.folder.iterdir(), self.folder):
                folder.rmdir()
