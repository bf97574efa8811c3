"""One prompt and its reply, as the host follows them: settings, budget, and what ends the reply."""

import hashlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from jax import Array
from jax.typing import ArrayLike

from q7x2.arguments import as_list, checked_count, checked_number
from q7x2.errors import ArgumentError, Error
from q7x2.inference.prompts import ImagePrompt
from q7x2.inference.sampling import Sampler
from q7x2.models.cache import checked_storage
from q7x2.models.checks import check_decoder, checked_overrides, checked_prompt
from q7x2.models.layers.inputs import Overrides
from q7x2.models.model import Model
from q7x2.models.taps import EditFunctions, checked_edit
from q7x2.quants.array import checked_ids
from q7x2.tokenizer.interface import Tokenizer, check_text, decode_pieces, token_bytes

if TYPE_CHECKING:
    from q7x2.inference.grammar import Grammar

LIKELY_REPLY = 256  # tokens: what is planned for where a budget is larger

Prompt = Sequence[int] | ArrayLike | ImagePrompt


class Settings(NamedTuple):
    """`generate`'s arguments of these names. A default adds nothing to the compiled programs.

    A `max_new_tokens` of None is no limit.
    """

    max_new_tokens: int | None = 256
    temperature: float = 0.0
    stop_tokens: Any = None
    seed: int = 0
    top_k: int | None = None
    top_p: float = 1.0
    min_p: float = 0.0
    cache_dtype: Any = None
    repetition_penalty: float = 1.0
    logits_processor: Callable[..., Array] | None = None
    edit: EditFunctions | None = None
    stop_strings: Any = None
    tokenizer: Tokenizer | None = None
    logprobs: bool = False
    schema: Mapping[str, Any] | None = None
    slots: int | None = None

    @property
    def sampler(self) -> Sampler:
        return Sampler.of(self.temperature, self.top_k, self.top_p, self.min_p)

    @property
    def reads_tokens(self) -> bool:
        """Whether the choice of a token depends on all those before it."""
        return self.repetition_penalty != 1 or self.logits_processor is not None

    def checked(self, model: Model) -> "Settings":
        """Raises for a wrong one. The result has a set of stop tokens, and a list of strings."""
        _ = self.sampler
        check_decoder(model)
        if self.max_new_tokens is not None:
            checked_count("max_new_tokens", self.max_new_tokens, 0)
        if self.cache_dtype is not None:
            checked_storage(self.cache_dtype)
        if self.slots is not None:
            checked_count("slots", self.slots)
        strings = [] if self.stop_strings is None else as_list(self.stop_strings)
        if not all(isinstance(string, str) and string for string in strings):
            raise ArgumentError("Stop strings must be strings that are not empty.")
        for string in strings:
            check_text(string)
        needs_text = strings or self.schema is not None or self.tokenizer is not None
        if needs_text and not isinstance(self.tokenizer, Tokenizer):
            raise ArgumentError(
                "Text needs the model's tokenizer: pass tokenizer=load_tokenizer(...)."
            )
        checked = self._replace(
            seed=checked_count("seed", self.seed, 0),
            repetition_penalty=checked_number("repetition_penalty", self.repetition_penalty, 1e-6),
            edit=checked_edit(self.edit),
            stop_tokens=_stop_ids(model, self.stop_tokens),
            stop_strings=strings,
        )
        checked.grammar(model)
        return checked

    def grammar(self, model: Model) -> "Grammar | None":
        if self.schema is None or self.tokenizer is None:
            return None
        from q7x2.inference.grammar import Grammar

        return Grammar(self.schema, self.tokenizer, self.stop_tokens, model.spec.vocab_size)


class Choice(NamedTuple):
    """One generated token."""

    token: int
    logprob: float | None


