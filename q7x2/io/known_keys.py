"""Every key of the settings files of transformers, peft and sentence-transformers, placed.

A key is applied, harmless, or refused by name. Tests hold the tables to the libraries' classes.
"""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from q7x2.errors import UnsupportedError
from q7x2.io.settings import Settings


class Keys(NamedTuple):
    """The keys of one kind of file.

    Attributes:
        applied: Those that q7x2 reads and honours.
        harmless: Those that change no result.
        refused: The others, each with the values, besides null, at which it changes nothing.
    """

    applied: Collection[str] = ()
    harmless: Collection[str] = ()
    refused: Mapping[str, tuple[Any, ...]] = {}

    def __contains__(self, key: object) -> bool:
        return key in self.applied or key in self.harmless or key in self.refused

    def check(self, settings: Settings, remedy: str = "") -> None:
        """Raise for a refused key that would change the result."""
        for key, neutral in self.refused.items():
            if (value := settings.values.get(key)) is not None and value not in neutral:
                problem = f"{settings.origin} sets {key} to {value!r:.60}, which q7x2 lacks."
                raise UnsupportedError(f"{problem} {remedy}".strip())


# A model's config.json
# The keys that a family's table reads are applied too. A test finds those by recording them.
MODEL_CONFIG = Keys(
    applied=(
        *("architectures", "id2label", "num_labels", "is_causal", "tie_word_embeddings"),
        *("bos_token_id", "eos_token_id", "pad_token_id", "quantization_config"),
        *("text_config", "vision_config", "use_bidirectional_attention", "is_decoder"),
        *("classifier_pooling", "classifier_activation"),
    ),
    harmless=(
        # For training
        *("initializer_range", "attention_dropout", "attention_probs_dropout_prob", "resid_pdrop"),
        *("hidden_dropout_prob", "classifier_dropout", "embd_pdrop", "problem_type"),
        *("router_aux_loss_coef", "router_jitter_noise", "embedding_dropout", "mlp_dropout"),
        *("initializer_cutoff_factor", "sparse_prediction", "sparse_pred_ignore_index"),
        *("time_step_min", "time_step_max", "time_step_floor", "rescale_prenorm_residual"),
        "hidden_dropout",
        # How transformers computes, and what it returns
        *("dtype", "use_cache", "return_dict", "chunk_size_feed_forward", "pretraining_tp"),
        *("mamba_chunk_size", "output_attentions", "output_hidden_states", "output_router_logits"),
        *("transformers_version", "_name_or_path", "label2id", "deterministic_flash_attn"),
        *("chunk_size", "use_mamba_kernels", "mamba_ssm_cache_dtype", "residual_in_fp32"),
        *("num_logits_to_keep", "moe_shared_expert_overlap"),
        # transformers' Gemma 3 stores it, and never applies it
        "attn_logit_softcapping",
        # Implied by other keys, or by the tensors' shapes, which are checked
        *("qk_head_dim", "mamba_d_head", "_sliding_window_pattern", "vocab_size_per_layer_input"),
        *("out_hidden_size", "num_mtp_layers", "num_nextn_predict_layers", "expand"),
        *("mtp_layers_block_type", "split_ngram_parts", "number_of_conv_states"),
        # The tokenizer gives these by their names
        *("image_token_id", "image_token_index", "boi_token_id", "boi_token_index", "eoi_token_id"),
        *("eoi_token_index", "vision_start_token_id", "vision_end_token_id", "_pad_token_id"),
        *("cls_token_id", "sep_token_id", "image_start_token_id", "image_end_token_id"),
        *("video_start_token_id", "video_end_token_id"),
        "decoder_bias",  # of the head that predicts masked tokens
        # Of parts that q7x2 does not run: video, audio, and some families' towers
        *("video_token_id", "audio_config", "audio_token_id", "boa_token_id", "eoa_token_index"),
        *("mm_tokens_per_image", "multimodal_projector_bias", "projector_hidden_act"),
        *("vision_feature_layer", "projector_hidden_size"),
    ),
    refused={
        "add_cross_attention": (False,),
        "is_encoder_decoder": (False,),
        "num_channels": (3,),
        "in_channels": (3,),
    },
)


