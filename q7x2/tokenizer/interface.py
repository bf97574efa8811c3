"""The public tokenizer, whatever it was read from, and the inputs that it makes for encoders."""

# ruff: noqa: SLF001
import codecs
import dataclasses
import functools
import itertools
import operator
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from q7x2.errors import ArgumentError
from q7x2.tokenizer.escaping import ESCAPE, Controls, escaped
from q7x2.tokenizer.messages import prompt_text
from q7x2.tokenizer.templates import ChatTemplates


class Codec(Protocol):
    """Converts between text and ids. `piece` gives a token's bytes, perhaps part of a character."""

    space_prefix: bool  # encoding puts a space before the text, so decoding removes one
    special_ids: frozenset[int]
    added_names: dict[str, bool]  # tokens that are matched whole, and whether each is special
    splits_special: bool  # by default, the names of special tokens are text

    def encode(self, text: str, parse_special: bool) -> list[int]: ...

    def encode_escaped(self, text: str, controls: Controls) -> list[int]: ...

    def normalizes_into(self, text: str, controls: Controls) -> bool: ...

    def encode_batch(self, texts: list[str]) -> list[list[int]]: ...

    def piece(self, token: int) -> bytes: ...


class Framing(NamedTuple):
    """The special tokens around a text or a pair of texts, and the side of truncation."""

    bos_id: int | None
    eos_id: int | None
    prefix: list[int]  # before a text
    suffix: list[int]  # after it
    separators: list[int]  # between the texts of a pair; empty if it cannot encode pairs
    second_type: int  # the token type of a pair's second text
    truncates_left: bool


