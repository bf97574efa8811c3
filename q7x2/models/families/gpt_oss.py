"""gpt-oss: biased attention with sinks and alternating windows, and clamped experts."""

from typing import Any

from q7x2.errors import UnsupportedError
from q7x2.io.names import in_layer
from q7x2.io.settings import Settings
from q7x2.models.mapping import common, windows
from q7x2.models.mapping.common import layer_rule
from q7x2.models.mapping.family import Family, Has, Key, Rule
from q7x2.models.mapping.transforms import expert_alternate
from q7x2.models.spec import LayerSpec

_PERIOD = 2  # every second layer is global, and the others have a sliding window
_SWIGLU = {"swiglu_alpha": 1.702, "swiglu_limit": 7.0}  # GGUF has no keys for these
_DEFAULTS = common.DEFAULTS | {
    "vocab_size": 201088,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_hidden_layers": 36,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "num_local_experts": 128,
    "num_experts_per_tok": 4,
    "max_position_embeddings": 131072,
    "sliding_window": 128,
    "rms_norm_eps": 1e-5,
    "attention_bias": True,
    "rope_theta": 150000.0,
    "rope_parameters": {
        "rope_type": "yarn",
        "factor": 32.0,
        "truncate": False,
        "original_max_position_embeddings": 4096,
    },
}


def _derived_keys(config: Settings) -> dict[str, Any]:
    for key, fixed in _SWIGLU.items():
        if config.number(key, fixed) != fixed:
            raise UnsupportedError(f"{config.origin} changes {key!r}, which is fixed at {fixed}.")
    window = windows.periodic_keys(config, common.layer_count(config), _PERIOD)
    return common.derived_keys(config) | window


def _experts(suffix: str, source: str, **transforms: Any) -> tuple[Rule, ...]:
    """The rules for the experts' weights or biases. Gate and up rows alternate in one tensor."""
    gate_up, down = f"mlp.experts.gate_up_proj{source}", f"mlp.experts.down_proj{source}"
    return (
        layer_rule(f"ffn_gate_exps.{suffix}", gate_up, rows=expert_alternate(0), **transforms),
        layer_rule(f"ffn_up_exps.{suffix}", gate_up, rows=expert_alternate(1), **transforms),
        layer_rule(f"ffn_down_exps.{suffix}", down, **transforms),
    )


def _layer(gguf: Settings, has: Has) -> LayerSpec:
    mixer = common.attention(gguf, has, sinks=True, window=windows.periodic(gguf, _PERIOD))
    routed = common.routed(gguf, has, activation="clamped_silu")
    return common.layer(gguf, has, mixer, routed=routed, ffn_norm="post_attention_norm")


GPT_OSS = Family(
    "gpt-oss",
    model_types={"gpt_oss": _DEFAULTS},
    keys=(
        *common.KEYS,
        *common.EXPERT_KEYS,
        Key("expert_feed_forward_length", "intermediate_size"),
    ),
    derived_keys=_derived_keys,
    generated=common.generated,
    promised=lambda config: [*common.promised(config), in_layer("*", "ffn_*.bias")],
    rules=(
        *common.MATRICES,
        *common.NORMS,
        layer_rule("post_attention_norm.*", "post_attention_layernorm.*"),
        layer_rule("attn_sinks.weight", "self_attn.sinks"),
        layer_rule("ffn_gate_inp.*", "mlp.router.*"),
        *_experts("weight", "", transposed=True),
        *_experts("weight", ".weight"),  # MXFP4
        *_experts("bias", "_bias"),
    ),
    biases=(*common.ATTENTION, "ffn_gate_inp", *(f"{part}_exps" for part in common.FEED_FORWARD)),
    spec=lambda gguf, has: common.model(gguf, has, _layer),
    config=lambda spec, config: config | windows.config(spec) | common.named("gpt_oss", "GptOss"),
)
