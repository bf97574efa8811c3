"""Applying a family's rules to a checkpoint's tensors. Values are transformed when read."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from q7x2 import quants
from q7x2.deferred import jax, jnp
from q7x2.errors import UnsupportedError
from q7x2.io.names import in_layer, layer_of
from q7x2.io.tensor import FLOAT_FORMATS, MisshapenError, Sliceable, Tensor, Values
from q7x2.models.mapping.family import Rule, Selection
from q7x2.models.spec import LayerSpec, ModelSpec
from q7x2.models.weights.tensor_spec import TensorSpec

_INTEGER_FORMATS = ("BOOL", *(f"{sign}{bits}" for sign in "IU" for bits in (8, 16, 32, 64)))


class Translator:
    """Finds and transforms the source of each GGUF tensor, and remembers which it used."""

    def __init__(
        self,
        rules: tuple[Rule, ...],
        tensors: Mapping[str, Tensor],
        generated: Mapping[str, np.ndarray],
    ) -> None:
        self._rules, self._tensors, self._generated = rules, tensors, generated
        self._used: set[str] = set()

    def has(self, name: str) -> bool:
        """Whether the checkpoint has a source for this GGUF name."""
        return name in self._generated or self._find(name) is not None

    def unused(self) -> list[str]:
        """The checkpoint's tensors that no call of `translate` has taken."""
        return [name for name in self._tensors if name not in self._used]

    def sources_of(self, names: list[str]) -> set[str]:
        """The checkpoint's tensors that any rule would take for these GGUF names."""
        found = (source for name in names for _, source in candidates(self._rules, name))
        return {source for source in found if source in self._tensors}

    def translate(
        self, name: str, expected: TensorSpec, spec: Any
    ) -> tuple[Tensor | None, list[str]]:
        """`(tensor, [])` for a GGUF name, or `(None, names)` if its sources are missing."""
        if name in self._generated:
            values = self._generated[name]
            made = Tensor("F32", values.shape, lambda: values.astype(np.float32), (name,))
            return made.reshaped(expected.shape), []
        if (found := self._find(name)) is None:
            _, usual = next(candidates(self._rules, name), (None, name))
            return None, [usual.format(e=0)]
        rule, pattern = found
        sources, part = by_expert(pattern, expected)
        self._used.update(sources)
        if missing := [source for source in sources if source not in self._tensors]:
            return None, missing
        parts = [_transformed(self._tensors[source], rule, part, spec, name) for source in sources]
        return _stacked(parts) if "{e}" in pattern else parts[0], []

    def _find(self, name: str) -> tuple[Rule, str] | None:
        found = candidates(self._rules, name)
        return next((pair for pair in found if pair[1].format(e=0) in self._tensors), None)


def candidates(rules: tuple[Rule, ...], name: str) -> Iterator[tuple[Rule, str]]:
    """The rules for a GGUF name, each with its source's name. Any `{e}` is left in that name."""
    layer = layer_of(name.removeprefix("v."))  # a tower's layers are `v.blk.N.`
    pattern = name if layer is None else name.replace(in_layer(layer), in_layer("{i}"), 1)
    stem, _, suffix = pattern.rpartition(".")
    for rule in rules:
        is_either = rule.gguf == f"{stem}.*" and suffix in ("weight", "bias")
        if is_either or rule.gguf in (name, pattern):
            yield rule, rule.source.replace("{i}", str(layer)).replace("*", suffix)


def by_expert(pattern: str, expected: TensorSpec) -> tuple[list[str], TensorSpec]:
    """The names that a rule's source stands for, one for each `{e}`, and what each must be."""
    if "{e}" not in pattern:
        return [pattern], expected
    experts, *shape = expected.shape
    return [pattern.format(e=e) for e in range(experts)], expected._replace(shape=tuple(shape))


def layer_spec_of(spec: ModelSpec, name: str) -> LayerSpec:
    """The spec of a GGUF name's layer. A tensor outside the layers gets the first layer's."""
    return spec.layers[layer_of(name) or 0]


def source_shape(rule: Rule, expected: TensorSpec, layer: LayerSpec, name: str) -> tuple[int, ...]:
    """The shape that the source must have, for `rule` to turn it into `expected`."""
    shape = [math.prod(expected.shape)] if rule.flat else list(expected.shape)
    if rule.by_head and rule.rows is not None:
        return rule.rows(layer).total, shape[-2 if rule.transposed else -1]
    if rule.rows is not None:
        shape[row_axis(expected, name)] = rule.rows(layer).total
    if rule.columns is not None and expected.is_matrix:
        shape[-1] = rule.columns(layer).total
    if rule.transposed and expected.is_matrix:
        shape[-2], shape[-1] = shape[-1], shape[-2]
    if rule.unit_axis is not None:
        shape.insert(rule.unit_axis, 1)
    return tuple(shape)


def row_axis(expected: TensorSpec, name: str) -> int:
    """The axis of a tensor's outputs."""
    return -1 if name.endswith(".bias") or len(expected.shape) == 1 else -2


