"""Tokenizing with a GGUF's vocabulary.

"Added" tokens, such as `<|im_end|>`, are found in the text as whole strings. The text between them
is split into characters or bytes, and neighbours are merged into tokens.
"""

import re
import unicodedata
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import tokenizers
from tokenizers import Regex, models, normalizers, pre_tokenizers

from q7x2.tokenizer import spelling
from q7x2.tokenizer.chat.templates import ChatTemplates
from q7x2.tokenizer.core import Codec, Tokenizer
from q7x2.tokenizer.encoders.reading import EncoderCodec
from q7x2.tokenizer.encoders.repairs import repaired
from q7x2.tokenizer.sentencepiece import SentencePiece
from q7x2.tokenizer.stops import stop_tokens_from_gguf
from q7x2.tokenizer.vocabulary import (
    CONTROL,
    ENCODER_MODELS,
    NORMAL,
    UNKNOWN,
    UNUSED,
    USER_DEFINED,
    Vocabulary,
)

NEWLINES = r"\n+"
_HEAD_LENGTH = 4  # of an added token: few tokens differ this early, and plain text rarely matches


def from_gguf(metadata: Mapping[str, Any], notes=None) -> Tokenizer:
    """The tokenizer that a GGUF's metadata describes."""
    metadata = repaired(metadata)
    vocabulary = Vocabulary(metadata)
    codec: Codec
    if vocabulary.model in ENCODER_MODELS:
        codec = EncoderCodec(vocabulary, metadata)
    else:
        codec = GgufCodec(vocabulary, added_tokens(vocabulary, metadata))
    return Tokenizer(codec, ChatTemplates(vocabulary.templates, vocabulary.role_names()))


def added_tokens(vocabulary: Vocabulary, metadata: Mapping[str, Any]) -> dict[str, bool]:
    """The tokens that are cut out of text before merging, and whether each is a control token."""
    added = {
        token: kind != USER_DEFINED
        for token, kind in zip(vocabulary.tokens, vocabulary.types, strict=True)
        if kind in (UNKNOWN, CONTROL, USER_DEFINED) and token in vocabulary.ids
    }
    # Some files label stop tokens as normal, which llama.cpp corrects as it loads them.
    for stop in stop_tokens_from_gguf(metadata):
        token = vocabulary.tokens[stop]
        if vocabulary.types[stop] == NORMAL and re.fullmatch(r"<[!-~｜▁]+>|\[[A-Z]+\]", token):
            added[token] = True
    return added


def bpe_backend(
    vocabulary: Vocabulary, ids: dict[str, int], merges: list[tuple[str, str]]
) -> tokenizers.Tokenizer:
    """A `tokenizers` pipeline that normalizes, splits and merges, with no added tokens."""
    splitter, unknown = vocabulary.splitter, vocabulary.role_names().get("unk_token")
    steps: list[Any] = [normalizers.NFC()] if vocabulary.nfc else []
    if vocabulary.model == "gpt2":
        backend = tokenizers.Tokenizer(
            models.BPE(ids, merges, ignore_merges=splitter.ignore_merges)
        )
        cuts = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splitter.patterns]
        to_letters = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        backend.pre_tokenizer = pre_tokenizers.Sequence([*cuts, to_letters])
    else:
        fallback = {"unk_token": unknown} if unknown in ids else {}
        backend = tokenizers.Tokenizer(models.BPE(ids, merges, byte_fallback=True, **fallback))
        if vocabulary.space_prefix:
            steps.append(normalizers.Prepend(spelling.SPACE))
        steps.append(normalizers.Replace(" ", spelling.SPACE))
        if vocabulary.model == "gemma4":
            backend.pre_tokenizer = pre_tokenizers.Split(Regex(NEWLINES), "isolated")
    if steps:
        backend.normalizer = normalizers.Sequence(steps)
    return backend


