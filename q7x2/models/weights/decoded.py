"""Banks of one layer's matrix that is decoded once, because many tokens will meet it."""

from dataclasses import dataclass, field
from typing import Any

import jax
from jax import Array, lax

from q7x2.models.recipes import is_quantizable
from q7x2.models.weights.banks import Bank
from q7x2.quants.products.floats import matmul
from q7x2.quants.products.int8 import BLOCK, Int8Matrix, int8_product


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class FloatBank(Bank):
    """One layer's matrix as floats `[K, N]`, or `[H, K, N]` with a matrix for each head."""

    values: Array = field(kw_only=True)

    @classmethod
    def of(cls, name: str, values: Array) -> "FloatBank":
        return cls((), ((name, values.shape[-1]),), (), None, values=values)

    def multiply(self, layer_index: Any, x: Array, chosen: Any = None, **_: Any) -> Array:
        def product(values: Array, x: Array) -> Array:
            if values.ndim == 2:
                return matmul(x, values)
            return matmul(x.swapaxes(0, 1), values).swapaxes(0, 1)

        x = x.astype(self.values.dtype)
        if self.split is None:
            return product(self.values, x)
        return self.split.multiply(lambda w, _, x, __: product(w[0], x), (self.values,), 0, x, None)

    def look_up(self, ids: Array) -> Array:
        return self.values.T[ids]


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Int8Bank(Bank):
    """The same for rough products. The `matrix` may have a leading axis of one."""

    matrix: Int8Matrix = field(kw_only=True)

    @classmethod
    def of(cls, parts: tuple[tuple[str, int], ...], matrix: Int8Matrix) -> "Int8Bank":
        return cls((), parts, (), None, matrix=matrix)

    @staticmethod
    def suits(name: str, shape: tuple[int, ...]) -> bool:
        """Whether a tensor can be held so. A router cannot, as small errors change its choices."""
        fits = len(shape) == 2 and not shape[1] % BLOCK
        return fits and is_quantizable(name, shape) and jax.default_backend() == "cpu"

    def multiply(self, layer_index: Any, x: Array, chosen: Any = None, **_: Any) -> Array:
        return int8_product(x, self._own)

    def look_up(self, ids: Array) -> Array:
        return self._own.rows(ids)

    @property
    def _own(self) -> Int8Matrix:
        return jax.tree.map(lambda leaf: lax.collapse(leaf, 0, -1), self.matrix)
