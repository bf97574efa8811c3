"""The host's side of generation: chunked prefill, bursts of decode steps, and stop strings."""

import hashlib
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct
from jax.typing import ArrayLike

from q7x2.arguments import as_list, checked_count, checked_number
from q7x2.closures import Closure, traced
from q7x2.errors import ArgumentError, SourceError
from q7x2.inference.decode_loop import (
    BROKEN,
    BURST,
    NO_TOKEN,
    Emitted,
    Rules,
    State,
    advance,
    prefill,
)
from q7x2.inference.prompts import ImagePrompt, Prompts
from q7x2.inference.sampling import Sampler
from q7x2.meshes import put
from q7x2.models.cache import Cache, init_cache, with_most_tokens, with_reserved
from q7x2.models.checks import check_decoder
from q7x2.models.forward import request_for_steps
from q7x2.models.model import Model, is_on_cpu
from q7x2.models.taps import EditFunctions, checked_edit
from q7x2.quants.array import checked_ids
from q7x2.tokenizer.interface import Tokenizer, check_text, decode_pieces, token_bytes

# Few shapes mean few compilations: prefill chunks have three sizes, and capacities double.
SHORT_CHUNK, LONG_CHUNK = 64, 512
MOST_CHUNK_TOKENS = 2048  # in all rows, which bounds scratch memory
LEAST_CAPACITY = 512  # tokens in all rows
LEAST_DEPTH = 256  # an accelerator reads at least this many cached tokens of a row

Prompt = Sequence[int] | ArrayLike | ImagePrompt


class Settings(NamedTuple):
    """`generate`'s arguments of these names. A default adds nothing to the compiled programs."""

    max_new_tokens: int = 256
    temperature: float = 0.0
    stop_tokens: Iterable[int] | None = None
    seed: int = 0
    top_k: int | None = None
    top_p: float = 1.0
    min_p: float = 0.0
    cache_dtype: Any = None
    repetition_penalty: float = 1.0
    logits_processor: Callable[..., Array] | None = None
    edit: EditFunctions | None = None
    stop_strings: str | Iterable[str] | None = None
    tokenizer: Tokenizer | None = None
    logprobs: bool = False


class Choice(NamedTuple):
    """One generated token."""

    row: int
    token: int
    logprob: float | None