def _transformed(source: Tensor, rule: Rule, expected: TensorSpec, spec: Any, name: str) -> Tensor:
    """`source` with `rule` applied. A quantized tensor stays packed."""
    layer = layer_spec_of(spec, name)
    if rule.integers:
        if source.format not in _INTEGER_FORMATS:
            raise MisshapenError(f"Tensor {source.sources[0]!r} is {source.format}, not integers.")
        whole = source.reshaped(expected.shape)
        return Tensor("I32", whole.shape, lambda: whole.floats().astype(np.int32), whole.sources)
    if rule.kernel is not None:
        source = rule.kernel(_as_float32(source, rule), spec)
    # Bare FP8 values are no scheme's codes, and few builds of llama.cpp would read them.
    if not expected.is_matrix or name.endswith("ffn_gate_inp.weight") or source.format == "F8_E4M3":
        source = _as_float32(source, rule)
    elif source.format in _INTEGER_FORMATS:
        raise MisshapenError(
            f"Tensor {source.sources[0]!r} holds {source.format} integers, but config.json has no "
            "quantization_config that says what they stand for."
        )
    # Check the shape as it is stored, and then drop any axis of length one.
    source = source.reshaped(source_shape(rule, expected, layer, name))
    source = source.reshaped(source_shape(replace(rule, unit_axis=None), expected, layer, name))
    if rule.flat:
        shape = expected.shape
        return Tensor("F32", shape, lambda: source.floats().reshape(shape), source.sources)
    if rule.by_head and rule.rows is not None:
        return _by_head(source, rule.rows(layer).index, expected.shape, rule.transposed)
    rows = _unless_whole(rule.rows(layer)) if rule.rows else None
    columns = _unless_whole(rule.columns(layer)) if rule.columns and expected.is_matrix else None
    is_transposed = rule.transposed and expected.is_matrix
    if not (rows or columns or is_transposed):
        return source
    if is_transposed and source.is_quantized:
        raise UnsupportedError(f"Tensor {source.sources[0]!r} is packed along its outputs.")

    def read() -> Values:
        values = source.read()
        if isinstance(values, quants.array.QuantizedArray):
            values = quants.array.take_rows(values, rows.index) if rows else values
            return quants.array.take_columns(values, columns.index) if columns else values
        values = values.swapaxes(-1, -2) if is_transposed else values
        return _picked(_picked(values, rows, row_axis(expected, name)), columns, -1)

    has_order = source.has_order or (source.is_quantized and columns is not None)
    return replace(source, shape=expected.shape, read=read, read_blocks=None, has_order=has_order)


def _by_head(source: Tensor, rows: np.ndarray, shape: tuple[int, ...], transposed: bool) -> Tensor:
    """These rows of `source`, as a matrix for each head. Blocks do not survive a transposition."""
    by_head = rows.reshape(shape[0], -1)
    if transposed:
        format = "F32" if source.is_quantized else source.format
        return Tensor(format, shape, lambda: source.floats()[by_head].mT, source.sources)

    def read() -> Values:
        values = source.read()
        if isinstance(values, np.ndarray):
            return values[by_head]
        return jax.vmap(quants.array.take_rows, in_axes=(None, 0))(values, by_head)

    return replace(source, shape=shape, read=read, read_blocks=None)


def _unless_whole(selection: Selection) -> Selection | None:
    """None if `selection` takes everything in order, so that there is nothing to do."""
    return None if np.array_equal(selection.index, np.arange(selection.total)) else selection


def _picked(values: np.ndarray, selection: Selection | None, axis: int) -> np.ndarray:
    if selection is None:
        return values
    index = selection.index
    if (np.diff(index) == 1).all():  # a view, so that a large tensor stays on disk
        return np.moveaxis(np.moveaxis(values, axis, 0)[index[0] : index[-1] + 1], 0, axis)
    return values.take(index, axis)


def _stacked(parts: list[Tensor]) -> Tensor:
    """Single experts as one tensor, with the experts on its first axis."""
    first = parts[0]
    for part in parts:
        if part.kind != first.kind:
            raise UnsupportedError(
                f"Experts {first.sources[0]!r} and {part.sources[0]!r} differ in format."
            )

    def read() -> Values:
        values = [part.read() for part in parts]
        stack = jnp.stack if first.is_quantized else np.stack
        return jax.tree.map(lambda *leaves: stack(leaves), *values)

    def read_slice(index: int | slice | np.ndarray) -> np.ndarray:
        chosen = np.arange(len(parts))[index]
        return np.stack(list(map(read_slice, chosen))) if chosen.ndim else parts[chosen].floats()

    sources = tuple(source for part in parts for source in part.sources)
    shape, sliceable = (len(parts), *first.shape), Sliceable(read, lambda: read_slice)
    return replace(first, shape=shape, read=sliceable, sources=sources, read_blocks=None)


def _as_float32(tensor: Tensor, rule: Rule) -> Tensor:
    """Norms, biases and routers are float32 in every GGUF."""
    if tensor.format not in (*FLOAT_FORMATS, "F64") and not tensor.is_quantized:
        raise MisshapenError(f"Tensor {tensor.sources[0]!r} is {tensor.format}, not a float type.")

    def read() -> np.ndarray:
        values = tensor.floats().astype(np.float32)
        return values if rule.values is None else rule.values.to_gguf(values)

    return Tensor("F32", tensor.shape, read, tensor.sources)
