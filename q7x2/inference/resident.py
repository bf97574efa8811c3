"""The scheduler's steps for a loaded model: the arrays that each program gets, and its state."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct

from q7x2.closures import traced
from q7x2.inference import decode_loop
from q7x2.inference.completion import Completion, Settings, not_finite, rope_switches
from q7x2.inference.decode_loop import NO_TOKEN, Emitted, Rules, Sampled
from q7x2.inference.engine import Batch, Engine, chunks_of, column, rows_of
from q7x2.inference.sizing import Sizes
from q7x2.meshes import put
from q7x2.models.cache import Cache, with_empty_stores
from q7x2.models.checks import AXES
from q7x2.models.forward import embeddings_of, request_for_steps
from q7x2.models.layers.inputs import Overrides
from q7x2.models.model import Model, is_on_cpu
from q7x2.models.slots import Slots, power_of_two
from q7x2.models.taps import Request

LEAST_DEPTH = 256  # an accelerator reads at least this many cached tokens of a row


class ResidentEngine(Engine):
    """Making it traces any edit or processor, so that a wrong one fails before any work."""

    def __init__(self, model: Model, settings: Settings, sizes: Sizes) -> None:
        self.model, self._settings, self.policy = model, settings, sizes.policy
        self.slots = Slots(model, sizes.room, settings.cache_dtype, sizes.most_pages)
        self._is_on_cpu = is_on_cpu(model)
        self._switches = rope_switches(model)
        self.not_finite = not_finite(model.dtype, bool(settings.edit or settings.logits_processor))
        self.reads_tokens = settings.reads_tokens
        is_stop = np.isin(np.arange(model.spec.vocab_size), list(settings.stop_tokens))
        penalty = (
            None if settings.repetition_penalty == 1 else np.float32(settings.repetition_penalty)
        )
        self._rules = Rules(
            jax.device_put(is_stop),
            jax.device_put(penalty),
            suppressed=model.spec.suppressed_tokens,
            logprobs=bool(settings.logprobs),
        )
        count = sizes.room.slots
        history = np.zeros((count, 0), np.int32) if self.reads_tokens else None
        self._sampled = put(Sampled(np.zeros(count, np.int32), history))
        self._fit_capacity()
        self._request(1)

    def reserve(self, slot: int, tokens: int, is_alone: bool) -> bool:
        capacity, has_room = (
            self.slots.capacity,
            self.slots.reserve(slot, tokens, is_alone=is_alone),
        )
        if capacity != self.slots.capacity:
            self._fit_capacity()
        return has_room

    def release(self, slot: int) -> None:
        self.slots.release(slot)

    def fork(self, source: Completion, slot: int) -> bool:
        return self.slots.fork(source.slot, source.cached, slot)

    def kind_of(self, completion: Completion) -> object:
        """Which RoPEs use their factors for long sequences."""
        return [completion.horizon > switch for switch in self._switches]

    def step(self, batch: Batch, size: int, ends: np.ndarray) -> tuple[np.ndarray, Any]:
        if (group := max(map(_longest_group, batch))) > size:  # it cannot be split
            size = power_of_two(group)
        tokens, counts = chunks_of(batch, size, ends)
        cache, overrides = self._cache(batch, 0), _overrides(self.model, batch, tokens, counts)
        last = self._sampled.token, column(batch, "slot", -1)
        logits, advanced = decode_loop.step(
            self.model, self._request(size), cache, tokens, counts, overrides, last
        )
        self.slots.update(advanced)
        return counts, logits

    def sample(self, batch: Batch, result: Array, is_due: np.ndarray) -> Emitted:
        history = None
        if self.reads_tokens:
            history = np.full((len(batch), self.slots.capacity), NO_TOKEN, np.int32)
            for row, each in zip(history, batch, strict=True):
                if each:
                    row[: len(each.ids)] = each.ids[: len(row)]
        inputs = result, column(batch, "cached"), history, self._bitmask(batch, is_due)
        rows = rows_of(batch, is_due.astype(np.int32))
        self._sampled, emitted = decode_loop.sample(self._rules, rows, self._sampled, *inputs)
        return emitted

    def burst(self, batch: Batch, steps: np.ndarray) -> Emitted:
        cache, rows = self._cache(batch, int(steps.max()) - 1), rows_of(batch, steps)
        if any(each and each.shift for each in batch):
            rows = rows._replace(shifts=column(batch, "shift"))
        advanced, self._sampled, emitted = decode_loop.burst(
            self.model, self._request(1), cache, self._rules, rows, self._sampled
        )
        self.slots.update(advanced)
        return emitted

    def _cache(self, batch: Batch, added: int) -> Cache:
        """An accelerator is told how far to read: at most twice what is there. A CPU finds out."""
        lengths = column(batch, "cached")
        most = (
            None if self._is_on_cpu else power_of_two(max(int(lengths.max()) + added, LEAST_DEPTH))
        )
        slots = None if self.policy.is_ordered else column(batch, "slot", -1)
        return self.slots.batch(slots, lengths, column(batch, "horizon"), most)

    def _bitmask(self, batch: Batch, is_due: np.ndarray) -> np.ndarray | None:
        grammars = {at: each.grammar for at, each in enumerate(batch) if each and is_due[at]}
        if not any(grammars.values()):
            return None
        bitmask = np.full((len(batch), -(-self.model.spec.vocab_size // 8)), 255, np.uint8)
        for row, grammar in grammars.items():
            if grammar:
                bitmask[row] = grammar.bitmask()[: bitmask.shape[1]]
        return bitmask

    def _fit_capacity(self) -> None:
        """Edits, the processor and the history all have shapes that follow the block table's."""
        self._requests: dict[int, Request] = {}
        count, capacity = self.slots.room.slots, self.slots.capacity
        if (history := self._sampled.history) is not None:
            missing = ((0, 0), (0, capacity - history.shape[1]))
            history = np.pad(np.asarray(history), missing, constant_values=NO_TOKEN)
            self._sampled = self._sampled._replace(history=put(history))
        if (processor := self._settings.logits_processor) is not None:
            logits = ShapeDtypeStruct((count, self.model.spec.vocab_size), jnp.float32)
            shapes = {"tokens": (count, capacity), "lengths": (count,)}
            others = {name: ShapeDtypeStruct(shape, jnp.int32) for name, shape in shapes.items()}
            closure = traced(processor, logits, others, "The logits processor")
            self._rules = replace(self._rules, processor=closure)

    def _request(self, size: int) -> Request:
        """Edits are traced for each size of step."""
        if size not in self._requests:
            new_cache: Callable[[], Cache] = partial(with_empty_stores, self.slots.cache)
            edit = self._settings.edit or {}
            self._requests[size] = request_for_steps(self.model, edit, new_cache, size, True)
        return self._requests[size]


