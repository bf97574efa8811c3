"""RoPE's settings: from config.json to GGUF keys and tensors, from those to a spec, and back.

GGUF stores some kinds of scaling as a tensor of "divisors", one for each rotated pair of values.
The pair's frequency is divided by it.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from q7x2.errors import UnsupportedError
from q7x2.io.settings import MAX_COUNT, Settings
from q7x2.models.mapping.family import Has
from q7x2.models.spec import Rope, Yarn

ORIGINAL = "original_max_position_embeddings"
LOG_MULTIPLIER = "rope.scaling.yarn_log_multiplier"  # its meaning depends on the architecture
MAGNITUDE, ROUND_RANGE = "rope.scaling.attn_factor", "q7x2.rope.yarn_round_range"
BETA_FAST, BETA_SLOW = "rope.scaling.yarn_beta_fast", "rope.scaling.yarn_beta_slow"
_FLAT_KEYS = ("rope_theta", "partial_rotary_factor")
_UNSCALED = ("default", "dynamic")  # dynamic scaling acts only past the context, where q7x2 stops
_STOPPED = 1e30  # the divisor of a pair that is not rotated: it makes the frequency all but zero
_DEFAULT_BASE = 10000.0
_LLAMA3_FREQUENCY_FACTORS = (1.0, 4.0)  # low and high, as Llama 3.1 has them


def parameters(config: Settings) -> Settings:
    """RoPE's settings as one section, from `rope_parameters` or the older `rope_scaling`.

    Where layers differ, these are the settings of the layers without a sliding window.
    """
    newer, older = config.section("rope_parameters"), config.section("rope_scaling")
    if "full_attention" in newer:
        newer = newer.section("full_attention")
    section = older if older.values else newer
    flat = {key: part.values[key] for part in (config, newer) for key in _FLAT_KEYS if key in part}
    given = {key: value for key, value in section.values.items() if value is not None}
    outer = {ORIGINAL: config.values[ORIGINAL]} if ORIGINAL in config else {}
    return Settings(flat | given | outer, section.origin)


def kind_of(rope: Settings) -> str:
    """The kind of scaling. Early Phi-3 configs call LongRoPE `su` or `yarn`."""
    kind = rope.text("rope_type", rope.text("type", "default"))
    return "longrope" if kind in ("su", "yarn") and "long_factor" in rope else kind


def keys(config: Settings, dims: int) -> dict[str, Any]:
    """The GGUF keys for rotating `dims` values of each head, and for the context that allows."""
    rope, context = parameters(config), config.count("max_position_embeddings")
    original, kind = rope.count(ORIGINAL, context), kind_of(rope)
    found: dict[str, Any] = {
        "context_length": context,
        "rope.freq_base": rope.number("rope_theta", _DEFAULT_BASE),
        "rope.dimension_count": dims,
    }
    if kind == "linear":
        found |= {"rope.scaling.type": kind, "rope.scaling.factor": rope.number("factor")}
    elif kind == "yarn":
        found |= _yarn_keys(rope, rope.number("factor", context / original), original)
    elif kind == "longrope":
        stretch = max(rope.number("factor", context / original), 1)
        usual = math.sqrt(1 + math.log(stretch) / math.log(max(original, 2)))
        found["rope.scaling.original_context_length"] = original
        found[MAGNITUDE] = rope.number("attention_factor", usual)
    elif kind not in (*_UNSCALED, "llama3", "proportional"):
        raise UnsupportedError(f"{rope.origin} asks for {kind!r} RoPE scaling, which q7x2 lacks.")
    return found | {"context_length": context_length(Settings(found, config.origin))}


def context_length(gguf: Settings) -> int:
    """The stated context, or YaRN's if that was left near the original one, as Qwen advises."""
    stated = gguf.count("context_length")
    if gguf.text("rope.scaling.type", "") != "yarn":
        return stated
    original = gguf.count("rope.scaling.original_context_length", stated)
    stretched = min(original * gguf.number("rope.scaling.factor", 1, positive=False), MAX_COUNT - 1)
    return max(stated, int(stretched)) if original <= stated < 2 * original else stated


