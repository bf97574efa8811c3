"""From texts to an embedder's vectors, or to a reranker's scores."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, islice, pairwise
from typing import Any

import jax
import numpy as np
from jax import Array

from q7x2 import xla
from q7x2.errors import ArgumentError, SourceError, UnsupportedError, warn
from q7x2.io.progress import progress_bar
from q7x2.models.checks import check_model
from q7x2.models.forward import run_model
from q7x2.models.mapping.pooling import conversation
from q7x2.models.model import Model, is_on_cpu
from q7x2.models.spec import ModelSpec, Pooling
from q7x2.models.taps import Request
from q7x2.quants.array import checked_ids
from q7x2.tokenizer import Tokenizer
from q7x2.tokenizer.interface import EncodedInput, encode_conversations, encode_inputs

LEAST_LENGTH = 8
BLOCK_TEXTS = 1024  # of a file, sorted by length and written together
# The tokens in a batch. A CPU is fastest while a batch's activations stay in its caches.
CPU_TOKENS, ACCELERATOR_TOKENS = 512, 16384


def embed_texts(
    model: Model, tokenizer: Tokenizer, texts: Iterable[str], *, progress: bool = False
) -> np.ndarray:
    """Compute a vector for each text, pooled and scaled as `model.spec.pooling` says.

    A text that is too long for the model is cut, with a warning.

    Args:
        model: An encoder, or a decoder. One that names no pooling gives its last token's state.
        tokenizer: The model's tokenizer.
        texts: A list of strings. Put any instruction that the model expects before each.
        progress: Show a progress bar on standard error.

    Returns:
        Float32 `[n, width]`, in the order of `texts`.

    Example:
        ```python
        source = "sentence-transformers/all-MiniLM-L6-v2"
        model, tokenizer = q7x2.load(source), q7x2.load_tokenizer(source)
        cat, kitten = q7x2.embed_texts(model, tokenizer, ["A cat sleeps.", "A kitten naps."])
        print(cat @ kitten)
        ```
    """
    return _results(as_embedder(model), tokenizer, _checked_texts("texts", texts), None, progress)


def embedded_blocks(
    model: Model, tokenizer: Tokenizer, texts: Iterator[str], rows: range
) -> Iterator[np.ndarray]:
    """`embed_texts` with progress, a block at a time, for the texts that have these indices.

    The model is from `as_embedder`.
    """
    cut, first_cut = 0, None
    with progress_bar("Encoding", len(rows), "texts", True) as bar:
        for start in rows[::BLOCK_TEXTS]:
            inputs = _encoded(tokenizer, model.spec, list(islice(texts, BLOCK_TEXTS)), None)
            indices = [start + at for at, each in enumerate(inputs) if each.is_truncated]
            cut, first_cut = cut + len(indices), first_cut if cut else min(indices, default=None)
            yield _outputs(model, inputs, bar, start)
    _tell_cut(model.spec, cut, len(rows), first_cut)


def vector_width(spec: ModelSpec) -> int:
    """The size of a text's vector, or the number of a pair's scores."""
    pooling = spec.pooling or Pooling(mode="last")
    width = pooling.dense[-1][0] if pooling.dense else spec.width
    width = pooling.labels - pooling.yes_no or width
    return min(width, pooling.dimensions or width)


def as_embedder(model: Model) -> Model:
    """The model with its pooling spelled out. Raises for a reranker."""
    check_model(model)
    pooling = model.spec.pooling or Pooling(mode="last")
    if pooling.labels:
        raise ArgumentError("This model is a reranker: it gives scores, not vectors. Use rerank.")
    return replace(model, spec=replace(model.spec, pooling=pooling))


def rerank(
    model: Model,
    tokenizer: Tokenizer,
    query: str,
    documents: Iterable[str],
    *,
    progress: bool = False,
) -> np.ndarray:
    """Score how well each document answers a query, with a cross-encoder.

    A pair that is too long for the model is cut, with a warning.

    Args:
        model: An encoder with a classifier, or a decoder with a score head, as Qwen3-Reranker.
        tokenizer: The model's tokenizer.
        query: The question.
        documents: A list of strings.
        progress: Show a progress bar on standard error.

    Returns:
        Raw logits, float32 `[n]`, in the order of `documents`. Higher is better. A classifier with
        several labels gives `[n, labels]`.

    Example:
        ```python
        source = "cross-encoder/ms-marco-MiniLM-L6-v2"
        model, tokenizer = q7x2.load(source), q7x2.load_tokenizer(source)
        scores = q7x2.rerank(model, tokenizer, "Who wrote Emma?", ["Jane Austen did.", "Rain."])
        ```
    """
    check_model(model)
    if model.spec.pooling is None or not model.spec.pooling.labels:
        raise ArgumentError(
            "This model has no classifier, so it cannot rerank. Use a cross-encoder, or compare "
            "the vectors of an embedder."
        )
    if not isinstance(query, str):
        raise ArgumentError(f"The query must be a string, not {type(query).__name__}.")
    seconds = _checked_texts("documents", documents)
    scores = _results(model, tokenizer, [query] * len(seconds), seconds, progress)
    return scores[:, 0] if scores.shape[1] == 1 else scores


def _checked_texts(name: str, texts: Iterable[str]) -> list[str]:
    if isinstance(texts, str | bytes) or not isinstance(texts, Iterable):
        raise ArgumentError(f"{name} must be a list of strings, not {type(texts).__name__}.")
    listed = list(texts)
    for index, text in enumerate(listed):
        if not isinstance(text, str):
            raise ArgumentError(f"{name}[{index}] must be a string, not {type(text).__name__}.")
    return listed


def _results(
    model: Model, tokenizer: Tokenizer, texts: list[str], seconds: list[str] | None, progress: bool
) -> np.ndarray:
    """The pooled output for each text or pair, `[n, width or labels]`."""
    inputs = _encoded(tokenizer, model.spec, texts, seconds)
    cut = [index for index, each in enumerate(inputs) if each.is_truncated]
    _tell_cut(model.spec, len(cut), len(inputs), min(cut, default=None))
    with progress_bar("Encoding", len(texts), "texts", progress) as bar:
        return _outputs(model, inputs, bar)


def _outputs(model: Model, inputs: list[EncodedInput], bar: Any, first: int = 0) -> np.ndarray:
    """`_results` from ids. Errors count the inputs from `first`."""
    lengths = [len(each.ids) for each in inputs]
    budget = CPU_TOKENS if is_on_cpu(model) else ACCELERATOR_TOKENS
    started = (
        (indices, _run(model, [inputs[i] for i in indices], shape))
        for indices, shape in batches_by_length(lengths, budget, _longest(model.spec))
    )
    results = np.empty((len(inputs), vector_width(model.spec)), np.float32)
    # `pairwise` starts the next batch before this one is awaited, so the device never idles.
    for batch, _ in pairwise(chain(started, [None])):
        assert batch is not None
        indices, outputs = batch
        results[indices] = np.asarray(outputs)[: len(indices)]
        if len(spoilt := indices[~np.isfinite(results[indices]).all(1)]):
            raise SourceError(
                f"The model's output is not finite for the text at index {first + spoilt.min()}. "
                f"Its weights may be damaged, or too large for {model.dtype} activations."
            )
        bar.update(len(indices))
    return results


def _encoded(
    tokenizer: Tokenizer, spec: ModelSpec, texts: list[str], seconds: list[str] | None
) -> list[EncodedInput]:
    """The ids of each text or pair, with its special tokens, cut to the model's limit."""
    if not isinstance(tokenizer, Tokenizer):
        raise ArgumentError(f"Expected a q7x2.Tokenizer, not {type(tokenizer).__name__}.")
    pooling, most = spec.pooling, _longest(spec)
    assert pooling is not None
    if pooling.unsupported:
        raise UnsupportedError(
            f"This model's results need {pooling.unsupported}, so q7x2 cannot give them."
        )
    prompt = pooling.prompt.lower() if pooling.lowercase else pooling.prompt
    if pooling.lowercase:
        texts, seconds = [text.lower() for text in texts], seconds and [s.lower() for s in seconds]
    if pooling.chat or pooling.template:
        inputs = encode_conversations(
            tokenizer,
            partial(conversation, pooling.chat or "flat", prompt if pooling.chat else ""),
            zip(texts) if seconds is None else zip(texts, seconds, strict=True),
            max_length=most,
            add_generation_prompt=pooling.generation_prompt,
            template=None if pooling.chat else _as_jinja(pooling.template),
        )
    else:
        texts, between = (
            [prompt + text for text in texts],
            None if spec.encoder else pooling.separators,
        )
        inputs = encode_inputs(tokenizer, texts, seconds, max_length=most, separators=between)
    for ids, types, _ in inputs:
        while len(ids) > 1 and ids[-1] == pooling.padding_id:
            del ids[-1], types[-1]
    return inputs


