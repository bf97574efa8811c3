"""DeepSeek V4: mixed streams, attention to a window and to summaries, and routing by token id."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from q7x2.errors import UnsupportedError
from q7x2.io.names import BY_GROUP, ROUTES
from q7x2.io.settings import Settings
from q7x2.models.families import deepseek, deepseek_sparse
from q7x2.models.mapping import common, rope, streams, windows
from q7x2.models.mapping.common import layer_rule
from q7x2.models.mapping.family import Config, Family, Has, Key, Rule, Selection
from q7x2.models.spec import CompressedAttention, Compressor, Dense, LayerSpec, ModelSpec

_BLOCKS, _BASE = "attention.compress_ratios", "attention.compress_rope_freq_base"
_GROUPS, _OUTPUT_RANK = "attention.output_group_count", "attention.output_lora_rank"
_QUERY_RANK, _HASHED = "attention.q_lora_rank", "hash_layer_count"
_SQRT_SOFTPLUS = 4  # its number in `expert_gating_func`, which the gguf package lacks
# llama.cpp knows each kind of layer by its block.
_SPARSE, _HEAVY = "compressed_sparse_attention", "heavily_compressed_attention"
_KINDS = {windows.SLIDING: 0, _SPARSE: 4, _HEAVY: 128}

_DEFAULTS = (
    common.DEFAULTS
    | streams.DEFAULTS
    | {
        "vocab_size": 129280,
        "num_hidden_layers": 43,
        "num_attention_heads": 64,
        "num_key_value_heads": 1,
        "head_dim": 512,
        "max_position_embeddings": 1048576,
        "q_lora_rank": 1024,
        "o_groups": 8,
        "o_lora_rank": 1024,
        "sliding_window": 128,
        "index_n_heads": 64,
        "index_head_dim": 128,
        "index_topk": 512,
        "moe_intermediate_size": 2048,
        "n_routed_experts": 256,
        "num_experts_per_tok": 6,
        "routed_scaling_factor": 1.5,
    }
)
# In a layer: GGUF's names, and the published checkpoint's.
_NAMES = {
    "attn_norm.*": "attn_norm.*",
    "attn_sinks.weight": "attn.attn_sink",
    "attn_q_a.*": "attn.wq_a.*",
    "attn_q_a_norm.*": "attn.q_norm.*",
    "attn_q_b.*": "attn.wq_b.*",
    "attn_kv.*": "attn.wkv.*",
    "attn_kv_a_norm.*": "attn.kv_norm.*",
    "attn_output_b.*": "attn.wo_b.*",
    "indexer.attn_q_b.*": "attn.indexer.wq_b.*",
    "indexer.proj.*": "attn.indexer.weights_proj.*",
    "ffn_norm.*": "ffn_norm.*",
    "ffn_gate_inp.weight": "ffn.gate.weight",
    "exp_probs_b.bias": "ffn.gate.bias",
}
_COMPRESSOR = {"kv.*": "wkv.*", "gate.*": "wgate.*", "norm.*": "norm.*", "ape.weight": "ape"}
_EXPERT = {"gate": "w1", "down": "w2", "up": "w3"}


def _blocks(config: Settings) -> list[int]:
    """Each layer's block of tokens, or 0. The published config.json lists them."""
    layers, rates = range(common.layer_count(config)), {_SPARSE: 4, _HEAVY: 128}
    common.require(config, compress_rates=rates, compress_rate_csa=4, compress_rate_hca=128)
    if "layer_types" in config:
        windows.layers_of_type(config, [True] * len(layers), *_KINDS, others=())
        return [_KINDS[config.at(number).text("layer_types")] for number in layers]
    usual = [_KINDS[_SPARSE if number > 2 and number % 2 else _HEAVY] for number in layers]
    return [config.at(number).count("compress_ratios", usual[number], least=0) for number in layers]


