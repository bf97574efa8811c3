"""What the scheduler needs of whatever runs a model, and a batch's sequences as arrays."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from q7x2.inference.completion import Completion
from q7x2.inference.decode_loop import NO_TOKEN, Emitted, Rows
from q7x2.inference.sampling import Sampler

Batch = Sequence[Completion | None]  # None pads it, so that few shapes are compiled


class Policy(NamedTuple):
    """The batches that an engine runs, and what they cost it."""

    slots: int  # sequences that may run at once
    rows: Sequence[int]  # of the batches that take one token of each sequence
    chunks: Sequence[tuple[int, int]] = ()  # rows and tokens of prefill steps, if it has any
    cost: Callable[[int], float] = float  # the time of a step with so many tokens, padding included
    burst: int = 0  # decode steps that it can run without the host
    works_ahead: bool = False  # a step is queued before the last one's tokens are awaited
    prefixes: int = 0  # further slots, which hold what prompts share
    is_ordered: bool = False  # every batch has every slot, in order


class Engine(ABC):
    """Runs a model's steps on a cache of slots. No method waits for the device.

    By default, each slot has all the room that it needs.
    """

    policy: Policy
    not_finite: str  # the message if no token can be chosen
    reads_tokens = False  # `sample` needs all of each sequence's tokens to be on the host

    @abstractmethod
    def step(self, batch: Batch, size: int, ends: np.ndarray) -> tuple[np.ndarray, Any]:
        """Run up to `size` of each row's pending tokens, stopping at `ends`.

        Returns how many each row took, and what `sample` needs.
        """

    @abstractmethod
    def sample(self, batch: Batch, result: Any, is_due: np.ndarray) -> Emitted:
        """Choose the next token of the rows that `is_due` marks."""

    def burst(self, batch: Batch, steps: np.ndarray) -> Emitted:
        """Take `steps` decode steps in each row. It is called only if the policy has bursts."""
        raise AssertionError(self.policy)

    def reserve(self, slot: int, tokens: int, is_alone: bool) -> bool:
        """Give a slot room for so many tokens in all, and say whether memory allowed it."""
        return True

    def release(self, slot: int) -> None:  # noqa: B027
        """Free a slot's pages."""

    def fork(self, source: Completion, slot: int) -> bool:
        """Start a slot with what `source` has cached, and say whether memory allowed it."""
        return False

    def kind_of(self, completion: Completion) -> object:
        """Sequences can share tokens only if this is equal."""
        return None


def rows_of(batch: Batch, steps: np.ndarray) -> Rows:
    first = next(filter(None, batch))
    filled = [each or first for each in batch]
    sampler = Sampler.stacked([each.sampler for each in filled])
    return Rows(column(batch, "slot", -1), steps, sampler, np.stack([x.seed for x in filled]))


def chunks_of(batch: Batch, size: int, ends: Sequence[int] | np.ndarray) -> tuple[np.ndarray, ...]:
    """Each row's next tokens `[B, size]`, and how many of them are real.

    A row stops at its end, and before an image's group of tokens that would not fit whole. A token
    that the host has not seen yet is NO_TOKEN.
    """
    tokens, counts = np.zeros((len(batch), size), np.int32), np.zeros(len(batch), np.int32)
    for row, (each, end) in enumerate(zip(batch, ends, strict=True)):
        if each and end:
            end, groups = min(end, each.cached + size), each.image.groups if each.image else None
            while groups is not None and end < len(groups) and 0 != groups[end] == groups[end - 1]:
                end -= 1
            counts[row] = count = end - each.cached
            tokens[row, :count] = each.ids[each.cached : end] or NO_TOKEN
    return tokens, counts


def column(batch: Batch, name: str, padding: int = 0) -> np.ndarray:
    """An attribute of each row's sequence."""
    return np.array([getattr(each, name) if each else padding for each in batch], np.int32)
