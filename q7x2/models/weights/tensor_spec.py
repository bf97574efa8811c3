"""What a model expects of its tensors: their shapes, and how they feed one another."""

from collections.abc import Mapping
from typing import NamedTuple


class TensorSpec(NamedTuple):
    shape: tuple[int, ...]
    is_matrix: bool = False  # matrices stay packed, and every other tensor is held in float32
    required: bool = True
    # A label for a layer's matrices that have the same input. Those of one format are fused.
    shared_input: str = ""


TensorSpecs = dict[str, TensorSpec]  # by GGUF name


def projection(name: str, *shape: int, shared_input: str = "") -> TensorSpecs:
    """A matrix `[N, K]` or `[experts, N, K]`, an optional bias, and an optional multiplier."""
    return {
        f"{name}.weight": TensorSpec(shape, is_matrix=True, shared_input=shared_input),
        f"{name}.bias": TensorSpec(shape[:-1], required=False),
        f"{name}.scale": TensorSpec(shape[:-2] or (1,), required=False),
    }


def projections(rows: Mapping[str, int], width: int, shared_input: str = "mixer") -> TensorSpecs:
    """Projections of one input, given the rows of each."""
    tensors = TensorSpecs()
    for name, count in rows.items():
        tensors |= projection(name, count, width, shared_input=shared_input)
    return tensors


def norm(name: str, width: int, kind: str = "rms") -> TensorSpecs:
    """The weight of a norm and, if its kind is `layer`, an optional bias."""
    bias = {f"{name}.bias": TensorSpec((width,), required=False)} if kind == "layer" else {}
    return {f"{name}.weight": TensorSpec((width,))} | bias


class Link(NamedTuple):
    """Channels that go from one module to some matrices, with only linear steps between.

    So the source may multiply a channel by any number, if the readers divide it out again. Names
    have no suffix: `attn_v` stands for `attn_v.weight`, and for `attn_v.bias` if there is one.

    Attributes:
        source: A norm or a projection.
        readers: The matrices that take the channels as their input.
        shape: The readers' columns as (heads, copies, channels of a head). The source gives each
            head once, and the readers get that many copies of it, side by side.
        first_row: Where the channels start among the source's outputs.
        can_rotate: A head's channels are all treated alike on the way, so they may be mixed too.
    """

    source: str
    readers: tuple[str, ...]
    shape: tuple[int, int, int]
    first_row: int = 0
    can_rotate: bool = False


class Wiring(NamedTuple):
    """A mixer or a feed-forward, as rebalancing sees it."""

    inputs: tuple[str, ...]  # every matrix that reads its input, which nothing else in it may read
    outputs: tuple[str, ...]  # the matrices whose results add up to its output
    links: tuple[Link, ...] = ()
