"""A `tokenizers` pipeline from whichever vocabulary file a folder has."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from q7x2.errors import Error, SourceError, UnsupportedError, warn
from q7x2.io.text import read_json, read_text
from q7x2.tokenizer.files import encoders, sentencepiece_model, tekken
from q7x2.tokenizer.files.additions import add_tokens, listed_tokens
from q7x2.tokenizer.files.settings import flag
from q7x2.tokenizer.spelling import SPACE
from q7x2.tokenizer.splitters import SPLITTERS

_SPLITTER_OF_CLASS = {
    "GPT2Tokenizer": "gpt-2",
    "Qwen2Tokenizer": "qwen2",
    encoders.ROBERTA: "gpt-2",
}


@dataclass(frozen=True)
class Backend:
    """A folder's pipeline, and what its vocabulary file says besides.

    Attributes:
        path: The vocabulary file.
        roles: Settings such as `"bos_token": "<s>"`, for where tokenizer_config.json has none.
        adds_bos: Whether BOS goes before a text, if neither the pipeline nor the settings say.
        scores: SentencePiece's own scores by id, which the pipeline's merges only imitate.
    """

    pipeline: Tokenizer
    path: Path
    roles: dict[str, str] = field(default_factory=dict)
    adds_bos: bool = False
    scores: list[float] | None = None


def vocabulary_file(folder: Path) -> Path | None:
    """The file that the folder's tokenizer is read from, if it has one."""
    return next((folder / name for name in _READERS if (folder / name).is_file()), None)


def read_backend(folder: Path, settings: dict[str, Any]) -> Backend:
    """The folder's pipeline, with the tokens that `settings` add."""
    if (path := vocabulary_file(folder)) is None:
        raise SourceError(
            f"{folder} has no tokenizer.json, nor any of {', '.join(list(_READERS)[1:])}. "
            "Copy the tokenizer's files from the base model."
        )
    with blaming(path):
        backend = _READERS[path.name](path, settings)
        add_tokens(backend.pipeline, folder, settings)
    if flag(settings, "split_special_tokens"):
        warn(f"split_special_tokens in {folder} is not applied. Encode with parse_special=False.")
    return backend


@contextmanager
def blaming(path: Path | str) -> Iterator[None]:
    """Report any failure of a tokenizer library as a fault of the vocabulary file."""
    try:
        yield
    except (KeyboardInterrupt, SystemExit, MemoryError, Warning, Error):
        raise
    except BaseException as error:  # a Rust panic arrives as a bare BaseException
        raise SourceError(f"{path} is not a valid tokenizer: {str(error)!r:.300}.") from None


def steps(stage: dict[str, Any] | None) -> list[dict[str, Any]]:
    """The steps of one stage of a `tokenizer.json`, such as its normalizer, as a flat list."""
    if not stage:
        return []
    for key in ("normalizers", "pretokenizers", "decoders"):
        if key in stage:
            return [step for inner in stage[key] for step in steps(inner)]
    return [stage]


def steps_of(stage: Any) -> list[dict[str, Any]]:
    """`steps` for a stage of a pipeline that is built already."""
    return [] if stage is None else steps(json.loads(stage.__getstate__()))


def _tokenizer_json(path: Path, settings: dict[str, Any]) -> Backend:
    # Any padding, truncation or dropout in the file is left over from training. Turn it off.
    spec = read_json(path)
    spec.update(padding=None, truncation=None)
    if isinstance(spec.get("model"), dict):
        spec["model"].pop("dropout", None)
    pipeline = Tokenizer.from_str(json.dumps(spec))
    _apply_prefix_setting(pipeline, path, settings)
    return Backend(pipeline, path, encoders.apply_class(pipeline, path.parent, settings))


