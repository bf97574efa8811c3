"""The loaded tower, and the functions through which other packages look inside it.

From a source to a vision tower.

A tower's forward pass: embed the patches, run the shared `block` for each layer, and project.
"""

import itertools
import math
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from operator import itemgetter

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh
from jax.tree import static
from jax.typing import DTypeLike

from q7x2.errors import ArgumentError
from q7x2.io.checkpoint import open_checkpoint
from q7x2.io.names import in_layer
from q7x2.io.paths import StrPath
from q7x2.io.tensor import Tensor
from q7x2.meshes import constrained, on_auto_axes
from q7x2.models.layers.block import block
from q7x2.models.layers.feed_forward import ACTIVATIONS
from q7x2.models.layers.inputs import Overrides, Positions, positions_of
from q7x2.models.layers.scope import Scope
from q7x2.models.loading import activation_dtype
from q7x2.models.taps import Request, Taps, tappable
from q7x2.models.vision.bindings import bind_tower
from q7x2.models.vision.images import (
    ImageSource,
    Patches,
    cut_patches,
    layout_of,
    read_image,
    token_grid,
)
from q7x2.models.vision.spec import (
    COLUMN,
    FINAL_NORM,
    PATCHES,
    POSITIONS,
    ROW,
    TowerSpec,
    frame_names,
    stored_name,
    tensors_in_layer,
    tensors_outside_layers,
)
from q7x2.models.weights.assembly import Prepare, build_stack, preparation, unchanged
from q7x2.models.weights.banks import Stack, tree_bytes
from q7x2.models.weights.sharding import checked_mesh


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class Tower:
    """A vision tower and its packed weights, as a pytree. Make one with `load_tower`.

    Attributes:
        dtype: The name of the activations' type.
    """

    _outer: Stack  # the tensors before and after the layers
    _layers: Stack
    _spec: TowerSpec = static()
    dtype: str = static()

    @property
    def nbytes(self) -> int:
        """The bytes that the weights take in memory."""
        return tree_bytes(self)

    def __repr__(self) -> str:
        spec = self._spec
        formats = {weight.format for bank in self._layers.banks for weight in bank.variants}
        layers = f"{spec.layer_count} layers of {spec.width}"
        return f"Tower({spec.projector}, {layers}, {'/'.join(sorted(formats))})"


def check_tower(tower: object) -> None:
    if not isinstance(tower, Tower):
        raise ArgumentError(f"Expected a tower from q7x2.load_tower, not {type(tower).__name__}.")


def spec_of(tower: Tower) -> TowerSpec:
    """What the tower computes."""
    return tower._spec


def stacks_of(tower: Tower) -> tuple[Stack, Stack]:
    """The tensors outside the layers, and the stack of layers."""
    return tower._outer, tower._layers


