"""Messages in the form that a chat template takes, and a reply as the message that it expects.

Templates differ, and pass over what they do not expect. So each is probed with marked messages.
"""

import contextlib
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from q7x2.errors import ArgumentError
from q7x2.tokenizer.escaping import Controls
from q7x2.tokenizer.templates import ChatTemplates, check_messages

Message = Mapping[str, Any]
Render = Callable[[Sequence[Message]], str]

_REASONING = ("reasoning_content", "thinking", "reasoning")  # a message's fields for it
_MARK = "7402{:08}1"  # stands for a message's text. No filter changes digits
_END = _MARK.format(99999999) + " "  # where a message that is to be continued ends
_THINKING_TAGS = {
    "<think>": "</think>",
    "[THINK]": "[/THINK]",
    "<|channel>thought": "<channel|>",
    "<seed:think>": "</seed:think>",
}
# One message of a reply in gpt-oss's format: its header, and its text.
_HARMONY = re.compile(r"(?s)(.*?<\|channel\|>.*?)(?:<\|message\|>(.*?))?(?:<\|end\|>|\Z)")


def prompt_text(
    templates: ChatTemplates,
    messages: Sequence[Message],
    controls: Controls | None = None,
    /,
    *,
    add_generation_prompt: bool | None = None,
    continue_final_message: bool | str = False,
    **variables: Any,
) -> str:
    """`Tokenizer.render_chat`. The names of any `controls` that came from outside are escaped."""
    check_messages(messages)
    if add_generation_prompt and continue_final_message:
        raise ArgumentError("Pass add_generation_prompt or continue_final_message, not both.")
    opens = not continue_final_message if add_generation_prompt is None else add_generation_prompt

    def render(messages: Sequence[Message], given: Mapping[str, Any] = variables) -> str:
        return templates.render(messages, add_generation_prompt=opens, **given)

    messages = _with_arguments(render, [_with_reasoning(message) for message in messages])
    messages, hidden = _with_content(render, messages)
    if continue_final_message:
        field = continue_final_message if isinstance(continue_final_message, str) else "content"
        messages = [*messages[:-1], _left_open(messages[-1] if messages else {}, field)]
    text, source = render(messages), templates.source(variables)

    # In a finished conversation, some templates leave out the system message by design.
    lost = [i for i in hidden if messages[i].get("role") != "assistant"]
    if lost and (opens or continue_final_message) and "messages" in source:
        raise ArgumentError(
            f"The chat template leaves out messages[{lost[0]}], whose role is "
            f"{messages[lost[0]].get('role')!r:.40}. Give it a role and a content that the model "
            "takes, or put its text into a user's message."
        )
    for name in filter(variables.get, ("tools", "documents")):
        if _attempt(render, messages, {**variables, name: None}) == text != "":
            raise ArgumentError(
                f"The chat template ignores `{name}`, so the model would not see them. "
                "Describe them in a message instead."
            )
    if controls is not None:
        masked = [_masked(message, controls) for message in messages], controls.masked(variables)
        if masked != (messages, variables):
            text = controls.protected(text, render(*masked))
    if not continue_final_message:
        return text
    before, found, after = text.rpartition(_END.strip())
    if not found:
        raise ArgumentError("The chat template leaves out the message that is to be continued.")
    return before if after.startswith(" ") else before.rstrip()  # as the template trims


def _attempt(render: Callable[..., str], *arguments: Any) -> str:
    """What the template writes, or nothing if it fails."""
    with contextlib.suppress(ArgumentError):
        return render(*arguments)
    return ""


def _masked(message: Message, controls: Controls) -> Message:
    """The model's own text may hold control tokens, as around its reasoning."""
    own = ("content", *_REASONING) if message.get("role") == "assistant" else ()
    return controls.masked(message) | {key: message[key] for key in own if key in message}


def _with_reasoning(message: Message) -> Message:
    """Any reasoning under the names that templates read, as in transformers."""
    found = next((message[key] for key in _REASONING if message.get(key) is not None), None)
    return message if found is None else {"thinking": found, **message, "reasoning_content": found}


def _with_arguments(render: Render, messages: list[Message]) -> list[Message]:
    """Tool calls' arguments as objects, unless the template takes them as OpenAI's JSON strings."""
    if not any(message.get("tool_calls") for message in messages):
        return messages
    text = _attempt(render, messages)

    def fitted(call: Any) -> Any:
        match call:
            case {"function": function}:
                return {**call, "function": fitted(function)}
            case {"arguments": str(raw)}:
                quoted, braced = json.dumps(raw, ensure_ascii=False), f"{{{raw}}}"
                if raw not in text or quoted in text or braced in text:
                    with contextlib.suppress(ValueError, RecursionError):
                        return {**call, "arguments": json.loads(raw)}
        return call

    return [
        {**message, "tool_calls": list(map(fitted, calls))}
        if isinstance(calls := message.get("tool_calls"), list)
        else message
        for message in messages
    ]