def _longest_group(completion: Completion | None) -> int:
    if not (completion and completion.image) or completion.image.groups is None:
        return 0
    groups = completion.image.groups[completion.cached :]
    return int(np.unique_counts(groups[groups != 0]).counts.max(initial=0))


def _overrides(model: Model, batch: Batch, tokens: np.ndarray, counts: np.ndarray) -> Overrides:
    """If any row has embeddings, positions or groups, the others are given their defaults."""
    images = {at: each.image for at, each in enumerate(batch) if each and each.image and counts[at]}
    if not images:
        return Overrides()
    starts, shifts = column(batch, "cached"), column(batch, "shift")
    positions = (starts + shifts)[:, None] + np.arange(tokens.shape[1], dtype=np.int32)
    if all(starts[row] >= len(image) for row, image in images.items()):
        return Overrides(positions=positions)
    defaults: dict[str, Callable[[], np.ndarray]] = {
        "embeddings": lambda: np.array(embeddings_of(model, tokens), np.float32),
        "positions": lambda: np.repeat(positions[..., None], AXES, axis=-1),
        "groups": lambda: np.zeros_like(tokens),
    }
    fields: dict[str, Any] = {}
    for row, image in images.items():
        for name, default in defaults.items():
            if (own := getattr(image, name)) is not None:
                part = own[starts[row] : starts[row] + counts[row]]
                fields[name] = fields[name] if name in fields else default()
                fields[name][row, : len(part)] = part
    return Overrides(**fields)
