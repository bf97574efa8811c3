"""The lines of a file of prompts, and of its replies: q7x2's own, and OpenAI's batch format."""

import difflib
import json
import re
import time
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from q7x2.arguments import checked_count
from q7x2.errors import ArgumentError, Error, SourceError, UnsupportedError
from q7x2.io.text import parse_json, text_lines

MOST_CHARACTERS = 16 << 20  # in a line
FIRST_LINES = 10  # one of these must be a JSON object

# A line's fields, and the settings that they replace.
_SETTINGS = {"max_tokens": "max_new_tokens", "max_completion_tokens": "max_new_tokens"}
_SETTINGS |= {"max_new_tokens": "max_new_tokens", "stop": "stop_strings"}
_SETTINGS |= {name: name for name in ("temperature", "top_p", "seed", "schema")}
# Fields of other engines that would change the reply, with the values that would not.
_LACKING: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("n", "best_of", "repetition_penalty"), (1,)),
    **dict.fromkeys(("frequency_penalty", "presence_penalty", "min_p", "min_tokens"), (0,)),
    **dict.fromkeys(("logprobs", "top_logprobs", "prompt_logprobs", "echo", "ignore_eos"), (0,)),
    **dict.fromkeys(("logit_bias", "tools", "functions", "stop_token_ids", "bad_words"), ([], {})),
    **dict.fromkeys(("guided_json", "guided_regex", "guided_choice", "guided_grammar"), ()),
    **dict.fromkeys(("structured_outputs", "suffix", "reasoning_effort", "chat_template"), ()),
    "use_beam_search": (0,),
    "top_k": (0, -1),
}
_CHAT, _TEXT = "/v1/chat/completions", "/v1/completions"
# Controls that a terminal obeys, breaks that some readers split at, and what UTF-8 cannot hold.
_UNSAFE = re.compile("[\x7f-\x9f\u2028\u2029\ud800-\udfff]")
_UNDECODED = re.compile("[\udc80-\udcff\0]")


class Ask(NamedTuple):
    """What a line asks for."""

    prompt: str | list[Any]  # a text, or messages
    is_raw: bool  # the text skips the chat template, whatever the command says
    settings: dict[str, Any]  # in place of the command's
    template_variables: dict[str, Any]


class Line:
    """One line of the input, which may be bad."""

    def __init__(self, number: int, text: str) -> None:
        self.number, self.id = number, number
        self.fields, self._fault = dict[str, Any](), None
        try:
            self.fields = _parsed(text)
            self.id = _checked_id(self.fields.get(self._id_key), number)
            if _UNDECODED.search(text):
                raise SourceError("The line is not UTF-8. Save the file as UTF-8.")
        except Error as error:
            self._fault = error

    @property
    def is_openai(self) -> bool:
        """A line of our own may have a `body` or a `custom_id` among its user's other fields."""
        is_own = self.fields.keys() & {"prompt", "messages"}
        return not is_own and ("custom_id" in self.fields or type(self.fields.get("body")) is dict)

    @property
    def _id_key(self) -> str:
        return "custom_id" if self.is_openai else "id"

    def ask(self) -> Ask:
        """Raises an `Error` for a bad line."""
        if self._fault:
            raise self._fault
        fields = self.fields.get("body") if self.is_openai else self.fields
        if not isinstance(fields, dict):
            raise ArgumentError('A line with "custom_id" needs a "body" that is an object.')
        if self.is_openai and (url := self.fields.get("url")) not in (None, _CHAT, _TEXT):
            raise UnsupportedError(f"The url must be {_CHAT} or {_TEXT}, not {url!r:.80}.")
        # Python's `json` writes a table's empty cell as NaN, which alone is unequal to itself.
        given = {
            key: value for key, value in fields.items() if value is not None and value == value
        }
        if ("prompt" in given) == ("messages" in given):
            raise ArgumentError('A line needs either "prompt" or "messages", and not both.')
        for key, kind in (("prompt", str), ("messages", list), ("chat_template_kwargs", dict)):
            if not isinstance(given.get(key, kind()), kind):
                raise ArgumentError(f'"{key}" must be a {kind.__name__}, not {given[key]!r:.40}.')
        prompt = given["prompt" if "prompt" in given else "messages"]
        if isinstance(prompt, list):
            _check_messages(prompt)
        return Ask(prompt, self.is_openai, _settings(given), given.get("chat_template_kwargs", {}))

    def answer(self, text: str, finish_reason: str, counts: dict[str, int], model: str) -> bytes:
        """Its line of the output. `counts` has `prompt_tokens` and `completion_tokens`."""
        if not self.is_openai:
            return _encoded({"id": self.id, "text": text, "finish_reason": finish_reason, **counts})
        is_chat = self.fields["body"].get("messages") is not None
        choice = {"message": {"role": "assistant", "content": text}} if is_chat else {"text": text}
        body = {
            "id": f"{'chatcmpl' if is_chat else 'cmpl'}-{self.number}",
            "object": "chat.completion" if is_chat else "text_completion",
            "created": int(time.time()),
            "model": model,
            "choices": [{"index": 0, **choice, "logprobs": None, "finish_reason": finish_reason}],
            "usage": {**counts, "total_tokens": sum(counts.values())},
        }
        response = {"status_code": 200, "request_id": f"req_{self.number}", "body": body}
        return self._in_openai_form(response, None)

    def refusal(self, error: Error) -> bytes:
        if self.is_openai:
            return self._in_openai_form(None, {"code": "invalid_request", "message": str(error)})
        return _encoded({"id": self.id, "error": str(error)})

    def is_answered_by(self, written: Any) -> bool:
        return isinstance(written, dict) and written.get(self._id_key) == self.id

    def _in_openai_form(self, response: Any, error: Any) -> bytes:
        own = f"batch_req_{self.number}"
        return _encoded({"id": own, "custom_id": self.id, "response": response, "error": error})