# tokenizer_config.json
TOKENIZER_CONFIG = Keys(
    applied=(
        *("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token"),
        *("mask_token", "additional_special_tokens", "extra_special_tokens"),
        *("added_tokens_decoder", "add_bos_token", "add_eos_token", "add_prefix_space"),
        *("do_lower_case", "strip_accents", "tokenize_chinese_chars", "split_special_tokens"),
        *("tokenizer_class", "model_input_names", "model_max_length", "truncation_side"),
        *("chat_template", "chat_control_tokens", "legacy", "fix_mistral_regex"),
    ),
    harmless=(
        # Where the files were, and objects that only a program can pass.
        *("name_or_path", "processor_class", "backend", "files_loaded", "verbose", "tokenizer"),
        *("tokenizer_file", "vocab_file", "merges_file", "gguf_file", "tokenizer_object"),
        *("vocab", "merges", "unk_id", "model_specific_special_tokens", "max_len"),
        # For padding, offsets and tidying decoded text, none of which changes an id.
        *("padding_side", "tokenizer_padding", "tokenizer_truncation", "trim_offsets", "errors"),
        "clean_up_tokenization_spaces",
        "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output",
        # For calls that q7x2 does not have. It always sanitizes.
        *("response_template", "response_schema", "use_default_system_prompt"),
        "sanitize_control_tokens",
    ),
    refused={"post_processor": (), "fast_tokenizer_files": ([],)},
)


# generation_config.json
ONLY_IN_SAMPLING: dict[str, tuple[Any, ...]] = {  # greedy decoding ignores these
    **dict.fromkeys(("top_h", "epsilon_cutoff", "eta_cutoff", "xtc_probability", "mirostat"), (0,)),
    "typical_p": (1,),
    "sequence": ("",),
}
GENERATION_CONFIG = Keys(
    applied=(
        *("do_sample", "temperature", "top_k", "top_p", "min_p", "repetition_penalty"),
        *("penalty_repeat", "max_new_tokens", "stop_strings", "suppress_tokens"),
        *("bos_token_id", "eos_token_id", "pad_token_id"),
    ),
    harmless=(
        # These would only cut a reply short.
        *("max_length", "max_time"),
        # For speed, and for what a call returns.
        *("use_cache", "cache_implementation", "cache_config", "max_cache_len", "low_memory"),
        *("compile_config", "disable_compile", "continuous_batching_config", "prefill_chunk_size"),
        *("output_attentions", "output_hidden_states", "output_scores", "output_logits"),
        *("return_dict_in_generate", "num_return_sequences", "renormalize_logits"),
        *("remove_invalid_values", "transformers_version", "_from_model_config"),
        # For speculative decoding, which keeps the distribution.
        *("use_mtp", "is_assistant", "num_assistant_tokens", "num_assistant_tokens_schedule"),
        *("assistant_confidence_threshold", "prompt_lookup_num_tokens", "max_matching_ngram_size"),
        *("assistant_early_exit", "assistant_lookbehind", "target_lookbehind", "speculation_type"),
        "assistant_ensemble_weight",
        # These act only beside a refused key, or in a model with an encoder.
        *("early_stopping", "length_penalty", "diversity_penalty", "num_beam_groups"),
        *("xtc_threshold", "mirostat_tau", "mirostat_eta", "decoder_start_token_id"),
    ),
    refused={
        **ONLY_IN_SAMPLING,
        **dict.fromkeys(("num_beams", "guidance_scale", "encoder_repetition_penalty"), (1,)),
        **dict.fromkeys(("min_length", "min_new_tokens", "penalty_alpha", "token_healing"), (0,)),
        **dict.fromkeys(("no_repeat_ngram_size", "encoder_no_repeat_ngram_size"), (0,)),
        **dict.fromkeys(("presence_penalty", "frequency_penalty"), (0,)),
        **dict.fromkeys(("begin_suppress_tokens", "bad_words_ids", "sequence_bias"), ([], {})),
        **dict.fromkeys(("force_words_ids", "constraints", "dola_layers"), ([],)),
        **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "watermarking_config"), ()),
        "exponential_decay_length_penalty": (),
        "penalty_last_n": (-1,),
    },
)


