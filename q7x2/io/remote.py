"""A model on the Hub whose weights are not downloaded. Its headers are read by byte ranges.

huggingface_hub's own `parse_safetensors_file_metadata` is not used because it reads no GGUF and
tells no file's size. With a `RemoteFile`, the usual parsers check the headers of both formats.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from q7x2.errors import SourceError
from q7x2.io.stored import MappedFile

# Takes a file's name, an offset and a count. Gives those bytes, or fewer at the file's end, and
# the size of the whole file.
ReadRange = Callable[[str, int, int], tuple[bytes, int]]

_FIRST_BYTES = 64 << 10  # holds the header of a shard with some 500 tensors
_MOST_VALUE_BYTES = 4 << 20  # enough for a bias or a shape, which binding may look at
_REQUESTS_AT_ONCE = 8


class RemoteFile(MappedFile):
    """A file that would be downloaded to `path`."""

    is_remote = True

    def __init__(self, path: Path, name: str, read_range: ReadRange) -> None:
        self.path, self._name, self._read_range = path, name, read_range
        self._start, self.size = read_range(name, 0, _FIRST_BYTES)
        self._check_head(self._start)

    def buffer(self, least: int | None = None) -> Any:
        wanted, held = min(self.size if least is None else least, self.size), len(self._start)
        if wanted > held:
            # A GGUF does not say how long its header is, so read ahead to keep requests few.
            end = min(max(wanted, held + held // 2, 1 << 20), self.size)
            self._start += self._exactly(held, end - held)
        return self._start

    def view(self, offset: int, size: int) -> np.ndarray:
        if size > _MOST_VALUE_BYTES:
            raise SourceError(f"{self.path} is not downloaded, and its weights are needed.")
        return np.frombuffer(self._exactly(offset, size) if size else b"", np.uint8)

    def _exactly(self, offset: int, count: int) -> bytes:
        data, size = self._read_range(self._name, offset, count)
        if (len(data), size) != (count, self.size):
            raise SourceError(f"{self._name} changed on the Hub while it was read. Try again.")
        return data


def remote_files(
    folder: Path, names: Sequence[str], read_range: ReadRange
) -> dict[Path, MappedFile]:
    """The files `names` by their paths in `folder`. Those that lie there already are mapped."""

    def opened(name: str) -> MappedFile:
        path = folder / name
        return MappedFile(path) if path.exists() else RemoteFile(path, name, read_range)

    with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
        return {file.path: file for file in pool.map(opened, names)}