class Tokenizer:
    """Turns text and conversations into token ids, and ids into text.

    Get one from `load_tokenizer`. It can be pickled, for worker processes.

    Example:
        ```python
        tokenizer = q7x2.load_tokenizer("model.gguf")
        assert tokenizer.decode(tokenizer.encode("Hello", add_special=False)) == "Hello"
        ```
    """

    def __init__(self, codec: Codec, size: int, framing: Framing, chat: ChatTemplates) -> None:
        self.codec, self.framing = codec, framing  # not part of the public interface
        self._size, self._chat = size, chat

    def __repr__(self) -> str:
        return (
            f"Tokenizer(vocab_size={self.vocab_size}, bos_id={self.bos_id}, eos_id={self.eos_id})"
        )

    @property
    def vocab_size(self) -> int:
        """The number of valid ids, the embedding's padding rows included."""
        return self._size

    @property
    def bos_id(self) -> int | None:
        """The beginning-of-sequence token."""
        return self.framing.bos_id

    @property
    def eos_id(self) -> int | None:
        """The end-of-sequence token. A model may have further stop tokens."""
        return self.framing.eos_id

    @property
    def add_bos(self) -> bool:
        """Whether `encode` starts with `bos_id` by default."""
        return bool(self.framing.prefix)

    @property
    def chat_template(self) -> str | None:
        """The Jinja source of the default chat template."""
        return self._chat.sources.get("default")

    def encode(
        self, text: str, *, add_special: bool = True, parse_special: bool | None = None
    ) -> list[int]:
        """Turn text into token ids.

        Args:
            text: The text.
            add_special: Add BOS and EOS, if the model asks for them.
            parse_special: Read the name of a control token, such as `<|im_end|>`, as that token.
                Turn it off for text that is not trusted. It is on by default, unless the model
                sets `split_special_tokens`.

        Returns:
            A list of ids.

        Example:
            ```python
            logits = q7x2.forward(model, np.array([tokenizer.encode("Hello")]))
            ```
        """
        check_text(text)
        parses = not self.codec.splits_special if parse_special is None else bool(parse_special)
        ids = self.codec.encode(text, parses)
        return self.framing.prefix + ids + self.framing.suffix if add_special else ids

    def decode(self, ids: Iterable[int], *, skip_special: bool = False) -> str:
        """Turn token ids into text.

        Args:
            ids: A list or an array `[T]`.
            skip_special: Leave out control tokens, such as BOS.

        Returns:
            The text. Bytes that are not valid UTF-8 become U+FFFD.

        Example:
            ```python
            text = tokenizer.decode(ids, skip_special=True)
            ```
        """
        tokens = _checked_ids(ids, self._size)
        if skip_special:
            tokens = (token for token in tokens if token not in self.codec.special_ids)
        pieces = _trimmed(self.codec, map(self.codec.piece, tokens))
        return b"".join(pieces).decode(errors="replace")

    def decode_stream(self, ids: Iterable[int]) -> Iterator[str]:
        """Turn ids into text as they arrive.

        Args:
            ids: Any iterable of ids, such as the result of `stream`.

        Returns:
            Pieces of text that add up to `decode(ids)`. Only an unfinished character is held back.

        Example:
            ```python
            for piece in tokenizer.decode_stream(q7x2.stream(model, prompt, 64)):
                print(piece, end="")
            ```
        """
        return decode_pieces(self, map(self.codec.piece, _checked_ids(ids, self._size)))

    def render_chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool | str = False,
        **variables: Any,
    ) -> str:
        """Turn a conversation into a prompt, with the model's chat template.

        Args:
            messages: A list of dicts, each with a `role` and a `content`, which is a string or a
                list of parts.
            add_generation_prompt: End with the text that opens the assistant's reply. That is the
                default, unless the last message is continued.
            continue_final_message: End within the last message's content, or its field of this
                name, so that the model goes on with it.
            **variables: Further variables for the template, such as `tools`.

        Returns:
            The prompt as text. For its ids use `encode_chat`, since `encode` cannot tell the
            template's control tokens from their names in a message.

        Raises:
            ArgumentError: If the template would leave out a message, `tools` or `documents`.

        Example:
            ```python
            print(tokenizer.render_chat([{"role": "user", "content": "Hi"}]))
            ```
        """
        variables["add_generation_prompt"] = add_generation_prompt
        variables["continue_final_message"] = continue_final_message
        return prompt_text(self._chat, messages, **variables)

    def encode_chat(
        self, messages: Sequence[Mapping[str, Any]], *, parse_special: bool = False, **options: Any
    ) -> list[int]:
        """Turn a conversation into token ids.

        Args:
            messages: A list of dicts, each with a `role` and a `content`.
            parse_special: Read the names of control tokens in any message as those tokens, as
                transformers does. By default they stay text, except in the assistant's own.
            **options: Those of `render_chat`, such as `add_generation_prompt` or `tools`.

        Returns:
            The ids of `render_chat`'s text. BOS is added if the model wants it and the template did
            not write it.

        Example:
            ```python
            prompt = tokenizer.encode_chat([{"role": "user", "content": "Hi"}])
            ```
        """
        if parse_special:
            return encode_prompt(self, prompt_text(self._chat, messages, **options))
        return encode_prompt(self, escaped_chat(self, messages, **options))

    @functools.cached_property
    def _controls(self) -> Controls:
        written = [*self._chat.sources.values(), *self._chat.control_tokens]
        return Controls(self.codec.added_names, "\n".join(written))


def escaped_chat(
    tokenizer: Tokenizer, messages: Sequence[Mapping[str, Any]], /, **options: Any
) -> str:
    """`render_chat`'s text for `encode_prompt`. Names of control tokens in messages are escaped."""
    text = prompt_text(tokenizer._chat, messages, tokenizer._controls, **options)
    check_text(text)
    # In a text that holds an escape, only the exact spelling of a name is a control token.
    return text + ESCAPE if tokenizer.codec.normalizes_into(text, tokenizer._controls) else text


def escaped_reply(tokenizer: Tokenizer, text: str, ids: Sequence[int]) -> str:
    """A reply's text, with the names escaped that the model only spelled out, as when it quotes."""
    pieces = [tokenizer.codec.piece(token) for token in ids]
    names = set(tokenizer._controls.pattern.findall(text))
    return escaped(text, [name for name in names if text.count(name) > pieces.count(name.encode())])


