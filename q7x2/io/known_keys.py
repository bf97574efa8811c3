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
MODEL_CONFIG = Keys()


# tokenizer_config.json
TOKENIZER_CONFIG = Keys()


# generation_config.json
GENERATION_CONFIG = Keys()


# PEFT's adapter_config.json
ADAPTER_CONFIG = Keys()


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
