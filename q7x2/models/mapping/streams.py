"""The keys and rules of residual streams that Sinkhorn's iteration mixes, and of clamped SwiGLU.

DeepSeek V4 and GLM-5.3-Flash have both.
"""

from dataclasses import replace
from typing import Any

from q7x2.io.settings import Settings
from q7x2.models.mapping import common
from q7x2.models.mapping.common import layer_rule
from q7x2.models.mapping.family import Config, Key
from q7x2.models.spec import MixedStreams, ModelSpec

COUNT, LIMIT, SHARED_LIMIT = "hyper_connection.count", "swiglu_clamp_exp", "swiglu_clamp_shexp"
_ITERATIONS, _EPS = "hyper_connection.sinkhorn_iterations", "hyper_connection.epsilon"
_NOT_FOUR = "q7x2.hyper_connection.count"
MISREAD = {_NOT_FOUR: "has another number of streams than the four that llama.cpp mixes"}

DEFAULTS = {"hc_mult": 4, "hc_sinkhorn_iters": 20, "hc_eps": 1e-6, "swiglu_limit": 10.0}
KEYS = (Key(COUNT, "hc_mult"), Key(_ITERATIONS, "hc_sinkhorn_iters"), Key(_EPS, "hc_eps", float))
RULES = tuple(
    layer_rule(f"hc_{branch}_{part}.weight", source)
    for branch in ("attn", "ffn")
    for part in ("fn", "base", "scale")
    for source in (f"hc_{branch}_{part}", f"{branch}_hc.{part}")
)


def keys(config: Settings) -> dict[str, Any]:
    limits, count = (
        [config.number("swiglu_limit")] * common.layer_count(config),
        config.count("hc_mult"),
    )
    return {LIMIT: limits, SHARED_LIMIT: limits, _NOT_FOUR: None if count == 4 else count}


def spec(gguf: Settings, *, weighted_head: bool = False) -> MixedStreams:
    return MixedStreams(
        count=gguf.count(COUNT),
        iterations=gguf.count(_ITERATIONS),
        eps=gguf.number(_EPS),
        weighted_head=weighted_head,
    )


def clamped(gguf: Settings, feed_forward: dict[str, Any]) -> dict[str, Any]:
    """A layer's `dense` or `routed`, with its limits. A dense one has that of a shared expert."""
    limit = gguf.number(LIMIT, 0.0, positive=False)
    shared_limit = gguf.number(SHARED_LIMIT, limit, positive=False) or None
    if (routed := feed_forward.get("routed")) is None:
        return {"dense": replace(feed_forward["dense"], limit=shared_limit)}
    shared = routed.shared and replace(routed.shared, limit=shared_limit)
    return {"routed": replace(routed, limit=limit or None, shared=shared)}


def config(model: ModelSpec) -> Config:
    last = model.layers[-1].routed or model.layers[-1].dense
    return {"swiglu_limit": last.limit} if last and last.limit else {}
