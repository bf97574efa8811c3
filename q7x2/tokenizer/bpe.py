"""Encoding with a GGUF's BPE vocabulary: byte-level, SentencePiece or Gemma 4's.

Added tokens, such as `<|im_end|>`, are found in the text as whole strings. The text between them is
split into characters or bytes, and neighbours are merged into tokens.
"""

import heapq
import re
import unicodedata
from collections.abc import Callable, Collection, Iterator
from typing import Any

import tokenizers
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers

from q7x2.errors import ArgumentError
from q7x2.tokenizer import spelling
from q7x2.tokenizer.escaping import ESCAPE, Controls
from q7x2.tokenizer.pipeline import byte_level_pipeline, space_marks
from q7x2.tokenizer.spelling import SPACE
from q7x2.tokenizer.vocabulary import UNUSED, Vocabulary

NEWLINES = r"\n+"
_HEAD_LENGTH = 4  # of an added token: few tokens differ this early, and plain text rarely matches


def _merging_pipeline(
    vocabulary: Vocabulary, ids: dict[str, int], merges: list[tuple[str, str]]
) -> tokenizers.Tokenizer:
    """A pipeline that normalizes, splits, merges and decodes, with no added tokens."""
    splitter, unknown = vocabulary.splitter, vocabulary.role_names().get("unk_token")
    normalizing: list[Any] = [normalizers.NFC()] if vocabulary.nfc else []
    if vocabulary.model == "gpt2":
        model = models.BPE(ids, merges, ignore_merges=splitter.ignore_merges)
        backend = byte_level_pipeline(model, *splitter.patterns)
    else:
        fallback = {"unk_token": unknown} if unknown in ids else {}
        backend = tokenizers.Tokenizer(models.BPE(ids, merges, byte_fallback=True, **fallback))
        normalizing += space_marks(vocabulary.space_prefix)
        if vocabulary.model == "gemma4":
            backend.pre_tokenizer = pre_tokenizers.Split(Regex(NEWLINES), "isolated")
        decoding = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
        strip = [decoders.Strip(" ", left=1)] if vocabulary.space_prefix else []
        backend.decoder = decoders.Sequence([*decoding, *strip])
    if normalizing:
        backend.normalizer = normalizers.Sequence(normalizing)
    return backend


def bpe_pipeline(vocabulary: Vocabulary) -> tokenizers.Tokenizer:
    """The pipeline for a `tokenizer.json`, but for its post-processor."""
    tokens = list(vocabulary.tokens)
    # Drop the placeholders that stand for the embedding's padding rows.
    while len(tokens) > 1 and tokens[-1] == f"[PAD{len(tokens) - 1}]":
        tokens.pop()
    # Every id needs a name that JSON can hold, or the ids after it shift.
    ids = {token if token in vocabulary.ids else f"[PAD{i}]": i for i, token in enumerate(tokens)}
    merges = vocabulary.merges
    if vocabulary.model == "llama":
        merges = merges_from_scores(vocabulary.ids, vocabulary.scores)
    merges = [(a, b) for a, b in merges if a in ids and b in ids and a + b in ids]
    backend = _merging_pipeline(vocabulary, ids, merges)
    backend.add_tokens([vocabulary.added_token(token, token) for token in vocabulary.added])
    return backend


