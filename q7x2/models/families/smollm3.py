"""SmolLM3: Llama without RoPE in every fourth layer."""

from dataclasses import replace
from typing import Any

import numpy as np

from q7x2.io.settings import Settings
from q7x2.models.families.llama import PAIRED_RULES
from q7x2.models.mapping import common, windows
from q7x2.models.mapping.family import Config, Family, Has
from q7x2.models.spec import LayerSpec, ModelSpec

_PERIOD = 4  # fixed in llama.cpp
_HAS_ROPE = "q7x2.rope.layers"  # a flag for each layer
_DEFAULTS = common.DEFAULTS | {
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 11008,
    "num_hidden_layers": 36,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "max_position_embeddings": 32768,
    "rope_theta": 2e6,
    "tie_word_embeddings": True,
}


def _derived_keys(config: Settings) -> dict[str, Any]:
    count = common.layer_count(config)
    usual = windows.all_but_each(config.count("no_rope_layer_interval", _PERIOD), count)
    # Despite its name, this list has a one for each layer that has RoPE.
    has_rope = [bool(config.at(n).count("no_rope_layers", usual[n], least=0)) for n in range(count)]
    slides = config.flag("use_sliding_window", False)
    is_local = [slides and not flag for flag in has_rope]
    is_local = windows.layers_of_type(config, is_local, windows.SLIDING)
    keys = common.derived_keys(config) | windows.own_keys(config, is_local)
    is_usual = has_rope == windows.all_but_each(_PERIOD, count)
    return keys | {_HAS_ROPE: None if is_usual else np.array(has_rope)}


def _layer(gguf: Settings, has: Has) -> LayerSpec:
    assert gguf.layer is not None
    mixer = common.attention(gguf, has, adjacent=True, window=windows.own(gguf))
    has_rope = gguf.flag(_HAS_ROPE, (gguf.layer + 1) % _PERIOD != 0)
    return common.layer(gguf, has, mixer if has_rope else replace(mixer, rope=None))


def _config(spec: ModelSpec, config: Config) -> Config:
    own = {
        "no_rope_layers": [int(mixer.rope is not None) for mixer in spec.attentions],
        "use_sliding_window": bool(windows.widest(spec)),
    }
    return config | own | windows.config(spec) | common.named("smollm3", "SmolLM3")


SMOLLM3 = Family(
    "smollm3",
    model_types={"smollm3": _DEFAULTS},
    keys=common.KEYS,
    derived_keys=_derived_keys,
    generated=common.generated,
    promised=common.promised_with_mlp,
    rules=(*PAIRED_RULES, *common.RULES),
    misread=windows.IGNORED | {_HAS_ROPE: "leaves RoPE out of other layers than llama.cpp does"},
    spec=lambda gguf, has: common.model(gguf, has, _layer),
    config=_config,
)
