"""What one run saves for the next, so that work which is done is not done again.

Calibration, importance matrices and batches all resume through this module. A `ResumeStore` is a
folder of files that are written atomically, with a lock. Saved work is labelled with a
`fingerprint` of the inputs that it came from, in which a file counts by its content: its `digest`.
Opening a store deletes nothing: saved work goes only when its owner asks for that.
"""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from filelock import FileLock, Timeout

from q7x2.errors import ArgumentError, OutputError
from q7x2.io.atomic import atomic_write
from q7x2.io.interrupts import cleaning_up
from q7x2.io.paths import reading

Identity = dict[str, Any]  # a file's `stamp`, and its `sha256`

_ALWAYS_READ_BYTES = 32 << 20  # a smaller file could change twice within one tick of the clock
_HASH_DIGITS = 16  # of each hash in a file's name: 64 bits, which never collide by chance
# The names of saved steps. No other file is ever deleted, whatever lies in the folder.
_STEP_FILES = "{0}-{0}.q7x2.*".format("[0-9a-f]" * _HASH_DIGITS)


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


class ResumeStore:
    """The files in `folder` whose names start with `prefix`, and a lock for them."""

    def __init__(self, folder: Path, prefix: str = "") -> None:
        self.folder, self._prefix = folder, prefix

    def path(self, name: str) -> Path:
        return self.folder / f"{self._prefix}{name}"

    def writing(self, name: str) -> AbstractContextManager[BinaryIO]:
        """A stream whose bytes replace the file `name` once they are all written."""
        return atomic_write(self.path(name), overwrite=True)

    @contextmanager
    def locked(self, *, wait: bool = True) -> Iterator[None]:
        """Create the folder and keep other processes out. The lock ends if its process dies."""
        lock = FileLock(self.path("lock"), blocking=wait)
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except Timeout:
            raise OutputError(f"Another run is using {self.folder}. Wait for it to end.") from None
        except (OSError, NotImplementedError) as error:  # the second, where files cannot be locked
            raise OutputError(
                f"Cannot write in {self.folder}: {error}. Choose another folder."
            ) from None
        try:
            yield
        finally:
            lock.release()


class SavedSteps:
    """The finished steps of a run that will write `output`, in the store `OUTPUT.resume`.

    A step is a file with a name. A run sees only the steps that were saved with equal `inputs`,
    which may be any data that `fingerprint` takes. The steps of other runs stay beside them.
    """

    def __init__(self, output: Path, inputs: object) -> None:
        self.folder = output.with_name(f"{output.name}.resume")
        self._store = ResumeStore(self.folder)
        self._run = fingerprint(inputs)[:_HASH_DIGITS]
        self._added: list[Path] = []

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Hold this to save or delete steps. A folder that ends up empty is removed."""
        if not self.folder.parent.is_dir():
            raise OutputError(f"To save progress, create the folder {self.folder.parent} first.")
        if self.folder.is_file():
            raise OutputError(
                f"{self.folder} is a file, but progress is saved in a folder of that name. Move it."
            )
        with ExitStack() as cleanup, self._store.locked(wait=False):
            cleanup.enter_context(cleaning_up(self._remove_if_empty))  # once the lock is released
            yield

    def path(self, step: str) -> Path:
        # A step may be named after a tensor. That name comes from the model's file, so it is
        # hashed to keep it from choosing a path.
        return self._store.path(f"{self._run}-{fingerprint(step)[:_HASH_DIGITS]}.q7x2.step")

    def has(self, step: str) -> bool:
        return self.path(step).exists()

    def count(self) -> int:
        """How many steps were saved with these inputs."""
        return sum(path.name.startswith(self._run) for path in self._all_steps())

    def has_other_runs(self) -> bool:
        """Whether some steps were saved with other inputs."""
        return any(not path.name.startswith(self._run) for path in self._all_steps())

    def save_array(self, step: str, array: np.ndarray) -> None:
        self._added.append(self.path(step))
        with self._store.writing(self.path(step).name) as stream:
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

    def delete_added(self) -> None:
        """Delete the steps that this object saved, and keep those of earlier runs."""
        for path in self._added:
            path.unlink(missing_ok=True)

    def delete_all(self) -> None:
        """Delete the steps of every run. Call it only once the output is written."""
        for path in self._all_steps():
            path.unlink()

    def _remove_if_empty(self) -> None:
        with suppress(OSError):
            self._store.path("lock").unlink(missing_ok=True)
            self.folder.rmdir()

    def _all_steps(self) -> list[Path]:
        return list(self.folder.glob(_STEP_FILES))
