"""The settings of a tiny model of every family. Reading them needs no transformers."""

import numpy as np

SIZES = {
    "vocab_size": 320,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 1024,
    "bos_token_id": 0,
    "eos_token_id": 2,
    "pad_token_id": None,
}
GLM_TOWER = {"depth": 0, "num_heads": 1} | dict.fromkeys(
    ("hidden_size", "out_hidden_size", "projection_intermediate_size"), 32
)
WINDOW = 24
LOCAL, GLOBAL, LINEAR = "sliding_attention", "full_attention", "linear_attention"

_HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
_QWEN_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_SHARED_EXPERT = _QWEN_EXPERTS | {"shared_expert_intermediate_size": 64}
_MULTIPLIERS = {
    "attention_multiplier": 0.11,
    "embedding_multiplier": 6.0,
    "residual_multiplier": 0.4,
    "logits_scaling": 3.0,
}
_HYBRID = _HEADS | {
    "layer_types": [LINEAR, GLOBAL],
    "full_attention_interval": 2,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
}
_GRANITE4 = _MULTIPLIERS | {
    "layer_types": ["mamba", "attention"],
    "mamba_n_heads": 4,
    "mamba_d_state": 16,
    "mamba_chunk_size": 16,
}
_NEMOTRON = _HEADS | {
    "mamba_num_heads": 12,
    "mamba_head_dim": 16,
    "n_groups": 2,
    "ssm_state_size": 16,
    "chunk_size": 16,
}
_GEMMA4 = _HEADS | {
    "global_head_dim": 64,
    "sliding_window": WINDOW,
    "final_logit_softcapping": 3.0,
    "vocab_size_per_layer_input": 320,
}


