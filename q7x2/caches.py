"""Where results that can be computed again are kept between runs."""

import os
from pathlib import Path


def cache_folder(name: str) -> Path | None:
    """A folder in the user's cache. A read-only or missing home gives None, and only costs time."""
    try:
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "q7x2" / name
        folder.mkdir(parents=True, exist_ok=True)
    except (OSError, RuntimeError):
        return None
    return folder
