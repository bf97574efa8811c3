"""`Model` and `Layer`, and the functions through which other packages look inside them."""

import json
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh
from jax.tree import static
from jax.typing import ArrayLike

from q7x2.arguments import suggestion
from q7x2.errors import ArgumentError, UnsupportedError
from q7x2.exporting import exportable
from q7x2.io.names import EMBEDDING, HEAD, in_layer, split_layer
from q7x2.io.tensor import MisshapenError, Tensor
from q7x2.models.expected import expected_in_layer, rope_tensors
from q7x2.models.mixers import mixer_for
from q7x2.models.spec import LayerSpec, ModelSpec, NoMixer
from q7x2.models.weights.assembly import (
    ByLayer,
    build_stack,
    keeping_adapted,
    replacement,
    with_tensors,
)
from q7x2.models.weights.banks import ADAPTER_FACTORS, Stack, TensorSummary, tree_bytes
from q7x2.models.weights.origin import Origin
from q7x2.quants.array import QuantizedArray, as_floats, dequantize, is_traced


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
    precision: str = static(default="exact")
    _adapted: tuple[str, ...] = static(default=())  # matrices' names
    _origin: Origin = static(default=Origin())
    _sampling: str = static(default="{}")  # its own generation settings, as JSON to be hashable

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
            raise _no_such_tensor(name, self.tensors())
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

    def _kinds(self) -> tuple[tuple[LayerSpec, int], ...]:
        """Each stack's spec and number of layers."""
        return tuple((self.spec.layers[s.layers[0]], len(s.layers)) for s in self._stacks)

    def __repr__(self) -> str:
        spec = self.spec
        banks = (bank for stack in stacks_of(self) for bank in stack.banks)
        formats = "/".join(sorted({weight.format for bank in banks for weight in bank.variants}))
        return f"Model({spec.architecture}, {len(spec.layers)} layers of {spec.width}, {formats})"


@exportable
@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class Layer:
    """One decoder layer and its packed weights, as a pytree for `run_layer` and `init_cache`.

    Make one with `Layer.from_arrays`.

    Attributes:
        spec: What the layer computes.
    """

    _stack: Stack
    spec: LayerSpec = static()

    @classmethod
    def from_arrays(cls, spec: LayerSpec, arrays: Mapping[str, QuantizedArray | ArrayLike]) -> Self:
        """Build a layer from its spec and its tensors.

        Args:
            spec: What the layer computes. It may not use token ids, a per-layer embedding, or
                another layer's KV cache or picks, as those need a whole model.
            arrays: Its tensors under GGUF's names without the `blk.N.`, such as `attn_q.weight`,
                with rows in GGUF's order. A matrix is `[N, K]`, quantized or float.

        Returns:
            The layer. Quantized matrices stay packed.

        Example:
            ```python
            names = ["attn_norm", "attn_q", "attn_k", "attn_v", "attn_output"]
            names += ["ffn_norm", "ffn_gate", "ffn_up", "ffn_down"]
            arrays = {f"{name}.weight": model.tensor(f"blk.0.{name}.weight") for name in names}
            layer = q7x2.Layer.from_arrays(model.spec.layers[0], arrays)
            ```
        """
        mixer_for(spec.mixer)  # raises if it is no mixer's spec
        if spec.needs_model:
            raise UnsupportedError("This layer takes inputs from its model, and cannot run alone.")
        if isinstance(spec.mixer, NoMixer) and not spec.has_feed_forward:
            raise ArgumentError("A layer's spec needs a mixer or a feed-forward.")
        expected = expected_in_layer(spec) | rope_tensors([spec])
        if missing := [name for name in expected if expected[name].required and name not in arrays]:
            raise ArgumentError(f"This layer needs {missing}.")
        if unexpected := sorted(arrays.keys() - expected.keys()):
            raise ArgumentError(f"This layer has no place for {unexpected}.")
        try:
            tensors = {
                name: Tensor.held(arrays[name], name).reshaped(expected[name].shape)
                for name in expected
                if name in arrays
            }
        except MisshapenError as error:
            raise ArgumentError(str(error)) from None
        return cls(build_stack([tensors], expected, (0,)), spec)

    @property
    def dtype(self) -> str:
        """The default type of its cache. Activations have the type of the input."""
        return "float32"

    def _kinds(self) -> tuple[tuple[LayerSpec, int], ...]:
        return ((self.spec, 1),)

    def __repr__(self) -> str:
        return f"Layer({type(self.spec.mixer).__name__}, width {self.spec.width})"


