"""Which layers have a sliding window or are recurrent: from config.json to GGUF keys, and back.

A "local" layer attends to a window of recent tokens, and a "global" one to all. Where llama.cpp's
keys cannot say which layers are local, q7x2 adds a key of its own.
"""

from collections.abc import Collection, Sequence
from typing import Any

from q7x2.errors import UnsupportedError
from q7x2.io.settings import REQUIRED, Settings
from q7x2.models.mapping import common, rope
from q7x2.models.spec import ModelSpec

SLIDING, _GLOBAL = "sliding_attention", "full_attention"
WINDOW, PATTERN = "attention.sliding_window", "attention.sliding_window_pattern"
LOCAL_BASE = "rope.freq_base_swa"
OWN_WINDOW = f"q7x2.{WINDOW}"  # one size for all layers, or a list; 0 means no window
IGNORED = {OWN_WINDOW: "has a sliding window that llama.cpp ignores, so longer texts will differ"}
_KEY_HEADS = "attention.head_count_kv"
# `common.KEYS` for the families that get their key heads from `recurrent_keys`.
HYBRID_KEYS = tuple(key for key in common.KEYS if key.gguf != _KEY_HEADS)


def layers_of_type(
    config: Settings, usual: Sequence[bool], *names: str, others: Collection[str] = (_GLOBAL,)
) -> list[bool]:
    """For each layer, whether `layer_types` gives it one of `names`, and not one of the `others`.

    Without that key, it is `usual`.
    """
    if "layer_types" not in config:
        return list(usual)
    kinds = [config.at(number).text("layer_types") for number in range(len(usual))]
    if unknown := sorted(set(kinds) - {*names, *others}):
        raise UnsupportedError(f"{config.origin} has {unknown[0]!r:.60} layers, unlike its family.")
    return [kind in names for kind in kinds]


def all_but_each(period: int, count: int, start: int = 1) -> list[bool]:
    """`count` flags, numbered from `start`, that are true except at the multiples of `period`."""
    return [number % period != 0 for number in range(start, start + count)]


def period_of(flags: list[bool], start: int = 1) -> int | None:
    """The inverse of `all_but_each`, if there is one."""
    period = [*flags, False].index(False, 1 - start) + start
    return period if flags == all_but_each(period, len(flags), start) else None


def one_or_each(values: list[int]) -> int | list[int]:
    """One number if all are equal, and else the list. GGUF takes either."""
    return values[0] if len(set(values)) == 1 else values


def own_keys(config: Settings, is_local: Sequence[bool] = (True,)) -> dict[str, Any]:
    """q7x2's own key for the window, for architectures that llama.cpp runs without one."""
    window = config.count("sliding_window", 0, least=0) if any(is_local) else 0
    if not 0 < window < rope.keys(config, 0)["context_length"]:
        return {}
    return {OWN_WINDOW: one_or_each([window if local else 0 for local in is_local])}


def periodic_keys(config: Settings, count: int, usual: int, start: int = 1) -> dict[str, Any]:
    """The keys for architectures in which llama.cpp makes every `usual`-th layer global.

    It counts the layers from `start`. So with 0, the first is global.
    """
    default = all_but_each(config.count("sliding_window_pattern", usual), count, start)
    is_local = layers_of_type(config, default, SLIDING)
    window = config.count("sliding_window", REQUIRED if any(is_local) else None)
    if is_local == all_but_each(usual, count, start):
        return {WINDOW: window}
    if period := period_of(is_local, start):
        return {WINDOW: window, PATTERN: period}
    return {WINDOW: window, OWN_WINDOW: [window if local else 0 for local in is_local]}


def config(spec: ModelSpec) -> dict[str, Any]:
    """The window and the kind of each layer, for config.json."""
    layer_types = [layer.mixer.layer_type for layer in spec.layers]
    return {"sliding_window": widest(spec), "layer_types": layer_types}


def widest(spec: ModelSpec) -> int | None:
    return max((mixer.window for mixer in spec.attentions if mixer.window), default=None)


def own(gguf: Settings, default: int = 0) -> int | None:
    """The window of the layer that `gguf` is at, by q7x2's own key. None is no window."""
    return gguf.count(OWN_WINDOW, default, least=0) or None


def periodic(gguf: Settings, usual: int, start: int = 1) -> int | None:
    """The window of the layer that `gguf` is at. GGUF's pattern is a period or a list of flags."""
    assert gguf.layer is not None
    if gguf.is_list(PATTERN):
        is_local = gguf.flag(PATTERN)
    else:
        is_local = (gguf.layer + start) % gguf.count(PATTERN, usual) != 0
    window = gguf.count(WINDOW, 0, least=0)
    return own(gguf, window if is_local else 0)


def both_ways(size: int | None) -> int | None:
    """`Attention.window` for an encoder's window, half of which lies to each side of a token."""
    return size and size // 2 + 1


def size_both_ways(spec: ModelSpec) -> int:
    """The inverse of `both_ways`. transformers needs a size even if no layer is local."""
    return 2 * ((widest(spec) or spec.context_length) - 1)


def local_rope_base(config: Settings, usual: float) -> float:
    """RoPE's base in the local layers, for the families that scale only the global ones."""
    local = config.section("rope_parameters").section(SLIDING)
    if rope.kind_of(local) != "default":
        raise UnsupportedError(f"{local.origin} scales RoPE in local layers, which GGUF cannot.")
    return local.number("rope_theta", config.number("rope_local_base_freq", usual))


def recurrent_keys(config: Settings, is_recurrent: list[bool]) -> dict[str, Any]:
    """The key that lists each layer's key heads. A recurrent layer has none."""
    heads = config.count("num_key_value_heads", config.count("num_attention_heads"))
    return {_KEY_HEADS: one_or_each([0 if flag else heads for flag in is_recurrent])}


def is_recurrent(gguf: Settings) -> bool:
    """Whether the layer that `gguf` is at has no attention."""
    return gguf.count(_KEY_HEADS, None, least=0) == 0
