"""Calibration text that the model writes itself.

Sampling many texts from a model of any size, one layer at a time.

Every step takes one token of every text through all the layers. Weights and caches lie in mapped
files. A CPU works on those in place, and the system keeps as much of them in memory as there is
room for. An accelerator holds them all if they fit, and otherwise gets one layer's at a time.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import cycle, islice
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
from q7x2.inference.batches import scratch_array
from q7x2.inference.layered import StreamedModel, as_model
from q7x2.inference.sampling import Sampler
from q7x2.io.progress import progress_bar
from q7x2.models.cache import Cache, init_cache
from q7x2.models.layers.block import block
from q7x2.models.layers.head import head
from q7x2.models.layers.inputs import embed, positions_of
from q7x2.models.mixers import MixerSpec, mixer_for
from q7x2.models.pages import Store
from q7x2.models.spec import LayerSpec, ModelSpec
from q7x2.models.taps import Request
from q7x2.models.weights.banks import Stack
from q7x2.tokenizer import Tokenizer

SELF = "self"  # given in place of a file's name, it asks for this text
DEFAULT_CHUNKS = 32
SAMPLE_TOKENS = 256  # many short samples vary more than a few long ones, and cost less
MIN_P = 0.005  # drops only the very unlikely tokens, after which small models write nonsense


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


MOST_ROWS = 256  # texts that share each pass over the weights
LAYER_CACHE_BYTES = 256 << 20  # fewer do, if one layer's cache would take more than this
CACHE_BYTES = 512 << 20  # or if all the caches would exceed both this and the weights
HEAD_ROWS = 32  # have their logits in memory at once
DEVICE_SHARE = 0.8  # of an accelerator's memory that the weights and the caches may fill
_STORAGE = "bfloat16"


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
    """A model's weights in Q8_0, and each layer's part of the cache for a batch of texts."""

    def __init__(self, model: StreamedModel, rows: int, length: int, progress: bool) -> None:
        self._spec, self._dtype = model.spec, model.dtype
        self._outer, self._layers = mapped_weights(model, progress=progress)
        # These caches are of a model without layers. They say how stores are laid out.
        self._cache = init_cache(as_model(model), rows, length, dtype=_STORAGE)
        self._one_token = init_cache(as_model(model), rows, 1, dtype=_STORAGE, page_size=1)
        self._stores = self._empty_stores(model)
        self._is_resident = sampling_bytes(model.spec, rows, length) <= _accelerator_bytes()
        if self._is_resident:
            held = self._outer, self._layers, self._stores
            self._outer, self._layers, self._stores = jax.device_put(held)

    def step(
        self, tokens: np.ndarray, position: int, sampler: Sampler, seeds: np.ndarray
    ) -> np.ndarray:
        """Take in each text's token at `position`, and draw the next. Position 0 starts anew."""
        cache = replace(self._cache, lengths=jax.device_put(np.full_like(tokens, position)))
        x, per_layer_inputs = _embed(self._spec, self._dtype, self._outer, tokens)
        arrays = self._outer.arrays
        lent: dict[int, Any] = {}
        for number, (spec, weights) in enumerate(zip(self._spec.layers, self._layers, strict=True)):
            mixer = spec.mixer
            owner = number if mixer.borrows is None else mixer.borrows
            past = self._spec.layers[owner].mixer, self._stores[owner], lent.get(owner)
            per_layer_input = None if per_layer_inputs is None else per_layer_inputs[number]
            x, entries = _layer(spec, *past, weights, arrays, cache, x, per_layer_input)
            if mixer.lends is None:
                self._remember(number, entries, cache, position)
            else:  # those that borrow must see its store as it was
                lent[number] = entries
        drawn = np.asarray(_draw(self._spec, self._outer, x, sampler, seeds, np.int32(position)))
        for number, entries in lent.items():
            self._remember(number, entries, cache, position)
        if (drawn < 0).any():
            raise SourceError(
                "The model's logits are not finite. Its weights may be damaged, or too large "
                f"for {self._dtype} activations."
            )
        return drawn

    def _remember(self, number: int, entries: Store, cache: Cache, position: int) -> None:
        """Add a layer's new entries to its store.

        XLA cannot write to a mapped file. So the mixer fills a store that has room for one token,
        which is copied into place. Where an array has the tokens' places, each row has a run of
        them along one axis. Any other array is a state, and is replaced whole.
        """
        mixer, store = self._spec.layers[number].mixer, self._stores[number]
        if self._is_resident:
            self._stores[number] = _updated(mixer, store, entries, cache)
            return
        for name, new in jax.device_get(_updated(mixer, None, entries, self._one_token)).items():
            places = tuple(
                slice(position % (whole // part), None, whole // part)
                for whole, part in zip(store[name].shape, new.shape, strict=True)
            )
            np.copyto(store[name][places], new)

    def _empty_stores(self, model: StreamedModel) -> list[Any]:
        """Layers with equal mixers share their files, since a process may open only so many."""
        mixers, stores = [layer.mixer for layer in model.spec.layers], {}
        for mixer, count in Counter(mixers).items():
            shapes = jax.eval_shape(partial(mixer_for(mixer).empty_store, count), self._cache)
            stores[mixer] = {
                name: list(scratch_array((count, 1, *each.shape[1:]), each.dtype, model.scratch))
                for name, each in shapes.items()
            }
        return [{name: own.pop() for name, own in stores[mixer].items()} for mixer in mixers]


@xla.repeatable_jit(0, 1)
def _embed(spec: ModelSpec, dtype: str, outer: Stack, tokens: Array) -> tuple[Array, Any]:
    """The first layer's input, and each layer's per-layer input if there are any."""
    mask = jnp.ones((len(tokens), 1), bool)
    x, per_layer_inputs, _ = embed(spec, outer, tokens[:, None], mask, Request(), dtype)
    return x, None if per_layer_inputs is None else jnp.unstack(per_layer_inputs, axis=2)


@xla.repeatable_jit(0, 1)
def _layer(
    spec: LayerSpec,
    owner: MixerSpec,
    store: Store,
    borrowed: Store | None,
    weights: Stack,
    outer_arrays: dict[str, Array],
    cache: Cache,
    x: Array,
    per_layer_input: Array | None,
) -> tuple[Array, Store]:
    """One step of a layer, which remembers what the mixer `owner` has put in `store`."""
    positions = positions_of([spec], outer_arrays, 1, jnp.ones_like(cache.lengths), cache)
    past = mixer_for(owner).view(store, 0, cache)
    given = {"past": past, "borrowed": borrowed, "per_layer_input": per_layer_input}
    return block(spec, weights, 0, x, positions, Request(), **given)[:2]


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
