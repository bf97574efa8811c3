"""Models on the Hugging Face Hub: downloading their files, or reading only their headers."""

import re
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import partial
from http import HTTPStatus
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote, unquote

import numpy as np

from q7x2.deferred import deferred
from q7x2.errors import Error, SourceError, warn
from q7x2.io import model_files
from q7x2.io.atomic import atomic_write
from q7x2.io.container import Container, MappedFile
from q7x2.io.gguf.reader import open_gguf
from q7x2.io.paths import reading
from q7x2.io.safetensors import safetensors_container
from q7x2.io.terminal import printable
from q7x2.io.text import json_bytes, read_json

T = TypeVar("T")
Download = Callable[[list[str]], Path]  # fetches files by name, and gives the folder that has them

huggingface_hub = deferred("huggingface_hub")  # slow to import, and unused for local files
constants = deferred("huggingface_hub.constants")
errors = deferred("huggingface_hub.errors")
utils = deferred("huggingface_hub.utils")

_TIMEOUT_SECONDS = 10  # to wait for the Hub before the cached copy is used
_RETRIES = 3  # when the Hub is busy and there is no cached copy
_BUSY = (408, 429, 500, 502, 503, 504)  # the statuses to retry; huggingface_hub 1.0 omits 429
MAX_WAIT_SECONDS = 300  # before each retry: the length of the Hub's window for rate limits
_IS_BOUNDED = ContextVar("is_bounded", default=False)
_FIRST_BYTES = 64 << 10  # holds the header of a shard with some 500 tensors
_MAX_VALUE_BYTES = 4 << 20  # enough for a bias or a shape, which binding may look at
_CONCURRENT_REQUESTS = 8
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
    r"sentence_xlm-roberta_config\.json|\d+_(Pooling|Dense|Normalize|LogitScore)/config\.json|"
    r"\d+_Dense/model\.safetensors|" + re.escape(model_files.INDEX)
)
_TOKENIZER_FILE = re.compile(
    r"(tokenizer\w*config|tokenizer|tekken|vocab|added_tokens|special_tokens_map|chat_template)"
    r"\.json|(additional_chat_templates/)?[\w.-]+\.jinja|tokenizer\.model|merges\.txt|"
    r"vocab\.txt|tiktoken\.model|sentencepiece\.bpe\.model"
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
        return (
            HubId(match["repo"], file, tag, revision) if model_files.is_inside(revision) else None
        )


def names_the_hub(text: str) -> bool:
    """Whether a source starts with `hf://` or the Hub's address, and so cannot be a path."""
    return _SITE.match(text) is not None


def fetch(hub_id: HubId, *, weights: bool = True) -> Path:
    """The local folder or GGUF file of a Hub id, downloaded or updated as needed.

    If the Hub cannot be reached, a complete copy in the cache is used.
    """
    return _with_cache_fallback(hub_id, weights, partial(_select, hub_id, weights))


def preview(hub_id: HubId, *, tokenizer: bool) -> Container | Path:
    """The model with its weights left on the Hub or, if those are cached, what `fetch` gives."""

    def open_remote(names: list[str], download: Download) -> Container | Path:
        is_gguf = _is_gguf(hub_id, names)
        small = [] if is_gguf else _small_files(hub_id, names)
        wanted = [name for name in small if tokenizer or _SETTINGS_FILE.fullmatch(name)]
        folder = download(wanted)
        if is_gguf:
            weights = _gguf_files(hub_id, names)
        else:
            weights, index = model_files.safetensors_weights(folder, names, hub_id.repo)
        if all((folder / name).exists() for name in weights):
            return _select(hub_id, True, names, download)

        def open_file(name: str) -> MappedFile:
            path = folder / name
            return MappedFile(path) if path.exists() else _RemoteFile(path, hub_id, name)

        with ThreadPoolExecutor(_CONCURRENT_REQUESTS) as pool:
            files = dict(zip(weights, pool.map(open_file, weights), strict=True))
        if is_gguf:
            return open_gguf(folder / weights[0], {file.path: file for file in files.values()})
        unfetched = tuple(name for name in small if name not in wanted)
        return replace(safetensors_container(folder, files, index), unfetched=unfetched)

    return _with_cache_fallback(hub_id, True, open_remote)


def cache_folder() -> Path:
    return Path(constants.HF_HUB_CACHE).expanduser()


def origin_of(folder: Path) -> HubId | None:
    """The repository and the commit of a folder in the cache, or None for any other folder."""
    match = _SNAPSHOT.search(folder.resolve().as_posix())
    return HubId(f"{match[1]}/{match[2]}", revision=match[3]) if match else None


def _with_cache_fallback(
    hub_id: HubId, weights: bool, use: Callable[[list[str], Download], T]
) -> T | Path:
    """What `use` makes of the repository's files or, without the Hub, the path of a cached copy."""
    cached, commit = _from_cache(hub_id, weights, _cached_snapshot(hub_id)), None
    try:
        with _bounded_waits():
            commit, names = _list_files(hub_id, retries=0 if cached else _RETRIES)
            found = use(names, partial(_download, hub_id, commit))
    except Error:
        raise
    except Exception as error:  # the HTTP client and its errors vary with huggingface_hub's version
        if commit is None and _is_unreachable(error):
            return _cached_copy(hub_id, weights, error)
        hint = " With HF_HUB_OFFLINE=1, the cached copy is used." * bool(cached)
        raise SourceError(_explain(hub_id, error) + hint) from error
    if (snapshot := _repo_folder(hub_id) / "snapshots" / commit).exists():
        with suppress(Error, OSError):  # the listing is there already, or the cache is read-only
            _listing_of(snapshot).parent.mkdir(exist_ok=True)
            with atomic_write(_listing_of(snapshot)) as stream:
                stream.write(json_bytes({"files": names}))
    return found


def _is_unreachable(error: Exception) -> bool:
    """Whether the Hub gave no answer about a repository, as opposed to refusing it."""
    if isinstance(error, errors.HfHubHTTPError):
        status = error.response.status_code
        return status in _BUSY or status >= HTTPStatus.INTERNAL_SERVER_ERROR
    return True


def _cached_copy(hub_id: HubId, weights: bool, error: Exception) -> Path:
    """The newest commit of which the cache has all that is needed."""
    latest, reason = _cached_snapshot(hub_id), _explain(hub_id, error)
    for snapshot in filter(None, [latest, *_earlier_snapshots(hub_id)]):
        if (path := _from_cache(hub_id, weights, snapshot)) is not None:
            is_asked_for = snapshot == latest and isinstance(error, errors.OfflineModeIsEnabled)
            if not (is_asked_for or snapshot.name == hub_id.revision):
                warn(
                    f"The latest commit of {hub_id.repo} cannot be fetched, so the cached commit "
                    f"{snapshot.name[:10]} is used."
                )
            return path
    if latest is not None and (missing := _missing(hub_id, weights, latest)):
        reason += (
            f" Missing: {printable(', '.join(missing[:5]))}. "
            f"To use what is cached as it is, give its folder: {latest}"
        )
    raise SourceError(reason) from error


def _listing_of(snapshot: Path) -> Path:
    """Where the names of a commit's files are kept, to tell offline whether the cache has them."""
    return snapshot.parents[1] / ".q7x2" / f"{snapshot.name}.json"


def _missing(hub_id: HubId, weights: bool, folder: Path) -> list[str]:
    """The small files that a cached safetensors model lacks, or may lack for all that is known."""
    names = _names_in(folder)
    if _is_gguf(hub_id, names):
        return []
    with suppress(SourceError):
        listed = _small_files(hub_id, read_json(_listing_of(folder)).get("files", []))
        return [name for name in listed if name not in (*names, CARD)]
    # Another program filled the cache. `AutoModel` and PEFT ask only for the config and weights,
    # while whatever asked for one of these wanted a generator or the whole model.
    needed = "modules.json" if "config.json" in names else "tokenizer_config.json"
    asked = {*names, *_names_in(folder.parents[1] / ".no_exist" / folder.name)}
    is_unknown = weights and asked.isdisjoint((needed, "generation_config.json", CARD))
    return [f"{needed} and the settings that go with it, if there are any"] * is_unknown


def _names_in(folder: Path) -> list[str]:
    return [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]


class _LongWaitError(Exception):
    """The Hub asks for a longer wait than is worth obeying."""


@contextmanager
def _bounded_waits() -> Iterator[None]:
    """huggingface_hub sleeps as long as a busy server asks, even for days, and has no setting.

    Its HTTP client serves the whole process, so the hook acts only within this block.
    """
    if _refuse_long_wait not in (hooks := utils.get_session().event_hooks["response"]):
        hooks.append(_refuse_long_wait)
    token = _IS_BOUNDED.set(True)
    try:
        yield
    finally:
        _IS_BOUNDED.reset(token)


def _refuse_long_wait(response: Any) -> None:
    if _IS_BOUNDED.get() and response.status_code in _BUSY:
        asked = re.findall(r"^\s*(\d+)\s*$", response.headers.get("Retry-After", ""))
        asked += re.findall(
            r"\br\s*=\s*0\s*;\s*t\s*=\s*(\d+)", response.headers.get("RateLimit", "")
        )
        if (seconds := max(map(float, asked), default=0)) > MAX_WAIT_SECONDS:
            raise _LongWaitError(
                f"The Hugging Face Hub answered HTTP {response.status_code}, and asks for a wait "
                f"of {seconds:,.0f} seconds, over the limit of {MAX_WAIT_SECONDS}. Try later."
            )


def _cached_snapshot(hub_id: HubId) -> Path | None:
    """The cache's folder for the commit that the revision last resolved to, however incomplete."""
    try:
        folder = huggingface_hub.snapshot_download(
            hub_id.repo, revision=hub_id.revision, ignore_patterns="*", local_files_only=True
        )
    except (OSError, ValueError):  # the second, for a name that no repository can have
        return None
    return Path(folder)


def _repo_folder(hub_id: HubId) -> Path:
    return cache_folder() / f"models--{hub_id.repo.replace('/', '--')}"


def _earlier_snapshots(hub_id: HubId) -> list[Path]:
    """Folders that the main branch may have stood for before, newest first.

    Asking for any one file moves the branch on, and leaves the other files in the old folder.
    `scan_cache_dir` omits the whole repository if that request left the new commit without a file.
    """
    if hub_id.revision != _MAIN:
        return []
    folder = _repo_folder(hub_id)
    with reading(folder / "refs"):
        refs = filter(Path.is_file, folder.glob("refs/**/[!.]*"))  # not .DS_Store
        named = {ref.read_text().strip() for ref in refs}
    unnamed = [path for path in folder.glob("snapshots/*") if path.name not in named]
    return sorted(unnamed, key=lambda path: path.stat().st_mtime, reverse=True)


def _download(hub_id: HubId, commit: str, names: list[str]) -> Path:
    if not names:
        return _repo_folder(hub_id) / "snapshots" / commit
    for name in names:
        cached = huggingface_hub.try_to_load_from_cache(hub_id.repo, name, revision=hub_id.revision)
        if not (isinstance(cached, str) and commit in Path(cached).parts):
            huggingface_hub.hf_hub_download(hub_id.repo, name, revision=hub_id.revision)
    folder = _cached_snapshot(hub_id)
    # When a request fails, `hf_hub_download` gives an older commit's file without a word.
    if not (folder and folder.name == commit and all((folder / name).exists() for name in names)):
        raise SourceError(
            f"{hub_id.repo} changed during the download, or its commit {commit[:10]} cannot be "
            "fetched. Try again."
        )
    return folder


def _list_files(hub_id: HubId, retries: int) -> tuple[str, list[str]]:
    """The revision's commit and files. `model_info` asks the same, but never tries again."""
    url = f"{constants.ENDPOINT}/api/models/{hub_id.repo}"
    response = utils.http_backoff(
        "GET",
        f"{url}/revision/{quote(hub_id.revision, safe='')}",
        headers=utils.build_hf_headers(),
        timeout=_TIMEOUT_SECONDS,
        max_retries=retries,
        retry_on_status_codes=_BUSY,
        retry_on_exceptions=(),  # without a connection, say so at once
    )
    utils.hf_raise_for_status(response)
    info = huggingface_hub.ModelInfo(**response.json())
    return info.sha, [
        f.rfilename for f in info.siblings or () if model_files.is_inside(f.rfilename)
    ]


def _from_cache(hub_id: HubId, weights: bool, folder: Path | None) -> Path | None:
    try:
        if folder is None or _missing(hub_id, weights, folder):
            return None
        return _select(hub_id, weights, _names_in(folder), lambda files: folder)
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
    files, _ = model_files.safetensors_weights(folder, names, hub_id.repo)
    return download(small + files)


def _is_gguf(hub_id: HubId, names: list[str]) -> bool:
    return bool(hub_id.file or hub_id.tag) or model_files.has_only_gguf(names)


def _small_files(hub_id: HubId, names: list[str]) -> list[str]:
    """The files that go with a safetensors model's weights."""
    small = [n for n in names if _SETTINGS_FILE.fullmatch(n) or _TOKENIZER_FILE.fullmatch(n)]
    if not model_files.safetensors_files(names):
        model_files.refuse_parts(names, hub_id.repo)
        if not small:
            raise SourceError(f"{hub_id.repo} holds no safetensors or GGUF model. Check the name.")
    return [*small, CARD] if CARD in names else small


def _gguf_files(hub_id: HubId, names: list[str]) -> list[str]:
    models = model_files.gguf_models(names)
    if hub_id.file in names:
        key = model_files.model_key(hub_id.file)
        return sorted(name for name in names if model_files.model_key(name) == key)
    # Whole words only: Q2_K is neither IQ2_K nor Q2_K_L.
    wanted = re.escape(hub_id.file or hub_id.tag or "")
    word = re.compile(rf"(?<![a-z0-9]){wanted}(?!\w)", re.IGNORECASE)
    matches = {first: files for first, files in models.items() if not wanted or word.search(first)}
    if hub_id.file or not matches:
        model_files.refuse_parts(list(filter(word.search, names)), hub_id.repo)
        remedy = model_files.choices(models, hub_id.repo)
        raise SourceError(f"{hub_id.repo} has no GGUF {hub_id.file or hub_id.tag!r}. {remedy}")
    return model_files.only_gguf_model(matches, hub_id.repo)


class _RemoteFile(MappedFile):
    """A file that would be downloaded to `path`. The usual parsers read it by range requests.

    huggingface_hub's `parse_safetensors_file_metadata` reads no GGUF and tells no file's size.
    """

    is_remote = True

    def __init__(self, path: Path, hub_id: HubId, name: str) -> None:
        self.path, self._hub_id, self._name = path, hub_id, name
        self._start, self.size = _read_range(hub_id, name, 0, _FIRST_BYTES)
        self._check_head(self._start)

    def buffer(self, least: int | None = None) -> Any:
        wanted, held = min(self.size if least is None else least, self.size), len(self._start)
        if wanted > held:
            # A GGUF does not say how long its header is, so read ahead to keep requests few.
            end = min(max(wanted, held + held // 2, 1 << 20), self.size)
            self._start += self._read_exactly(held, end - held)
        return self._start

    def view(self, offset: int, size: int) -> np.ndarray:
        if size > _MAX_VALUE_BYTES:
            raise SourceError(f"{self.path} is not downloaded, and its weights are needed.")
        return np.frombuffer(self._read_exactly(offset, size) if size else b"", np.uint8)

    def _read_exactly(self, offset: int, count: int) -> bytes:
        data, size = _read_range(self._hub_id, self._name, offset, count)
        if (len(data), size) != (count, self.size):
            raise SourceError(f"{self._name} changed on the Hub while it was read. Try again.")
        return data


def _read_range(hub_id: HubId, name: str, offset: int, count: int) -> tuple[bytes, int]:
    """Some bytes of a file on the Hub, or fewer at its end, and the size of the whole file.

    `HfFileSystem` would add API requests, and gives the wrong bytes if a server ignores `Range`.
    """
    url = huggingface_hub.hf_hub_url(hub_id.repo, name, revision=hub_id.revision)
    wanted = {"Range": f"bytes={offset}-{offset + count - 1}", "Accept-Encoding": "identity"}
    headers, timeout = utils.build_hf_headers() | wanted, constants.HF_HUB_DOWNLOAD_TIMEOUT
    options = {"timeout": timeout, "max_retries": _RETRIES, "retry_on_status_codes": _BUSY}
    try:
        with (
            _bounded_waits(),
            utils.http_stream_backoff("GET", url, headers=headers, **options) as response,
        ):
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
    except Exception as error:  # as in `_with_cache_fallback`, which may have returned by now
        raise SourceError(_explain(hub_id, error)) from error


def _explain(hub_id: HubId, error: Exception) -> str:
    """A message that says why the Hub request failed, and what to do."""
    repo = hub_id.repo
    if isinstance(error, _LongWaitError):
        return str(error)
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
        return f"The cache lacks files of {repo}, and HF_HUB_OFFLINE is set. Unset it to download."
    if isinstance(error, errors.HfHubHTTPError):
        status = error.response.status_code
        remedy = "Check your token with `hf auth whoami`" if status in (401, 403) else "Try later"
        return f"The Hugging Face Hub answered HTTP {status} for {repo}. {remedy}."
    if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError):
        return f"Cannot download {repo}: {detail}. Check the cache folder, or move it with HF_HOME."
    return (
        f"The Hugging Face Hub is unreachable ({detail}), and the cache lacks files of {repo}. "
        "Check the connection, or give a local path."
    )
