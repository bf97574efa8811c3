"""The loaded model, and the functions through which other packages look inside it."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh
from jax.typing import ArrayLike

from q7x2.errors import ArgumentError
from q7x2.exporting import exportable
from q7x2.io.names import EMBEDDING, HEAD, split_layer
from q7x2.models.spec import LayerSpec, ModelSpec
from q7x2.models.weights.banks import ADAPTER_FACTORS, Stack, TensorSummary, static, tree_bytes
from q7x2.models.weights.named import Tensors, matching, no_such_tensor
from q7x2.models.weights.origin import Origin
from q7x2.models.weights.precision import replacement
from q7x2.models.weights.replacing import ByLayer, keeping_adapted, with_tensors
from q7x2.quants.array import QuantizedArray, as_floats, dequantize, is_traced
from q7x2.quants.fast import marked


@exportable
@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class Model:
    """A model and its packed weights, as a pytree. Make one with `load`.

    Pass it to jitted functions as an argument. A function that closes over it has the weights
    compiled in as constants.

    Attributes:
        spec: What the model computes, as a `ModelSpec`.
        dtype: The name of the activations' type.
        stop_tokens: The ids that end a reply.
        precision: `"exact"` or `"fast"`, as given to `load`.

    Example:
        ```python
        model = q7x2.load("model.gguf")
        logits = jax.jit(q7x2.forward)(model, tokens)
        ```
    """

    _outer: Stack  # the tensors outside the layers, such as the embedding and the head
    _stacks: tuple[Stack, ...]  # one for each set of layers with the same spec and tensors
    spec: ModelSpec = static()
    dtype: str = static()
    stop_tokens: tuple[int, ...] = static()
    precision: str = field(default="exact", metadata={"static": True})
    _adapted: tuple[str, ...] = field(default=(), metadata={"static": True})  # matrices' names
    _origin: Origin = field(default=Origin(), metadata={"static": True})

    def __post_init__(self) -> None:
        if self._origin.path is not None and is_traced(self._outer):
            object.__setattr__(self, "_origin", replace(self._origin, was_traced=True))

    @property
    def nbytes(self) -> int:
        """The bytes that the weights take in memory."""
        return tree_bytes(self)

    def tensor(self, name: str) -> QuantizedArray | Array:
        """Look up one tensor.

        Args:
            name: Its GGUF name, such as `blk.3.ffn_down.weight`.

        Returns:
            A matrix as a `QuantizedArray` `[N, K]`, or `[experts, N, K]`. Any other tensor, such
            as a norm's weight, as a float32 array. So is a matrix that the model holds dense, and
            one with an adapter, which is then added to it.

        Example:
            ```python
            weights = q7x2.dequantize(model.tensor("blk.0.ffn_down.weight"))
            ```
        """
        stack, index, own_name = self._place(name)
        return stacks_of(self)[stack].tensor(own_name, index, is_adapted=name in self._adapted)

    def tensors(self, *patterns: str) -> Mapping[str, QuantizedArray | Array]:
        """Look up all tensors, or some.

        Args:
            *patterns: Shell patterns of GGUF names, which may leave out the `blk.N.` and the
                `.weight`: `blk.3.*`, `ffn_down`, `attn_[qk]`. Each must match some tensor.

        Returns:
            A read-only mapping from each name to what `tensor` gives, which is read when it is
            asked for. The mapping is a pytree, so `jax.grad` takes it if its tensors are dense.

        Example:
            ```python
            shapes = {name: tensor.shape for name, tensor in model.tensors().items()}
            norms = model.tensors("*norm")
            ```
        """
        names = [summary.name for summary in tensor_summaries(self)]
        names = [name for name in names if not name.endswith(ADAPTER_FACTORS)]
        return Tensors(matching(patterns, names) if patterns else names, self.tensor)

    def replace(self, tensors: Mapping[str, QuantizedArray | ArrayLike]) -> "Model":
        """Make a model with other values for some tensors. It works under `jit` and `grad`.

        Args:
            tensors: By GGUF name, each with the shape that `tensor` gives. A `QuantizedArray` stays
                packed, in any format. A dense array is held in float32, and gradients reach it.
                Either replaces the matrix together with any adapter on it.

        Returns:
            The new model, which shares the other projections' memory with this one.

        Example:
            ```python
            name = "blk.3.ffn_down.weight"
            edited = model.replace({name: q7x2.dequantize(model.tensor(name)).at[:, 7].set(0)})
            ```
        """
        if not isinstance(tensors, Mapping):
            raise ArgumentError("replace takes a mapping of tensors' names to arrays.")
        model = with_own_head_if_adapted(self) if EMBEDDING in tensors else self
        stacks = list(stacks_of(model))
        changes: list[dict[str, ByLayer]] = [{} for _ in stacks]
        for name, value in tensors.items():
            stack, index, own_name = self._place(name)
            held = self._held(name, value, stacks[stack], own_name)
            changes[stack].setdefault(own_name, {})[index] = held
        stacks = list(map(with_tensors, stacks, changes))
        adapted = tuple(name for name in self._adapted if name not in tensors)
        if adapted != self._adapted:
            stacks = [keeping_adapted(stack, adapted) for stack in stacks]
        return replace(model, _outer=stacks[0], _stacks=tuple(stacks[1:]), _adapted=adapted)

    def _place(self, name: str) -> tuple[int, int, str]:
        """A tensor's stack among `stacks_of`, its layer's index there, and its name there."""
        layer, own_name = split_layer(name) if isinstance(name, str) else (None, "")
        stack, index = -1, 0
        if layer is not None and layer < len(self.spec.layers):
            stack, index = locate_layer(self, layer)
        own = stacks_of(self)[stack + 1]
        is_known = own.shape_of(own_name) is not None and not own_name.endswith(ADAPTER_FACTORS)
        if name == HEAD and self.spec.tied:
            raise ArgumentError(f"The model has no tensor {HEAD!r}: its head is {EMBEDDING!r}.")
        if not is_known or name != own.prefixes[index] + own_name:
            raise no_such_tensor(name, self.tensors())
        return stack + 1, index, own_name

    def _held(self, name: str, value: Any, stack: Stack, own_name: str) -> QuantizedArray | Array:
        """A new value for a tensor, checked, in the form that its stack holds."""
        if not isinstance(value, QuantizedArray | Array):
            value = np.asarray(value)
        if not any(jnp.issubdtype(value.dtype, kind) for kind in (jnp.floating, jnp.signedinteger)):
            raise ArgumentError(
                f"Tensor {name!r} must be floats or a QuantizedArray, not {value.dtype}. "
                "For GGUF blocks, use QuantizedArray.from_bytes."
            )
        if value.shape != (shape := stack.shape_of(own_name)):
            raise ArgumentError(f"Tensor {name!r} must have the shape {shape}, not {value.shape}.")
        if own_name in stack.arrays:
            return dequantize(value)
        if not isinstance(value, QuantizedArray):
            return as_floats(dequantize(value))
        return replacement(value, self.precision, mesh_of(self))

    def _cache_dtype(self) -> str:
        return "bfloat16" if (self.precision, self.dtype) == ("fast", "float32") else self.dtype

    def _kinds(self) -> tuple[tuple[LayerSpec, int], ...]:
        """Each stack's spec and number of layers."""
        return tuple((self.spec.layers[s.layers[0]], len(s.layers)) for s in self._stacks)

    def _context_length(self) -> int | None:
        return self.spec.context_length

    def _mesh(self) -> Mesh | None:
        return mesh_of(self)

    def __repr__(self) -> str:
        spec = self.spec
        banks = (bank for stack in stacks_of(self) for bank in stack.banks)
        formats = "/".join(sorted({weight.format for bank in banks for weight in bank.variants}))
        return f"Model({spec.architecture}, {len(spec.layers)} layers of {spec.width}, {formats})"


