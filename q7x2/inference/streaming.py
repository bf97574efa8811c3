"""Models as the layer-by-layer runner takes them: resident, or streamed from disk.

A streamed layer is decoded once, to floats, since many tokens meet it. One compiled program then
serves all formats. Its experts are read one by one, and the head in tiles of the vocabulary.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from q7x2 import xla
from q7x2.inference.batches import Batch, DeviceValues, TokenValues, padded_batches
from q7x2.inference.parts import WATCHING, Activations, inputs_of
from q7x2.io.names import EMBEDDING, EXPERTS_SUFFIX, HEAD, in_layer
from q7x2.io.tensor import SliceReader, Tensor, slice_reader
from q7x2.meshes import constrained, on_auto_axes
from q7x2.models.assemble import layer_tensors, outer_tensors, with_host_table
from q7x2.models.checks import check_model
from q7x2.models.expected import device_tensors, expected_in_layer, expected_outside_layers
from q7x2.models.layers.head import head
from q7x2.models.layers.inputs import embed
from q7x2.models.model import Model, stacks_of
from q7x2.models.spec import LayerSpec, ModelSpec
from q7x2.models.taps import Request, Taps
from q7x2.models.vision.spec import TowerSpec, tensors_in_layer
from q7x2.models.vision.tower import embed_patches, project_patches, tower_outer
from q7x2.models.weights.assembly import build_stack
from q7x2.models.weights.banks import Bank, Stack
from q7x2.models.weights.decoded import FloatBank, Int8Bank
from q7x2.models.weights.sharding import Split, data_size, placed
from q7x2.models.weights.tensor_spec import TensorSpecs
from q7x2.quants.products.int8 import to_int8

TABLES = ("token_embd", "per_layer_token_embd")  # each token looks up a row of these
ROUGH = "rough"  # a precision for statistics: as "fast", but in int8 where that is faster
TILE_ROWS = 4096  # of the head, at most

Embedded = tuple[Array, Array | None]  # the first layer's input, and any per-layer inputs


@dataclass(eq=False)
class LayerWeights:
    """One layer's weights, which are read when they are first used.

    Attributes:
        index: The layer's place in `stack`, if that holds others too.
        experts: If they are not in `stack`, gives each expert's tensors by its number.
    """

    number: int
    spec: LayerSpec
    read: Callable[[], Stack]
    index: int | None = None
    experts: Callable[[int], Stack] | None = None

    @cached_property
    def stack(self) -> Stack:
        return self.read()


@dataclass(frozen=True, eq=False)
class LayerwiseModel(ABC):
    """What a `Runner` runs: a decoder, an encoder or a tower. `dtype` is the activations'."""

    spec: Any
    dtype: str

    def layers(
        self, after_each: Callable[[], object] = lambda: None, *, reverse: bool = False
    ) -> Iterator[LayerWeights]:
        """The loop over layers that every job but the resident scan goes through."""
        for number in range(len(self.spec.layers))[:: -1 if reverse else 1]:
            yield self.layer(number)
            after_each()

    @abstractmethod
    def layer(self, number: int) -> LayerWeights: ...

    @property
    @abstractmethod
    def outer(self) -> Stack:
        """The tensors outside the layers. It may lack those with a row for each token id."""

    @abstractmethod
    def embed(self, batches: Sequence[Batch]) -> Iterator[Embedded]: ...

    @abstractmethod
    def head_tiles(self) -> Iterator[tuple[slice, Stack]]:
        """Runs of token ids, each with the weights that `head` needs to give their logits."""

    @abstractmethod
    def new_values(self, batches: Sequence[Batch]) -> TokenValues: ...

    @abstractmethod
    def rounds(self, ids: np.ndarray, lengths: np.ndarray, size: int) -> list[list[Batch]]:
        """Chunks in batches. Those of a round, `size` chunks at most, pass each layer together."""

    def head_inputs(self) -> Callable[[np.ndarray, Any], Activations]:
        """A function from a batch's mask and last activations to the inputs of the head."""
        return partial(_head_inputs, self.spec, next(self.head_tiles())[1])

    @property
    def weightless(self) -> Model:
        """For the functions that take a `Model`, but read only its settings."""
        return Model(Stack((), {}, ()), (), self.spec, self.dtype, ())


