"""`generate` and `stream`, and the replies that they give."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from jax import Array

from q7x2.errors import ArgumentError
from q7x2.inference.decode_loop import BURST
from q7x2.inference.growing import GrowingRun
from q7x2.inference.scheduler import Prompt, Run, Settings
from q7x2.models.model import Model
from q7x2.models.taps import EditFunctions, editable
from q7x2.tokenizer import Tokenizer


class Reply(list[int]):
    """The ids that `generate` chose for one prompt. It is a list, with three more attributes.

    Attributes:
        logprobs: With `logprobs=True`, each id's log-probability under the model, before any
            penalty, processor or temperature. They add up to its `score`. Otherwise None.
        text: With a `tokenizer`, the text, up to the very start of a stop string. Otherwise None.
        finish_reason: `"stop"` at a stop token or string, and `"length"` if the reply was cut at
            `max_new_tokens` or at the end of the context.

    Example:
        ```python
        (reply,) = q7x2.generate(model, [ids], logprobs=True, tokenizer=tokenizer)
        print(reply.text, sum(reply.logprobs))
        ```
    """

    logprobs: list[float] | None = None
    text: str | None = None
    finish_reason: str = "length"


@editable
def generate(
    model: Model,
    prompts: Iterable[Prompt],
    max_new_tokens: int = 64,
    temperature: float = 0.0,
    stop_tokens: Iterable[int] | None = None,
    seed: int = 0,
    *,
    top_k: int | None = None,
    top_p: float = 1.0,
    min_p: float = 0.0,
    cache_dtype: Any = None,
    repetition_penalty: float = 1.0,
    logits_processor: Callable[..., Array] | None = None,
    edit: EditFunctions | None = None,
    stop_strings: str | Iterable[str] | None = None,
    tokenizer: Tokenizer | None = None,
    logprobs: bool = False,
) -> list[Reply]:
    """Continue prompts of any lengths together.

    A reply ends before a stop token, at `max_new_tokens`, or where the model's context does. It
    depends on its own prompt and `seed`, not on the rest of the batch, but copies of one prompt
    are sampled differently. With `precision="fast"`, the batch's size also affects rounding.

    Args:
        model: A model from `load`.
        prompts: For each prompt, a list of token ids or the result of `image_prompt`.
        max_new_tokens: The most tokens in a reply.
        temperature: 0 picks the likeliest token. The model's own sampling settings do not apply.
        stop_tokens: None means the model's own, and `()` never stops.
        seed: The same seed gives the same samples.
        top_k: Sample among this many of the likeliest tokens.
        top_p: Sample among the fewest likeliest tokens that hold this probability.
        min_p: Drop tokens less likely than this share of the likeliest.
        cache_dtype: As `init_cache`'s `dtype`.
        repetition_penalty: Divides the positive logits of ids that are in the prompt or the reply
            so far, and multiplies the negative ones, as in transformers.
        logits_processor: A JAX function from logits `[B, V]` to new ones, compiled into the loop
            after the penalty. If it has a parameter `tokens` or `lengths`, it gets each row's ids
            so far `[B, S]`, padded with -1, or their counts `[B]`.
        edit: As for `tap`. The functions see padded chunks of the prompts, and then single tokens.
        stop_strings: A reply ends before the token in which one of these begins.
        tokenizer: The model's, for `stop_strings` and each reply's `text`.
        logprobs: Give each reply its `logprobs`.

    Returns:
        The new ids of each prompt, as a `Reply`.

    Example:
        ```python
        (reply,) = q7x2.generate(model, [tokenizer.encode("Once upon a time")], max_new_tokens=32)
        print(tokenizer.decode(reply))
        ```
    """
    if isinstance(prompts, str) or not isinstance(prompts, Iterable):
        raise ArgumentError("prompts must be a list of token id lists: [tokenizer.encode(text)].")
    run = Run(model, list(prompts), _settings(locals()))
    replies = [Reply() for _ in run.lengths]
    logs: list[list[Any]] = [[] for _ in replies]
    for row, token, logprob in run.choices(BURST):
        replies[row].append(token)
        logs[row].append(logprob)
    for row, reply in enumerate(replies):
        reply.finish_reason = run.finish_reasons[row]
        reply.logprobs = logs[row] if logprobs else None
        reply.text = None if tokenizer is None else "".join(run.text(row, reply))
    return replies


@editable
def stream(
    model: Model,
    prompt: Prompt,
    max_new_tokens: int = 64,
    temperature: float = 0.0,
    stop_tokens: Iterable[int] | None = None,
    seed: int = 0,
    *,
    top_k: int | None = None,
    top_p: float = 1.0,
    min_p: float = 0.0,
    cache_dtype: Any = None,
    repetition_penalty: float = 1.0,
    logits_processor: Callable[..., Array] | None = None,
    edit: EditFunctions | None = None,
    stop_strings: str | Iterable[str] | None = None,
    tokenizer: Tokenizer | None = None,
) -> Iterator[int]:
    """Continue one prompt. It and the other arguments are those of `generate`.

    Returns:
        The ids that `generate` gives. A CPU yields each as it is chosen. An accelerator yields
        them 16 at a time, so that it seldom waits for the host.

    Example:
        ```python
        for piece in tokenizer.decode_stream(q7x2.stream(model, tokenizer.encode("Once upon"))):
            print(piece, end="")
        ```
    """
    return Run(model, [prompt], _settings(locals())).streamed()


def single_run(model: Model, prompt: Prompt, **settings: Any) -> GrowingRun:
    """The run for one prompt and keyword arguments of `stream`, for callers that want its text."""
    return GrowingRun(model, prompt, Settings(**settings))


def _settings(arguments: dict[str, Any]) -> Settings:
    return Settings(**{name: arguments[name] for name in Settings._fields if name in arguments})