def _hashed_layers(config: Settings) -> int:
    count = common.layer_count(config)
    if "mlp_layer_types" not in config:
        return min(config.count("num_hash_layers", 3, least=0), count)
    kinds = [config.at(number).text("mlp_layer_types") for number in range(count)]
    hashed = kinds.count("hash_moe")
    if set(kinds[hashed:]) - {"moe"}:
        raise UnsupportedError(
            f"{config.origin} has mlp_layer_types other than hash_moe and then moe, which this "
            "GGUF architecture cannot hold."
        )
    return hashed


def _rope_keys(config: Settings) -> dict[str, Any]:
    """Layers with summaries have a base of their own, and only they have YaRN. It keeps lengths."""
    dim, both = config.count("head_dim"), config.section("rope_parameters")
    share = config.number(
        "partial_rotary_factor", config.count("qk_rope_head_dim", 0) / dim or 1 / 8
    )
    base, own_base = config.number("rope_theta", 1e4), config.number("compress_rope_theta", 16e4)
    if "compress" in both:
        main, given = both.section("main"), both.section("compress")
        common.require(main, rope_type="default")
        base, own_base = main.number("rope_theta"), given.number("rope_theta")
    else:
        given = rope.parameters(config).over({"attention_factor": 1.0})
    if (kind := rope.kind_of(given)) not in ("default", "yarn"):
        raise UnsupportedError(f"{given.origin} asks for {kind!r} RoPE scaling, unlike its family.")
    flat = config.changed({"rope_parameters": dict(given.values), "rope_scaling": None})
    keys = rope.keys(flat, int(dim * share))
    if kind == "yarn" and not math.isclose(rope.magnitude(given, keys["rope.scaling.factor"]), 1):
        raise UnsupportedError(f"{given.origin} has an attention_factor other than 1.")
    return keys | {"rope.freq_base": base, _BASE: own_base, rope.MAGNITUDE: None}


def _keys(config: Settings) -> dict[str, Any]:
    common.require(config, hidden_act="silu", scoring_func="sqrtsoftplus", norm_topk_prob=True)
    common.require(config, num_key_value_heads=1, n_shared_experts=1)
    common.require(config, attention_bias=False, mlp_bias=False)
    return (
        _rope_keys(config)
        | streams.keys(config)
        | {
            "attention.value_length": config.count("head_dim"),
            "expert_shared_count": 1,
            "expert_weights_norm": True,
            "expert_gating_func": _SQRT_SOFTPLUS,
            _BLOCKS: _blocks(config),
            _HASHED: _hashed_layers(config),
        }
    )


def _attention(gguf: Settings, has: Has) -> CompressedAttention:
    heads, dim = gguf.count("attention.head_count"), gguf.count("attention.key_length")
    block, rank = gguf.count(_BLOCKS, least=0), gguf.count(_QUERY_RANK)
    if block not in _KINDS.values() or heads * dim % gguf.count(_GROUPS):
        raise gguf.error(f"has blocks of {block} tokens, or groups that do not divide its heads")
    own = {"rope.freq_base": gguf.number(_BASE)} if block else {"rope.scaling.type": "none"}
    turns = rope.spec(gguf.changed(own), has, dim, adjacent=True)
    turns, is_sparse = replace(turns, magnitude=1.0, trailing=True), block == _KINDS[_SPARSE]
    compressor, indexer = Compressor(block, overlap=is_sparse) if block else None, None
    if is_sparse:  # its budget counts summaries
        indexer = deepseek_sparse.indexer(gguf, rope=turns, compressor=compressor, query_rank=rank)
    return CompressedAttention(
        heads=heads,
        head_dim=dim,
        rope=turns,
        query_rank=rank,
        window=gguf.count(windows.WINDOW),
        groups=gguf.count(_GROUPS),
        output_rank=gguf.count(_OUTPUT_RANK),
        compressor=compressor,
        indexer=indexer,
    )


