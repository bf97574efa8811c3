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
from q7x2.errors import ArgumentError, SourceError
from q7x2.inference.batches import Batch, scratch_array
from q7x2.inference.runner import Past, Runner
from q7x2.inference.sampling import Sampler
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
    length = min(SAMPLE_TOKENS, model.spec.context_length)
    prompts = _prompts(tokenizer)
    order = np.random.default_rng(checked_count("seed", seed, 0)).permutation(len(prompts))
    chosen = islice(cycle(order), math.ceil(count * ctx / length))
    # A prompt may fill half a sample. A longer one keeps its end, where a chat has its question.
    samples = [prompts[i][-(length // 2) :] for i in chosen]

    sampler = Sampler.of(1.0, None, 1.0, MIN_P)
    texts = sample_texts(model, samples, length, sampler, seed, progress=progress)
    return texts.ravel()[: count * ctx].reshape(count, ctx)


def _prompts(tokenizer: Tokenizer) -> list[list[int]]:
    texts = (*openings.PROSE, *openings.CODE, *openings.LANGUAGES)
    prompts = [tokenizer.encode(text) for text in texts]
    for question in openings.QUESTIONS:
        if tokenizer.chat_template is None:
            prompts.append(tokenizer.encode(f"Question: {question}\nAnswer:"))
        else:
            prompts.append(tokenizer.encode_chat([{"role": "user", "content": question}]))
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
    rows = _row_count(model.spec, len(prompts), length)
    texts = np.full((math.ceil(len(prompts) / rows) * rows, length), -1, np.int32)
    texts[:, 0] = 0  # for the rows that only fill up the last batch
    for text, prompt in zip(texts, prompts, strict=False):
        text[: len(prompt)] = prompt
    seeds = np.random.SeedSequence(seed).generate_state(2 * len(texts)).reshape(-1, 2)

    writer = _Writer(model, rows, length, progress)
    with progress_bar("Sampling", len(texts) * (length - 1), "tokens", progress) as bar:
        for first in range(0, len(texts), rows):
            batch, batch_seeds = texts[first : first + rows], seeds[first : first + rows]
            for position in range(length - 1):
                drawn = writer.step(batch[:, position].copy(), position, sampler, batch_seeds)
                given = batch[:, position + 1]
                batch[:, position + 1] = np.where(given < 0, drawn, given)
                bar.update(rows)
    return texts[: len(prompts)]


def sampling_bytes(spec: ModelSpec, texts: int, length: int) -> int:
    """About the size of the weights and the caches."""
    return mapped_bytes(spec) + _row_count(spec, texts, length) * sum(_row_bytes(spec, length))


def _row_bytes(spec: ModelSpec, length: int) -> list[int]:
    return [layer.mixer.cache_bytes(length, _STORAGE) for layer in spec.layers]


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


class _Writer:
    """A model's weights in Q8_0, and the `LayerCaches` of a batch of texts."""

    def __init__(self, model: StreamedModel, rows: int, length: int, progress: bool) -> None:
        # These caches are of a model without layers. They say how stores are laid out.
        self._cache = init_cache(model.weightless, rows, length, dtype=_STORAGE)
        self._one_token = init_cache(model.weightless, rows, 1, dtype=_STORAGE, page_size=1)
        self._mixers = [layer.mixer for layer in model.spec.layers]
        held: Any = *mapped_weights(model, progress=progress), self._empty_stores(model.scratch)
        self._is_resident = sampling_bytes(model.spec, rows, length) <= _accelerator_bytes()
        outer, layers, self._stores = jax.device_put(held) if self._is_resident else held
        self._model = ResidentModel(model.spec, model.dtype, outer, [(x, None) for x in layers])
        self._position, self._shared = 0, dict[int, Store]()

    def step(
        self, tokens: np.ndarray, position: int, sampler: Sampler, seeds: np.ndarray
    ) -> np.ndarray:
        """Run each text's token at `position`, and draw the next. Position 0 starts anew."""
        model, self._position = self._model, position
        self._cache = replace(self._cache, lengths=jax.device_put(np.full_like(tokens, position)))
        x = Runner(model, [Batch(tokens[:, None], np.ones_like(tokens))], self).run().states[0]
        drawn = np.asarray(_draw(model.spec, model.outer, x, sampler, seeds, np.int32(position)))
        while self._shared:
            self._write(*self._shared.popitem())
        if (drawn < 0).any():
            raise SourceError(
                "The model's logits are not finite. Its weights may be damaged, or too large "
                f"for {model.dtype} activations."
            )
        return drawn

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
        them along one axis. Any other array is a state, and is replaced whole.
        """
        mixer, store = self._mixers[number], self._stores[number]
        if self._is_resident:
            self._stores[number] = _updated(mixer, store, entries, self._cache)
            return
        for name, new in jax.device_get(_updated(mixer, None, entries, self._one_token)).items():
            places = tuple(
                slice(self._position % (whole // part), None, whole // part)
                for whole, part in zip(store[name].shape, new.shape, strict=True)
            )
            np.copyto(store[name][places], new)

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


@xla.repeatable_jit(0)
def _draw(
    spec: ModelSpec, outer: Stack, x: Array, sampler: Sampler, seeds: Array, position: Array
) -> Array:
    """Each row's next token, or -1 if its logits are not finite."""

    def choose(logits: Array, seed: Array) -> Array:
        if spec.suppressed_tokens:
            logits = logits.at[jnp.array(spec.suppressed_tokens)].set(-jnp.inf)
        key = jax.random.fold_in(jax.random.wrap_key_data(seed, impl="threefry2x32"), position)
        return jnp.where(jnp.isfinite(logits.max()), sampler(logits, key), -1)

    def some_rows(rows: Array) -> Array:
        logits, _ = head(spec, outer, x[rows], jnp.ones((len(rows), 1), bool), Request())
        return jax.vmap(choose)(logits[:, 0], seeds[rows])

    groups = math.ceil(len(x) / HEAD_ROWS)
    rows = jnp.arange(groups * math.ceil(len(x) / groups)).clip(max=len(x) - 1)
    return lax.map(some_rows, rows.reshape(groups, -1)).ravel()[: len(x)]
