"""Keeps the names of control tokens in a message's text from becoming those tokens.

A name is escaped by a noncharacter after its first character. That passes through a chat template,
and the codec removes it once it has found the template's own control tokens.
"""

import re
from collections.abc import Collection, Mapping
from typing import Any

ESCAPE = "\ufdd0"
# A token spelled like `<|end|>` is a control token, even if tokenizer.json does not say so.
CONTROL_SHAPE = re.compile(r"<[|｜].*[|｜]>")
_PRINTED_ESCAPE = re.compile(ESCAPE + r"|\\+ufdd0")  # also as `repr` and ASCII JSON write it


class Controls:
    """The control tokens among the `added` ones: those that are special or shape a conversation.

    Attributes:
        pattern: Matches their names.
    """

    def __init__(self, added: Mapping[str, bool], templates: str) -> None:
        def is_control(name: str) -> bool:
            is_written = _is_punctuation(name[0]) and name in templates
            return added[name] or is_written or CONTROL_SHAPE.fullmatch(name) is not None

        self.names = frozenset(name for name in added if len(name) > 1 and is_control(name))
        self.pattern = re.compile(f"({_any_of(self.names)})")
        self._beginnings = {name[0] if _is_punctuation(name[0]) else name for name in self.names}

    def masked(self, value: Any) -> Any:
        """A template's variable, with whatever may begin a name escaped in all of its strings.

        Whole names would not do, since a template may join strings, or cut something out of one.
        """
        if isinstance(value, Mapping):
            return {self.masked(key): self.masked(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.masked(item) for item in value]
        return escaped(value, self._beginnings) if isinstance(value, str) else value

    def protected(self, text: str, masked: str) -> str:
        """A rendered `text`, with the names escaped that its rendering from `masked` data lacks."""
        parts = self.pattern.split(masked)
        if parts[1::2] == self.pattern.findall(text):
            return text
        parts[::2] = [escaped(_PRINTED_ESCAPE.sub("", part), self.names) for part in parts[::2]]
        return "".join(parts)


def escaped(text: str, names: Collection[str]) -> str:
    """`text`, with each of the `names` in it escaped."""
    if found := [name for name in names if name in text]:
        return re.sub(f"(?s)(?={_any_of(found)}).", rf"\g<0>{ESCAPE}", text)
    return text


def _any_of(names: Collection[str]) -> str:
    return "|".join(map(re.escape, sorted(names, key=len, reverse=True))) or "(?!)"


def _is_punctuation(character: str) -> bool:
    return not (character.isalnum() or character.isspace() or character == "_")
