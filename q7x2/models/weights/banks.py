"""How weights are held: layers that are alike are stacked, so that one scan can run them all.

A `Stack` has all the tensors of such layers. A `Bank` has one of their projections.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh
from jax.tree import static

from q7x2.exporting import exportable
from q7x2.io.names import in_layer
from q7x2.meshes import constrained, on_auto_axes
from q7x2.models.weights.host_table import HostTable
from q7x2.models.weights.sharding import Split
from q7x2.quants.array import QuantizedArray, dequantize, look_up, take_rows
from q7x2.quants.layout import holds_floats
from q7x2.quants.products.dense import product
from q7x2.quants.products.experts import expert_product
from q7x2.quants.products.matrix import Index, Matrix

StackedProduct = Callable[[Array, Matrix, Array], Array]  # with matrices `[E, N, K]`, and choices
ADAPTER_FACTORS = (".lora_a", ".lora_b")  # end the names of an adapter's arrays in a stack


def tree_bytes(tree: Any) -> int:
    """The bytes of all arrays in a pytree."""
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


class TensorSummary(NamedTuple):
    name: str
    format: str
    shape: tuple[int, ...]
    nbytes: int


@exportable
@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Bank:
    """One projection's matrices for every layer of a stack.

    Layers may store it in different formats. `multiply` switches among them at run time, so a CPU
    compiles one product for each format. On an accelerator, `Stack.narrowed` removes the switch.
    """

    variants: tuple[QuantizedArray, ...]  # one for each format: [layers, N, K] or [layers, E, N, K]
    # The names and row counts of the projections that are fused along `N`. Padding may follow them.
    parts: tuple[tuple[str, int], ...] = static()
    places: tuple[tuple[int, int], ...] = static()  # each layer's variant, and its index there
    split: Split | None = static()  # how the matrices are sharded, if they are

    def multiply(
        self,
        layer_index: Index,
        x: Array,
        chosen: Array | None = None,
        *,
        stacked: StackedProduct = expert_product,
    ) -> Array:
        """Multiply `x` by one layer's matrix or, through `stacked`, by its `chosen` matrices."""
        which, indices = zip(*self.places, strict=True)
        is_direct = indices == tuple(range(len(indices)))

        def multiply(variants: tuple, layer_index: Index, x: Array, chosen: Array | None) -> Array:
            def branch(weight: QuantizedArray, index: Index) -> Array:
                matrix = Matrix.of(weight, index)
                return product(x, matrix) if chosen is None else stacked(x, matrix, chosen)

            index = layer_index if is_direct else jnp.array(indices)[layer_index]
            if len(variants) == 1:
                return branch(variants[0], index)
            branches = [partial(branch, weight) for weight in variants]
            return lax.switch(jnp.array(which)[layer_index], branches, index)

        if self.split is None:
            return multiply(self.variants, layer_index, x, chosen)
        return self.split.multiply(multiply, self.variants, layer_index, x, chosen)

    def look_up(self, ids: Array) -> Array:
        """Rows of a bank that holds one table. An id out of range gives NaNs."""
        (table,), ((_, count),) = self.variants, self.parts
        rows = look_up(table, ids, (0,)) if self.split is None else self.split.look_up(table, ids)
        return jnp.where(((ids >= 0) & (ids < count))[..., None], rows, jnp.nan)

    def spans(self) -> Iterator[tuple[str, slice]]:
        """Each part's name, and its rows in the fused matrix."""
        start = 0
        for name, rows in self.parts:
            yield name, slice(start, start + rows)
            start += rows


@exportable
@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Stack:
    """The tensors of several layers, each with a leading axis over those layers.

    The tensors outside the layers form a stack with no `layers`, and a leading axis of one.
    """

    banks: tuple[Bank, ...]  # the matrices, packed
    arrays: dict[str, Array]  # all other tensors, in float32
    layers: tuple[int, ...] = static()  # their numbers in the model
    table: HostTable | None = static(default=None)  # the n-gram table, which is outside the layers

    @property
    def prefixes(self) -> tuple[str, ...]:
        """What comes before a tensor's name, for each index of the leading axis."""
        return tuple(map(in_layer, self.layers)) or ("",)

    @property
    def mesh(self) -> Mesh | None:
        """The mesh that the matrices are spread over, if any."""
        return next((bank.split.mesh for bank in self.banks if bank.split), None)

    def variants_of(self, layer_index: int) -> tuple[int, ...]:
        """Which variant of each bank holds a layer."""
        return tuple(bank.places[layer_index][0] for bank in self.banks)

    def narrowed(self, variants: tuple[int, ...]) -> "Stack":
        """The stack with only these variants. It is valid for the layers that they hold."""
        banks = (
            replace(bank, variants=(bank.variants[variant],))
            for bank, variant in zip(self.banks, variants, strict=True)
        )
        return replace(self, banks=tuple(banks))

    def bank_of(self, part: str) -> Bank:
        """The bank that holds a projection, such as `attn_k`."""
        return next(bank for bank in self.banks if part in dict(bank.parts))

    def shape_of(self, name: str) -> tuple[int, ...] | None:
        """The shape of each layer's tensor of this name, or None if there is none."""
        full_name = self.prefixes[0] + name
        return next((each.shape for each in self.summaries(0) if each.name == full_name), None)

    def tensor(
        self, name: str, layer_index: int, *, is_adapted: bool = False
    ) -> QuantizedArray | Array:
        """One layer's tensor, by name without the layer's prefix, and with its adapter if asked."""
        if name in self.arrays:
            return _of_layer(self.arrays[name], layer_index)
        bank = self.bank_of(part := name.removesuffix(".weight"))
        variant, index = bank.places[layer_index]
        rows = np.arange(sum(count for _, count in bank.parts))[dict(bank.spans())[part]]
        matrix = _matrix(bank.variants[variant], index, rows, bank.split)
        if is_adapted:
            a, b = (_of_layer(self.arrays[part + end], layer_index) for end in ADAPTER_FACTORS)
            return dequantize(matrix) + jnp.matmul(b.mT, a, precision="highest")
        return dequantize(matrix) if holds_floats(matrix) else matrix

    def summaries(self, layer_index: int) -> Iterator[TensorSummary]:
        """The tensors of the layer at `layer_index`, under their full names."""
        prefix = self.prefixes[layer_index]
        for bank in self.banks:
            joined = bank.variants[bank.places[layer_index][0]]
            for name, rows in bank.parts:
                shape = (*joined.shape[1:-2], rows, joined.shape[-1])
                nbytes = joined.nbytes * math.prod(shape) // joined.size
                yield TensorSummary(f"{prefix}{name}.weight", joined.format, shape, nbytes)
        for name, array in self.arrays.items():
            yield TensorSummary(prefix + name, "F32", array.shape[1:], array.nbytes // len(array))


@jax.jit
@on_auto_axes
def _of_layer(stacked: Array, layer_index: Index) -> Array:
    return stacked[layer_index]


@jax.jit(static_argnums=3)
@on_auto_axes
def _matrix(
    joined: QuantizedArray, index: Array, rows: Array, split: Split | None
) -> QuantizedArray:
    """Some rows of one of a bank's matrices. On a mesh, every device gets them all."""
    return constrained(take_rows(joined[index], rows), None if split is None else split.mesh)
