"""What a batch has made, so that a rerun skips it and never replaces a file of someone else's.

Each output has a record and a lock of its own, in the folder `.q7x2` beside it, so processes that
make different outputs share nothing. A record is a JSON object, which later releases must read:

    fingerprint  of the inputs that the output was made from
    files        the identity of the output, or of each shard, and of any companion
    replacing    while those take their place, the identities of the files that were there before
    left         those of companions that it once had, and that are still there
    version      of this layout

The caller may keep other facts in it.

A file is the batch's own only if the record has its SHA-256. So an output is made in `.q7x2`, then
recorded, and only then moved to its place. After a kill, the record knows what is there.
"""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from q7x2.errors import OutputError, SourceError, warn
from q7x2.io import resume
from q7x2.io.atomic import atomic_write, check_target, move_files, reported
from q7x2.io.gguf.layout import MAGIC, SHARD_NAME
from q7x2.io.gguf.reader import open_gguf
from q7x2.io.interrupts import cleaning_up, uninterrupted
from q7x2.io.paths import reading
from q7x2.io.resume import Identity, fingerprint, identify, stamp
from q7x2.io.text import json_bytes, read_json

Record = dict[str, Any]
_VERSION = 1
FOLDER = ".q7x2"


def produce(
    path: Path,
    inputs: object,
    make: Callable[[Path], Record],
    *,
    overwrite: bool = False,
    companions: Sequence[str] = (),
) -> tuple[Record, bool]:
    """Make the output `path`, unless it is intact and was made from equal `inputs`.

    Args:
        make: Writes the path that it is given, or shards of it. It returns facts to record, with
            the paths as `files`.
        overwrite: Also replace a file that no batch wrote.
        companions: The names of other files that `make` writes beside the path, as an mmproj is.

    Returns:
        The output's record, and whether `make` ran.
    """
    wanted = fingerprint(inputs)
    with locked(path):
        old = read_record(path)
        if old.get("fingerprint") == wanted and is_intact(path, old):
            return _with_fresh_stamps(path, old), False
        if not overwrite:
            check_way(path, old, companions)
        draft = _draft_of(path)
        with cleaning_up(partial(_remove_draft, draft, companions)):
            facts = make(draft)
            files = [Path(file) for file in facts["files"]]
            record = facts | {"files": list(map(identify, files)), "fingerprint": wanted}
            return _publish(path, files, old, record, overwrite), True


def _with_fresh_stamps(path: Path, record: Record) -> Record:
    """Note the stamps of intact files that were copied or touched, so they are not read again."""
    files = [entry | stamp(path.with_name(entry["name"])) for entry in record["files"]]
    if files != record["files"]:
        _write_record(path, record | {"files": files})
    return record | {"files": files}


def _publish(path: Path, drafts: list[Path], old: Record, new: Record, overwrite: bool) -> Record:
    """Record the drafts, and move them to where the files of the record `old` were."""
    targets = [path.with_name(draft.name) for draft in drafts]
    names = [draft.name for draft in drafts]
    damaged = [] if overwrite else check_way(path, old, names)  # one may have come meanwhile
    own = [file for file in existing_files(path) if is_own(file, old)]
    left = [x for x in _known_files(old) if x["name"] not in {*names, *(file.name for file in own)}]
    new = new | {"left": [x for x in left if path.with_name(x["name"]).exists()]}
    with uninterrupted, reported(path):
        for file in damaged:
            _set_aside(file)
        _write_record(path, new | {"replacing": _known_files(old)})
        for file in set(own) - set(targets):  # shards from when it was split differently
            file.unlink()
        move_files(drafts, targets)
        moved = [entry | stamp(file) for entry, file in zip(new["files"], targets, strict=True)]
        _write_record(path, record := new | {"files": moved})
    return record


def locked(path: Path) -> AbstractContextManager[None]:
    """Wait for any other process that is making `path`, and keep others waiting."""
    return resume.locked(_own_file(path, "lock"))


def read_record(path: Path) -> Record:
    """The record of the output `path`. It is empty if there is none, or it cannot be read."""
    try:
        record = read_json(_own_file(path, "json"))
    except SourceError:
        return {}
    return record if record.get("version") == _VERSION else {}


def amend_record(path: Path, **facts: Any) -> Record:
    """Add facts to the record of `path`, and return it. A fact that is None is removed."""
    with locked(path):
        record = read_record(path) | facts
        record = {key: value for key, value in record.items() if value is not None}
        _write_record(path, record)
    return record