class GgufCodec:
    """Cuts out the added tokens, then merges the text between them."""

    def __init__(self, vocabulary: Vocabulary, added: dict[str, bool]) -> None:
        self.size = len(vocabulary.tokens)
        self.bos_id = vocabulary.roles.get("bos")
        self.eos_id = vocabulary.roles.get("eos")
        self.prefix, self.suffix = vocabulary.prefix, vocabulary.suffix
        self.separators, self.second_type = vocabulary.separators, vocabulary.second_type
        self.truncates_left = vocabulary.truncates_left
        self.space_prefix = vocabulary.space_prefix
        self.special_ids = frozenset(vocabulary.ids[token] for token in added if added[token])
        self._vocabulary = vocabulary
        longest_first = sorted(added, key=lambda token: -len(token.encode()))
        self._added = {token: added[token] for token in longest_first}
        self._merge = _MERGERS[vocabulary.model](vocabulary)

    def __reduce__(self) -> tuple[type, tuple[Vocabulary, dict[str, bool]]]:
        """The merger is a closure, which cannot be pickled, so a copy builds its own."""
        return type(self), (self._vocabulary, self._added)

    def encode(self, text: str, parse_special: bool) -> list[int]:
        # There can be thousands of added tokens, but few beginnings, so look for those first.
        heads = {head for head in {token[:_HEAD_LENGTH] for token in self._added} if head in text}
        parts: list[str | int] = [text]
        for token, is_control in self._added.items():
            is_wanted = parse_special or not is_control
            if is_wanted and token[:_HEAD_LENGTH] in heads and token in text:
                parts = list(self._cut_out(token, parts))
        ids: list[int] = []
        for part in parts:
            if isinstance(part, int):
                ids.append(part)
            elif part:
                ids += self._merge(
                    unicodedata.normalize("NFC", part) if self._vocabulary.nfc else part
                )
        return ids

    def encode_batch(self, texts: list[str]) -> list[list[int]]:
        return [self.encode(text, parse_special=True) for text in texts]

    def piece(self, token: int) -> bytes:
        text = self._vocabulary.tokens[token]
        if self._vocabulary.types[token] == UNUSED:
            return b""
        if text in self._added:
            return spelling.raw_bytes(text)
        if self._vocabulary.model == "gpt2":
            return spelling.byte_level_bytes(text)
        return spelling.sentencepiece_bytes(text)

    def _cut_out(self, token: str, parts: list[str | int]) -> Iterator[str | int]:
        """`parts`, with each occurrence of `token` in their text replaced by its id."""
        vocabulary = self._vocabulary
        for part in parts:
            if isinstance(part, int):
                yield part
                continue
            texts = part.split(token)
            if vocabulary.strips_left(token):
                texts[:-1] = [text.rstrip(vocabulary.blanks) for text in texts[:-1]]
            yield texts[0]
            for text in texts[1:]:
                yield vocabulary.ids[token]
                yield text.lstrip(vocabulary.blanks) if vocabulary.strips_right(token) else text


Merger = Callable[[str], list[int]]


def _byte_level(vocabulary: Vocabulary) -> Merger:
    # A byte that has no token is dropped, but its neighbours must not merge across it. So it gets
    # a temporary id past the vocabulary's end, which is removed after merging.
    size = len(vocabulary.tokens)
    stand_ins = {letter: size + byte for letter, byte in spelling.BYTE_OF_LETTER.items()}
    backend = bpe_backend(vocabulary, stand_ins | vocabulary.ids, vocabulary.merges)
    return lambda text: [token for token in backend.encode(text).ids if token < size]


def _gemma4(vocabulary: Vocabulary) -> Merger:
    """Gemma 4 merges each line alone, and has single tokens for runs of line breaks."""
    ids = vocabulary.ids
    backend = bpe_backend(vocabulary, ids, vocabulary.merges)

    def merge_run(run: str) -> list[int]:
        return [ids[run]] if run.startswith("\n") and run in ids else backend.encode(run).ids

    return lambda text: [i for run in re.split(f"({NEWLINES})", text) for i in merge_run(run)]


_MERGERS: dict[str, Callable[[Vocabulary], Merger]] = {
    "gpt2": _byte_level,
    "gemma4": _gemma4,
    "llama": lambda vocabulary: SentencePiece(vocabulary).encode,
}