def _with_content(render: Render, messages: list[Message]) -> tuple[list[Message], list[int]]:
    """Each content as a string or as parts, whichever is shown, and the messages still hidden."""

    def hidden(candidate: list[Message]) -> list[int] | None:
        marks = {i: _MARK.format(i) for i, m in enumerate(candidate) if any(_texts(m))}
        text = _attempt(render, [_marked(m, marks.get(i)) for i, m in enumerate(candidate)])
        lost = [i for i, mark in marks.items() if mark not in text or f"'text': '{mark}'" in text]
        return lost if text else None  # a template that fails tells nothing

    def in_forms(as_parts: Callable[[int, Message], bool]) -> list[Message]:
        return [_in_form(message, as_parts(i, message)) for i, message in enumerate(messages)]

    if (lost := hidden(messages)) == []:
        return messages, []
    candidates = [
        in_forms(lambda i, m: isinstance(m.get("content"), str) == (i in (lost or ()))),
        in_forms(lambda i, m: True),
        in_forms(lambda i, m: False),
        in_forms(lambda i, m: m.get("role") == "user"),
    ]
    results = [(messages, lost), *((each, hidden(each)) for each in candidates)]
    rendered = [(each, places) for each, places in results if places is not None]
    return min(rendered, key=lambda result: len(result[1]), default=(messages, []))


def _text_of(part: Any) -> str | None:
    text = part.get("text") if isinstance(part, Mapping) else None
    return text if isinstance(text, str) else None


def _texts(message: Message) -> Iterator[str | None]:
    """The text of each part of a message, or None for such as an image."""
    if isinstance(content := message.get("content"), str):
        yield content
    elif isinstance(content, list | tuple):
        yield from map(_text_of, content)


def _marked(message: Message, mark: str | None) -> Message:
    if mark is None:
        return message
    if isinstance(content := message["content"], str):
        return {**message, "content": mark}
    return {**message, "content": [{**p, "text": mark} if _text_of(p) else p for p in content]}


def _in_form(message: Message, as_parts: bool) -> Message:
    texts, is_string = list(_texts(message)), isinstance(message.get("content"), str)
    if not texts or None in texts or is_string != as_parts:
        return message
    text = "".join(filter(None, texts))
    return {**message, "content": [{"type": "text", "text": text}] if as_parts else text}


def _left_open(message: Message, field: str) -> Message:
    """The message, with `_END` after the last text of its `field`."""
    if isinstance(value := message.get(field), str):
        fields = _REASONING if field in _REASONING else (field,)
        return {**message, **{key: value + _END for key in fields if message.get(key) == value}}
    parts = list(value) if isinstance(value, list | tuple) else []
    if not (places := [i for i, part in enumerate(parts) if _text_of(part) is not None]):
        raise ArgumentError(f"The last message has no text in {field!r} to continue.")
    parts[places[-1]] = {**parts[places[-1]], "text": parts[places[-1]]["text"] + _END}
    return {**message, field: parts}


def reply_message(render: Render, prompt: str, text: str) -> dict[str, Any]:
    """The message for a reply's `text`, with its reasoning where the template expects that.

    `render` writes a finished conversation, and `prompt` is the text that the reply follows.
    """
    message = {"role": "assistant", "content": text}
    if re.match(r"[^<]*<\|channel\|>", text):
        return message | _from_channels(text)
    for opening, closing in _THINKING_TAGS.items():
        opened = re.search(rf"{re.escape(opening)}\s*\Z", prompt)  # by the template
        whole = opened[0] + text if opened else text
        if not whole.lstrip().startswith(opening):
            continue
        mark = _MARK.format(0)
        probe = [{"role": "user", "content": "Hi"}, message | {"reasoning_content": mark}]
        if mark not in _attempt(render, probe):  # the template looks for it in the content
            return message | {"content": whole}
        reasoning, _, answer = whole.lstrip().removeprefix(opening).partition(closing)
        return message | {
            "content": answer.lstrip("\n"),
            "reasoning_content": reasoning.strip("\n"),
        }
    return message


def _from_channels(text: str) -> dict[str, Any]:
    """A message's fields, from a reply in gpt-oss's harmony format."""
    fields: dict[str, Any] = {"content": ""}
    for header, body in _HARMONY.findall(text):
        if recipient := re.search(r"to=(?:functions\.)?([\w.-]+)", header):
            call = {"type": "function", "function": {"name": recipient[1], "arguments": body}}
            fields.setdefault("tool_calls", []).append(call)
        else:
            key = "content" if "<|channel|>final" in header else "thinking"
            fields[key] = "\n".join(filter(None, [fields.get(key), body]))
    return fields
