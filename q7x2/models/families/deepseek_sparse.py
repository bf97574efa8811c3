"""DeepSeek V3.2 and GLM-5: DeepSeek-V3 with an indexer, which picks the tokens to attend to."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from q7x2.io.names import in_layer
from q7x2.io.settings import Settings
from q7x2.models.families import deepseek
from q7x2.models.families.deepseek import DEEPSEEK2
from q7x2.models.mapping import common, rope, windows
from q7x2.models.mapping.common import layer_rule
from q7x2.models.mapping.family import Config, Has, Key
from q7x2.models.spec import Indexer, LayerSpec, ModelSpec

HEADS, HEAD_DIM, BUDGET, IS_OWN = (
    f"attention.indexer.{key}" for key in ("head_count", "key_length", "top_k", "types")
)
_OWN_YARN = "q7x2.rope.yarn_all_dims"
INDEXED = "indexed_attention", "deepseek_sparse_attention"  # in `layer_types`
# llama.cpp takes a GLM of this context that does not list its indexers for GLM-5.2.
_GLM_52_CONTEXT, _GLM_52_FIRST, _GLM_52_PERIOD = 1 << 20, 2, 4

_V32 = deepseek.DEFAULTS | {
    "max_position_embeddings": 163840,
    "index_n_heads": 64,
    "index_head_dim": 128,
    "index_topk": 2048,
}
GLM_DEFAULTS = _V32 | {
    "vocab_size": 154880,
    "hidden_size": 6144,
    "intermediate_size": 12288,
    "num_hidden_layers": 78,
    "num_attention_heads": 64,
    "max_position_embeddings": 202752,
    "rms_norm_eps": 1e-5,
    "q_lora_rank": 2048,
    "qk_nope_head_dim": 192,
    "v_head_dim": 256,
    "n_group": 1,
    "topk_group": 1,
    "index_n_heads": 32,
}

KEYS = (Key(HEADS, "index_n_heads"), Key(HEAD_DIM, "index_head_dim"), Key(BUDGET, "index_topk"))
RULES = (
    layer_rule("indexer.attn_q_b.*", "self_attn.indexer.wq_b.*"),
    layer_rule("indexer.attn_k.*", "self_attn.indexer.wk.*"),
    layer_rule("indexer.k_norm.*", "self_attn.indexer.k_norm.*"),
    layer_rule("indexer.proj.*", "self_attn.indexer.weights_proj.*"),
)


def _keys(config: Settings, multiplier: float | None = None) -> dict[str, Any]:
    """`multiplier` is YaRN's, if there is one that llama.cpp applies rightly here."""
    common.require(config, rope_interleave=True, mlp_bias=False)
    windows.layers_of_type(config, [True] * common.layer_count(config), *INDEXED)
    config.count("q_lora_rank")  # which the indexer needs
    keys = DEEPSEEK2.derived_keys(config) | {deepseek.NOT_LITE: None}
    return keys | {_OWN_YARN: keys.get(rope.LOG_MULTIPLIER) not in (None, multiplier) or None}


def sharing_keys(config: Settings) -> dict[str, Any]:
    """The key that says which layers have an indexer. The others use an earlier layer's picks."""
    layers, key = range(common.layer_count(config)), "indexer_types"
    if key not in config and "index_topk_pattern" in config:
        pattern = config.values["index_topk_pattern"]
        names = {"F": "full", "S": "shared"}
        kinds = [names.get(each, each) for each in pattern] if isinstance(pattern, str) else pattern
        config = config.changed({key: kinds})
    if key not in config:
        period = max(config.count("index_topk_freq", 1, least=0), 1)
        first = config.count("index_skip_topk_offset", 2, least=0) - 1
        return {IS_OWN: np.array([max(number - first, 0) % period == 0 for number in layers])}
    kinds = [config.at(number).text(key) for number in layers]
    if unknown := set(kinds) - {"full", "shared"}:
        raise config.error(f"has {min(unknown)!r:.60} in {key}")
    return {IS_OWN: np.array([kind == "full" for kind in kinds])}