def mesh_of(model: Model | Layer) -> Mesh | None:
    """The mesh that the model was loaded onto, if any."""
    return None if isinstance(model, Layer) else model._outer.mesh


def is_on_cpu(model: Model) -> bool:
    """Whether the weights lie in a CPU's memory. Not for use under `jit`."""
    leaf = jax.tree.leaves(model._outer)[0]
    devices = leaf.devices() if isinstance(leaf, Array) else jax.devices()
    return all(device.platform == "cpu" for device in devices)


def locate_layer(model: Model, layer: int) -> tuple[int, int]:
    """Which of the model's stacks of layers holds a layer, and the layer's index in that stack."""
    stacks = enumerate(model._stacks)
    return next((at, stack.layers.index(layer)) for at, stack in stacks if layer in stack.layers)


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


def sampling_of(model: Model) -> dict[str, Any]:
    return dict(json.loads(model._sampling))


def unadapted_tensor(model: Model, name: str) -> QuantizedArray | Array:
    """`Model.tensor`, without any adapter."""
    return replace(model, _adapted=()).tensor(name)


def origin_of(model: Model) -> Origin:
    return model._origin


def with_own_head_if_adapted(model: Model) -> Model:
    """The same function, in a form whose embedding can have its adapter merged.

    An adapter on the embedding leaves a tied head as it is, so the head needs its own matrix.
    """
    if not (model.spec.tied and EMBEDDING in model._adapted):
        return model
    head = replace(model._outer.bank_of("token_embd"), parts=(("output", model.spec.vocab_size),))
    outer = replace(model._outer, banks=(*model._outer.banks, head))
    return replace(model, _outer=outer, spec=replace(model.spec, tied=False))


def tensor_summaries(model: Model) -> Iterator[TensorSummary]:
    """The GGUF name, format, shape and bytes in memory of each tensor. Reads no values."""
    yield from model._outer.summaries(0)
    for layer in range(len(model.spec.layers)):
        stack, index = locate_layer(model, layer)
        yield from model._stacks[stack].summaries(index)


class _NoSuchTensorError(ArgumentError, KeyError):
    """Also a `KeyError`, for `Mapping.get`. Its message is printed without added quotes."""

    __str__ = ArgumentError.__str__


def _no_such_tensor(name: object, names: Iterable[str]) -> ArgumentError:
    hint = suggestion(str(name)[:200], names)
    return _NoSuchTensorError(
        f"The model has no tensor {name!r:.200}.{hint} model.tensors() lists its names."
    )


def matching(patterns: Iterable[str], names: Collection[str]) -> list[str]:
    """Those of `names` that any pattern matches, in their order. Each must match some.

    A pattern is a shell's, and may leave out the `blk.N.` and the `.weight` of a name.
    """
    found: set[str] = set()
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise ArgumentError(f"A pattern of tensors must be a str, not {pattern!r:.80}.")
        forms = [pattern, f"{pattern}.weight"]
        forms += [in_layer("*", form) for form in forms]
        if not (own := [name for name in names if any(fnmatchcase(name, f) for f in forms)]):
            raise ArgumentError(
                f"No tensor matches {pattern!r}. Patterns look like 'blk.3.ffn_down.weight', "
                "'blk.*.attn_?' and 'ffn_up'; model.tensors() lists the names."
            )
        found.update(own)
    return [name for name in names if name in found]


@jax.tree_util.register_pytree_with_keys_class
class Tensors(Mapping[str, Any]):
    """Tensors by name. Each is a copy, so it is made only when asked for.

    As a pytree its leaves are those of all its tensors, so `jax.grad` and Optax take it.
    """

    def __init__(self, names: Iterable[str], read: Callable[[str], Any]) -> None:
        self._names, self._read = dict.fromkeys(names), read

    def __getitem__(self, name: str) -> Any:
        if name not in self._names:
            raise _no_such_tensor(name, self._names)
        return self._read(name)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __repr__(self) -> str:
        shown = ", ".join(list(self)[:3]) + ", ..." * (len(self) > 3)
        return f"Tensors({shown}; {len(self)} in all)"

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], tuple[str, ...]]:
        return [(jax.tree_util.DictKey(name), self[name]) for name in self], tuple(self)

    @classmethod
    def tree_unflatten(cls, names: tuple[str, ...], values: Iterable[Any]) -> "Tensors":
        return cls(names, dict(zip(names, values, strict=True)).__getitem__)
