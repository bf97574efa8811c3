"""Gemma 2: Gemma 3 with soft-capped scores, one RoPE for all layers, and no Q/K norms."""

from functools import partial
from typing import Any

from q7x2.io.settings import Settings
from q7x2.models.families import gemma3
from q7x2.models.mapping import common, transforms, windows
from q7x2.models.mapping.family import Config, Family, Has
from q7x2.models.spec import Attention, ModelSpec

_PERIOD = 2
_UNCAPPED = "q7x2.softcapping.absent"
# These have the same names in config.json and in GGUF, and the same defaults.
_SCORE_CAP, _LOGIT_CAP = "attn_logit_softcapping", "final_logit_softcapping"
_CAPS = {_SCORE_CAP: 50.0, _LOGIT_CAP: 30.0}
_DEFAULTS = {"vocab_size": 256000, "max_position_embeddings": 8192, "rope_theta": 1e4}


def _derived_keys(config: Settings) -> dict[str, Any]:
    caps = {key: config.number(key, 0.0, positive=False) for key in _CAPS}
    keys = common.derived_keys(config, gemma3.GELUS) | caps
    keys |= windows.periodic_keys(config, common.layer_count(config), _PERIOD)
    keys[_UNCAPPED] = None if all(caps.values()) else True
    return gemma3.with_scale(keys, config, "gemma2")


def _attention(gguf: Settings, has: Has) -> Attention:
    softcap = gguf.number(_SCORE_CAP, positive=False) or None
    return common.attention(gguf, has, window=windows.periodic(gguf, _PERIOD), softcap=softcap)


def _spec(gguf: Settings, has: Has) -> ModelSpec:
    """The first files lack some keys, for which llama.cpp has the published values."""
    usual = _CAPS | {windows.WINDOW: gemma3.DEFAULTS["sliding_window"]}
    gguf = gguf.over({gguf.full_name(key): value for key, value in usual.items()})
    return gemma3.model(gguf, has, partial(gemma3.layer, mixer_of=_attention))


def _config(spec: ModelSpec, config: Config) -> Config:
    config |= gemma3.shared_config(spec) | gemma3.scale_config(spec)
    del config["rope_local_base_freq"]
    return config | {_SCORE_CAP: spec.attentions[0].softcap} | common.named("gemma2", "Gemma2")


GEMMA2 = Family(
    "gemma2",
    model_types={"gemma2": gemma3.DEFAULTS | _DEFAULTS | _CAPS},
    keys=common.KEYS,
    derived_keys=_derived_keys,
    generated=common.generated,
    promised=common.promised,
    rules=common.MATRICES + transforms.plus_one(gemma3.NORMS),
    misread=gemma3.MISREAD | {_UNCAPPED: "lacks a soft cap, and llama.cpp always applies both"},
    spec=_spec,
    config=_config,
)