def _longest(spec: ModelSpec) -> int:
    """The most tokens of a text or pair."""
    return min(
        (spec.pooling and spec.pooling.max_length) or spec.context_length, spec.context_length
    )


def _tell_cut(spec: ModelSpec, count: int, total: int, first: int | None) -> None:
    if count:
        warn(
            f"Texts were cut to this model's limit of {_longest(spec)} tokens: {count} of {total}, "
            f"the first at index {first}."
        )


def _as_jinja(template: str) -> str:
    """llama.cpp's template for a pair as a chat template, in which both texts stay text."""
    slots = {"{query}": "messages[0].content", "{document}": "messages[1].content"}
    parts = re.split(r"(\{query\}|\{document\})", template)
    return "".join(f"{{{{ {slots.get(part, repr(part))} }}}}" for part in parts)


def _run(model: Model, inputs: list[EncodedInput], shape: tuple[int, int]) -> Array:
    """Pad a batch to `shape`, and start it on the device."""
    ids, types = np.zeros((2, *shape), np.int32)
    lengths = np.zeros(shape[0], np.int32)
    for row, each in enumerate(inputs):
        lengths[row] = count = len(each.ids)
        ids[row, :count], types[row, :count] = each.ids, each.types
    checked_ids(ids, model.spec.vocab_size, "Token id")
    # A model that knows one type of token gives it to both texts of a pair.
    has_types = model.spec.encoder is not None and model.spec.encoder.token_types > 1
    return _pooled(model, ids, lengths, types if has_types else None)


