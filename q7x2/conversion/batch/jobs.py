"""Reading and checking a job file: which models to convert, with which recipes, and to where."""

import os
import re
import tomllib
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from q7x2.arguments import checked_count, flattened, suggestion
from q7x2.calibration.self_text import SELF
from q7x2.conversion.options import JOB_OPTIONS, Options
from q7x2.errors import ArgumentError, SourceError, naming_place
from q7x2.io.hub import HubId, names_the_hub
from q7x2.io.paths import StrPath, expand_home
from q7x2.io.text import read_text

MAX_CHARACTERS, MAX_JOBS = 4 << 20, 10_000  # in a job file
_DEFAULT_CTX = 512  # tokens in a chunk, as in llama-imatrix
_UNQUANTIZED = ("F32", "F16", "BF16", "COPY")  # recipes that have no use for text or an imatrix
# What is cut from a file's name to give the model's, such as `-BF16-00001-of-00002.gguf`.
_FILE_ENDING = re.compile(r"([-._](B?F16|F32))?(-\d{5}-of-\d{5})?\.(gguf|safetensors)$", re.I)
# Text pasted from the web has no-break spaces, which TOML refuses outside strings.
_PASTED_SPACES = re.compile(r"""("(?:[^"\\\n]|\\.)*"|'[^'\n]*')|\xa0""")

# The keys of each table. Shared ones may stand at the top of the file, as defaults for its models.
CONVERT_KEYS = tuple(key for key in JOB_OPTIONS if key not in ("quant", "size", "plan"))
RECIPE_KEYS = (*JOB_OPTIONS, "label")
IMATRIX_FLAGS = ("parse_special", "process_output")
_SHARED_KEYS = (
    *("output_dir", "quants", "lora", "text", "chunks", "ctx", *IMATRIX_FLAGS),
    *("check", "eval", "eval_chunks", "card", *CONVERT_KEYS),
)
MODEL_KEYS = ("source", "name", "imatrix", *_SHARED_KEYS)
FILE_KEYS = ("models", *_SHARED_KEYS)
_SWITCHES = (
    *(key for key in JOB_OPTIONS if getattr(Options, key) is False),
    "check",
    *IMATRIX_FLAGS,
)
BACKSLASHES = "Write a Windows path in 'single quotes', or with forward slashes."
_NAME = re.compile(r'(?!\.)[^/\\:*?"<>|]{1,100}')  # what every system allows in a file's name


@dataclass(frozen=True)
class ImatrixJob:
    """An importance matrix that is collected from text, once for all of a model's recipes."""

    path: Path
    text: tuple[Path, ...]
    chunks: int | None
    ctx: int
    flags: tuple[str, ...] = ()  # those of `IMATRIX_FLAGS` that are set


@dataclass(frozen=True)
class Release:
    """What is done with a model's files once they are made.

    Attributes:
        name: The model's.
        texts: What the files are scored on, in `chunks` chunks of `ctx` tokens.
    """

    name: str = ""
    check: bool = False
    texts: tuple[Path, ...] = ()
    chunks: int | None = None
    ctx: int = _DEFAULT_CTX
    parse_special: bool = False
    card: Path | None = None

    @property
    def plot(self) -> Path | None:
        return self.card.with_name(f"{self.card.stem}-kl.png") if self.card and self.texts else None