class StopStrings:
    """Holds a reply's tokens back until it is clear that no stop string begins in them.

    One may begin inside a token. Once it `is_found`, `tail` has that token's text before it.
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
            starts = [i for s in self._stops for i in range(len(text)) if s.startswith(text[i:])]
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


class Completion:
    """A prompt, and the reply that the scheduler adds to it.

    Attributes:
        ids: The prompt, and every token that the device has sampled since, even past the end.
        budget: The most tokens in the reply.
        reply: The tokens that are certain to be in it.
        finish_reason: None until it has ended.
        error: What ended it, if its schema failed.
        slot: Its row of the cache, while it runs.
        cached: The tokens in that row, once the steps that were launched have run.
        prefill_end: Up to here, its tokens are given by the host.
        horizon: The length that RoPE plans for. LongRoPE chooses its factors by that.
    """

    def __init__(
        self, ids: np.ndarray, budget: int, sampler: Sampler, seed: np.ndarray | None = None
    ) -> None:
        self.prompt, self.budget, self.sampler = ids, budget, sampler
        self.seed = np.zeros(2, np.uint32) if seed is None else seed
        self.ids: list[int] = ids.tolist()
        self.image: ImagePrompt | None = None
        self.shift = 0  # a later token's position less its index
        self.stop_tokens: frozenset[int] = frozenset()
        self.stops: StopStrings | None = None
        self.grammar: Grammar | None = None
        self.reply: list[Choice] = []
        self.finish_reason: str | None = None if budget else "length"
        self.error: Error | None = None
        self.slot, self.cached, self.prefill_end, self.horizon = -1, 0, len(ids), self.span
        self._switches: list[int] = []

    @classmethod
    def of(
        cls, model: Model, prompt: Prompt, settings: Settings, *, is_open_ended: bool = False
    ) -> "Completion":
        """From `checked` settings.

        LongRoPE takes its long factors from the start if the budget could reach them. A long reply
        that `is_open_ended` switches only when it gets there.
        """
        image = prompt if isinstance(prompt, ImagePrompt) else None
        ids = checked_prompt(model, prompt if image is None else image.tokens)
        context, most = model.spec.context_length, settings.max_new_tokens
        budget = min(context if most is None else int(most), context + 1 - len(ids))
        self = cls(ids, budget, settings.sampler)
        if image is not None:
            checked_overrides(model, (1, len(ids)), *map(image.arguments().get, Overrides._fields))
            self.image = image
            self.shift = 0 if image.positions is None else int(image.positions.max()) + 1 - len(ids)
        self.stop_tokens, self.grammar = settings.stop_tokens, settings.grammar(model)
        if settings.stop_strings and settings.tokenizer and not self.grammar:
            self.stops = StopStrings(settings.tokenizer, settings.stop_strings)
        if is_open_ended and budget > LIKELY_REPLY:
            self._switches = rope_switches(model)
        self.restart()
        self.reseed(settings.seed, 0)
        return self

    def reseed(self, seed: int, copy: object) -> None:
        """Make its draws follow from a seed, its prompt, and which `copy` of that prompt it is."""
        images = b"" if self.image is None else self.image.embeddings.tobytes()
        content = f"{seed} {copy} ".encode() + self.prompt.astype("<i4").tobytes() + images
        self.seed = np.frombuffer(hashlib.sha256(content).digest()[:8], "<u4")

    @property
    def span(self) -> int:
        """The most tokens that its row of the cache will hold."""
        return len(self.prompt) + max(self.budget - 1, 0)

    @property
    def likely_span(self) -> int:
        return min(self.span, len(self.prompt) + LIKELY_REPLY - 1)

    @property
    def is_prefilling(self) -> bool:
        return self.cached < self.prefill_end

    @property
    def pending(self) -> int:
        """The tokens that one step could take: the rest of the prompt, or the last one sampled."""
        return max(self.prefill_end - self.cached, 1)

    def restart(self) -> None:
        """Forget its row of the cache, so that all its tokens so far are prefilled."""
        self.slot, self.cached, self.prefill_end = -1, 0, len(self.ids)
        self.horizon = min([self.span, *(n for n in self._switches if n >= len(self.ids))])

    def add(self, choice: Choice) -> None:
        """Take the next token that the device has sampled."""
        self.ids.append(choice.token)
        if self.finish_reason:  # the device does not know of a stop string
            return
        grammar, stops = self.grammar, self.stops
        is_stopped = grammar.is_end(choice.token) if grammar else choice.token in self.stop_tokens
        if not is_stopped:
            self.reply += stops.add(choice) if stops else [choice]
            if grammar:
                grammar.add(choice.token)
            is_stopped = grammar.is_finished if grammar else bool(stops and stops.is_found)
        if is_stopped or len(self.ids) > self.span:
            self.reply += stops.rest() if stops else []
            self.finish_reason = "stop" if is_stopped else "length"
            self.error, self.grammar = grammar.error if grammar else None, None

    def text(self, tokenizer: Tokenizer, tokens: Iterable[int] | None = None) -> Iterator[str]:
        """The text of its `tokens` as they come, and then any that precedes its stop string."""

        def tail() -> Iterator[bytes]:
            yield self.stops.tail if self.stops else b""

        tokens = (choice.token for choice in self.reply) if tokens is None else tokens
        return decode_pieces(tokenizer, chain((token_bytes(tokenizer, t) for t in tokens), tail()))


def rope_switches(model: Model) -> list[int]:
    """The lengths beyond which a LongRoPE takes its factors for long sequences."""
    return [rope.long_after for rope in model.spec.ropes if rope.long_divisors]


def cut_note(model: Model, settings: Settings, tokens: int) -> str:
    """What to tell the user of a reply that was cut after so many tokens."""
    if tokens == settings.max_new_tokens:
        return f"The reply was cut at the limit of {tokens} new tokens."
    return f"The reply was cut at the end of the context, {model.spec.context_length} tokens."


def not_finite(dtype: str, is_edited: bool = False) -> str:
    """The message for logits from which nothing can be chosen."""
    suspect = "An edit or a processor may give NaN, or rule out every token. " * is_edited
    return (
        f"The model's logits are not finite. {suspect}Its weights may be damaged, or too large "
        f"for {dtype} activations."
    )


def _stop_ids(model: Model, given: Any) -> frozenset[int]:
    if given is None:
        return frozenset(token for token in model.stop_tokens if token < model.spec.vocab_size)
    ids = list(given) if isinstance(given, Iterable) else given
    return frozenset(np.ravel(checked_ids(ids, model.spec.vocab_size, "Stop token")).tolist())