class StopStrings:
    """Holds one row's tokens back until it is clear that no stop string begins in them.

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


class Run:
    """One generation. Making it checks the input; `streamed` or `choices` does the work."""

    budgets: np.ndarray  # the most tokens in each reply
    spans: np.ndarray  # the most tokens that each row of the KV cache will hold
    state: State  # after `start`
    prefilled: np.ndarray  # after `start`: how many of each prompt's tokens are in the cache

    def __init__(
        self, model: Model, prompts: Sequence[Prompt], settings: Settings, least_capacity: int = 0
    ) -> None:
        sampler = Sampler.of(settings.temperature, settings.top_k, settings.top_p, settings.min_p)
        check_decoder(model)
        self.model, self.settings, self.prompts = model, settings, Prompts(model, prompts)
        self.lengths, context = self.prompts.lengths, model.spec.context_length
        most = min(checked_count("max_new_tokens", settings.max_new_tokens, 0), context)
        self.budgets = np.minimum(most, context + 1 - self.lengths).astype(np.int32)
        self.spans = self.lengths + self.budgets - 1
        least = max(LEAST_CAPACITY // max(len(self.spans), 1), least_capacity)
        self.capacity = power_of_two(int(self.spans.max(initial=least)))

        self.finish_reasons = ["length"] * len(self.spans)  # until a row stops by itself
        self.is_stop = _stop_mask(model, settings.stop_tokens)
        strings = _checked_stop_strings(settings.stop_strings, tokenizer := settings.tokenizer)
        self._stops = [StopStrings(tokenizer, strings) for _ in self.spans] if tokenizer else []
        seeds = _seeds(checked_count("seed", settings.seed, 0), self.prompts.contents())
        penalty = checked_number("repetition_penalty", settings.repetition_penalty, 1e-6)
        divisor = None if penalty == 1 else np.float32(penalty)
        arrays = jax.device_put((seeds, self.is_stop, self.prompts.shifts(), divisor))
        self.rules = Rules(sampler, *arrays)._replace(processor=self._processor())
        self._edit, self._rules_by_size = checked_edit(settings.edit), dict[int, Rules]()
        if len(self.spans):
            self._rules_for(1)  # a wrong edit fails here

    def streamed(self) -> Iterator[int]:
        """The ids of a single row, as soon as the device can give them without idling."""
        return (choice.token for choice in self.choices(1 if is_on_cpu(self.model) else BURST))

    def text(self, row: int, tokens: Iterable[int]) -> Iterator[str]:
        """The text of a row's `tokens` as they come, and then any that precedes its stop string."""
        tokenizer = self.settings.tokenizer
        assert tokenizer is not None

        def pieces() -> Iterator[bytes]:
            yield from (token_bytes(tokenizer, token) for token in tokens)
            yield self._stops[row].tail

        return decode_pieces(tokenizer, pieces())

    def choices(self, burst: int) -> Iterator[Choice]:
        """The replies' tokens. The host syncs with the device once in `burst` decode steps."""
        if not self.budgets.any():
            return
        if not hasattr(self, "state"):
            self.start()
        self.prefill(self.lengths)
        left = self.budgets.copy()
        # The state's buffers are donated to the next program.
        waiting = jax.tree.map(jnp.copy, Emitted(self.state.token, self.state.logprob))
        if is_on_cpu(self.model):  # the first token need not wait for the next program to compile
            yield from self._accepted(waiting, left)
            waiting = Emitted(np.full(len(left), NO_TOKEN))
        steps_done = 0
        while left.any():
            emitted = waiting
            # Queue the next burst before waiting for this one, so that the device is never idle.
            if (self.budgets[left > 0] > steps_done + 1).any():
                steps_done += burst
                state = self._bounded(int(self.lengths.max()) + steps_done - 1)
                self.state, waiting = advance(
                    self.model, self._rules_for(1), state, np.int32(burst)
                )
            yield from self._accepted(emitted, left)
        for stops in self._stops:
            yield from stops.rest()

    def new_cache(self) -> Cache:
        dtype = self.settings.cache_dtype
        return init_cache(self.model, len(self.spans), self.capacity, dtype=dtype)

    def start(self, cache: Cache | None = None, prefilled: int = 0) -> None:
        """Begin with an empty cache, or one like `new_cache` that has `prefilled` prompt tokens."""
        cache = with_reserved(self.new_cache() if cache is None else cache, self.spans)
        has_history = self.rules.penalty is not None or self.rules.processor is not None
        arrays = (
            np.zeros_like(self.budgets),
            self.budgets.copy(),
            np.zeros(len(self.spans), np.float32) if self.settings.logprobs else None,
            self.prompts.padded(self.capacity, NO_TOKEN) if has_history else None,
        )
        self.state = State(cache, *put(arrays))
        self.prefilled = np.full_like(self.lengths, prefilled)

    def prefill(self, ends: np.ndarray) -> None:
        """Prefill the prompts up to `ends` `[B]`, a chunk at a time."""
        while (remaining := (ends - self.prefilled).max()) > 0:
            size = LONG_CHUNK if remaining > LONG_CHUNK // 2 else SHORT_CHUNK
            size = 1 if remaining == 1 else min(size, max(MOST_CHUNK_TOKENS // len(ends), 1))
            if (group := self.prompts.longest_group(self.prefilled)) > size:  # it cannot be split
                size = power_of_two(group)
            tokens, counts, overrides = self.prompts.chunk(self.prefilled, size, ends)
            rules, state = self._rules_for(size), self._bounded(int(self.prefilled.max()))
            self.state = prefill(self.model, rules, state, tokens, counts, overrides)
            self.prefilled = self.prefilled + counts

    def _rules_for(self, size: int) -> Rules:
        """The rules for steps of `size` tokens a row. Edits are traced for each size."""
        if size not in self._rules_by_size:
            model, edit = self.model, self._edit
            request = request_for_steps(model, edit, self.new_cache, size, last_only=True)
            self._rules_by_size[size] = self.rules._replace(request=request)
        return self._rules_by_size[size]

    def _processor(self) -> Closure | None:
        if self.settings.logits_processor is None:
            return None
        rows = len(self.spans)
        logits = ShapeDtypeStruct((rows, self.model.spec.vocab_size), jnp.float32)
        shapes = {"tokens": (rows, self.capacity), "lengths": (rows,)}
        others = {name: ShapeDtypeStruct(shape, jnp.int32) for name, shape in shapes.items()}
        return traced(self.settings.logits_processor, logits, others, "The logits processor")

    def _bounded(self, tokens: int) -> State:
        """The state, which tells an accelerator that no row holds more than about `tokens`.

        It then reads at most twice what is there. A CPU finds that out as it runs.
        """
        if is_on_cpu(self.model):
            return self.state
        most = power_of_two(max(min(tokens, int(self.spans.max())), LEAST_DEPTH))
        return self.state._replace(cache=with_most_tokens(self.state.cache, most))

    def _accepted(self, emitted: Emitted, left: np.ndarray) -> Iterator[Choice]:
        """The choices that belong to the replies. They are counted off each row's `left`."""
        chosen, logprobs = jax.tree.map(np.atleast_2d, jax.device_get(emitted))
        for step, row in np.argwhere(chosen != NO_TOKEN).tolist():
            if not left[row]:  # the device does not know of a stop string
                continue
            if (token := int(chosen[step, row])) == BROKEN:
                is_edited = bool(self._edit or self.rules.processor)
                raise SourceError(not_finite(self.model, is_edited))
            left[row] -= 1
            if self.is_stop[token]:
                left[row], self.finish_reasons[row] = 0, "stop"
                continue
            choice = Choice(row, token, None if logprobs is None else float(logprobs[step, row]))
            yield from self._stops[row].add(choice) if self._stops else [choice]
            if self._stops and self._stops[row].is_found:
                left[row], self.finish_reasons[row] = 0, "stop"


def not_finite(model: Model, is_edited: bool) -> str:
    """The message for logits from which nothing can be chosen."""
    suspect = "An edit or a processor may give NaN, or rule out every token. " * is_edited
    return (
        f"The model's logits are not finite. {suspect}Its weights may be damaged, or too large "
        f"for {model.dtype} activations."
    )


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def _seeds(seed: int, contents: Iterable[bytes]) -> np.ndarray:
    """A key for each row that its place in the batch does not affect."""
    copies: Counter[bytes] = Counter()
    digests = []
    for text in contents:
        digests.append(hashlib.sha256(f"{seed} {copies[text]} ".encode() + text).digest()[:8])
        copies[text] += 1
    return np.frombuffer(b"".join(digests), "<u4").reshape(-1, 2)


def _stop_mask(model: Model, stop_tokens: Iterable[int] | None) -> np.ndarray:
    count = model.spec.vocab_size
    if stop_tokens is None:
        return np.isin(np.arange(count), model.stop_tokens)
    ids = list(stop_tokens) if isinstance(stop_tokens, Iterable) else stop_tokens
    return np.isin(np.arange(count), checked_ids(ids, count, "Stop token"))


def _checked_stop_strings(strings: Any, tokenizer: Any) -> list[str]:
    strings = [] if strings is None else as_list(strings)
    if not all(isinstance(string, str) and string for string in strings):
        raise ArgumentError("Stop strings must be strings that are not empty.")
    for string in strings:
        check_text(string)
    if (strings or tokenizer is not None) and not isinstance(tokenizer, Tokenizer):
        raise ArgumentError("Text needs the model's tokenizer: pass tokenizer=load_tokenizer(...).")
    return strings