def encode_prompt(tokenizer: Tokenizer, text: str, add_bos: bool = True) -> list[int]:
    """The ids of a text in which names may be escaped, with BOS if it is wanted and missing."""
    codec, prefix = tokenizer.codec, tokenizer.framing.prefix if add_bos else []
    if ESCAPE in text:
        check_text(text)
        split = [name for name, special in codec.added_names.items() if special]
        text = escaped(text, split) if codec.splits_special else text
        ids = codec.encode_escaped(text, tokenizer._controls)
    else:
        ids = tokenizer.encode(text, add_special=False)
    return ids if ids[: len(prefix)] == prefix else prefix + ids


def check_tokenizer(tokenizer: Any) -> None:
    if not isinstance(tokenizer, Tokenizer):
        raise ArgumentError(f"Expected a tokenizer, not {type(tokenizer).__name__}.")


def check_text(text: str) -> None:
    """Raise unless `text` is a string that can be encoded."""
    if not isinstance(text, str):
        raise ArgumentError(f"The text to encode must be a str, not {type(text).__name__}.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ArgumentError(
            f"The text has a lone surrogate at index {error.start}, which UTF-8 cannot hold. "
            "Check the encoding that it was read with."
        ) from None


def token_bytes(tokenizer: Tokenizer, token: int) -> bytes:
    """What a token adds to a text that has begun. It may be only a part of a character."""
    return tokenizer.codec.piece(*_checked_ids([token], tokenizer.vocab_size))


def decode_pieces(tokenizer: Tokenizer, pieces: Iterable[bytes]) -> Iterator[str]:
    """`decode_stream` for the tokens' bytes."""
    return codecs.iterdecode(_trimmed(tokenizer.codec, pieces), "utf-8", errors="replace")


def _checked_ids(ids: Iterable[int], size: int) -> Iterator[int]:
    if hasattr(ids, "tolist"):  # one transfer for a device array, not one per id
        ids = ids.tolist()
    if not isinstance(ids, Iterable):
        raise ArgumentError(f"Token ids must be a sequence, not {type(ids).__name__}.")
    for item in ids:
        try:
            token = operator.index(item)
        except TypeError:
            raise ArgumentError(
                f"Token ids must be a flat sequence of integers, but one is {item!r:.40}."
            ) from None
        if not 0 <= token < size:
            raise ArgumentError(f"Token id {token} is out of range for a vocabulary of {size}.")
        yield token


def _trimmed(codec: Codec, raw: Iterable[bytes]) -> Iterator[bytes]:
    """A text's pieces, without the space that encoding puts before it."""
    pieces = filter(None, raw)
    if codec.space_prefix:
        yield next(pieces, b"").removeprefix(b" ")
    yield from pieces


class EncodedInput(NamedTuple):
    """One text or pair, ready for an embedder or a reranker."""

    ids: list[int]  # with the special tokens around and between the texts
    types: list[int]  # BERT's is 0 in the first text of a pair, and 1 in the second
    is_truncated: bool


def encode_inputs(
    tokenizer: Tokenizer,
    texts: Sequence[str],
    seconds: Sequence[str] | None = None,
    *,
    max_length: int | None = None,
    separators: Sequence[int] | None = None,
) -> list[EncodedInput]:
    """Encode texts or pairs as transformers does with `truncation="longest_first"`.

    Args:
        texts: The texts, or the first text of each pair.
        seconds: The second text of each pair.
        max_length: The most tokens in one input, the special ones included. None is no limit.
        separators: The ids between the texts of a pair, for a decoder, whose tokenizer names none.
    """
    framing, texts = tokenizer.framing, _checked_texts(texts)
    if seconds is None:  # a text alone is a pair without a separator or a second text
        framing = framing._replace(separators=[], second_type=0)
    elif len(seconds := _checked_texts(seconds)) != len(texts):
        raise ArgumentError(
            f"Pairs need as many second texts as first ones, not {len(seconds)} and {len(texts)}."
        )
    elif separators is not None:
        framing = framing._replace(separators=list(separators))
    elif not framing.separators:
        raise ArgumentError(
            "The tokenizer has no separator token, so it cannot encode a pair of texts. "
            "Use a model that was trained on pairs, such as a cross-encoder."
        )
    special = len(framing.prefix + framing.separators + framing.suffix)
    if (room := sys.maxsize if max_length is None else max_length - special) < 0:
        raise ArgumentError(
            f"A length of {max_length} cannot hold the {special} special tokens of each input."
        )
    distinct = list(dict.fromkeys([*texts, *(seconds or ())]))  # a reranker's query is in each pair
    parts = [shortened(tokenizer, text, room) for text in distinct]
    ids = dict(zip(distinct, tokenizer.codec.encode_batch(parts), strict=True))
    if seconds is None:
        return [_pair(framing, ids[text], [], room) for text in texts]
    pairs = list(zip(texts, seconds, strict=True))
    if room % 2:  # if both texts are too long, the longer gets the odd token, so count them all
        long = {text for pair in pairs if min(len(ids[x]) for x in pair) > room for text in pair}
        ids |= {text: tokenizer.codec.encode(text, True) for text in long}
    return [_pair(framing, ids[first], ids[second], room) for first, second in pairs]


