"""From a source to a vision tower."""

from collections.abc import Iterable, Mapping

import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike

from q7x2.checkpoints.checkpoint import Source, open_checkpoint
from q7x2.checkpoints.names import in_layer
from q7x2.checkpoints.tensor import Tensor
from q7x2.models.loading import activation_dtype
from q7x2.models.towers.spec import TowerSpec
from q7x2.models.towers.tower import Tower
from q7x2.models.weights.banks import Stack
from q7x2.models.weights.precision import Prepare, preparation, unchanged
from q7x2.models.weights.sharding import checked_mesh
from q7x2.models.weights.stacking import build_stack
from q7x2.vision.bindings import bind_tower
from q7x2.vision.tensors import (
    PATCHES,
    frame_names,
    stored_name,
    tensors_in_layer,
    tensors_outside_layers,
)


def load_tower(
    source: Source,
    *,
    dtype: DTypeLike | None = None,
    precision: str = "exact",
    mesh: Mesh | None = None,
) -> Tower:
    """Load a model's vision tower. Its weights stay in the source's formats, packed.

    Args:
        source: An mmproj file, or the safetensors folder or Hub id of the whole model.
        dtype: The activations' type, as for `load`.
        precision: `"exact"` or `"fast"`, as for `load`.
        mesh: Devices to spread the weights over, as for `load`.

    Returns:
        The tower, for `image_prompt` and `embed_image`.

    Example:
        ```python
        tower = q7x2.load_tower("HuggingFaceTB/SmolVLM-256M-Instruct")
        tower = q7x2.load_tower("mmproj-model-Q8_0.gguf")
        ```
    """
    activations, mesh = activation_dtype(dtype), checked_mesh(mesh)
    prepare = preparation(precision, mesh)
    with open_checkpoint(source) as checkpoint:
        bindings = bind_tower(checkpoint)
        bindings.check_complete()
        spec, tensors = bindings.spec, bindings.tensors
        layers = layer_stack(spec, tensors, range(spec.layer_count), prepare, mesh)
        return Tower(outer_stack(spec, tensors, prepare, mesh), layers, spec, activations)


def outer_stack(
    spec: TowerSpec,
    tensors: Mapping[str, Tensor],
    prepare: Prepare = unchanged,
    mesh: Mesh | None = None,
) -> Stack:
    """Read the tensors outside the layers. `tensors` are named as in an mmproj."""
    expected = tensors_outside_layers(spec)
    # An image is the same in every frame, so the frames' kernels act as their sum.
    kernel = np.sum([tensors[name].floats() for name in frame_names(spec)], axis=0)
    matrix = Tensor.held(kernel.reshape(spec.width, -1), PATCHES)
    own = {name: tensors[name] for name in expected} | {f"{PATCHES}.weight": matrix}
    return build_stack([own], expected, mesh=mesh, prepare=prepare)


def layer_stack(
    spec: TowerSpec,
    tensors: Mapping[str, Tensor],
    numbers: Iterable[int],
    prepare: Prepare = unchanged,
    mesh: Mesh | None = None,
) -> Stack:
    """Read the layers that have these numbers."""
    expected, numbers = tensors_in_layer(spec), tuple(numbers)
    members = [
        {name: tensors[stored_name(in_layer(n, name))] for name in expected} for n in numbers
    ]
    return build_stack(members, expected, numbers, mesh=mesh, prepare=prepare)
