"""Prompts, with or without images, and cutting a batch of them into chunks."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from q7x2.models.checks import AXES, checked_overrides, checked_prompt
from q7x2.models.forward import embeddings_of
from q7x2.models.layers.inputs import Overrides
from q7x2.models.model import Model


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class ImagePrompt:
    """A prompt with images in it, for `generate` and `stream`. Make one with `image_prompt`.

    Its fields are `forward`'s arguments of the same names, without the batch's axis.

    Attributes:
        tokens: Ids `[T]`, with a placeholder for each of an image's tokens.
        embeddings: Float32 `[T, width]`, of the text and the images.
        positions: `[T, 3]`, if the model places an image's tokens by row and column.
        groups: `[T]`, if the model lets an image's tokens see one another.

    Example:
        ```python
        prompt = q7x2.image_prompt(model, tower, tokenizer, "What is this?", ["cat.jpg"])
        logits = q7x2.forward(model, **prompt.arguments())
        ```
    """

    tokens: np.ndarray
    embeddings: np.ndarray
    positions: np.ndarray | None = None
    groups: np.ndarray | None = None

    def arguments(self) -> dict[str, np.ndarray]:
        """The keyword arguments that give this prompt to `forward` or `step`, as a batch of one."""
        return {name: array[None] for name, array in vars(self).items() if array is not None}

    def __len__(self) -> int:
        return len(self.tokens)

    def __repr__(self) -> str:
        return f"ImagePrompt({len(self)} tokens)"


class Prompts:
    """The checked prompts of one generation, a row for each.

    All rows run in one program. So if any prompt has embeddings, positions or groups, the others
    are given those that they would have by default.
    """

    def __init__(self, model: Model, prompts: Sequence[Any]) -> None:
        self._tokens = [
            checked_prompt(model, prompt.tokens if isinstance(prompt, ImagePrompt) else prompt)
            for prompt in prompts
        ]
        self.lengths = np.array([len(tokens) for tokens in self._tokens], np.int32)
        self._images = {row: p for row, p in enumerate(prompts) if isinstance(p, ImagePrompt)}
        for prompt in self._images.values():
            given = map(prompt.arguments().get, Overrides._fields)
            checked_overrides(model, (1, len(prompt)), *given)

        self._embeddings = self._filled("embeddings", lambda ids: embeddings_of(model, ids))
        self._positions = self._filled("positions", lambda ids: np.indices((len(ids), AXES))[0])
        self._groups = self._filled("groups", np.zeros_like)

    def contents(self) -> Iterator[bytes]:
        """For each row, bytes that are equal only for equal prompts."""
        for row, tokens in enumerate(self._tokens):
            images = self._images[row].embeddings.tobytes() if row in self._images else b""
            yield tokens.astype("<i4").tobytes() + images

    def shifts(self) -> np.ndarray | None:
        """For each row, the position of the token after its prompt, less that token's index."""
        if self._positions is None:
            return None
        return np.array([each.max() + 1 - len(each) for each in self._positions], np.int32)

    def longest_group(self, starts: np.ndarray) -> int:
        """The most tokens in any group that lies after its row's start."""
        remaining = (groups[starts[row] :] for row, groups in enumerate(self._groups or ()))
        counts = (np.unique_counts(groups[groups != 0]).counts for groups in remaining)
        return max((int(each.max(initial=0)) for each in counts), default=0)

    def padded(self, size: int, filler: int) -> np.ndarray:
        """All rows' tokens, `[B, size]`."""
        batch = np.full((len(self._tokens), size), filler, np.int32)
        for row, tokens in zip(batch, self._tokens, strict=True):
            row[: len(tokens)] = tokens
        return batch

    def chunk(
        self, starts: np.ndarray, size: int, limits: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, Overrides]:
        """Each row's next tokens `[B, size]`, how many of them are real, and their overrides.

        A row stops at its limit, and before a group that would not fit whole.
        """
        ends = np.minimum(starts + size, limits).astype(np.int32)
        for row, groups in enumerate(self._groups or ()):
            while ends[row] < len(groups) and 0 != groups[ends[row]] == groups[ends[row] - 1]:
                ends[row] -= 1

        def cut(rows: list[np.ndarray] | None) -> Any:
            if rows is None:
                return None
            batch = np.zeros((len(rows), size, *rows[0].shape[1:]), rows[0].dtype)
            for row, (start, end) in enumerate(zip(starts, ends, strict=True)):
                batch[row, : end - start] = rows[row][start:end]
            return batch

        overrides = Overrides(cut(self._embeddings), cut(self._positions), cut(self._groups))
        return cut(self._tokens), ends - starts, overrides

    def _filled(self, field: str, default: Any) -> list[np.ndarray] | None:
        """Each row's value of a field of `ImagePrompt`, or None if no row has one.

        A row without one gets `default(tokens)`.
        """
        given = {row: getattr(prompt, field) for row, prompt in self._images.items()}
        if all(value is None for value in given.values()):
            return None
        return [
            jax.device_get(default(tokens)) if given.get(row) is None else given[row]
            for row, tokens in enumerate(self._tokens)
        ]
