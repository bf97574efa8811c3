"""Each family's published checkpoint, with its own settings and names but tiny sizes.

A config keeps the keys and the spelling of the published config.json, without those that only
training reads. Widths, depths, windows and token ids are scaled down.
"""

import json
from typing import NamedTuple

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import AddedToken, Tokenizer, normalizers, pre_tokenizers
from tokenizers.processors import TemplateProcessing

from tests.support import packed
from tests.support.cases import GLM_TOWER, GLOBAL, LINEAR, LOCAL
from tests.support.tiny import as_published, randomize
from tests.support.vocabularies import spec_of


class Vocabulary(NamedTuple):
    """A tokenizer.

    Attributes:
        kind: One of `vocabularies.KINDS`.
        special: Its special tokens. The first three take the ids 0 to 2.
        settings: Its tokenizer_config.json.
        first: The token that tokenizer.json puts before a text.
        flags: How the special tokens after the first three match.
    """

    kind: str
    special: list[str]
    settings: dict
    first: str | None = None
    is_nfc: bool = False
    flags: dict | None = None


class Published(NamedTuple):
    """A checkpoint. In `config` and `generation`, a token's id is given as its text.

    Attributes:
        names: Some of its tensors' names, which show how it lays them out.
        spare_rows: How many more rows the embedding has than there are tokens.
        extra: The names of further tensors that transformers does not build.
    """

    config: dict
    vocabulary: Vocabulary
    names: list[str]
    generation: dict | None = None
    spare_rows: int = 0
    extra: tuple[str, ...] = ()


def _tokens(tokenizer_class, bos, eos, **settings):
    return {"tokenizer_class": tokenizer_class, "bos_token": bos, "eos_token": eos, **settings}


def _named(model_type, architecture):
    return {"model_type": model_type, "architectures": [architecture]}


LLAMA3 = Vocabulary(
    "llama-bpe",
    ["<|begin_of_text|>", "<|end_of_text|>", "<|start_header_id|>", "<|eom_id|>", "<|eot_id|>"],
    _tokens("PreTrainedTokenizerFast", "<|begin_of_text|>", "<|eot_id|>"),
    first="<|begin_of_text|>",
)
MISTRAL = Vocabulary(
    "llama2",
    ["<unk>", "<s>", "</s>", "[INST]", "[/INST]"],
    _tokens("LlamaTokenizer", "<s>", "</s>", unk_token="<unk>", pad_token=None, legacy=False)
    | {"add_bos_token": True, "add_eos_token": False, "add_prefix_space": True},
    first="<s>",
)
GRANITE = Vocabulary(
    "gpt-2",
    ["<|end_of_text|>", "<fim_prefix>", "<fim_pad>", "<|start_of_role|>", "<|end_of_role|>"],
    _tokens("GPT2Tokenizer", "<|end_of_text|>", "<|end_of_text|>", pad_token="<|end_of_text|>")
    | {"add_bos_token": False, "add_prefix_space": False, "extra_special_tokens": {}},
)
GRANITE4 = Vocabulary(
    "smaug-bpe",  # llama.cpp also calls it `dbrx`
    ["<|pad|>", "<|end_of_text|>", "<|unk|>", "<|start_of_role|>", "<|end_of_role|>"],
    _tokens("GPT2Tokenizer", "<|end_of_text|>", "<|end_of_text|>", pad_token="<|pad|>")
    | {"add_bos_token": False, "add_prefix_space": False, "unk_token": "<|unk|>"},
)
LFM2 = Vocabulary(
    "llama-bpe",
    ["<|pad|>", "<|startoftext|>", "<|endoftext|>", "<|im_start|>", "<|im_end|>"],
    _tokens("PreTrainedTokenizerFast", "<|startoftext|>", "<|im_end|>", pad_token="<|pad|>")
    | {"add_bos_token": True, "add_eos_token": False},
    first="<|startoftext|>",
)
SMOLVLM = Vocabulary(
    "gpt-2",  # it also isolates digits, which transformers' GPT2Tokenizer leaves out
    ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<image>", "<end_of_utterance>"],
    _tokens("GPT2Tokenizer", "<|im_start|>", "<end_of_utterance>", pad_token="<|im_end|>")
    | {"add_prefix_space": False, "additional_special_tokens": ["<image>", "<end_of_utterance>"]},
)
QWEN = Vocabulary(
    "qwen2",
    ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|image_pad|>"],
    _tokens("Qwen2Tokenizer", None, "<|im_end|>", pad_token="<|endoftext|>", unk_token=None)
    | {"add_bos_token": False, "add_prefix_space": False, "split_special_tokens": False},
    is_nfc=True,
)
_IMAGES = {"boi_token": "<start_of_image>", "image_token": "<image_soft_token>"}
GEMMA3 = Vocabulary(
    "gemma3",
    ["<unk>", "<bos>", "<eos>", "<pad>", "<mask>", "<end_of_turn>", *_IMAGES.values()],
    _tokens("GemmaTokenizer", "<bos>", "<eos>", pad_token="<pad>", unk_token="<unk>", **_IMAGES)
    | {"add_bos_token": True, "add_eos_token": False, "extra_special_tokens": _IMAGES},
    first="<bos>",
)
GEMMA4 = Vocabulary(
    "gemma4",
    ["<unk>", "<bos>", "<eos>", "<pad>", "<mask>", "<|turn>", "<turn|>", "<image|>", "<audio|>"],
    _tokens("GemmaTokenizer", "<bos>", "<eos>", pad_token="<pad>", unk_token="<unk>")
    | {"sot_token": "<|turn>", "eot_token": "<turn|>"},
)
PHI4 = Vocabulary(
    "llama-bpe",
    ["<|endoftext|>", "<|fim_prefix|>", "<|dummy_85|>", "<|im_start|>", "<|im_end|>"],
    _tokens("PreTrainedTokenizerFast", "<|endoftext|>", "<|im_end|>", pad_token="<|dummy_85|>"),
    flags={"lstrip": True, "rstrip": True},
)
HARMONY = Vocabulary(
    "gpt-4o",
    ["<|startoftext|>", "<|endoftext|>", "<|return|>", "<|end|>", "<|call|>"],
    _tokens("PreTrainedTokenizerFast", "<|startoftext|>", "<|return|>", pad_token="<|endoftext|>"),
)
TEKKEN = Vocabulary(
    "tekken",
    ["<unk>", "<s>", "</s>", "[INST]", "[/INST]", "<pad>"],
    _tokens("PreTrainedTokenizerFast", "<s>", "</s>", unk_token="<unk>", pad_token="<pad>"),
    first="<s>",
)
_BEGIN, _END = (
    "<\uff5cbegin\u2581of\u2581sentence\uff5c>",
    "<\uff5cend\u2581of\u2581sentence\uff5c>",
)
DEEPSEEK = Vocabulary(
    "llama-bpe",  # its own splitter is tested with the tokenizers
    [_BEGIN, _END, "<\uff5c\u2581pad\u2581\uff5c>", "<\uff5cUser\uff5c>"],
    _tokens("PreTrainedTokenizerFast", _BEGIN, _END, pad_token=_END, add_bos_token=True),
    first=_BEGIN,
)
_GLM_STOPS = ["<|endoftext|>", "<|user|>", "<|observation|>"]
GLM = Vocabulary(
    "llama-bpe",
    ["<|endoftext|>", "[gMASK]", "<sop>", "<|user|>", "<|assistant|>", "<|observation|>"],
    _tokens("PreTrainedTokenizerFast", None, "<|endoftext|>", pad_token="<|endoftext|>"),
)