def _layer(gguf: Settings, has: Has) -> LayerSpec:
    assert gguf.layer is not None
    common.require(gguf, expert_gating_func=_SQRT_SOFTPLUS)
    is_hashed = gguf.layer < gguf.count(_HASHED, least=0)
    routed = common.routed(
        gguf,
        has,
        softplus=True,
        renormalize=gguf.flag("expert_weights_norm"),
        scale=gguf.number("expert_weights_scale"),
        score_bias=not is_hashed,
        hashed_ids=gguf.count("vocab_size") * is_hashed,
    )
    if routed is None:
        raise gguf.error("has no experts")
    routed = replace(routed, shared=Dense(routed.width * gguf.count("expert_shared_count")))
    parts = streams.clamped(gguf, {"routed": routed})
    mixing = streams.spec(gguf, weighted_head=True)
    return common.layer(gguf, has, _attention(gguf, has), streams=mixing, **parts)


def _grouped_rows(layer: LayerSpec) -> Selection:
    assert isinstance(layer.mixer, CompressedAttention)
    rows = layer.mixer.groups * layer.mixer.output_rank
    return Selection(np.arange(rows), rows)


def _config(spec: ModelSpec, config: Config) -> Config:
    for mixer in (layer.mixer for layer in spec.layers):
        assert isinstance(mixer, CompressedAttention)
        config["qk_rope_head_dim"] = mixer.rope.dims
        if mixer.compressor:
            config["rope_scaling"] = rope.config(mixer.rope, mixer.rope.dims, {})["rope_scaling"]
    own = {
        "layer_types": [layer.mixer.layer_type for layer in spec.layers],
        "num_hash_layers": sum(bool(x.routed and x.routed.hashed_ids) for x in spec.layers),
    }
    return config | own | streams.config(spec) | common.named("deepseek_v4", "DeepseekV4")


DEEPSEEK4 = Family(
    "deepseek4",
    model_types={"deepseek_v4": _DEFAULTS},
    keys=(
        *common.KEYS,
        *deepseek.EXPERT_KEYS,
        *deepseek_sparse.KEYS,
        *streams.KEYS,
        Key("attention.key_length", "head_dim"),
        Key(windows.WINDOW, "sliding_window"),
        Key(_QUERY_RANK, "q_lora_rank"),
        Key(_GROUPS, "o_groups"),
        Key(_OUTPUT_RANK, "o_lora_rank"),
        Key("rope.freq_base", "rope_theta", float, required=False),
        Key(_BASE, "compress_rope_theta", float, required=False),
    ),
    derived_keys=_keys,
    rules=(
        Rule("token_embd.*", "model.embed.*"),
        Rule("output.*", "head.*"),
        Rule("output_norm.*", "model.norm.*"),
        *(Rule(f"output_hc_{x}.weight", f"model.hc_head_{x}") for x in ("fn", "base", "scale")),
        *(layer_rule(ours, theirs) for ours, theirs in _NAMES.items()),
        *(
            layer_rule(f"{ours}_compressor_{part}", f"{theirs}.compressor.{own}")
            for ours, theirs in (("attn", "attn"), ("indexer", "attn.indexer"))
            for part, own in _COMPRESSOR.items()
        ),
        *(
            layer_rule(f"ffn_{part}_{ours}.*", f"ffn.{theirs}.{own}.*")
            for ours, theirs in (("exps", "experts.{e}"), ("shexp", "shared_experts"))
            for part, own in _EXPERT.items()
        ),
        layer_rule(BY_GROUP, "attn.wo_a.weight", rows=_grouped_rows, by_head=True),
        layer_rule(ROUTES, "ffn.gate.tid2eid", integers=True),
        *streams.RULES,
        # The standard name of the head, and the names that transformers saves others under.
        Rule("output.*", "lm_head.*"),
        Rule("token_embd.*", "model.embed_tokens.*"),
        *(Rule(f"output_hc_{x}.weight", f"model.hc_head.hc_{x}") for x in ("fn", "base", "scale")),
        layer_rule("attn_kv_a_norm.*", "attn.norm.*"),
    ),
    prefix="",
    biases=("exp_probs_b",),
    misread=streams.MISREAD,
    spec=lambda gguf, has: common.model(gguf, has, _layer),
    config=_config,
)
