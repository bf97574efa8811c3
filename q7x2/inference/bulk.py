"""Replies for a file of prompts, written in its order as they end."""

import json
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any, BinaryIO

from q7x2.errors import CapacityError, Error
from q7x2.inference.completion import Completion, Settings
from q7x2.inference.lines import Ask, Line
from q7x2.inference.resident import ResidentEngine
from q7x2.inference.scheduler import LOOK_AHEAD, Scheduler
from q7x2.inference.sizing import sizes_for
from q7x2.io.appending import foreign
from q7x2.io.progress import progress_bar
from q7x2.models.model import Model
from q7x2.tokenizer import Tokenizer
from q7x2.tokenizer.interface import encode_prompt, escaped_chat, shortened


@dataclass(frozen=True)
class Framing:
    """How the command turns a text or messages into a prompt."""

    tokenizer: Tokenizer
    is_raw: bool
    system: str | None  # for a conversation that has no system message of its own

    def ids(self, prompt: str | Sequence[Any], variables: Mapping[str, Any] = {}) -> list[int]:
        if isinstance(prompt, str) and self.is_raw:
            return self.tokenizer.encode(prompt)
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else [*prompt]
        roles = [each.get("role") for each in messages if isinstance(each, Mapping)]
        if self.system is not None and messages and not ("system" in roles or "developer" in roles):
            messages.insert(0, {"role": "system", "content": self.system})
        return encode_prompt(self.tokenizer, escaped_chat(self.tokenizer, messages, **variables))


@dataclass
class Tally:
    """The lines that an output has."""

    lines: int = 0
    errors: int = 0
    cut: int = 0  # replies that ended for their length

    def add(self, written: dict[str, Any]) -> None:
        self.lines += 1
        choice = written["response"]["body"]["choices"][0] if written.get("response") else written
        self.errors += bool(written.get("error"))
        self.cut += choice.get("finish_reason") == "length"


def skip_answered(lines: Iterator[Line], output: BinaryIO, path: Path) -> Tally:
    """Read past the lines that the output has answers for, and drop one that a kill cut short."""
    tally, end = Tally(), 0
    for text in output:
        if not text.endswith(b"\n"):
            break
        try:
            if not next(lines).is_answered_by(written := json.loads(text)):
                raise ValueError
            tally.add(written)
        except (StopIteration, ValueError, LookupError, TypeError):
            raise foreign(path, f"its line {tally.lines + 1}") from None
        end += len(text)
    output.seek(end)
    output.truncate()
    return tally


def answers(
    model: Model, settings: Settings, framing: Framing, lines: Iterator[Line], count: int, name: str
) -> Iterator[bytes]:
    """The output's line for each of `count` lines, with progress. `name` is the model's."""
    settings, unwritten = settings.checked(model), deque[tuple[Line, Completion | Error]]()

    def completions() -> Iterator[Completion]:
        for line in lines:
            try:
                completion = _completion(model, settings, framing, line)
            except Error as error:
                unwritten.append((line, error.with_traceback(None)))
            else:
                unwritten.append((line, completion))
                yield completion

    def finished() -> Iterator[bytes]:
        while unwritten and (isinstance(first := unwritten[0][1], Error) or first.finish_reason):
            yield _answer(*unwritten.popleft(), framing.tokenizer, name)

    rest = completions()
    with progress_bar("Generating", count, "lines", True) as bar:
        if first := deque(islice(rest, LOOK_AHEAD)):
            sizes = sizes_for(model, settings, first, has_more=len(first) == LOOK_AHEAD)
            read = (first.popleft() for _ in range(len(first)))
            scheduler = Scheduler(ResidentEngine(model, settings, sizes), chain(read, rest))
            start = time.monotonic()
            for _ in scheduler.run():
                yield from (done := list(finished()))
                rate = scheduler.sampled / max(time.monotonic() - start, 1e-3)
                bar.set_postfix_str(f"{rate:,.1f} tokens/s", refresh=False)
                bar.update(len(done))
        yield from finished()


def _completion(model: Model, settings: Settings, framing: Framing, line: Line) -> Completion:
    ask = line.ask()
    own = settings._replace(**ask.settings).checked(model) if ask.settings else settings
    _check_length(ask, framing.tokenizer, model.spec.context_length)
    framing = Framing(framing.tokenizer, framing.is_raw or ask.is_raw, framing.system)
    ids = framing.ids(ask.prompt, ask.template_variables)
    completion = Completion.of(model, ids, own, is_open_ended=True)
    if "seed" not in ask.settings:  # so that lines with one prompt give different samples
        completion.reseed(own.seed, json.dumps([line.id]))
    return completion


def _check_length(ask: Ask, tokenizer: Tokenizer, context: int) -> None:
    """Refuse a text that is far too long, without encoding all of it."""
    texts: Any = [ask.prompt] if isinstance(ask.prompt, str) else ask.prompt
    for text in (each.get("content") if isinstance(each, dict) else each for each in texts):
        if isinstance(text, str) and len(shortened(tokenizer, text, context)) < len(text):
            raise CapacityError(
                f"A text of {len(text):,} characters does not fit the model's context of "
                f"{context} tokens. Shorten the input."
            )


def _answer(line: Line, result: Completion | Error, tokenizer: Tokenizer, model: str) -> bytes:
    if isinstance(result, Error):
        return line.refusal(result)
    if result.error:
        return line.refusal(result.error)
    counts = {"prompt_tokens": len(result.prompt), "completion_tokens": len(result.reply)}
    return line.answer("".join(result.text(tokenizer)), result.finish_reason or "", counts, model)
