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
    ),
    harmless=(
        # For training
        *("initializer_range", "attention_dropout", "attention_probs_dropout_prob", "resid_pdrop"),
        *("hidden_dropout_prob", "classifier_dropout", "embd_pdrop", "problem_type"),
        *("router_aux_loss_coef", "router_jitter_noise"),
        # How transformers computes, and what it returns
        *("dtype", "use_cache", "return_dict", "chunk_size_feed_forward", "pretraining_tp"),
        *("mamba_chunk_size", "output_attentions", "output_hidden_states", "output_router_logits"),
        *("transformers_version", "_name_or_path", "label2id"),
        # transformers' Gemma 3 stores it, and never applies it
        "attn_logit_softcapping",
        # Implied by other keys, or by the tensors' shapes, which are checked
        *("qk_head_dim", "mamba_d_head", "_sliding_window_pattern", "vocab_size_per_layer_input"),
        *("out_hidden_size", "num_mtp_layers", "num_nextn_predict_layers"),
        # The tokenizer gives these by their names
        *("image_token_id", "image_token_index", "boi_token_id", "boi_token_index", "eoi_token_id"),
        *("eoi_token_index", "vision_start_token_id", "vision_end_token_id", "_pad_token_id"),
        # Of parts that q7x2 does not run: video, audio, and Gemma 3's and Mistral's towers
        *("video_token_id", "audio_config", "audio_token_id", "boa_token_id", "eoa_token_index"),
        *("mm_tokens_per_image", "multimodal_projector_bias", "projector_hidden_act"),
        "vision_feature_layer",
    ),
    refused={
        "add_cross_attention": (False,),
        "is_encoder_decoder": (False,),
        "num_channels": (3,),
        "in_channels": (3,),
    },
)


# tokenizer_config.json
TOKENIZER_CONFIG = Keys()


# generation_config.json
GENERATION_CONFIG = Keys()


# PEFT's adapter_config.json
ADAPTER_CONFIG = Keys()


# sentence-transformers' files
SENTENCE_CONFIG = Keys()