def _apply_prefix_setting(pipeline: Tokenizer, path: Path, settings: dict[str, Any]) -> None:
    """Let `add_prefix_space` overrule tokenizer.json, in the class where transformers does."""
    wanted, kind = flag(settings, "add_prefix_space"), str(settings.get("tokenizer_class"))
    stages = steps_of(pipeline.normalizer) + steps_of(pipeline.pre_tokenizer)
    has_prefix = any(
        step["type"] == "Prepend"
        or step.get("prepend_scheme", "never") != "never"
        or step.get("add_prefix_space")
        for step in stages
    )
    if wanted in (None, has_prefix):
        return
    if kind.startswith("Llama") and {s["type"] for s in stages} <= {
        "Prepend",
        "Replace",
        "Metaspace",
    }:
        marks = [normalizers.Prepend(SPACE)] if wanted else []
        pipeline.normalizer = normalizers.Sequence([*marks, normalizers.Replace(" ", SPACE)])
        pipeline.pre_tokenizer = None
    elif kind.startswith(("GPT2", "Qwen")):
        warn(f"tokenizer_config.json and {path} disagree on add_prefix_space. The second is used.")


def _sentencepiece(path: Path, settings: dict[str, Any]) -> Backend:
    names = {i: token.content for i, token in listed_tokens(path.parent, settings).items()}
    pipeline, roles, scores = sentencepiece_model.read(
        path, names, flag(settings, "add_prefix_space")
    )
    return Backend(pipeline, path, roles, adds_bos=True, scores=scores)


def _tekken(path: Path, settings: dict[str, Any]) -> Backend:
    ids, merges, pattern, special = tekken.read(path)
    pipeline = _byte_level(models.BPE(ids, merges, ignore_merges=True), pattern)
    pipeline.add_special_tokens(special)
    roles = {role: name for role, name in tekken.ROLES.items() if name in ids}
    return Backend(pipeline, path, roles, adds_bos=True)


def _vocab_and_merges(path: Path, settings: dict[str, Any]) -> Backend:
    """These files do not say how text is split, so that goes by the tokenizer's class."""
    kind = encoders.tokenizer_class(path.parent, settings)
    if kind is None or (splitter := _SPLITTER_OF_CLASS.get(kind)) is None:
        raise UnsupportedError(
            f"{path.parent} has only vocab.json, and q7x2 does not know how its tokenizer_class "
            f"{kind!r:.60} splits text. Make tokenizer.json with AutoTokenizer.save_pretrained."
        )
    lines = read_text(path.with_name("merges.txt")).split("\n")
    pairs = [line.split(" ") for line in lines if line and not line.startswith("#version")]
    merges = [(left, right) for left, right in pairs]
    pipeline = _byte_level(models.BPE(read_json(path), merges), *SPLITTERS[splitter].patterns)
    if splitter == "qwen2":
        pipeline.normalizer = normalizers.NFC()
    if kind == encoders.ROBERTA:
        has_prefix = bool(flag(settings, "add_prefix_space"))
        pipeline.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=has_prefix)
        return Backend(pipeline, path, encoders.surround_as_roberta(pipeline, path, settings))
    return Backend(pipeline, path)


def _bert(path: Path, settings: dict[str, Any]) -> Backend:
    pipeline, roles = encoders.read_bert(path, settings)
    return Backend(pipeline, path, roles)


def _xlm_roberta(path: Path, settings: dict[str, Any]) -> Backend:
    pipeline, roles = encoders.read_xlm_roberta(path, settings)
    return Backend(pipeline, path, roles)


def _byte_level(model: models.BPE, pattern: str) -> Tokenizer:
    pipeline = Tokenizer(model)
    to_letters = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    split = pre_tokenizers.Split(Regex(pattern), "isolated")
    pipeline.pre_tokenizer = pre_tokenizers.Sequence([split, to_letters])
    pipeline.decoder = decoders.ByteLevel()
    return pipeline


# The first of these files that a folder has is read.
_READERS: dict[str, Callable[[Path, dict[str, Any]], Backend]] = {
    "tokenizer.json": _tokenizer_json,
    "tekken.json": _tekken,
    "tokenizer.model": _sentencepiece,
    "vocab.json": _vocab_and_merges,
    "sentencepiece.bpe.model": _xlm_roberta,
    "vocab.txt": _bert,
}
VOCABULARY_FILES = tuple(_READERS)