def read_lines(path: Path) -> Iterator[Line]:
    """The lines that are not blank, read as they are needed."""
    return (Line(number, text) for number, text in _numbered(path))


def count_lines(path: Path) -> int:
    """Also refuses a file of another kind, before the rest of it is read."""
    if not any(line.fields for line in islice(read_lines(path), FIRST_LINES)):
        raise SourceError(
            f"{path} has no JSON object in its first {FIRST_LINES} lines. It must be JSON Lines, "
            'with one object such as {"prompt": "Name a bird."} on each line.'
        )
    return sum(1 for _ in _numbered(path))


def _numbered(path: Path) -> Iterator[tuple[int, str]]:
    """A byte order mark may open any line of a file that was joined from several."""
    lines = (text.lstrip("\ufeff") for text in text_lines(path, MOST_CHARACTERS, strict=False))
    return ((number, text) for number, text in enumerate(lines, 1) if text.strip())


def _parsed(text: str) -> dict[str, Any]:
    if len(text) > MOST_CHARACTERS:
        raise SourceError(f"The line is longer than the limit of {MOST_CHARACTERS:,} characters.")
    try:
        return parse_json(text, "The line")
    except SourceError as error:
        if isinstance(cause := error.__context__, json.JSONDecodeError):
            message = f"The line is not valid JSON at column {cause.colno}: {cause.msg}."
            raise SourceError(message) from None
        raise


def _checked_id(given: Any, number: int) -> Any:
    try:
        json.dumps(given, allow_nan=False)
    except ValueError:
        raise ArgumentError("The line's id holds NaN or infinity, which JSON lacks.") from None
    return number if given is None else given


def _check_messages(messages: list[Any]) -> None:
    """A template would take a misspelled `content` for an empty one."""
    if not messages:
        raise ArgumentError('"messages" is empty.')
    for index, message in enumerate(messages):
        match message:
            case {"role": str(role), "content": str() | list()} | {
                "role": str(role),
                "tool_calls": list(),
            }:
                if not re.fullmatch("[a-z_]+", role):
                    raise ArgumentError(
                        f"messages[{index}] needs a role in lower case, not {role!r:.40}."
                    )
            case _:
                raise ArgumentError(f'messages[{index}] needs a "role" and a "content".')


def _settings(given: dict[str, Any]) -> dict[str, Any]:
    """Any other field is the user's own, such as a label, unless it looks like a slip."""
    for key in sorted(given.keys() - _SETTINGS.keys()):
        if key in _LACKING and given[key] not in _LACKING[key]:
            raise UnsupportedError(
                f'A line cannot set "{key}". It may set max_tokens, temperature, top_p, seed, stop '
                "and schema."
            )
        unused = _SETTINGS.keys() - given.keys()
        if meant := difflib.get_close_matches(key.lower(), unused, 1, 0.9):
            raise ArgumentError(f'A line has no setting "{key}". Did you mean "{meant[0]}"?')
    settings = {name: _value(key, given[key]) for key, name in _SETTINGS.items() if key in given}
    if not isinstance(settings.get("stop_strings", ""), str | list):
        raise ArgumentError('"stop" must be a string or a list of strings.')
    match given.get("response_format"):
        case None:
            pass
        case {"type": "text"}:
            settings["schema"] = None
        case {"type": "json_object"}:
            settings["schema"] = {"type": "object"}
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            settings["schema"] = schema
        case _:
            raise ArgumentError(
                'The type of "response_format" must be text, json_object, or json_schema with '
                '{"json_schema": {"schema": {...}}}.'
            )
    return settings


def _value(key: str, value: Any) -> Any:
    """A number that came through a table may be text, or a float where it should be whole."""
    if key in ("stop", "schema"):
        return value
    with suppress(ValueError):
        value = json.loads(value) if isinstance(value, str) and len(value) < 40 else value
    if key in ("temperature", "top_p"):
        return value
    return checked_count(key, int(value) if type(value) is float and value % 1 == 0 else value, 0)


def _encoded(value: dict[str, Any]) -> bytes:
    text = json.dumps(value, ensure_ascii=False)
    return _UNSAFE.sub(lambda found: f"\\u{ord(found[0]):04x}", text).encode() + b"\n"
