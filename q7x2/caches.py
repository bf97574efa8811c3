"""Where results that can be computed again are kept between runs."""

import glob
import os
import re
from contextlib import suppress
from pathlib import Path

MAX_COMPILED_BYTES = 256 << 20  # JAX looks at every entry to add one, so more would slow it
_FOLDER_VARIABLE = "JAX_COMPILATION_CACHE_DIR"
_UNREADABLE = re.compile(
    r"Error reading persistent compilation cache entry for '([^'/]+)': (?!Timeout)"
)


def cache_folder(name: str) -> Path | None:
    """A folder in the user's cache. A read-only or missing home gives None, and only costs time."""
    try:
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "q7x2" / name
        folder.mkdir(parents=True, exist_ok=True)
    except (OSError, RuntimeError):
        return None
    return folder


def use_compilation_cache() -> None:
    """Keep compiled programs between runs, unless JAX's own variables say otherwise."""
    if (folder := cache_folder("xla")) is None:
        return
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    if os.environ.setdefault(_FOLDER_VARIABLE, str(folder)) != str(folder):
        return
    os.environ.setdefault("JAX_COMPILATION_CACHE_MAX_SIZE", str(MAX_COMPILED_BYTES))
    # With a bound, JAX adds nothing while any entry lacks the file with its time of last use, as
    # one does that was written without a bound, or by a killed run. An empty file means long ago.
    with suppress(OSError):
        names = set(os.listdir(folder))  # noqa: PTH208 (paths are slow to make)
        for name in {name[:-5] + "atime" for name in names if name.endswith("-cache")} - names:
            (folder / name).touch()


def drop_damaged_program(warning: str) -> bool:
    """If JAX warns of an entry that it cannot read, delete it, so that JAX writes it again.

    The warning has only the function's name, so that function's other entries go too.
    """
    match, folder = _UNREADABLE.match(warning), os.environ.get(_FOLDER_VARIABLE)
    if not (match and folder):
        return False
    try:
        entries = list(Path(folder).glob(f"{glob.escape(match[1])}-*-cache"))
        for entry in entries:
            entry.unlink(missing_ok=True)
    except OSError:
        return False
    return bool(entries)
