"""Replies that fit a JSON Schema: llguidance says which tokens may come next."""

import json
from collections.abc import Mapping
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from q7x2.errors import ArgumentError, Error, UnsupportedError
from q7x2.tokenizer import Tokenizer

try:
    from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper
except ImportError:
    raise UnsupportedError('A schema needs llguidance: pip install "q7x2[grammar]".') from None

MOST_SCHEMA_CHARACTERS = 1 << 20
# Given free whitespace, a small model may write nothing else.
_SPACING: Any = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_STRICT: Any = {"lenient": False, "coerce_one_of": False}  # or a schema could switch checks off


class Grammar:
    """Where one reply stands in its schema.

    Args:
        stop_tokens: These end the reply, and are allowed only where its JSON is complete.
        vocab_size: The model's, which may differ from the tokenizer's.
    """

    def __init__(
        self, schema: Any, tokenizer: Tokenizer, stop_tokens: frozenset[int], vocab_size: int
    ) -> None:
        if not isinstance(schema, Mapping):
            raise ArgumentError(
                f"A schema must be a JSON object (a dict in Python), not {type(schema).__name__}."
            )
        try:
            text = json.dumps(dict(schema), allow_nan=False)
        except (TypeError, ValueError, RecursionError) as error:
            raise ArgumentError(f"The schema is not JSON: {error}.") from None
        if len(text) > MOST_SCHEMA_CHARACTERS:
            raise ArgumentError(f"The schema is over {MOST_SCHEMA_CHARACTERS:,} characters long.")
        self._vocabulary = _vocabulary(tokenizer, stop_tokens, vocab_size)
        self._start = _compiled(text, self._vocabulary)

    @cached_property
    def _matcher(self) -> LLMatcher:
        """Made late, as many replies may wait. Copies share what they learn of the schema."""
        return self._start.deep_copy()

    def bitmask(self) -> np.ndarray:
        """A bit for each token, lowest first, that is set if it may come next."""
        return np.frombuffer(self._matcher.compute_bitmask(), np.uint8)

    def add(self, token: int) -> None:
        self._matcher.consume_token(token)

    def is_end(self, token: int) -> bool:
        return token in self._vocabulary.eos_tokens

    @property
    def is_finished(self) -> bool:
        """Whether nothing more can follow."""
        return self._matcher.is_stopped()

    @property
    def error(self) -> Error | None:
        """A schema that compiles may still exceed llguidance's limits within a reply."""
        return _refusal(self._matcher.get_error()) if self._matcher.is_error() else None


class _Tokens:
    """A vocabulary in the form that llguidance's `TokenizerWrapper` reads."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, ends: list[int], size: int) -> None:
        self._codec, self.eos_token_id = tokenizer.codec, ends[0]
        known = range(min(size, tokenizer.vocab_size))
        self.tokens = [*map(self._codec.piece, known), *[b""] * (size - len(known))]
        special = {token for token in self._codec.special_ids if token < size}
        self.special_token_ids = sorted(special.union(ends))
        self._ids = {self.tokens[token]: token for token in sorted({*known} - special - {*ends})}

    def __call__(self, text: bytes) -> list[int]:
        """Tokens that spell exactly these bytes, for the parts of a reply that a schema dictates.

        They are the tokenizer's own unless it changes the text, as by putting a space before it.
        """
        ids = self._codec.encode(text.decode(errors="replace"), False)
        pieces = [self.tokens[token] for token in ids if token < len(self.tokens)]
        if b"".join(pieces) == text and all(piece in self._ids for piece in pieces):
            return ids
        ids = []
        while text:
            end = next((n for n in range(min(len(text), 64), 0, -1) if text[:n] in self._ids), 0)
            ids += [self._ids[text[:end]]] if end else []
            text = text[end or 1 :]
        return ids


@lru_cache(maxsize=2)
def _vocabulary(tokenizer: Tokenizer, stop_tokens: frozenset[int], size: int) -> LLTokenizer:
    if not (ends := sorted(stop_tokens or {tokenizer.eos_id} - {None})):  # type: ignore[type-var]
        raise ArgumentError("A schema needs a token that ends a reply. Give stop_tokens.")
    tokens = _Tokens(tokenizer, ends, size)  # type: ignore[arg-type]
    return LLTokenizer(TokenizerWrapper(tokens), eos_token=ends)  # type: ignore[arg-type]


@lru_cache(maxsize=64)
def _compiled(schema: str, vocabulary: LLTokenizer) -> LLMatcher:
    try:
        grammar = LLMatcher.grammar_from_json_schema(schema, _SPACING, _STRICT)
        matcher = LLMatcher(vocabulary, grammar, log_level=0)
    except ValueError as error:
        raise _refusal(str(error)) from None
    if matcher.is_error():
        raise _refusal(matcher.get_error())
    return matcher


def _refusal(cause: str) -> Error:
    cause = " ".join(cause.partition("<state>")[0].split())
    return ArgumentError(f"The schema is invalid, or llguidance does not support it: {cause:.300}.")
