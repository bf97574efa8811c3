"""Pipelines of the `tokenizers` library: the steps that several share, and encoding with one."""

import functools
import json
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import Regex, normalizers, pre_tokenizers

from q7x2.errors import Error, SourceError
from q7x2.tokenizer import spelling
from q7x2.tokenizer.escaping import ESCAPE, Controls

Step = dict[str, Any]  # one normalizer, pre-tokenizer or decoder, as `tokenizer.json` has it
RUN_OF_SPACES = {"Regex": " {2,}"}  # the pattern of a normalizer that joins spaces


@contextmanager
def blaming(path: Path | str) -> Iterator[None]:
    """Report any failure of a tokenizer library as a fault of the vocabulary file."""
    try:
        yield
    except (KeyboardInterrupt, SystemExit, MemoryError, Warning, Error):
        raise
    except BaseException as error:  # a Rust panic arrives as a bare BaseException
        raise SourceError(f"{path} is not a valid tokenizer: {str(error)!r:.300}.") from None


def steps(stage: Step | None) -> list[Step]:
    """The steps of one stage of a `tokenizer.json`, such as its normalizer, as a flat list."""
    if not stage:
        return []
    for key in ("normalizers", "pretokenizers", "decoders"):
        if key in stage:
            return [step for inner in stage[key] for step in steps(inner)]
    return [stage]


def steps_of(stage: Any) -> list[Step]:
    """`steps` for a stage of a pipeline that is built already."""
    return [] if stage is None else steps(json.loads(stage.__getstate__()))


def space_marks(has_prefix: bool) -> list[normalizers.Normalizer]:
    """The normalizers that write SentencePiece's mark for each space, and perhaps before a text."""
    prefix = [normalizers.Prepend(spelling.SPACE)] if has_prefix else []
    return [*prefix, normalizers.Replace(" ", spelling.SPACE)]


def byte_level_pipeline(model: tokenizers.models.BPE, *patterns: str) -> tokenizers.Tokenizer:
    """Byte-level BPE that first splits text by each of `patterns` in turn."""
    pipeline = tokenizers.Tokenizer(model)
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns]
    to_letters = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    pipeline.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_letters])
    pipeline.decoder = tokenizers.decoders.ByteLevel()
    return pipeline


class PipelineCodec:
    """The `Codec` of a whole pipeline. Errors blame `origin`.

    The library's decoder gives only whole strings, so tokens are turned into bytes here, which lets
    text be streamed even when a character spans two tokens.
    """

    def __init__(
        self, backend: tokenizers.Tokenizer, origin: Path | str, splits_special: bool = False
    ) -> None:
        self.backend, self.splits_special = backend, splits_special
        self._aliased: tokenizers.Tokenizer | None = None
        self._origin = origin
        self._lock = threading.Lock()
        self._decoders = {step["type"] for step in steps_of(backend.decoder)}
        splitting = {step["type"] for step in steps_of(backend.pre_tokenizer)}
        self._byte_level = "ByteLevel" in self._decoders | splitting
        self.added = backend.get_added_tokens_decoder()
        self.special_ids = frozenset(i for i, token in self.added.items() if token.special)
        self.added_names = {token.content: token.special for token in self.added.values()}
        try:  # a plain letter shows what encoding puts before a text
            probe = self.encode("a", parse_special=True)
        except SourceError:  # a vocabulary with neither that letter nor an unknown token
            probe = []
        has_space = b"".join(map(self.piece, probe)).startswith(b" ")
        self.space_prefix = has_space and not self._byte_level

    def __getstate__(self) -> dict[str, Any]:
        """A lock cannot be pickled, so a copy gets its own."""
        return {name: value for name, value in vars(self).items() if name != "_lock"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.Lock())

    def encode(self, text: str, parse_special: bool) -> list[int]:
        with self._lock, blaming(self._origin):
            backend = self.backend if parse_special else self._plain_backend
            backend.encode_special_tokens = not parse_special
            return backend.encode(text, add_special_tokens=False).ids

    def encode_escaped(self, text: str, controls: Controls) -> list[int]:
        """The control tokens that are not escaped are found under aliases that no text can hold."""
        with self._lock, blaming(self._origin):
            aliases = {n: f"{ESCAPE}<{i}>{ESCAPE}" for i, n in enumerate(sorted(controls.names))}
            self._aliased = self._aliased or self._renamed(aliases)
            parts = [part.replace(ESCAPE, "") for part in controls.pattern.split(text)]
            parts[1::2] = [aliases[name] for name in parts[1::2]]
            return self._aliased.encode("".join(parts), add_special_tokens=False).ids

    def normalizes_into(self, text: str, controls: Controls) -> bool:
        """Whether normalizing may make a control token, as lowercasing does of `<|END|>`."""
        if self.backend.normalizer is None:
            return False
        added = [self.added[i].content for i in self.encode(text, True) if i in self.added]
        return [name for name in added if name in controls.names] != controls.pattern.findall(text)

    def encode_batch(self, texts: list[str]) -> list[list[int]]:
        with self._lock, blaming(self._origin):
            backend = self._plain_backend if self.splits_special else self.backend
            backend.encode_special_tokens = self.splits_special
            encoded = backend.encode_batch_fast(texts, add_special_tokens=False)
        return [each.ids for each in encoded]

    def piece(self, token: int) -> bytes:
        text = self.backend.id_to_token(token)
        if text is None:
            return b""
        if self._byte_level:
            return text.encode() if token in self.added else spelling.byte_level_bytes(text)
        if "WordPiece" not in self._decoders:
            if token in self.special_ids:
                return self.added[token].content.encode()
            if self._decoders & {"ByteFallback", "Metaspace", "Replace"} or spelling.SPACE in text:
                return spelling.sentencepiece_bytes(text)
        # Under any other decoder, a token's text is what it adds after another token.
        with blaming(self._origin):
            once, twice = (
                self.backend.decode([token] * count, skip_special_tokens=False) for count in (1, 2)
            )
        return twice[len(once) :].encode()

    @functools.cached_property
    def _plain_backend(self) -> tokenizers.Tokenizer:
        """A pipeline whose model cannot spell a control token.

        A Unigram model has `</s>` among its pieces, and would pick it for that text.
        """
        if not isinstance(self.backend.model, tokenizers.models.Unigram):
            return self.backend
        # Spaces are marked before the model sees them, so no text matches these names.
        return self._renamed({self.added[i].content: f"\0 {i}" for i in self.special_ids})

    def _renamed(self, names: dict[str, str]) -> tokenizers.Tokenizer:
        """A copy of the pipeline in which some added tokens have other names, and the same ids."""
        spec = json.loads(self.backend.to_str())
        model = spec["model"]
        for token in spec["added_tokens"]:
            token["content"] = names.get(token["content"], token["content"])
        if isinstance(vocab := model["vocab"], dict):
            model["vocab"] = {names.get(token, token): i for token, i in vocab.items()}
        else:
            model["vocab"] = [[names.get(token, token), score] for token, score in vocab]
        if merges := model.get("merges"):
            model["merges"] = [[a, b] for a, b in merges if names.keys().isdisjoint((a, b, a + b))]
        if model.get("unk_token") in names:
            model["unk_token"] = names[model["unk_token"]]
        return tokenizers.Tokenizer.from_str(json.dumps(spec))
