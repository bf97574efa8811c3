"""Ending a reply at a string, which may begin or end in the middle of a token."""

from collections import deque
from collections.abc import Iterable
from typing import Any, NamedTuple

from q7x2.arguments import as_list
from q7x2.errors import ArgumentError
from q7x2.tokenizer.core import Tokenizer, check_text, token_bytes


class Choice(NamedTuple):
    """One generated token."""

    row: int
    token: int
    logprob: float | None


class StopStrings:
    """Holds one row's tokens back until it is clear that no stop string begins in them.

    Attributes:
        is_found: The reply has reached a stop string.
        tail: The text before it, in the token where it begins.
    """

    def __init__(self, tokenizer: Tokenizer, strings: Iterable[str]) -> None:
        self._tokenizer, self._stops = tokenizer, [string.encode() for string in strings]
        self._held: deque[tuple[Choice, bytes]] = deque()
        self.is_found, self.tail = False, b""

    def add(self, choice: Choice) -> list[Choice]:
        """Take the next token, and return those that are now certain to be in the reply."""
        self._held.append((choice, token_bytes(self._tokenizer, choice.token)))
        text = b"".join(piece for _, piece in self._held)
        starts = [text.find(stop) for stop in self._stops if stop in text]
        self.is_found = bool(starts)
        if not starts:  # the end of the text may be the start of one
            starts = [
                i for i in range(len(text)) if any(s.startswith(text[i:]) for s in self._stops)
            ]
        clear, certain = text[: min(starts, default=len(text))], []
        while self._held and len(self._held[0][1]) <= len(clear):
            choice, piece = self._held.popleft()
            certain.append(choice)
            clear = clear[len(piece) :]
        if self.is_found:
            self.tail = clear
            self._held.clear()
        return certain

    def rest(self) -> list[Choice]:
        """The tokens that are still held when the reply ends for another reason."""
        return [choice for choice, _ in self._held]


def checked_stop_strings(strings: Any, tokenizer: Any) -> list[str]:
    strings = [] if strings is None else as_list(strings)
    if not all(isinstance(string, str) and string for string in strings):
        raise ArgumentError("Stop strings must be strings that are not empty.")
    for string in strings:
        check_text(string)
    if (strings or tokenizer is not None) and not isinstance(tokenizer, Tokenizer):
        raise ArgumentError("Text needs the model's tokenizer: pass tokenizer=load_tokenizer(...).")
    return strings