def _yarn_keys(rope: Settings, factor: float, original: int) -> dict[str, Any]:
    fast, slow = rope.number("beta_fast", Yarn.beta_fast), rope.number("beta_slow", Yarn.beta_slow)
    return {
        "rope.scaling.type": "yarn",
        "rope.scaling.factor": factor,
        "rope.scaling.original_context_length": original,
        **magnitude_key(rope, factor, yarn_magnitude(factor)),
        BETA_FAST: None if fast == Yarn.beta_fast else fast,
        BETA_SLOW: None if slow == Yarn.beta_slow else slow,
        ROUND_RANGE: None if rope.flag("truncate", True) else False,
    }


def yarn_magnitude(factor: float, scale: float = 1.0) -> float:
    """YaRN's multiplier for the rotated values."""
    return 1 + 0.1 * scale * math.log(max(factor, 1))


def all_dims_scale(rope: Settings) -> float:
    """The `scale` of the part of YaRN's magnitude that is not left to the rotated values, or 0."""
    return rope.number("mscale_all_dim", 0, positive=False)


def magnitude(rope: Settings, factor: float) -> float:
    """What config.json's YaRN settings multiply the rotated values by."""
    found = yarn_magnitude(factor)
    if (scale := rope.number("mscale", 0, positive=False)) and all_dims_scale(rope):
        found = yarn_magnitude(factor, scale) / yarn_magnitude(factor, all_dims_scale(rope))
    return rope.number("attention_factor", found)


def magnitude_key(rope: Settings, factor: float, implied: float) -> dict[str, Any]:
    """The GGUF key that gives `magnitude`, where the other keys alone would give `implied`."""
    ratio = magnitude(rope, factor) / implied
    return {MAGNITUDE: None if math.isclose(ratio, 1, rel_tol=1e-6) else ratio}


