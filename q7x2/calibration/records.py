"""Calibration data as JSON records: chats, or documents of plain text."""

import json
import re
from collections.abc import Iterable, Iterator
from itertools import count, islice
from pathlib import Path
from typing import Any

from q7x2.errors import SourceError
from q7x2.io.paths import StrPath

# A document's text, or a chat as keyword arguments of `Tokenizer.encode_chat`.
Record = str | dict[str, Any]

MAX_RECORD_CHARACTERS = 64 << 20
_LONGEST_TOKEN = 16  # an error this near the end of what is read may be a cut `false` or escape
_SUFFIXES = (".jsonl", ".ndjson", ".json")
_CHAT_START = re.compile(r'\s*(\[\s*)?\{\s*"(messages|conversations|role)"\s*:')
_NOT_BLANK = re.compile(r"\S")
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}


def holds_records(path: StrPath, start: str) -> bool:
    """Whether a file holds JSON records and not plain text, by its suffix or by how it starts."""
    return Path(path).suffix.lower() in _SUFFIXES or _CHAT_START.match(start) is not None


def read_records(path: StrPath, blocks: Iterable[str]) -> Iterator[tuple[str, Record]]:
    """For each record, where it is in the file (for messages), and its content.

    `blocks` are the file's text. Only one record is in memory at a time.
    """
    scanner = _Scanner(path, blocks)
    while scanner.peek():
        place = scanner.place
        if not scanner.take("["):
            yield place, _record(place, scanner.value())
            continue
        turns: list[Any] = []  # an array is either one chat, or many records
        for number, item in enumerate(scanner.items(), 1):
            if len(turns) == number - 1 and _is_chat([item]):
                turns.append(item)
            else:
                item_place = f"{place}, item {1 if turns else number}"
                yield item_place, _record(item_place, turns[0] if turns else item)
        if turns:
            yield place, _record(place, turns)


class _Scanner:
    """Reads JSON values from a text that comes in blocks.

    A value may span several lines, so the text cannot simply be split into lines.
    """

    def __init__(self, path: StrPath, blocks: Iterable[str]) -> None:
        self._path, self._blocks, self._decoder = path, iter(blocks), json.JSONDecoder()
        self._text, self._at, self._line = "", 0, 1  # what is read, and how far it is taken

    @property
    def place(self) -> str:
        return f"{self._path}, line {self._line}"

    def peek(self) -> str:
        """Skip blanks, and give the next character. It is empty at the end."""
        while not (found := _NOT_BLANK.search(self._text, self._at)):
            self._move_to(len(self._text))
            if not self._read(1):
                return ""
        self._move_to(found.start())
        return found[0]

    def take(self, character: str) -> bool:
        """Move past `character`, if it comes next."""
        is_next = self.peek() == character
        self._move_to(self._at + is_next)
        return is_next

    def value(self) -> Any:
        self.peek()
        for doubling in count():
            try:
                value, end = self._decoder.raw_decode(self._text, self._at)
                break
            except json.JSONDecodeError as error:
                is_near_end = error.pos >= len(self._text) - _LONGEST_TOKEN
                if is_cut := is_near_end or error.msg.startswith("Unterminated string"):
                    self._check_length(len(self._text))
                if not (is_cut and self._read(1 << doubling)):
                    raise self._invalid(error.msg) from None
            except (ValueError, RecursionError) as error:
                raise self._invalid(error) from None
        self._check_length(end)
        self._move_to(end)
        return value

    def items(self) -> Iterator[Any]:
        """The values of the array whose opening bracket was just taken."""
        if self.take("]"):
            return
        yield self.value()
        while self.take(","):
            yield self.value()
        if not self.take("]"):
            raise self._invalid("Expecting ',' or ']'")

    def _read(self, blocks: int) -> bool:
        more = "".join(islice(self._blocks, blocks))
        self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)

    def _move_to(self, position: int) -> None:
        self._line += self._text.count("\n", self._at, position)
        self._at = position

    def _check_length(self, end: int) -> None:
        if end - self._at > MAX_RECORD_CHARACTERS:
            raise SourceError(
                f"{self.place} starts a record of over {MAX_RECORD_CHARACTERS:,} characters, which "
                "is the limit. Split it, or give its text as a plain file."
            )

    def _invalid(self, cause: object) -> SourceError:
        return SourceError(
            f"{self.place} is not valid JSON ({cause}). Correct or remove that record."
        )


def _record(place: str, value: Any) -> Record:
    fields = value if isinstance(value, dict) else {"messages": value}
    turns = fields.get("messages") or fields.get("conversations")
    if _is_chat(turns):
        tools = {"tools": fields["tools"]} if fields.get("tools") else {}
        return {"messages": [_message(place, turn) for turn in turns or ()], **tools}
    if not turns and isinstance(text := fields.get("text"), str):
        return text
    raise SourceError(
        f"{place} is neither a chat nor a document. Write it as "
        '{"messages": [{"role": "user", "content": "..."}]} or {"text": "..."}.'
    )


def _is_chat(turns: Any) -> bool:
    def is_turn(turn: Any) -> bool:
        return isinstance(turn, dict) and isinstance(turn.get("role", turn.get("from")), str)

    return isinstance(turns, list) and bool(turns) and all(map(is_turn, turns))


def _message(place: str, turn: dict[str, Any]) -> dict[str, Any]:
    """A turn in OpenAI's spelling (role, content), from that or ShareGPT's (from, value)."""
    role = str(turn.get("role", turn.get("from"))).strip().lower()
    content = turn.get("content", turn.get("value"))
    if content is None and turn.get("tool_calls"):
        content = ""  # a template would print None
    if not isinstance(content, str | list):
        raise SourceError(f"{place} has a message with no text. Give it a content, or remove it.")
    return turn | {"role": _SHAREGPT_ROLES.get(role, role), "content": content}
