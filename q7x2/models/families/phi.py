"""Phi-3, Phi-3.5-mini and Phi-4: Llama with fused projections."""

from functools import partial
from typing import Any

from q7x2.io.settings import Settings
from q7x2.models.mapping import common, windows
from q7x2.models.mapping.common import layer_rule
from q7x2.models.mapping.family import Family, Has
from q7x2.models.spec import Dense, LayerSpec

_DEFAULTS = common.DEFAULTS | {
    "vocab_size": 32064,
    "hidden_size": 3072,
    "intermediate_size": 8192,
    "max_position_embeddings": 4096,
    "original_max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
}


def _derived_keys(config: Settings) -> dict[str, Any]:
    # llama.cpp expects its own key for the window, and then ignores it.
    window = {windows.WINDOW: config.count("sliding_window", 0, least=0)} | windows.own_keys(config)
    return common.derived_keys(config, partial_rotary=True) | window


def _layer(gguf: Settings, has: Has) -> LayerSpec:
    window = windows.own(gguf, gguf.count(windows.WINDOW, 0, least=0))
    mixer = common.attention(gguf, has, fused=True, window=window)
    return common.layer(
        gguf, has, mixer, dense=Dense(gguf.count("feed_forward_length"), fused=True)
    )


PHI3 = Family(
    "phi3",
    model_types={"phi3": _DEFAULTS},
    keys=common.KEYS,
    derived_keys=_derived_keys,
    generated=partial(common.generated, partial_rotary=True),
    rules=(
        layer_rule("attn_qkv.*", "self_attn.qkv_proj.*"),
        layer_rule("ffn_up.*", "mlp.gate_up_proj.*"),
        *(rule for rule in common.RULES if ".ffn_up." not in rule.gguf),
    ),
    noted=windows.IGNORED,
    biases=("attn_qkv",),
    spec=lambda gguf, has: common.model(gguf, has, _layer),
    config=lambda spec, config: (
        {"original_max_position_embeddings": spec.context_length}
        | config
        | {"sliding_window": windows.widest(spec)}
        | common.named("phi3", "Phi3")
    ),
)
