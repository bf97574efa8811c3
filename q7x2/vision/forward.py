"""A tower's forward pass: embed the patches, run the shared `block` for each layer, and project."""

import itertools
import math
from collections import OrderedDict
from operator import itemgetter

import jax
import jax.numpy as jnp
from jax import Array, lax

from q7x2.checkpoints.names import in_layer
from q7x2.meshes import constrained, on_auto_axes
from q7x2.models.layers.block import block
from q7x2.models.layers.feed_forward import ACTIVATIONS
from q7x2.models.layers.inputs import Overrides, Positions, positions_of
from q7x2.models.layers.scope import Scope
from q7x2.models.taps import Request, Taps, tappable
from q7x2.models.towers.spec import COLUMN, ROW, TowerSpec
from q7x2.models.towers.tower import Tower, check_tower, spec_of, stacks_of
from q7x2.models.weights.banks import Stack
from q7x2.vision.images import ImageSource, read_image
from q7x2.vision.patches import Patches, cut_patches, layout_of, token_grid
from q7x2.vision.tensors import FINAL_NORM, PATCHES, POSITIONS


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