def _rope(kind, theta=10000.0, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": theta, **settings}}


_MROPE = _rope("default", partial_rotary_factor=0.25, mrope_section=[2, 1, 1])
_SIGMOID_EXPERTS = {
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 32,
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 2.5,
}
_LATENT = _SIGMOID_EXPERTS | {
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 32,
    "v_head_dim": 24,
    "scoring_func": "sigmoid",  # for llama.cpp's converter
}

# With so many heads, no score is exactly zero, which would tie with others.
_INDEXER = {"index_n_heads": 32, "index_head_dim": 64, "index_topk": 16}
_INDEXED = _LATENT | _INDEXER | {"q_lora_rank": 32}


def _yarn(**settings):
    return _rope("yarn", factor=32.0, original_max_position_embeddings=32, **settings)


# For each case, a `model_type` and what its config changes.
CASES = {
    "llama3": (
        "llama",
        _HEADS
        | {"attention_bias": True, "mlp_bias": True}
        | _rope(
            "llama3",
            factor=8.0,
            low_freq_factor=1.0,
            high_freq_factor=4.0,
            original_max_position_embeddings=128,
        ),
    ),
    "smollm3": ("smollm3", _HEADS | {"num_hidden_layers": 4}),
    "mistral": ("mistral", {"sliding_window": WINDOW}),
    "ministral3": (
        "ministral3",
        _HEADS | _yarn(mscale=1.0, mscale_all_dim=0.6, llama_4_scaling_beta=0.3),
    ),
    "deepseek_v3": (
        "deepseek_v3",
        _LATENT | {"q_lora_rank": 32} | _yarn(mscale=0.7, mscale_all_dim=0.7),
    ),
    "deepseek_v32": ("deepseek_v32", _INDEXED | _yarn(mscale=1.0, mscale_all_dim=1.0)),
    "deepseek_v4": (
        "deepseek_v4",
        _INDEXER
        | {"num_hidden_layers": 3, "compress_ratios": [0, 4, 128], "num_hash_layers": 1}
        | {"num_attention_heads": 4, "head_dim": 128, "qk_rope_head_dim": 16, "index_topk": 6}
        | {"q_lora_rank": 32, "o_groups": 2, "o_lora_rank": 32, "sliding_window": WINDOW}
        | {"n_routed_experts": 6, "num_experts_per_tok": 2, "swiglu_limit": 1.5}
        | _yarn(),
    ),
    "glm5": ("glm_moe_dsa", _INDEXED | {"num_hidden_layers": 3, "index_topk_pattern": "FFS"}),
    "glm5_next": (
        "glm5_next_text",
        _INDEXED
        | {"layer_types": [LINEAR, GLOBAL], "mlp_layer_types": ["dense", "sparse"]}
        | {"qk_rope_head_dim": 0, "index_kpool": 4, "n_group": 1, "topk_group": 1}
        | {"linear_num_heads": 4, "linear_head_dim": 32, "swiglu_limit": 1.5},
    ),
    "glm4_moe": (
        "glm4_moe",
        _HEADS
        | _SIGMOID_EXPERTS
        | {"attention_bias": True, "use_qk_norm": True, "norm_topk_prob": False}
        | {"n_shared_experts": 2},
    ),
    "mixtral": ("mixtral", _EXPERTS),
    "granite": ("granite", _MULTIPLIERS),
    "granite_shared": (
        "granitemoeshared",
        _MULTIPLIERS | _EXPERTS | {"shared_intermediate_size": 32},
    ),
    "granite4": ("granitemoehybrid", _GRANITE4 | _EXPERTS | {"shared_intermediate_size": 32}),
    "granite4_dense": (
        "granitemoehybrid",
        _GRANITE4
        | {"num_local_experts": 0, "num_experts_per_tok": 0, "shared_intermediate_size": 96}
        | {"position_embedding_type": "rope", "mamba_n_groups": 2},
    ),
    "nemotron": ("nemotron_h", _NEMOTRON | {"hybrid_override_pattern": "M-*-", "mlp_bias": True}),
    "nemotron_moe": (
        "nemotron_h",
        _NEMOTRON
        | _SIGMOID_EXPERTS
        | {"hybrid_override_pattern": "E*ME", "moe_shared_expert_intermediate_size": 96}
        | {"moe_latent_size": 32},
    ),
    "lfm2": (
        "lfm2",
        {"layer_types": ["conv", GLOBAL], "intermediate_size": 120, "block_multiple_of": 32},
    ),
    "qwen2": (
        "qwen2",
        {"tie_word_embeddings": True}
        | _rope("yarn", factor=4.0, original_max_position_embeddings=256),
    ),
    "qwen3": ("qwen3", _HEADS),
    "qwen3_moe": ("qwen3_moe", _HEADS | _QWEN_EXPERTS | {"norm_topk_prob": True}),
    "qwen3_next": ("qwen3_next", _HYBRID | _SHARED_EXPERT),
    "qwen35": ("qwen3_5_text", _HYBRID | _MROPE),
    "qwen35_moe": ("qwen3_5_moe_text", _HYBRID | _MROPE | _SHARED_EXPERT),
    "qwen4_exp": (
        "qwen4_exp_text",
        _HYBRID
        | _MROPE
        | _SHARED_EXPERT
        | {"hc_lowrank": 32, "output_gate_type": "sigmoid", "seed": 7}
        | {"ple_layer_ids": [1], "heads_per_ngram": 1, "ngram_vocab_size_base": 500}
        | {"split_ngram_parts": 128, "indexer_n_heads": 32, "indexer_kv_heads": 1}
        | {"indexer_head_dim": 32, "indexer_budget": 16, "indexer_compress_ratio": 4},
    ),
    "gemma2": (
        "gemma2",
        _HEADS
        | {"sliding_window": WINDOW, "query_pre_attn_scalar": 32}
        | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    ),
    # Two rounds of five local layers and a global one, and one over: a scan within a scan.
    "gemma3": (
        "gemma3_text",
        _HEADS
        | {
            "num_hidden_layers": 13,
            "sliding_window": WINDOW,
            "query_pre_attn_scalar": 32,
            "rope_parameters": {
                GLOBAL: {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
                LOCAL: {"rope_type": "default", "rope_theta": 5000.0},
            },
        },
    ),
    "gemma4": (
        "gemma4_text",
        _GEMMA4
        | {
            "num_hidden_layers": 5,
            "layer_types": [LOCAL, GLOBAL, LOCAL, LOCAL, GLOBAL],
            "hidden_size_per_layer_input": 32,
            "num_kv_shared_layers": 3,
            "use_double_wide_mlp": True,
        },
    ),
    "gemma4_moe": (
        "gemma4_text",
        _GEMMA4
        | {
            "layer_types": [LOCAL, GLOBAL],
            "hidden_size_per_layer_input": 0,
            "attention_k_eq_v": True,
            "num_global_key_value_heads": 1,
            "enable_moe_block": True,
            "num_experts": 4,
            "top_k_experts": 2,
            "moe_intermediate_size": 32,
        },
    ),
    "muse_glimmer": ("muse_glimmer_text", _HEADS | {"sliding_window": WINDOW}),
    "phi3": (
        "phi3",
        {"original_max_position_embeddings": 32}
        | _rope(
            "longrope",
            partial_rotary_factor=0.75,
            short_factor=np.linspace(1, 2, 12).tolist(),
            long_factor=np.linspace(1.5, 30, 12).tolist(),
        ),
    ),
    "gpt_oss": (
        "gpt_oss",
        _HEADS | _EXPERTS | {"sliding_window": WINDOW, "max_position_embeddings": 131072},
    ),
}
SPARSE = ("deepseek_v32", "glm5", "qwen4_exp", "glm5_next", "deepseek_v4")  # these have indexers