@dataclass(frozen=True)
class Job:
    """One conversion. `options` are keyword arguments of `convert`."""

    source: str
    path: Path
    quant: str | None  # None where the options give a size or a plan
    imatrix: Path | ImatrixJob | None
    options: dict[str, Any]
    release: Release = Release()

    @property
    def name(self) -> str:
        return self.path.stem

    @property
    def model(self) -> tuple[str, str | None]:
        """The source and any adapter, which together are what the job quantizes."""
        return self.source, self.options.get("lora")

    @property
    def mmproj(self) -> Path | None:
        """The file beside `path` that the vision tower is written to, if any."""
        return self.path.with_name(self.options["mmproj"]) if "mmproj" in self.options else None

    @property
    def is_float_or_copy(self) -> bool:
        return self.quant in _UNQUANTIZED

    @property
    def is_plain(self) -> bool:
        """Whether it quantizes by one of llama.cpp's recipes as it is, with an imatrix or none."""
        changes = ("calibrate", "pure", "tensor_types", "output_type", "embedding_type")
        is_changed = self.quant is None or any(map(self.options.get, changes))
        return not (is_changed or self.is_float_or_copy)

    def options_with(self, spelled: Callable[[str], str]) -> dict[str, Any]:
        """The options, with each local path in them as `spelled` gives it."""

        def each(text: str) -> str:
            return text if text == SELF or "://" in text else spelled(text)

        options, keys = self.options, ("lora", "plan", "chat_template")
        paths: dict[str, Any] = {key: each(options[key]) for key in keys if key in options}
        if "calibrate" in options:
            paths["calibrate"] = list(map(each, options["calibrate"]))
        return options | paths


def read_jobs(path: StrPath) -> list[Job]:
    """Read a job file, and check all that can be checked without opening a model.

    Args:
        path: A TOML file. Paths in it are relative to its folder.

    Returns:
        A job for each recipe of each model, in the file's order.

    Example:
        This file gives two jobs, which write `out/model-Q4_K_M.gguf` and `out/model-Q8_0.gguf`:

        ```toml
        output_dir = "out"

        [[models]]
        source = "model-BF16.gguf"
        quants = ["Q4_K_M", "Q8_0"]
        ```
    """
    file, text = expand_home(path).absolute(), read_text(path, MAX_CHARACTERS)
    try:
        document = tomllib.loads(_PASTED_SPACES.sub(lambda match: match[1] or " ", text))
    except (ValueError, RecursionError) as error:
        hint = BACKSLASHES if "\\" in text else "Check its quotes and brackets."
        raise SourceError(f"{path} is not valid TOML: {error}. {hint}") from None

    jobs: list[Job] = []
    with naming_place(path):
        shared = checked_table(document, FILE_KEYS)
        if not (models := shared.pop("models", None)):
            raise ArgumentError("There are no jobs. Add a [[models]] table with source and quants.")
        for number, model in enumerate(models, 1):
            with naming_place(f"model {number}"):
                jobs += _model_jobs(
                    _inheriting(shared, checked_table(model, MODEL_KEYS)), file.parent
                )
            if len(jobs) > MAX_JOBS:
                raise ArgumentError(f"There are over {MAX_JOBS:,} jobs. Split the file.")
        _check_distinct(jobs)
    return jobs


def _model_jobs(model: Mapping[str, Any], folder: Path) -> Iterator[Job]:
    """The jobs of one `[[models]]` table. `folder` is the job file's."""
    source = _source(_required(model, "source"), folder)
    hub_id = HubId.parse(source) if names_the_hub(source) else None
    last_part = Path((hub_id.file or hub_id.repo) if hub_id else source).name
    name = model.get("name") or _FILE_ENDING.sub("", last_part.partition(":")[0])
    output = _path(model.get("output_dir", "."), folder)
    imatrix: Path | ImatrixJob | None = None
    if "imatrix" in model:
        imatrix = _path(model["imatrix"], folder)
    elif model.get("text"):
        text = tuple(_path(entry, folder) for entry in model["text"])
        target = output / f"{name}.imatrix.gguf"
        flags, ctx = tuple(filter(model.get, IMATRIX_FLAGS)), model.get("ctx", _DEFAULT_CTX)
        imatrix = ImatrixJob(target, text, model.get("chunks"), ctx, flags)
    release = _release(model, name, output, folder)

    for entry in _required(model, "quants"):
        recipe = checked_table(entry if isinstance(entry, dict) else {"quant": entry}, RECIPE_KEYS)
        if len(ways := [key for key in ("quant", "size", "plan") if key in recipe]) > 1:
            raise ArgumentError(f"A recipe has a {ways[0]} or a {ways[1]}, but not both.")
        quant = None if "size" in recipe or "plan" in recipe else _required(recipe, "quant")
        options = _convert_options(_inheriting(model, recipe), quant, folder)
        uses_imatrix = quant not in _UNQUANTIZED and "calibrate" not in options
        label = recipe.get("label") or quant or recipe.get("size") or Path(options["plan"]).stem
        path = output / f"{name}-{label}.gguf"
        if mmproj := options.pop("mmproj", False):
            options["mmproj"] = f"mmproj-{path.name}" if mmproj is True else mmproj
        yield Job(source, path, quant, imatrix if uses_imatrix else None, options, release)


