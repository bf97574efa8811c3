"""Outputs that grow as a job goes on, and that the same command continues after a kill.

A record in `OUTPUT.resume` says what the output is made from. It stays when the job is done, so
running the command again does nothing.
"""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from q7x2.errors import SourceError
from q7x2.io.atomic import atomic_write, check_target, reported
from q7x2.io.paths import StrPath, expand_home, reading
from q7x2.io.resume import (
    CannotResumeError,
    Identity,
    fingerprint,
    identify,
    locked,
    progress_folder,
    stamp,
)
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
    return check_target(path, overwrite=overwrite or _record_of(target).exists())


@contextmanager
def appending(
    output: Path,
    files: Mapping[str, Sequence[Path]],
    settings: Mapping[str, object],
    overwrite: bool,
) -> Iterator[BinaryIO]:
    """The output, open to read and write, with whatever an earlier run on the same inputs wrote.

    Args:
        files: The inputs that count by their content, by what to call them.
        settings: The others, by name.
        overwrite: Begin with an empty output, unless this is a run that was stopped.
    """
    with locked(progress_folder(output) / "lock", wait=False), reported(output):
        is_begun = output.exists() and output.stat().st_size > 0
        old = _read_record(output) if is_begun else {}
        known = {path: identify(path, old.get("files", ())) for x in files.values() for path in x}
        inputs = {name: [known[path]["sha256"] for path in each] for name, each in files.items()}
        hashes = {name: fingerprint(value) for name, value in {**inputs, **settings}.items()}
        record = {"version": _VERSION, "inputs": hashes, "files": [*known.values()]}
        if is_begun and not overwrite:
            _check_same(output, old, hashes)
        elif not (old.get("is_running") and old.get("inputs") == hashes):
            output.unlink(missing_ok=True)  # first, or a kill could leave it under the new record
            output.touch()
        _write_record(output, record | {"is_running": True})
        try:
            with output.open("r+b") as stream:
                yield stream
                stream.flush()
                os.fsync(stream.fileno())
            _check_unchanged(output, known)
        except CannotResumeError:
            _write_record(output, record)
            raise
        _write_record(output, record)


def foreign(output: StrPath, place: str) -> CannotResumeError:
    """The error for an output that was changed since a run wrote it."""
    return CannotResumeError(f"{output} is not as this command left it: see {place}. {_REMEDY}")


def _record_of(output: Path) -> Path:
    return progress_folder(output) / "record.json"


def _read_record(output: Path) -> dict[str, Any]:
    """One that is damaged, or of another version, counts as none."""
    with suppress(SourceError):
        if (record := optional_json(_record_of(output))).get("version") == _VERSION:
            return record
    return {}


def _write_record(output: Path, record: Mapping[str, object]) -> None:
    with atomic_write(_record_of(output), overwrite=True) as stream:
        stream.write(json_bytes(record))


def _check_same(output: Path, record: Mapping[str, Any], hashes: Mapping[str, str]) -> None:
    if not (old := record.get("inputs")):
        raise CannotResumeError(f"{output} exists, and no run of this command began it. {_REMEDY}")
    if changed := [name for name in {**hashes, **old} if hashes.get(name) != old.get(name)]:
        raise CannotResumeError(
            f"{output} cannot be continued, as this has changed since it was begun: "
            f"{', '.join(changed)}. {_REMEDY}"
        )


def _check_unchanged(output: Path, known: Mapping[Path, Identity]) -> None:
    for path, before in known.items():
        is_touched = not stamp(path).items() <= before.items()
        if is_touched and identify(path)["sha256"] != before["sha256"]:
            raise CannotResumeError(
                f"{path} changed during the run, so {output} may be wrong. {_REMEDY}"
            )
