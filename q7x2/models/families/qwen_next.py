"""Qwen3.8-Flash-Next: Qwen3.5 with gated streams, n-gram embeddings and an indexer over blocks."""

from dataclasses import replace
from typing import Any

from q7x2.io.names import in_layer
from q7x2.io.settings import Settings
from q7x2.models.families import deepseek_sparse, qwen, qwen_hybrid
from q7x2.models.families.deepseek_sparse import BUDGET, HEAD_DIM, HEADS
from q7x2.models.families.qwen_hybrid import QWEN35_MOE
from q7x2.models.mapping import common, ngrams, streams, transforms, windows
from q7x2.models.mapping.common import layer_rule
from q7x2.models.mapping.family import Config, Has, Key, Rule
from q7x2.models.spec import Attention, Compressor, DeltaRule, GatedStreams, LayerSpec, ModelSpec

_RANK, _BLOCKS = "hyper_connection.low_rank", "attention.compress_ratios"
_SILU_GATE = "q7x2.ssm.silu_gate"
_INDEXED = "full_attention", "indexed_attention", "qwen_sparse_attention"
_DEFAULTS = (
    dict(QWEN35_MOE.model_types["qwen3_5_moe"])
    | ngrams.DEFAULTS
    | {"num_experts": 512, "num_experts_per_tok": 10, "partial_rotary_factor": 1.0}
    | {"hc_count": 4, "hc_lowrank": 320}
)


def _keys(config: Settings) -> dict[str, Any]:
    usual = windows.all_but_each(
        config.count("full_attention_interval", 4), common.layer_count(config)
    )
    is_recurrent = windows.layers_of_type(config, usual, "linear_attention", others=_INDEXED)
    kinds = ["linear_attention" if flag else "full_attention" for flag in is_recurrent]
    common.require(config, indexer_kv_heads=1)
    if (gate := config.text("output_gate_type", "silu")) not in ("sigmoid", "silu"):
        raise config.error(f"has the output_gate_type {gate!r:.60}")
    block = config.count("indexer_compress_ratio", 0, least=2)
    return (
        QWEN35_MOE.derived_keys(config.changed({"layer_types": kinds}))
        | qwen.expert_keys(config)
        | ngrams.keys(config)
        | {_BLOCKS: [0 if flag else block for flag in is_recurrent]}
        | {_SILU_GATE: gate == "silu" or None}
    )


def _layer(gguf: Settings, has: Has) -> LayerSpec:
    layer, embedded = qwen_hybrid.layer_with_axes(gguf, has), ngrams.spec(gguf)
    if isinstance(mixer := layer.mixer, DeltaRule):
        mixer = replace(mixer, sigmoid_gate=not gguf.flag(_SILU_GATE, False))
    elif embedded:
        raise gguf.error(f"has n-gram embeddings in layer {gguf.layer}, which is not recurrent")
    else:
        assert isinstance(mixer, Attention)
        block = gguf.count(_BLOCKS, least=2)
        pooling = {"rope": mixer.rope, "compressor": Compressor(block, gated=False)}
        mixer = replace(mixer, indexer=deepseek_sparse.indexer(gguf, block, **pooling))
    gated = GatedStreams(count=gguf.count(streams.COUNT, least=2), rank=gguf.count(_RANK))
    return replace(layer, mixer=mixer, streams=gated, ngrams=embedded)


def _config(spec: ModelSpec, config: Config) -> Config:
    config = QWEN35_MOE.config(spec, config) | ngrams.config(spec)
    for mixer in (layer.mixer for layer in spec.layers):
        if isinstance(mixer, DeltaRule):
            config["output_gate_type"] = "sigmoid" if mixer.sigmoid_gate else "silu"
        elif mixer.indexer:
            config |= {"indexer_kv_heads": 1, "indexer_compress_ratio": mixer.indexer.block}
    is_normalized = {"norm_topk_prob": all(x.routed and x.routed.renormalize for x in spec.layers)}
    return config | is_normalized | common.named("qwen4_exp_text", "Qwen4Exp")


def _stream_rules(ours: str, theirs: str) -> tuple[Rule, ...]:
    return (
        *transforms.plus_one((Rule(f"{ours}_norm.*", f"{theirs}.hc_norm.*"),)),
        Rule(f"{ours}_down.*", f"{theirs}.input_mix_weight_down.*"),
        Rule(f"{ours}_up.*", f"{theirs}.input_mix_weight_up.*"),
        Rule(f"{ours}_inject.*", f"{theirs}.block_inject_weight.*"),
    )


def _parts(source: str, *names: str) -> tuple[Rule, ...]:
    """The rules for matrices that `source` holds one below the other."""
    return tuple(
        Rule(in_layer("{i}", f"{name}.weight"), f"{source}.weight", transforms.part_of(names, name))
        for name in names
    )


QWEN4_EXP = replace(
    QWEN35_MOE,
    architecture="qwen4exp",
    model_types={"qwen4_exp_text": _DEFAULTS, "qwen4_exp": _DEFAULTS},
    keys=(
        *QWEN35_MOE.keys,
        Key(streams.COUNT, "hc_count"),
        Key(_RANK, "hc_lowrank"),
        Key(HEADS, "indexer_n_heads", required=False),
        Key(HEAD_DIM, "indexer_head_dim", required=False),
        Key(BUDGET, "indexer_budget", required=False),
    ),
    derived_keys=_keys,
    rules=(
        *QWEN35_MOE.rules,
        *ngrams.RULES,
        *_stream_rules("output_hc", "model.hyper_connection_mixer"),
        *_stream_rules(in_layer("{i}", "hc_attn"), "model.layers.{i}.attn_hyper_connection"),
        *_stream_rules(in_layer("{i}", "hc_ffn"), "model.layers.{i}.mlp_hyper_connection"),
        *_parts(
            "model.layers.{i}.self_attn.indexer.index_qk_proj", "indexer.q_proj", "indexer.k_proj"
        ),
        *transforms.plus_one(
            tuple(
                layer_rule(f"indexer.{x}_norm.*", f"self_attn.indexer.{x}_layernorm.*")
                for x in "qk"
            )
        ),
    ),
    # llama.cpp's converter may join the matrices that have one input.
    older_gguf_rules=(
        *_parts(in_layer("{i}", "hc_attn_down_inject"), "hc_attn_down", "hc_attn_inject"),
        *_parts(in_layer("{i}", "hc_ffn_down_inject"), "hc_ffn_down", "hc_ffn_inject"),
        *_parts(in_layer("{i}", "attn_qkv_gate"), "attn_qkv", "attn_gate"),
        *_parts(in_layer("{i}", "ssm_beta_alpha"), "ssm_beta", "ssm_alpha"),
    ),
    draft_rules=(),
    misread=qwen.NOT_RENORMALIZED | {_SILU_GATE: "gates its delta rule by a SiLU, not a sigmoid"},
    spec=lambda gguf, has: common.model(gguf, has, _layer),
    config=_config,
)
