"""A model whose weights stay in its files."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh
from jax.typing import DTypeLike

from q7x2.checkpoints.checkpoint import Checkpoint, Source, open_checkpoint
from q7x2.checkpoints.slices import Sliceable, SliceReader, slice_reader
from q7x2.checkpoints.tensor import Tensor
from q7x2.models.expected import expected_tensors
from q7x2.models.loading import activation_dtype, with_recipe
from q7x2.models.lora import Lora
from q7x2.models.mapping.bindings import bind
from q7x2.models.model import Model
from q7x2.models.spec import ModelSpec
from q7x2.models.weights.banks import Stack
from q7x2.models.weights.precision import preparation
from q7x2.models.weights.sharding import checked_mesh
from q7x2.models.weights.stacking import check_format
from q7x2.quants.products.floats import matmul

EMBEDDING, HEAD = "token_embd.weight", "output.weight"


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
    source: Source | Checkpoint,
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
