"""Outputs that grow as a job goes on, and that the same command continues after a kill.

A record in `OUTPUT.resume` says what the output is made from. It stays when the job is done, so
running the command again does nothing.
"""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from q7x2.errors import OutputError, SourceError
from q7x2.io.atomic import atomic_write, check_target, reported
from q7x2.io.paths import StrPath, expand_home, reading
from q7x2.io.resume import CannotResumeError, fingerprint, identify, locked, progress_folder, stamp
from q7x2.io.text import json_bytes, optional_json

_VERSION = 1
_REMEDY = "Choose another path, or start anew with --overwrite."


def checked_input(path: StrPath) -> Path:
    """A file that can be read more than once, as it must be to count and to resume."""
    file = expand_home(path)
    with reading(file):
        file.stat()
    if not file.is_file():
        raise SourceError(f"{path} is not a regular file. Save the lines in one, and give that.")
    return file


def check_output(path: StrPath, inputs: Sequence[Path], suffix: str, overwrite: bool) -> Path:
    """`check_target` for an output that an earlier run may have begun."""
    target = check_target(path, overwrite=True, inputs=inputs, suffix=suffix)
    is_begun = (progress_folder(target) / "record.json").exists()
    return check_target(path, overwrite=overwrite or is_begun)


@contextmanager
def appending(
    output: Path, files: Mapping[str, Sequence[Path]], settings: Mapping[str, object], restart: bool
) -> Iterator[BinaryIO]:
    """The output, open to read and write, with whatever an earlier run on the same inputs wrote.

    Args:
        files: The inputs that count by their content, by what to call them.
        settings: The others, by name.
        restart: Begin with an empty output in any case.
    """
    folder = progress_folder(output)
    with locked(folder / "lock", wait=False):
        is_begun = not restart and output.exists()
        record = optional_json(folder / "record.json") if is_begun else {}
        known = {
            path: identify(path, record.get("files", ())) for x in files.values() for path in x
        }
        inputs = {name: [known[path]["sha256"] for path in each] for name, each in files.items()}
        hashes = {name: fingerprint(value) for name, value in {**inputs, **settings}.items()}
        if is_begun:
            _check_same(output, record, hashes)
        with reported(output):
            if not is_begun:  # first, or a kill could leave old lines under the new record
                output.unlink(missing_ok=True)
                with atomic_write(folder / "record.json", overwrite=True) as stream:
                    new = {"version": _VERSION, "inputs": hashes, "files": [*known.values()]}
                    stream.write(json_bytes(new))
            with output.open("r+b" if is_begun else "x+b") as stream:
                yield stream
                stream.flush()
                os.fsync(stream.fileno())
        for path, before in known.items():
            is_touched = not stamp(path).items() <= before.items()
            if is_touched and identify(path)["sha256"] != before["sha256"]:
                raise SourceError(
                    f"{path} changed during the run, so {output} may be wrong. Run it again with "
                    "--overwrite."
                )


def foreign(output: StrPath, place: str) -> OutputError:
    """The error for an output that was changed since a run wrote it."""
    return OutputError(f"{output} is not as this command left it: see {place}. {_REMEDY}")


def _check_same(output: Path, record: Mapping[str, object], hashes: Mapping[str, str]) -> None:
    if record.get("version") != _VERSION or not isinstance(old := record.get("inputs"), dict):
        raise CannotResumeError(f"{output} exists, and no run of this command began it. {_REMEDY}")
    if changed := [name for name in {**hashes, **old} if hashes.get(name) != old.get(name)]:
        raise CannotResumeError(
            f"{output} cannot be continued, as this has changed since it was begun: "
            f"{', '.join(changed)}. {_REMEDY}"
        )