def mesh_of(model: Model) -> Mesh | None:
    """The mesh that the model was loaded onto, if any."""
    return model._outer.mesh


def is_on_cpu(model: Model) -> bool:
    """Whether the weights lie in a CPU's memory. Not for use under `jit`."""
    leaf = jax.tree.leaves(model._outer)[0]
    devices = leaf.devices() if isinstance(leaf, Array) else jax.devices()
    return all(device.platform == "cpu" for device in devices)


def locate_layer(model: Model, layer: int) -> tuple[int, int]:
    """Which of the model's stacks of layers holds a layer, and the layer's index in that stack."""
    return next(
        (number, stack.layers.index(layer))
        for number, stack in enumerate(model._stacks)
        if layer in stack.layers
    )


def stacks_of(model: Model) -> tuple[Stack, ...]:
    """All of a model's weights: the tensors outside the layers, then each stack of layers."""
    return model._outer, *model._stacks


def with_factors(
    model: Model, factors: Sequence[Mapping[str, Array]], names: Iterable[str]
) -> Model:
    """The model with an adapter on the named matrices. `factors` are for each of `stacks_of`."""
    outer, *stacks = (
        replace(stack, arrays={**stack.arrays, **own})
        for stack, own in zip(stacks_of(model), factors, strict=True)
    )
    adapted = tuple(sorted({*model._adapted, *names}))
    return replace(model, _outer=outer, _stacks=tuple(stacks), _adapted=adapted)


def origin_of(model: Model) -> Origin:
    return model._origin


def with_own_head_if_adapted(model: Model) -> Model:
    """The same function, in a form whose embedding can take in its adapter.

    An adapter on the embedding leaves a tied head as it is, so the head needs its own matrix.
    """
    if not (model.spec.tied and EMBEDDING in model._adapted):
        return model
    head = replace(model._outer.bank_of("token_embd"), parts=(("output", model.spec.vocab_size),))
    outer = replace(model._outer, banks=(*model._outer.banks, head))
    return replace(model, _outer=outer, spec=replace(model.spec, tied=False))


def fast_view(model: Model) -> Model:
    """The model with `precision="fast"` for batches of many rows. It shares the weights' memory."""

    def is_matrix(node: object) -> bool:
        return isinstance(node, QuantizedArray)

    model = jax.tree.map(lambda w: marked(w) if is_matrix(w) else w, model, is_leaf=is_matrix)
    return replace(model, precision="fast")


def tensor_summaries(model: Model) -> Iterator[TensorSummary]:
    """The GGUF name, format, shape and bytes in memory of each tensor. Reads no values."""
    yield from model._outer.summaries(0)
    for layer in range(len(model.spec.layers)):
        stack, index = locate_layer(model, layer)
        yield from model._stacks[stack].summaries(index)