_SIZES = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
_USUAL = _SIZES | {"hidden_act": "silu", "tie_word_embeddings": False, "torch_dtype": "bfloat16"}
_LLAMA3_STOPS = ["<|end_of_text|>", "<|eom_id|>", "<|eot_id|>"]
_MISTRAL = _USUAL | {
    "bos_token_id": "<s>",
    "eos_token_id": "</s>",
    "max_position_embeddings": 32768,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e6,
    "sliding_window": None,
}
_GRANITE = _USUAL | {
    "attention_bias": False,
    "attention_multiplier": 0.015625,
    "embedding_multiplier": 12.0,
    "logits_scaling": 6.0,
    "residual_multiplier": 0.22,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-6,
    "rope_scaling": None,
    "rope_theta": 1500000.0,
    "tie_word_embeddings": True,
    **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), "<|end_of_text|>"),
}
_GRANITE4 = (
    _named("granitemoehybrid", "GraniteMoeHybridForCausalLM")
    | _GRANITE
    | {
        "layer_types": ["mamba", "attention", "mamba"],
        "mamba_chunk_size": 8,
        "mamba_conv_bias": True,
        "mamba_d_conv": 4,
        "mamba_d_head": 32,
        "mamba_d_state": 16,
        "mamba_expand": 2,
        "mamba_n_groups": 1,
        "mamba_n_heads": 4,
        "mamba_proj_bias": False,
        "normalization_function": "rmsnorm",
        "num_experts_per_tok": 0,
        "num_hidden_layers": 3,
        "num_local_experts": 0,
        "pad_token_id": "<|pad|>",
        "position_embedding_type": "nope",
        "rms_norm_eps": 1e-5,
        "rope_theta": 10000,
        "shared_intermediate_size": 96,
    }
)
_QWEN = _USUAL | {
    "bos_token_id": "<|endoftext|>",
    "eos_token_id": "<|im_end|>",
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e6,
    "use_sliding_window": False,
}
_QWEN3 = _QWEN | {
    "attention_bias": False,
    "head_dim": 32,
    "max_position_embeddings": 40960,
    "max_window_layers": 2,
    "rope_scaling": None,
    "sliding_window": None,
}
_QWEN_GENERATION = {"eos_token_id": ["<|im_end|>", "<|endoftext|>"], "do_sample": True, "top_k": 20}
_QWEN_EXPERTS = {"moe_intermediate_size": 32, "num_experts": 4, "num_experts_per_tok": 2}
_QWEN_ROUTING = {"decoder_sparse_step": 1, "mlp_only_layers": [], "norm_topk_prob": True}
_HYBRID = {
    "full_attention_interval": 4,
    "head_dim": 32,
    "num_hidden_layers": 4,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_value_head_dim": 16,
    "max_position_embeddings": 262144,
}
_QWEN35_TEXT = (
    _SIZES
    | _HYBRID
    | {
        "attention_bias": False,
        "attn_output_gate": True,
        "dtype": "bfloat16",
        "eos_token_id": "<|endoftext|>",
        "hidden_act": "silu",
        "layer_types": [LINEAR, LINEAR, LINEAR, GLOBAL],
        "mamba_ssm_dtype": "float32",
        "mlp_only_layers": [],
        "mtp_num_hidden_layers": 1,
        "rms_norm_eps": 1e-6,
        "rope_parameters": {
            "mrope_interleaved": True,
            "mrope_section": [2, 1, 1],
            "rope_type": "default",
            "rope_theta": 10000000,
            "partial_rotary_factor": 0.25,
        },
    }
)
_TOWER = {"hidden_size": 16, "intermediate_size": 16}
_QWEN35 = {
    "image_token_id": "<|image_pad|>",
    "tie_word_embeddings": False,
    "vision_config": _TOWER
    | {"depth": 1, "num_heads": 1, "out_hidden_size": 64, "num_position_embeddings": 4},
}
_SIGLIP = _TOWER | {"num_hidden_layers": 1, "num_attention_heads": 1, "image_size": 56}
_GEMMA3_STOPS = {"eos_token_id": ["<eos>", "<end_of_turn>"]}
_GEMMA3_TEXT = _SIZES | {"num_hidden_layers": 6, "head_dim": 32, "query_pre_attn_scalar": 32}
_GEMMA4_TEXT = _SIZES | {
    "attention_bias": False,
    "attention_k_eq_v": True,
    "bos_token_id": "<bos>",
    "dtype": "bfloat16",
    "eos_token_id": "<eos>",
    "final_logit_softcapping": 30.0,
    "global_head_dim": 32,
    "head_dim": 16,
    "hidden_activation": "gelu_pytorch_tanh",
    "hidden_size_per_layer_input": 0,
    "layer_types": [LOCAL, GLOBAL],
    "max_position_embeddings": 262144,
    "num_global_key_value_heads": 1,
    "num_kv_shared_layers": 0,
    "pad_token_id": "<pad>",
    "rms_norm_eps": 1e-6,
    "rope_parameters": {
        GLOBAL: {"partial_rotary_factor": 0.25, "rope_theta": 1e6, "rope_type": "proportional"},
        LOCAL: {"rope_theta": 1e4, "rope_type": "default"},
    },
    "sliding_window": 8,
    "tie_word_embeddings": True,
    "use_bidirectional_attention": "vision",
    "use_double_wide_mlp": False,
}
_GEMMA4 = {"audio_config": None, "eos_token_id": ["<eos>", "<turn|>"], "tie_word_embeddings": True}
_DRAFT = ("mtp.fc.weight", "mtp.layers.0.input_layernorm.weight")
_MISTRAL3 = _named("mistral3", "Mistral3ForConditionalGeneration") | {
    "image_token_index": 10,
    "multimodal_projector_bias": False,
    "spatial_merge_size": 2,
    "vision_config": _SIGLIP | {"model_type": "pixtral", "head_dim": 16, "patch_size": 14},
}
_MISTRAL3_TEXT = _SIZES | {"head_dim": 32, "rms_norm_eps": 1e-5, "sliding_window": None}
_MISTRAL3_NAMES = [
    "language_model.model.layers.0.mlp.up_proj.weight",
    "multi_modal_projector.patch_merger.merging_layer.weight",
]
_SIGMOID_EXPERTS = {
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 32,
    "n_routed_experts": 8,
    "n_shared_experts": 1,
    "norm_topk_prob": True,
    "num_experts_per_tok": 2,
    "num_nextn_predict_layers": 1,
}
_NEMOTRON = (
    _named("nemotron_h", "NemotronHForCausalLM")
    | _SIZES
    | {
        "attention_bias": False,
        "chunk_size": 8,
        "conv_kernel": 4,
        "eos_token_id": "</s>",
        "expand": 2,
        "head_dim": 32,
        "layer_norm_epsilon": 1e-5,
        "mamba_head_dim": 16,
        "mamba_hidden_act": "silu",
        "mamba_num_heads": 6,
        "mamba_proj_bias": False,
        "max_position_embeddings": 262144,
        "mlp_bias": False,
        "mlp_hidden_act": "relu2",
        "n_groups": 2,
        "num_hidden_layers": 4,
        "sliding_window": None,
        "ssm_state_size": 16,
        "tie_word_embeddings": False,
        "use_bias": False,
        "use_conv_bias": True,
    }
)
_SCORE_BIAS = "model.layers.1.mlp.gate.e_score_correction_bias"
_TRAILING_DRAFT = ("model.layers.2.eh_proj.weight", "model.layers.2.enorm.weight")
_INDEXED = (
    _USUAL
    | _SIGMOID_EXPERTS
    | {
        "attention_bias": False,
        "index_head_dim": 64,
        "index_n_heads": 32,
        "index_topk": 8,
        "kv_lora_rank": 32,
        "n_group": 1,
        "num_key_value_heads": 4,
        "q_lora_rank": 48,
        "qk_nope_head_dim": 16,
        "qk_rope_head_dim": 8,
        "routed_scaling_factor": 2.5,
        "scoring_func": "sigmoid",
        "topk_group": 1,
        "topk_method": "noaux_tc",
        "v_head_dim": 16,
    }
)
_DEEPSEEK_ENDS = {"bos_token_id": _BEGIN, "eos_token_id": _END}
_GLM_ENDS = {"eos_token_id": _GLM_STOPS, "pad_token_id": "<|endoftext|>"}
_MIXED_STREAMS = {"hc_eps": 1e-6, "hc_mult": 4, "hc_sinkhorn_iters": 20, "swiglu_limit": 10.0}
_YARN = {"beta_fast": 32, "beta_slow": 1, "type": "yarn"}