# PEFT's adapter_config.json
ADAPTER_CONFIG = Keys(
    applied=(
        *("peft_type", "base_model_name_or_path", "revision", "init_lora_weights", "r"),
        *("peft_version", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "use_dora"),
        *("modules_to_save", "target_parameters", "trainable_token_indices", "ensure_weight_tying"),
    ),
    harmless=(
        *("task_type", "auto_mapping", "inference_mode", "runtime_config"),
        # The saved tensors show what these chose.
        *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "bias"),
        # Only for layers that no family has, or for a variant that another key switches on.
        *("fan_in_fan_out", "megatron_config", "megatron_core", "qalora_group_size"),
        *("loftq_config", "eva_config", "corda_config", "astra_config", "lora_ga_config"),
        # Only for training. The last four are from early PEFT and from ms-swift.
        *("lora_dropout", "merge_weights", "lora_dtype", "lorap_lr_ratio", "lorap_emb_lr"),
    ),
    refused=dict.fromkeys(
        (
            *("lora_bias", "layer_replication", "alora_invocation_tokens", "use_qalora"),
            *("use_bdlora", "arrow_config", "kasa_config", "monteclora_config", "velora_config"),
        ),
        (False, [], {}),
    ),
)


# sentence-transformers' files: config_sentence_transformers.json, and each module's config
SENTENCE_CONFIG = Keys(
    applied=("prompts", "default_prompt_name", "truncate_dim"),
    # `rerank` gives the logits before `activation_fn`, and the modules tell the `model_type`.
    harmless=(
        *("__version__", "model_type", "similarity_fn_name", "activation_fn"),
        "keep_in_fp32_modules",
    ),
)
_NO_OPTIONS: tuple[Any, ...] = ({}, {"trust_remote_code": True}, {"trust_remote_code": False})
SENTENCE_BODY_CONFIG = Keys(
    applied=("max_seq_length", "do_lower_case", "modality_config", "processing_kwargs"),
    # `modality_config` tells the first two. The last three are not for `encode` or `predict`.
    harmless=(
        *("transformer_task", "module_output_name", "unpad_inputs", "backend"),
        *("query_length", "document_length", "query_expansion"),
    ),
    refused={
        **dict.fromkeys(("model_args", "tokenizer_args", "config_args"), _NO_OPTIONS),
        **dict.fromkeys(("model_kwargs", "processor_kwargs", "config_kwargs"), _NO_OPTIONS),
        "tokenizer_name_or_path": (),
    },
)
# These go on to transformers, which takes any name, so all others are refused.
PROCESSING_KWARGS = Keys(
    applied=("text.max_length", "chat_template.add_generation_prompt"),
    harmless=("text.padding", "text.logits_to_keep", "common.return_tensors"),
)
POOLING_CONFIG = Keys(
    applied=("pooling_mode", "include_prompt"),  # and the older flags, `pooling_mode_*`
    harmless=("embedding_dimension", "word_embedding_dimension"),
)
NORMALIZE_CONFIG = Keys(
    refused=dict.fromkeys(("module_input_name", "module_output_name"), ("sentence_embedding",))
)
DENSE_CONFIG = Keys(
    applied=("in_features", "out_features", "bias", "activation_function"),
    refused={**NORMALIZE_CONFIG.refused, "use_residual": (False,)},
)
LOGIT_SCORE_CONFIG = Keys(
    applied=("true_token_id", "false_token_id"), refused={"module_input_name": ("causal_logits",)}
)