def _inheriting(outer: Mapping[str, Any], inner: Mapping[str, Any]) -> dict[str, Any]:
    """The inner table's settings win. Overrides add up, key by key."""
    overrides = outer.get("override_kv", {}) | inner.get("override_kv", {})
    settings = {**outer, **inner, "override_kv": overrides}
    return {key: value for key, value in settings.items() if key != "override_kv" or value}


def _release(model: Mapping[str, Any], name: str, output: Path, folder: Path) -> Release:
    if "eval_chunks" in model and "eval" not in model:
        raise ArgumentError("eval_chunks counts the text of eval, which is missing.")
    if not any(map(model.get, ("check", "eval", "card"))):
        return Release()
    card = "README.md" if model.get("card") is True else model.get("card")
    return Release(
        name,
        check=model.get("check", False),
        texts=tuple(_path(entry, folder) for entry in model.get("eval", ())),
        chunks=model.get("eval_chunks"),
        ctx=model.get("ctx", _DEFAULT_CTX),
        parse_special=model.get("parse_special", False),
        card=output / card if card else None,
    )


def _convert_options(
    settings: Mapping[str, Any], quant: str | None, folder: Path
) -> dict[str, Any]:
    options = {key: value for key, value in settings.items() if key in (*CONVERT_KEYS, "size")}
    for key in settings.keys() & {"plan", "chat_template"}:
        options[key] = str(_path(settings[key], folder))
    if "lora" in settings:
        options["lora"] = _source(settings["lora"], folder)
    texts = options.pop("calibrate", None)
    if options.pop("rebalance", False) and quant not in _UNQUANTIZED:
        options["rebalance"], texts = True, texts or [SELF]
    if (
        options.pop("text_only", False)
        and texts
        and SELF not in texts
        and quant not in _UNQUANTIZED
    ):
        options["text_only"] = True
    if texts and quant not in _UNQUANTIZED:
        options["calibrate"] = [t if t == SELF else str(_path(t, folder)) for t in texts]
    # A size implies calibration, unless there is an imatrix, whose text `chunks` then counts.
    is_implied = "size" in options and not (settings.get("imatrix") or settings.get("text"))
    if "chunks" in settings and ("calibrate" in options or is_implied):
        options["chunks"] = settings["chunks"]
    return options


def _required(table: Mapping[str, Any], key: str) -> Any:
    if not table.get(key):
        raise ArgumentError(f"The key {key!r} is missing or empty.")
    return table[key]


def _path(text: str, folder: Path) -> Path:
    return Path(os.path.realpath(folder) / expand_home(text.replace("\\", "/")))


def _source(text: str, folder: Path) -> str:
    """An absolute path or an explicit Hub id, so that the working folder does not matter."""
    if names_the_hub(text) and not os.path.lexists(folder / text):
        return text if "://" in text else f"https://{text}"
    hub_id = HubId.parse(text)
    # "models/tiny" is a path if there is a folder "models" beside the job file.
    if (
        hub_id
        and not _FILE_ENDING.search(hub_id.repo)
        and not (folder / text.split("/")[0]).exists()
    ):
        return f"hf://{text}"
    return str(_path(text, folder))


