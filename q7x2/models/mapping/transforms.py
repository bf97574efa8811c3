"""The ways in which a Hugging Face tensor differs from its GGUF counterpart, for use in rules."""

import math
from collections.abc import Callable
from dataclasses import replace
from operator import attrgetter

import numpy as np

from q7x2.models.expected import expected_in_layer
from q7x2.models.mapping.family import Rule, Selection, ValueMap
from q7x2.models.spec import Attention, DeltaRule, LayerSpec

# A recurrent state's decay: Hugging Face stores its logarithm, and GGUF the negated rate.
DECAY_RATE = ValueMap(lambda a_log: -np.exp(a_log), lambda rate: np.log(-rate))
_PLUS_ONE = ValueMap(lambda offset: offset + 1, lambda weight: weight - 1)


def plus_one(norms: tuple[Rule, ...]) -> tuple[Rule, ...]:
    """Norms whose weights Hugging Face stores as offsets from one."""
    return tuple(replace(rule, values=_PLUS_ONE) for rule in norms)


def paired_queries(layer: LayerSpec) -> Selection:
    """Reorder each query head for RoPE.

    Hugging Face pairs value `i` of a head with value `i + dim / 2`. The GGUFs of Llama's family put
    the two next to each other.
    """
    assert isinstance(layer.mixer, Attention)
    return _transposed(layer.mixer.heads, 2, layer.mixer.head_dim // 2, 1)


def paired_keys(layer: LayerSpec) -> Selection:
    assert isinstance(layer.mixer, Attention)
    return _transposed(layer.mixer.kv_heads, 2, layer.mixer.head_dim // 2, 1)


def _transposed(*shape: int) -> Selection:
    """The rows as an array `[a, b, c, d]`, with `b` and `c` swapped."""
    rows = np.arange(math.prod(shape))
    return Selection(rows.reshape(shape).swapaxes(1, 2).ravel(), len(rows))


def half(index: int, part: str = "routed") -> Callable[[LayerSpec], Selection]:
    """The first half of the rows (0, the gate) or the second (1, the up projection).

    `part` is the feed-forward's attribute in a `LayerSpec`, such as `routed.shared`.
    """

    def select(layer: LayerSpec) -> Selection:
        width = attrgetter(part)(layer).width
        return Selection(index * width + np.arange(width), 2 * width)

    return select


def part_of(names: tuple[str, ...], name: str) -> Callable[[LayerSpec], Selection]:
    """The rows of one of a layer's matrices `names`, where those lie one below the other."""

    def select(layer: LayerSpec) -> Selection:
        tensors = expected_in_layer(layer)
        ends = np.cumsum([0, *(tensors[f"{each}.weight"].shape[0] for each in names)]).tolist()
        return Selection(np.arange(*ends[names.index(name) :][:2]), ends[-1])

    return select


def expert_alternate(first: int) -> Callable[[LayerSpec], Selection]:
    """The gate (0) or the up projection (1) of a matrix whose rows alternate between them."""

    def select(layer: LayerSpec) -> Selection:
        assert layer.routed is not None
        total = 2 * layer.routed.width
        return Selection(np.arange(first, total, 2), total)

    return select


def grouped_qkv(layer: LayerSpec) -> Selection:
    """All queries, then all keys, then all values, from Qwen3-Next's input projection.

    That matrix has a group of rows for each key head: its query, its key, its values and its gates.
    """
    *parts, gates = _grouped(_delta_rule(layer))
    rows = np.concatenate(parts, axis=None)
    return Selection(rows, rows.size + gates.size)


def grouped_gate(layer: LayerSpec) -> Selection:
    """The gates from the same matrix as `grouped_qkv`."""
    spec = _delta_rule(layer)
    gates = _grouped(spec)[-1].ravel()
    return Selection(gates, spec.channels + gates.size)


def _grouped(spec: DeltaRule) -> list[np.ndarray]:
    """The row numbers of the queries, keys, values and gates, each `[key_heads, rows]`."""
    dim, values = spec.head_dim, spec.value_heads // spec.key_heads * spec.head_dim
    rows = np.arange(spec.key_heads * 2 * (dim + values)).reshape(spec.key_heads, -1)
    return np.split(rows, [dim, 2 * dim, 2 * dim + values], axis=1)


def tiled_heads(layer: LayerSpec, entries: int = 1) -> Selection:
    """Reorder Qwen3.5's value heads, in a tensor that has this many entries for each.

    In Hugging Face they belong to the key heads 0, 0, 1, 1, and in GGUF to 0, 1, 0, 1.
    """
    spec = _delta_rule(layer)
    return _transposed(1, spec.key_heads, spec.value_heads // spec.key_heads, entries)


def tiled_values(layer: LayerSpec) -> Selection:
    return tiled_heads(layer, _delta_rule(layer).head_dim)


def tiled_channels(layer: LayerSpec) -> Selection:
    """Queries and keys as they are, and then tiled values."""
    values, channels = tiled_values(layer), _delta_rule(layer).channels
    start = channels - values.total
    return Selection(np.concatenate([np.arange(start), start + values.index]), channels)


def _delta_rule(layer: LayerSpec) -> DeltaRule:
    assert isinstance(layer.mixer, DeltaRule)
    return layer.mixer
