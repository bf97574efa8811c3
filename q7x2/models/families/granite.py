"""Granite, dense and routed: Llama with four multipliers."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from q7x2.io.settings import Settings
from q7x2.models.families.llama import PAIRED_RULES
from q7x2.models.mapping import common
from q7x2.models.mapping.common import layer_rule
from q7x2.models.mapping.family import Config, Family, Has, Key
from q7x2.models.mapping.transforms import half
from q7x2.models.spec import LayerSpec, MixerSpec, ModelSpec

HAS_ROPE = "rope.scaling.finetuned"  # in Granite, llama.cpp uses this key to turn RoPE off
MULTIPLIERS = (
    Key("attention.scale", "attention_multiplier", float),
    Key("embedding_scale", "embedding_multiplier", float),
    Key("residual_scale", "residual_multiplier", float),
    Key("logit_scale", "logits_scaling", float),
)
_DEFAULTS = (
    common.DEFAULTS
    | {key.config: 1.0 for key in MULTIPLIERS}
    | {"intermediate_size": 11008, "max_position_embeddings": 2048}
)
MOE_DEFAULTS = _DEFAULTS | {"num_local_experts": 8, "num_experts_per_tok": 2}


def _routed_keys(config: Settings) -> dict[str, Any]:
    shared = config.count("shared_intermediate_size", 0, least=0)
    return common.derived_keys(config) | {"expert_shared_feed_forward_length": shared or None}


def layer(gguf: Settings, has: Has, mixer: MixerSpec | None = None) -> LayerSpec:
    """A layer around `mixer`, or else around Granite's attention."""
    if mixer is None:
        scale = gguf.number("attention.scale", None, positive=False)
        mixer = common.attention(gguf, has, adjacent=True, scale=scale or None)
        if not gguf.flag(HAS_ROPE, True):
            mixer = replace(mixer, rope=None)
    residual_scale = gguf.number("residual_scale", 1.0, positive=False) or 1.0
    return common.layer(gguf, has, mixer, residual_scale=residual_scale)


def model(
    gguf: Settings, has: Has, layer_spec: Callable[[Settings, Has], LayerSpec] = layer
) -> ModelSpec:
    scale = gguf.number("embedding_scale", 1.0, positive=False) or 1.0
    return common.model(
        gguf, has, layer_spec, embedding_scale=scale, logit_divisor=gguf.number("logit_scale")
    )


def _config(spec: ModelSpec, config: Config) -> Config:
    if (routed := spec.layers[0].routed) is None:
        return config | common.named("granite", "Granite")
    if routed.shared is None:
        return config | common.named("granitemoe", "GraniteMoe")
    shared = {"shared_intermediate_size": routed.shared.width}
    return config | shared | common.named("granitemoeshared", "GraniteMoeShared")


GRANITE = Family(
    "granite",
    model_types={"granite": _DEFAULTS},
    keys=common.KEYS + MULTIPLIERS,
    derived_keys=common.derived_keys,
    generated=common.generated,
    promised=common.promised_with_mlp,
    rules=PAIRED_RULES + common.RULES,
    biases=common.ATTENTION + common.FEED_FORWARD,
    spec=model,
    config=_config,
)

_MOE, _SHARED = "block_sparse_moe", "shared_mlp"
GRANITE_MOE = replace(
    GRANITE,
    architecture="granitemoe",
    model_types={"granitemoe": MOE_DEFAULTS, "granitemoeshared": MOE_DEFAULTS},
    keys=GRANITE.keys + common.EXPERT_KEYS,
    derived_keys=_routed_keys,
    rules=(
        *GRANITE.rules,
        layer_rule("ffn_gate_inp.*", f"{_MOE}.router.layer.*"),
        *common.stacked_experts(f"{_MOE}.input_linear.weight", f"{_MOE}.output_linear.weight"),
        layer_rule("ffn_gate_inp.*", f"{_MOE}.router.*"),
        *common.stacked_experts(f"{_MOE}.experts.gate_up_proj", f"{_MOE}.experts.down_proj"),
        layer_rule("ffn_gate_shexp.*", f"{_SHARED}.input_linear.*", rows=half(0, "routed.shared")),
        layer_rule("ffn_up_shexp.*", f"{_SHARED}.input_linear.*", rows=half(1, "routed.shared")),
        layer_rule("ffn_down_shexp.*", f"{_SHARED}.output_linear.*"),
    ),
)
