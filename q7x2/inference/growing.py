"""One reply that may run to the end of the context, in a KV cache that grows with it."""

import numpy as np

from q7x2.inference.decode_loop import NO_TOKEN, State
from q7x2.inference.scheduler import LEAST_CAPACITY, Prompt, Run, Settings, power_of_two
from q7x2.meshes import put
from q7x2.models.cache import Cache, moved_into, with_reserved
from q7x2.models.checks import check_decoder
from q7x2.models.model import Model

FIRST_ROOM = 256  # for a reply's tokens


class GrowingRun(Run):
    """A `Run` of one row, whose cache doubles when it is full. `spans` is its present room.

    A `max_new_tokens` of None is no limit.
    """

    def __init__(
        self, model: Model, prompt: Prompt, settings: Settings, least_capacity: int = 0
    ) -> None:
        check_decoder(model)
        if settings.max_new_tokens is None:
            settings = settings._replace(max_new_tokens=model.spec.context_length)
        super().__init__(model, [prompt], settings, least_capacity)
        self._most, length = int(self.spans[0]), int(self.lengths[0])
        self._switches = [rope.long_after for rope in model.spec.ropes if rope.long_divisors]
        if self.budgets[0] > FIRST_ROOM:
            self._make_room(length, max(length + FIRST_ROOM - 1, least_capacity, LEAST_CAPACITY))

    @property
    def is_long(self) -> tuple[bool, ...]:
        """Which RoPEs use their factors for long sequences."""
        return tuple(int(self.spans[0]) > switch for switch in self._switches)

    @property
    def cut_note(self) -> str:
        """What to tell the user if the reply was cut."""
        if (
            (most := self.settings.max_new_tokens)
            == self.budgets[0]
            < self.model.spec.context_length
        ):
            return f"The reply was cut at the limit of {most} new tokens."
        return (
            f"The reply was cut at the end of the context, {self.model.spec.context_length} tokens."
        )

    def start(self, cache: Cache | None = None, prefilled: int = 0) -> None:
        super().start(cache, prefilled)
        if self._switches and self._most > self.spans[0]:  # its tokens may be prefilled again
            history = put(self.prompts.padded(self.capacity, NO_TOKEN))
            self.state = self.state._replace(history=history)

    def _bounded(self, tokens: int) -> State:
        if (needed := min(tokens + 1, self._most)) > self.spans[0]:
            self._grow(needed)
        return super()._bounded(tokens)

    def _make_room(self, needed: int, capacity: int) -> None:
        """LongRoPE goes by the tokens that are reserved, so no switch is passed before its time."""
        self.capacity = power_of_two(capacity)
        ahead = [switch for switch in self._switches if switch >= needed]
        self.spans = np.array([min(self._most, self.capacity, *ahead)], np.int32)
        self.rules, self._rules_by_size = self.rules._replace(processor=self._processor()), {}

    def _grow(self, needed: int) -> None:
        was_long, cache, history = self.is_long, self.state.cache, self.state.history
        self._make_room(needed, max(needed, self.capacity))
        if history is not None:
            ids = np.full((1, self.capacity), NO_TOKEN, np.int32)
            ids[:, : history.shape[1]] = history
            history = put(ids)
        if self.is_long == was_long:
            cache = with_reserved(moved_into(self.new_cache(), cache), self.spans)
        else:  # every key changes, as in transformers
            held = int(np.asarray(cache.lengths)[0])
            settings = self.settings._replace(max_new_tokens=int(self.spans[0]) + 1 - held)
            again = Run(self.model, [ids[0, :held]], settings, self.capacity)
            again.start()
            again.prefill(again.lengths)
            cache = again.state.cache
        self.state = self.state._replace(cache=cache, history=history)