PUBLISHED = {
    "Llama-3.3-70B-Instruct": Published(
        _named("llama", "LlamaForCausalLM")
        | _USUAL
        | {
            "attention_bias": False,
            "bos_token_id": "<|begin_of_text|>",
            "eos_token_id": _LLAMA3_STOPS,
            "max_position_embeddings": 131072,
            "mlp_bias": False,
            "pretraining_tp": 1,
            "rms_norm_eps": 1e-5,
            "rope_scaling": {
                "factor": 8.0,
                "low_freq_factor": 1.0,
                "high_freq_factor": 4.0,
                "original_max_position_embeddings": 8192,
                "rope_type": "llama3",
            },
            "rope_theta": 500000.0,
        },
        LLAMA3,
        ["model.layers.0.mlp.up_proj.weight", "lm_head.weight"],
    ),
    "SmolLM3-3B": Published(
        _named("smollm3", "SmolLM3ForCausalLM")
        | _USUAL
        | {
            "bos_token_id": "<|begin_of_text|>",
            "eos_token_id": "<|eot_id|>",
            "layer_types": [GLOBAL] * 4,
            "max_position_embeddings": 65536,
            "no_rope_layer_interval": 4,
            "no_rope_layers": [1, 1, 1, 0],
            "num_hidden_layers": 4,
            "pad_token_id": "<|eom_id|>",
            "rope_theta": 5000000.0,
            "sliding_window": None,
            "tie_word_embeddings": True,
            "use_sliding_window": False,
        },
        LLAMA3._replace(first=None),
        ["model.layers.3.self_attn.q_proj.weight"],
    ),
    "SmolVLM-256M-Instruct": Published(
        _named("idefics3", "Idefics3ForConditionalGeneration")
        | {
            "image_token_id": "<image>",
            "pad_token_id": "<|im_end|>",
            "scale_factor": 4,
            "tie_word_embeddings": False,
            "text_config": _named("llama", "VLlama3ForCausalLM")
            | _USUAL
            | {"max_position_embeddings": 8192, "rms_norm_eps": 1e-5, "rope_theta": 100000}
            | {"eos_token_id": "<|im_end|>", "rope_interleaved": False, "suppress_tokens": None},
            "vision_config": _SIGLIP | {"patch_size": 14},
        },
        SMOLVLM,
        [
            "model.text_model.layers.0.mlp.up_proj.weight",
            "model.connector.modality_projection.proj.weight",
            "lm_head.weight",
        ],
        {"eos_token_id": "<end_of_utterance>"},
    ),
    "Mistral-7B-Instruct-v0.3": Published(
        _named("mistral", "MistralForCausalLM") | _MISTRAL, MISTRAL, ["lm_head.weight"]
    ),
    "Mistral-Small-3.1-24B-Instruct-2503": Published(
        _MISTRAL3
        | {
            "text_config": _MISTRAL3_TEXT
            | {"model_type": "mistral", "max_position_embeddings": 131072, "rope_theta": 1e9},
            "tie_word_embeddings": False,  # it has a head, which transformers would not build
        },
        TEKKEN,
        _MISTRAL3_NAMES,
    ),
    "Ministral-3-3B-Instruct-2512": Published(
        _MISTRAL3
        | {
            "text_config": _MISTRAL3_TEXT
            | {
                "model_type": "ministral3",
                "max_position_embeddings": 256,
                "rope_parameters": {
                    "beta_fast": 32.0,
                    "beta_slow": 1.0,
                    "factor": 16.0,
                    "llama_4_scaling_beta": 0.1,
                    "mscale": 1.0,
                    "mscale_all_dim": 1.0,
                    "original_max_position_embeddings": 16,
                    "rope_theta": 1000000.0,
                    "rope_type": "yarn",
                    "type": "yarn",
                },
                "tie_word_embeddings": True,
            }
        },
        TEKKEN,
        _MISTRAL3_NAMES,
    ),
    "DeepSeek-V3": Published(
        _named("deepseek_v3", "DeepseekV3ForCausalLM")
        | _USUAL
        | _SIGMOID_EXPERTS
        | {
            "attention_bias": False,
            "bos_token_id": _BEGIN,
            "eos_token_id": _END,
            "ep_size": 1,
            "kv_lora_rank": 32,
            "max_position_embeddings": 163840,
            "moe_layer_freq": 1,
            "n_group": 4,
            "num_key_value_heads": 4,
            "q_lora_rank": 48,
            "qk_nope_head_dim": 16,
            "qk_rope_head_dim": 8,
            "rms_norm_eps": 1e-6,
            "rope_scaling": {
                "beta_fast": 32,
                "beta_slow": 1,
                "factor": 40,
                "mscale": 1.0,
                "mscale_all_dim": 1.0,
                "original_max_position_embeddings": 4096,
                "type": "yarn",
            },
            "rope_theta": 10000,
            "routed_scaling_factor": 2.5,
            "scoring_func": "sigmoid",
            "topk_group": 2,
            "topk_method": "noaux_tc",
            "v_head_dim": 16,
        },
        DEEPSEEK,
        ["model.layers.0.self_attn.kv_b_proj.weight", _SCORE_BIAS],
        spare_rows=9,
        extra=_TRAILING_DRAFT,
    ),
    "DeepSeek-V3.2": Published(
        _named("deepseek_v32", "DeepseekV32ForCausalLM")
        | _INDEXED
        | _DEEPSEEK_ENDS
        | {
            "max_position_embeddings": 163840,
            "n_group": 4,
            "rope_scaling": _YARN
            | {"factor": 40, "mscale": 1.0, "mscale_all_dim": 1.0}
            | {"original_max_position_embeddings": 4096},
            "rope_theta": 10000,
            "topk_group": 2,
        },
        DEEPSEEK,
        ["model.layers.0.self_attn.indexer.k_norm.bias", _SCORE_BIAS],
        extra=_TRAILING_DRAFT,
    ),
    "DeepSeek-V4-Flash": Published(
        _named("deepseek_v4", "DeepseekV4ForCausalLM")
        | _DEEPSEEK_ENDS
        | _MIXED_STREAMS
        | {
            "compress_ratios": [0, 4, 128, 0],  # the last is the draft's
            "compress_rope_theta": 160000,
            "head_dim": 128,
            "hidden_size": 64,
            "index_head_dim": 64,
            "index_n_heads": 32,
            "index_topk": 2,
            "max_position_embeddings": 1048576,
            "moe_intermediate_size": 32,
            "n_routed_experts": 8,
            "num_attention_heads": 4,
            "num_experts_per_tok": 2,
            "num_hash_layers": 1,
            "num_hidden_layers": 3,
            "o_groups": 2,
            "o_lora_rank": 32,
            "q_lora_rank": 32,
            "qk_rope_head_dim": 16,
            "rope_scaling": _YARN | {"factor": 16, "original_max_position_embeddings": 65536},
            "rope_theta": 10000,
            "scoring_func": "sqrtsoftplus",
            "sliding_window": 8,
            "topk_method": "noaux_tc",
        },
        DEEPSEEK,
        [
            *("embed.weight", "head.weight", "hc_head_fn", "layers.0.ffn.gate.tid2eid"),
            *("layers.1.attn.indexer.compressor.ape", "layers.1.ffn.experts.7.w2.weight"),
            "layers.0.attn.kv_norm.weight",
        ],
        extra=("mtp.0.enorm.weight",),
    ),
    "GLM-5.2": Published(
        _named("glm_moe_dsa", "GlmMoeDsaForCausalLM")
        | _INDEXED
        | _GLM_ENDS
        | {
            "indexer_rope_interleave": True,
            "indexer_types": ["full", "shared"],
            "max_position_embeddings": 1048576,
            "rms_norm_eps": 1e-5,
            "rope_interleave": True,
            "rope_parameters": {"rope_theta": 1000000, "rope_type": "default"},
        },
        GLM,
        ["model.layers.0.self_attn.indexer.weights_proj.weight", _SCORE_BIAS],
        {"eos_token_id": _GLM_STOPS},
        extra=_TRAILING_DRAFT,
    ),
    "GLM-5.3-Flash": Published(
        _named("glm5_next", "Glm5NextForConditionalGeneration")
        | {
            "text_config": _INDEXED
            | _GLM_ENDS
            | _MIXED_STREAMS
            | {
                "head_dim": 0,
                "index_kpool": 4,
                "index_kpool_always_select_tail": True,
                "indexer_types": ["full", "full"],
                "layer_types": [LINEAR, "deepseek_sparse_attention"],
                "linear_attn_config": {"num_heads": 4, "head_dim": 32}
                | {"short_conv_kernel_size": 4, "gate_lower_bound": -5.0},
                "mla_use_nope": True,
                "mlp_layer_types": ["dense", "sparse"],
                "model_type": "glm5_next_text",
                "qk_rope_head_dim": 0,
            },
            "vision_config": GLM_TOWER,
        },
        GLM,
        [
            "model.language_model.layers.0.hc_attn_fn",
            "model.language_model.layers.0.self_attn.q_conv1d.weight",
            "model.language_model.layers.1.self_attn.indexer.index_kpool_compress_ape",
        ],
        {"eos_token_id": _GLM_STOPS},
    ),
    "Moonlight-16B-A3B": Published(
        _named("deepseek_v3", "DeepseekV3ForCausalLM")
        | _USUAL
        | _SIGMOID_EXPERTS
        | {
            "bos_token_id": _BEGIN,
            "eos_token_id": _END,
            "kv_lora_rank": 32,
            "max_position_embeddings": 8192,
            "n_group": 1,
            "n_shared_experts": 2,
            "num_key_value_heads": 4,
            "num_nextn_predict_layers": 0,
            "q_lora_rank": None,
            "qk_nope_head_dim": 16,
            "qk_rope_head_dim": 8,
            "rms_norm_eps": 1e-5,
            "rope_theta": 50000.0,
            "routed_scaling_factor": 2.446,
            "topk_group": 1,
            "v_head_dim": 16,
        },
        DEEPSEEK,  # in place of its tiktoken file, which transformers does not read
        ["model.layers.0.self_attn.q_proj.weight", _SCORE_BIAS],
    ),
    "GLM-4.5-Air": Published(
        _named("glm4_moe", "Glm4MoeForCausalLM")
        | _USUAL
        | _SIGMOID_EXPERTS
        | {
            "attention_bias": True,
            "eos_token_id": _GLM_STOPS,
            "head_dim": 32,
            "max_position_embeddings": 131072,
            "n_group": 1,
            "pad_token_id": "<|endoftext|>",
            "partial_rotary_factor": 0.5,
            "rms_norm_eps": 1e-5,
            "rope_scaling": None,
            "rope_theta": 1000000,
            "routed_scaling_factor": 1.0,
            "topk_group": 1,
            "use_qk_norm": False,
        },
        GLM,
        ["model.layers.1.mlp.experts.7.up_proj.weight", _SCORE_BIAS],
        {"eos_token_id": _GLM_STOPS},
        spare_rows=9,
        extra=_TRAILING_DRAFT,
    ),
    "Mixtral-8x7B-Instruct-v0.1": Published(
        _named("mixtral", "MixtralForCausalLM")
        | _MISTRAL
        | {"num_experts_per_tok": 2, "num_local_experts": 8},
        MISTRAL,
        ["model.layers.0.block_sparse_moe.experts.7.w3.weight"],
    ),
    "granite-3.1-2b-instruct": Published(
        _named("granite", "GraniteForCausalLM")
        | _GRANITE
        | {"logits_scaling": 8.0, "mlp_bias": False, "rope_theta": 5000000.0},
        GRANITE,
        ["model.layers.0.mlp.up_proj.weight"],
    ),
    "granite-3.1-1b-a400m-instruct": Published(
        _named("granitemoe", "GraniteMoeForCausalLM")
        | _GRANITE
        | {"num_experts_per_tok": 2, "num_local_experts": 4},
        GRANITE,
        ["model.layers.0.block_sparse_moe.input_linear.weight"],
    ),
    "granite-4.0-h-tiny": Published(
        _GRANITE4 | {"intermediate_size": 32, "num_experts_per_tok": 2, "num_local_experts": 4},
        GRANITE4,
        ["model.layers.0.mamba.A_log", "model.layers.0.block_sparse_moe.input_linear.weight"],
    ),
    "granite-4.0-h-micro": Published(
        _GRANITE4 | {"logits_scaling": 8},
        GRANITE4,
        ["model.layers.0.mamba.conv1d.bias", "model.layers.0.shared_mlp.input_linear.weight"],
    ),
    "granite-4.0-micro": Published(
        _GRANITE4
        | {"layer_types": ["attention"] * 3, "position_embedding_type": "rope"}
        | {"logits_scaling": 10, "rope_theta": 10000000},
        GRANITE4,
        ["model.layers.0.self_attn.q_proj.weight", "model.layers.0.shared_mlp.input_linear.weight"],
    ),
    "LFM2-1.2B": Published(
        _named("lfm2", "Lfm2ForCausalLM")
        | {key: size for key, size in _SIZES.items() if key != "intermediate_size"}
        | {
            "block_auto_adjust_ff_dim": True,
            "block_dim": 64,
            "block_ff_dim": 208,
            "block_ffn_dim_multiplier": 1.0,
            "block_multiple_of": 32,
            "block_norm_eps": 1e-5,
            "block_use_swiglu": True,
            "bos_token_id": "<|startoftext|>",
            "conv_L_cache": 3,
            "conv_bias": False,
            "conv_dim": 64,
            "conv_dim_out": 64,
            "eos_token_id": "<|im_end|>",
            "full_attn_idxs": [2],
            "max_position_embeddings": 128000,
            "norm_eps": 1e-5,
            "num_heads": 4,
            "num_hidden_layers": 4,
            "pad_token_id": "<|pad|>",
            "rope_theta": 1000000.0,
            "torch_dtype": "bfloat16",
            "use_pos_enc": True,
        },
        LFM2,
        ["model.embedding_norm.weight", "model.layers.0.conv.conv.weight"],
        spare_rows=9,
    ),
    "Qwen2.5-7B-Instruct": Published(
        _named("qwen2", "Qwen2ForCausalLM")
        | _QWEN
        | {"max_position_embeddings": 32768, "max_window_layers": 2, "sliding_window": 131072},
        QWEN,
        ["model.layers.0.self_attn.q_proj.bias"],
        _QWEN_GENERATION,
        spare_rows=9,
    ),
    "Qwen3-8B": Published(
        _named("qwen3", "Qwen3ForCausalLM") | _QWEN3,
        QWEN,
        ["model.layers.0.self_attn.q_norm.weight"],
        _QWEN_GENERATION,
        spare_rows=9,
    ),
    "Qwen3-30B-A3B": Published(
        _named("qwen3_moe", "Qwen3MoeForCausalLM") | _QWEN3 | _QWEN_EXPERTS | _QWEN_ROUTING,
        QWEN,
        ["model.layers.0.mlp.experts.3.up_proj.weight"],
        _QWEN_GENERATION,
        spare_rows=9,
    ),
    "Qwen3-Next-80B-A3B-Thinking": Published(
        _named("qwen3_next", "Qwen3NextForCausalLM")
        | _QWEN
        | _HYBRID
        | _QWEN_EXPERTS
        | _QWEN_ROUTING
        | {"partial_rotary_factor": 0.25, "rope_scaling": None, "rope_theta": 10000000}
        | {"shared_expert_intermediate_size": 32},
        QWEN,
        ["model.layers.0.linear_attn.in_proj_qkvz.weight"],
        _QWEN_GENERATION,
        spare_rows=9,
        extra=_DRAFT,
    ),
    "Qwen3.5-9B": Published(
        _named("qwen3_5", "Qwen3_5ForConditionalGeneration")
        | _QWEN35
        | {"text_config": _QWEN35_TEXT | {"model_type": "qwen3_5_text"}},
        QWEN._replace(kind="qwen35"),
        ["model.language_model.layers.0.linear_attn.A_log", "model.visual.pos_embed.weight"],
        spare_rows=9,
        extra=_DRAFT,
    ),
    "Qwen3.5-122B-A10B": Published(
        _named("qwen3_5_moe", "Qwen3_5MoeForConditionalGeneration")
        | _QWEN35
        | {
            "text_config": {k: v for k, v in _QWEN35_TEXT.items() if k != "intermediate_size"}
            | _QWEN_EXPERTS
            | {"model_type": "qwen3_5_moe_text", "shared_expert_intermediate_size": 32}
        },
        QWEN._replace(kind="qwen35"),
        ["model.language_model.layers.0.mlp.shared_expert_gate.weight"],
        spare_rows=9,
        extra=_DRAFT,
    ),
    "Qwen3.8-Flash-Next": Published(
        _named("qwen4_exp", "Qwen4ExpForConditionalGeneration")
        | _QWEN35
        | {
            "text_config": {k: v for k, v in _QWEN35_TEXT.items() if k != "intermediate_size"}
            | _QWEN_EXPERTS
            | {"model_type": "qwen4_exp_text", "shared_expert_intermediate_size": 32}
            | {"hc_count": 4, "hc_lowrank": 16, "output_gate_type": "sigmoid"}
            | {"indexer_n_heads": 32, "indexer_kv_heads": 1, "indexer_head_dim": 32}
            | {"indexer_budget": 8, "indexer_compress_ratio": 4}
            | {"ple_layer_ids": [2], "ple_embed_dim": 64, "ngram_size": 3, "heads_per_ngram": 8}
            | {"ngram_vocab_size_base": 100, "split_ngram_parts": 128}
        },
        QWEN._replace(kind="qwen35"),
        [
            "model.language_model.hyper_connection_mixer.hc_norm.weight",
            "model.language_model.layers.1.ple.ple_embedding.ngram_embedding.shard_127.weight",
        ],
        spare_rows=9,
        extra=_DRAFT,
    ),
    "NVIDIA-Nemotron-Nano-9B-v2": Published(
        _NEMOTRON | {"hybrid_override_pattern": "M-*-"},
        TEKKEN,
        ["backbone.embeddings.weight", "backbone.layers.1.mixer.up_proj.weight", "lm_head.weight"],
    ),
    "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16": Published(
        _NEMOTRON
        | {
            "hybrid_override_pattern": "ME*E",
            "moe_intermediate_size": 32,
            "moe_shared_expert_intermediate_size": 64,
            "n_group": 1,
            "n_routed_experts": 8,
            "n_shared_experts": 1,
            "norm_topk_prob": True,
            "num_experts_per_tok": 6,
            "routed_scaling_factor": 2.5,
            "topk_group": 1,
        },
        TEKKEN,
        [
            "backbone.layers.1.mixer.experts.7.up_proj.weight",
            "backbone.layers.1.mixer.gate.e_score_correction_bias",
            "backbone.norm_f.weight",
        ],
    ),
    "Muse-Glimmer-30B": Published(
        _named("muse_glimmer", "MuseGlimmerForConditionalGeneration")
        | {
            "out_hidden_size": 64,
            "projector_hidden_size": 16,
            "text_config": _SIZES
            | {
                "bos_token_id": "<|begin_of_text|>",
                "eos_token_id": "<|end_of_text|>",
                "final_logit_softcapping": 20.0,
                "head_dim": 32,
                "layer_rope_theta": [500000.0, 500000.0, 500000.0, 0],
                "layer_types": [LOCAL, LOCAL, LOCAL, GLOBAL],
                "model_type": "muse_glimmer_text",
                "num_hidden_layers": 4,
                "output_multiplier": 0.19611613513818404,
                "post_norm_eps": 1e-8,
                "qk_scale_factor": 3.87,
                "rope_parameters": {"rope_theta": 500000.0, "rope_type": "default"},
                "sliding_window": 8,
                "tie_word_embeddings": False,
            },
            "vision_config": _TOWER | {"num_hidden_layers": 1, "num_attention_heads": 1},
        },
        LLAMA3,
        [
            "model.language_model.layers.0.self_attn.gate_proj.weight",
            "model.vision_adapter.fc1.weight",
        ],
    ),
    "gemma-2-27b-it": Published(
        _named("gemma2", "Gemma2ForCausalLM")
        | _SIZES
        | {
            "attn_logit_softcapping": 50.0,
            "bos_token_id": "<bos>",
            "eos_token_id": "<eos>",
            "final_logit_softcapping": 30.0,
            "head_dim": 32,
            "hidden_act": "gelu_pytorch_tanh",
            "hidden_activation": "gelu_pytorch_tanh",
            "max_position_embeddings": 8192,
            "pad_token_id": "<pad>",
            "query_pre_attn_scalar": 36,
            "rope_theta": 10000.0,
            "sliding_window": 8,
            "sliding_window_size": 8,
        },
        GEMMA3,
        ["model.layers.0.pre_feedforward_layernorm.weight"],
    ),
    "gemma-3-1b-it": Published(
        _named("gemma3_text", "Gemma3ForCausalLM")
        | _GEMMA3_TEXT
        | _GEMMA3_STOPS
        | {
            "attn_logit_softcapping": None,
            "bos_token_id": "<bos>",
            "final_logit_softcapping": None,
            "hidden_activation": "gelu_pytorch_tanh",
            "max_position_embeddings": 32768,
            "num_key_value_heads": 1,
            "pad_token_id": "<pad>",
            "rope_local_base_freq": 10000,
            "rope_scaling": None,
            "rope_theta": 1000000,
            "sliding_window": 8,
            "sliding_window_pattern": 6,
        },
        GEMMA3,
        ["model.layers.0.pre_feedforward_layernorm.weight"],
        spare_rows=-1,
    ),
    "gemma-3-27b-it": Published(
        _named("gemma3", "Gemma3ForConditionalGeneration")
        | _GEMMA3_STOPS
        | {
            "mm_tokens_per_image": 4,
            "text_config": _GEMMA3_TEXT
            | {"model_type": "gemma3_text", "sliding_window": 8}
            | {"rope_scaling": {"factor": 8.0, "rope_type": "linear"}},
            "vision_config": _SIGLIP | {"patch_size": 14, "vision_use_head": False},
        },
        GEMMA3,
        [
            "language_model.model.layers.0.mlp.up_proj.weight",
            "multi_modal_projector.mm_soft_emb_norm.weight",
        ],
        spare_rows=9,
    ),
    "gemma-4-26B-A4B-it": Published(
        _named("gemma4", "Gemma4ForConditionalGeneration")
        | _GEMMA4
        | {
            "text_config": _GEMMA4_TEXT
            | {"model_type": "gemma4_text", "enable_moe_block": True}
            | {"moe_intermediate_size": 32, "num_experts": 4, "top_k_experts": 2},
            "vision_config": _TOWER
            | {"num_hidden_layers": 1, "position_embedding_size": 4, "standardize": True},
        },
        GEMMA4,
        ["model.language_model.layers.0.experts.gate_up_proj", "model.vision_tower.std_bias"],
    ),
    "gemma-4-12B-it": Published(
        _named("gemma4_unified", "Gemma4UnifiedForConditionalGeneration")
        | _GEMMA4
        | {
            "text_config": _GEMMA4_TEXT
            | {"model_type": "gemma4_unified_text", "enable_moe_block": False, "num_experts": None},
            "vision_config": {"mm_embed_dim": 16, "mm_posemb_size": 4, "output_proj_dims": 16},
            "audio_config": {"audio_embed_dim": 16},
        },
        GEMMA4,
        ["model.language_model.layers.0.layer_scalar"],
        {"suppress_tokens": ["<audio|>", "<image|>"]},
    ),
    "phi-4": Published(
        _named("phi3", "Phi3ForCausalLM")
        | _USUAL
        | {
            "attention_bias": False,
            "bos_token_id": "<|endoftext|>",
            "eos_token_id": "<|im_end|>",
            "max_position_embeddings": 16384,
            "original_max_position_embeddings": 16384,
            "pad_token_id": "<|dummy_85|>",
            "rms_norm_eps": 1e-5,
            "rope_scaling": None,
            "rope_theta": 250000.0,
            "sliding_window": None,
        },
        PHI4,
        ["model.layers.0.self_attn.qkv_proj.weight"],
    ),
    "gpt-oss-20b": Published(
        _named("gpt_oss", "GptOssForCausalLM")
        | _SIZES
        | {
            "attention_bias": True,
            "eos_token_id": "<|return|>",
            "experts_per_token": 4,
            "head_dim": 64,
            "hidden_act": "silu",
            "initial_context_length": 4096,
            "layer_types": [LOCAL, GLOBAL],
            "max_position_embeddings": 131072,
            "num_experts_per_tok": 4,
            "num_local_experts": 4,
            "pad_token_id": "<|endoftext|>",
            "quantization_config": {"quant_method": "mxfp4"},
            "rms_norm_eps": 1e-5,
            "rope_scaling": {
                "beta_fast": 32.0,
                "beta_slow": 1.0,
                "factor": 32.0,
                "original_max_position_embeddings": 4096,
                "rope_type": "yarn",
                "truncate": False,
            },
            "rope_theta": 150000,
            "sliding_window": 8,
            "swiglu_limit": 7.0,
            "tie_word_embeddings": False,
        },
        HARMONY,
        ["model.layers.0.mlp.experts.gate_up_proj_blocks", "model.layers.0.self_attn.sinks"],
        {"eos_token_id": ["<|return|>", "<|endoftext|>", "<|call|>"]},
        spare_rows=9,
    ),
}


