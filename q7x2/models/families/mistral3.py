"""Ministral 3: Llama's layers, with YaRN and attention temperature.

Mistral Small 3 has the same multimodal wrapper around a `mistral` text model, which `llama` reads.
"""

from dataclasses import replace
from typing import Any

from q7x2.io.settings import Settings
from q7x2.models.families.llama import PAIRED_RULES
from q7x2.models.mapping import common, rope, windows
from q7x2.models.mapping.family import Config, Family, Has
from q7x2.models.spec import LayerSpec, ModelSpec, Sharpening

_STRENGTH, _PERIOD = "attention.temperature_scale", "rope.scaling.original_context_length"
_DEFAULTS = common.DEFAULTS | {
    "vocab_size": 131072,
    "intermediate_size": 14336,
    "num_hidden_layers": 34,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 262144,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e6,
    "rope_parameters": {
        "rope_type": "yarn",
        "factor": 16.0,
        "original_max_position_embeddings": 16384,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
        "llama_4_scaling_beta": 0.1,
    },
}


def _derived_keys(config: Settings) -> dict[str, Any]:
    keys, given = common.derived_keys(config) | windows.own_keys(config), rope.parameters(config)
    if strength := given.number("llama_4_scaling_beta", 0, positive=False):
        keys |= {_STRENGTH: strength, _PERIOD: given.count(rope.ORIGINAL)}
    if rope.kind_of(given) == "yarn" and (damping := rope.all_dims_scale(given)):
        # llama.cpp divides YaRN's usual magnitude by the one for this scale.
        factor = keys["rope.scaling.factor"]
        implied = rope.yarn_magnitude(factor) / rope.yarn_magnitude(factor, damping)
        keys |= {rope.LOG_MULTIPLIER: damping} | rope.magnitude_key(given, factor, implied)
    return keys


def _layer(gguf: Settings, has: Has) -> LayerSpec:
    strength = gguf.number(_STRENGTH, 0, positive=False)
    period = gguf.count(_PERIOD, gguf.count("context_length"))
    sharpening = Sharpening(strength, period) if strength else None
    mixer = common.attention(
        gguf, has, adjacent=True, window=windows.own(gguf), sharpening=sharpening
    )
    if (turns := mixer.rope) and turns.yarn:
        damping = gguf.number(rope.LOG_MULTIPLIER, 0, positive=False)
        magnitude = turns.magnitude / rope.yarn_magnitude(turns.factor, damping)
        mixer = replace(mixer, rope=replace(turns, magnitude=magnitude))
    return common.layer(gguf, has, mixer)


def _config(spec: ModelSpec, config: Config) -> Config:
    """Ministral 3 is newer than `rope_scaling`, and its defaults would fill in for a null there."""
    sharpening = spec.attentions[0].sharpening or Sharpening(0.0, spec.context_length)
    others = dict(config)
    parameters = (
        {"rope_type": "default", "rope_theta": others.pop("rope_theta")}
        | {"llama_4_scaling_beta": sharpening.strength, rope.ORIGINAL: sharpening.period}
        | (others.pop("rope_scaling") or {})
    )
    own = {"rope_parameters": parameters, "sliding_window": windows.widest(spec)}
    return others | own | common.named("ministral3", "Ministral3")


MISTRAL3 = Family(
    "mistral3",
    model_types={"ministral3": _DEFAULTS},
    keys=common.KEYS,
    derived_keys=_derived_keys,
    generated=common.generated,
    rules=(*PAIRED_RULES, *common.RULES),
    misread=windows.IGNORED,
    biases=common.ATTENTION + common.FEED_FORWARD,
    spec=lambda gguf, has: common.model(gguf, has, _layer),
    config=_config,
)
