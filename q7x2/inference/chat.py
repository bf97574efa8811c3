"""A conversation that keeps its KV cache between turns."""

import bisect
import threading
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from q7x2.arguments import suggestion
from q7x2.errors import ArgumentError, UnsupportedError, warn
from q7x2.inference.completion import Completion, Settings, cut_note
from q7x2.inference.generation import open_ended_engine, streamed
from q7x2.inference.prefixes import common_length
from q7x2.inference.resident import ResidentEngine
from q7x2.inference.scheduler import Scheduler
from q7x2.io.display import counted
from q7x2.io.sampling import with_defaults
from q7x2.models.checks import check_decoder
from q7x2.models.model import Model, sampling_of
from q7x2.models.slots import Bookmark
from q7x2.tokenizer import Tokenizer
from q7x2.tokenizer.interface import check_tokenizer, encode_prompt, escaped_chat, escaped_reply
from q7x2.tokenizer.messages import reply_message

_SETTINGS = set(Settings._fields) - {"tokenizer", "logprobs", "slots"}


class _Memory(NamedTuple):
    """What one turn leaves for the next."""

    engine: ResidentEngine
    last: Completion  # the engine's cache holds all its tokens but the last
    bookmark: Bookmark | None


class Chat:
    """A conversation with a model, which prefills only what is new at each turn.

    A reply is the one that `generate` gives for `tokenizer.encode_chat(messages)`. With
    `precision="fast"`, rounding may differ. A prompt that was answered before is sampled anew.

    When less than a quarter of the context is left for a reply that may need it, the oldest turns
    are dropped, with a warning. Calls of `send` from several threads take turns.

    Args:
        model: A model from `load`.
        tokenizer: Its tokenizer, which must have a chat template.
        system: A system message.
        template_variables: Further variables for the template, such as `enable_thinking`.
        model_defaults: Use the model's own generation settings where `settings` has none.
        **settings: Keyword arguments of `stream`, such as `temperature`, `stop_strings` or `edit`.
            Without `max_new_tokens`, a reply runs to its end.

    Attributes:
        messages: The conversation so far, as a list of dicts. You may change it between turns.
            A reply's reasoning is kept in the field where the template expects it.
        finish_reason: That of the last reply, as in `Reply`.
        reply_tokens: The ids of the last reply.
        taken_in: How many of the last prompt's tokens were prefilled. The cache had the others.

    Example:
        ```python
        chat = q7x2.Chat(model, tokenizer, system="Be brief.", temperature=0.7)
        print(chat.send("Name a bird."))
        for piece in chat.stream("What does it eat?"):
            print(piece, end="")
        ```
    """

    def __init__(
        self,
        model: Model,
        tokenizer: Tokenizer,
        *,
        system: str | None = None,
        template_variables: Mapping[str, Any] | None = None,
        model_defaults: bool = True,
        **settings: Any,
    ) -> None:
        check_decoder(model)
        check_tokenizer(tokenizer)
        if tokenizer.chat_template is None:
            raise UnsupportedError("The model has no chat template. Use generate on plain text.")
        if unknown := min(settings.keys() - _SETTINGS, default=None):
            raise ArgumentError(f"Chat has no setting {unknown!r}.{suggestion(unknown, _SETTINGS)}")
        self._model, self._tokenizer = model, tokenizer
        self._variables = dict(template_variables or {})
        self._asked_limit = settings.get("max_new_tokens")
        settings = with_defaults(sampling_of(model) if model_defaults else {}, settings)
        settings.setdefault("max_new_tokens", None)
        self._settings = Settings(**settings, tokenizer=tokenizer).checked(model)
        trial, context = Completion.of(model, [0], self._settings), model.spec.context_length
        open_ended_engine(model, self._settings, trial)  # a wrong edit fails now, not in a turn
        self._longest_prompt = context + 1 - max(min(trial.budget, context // 4), 1)
        self._lock, self._draws = threading.RLock(), Counter[int]()
        self._memory: _Memory | None = None
        self.messages: list[dict[str, Any]] = []
        if system is not None:
            self.messages.append({"role": "system", "content": system})
        self.reply_tokens: list[int] = []
        self.finish_reason: str | None = None
        self.taken_in = 0

    def send(self, text: str) -> str:
        """Say something, and get the reply. Both are added to `messages`.

        Args:
            text: The user's message.

        Returns:
            The reply's text, with any reasoning.

        Raises:
            CapacityError: If the message does not fit the model's context even without the earlier
                turns. The conversation is left as it was.
        """
        with self._lock:
            return "".join(self.stream(text))

    def stream(self, text: str) -> Iterator[str]:
        """As `send`, but give the reply as it is written.

        Args:
            text: The user's message.

        Returns:
            Pieces of the reply's text. The turn is added to `messages` after the last of them,
            which is an error if another turn has been added meanwhile.
        """
        if not isinstance(text, str):
            raise ArgumentError(f"A message must be a str, not {type(text).__name__}.")
        with self._lock:
            history = list(self.messages)
            messages, prompt = self._fitted([*history, {"role": "user", "content": text}])
            key = hash(tuple(prompt))
            settings = self._settings._replace(seed=self._settings.seed + self._draws[key])
            turn = Completion.of(self._model, prompt, settings, is_open_ended=True)
            self._draws[key] += 1
        return self._reply(turn, history, messages)

    def _fitted(self, messages: list[dict[str, Any]]) -> tuple[list[dict[str, Any]], list[int]]:
        """The opening messages and as many of the latest turns as fit, and their prompt."""

        def encode(messages: list[dict[str, Any]]) -> list[int]:
            return self._tokenizer.encode_chat(messages, **self._variables)

        if len(prompt := encode(messages)) <= self._longest_prompt:
            return messages, prompt
        starts = [i for i, message in enumerate(messages) if message.get("role") == "user"]
        opening = messages[: starts[0]]

        def fits(start: int) -> bool:
            return len(encode(opening + messages[start:])) <= self._longest_prompt

        start = starts[bisect.bisect_left(starts[:-1], True, key=fits)]
        return (kept := opening + messages[start:]), encode(kept)

    def _reply(
        self, turn: Completion, history: list[dict[str, Any]], messages: list[dict[str, Any]]
    ) -> Iterator[str]:
        """Run one turn, after which `messages` and the reply take the place of `history`."""
        tokenizer, engine = self._tokenizer, self._resumed(turn)

        def finished(turns: Sequence[Mapping[str, Any]]) -> str:
            return escaped_chat(tokenizer, turns, add_generation_prompt=False, **self._variables)

        scheduler, computed, bookmark = Scheduler(engine, [turn]), turn.pending, None
        if turn.budget and not engine.slots.can_truncate(turn.likely_span):
            # A template may write a finished reply in another way than it opens one.
            settled = np.array(encode_prompt(tokenizer, finished(messages)))
            scheduler.admit()
            scheduler.prefill(turn, common_length(settled, turn.prompt[:-1]))
            bookmark = engine.slots.bookmark(turn.cached)

        kind, pieces = engine.kind_of(turn), []
        for piece in turn.text(tokenizer, streamed(scheduler, turn)):
            pieces.append(piece)
            yield piece
        tokens = [choice.token for choice in turn.reply]
        text = escaped_reply(tokenizer, "".join(pieces), tokens)
        reply = reply_message(finished, tokenizer.decode(turn.prompt[-16:]), text)
        bookmark = bookmark if engine.kind_of(turn) == kind else None
        memory = _Memory(engine, turn, bookmark) if turn.budget else None
        with self._lock:
            if self.messages != history:
                raise ArgumentError(
                    "The conversation changed while this reply was streamed, so it is left out. "
                    "Finish one turn before the next, or give each thread its own Chat."
                )
            self._memory, self.messages[:] = memory, [*messages, reply]
            self.reply_tokens, self.taken_in = tokens, computed
            self.finish_reason = turn.finish_reason
        if dropped := len(history) + 1 - len(messages):
            warn(
                f"To fit the context, the oldest turns were dropped: {counted(dropped, 'message')}."
            )
        if turn.finish_reason == "length" and len(tokens) != self._asked_limit:
            warn(cut_note(self._model, self._settings, len(tokens)))

    def _resumed(self, turn: Completion) -> ResidentEngine:
        """An engine for the turn, which is told how much of its prompt is in the cache."""
        # The cache changes in place, so a turn that is broken off leaves none.
        with self._lock:
            memory, self._memory = self._memory, None
        if memory is None:
            return open_ended_engine(self._model, self._settings, turn)
        engine, last, bookmark = memory
        if engine.kind_of(last) == engine.kind_of(turn):
            # The prompt's last token is always prefilled, as its logits start the reply.
            shared = common_length(np.array(last.ids), turn.prompt[:-1])
            turn.cached = engine.slots.rewind(len(last.ids) - 1, shared, bookmark)
        return engine

    def __repr__(self) -> str:
        return f"Chat({self._model}, {len(self.messages)} messages)"
