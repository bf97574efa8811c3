"""Where a model's weights can change without changing its function, and the rotations that do so.

A rotation turns a few large weights among many small ones into weights of like size. If a matrix
writes `R @ x` instead of `x`, those that read it must have their rows multiplied by `R` too. A
change is made when its tensor is read. `scales` follow the rotations.
"""

import hashlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import scipy.fft

from q7x2.errors import ArgumentError
from q7x2.io.gguf.rebalanced import KEY
from q7x2.io.names import in_draft_layers, in_layer
from q7x2.io.spellings import is_beside
from q7x2.io.tensor import Sliceable, SliceReader, Tensor, slice_reader
from q7x2.models.mapping.bindings import Bindings
from q7x2.models.spec import Dense, LayerSpec, ModelSpec, Routed
from q7x2.models.vision.spec import TowerSpec
from q7x2.models.weights.tensor_spec import Link, Wiring

# Maps float32 values `[..., channels]` to new ones. For experts, the values are `[n, channels]` or
# `[experts, n, channels]`, and the second argument is the experts' index. Otherwise that is None.
Change = Callable[[np.ndarray, Any], np.ndarray]
SLAB_WEIGHTS = 1 << 22  # that are changed at once when a whole tensor is read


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


def links_in_layer(layer: LayerSpec, number: int) -> list[Link]:
    """The links of one layer, under full names."""
    links = []
    for norm, branch in branches(layer).items():
        has_norm = layer.norms_before_branches and (layer.mixer_norm or norm == layer.ffn_norm)
        if has_norm:  # otherwise the branch reads the stream itself
            links.append(Link(norm, branch.inputs, (1, 1, layer.width)))
        links += branch.links
    return [
        link._replace(
            source=in_layer(number, link.source),
            readers=tuple(in_layer(number, reader) for reader in link.readers),
        )
        for link in links
    ]


def head_link(spec: ModelSpec) -> Link | None:
    """From the final norm to the head, if that matrix has no other use."""
    if spec.tied or spec.encoder or spec.pooling or not spec.has_final_norm:
        return None
    return Link(spec.final_norm, ("output",), (1, 1, spec.width))


def can_rotate_stream(spec: ModelSpec) -> bool:
    """Whether only matrices write to the residual stream, and only RMS norms read it.

    A rotation passes such a norm once its weights are moved into the matrices behind it. It does
    not pass a norm at the end of a branch, and a tied head cannot take the final norm's weights.
    """
    return head_link(spec) is not None and all(
        layer.norm == "rms"
        and layer.mixer_norm
        and not (layer.norms_after or layer.post_norms or layer.side_width)
        and not (layer.streams or layer.ngrams)
        and not (layer.dense and layer.routed)
        and layer.mixer.wiring() is not None
        for layer in spec.layers
    )


def branches(layer: LayerSpec) -> dict[str, Wiring]:
    """The parts of a layer whose wiring is known, by the name of the norm before each."""
    found = {}
    if (mixer := layer.mixer.wiring()) is not None and mixer.inputs:
        found["attn_norm"] = mixer
    if layer.dense:
        found[layer.ffn_norm] = _dense(layer.dense)
    if layer.routed and layer.dense:  # the router then has a norm of its own
        found["pre_ffw_norm_2"] = _experts(layer.routed)
    elif layer.routed:
        found[layer.ffn_norm] = _routed(layer.routed)
    return found


def _dense(spec: Dense, suffix: str = "") -> Wiring:
    gate, up, down = (f"ffn_{part}{suffix}" for part in ("gate", "up", "down"))
    return _feed_forward(spec, (gate, up) if spec.gated and not spec.fused else (up,), down)


def _experts(spec: Routed) -> Wiring:
    experts = _feed_forward(spec, spec.input_projections, "ffn_down_exps")
    if not spec.latent_width:
        return experts
    latent = Link("ffn_latent_down", experts.inputs, (1, 1, spec.latent_width))
    return Wiring((latent.source,), ("ffn_latent_up",), (latent, *experts.links))