def _check_distinct(jobs: list[Job]) -> None:
    """Refuse two jobs with one output. Jobs may share an imatrix that they collect alike."""
    makers: dict[str, object] = {}
    for number, job in enumerate(jobs):
        outputs: dict[Path, object] = {job.path: number}
        if job.mmproj is not None:
            outputs[job.mmproj] = number, "mmproj"
        if isinstance(job.imatrix, ImatrixJob):
            outputs[job.imatrix.path] = job.model, job.imatrix
        if job.release.card is not None:
            outputs[job.release.card] = job.model, job.release
        for path, maker in outputs.items():
            try:
                real_path = os.path.realpath(path)
            except UnicodeEncodeError as error:
                raise ArgumentError(
                    f"This locale allows only {error.encoding} in a file's name, unlike {path}. "
                    "Set PYTHONUTF8=1, or choose another name."
                ) from None
            if makers.setdefault(real_path.casefold(), maker) != maker:
                if path == job.release.card:
                    raise ArgumentError(
                        f"Two models would write the card {path}. Give each its own output_dir, "
                        'or its own name for it: card = "small.md".'
                    )
                if path == job.mmproj:
                    raise ArgumentError(
                        f"Two outputs would be {path.name}. Name that mmproj in one recipe alone, "
                        "or write mmproj = true to give each recipe its own."
                    )
                raise ArgumentError(
                    f"Two jobs would write {path.name}. Give a model another name, "
                    'or a recipe a label: {quant = "Q4_K_M", label = "small"}.'
                )


def checked_table(table: object, keys: Collection[str]) -> dict[str, Any]:
    """A table with its keys in one spelling and its values checked."""
    if not isinstance(table, dict):
        raise ArgumentError(f"Expected a [[models]] table, not {table!r:.60}.")
    checked = {}
    for written, value in table.items():
        key = re.sub(r"[\s-]+", "_", written.strip().lower())
        if key not in keys:
            misplaced = key in MODEL_KEYS and keys == FILE_KEYS
            hint = " It belongs under [[models]]." if misplaced else suggestion(key, keys)
            raise ArgumentError(
                f"Unknown key {written!r:.60}.{hint} The keys here are {', '.join(keys)}."
            )
        if key in checked:
            raise ArgumentError(f"The key {key!r} is given twice. Remove one.")
        checked[key] = _checked_value(key, value)
    if "imatrix" in checked and checked.get("text"):
        raise ArgumentError("Give an imatrix, or the text to collect one from, but not both.")
    return checked


def _checked_value(key: str, value: Any) -> Any:
    entries = value if isinstance(value, list) else [value]
    match key:
        case "models" | "quants":
            return entries
        case "text" | "calibrate" | "eval":
            return [_checked_text(key, entry) for entry in entries]
        case _ if key in _SWITCHES:
            if not isinstance(value, bool):
                raise ArgumentError(f"{key} must be true or false, unquoted, not {value!r:.60}.")
            return value
        case "chunks" | "eval_chunks" | "ctx" | "split_max_tensors" | "seed":
            is_quoted = isinstance(value, str) and re.fullmatch(r"\s*\d{1,18}\s*", value)
            least = 0 if key == "seed" else 1
            return checked_count(key, int(value) if is_quoted else value, least)
        case "override_kv":  # TOML reads an unquoted `general.name` as a table in a table
            return JOB_OPTIONS[key](flattened(value) if isinstance(value, dict) else entries)
        case "size" | "split_max_size" | "tensor_types":
            return JOB_OPTIONS[key](value)
        case _ if check := JOB_OPTIONS.get(key):
            return check(_checked_text(key, value))
        case "mmproj" | "card" if isinstance(value, bool):
            return value
        case "mmproj" | "card" if not _NAME.fullmatch(_checked_text(key, value)):
            raise ArgumentError(
                f"{key} is true, or a file's name in output_dir, not {value!r:.60}."
            )
        case "card" if not value.strip().lower().endswith(".md"):
            raise ArgumentError(f"card is true, or a name that ends in .md, not {value!r:.60}.")
        case "name" | "label" if not _NAME.fullmatch(_checked_text(key, value)):
            raise ArgumentError(
                f"{key} {value!r:.60} is part of a file's name. Keep it short, with no / or :."
            )
    return _checked_text(key, value)


def _checked_text(key: str, value: object) -> str:
    if not isinstance(value, str) or not value.strip():
        raise ArgumentError(f"{key} must be some text in quotes, not {value!r:.60}.")
    if re.search(r"[\x00-\x1f]", value.strip()):  # TOML reads "models\tiny" as holding a tab
        raise ArgumentError(f"{key} {value!r:.80} holds a control character. {BACKSLASHES}")
    return value.strip()