def write_published(folder, published):
    """Write the checkpoint. Returns the same model in transformers, in float32."""
    ids = _write_tokenizer(folder, published.vocabulary)
    config = _with_ids(published.config, ids)
    config.get("text_config", config)["vocab_size"] = len(ids) + published.spare_rows

    torch.manual_seed(0)
    plain = json.loads(json.dumps({k: v for k, v in config.items() if k != "quantization_config"}))
    kind = getattr(transformers, config["architectures"][0])
    model = kind(transformers.AutoConfig.for_model(**plain, attn_implementation="eager")).eval()
    with torch.no_grad():
        randomize(model.float())
        for tensor in model.state_dict().values():
            tensor.copy_(_in_bfloat16(tensor))
    model.save_pretrained(folder)
    tensors = {name: _in_bfloat16(t) for name, t in load_file(folder / "model.safetensors").items()}
    tensors = as_published(tensors) | {name: torch.ones(64) for name in published.extra}
    if "quantization_config" in config:
        _pack_experts(model, tensors)

    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))
    generation = _with_ids(published.generation or {}, ids)
    (folder / "generation_config.json").write_text(json.dumps(generation))
    return model


def _in_bfloat16(tensor):
    return tensor.bfloat16() if tensor.is_floating_point() else tensor


def _pack_experts(model, tensors):
    for name in [name for name in tensors if name.endswith("_proj")]:
        parts, values = packed.BLOCKS.pack(tensors.pop(name).mT)
        tensors |= {name + suffix: part for suffix, part in parts.items()}
        model.get_parameter(name).data = values.mT.contiguous()