@dataclass(frozen=True, eq=False)
class ResidentModel(LayerwiseModel):
    """Packed weights that are in memory. The activations stay on their device.

    Attributes:
        outside: All the tensors outside the layers.
        places: Each layer's stack, and its index there if the stack has others.
    """

    outside: Stack
    places: Sequence[tuple[Stack, int | None]]

    @classmethod
    def of(cls, model: Model) -> Self:
        check_model(model)
        outside, *stacks = stacks_of(model)
        places = {
            # Without their numbers, layers in the same formats share a compiled program.
            number: (replace(stack.narrowed(stack.variants_of(index)), layers=()), index)
            for stack in stacks
            for index, number in enumerate(stack.layers)
        }
        return cls(model.spec, model.dtype, outside, [places[number] for number in sorted(places)])

    def layer(self, number: int) -> LayerWeights:
        stack, index = self.places[number]
        return LayerWeights(number, self.spec.layers[number], lambda: stack, index)

    @property
    def outer(self) -> Stack:
        return self.outside

    def embed(self, batches: Sequence[Batch]) -> Iterator[Embedded]:
        return (_embed(self.spec, self.dtype, self.outer, each.ids, each.mask) for each in batches)

    def head_tiles(self) -> Iterator[tuple[slice, Stack]]:
        yield slice(0, self.spec.vocab_size), self.outer

    def new_values(self, batches: Sequence[Batch]) -> TokenValues:
        return DeviceValues()

    def rounds(self, ids: np.ndarray, lengths: np.ndarray, size: int) -> list[list[Batch]]:
        """Nothing is read, so a round is one batch, with a chunk for each device on `data`."""
        return [[batch] for batch in padded_batches(ids, lengths, data_size(self.outer.mesh))]


