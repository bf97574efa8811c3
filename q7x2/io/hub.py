"""Fetches the needed files of a Hugging Face repository, or finds them in the cache."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from http import HTTPStatus
from pathlib import Path
from typing import TypeVar
from urllib.parse import quote, unquote

from q7x2.deferred import deferred
from q7x2.errors import Error, SourceError, warn
from q7x2.io import listing
from q7x2.io.paths import reading
from q7x2.io.remote import remote_files
from q7x2.io.stored import MappedFile
from q7x2.io.terminal import printable

T = TypeVar("T")
Download = Callable[[list[str]], Path]  # fetches files by name, and gives the folder that has them

huggingface_hub = deferred("huggingface_hub")  # slow to import, and unused for local files
constants = deferred("huggingface_hub.constants")
utils = deferred("huggingface_hub.utils")

_TIMEOUT_SECONDS = 10  # to wait for the Hub before the cached copy is used
_RETRIES = 3  # when the Hub is busy and there is no cached copy
_MAIN = "main"
_SITE = re.compile(r"hf://|(https?://)?(www\.)?(hf|huggingface)\.co/", re.IGNORECASE)
_REVISION = r"refs/pr/\d+|\w[\w.%+-]*"
_ID = re.compile(
    rf"""(?P<repo>\w[\w.-]*/\w[\w.-]*)
    (?:(?:@|/(?:resolve|blob|tree)/)(?P<revision>{_REVISION}))?
    (?:/(?P<file>.+\.gguf)(?:\?download=true)? | :(?P<tag>[\w.-]+)(?:@(?P<last>{_REVISION}))?)?""",
    re.ASCII | re.IGNORECASE | re.VERBOSE,
)
_SNAPSHOT = re.compile(r"/models--([^/]+?)--([^/]+)/snapshots/([^/]+)$")
# The files besides the weights that a model needs: its settings, and its tokenizer and templates.
_SETTINGS_FILE = re.compile(
    r"(?!tokenizer)\w*config\.json|modules\.json|config_sentence_transformers\.json|"
    r"\d+_Pooling/config\.json|" + re.escape(listing.INDEX)
)
_TOKENIZER_FILE = re.compile(
    r"(tokenizer\w*config|tokenizer|tekken|vocab|added_tokens|special_tokens_map|chat_template)"
    r"\.json|(additional_chat_templates/)?[\w.-]+\.jinja|tokenizer\.model|merges\.txt|"
    r"vocab\.txt|sentencepiece\.bpe\.model"
)
CARD = "README.md"  # it holds the licence


@dataclass(frozen=True)
class HubId:
    """A repository at a branch, tag or commit, and the path or quantization of one GGUF in it."""

    repo: str
    file: str | None = None
    tag: str | None = None
    revision: str = _MAIN

    @staticmethod
    def parse(text: str) -> "HubId | None":
        """Reads `owner/name@revision:TAG` and its shorter forms, or an address on the Hub."""
        if site := _SITE.match(text):
            text = text[site.end() :].removesuffix("/")
        if (match := _ID.fullmatch(text)) is None:
            return None
        revision = unquote(match["revision"] or match["last"] or _MAIN)
        tag = None if match["tag"] == "latest" else match["tag"]  # Ollama's word for no tag
        file = unquote(match["file"]) if match["file"] and site else match["file"]
        return HubId(match["repo"], file, tag, revision) if listing.is_inside(revision) else None


def names_the_hub(text: str) -> bool:
    """Whether a source starts with `hf://` or the Hub's address, and so cannot be a path."""
    return _SITE.match(text) is not None


@dataclass(frozen=True)
class Preview:
    """A model in a repository, of which only the small files are downloaded.

    Attributes:
        path: The folder of a safetensors model, or where a GGUF's first file would be.
        files: The files of weights, by the paths that they would have.
        index: The safetensors index, if there is one.
        unfetched: The names of the tokenizer's files, if those were left out too.
    """

    path: Path
    files: dict[Path, MappedFile]
    index: dict[str, str]
    unfetched: tuple[str, ...] = ()


def fetch(hub_id: HubId, *, weights: bool = True) -> Path:
    """The local folder or GGUF file of a Hub id, downloaded or updated as needed.

    If the Hub cannot be reached, a complete copy in the cache is used.
    """
    return _asking_the_hub(hub_id, weights, partial(_select, hub_id, weights))


def preview(hub_id: HubId, *, tokenizer: bool) -> Preview | Path:
    """As `fetch`, but the weights stay on the Hub. A path is that of a copy in the cache."""

    def look(names: list[str], download: Download) -> Preview:
        read_range = partial(_read_range, hub_id)
        if _is_gguf(hub_id, names):
            files, folder = _gguf_files(hub_id, names), download([])
            return Preview(folder / files[0], remote_files(folder, files, read_range), {})
        small = _small_files(hub_id, names)
        wanted = [name for name in small if tokenizer or _SETTINGS_FILE.fullmatch(name)]
        folder, left = download(wanted), tuple(name for name in small if name not in wanted)
        files, index = listing.safetensors_weights(folder, names, hub_id.repo)
        return Preview(folder, remote_files(folder, files, read_range), index, left)

    return _asking_the_hub(hub_id, True, look)