def load_tower(
    source: StrPath,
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


def _tapped_embed_image(
    request: Request, tower: Tower, image: ImageSource, *, max_tokens: int | None = None
) -> tuple[Array, Taps]:
    check_tower(tower)
    spec, picture = spec_of(tower), read_image(image)
    layout = layout_of(spec, picture, max_tokens)
    padded, taps = run_tower(tower, cut_patches(spec, picture, layout), request)
    tokens = math.prod(token_grid(spec, layout))
    if request.reduce is None:  # a tap has a row for each token or for each patch, and padding
        for name, value in taps.items():
            taps[name] = value[:, : value.shape[1] // padded.shape[1] * tokens]
    return padded[:, :tokens].reshape(-1, spec.output_width), taps


@tappable(_tapped_embed_image)
def embed_image(tower: Tower, image: ImageSource, *, max_tokens: int | None = None) -> Array:
    """Prepare an image as its model's processor does, and run the tower on it.

    `tap` takes this function. A tower's layers offer the same names as a decoder's, with values
    `[views, patches, ...]`. A view is a tile or the whole image.

    Args:
        tower: From `load_tower`.
        image: A file, a Pillow image, or a uint8 array `[height, width, 3]`.
        max_tokens: The most tokens to give, in place of the processor's limit. Fewer are faster,
            and show less detail.

    Returns:
        Float32 `[tokens, the decoder's width]`: what the decoder reads for the image.

    Example:
        ```python
        embeddings = q7x2.embed_image(tower, "cat.jpg")
        embeddings, taps = q7x2.tap(q7x2.embed_image, "blk.*.output")(tower, "cat.jpg")
        ```
    """
    return _tapped_embed_image(Request(), tower, image, max_tokens=max_tokens)[0]


@jax.jit
@on_auto_axes
def run_tower(tower: Tower, patches: Patches, request: Request) -> tuple[Array, Taps]:
    """Float32 `[views, tokens with padding, output_width]`, and the requested taps."""
    spec, (outer, layers) = spec_of(tower), stacks_of(tower)
    x, taps = embed_patches(spec, outer, patches, request, tower.dtype)
    positions = patch_positions(spec, patches)

    def run_layer(x: Array, index: Array) -> tuple[Array, Taps]:
        x, _, layer_taps = block(spec.layer, layers, index, x, positions, request)
        return x, layer_taps

    x, stacked_taps = lax.scan(run_layer, x, jnp.arange(spec.layer_count))
    for layer, (name, stacked) in itertools.product(range(spec.layer_count), stacked_taps.items()):
        if request.wants(full_name := in_layer(layer, name)):
            taps[full_name] = jax.tree.map(itemgetter(layer), stacked)

    embeddings, last_taps = project_patches(spec, outer, x, patches.mask, request)
    taps = OrderedDict(taps | last_taps)
    request.check_found(list(taps))
    return constrained((embeddings, taps), layers.mesh)


def patch_positions(spec: TowerSpec, patches: Patches) -> Positions:
    length, counts = patches.mask.shape[1], patches.mask.sum(1)
    return positions_of([spec.layer], {}, length, counts, None, Overrides(positions=patches.places))


def embed_patches(
    spec: TowerSpec, outer: Stack, patches: Patches, request: Request, dtype: str
) -> tuple[Array, Taps]:
    """The first layer's input `[views, T, width]`: each patch's pixels and its learned position."""
    scope = Scope(outer, 0, patches.mask, spec.layer.norm_eps, request)
    (x,) = scope.project(patches.pixels.astype(dtype), PATCHES, dtype=jnp.float32)
    table, places = scope.array(f"{POSITIONS}.weight"), patches.places
    if spec.table == "axes":
        learned = table[0, places[..., COLUMN]] + table[1, places[..., ROW]]
    else:
        learned = _stretched(table.reshape(spec.table_side, spec.table_side, -1), places)
    return (x + scope.offer(f"{POSITIONS}.output", learned)).astype(dtype), scope.taps


def _stretched(grid: Array, places: Array) -> Array:
    """Bilinear samples of `grid` `[side, side, width]`, with its corners on the corner patches."""
    last = len(grid) - 1
    exact = places * last / places.max(1, keepdims=True).clip(1)
    before = exact.astype(jnp.int32)
    result = jnp.zeros((*places.shape[:2], grid.shape[-1]), grid.dtype)
    for corner in itertools.product((0, 1), repeat=2):
        cell = before + jnp.array([[corner]])
        share = (1 - jnp.abs(exact - cell)).prod(-1, keepdims=True)
        cell = cell.clip(max=last)  # a cell past the edge has no share
        result += share * grid[cell[..., ROW], cell[..., COLUMN]]
    return result


def project_patches(
    spec: TowerSpec, outer: Stack, x: Array, mask: Array, request: Request
) -> tuple[Array, Taps]:
    """Merge each square of patches into a token, and bring it to the decoder's width."""
    square, dtype = spec.merge**2, x.dtype
    is_centred = spec.layer.norm == "layer"
    scope = Scope(outer, 0, mask[:, ::square], spec.layer.norm_eps, request, is_centred)
    x = x.reshape(len(x), -1, square, spec.width)
    if spec.pooled:
        x = x.mean(2, jnp.float32) * spec.width**0.5  # which could overflow float16
        if spec.standardized:
            x = (x - scope.array("v.std_bias")[None, None]) * scope.array("v.std_scale")[None, None]
        x = scope.norm(x, None).astype(dtype)
    else:
        x = lax.collapse(scope.norm(x, FINAL_NORM), 2)
    *hidden, last = spec.projections
    for name in hidden:
        x = ACTIVATIONS["exact_gelu"](scope.project(x, name)[0])
    return scope.project(x, last, dtype=jnp.float32)[0], scope.taps
