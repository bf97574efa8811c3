"""Granite 4: Granite with Mamba-2 in place of most attention, dense or routed."""

from dataclasses import replace
from typing import Any

import numpy as np

from q7x2.io.settings import Settings
from q7x2.models.families import granite
from q7x2.models.mapping import common, mamba2, windows
from q7x2.models.mapping.common import layer_rule
from q7x2.models.mapping.family import Config, Has
from q7x2.models.mapping.transforms import half
from q7x2.models.spec import LayerSpec, Mamba2, ModelSpec

# These mark the models that llama.cpp cannot run.
_EXPAND, _NO_ATTENTION, _NO_ROPE = "q7x2.ssm.expand", "q7x2.attention.absent", "q7x2.rope.absent"
# The names in `layer_types`: those of the published checkpoints, and transformers' newer ones.
_MAMBA, _ATTENTION = ("mamba", "linear_attention"), ("attention", "full_attention")

_DEFAULTS = granite.MOE_DEFAULTS | {
    "shared_intermediate_size": 1024,
    "mamba_n_heads": 128,
    "mamba_n_groups": 1,
    "mamba_d_state": 256,
    "mamba_d_conv": 4,
    "mamba_expand": 2,
}


def _is_mamba(config: Settings) -> list[bool]:
    usual = [True] * common.layer_count(config)
    return windows.layers_of_type(config, usual, *_MAMBA, others=_ATTENTION)


def _expert_count(config: Settings) -> int:
    return config.count("num_local_experts", 0, least=0)


def _has_rope(config: Settings) -> bool:
    return config.text("position_embedding_type", "nope") == "rope"


def _architecture(config: Settings) -> str:
    """Some checkpoints have attention in every layer. llama.cpp needs those as plain Granite."""
    if any(_is_mamba(config)):
        return "granitehybrid"
    return "granitemoe" if _expert_count(config) else "granite"


def _keys(config: Settings) -> dict[str, Any]:
    keys = common.derived_keys(config) | windows.recurrent_keys(config, _is_mamba(config))
    keys[granite.HAS_ROPE] = _has_rope(config)
    # Every layer has the shared feed-forward. Without experts, it is the only one.
    shared = config.count("shared_intermediate_size", least=0)
    if experts := _expert_count(config):
        keys["expert_count"] = experts
        keys["expert_used_count"] = config.count("num_experts_per_tok")
        keys["expert_shared_feed_forward_length"] = shared
    else:
        keys["feed_forward_length"] = shared
    if _architecture(config) == "granitemoe" and not _has_rope(config):
        keys[_NO_ROPE] = True
    return keys | _mamba_keys(config) if any(_is_mamba(config)) else keys


def _mamba_keys(config: Settings) -> dict[str, Any]:
    expand = config.count("mamba_expand")
    sizes = ("mamba_n_heads", "mamba_n_groups", "mamba_d_state", "mamba_d_conv")
    return mamba2.keys(config, expand * config.count("hidden_size"), *map(config.count, sizes)) | {
        _EXPAND: None if expand == 2 else expand,
        _NO_ATTENTION: True if all(_is_mamba(config)) else None,
    }


def _generated(config: Settings) -> dict[str, np.ndarray]:
    tensors = common.generated(config) if _has_rope(config) else {}
    if any(_is_mamba(config)) and not config.flag("mamba_conv_bias", True):
        tensors |= mamba2.zero_biases(config, _mamba_keys(config), _is_mamba(config))
    return tensors


def _promised(config: Settings) -> list[str]:
    return common.promised(config) + common.biases(config, "mamba_proj_bias", "ssm_in", "ssm_out")


def _layer(gguf: Settings, has: Has) -> LayerSpec:
    return granite.layer(gguf, has, mamba2.spec(gguf) if windows.is_recurrent(gguf) else None)


def _spec(gguf: Settings, has: Has) -> ModelSpec:
    return granite.model(gguf.over({gguf.full_name("logit_scale"): 1.0}), has, _layer)


def _config(spec: ModelSpec, config: Config) -> Config:
    dense, routed = spec.layers[0].dense, spec.layers[0].routed
    shared = routed.shared if routed else dense
    mixers = [layer.mixer for layer in spec.layers]
    own: Config = {
        "layer_types": [(_MAMBA if isinstance(m, Mamba2) else _ATTENTION)[0] for m in mixers],
        "position_embedding_type": "rope" if spec.ropes else "nope",
        "num_local_experts": routed.experts if routed else 0,
        "num_experts_per_tok": routed.chosen if routed else 0,
        "shared_intermediate_size": shared.width if shared else 0,
    }
    if mamba := next((mixer for mixer in mixers if isinstance(mixer, Mamba2)), None):
        own |= {
            "mamba_n_heads": mamba.heads,
            "mamba_d_head": mamba.head_dim,
            "mamba_d_state": mamba.state_size,
            "mamba_n_groups": mamba.groups,
            "mamba_d_conv": mamba.conv_kernel,
            "mamba_expand": mamba.inner_width // spec.width,
        }
    else:  # transformers checks that these heads divide the width, even if no layer has them
        own["mamba_n_heads"] = 1
    return config | own | common.named("granitemoehybrid", "GraniteMoeHybrid")


GRANITE_HYBRID = replace(
    granite.GRANITE,
    architecture="granitehybrid",
    architecture_for=_architecture,
    model_types={"granitemoehybrid": _DEFAULTS},
    aliases={"layers_block_type": "layer_types"},
    keys=windows.HYBRID_KEYS + granite.MULTIPLIERS,
    derived_keys=_keys,
    generated=_generated,
    promised=_promised,
    misread={
        _EXPAND: "has a mamba_expand other than 2, at which llama.cpp aborts",
        _NO_ATTENTION: "has no attention layer, at which llama.cpp aborts",
        _NO_ROPE: "has experts but neither Mamba nor RoPE, and llama.cpp would apply RoPE to it",
    },
    rules=(
        layer_rule("ffn_gate.*", "shared_mlp.input_linear.*", rows=half(0, "dense")),
        layer_rule("ffn_up.*", "shared_mlp.input_linear.*", rows=half(1, "dense")),
        layer_rule("ffn_down.*", "shared_mlp.output_linear.*"),
        *granite.GRANITE_MOE.rules,
        *mamba2.rules("mamba"),
    ),
    biases=(*granite.GRANITE.biases, *mamba2.BIASES),
    spec=_spec,
    config=_config,
)