def is_cached(hub_id: HubId) -> bool:
    """Whether the cache has the model's weights, at the commit that was last seen."""
    return _from_cache(hub_id, True, _Cache(hub_id).snapshot) is not None


def cache_folder() -> Path:
    return Path(constants.HF_HUB_CACHE).expanduser()


def origin_of(folder: Path) -> HubId | None:
    """The repository and the commit of a folder in the cache, or None for any other folder."""
    match = _SNAPSHOT.search(folder.resolve().as_posix())
    return HubId(f"{match[1]}/{match[2]}", revision=match[3]) if match else None


def _asking_the_hub(
    hub_id: HubId, weights: bool, use: Callable[[list[str], Download], T]
) -> T | Path:
    """What `use` makes of the repository's files or, without the Hub, the path of a cached copy."""
    cache = _Cache(hub_id)
    cached = _from_cache(hub_id, weights, cache.snapshot)
    try:
        commit, names = _list_files(hub_id, retries=0 if cached else _RETRIES)
        return use(names, partial(_download, hub_id, cache, commit))
    except Error:
        raise
    except Exception as error:  # the HTTP client and its errors vary with huggingface_hub's version
        if cached is not None:
            return cached
        for snapshot in cache.earlier_snapshots():
            if (path := _from_cache(hub_id, weights, snapshot)) is not None:
                warn(
                    f"The latest commit of {hub_id.repo} cannot be fetched, so the cached commit "
                    f"{snapshot.name[:10]} is used."
                )
                return path
        raise SourceError(_explain(hub_id, error)) from error


class _Cache:
    """A repository in huggingface_hub's cache, which has a folder for each commit that it saw."""

    def __init__(self, hub_id: HubId) -> None:
        name = "--".join(["models", *hub_id.repo.split("/")])
        self._folder = cache_folder() / name
        self._revision = hub_id.revision

    @property
    def snapshot(self) -> Path:
        """The folder of the commit that the revision stood for when last asked, if it exists."""
        return self.snapshot_of(self._commits().get(self._revision, self._revision))

    def snapshot_of(self, commit: str) -> Path:
        return self._folder / "snapshots" / commit

    def earlier_snapshots(self) -> list[Path]:
        """Folders that the main branch may have stood for before, newest first.

        Fetching any one file moves the branch on, and leaves the other files in the old folder.
        """
        if self._revision != _MAIN:
            return []
        named = self._commits().values()
        unnamed = [path for path in self._folder.glob("snapshots/*") if path.name not in named]
        return sorted(unnamed, key=lambda path: path.stat().st_mtime, reverse=True)

    def _commits(self) -> dict[str, str]:
        refs = self._folder / "refs"
        with reading(refs):
            files = filter(Path.is_file, refs.rglob("[!.]*"))  # not .DS_Store
            return {file.relative_to(refs).as_posix(): file.read_text().strip() for file in files}


def _download(hub_id: HubId, cache: _Cache, commit: str, files: list[str]) -> Path:
    for file in files:
        if not (cache.snapshot.name == commit and (cache.snapshot / file).exists()):
            huggingface_hub.hf_hub_download(hub_id.repo, file, revision=hub_id.revision)
    if not all((cache.snapshot / file).exists() for file in files):
        raise SourceError(f"{hub_id.repo} changed during the download. Try again.")
    return cache.snapshot if files else cache.snapshot_of(commit)


def _read_range(hub_id: HubId, name: str, offset: int, count: int) -> tuple[bytes, int]:
    """Some bytes of a file on the Hub, and the size of the whole file."""
    url = huggingface_hub.hf_hub_url(hub_id.repo, name, revision=hub_id.revision)
    wanted = {"Range": f"bytes={offset}-{offset + count - 1}", "Accept-Encoding": "identity"}
    options = {"timeout": constants.HF_HUB_DOWNLOAD_TIMEOUT, "max_retries": _RETRIES}
    headers = utils.build_hf_headers() | wanted
    try:
        with utils.http_stream_backoff("GET", url, headers=headers, **options) as response:
            utils.hf_raise_for_status(response)
            if response.status_code == HTTPStatus.PARTIAL_CONTENT:
                return response.read(), int(response.headers["Content-Range"].rpartition("/")[2])
            # HTTP lets a server, such as a mirror, answer with the whole file. Stop it early.
            data, position = b"", 0
            for piece in response.iter_bytes():
                data += piece[max(offset - position, 0) : offset + count - position]
                if (position := position + len(piece)) >= offset + count:
                    break
            return data, int(response.headers["Content-Length"])
    except Exception as error:  # as in `_asking_the_hub`, which may have returned by now
        raise SourceError(_explain(hub_id, error)) from error


