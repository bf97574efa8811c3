"""A loaded tower, and its forward pass: embed the patches, run `block` for each layer, project."""

import itertools
import math
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh
from jax.tree import static

from q7x2.errors import ArgumentError
from q7x2.io.tensor import Tensor
from q7x2.meshes import constrained, on_auto_axes
from q7x2.models.layers.block import block
from q7x2.models.layers.feed_forward import ACTIVATIONS
from q7x2.models.layers.inputs import Overrides, positions_of
from q7x2.models.layers.schedule import Kind, Results, layer_taps, scan_layers
from q7x2.models.layers.scope import Scope
from q7x2.models.taps import Request, Taps, tappable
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
    tensors_outside_layers,
)
from q7x2.models.weights.assembly import Prepare, build_stack, unchanged
from q7x2.models.weights.banks import Stack, tree_bytes
from q7x2.quants.products.matrix import Index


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


def tower_outer(
    spec: TowerSpec,
    tensors: Mapping[str, Tensor],
    prepare: Prepare = unchanged,
    mesh: Mesh | None = None,
) -> Stack:
    """Read the tensors outside the layers."""
    expected = tensors_outside_layers(spec)
    # An image is the same in every frame, so the frames' kernels act as their sum.
    kernel = np.sum([tensors[name].floats() for name in frame_names(spec)], axis=0)
    matrix = Tensor.held(kernel.reshape(spec.width, -1), PATCHES)
    own = {name: tensors[name] for name in expected} | {f"{PATCHES}.weight": matrix}
    return build_stack([own], expected, mesh=mesh, prepare=prepare)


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
    spec, outer, layers = tower._spec, tower._outer, tower._layers
    x, taps = embed_patches(spec, outer, patches, request, tower.dtype)
    length, counts, places = patches.mask.shape[1], patches.mask.sum(1), patches.places
    positions = positions_of([spec.layer], {}, length, counts, None, Overrides(positions=places))

    def body(kind: Kind, index: Index, x: Array, earlier: Results) -> tuple[Array, Taps]:
        x, _, own_taps = block(spec.layer, layers, index, x, positions, request)
        return x, own_taps

    x, stacked = scan_layers([Kind(0)] * spec.layer_count, body, x)
    taps |= layer_taps(request, [(0, layer) for layer in range(spec.layer_count)], stacked)

    embeddings, last_taps = project_patches(spec, outer, x, patches.mask, request)
    taps = OrderedDict(taps | last_taps)
    request.check_found(list(taps))
    return constrained((embeddings, taps), layers.mesh)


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