def _routed(spec: Routed) -> Wiring:
    inputs, outputs, links = _experts(spec)
    inputs += ("ffn_gate_inp",)
    if spec.shared:
        shared = _dense(spec.shared, "_shexp")
        inputs += shared.inputs + (("ffn_gate_inp_shexp",) if spec.shared_gate else ())
        outputs, links = outputs + shared.outputs, links + shared.links
    return Wiring(inputs, outputs, links)


def _feed_forward(spec: Dense | Routed, inputs: tuple[str, ...], down: str) -> Wiring:
    """`down(activation(gate) * up)` is linear in the rows of `up`, the last of `inputs`."""
    is_clamped = spec.limit or spec.activation == "clamped_silu"
    if is_clamped or not spec.gated:  # those rows then meet a nonlinearity
        return Wiring(inputs, (down,))
    first_row = spec.width if spec.fused else 0
    return Wiring(inputs, (down,), (Link(inputs[-1], (down,), (1, 1, spec.width), first_row),))


def changed(
    tensors: Mapping[str, Tensor], link: Link, at_source: Change, at_readers: Change
) -> dict[str, Tensor]:
    """The tensors at both ends of a link, with its channels changed."""
    heads, _, size = link.shape
    rows = slice(link.first_row, link.first_row + heads * size)
    sources = {
        name: with_outputs(name, tensors[name], at_source, rows)
        for name in tensor_names(link.source, tensors)
    }
    names = (f"{reader}.weight" for reader in link.readers)
    return sources | {name: with_inputs(name, tensors[name], at_readers) for name in names}


def tensor_names(module: str, tensors: Mapping[str, Tensor]) -> Iterator[str]:
    """A norm's or a projection's weight, and its bias if it has one."""
    return (name for name in (f"{module}.weight", f"{module}.bias") if name in tensors)


def with_inputs(name: str, tensor: Tensor, change: Change) -> Tensor:
    """The tensor with `change` applied to each of its rows."""
    if len(tensor.shape) == 1:
        return _whole(tensor, lambda values: change(values, None))
    has_experts = _has_experts(name)
    return _in_slices(tensor, lambda values, index: change(values, index if has_experts else None))


def with_outputs(name: str, tensor: Tensor, change: Change, rows: slice = slice(None)) -> Tensor:
    """The tensor with `change` applied across its `rows`. A norm or a bias counts as one column."""
    columns = 1 if is_vector(name) else tensor.shape[-1]

    def apply(values: np.ndarray, experts: Any = None) -> np.ndarray:
        leading = () if experts is None or isinstance(experts, int | np.integer) else (len(values),)
        channels = values.reshape(*leading, -1, columns)[..., rows, :].mT  # a view of `values`
        channels[...] = change(channels, experts)
        return values

    return _in_slices(tensor, apply) if _has_experts(name) else _whole(tensor, apply)


def is_vector(name: str) -> bool:
    """A bias or a norm, although it may have a row for each group."""
    return name.endswith(".bias") or "_norm" in name


def _has_experts(name: str) -> bool:
    return "_exps." in name


def _whole(tensor: Tensor, apply: Callable[[np.ndarray], np.ndarray]) -> Tensor:
    return Tensor("F32", tensor.shape, lambda: apply(_own_copy(tensor.floats())), tensor.sources)


def _in_slices(tensor: Tensor, apply: Change) -> Tensor:
    """For a change that treats each slice of the first axis alone, so that few need be held."""

    def open_reader() -> SliceReader:
        read = slice_reader(tensor)
        return lambda index: apply(_own_copy(read(index)), index)

    def read_whole() -> np.ndarray:
        values, read = np.empty(tensor.shape, np.float32), open_reader()
        step = max(1, SLAB_WEIGHTS // values[0].size)
        for start in range(0, len(values), step):
            values[start : start + step] = read(slice(start, start + step))
        return values

    return Tensor("F32", tensor.shape, Sliceable(read_whole, open_reader), tensor.sources)


def _own_copy(values: np.ndarray) -> np.ndarray:
    return np.array(values, np.float32, order="C")
