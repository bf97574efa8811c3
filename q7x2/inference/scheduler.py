"""Continuous batching: which sequences hold the slots of the cache, and which run in each step.

The scheduler is the one generation loop. It runs on the host, and an `Engine` runs its steps.
"""

from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice

import jax
import numpy as np

from q7x2.errors import SourceError
from q7x2.inference.completion import Choice, Completion
from q7x2.inference.decode_loop import NO_TOKEN, Emitted
from q7x2.inference.engine import Batch, Engine
from q7x2.inference.prefixes import Prefixes
from q7x2.inference.sampling import BROKEN

LOOK_AHEAD = 256  # prompts that are read before their turn, to find what they share


class Scheduler:
    """Runs completions, any number of them, in an engine's slots. Each is read when it is needed.

    Attributes:
        sampled: How many tokens the replies have so far.
    """

    def __init__(self, engine: Engine, completions: Iterable[Completion]) -> None:
        self.engine, self._policy, self.sampled = engine, engine.policy, 0
        self._unread = (each for each in completions if not each.finish_reason)
        self._waiting, self._running = deque[Completion](), list[Completion]()
        self._in_flight = deque[tuple[Batch, Emitted]]()
        self._is_full = False  # memory has run out, so none is admitted until one has ended
        first = self._policy.slots
        self._prefixes = Prefixes(engine, range(first, first + self._policy.prefixes))

    def run(self) -> Iterator[None]:
        """Run them all to their ends. It yields whenever their replies may have grown."""
        while True:
            self.admit()
            if not self._running and not self._in_flight:
                return
            self._collect(keep=self._launch())
            yield

    def admit(self) -> None:
        """Give free slots to waiting sequences. They go in groups, which prefill together."""
        self._read_ahead()
        slots = self._policy.slots
        group = max(min(slots // 5, len(self._waiting)), 1)
        if self._running and (self._is_full or slots - len(self._running) < group):
            return
        for slot in sorted({*range(slots)} - {each.slot for each in self._running}):
            self._read_ahead()
            if not self._waiting or not self._start(self._waiting[0], slot):
                return
            self._running.append(self._waiting.popleft())

    def prefill(self, completion: Completion, end: int) -> None:
        """Prefill one sequence that has a slot, up to `end` tokens."""
        while completion.cached < end:
            self._step([completion], end)

    def _read_ahead(self) -> None:
        self._waiting += islice(self._unread, max(LOOK_AHEAD - len(self._waiting), 0))

    def _start(self, completion: Completion, slot: int) -> bool:
        """Give it the slot, any prefix that it shares, and pages for its prompt."""
        if prefix := self._prefixes.for_first(self._waiting, self.prefill):
            completion.cached = prefix.cached if self.engine.fork(prefix, slot) else 0
        tokens = min(completion.prefill_end + self._policy.burst, completion.span)
        if self.engine.reserve(slot, tokens, False):
            completion.slot = slot
            return True
        self.engine.release(slot)
        if prefix:
            completion.cached = 0
        if self._running:
            self._is_full = True
            return False
        self._prefixes.clear()
        completion.slot = slot
        return self.engine.reserve(slot, tokens, True)

    def _launch(self) -> bool:
        """Queue one step or burst, and say whether another should follow before it is awaited."""
        ready = [each for each in self._running if each.cached < each.horizon]
        if outgrown := [each for each in self._running if each.horizon == each.cached < each.span]:
            self._evict(outgrown[0])  # past LongRoPE's switch, every key changes
            return False
        if not ready:
            return False
        prefilling = [each for each in ready if each.is_prefilling]
        if prefilling and self._policy.chunks:
            self._step(prefilling)
            # A first token that is shown at once does not wait for the burst to compile.
            return self._policy.works_ahead and self._policy.burst > 1
        rows, _ = self._best_shape([1] * len(ready))
        chosen = ready[:rows]
        is_burst = self._policy.burst and not any(each.grammar for each in chosen)
        most = self._policy.burst if is_burst else 1
        steps = {each: min(most, each.horizon - each.cached) for each in chosen}
        if not all(self._reserve(each, each.cached + count) for each, count in steps.items()):
            return False
        if not is_burst:
            self._step(chosen)
            return self._policy.works_ahead
        batch = self._batch(chosen, rows)
        self._in_flight.append((batch, self.engine.burst(batch, _by_row(steps, batch))))
        for each, count in steps.items():
            each.cached += count
        return self._policy.works_ahead

    def _step(self, candidates: list[Completion], end: int | None = None) -> None:
        """Run the chunks that make the best use of one step, and sample where a prompt ends."""
        pending = {each: each.pending if end is None else end - each.cached for each in candidates}
        ranked = sorted(pending, key=lambda each: -pending[each])
        rows, size = self._best_shape([pending[each] for each in ranked])
        ends = {each: each.cached + pending[each] for each in ranked[:rows]}
        batch = self._batch(ranked[:rows], rows)
        counts, result = self.engine.step(batch, size, _by_row(ends, batch))
        is_due = np.zeros(len(batch), bool)
        for row in np.flatnonzero(counts).tolist():
            each = batch[row]
            assert each is not None
            each.cached += int(counts[row])
            is_due[row] = each.budget and not each.is_prefilling
        if is_due.any():
            if self.engine.reads_tokens or any(each.grammar for each in ends):
                self._collect(keep=0)  # while the device runs this step
            self._in_flight.append((batch, self.engine.sample(batch, result, is_due)))

    def _best_shape(self, pending: list[int]) -> tuple[int, int]:
        """The rows and tokens that get most done for their cost. `pending` is in falling order."""
        policy = self._policy
        shapes = (
            policy.chunks if pending[0] > 1 and policy.chunks else [(n, 1) for n in policy.rows]
        )

        def rate(shape: tuple[int, int]) -> float:
            rows, size = shape
            return sum(min(count, size) for count in pending[:rows]) / policy.cost(rows * size)

        return max(shapes, key=rate)

    def _batch(self, chosen: list[Completion], rows: int) -> Batch:
        if not self._policy.is_ordered:
            return [*chosen, *[None] * (rows - len(chosen))]
        by_slot = {each.slot: each for each in self._running}
        return [by_slot.get(slot) for slot in range(rows)]

    def _reserve(self, completion: Completion, tokens: int) -> bool:
        """If memory is full, the latest sequence gives up its pages, to be prefilled again."""
        is_alone = len(self._running) == 1 and not self._prefixes
        if self.engine.reserve(completion.slot, tokens, is_alone):
            return True
        if len(self._running) > 1:
            self._is_full = True
            self._evict(self._running[-1])
        else:
            self._prefixes.clear()
        return False

    def _evict(self, completion: Completion) -> None:
        self._collect(keep=0)
        if not completion.finish_reason:
            self._retire(completion)
            completion.restart()
            self._waiting.appendleft(completion)

    def _retire(self, completion: Completion) -> None:
        """Steps that are still in flight run before any that could reuse its pages."""
        self._running.remove(completion)
        self.engine.release(completion.slot)

    def _collect(self, keep: int) -> None:
        """Wait for the tokens of all but the last `keep` launches, and add them to the replies."""
        while len(self._in_flight) > keep:
            batch, emitted = self._in_flight.popleft()
            tokens, logprobs = jax.tree.map(np.atleast_2d, jax.device_get(emitted))
            for step, row in np.argwhere(tokens != NO_TOKEN).tolist():
                completion, token = batch[row], int(tokens[step, row])
                assert completion is not None
                was_running = not completion.finish_reason
                if token == BROKEN and was_running:
                    raise SourceError(self.engine.not_finite)
                completion.add(
                    Choice(token, None if logprobs is None else float(logprobs[step, row]))
                )
                self.sampled += was_running
                if was_running and completion.finish_reason:
                    self._retire(completion)
                    self._is_full = False


def _by_row(counts: dict[Completion, int], batch: Batch) -> np.ndarray:
    return np.array([counts.get(each, 0) if each else 0 for each in batch], np.int32)