def _list_files(hub_id: HubId, retries: int) -> tuple[str, list[str]]:
    """The revision's commit and files. `model_info` asks the same, but never tries again."""
    url = f"{constants.ENDPOINT}/api/models/{hub_id.repo}"
    response = utils.http_backoff(
        "GET",
        f"{url}/revision/{quote(hub_id.revision, safe='')}",
        headers=utils.build_hf_headers(),
        timeout=_TIMEOUT_SECONDS,
        max_retries=retries,
        retry_on_exceptions=(),  # without a connection, say so at once
    )
    utils.hf_raise_for_status(response)
    info = huggingface_hub.ModelInfo(**response.json())
    return info.sha, [f.rfilename for f in info.siblings or () if listing.is_inside(f.rfilename)]


def _from_cache(hub_id: HubId, weights: bool, folder: Path) -> Path | None:
    names = [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]
    try:
        return _select(hub_id, weights, names, lambda files: folder)
    except Error:
        return None  # the cached copy is incomplete


def _select(hub_id: HubId, weights: bool, names: list[str], download: Download) -> Path:
    """Choose the files that `hub_id` means among `names`, and `download` them."""
    if _is_gguf(hub_id, names):
        files = _gguf_files(hub_id, names)
        return download(files) / files[0]
    folder = download(small := _small_files(hub_id, names))
    if not weights:
        return folder
    files, _ = listing.safetensors_weights(folder, names, hub_id.repo)
    return download(small + files)


def _is_gguf(hub_id: HubId, names: list[str]) -> bool:
    gguf_only = listing.gguf_models(names) and not listing.safetensors_files(names)
    return bool(hub_id.file or hub_id.tag or gguf_only)


def _small_files(hub_id: HubId, names: list[str]) -> list[str]:
    """The files that go with a safetensors model's weights."""
    small = [n for n in names if _SETTINGS_FILE.fullmatch(n) or _TOKENIZER_FILE.fullmatch(n)]
    if not listing.safetensors_files(names):
        listing.refuse_parts(names, hub_id.repo)
    if not small and not listing.safetensors_files(names):
        raise SourceError(f"{hub_id.repo} holds no safetensors or GGUF model. Check the name.")
    return [*small, CARD] if CARD in names else small


def _gguf_files(hub_id: HubId, names: list[str]) -> list[str]:
    models = listing.gguf_models(names)
    if hub_id.file is not None and hub_id.file in names:
        key = listing.model_key(hub_id.file)
        return sorted(name for name in names if listing.model_key(name) == key)
    # Whole words only: Q2_K is neither IQ2_K nor Q2_K_L.
    wanted = re.escape(hub_id.file or hub_id.tag or "")
    word = re.compile(rf"(?<![a-z0-9]){wanted}(?!\w)", re.IGNORECASE)
    if hub_id.file is not None:
        matches = {}
    elif hub_id.tag is not None:
        matches = {first: files for first, files in models.items() if word.search(first)}
    else:
        matches = models
    if not matches:
        listing.refuse_parts(list(filter(word.search, names)), hub_id.repo)
        remedy = listing.choices(models, hub_id.repo) if models else "It has no GGUF files at all."
        raise SourceError(f"{hub_id.repo} has no GGUF {hub_id.file or hub_id.tag!r}. {remedy}")
    return listing.only_gguf_model(matches, hub_id.repo)


def _explain(hub_id: HubId, error: Exception) -> str:
    """A message that says why the Hub request failed, and what to do."""
    repo, errors = hub_id.repo, deferred("huggingface_hub.errors")
    if isinstance(error, errors.LocalEntryNotFoundError) and isinstance(error.__cause__, Exception):
        error = error.__cause__  # why the file could not be fetched
    detail = printable(str(error).strip().partition("\n")[0]) or type(error).__name__
    if isinstance(error, errors.GatedRepoError):
        return (
            f"{repo} is gated. Accept its terms at https://huggingface.co/{repo}, "
            "then log in with `hf auth login` or set HF_TOKEN."
        )
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        return (
            f"{repo} is neither a local path nor a repository on the Hugging Face Hub. "
            "Check the spelling; for a private repository, log in with `hf auth login`."
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return f"{repo} has no branch, tag or commit {hub_id.revision!r}. Check what follows the @."
    if isinstance(error, errors.OfflineModeIsEnabled):
        return f"{repo} is not in the cache, and HF_HUB_OFFLINE is set. Unset it to download."
    if isinstance(error, errors.HfHubHTTPError):
        status = error.response.status_code
        remedy = "Check your token with `hf auth whoami`" if status in (401, 403) else "Try later"
        return f"The Hugging Face Hub answered HTTP {status} for {repo}. {remedy}."
    if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError):
        return f"Cannot download {repo}: {detail}. Check the cache folder, or move it with HF_HOME."
    return (
        f"The Hugging Face Hub is unreachable ({detail}), and {repo} is not in the cache. "
        "Check the connection, or give a local path."
    )
