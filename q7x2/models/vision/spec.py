"""What a vision tower computes, and the tensors that it calls for. Importing this needs no JAX."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal

from q7x2.io.names import in_layer, split_layer
from q7x2.io.tensor import Tensor
from q7x2.models.expected import expected_in_layer
from q7x2.models.spec import LayerSpec
from q7x2.models.vision.sizing import Layout, Sizing
from q7x2.models.weights.tensor_spec import TensorSpec, TensorSpecs

CHANNELS = 3
ROW, COLUMN = 0, 1  # the axes of a patch's position

PATCHES, POSITIONS, FINAL_NORM = "v.patch_embd", "v.position_embd", "v.post_ln"
LIMITS = ("input_min", "input_max", "output_min", "output_max")  # of a clamped matrix
# The parts of a layer that an mmproj names otherwise than a decoder's GGUF, and so than `block`.
_RESPELLED = {
    "attn_norm": "ln1",
    "ffn_norm": "ln2",
    "attn_output": "attn_out",
    "post_attention_norm": "attn_post_norm",
    "post_ffw_norm": "ffn_post_norm",
}


@dataclass(frozen=True, kw_only=True)
class Preparation:
    """How an image's pixels are made ready for a tower.

    Attributes:
        resample: The number of Pillow's filter for resizing.
        mean: For each channel, what is subtracted from values in `[0, 1]`.
        deviation: What they are then divided by.
    """

    sizing: Sizing
    resample: int
    mean: tuple[float, ...]
    deviation: tuple[float, ...]


@dataclass(frozen=True, kw_only=True)
class Markup:
    """How an image stands in a decoder's prompt.

    Attributes:
        placeholder: The token that is repeated for each of an image's embeddings.
        marker: What a chat template writes for an image.
        expand: Gives the text that replaces the marker, from the image's layout and the run of
            placeholders for one view.
        has_axes: The decoder places the image's tokens by their rows and columns.
        is_group: The image's tokens see one another in the decoder. None leaves that to the
            decoder's kind: they do unless it has per-layer inputs.
        stand_in: The id that the decoder's per-layer inputs look up, if not the placeholder's.
    """

    placeholder: str
    marker: str
    expand: Callable[[Layout, str], str]
    has_axes: bool = False
    is_group: bool | None = False
    stand_in: int | None = None


@dataclass(frozen=True, kw_only=True)
class TowerSpec:
    """A tower: embedded patches, layers that are all alike, and a projector to a decoder's width.

    Attributes:
        projector: llama.cpp's name for this kind of tower, such as `idefics3`.
        patch_size: The side of a patch, in pixels.
        frames: How many frames of a video a patch spans. An image is repeated in each.
        table: The learned positions. A `grid` has a vector for each cell of a square, and is
            stretched over the image. `axes` has one for each column and one for each row.
        table_side: The side of that square, or how many rows and columns there are.
        merge: A square of patches with this side becomes one token.
        pooled: Those patches are averaged and then normed. Otherwise they are normed and joined.
        standardized: A learned bias and scale are applied to the averages.
        projections: The names of the matrices that follow, with an exact GELU between them.
        output_width: The width of the decoder.
        biased: Every norm and every matrix has a bias, but for a lone projection.
        clamped: The inputs and outputs of the layers' matrices are held within learned limits.
        rebalancing: The `spec.rebalancing` of the model that it was written for.
    """

    projector: str
    preparation: Preparation
    markup: Markup
    patch_size: int
    frames: int = 1
    table: Literal["grid", "axes"]
    table_side: int
    layer: LayerSpec
    layer_count: int
    merge: int
    pooled: bool = False
    standardized: bool = False
    projections: tuple[str, ...]
    output_width: int
    biased: bool = True
    clamped: bool = False
    rebalancing: str = ""

    @property
    def layers(self) -> tuple[LayerSpec, ...]:
        return (self.layer,) * self.layer_count

    @property
    def width(self) -> int:
        """The width of the residual stream."""
        return self.layer.width

    @property
    def unit(self) -> int:
        """The side in pixels of the square that becomes one token."""
        return self.patch_size * self.merge


def stored_name(name: str) -> str:
    """An mmproj's name for a tensor: `v.blk.3.ln1.weight` for `blk.3.attn_norm.weight`."""
    layer, own_name = split_layer(name)
    if layer is None:
        return name
    part, _, suffix = own_name.partition(".")
    return "v." + in_layer(layer, f"{_RESPELLED.get(part, part)}.{suffix}")


def in_blocks_names(spec: TowerSpec, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """An mmproj's tensors, with those of the layers named as a decoder's are."""
    own = [in_layer(n, name) for n in range(spec.layer_count) for name in tensors_in_layer(spec)]
    renamed = dict(zip(map(stored_name, own), own, strict=True))
    return {renamed.get(name, name): tensor for name, tensor in tensors.items()}


def frame_names(spec: TowerSpec) -> list[str]:
    """The kernels that embed a patch, one for each frame."""
    return [f"{PATCHES}.weight", *(f"{PATCHES}.weight.{n}" for n in range(1, spec.frames))]


def stored_tensors(spec: TowerSpec) -> TensorSpecs:
    """Every tensor of the tower, with the name and shape that it has in an mmproj."""
    kernel = TensorSpec((spec.width, CHANNELS, spec.patch_size, spec.patch_size))
    tensors = tensors_outside_layers(spec) | dict.fromkeys(frame_names(spec), kernel)
    for number in range(spec.layer_count):
        for name, tensor in tensors_in_layer(spec).items():
            tensors[stored_name(in_layer(number, name))] = tensor
    return tensors


def tensors_outside_layers(spec: TowerSpec) -> TensorSpecs:
    """As they are held in memory, where the kernels for patches form one matrix."""
    width, side, vector = spec.width, spec.table_side, TensorSpec((spec.width,))
    table = (side**2, width) if spec.table == "grid" else (2, side, width)
    tensors = {
        f"{PATCHES}.weight": TensorSpec((width, CHANNELS * spec.patch_size**2), is_matrix=True),
        f"{POSITIONS}.weight": TensorSpec(table),
    }
    if spec.biased:
        tensors[f"{PATCHES}.bias"] = vector
    if not spec.pooled:
        tensors |= {f"{FINAL_NORM}.weight": vector, f"{FINAL_NORM}.bias": vector}
    if spec.standardized:
        tensors |= {"v.std_bias": vector, "v.std_scale": vector}

    merged = width if spec.pooled else width * spec.merge**2
    for name in spec.projections:
        rows = spec.output_width if name == spec.projections[-1] else merged
        tensors[f"{name}.weight"] = TensorSpec((rows, merged), is_matrix=True)
        if spec.biased and len(spec.projections) > 1:
            tensors[f"{name}.bias"] = TensorSpec((rows,))
    return tensors


def tensors_in_layer(spec: TowerSpec) -> TensorSpecs:
    """One layer's tensors, under the names that `block` uses. None is optional."""
    tensors = {
        name: tensor._replace(required=True)
        for name, tensor in expected_in_layer(spec.layer).items()
        if tensor.required or (spec.biased and name.endswith(".bias"))
    }
    if spec.clamped:
        for name in [name for name in tensors if tensors[name].is_matrix]:
            # Each matrix clamps its input in its own way, so none is joined to another.
            tensors[name] = tensors[name]._replace(shared_input="")
            tensors |= {name.replace("weight", limit): TensorSpec((1,)) for limit in LIMITS}
    return tensors