def tensors(config: Settings, dims: int) -> dict[str, np.ndarray]:
    """The tensors of divisors, for the kinds of scaling that GGUF stores so."""
    rope = parameters(config)
    if (kind := kind_of(rope)) == "longrope":
        return {
            f"rope_factors_{length}.weight": _factors(rope, f"{length}_factor")
            for length in ("long", "short")
        }
    if kind == "proportional":
        moves = np.arange(dims // 2) < int(dims * rope.number("partial_rotary_factor", 1.0) / 2)
        return {"rope_freqs.weight": np.where(moves, rope.number("factor", 1.0), _STOPPED)}
    if kind != "llama3":
        return {}
    # Llama 3 leaves the pairs that turn often within the original context as they are, slows those
    # that turn seldom by `factor`, and blends the two in between.
    base = rope.number("rope_theta", _DEFAULT_BASE)
    wavelengths = math.tau * base ** (np.arange(0, dims, 2) / dims)
    turns = rope.count(ORIGINAL, config.count("max_position_embeddings")) / wavelengths
    low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    kept = np.clip((turns - low) / ((high - low) or 1e-9), 0, 1)
    return {"rope_freqs.weight": 1 / ((1 - kept) / rope.number("factor") + kept)}


def _factors(rope: Settings, key: str) -> np.ndarray:
    return np.array([rope.at(index).number(key) for index in range(len(rope.items(key)))])


def spec(gguf: Settings, has: Has, head_dim: int, *, adjacent: bool = False) -> Rope:
    """A layer's `Rope`, from GGUF keys."""
    dims = gguf.count("rope.dimension_count", head_dim)
    if dims % 2 or dims > head_dim:
        raise gguf.error(f"rotates {dims} values of heads that are {head_dim} wide")
    kind = gguf.text("rope.scaling.type", "linear")
    if kind not in ("none", "linear", "yarn", "longrope"):
        raise UnsupportedError(f"{gguf.origin} asks for {kind!r} RoPE scaling, which q7x2 lacks.")
    legacy = gguf.number("rope.scale_linear", 1.0, positive=False)
    factor = 1.0 if kind == "none" else gguf.number("rope.scaling.factor", legacy, positive=False)
    rope = Rope(
        dims,
        gguf.number("rope.freq_base", _DEFAULT_BASE),
        adjacent,
        factor or 1.0,
        gguf.number(MAGNITUDE, 1.0),
    )
    original = gguf.count("rope.scaling.original_context_length", gguf.count("context_length"))
    if kind == "yarn":
        if rope.base <= 1:
            raise gguf.error(f"has a RoPE base of {rope.base}, and YaRN needs more than 1")
        fast, slow = gguf.number(BETA_FAST, Yarn.beta_fast), gguf.number(BETA_SLOW, Yarn.beta_slow)
        yarn = Yarn(
            original,
            gguf.number("q7x2.rope.yarn_beta_fast", fast),  # as earlier releases wrote them
            gguf.number("q7x2.rope.yarn_beta_slow", slow),
            gguf.flag(ROUND_RANGE, True),
        )
        rope = replace(rope, yarn=yarn, magnitude=rope.magnitude * yarn_magnitude(rope.factor))
    if has("rope_freqs.weight"):
        return replace(rope, divisors="rope_freqs.weight")
    if has("rope_factors_long.weight"):
        short, long = "rope_factors_short.weight", "rope_factors_long.weight"
        return replace(rope, divisors=short, long_divisors=long, long_after=original)
    return rope


def config(rope: Rope, head_dim: int, divisors: Mapping[str, np.ndarray]) -> dict[str, Any]:
    """The keys for config.json, in the spelling that old and new transformers both read."""
    found: dict[str, Any] = {"rope_theta": rope.base, "rope_scaling": _scaling(rope, divisors)}
    if rope.dims != head_dim:
        found["partial_rotary_factor"] = rope.dims / head_dim
    if rope.long_divisors is not None:
        found[ORIGINAL] = rope.long_after
    return found


def _scaling(rope: Rope, divisors: Mapping[str, np.ndarray]) -> dict[str, Any] | None:
    if rope.yarn is not None:
        return {
            "rope_type": "yarn",
            "factor": rope.factor,
            ORIGINAL: rope.yarn.original_context,
            "attention_factor": rope.magnitude,
            "beta_fast": rope.yarn.beta_fast,
            "beta_slow": rope.yarn.beta_slow,
            "truncate": rope.yarn.round_range,
        }
    values = np.ones(1) if rope.divisors is None else divisors[rope.divisors].astype(np.float64)
    if rope.long_divisors is not None:
        return {
            "rope_type": "longrope",
            "short_factor": values.tolist(),
            "long_factor": divisors[rope.long_divisors].tolist(),
            "attention_factor": rope.magnitude,
        }
    if (values == 1).all():
        return None if rope.factor == 1 else {"rope_type": "linear", "factor": rope.factor}
    if (moves := values < _STOPPED / 2).all():
        return _llama3_scaling(rope, values)
    return {"rope_type": "proportional", "factor": values[0], "partial_rotary_factor": moves.mean()}


def _llama3_scaling(rope: Rope, divisors: np.ndarray) -> dict[str, Any]:
    """Recover Llama 3's settings from its divisors.

    The original context length is solved from the last pair that is not slowed by the full factor.
    """
    low, high = _LLAMA3_FREQUENCY_FACTORS
    factor = divisors.max()
    pair = max(int(divisors.argmax()) - 1, 0)
    kept = (factor / divisors[pair] - 1) / (factor - 1) if factor > 1 else 0
    wavelength = math.tau * rope.base ** (2 * pair / rope.dims)
    return {
        "rope_type": "llama3",
        "factor": factor,
        "low_freq_factor": low,
        "high_freq_factor": high,
        ORIGINAL: round((low + kept * (high - low)) * wavelength),
    }