def sharing_config(spec: ModelSpec) -> Config:
    indexers = [layer.mixer.indexer for layer in spec.layers]
    return {"indexer_types": ["shared" if x and x.borrows else "full" for x in indexers]}


def indexer(gguf: Settings, block: int = 1, **features: Any) -> Indexer:
    """The indexer of the layer that `gguf` is at. GGUF's budget counts tokens, and not blocks."""
    assert gguf.layer is not None
    chosen, rest = divmod(gguf.count(BUDGET), block)
    turns, dim = features.get("rope"), gguf.count(HEAD_DIM)
    if rest:
        raise gguf.error(f"has an indexer's budget that is no multiple of its block of {block}")
    if turns and turns.dims > dim:
        raise gguf.error(f"rotates {turns.dims} values of an indexer's heads that are {dim} wide")

    def borrows(layer: int) -> bool:
        is_listed = 0 <= layer < len(gguf.items(IS_OWN, []))
        return is_listed and gguf.items(IS_OWN)[layer] in (0, False)

    is_borrowing = borrows(gguf.layer)
    if is_borrowing and (not gguf.layer or windows.is_recurrent(gguf.at(gguf.layer - 1))):
        raise gguf.error(f"has no picks for layer {gguf.layer} to share")
    lends = not is_borrowing and borrows(gguf.layer + 1)
    lends = lends and not windows.is_recurrent(gguf.at(gguf.layer + 1))
    sizes: dict[str, Any] = {"heads": gguf.count(HEADS), "head_dim": dim, "chosen": chosen}
    return Indexer(**sizes, lends=lends, borrows=is_borrowing, **features)


def _layer(gguf: Settings, has: Has, adjacent: bool) -> LayerSpec:
    mixer = deepseek.attention(gguf, has)
    assert mixer.rope is not None
    turns, rank = replace(mixer.rope, adjacent=adjacent), gguf.count("attention.q_lora_rank")
    mixer = replace(mixer, indexer=indexer(gguf, rope=turns, query_rank=rank))
    return common.layer(gguf, has, mixer, **deepseek.feed_forward(gguf, has))


def _glm_spec(gguf: Settings, has: Has) -> ModelSpec:
    if IS_OWN not in gguf and gguf.count("context_length") >= _GLM_52_CONTEXT:
        layers = range(min(gguf.count("block_count"), common.MAX_LAYERS))
        own = [max(number - _GLM_52_FIRST, 0) % _GLM_52_PERIOD == 0 for number in layers]
        gguf = gguf.changed({IS_OWN: own})
    return common.model(gguf, has, partial(_layer, adjacent=True))


def promised(config: Settings) -> list[str]:
    return [*DEEPSEEK2.promised(config), in_layer("*", "indexer.k_norm.bias")]


DEEPSEEK32 = replace(
    DEEPSEEK2,
    architecture="deepseek32",
    model_types={"deepseek_v32": _V32},
    keys=(*DEEPSEEK2.keys, *KEYS),
    derived_keys=partial(_keys, multiplier=0.1),
    misread={_OWN_YARN: "has an mscale_all_dim that llama.cpp applies only in DeepSeek-V3"},
    promised=promised,
    rules=(*DEEPSEEK2.rules, *RULES),
    biases=("exp_probs_b", "k_norm"),
    spec=lambda gguf, has: common.model(gguf, has, partial(_layer, adjacent=False)),
    config=lambda spec, config: (
        DEEPSEEK2.config(spec, config) | common.named("deepseek_v32", "DeepseekV32")
    ),
)

GLM_DSA = replace(
    DEEPSEEK32,
    architecture="glm-dsa",
    model_types={"glm_moe_dsa": GLM_DEFAULTS},
    derived_keys=lambda config: _keys(config) | sharing_keys(config),
    spec=_glm_spec,
    config=lambda spec, config: (
        DEEPSEEK2.config(spec, config)
        | sharing_config(spec)
        | common.named("glm_moe_dsa", "GlmMoeDsa")
    ),
)