def _with_ids(settings, ids):
    """A copy of `settings` with each token's text replaced by its id."""
    if isinstance(settings, dict):
        return {key: _with_ids(value, ids) for key, value in settings.items()}
    if isinstance(settings, list):
        return [_with_ids(value, ids) for value in settings]
    return ids[settings] if isinstance(settings, str) and settings[0] == "<" else settings


def _write_tokenizer(folder, vocabulary):
    spec = json.loads(spec_of(vocabulary.kind)) | {"added_tokens": [], "post_processor": None}
    ids, special = spec["model"]["vocab"], vocabulary.special
    spec["model"]["vocab"] = {special[i] if i < 3 else token: i for token, i in ids.items()}
    tokenizer = Tokenizer.from_str(json.dumps(spec))
    tokenizer.add_special_tokens(special[:3])
    tokenizer.add_special_tokens([AddedToken(t, **vocabulary.flags or {}) for t in special[3:]])
    if vocabulary.is_nfc:
        tokenizer.normalizer = normalizers.NFC()
    if vocabulary.settings.get("legacy") is False:
        tokenizer.normalizer = None
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    if first := vocabulary.first:
        pair = first, tokenizer.token_to_id(first)
        tokenizer.post_processor = TemplateProcessing(f"{first} $A", special_tokens=[pair])

    folder.mkdir()
    tokenizer.save(str(folder / "tokenizer.json"))
    added = {token.pop("id"): token for token in json.loads(tokenizer.to_str())["added_tokens"]}
    settings = vocabulary.settings | {"added_tokens_decoder": added}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return tokenizer.get_vocab()
