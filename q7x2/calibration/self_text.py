"""Calibration text that the model writes itself, at any size.

Every step takes one token of every text through the runner. Weights and KV caches lie in mapped
files. A CPU works on those in place, and the system keeps as much of them in memory as there is
room for. An accelerator holds them all if they fit, and otherwise gets one layer's at a time.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from q7x2 import xla
from q7x2.arguments import checked_count
from q7x2.calibration import openings
from q7x2.calibration.mapped import mapped_bytes, mapped_weights
from q7x2.errors import ArgumentError, Error
from q7x2.inference.batches import Batch, scratch_array
from q7x2.inference.completion import Completion, not_finite
from q7x2.inference.decode_loop import NO_TOKEN, Emitted
from q7x2.inference.engine import Batch as Rows
from q7x2.inference.engine import Engine, Policy, chunks_of, rows_of
from q7x2.inference.runner import Past, Runner
from q7x2.inference.sampling import Sampler, without
from q7x2.inference.scheduler import Scheduler
from q7x2.inference.streaming import ResidentModel, StreamedModel
from q7x2.io.progress import progress_bar
from q7x2.models.cache import Cache, init_cache
from q7x2.models.layers.head import head
from q7x2.models.mixer_specs import MixerSpec
from q7x2.models.mixers import mixer_for
from q7x2.models.pages import Store
from q7x2.models.spec import ModelSpec
from q7x2.models.taps import Request
from q7x2.models.weights.banks import Stack
from q7x2.tokenizer import Tokenizer

SELF = "self"  # given in place of a file's name, it asks for this text
DEFAULT_CHUNKS = 32
SAMPLE_TOKENS = 256  # many short samples vary more than a few long ones, and cost less
MIN_P = 0.005  # drops only the very unlikely tokens, after which small models write nonsense

MOST_ROWS = 256  # texts that share each pass over the weights
LAYER_CACHE_BYTES = 256 << 20  # fewer do, if one layer's cache would take more than this
CACHE_BYTES = 512 << 20  # or if all the caches would exceed both this and the weights
HEAD_ROWS = 32  # have their logits in memory at once
DEVICE_SHARE = 0.8  # of an accelerator's memory that the weights and the caches may fill
_STORAGE = "bfloat16"


def check_can_write(spec: ModelSpec) -> None:
    """Refuse a model that gives no next token."""
    if spec.encoder is not None:
        raise ArgumentError(
            "An encoder cannot write its own calibration text. Give a text file: --calibrate FILE "
            "to convert, or -f FILE to imatrix."
        )


def own_chunks(
    model: StreamedModel,
    tokenizer: Tokenizer,
    count: int | None = None,
    ctx: int = 512,
    seed: int = 0,
    *,
    progress: bool = False,
) -> np.ndarray:
    """Let the model write prose, code, other languages and chats, as int32 `[count, ctx]`.

    Each sample continues one of `openings`. The samples are joined, and then cut into chunks.
    """
    check_can_write(model.spec)
    count, ctx = checked_count("chunks", count or DEFAULT_CHUNKS), checked_count("ctx", ctx)
    prompts, length = _prompts(tokenizer), sample_length(model.spec, count * ctx)
    order = np.random.default_rng(checked_count("seed", seed, 0)).permutation(len(prompts))
    chosen = islice(cycle(order), math.ceil(count * ctx / length))
    # A prompt may fill half a sample. A longer one keeps its end, where a chat has its question.
    samples = [prompts[i][-(length // 2) :] for i in chosen]

    sampler = Sampler.of(1.0, None, 1.0, MIN_P)
    texts = sample_texts(model, samples, length, sampler, seed, progress=progress)
    return texts.ravel()[: count * ctx].reshape(count, ctx)


def sample_length(spec: ModelSpec, tokens: int) -> int:
    """Samples are half as long where there would be too few for all the `openings`."""
    is_short = tokens < SAMPLE_TOKENS * openings.COUNT
    return min(SAMPLE_TOKENS // 2 if is_short else SAMPLE_TOKENS, spec.context_length)


def _prompts(tokenizer: Tokenizer) -> list[list[int]]:
    texts = (*openings.PROSE, *openings.CODE, *openings.LANGUAGES)
    prompts = [tokenizer.encode(text) for text in texts]
    try:
        chats = ([{"role": "user", "content": question}] for question in openings.QUESTIONS)
        prompts += list(map(tokenizer.encode_chat, chats))
    except Error:  # it has no chat template that works
        prompts += [tokenizer.encode(f"Question: {each}\nAnswer:") for each in openings.QUESTIONS]
    return [prompt for prompt in prompts if prompt]


def sample_texts(
    model: StreamedModel,
    prompts: Sequence[Sequence[int]],
    length: int,
    sampler: Sampler,
    seed: int,
    *,
    progress: bool = False,
) -> np.ndarray:
    """Continue each prompt to `length` tokens, its own included: int32 `[prompts, length]`."""
    seeds = np.random.SeedSequence(seed).generate_state(2 * len(prompts)).reshape(-1, 2)
    texts = [
        Completion(np.array(prompt, np.int32), length - len(prompt), sampler, own)
        for prompt, own in zip(prompts, seeds, strict=True)
    ]
    writer = _Writer(model, _row_count(model.spec, len(prompts), length), length, progress)
    with progress_bar("Sampling", len(texts) * (length - 1), "tokens", progress) as bar:
        for _ in Scheduler(writer, texts).run():
            bar.update(writer.tokens)
    return np.array([text.ids for text in texts], np.int32)


def sampling_bytes(spec: ModelSpec, texts: int, length: int) -> int:
    """About the size of the weights and the caches."""
    return mapped_bytes(spec) + _row_count(spec, texts, length) * sum(_row_bytes(spec, length))


def _row_bytes(spec: ModelSpec, length: int) -> list[int]:
    return [layer.cached.cache_bytes(length, _STORAGE) for layer in spec.layers]


def _row_count(spec: ModelSpec, texts: int, length: int) -> int:
    """The texts in a batch. Batches are equal, so that they share their programs."""
    by_layer, budget = _row_bytes(spec, length), max(CACHE_BYTES, mapped_bytes(spec))
    most = max(1, min(MOST_ROWS, LAYER_CACHE_BYTES // max(by_layer), budget // sum(by_layer)))
    return math.ceil(texts / math.ceil(texts / most))


def _accelerator_bytes() -> float:
    """The memory that weights and caches may take on the default device, or 0 for a CPU."""
    if jax.default_backend() == "cpu":
        return 0
    return DEVICE_SHARE * (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", 0)


class _Writer(Engine):
    """A model's `mapped_weights`, and the `LayerCaches` of a batch of texts.

    Each pass over the weights is slow, so it has no prefill steps: prompts go a token at a time,
    beside the replies. `tokens` counts those of the last step.
    """

    def __init__(self, model: StreamedModel, rows: int, length: int, progress: bool) -> None:
        # These caches are of a model without layers. They say how stores are laid out.
        self._cache = init_cache(model.weightless, rows, length, dtype=_STORAGE)
        self._one_token = init_cache(model.weightless, rows, 1, dtype=_STORAGE, page_size=1)
        self._mixers = [layer.cached for layer in model.spec.layers]
        held: Any = *mapped_weights(model, progress=progress), self._empty_stores(model.scratch)
        self._is_resident = sampling_bytes(model.spec, rows, length) <= _accelerator_bytes()
        outer, layers, self._stores = jax.device_put(held) if self._is_resident else held
        self._model = ResidentModel(model.spec, model.dtype, outer, [(x, None) for x in layers])
        self.policy, self.not_finite = (
            Policy(rows, [rows], is_ordered=True),
            not_finite(model.dtype),
        )
        self.tokens, self._lengths, self._shared = 0, np.zeros(rows, np.int32), dict[int, Store]()

    def step(self, batch: Rows, size: int, ends: np.ndarray) -> tuple[np.ndarray, Array]:
        tokens, counts = chunks_of(batch, size, ends)
        self._lengths = np.array([each.cached if each else 0 for each in batch], np.int32)
        self._cache = replace(self._cache, lengths=jax.device_put(self._lengths))
        x = Runner(self._model, [Batch(tokens, np.ones_like(counts))], self).run().states[0]
        while self._shared:
            self._write(*self._shared.popitem())
        self.tokens = int(counts.sum())
        return counts, x

    def sample(self, batch: Rows, result: Array, is_due: np.ndarray) -> Emitted:
        rows, model = rows_of(batch, is_due), self._model
        drawn = _draw(model.spec, model.outer, result, rows.sampler, rows.seeds, self._lengths)
        return Emitted(np.where(is_due, drawn, NO_TOKEN))

    def past(self, number: int) -> Past:
        owner = self._mixers[number].borrows
        owner = number if owner is None else owner
        return Past(self._stores[owner], self._cache, self._mixers[owner])

    def add(self, number: int, entries: Store) -> None:
        if self._mixers[number].lends is None:
            self._write(number, entries)
        else:  # the layers that share its store must see it as it was
            self._shared[number] = entries

    def _write(self, number: int, entries: Store) -> None:
        """Add a layer's new entries to its store.

        XLA cannot write to a mapped file. So the mixer fills a store that has room for one token,
        which is copied into place. Where an array has the tokens' places, each row has a run of
        them along one axis. Any other array is a state, and is replaced whole. So is a pool
        with an entry for each block of tokens.
        """
        mixer, store = self._mixers[number], self._stores[number]
        if self._is_resident:
            self._stores[number] = _updated(mixer, store, entries, self._cache)
            return
        changed = _updated(mixer, None, entries, self._one_token)
        if pooled := tuple(name for name, (block, _) in mixer.entry_shapes().items() if block > 1):
            changed |= _some_updated(mixer, pooled, store, entries, self._cache)
        for name, new in jax.device_get(changed).items():
            places = tuple(
                slice(None) if whole == rows else _places(self._lengths, whole // rows)
                for whole, rows in zip(store[name].shape, new.shape, strict=True)
            )
            store[name][places] = new

    def _empty_stores(self, scratch: Path | None) -> list[Any]:
        """Layers with equal mixers share their files, since a process may open only so many."""
        mixers, stores = self._mixers, {}
        for mixer, count in Counter(mixers).items():
            shapes = jax.eval_shape(partial(mixer_for(mixer).empty_store, count), self._cache)
            stores[mixer] = {
                name: list(scratch_array((count, 1, *each.shape[1:]), each.dtype, scratch))
                for name, each in shapes.items()
            }
        return [{name: own.pop() for name, own in stores[mixer].items()} for mixer in mixers]


@partial(jax.jit, static_argnums=0, donate_argnums=1)
def _updated(spec: MixerSpec, store: Store | None, entries: Store, cache: Cache) -> Store:
    """`store`, or else an empty one, after one token for each row."""
    mixer, stacked = mixer_for(spec), jax.tree.map(lambda leaf: leaf[None], entries)
    store = mixer.empty_store(1, cache) if store is None else store
    return mixer.updated(store, stacked, jnp.ones_like(cache.lengths), cache)


@partial(jax.jit, static_argnums=(0, 1))
def _some_updated(spec: MixerSpec, names: tuple[str, ...], *arguments: Any) -> Store:
    """Only these arrays of `_updated`, so that the others are neither read nor copied."""
    updated = _updated(spec, *arguments)
    return {name: updated[name] for name in names}


def _places(lengths: np.ndarray, capacity: int) -> np.ndarray:
    """Where each row's next token goes, along an axis with `capacity` places for each."""
    return np.arange(len(lengths)) * capacity + lengths % capacity


@xla.repeatable_jit(0)
def _draw(
    spec: ModelSpec, outer: Stack, x: Array, sampler: Sampler, seeds: Array, positions: Array
) -> Array:
    """Each row's next token."""

    def some_rows(rows: Array) -> Array:
        logits, _ = head(spec, outer, x[rows], jnp.ones((len(rows), 1), bool), Request())
        own, *keys = jax.tree.map(lambda leaf: leaf[rows], (sampler, seeds, positions))
        return own.draw(without(logits[:, 0], spec.suppressed_tokens), *keys)

    groups = math.ceil(len(x) / HEAD_ROWS)
    rows = jnp.arange(groups * math.ceil(len(x) / groups)).clip(max=len(x) - 1)
    return lax.map(some_rows, rows.reshape(groups, -1)).ravel()[: len(x)]