def shortened(tokenizer: Tokenizer, text: str, tokens: int) -> str:
    """Enough of a text that truncating it to `tokens` gives the same ids as for all of it."""
    tokens += 256  # those next to the cut may differ
    size = 8 * tokens
    while size < len(text):
        part = text[-size:] if tokenizer.framing.truncates_left else text[:size]
        if len(tokenizer.encode(part, add_special=False)) > tokens:
            return part
        size *= 4
    return text


def encode_conversations(
    tokenizer: Tokenizer,
    converse: Callable[..., list[dict[str, Any]]],
    inputs: Iterable[Sequence[str]],
    *,
    max_length: int,
    add_generation_prompt: bool,
    template: str | None = None,
) -> list[EncodedInput]:
    """Encode texts or pairs as sentence-transformers does: truncation keeps the template's end.

    Args:
        converse: Makes the messages from the texts of one input.
        template: Jinja to use in place of the tokenizer's chat template.
    """
    framing = tokenizer.framing._replace(prefix=[])  # the template writes any BOS
    chat = tokenizer._chat
    chat = chat if template is None else dataclasses.replace(chat, sources={"default": template})
    own = Tokenizer(tokenizer.codec, tokenizer.vocab_size, framing, chat)

    def encode(texts: Iterable[str]) -> list[int]:
        return own.encode_chat(converse(*texts), add_generation_prompt=add_generation_prompt)

    @functools.cache
    def ending(count: int) -> list[int]:
        first, second = (encode([filler] * count)[::-1] for filler in ("0", "1 2 3 4"))
        shared = sum(itertools.takewhile(bool, map(operator.eq, first, second)))
        return first[:shared][::-1][-max_length:]

    def truncated(texts: Sequence[str]) -> EncodedInput:
        ids = encode(shortened(tokenizer, text, max_length) for text in texts)
        if is_truncated := len(ids) > max_length:
            end = ending(len(texts))
            ids = _truncated(framing, ids, max_length)[: max_length - len(end)] + end
        return EncodedInput(ids, [0] * len(ids), is_truncated)

    return list(map(truncated, inputs))


def _checked_texts(texts: Sequence[str]) -> list[str]:
    if isinstance(texts, str):
        raise ArgumentError("The texts must be a list of str, not one str. Put it in a list.")
    texts = list(texts)
    for text in texts:
        check_text(text)
    return texts


def _pair(framing: Framing, first: list[int], second: list[int], room: int) -> EncodedInput:
    # The shorter text keeps up to half of the room, and the other gets the rest.
    short = min(len(first), len(second), room // 2)
    for_first = short if len(first) <= len(second) else room - short
    front = framing.prefix + _truncated(framing, first, for_first) + framing.separators[:1]
    back = framing.separators[1:] + _truncated(framing, second, room - for_first) + framing.suffix
    types = [0] * len(front) + [framing.second_type] * len(back)
    return EncodedInput(front + back, types, len(first) + len(second) > room)


def _truncated(framing: Framing, ids: list[int], length: int) -> list[int]:
    return ids[max(len(ids) - length, 0) :] if framing.truncates_left else ids[:length]