class BpeCodec:
    """Cuts out the added tokens, then merges the text between them."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        added = vocabulary.added
        self.space_prefix, self.splits_special = vocabulary.space_prefix, vocabulary.splits_special
        self.added_names = added
        self.special_ids = frozenset(vocabulary.ids[token] for token in added if added[token])
        self._vocabulary, self._merge = vocabulary, _merger(vocabulary)
        self._added = dict(sorted(added.items(), key=lambda item: -len(item[0].encode())))

    def __reduce__(self) -> tuple[type, tuple[Vocabulary]]:
        """The merger is a closure, which cannot be pickled, so a copy builds its own."""
        return type(self), (self._vocabulary,)

    def encode(self, text: str, parse_special: bool, escape: str = "") -> list[int]:
        # There can be thousands of added tokens, but few beginnings, so look for those first.
        heads = {head for head in {token[:_HEAD_LENGTH] for token in self._added} if head in text}
        parts: list[str | int] = [text]
        for token, is_control in self._added.items():  # the longest first
            is_wanted = parse_special or not is_control
            if is_wanted and token[:_HEAD_LENGTH] in heads and token in text:
                parts = list(self._cut_out(token, parts))
        ids: list[int] = []
        for part in parts:
            if isinstance(part, int):
                ids.append(part)
            elif part := part.replace(escape, ""):
                normalized = unicodedata.normalize("NFC", part) if self._vocabulary.nfc else part
                ids += self._merge(normalized)
        return ids

    def encode_escaped(self, text: str, controls: Controls) -> list[int]:
        return self.encode(text, True, ESCAPE)

    def normalizes_into(self, text: str, controls: Controls) -> bool:
        """Never, since added tokens are cut out first."""
        return False

    def encode_batch(self, texts: list[str]) -> list[list[int]]:
        return [self.encode(text, not self.splits_special) for text in texts]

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


def _merger(vocabulary: Vocabulary) -> Callable[[str], list[int]]:
    ids, size = vocabulary.ids, len(vocabulary.tokens)
    if vocabulary.model == "llama":
        return SentencePiece(vocabulary).encode
    if vocabulary.model == "gpt2":
        # A byte that has no token is dropped, but its neighbours must not merge across it. So it
        # gets a temporary id past the vocabulary's end, which is removed after merging.
        stand_ins = {letter: size + byte for letter, byte in spelling.BYTE_OF_LETTER.items()}
        backend = _merging_pipeline(vocabulary, stand_ins | ids, vocabulary.merges)
        return lambda text: [token for token in backend.encode(text).ids if token < size]

    # Gemma 4 merges each line alone, and has single tokens for runs of line breaks.
    backend = _merging_pipeline(vocabulary, ids, vocabulary.merges)

    def merge_run(run: str) -> list[int]:
        return [ids[run]] if run.startswith("\n") and run in ids else backend.encode(run).ids

    return lambda text: [i for run in re.split(f"({NEWLINES})", text) for i in merge_run(run)]


class SentencePiece:
    """Merges by score, for text that has no added tokens in it.

    This is written by hand because `tokenizers` merges by rank, and ranks cannot tie while scores
    can. Llama's runs of spaces share one score, and so do all tokens of a file that was converted
    without `tokenizer.model`.
    """

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        # For speed, text is cut into words, and each distinct word is merged once. It is safe to
        # cut before a space, unless some token has the preceding character followed by a space.
        # Those characters are the "joiners".
        joiners = set(re.findall(f"(?s)(?=([^\0]){SPACE})", "\0".join(vocabulary.ids)))
        self._word_start = re.compile(f"(?<![\0{re.escape(''.join(joiners))}])(?={SPACE})")

    def encode(self, text: str) -> list[int]:
        if self._vocabulary.space_prefix:
            text = " " + text
        words = self._word_start.split(text.replace(" ", SPACE))
        encoded = {
            word: [token for piece in self._merge(word) for token in self._ids(piece)]
            for word in set(words)
        }
        return [token for word in words for token in encoded[word]]

    def _merge(self, word: str) -> list[str]:
        """Join neighbours until none form a token: the best score first, the leftmost on ties."""
        ids, scores = self._vocabulary.ids, self._vocabulary.scores
        # The current pieces are spans of `word`. The heap holds possible merges, of which some
        # are out of date by the time that they are popped.
        end_of = {start: start + 1 for start in range(len(word))}
        start_of = {end: start for start, end in end_of.items()}
        offers: list[tuple[float, int, int, int]] = []

        def offer(cut: int) -> None:
            if cut in start_of and cut in end_of:
                start, end = start_of[cut], end_of[cut]
                token = ids.get(piece := word[start:end])
                if token is not None and not self._vocabulary.added.get(piece):  # no control token
                    heapq.heappush(offers, (-scores[token], start, cut, end))

        for cut in range(1, len(word)):
            offer(cut)
        while offers:
            _, start, cut, end = heapq.heappop(offers)
            if start_of.get(cut) == start and end_of.get(cut) == end:
                del start_of[cut], end_of[cut]
                end_of[start], start_of[end] = end, start
                offer(start)
                offer(end)
        return [word[start:end] for start, end in end_of.items()]

    def _ids(self, piece: str) -> list[int]:
        ids = self._vocabulary.ids
        if piece in ids:
            return [ids[piece]]
        try:
            return [ids[f"<0x{byte:02X}>"] for byte in piece.encode()]
        except KeyError:
            if "unk" not in self._vocabulary.roles:
                raise ArgumentError(f"The vocabulary has no token for {piece!r}.") from None
            return [self._vocabulary.roles["unk"]]


def possible_merges(tokens: Collection[str]) -> list[tuple[str, str]]:
    """Every way to cut one of the tokens into two others."""
    lengths = sorted(set(map(len, tokens)))
    return [
        (token[:cut], token[cut:])
        for token in tokens
        for cut in lengths[: len(token)]
        if token[:cut] in tokens and token[cut:] in tokens
    ]


def merges_from_scores(ids: dict[str, int], scores: list[float]) -> list[tuple[str, str]]:
    """A ranked list of merges that imitates the scores, with the best score first."""
    # SentencePiece breaks ties by taking the leftmost pair. Ranks cannot say that, but the pair
    # with the longer left part is usually the same one.
    return sorted(
        possible_merges(ids), key=lambda pair: (-scores[ids[pair[0] + pair[1]]], -len(pair[0]))
    )
