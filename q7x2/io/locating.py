"""Turning a source (a path or a Hub id) into local files, and opening them."""

import os
from dataclasses import replace
from pathlib import Path

from q7x2.errors import ArgumentError, SourceError, UnsupportedError
from q7x2.io import hub, listing
from q7x2.io.gguf.layout import MAGIC
from q7x2.io.gguf.reader import open_gguf
from q7x2.io.paths import expand_home, unreadable
from q7x2.io.safetensors import open_safetensors, safetensors_container
from q7x2.io.stored import Container, MappedFile

_HUB_PREFIX = "hf://"
_FILE_SUFFIXES = (".gguf", ".safetensors", ".bin", ".json")
_PICKLE_MAGICS = (b"PK\x03\x04", b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")


def open_container(source: str | os.PathLike[str]) -> Container:
    """Opens a GGUF file or shard, a safetensors file, a model's folder or a Hub id."""
    path = locate(source)
    try:
        return open_gguf(path) if is_gguf(path) else open_safetensors(path)
    except SourceError:
        listing.refuse_parts([path.name], str(path.absolute().parent))
        raise


def open_headers(source: str | os.PathLike[str], *, tokenizer: bool = True) -> Container:
    """As `open_container`, but no weights are downloaded. Those on the Hub cannot be read.

    With `tokenizer=False`, the tokenizer's files and the model card are not downloaded either.
    """
    if (hub_id := hub_id_of(source)) is None:
        return open_container(source)
    found = hub.preview(hub_id, tokenizer=tokenizer)
    if isinstance(found, Path):
        return open_container(found)
    if found.path in found.files:
        return open_gguf(found.path, found.files)
    files = {path.relative_to(found.path).as_posix(): file for path, file in found.files.items()}
    return replace(safetensors_container(found.path, files, found.index), unfetched=found.unfetched)


def needs_download(source: object) -> bool:
    """Whether a source is a Hub id whose weights are not in the cache. The Hub is not asked."""
    return (hub_id := hub_id_of(source)) is not None and not hub.is_cached(hub_id)


def locate(source: str | os.PathLike[str], *, weights: bool = True) -> Path:
    """The local file or safetensors folder of a source, downloaded if it is a Hub id.

    Hub ids are `owner/name`, `owner/name/path/file.gguf` and `owner/name:Q4_K_M`, with any
    `@revision` after the name. With `weights=False`, only the config and tokenizer of a safetensors
    repository are fetched.
    """
    if not isinstance(source, str | os.PathLike) or source == "":
        raise ArgumentError(f"A source is a path or a Hub id, not {source!r:.80}.")
    if (hub_id := hub_id_of(source)) is not None:
        return hub.fetch(hub_id, weights=weights)
    path = expand_home(source)
    try:
        path.stat()
    except (OSError, ValueError) as error:
        raise SourceError(f"{unreadable(path, error)}{_hub_hint(source)}") from None
    if not path.is_dir():
        return path
    names = listing.file_names(path)
    if not listing.safetensors_files(names) and (models := listing.gguf_models(names)):
        return path / listing.only_gguf_model(models, str(path))[0]
    return path


def is_gguf(path: Path) -> bool:
    """Whether a path from `locate` should be read as GGUF and not as safetensors."""
    if path.is_dir():
        return False
    head = MappedFile(path).head
    if head.startswith(MAGIC):
        return True
    if head[4:8] == bytes(4) and head[8:].lstrip().startswith(b"{"):  # a length, then JSON
        return False
    if head.startswith(_PICKLE_MAGICS):
        raise UnsupportedError(
            f"{path} is a PyTorch pickle or a zip archive. Pickles can run code and are never "
            "loaded: use a safetensors or GGUF version of the model."
        )
    # The content is neither. Go by the suffix, so that the error speaks of the intended format.
    return path.suffix.lower() != ".safetensors"


def hub_id_of(source: object) -> hub.HubId | None:
    """What a source names on the Hub, or None if it is a path."""
    if not isinstance(source, str):
        return None
    hub_id = hub.HubId.parse(source)
    if hub.names_the_hub(source) and not os.path.lexists(source):
        return hub_id
    if hub_id is None or hub_id.repo.lower().endswith(_FILE_SUFFIXES):
        return None
    # "models/tiny" is a path, mistyped or not, wherever there is a folder called "models".
    return None if os.path.lexists(source.partition("/")[0]) else hub_id


def _hub_hint(source: object) -> str:
    """A sentence to add to "no such file", if the user may have meant a Hub id."""
    if not isinstance(source, str):
        return ""
    if hub.HubId.parse(source):
        return f" For the Hub repository of that name, write {_HUB_PREFIX}{source}."
    if "://" in source or ("/" not in source and not source.lower().endswith(_FILE_SUFFIXES)):
        return " A Hub id is owner/name, owner/name:Q4_K_M or owner/name/file.gguf."
    return ""