def migrate(path: Path, former: Mapping[str, str]) -> None:
    """Replace those fingerprints in the record of `path` that are among the `former`."""
    with locked(path):
        record = read_record(path)
        keys = [key for key in ("fingerprint", "tensors") if record.get(key) in former]
        if (new := record | {key: former[record[key]] for key in keys}) != record:
            _write_record(path, new)


def is_intact(path: Path, record: Record) -> bool:
    """Whether every file in the record still has the content that was recorded."""
    files = ((path.with_name(entry["name"]), entry) for entry in record["files"])
    return all(file.exists() and _has_content(file, [entry]) for file, entry in files)


def is_own(file: Path, record: Record) -> bool:
    """Whether a batch wrote this content."""
    return _has_content(file, _known_files(record))


def shards_in(folder: Path) -> dict[str, list[str]]:
    """The names of a folder's shards, by that of the output that they are named after."""
    shards: dict[str, list[str]] = {}
    with suppress(OSError, ValueError):
        for shard in filter(None, map(SHARD_NAME.fullmatch, os.listdir(folder))):  # noqa: PTH208
            shards.setdefault(f"{shard['stem']}.gguf", []).append(shard[0])
    return shards


def existing_files(
    path: Path,
    companions: Iterable[str] = (),
    shards: Callable[[Path], Mapping[str, list[str]]] = shards_in,
) -> list[Path]:
    """`path`, its shards and the files beside it that have these names, as far as they exist."""
    names = {path.name, *shards(path.parent).get(path.name, ()), *companions}
    return sorted(filter(os.path.exists, map(path.parent.joinpath, names)))


def unsplit(path: Path) -> Path:
    """The output that a shard is named after. Any other path is returned as it is."""
    shard = SHARD_NAME.fullmatch(path.name)
    return path.with_name(f"{shard['stem']}.gguf") if shard else path


def _known_files(record: Record) -> list[Identity]:
    return [entry for key in ("files", "replacing", "left") for entry in record.get(key, ())]


def _has_content(file: Path, identities: Iterable[Identity]) -> bool:
    size = stamp(file)["size"]
    alike = [entry for entry in identities if entry["size"] == size and file.is_file()]
    return bool(alike) and identify(file, alike)["sha256"] in [entry["sha256"] for entry in alike]


def check_way(path: Path, record: Record, companions: Iterable[str]) -> list[Path]:
    """Raise if a stranger's file is in the way. Returns own GGUFs that were edited or cut short.

    A card that has changed was edited, whatever its size, so it counts as a stranger's.
    """
    sizes = {x["name"]: x["size"] for x in record.get("files", ()) if path.suffix == ".gguf"}
    others = [file for file in existing_files(path, companions) if not is_own(file, record)]
    for file in others:
        check_target(file, overwrite=True)
        size = stamp(file)["size"]
        if not (size == sizes.get(file.name) or (size < sizes.get(file.name, 0) and _is_cut(file))):
            raise OutputError(
                f"{file} already exists, and is not what a batch wrote. "
                "Move it, or replace it with --overwrite."
            )
    return others


def _is_cut(file: Path) -> bool:
    """Whether a file starts as a GGUF does, but does not open."""
    try:
        open_gguf(file).close()
    except SourceError:
        with reading(file), file.open("rb") as stream:
            return MAGIC.startswith(stream.read(len(MAGIC)))
    return False


def _set_aside(file: Path) -> None:
    """Damage cannot be told from an edit that someone meant, so the file is kept."""
    kept = file.with_name(f"{file.name}.{identify(file)['sha256'][:8]}.changed")
    file.replace(kept)
    warn(
        f"{file} had changed since a batch wrote it. It is made again, and the changed file is "
        f"kept as {kept.name}."
    )


def _draft_of(path: Path) -> Path:
    """Where `path` is made: under its own name, and on the disk that any link to it leads to."""
    folder = Path(os.path.realpath(path)).parent / FOLDER / f"{path.name}.draft"
    with reported(path):
        folder.mkdir(parents=True, exist_ok=True)
    return folder / path.name


def _remove_draft(draft: Path, companions: Iterable[str]) -> None:
    """The folder stays if it holds saved progress."""
    with suppress(OSError):
        for file in existing_files(draft, companions):
            file.unlink()
        draft.parent.rmdir()


def _own_file(path: Path, suffix: str) -> Path:
    return path.parent / FOLDER / f"{path.name}.{suffix}"


def _write_record(path: Path, record: Record) -> None:
    with atomic_write(_own_file(path, "json"), overwrite=True) as stream:
        stream.write(json_bytes(record | {"version": _VERSION}))
