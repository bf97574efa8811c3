"""The specs of rotary positions. Importing this needs no JAX."""

import math
from dataclasses import dataclass

import numpy as np

from q7x2.io.display import phrases


@dataclass(frozen=True)
class Yarn:
    """YaRN scaling: a `Rope`'s `factor` divides its slow frequencies and spares its fast ones.

    Attributes:
        original_context: The context length that the model was first trained on.
        beta_fast: A pair of values that turns more often than this in that context is not scaled.
        beta_slow: One that turns less often than this is fully scaled. Those between are blended.
        round_range: Round the ends of the blended range outward, to whole pairs.

    Example:
        ```python
        q7x2.Rope(128, factor=4.0, yarn=q7x2.Yarn(original_context=32768))
        ```
    """

    original_context: int
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    round_range: bool = True


@dataclass(frozen=True)
class Rope:
    """Rotary position embeddings, which rotate pairs of values in each head.

    Attributes:
        dims: How many of a head's values are rotated, counting from the first.
        base: Pair `i` turns by `base ** (-2 * i / dims)` radians for each position.
        adjacent: Pair each value with its neighbour; otherwise the first half with the second.
        factor: Divides the frequencies.
        magnitude: Multiplies cosines and sines.
        yarn: Apply `factor` only to the slow frequencies.
        divisors: The name of a tensor `[dims / 2]` that divides each frequency, if there is one.
        long_divisors: The name of the tensor used instead for long sequences.
        long_after: A sequence is long if it has, or its cache reserves, more tokens than this.
        axes: For positions with several axes, such as an image's rows and columns: the axis that
            each pair follows. Text has the same position on all axes.
        restarts: The pairs of each axis, which lie together, run through the frequencies anew.
        parts: The rotated values are cut into this many parts, and halves are paired within each.
        trailing: The rotated values are a head's last, not its first.

    Example:
        ```python
        q7x2.Rope(dims=64, base=500_000.0, adjacent=True)
        ```
    """

    dims: int
    base: float = 10000.0
    adjacent: bool = False
    factor: float = 1.0
    magnitude: float = 1.0
    yarn: Yarn | None = None
    divisors: str | None = None
    long_divisors: str | None = None
    long_after: int = 0
    axes: tuple[int, ...] = ()
    restarts: bool = False
    parts: int = 1
    trailing: bool = False

    def _describe(self, head_dim: int) -> str:
        details = phrases(
            f"base {self.base:,.7g}",
            self.dims < head_dim and f"on {self.dims} of {head_dim}",
            self.factor != 1 and f"{'YaRN' if self.yarn else 'linear'} x{self.factor:g}",
            "LongRoPE" if self.long_divisors else self.divisors and "scaled by frequency",
            len(set(self.axes)) > 1 and f"over {len(set(self.axes))} axes",
        )
        return f"RoPE ({details})"


def rope_frequencies(rope: Rope) -> np.ndarray:
    """The radians that each pair of values turns for each position, before any divisors."""
    pairs = np.arange(rope.dims // 2)
    dims = rope.dims // len(set(rope.axes)) if rope.restarts else rope.dims
    plain = rope.base ** (-2 * (pairs % (dims // 2)) / dims)
    if (yarn := rope.yarn) is None:
        return plain / rope.factor

    def pair_that_turns(times: float) -> float:
        return rope.dims / 2 * math.log(yarn.original_context / (math.tau * times), rope.base)

    low, high = pair_that_turns(yarn.beta_fast), pair_that_turns(yarn.beta_slow)
    if yarn.round_range:
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, rope.dims - 1)
    slowness = np.clip((pairs - low) / ((high - low) or 1e-3), 0, 1)
    return plain * (1 - slowness + slowness / rope.factor)
