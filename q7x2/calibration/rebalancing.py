"""Rebalancing a model: rotations of its residual stream and value heads, before any `scales`.

A rotation turns a few large weights among many small ones into weights of like size. If a matrix
writes `R @ x` instead of `x`, those that read it must have their rows multiplied by `R` too.
"""

import hashlib
from collections.abc import Collection, Mapping, Sequence
from functools import partial

import numpy as np
import scipy.fft

from q7x2.calibration.links import (
    branches,
    can_rotate_stream,
    changed,
    head_link,
    links_in_layer,
    tensor_names,
    with_inputs,
    with_outputs,
)
from q7x2.errors import ArgumentError
from q7x2.io.gguf.rebalanced import KEY
from q7x2.io.names import in_draft_layers, in_layer
from q7x2.io.spellings import is_beside
from q7x2.io.tensor import Tensor
from q7x2.models.mapping.bindings import Bindings
from q7x2.models.spec import ModelSpec
from q7x2.models.vision.spec import TowerSpec
from q7x2.models.weights.tensor_spec import Link


class Rebalancing:
    """What may be changed in one model.

    Attributes:
        links: Those of the layers in order, and then any that leads to the head.
        rotates_stream: Whether the residual stream is rotated.
    """

    def __init__(self, spec: ModelSpec, names: Collection[str]) -> None:
        """`names` are those of all the file's tensors, with any that q7x2 does not run."""
        self._spec = spec
        self.links: list[Link] = []
        for number, layer in enumerate(spec.layers):
            self.links += links_in_layer(layer, number)
        # Draft layers read the last layer's output, and may share the embedding and the head. A
        # tower in the same file, as Ollama stores it, writes to the stream.
        has_others = bool(in_draft_layers(names)) or any(map(is_beside, names))
        self.rotates_stream = can_rotate_stream(spec) and not has_others
        if (head := head_link(spec)) is not None and not has_others:
            self.links.append(head)

    def check(self, tensors: Mapping[str, Tensor], mark: str, allow_requantize: bool) -> None:
        """Refuse a source that rebalancing would harm, or could not change."""
        if mark:
            raise ArgumentError(f"This model is rebalanced already ({KEY}). Leave out --rebalance.")
        if not self.links:
            raise ArgumentError("Nothing in this model can be rebalanced. Leave out --rebalance.")
        packed = [name for name, tensor in tensors.items() if tensor.is_quantized]
        if packed and not allow_requantize:
            raise ArgumentError(
                f"Tensor {packed[0]!r} is {tensors[packed[0]].format} already, and rebalancing "
                "would move it off its grid. Start from the float model, or pass "
                "--allow-requantize (allow_requantize=True)."
            )

    def rotated(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The model's tensors after the rotations."""
        result = with_rotated_heads(tensors, self.links)
        return with_rotated_stream(result, self._spec) if self.rotates_stream else result

    def tower_tensors(self, tower: Bindings[TowerSpec]) -> dict[str, Tensor]:
        """A tower's tensors, such that its output fits the rebalanced model's stream."""
        if not self.rotates_stream:
            return tower.tensors
        return tower.tensors | writing_rotated(tower.tensors, tower.spec.projections[-1])


def rotate(values: np.ndarray, _: object = None, *, size: int) -> np.ndarray:
    """Rotate each run of `size` values along the last axis, by the one rotation of that size.

    It flips some signs, and then takes a cosine transform. That spreads each channel evenly over
    all the others, at any size, in far fewer operations than a matrix would need.
    """
    # An mmproj that is written later must get the same signs, whatever NumPy's version is then.
    random_bytes = np.frombuffer(hashlib.shake_128(b"q7x2").digest(size), np.int8)
    signs = np.where(random_bytes < 0, -1, 1).astype(np.float32)
    return scipy.fft.dct(values.reshape(-1, size) * signs, norm="ortho").reshape(values.shape)


def with_rotated_heads(tensors: Mapping[str, Tensor], links: Sequence[Link]) -> dict[str, Tensor]:
    """All the tensors, with each head of the links that allow it rotated."""
    result = dict(tensors)
    for link in links:
        if link.can_rotate:
            change = partial(rotate, size=link.shape[-1])
            result |= changed(result, link, change, change)
    return result


def with_rotated_stream(tensors: Mapping[str, Tensor], spec: ModelSpec) -> dict[str, Tensor]:
    """All the tensors of a model that `can_rotate_stream`. Its norms' weights become ones."""
    result, change = dict(tensors), partial(rotate, size=spec.width)
    readers, writers = {spec.final_norm: ["output"]}, []
    for number, layer in enumerate(spec.layers):
        for norm, branch in branches(layer).items():
            readers[in_layer(number, norm)] = [in_layer(number, name) for name in branch.inputs]
            writers += [in_layer(number, name) for name in branch.outputs]

    for norm, modules in readers.items():
        gains = tensors[f"{norm}.weight"]
        ones = partial(np.ones, gains.shape, np.float32)
        result[f"{norm}.weight"] = Tensor("F32", gains.shape, ones, gains.sources)
        for name in (f"{module}.weight" for module in modules):
            result[name] = with_inputs(name, result[name], partial(_rotate_behind_norm, gains))
    result["token_embd.weight"] = with_inputs("token_embd", result["token_embd.weight"], change)
    return result | {
        name: tensor
        for module in writers
        for name, tensor in writing_rotated(result, module).items()
    }


def writing_rotated(tensors: Mapping[str, Tensor], module: str) -> dict[str, Tensor]:
    """The weight and any bias of a projection whose output goes into a rotated stream."""
    change = partial(rotate, size=tensors[f"{module}.weight"].shape[-2])
    return {
        name: with_outputs(name, tensors[name], change) for name in tensor_names(module, tensors)
    }


def _rotate_behind_norm(gains: Tensor, values: np.ndarray, _: object) -> np.ndarray:
    return rotate(values * gains.floats().astype(np.float32), size=values.shape[-1])