@dataclass(frozen=True, eq=False)
class StreamedModel(LayerwiseModel):
    """Weights that stay in their files until a layer's turn. The activations are in files too.

    Attributes:
        tensors: By GGUF name.
        precision: As for `load`, or `ROUGH`.
        scratch: The folder for temporary files, if not the system's.
        mesh: The devices that each layer's matrices and attention are split over, as for `load`.
        draft: The spec of a draft layer that is among the `tensors`, after the model's own layers.
    """

    tensors: Mapping[str, Tensor]
    precision: str = "exact"
    scratch: Path | None = None
    mesh: Mesh | None = None
    draft: LayerSpec | None = None

    @property
    def matrices(self) -> list[str]:
        return [name for name, each in device_tensors(self.spec).items() if each.is_matrix]

    @property
    def head_matrices(self) -> dict[str, str]:
        """The matrices behind `head_inputs`, by their projections' names. An embedder has none."""
        if self.spec.pooling is not None:
            return {}
        return {"output": EMBEDDING if self.spec.tied else HEAD}

    def layer(self, number: int) -> LayerWeights:
        spec = self.spec.layers[number]
        tensors = layer_tensors(self.tensors, spec, number)
        experts = {name: t for name, t in tensors.items() if f"{EXPERTS_SUFFIX}." in name}
        others = {name: t for name, t in tensors.items() if name not in experts}
        readers: dict[str, SliceReader] = {}

        def read() -> Stack:
            readers.update({name: slice_reader(tensor) for name, tensor in experts.items()})
            return self._stack(others, expected_in_layer(spec))

        return LayerWeights(
            number, spec, read, None, spec.routed and partial(self._expert, readers)
        )

    @cached_property
    def outer(self) -> Stack:
        large = [f"{name}.weight" for name in (*TABLES, "output")]
        small = {k: x for k, x in outer_tensors(self.spec, self.tensors).items() if k not in large}
        outer = self._stack(small, expected_outside_layers(self.spec))
        return with_host_table(outer, self.spec, self.tensors)

    def embed(self, batches: Sequence[Batch]) -> Iterator[Embedded]:
        for batch, rows in zip(batches, self.table_rows(batches), strict=True):
            yield _embed_rows(self.spec, self.dtype, self.outer, rows, batch.mask)

    def table_rows(self, batches: Sequence[Batch]) -> Iterator[dict[str, np.ndarray]]:
        """For each batch, only those rows of the `TABLES` that its tokens look up."""
        outside = outer_tensors(self.spec, self.tensors)
        tables = {name: outside.get(f"{name}.weight") for name in TABLES}
        readers = {name: slice_reader(table) for name, table in tables.items() if table}
        return (
            {name: read(each.ids.ravel()) for name, read in readers.items()} for each in batches
        )

    def head_tiles(self) -> Iterator[tuple[slice, Stack]]:
        name, size = "token_embd" if self.spec.tied else "output", self.spec.vocab_size
        read = slice_reader(self.tensors[f"{name}.weight"])
        rows = -(-size // -(-size // TILE_ROWS))  # tiles are equal, as far as that is possible
        for tile in (slice(start, min(start + rows, size)) for start in range(0, size, rows)):
            arrays = dict(self.outer.arrays)
            if "output.bias" in arrays:
                arrays["output.bias"] = jax.device_put(np.asarray(arrays["output.bias"])[:, tile])
            yield tile, Stack((self.bank(name, read(tile)),), arrays, ())

    def new_values(self, batches: Sequence[Batch]) -> TokenValues:
        return TokenValues(batches, self.scratch)

    def rounds(self, ids: np.ndarray, lengths: np.ndarray, size: int) -> list[list[Batch]]:
        starts = range(0, len(ids), size)
        return [padded_batches(ids[at : at + size], lengths[at : at + size]) for at in starts]

    def _stack(self, tensors: Mapping[str, Tensor], expected: TensorSpecs) -> Stack:
        banks, arrays = [], {}
        for name, tensor in tensors.items():
            if expected[name].is_matrix:
                banks.append(self.bank(name.removesuffix(".weight"), tensor.floats()))
            else:
                arrays[name] = placed(tensor.floats().astype(np.float32)[None], self.mesh)
        return Stack(tuple(banks), arrays, ())

    def _expert(self, readers: Mapping[str, SliceReader], number: int) -> Stack:
        """Fused gate and up rows are named as in a dense feed-forward."""
        banks, arrays = [], {}
        for stored, read in readers.items():
            name, values = stored.replace("gate_up", "up"), read(number)
            if name.endswith(".weight"):
                banks.append(self.bank(name.removesuffix(".weight"), values))
            else:  # a bias, or a multiplier
                arrays[name] = placed(np.asarray(values, np.float32).reshape(1, -1), self.mesh)
        return Stack(tuple(banks), arrays, ())

    def bank(self, name: str, matrix: np.ndarray) -> Bank:
        """A matrix `[..., N, K]` on the device, in the type that it is multiplied in."""
        dtype = product_dtype(self.dtype, self.precision)
        if self.mesh is None:
            if self.precision == ROUGH and Int8Bank.suits(f"{name}.weight", matrix.shape):
                return Int8Bank.of(((name, len(matrix)),), to_int8(matrix))
            return FloatBank.of(name, _transposed(matrix, dtype))
        split = Split(self.mesh, None)
        values = split.placed(matrix.swapaxes(-1, -2)).astype(dtype)  # which may pad the rows
        return FloatBank((), ((name, matrix.shape[-2]),), (), split, values=values)


def product_dtype(activations: str, precision: str) -> str:
    if jax.default_backend() != "cpu":
        return activations
    return "bfloat16" if precision != "exact" and xla.has_bfloat16() else "float32"


class StreamedTower(StreamedModel):
    """A vision tower, whose batches hold patches. Its layers' tensors have `block`'s names."""

    @property
    def matrices(self) -> list[str]:
        own = [name for name, each in tensors_in_layer(self.spec).items() if each.is_matrix]
        in_layers = (in_layer(n, name) for n in range(self.spec.layer_count) for name in own)
        return [*in_layers, *self.head_matrices.values()]

    @property
    def head_matrices(self) -> dict[str, str]:
        return {name: f"{name}.weight" for name in self.spec.projections}

    def layer(self, number: int) -> LayerWeights:
        expected = tensors_in_layer(self.spec)
        tensors = {name: self.tensors[in_layer(number, name)] for name in expected}
        return LayerWeights(number, self.spec.layer, partial(build_stack, [tensors], expected))

    @cached_property
    def outer(self) -> Stack:
        return tower_outer(self.spec, self.tensors)

    def embed(self, batches: Sequence[Batch]) -> Iterator[Embedded]:
        for batch in batches:
            yield (
                _embed_patches(self.spec, self.outer, batch.patches, Request(), self.dtype)[0],
                None,
            )

    def head_inputs(self) -> Callable[[np.ndarray, Any], Activations]:
        return partial(_projector_inputs, self.spec, self.outer)


def embed_rows(
    spec: ModelSpec, dtype: str, outer: Stack, rows: dict[str, Array], mask: Array, request: Request
) -> tuple[Embedded, Taps]:
    """Each table has a row for each token of the batch, so the tokens are numbered in order."""
    tables = (FloatBank.of(name, table.astype(jnp.float32).T) for name, table in rows.items())
    outer = replace(outer, banks=(*outer.banks, *tables))
    numbers = jnp.arange(mask.size).reshape(mask.shape)
    x, per_layer_inputs, taps = embed(spec, outer, numbers, mask, request, dtype)
    return (x, per_layer_inputs), taps


@xla.repeatable_jit(0, 1)
def _embed_rows(spec: ModelSpec, dtype: str, outer: Stack, rows: Any, mask: Array) -> Embedded:
    return embed_rows(spec, dtype, outer, rows, mask, Request())[0]


@xla.repeatable_jit(0, 1)
@on_auto_axes
def _embed(spec: ModelSpec, dtype: str, outer: Stack, tokens: Array, mask: Array) -> Embedded:
    return embed(spec, outer, tokens, mask, Request(), dtype)[:2]


_embed_patches = xla.repeatable_jit(0, 3, 4)(embed_patches)


@xla.repeatable_jit(0)
@on_auto_axes
def _head_inputs(spec: ModelSpec, outer: Stack, mask: Array, x: Array) -> Activations:
    return constrained(inputs_of(head(spec, outer, x, mask, WATCHING)[1]), outer.mesh)


@xla.repeatable_jit(0)
def _projector_inputs(spec: TowerSpec, outer: Stack, mask: Array, x: Array) -> Activations:
    request = replace(WATCHING, patterns=tuple(f"{name}.input" for name in spec.projections))
    return inputs_of(project_patches(spec, outer, x, mask, request)[1])


@jax.jit(static_argnums=1)
def _transposed(matrix: Array, dtype: str) -> Array:
    return jnp.asarray(matrix, dtype).mT
