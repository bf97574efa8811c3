"""Reading the weights that a stream needs next, as plain floats.

Many tokens meet each matrix, so it is decoded once. One compiled program then serves all formats.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from q7x2 import xla
from q7x2.checkpoints.slices import slice_reader
from q7x2.checkpoints.tensor import Tensor
from q7x2.models.expected import expected_in_layer, expected_outside_layers
from q7x2.models.loading import layer_tensors
from q7x2.models.weights.banks import Bank, Stack
from q7x2.models.weights.sharding import Split, placed
from q7x2.models.weights.tensor_spec import TensorSpecs
from q7x2.quants.products.floats import matmul
from q7x2.streams.model import StreamedModel

TABLES = ("token_embd", "per_layer_token_embd")  # each token looks up a row of these
EXPERTS_SUFFIX = "_exps"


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


def float_bank(model: StreamedModel, name: str, matrix: np.ndarray) -> FloatBank:
    """A matrix `[..., N, K]` on the device, in the type that a loaded model multiplies in."""
    dtype = model.dtype
    if jax.default_backend() == "cpu":
        dtype = "bfloat16" if model.precision == "fast" and xla.has_bfloat16() else "float32"
    if model.mesh is None:
        return FloatBank.of(name, _transposed(matrix, dtype))
    split = Split(model.mesh, None)
    values = split.placed(matrix.swapaxes(-1, -2)).astype(dtype)
    return FloatBank((), ((name, matrix.shape[-2]),), (), split, values=values)


class LayerWeights:
    """One layer's weights. Its experts stay unread until they are asked for.

    Attributes:
        spec: What the layer computes.
        stack: All its tensors but the experts'.
    """

    def __init__(self, model: StreamedModel, number: int) -> None:
        self._model, self.spec = model, model.spec.layers[number]
        tensors = layer_tensors(model.tensors, self.spec, number)
        experts = {name: t for name, t in tensors.items() if f"{EXPERTS_SUFFIX}." in name}
        others = {name: t for name, t in tensors.items() if name not in experts}
        self.stack = _float_stack(model, others, expected_in_layer(self.spec))
        self._readers = {name: slice_reader(tensor) for name, tensor in experts.items()}

    def expert(self, number: int) -> Stack:
        """One expert's tensors. Fused gate and up rows are named as in a dense feed-forward."""
        banks, arrays = [], {}
        for stored_name, read in self._readers.items():
            name, values = stored_name.replace("gate_up", "up"), read(number)
            if name.endswith(".weight"):
                banks.append(float_bank(self._model, name.removesuffix(".weight"), values))
            else:  # a bias, or a multiplier
                arrays[name] = placed(
                    np.asarray(values, np.float32).reshape(1, -1), self._model.mesh
                )
        return Stack(tuple(banks), arrays, ())


def outer_weights(model: StreamedModel) -> Stack:
    """The tensors outside the layers, apart from the matrices with a row for each token id."""
    expected = expected_outside_layers(model.spec)
    large = [f"{name}.weight" for name in (*TABLES, "output")]
    names = [name for name in expected if name in model.tensors and name not in large]
    return _float_stack(model, {name: model.tensors[name] for name in names}, expected)


def _float_stack(
    model: StreamedModel, tensors: Mapping[str, Tensor], expected: TensorSpecs
) -> Stack:
    banks, arrays = [], {}
    for name, tensor in tensors.items():
        if expected[name].is_matrix:
            banks.append(float_bank(model, name.removesuffix(".weight"), tensor.floats()))
        else:
            arrays[name] = placed(tensor.floats().astype(np.float32)[None], model.mesh)
    return Stack(tuple(banks), arrays, ())


@jax.jit(static_argnums=1)
def _transposed(matrix: Array, dtype: str) -> Array:
    return jnp.asarray(matrix, dtype).mT
