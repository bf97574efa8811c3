"""A conversation that keeps its KV cache between turns."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from q7x2.arguments import suggestion
from q7x2.errors import ArgumentError, UnsupportedError
from q7x2.inference.scheduler import Run, Settings
from q7x2.models.cache import Bookmark, Cache, bookmarked, can_truncate, moved_into, rewound
from q7x2.models.model import Model
from q7x2.tokenizer import Tokenizer
from q7x2.tokenizer.interface import check_tokenizer

_SETTINGS = set(Settings._fields) - {"tokenizer", "logprobs"}


class _Memory(NamedTuple):
    """What one turn leaves for the next."""

    cache: Cache
    capacity: int
    tokens: list[int]  # those that the cache begins with. It may hold fewer, or others after them
    bookmark: Bookmark | None
    is_long: tuple[bool, ...]  # which RoPEs used their factors for long sequences


class Chat:
    """A conversation with a model, which prefills only what is new at each turn.

    A reply is the one that `generate` gives for `tokenizer.encode_chat(messages)`. With
    `precision="fast"`, rounding may differ.

    Args:
        model: A model from `load`.
        tokenizer: Its tokenizer, which must have a chat template.
        system: A system message.
        template_variables: Further variables for the template, such as `enable_thinking`.
        **settings: Keyword arguments of `stream`, such as `temperature`, `stop_strings` or `edit`.
            `max_new_tokens` is 256 by default.

    Attributes:
        messages: The conversation so far, as a list of dicts. You may change it between turns.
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
        **settings: Any,
    ) -> None:
        check_tokenizer(tokenizer)
        if tokenizer.chat_template is None:
            raise UnsupportedError("The model has no chat template. Use generate on plain text.")
        if unknown := min(settings.keys() - _SETTINGS, default=None):
            raise ArgumentError(f"Chat has no setting {unknown!r}.{suggestion(unknown, _SETTINGS)}")
        for name in settings.keys() & {"stop_tokens", "stop_strings"}:
            if isinstance(settings[name], Iterator):  # every turn reads them again
                settings[name] = list(settings[name])
        self._model, self._tokenizer = model, tokenizer
        self._variables = dict(template_variables or {})
        self._settings = Settings(**settings, tokenizer=tokenizer)
        Run(model, [[0]], self._settings)  # wrong settings fail now, not at the first turn
        self._memory: _Memory | None = None
        self.messages: list[dict[str, Any]] = []
        if system is not None:
            self.messages.append({"role": "system", "content": system})
        self.reply_tokens: list[int] = []
        self.taken_in = 0

    def send(self, text: str) -> str:
        """Say something, and get the reply. Both are added to `messages`.

        Args:
            text: The user's message.

        Returns:
            The reply's text.

        Raises:
            CapacityError: If the conversation no longer fits the model's context. It is left as
                it was, so you can remove some `messages` and try again.
        """
        return "".join(self.stream(text))

    def stream(self, text: str) -> Iterator[str]:
        """As `send`, but give the reply as it is written.

        Args:
            text: The user's message.

        Returns:
            Pieces of the reply's text. The turn is added to `messages` after the last of them.
        """
        if not isinstance(text, str):
            raise ArgumentError(f"A message must be a str, not {type(text).__name__}.")
        message = {"role": "user", "content": text}
        messages, encode = [*self.messages, message], self._tokenizer.encode_chat
        prompt = encode(messages, **self._variables)
        # A template may write a finished reply in another way than it opens one.
        settled = encode(messages, add_generation_prompt=False, **self._variables)
        capacity = 0 if self._memory is None else self._memory.capacity
        run = Run(self._model, [prompt], self._settings, least_capacity=capacity)
        return self._reply(run, message, prompt, _shared(settled, prompt[:-1]))

    def _reply(
        self, run: Run, message: dict[str, Any], prompt: list[int], settled: int
    ) -> Iterator[str]:
        """Run one turn. Later prompts will begin with the first `settled` tokens of this one."""
        ropes = [rope for rope in self._model.spec.ropes if rope.long_divisors]
        is_long = tuple(int(run.spans[0]) > rope.long_after for rope in ropes)
        self._resume(run, prompt, is_long)
        computed, bookmark = len(prompt) - int(run.prefilled[0]), None
        if run.budgets.any() and not can_truncate(run.state.cache, int(run.spans[0])):
            run.prefill(np.array([settled]))
            bookmark = bookmarked(run.state.cache, int(run.prefilled[0]))

        (streamed, recorded), pieces = itertools.tee(run.streamed()), []
        for piece in run.text(0, streamed):
            pieces.append(piece)
            yield piece
        tokens = list(recorded)
        self._memory = _Memory(run.state.cache, run.capacity, prompt + tokens, bookmark, is_long)
        self.messages += [message, {"role": "assistant", "content": "".join(pieces)}]
        self.reply_tokens, self.taken_in = tokens, computed

    def _resume(self, run: Run, prompt: list[int], is_long: tuple[bool, ...]) -> None:
        """Start the run from what the cache holds of `prompt`."""
        # The cache's buffers are donated to the run, so a turn that is broken off leaves none.
        memory, self._memory = self._memory, None
        if memory is None or memory.is_long != is_long or memory.capacity > run.capacity:
            run.start()
            return
        # The last token is always prefilled, as its logits start the reply.
        cache, kept = rewound(memory.cache, _shared(memory.tokens, prompt[:-1]), memory.bookmark)
        if run.capacity > memory.capacity:
            cache = moved_into(run.new_cache(), cache)
        run.start(cache, kept)

    def __repr__(self) -> str:
        return f"Chat({self._model}, {len(self.messages)} messages)"


def _shared(first: Sequence[int], second: Sequence[int]) -> int:
    """The length of their common prefix."""
    differences = (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))