@jax.jit(compiler_options=xla.ENGINE_OPTIONS)
def _pooled(model: Model, ids: Array, lengths: Array, types: Array | None) -> Array:
    outputs, _, _ = run_model(model, ids, lengths, None, Request(), False, types=types, pooled=True)
    return outputs[:, 0]


def batches_by_length(
    lengths: Sequence[int], tokens: int, longest: int
) -> Iterator[tuple[np.ndarray, tuple[int, int]]]:
    """The indices of each batch's texts, and the shape `[B, T]` to pad them to.

    Texts of like length go together, so that little padding is computed and few shapes compiled.
    A batch has at most `tokens` tokens with its padding, or one text. `T` is at most `longest`.
    The longest texts come first, and shorter ones fill up their last batch.
    """
    left = np.argsort(lengths, kind="stable")[::-1]
    while len(left):
        length = min(_rounded_up(max(lengths[left[0]], LEAST_LENGTH)), longest)
        rows = min(max(tokens // length, 1), _rounded_up(len(left)))
        yield left[:rows], (rows, length)
        left = left[rows:]


def _rounded_up(count: int) -> int:
    """The next of 1, 2, 3, 4, 6, 8, 12, 16, 24, ...: at most a third of it is padding."""
    power = 1 << (count - 1).bit_length()
    return power * 3 // 4 if power * 3 // 4 >= count else power
