"""`generate` and `stream`, and the replies that they give."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from jax import Array

from q7x2.arguments import checked_count
from q7x2.errors import ArgumentError
from q7x2.inference.completion import Completion, Prompt, Settings
from q7x2.inference.resident import ResidentEngine
from q7x2.inference.scheduler import Scheduler
from q7x2.inference.sizing import sizes_for, sizes_for_one
from q7x2.models.model import Model
from q7x2.models.taps import EditFunctions, editable
from q7x2.tokenizer import Tokenizer

Schema = Mapping[str, Any]


class Reply(list[int]):
    """The ids that `generate` chose for one prompt. It is a list, with three more attributes.

    Attributes:
        logprobs: With `logprobs=True`, each id's log-probability under the model, before any
            penalty, processor or temperature. They add up to its `score`. Otherwise None.
        text: With a `tokenizer`, the text, up to the very start of a stop string. Otherwise None.
        finish_reason: `"stop"` at a stop token or string, or at the end of a schema's JSON.
            `"length"` if the reply was cut at `max_new_tokens` or at the end of the context.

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
    schema: Schema | Sequence[Schema | None] | None = None,
    slots: int | None = None,
) -> list[Reply]:
    """Continue any number of prompts, of any lengths, by continuous batching.

    A reply ends before a stop token, at `max_new_tokens`, or where the model's context does. It
    depends on its own prompt and `seed`, not on the other prompts, but copies of one prompt are
    sampled differently. With `precision="fast"`, the others also affect rounding.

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
            so far `[B, S]`, padded with -1, or their counts `[B]`. With this or an `edit`, all
            prompts run at once, each in its own row.
        edit: As for `tap`. The functions see padded chunks of the prompts, and then single tokens.
        stop_strings: A reply ends before the token in which one of these begins.
        tokenizer: The model's, for `stop_strings`, a `schema` and each reply's `text`.
        logprobs: Give each reply its `logprobs`.
        schema: A JSON Schema that every reply must fit, or a list with one or None for each prompt.
            Such a reply ends when its JSON is complete, and not at a stop string. It needs the
            extra `grammar`.
        slots: The most sequences that run at once. By default this follows the device's memory.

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
    completions, settings = _completions(model, list(prompts), _settings(locals()))
    complete(model, settings, completions)
    return [_reply(each, settings) for each in completions]


def complete(model: Model, settings: Settings, completions: Sequence[Completion]) -> None:
    """Run completions that were made with these `checked` settings, or variants of them."""
    if not completions:
        return
    if len(completions) == 1:  # its whole budget gets room at once, so that nothing compiles twice
        sizes = sizes_for_one(model, completions[0].span, completions[0].span, is_streamed=False)
    else:
        sizes = sizes_for(model, settings, completions)
    for _ in Scheduler(ResidentEngine(model, settings, sizes), completions).run():
        pass


def _completions(
    model: Model, prompts: list[Prompt], settings: Settings
) -> tuple[list[Completion], Settings]:
    """Also returns the checked settings that they share."""
    schemas: Any = settings.schema
    if not isinstance(schemas, list | tuple):
        each_own = [settings := settings.checked(model)] * len(prompts)
    elif len(schemas) != len(prompts):
        raise ArgumentError(f"There are {len(prompts)} prompts, but {len(schemas)} schemas.")
    else:
        settings = settings._replace(schema=None).checked(model)
        each_own = [settings._replace(schema=schema).checked(model) for schema in schemas]
    completions = [Completion.of(model, *pair) for pair in zip(prompts, each_own, strict=True)]
    copies = Counter[bytes]()
    for completion in completions:
        key = completion.seed.tobytes()
        completion.reseed(settings.seed, copies[key])
        copies[key] += 1
    return completions, settings


def _reply(completion: Completion, settings: Settings) -> Reply:
    if completion.error:
        raise completion.error
    reply = Reply(choice.token for choice in completion.reply)
    reply.finish_reason = completion.finish_reason or "length"
    if settings.logprobs:
        reply.logprobs = [choice.logprob or 0.0 for choice in completion.reply]
    if settings.tokenizer:
        reply.text = "".join(completion.text(settings.tokenizer))
    return reply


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
    schema: Schema | None = None,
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
    settings = _settings(locals()).checked(model)
    completion = Completion.of(model, prompt, settings)
    sizes = sizes_for_one(model, completion.span, completion.span, is_streamed=True)
    return streamed(Scheduler(ResidentEngine(model, settings, sizes), [completion]), completion)


def open_ended_engine(model: Model, settings: Settings, first: Completion) -> ResidentEngine:
    """For one sequence at a time, each of which may run to the end of the context."""
    sizes = sizes_for_one(model, model.spec.context_length, first.likely_span, is_streamed=True)
    return ResidentEngine(model, settings, sizes)


def streamed(scheduler: Scheduler, completion: Completion) -> Iterator[int]:
    """Run the scheduler, and give one completion's ids as they come."""
    given = 0
    for _ in scheduler.run():
        new, given = completion.reply[given:], len(completion.reply)
        yield from (choice.token for choice in new)
    if completion.error:
        raise completion.error


def _settings(arguments: dict[str, Any]) -> Settings:
    checked_count("max_new_tokens", arguments["max_new_tokens"], 0)
    return Settings(**{name: arguments[name] for name in Settings._fields if name in arguments})
