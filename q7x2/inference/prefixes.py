"""Prefixes that prompts share, such as a system message, each prefilled once.

A prefix is prefilled into a slot of its own, from which sequences are forked. They share its full
pages, and copy the rest. So it works for recurrent and windowed layers too.
"""

from collections import deque
from collections.abc import Callable, Iterable
from itertools import islice

import numpy as np

from q7x2.inference.completion import Completion
from q7x2.inference.engine import Engine

LEAST_TOKENS = 16  # fewer are not worth a fork
LEAST_SAVED = 96  # tokens, in all the prompts: a prefix takes steps of its own


class Prefixes(list[Completion]):
    """The prefixes that hold some of `slots`, the most recently used last."""

    def __init__(self, engine: Engine, slots: Iterable[int]) -> None:
        self._engine, self._slots = engine, set(slots)

    def for_first(
        self, waiting: deque[Completion], prefill: Callable[[Completion, int], None]
    ) -> Completion | None:
        """The longest prefix of the first that waits. It is made now if later ones have it too."""
        first = waiting[0]
        if not self._slots or first.image:
            return None
        held = [each for each in self if self._shared(each, first) == each.cached]
        best = max(held, key=lambda each: each.cached, default=None)
        if best:
            self.remove(best)
            self.append(best)
        while True:
            length, users = self._most_useful(waiting, best.cached if best else 0)
            if not users or not (prefix := self._started(first, length, best)):
                break
            prefill(best := prefix, length)
            # Its users go next, while it is held.
            others = [each for each in islice(waiting, 1, None) if each not in users]
            waiting.clear()
            waiting += [first, *users, *others]
        return best

    def clear(self) -> None:
        while self:
            self._engine.release(self.pop().slot)

    def _most_useful(self, waiting: deque[Completion], held: int) -> tuple[int, list[Completion]]:
        """The length beyond `held` that would save most tokens, and the others that share it."""
        first, end = waiting[0], held + LEAST_TOKENS
        start = first.ids[held:end]
        alike = [each for each in islice(waiting, 1, None) if each.ids[held:end] == start]
        lengths = {each: min(self._shared(first, each), len(first.prompt) - 1) for each in alike}
        ranked = sorted((length for length in lengths.values() if length >= end), reverse=True)
        saved, length = max(((n * (x - held), x) for n, x in enumerate(ranked, 1)), default=(0, 0))
        users = [each for each in alike if lengths[each] >= length]
        return length, users if saved >= LEAST_SAVED else []

    def _shared(self, first: Completion, second: Completion) -> int:
        """The tokens that `second` could take from `first`. Its last must give logits."""
        if second.image or self._engine.kind_of(first) != self._engine.kind_of(second):
            return 0
        return common_length(first.prompt, second.prompt[:-1])

    def _started(self, user: Completion, length: int, base: Completion | None) -> Completion | None:
        """A new prefix with its slot and its pages, unless memory is full."""
        if len(self) == len(self._slots):
            self._engine.release(self.pop(0).slot)
        prefix = Completion(user.prompt[:length], 0, user.sampler)
        prefix.slot, prefix.horizon = min(self._slots - {each.slot for each in self}), user.horizon
        if base and self._engine.fork(base, prefix.slot):
            prefix.cached = base.cached
        if not self._engine.reserve(prefix.slot, length, False):
            self._engine.release(prefix.slot)
            return None
        self.append(prefix)
        return prefix


def common_length(first: np.ndarray, second: np.ndarray) -> int:
    """The length of the longest prefix that they have in common."""
    most = min(len(first), len(second))
    return int(np.append(first[:most] != second[:most], True).argmax())
