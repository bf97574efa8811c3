"""A model whose weights stay in its files.

Reading the weights that a stream needs next, as plain floats.

Many tokens meet each matrix, so it is decoded once. One compiled program then serves all formats.

What comes before the layers, from only those rows of the tables that a batch looks up.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh
from jax.typing import DTypeLike

from q7x2 import xla
from q7x2.inference.batches import Batch
from q7x2.inference.parts import Rows, pulled_back
from q7x2.io.checkpoint import Checkpoint, open_checkpoint
from q7x2.io.names import EMBEDDING, EXPERTS_SUFFIX, HEAD
from q7x2.io.paths import StrPath
from q7x2.io.slices import Sliceable, SliceReader, slice_reader
from q7x2.io.tensor import Tensor
from q7x2.lora.factors import Lora
from q7x2.models.expected import expected_in_layer, expected_outside_layers, expected_tensors
from q7x2.models.layers.inputs import embed
from q7x2.models.loading import activation_dtype, layer_tensors, with_recipe
from q7x2.models.mapping.bindings import bind
from q7x2.models.model import Model
from q7x2.models.spec import ModelSpec
from q7x2.models.taps import Request, Taps
from q7x2.models.weights.assembly import check_format, preparation
from q7x2.models.weights.banks import Bank, Stack
from q7x2.models.weights.sharding import Split, checked_mesh, placed
from q7x2.models.weights.tensor_spec import TensorSpecs
from q7x2.quants.products.floats import matmul


@dataclass(frozen=True, eq=False)
class StreamedModel:
    """What a `Stream` runs. Nothing is read until a layer's turn comes.

    Attributes:
        tensors: By GGUF name.
        dtype: The activations' type, as for `load`.
        precision: As for `load`.
        scratch: The folder for temporary files, if not the system's.
        mesh: The devices that each layer's matrices and attention are split over, as for `load`.
    """

    spec: ModelSpec
    tensors: Mapping[str, Tensor]
    dtype: str = "float32"
    precision: str = "exact"
    scratch: Path | None = None
    mesh: Mesh | None = None

    @property
    def head(self) -> Tensor:
        """The matrix that gives the logits."""
        return self.tensors[HEAD if HEAD in self.tensors else EMBEDDING]


def as_model(model: Model | StreamedModel) -> Model:
    """For the checks that take a `Model`. A streamed one becomes one without weights."""
    if isinstance(model, StreamedModel):
        return Model(Stack((), {}, ()), (), model.spec, model.dtype, ())
    return model


@contextmanager
def open_streamed(
    source: StrPath | Checkpoint,
    quant: str | None = None,
    dtype: DTypeLike | None = None,
    mesh: Mesh | None = None,
    *,
    precision: str = "exact",
    allow_requantize: bool = False,
    adapter: Lora | None = None,
    scratch: Path | None = None,
) -> Iterator[StreamedModel]:
    """The counterpart of `load`, with its arguments. The model works within the `with` block."""
    activations, mesh = activation_dtype(dtype), checked_mesh(mesh)
    preparation(precision, mesh)  # a wrong one is refused before any download
    with open_checkpoint(source) as checkpoint:
        bindings = bind(checkpoint)
        bindings.check_complete()
        tensors = bindings.tensors
        if quant is not None:
            tensors = with_recipe(bindings, quant, allow_requantize)
        for name, expected in expected_tensors(bindings.spec).items():
            if expected.is_matrix:  # now, and not hours later when its layer is reached
                check_format(tensors[name])
        model = StreamedModel(bindings.spec, tensors, activations, precision, scratch, mesh)
        yield model if adapter is None else _adapted(model, adapter)


def _adapted(model: StreamedModel, adapter: Lora) -> StreamedModel:
    """The model with the adapter's products added to its matrices as they are read."""
    adapter.apply(as_model(model))  # raises unless the adapter fits
    tensors = dict(model.tensors)
    if EMBEDDING in adapter.factors:
        tensors[HEAD] = model.head  # a tied head stays unchanged
    for name, (a, b) in adapter.factors.items():
        scale = adapter.alpha / a.shape[-2] or 1
        tensors[name] = _plus_product(tensors[name], np.asarray(b) * scale, np.asarray(a))
    return replace(model, tensors=tensors)


def _plus_product(tensor: Tensor, b: np.ndarray, a: np.ndarray) -> Tensor:
    """`tensor + b @ a`."""

    def open_reader() -> SliceReader:
        base = slice_reader(tensor)
        return lambda index: np.asarray(_sum(base(index), b[index], a[index] if a.ndim > 2 else a))

    read = Sliceable(lambda: open_reader()(slice(None)), open_reader)
    return Tensor("F32", tensor.shape, read, tensor.sources)


@jax.jit
def _sum(base: Array, b: Array, a: Array) -> Array:
    return base.astype(b.dtype) + matmul(b, a)


TABLES = ("token_embd", "per_layer_token_embd")  # each token looks up a row of these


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


class Embedding:
    """A model's tables. `outer` is its `outer_weights`."""

    def __init__(self, model: StreamedModel, outer: Stack) -> None:
        self._static, self._outer = (model.spec, model.dtype), outer
        tables = {name: model.tensors.get(f"{name}.weight") for name in TABLES}
        self._readers = {name: slice_reader(table) for name, table in tables.items() if table}

    def forward(self, batch: Batch) -> tuple[Array, Array | None]:
        """The first layer's input, and any per-layer inputs."""
        return _forward(*self._static, self._outer, self._rows(batch), batch.mask)

    def backward(self, batch: Batch, gradient: tuple[np.ndarray, np.ndarray | None]) -> Rows:
        """Given the gradient at what `forward` returns."""
        inputs, gradients = _backward(
            *self._static, self._outer, self._rows(batch), batch.mask, gradient
        )
        inputs[tuple(self._readers)] = jax.device_put(batch.ids.ravel())
        return Rows(inputs, int(batch.lengths.sum()), gradients=gradients)

    def _rows(self, batch: Batch) -> dict[str, np.ndarray]:
        return {name: read(batch.ids.ravel()) for name, read in self._readers.items()}


def _embed(
    spec: ModelSpec, dtype: str, outer: Stack, rows: dict[str, Array], mask: Array, request: Request
) -> tuple[Any, Taps]:
    """Each table has a row for each token of the batch, so the tokens are numbered in order."""
    tables = (FloatBank.of(name, table.astype(jnp.float32).T) for name, table in rows.items())
    outer = replace(outer, banks=(*outer.banks, *tables))
    numbers = jnp.arange(mask.size).reshape(mask.shape)
    x, per_layer_inputs, taps = embed(spec, outer, numbers, mask, request, dtype)
    return (x, per_layer_inputs), taps


@xla.repeatable_jit(0, 1)
def _forward(spec: ModelSpec, dtype: str, outer: Stack, rows: dict[str, Array], mask: Array) -> Any:
    return _embed(spec, dtype, outer, rows, mask, Request())[0]


@xla.repeatable_jit(0, 1)
def _backward(
    spec: ModelSpec, dtype: str, outer: Stack, rows: dict[str, Array], mask: Array, gradient: Any
) -> Any:
    return pulled_back(partial(_embed, spec, dtype, outer, rows, mask), (), lambda _: gradient)[:2]
